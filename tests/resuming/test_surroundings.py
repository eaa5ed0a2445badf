"""Global generators and class attributes are kept beside a state, and forks get the streams that they ask for."""

import enum
import random
import threading
from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest

import pagestore
from pagestore import ConflictError, UsageError
from pagestore.checkpoint import as_stored
from pagestore.engines import Driver, Ensemble
from pagestore.surroundings.stored import Surroundings

RATES = {"tax": 0.2}


class Firm:
    founded = 0
    lock = None
    rates = RATES


class Phase(enum.Enum):
    DAY = 1


def make_class():
    class Made:
        count = 0

    return Made


Factory = make_class()


@pytest.fixture(autouse=True)
def as_in_a_new_process():
    streams = random.getstate(), np.random.get_state()
    yield
    Firm.founded, Firm.lock = 0, None
    random.setstate(streams[0])
    np.random.set_state(streams[1])


def draws():
    return random.random(), np.random.random()


def used_run(store):
    run = store.run("r")
    run.resume(dict)
    Firm.founded += 1
    draws()
    run.save({"x": 1})
    return run


def test_resume_puts_them_back_and_load_does_not(store):
    run, expected = used_run(store), draws()
    Firm.founded = 7
    assert run.checkpoint().state_hash == pagestore.state_hash(run.load())
    assert Firm.founded == 7
    assert draws() != expected
    store.run("r").resume(dict)
    assert (Firm.founded, draws()) == (1, expected)


def test_they_last_through_an_update_a_copy_and_a_collection(local_store):
    used_run(local_store)
    run = local_store.run("r")
    run.update({"x": 2})
    expected, other = draws(), pagestore.open("memory://")
    run.prune(keep_last=1)
    local_store.gc(compact=True)
    local_store.copy_to(other)
    Firm.founded = 0
    assert other.run("r").resume(dict) == ({"x": 2}, 2)
    assert (Firm.founded, draws()) == (1, expected)


def test_a_program_that_uses_none_keeps_none(local_store):
    run = local_store.run("r")
    run.resume(dict)
    assert as_stored(run.save({"x": 1})).surroundings() == Surroundings()


def test_an_attribute_that_cannot_be_saved_is_left_out_with_a_warning(local_store, caplog):
    run = used_run(local_store)
    Firm.lock = threading.Lock()
    run.save({"x": 2})
    assert "Firm.lock" in caplog.text
    Firm.founded = 0
    local_store.run("r").resume(dict)
    assert Firm.founded == 1


def test_plain_forks_do_not_share_the_global_streams(local_store):
    run = used_run(local_store)
    found = {draws()}
    for name in "abc":
        local_store.run("r").resume(dict)  # As each job of a sweep does first.
        run.fork(name).resume(dict)
        found.add(draws())
    assert len({pair[0] for pair in found}) == len({pair[1] for pair in found}) == 4


def test_reseeding_is_in_place_reproducible_and_reaches_every_kind(local_store):
    rng, run = np.random.default_rng(1), local_store.run("r")
    run.resume(dict)
    draws()
    run.save(
        {"a": rng, "deep": [{"same": rng}], "b": random.Random(1), "c": random.Random(1), "d": np.random.RandomState(1)}
    )

    def numbers(name, reseed):
        state, _ = run.fork(name, reseed=reseed).resume(dict)
        assert state["a"] is state["deep"][0]["same"]
        return [state[key].random() for key in "abcd"] + list(draws())

    plain, seven, again, eight = numbers("plain", None), numbers("7", 7), numbers("again", 7), numbers("8", 8)
    assert seven == again
    assert len({*plain[:2], plain[3], *seven, *eight}) == 15
    with pytest.raises(ConflictError, match="another reseed"):
        run.fork("7", reseed=8, exist_ok=True)


@pytest.mark.parametrize("reseed", [False, True])
def test_members_get_streams_of_their_own_or_are_told_that_they_repeat(local_store, reseed):
    driver = Driver(lambda: {"x": 0, "rng": random.Random(0)}, lambda s, _: s | {"x": s["rng"].random()})
    driver.record(warm := local_store.run("warm"), 5)
    members = {f"m{seed}": {"seed": seed} for seed in range(3)}
    for _ in range(2):  # The second launch has nothing left to run.
        ensemble = Ensemble(warm, members, reseed=reseed)
        if reseed:
            ensemble.advance(driver.record, 10)
            assert len(set(ensemble.table(["x"], 10)["x"])) == 3
            assert driver.replay(ensemble["m1"])["x"] == ensemble["m1"].load()["x"]
        else:
            with pytest.raises(UsageError, match="which nothing read"):
                ensemble.advance(driver.record, 10)


def test_the_driver_replays_global_draws_and_leaves_the_process_alone(local_store):
    def step(seen, context):
        Firm.founded += context.step > 3
        return [*seen, (Firm.founded, random.random() if context.step > 2 else 0)]

    driver, run = Driver(list, step, every_steps=5), local_store.run("r")
    recorded = driver.record(run, 12)
    stream = random.getstate()
    assert [driver.load(run, at) for at in range(13)] == [recorded[:at] for at in range(13)]
    assert driver.replay(run) == recorded
    assert (Firm.founded, random.getstate()) == (9, stream)


