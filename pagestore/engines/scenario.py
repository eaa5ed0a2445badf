"""What-if runs: checks the chosen inputs against a recording, and answers a step from both."""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import KW_ONLY, dataclass
from enum import Enum
from numbers import Integral, Real
from typing import Any, NamedTuple

import numpy as np

from pagestore.engines.notes import Note, digest, notes_of
from pagestore.engines.recorded import by_step, inputs_of, recorded_inputs
from pagestore.engines.streams import streams_at
from pagestore.errors import ReplayError, UsageError
from pagestore.run import Run
from pagestore.support.names import checked_name, checked_step
from pagestore.surroundings import generators
from pagestore.values.copies import private_copy


@dataclass(frozen=True)
class Choice:
    """Another value for one recorded input, for `Driver.scenario`. It must match exactly one input.

    Attributes:
        name: The input's name.
        value: What the step is to get, of a type that the input has had.
        step: The step that read the input. It may be left out if only one step did.
        occurrence: Which of that step's inputs of this name, from 0. It may be left out if there is only one.
    """

    name: str
    value: Any
    _: KW_ONLY
    step: int | None = None
    occurrence: int | None = None

    def __post_init__(self) -> None:
        checked_name(self.name, "an input")
        if self.step is not None:
            checked_step(self.step)

    def __str__(self) -> str:
        step = "" if self.step is None else f" at step {self.step}"
        occurrence = "" if self.occurrence is None else f", occurrence {self.occurrence}"
        return f"the choice of {self.name!r}{step}{occurrence}"


class InputSlot(NamedTuple):
    """What identifies one input in a run."""

    step: int
    name: str
    occurrence: int


class Scenario:
    """Choices that have been matched to a run's inputs. Making one refuses bad choices, and changes nothing."""

    def __init__(self, run: Run, choices: Iterable[Choice], until: int, allow_live: bool) -> None:
        listed = list(choices) if isinstance(choices, Iterable) else []
        if not listed or not all(isinstance(choice, Choice) for choice in listed):
            raise UsageError("a scenario takes a list of one or more Choice(name, value, step=...)")
        self._run, self._until, self._allow_live = run, until, allow_live
        self._values: dict[InputSlot, Any] = {}
        self._types: dict[str, set[type]] = {choice.name: set() for choice in listed}
        matches, foreign = self._scan(listed)
        for choice, slots in zip(listed, matches, strict=True):
            if not slots:
                raise UsageError(f"{choice} matches no input that run {run.name!r} keeps up to step {until}")
            if len(slots) > 1:
                where = " and ".join(f"step={slot.step}, occurrence={slot.occurrence}" for slot in slots[:2])
                raise UsageError(f"{choice} is ambiguous: it matches {len(slots)} inputs, such as {where}; say which")
            if slots[0] in self._values:
                raise UsageError(f"{choice} is a duplicate: another choice replaces the same input")
            self._values[slots[0]] = private_copy(choice.value, name=f"value of {choice}")
            self._require_known_type(choice)
        self.fork_step = min(self._values).step - 1
        edits = [cp.step for cp in run.checkpoints(self.fork_step + 1, until + 1) if cp.discontinuity]
        if outside := [step for step in edits + foreign if step > self.fork_step]:
            raise UsageError(
                f"run {run.name!r} was changed outside the driver at step {min(outside)}, which a scenario cannot "
                "repeat; end it earlier with until=, or choose only later inputs"
            )

    @property
    def identity(self) -> str:
        """A digest of the choices, by which a later call knows its own fork."""
        return digest([(*slot, self._values[slot]) for slot in sorted(self._values)])

    def modes(self, after: int) -> Iterator["Choosing"]:
        """Yield the mode of each step from `after + 1` on, and set the generators as the recording had them there."""
        chosen: dict[int, dict[InputSlot, Any]] = {}
        for slot, value in self._values.items():
            chosen.setdefault(slot.step, {})[slot] = value
        for step, entries, ahead in by_step(self._run.journal(after + 1), range(after + 1, self._until + 1)):
            generators.write_all(streams_at(step, ahead))
            notes = [note for entry in entries for note in notes_of(entry.event) or () if note.is_input]
            yield Choosing(step, notes, chosen.get(step, {}), self._allow_live)

    def _require_known_type(self, choice: Choice) -> None:
        """The value must be of a kind that the input had at some step. An input that was only None allows any."""
        types = self._types[choice.name]
        if not _fits(choice.value, types):  # Only some steps may have been read so far.
            types.update(type(i.value) for i in recorded_inputs(self._run) if i.name == choice.name and not i.failed)
        if not _fits(choice.value, types) and (known := sorted(cls.__name__ for cls in types - {type(None)})):
            raise UsageError(
                f"{choice} is a {type(choice.value).__name__}, but was recorded only as {' and '.join(known)}"
            )

    def _scan(self, choices: list[Choice]) -> tuple[list[list[InputSlot]], list[int]]:
        """The inputs that each choice matches, and the steps of events that are not the driver's."""
        steps = [choice.step for choice in choices if choice.step is not None]
        matches: list[list[InputSlot]] = [[] for _ in choices]
        wanted: dict[tuple[int | None, str], list[int]] = {}
        for index, choice in enumerate(choices):
            wanted.setdefault((choice.step, choice.name), []).append(index)
        foreign = []
        for entry in self._run.journal(min(steps) if len(steps) == len(choices) else None, self._until + 1):
            notes = notes_of(entry.event)
            if notes is None:
                foreign.append(entry.step)
            for given in inputs_of(entry.step, notes or ()):
                for index in wanted.get((given.step, given.name), []) + wanted.get((None, given.name), []):
                    if choices[index].occurrence in (None, given.occurrence):
                        self._types[given.name].update(() if given.failed else [type(given.value)])
                        matches[index].append(InputSlot(given.step, given.name, given.occurrence))
        return matches, foreign


