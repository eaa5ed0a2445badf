"""Rebuilds the state of a step from a checkpoint and the events after it."""

from collections.abc import Callable
from typing import Any, NamedTuple

from pagestore.errors import NotFoundError, ReplayError
from pagestore.history.environment import Environment
from pagestore.history.journal import Reducer, replay, witnesses_after
from pagestore.history.log import Entry
from pagestore.history.moments import step_at
from pagestore.history.stored_checkpoint import StoredCheckpoint
from pagestore.history.timeline import DISCONTINUITY, flags_of
from pagestore.history.view import View


class Rebuilding(NamedTuple):
    """`known` is the run as the caller knows it, and `view` the same or a later version, whose pages are there."""

    known: View
    view: View
    apply: Reducer
    environment: Environment | None
    load: Callable[[StoredCheckpoint], Any]

    def state_at(self, step: int | None, time: float | None) -> Any:
        view, timeline, newest = self.view, self.view.timeline, self.known.timeline.step
        if newest is None or (step is not None and step > newest):
            raise NotFoundError(f"run {view.name!r} has no step {step or 0}; its newest is {newest}")
        target = step if step is not None else newest if time is None else min(newest, step_at(view, time))
        base = timeline.base_for(view.reader, target)
        limit = self.known.timeline.journal.end.size
        if time is not None and _goes_past(view, base, time):
            base, limit = timeline.base_for(view.reader, base.step - 1), min(limit, base.start)
        state = self._replayed(base, target, time, limit)
        if step is not None and step != timeline.last_step_with_a_state(view.reader, step):
            self._require_no_other_change(base, step)
        return state

    def _replayed(self, base: Entry, step: int, time: float | None, limit: int) -> Any:
        checkpoint = StoredCheckpoint(self.view, base)
        checkpoint.check_environment(self.environment)
        return replay(self.view, base, self.load(checkpoint), self.apply, step, time, limit)

    def _require_no_other_change(self, base: Entry, step: int) -> None:
        """Nothing is recorded of `step` itself, so an earlier state stands for it only if events alone change that."""
        later = next((entry for entry, _ in witnesses_after(self.view, base) if entry.step > step), None)
        if later is None:
            return
        following = self.view.timeline.checkpoint_before(self.view.reader, later.step)
        try:
            if following and following.step > step and flags_of(following) & DISCONTINUITY:
                return
            self._replayed(base, later.step, None, later.start)
        except ReplayError:
            raise NotFoundError(
                f"run {self.view.name!r} has no checkpoint or event at step {step}, and its state also changes "
                f"without events; the checkpoint before is at step {base.step}"
            ) from None


def _goes_past(view: View, checkpoint: Entry, time: float) -> bool:
    """A checkpoint with no time of its own is as late as the last event that it includes."""
    latest: Entry | None = checkpoint
    if checkpoint.time is None:
        included = view.timeline.journal.log.through(view.reader, lambda entry: entry.start < checkpoint.start)
        latest = included.last(view.reader, lambda entry: entry.time is not None)
    return latest is not None and not latest.is_by(time)
