"""A prune, a rewind, a deletion or an overwrite can be taken back, until someone collects."""

import numpy as np
import pytest

import pagestore
from pagestore import ConflictError, NotFoundError, UsageError
from pagestore.history import undo
from pagestore.history.writing import upkeep
from pagestore.run import view_of
from pagestore.store import backend_of

MISTAKES = {
    "prune": lambda store: store.run("r").prune(keep_last=1, drop_journal=True),
    "rewind": lambda store: store.run("r").rewind(2),
    "deletion": lambda store: store.delete_run("r"),
    "overwrite": lambda store: store.run("r", overwrite=True),
}


def state(step):
    return np.random.default_rng(step).random(5000)


@pytest.fixture
def six_steps(store):
    run = store.run("r")
    for step in range(6):
        with run.commit(step) as commit:
            commit.save(state(step))
            commit.append(step)
            commit.decide(step, -step)
            commit.emit(step)
    run.outbox.acknowledge(*[effect.delivery_id for effect in run.outbox.pending(4)])
    return store


def pending(run):
    return [effect.effect for effect in run.outbox.pending()]


def require_six_steps(run):
    assert [checkpoint.step for checkpoint in run.checkpoints()] == [*range(6)]
    for step in range(6):
        np.testing.assert_equal(run.load(step), state(step))
    assert [entry.event for entry in run.journal()] == [*range(6)]
    assert dict(run.decisions) == {step: -step for step in range(6)}


@pytest.mark.parametrize("mistake", MISTAKES)
def test_it_comes_back_whole_and_once(six_steps, mistake):
    MISTAKES[mistake](six_steps)
    run = six_steps.undo("r")
    assert (run.name, six_steps.runs()) == ("r", ["r"])
    require_six_steps(run)
    assert [effect.effect for effect in run.outbox.pending()] == [4, 5]
    with pytest.raises(NotFoundError, match="no prune, rewind"):
        six_steps.undo("r")
    six_steps.gc()
    assert run.save(state(6)).step == 6
    assert six_steps.verify().ok


@pytest.mark.parametrize("mistake", MISTAKES)
def test_a_run_that_has_gone_on_stays_as_it_is(six_steps, mistake):
    MISTAKES[mistake](six_steps)
    six_steps.run(f"r-before-{mistake}").save("in the way")
    newer = six_steps.run("r")
    newer.save("new")
    old = six_steps.undo("r")
    assert old.name == f"r-before-{mistake}-2"
    six_steps.gc(compact=True)
    require_six_steps(old)
    # Each effect that was not delivered is pending in exactly one of the two.
    assert (pending(old), pending(newer)) == (([], [4, 5]) if mistake == "prune" else ([4, 5], []))
    assert six_steps.run("r").load() == "new"
    newer.save("its handle goes on")


@pytest.mark.parametrize("mistake", MISTAKES)
def test_only_a_real_gc_ends_it(six_steps, mistake):
    MISTAKES[mistake](six_steps)
    kept = six_steps.usage().undo_bytes
    assert kept > 3 * 30_000
    assert six_steps.gc(dry_run=True).deleted_bytes >= kept * 0.9
    assert six_steps.usage().undo_bytes == kept
    assert six_steps.gc().deleted_bytes >= kept * 0.9
    with pytest.raises(NotFoundError, match="until someone runs gc"):
        six_steps.undo("r")


def test_a_standing_policy_neither_frees_nor_replaces_it(six_steps, monkeypatch):
    monkeypatch.setattr(upkeep, "_LEAST_BYTES", 100_000)
    run = six_steps.run("r", overwrite=True)
    run.set_retention(keep_last=1)
    for step in range(100):
        run.save(state(100 + step))
    assert six_steps.usage().garbage_bytes < 50 * 40_000
    old = six_steps.undo("r")
    assert old.retention is None
    require_six_steps(old)


