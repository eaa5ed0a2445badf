"""How often the driver takes a recorded step again, and that it arrives at the same state either way."""

import random
from collections import Counter
from dataclasses import dataclass

import numpy as np
import pytest

from pagestore.engines import Choice, DivergenceError, Driver


@dataclass
class Walker:
    clock: int = 0
    total: float = 0.0
    bonus: float = 0.0


class Forgetful(Walker):
    def __getstate__(self):
        return {"clock": self.clock, "total": self.total}


class Counted(Walker):
    steps = 0


def walking(cls, taken, pay=1):
    """Only every fiftieth step has an input, so the others have no commit."""

    def step(walker, context):
        taken[context.step] += 1
        walker.clock += 1
        walker.bonus += 1
        walker.total += random.random() + np.random.random()
        if cls is Counted:
            Counted.steps += 1
            walker.total += Counted.steps
        if context.step % 50 == 0:
            walker.total += pay * walker.bonus * context.input("price", lambda: 1.0)
        return walker

    return Driver(cls, step, time=lambda walker: walker.clock)


@pytest.mark.parametrize(("cls", "passes"), [(Walker, 1), (Forgetful, 2), (Counted, 2)])
def test_steps_are_taken_twice_only_where_a_copy_of_the_state_would_not_do(run, monkeypatch, cls, passes):
    monkeypatch.setattr(Counted, "steps", 0)
    taken = Counter()
    driver = walking(cls, taken)
    recorded = driver.record(run, 120)
    at_70 = driver.replay(run, 70)

    taken.clear()
    fork = driver.scenario(run, "same", [Choice("price", 1.0, step=100)])
    assert taken[30] == passes
    assert fork.load().total == driver.replay(fork).total == recorded.total

    for point in {"step": 70}, {"time": 70.5}:
        taken.clear()
        assert driver.load(run, **point) == at_70
        assert taken[30] == passes


def test_a_run_that_was_cut_at_a_quiet_step_goes_on_with_the_same_random_numbers(run):
    driver = walking(Walker, Counter())
    recorded = driver.record(run, 120)
    run.rewind(70)
    assert driver.record(run, 120) == driver.replay(run) == recorded


def test_a_scenario_notices_code_that_differs_only_in_the_chosen_step(run):
    walking(Walker, Counter()).record(run, 60)
    with pytest.raises(DivergenceError, match="at step 50"):
        walking(Walker, Counter(), pay=2).scenario(run, "other", [Choice("price", 0.0)])
    assert run.store.runs() == ["shop"]
