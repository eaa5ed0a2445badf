import pickle
from contextlib import suppress

import pytest

from pagestore import (
    Environment,
    EnvironmentMismatchError,
    NotFoundError,
    ReplayError,
    UsageError,
    exchange,
    state_hash,
)
from pagestore.engines import Choice, DivergenceError, Driver, find_divergence
from tests.engines import shop
from tests.engines.shop import CHANGED, OFFLINE, doing, hash_at


def calls(name="a", argument=1, record=1, effect=1, more=False, fewer=False):
    def action(context):
        with suppress(ReplayError):
            context.input(name, abs, argument)
            context.decide("key", record)
            if not fewer:
                context.emit(effect)
            if more:
                context.input("b", shop.unreachable)

    return doing(action)


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        ({"name": "z"}, "input 'z' where input 'a' was recorded"),
        ({"argument": -1}, "input 'a' with other arguments"),
        ({"record": 1.0}, "decision 'key' with another record"),
        ({"effect": 2}, "effect 2 where effect 1 was recorded"),
        ({"more": True}, "input 'b', which was not recorded"),
        ({"fewer": True}, "ended without the recorded effect 1"),
    ],
)
def test_replay_fails_closed(run, change, reason):
    calls().record(run, 1)
    with pytest.raises(ReplayError, match=f"at step 1: .*{reason}"):
        calls(**change).replay(run)


def test_an_input_in_a_quiet_step_is_missing_evidence(run):
    doing(lambda context: 1).record(run, 3)
    with pytest.raises(ReplayError, match=r"step 1: .*not recorded"):
        doing(lambda context: context.input("x", shop.unreachable)).replay(run)


def test_a_divergence_has_its_step_paths_and_inputs(recorded):
    with pytest.raises(DivergenceError) as caught:
        CHANGED.replay(recorded)
    found = pickle.loads(pickle.dumps(caught.value)).divergence
    cash = recorded.load(10, path="cash")
    assert (found.step, found.agreed_at, found.differences_at) == (7, 6, 10)
    assert [(d.path, d.before, d.after) for d in found.differences] == [(("cash",), repr(cash), repr(cash - 1))]
    assert [(given.step, given.value) for given in found.inputs] == [(day, shop.price_of(day)) for day in (7,)]
    assert state_hash(CHANGED.replay(recorded, start=12)) == hash_at(20)


def test_pruned_checkpoints_still_show_the_step(run):
    shop.driver(every_steps=1).record(run, 20)
    run.prune(keep_every=10)
    run.store.gc()
    with pytest.raises(DivergenceError) as caught:
        CHANGED.replay(run)
    found = caught.value.divergence
    assert (found.step, found.agreed_at, found.differences_at, len(found.differences)) == (7, 6, 10, 1)
    with pytest.raises(DivergenceError, match="at step 7"):
        CHANGED.load(run, 8)


def test_replay_starts_where_the_journal_does(recorded):
    recorded.prune(keep_last=3, drop_journal=True)
    recorded.store.gc()
    assert state_hash(CHANGED.replay(recorded)) == hash_at(20)
    with pytest.raises(NotFoundError):
        OFFLINE.replay(recorded, start=5)
    assert OFFLINE.scenario(recorded, "late", [Choice("price", 0.0, step=11)]).step == 20
    recorded.prune(keep_last=1, drop_journal=True)
    assert state_hash(shop.driver().record(recorded, 24)) == hash_at(24) == state_hash(OFFLINE.replay(recorded))


def test_pickled_states_do_not_diverge_by_their_bytes(run):
    def driver(noise, fee=0):
        def step(state, context):
            return {"total": state["total"] + context.input("x", lambda: 2) - fee, "rule": lambda: noise}

        return Driver(lambda: {"total": 0}, step, every_steps=1, allow_pickle=True)

    other = run.store.run("other")
    driver("a").record(run, 3)
    driver("b").record(other, 3)
    assert run.checkpoint().state_hash != other.checkpoint().state_hash
    assert driver("b").replay(run)["total"] == 6
    assert find_divergence(run, other) is None
    with pytest.raises(DivergenceError, match=r"(?s)at step 1.*total"):
        driver("a", fee=1).replay(run)
    driver("a", fee=1).record(other, 4)
    driver("a").record(run, 4)
    assert [d.path for d in find_divergence(run, other).differences] == [("total",)]


