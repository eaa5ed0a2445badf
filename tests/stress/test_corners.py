"""Orders of events that are too rare for the short scenarios to meet."""

from contextlib import suppress

import numpy as np
import pytest

import pagestore
from pagestore import ConflictError, NotFoundError, ReplayError


def add(state, event):
    return {"n": state["n"] + event}


@pytest.mark.parametrize("saves", [14, 15, 16])
def test_a_commit_keeps_a_page_that_was_only_a_delta_base(new_location, saves):
    generator = np.random.default_rng(0)
    array = generator.random(20_000)
    first = array.copy()
    with pagestore.open(new_location("lmdb"), cache_bytes=0) as store:
        run = store.run("a")
        run.save({"a": array})
        for index in range(saves):
            array[index] += 1
            run.save({"a": array})
        run.prune(keep_last=1)
        with run.commit() as commit:
            # The writer looks at the first version as a base for "a", has no use for it, and meets it again as "b".
            commit.save({"a": generator.random(20_000), "b": first})
            store.gc(compact=True)
        assert np.array_equal(store.run("a").load(path=("b",)), first)


def test_a_stale_handle_never_tags_another_checkpoint(local_store):
    run = local_store.run("a")
    for step in range(4):
        with run.commit() as commit:
            commit.save({"n": step})
            commit.append(1)
    stale = local_store.run("a")
    run.prune(keep_last=1)
    with pytest.raises(NotFoundError):
        stale.tag("t", 2)
    assert not local_store.tags()


@pytest.mark.parametrize(
    "change",
    [
        lambda commit: commit.append(1),
        lambda commit: commit.update({("n",): 5}),
        lambda commit: commit.decide(3, "yes"),
        lambda commit: commit.emit("mail"),
    ],
)
@pytest.mark.parametrize("archives", [False, True])
def test_a_stale_commit_whose_pages_are_collected_is_a_conflict(local_store, change, archives):
    with local_store.run("a").commit() as commit:
        commit.save({"n": 0})
        for key in range(100):
            commit.decide(key, "yes")
        if archives:
            commit.retain("cold", [1])
    stale = local_store.run("a")
    local_store.delete_run("a")
    local_store.gc()
    with pytest.raises(ConflictError), stale.commit() as commit:
        change(commit)


@pytest.fixture
def cut_off(local_store):
    """A run whose step 1 is kept by a tag, and whose journal starts after step 2."""
    run = local_store.run("a")
    run.save({"n": 0})
    with run.commit(1) as commit:
        commit.append(1)
        commit.save({"n": 1})
    run.append(10, step=1)
    run.tag("t", 1)
    with run.commit(2) as commit:
        commit.append(1)
        commit.save({"n": 12})
    assert run.load(1, apply=add) == {"n": 11}
    run.prune(keep_last=1, drop_journal=True)
    return run


def test_replay_never_leaves_out_dropped_events(cut_off):
    with suppress(NotFoundError):
        assert cut_off.load(1, apply=add) == {"n": 11}
    assert cut_off.load(1) == {"n": 1}


def test_the_journal_goes_on_after_a_rewind_to_before_its_start(cut_off):
    cut_off.rewind(1)
    cut_off.append(5)
    cut_off.append(6)
    assert [entry.event for entry in cut_off.journal(2)] == [5, 6]


def test_a_fork_at_a_pruned_step_never_resumes_from_another_steps_state(local_store):
    run = local_store.run("a")
    for step in range(6):
        with run.commit() as commit:
            commit.save({"n": step})
            if step == 1:
                commit.append("a note")
    run.prune(keep_every=2)
    with pytest.raises((NotFoundError, ReplayError)):
        run.fork("b", 3).resume(dict)


def test_a_stale_replay_never_gives_a_later_commits_state(local_store):
    run = local_store.run("a")
    run.save({"n": 0})
    run.append(1, step=1)
    stale = local_store.run("a")
    with run.commit(1) as commit:
        commit.append(10)
        commit.save({"n": 11})
    run.prune(keep_last=1, drop_journal=True)
    local_store.gc()
    with suppress(NotFoundError):
        assert stale.load(apply=add) == {"n": 1}
