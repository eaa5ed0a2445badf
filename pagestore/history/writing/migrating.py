"""Moves a run on to another environment, by saving its converted newest state in that state's place."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

from pagestore.errors import UsageError
from pagestore.history.journal import Reducer, require_no_events_after
from pagestore.history.lookup import find_checkpoint
from pagestore.history.stored_checkpoint import StoredCheckpoint
from pagestore.history.writing.open_run import OpenRun
from pagestore.history.writing.resuming import resumed
from pagestore.support.awaitables import not_awaitable
from pagestore.surroundings.attributes import ABSENT
from pagestore.surroundings.keeper import left_as_they_are


def migrate(run: OpenRun, convert: Callable[[Any], Any], apply: Reducer | None, allow_pickle: bool) -> StoredCheckpoint:
    """See `Run.migrate`."""
    if run.author.environment is None:
        raise UsageError("declare the environment to move on to, with store.run(name, environment=...)")
    if apply is not None and find_checkpoint(run.view).entry.start < run.view.timeline.journal.end.size:
        _checkpoint_the_newest_event(run, apply, allow_pickle)
    newest = find_checkpoint(run.view)
    require_no_events_after(run.view, newest.entry)
    state, kept = newest.load_with_surroundings(allow_pickle)
    state = not_awaitable(convert(state), "the migration")
    if state is None:
        raise UsageError("the migration returned None; it must return the new state")
    streams = {} if run.view.timeline.is_inherited(newest.entry) else kept.generators
    kept = replace(kept, generators=streams, state=ABSENT if kept.state is ABSENT else state)
    with run.changing():
        snapshot = run.author.snapshot(run.landed, state, None, allow_pickle, kept)
        return run.checkpoint(
            None, None, lambda commit: commit.save_snapshot(snapshot), correcting=True, migrating=True
        )


def _checkpoint_the_newest_event(run: OpenRun, apply: Reducer, allow_pickle: bool) -> None:
    """Under the old environment, so that the state before the migration has a checkpoint."""
    old = OpenRun(run.store, run.view, run.view.read(lambda view: view.context.environment))
    with left_as_they_are():
        state, step = resumed(old.view, old.author, lambda saved: saved.load_with_surroundings(allow_pickle), apply)
        with old.changing():
            is_taken = find_checkpoint(old.view).step == step
            old.checkpoint(
                step, None, lambda commit: commit.save(state, allow_pickle=allow_pickle), correcting=is_taken
            )
    run.landed = old.view
