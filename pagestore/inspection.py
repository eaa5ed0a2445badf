"""Reads a run's events, decisions, effects and settings for people, whether or not their classes can be imported."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import takewhile
from typing import Any

from pagestore.checkpoint import Checkpoint
from pagestore.errors import NotFoundError
from pagestore.history import decisions, journal, outbox
from pagestore.history.key_index import hash_keys
from pagestore.history.log import Entry
from pagestore.history.segments import Chain, in_steps, read_segments
from pagestore.history.timeline import Timeline
from pagestore.history.view import View
from pagestore.inspect.summary import describe, plain
from pagestore.pages.page import PageId
from pagestore.pages.reader import PageReader
from pagestore.run import Run
from pagestore.values.read.root import StoredRoot
from pagestore.values.read.source import decoding

_LINE = 160


class Shown:
    """A stored value, which is read further as it is asked for."""

    def __init__(self, stored: Any) -> None:
        self._stored = stored

    def plain(self) -> Any:
        """Data that `json.dumps` takes."""
        with decoding():
            return plain(self._stored)

    def __str__(self) -> str:
        with decoding():
            return describe(self._stored, _LINE)


@dataclass(frozen=True)
class Item:
    """An event, a decision or an effect."""

    position: int
    step: int
    time: float | None
    key: str | int | None  # a decision's key, or an effect's delivery id
    value: Shown


def meta_of(checkpoint: Checkpoint) -> Shown | None:
    return checkpoint.read(lambda reader: _shown(reader, checkpoint._manifest.meta))


def params_of(run: Run) -> Shown | None:
    return run.view.read(lambda at: _shown(at.reader, at.timeline.params))


def events(run: Run, start: int | None = None, stop: int | None = None, *, last: int | None = None) -> list[Item]:
    """The kept events with `start <= step < stop`, oldest first; with `last`, only so many of the newest."""
    return run.view.read(lambda at: _between(at, at.timeline.journal, journal.KIND, start, stop, last))


def decided(run: Run, start: int | None = None, stop: int | None = None, *, last: int | None = None) -> list[Item]:
    """Like `events`, for decisions."""
    return run.view.read(lambda at: _between(at, at.timeline.decisions, decisions.KIND, start, stop, last))


def decision(run: Run, *keys: str | int) -> Item:
    """The decision under the first of these keys that has one."""

    def find(view: View) -> Item:
        timeline, reader = view.timeline, view.reader
        for key in filter(decisions.is_key, keys):
            for _, position in timeline.key_index.candidates(reader, hash_keys([key]), {}):
                entries = timeline.decisions.log.entries(reader, lambda entry, at=position: entry.start <= at)  # type: ignore[misc]
                for item in _items(reader, [next(entries)], decisions.KIND):
                    if item.key == key:
                        return item
        raise NotFoundError(f"run {run.name!r} has no decision {keys[0]!r}")

    return run.view.read(find)


def pending_effects(run: Run) -> list[Item]:
    """The effects that are not acknowledged, oldest first."""

    def read(view: View) -> list[Item]:
        done = outbox.read_acknowledged(view.backend, view.name, view.timeline)[1]
        entries = view.timeline.effects.log.entries(view.reader, lambda entry: entry.start <= done.below)
        others = set(done.others)
        items = _items(view.reader, entries, outbox.KIND)
        return [item for item in items if item.position >= done.below and item.position not in others]

    return run.view.read(read)


@dataclass(frozen=True)
class Loss:
    """How much history a change drops."""

    checkpoints: int
    events: int
    decisions: int
    effects: int


def loss(run: Run, step: int | None = None) -> Loss:
    """What rewinding the run to `step` would drop or, with no step, deleting it."""

    def count(view: View) -> Loss:
        kept = Timeline() if step is None else view.timeline.through_step(view.reader, step)
        was, now = view.timeline.logs(), kept.logs()
        return Loss(*(was[name].size - now[name].size for name in ("checkpoints", "journal", "decisions", "effects")))

    return run.view.read(count)


def _shown(reader: PageReader, root: PageId) -> Shown | None:
    return Shown(StoredRoot(reader, root).peek()) if root else None


def _between(view: View, chain: Chain, kind: str, start: int | None, stop: int | None, last: int | None) -> list[Item]:
    if last is None:
        return list(_items(view.reader, in_steps(chain.log, view.reader, start, stop), kind))
    log = chain.log.through(view.reader, lambda entry: stop is None or entry.step < stop)
    first = log.newest.start + log.newest.size - last if log.newest else 0
    newest = takewhile(
        lambda entry: entry.start + entry.size > first and (start is None or entry.step >= start),
        log.backwards(view.reader),
    )
    return [item for item in _items(view.reader, list(newest)[::-1], kind) if item.position >= first]


def _items(reader: PageReader, entries: Iterable[Entry], kind: str) -> Iterator[Item]:
    for segment in read_segments(reader, entries, kind):
        entry, keys = segment.entry, segment.about.keys
        for index, value in enumerate(map(segment.root.peek, range(entry.size))):
            yield Item(entry.start + index, entry.step, entry.time, keys[index] if keys else None, Shown(value))
