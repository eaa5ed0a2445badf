"""Reads events, decisions, effects and settings in their stored form, which needs none of their classes."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import takewhile
from typing import Any

from pagestore.errors import NotFoundError
from pagestore.history import decisions, outbox
from pagestore.history.key_index import hash_keys
from pagestore.history.log import Entry
from pagestore.history.segments import Chain, in_steps, read_segments
from pagestore.history.stored_checkpoint import StoredCheckpoint
from pagestore.history.view import View
from pagestore.inspect.summary import describe, plain
from pagestore.pages.page import PageId
from pagestore.pages.reader import PageReader
from pagestore.values.read.root import StoredRoot
from pagestore.values.read.source import decoding

_LINE = 160


class Shown:
    """A stored value that is read only as far as it is shown, and needs none of its classes. `str` gives one line.

    Use it while the store is open.
    """

    def __init__(self, stored: Any) -> None:
        self._stored = stored

    def plain(self) -> Any:
        """All of the value, as data that `json.dumps` takes. An instance becomes a dict with a "$type"."""
        with decoding():
            return plain(self._stored)

    def __str__(self) -> str:
        with decoding():
            return describe(self._stored, _LINE)


@dataclass(frozen=True)
class Item:
    """An event, a decision or an effect.

    Attributes:
        position: How many of its kind came before it in the run.
        step: The step of its commit, and `time` its simulated time.
        key: A decision's key or an effect's delivery id. An event has none.
        value: The record itself.
    """

    position: int
    step: int
    time: float | None
    key: str | int | None
    value: Shown


def meta_of(checkpoint: StoredCheckpoint) -> Shown | None:
    return checkpoint.read(lambda reader: _shown(reader, checkpoint.manifest.meta))


def params_in(view: View) -> Shown | None:
    return _shown(view.reader, view.timeline.params)


def find_decision(view: View, keys: Sequence[str | int]) -> Item:
    timeline, reader = view.timeline, view.reader
    for key in filter(decisions.is_key, keys):
        for _, position in timeline.key_index.candidates(reader, hash_keys([key]), {}):
            entries = timeline.decisions.log.entries(reader, lambda entry, at=position: entry.start <= at)  # type: ignore[misc]
            for item in _items(reader, [next(entries)], decisions.KIND):
                if item.key == key:
                    return item
    raise NotFoundError(f"run {view.name!r} has no decision {keys[0]!r}")


def unacknowledged_effects(view: View) -> list[Item]:
    done = outbox.read_acknowledged(view.backend, view.name, view.timeline)[1]
    entries = view.timeline.effects.log.entries(view.reader, lambda entry: entry.start <= done.below)
    others = set(done.others)
    items = _items(view.reader, entries, outbox.KIND)
    return [item for item in items if item.position >= done.below and item.position not in others]


def items_between(
    view: View, chain: Chain, kind: str, start: int | None, stop: int | None, last: int | None
) -> list[Item]:
    """The records of one log with `start <= step < stop`, oldest first, or only the `last` of those."""
    if last is None:
        return list(_items(view.reader, in_steps(chain.log, view.reader, start, stop), kind))
    log = chain.log.through(view.reader, lambda entry: stop is None or entry.step < stop)
    first = log.newest.start + log.newest.size - last if log.newest else 0
    newest = takewhile(
        lambda entry: entry.start + entry.size > first and (start is None or entry.step >= start),
        log.backwards(view.reader),
    )
    return [item for item in _items(view.reader, list(newest)[::-1], kind) if item.position >= first]


def _shown(reader: PageReader, root: PageId) -> Shown | None:
    return Shown(StoredRoot(reader, root).peek()) if root else None


def _items(reader: PageReader, entries: Iterable[Entry], kind: str) -> Iterator[Item]:
    for segment in read_segments(reader, entries, kind):
        entry, keys = segment.entry, segment.about.keys
        for index, value in enumerate(map(segment.root.peek, range(entry.size))):
            yield Item(entry.start + index, entry.step, entry.time, keys[index] if keys else None, Shown(value))
