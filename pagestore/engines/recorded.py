"""Reads what a driver has recorded in a run: its inputs, its events step by step, and its archives."""

import reprlib
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import groupby
from typing import Any

from pagestore.engines.notes import Note, notes_of
from pagestore.history.journal import KIND, JournalEntry, first_whole_step
from pagestore.history.segments import Segment
from pagestore.history.view import View
from pagestore.run import Run, view_of
from pagestore.values.read.root import StoredRoot
from pagestore.values.trust import Trust


@dataclass(frozen=True)
class Input:
    """An input that a step read through `context.input`.

    Attributes:
        step: The step that read it.
        name: The name that the step gave it.
        occurrence: How many inputs of this name came before it in its step.
        value: What the source returned or, if it failed, the type's name and the message of its exception.
        failed: Whether the source raised, or the step stopped waiting for it.
    """

    step: int
    name: str
    occurrence: int
    value: Any
    failed: bool = False

    def __str__(self) -> str:
        outcome = f"raised {': '.join(self.value)}" if self.failed else f"= {reprlib.repr(self.value)}"
        return f"step {self.step}: {self.name!r} {outcome}"


def recorded_inputs(run: Run, start: int | None = None, stop: int | None = None) -> Iterator[Input]:
    """Yield an `Input` for each that a driver recorded in `run` with `start <= step < stop`, oldest first.

    None means no bound. Inputs whose events have been pruned are left out.
    """
    for entry in kept_journal(run, start, stop):
        yield from inputs_of(entry.step, notes_of(entry.event) or ())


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
    """The run's sequel as a list of one event, or an empty list if it has none.

    A run that was forked or rewound at a step with no commit keeps the event that came next, as its sequel. Only that
    can confirm the state at the cut, and say where the generators stood.
    """
    if (sequel := view_of(run).timeline.sequel) is None:
        return []
    entry = sequel.event
    event = view_of(run).read(lambda view: Segment.read(view.reader, entry, KIND, view.trust).value(0))
    return [JournalEntry(entry.start, entry.step, entry.time, event)]


def by_step(entries: Iterable[JournalEntry], steps: range) -> Iterator[tuple[int, list[JournalEntry], list[Note]]]:
    """Yield each step with its events, which may be none, and the generator notes of the next step that has events.

    A commit's generator notes may be for an earlier step that had no commit of its own, so they are needed ahead of
    time. `entries` must not begin before the first step.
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
    """The value of an archive as of the newest commit, which need not be a checkpoint. None if there is none."""

    def read(view: View) -> Any:
        root = view.context.archives.get(name)
        return StoredRoot(view.reader, root.page, Trust(view.trust)).load() if root else None

    return view_of(run).read(read)
