"""The decision archive: immutable records by key, in the order that they were made."""

import reprlib
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import takewhile
from typing import Any, NamedTuple

import numpy as np

from pagestore.errors import FormatError, UsageError
from pagestore.history.key_index import TierCache, hash_keys
from pagestore.history.segments import Segment, in_steps, read_segments
from pagestore.history.timeline import Timeline
from pagestore.history.view import View
from pagestore.pages.reader import PageReader
from pagestore.support.names import checked_step
from pagestore.trees.writer import DraftWriter
from pagestore.values.copies import content_size

Key = str | int
KIND = "decision"
_MAX_KEY_CHARACTERS = 4096


class Decision(NamedTuple):
    """A record under its key, with the step and the simulated time of its commit."""

    key: Key
    record: Any
    step: int
    time: float | None


@dataclass(frozen=True)
class DecisionPage:
    """One page of a query. Pass `cursor` to the same query for the next; it is None after the last."""

    decisions: list[Decision]
    cursor: str | None


def is_key(key: object) -> bool:
    if type(key) is str:
        return len(key) <= _MAX_KEY_CHARACTERS and (key.isascii() or key == key.encode(errors="replace").decode())
    return type(key) is int and -(2**63) <= key < 2**63


def check_key(key: Key) -> Key:
    """The key as it is stored."""
    if is_key(key) or is_key(key := _plain(key)):
        return key
    raise UsageError(
        f"a decision's key is a 64-bit int or a str of up to {_MAX_KEY_CHARACTERS} characters, not {reprlib.repr(key)}"
    )


def _plain(key: Any) -> Any:
    """Ids often come out of an array."""
    return key.item() if isinstance(key, np.integer | np.str_) else key


def require_same_record(key: Key, earlier: Any, record: Any) -> None:
    from pagestore.format1.comparing import are_alike

    if not are_alike(earlier, record):
        raise UsageError(
            f"{key!r} was already decided, with another record; a decision never changes, so use a new key"
        )


def with_decisions(
    timeline: Timeline,
    writer: DraftWriter,
    records: dict[Key, Any],
    step: int,
    time: float | None,
    cache: TierCache,
    trust: tuple[str, ...],
) -> None:
    """Add the records that are new to `timeline`, which is the caller's to change."""
    reader, keys = writer.sink.reader, list(records)
    known = dict(_look_up(reader, timeline, keys, timeline.decisions.end.size, cache, trust))
    for key, earlier in known.items():
        require_same_record(key, earlier, records[key])
    if keys := [key for key in keys if key not in known]:
        start = timeline.decisions.end.size
        timeline.decisions = timeline.decisions.extended(writer, KIND, [records[key] for key in keys], keys, step, time)
        timeline.key_index = timeline.key_index.extended(reader, writer, hash_keys(keys), start, cache)


def _look_up(
    reader: PageReader, timeline: Timeline, keys: Sequence[Key], size: int, cache: TierCache, trust: tuple[str, ...]
) -> Iterator[tuple[Key, Any]]:
    segment = None
    if size == 0:
        return
    for index, position in sorted(timeline.key_index.candidates(reader, hash_keys(keys), cache), key=lambda m: m[1]):
        if position < size:
            if segment is None or position >= segment.entry.start + segment.entry.size:
                entry = timeline.decisions.log.last(reader, lambda entry, at=position: entry.start <= at)  # type: ignore[misc]
                if entry is None or position >= entry.start + entry.size:
                    raise FormatError(f"the index of decisions names position {position}, where there is none")
                segment = Segment.read(reader, entry, KIND, trust)
            if segment.about.keys[position - segment.entry.start] == keys[index]:
                yield keys[index], segment.value(position - segment.entry.start)


class Decisions(Mapping[Key, Any]):
    """The first `size` decisions of a run. A key that is not among them is `KeyError`; damage never is."""

    def __init__(self, view: View, size: int) -> None:
        self._view = view
        self._size = size

    def __len__(self) -> int:
        return self._size

    def __getitem__(self, key: Key) -> Any:
        if is_key(key := _plain(key)):
            for _, record in self._view.read(
                lambda at: list(_look_up(at.reader, at.timeline, [key], self._size, {}, at.trust))
            ):
                return record
        raise KeyError(key)

    def __iter__(self) -> Iterator[Key]:
        for segment in self._view.stream(lambda at: self._segments(at, None, None, 0)):
            yield from segment.about.keys

    def __repr__(self) -> str:
        return f"<{self._size} decisions>"

    def query(
        self,
        start: int | None = None,
        stop: int | None = None,
        *,
        cursor: str | None = None,
        limit: int = 1000,
        max_bytes: int = 16 << 20,
    ) -> DecisionPage:
        """One page of the decisions with `start <= step < stop`, oldest first. It has at least one, if any is left.

        Args:
            cursor: What the page before gave as its `cursor`.
            limit: The most decisions in a page.
            max_bytes: About the most that their keys and records may take.

        Raises:
            UsageError: The cursor is not one of this run, or its place has been rewound.
        """
        if limit < 1 or max_bytes < 1:
            raise UsageError("a query's limit and max_bytes must be at least 1")
        if not isinstance(cursor, str | None):
            raise UsageError(f"a cursor is the text that the page before gave as .cursor, not {reprlib.repr(cursor)}")
        start, stop = (None if step is None else checked_step(step) for step in (start, stop))
        return self._view.read(lambda at: self._query(at, start, stop, cursor, limit, max_bytes))

    def _query(
        self, view: View, start: int | None, stop: int | None, cursor: str | None, limit: int, max_bytes: int
    ) -> DecisionPage:
        position = 0 if cursor is None else self._position(view, cursor)
        found: list[Decision] = []
        for segment in self._segments(view, start, stop, position):
            entry, records = segment.entry, None
            for index in range(max(position - entry.start, 0), entry.size):
                if len(found) < limit:
                    records = records or segment.values()
                    max_bytes -= content_size((segment.about.keys[index], records[index]))
                if records is None or len(found) == limit or (found and max_bytes < 0):
                    return DecisionPage(found, f"{entry.start + index}-{entry.id[:8].hex()}")
                found.append(Decision(segment.about.keys[index], records[index], entry.step, entry.time))
        return DecisionPage(found, None)

    def _position(self, view: View, cursor: str) -> int:
        digits, _, segment = cursor.partition("-")
        position = int(digits) if digits.isdecimal() and len(digits) < 20 else self._size
        entry = view.timeline.decisions.log.last(view.reader, lambda entry: entry.start <= position)
        if position >= self._size or entry is None or entry.id[:8].hex() != segment:
            raise UsageError(f"{cursor!r} is not a cursor into these decisions; they may have been rewound since")
        return position

    def _segments(self, view: View, start: int | None, stop: int | None, position: int) -> Iterator[Segment]:
        log = view.timeline.decisions.log.through(view.reader, lambda entry: entry.start < self._size)
        if position:
            entries = log.entries(view.reader, lambda entry: entry.start <= position)
            entries = takewhile(lambda entry: stop is None or entry.step < stop, entries)
        else:
            entries = in_steps(log, view.reader, start, stop)
        return read_segments(view.reader, entries, KIND, trust=view.trust)
