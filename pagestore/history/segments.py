"""Hash-chained batches of values, of which the journal, the decisions and the effects are made.

A segment's page names the segment before it, by id and not by a link. So its own id is the chain hash of all that
came before, and older segments can still be dropped.
"""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import islice
from typing import Any, NamedTuple, Self

import msgspec

from pagestore.errors import FormatError, ReplayError
from pagestore.history.log import Entry, Log
from pagestore.pages.reader import PageReader
from pagestore.support.records import Record
from pagestore.trees.writer import DraftWriter
from pagestore.values.copies import private_copy
from pagestore.values.read.root import StoredRoot
from pagestore.values.trust import FULL_TRUST, Trust
from pagestore.values.write.capture import capture

_PER_SEGMENT = 1024
_READ_AHEAD = 64


class Position(NamedTuple):
    """A place in a chain: how many values precede it, and their chain hash."""

    size: int = 0
    chain: bytes = b""


class About(Record):
    """What a segment's page says of itself, beside its values."""

    kind: str
    after: Position
    size: int
    step: int
    time: float | None
    keys: list[str | int]  # of decisions; for effects, their delivery ids


class Chain(Record):
    """The segments of one kind that a run keeps, and where the next will follow."""

    log: Log = msgspec.field(default_factory=Log)
    end: Position = Position()

    @property
    def start(self) -> int:
        """How many values were dropped from the front."""
        oldest = self.log.oldest
        return self.end.size if oldest is None else oldest.start

    @property
    def kept_end(self) -> int:
        """Where the newest segment ends. After a rewind of effects, that is before `end`."""
        newest = self.log.newest
        return 0 if newest is None else newest.start + newest.size

    def extended(
        self,
        writer: DraftWriter,
        kind: str,
        values: list[Any],
        keys: list[Any],
        step: int,
        time: float | None,
        trust: Trust = FULL_TRUST,
    ) -> Self:
        """`trust` is for values that have not been checked against the store's yet."""
        log, end = self.log, self.end
        for at in range(0, len(values), _PER_SEGMENT):
            batch = values[at : at + _PER_SEGMENT]
            about = About(kind, end, len(batch), step, time, keys[at : at + _PER_SEGMENT])
            captured = capture(batch, trust=trust, name=kind, about=about)
            if captured.shares and len(batch) > 1:  # Each value is its own, whatever else was in its commit.
                captured = capture([private_copy(value, name=kind) for value in batch], name=kind, about=about)
            page = writer.write(captured.draft)
            log = log.appended(Entry(page, end.size, len(batch), step, time), writer.write_page)
            end = Position(end.size + len(batch), page)
        return type(self)(log, end)

    def through_step(self, reader: PageReader, step: int, otherwise: Position) -> Self:
        """Without what came after `step`. `otherwise` is where it ends if no segment is left."""
        log = self.log.through(reader, lambda entry: entry.step <= step)
        last = log.newest
        return type(self)(log, otherwise if last is None else Position(last.start + last.size, last.id))

    def since(self, reader: PageReader, writer: DraftWriter, position: int) -> Self:
        """Without the segments that end at or before `position`."""
        if position <= self.start:
            return self
        entries = self.log.entries(reader, lambda entry: entry.start <= position)
        return type(self)(Log.of((e for e in entries if e.start + e.size > position), writer.write_page), self.end)


@dataclass(frozen=True)
class Segment:
    """The values of one kind from one commit, or 1,024 of them, which are decoded when they are asked for."""

    entry: Entry
    about: About
    root: StoredRoot

    @classmethod
    def read(cls, reader: PageReader, entry: Entry, kind: str, trust: tuple[str, ...] = ()) -> Self:
        root = StoredRoot(reader, entry.id, Trust(trust), entry.size)
        try:
            about = msgspec.convert(root.record.about, About)
        except msgspec.ValidationError:
            raise FormatError(f"page {entry.id.hex()} is not a segment of a run's history") from None
        if not 0 < about.size <= _PER_SEGMENT or len(about.keys) != (0 if kind == "event" else about.size):
            raise FormatError(f"page {entry.id.hex()} is not a segment of {kind}s")
        if (about.kind, about.after.size, about.size, about.step) != (kind, entry.start, entry.size, entry.step):
            raise _broken(kind, entry)
        return cls(entry, about, root)

    def values(self) -> list[Any]:
        return self.root.load_all()

    def value(self, index: int) -> Any:
        return self.root.load(index=index)


def read_segments(
    reader: PageReader, entries: Iterable[Entry], kind: str, after: Position | None = None, trust: tuple[str, ...] = ()
) -> Iterator[Segment]:
    """The segments, each checked to follow the one before it, and the first to follow `after`."""
    remaining, ahead = iter(entries), 1
    while batch := list(islice(remaining, ahead)):
        reader.source.prefetch([entry.id for entry in batch])
        ahead = min(ahead * 4, _READ_AHEAD)
        for entry in batch:
            segment = Segment.read(reader, entry, kind, trust)
            if after is not None and segment.about.after != after:
                raise _broken(kind, entry)
            after = Position(entry.start + entry.size, entry.id)
            yield segment


def in_steps(log: Log, reader: PageReader, start: int | None, stop: int | None) -> Iterator[Entry]:
    """The entries with `start <= step < stop`."""
    for entry in log.entries(reader, None if start is None else lambda entry: entry.step < start):
        if stop is not None and entry.step >= stop:
            return
        if start is None or entry.step >= start:
            yield entry


def _broken(kind: str, entry: Entry) -> ReplayError:
    return ReplayError(
        f"the chain of {kind}s is broken at step {entry.step}: segment {entry.id.hex()} does not follow the one "
        "before it, so one is missing, out of order or from another run"
    )
