from contextlib import suppress

import numpy as np
import pytest

from pagestore import (
    UnsupportedValueError,
    UsageError,
    state_hash,
)
from pagestore.engines import Choice, Driver, SourceError, recorded_inputs
from tests.engines import shop
from tests.engines.shop import doing, hash_at


def test_an_input_is_the_same_private_copy_in_every_mode(run):
    feed = {"ticks": [1], "grid": np.arange(6).reshape(2, 3)[:, ::2], "names": {"b", "a", "c"}}

    def action(context):
        value = context.input("feed", lambda: feed)
        value["ticks"].append(2)
        return value["ticks"], value["grid"].strides, list(value["names"])

    driver = doing(action)
    assert driver.live(2) == driver.record(run, 2) == driver.replay(run)
    assert feed["ticks"] == next(recorded_inputs(run)).value["ticks"] == [1]


def test_a_failure_of_a_source_is_recorded_if_the_step_goes_on(run):
    def asking(source):
        def action(context):
            try:
                return context.input("feed", source)
            except SourceError as error:
                return error.name, error.type_name, error.message

        return doing(action)

    expected = [("feed", "ZeroDivisionError", "division by zero")]
    assert asking(lambda: 1 / 0).record(run, 1) == asking(shop.unreachable).replay(run) == expected
    assert [given.failed for given in recorded_inputs(run)] == [True]
    assert asking(shop.unreachable).scenario(run, "up", [Choice("feed", 5)]).load() == [5]


def test_a_step_that_raises_commits_nothing(run):
    def step(state, context):
        shop.stepper()(state, context)
        return context.input("rate", lambda: 1 / 0) if context.step == 8 else state

    with pytest.raises(SourceError, match="in step 8") as caught:
        Driver(shop.init, step, every_steps=5).record(run, 20)
    assert isinstance(caught.value.__cause__, ZeroDivisionError)
    assert (run.step, "day 8" in run.decisions) == (7, False)
    assert [effect.step for effect in run.outbox.pending()] == [2, 5]
    assert state_hash(shop.driver().record(run, 20)) == hash_at(20)


@pytest.mark.parametrize(
    ("action", "error", "text"),
    [
        (lambda c: c.input("x", lambda: lambda: 1), UnsupportedValueError, "input 'x'"),
        (lambda c: c.input("x", repr, lambda: 1), UnsupportedValueError, "arguments of input 'x'"),
        (lambda c: c.input("x", 5), UsageError, "must be a function"),
        (lambda c: c.input(5, int), UsageError, "name of an input"),
        (lambda c: c.input("x", lambda: c.emit(1)), UsageError, "one call at a time"),
        (lambda c: (c.decide("k", 1), c.decide("k", 2)), UsageError, "already decided"),
    ],
)
def test_a_bad_call_fails_the_step_even_if_it_is_caught(run, action, error, text):
    def careless(context):
        with suppress(Exception):
            action(context)

    with pytest.raises(error, match=text):
        doing(careless).record(run, 1)
    assert run.step == 0
