"""Nothing that the driver computes again is returned, built on or called equal without a comparison."""

import random
from collections import defaultdict

import numpy as np
import pytest

from pagestore import NotFoundError, UsageError
from pagestore.engines import Choice, DivergenceError, Driver, find_divergence, state_evidence


def adding(factor, extra=dict, crash_at=None, **options):
    def step(state, context):
        if context.step == crash_at:
            raise RuntimeError("crash")
        state["x"] += factor * context.input("i", lambda: 1)
        return state

    return Driver(lambda: {"x": 0, **extra()}, step, **options)


EXTRAS = {
    "small": dict,
    "large": lambda: {"u": np.zeros(100_000), "log": [*range(1000)]},
    "pickled": lambda: {"counts": defaultdict(lambda: 0)},
}


@pytest.fixture(autouse=True)
def no_time_for_hashes(monkeypatch):
    monkeypatch.setattr(state_evidence, "_SECONDS_IN_ADVANCE", -1e9)


@pytest.mark.parametrize("extra", EXTRAS.values(), ids=EXTRAS)
def test_changed_code_is_found_by_every_call(local_store, extra):
    run, changed = local_store.run("r"), adding(7, extra, allow_pickle=True)
    with pytest.raises(RuntimeError):
        adding(1, extra, crash_at=10, allow_pickle=True).record(run, 20)
    calls = [
        lambda: changed.load(run, 5),
        lambda: changed.replay(run),
        lambda: changed.record(run, 20),
        lambda: changed.scenario(run, "what-if", [Choice("i", 1, step=1)]),
    ]
    for call in calls:
        with pytest.raises(DivergenceError, match="at step 1:"):
            call()
    assert local_store.runs() == ["r"]
    assert adding(1, extra, allow_pickle=True).record(run, 20)["x"] == 20


def test_a_change_that_no_sketch_samples_is_found_at_the_next_checkpoint(local_store):
    def driver(value):
        def step(u, context):
            u[50_001] += value * context.input("i", lambda: 1)
            return u

        return Driver(lambda: np.zeros(100_000), step, every_steps=10)

    driver(1).record(run := local_store.run("r"), 10)
    assert driver(1).load(run, 2)[50_001] == 2
    with pytest.raises(DivergenceError, match="at step 10"):
        driver(2).load(run, 2)


def test_a_source_that_draws_from_the_state_gives_the_recorded_state_or_an_error(local_store):
    def driver(ask):
        return Driver(lambda: [random.Random(1)], lambda state, context: [*state, ask(state[0], context)])

    by_method = driver(lambda rng, context: context.input("x", rng.random))
    recorded = by_method.record(run := local_store.run("method"), 6)
    assert by_method.replay(run)[0].getstate() == recorded[0].getstate()
    hidden = driver(lambda rng, context: context.input("x", lambda: rng.random()))
    hidden.record(run := local_store.run("hidden"), 6)
    with pytest.raises(DivergenceError, match="at step 1"):
        hidden.load(run, 3)


def test_runs_are_not_called_equal_past_their_last_common_state(local_store):
    a, b = local_store.run("a"), local_store.run("b")
    for run, steps in (a, (0, 7, 14)), (b, (0, 5, 10, 15)):
        for step in steps:
            run.save((step, step and run.name), step)
    with pytest.raises(NotFoundError, match="equal at step 0, but cannot be compared at step 14"):
        find_divergence(a, b)


@pytest.mark.parametrize(
    ("value", "is_refused"),
    [("5", True), ([5.0], True), (None, True), (True, True), (5, False), (np.float32(5), False)],
)
def test_a_choice_must_have_its_inputs_type(local_store, value, is_refused):
    driver = Driver(list, lambda seen, context: [*seen, context.input("price", lambda: 1.5)])
    driver.record(run := local_store.run("r"), 3)
    if is_refused:
        with pytest.raises(UsageError, match="was recorded only as float"):
            driver.scenario(run, "s", [Choice("price", value, step=2)])
        assert local_store.runs() == ["r"]
    else:
        assert driver.scenario(run, "s", [Choice("price", value, step=2)]).load() == [1.5, 5, 1.5]
