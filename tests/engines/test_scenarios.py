import pytest

from pagestore import (
    ConflictError,
    ReplayError,
    UnsupportedValueError,
    UsageError,
    state_hash,
)
from pagestore.engines import Choice, Driver, find_divergence
from tests.engines import shop
from tests.engines.shop import OFFLINE, doing


def test_a_scenario_repeats_a_change_of_params(run):
    driver = doing(lambda context: (context.params, context.input("x", int)))
    driver.record(run, 2, params="a")
    child = run.fork("child", params="b")
    driver.record(child, 3)
    fork = driver.scenario(child, "fork", [Choice("x", 9, step=2)])
    assert fork.load() == driver.replay(fork) == [("a", 0), ("a", 9), ("b", 0)]


def test_a_scenario_is_a_run_like_any_other(recorded):
    fork = OFFLINE.scenario(recorded, "cheap", [Choice("price", 0.5, step=14), Choice("price", 0.25, step=7)])
    assert (fork.origin, fork.step) == (("shop", 6), 20)
    assert (recorded.decisions["day 7"], fork.decisions["day 7"]) == ({"buy": False}, {"buy": True})
    assert state_hash(OFFLINE.replay(fork)) == fork.checkpoint().state_hash
    found = find_divergence(recorded, fork)
    assert (found.step, found.agreed_at, found.differences_at) == (7, 6, 10)
    assert [d.path for d in found.differences] == [("cash",)]
    assert (found.inputs[-1].value, found.other_inputs[-1].value) == (5.0, 0.25)
    with pytest.raises(ConflictError, match="not with these choices"):
        OFFLINE.scenario(recorded, "cheap", [Choice("price", 0.75, step=7)])


@pytest.mark.parametrize(
    ("choices", "error", "text"),
    [
        ([], UsageError, "one or more"),
        ({"a": 1}, UsageError, "one or more"),
        (Choice("a", 1, step=1), UsageError, "a list"),
        ([Choice("z", 1)], UsageError, "matches no input"),
        ([Choice("a", 1, step=3)], UsageError, "matches no input"),
        ([Choice("b", 1, step=1, occurrence=2)], UsageError, "matches no input"),
        ([Choice("a", 1)], UsageError, "ambiguous"),
        ([Choice("b", 1, step=1)], UsageError, "ambiguous"),
        ([Choice("a", 1, step=1), Choice("a", 1, step=1, occurrence=0)], UsageError, "duplicate"),
        ([Choice("a", lambda: 1, step=1)], UnsupportedValueError, "choice of 'a'"),
    ],
)
def test_bad_choices_are_refused_before_anything_runs(run, choices, error, text):
    doing(lambda context: [context.input(name, int) for name in "abb"]).record(run, 2)
    with pytest.raises(error, match=text):
        Driver(shop.unreachable, shop.unreachable).scenario(run, "fork", choices)
    assert run.store.runs() == ["shop"]


def test_a_scenario_calls_a_source_only_when_allowed(run):
    driver = doing(lambda context: context.input("answer", str, context.input("question", int)))
    driver.record(run, 2)
    choices = [Choice("question", 7, step=2)]
    with pytest.raises(ReplayError, match="'answer', which was recorded with other arguments"):
        driver.scenario(run, "fork", choices)
    assert driver.scenario(run, "fork", choices, allow_live=True).load() == ["0", "7"]


def test_a_choice_that_is_never_asked_for_is_an_error(run):
    driver = doing(lambda context: context.input("open", lambda: True) and context.input("price", int))
    driver.record(run, 1)
    assert driver.scenario(run, "shut", [Choice("open", False)]).load() == [False]
    with pytest.raises(ReplayError, match="never asked for the chosen input 'price'"):
        driver.scenario(run, "both", [Choice("open", False), Choice("price", 1)])
