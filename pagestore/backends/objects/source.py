"""`FormSource` over an index that the collector may replace at any moment."""

import threading
from bisect import bisect_right
from collections.abc import Callable, Iterable, Sequence
from contextlib import AbstractContextManager, nullcontext, suppress
from functools import cached_property
from itertools import accumulate
from typing import Protocol, TypeVar

import msgspec

from pagestore.backends.objects.catalog import Catalog
from pagestore.backends.objects.layout import IndexEntry, PackRange, Ref, digest
from pagestore.backends.objects.packs import PackError, PackListing, Packs, merge_ranges
from pagestore.errors import CorruptPageError, DamageError
from pagestore.pages.backend import FormView
from pagestore.pages.form import Header
from pagestore.pages.page import Buffer, PageId

Result = TypeVar("Result")

_PLANS_KEPT = 3


class Index(Protocol):
    """Finds the entries of pages for a `PackSource`."""

    def find(self, page_id: PageId) -> IndexEntry | None:
        """Raises `PackError` if that cannot be told."""

    def expect(self, page_ids: Iterable[PageId]) -> None:
        """A hint that these pages are about to be looked for."""

    def state(self) -> object:
        """Something that is replaced whenever a page may have moved."""

    def reload(self, *, newest: bool) -> None:
        """Catch up with the store, because a pack could not be read. With `newest`, even if the store lags."""


class FixedIndex:
    """Exactly the entries that a function gives, which nothing replaces."""

    def __init__(self, find: Callable[[PageId], IndexEntry | None]) -> None:
        self._find = find

    def find(self, page_id: PageId) -> IndexEntry | None:
        return self._find(page_id)

    def expect(self, page_ids: Iterable[PageId]) -> None:
        pass

    def state(self) -> object:
        return self

    def reload(self, *, newest: bool) -> None:
        pass


class FollowingIndex:
    """An index that starts with the tiers `refs`, and asks `current(newest)` for new ones once a pack is gone."""

    def __init__(self, packs: Packs, refs: Iterable[Ref] | None, current: Callable[[bool], Iterable[Ref]]) -> None:
        self._packs = packs
        self._current = current
        self._open_ended = refs is None  # It stands for all heads, so a page that it lacks may be a new one.
        self._catalog = Catalog(packs, refs or ())
        self._era = None if refs is None else packs.era

    def find(self, page_id: PageId) -> IndexEntry | None:
        entry = self.state().find(page_id)
        if entry is None and self._open_ended:
            self.reload(newest=False)
            return self._catalog.find(page_id)
        return entry

    def expect(self, page_ids: Iterable[PageId]) -> None:
        self.state().expect(page_ids)

    def state(self) -> Catalog:
        if self._era != self._packs.era:
            self._catalog, self._era = Catalog(self._packs, self._current(False)), self._packs.era
        return self._catalog

    def reload(self, *, newest: bool) -> None:
        catalog = Catalog(self._packs, self._current(newest))
        if catalog.refs != self._catalog.refs:
            self._catalog = catalog


class _FetchPlan:
    """The entries of some pages and of all their bases, and the requests that fetch them in the order of need."""

    def __init__(self, packs: Packs, index: Index, page_ids: Sequence[PageId]) -> None:
        self.state = index.state()
        self.entries: dict[PageId, IndexEntry] = {}
        self.bases: dict[PageId, tuple[PageId, ...]] = {}
        self._packs = packs
        turns = self._resolve(index, page_ids)
        in_turn = sorted(self.entries.values(), key=lambda entry: turns[entry.id])
        self._extents = [entry.extent for entry in in_turn if entry.extent]
        extents = [extent for extent in self._extents if not packs.has(extent)]
        self._span_of = merge_ranges(extents)
        self._spans = list(dict.fromkeys(self._span_of[extent] for extent in extents))
        self._ends = list(accumulate(span.length for span in self._spans))
        self._end_of = dict(zip(self._spans, self._ends, strict=True))
        self._started = 0
        self._lock = threading.Lock()
        self._read_ahead(0)

    def start(self, extent: PackRange) -> Callable[[], memoryview]:
        span = self._span_of.get(extent)
        if span is None:
            return self._packs.start(extent, None if self._packs.has(extent) else self._span_if_evicted.get(extent))
        read = self._packs.start(extent, span)
        if self._started < len(self._spans):
            self._read_ahead(self._end_of[span])
        return read

    @cached_property
    def _span_if_evicted(self) -> dict[PackRange, PackRange]:
        return merge_ranges(self._extents)

    def _read_ahead(self, position: int) -> None:
        """Stay ahead of the reader, but not so far that the cache drops what has yet to be read."""
        with self._lock:
            first = self._started
            self._started = last = max(first, bisect_right(self._ends, position + self._packs.read_ahead_bytes))
        for span in self._spans[first:last]:
            self._packs.start(span)

    def _resolve(self, index: Index, page_ids: Sequence[PageId]) -> dict[PageId, int]:
        """Find the chains, a level at a time. Return, for each page, the turn of the wanted page that it is for."""
        turns = {page_id: turn for turn, page_id in enumerate(dict.fromkeys(page_ids))}
        level = list(turns)
        while level:
            if len(level) > 1:
                index.expect(level)
            below = []
            for page_id in level:
                # This only plans. A damaged page raises later, when it is read.
                with suppress(PackError, CorruptPageError):
                    if entry := index.find(page_id):
                        self.bases[page_id] = entry.header.bases
                        self.entries[page_id] = entry
                        for base in self.bases[page_id]:
                            if base not in turns:
                                turns[base] = turns[page_id]
                                below.append(base)
            level = below
        return turns


