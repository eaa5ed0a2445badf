"""What the driver keeps in a run: one journal event of notes for a step, and the parameters that each step had.

A step that noted nothing needs no event. The journal's hash chain shows that none is lost, and a replayed step that
asks for anything where there is no event fails.
"""

import reprlib
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import groupby
from typing import Any, Literal, NamedTuple, Self

from pagestore.history.journal import DRIVER_EVENT, KIND, JournalEntry, first_whole_step, is_drivers
from pagestore.history.segments import Segment
from pagestore.history.writing.open_commit import OpenCommit
from pagestore.run import Run, view_of
from pagestore.values.copies import fingerprint
from pagestore.values.fingerprints import Fingerprint
from pagestore.values.names import Trust
from pagestore.values.read.root import StoredRoot

_PARAMS_ARCHIVE = "pagestore.params"
_DIGITS = 32
_SIGNS = {"format 1": "", "format 2": "+", "both": "=", "neither": "?"}


class Note(NamedTuple):
    """One call on a step's context.

    kind        name          digest            value
    input       its name      of the arguments  what the source returned
    failure     its name      of the arguments  the type and message of what the source raised
    unanswered  its name      of the arguments  None, since the step stopped waiting for it
    decision    its key       of the record     None, since the decision archive has it
    effect      delivery id   of the effect     the effect, since the outbox lets go of it
    generator   its module    empty             a step, and the generator's state before that step
    attributes  empty         empty             the counters of classes that have changed, and what no step changed
    """

    kind: Literal["input", "failure", "unanswered", "decision", "effect", "generator", "attributes"]
    name: Any
    digest: str
    value: Any = None
    # The rest is of inputs alone, and is not stored if it is all as here.
    moves: Any = ()  # of the generators that the source drew from
    turn: int | None = None  # if it was awaited: how many of the step's awaited inputs were answered before it
    seconds: int = 0  # from the step's start until then
    counters: Any = None  # the class attributes that the source set to numbers or text

    @property
    def is_input(self) -> bool:
        return self.kind in ("input", "failure", "unanswered")

    @property
    def is_call(self) -> bool:
        """As opposed to what the driver noted by itself."""
        return self.kind not in ("generator", "attributes")

    @property
    def call(self) -> tuple[Any, ...]:
        """What was called. With the digest, this is the part that the step function chooses, and must choose again."""
        return "input" if self.is_input else self.kind, None if self.kind == "effect" else self.name

    def is_same_call(self, other: "Note") -> bool:
        return self.call == other.call and may_be_equal(self.digest, other.digest)

    def __str__(self) -> str:
        what = self.value if self.kind == "effect" else self.name
        return f"{self.call[0]} {reprlib.repr(what)}"


@dataclass(frozen=True)
class Input:
    """A recorded input. If its source `failed`, the value is the type and the message of the exception."""

    step: int
    name: str
    occurrence: int  # how many inputs of this name came before it in its step
    value: Any
    failed: bool = False

    def __str__(self) -> str:
        outcome = f"raised {': '.join(self.value)}" if self.failed else f"= {reprlib.repr(self.value)}"
        return f"step {self.step}: {self.name!r} {outcome}"


def digest(value: Any, name: str = "value") -> str:
    """A short hash, and a sign for what it can be compared with. Format 1 wrote no sign."""
    found = fingerprint(value, name)
    return found.hash[:_DIGITS] + _SIGNS[found.form]


def may_be_equal(digest: str, other: str) -> bool:
    """False only if the two digests prove that their values differ."""
    forms: dict[str, Any] = {sign: form for form, sign in _SIGNS.items()}
    ours, theirs = (Fingerprint(each[:_DIGITS], forms.get(each[_DIGITS:], "format 1")) for each in (digest, other))
    return ours.equals(theirs) is not False


def as_event(notes: Iterable[Note]) -> dict[str, Any]:
    return {
        DRIVER_EVENT: [
            tuple(note) if note.moves or note.counters or note.turn is not None else note[:4] for note in notes
        ]
    }


def notes_of(event: Any) -> list[Note] | None:
    """None for an event that is not the driver's."""
    return [Note(*note) for note in event[DRIVER_EVENT]] if is_drivers(event) else None


def inputs_of(step: int, notes: Iterable[Note]) -> Iterator[Input]:
    counts: dict[str, int] = {}
    for note in notes:
        if note.is_input:
            counts[note.name] = counts.get(note.name, -1) + 1
            yield Input(step, note.name, counts[note.name], *_outcome(note))


def _outcome(note: Note) -> tuple[Any, bool]:
    if note.kind == "unanswered":
        return ("CancelledError", "the step stopped waiting"), True
    return note.value, note.kind == "failure"


def kept_journal(run: Run, start: int | None, stop: int | None) -> Iterator[JournalEntry]:
    """Like `run.journal`, but from the oldest kept event if some at `start` or later were dropped."""
    return run.journal(None if start is None or start < view_of(run).read(first_whole_step) else start, stop)


def sequel_of(run: Run) -> list[JournalEntry]:
    """The event that came next where the run was forked or rewound, if its newest step has no commit."""
    if (sequel := view_of(run).timeline.sequel) is None:
        return []
    entry = sequel.event
    event = view_of(run).read(lambda view: Segment.read(view.reader, entry, KIND, view.trust).value(0))
    return [JournalEntry(entry.start, entry.step, entry.time, event)]


def recorded_inputs(run: Run, start: int | None = None, stop: int | None = None) -> Iterator[Input]:
    """The inputs that `run` keeps with `start <= step < stop`, oldest first."""
    for entry in kept_journal(run, start, stop):
        yield from inputs_of(entry.step, notes_of(entry.event) or ())


def by_step(entries: Iterable[JournalEntry], steps: range) -> Iterator[tuple[int, list[JournalEntry], list[Note]]]:
    """Every step with its events, which may be none, and the generators' notes in the next events from it on.

    No event is before the first step.
    """
    groups = groupby(entries, lambda entry: entry.step)
    events: list[JournalEntry] | None = None
    for step in steps:
        if events is None:
            events = list(next(groups, (step, ()))[1])
            ahead = [note for entry in events for note in notes_of(entry.event) or () if note.kind == "generator"]
        if events and events[0].step == step:
            yield step, events, ahead
            events = None
        else:
            yield step, [], ahead


def archived(run: Run, name: str) -> Any:
    """An archive as of the newest commit, which need not be a checkpoint. None if there is none."""
    root = view_of(run).read(lambda view: view.context.archives.get(name))
    return (
        view_of(run).read(lambda view: StoredRoot(view.reader, root.page, Trust(view.trust)).load()) if root else None
    )


@dataclass(frozen=True)
class ParamsHistory:
    """Parameters by the first step that had them. A fork replays the steps that it inherits with its parent's."""

    changes: dict[int, Any]

    @classmethod
    def of(cls, run: Run) -> Self:
        return cls(archived(run, _PARAMS_ARCHIVE) or {})

    def at(self, step: int) -> Any:
        return next((params for first, params in reversed(self.changes.items()) if first <= step), None)

    def continued(self, step: int, params: Any) -> Self:
        return self if digest(self.at(step)) == digest(params) else type(self)(self.changes | {step: params})

    def keep(self, commit: OpenCommit) -> None:
        commit.retain(_PARAMS_ARCHIVE, {first: value for first, value in self.changes.items() if first <= commit.step})
