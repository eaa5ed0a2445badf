"""Runs that format 1 wrote load, resume, replay, fork and take new saves."""

import shutil
import sys
from pathlib import Path

import numpy as np
import pytest

import pagestore
from pagestore import ReplayError, UnsupportedValueError, compare, state_hash
from pagestore.engines import Driver, find_divergence
from pagestore.format1.comparing import are_alike
from tests.formats import runs_of_format_1 as runs
from tests.formats.runs_of_format_1 import Team
from tests.values.exact import assert_same
from tools.stress.ranks import rank_breaches

FOLDER = Path(__file__).parent / "format_1_runs"
needs_its_python = pytest.mark.skipif(sys.version_info[:2] != (3, 11), reason="it was pickled by Python 3.11")


@pytest.fixture(params=["local", "s3", "packed"])
def stored(request, open_copy):
    return lambda name: open_copy(FOLDER / (f"{name}.pack" if request.param == "packed" else request.param)).run(name)


def test_shared_objects_load_whole_and_in_part_and_take_an_update(stored):
    run, state = stored("shared"), runs.shared()
    loaded = run.load()
    assert state_hash(loaded) == state_hash(state)
    assert np.shares_memory(loaded["u"], loaded["view"])
    assert_same(state["ring"], run.load(path="ring"))
    assert run.load(path=("agents", 5, "friends", 1, "id")) == state["agents"][5].friends[1].id
    assert compare(run.checkpoint(), run.save(state)) == []
    fork = run.fork("edited", 0)
    state["agents"][7].id = -1
    assert fork.update({("agents", 7, "id"): -1}).state_hash == state_hash(state)
    assert [each.path for each in compare(*fork.checkpoints())] == [("agents", 7, "id")]


@needs_its_python
def test_a_pickle_needs_consent_and_is_saved_again_as_objects(stored):
    run = stored("pickled")
    assert run.load(path="t") == 0
    with pytest.raises(UnsupportedValueError, match="allow_pickle=True"):
        run.load()
    assert run.load(path=("engine", "cells", 7), allow_pickle=True) == 7
    run.update({"t": 1}, allow_pickle=True)
    assert [each.path for each in compare(*run.checkpoints())] == [("t",)]
    assert run.load(path=("engine", "cells", 7)) == 7
    assert run.load(allow_pickle=True)["rule"](4) == 8


@needs_its_python
def test_a_mesa_model_goes_on_as_if_never_stopped(stored):
    if pytest.importorskip("mesa").__version__ != "3.3.1":
        pytest.skip("it was saved by Mesa 3.3.1")
    from pagestore.engines import mesa

    run, straight = stored("mesa"), runs.schelling()
    mesa.attach(run, runs.schelling, allow_pickle=True).step()
    for _ in range(4):
        straight.step()
    resumed = mesa.load(run, allow_pickle=True)
    assert resumed.datacollector.get_agent_vars_dataframe().equals(straight.datacollector.get_agent_vars_dataframe())
    assert resumed.random.getstate() == straight.random.getstate()
    assert list(run.series(("model", "happy"))) == [0, 1, 2, 3, 4]


def test_a_recording_replays_and_goes_on_with_no_false_divergence(stored):
    run, driver = stored("recorded"), Driver(runs.init, runs.step, every_steps=2)
    fresh = run.store.run("fresh")
    driver.record(fresh, 6)
    assert find_divergence(run, fresh) is None
    driver.record(run, 9)
    driver.replay(run)
    assert len(driver.load(run, 3)["log"]) == 603


def test_a_real_divergence_from_a_recording_is_still_found(stored):
    def other_step(state, context):
        state = runs.step(state, context)
        state["log"][0] = -1
        return state

    with pytest.raises(ReplayError):
        Driver(runs.init, other_step, every_steps=2).replay(stored("recorded"))


def test_the_hashes_of_small_states_still_check_a_replay(stored):
    run = stored("small")
    assert run.load(step=1, apply=runs.count) == {"total": 1}
    with pytest.raises(ReplayError):
        run.load(step=1, apply=lambda state, event: state)


def test_bad_ranks_load_and_compaction_mends_them(open_copy):
    store = open_copy(FOLDER / "local")
    assert rank_breaches(store, "run/ranks")
    store.run("ranks").prune(keep_last=1, keep_every=5)  # After this, the compaction of format 1 destroyed steps.
    store.gc(compact=True)
    assert store.verify().ok and not rank_breaches(store, "run/ranks")
    for step in (0, 5, 10, 15, 19):
        assert_same(runs.repeating(step), store.run("ranks").load(step))


def test_a_run_that_repeats_itself_is_forked_saved_to_and_copied(stored):
    fork = stored("ranks").fork("fork", 17)
    for step in range(18, 23):
        fork.save(runs.repeating(step))
    with pagestore.open("memory://") as copy:
        fork.store.copy_to(copy)
        assert copy.verify().ok
        for step in range(23):
            assert_same(runs.repeating(step), copy.run("fork").load(step))


def test_reading_changes_nothing(tmp_path):
    shutil.copytree(FOLDER / "local", tmp_path / "store")
    with pagestore.open(tmp_path / "store") as store:
        assert store.verify().ok and store.run("small").load(apply=runs.count) == {"total": 3}
    assert (tmp_path / "store/pages.lmdb").read_bytes() == (FOLDER / "local/pages.lmdb").read_bytes()


def test_a_value_is_alike_what_format_1_kept_of_it():
    team, cells = runs.Team("red"), np.arange(24.0).reshape(2, 3, 4).transpose(1, 0, 2)
    cells.flags.writeable = False
    kept = [runs.Team("red"), runs.Team("red"), cells.copy("C")]
    assert are_alike(kept, [team, team, cells])
    assert not are_alike(kept, [team, team, cells + 1])


def test_parameters_and_records_match_apart_from_what_format_1_did_not_keep(local_store):
    """Format 1 loads a frozen dataclass that was held twice as two, and a read-only array as a writeable one."""
    as_loaded = {"teams": [Team("red"), Team("red")], "weights": np.ones(2)}
    given = {"teams": [Team("red")] * 2, "weights": np.ones(2)}
    given["weights"].flags.writeable = False
    run = local_store.run("r")
    run.resume(dict, as_loaded)
    assert run.resume(dict, given) == ({}, 0)
    for record in (as_loaded, given):
        with run.commit() as commit:
            commit.decide("key", record)
    with pytest.raises(pagestore.EnvironmentMismatchError, match="teams"):
        run.resume(dict, given | {"teams": [Team("blue")] * 2})
