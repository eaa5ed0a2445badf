"""Finds the bad pages that heads reach, beside writers and collectors. Verify, repair and salvage start from this."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import islice
from typing import NamedTuple

from blake3 import blake3

from pagestore.errors import BackendError, CorruptPageError, DamageError, NotFoundError
from pagestore.history.log import Entry, Log, children_of
from pagestore.history.view import RUN, TAG
from pagestore.pages.backend import Backend, DamagedHeadError, Head, PlacedSource, Progress
from pagestore.pages.bulk import BulkReader, map_pages
from pagestore.pages.form import MAX_RANK, Header
from pagestore.pages.graph import ON_A_CYCLE, Walk, inverted, on_cycles
from pagestore.pages.page import PageId
from pagestore.pages.reader import PageReader

_BATCH_PAGES = 1024
_MAX_PASSES = 50


class LogItem(NamedTuple):
    """A leaf of a log or, if it is not `listed`, the summary of a node whose leaves cannot be read."""

    entry: Entry
    listed: bool


@dataclass(frozen=True)
class DamageSurvey:
    """The bad pages under a group of heads that all read the same stored forms."""

    heads: list[Head]
    source: PlacedSource
    bad: dict[PageId, DamageError]
    headers: dict[PageId, Header]  # of all that the heads keep; filled only if something is bad
    linked: set[PageId]

    @cached_property
    def reader(self) -> PageReader:
        return BulkReader(self.source)

    @cached_property
    def causes(self) -> list[PageId]:
        """The bad pages that are bad in themselves: their bases are sound, or lead back to them in a cycle."""
        bases = {page_id: self.headers[page_id].bases if page_id in self.headers else () for page_id in self.bad}
        return sorted(on_cycles(bases).union(key for key in bases if self.bad.keys().isdisjoint(bases[key])))

    @cached_property
    def deltas(self) -> Mapping[PageId, list[PageId]]:
        return inverted((page_id, header.bases) for page_id, header in self.headers.items())

    def affected_by(self, causes: Iterable[PageId]) -> set[PageId]:
        """The content that cannot be read because of these pages, and all that links to it."""
        # A base may be wrong only in bytes that a delta overwrites, so not every delta on it is lost.
        lost = _closure(causes, self.deltas, self.bad.__contains__)
        return _closure(lost & self.linked, self._parents, lambda _: True)

    def items(self, log: Log) -> list[LogItem]:
        """All that a log holds, oldest first."""
        found = []
        waiting = [(entry, height) for height, level in enumerate(log.levels) for entry in reversed(level)]
        while waiting:
            entry, height = waiting.pop()
            if height == 0:
                found.append(LogItem(entry, True))
                continue
            try:
                waiting += [(child, height - 1) for child in reversed(children_of(self.reader, entry, height))]
            except DamageError:
                found.append(LogItem(entry, False))
        return found

    @cached_property
    def _parents(self) -> Mapping[PageId, list[PageId]]:
        return inverted((page_id, header.links) for page_id, header in self.headers.items() if page_id in self.linked)


class Surveyor:
    """Reads each stored form once, however many heads reach it and however often they are surveyed."""

    def __init__(self, backend: Backend, progress: Progress, *, quick: bool = False) -> None:
        self.backend = backend
        self.sizes: dict[PageId, int] = {}  # the stored bytes of each page that was met
        self.damaged_heads: list[DamagedHeadError] = []  # those that the last `groups` left out
        self._progress = progress
        self._quick = quick
        self._sound: set[bytes] = set()
        self._shared = backend.shares_pages()
        self._source_of = backend.fresh_sources()

    def groups(self, only: str | None = None) -> list[list[Head]]:
        """The runs and tags, or the one head named, gathered by the forms that they see."""
        self.damaged_heads = []
        if only:
            try:
                head = self.backend.head(only)
            except DamagedHeadError as fault:
                self.damaged_heads.append(fault)
                return []
            if head.value is None:
                raise NotFoundError(f"the store {self.backend.location!r} has no run {only.removeprefix(RUN)!r}")
            return [[head]]
        listed = self.backend.heads("", self.damaged_heads.append)
        heads = [head for head in listed if head.name.startswith((RUN, TAG))]
        return [heads] if self._shared and heads else [[head] for head in heads]

    def survey(self, heads: Sequence[Head]) -> DamageSurvey:
        """Find the bad pages that these heads reach.

        A collector may delete a page while it is being checked, if the page was released or is no longer a base. So a
        page is a fault only if it is still reached, and still bad, after the heads have been read again.
        """
        found = self._pass(heads, keep_headers=False)
        earlier: list[set[PageId]] = []
        for _ in range(_MAX_PASSES):
            if not found.bad:
                return found
            now = self.reread(found.heads)
            still = [head.revision for head in now] == [head.revision for head in found.heads]
            # While heads move, a page can be dropped, written again and dropped again, so it takes a pass more.
            needed = 1 if still else 2
            if len(earlier) >= needed and all(found.bad.keys() <= bad for bad in earlier[-needed:]):
                return found
            earlier.append(set(found.bad))
            found = self._pass(now, keep_headers=True)
        raise BackendError("the store is pruned and collected faster than it can be checked; pause gc and try again")

    def reread(self, heads: Sequence[Head]) -> list[Head]:
        return [self.backend.head(head.name) for head in heads]

    def _pass(self, heads: Sequence[Head], *, keep_headers: bool) -> DamageSurvey:
        source = self._source_of(heads[0])
        bad: dict[PageId, DamageError] = {}
        walk = Walk(source, lambda error: bad.__setitem__(bytes.fromhex(error.page_id), error))
        found = DamageSurvey(list(heads), source, bad, {}, walk.linked)
        copies: dict[PageId, bytes] = {}
        bases: dict[PageId, tuple[PageId, ...]] = {}
        pages = walk.visit(root for head in heads for root in head.roots)
        while batch := dict(islice(pages, _BATCH_PAGES)):
            self.sizes.update((page_id, header.stored_bytes) for page_id, header in batch.items())
            if keep_headers:
                found.headers.update(batch)
            if self._quick:
                bases.update((page_id, header.bases) for page_id, header in batch.items() if header.bases)
            else:
                self._rehash(found, batch, copies)
            self._progress("verifying", len(self.sizes), None)
        if self._quick:
            bad |= {page_id: CorruptPageError(page_id, ON_A_CYCLE) for page_id in on_cycles(bases)}
            for page_id in _closure(bad, found.deltas, lambda _: True) - bad.keys():
                bad[page_id] = DamageError(page_id, "a delta base of it is bad")
        return found

    def _rehash(self, found: DamageSurvey, batch: dict[PageId, Header], copies: dict[PageId, bytes]) -> None:
        def check(page_id: PageId) -> None:
            try:
                found.reader.read(page_id)
                self._sound.add(names[page_id])
            except DamageError as error:
                found.bad[page_id] = error.with_traceback(None)

        names = {page_id: page_id if self._shared else _copy_name(found, page_id, copies) for page_id in batch}
        # The walk meets the newest pages first. The other way round, they lie much as they were written.
        unread = [page_id for page_id in reversed(batch) if names[page_id] not in self._sound]
        found.source.prefetch(unread)
        map_pages(check, unread, batch)


def _copy_name(found: DamageSurvey, page_id: PageId, known: dict[PageId, bytes], depth: int = 0) -> bytes:
    """A name for the stored forms that a read of the page uses, with its bases. Heads that share those get one name."""
    if page_id not in known:
        try:
            parts = [found.source.place(page_id)]
            if depth > MAX_RANK:  # What lies deeper is not looked at, so this must not pass for another head's copy.
                parts.append(found.heads[0].name.encode())
            else:
                parts += [_copy_name(found, base, known, depth + 1) for base in found.reader.header(page_id).bases]
        except DamageError:
            parts = []
        known[page_id] = blake3(page_id + b"".join(parts)).digest()
    return known[page_id]


def _closure(
    start: Iterable[PageId], edges: Mapping[PageId, list[PageId]], follow: Callable[[PageId], bool]
) -> set[PageId]:
    found = set(start)
    waiting = list(found)
    while waiting:
        fresh = set(filter(follow, edges.get(waiting.pop(), ()))) - found
        found |= fresh
        waiting += fresh
    return found