def test_replay_restarts_from_a_correction(recorded, tmp_path):
    (tmp_path / "fix.toml").write_text("cash = -1000.0")
    exchange.edit(recorded, tmp_path / "fix.toml", reason="a fine")
    state = shop.driver().record(recorded, 27)
    recorded.prune(keep_last=1)
    assert state["cash"] < -900
    assert state_hash(OFFLINE.replay(recorded)) == state_hash(state)
    with pytest.raises(DivergenceError, match="at step 7"):
        CHANGED.replay(recorded)
    with pytest.raises(UsageError, match="outside the driver at step 20"):
        OFFLINE.scenario(recorded, "fork", [Choice("price", 0.0, step=19)])


def test_replay_keeps_to_the_declared_environment(run):
    old, new = (
        lambda version=version: run.store.run("shop", environment=Environment("e", version)) for version in "12"
    )
    shop.driver().record(old(), 10)
    with pytest.raises(EnvironmentMismatchError):
        shop.driver().record(new(), 20)
    new().migrate(lambda state: state | {"extra": 1})
    state = shop.driver().record(new(), 20)
    assert state_hash(CHANGED.replay(new())) == state_hash(state)
    assert state_hash(OFFLINE.replay(old(), 10)) == hash_at(10)
    with pytest.raises(EnvironmentMismatchError):
        OFFLINE.replay(old())


@pytest.mark.parametrize(("step", "expected"), [(2, [1, 2, "gift", 3, 4]), (None, [1, 2, "gift", 4])])
def test_other_events_need_apply(run, step, expected):
    doing(lambda context: context.step).record(run, 2)
    run.append("gift", step)
    with pytest.raises(ReplayError, match="the driver did not write"):
        doing(lambda context: context.step).record(run, 4)
    driver = doing(lambda context: context.step, apply=lambda state, event: [*state, event])
    assert driver.record(run, 4) == driver.replay(run) == expected


def test_a_fork_replays_inherited_steps_with_their_own_params(run):
    driver = doing(lambda context: (context.params, context.params_changed), every_steps=100)
    driver.record(run, 4, params="a")
    child = run.fork("child", 2, params="b")
    driver.record(child, 6)
    grandchild = child.fork("grandchild", 4, params="c")
    expected = [("a", True), ("a", False), ("b", True), ("b", False), ("c", True)]
    assert driver.record(grandchild, 5) == driver.replay(grandchild) == expected
    assert driver.live(2, params="a") == expected[:2]
    with pytest.raises(EnvironmentMismatchError):
        driver.record(child, 7, params="a")


def test_runs_are_compared_across_stores_and_without_journals(recorded, local_store):
    twin, changed, plain, sparse = map(local_store.run, ["twin", "changed", "plain", "sparse"])
    shop.driver(every_steps=4).record(twin, 13)
    assert find_divergence(recorded, twin) is None
    Driver(shop.init, shop.stepper(fee=lambda day: day == 7), every_steps=5).record(changed, 20)
    for step in 0, 5, 10:
        plain.save(changed.load(step), step)
    for other, steps in (changed, (7, 6)), (plain, (10, 5)):
        found = find_divergence(recorded, other)
        assert (found.step, found.agreed_at, [d.path for d in found.differences]) == (*steps, [("cash",)])
    sparse.save(1, step=3)
    with pytest.raises(NotFoundError, match="cannot be compared"):
        find_divergence(recorded, sparse)


def test_an_observed_state_is_rebuilt_by_replay(run):
    def driver(start):
        def step(state, context):
            return state[0], state[1] + next(state[0]) * context.input("x", lambda: 2)

        return Driver(lambda: ((n for n in range(start, 99)), 0), step, every_steps=2, observe=lambda state: state[1])

    driver(1).record(run, 3)
    assert driver(1).record(run, 5)[1] == run.load() == 30
    with pytest.raises(DivergenceError, match="at step 2"):
        driver(2).record(run, 6)
