"""What a handle takes, shows and holds on to."""

import pickle
import re
import tracemalloc
from datetime import timedelta
from pathlib import Path

import numpy as np
import pytest

import pagestore
from pagestore import ConflictError, UsageError


def test_numpy_scalars_serve_as_rules_and_keys(local_store):
    run = local_store.run("a")
    run.set_retention(keep_last=np.int64(2), keep_within=np.timedelta64(0, "ns"), drop_journal=np.False_)
    for key in np.arange(4):
        with run.commit() as commit:
            commit.save(0)
            commit.decide(key, "number")
            commit.decide(np.str_(key), "text")
    again = local_store.run("a")
    assert again.retention == pagestore.Retention(keep_last=2, keep_within=0.0)
    assert list(again.decisions)[:2] == [0, "0"]
    assert (again.decisions[np.uint8(3)], again.decisions[3], again.decisions["3"]) == ("number", "number", "text")
    assert again.prune(keep_last=np.int32(1)).released == [2]


@pytest.mark.parametrize(
    "rules",
    [{"drop_journal": "no"}, {"drop_journal": 1}, {"keep_every": timedelta(1)}, {"thin": np.timedelta64(5, "ns")}],
)
def test_a_rule_of_the_wrong_type_is_never_stored(local_store, rules):
    run = local_store.run("a")
    run.save(0)
    with pytest.raises(UsageError):
        run.set_retention(keep_last=1, **rules)
    assert local_store.run("a").retention is None


def test_a_new_runs_policy_outlives_a_refresh(local_store):
    run = local_store.run("a")
    run.set_retention(keep_last=1)
    for state in range(3):
        run.retry(lambda run, state=state: run.save(state))
    assert [checkpoint.step for checkpoint in run.checkpoints()] == [2]


def test_a_standing_policy_sees_the_batches_of_a_large_commit(local_store):
    run, random = local_store.run("a"), np.random.default_rng(0)
    run.set_retention(max_bytes=20 << 20)
    run.save("tagged")
    run.tag("first")
    for _ in range(2):
        run.save(state := random.integers(0, 256, 14 << 20, np.uint8))
    local_store.gc()
    assert [checkpoint.step for checkpoint in run.checkpoints()] == [0, 2]
    assert np.array_equal(run.load(), state)


@pytest.mark.parametrize("saved_at", [None, 3.0])
def test_replay_to_a_time_stops_inside_a_step(local_store, saved_at):
    run = local_store.run("a")
    run.save("", time=0)
    run.append("a", step=1, time=1)
    run.append("b", step=1, time=3 if saved_at is None else 1)
    run.save("ab", step=1, time=saved_at)
    run.append("c", step=1)
    states = [run.load(time=time, apply=str.__add__) for time in (0.5, 2, 3)]
    assert states == ["", "a" if saved_at is None else "ab", "abc"]


def test_of_two_that_start_a_run_one_wins_and_the_other_can_resume_it(local_store):
    loser = local_store.run("a")

    def start_slowly():
        local_store.run("a").resume(lambda: "winner", params={"n": 1})
        return "loser"

    with pytest.raises(ConflictError):
        loser.resume(start_slowly, params={"n": 1})
    assert loser.retry(lambda run: run.resume(start_slowly, params={"n": 1})) == ("winner", 0)


@pytest.mark.parametrize("arguments", [{"delete": "ab"}, {"changes": [("a", 1)]}])
def test_update_refuses_what_is_not_a_collection_of_paths(local_store, arguments):
    run = local_store.run("a")
    run.save({"a": 0, "b": 0, "ab": 0})
    with pytest.raises(UsageError):
        run.update(**arguments)
    assert run.step == 0


def test_an_argument_of_the_wrong_kind_is_refused_at_the_call(local_store):
    run = local_store.run("a")
    with pytest.raises(UsageError, match="function"):
        run.resume({"n": 0})
    with pytest.raises(UsageError, match="archive_roots"):
        run.add_participant("plugin", {})
    with run.commit() as commit:
        with pytest.raises(UsageError, match="use append"):
            commit.extend({"kind": "birth", "id": 3})
        commit.save(0)
    assert (run.load(), list(run.journal())) == (0, [])


def test_the_cache_keeps_to_its_bound_when_most_pages_are_equal(tmp_path):
    state = [np.zeros(1 << 19) for _ in range(12)]
    for index, array in enumerate(state):
        array[0] = index + 1
    with pagestore.open(tmp_path / "s", cache_bytes=16 << 20) as store:
        tracemalloc.start()
        try:
            store.run("a").save(state)
            held, _ = tracemalloc.get_traced_memory()
        finally:
            tracemalloc.stop()
    assert held < 17 << 20


def test_a_mapped_file_is_saved_by_its_cells(local_store, tmp_path):
    np.save(tmp_path / "u.npy", np.arange(200_000))
    mapped = np.load(tmp_path / "u.npy", mmap_mode="r+")
    loaded = local_store.run("a").save(mapped).load()
    assert np.array_equal(loaded, mapped)
    loaded[0] = -1
    assert mapped[0] == 0


def test_the_reference_names_every_member(local_store):
    reference = (Path(__file__).parents[1] / "docs" / "api.md").read_text()
    sections = dict(re.findall(r"^## `(\w+)`\n(.*?)(?=^## )", reference, re.MULTILINE | re.DOTALL))
    run = local_store.run("a")
    with run.commit() as commit:
        commit.save(0)
    for handle in (local_store, run, commit, commit.checkpoint):
        named = set(re.findall(r"`(\w+)", sections[type(handle).__name__]))
        assert {name for name in dir(handle) if not name.startswith("_")} <= named


def test_a_checkpoint_says_why_it_does_not_pickle_and_a_run_can_be_packed(local_store, tmp_path):
    run = local_store.run("r")
    with pytest.raises(pagestore.UsageError, match="send its step"):
        pickle.dumps(run.save(1))
    local_store.pack(run, tmp_path / "r.pack")
    local_store.unpack(tmp_path / "r.pack", "again")
    assert local_store.run("again").load() == 1
