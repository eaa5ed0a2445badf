"""Which process-wide generators a run uses, and where their streams come from when it is resumed or forked."""

import importlib
from collections.abc import Collection, Iterable, Mapping
from typing import NamedTuple, TypeAlias

from pagestore.surroundings import generators
from pagestore.surroundings.generators import State

States: TypeAlias = dict[str, State]

restored: set[str] = set()
"""The generators whose streams this process has taken from a checkpoint."""


class Course(NamedTuple):
    """What a run says of its streams, beyond what its newest checkpoint keeps."""

    name: str
    parts_at: int | None  # the step after which a fork no longer draws its parent's numbers
    recorded: dict[int, States]  # by the step at whose end the generators stood so


class KeptStreams:
    """The process-wide generators, as one run uses them. Each is kept from the time that it first moves.

    Until a checkpoint keeps it, a job that takes its steps again can draw the same numbers only if it knows where the
    generator began. So that is recorded with the first commit after it has moved.
    """

    def __init__(self, *, watching: bool) -> None:
        self._untouched = generators.read_all() if watching else {}  # A generator that differs from this is used.
        self._course = Course("", None, {})
        self._first: States = {}  # where they stood when this process started or resumed the run
        self._own: States = {}  # the process's streams, before it was set for this run
        self._left_by_runs: Collection[str] = ()
        self._turns: list[int] = []  # the steps ahead at whose ends the streams are set
        self._unrecorded: dict[str, tuple[int | None, State]] = {}  # None stands for the newest checkpoint's step

    @property
    def next_turn(self) -> int | None:
        return self._turns[0] if self._turns else None

    def used(self) -> States:
        """The present states of those that the run has moved or been given."""
        now = generators.read_all()
        if now == self._untouched:
            return {}
        for name in now.keys() - self._untouched.keys():
            if generators.is_as_imported(generators.process_wide()[name]):
                self._untouched[name] = now[name]
        return {name: state for name, state in now.items() if state != self._untouched.get(name)}

    def set(self, states: Mapping[str, State]) -> None:
        """Put these states into the generators, which count as used from now on."""
        generators.write_all(states)
        restored.update(states)
        self._untouched.update(dict.fromkeys(states, (None, 0, None)))
        self.note_kept(states)

    def start(self) -> None:
        """For a run that is started or resumed now."""
        if "numpy.random" not in self._untouched:  # Or a step could import it, and draw before it was seen.
            importlib.import_module("numpy.random")
        self._course, self._turns = Course("", None, {}), []
        self._first = generators.read_all()
        if self._untouched:  # Whatever has moved them since the handle was made was set-up, or another run.
            self._untouched = self._first.copy()
        self._unrecorded = {name: (None, state) for name, state in self._first.items()}

    def take_back(self, names: Iterable[str]) -> None:
        """Set these as they stood at first, unless the program has just seeded them."""
        found = generators.process_wide()
        self.set(
            {
                name: self._first[name]
                for name in self._first.keys() & names
                if not generators.is_just_seeded(found[name])
            }
        )

    def set_out(self, course: Course, step: int, own: States, left_by_runs: Collection[str]) -> None:
        """Go on from the end of `step`.

        `own` are the streams that the process had before it was set for that step, and `left_by_runs` names those of
        them that it has from some run.
        """
        self._course, self._own, self._left_by_runs = course, own, left_by_runs
        for at in sorted(course.recorded, reverse=True):
            is_left_behind = course.parts_at is not None and at < course.parts_at <= step  # It is the parent's.
            if at < step and not is_left_behind:
                self.set({name: state for name, state in course.recorded[at].items() if name in self._unrecorded})
        self._turns = sorted(at for at in {course.parts_at, *course.recorded} if at is not None and at >= step)
        self.reach(step)

    def reach(self, step: int) -> None:
        """The job has come to the end of this step."""
        while self._turns and self._turns[0] <= step:
            if (turn := self._turns.pop(0)) == self._course.parts_at:
                self._part_from_parent(turn)
            self.set(self._course.recorded.get(turn, {}))

    def turn_to(self, name: str, state: State, step: int) -> None:
        """From the end of this step, the run draws from a stream that no checkpoint leads to."""
        self.set({name: state})
        self._unrecorded[name] = step, state

    def to_record(self, checkpoint_step: int) -> dict[int, States]:
        """What a commit must add to `Course.recorded`."""
        new: dict[int, States] = {}
        now = generators.read_all() if self._unrecorded else {}
        for name, (step, state) in self._unrecorded.items():
            if now[name] != state:
                new.setdefault(checkpoint_step if step is None else step, {}).setdefault(name, state)
        return {step: self._course.recorded.get(step, {}) | states for step, states in new.items()}

    def note_recorded(self, recorded: Mapping[int, States]) -> None:
        self._course.recorded.update(recorded)
        for states in recorded.values():
            self.note_kept(states)

    def note_kept(self, names: Iterable[str]) -> None:
        for name in names:
            self._unrecorded.pop(name, None)

    def _part_from_parent(self, step: int) -> None:
        """Give a fork the process's own streams.

        A process that has resumed some run has that run's streams, as has every other that did so. Unless the program
        has just seeded it, such a stream is replaced by one that depends on the fork's name, and not on which of its
        siblings the process happens to have run before.
        """
        parents = {name: now for name, now in generators.read_all().items() if name in self._left_by_runs}
        generators.write_all(own := self._own)
        for name, generator in generators.process_wide().items():
            if name in own:
                if name in restored and not generators.is_just_seeded(generator):
                    old = generators.checksum(parents.get(name, own[name]))
                    generators.seed(generator, generators.derived_seed(self._course.name, old))
                self._untouched[name] = generators.read(generator)
                self._unrecorded[name] = step, self._untouched[name]
