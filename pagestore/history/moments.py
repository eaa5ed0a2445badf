"""Which step a simulated time means."""

from pagestore.errors import NotFoundError
from pagestore.history.log import Entry, Log
from pagestore.history.manifest import Manifest
from pagestore.history.segments import in_steps
from pagestore.history.timeline import Witness
from pagestore.history.view import View

# A recorded time counts as the one asked for if it is this near, as a share of that time and of the gap before it.
_SHARE_OF_THE_TIME, _SHARE_OF_THE_GAP = 1e-9, 1e-6


def as_recorded(view: View, time: float) -> float:
    """The time, or the recorded one that is only a rounding error later: 3 × 0.1 is more than 0.3."""
    logs = _timed_logs(view)
    after = [entry.time for log in logs if (entry := _first_after(view, log, time)) and entry.time is not None]
    if not after or min(after) - time > _SHARE_OF_THE_TIME * abs(time):
        return time
    before = [entry.time for entry in _last_by(view, time) if entry.time is not None]
    return min(after) if not before or min(after) - time <= _SHARE_OF_THE_GAP * (min(after) - max(before)) else time


def is_by(moment: float, time: float) -> bool:
    """Whether a moment is at or before the time, but for a rounding error."""
    return moment - time <= _SHARE_OF_THE_TIME * abs(time)


def step_at(view: View, time: float) -> int:
    """The last step that is recorded at or before the time. Raises if that may have been one that is gone."""
    entries, timeline = _last_by(view, time), view.timeline
    if not entries:
        raise NotFoundError(f"run {view.name!r} has nothing at or before time {time}")
    step = max(entry.step for entry in entries)
    base = timeline.checkpoint_before(view.reader, step)
    is_journalled = timeline.journal.log.newest is not None and (base is None or base.start >= timeline.journal.start)
    if base and not is_journalled:
        require_none_pruned(view, base, time)
    return step


def require_no_unrecorded_steps(view: View, step: int, time: float) -> None:
    """The driver commits no step that noted nothing, so a later one than `step` may be the last by that time."""
    timeline, reader = view.timeline, view.reader
    witness = timeline.witnesses.last(reader, lambda entry: entry.step <= step)
    following = next(in_steps(timeline.witnesses, reader, step + 1, None), None)
    is_at_that_time = witness is not None and witness.time is not None and is_by(time, witness.time)
    if following and following.step > step + 1 and Witness.of(following).sketch and not is_at_that_time:
        raise NotFoundError(
            f"time {time} lies between steps {step} and {following.step} of run {view.name!r}, and the driver recorded "
            "no times there; fork by step"
        )


def require_none_pruned(view: View, checkpoint: Entry, time: float) -> None:
    """The checkpoint is the last kept one by that time. It stands for the time only if no later one was pruned."""
    reader = view.reader
    later = in_steps(view.timeline.checkpoints, reader, checkpoint.step + 1, None)
    if checkpoint.time == time or (following := next(later, None)) is None:
        return
    manifest = Manifest.read(reader, following.id)
    while manifest.corrected:
        manifest = Manifest.read(reader, manifest.corrected)
    if manifest.parent != checkpoint.id:
        raise NotFoundError(
            f"the checkpoint of run {view.name!r} at time {time} was pruned. The last kept one before is at step "
            f"{checkpoint.step}, time {checkpoint.time}; run.checkpoint(time=...) gives that one"
        )


def _timed_logs(view: View) -> tuple[Log, ...]:
    return view.timeline.checkpoints, view.timeline.journal.log, view.timeline.witnesses


def _last_by(view: View, time: float) -> list[Entry]:
    return [entry for log in _timed_logs(view) if (entry := log.last(view.reader, lambda entry: entry.is_by(time)))]


def _first_after(view: View, log: Log, time: float) -> Entry | None:
    if log.last(view.reader, lambda entry: entry.time is not None) is None:
        return None
    entries = log.entries(view.reader, lambda entry: entry.is_by(time))
    return next((entry for entry in entries if entry.time is not None and entry.time > time), None)
