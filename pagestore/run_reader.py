"""The half of a run's handle that only reads."""

from collections.abc import Iterator
from functools import partial
from itertools import islice, takewhile
from typing import TYPE_CHECKING, Any, cast

from pagestore.checkpoint import Checkpoint
from pagestore.errors import NotFoundError, UsageError
from pagestore.history.decisions import Decisions
from pagestore.history.environment import Environment
from pagestore.history.journal import JournalEntry, Reducer, read_journal, require_no_events_after
from pagestore.history.moments import as_recorded, require_none_pruned, step_at
from pagestore.history.params import read_params
from pagestore.history.redo import Redo
from pagestore.history.retention import Retention
from pagestore.history.segments import in_steps
from pagestore.history.timeline import Origin
from pagestore.history.view import View
from pagestore.names import checked_step, checked_time
from pagestore.rebuilding import Rebuilding
from pagestore.series import MISSING, read_series, thinned
from pagestore.values.paths import as_path, follow, no_such_path

if TYPE_CHECKING:
    from pagestore.run import Run


class RunReader:
    name: str
    declared_environment: Environment | None
    _params_were_read = False  # by the program, which an ensemble wants to know

    @property
    def view(self) -> View:
        """Internal: the run as this handle knows it."""
        raise NotImplementedError

    @property
    def _redo(self) -> Redo | None:
        """While a resumed job takes its last steps again, it sees the run as it did the first time."""
        raise NotImplementedError

    def _about_to_load(self) -> None:
        raise NotImplementedError

    @property
    def time(self) -> float | None:
        """The latest simulated time that a commit gave."""
        return (self._redo or self.view.timeline).time

    @property
    def origin(self) -> Origin | None:
        """The run and the step that this one was forked from."""
        return self.view.timeline.origin

    @property
    def params(self) -> Any:
        """The parameters that it was started or forked with, or None."""
        self._params_were_read = True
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
        return Decisions(view, self._redo.decisions if self._redo else view.timeline.decisions.end.size)

    def checkpoint(self, step: int | None = None, *, time: float | None = None) -> Checkpoint:
        """The checkpoint at exactly `step`, or the last one at or before `time`, or the newest."""
        step, time = self._time_as_recorded(step, time)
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
        Nothing in the process changes; `resume` is what also restores random generators and class attributes.

        Raises:
            NotFoundError: That step has no state, or the one at that time was pruned.
            ReplayError: The state needs events, and there is no `apply`.
            EnvironmentMismatchError: This handle declares another environment than the state was saved under.
        """
        step, time = self._time_as_recorded(step, time)
        known = self.view
        if not as_path(path):
            self._about_to_load()
        if apply is not None:
            load = partial(Checkpoint.load, allow_pickle=allow_pickle)
            state = known.read(
                lambda at: Rebuilding(known, at, apply, self.declared_environment, load).state_at(step, time)
            )
            return follow(state, as_path(path))
        try:
            checkpoint = self.checkpoint(step, time=time)
        except NotFoundError as error:
            if step is None or known.timeline.journal.log.newest is None:
                raise
            raise NotFoundError(f"{error}; pass apply= to replay the journal up to that step") from None
        if step is None:
            require_no_events_after(known, checkpoint._entry, time)
        if time is not None:
            known.read(lambda view: require_none_pruned(view, checkpoint._entry, time))
        if self.declared_environment is not None:
            checkpoint = checkpoint if step is None else checkpoint._under(self.declared_environment)
            checkpoint.check_environment(self.declared_environment)
        return checkpoint.load(path, allow_pickle=allow_pickle)

    def series(
        self,
        path: Any,
        start: int | None = None,
        stop: int | None = None,
        *,
        every: int | None = None,
        allow_pickle: bool = False,
    ) -> dict[int, Any]:
        """The value at `path` by step, ready for `pandas.Series`. Only the pages that hold those values are read.

        Steps whose state has no such path are left out, and so are those that a writer prunes meanwhile.

        Args:
            path: As for `load`, such as `("u", np.s_[5, :])` or `("people", np.s_[:], "wealth")`.
            start: The first step to take.
            stop: The step to end before.
            every: Take only the steps that are multiples of this.
            allow_pickle: Trust everything in the store, including code that was saved by value.

        Raises:
            NotFoundError: The run has no commit, or none of these checkpoints has the path.
        """
        if self.view.timeline.step is None:
            raise NotFoundError(f"there is no run {self.name!r}, or it has no commit yet")
        keys, checkpoints = as_path(path), thinned(self.checkpoints(start, stop), every)
        rows = read_series(checkpoints, [lambda root: root.find(keys)], allow_pickle=allow_pickle)
        values = {checkpoint.step: value for checkpoint, (value,) in rows if value is not MISSING}
        if checkpoints and not values:
            raise NotFoundError(f"{no_such_path(keys)} in any checkpoint of run {self.name!r}")
        return values

    def _repr_html_(self) -> str:
        from pagestore.analysis.notebook import run_html

        return run_html(cast("Run", self))

    def journal(self, start: int | None = None, stop: int | None = None) -> Iterator[JournalEntry]:
        """The kept events with `start <= step < stop`, oldest first, read as they are needed."""
        entries = read_journal(self.view, *(None if step is None else checked_step(step) for step in (start, stop)))
        if (redo := self._redo) is None:
            return entries
        return takewhile(lambda entry: entry.position < redo.events, entries)

    def _step_at(self, step: int | None, time: float) -> int:
        """The last recorded step by that time. Giving a step too is an error."""
        when = self._time_as_recorded(step, time)[1]
        assert when is not None
        return self.view.read(lambda view: step_at(view, when))

    def _time_as_recorded(self, step: int | None, time: float | None) -> tuple[int | None, float | None]:
        step, given = _checked_point(step, time)
        return step, None if given is None else self.view.read(lambda view: as_recorded(view, given))


def _checked_point(step: int | None, time: float | None) -> tuple[int | None, float | None]:
    if step is not None and time is not None:
        raise UsageError("give a step or a time, not both")
    return None if step is None else checked_step(step), None if time is None else checked_time(time)