class PackSource:
    """Reads forms from packs, through an index."""

    def __init__(self, packs: Packs, index: Index) -> None:
        self._packs = packs
        self._index = index
        self._plans: tuple[_FetchPlan, ...] = ()
        self._lost: set[str] = set()  # packs that could not be read, after which the newest index was asked for

    def view(self) -> AbstractContextManager[FormView]:
        self._packs.blobs.check_open()
        return nullcontext(_ChainView(self))

    def prefetch(self, page_ids: Sequence[PageId]) -> None:
        if page_ids:
            self._plans = (_FetchPlan(self._packs, self._index, page_ids), *self._plans[: _PLANS_KEPT - 1])

    def header(self, page_id: PageId) -> Header | None:
        entry = self._patiently(page_id, lambda: self._index.find(page_id))
        return entry.header if entry else None

    def place(self, page_id: PageId) -> bytes:
        """Equal for two heads exactly when they read the same stored bytes for the page. Empty if there are none."""
        entry = self._patiently(page_id, lambda: self._index.find(page_id))
        return digest(msgspec.msgpack.encode(entry)) if entry else b""

    def chain(self, page_id: PageId) -> dict[PageId, Buffer]:
        """The page's form, and those of its bases that can be read.

        They are fetched together because a collection can re-encode the page and drop its old bases.
        """
        return self._patiently(page_id, lambda: self._fetch_chain(page_id))

    def _fetch_chain(self, wanted: PageId) -> dict[PageId, Buffer]:
        state = self._index.state()
        plan = next((plan for plan in self._plans if plan.state is state and wanted in plan.entries), None)
        if plan is None:
            entry = self._index.find(wanted)
            if entry is None:
                return {}
            if not entry.header.bases and not entry.extent:
                return {wanted: entry.form}
            plan = _FetchPlan(self._packs, self._index, [wanted])
        forms: dict[PageId, Buffer] = {}
        reads = {}
        waiting = [wanted]
        while waiting:
            page_id = waiting.pop()
            if page_id in forms or page_id in reads:
                continue
            if entry := plan.entries.get(page_id) or self._base_entry(page_id, state):
                waiting += plan.bases.get(page_id, ())
                if entry.extent:
                    reads[page_id] = plan.start(entry.extent)
                else:
                    forms[page_id] = entry.form
        for page_id, read in reads.items():
            try:
                forms[page_id] = read()
            except PackError as fault:
                if page_id == wanted or self._moved(state, fault):
                    raise
        return forms

    def _base_entry(self, page_id: PageId, state: object) -> IndexEntry | None:
        try:
            return self._index.find(page_id)
        except PackError as fault:
            if self._moved(state, fault):
                raise
            return None

    def _patiently(self, page_id: PageId, read: Callable[[], Result]) -> Result:
        """Call `read`, and again if the page has moved. A lost pack is damage only if the head still names it."""
        failed = set()
        while True:
            state = self._index.state()
            try:
                return read()
            except PackError as fault:
                if fault.pack in failed or not self._moved(state, fault):
                    raise fault.about(page_id) from None
                failed.add(fault.pack)

    def _moved(self, state: object, fault: PackError) -> bool:
        """Reload the index after a failed read, and return whether it now differs from `state`."""
        if self._index.state() is state:
            self._index.reload(newest=False)
        if self._index.state() is state and self._packs.blobs.lagging and fault.pack not in self._lost:
            self._index.reload(newest=True)  # An old head names packs that are rightly gone.
            self._lost.add(fault.pack)
        return self._index.state() is not state


class CheckedSource(PackSource):
    """Gives a header only if the store has the form too. The index alone would vouch for a pack that is lost."""

    def __init__(self, packs: Packs, index: FollowingIndex, listing: PackListing) -> None:
        super().__init__(packs, index)
        self._catalog = index.state
        self._listing = listing

    def header(self, page_id: PageId) -> Header | None:
        def find() -> Header | None:
            entry = self._index.find(page_id)
            if entry and entry.extent:
                self._listing.require(entry.extent)
            return entry.header if entry else None

        return self._patiently(page_id, find)

    def vanished(self) -> list[PageId]:
        catalog, lost = self._catalog(), []
        unlisted = {pack for tier in catalog.tiers.values() for pack in tier.packs if pack not in self._listing.sizes}
        for entry, _ in catalog.entries() if unlisted else ():
            if entry.extent and entry.extent.pack in unlisted:
                try:
                    self.header(entry.id)  # The listing may be out of date, or a collector may have moved the page.
                except DamageError:
                    lost.append(entry.id)
        return lost


class _ChainView:
    """A `FormView` that fetches a page together with its delta bases, and keeps the last such chain."""

    def __init__(self, source: PackSource) -> None:
        self._source = source
        self._chain: dict[PageId, Buffer] = {}

    def header(self, page_id: PageId) -> Header | None:
        return self._source.header(page_id)

    def form(self, page_id: PageId) -> Buffer | None:
        if page_id not in self._chain:
            self._chain = self._source.chain(page_id)
        return self._chain.get(page_id)