def test_a_change_that_drops_nothing_or_fails_does_not_replace_it(six_steps):
    stale, run = six_steps.run("r"), six_steps.run("r")
    run.prune(keep_last=2)
    run.outbox.deliver(lambda effect: None)
    run.prune(keep_last=2)
    run.rewind(5)
    run.set_retention(keep_last=50)
    with pytest.raises(ConflictError):
        stale.rewind(0)
    restored = six_steps.undo("r")
    assert (restored.name, restored.retention.keep_last) == ("r", 50)
    require_six_steps(restored)


def test_only_the_last_change_is_kept(six_steps):
    six_steps.run("r").prune(keep_last=3)
    six_steps.run("r").prune(keep_last=1)
    assert six_steps.usage().undo_bytes < 3 * 40_000
    assert [checkpoint.step for checkpoint in six_steps.undo("r").checkpoints()] == [0, 3, 4, 5]


@pytest.mark.parametrize("goes_on", [False, True])
def test_a_change_that_is_killed_before_it_lands_leaves_the_one_before(six_steps, goes_on):
    run = six_steps.run("r")
    run.prune(keep_last=3)
    with pytest.raises(KeyboardInterrupt), undo.undoable(backend_of(six_steps), view_of(run).head, "deletion", None):
        raise KeyboardInterrupt
    if goes_on:
        run.save("later")
    require_six_steps(six_steps.undo("r"))


def test_a_notebook_cell_can_be_run_again(store):
    handles = []
    for attempt in range(3):
        handles.append(store.run("r", overwrite=True))
        state, step = handles[-1].resume(lambda attempt=attempt: attempt, params={"dt": attempt})
        assert (state, step) == (attempt, 0)
        handles[-1].save("end", 1)
    with pytest.raises(ConflictError, match="overwritten"):
        handles[0].save("again", 0)
    with pytest.raises(ConflictError):
        handles[0].save("later", 9)
    store.run("r", overwrite=True)
    store.run("r", overwrite=True)
    assert store.undo("r").params == {"dt": 2}


def test_a_long_name_and_a_store_that_may_not_change(local_store):
    name = "é" * 100
    local_store.run(name).save("old")
    local_store.run(name, overwrite=True).save("new")
    with pagestore.open(local_store.location, readonly=True) as reader:
        for change in (lambda: reader.undo(name), lambda: reader.run(name, overwrite=True)):
            with pytest.raises(UsageError, match="readonly"):
                change()
    assert local_store.undo(name).load() == "old"


def test_a_rewound_effect_is_pending_again_whatever_was_delivered_around_it(store):
    run = store.run("r")
    for step in range(6):
        with run.commit() as commit:
            commit.save(step)
            commit.emit(step)
    run.outbox.acknowledge(run.outbox.pending()[4].delivery_id)
    run.rewind(2)
    assert run.outbox.deliver(lambda effect: None) == 3
    assert pending(store.undo("r")) == [3, 5]


def test_a_deleted_run_keeps_the_effects_that_its_backup_lacks(store):
    run, backup = store.run("r"), pagestore.open("memory://")
    for step in range(4):
        with run.commit() as commit:
            commit.save(step)
            commit.emit(step)
        if step == 1:
            store.copy_to(backup)
    store.delete_run("r")
    backup.copy_to(store)
    assert (pending(store.undo("r")), pending(store.run("r"))) == ([2, 3], [0, 1])


def test_a_prune_that_a_backup_has_made_good_is_undone_in_place(local_store):
    run = local_store.run("a")
    for step in range(4):
        run.save(step)
    run.prune(keep_last=3)
    with pagestore.open("memory://") as backup:
        local_store.copy_to(backup)
        run.prune(keep_last=1)
        backup.copy_to(local_store)
    assert [checkpoint.step for checkpoint in local_store.undo("a").checkpoints()] == [1, 2, 3]
    assert local_store.runs() == ["a"]
