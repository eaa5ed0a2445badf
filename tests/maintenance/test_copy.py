"""Copying runs between stores."""

import numpy as np
import pytest

import pagestore
from pagestore import ConflictError, NotFoundError, UsageError
from pagestore.maintenance.copy import copy_runs
from pagestore.store import backend_of

STATE_BYTES = 400_000


@pytest.fixture
def source():
    with pagestore.open("memory://") as opened:
        yield opened


def copy(source, target, names=None, **options):
    return copy_runs(backend_of(source), backend_of(target), names, **options)


def state(step, seed=0):
    cells = np.random.default_rng(seed).integers(0, 2**63, STATE_BYTES // 8)
    cells[:step] = 0
    return {"cells": cells, "step": step}


def grow(run, steps, seed=0):
    for step in steps:
        run.save(state(step, seed), step=step)
    return run


def history(store, name):
    """Each checkpoint's id, and the hash of what it loads."""
    return [(point.id, pagestore.state_hash(point.load())) for point in store.run(name, create=False).checkpoints()]


def test_a_store_goes_there_and_back_with_its_deltas_and_what_its_runs_share(source, store):
    run = grow(source.run("parent"), range(4))
    run.append("event")
    grow(run.fork("a fork", step=2), [7])
    run.tag("second", step=1)
    report = copy(source, store)
    assert (report.runs, report.tags) == (["parent", "a fork"], ["second"])
    assert 0.9 * STATE_BYTES < report.sent_bytes < 1.1 * STATE_BYTES
    store.gc()
    with pagestore.open("memory://") as back:
        assert copy(store, back).sent_bytes == report.sent_bytes
        assert back.verify().ok
        for name in source.runs():
            assert history(back, name) == history(source, name)
        assert [entry.event for entry in back.run("parent").journal()] == ["event"]
        assert back.tagged("second").id == run.checkpoint(1).id


def test_a_second_copy_sends_only_what_is_new(source, store):
    run = grow(source.run("a"), range(2))
    copy(source, store)
    again = copy(source, store)
    assert (again.runs, again.up_to_date, again.sent_pages) == ([], ["a"], 0)
    grow(run, [2])
    assert 0 < copy(source, store).sent_bytes < STATE_BYTES / 50
    assert history(store, "a") == history(source, "a")


@pytest.mark.parametrize("order", ["abc", "bca", "cab"])
def test_relatives_that_are_copied_one_at_a_time_share_their_pages(source, store, order):
    run = grow(source.run("a"), [0])
    grow(run.fork("b"), [1])
    grow(run.fork("c"), [2])
    assert sum(copy(source, store, [name]).sent_bytes for name in order) < 1.1 * STATE_BYTES
    assert store.verify().ok


def test_a_run_can_go_on_in_the_target_and_come_back(source, store):
    grow(source.run("a"), [0])
    copy(source, store)
    grow(store.run("a"), [1])
    assert copy(source, store).up_to_date == ["a"]
    assert store.run("a").step == 1
    assert copy(store, source).runs == ["a"]
    assert history(source, "a") == history(store, "a")


@pytest.mark.parametrize("how", ["both went on", "rewound", "unrelated", "events"])
def test_a_run_that_diverged_stays_and_the_others_are_copied(source, store, how):
    run = grow(source.run("a"), range(2))
    if how == "unrelated":
        grow(store.run("a"), [0], seed=1)
    else:
        copy(source, store)
    if how == "both went on":
        grow(store.run("a"), [2], seed=1)
    elif how == "events":
        store.run("a").append("only here")
    elif how == "rewound":
        run.rewind(0)
    grow(run, [2, 3])
    grow(source.run("b"), [0])
    before = backend_of(store).head("run/a").value
    with pytest.raises(ConflictError, match=r"run 'a'.*diverged"):
        copy(source, store)
    assert backend_of(store).head("run/a").value == before
    assert store.runs() == ["a", "b"]


def test_a_prune_is_no_divergence_and_takes_nothing_from_the_target(source, local_store):
    run = grow(source.run("a"), range(4))
    copy(source, local_store)
    run.prune(keep_last=1)
    local_store.run("a").prune(keep_last=3)
    assert copy(source, local_store).up_to_date == ["a"]
    assert len(history(local_store, "a")) == 3
    grow(run, [4]).prune(keep_last=1)
    assert copy(source, local_store).runs == ["a"]
    local_store.gc()
    assert [checkpoint.step for checkpoint in local_store.run("a").checkpoints()] == [1, 2, 3, 4]
    assert history(local_store, "a")[-1:] == history(source, "a")
    assert copy(source, local_store).up_to_date == ["a"]


def test_a_run_that_went_on_differently_from_an_older_copy_of_itself_has_diverged(local_store, tmp_path):
    source = pagestore.open("memory://")
    grow(source.run("a"), range(2))
    source.pack("a", tmp_path / "older")
    source.run("a").save("one way")
    copy(source, local_store)
    source.delete_run("a")
    source.unpack(tmp_path / "older")
    for state in ("another way", "and on"):
        source.run("a").save(state)
    with pytest.raises(ConflictError):
        copy(source, local_store)
    assert local_store.run("a").load() == "one way"


def test_the_target_keeps_events_that_the_source_drops(source, local_store):
    run = source.run("a")
    run.save(0)

    def count(steps):
        for _ in range(steps):
            with run.commit() as commit:
                commit.append(1)
                commit.save(commit.step)

    count(3)
    copy(source, local_store)
    count(1)
    run.prune(keep_last=2, drop_journal=True)
    copy(source, local_store)
    archive = local_store.run("a")
    archive.prune(keep_last=1)
    assert [archive.load(step, apply=int.__add__) for step in range(5)] == list(range(5))
    assert local_store.verify().ok
    count(3)
    run.prune(keep_last=1, drop_journal=True)
    with pytest.raises(ConflictError, match="gap"):
        copy(source, local_store)
    assert len(list(local_store.run("a").journal())) == 4


def test_a_tag_of_another_checkpoint_stays(source, local_store):
    run = grow(source.run("a"), range(2))
    copy(source, local_store)
    run.tag("best", step=0)
    local_store.run("a").tag("best", step=1)
    with pytest.raises(ConflictError, match="tag 'best'"):
        copy(source, local_store)
    assert local_store.tagged("best").step == 1


def test_only_the_named_runs_and_their_tags_are_copied(source, local_store):
    for name in "ab":
        grow(source.run(name), [0]).tag(f"of {name}")
    for names, error in ((["a", "absent"], NotFoundError), ("a", UsageError)):
        with pytest.raises(error):
            copy(source, local_store, names)
    assert local_store.runs() == []
    copy(source, local_store, ["a"])
    assert (local_store.runs(), list(local_store.tags())) == (["a"], ["of a"])


def test_an_effect_that_either_side_delivered_is_not_pending(source, store):
    run = source.run("a")
    with run.commit() as commit:
        commit.save({})
        for effect in "xyz":
            commit.emit(effect)
    x, _, z = run.outbox.pending()
    copy(source, store)
    run.outbox.acknowledge(x.delivery_id)
    store.run("a").outbox.acknowledge(z.delivery_id)
    copy(source, store)
    assert [pending.effect for pending in store.run("a").outbox.pending()] == ["y"]


def test_an_interrupted_copy_leaves_whole_runs_and_can_be_repeated(source, store):
    for seed, name in enumerate("ab"):
        grow(source.run(name), [0], seed)

    def interrupt(phase, done, total):
        if store.runs():
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        copy(source, store, progress=interrupt)
    assert store.runs() == ["a"]
    report = copy(source, store)
    assert (report.runs, report.up_to_date) == (["b"], ["a"])
    assert history(store, "b") == history(source, "b")


def test_a_copy_outlasts_a_collection_of_the_target(source, store):
    run = grow(source.run("a"), range(2))
    copy(source, store)
    grow(run.fork("b"), [2])

    def collect(phase, done, total):
        store.delete_run("a")
        store.gc()

    copy(source, store, ["b"], progress=collect)
    store.gc()
    assert history(store, "b") == history(source, "b")
