from copy import copy

import numpy as np
import pytest

import pagestore
from pagestore import ConflictError, MissingPageError, NotFoundError, ReplayError, UnsupportedValueError, UsageError
from pagestore.history.log import Log
from pagestore.history.segments import Chain
from pagestore.run import open_run_of, view_of
from tests.damage import delete_page


def add(state, event):
    return state + event


def counting_run(store, name="a", steps=10, every=4):
    """Event n adds n at step n, at time n / 10."""
    run, total = store.run(name), 0
    run.save(0, time=0)
    for step in range(1, steps + 1):
        total += step
        with run.commit(time=step / 10) as commit:
            if step % every == 0:
                commit.save(total)
            commit.append(step)
    return run


def test_replay_reaches_any_step_or_time(store):
    run = counting_run(store)
    assert [run.load(step=step, apply=add) for step in range(11)] == [n * (n + 1) // 2 for n in range(11)]
    assert (run.load(time=0.65, apply=add), run.load(apply=add), run.resume(pytest.fail, apply=add)) == (
        21,
        55,
        (55, 10),
    )
    assert [(entry.step, entry.event) for entry in run.journal(3, 6)] == [(3, 3), (4, 4), (5, 5)]
    with pytest.raises(NotFoundError):
        run.load(step=11, apply=add)


def test_events_are_never_dropped_silently(store):
    run = counting_run(store)
    for call in (run.load, lambda: run.load(time=0.5), lambda: run.update({(): 1})):
        with pytest.raises(ReplayError, match="apply="):
            call()
    with pytest.raises(NotFoundError, match="apply="):
        run.load(step=5)
    assert store.run(run.name).resume(int) == (36, 8)
    with pytest.raises(ReplayError, match="apply="):  # It neither replays the later events nor appends them again.
        again = store.run(run.name)
        again.save(again.resume(int)[0], step=20)
    assert (run.load(step=8), run.checkpoint().load(), run.load(time=0.45)) == (36, 36, 10)


def test_a_change_outside_events_is_found_when_its_checkpoint_is_pruned(store):
    run = counting_run(store, steps=4)
    run.save(999)
    run.append(1)
    run.save(1000)
    assert run.load(step=6, apply=add) == 1000
    assert run.prune(keep_last=1).kept == [0, 7]
    store.gc()
    assert run.load(step=4, apply=add) == 10
    for step in (5, 6):
        with pytest.raises(ReplayError, match="step 5"):
            run.load(step=step, apply=add)


def test_a_pruned_step_without_a_journal_is_not_replaced_by_an_older_one(local_store):
    run = local_store.run("a")
    for step in range(5):
        run.save(step)
    run.prune(keep_every=4)
    run.append(1)
    with pytest.raises(NotFoundError):
        run.load(step=2, apply=add)


def test_fork_and_rewind_work_between_checkpoints(store):
    run = counting_run(store)
    fork = run.fork("b", step=6)
    fork.append(100)
    run.rewind(step=5)
    run.append(-1, time=0.55)
    store.gc()
    assert (fork.load(apply=add), run.load(apply=add)) == (121, 14)
    assert [entry.event for entry in store.run("a").journal()] == [1, 2, 3, 4, 5, -1]
    assert store.verify().ok


def test_two_workers_a_crash_and_a_compensating_event(store):
    store.run("a").save(0)
    workers = {1: store.run("a"), 2: store.run("a")}
    conflicts = []

    def commit_once(amount, checkpoint, interruption=None):
        def change(run):
            total = run.load(apply=add)
            if interruption and not conflicts:
                conflicts.append(amount)
                interruption()
            with run.commit() as commit:
                commit.append(amount)
                if checkpoint:
                    commit.save(total + amount)

        workers[amount].retry(change)

    commit_once(2, False, interruption=lambda: commit_once(1, False))
    commit_once(1, True)
    commit_once(2, False)
    recovered = store.run("a")
    assert (conflicts, recovered.checkpoint().load(), recovered.load(apply=add)) == ([2], 4, 6)
    recovered.append(-2)
    assert recovered.load(apply=add) == 4
    assert [entry.event for entry in recovered.journal()] == [1, 2, 1, 2, -2]


def test_retry_gives_up(local_store):
    def always_late(run):
        local_store.run("a").append(0)
        run.append(1)

    with pytest.raises(ConflictError):
        local_store.run("a").retry(always_late, attempts=3)
    assert len(list(local_store.run("a").journal())) == 3


def test_a_commit_is_all_or_nothing(store):
    run = store.run("a")
    run.save(0)
    with pytest.raises(UnsupportedValueError), run.commit() as commit:
        commit.save(1)
        commit.extend([1, 2])
        commit.decide("k", 1)
        commit.retain("r", 1)
        commit.emit("e")
        commit.append(lambda: 0)
    run = store.run("a")
    assert (run.step, list(run.journal()), dict(run.decisions), run.outbox.pending()) == (0, [], {}, [])
    with pytest.raises(UsageError, match="ended"):
        commit.append(1)


def test_events_are_captured_at_the_call_and_share_nothing(local_store):
    run, event = local_store.run("a"), {"list": [0], "array": np.zeros(2)}
    with run.commit() as commit:
        commit.append(event)
        event["list"][0] = event["array"][0] = 1
        commit.extend([event] * 2000)
        event["list"][0] = 2
    events = [entry.event for entry in run.journal()]
    assert [(each["list"], each["array"][0]) for each in events] == [([0], 0)] + [([1], 1)] * 2000
    assert events[1] is not events[2]


def test_a_range_reads_only_its_own_segments(local_store):
    run = counting_run(local_store, steps=60, every=100)
    delete_page(local_store, next(view_of(run).timeline.journal.log.entries(view_of(run).reader)).id)
    assert [entry.event for entry in run.journal(40, 42)] == [40, 41]
    with pytest.raises(MissingPageError):
        list(run.journal())


@pytest.mark.parametrize("fault", ["gap", "reordering", "another lineage"])
def test_a_broken_chain_is_an_error(local_store, fault):
    run, other = counting_run(local_store, steps=3), local_store.run("b")
    for event in (7, 2):
        other.append(event, step=other.step + 1 if other.step else 1)
    first, second, third = view_of(run).timeline.journal.log.levels[0]
    foreign = view_of(other).timeline.journal.log.newest
    entries = {"gap": [first, third], "reordering": [first, third, second], "another lineage": [first, foreign, third]}
    broken = copy(view_of(run).timeline)
    broken.journal = Chain(Log([entries[fault]]), broken.journal.end)
    open_run_of(run).rewrite(lambda timeline, writer: broken)
    for read in (lambda: list(run.journal()), lambda: run.load(apply=add)):
        with pytest.raises(ReplayError):
            read()
    assert not local_store.verify().ok


def test_dropping_the_journal_is_explicit_and_changes_no_id(store):
    run = counting_run(store, steps=14)
    kept = run.checkpoints(last=2)
    assert run.prune(keep_last=2).kept == [0, 8, 12]
    report = run.prune(keep_last=2, drop_journal=True)
    assert (report.kept, report.dropped_events, run.checkpoints()) == ([8, 12], 8, kept)
    store.gc()
    assert run.load(step=10, apply=add) == 55
    assert [entry.step for entry in run.journal(9)] == [entry.step for entry in run.journal()] == list(range(9, 15))
    for call in (lambda: list(run.journal(8)), lambda: run.load(step=6, apply=add)):
        with pytest.raises(NotFoundError):
            call()
    run.rewind(step=8)
    run.append(1)
    assert run.load(apply=add) == 37


@pytest.mark.parametrize("step_went_on", [False, True])
def test_a_tagged_checkpoint_outlives_its_journal(local_store, step_went_on):
    run = counting_run(local_store, steps=1, every=1)
    if step_went_on:
        run.append(10, step=1)
    run.tag("t", step=1)
    with run.commit() as commit:
        commit.append(2)
        commit.save(run.load(apply=add) + 2)
    run.prune(keep_last=1, drop_journal=True)
    assert run.load(step=1) == 1
    if step_went_on:
        with pytest.raises(NotFoundError, match="dropped"):
            run.load(step=1, apply=add)
    else:
        assert run.load(step=1, apply=add) == 1
    run.rewind(1)
    run.append(5)
    run.append(6)
    assert [entry.event for entry in run.journal(2)] == [5, 6]


def test_the_journal_is_whole_from_the_first_checkpoint_after_its_dropped_part(local_store):
    run = counting_run(local_store, steps=2, every=1)
    run.tag("t", step=1)
    run.prune(keep_last=1, drop_journal=True)
    fork = run.fork("b", step=1)
    fork.save(1)
    fork.append(5)
    assert [entry.event for entry in fork.journal(2)] == [5]


def test_a_reducer_that_forgets_to_return_is_told(local_store):
    with pytest.raises(ReplayError, match="returned None"):
        counting_run(local_store).load(apply=lambda state, event: None)


def test_replay_starts_again_at_a_discontinuity():
    run = counting_run(pagestore.open("memory://"), steps=4)
    with run.commit() as commit:
        commit.update({(): 500})
        commit.append("a correction, which the reducer does not understand")
        commit.mark_discontinuity()
    run.append(1)
    run.save(501)
    assert run.prune(keep_last=1).kept == [0, 5, 7]
    assert run.load(step=6, apply=add) == 501
