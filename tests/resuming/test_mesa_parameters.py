"""`attach` never gives the old model to a program that asks for another."""

from functools import partial
from types import SimpleNamespace

import pytest
from mesa.examples.basic.schelling.model import Schelling

from pagestore import EnvironmentMismatchError
from pagestore.engines.mesa import attach


def from_arguments(density):
    arguments = SimpleNamespace(density=density, steps=density * 100)
    return lambda: Schelling(8, 8, density=arguments.density)


WAYS = {
    "a model": lambda density: Schelling(8, 8, density=density),
    "a parameter that only agents hold": lambda value: Schelling(8, 8, homophily=value),
    "a seed": lambda value: Schelling(8, 8, seed=int(value * 10)),
    "a partial": lambda density: partial(Schelling, 8, 8, density=density),
    "a lambda's variable": from_arguments,
    "a lambda's literal": lambda value: (
        (lambda: Schelling(density=0.8)) if value > 0.5 else lambda: Schelling(density=0.3)
    ),
}


@pytest.mark.parametrize("given", WAYS.values(), ids=WAYS)
def test_other_parameters_are_refused_and_the_same_are_not(local_store, given):
    attach(local_store.run("r"), given(0.8), allow_pickle=True).step()
    with pytest.raises(EnvironmentMismatchError, match="started with another model"):
        attach(local_store.run("r"), given(0.3), allow_pickle=True)
    assert attach(local_store.run("r"), given(0.8), allow_pickle=True).steps == 1
