"""Mark and sweep on a local table, beside writers and readers.

Collectors take turns, so nothing vanishes under a mark. Each batch of deletes runs in one short write
transaction that first marks from every head and lease that is new. A commit therefore either lands before
the batch, and keeps its pages, or after it, and stores again whatever it finds gone.
"""

import time
from collections import defaultdict
from collections.abc import Iterator
from contextlib import suppress
from itertools import islice

from pagestore.backends.local.admission import replace_forms
from pagestore.backends.local.heads import read_heads, unpack_head
from pagestore.backends.local.pacing import note_collection
from pagestore.backends.local.slabs import NUMBER_BYTES, slots_in_use, thinned
from pagestore.backends.local.table import (
    DAMAGE,
    HEAD,
    LEASE,
    PAGE,
    SLAB,
    TOKEN_BYTES,
    Database,
    KeyValueTable,
)
from pagestore.errors import CorruptPageError
from pagestore.pages.backend import FormSource, GcReport, NoRoomError, Progress
from pagestore.pages.form import Header
from pagestore.pages.graph import Walk
from pagestore.pages.overlay import Overlay
from pagestore.pages.page import ID_BYTES, PageId
from pagestore.pages.rebase import Replacements, lighter_forms, mended_forms, misranked

_SCANNED_PER_BATCH = 8192
_BYTES_PER_BATCH = 128 << 20
_REENCODED_PER_BATCH = 1024
_SLABS_PER_BATCH = 128
_PAUSE_FOR_WRITERS = 0.001


class _Marks:
    """What the heads and the live leases keep, as of the last `update`."""

    def __init__(self, database: Database, source: FormSource, progress: Progress, ignoring: str | None) -> None:
        self.walk = Walk(source)
        self.leased: dict[PageId, int] = {}
        self.abandoned_leases: set[bytes] = set()
        self._database = database
        self._progress = progress
        self._seen_heads: dict[bytes, bytes] = {}
        self._seen_leases: set[bytes] = set()
        self._ignoring = ignoring.encode() if ignoring else ()
        with database.read() as table:
            read_heads(table)  # Raises if one is lost, whose pages would pass for garbage.

    def catch_up(self) -> None:
        """Mark without holding up writers, so that little is left to `update`."""
        with self._database.read() as table:
            roots = self._new_roots(table)
            self._mark_leases(table)
        for count, _ in enumerate(self.walk.visit(roots), len(self.walk.kept)):
            if count % _SCANNED_PER_BATCH == 0:
                self._progress("marking", count, None)

    def update(self, table: KeyValueTable) -> None:
        """Inside a write, mark from the heads and leases that have appeared since `catch_up`."""
        outside, self.walk.source = self.walk.source, Overlay({}, table)
        self.walk.add(self._new_roots(table))
        self.walk.source = outside
        self._mark_leases(table)

    def keeps(self, page_id: PageId) -> bool:
        return page_id in self.walk.kept or page_id in self.leased

    def _new_roots(self, table: KeyValueTable) -> list[PageId]:
        roots: list[PageId] = []
        for name, record in table.scan(HEAD):
            if self._seen_heads.get(name) != (stored := bytes(record)) and not name.startswith(self._ignoring):
                self._seen_heads[name] = stored
                roots += unpack_head(name, stored).roots
        return roots

    def _mark_leases(self, table: KeyValueTable) -> None:
        """A lease names each of its pages, whose children may still be on their way, so links are not followed."""
        for key, record in table.scan(LEASE):
            if key in self._seen_leases:
                continue
            self._seen_leases.add(key)
            if not self._database.is_held(key[:TOKEN_BYTES]):
                self.abandoned_leases.add(key)
                continue
            waiting = [bytes(record[at : at + ID_BYTES]) for at in range(0, len(record), ID_BYTES)]
            visited = set()
            while waiting:
                if (page_id := waiting.pop()) not in visited:
                    visited.add(page_id)
                    self.leased[page_id] = 0
                    with suppress(CorruptPageError):
                        if header := table.header(page_id):
                            self.leased[page_id] = header.stored_bytes
                            waiting += header.bases


def collect(
    database: Database,
    source: FormSource,
    progress: Progress,
    *,
    dry_run: bool = False,
    compact: bool = False,
    ignoring: str | None = None,
) -> GcReport:
    """Delete what nothing keeps. The caller holds the collector's turn and, to `compact`, has the store alone."""
    reencoded = _reencode(database, source, progress) if compact else 0
    marks = _Marks(database, source, progress, ignoring if dry_run else None)
    marks.catch_up()
    if not dry_run:
        # Before any page goes: a writer that was wrongly taken for dead must find its lease gone.
        _tidy(database, marks)
    deleted_pages = deleted_bytes = 0
    for batch in _unmarked(database, marks, progress):
        sizes = list(batch.values()) if dry_run else _sweep(database, marks, batch)
        deleted_pages += len(sizes)
        deleted_bytes += sum(sizes)
    if not dry_run:
        _thin_slabs(database, progress)
        file_bytes = database.disk_bytes()
        with database.write() as table:
            note_collection(table, marks.walk.kept_bytes, file_bytes)
    returned_bytes = database.shrink() if compact else 0
    return GcReport(
        live_pages=len(marks.walk.kept),
        live_bytes=marks.walk.kept_bytes,
        deleted_pages=deleted_pages,
        deleted_bytes=deleted_bytes,
        reusable_bytes=database.reusable_bytes(),
        returned_bytes=returned_bytes,
        pending_bytes=sum(size for page_id, size in marks.leased.items() if page_id not in marks.walk.kept),
        reencoded_pages=reencoded,
        dry_run=dry_run,
    )