def test_a_state_that_holds_a_global_generator_goes_on_with_that_one(local_store):
    run = local_store.run("r")
    state, _ = run.resume(lambda: {"draw": random.gauss, "numpy": np.random.mtrand._rand}, allow_pickle=True)
    state = local_store.run("r").resume(dict, allow_pickle=True)[0]
    assert (state["draw"].__self__, state["numpy"]) == (random.gauss.__self__, np.random.mtrand._rand)


def test_an_attribute_that_the_state_shares_stays_shared_before_it_ever_changes(local_store, monkeypatch):
    monkeypatch.setattr(Firm, "register", [], raising=False)
    local_store.run("r").resume(lambda: {"firms": Firm.register})
    assert local_store.run("r").resume(dict)[0]["firms"] is Firm.register


def test_what_a_sibling_changed_is_taken_back(local_store):
    warm = local_store.run("warm")
    warm.resume(dict)
    for name in "abc":
        member = warm.fork(name)
        member.resume(dict)
        Firm.founded += 1
        assert member.save({"founded": Firm.founded}).load() == {"founded": 1}


def test_a_new_handle_for_each_save(local_store):
    used_run(local_store)
    Firm.founded += 1
    draws()
    local_store.run("r").save({})
    expected = draws()
    local_store.run("r").resume(dict)
    assert (Firm.founded, draws()) == (2, expected)


def test_reseeding_reaches_a_global_generator_that_the_parent_never_used(local_store):
    run, found = local_store.run("r"), set()
    run.resume(dict)
    for seed in 1, 2:
        random.seed(0)
        run.fork(str(seed), reseed=seed).resume(dict)
        found.add(random.random())
    assert len(found) == 2


def test_jobs_that_resume_the_parent_and_load_their_forks_share_no_stream(local_store):
    used_run(local_store)
    found = set()
    for name in "abc":
        run = local_store.run("r")
        run.resume(dict)
        run.fork(name).load()
        found.add(random.random())
    assert len(found) == 3
    with pytest.raises(pagestore.ReplayError, match="Resume it again"):
        run.save({})


def test_a_second_run_does_not_silently_wind_back_the_first(local_store):
    main, summary = used_run(local_store), local_store.run("summary")
    summary.resume(dict)
    for run in summary, main, main:
        draws()
        run.save({})
    for run in main, summary:
        run.resume(dict)
    with pytest.raises(pagestore.ReplayError, match="resume last the run that saves most often"):
        main.save({})


def test_a_counter_that_a_source_advances(local_store):
    def next_id():
        Firm.founded += 1
        return Firm.founded

    def step(ids, context):
        if context.step == crash_at:
            raise RuntimeError
        return [*ids, context.input("id", next_id)]

    driver, crash_at = Driver(list, step, every_steps=3), 6
    with pytest.raises(RuntimeError):
        driver.record(local_store.run("r"), 8)
    crash_at = None
    assert driver.record(local_store.run("r"), 8) == [*range(1, 9)]


@pytest.mark.parametrize("make", [lambda: SimpleNamespace(n=0), lambda: pd.Series({"n": 0})])
def test_a_librarys_object_that_changes_in_place(local_store, monkeypatch, make):
    monkeypatch.setattr(Firm, "totals", make(), raising=False)
    run = local_store.run("r")
    run.resume(dict)
    Firm.totals.n += 1
    run.save({})
    Firm.totals = make()
    local_store.run("r").resume(dict)
    assert Firm.totals.n == 1


def test_a_strategy_that_the_program_switches(local_store, monkeypatch):
    monkeypatch.setattr(Firm, "rule", used_run, raising=False)
    run = local_store.run("r")
    run.resume(dict)
    Firm.rule = draws
    run.save({}, allow_pickle=True)
    Firm.rule = used_run
    local_store.run("r").resume(dict, allow_pickle=True)
    assert Firm.rule is draws


def test_enum_members_classes_from_a_factory_and_deletions_with_no_resume_first(local_store):
    Phase.DAY.count = Factory.count = Factory.is_new = 0
    run = local_store.run("r")
    Phase.DAY.count, Factory.count = 1, 2
    del Factory.is_new
    run.save({})
    Phase.DAY.count = Factory.count = Factory.is_new = 0
    local_store.run("r").resume(dict)
    assert (Phase.DAY.count, Factory.count, hasattr(Factory, "is_new")) == (1, 2, False)


def test_class_data_that_cannot_be_saved_is_an_error(local_store, monkeypatch):
    monkeypatch.setattr(Firm, "rules", {}, raising=False)
    run = used_run(local_store)
    Firm.rules["tax"] = lambda: 0
    with pytest.raises(pagestore.UnsupportedValueError, match=r"omit=\['rules'\]"):
        run.save({})


@pytest.mark.parametrize("normals", [1, 2, 3])
def test_numpys_spare_normal_number(local_store, normals):
    run = local_store.run("r")
    run.resume(dict)
    for _ in range(normals):
        np.random.normal()
        run.save({})
    expected = np.random.normal(size=3).tolist()
    local_store.run("r").resume(dict)
    assert np.random.normal(size=3).tolist() == expected
