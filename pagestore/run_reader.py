"""The half of a run's handle that only reads."""

from collections.abc import Iterator
from contextlib import suppress
from functools import partial
from itertools import islice
from typing import Any

from pagestore.checkpoint import Checkpoint
from pagestore.errors import MissingPageError, NotFoundError, UsageError
from pagestore.history.decisions import Decisions
from pagestore.history.environment import Environment
from pagestore.history.journal import JournalEntry, Reducer, read_journal, replay, require_no_events_after
from pagestore.history.log import Entry
from pagestore.history.params import read_params
from pagestore.history.retention import Retention
from pagestore.history.segments import in_steps
from pagestore.history.timeline import Origin, state_of
from pagestore.history.view import View
from pagestore.names import checked_step, checked_time
from pagestore.pages.bulk import BulkReader
from pagestore.pages.reader import PageReader
from pagestore.values.names import Trust
from pagestore.values.paths import as_path, follow, no_such_path
from pagestore.values.read.root import StoredRoot

_SERIES_READ_AHEAD = 256


class RunReader:
    name: str
    declared_environment: Environment | None

    @property
    def view(self) -> View:
        """Internal: the run as this handle knows it."""
        raise NotImplementedError

    @property
    def time(self) -> float | None:
        """The latest simulated time that a commit gave."""
        return self.view.timeline.time

    @property
    def origin(self) -> Origin | None:
        """The run and the step that this one was forked from."""
        return self.view.timeline.origin

    @property
    def params(self) -> Any:
        return read_params(self.view)

    @property
    def environment(self) -> Environment | None:
        """The environment of the newest commit."""
        return self.view.read(lambda view: view.context.environment)

    @property
    def retention(self) -> Retention | None:
        return self.view.timeline.retention

    @property
    def decisions(self) -> Decisions:
        view = self.view
        return Decisions(view, view.timeline.decisions.end.size)

    def checkpoint(self, step: int | None = None, *, time: float | None = None) -> Checkpoint:
        """The checkpoint at exactly `step`, or the last one at or before `time`, or the newest."""
        step, time = _checked_point(step, time)
        known = self.view
        if known.timeline.checkpoints.newest is None:
            raise NotFoundError(f"run {self.name!r} has no checkpoint yet")
        newest = known.timeline.checkpoints.newest

        def find(view: View) -> Checkpoint:
            entry = view.timeline.checkpoints.last(
                view.reader,
                lambda e: e.step <= min(newest.step, newest.step if step is None else step) and e.is_by(time),
            )
            if entry is None or step not in (None, entry.step):
                point = f"step {step}" if time is None else f"or before time {time}"
                hint = f"; the one before is at step {entry.step}" if entry else ""
                raise NotFoundError(f"run {self.name!r} has no checkpoint at {point}{hint}")
            return Checkpoint(view, entry)

        return known.read(find)

    def checkpoints(
        self, start: int | None = None, stop: int | None = None, *, last: int | None = None
    ) -> list[Checkpoint]:
        """The checkpoints with `start <= step < stop`, oldest first; with `last`, only so many of the newest."""
        known = self.view
        end = (known.timeline.step or 0) + 1
        if stop is not None:
            end = min(end, checked_step(stop))
        first = None if start is None else checked_step(start)

        def list_them(view: View) -> list[Checkpoint]:
            log = view.timeline.checkpoints
            if last is None:
                return [Checkpoint(view, entry) for entry in in_steps(log, view.reader, first, end)]
            newest = islice(
                log.through(view.reader, lambda entry: entry.step < end).backwards(view.reader), max(last, 0)
            )
            return [Checkpoint(view, entry) for entry in newest if first is None or entry.step >= first][::-1]

        return known.read(list_them)

    def load(
        self,
        step: int | None = None,
        *,
        time: float | None = None,
        path: Any = (),
        apply: Reducer | None = None,
        allow_pickle: bool = False,
    ) -> Any:
        """The newest state, or the one at `step` or `time`, or only the part of it at `path`.

        With `apply`, the nearest checkpoint is loaded and `state = apply(state, event)` runs on the events after it.
        Without it, a state that needs events is an error.
        """
        step, time = _checked_point(step, time)
        known = self.view
        if apply is not None:
            return follow(
                known.read(lambda view: self._replayed(known, view, step, time, apply, allow_pickle)), as_path(path)
            )
        try:
            checkpoint = self.checkpoint(step, time=time)
        except NotFoundError as error:
            if step is None or known.timeline.journal.log.newest is None:
                raise
            raise NotFoundError(f"{error}; pass apply= to replay the journal up to that step") from None
        if step is None:
            require_no_events_after(known, checkpoint._entry, time)
        return checkpoint.load(path, allow_pickle=allow_pickle)

    def series(
        self, path: Any, start: int | None = None, stop: int | None = None, *, allow_pickle: bool = False
    ) -> dict[int, Any]:
        """The value at `path` by step, for `start <= step < stop`, ready for `pandas.Series`.

        Steps whose state has no such path are left out, and so are those that a writer prunes meanwhile.

        Raises:
            NotFoundError: The run has no commit, or none of these checkpoints has the path.
        """
        if self.view.timeline.step is None:
            raise NotFoundError(f"there is no run {self.name!r}, or it has no commit yet")
        keys, values = as_path(path), {}
        checkpoints, trust = self.checkpoints(start, stop), Trust(self.view.trust, allow_pickle)
        bulk = BulkReader(checkpoints[0]._view.reader.source) if checkpoints else None

        def read(checkpoint: Checkpoint, reader: PageReader) -> Any:
            quickest = bulk if bulk and bulk.source is reader.source else reader
            return StoredRoot(quickest, state_of(checkpoint._entry), trust).load(keys)

        for index, checkpoint in enumerate(checkpoints):
            if bulk and index % _SERIES_READ_AHEAD == 0:
                with suppress(MissingPageError):  # Each read below tells damage from a prune.
                    ahead = checkpoints[index : index + _SERIES_READ_AHEAD]
                    bulk.source.prefetch([state_of(later._entry) for later in ahead])
            with suppress(NotFoundError):
                values[checkpoint.step] = checkpoint.read(partial(read, checkpoint))
        if checkpoints and not values:
            raise NotFoundError(f"{no_such_path(keys)} in any checkpoint of run {self.name!r}")
        return values

    def journal(self, start: int | None = None, stop: int | None = None) -> Iterator[JournalEntry]:
        """The kept events with `start <= step < stop`, oldest first, read as they are needed."""
        return read_journal(self.view, *(None if step is None else checked_step(step) for step in (start, stop)))

    def _replayed(
        self, known: View, view: View, step: int | None, time: float | None, apply: Reducer, allow_pickle: bool
    ) -> Any:
        newest = known.timeline.step
        if newest is None or (step is not None and step > newest):
            raise NotFoundError(f"run {self.name!r} has no step {step or 0}; its newest is {newest}")
        timeline = view.timeline
        if time is not None:
            logs = timeline.checkpoints, timeline.journal.log, timeline.witnesses
            steps = [entry.step for log in logs if (entry := log.last(view.reader, lambda entry: entry.is_by(time)))]
            if not steps:
                raise NotFoundError(f"run {self.name!r} has nothing at or before time {time}")
            newest = min(newest, max(steps))
        target = newest if step is None else step
        base = timeline.base_for(view.reader, target)
        limit = known.timeline.journal.end.size
        if time is not None and _goes_past(view, base, time):
            base, limit = timeline.base_for(view.reader, base.step - 1), min(limit, base.start)
        checkpoint = Checkpoint(view, base)
        checkpoint.check_environment(self.declared_environment)
        state = checkpoint.load(allow_pickle=allow_pickle)
        return replay(view, base, state, apply, target, time, limit)


def _goes_past(view: View, checkpoint: Entry, time: float) -> bool:
    """A checkpoint with no time of its own is as late as the last event that it includes."""
    latest: Entry | None = checkpoint
    if checkpoint.time is None:
        included = view.timeline.journal.log.through(view.reader, lambda entry: entry.start < checkpoint.start)
        latest = included.last(view.reader, lambda entry: entry.time is not None)
    return latest is not None and not latest.is_by(time)


def _checked_point(step: int | None, time: float | None) -> tuple[int | None, float | None]:
    if step is not None and time is not None:
        raise UsageError("give a step or a time, not both")
    return None if step is None else checked_step(step), None if time is None else checked_time(time)
