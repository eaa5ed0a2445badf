"""Sets the process as it stood after a run's newest event, for a job that is resumed with `apply`."""

from copy import deepcopy
from typing import Any

from pagestore.errors import ReplayError
from pagestore.history.journal import Reducer
from pagestore.history.segments import in_steps
from pagestore.history.view import View
from pagestore.surroundings import generators
from pagestore.surroundings.attributes import is_counter
from pagestore.surroundings.keeper import Keeper, is_plain
from pagestore.surroundings.stored import Surroundings

_WAYS_ON = (
    "Resume without apply= to take the steps since the checkpoint again, or go on without it by saving "
    "run.load(apply=...) at that step"
)


class UnknownSurroundingsError(ReplayError):
    """The events lead to a state, but not to how the process stood at the end of its step."""


class Applying:
    """The job's `apply`, watched.

    The surroundings were recorded at the last commit of the newest event's step, which may be before the event was
    applied or after. So the record sets only what `apply` leaves alone, and of the rest it must be a value that
    `apply` passes through.
    """

    def __init__(self, view: View, keeper: Keeper, apply: Reducer, step: int) -> None:
        self._view, self._keeper, self._apply, self._step = view, keeper, apply, step
        log = view.timeline.journal.log
        self._last_commits = view.read(lambda at: {entry.start for entry in in_steps(log, at.reader, step, None)})

    def begin(self, position: int) -> None:
        """The process is as at the checkpoint, which includes so many events."""
        self._start = self._position = position
        self._passed: list[dict[str, Any]] = []
        self._first = self._now()

    def __call__(self, state: Any, event: Any) -> Any:
        if self._position in self._last_commits:
            self._passed.append(self._now())
        self._position += 1
        return self._apply(state, event)

    def finish(self, recorded: Surroundings, moves_late: list[str]) -> bool:
        """Set the rest of the process, and return whether `apply` has changed any of it.

        `moves_late` names what the job is known to change after a step's last commit.
        """
        timeline, last = self._view.timeline, self._now()
        passed = [*self._passed, last]
        moved = {name for each in passed for name in each if each[name] != self._first.get(name)}
        values = _comparable(recorded)
        for name in sorted(moved & values.keys()):
            # After a single event, the job's own draws may have led just as far as those of `apply`.
            is_doubtful = name in recorded.generators and self._position - self._start == 1
            if all(values[name] != each.get(name) for each in (self._passed if is_doubtful else passed)):
                raise UnknownSurroundingsError(
                    f"in run {self._view.name!r}, apply changes {name}, and the rest of the job may too, so the events "
                    f"do not say where it stood. {_WAYS_ON}"
                )
        is_cut = timeline.moved_since_checkpoint is None
        needed = timeline.moved_with_events if is_cut else timeline.moved_since_checkpoint or []
        changed = {name for name in self._keeper.names_of_what_moved() if name not in last}
        unknown = set(needed) - values.keys() - moved - changed
        unknown |= set(moves_late) - moved - changed
        if lost := sorted(name for name in unknown if timeline.parts_at != self._step or ":" in name):
            why = "was forked or rewound between two checkpoints" if is_cut else "changes objects outside apply"
            raise UnknownSurroundingsError(
                f"run {self._view.name!r} {why}, so it is not known where {lost[0]} stood at step {self._step}. "
                + _WAYS_ON
            )
        self._keeper.catch_up(
            Surroundings(
                {name: state for name, state in recorded.generators.items() if name not in moved},
                {place: value for place, value in recorded.attributes.items() if ".".join(place) not in moved},
            )
        )
        return bool(moved)

    def _now(self) -> dict[str, Any]:
        self._keeper.watch.look()
        return _comparable(Surroundings(generators.read_all(), self._keeper.watch.values()))


def _comparable(surroundings: Surroundings) -> dict[str, Any]:
    values = {".".join(place): _copy(value) for place, value in surroundings.attributes.items() if is_plain(value)}
    return surroundings.generators | values


def _copy(value: Any) -> Any:
    if generators.is_generator(value):
        return generators.read(value)
    return repr(value) if is_counter(value) else deepcopy(value)