def _unmarked(database: Database, marks: _Marks, progress: Progress) -> Iterator[dict[PageId, int]]:
    """Batches of the pages that were not marked, with their sizes."""
    start, scanned = b"", 0
    while True:
        batch: dict[PageId, int] = {}
        batch_bytes, key = 0, None
        with database.read() as table:
            for key in islice(table.keys(PAGE, start), _SCANNED_PER_BATCH):
                scanned += 1
                page_id = key[len(PAGE) :]
                if not marks.keeps(page_id):
                    batch[page_id] = table.stored_bytes(page_id)
                    batch_bytes += batch[page_id]
                    if batch_bytes > _BYTES_PER_BATCH:
                        break
        if key is None:
            return
        progress("sweeping", scanned, None)
        if batch:
            yield batch
        start = key[len(PAGE) :] + b"\0"


def _sweep(database: Database, marks: _Marks, batch: dict[PageId, int]) -> list[int]:
    """Deleting takes room too. On a full disk, the largest pages go first and few at a time, to make room for more."""
    try:
        return _delete(database, marks, batch)
    except NoRoomError:
        if len(batch) == 1:
            raise
    ordered = sorted(batch.items(), key=lambda page: -page[1])
    return [
        size
        for half in (ordered[: len(batch) // 2], ordered[len(batch) // 2 :])
        for size in _sweep(database, marks, dict(half))
    ]


def _delete(database: Database, marks: _Marks, batch: dict[PageId, int]) -> list[int]:
    marks.catch_up()
    with database.write() as table:
        marks.update(table)
        _drop_abandoned_leases(table, marks)
        dead = [page_id for page_id in batch if not marks.keeps(page_id)]
        for page_id in dead:
            table.delete_form(page_id)
        for page_id in table.damaged().intersection(dead):
            table.delete(DAMAGE + page_id)
        table.note_sweep()
    time.sleep(_PAUSE_FOR_WRITERS)  # The write lock is not fair.
    return [batch[page_id] for page_id in dead]


def _thin_slabs(database: Database, progress: Progress) -> None:
    """Drop the slots that no id names. Writers only ever name new slabs, so a slot that is dead stays dead."""
    live: dict[bytes, list[int]] = defaultdict(list)
    with database.read() as table:
        for _, place in table.scan(PAGE):
            live[bytes(place[:NUMBER_BYTES])].append(int.from_bytes(place[NUMBER_BYTES:], "little"))
        wasteful = [name for name, slab in table.scan(SLAB) if slots_in_use(slab) != len(live.get(name, ()))]
    for start in range(0, len(wasteful), _SLABS_PER_BATCH):
        progress("thinning", start, len(wasteful))
        with database.write() as table:
            for name in wasteful[start : start + _SLABS_PER_BATCH]:
                if slots := live.get(name):
                    table.put(SLAB + name, thinned(table.get(SLAB + name) or b"", set(slots), max(slots)))
                else:
                    table.delete(SLAB + name)
        time.sleep(_PAUSE_FOR_WRITERS)


def _tidy(database: Database, marks: _Marks) -> None:
    """Forget abandoned leases, and missing pages that nothing needs any more."""
    with database.write() as table:
        marks.update(table)
        _drop_abandoned_leases(table, marks)
        for page_id in table.damaged():
            if not table.has(PAGE + page_id):
                table.delete(DAMAGE + page_id)


def _drop_abandoned_leases(table: KeyValueTable, marks: _Marks) -> None:
    """Delete the leases of dead writers. `marks` goes on listing them, since this write may yet fail."""
    for key in marks.abandoned_leases:
        table.delete(LEASE + key)


def _reencode(database: Database, source: FormSource, progress: Progress) -> int:
    done = 0

    def replace(batches: Iterator[Replacements]) -> None:
        nonlocal done
        waiting: Replacements = {}
        for forms in batches:
            waiting |= forms
            done += len(forms)
            progress("re-encoding", done, None)
            if len(waiting) > _REENCODED_PER_BATCH or sum(map(len, waiting.values())) > _BYTES_PER_BATCH:
                _replace(database, waiting)
        _replace(database, waiting)

    deltas, linked = _kept_deltas(database, source)
    if misranked(deltas):
        replace(mended_forms(source, deltas))
        deltas, linked = _kept_deltas(database, source)
    replace(lighter_forms(source, deltas, linked))
    return done


def _kept_deltas(database: Database, source: FormSource) -> tuple[dict[PageId, Header], set[PageId]]:
    """The header of each delta that the heads keep, and the pages that are content."""
    walk = Walk(source)
    with database.read() as table:
        roots = [root for head in read_heads(table) for root in head.roots]
    return {page_id: header for page_id, header in walk.visit(roots) if header.bases}, walk.linked


def _replace(database: Database, forms: Replacements) -> None:
    with database.write() as table:
        replace_forms(table, forms)
    forms.clear()
