"""Reads what a driver has recorded in a run: its inputs, its events step by step, and its archives."""

import reprlib
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import groupby
from typing import Any

from pagestore.engines.notes import Note, notes_of
from pagestore.history.journal import KIND, JournalEntry, first_whole_step
from pagestore.history.segments import Segment
from pagestore.run import Run, view_of
from pagestore.values.read.root import StoredRoot
from pagestore.values.trust import Trust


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


def recorded_inputs(run: Run, start: int | None = None, stop: int | None = None) -> Iterator[Input]:
    """The inputs that `run` keeps with `start <= step < stop`, oldest first."""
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
    """The event that came next where the run was forked or rewound, if its newest step has no commit."""
    if (sequel := view_of(run).timeline.sequel) is None:
        return []
    entry = sequel.event
    event = view_of(run).read(lambda view: Segment.read(view.reader, entry, KIND, view.trust).value(0))
    return [JournalEntry(entry.start, entry.step, entry.time, event)]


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
