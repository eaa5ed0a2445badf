"""`attach` never gives the old model to a program that asks for another."""

from functools import partial
from types import SimpleNamespace

import mesa
import pytest

from pagestore import EnvironmentMismatchError
from pagestore.engines.mesa import attach


class Resident(mesa.Agent):
    def __init__(self, model, homophily):
        super().__init__(model)
        self.homophily = homophily


class Town(mesa.Model):
    def __init__(self, density=0.5, homophily=0.5, rng=None, **options):
        super().__init__(rng=rng, **options)
        self.density = density
        Resident.create_agents(self, 3, homophily)


def from_arguments(density):
    arguments = SimpleNamespace(density=density, steps=density * 100)
    return lambda: Town(density=arguments.density)


def with_a_scenario(value):
    return Town(scenario=pytest.importorskip("mesa.experimental.scenarios").Scenario(tax=value))


WAYS = {
    "a model": Town,
    "a parameter that only agents hold": lambda value: Town(homophily=value),
    "a seed": lambda value: Town(rng=int(value * 10)),
    "a scenario": with_a_scenario,
    "a partial": lambda density: partial(Town, density=density),
    "a lambda's variable": from_arguments,
    "a lambda's literal": lambda value: (lambda: Town(density=0.8)) if value > 0.5 else lambda: Town(density=0.3),
}


@pytest.mark.parametrize("given", WAYS.values(), ids=WAYS)
def test_other_parameters_are_refused_and_the_same_are_not(local_store, given):
    attach(local_store.run("r"), given(0.8), allow_pickle=True).step()
    with pytest.raises(EnvironmentMismatchError, match="started with another model"):
        attach(local_store.run("r"), given(0.3), allow_pickle=True)
    assert attach(local_store.run("r"), given(0.8), allow_pickle=True).steps == 1
