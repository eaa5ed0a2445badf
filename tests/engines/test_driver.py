import random

import pytest

from pagestore import (
    ConflictError,
    NotFoundError,
    ReplayError,
    UsageError,
    state_hash,
)
from pagestore.engines import Choice, Driver
from pagestore.run import view_of
from tests.engines import shop
from tests.engines.shop import OFFLINE, doing, hash_at, steps_of


def test_the_modes_agree_on_every_backend(store):
    run, calls = store.run("shop"), []
    state = shop.driver(lambda day: calls.append(day) or shop.price_of(day)).record(run, 8)
    assert calls == [1, 2, 4, 5, 7, 8]
    assert steps_of(run) == [0, 5, 8]
    assert run.decisions["day 2"] == {"buy": True}
    revision = view_of(run).head.revision
    assert state_hash(OFFLINE.replay(run)) == state_hash(state) == hash_at(8) == run.checkpoint().state_hash
    assert view_of(run).newest().head.revision == revision
    fork = OFFLINE.scenario(run, "dear", [Choice("price", 100.0, step=4)])
    assert fork.load()["cash"] == state["cash"] - shop.price_of(4) + 100


def test_every_step_can_be_loaded_and_forked(recorded):
    for step in range(21):
        assert state_hash(OFFLINE.load(recorded, step)) == hash_at(step)
        assert state_hash(shop.driver().record(recorded.fork(f"at {step}", step), 20)) == hash_at(20)


@pytest.mark.parametrize("seed", range(12))
def test_any_mix_of_crashes_forks_rewinds_and_prunes_ends_alike(run, seed):
    chance = random.Random(seed)
    for turn in range(10):
        fatal = (run.step or 0) + chance.randint(1, 9)
        crashing = shop.stepper(fee=lambda day, fatal=fatal: 0 / (day != fatal))
        with pytest.raises(ZeroDivisionError):
            Driver(shop.init, crashing, every_steps=chance.randint(1, 7)).record(run, None, params={"p": 1})
        back = chance.randint(max(run.step - 4, 0), run.step)
        match chance.choice(["fork", "rewind", "prune"]):
            case "fork":
                run = run.fork(f"fork {turn}", back)
            case "rewind":
                run.rewind(back)
            case "prune":
                run.prune(keep_last=1)
                run.store.gc()
    assert state_hash(shop.driver().record(run, 100)) == hash_at(100) == state_hash(OFFLINE.replay(run))


def test_the_slower_of_two_recorders_is_refused(run):
    shop.driver().record(run, 3)
    slower = run.store.run("shop")
    shop.driver().record(run, 6)
    with pytest.raises(ConflictError):
        shop.driver(lambda day: 99.0).record(slower, 8)
    assert state_hash(OFFLINE.replay(run.store.run("shop"))) == hash_at(6)


def test_recording_again_changes_nothing(recorded):
    assert state_hash(OFFLINE.record(recorded, 20)) == hash_at(20)
    assert state_hash(OFFLINE.record(recorded, 7)) == hash_at(7)
    assert steps_of(recorded) == [0, 5, 10, 15, 20]


def test_a_run_that_is_already_at_the_end_gets_its_checkpoint(recorded):
    fork = recorded.fork("fork", 12)
    OFFLINE.record(fork, 12)
    assert fork.checkpoint(12).state_hash == hash_at(12) == state_hash(OFFLINE.replay(fork))


def test_until_can_be_a_test_and_commits_get_their_time(run):
    state = shop.driver(time=lambda state: state["day"] / 2).record(run, lambda state: state["cash"] > 20)
    assert (state["day"], run.checkpoint().step, run.time) == (7, 7, 3.5)


def test_quiet_steps_cost_no_commit(run):
    Driver(lambda: 0, lambda count, context: count + 1, every_steps=500).record(run, 1000)
    assert [entry.step for entry in run.journal()] == [1, 500, 501, 1000]  # checkpoints, and the steps right after
    assert run.load() == 1000


def test_mistakes_are_named(run):
    with pytest.raises(NotFoundError, match="record it first"):
        OFFLINE.replay(run)
    with pytest.raises(UsageError, match="are functions"):
        Driver({}, shop.stepper())
    with pytest.raises(UsageError, match="integer"):
        OFFLINE.record(run, 1.5)
    assert run.step is None
    with pytest.raises(UsageError, match="must return the state"):
        Driver(list, lambda state, context: None).record(run, 1)
    with pytest.raises(NotFoundError, match="newest is 0"):
        OFFLINE.replay(run, 3)
    with pytest.raises(UsageError, match="has ended"):
        doing(lambda context: context).live(1)[0].emit(1)


@pytest.mark.parametrize("step", [1, 7, 11, 17])
def test_a_checkpoint_never_passes_for_a_later_step_that_noted_nothing(run, step):
    driver = Driver(int, lambda state, context: state + 1, every_steps=10)
    driver.record(run, 10)
    driver.record(run, 20)
    fork = run.fork("between", step)
    run.rewind(step)
    for cut in (fork, run):
        with pytest.raises(ReplayError, match="after its checkpoint"):
            cut.load()
        with pytest.raises(ReplayError, match="after its checkpoint"):
            cut.resume(int)
        assert driver.load(cut) == step
        assert driver.record(cut, 25) == driver.replay(cut) == 25