def _fits(value: Any, types: set[type]) -> bool:
    kind, kinds = _kind(type(value)), set(map(_kind, types))
    return any(issubclass(kind, other) and (kind, other) != (bool, int) for other in kinds) or (
        kind is int and float in kinds
    )


def _kind(cls: type) -> type:
    """The class that stands for all that may replace each other as an input, such as `int` for NumPy's integers."""
    families = (bool, bool | np.bool_), (Enum, Enum), (int, Integral), (float, Real), (str, str), (dict, Mapping)
    kind = next((kind for kind, members in families if issubclass(cls, members)), cls)
    return cls if kind is Enum else list if kind in (tuple, np.ndarray) else kind


class Choosing:
    """The mode of a scenario's step: it answers with the chosen inputs, and otherwise with the recorded ones.

    The step may go another way than it did, so inputs are found by name, and decisions and effects are new.
    """

    is_exact = False

    def __init__(self, step: int, recorded: list[Note], chosen: dict[InputSlot, Any], allow_live: bool) -> None:
        slots = (InputSlot(step, given.name, given.occurrence) for given in inputs_of(step, recorded))
        self._recorded = dict(zip(slots, recorded, strict=True))
        self._step, self._chosen, self._allow_live = step, chosen, allow_live
        self._asked: Counter[str] = Counter()

    def answer(self, asked: Note, fetch: Callable[[], Note], *, in_any_order: bool) -> Note:
        if not asked.is_input:
            return fetch()
        slot = InputSlot(self._step, asked.name, self._asked[asked.name])
        self._asked[asked.name] += 1
        recorded = self._recorded.get(slot)
        if slot in self._chosen:
            value = self._chosen.pop(slot)
            return self._recorded[slot]._replace(kind="input", digest=asked.digest, value=value)
        if recorded and recorded.is_same_call(asked):
            return recorded
        if self._allow_live:
            return fetch()
        problem = "was recorded with other arguments" if recorded else "was not recorded"
        raise ReplayError(
            f"step {self._step} of the scenario has {asked}, which {problem}; pass allow_live=True to call its source"
        )

    def finish(self) -> None:
        if self._chosen:
            raise ReplayError(
                f"step {self._step} of the scenario never asked for the chosen input {min(self._chosen).name!r}, "
                "since the steps went another way; leave that choice out"
            )
