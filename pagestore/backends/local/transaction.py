"""A commit on a local table.

A small commit is one table transaction. A large one stores its pages in batches, each together with a
lease that names them, so that memory stays bounded, other writers get their turn, and the collector keeps them.
"""

import threading
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress

from pagestore.backends.local.table import DAMAGE, HEAD, LEASE, PAGE, Database, Overlay, Table, pack_head
from pagestore.errors import BackendError
from pagestore.pages.backend import FormView, Head, RetryError, conflict
from pagestore.pages.chains import whole_form
from pagestore.pages.form import parse_header, require_same_links
from pagestore.pages.graph import sound_rank
from pagestore.pages.page import PageId
from pagestore.pages.reader import PageReader

_BATCH_BYTES = 12 << 20


class LocalTransaction:
    def __init__(self, database: Database, head: Head) -> None:
        self._database = database
        self._head = head
        self._adopted: list[Head] = []
        self._waiting: dict[PageId, bytes] = {}
        self._waiting_bytes = 0
        self._waiting_lock = threading.Lock()
        self._flush_lock = threading.Lock()
        self._token: bytes | None = None
        self._leases: list[bytes] = []
        self.source = self
        with database.read() as table:
            self.damaged = table.damaged()
            self._sweeps = table.sweeps()

    @contextmanager
    def view(self) -> Iterator[FormView]:
        waiting = self._waiting  # Taken first: a batch that leaves it later is not in the table's snapshot yet.
        with self._database.read() as table:
            yield Overlay(waiting, table)

    def prefetch(self, page_ids: Sequence[PageId]) -> None:
        """Nothing is remote."""

    def put(self, page_id: PageId, form: bytes) -> None:
        with self._waiting_lock:
            self._waiting.setdefault(page_id, form)
            self._waiting_bytes += len(form)
            if self._waiting_bytes < _BATCH_BYTES:
                return
            batch = self._take_waiting()
        self._flush(batch)

    def reuse(self, page_ids: Iterable[PageId]) -> set[PageId]:
        wanted = set(page_ids)
        waiting = wanted & self._waiting.keys()
        with self._database.read() as table:
            present = [page_id for page_id in wanted - waiting if table.has(PAGE + page_id)]
        if not present:
            return waiting
        with self._flush_lock, self._database.write() as table:
            sound = {page_id for page_id in present if sound_rank(page_id, table.header, self.damaged) is not None}
            self._lease(table, sound)
        return waiting | sound

    def adopt(self, other: Head) -> None:
        self._adopted.append(other)

    def secure(self) -> None:
        if self._waiting:
            self._flush(self._take_waiting())

    def commit(self, value: bytes | None, roots: Sequence[PageId]) -> Head:
        with self._database.write() as table:
            self._check_head(table)
            sweeps = table.sweeps()
            for other in self._adopted:
                if other.token != sweeps and table.head(other.name).revision != other.revision:
                    raise RetryError(f"{other.name!r} changed and was collected during this commit; try again")
            if not table.damaged() <= self.damaged:
                raise RetryError("verify found damaged pages while this commit was open; commit again")
            if any(table.get(key) is None for key in self._leases):
                raise RetryError("this commit's lease was lost and its pages may be gone; commit again")
            self._store(table, self._waiting)
            head = Head(self._head.name, value, tuple(roots), self._head.revision + 1, sweeps)
            table.put(HEAD + head.name.encode(), pack_head(head))
            for key in self._leases:
                table.delete(key)
        self._leases = []
        return head

    def close(self) -> None:
        if self._token is None:
            return
        self._database.release_lease(self._token)
        self._token = None
        if self._leases:
            # The collector clears a lease that nobody holds, so a failure here, as on a full disk, loses nothing.
            with suppress(BackendError), self._database.write() as table:
                for key in self._leases:
                    table.delete(key)

    def _take_waiting(self) -> dict[PageId, bytes]:
        batch, self._waiting, self._waiting_bytes = self._waiting, {}, 0
        return batch

    def _flush(self, batch: Mapping[PageId, bytes]) -> None:
        with self._flush_lock, self._database.write() as table:
            self._lease(table, batch)  # First, so that the commit fails if this batch does.
            self._check_head(table)
            self._store(table, batch)

    def _check_head(self, table: Table) -> None:
        if table.head(self._head.name).revision != self._head.revision:
            raise conflict(self._head.name)

    def _lease(self, table: Table, page_ids: Iterable[PageId]) -> None:
        self._token = self._token or self._database.hold_lease()
        key = LEASE + self._token + len(self._leases).to_bytes(4, "big")
        self._leases.append(key)
        table.put(key, b"".join(page_ids))

    def _store(self, table: Table, batch: Mapping[PageId, bytes]) -> None:
        swept = table.sweeps() != self._sweeps
        damaged = table.damaged() if self.damaged else set()
        new: dict[PageId, bytes] = {}
        view = Overlay(new, table)
        for page_id, form in batch.items():
            replaces = page_id in damaged or table.has(PAGE + page_id)
            if replaces and sound_rank(page_id, view.header, damaged) is not None:
                require_same_links(page_id, view.header(page_id), parse_header(page_id, form).links)
                continue
            new[page_id] = form
            if (swept or replaces) and sound_rank(page_id, view.header, ()) is None:
                raise RetryError("a delta base was collected during this commit; commit again")
            if replaces:
                # Other deltas may stand on this page, and only a whole form is sure to rank below them all.
                if (header := parse_header(page_id, form)).bases:
                    new[page_id] = whole_form(page_id, PageReader(view).read(page_id), header.width)
                table.delete_form(page_id)
                table.delete(DAMAGE + page_id)
                damaged.discard(page_id)
        if new:
            table.put_forms(new)
