"""An append-only tree of entries, whose unfinished right edge lives in the run's head.

A node is written once, when it is full. So an append leaves no garbage, and cutting off the end writes nothing.
"""

from collections.abc import Callable, Iterable, Iterator
from typing import Self, TypeAlias

from pagestore.errors import DamageError, FormatError
from pagestore.pages.page import Page, PageId
from pagestore.pages.reader import PageReader
from pagestore.support.records import Record, pack, unpack

_FANOUT = 16

WritePage: TypeAlias = Callable[[Page], PageId]


class Entry(Record):
    """A leaf, or the summary of a node: the first of its children's starts and steps, and their earliest time."""

    id: PageId  # empty for a leaf that links to nothing
    start: int  # a position in the journal, or among the decisions or the effects
    size: int  # how many events, decisions, effects or checkpoints
    step: int
    time: float | None
    created: float = 0.0
    note: bytes = b""

    def is_by(self, time: float | None) -> bool:
        """Whether it has a time, and that is no later than `time`. Everything is by None."""
        return time is None or (self.time is not None and self.time <= time)


Test: TypeAlias = Callable[[Entry], bool]
"""Must hold for a summary exactly when it holds for some leaf under it."""

_Row = tuple[int, int, int, float | None, float, bytes]


class Log(Record):
    levels: list[list[Entry]] = []  # noqa: RUF012  Leaves first. Each level's entries are newer than the next level's.

    @classmethod
    def of(cls, entries: Iterable[Entry], write: WritePage) -> Self:
        log = cls()
        for entry in entries:
            log = log.appended(entry, write)
        return log

    @property
    def newest(self) -> Entry | None:
        return self.levels[0][-1] if self.levels else None

    @property
    def oldest(self) -> Entry | None:
        """A summary, unless the log is short: only its start and step are those of the oldest leaf."""
        return next((level[0] for level in reversed(self.levels) if level), None)

    @property
    def size(self) -> int:
        return sum([entry.size for level in self.levels for entry in level])

    def roots(self) -> list[PageId]:
        return [entry.id for level in self.levels for entry in level if entry.id]

    def appended(self, entry: Entry, write: WritePage) -> Self:
        levels = self.levels.copy()
        for height, level in enumerate(levels):
            if len(level) < _FANOUT:
                levels[height] = [*level, entry]
                return type(self)(levels)
            levels[height], entry = [entry], _seal(level, height, write)
        return type(self)([*levels, [entry]])

    def through(self, reader: PageReader, test: Test) -> Self:
        """The log up to the last leaf that passes."""
        levels = self.levels.copy()
        for height, level in enumerate(levels):
            if any(map(test, level)):
                while True:
                    last = next(index for index in reversed(range(len(level))) if test(level[index]))
                    if height == 0:
                        levels[0] = level[: last + 1]
                        return type(self)(levels)
                    levels[height], level = level[:last], children_of(reader, level[last], height)
                    height -= 1
        return type(self)()

    def last(self, reader: PageReader, test: Test) -> Entry | None:
        return self.through(reader, test).newest

    def entries(self, reader: PageReader, passed: Test | None = None, *, skip_damaged: bool = False) -> Iterator[Entry]:
        """The leaves, oldest first, read as needed. With `passed`, from the last leaf that passes it, if any does."""
        waiting = [(entry, height) for height, level in enumerate(self.levels) for entry in reversed(level)]
        visited: set[PageId] = set()
        while waiting:
            entry, height = waiting.pop()
            if passed and waiting and passed(waiting[-1][0]):
                continue
            if height == 0:
                yield entry
                continue
            try:
                children = _visit(reader, entry, height, visited)
            except DamageError:
                if not skip_damaged:
                    raise
                continue
            if height > 1 and not passed:
                reader.source.prefetch([child.id for child in children])
            waiting += [(child, height - 1) for child in reversed(children)]

    def backwards(self, reader: PageReader) -> Iterator[Entry]:
        waiting = [(entry, height) for height, level in reversed(list(enumerate(self.levels))) for entry in level]
        visited: set[PageId] = set()
        while waiting:
            entry, height = waiting.pop()
            if height == 0:
                yield entry
            else:
                waiting += [(child, height - 1) for child in _visit(reader, entry, height, visited)]


def _seal(entries: list[Entry], height: int, write: WritePage) -> Entry:
    rows = [(entry.start, entry.size, entry.step, entry.time, entry.created, entry.note) for entry in entries]
    return _summary(write(Page(pack((height, rows)), tuple([entry.id for entry in entries if entry.id]))), entries)


def _summary(node: PageId, entries: list[Entry]) -> Entry:
    time = min([entry.time for entry in entries if entry.time is not None], default=None)
    return Entry(node, entries[0].start, sum([entry.size for entry in entries]), entries[0].step, time)


def children_of(reader: PageReader, summary: Entry, height: int) -> list[Entry]:
    body, links, _ = reader.read(summary.id)
    stored_height, rows = unpack(body, tuple[int, list[_Row]])
    if stored_height == height - 1 and 0 < len(rows) <= _FANOUT and len(links) in (0, len(rows)):
        children = [Entry(link, *row) for link, row in zip(links or [b""] * len(rows), rows, strict=True)]
        if _summary(summary.id, children) == summary:
            return children
    raise _misplaced(summary)


def _visit(reader: PageReader, summary: Entry, height: int, visited: set[PageId]) -> list[Entry]:
    """No two nodes of a log are equal, so a few made-up pages cannot pass for an endless one."""
    if summary.id in visited:
        raise _misplaced(summary)
    visited.add(summary.id)
    return children_of(reader, summary, height)


def _misplaced(summary: Entry) -> FormatError:
    return FormatError(f"page {summary.id.hex()} is not the node that its place in a run's history calls for")
