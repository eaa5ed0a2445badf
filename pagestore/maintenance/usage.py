"""What a store holds, and how much space each run and tag takes. Sizes come from page headers alone."""

import datetime
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import Self

from pagestore.errors import DamageError, FormatError, NotFoundError
from pagestore.history.retention import Retention
from pagestore.history.timeline import Origin, state_of
from pagestore.history.view import RUN, TAG, View
from pagestore.pages.backend import UNDO, Backend, OnFault, Progress, no_progress, reraise
from pagestore.pages.graph import Walk
from pagestore.pages.page import PageId
from pagestore.pages.reader import PageReader


@dataclass(frozen=True)
class HeadOverview:
    """A run or a tag, as its head alone describes it."""

    name: str
    is_tag: bool
    step: int | None
    time: float | None
    checkpoints: int
    events: int
    decisions: int
    origin: Origin | None
    saved: datetime.datetime | None  # when its newest checkpoint was
    retention: Retention | None

    @classmethod
    def of(cls, view: View) -> Self:
        timeline = view.timeline
        newest = timeline.checkpoints.newest
        return cls(
            view.name,
            view.head.name.startswith(TAG),
            timeline.step,
            timeline.time,
            timeline.checkpoints.size,
            timeline.journal.log.size,
            timeline.decisions.end.size,
            timeline.origin,
            datetime.datetime.fromtimestamp(newest.created, datetime.UTC) if newest else None,
            timeline.retention,
        )


@dataclass(frozen=True)
class RunUsage:
    """The space that one run or tag takes.

    Attributes:
        name: Its name.
        is_tag: Whether it is a tag.
        checkpoints: How many checkpoints it keeps.
        logical_bytes: The size of its states, if each were stored whole and uncompressed.
        stored_bytes: The stored size of all that it keeps, shared or not.
        own_bytes: The part of that which nothing else keeps, and which deleting it would let `gc` free.
        retention: Its standing policy, if it has one.
    """

    name: str
    is_tag: bool
    checkpoints: int
    logical_bytes: int
    stored_bytes: int
    own_bytes: int
    retention: Retention | None


@dataclass(frozen=True)
class Usage:
    """What `Store.usage` measured. The totals count each page and each checkpoint once, however many runs hold it.

    Attributes:
        checkpoints: How many checkpoints the runs and tags keep.
        logical_bytes: The size of their states, if each were stored whole and uncompressed.
        stored_bytes: The stored size of the pages that the runs and tags keep.
        pages: How many pages those are.
        runs: The figures of each run, and then of each tag.
        disk_bytes: The real size of the store's files, or of its objects in a bucket.
        undo_bytes: What is kept only so that a change can be undone, which `gc` frees.
        garbage_bytes: What nothing keeps, which `gc` or a standing policy frees.
        reusable_bytes: Space in a local store's file that is free for new pages.
    """

    checkpoints: int
    logical_bytes: int
    stored_bytes: int
    pages: int
    runs: list[RunUsage]
    disk_bytes: int
    undo_bytes: int
    garbage_bytes: int
    reusable_bytes: int


@dataclass(frozen=True)
class Glance:
    """What can be told of a store's size at once, however large it is."""

    disk_bytes: int
    is_complete: bool  # if not, it takes more than `disk_bytes`
    reusable_bytes: int
    garbage_bytes: int | None  # what `gc` would free, with what it would stop keeping for undo; None in a large store


def views(backend: Backend, on_fault: OnFault = reraise) -> list[View]:
    """The runs and then the tags."""
    return [View(backend, head) for prefix in (RUN, TAG) for head in backend.heads(prefix, on_fault)]


def listings(backend: Backend, on_fault: OnFault = reraise) -> list[HeadOverview]:
    return list(map(HeadOverview.of, views(backend, on_fault)))


def glance(backend: Backend) -> Glance:
    footprint, garbage = backend.footprint(quick=True), None
    if footprint.is_small:
        with suppress(DamageError, FormatError):  # They are for `verify` to report.
            walk = Walk(backend.source())
            walk.add(root for view in views(backend) for root in view.head.roots)
            garbage = backend.garbage_bytes(walk.kept)
    return Glance(footprint.disk_bytes, footprint.is_complete, footprint.reusable_bytes, garbage)


class LogicalSizes:
    """The size of a page and all under it, where a page counts as often as it is linked."""

    def __init__(self) -> None:
        self._known: dict[PageId, int] = {}

    def total(self, reader: PageReader, roots: Iterable[PageId]) -> int:
        total = 0
        for root in roots:
            if root not in self._known:
                header = reader.header(root)
                self._known[root] = header.body_bytes + self.total(reader, header.links)
            total += self._known[root]
        return total


def measure(backend: Backend, progress: Progress = no_progress) -> Usage:
    sizes = LogicalSizes()
    stored: dict[PageId, int] = {}
    owners: dict[PageId, int | None] = {}  # None for a page with several
    logical: dict[PageId, int] = {}
    rows = []
    for number, (view, pages, states) in enumerate(_surveys(backend, sizes, progress)):
        stored |= pages
        logical |= states
        owners |= {page: None if page in owners else number for page in pages}
        listing = HeadOverview.of(view)
        figures = len(states), sum(states.values()), sum(pages.values())
        rows.append(partial(RunUsage, view.name, listing.is_tag, *figures, retention=listing.retention))
    own = [0] * len(rows)
    for page, owner in owners.items():
        if owner is not None:
            own[owner] += stored[page]
    runs = [row(own_bytes) for row, own_bytes in zip(rows, own, strict=True)]
    undoable = {page: size for page, size in _kept_for_undo(backend) if page not in stored}
    garbage, footprint = backend.garbage_bytes(stored.keys() | undoable.keys()), backend.footprint(quick=False)
    totals = len(logical), sum(logical.values()), sum(stored.values()), len(stored)
    return Usage(*totals, runs, footprint.disk_bytes, sum(undoable.values()), garbage, footprint.reusable_bytes)


def _kept_for_undo(backend: Backend) -> Iterator[tuple[PageId, int]]:
    for head in backend.heads(UNDO):
        walk = Walk(backend.source(head), on_fault=lambda _: None)  # A collection may be freeing it.
        yield from ((page, header.stored_bytes) for page, header in walk.visit(head.roots))


def _surveys(
    backend: Backend, sizes: LogicalSizes, progress: Progress
) -> Iterator[tuple[View, dict[PageId, int], dict[PageId, int]]]:
    """Each head with the stored size of each page that it keeps, and the logical size of each checkpoint."""

    def survey(at: View) -> tuple[View, dict[PageId, int], dict[PageId, int]]:
        pages = {page: header.stored_bytes for page, header in Walk(at.reader.source).visit(at.head.roots)}
        entries = at.timeline.checkpoints.entries(at.reader)
        return at, pages, {entry.id: sizes.total(at.reader, [state_of(entry)]) for entry in entries}

    heads = views(backend)
    for done, view in enumerate(heads):
        progress("measuring", done, len(heads))
        try:
            yield view.read(survey)
        except NotFoundError:  # It was deleted or rewound, and collected, since it was listed.
            if (view := view.newest()).head.value is not None:
                yield view.read(survey)
