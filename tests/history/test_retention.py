import time
from datetime import timedelta

import numpy as np
import pytest

import pagestore
from pagestore import ConflictError, UsageError


def run_of(steps, store=None):
    run = (store or pagestore.open("memory://")).run("a")
    for step in steps:
        run.save(step, step=step)
    return run


def steps_of(run):
    return [checkpoint.step for checkpoint in run.checkpoints()]


def test_rules_add_up_and_a_dry_run_changes_nothing(store):
    run = run_of(range(23), store)
    planned = run.prune(keep_last=2, keep_every=10, dry_run=True)
    assert (planned.kept, len(steps_of(run))) == ([0, 10, 20, 21, 22], 23)
    assert run.prune(keep_every=10).kept == steps_of(store.run("a")) == [0, 10, 20, 22]


def test_age(monkeypatch):
    run, now = run_of(range(3)), time.time()
    monkeypatch.setattr(time, "time", lambda: now + 7200)
    for step in (3, 4):
        run.save(step)
    assert run.prune(keep_within=timedelta(hours=1)).kept == [3, 4]
    monkeypatch.setattr(time, "time", lambda: now + 99_999)
    assert run.prune(keep_within=60).kept == [4]


def test_thinning_as_you_go_equals_thinning_at_the_end():
    steps = range(3, 1000, 3)
    at_the_end, as_it_goes = run_of(steps), run_of([])
    for step in steps:
        as_it_goes.save(step, step=step)
        as_it_goes.prune(thin=4)
    kept = at_the_end.prune(thin=4).kept
    assert kept == steps_of(as_it_goes)
    assert (kept[0], kept[-3:]) == (3, [993, 996, 999])
    assert 20 < len(kept) < 40


def test_limits_keep_an_unbroken_newest_part():
    run, rng = run_of([]), np.random.default_rng(0)
    for size in (10, 10, 900_000, 100_000, 100_000):
        run.save(rng.bytes(size))
    assert run.prune(max_bytes=500_000).kept == [3, 4]
    assert run.prune(max_bytes=1).kept == [4]
    for _ in range(4):
        with run.commit() as commit:
            commit.extend([1] * 10)
            commit.save(0)
    assert run.prune(max_events=25, dry_run=True).kept == [4, 6, 7, 8]
    assert run.prune(max_events=25, drop_journal=True).kept == [6, 7, 8]
    assert len(list(run.journal())) == 20


def test_a_standing_policy_outlives_the_handle_and_respects_tags(store):
    run = store.run("a")
    run.set_retention(keep_last=2)
    run.save(0)
    run.tag("start")
    for step in range(1, 6):
        store.run("a").save(step)
    run.refresh()
    assert steps_of(run) == [0, 4, 5]
    run.set_retention()
    run.save(6)
    assert steps_of(run) == [0, 4, 5, 6]


def test_a_tag_keeps_its_history_when_the_run_is_gone(store):
    run = store.run("a")
    with run.commit() as commit:
        commit.decide("k", 1)
        commit.save("tagged")
    checkpoint = run.tag("t")
    assert run.tag("t", step=0) == checkpoint
    run.save("later")
    with pytest.raises(ConflictError):
        run.tag("t")
    store.delete_run("a")
    store.gc()
    assert store.tags() == {"t": checkpoint}
    assert (store.tagged("t").load(), dict(store.tagged("t").decisions)) == ("tagged", {"k": 1})


def test_a_stale_handle_cannot_tag_a_pruned_checkpoint(local_store):
    run = local_store.run("a")
    for step in range(4):
        with run.commit() as commit:
            commit.save(step)
            commit.append(step)
    stale = local_store.run("a")
    run.prune(keep_last=1)
    with pytest.raises(pagestore.NotFoundError):
        stale.tag("t", step=2)
    assert not local_store.tags()


@pytest.mark.parametrize("rules", [{}, {"keep_last": 0}, {"keep_last": "3"}, {"keep_lats": 3}, {"drop_journal": True}])
def test_rules_that_make_no_sense_drop_nothing(rules):
    run = run_of(range(3))
    with pytest.raises(UsageError):
        run.prune(**rules)
    assert steps_of(run) == [0, 1, 2]
