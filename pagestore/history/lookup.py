"""Finds a run's checkpoints and states by step or by time."""

from functools import partial
from itertools import islice
from typing import Any

from pagestore.errors import NotFoundError, UsageError
from pagestore.history.environment import Environment
from pagestore.history.journal import Reducer, require_no_events_after
from pagestore.history.log import Entry
from pagestore.history.moments import as_recorded, require_none_pruned, step_at
from pagestore.history.rebuilding import Rebuilding
from pagestore.history.segments import in_steps
from pagestore.history.stored_checkpoint import StoredCheckpoint
from pagestore.history.view import View
from pagestore.support.names import checked_step, checked_time
from pagestore.values.paths import Path, follow


def checked_point(known: View, step: int | None, time: float | None) -> tuple[int | None, float | None]:
    """The step or the time that a user gave, checked. A time within rounding of a recorded one becomes that one."""
    if step is not None and time is not None:
        raise UsageError("give a step or a time, not both")
    if time is None:
        return None if step is None else checked_step(step), None
    given = checked_time(time)
    return None, known.read(lambda view: as_recorded(view, given))


def last_step_by(known: View, step: int | None, time: float) -> int:
    """The last recorded step by that time. Giving a step too is an error."""
    when = checked_point(known, step, time)[1]
    assert when is not None
    return known.read(lambda view: step_at(view, when))


def find_checkpoint(known: View, step: int | None = None, time: float | None = None) -> StoredCheckpoint:
    """The one at exactly `step`, or the last at or before `time`, or the newest. `checked_point` gives those."""
    if (newest := known.timeline.checkpoints.newest) is None:
        raise NotFoundError(f"run {known.name!r} has no checkpoint yet")
    last_step = newest.step if step is None else min(step, newest.step)

    def find(view: View) -> StoredCheckpoint:
        entry = view.timeline.checkpoints.last(view.reader, lambda each: each.step <= last_step and each.is_by(time))
        if entry is None or step not in (None, entry.step):
            point = f"step {step}" if time is None else f"or before time {time}"
            hint = f"; the one before is at step {entry.step}" if entry else ""
            raise NotFoundError(f"run {known.name!r} has no checkpoint at {point}{hint}")
        return StoredCheckpoint(view, entry)

    return known.read(find)


def list_checkpoints(
    known: View, start: int | None = None, stop: int | None = None, last: int | None = None
) -> list[StoredCheckpoint]:
    """Those with `start <= step < stop`, oldest first; with `last`, only so many of the newest."""
    end = (known.timeline.step or 0) + 1
    if stop is not None:
        end = min(end, checked_step(stop))
    first = None if start is None else checked_step(start)

    def entries(view: View) -> list[Entry]:
        log = view.timeline.checkpoints
        if last is None:
            return list(in_steps(log, view.reader, first, end))
        newest = islice(log.through(view.reader, lambda entry: entry.step < end).backwards(view.reader), max(last, 0))
        return [entry for entry in newest if first is None or entry.step >= first][::-1]

    return known.read(lambda view: [StoredCheckpoint(view, entry) for entry in entries(view)])


def load_state(
    known: View,
    step: int | None,
    time: float | None,
    path: Path,
    *,
    apply: Reducer | None,
    environment: Environment | None,
    allow_pickle: bool,
) -> Any:
    """The state of that very point, or its part at `path`. An earlier state never stands in for it."""
    if apply is not None:
        load = partial(StoredCheckpoint.load, allow_pickle=allow_pickle)
        return follow(known.read(lambda at: Rebuilding(known, at, apply, environment, load).state_at(step, time)), path)
    try:
        checkpoint = find_checkpoint(known, step, time)
    except NotFoundError as error:
        if step is None or known.timeline.journal.log.newest is None:
            raise
        raise NotFoundError(f"{error}; pass apply= to replay the journal up to that step") from None
    if step is None:
        require_no_events_after(known, checkpoint.entry, time)
    if time is not None:
        known.read(lambda view: require_none_pruned(view, checkpoint.entry, time))
    if environment is not None:
        checkpoint = checkpoint if step is None else checkpoint.as_under(environment)
        checkpoint.check_environment(environment)
    return checkpoint.load(path, allow_pickle=allow_pickle)
