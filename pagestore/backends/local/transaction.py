"""A commit on a local table.

A small commit is one table transaction. A large one stores its pages in batches, each together with a
lease that names them, so that memory stays bounded, other writers get their turn, and the collector keeps them.
Another process contributes with a transaction of its own, whose leases the commit then takes over.
"""

import threading
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from functools import cache
from typing import Self

import msgspec

from pagestore.backends.local.admission import add_forms
from pagestore.backends.local.heads import read_head, write_head
from pagestore.backends.local.table import LEASE, PAGE, Database, KeyValueTable
from pagestore.errors import BackendError
from pagestore.pages.backend import FormView, Head, RetryError, another_store, conflict
from pagestore.pages.overlay import Overlay
from pagestore.pages.page import PageId
from pagestore.pages.ranks import is_sound

_BATCH_BYTES = 12 << 20


class LocalTransaction:
    """A `Transaction`, or when made by `invited` a `Contribution`. It is also its own `FormSource`."""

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
        with database.read() as table:
            self.damaged = table.damaged()
            self._sweeps = table.sweeps()

    @classmethod
    def invited(cls, database: Database, invitation: bytes, location: str) -> Self:
        name, revision, proof = msgspec.msgpack.decode(invitation)
        with database.read() as table:
            if proof and table.get(proof) is None:
                raise another_store(location)
        return cls(database, Head(name, revision=revision))

    @property
    def source(self) -> Self:
        """This object. As an attribute it would be a cycle, which keeps the waiting forms in memory for longer."""
        return self

    @contextmanager
    def view(self) -> Iterator[FormView]:
        waiting = self._waiting  # Taken first: a batch that leaves it later is not in the table's snapshot yet.
        with self._database.read() as table:
            yield _WithWaiting(waiting, table, self.damaged)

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
            header = cache(table.header)  # The chains of a history's pages overlap.
            sound = {page_id for page_id in present if is_sound(page_id, header, self.damaged)}
            self._lease(table, sound)
        return waiting | sound

    def adopt(self, other: Head) -> None:
        self._adopted.append(other)

    def catch_up(self) -> None:
        """Its source always reads the table as it is."""

    def secure(self) -> None:
        if self._waiting:
            self._flush(self._take_waiting())

    def invite(self, roots: Sequence[PageId], earlier: bytes | None) -> bytes:
        if earlier is None and not self._leases:  # A newcomer that finds this lease has opened the same store.
            self._flush({})
        return msgspec.msgpack.encode((self._head.name, self._head.revision, self._leases[:1] and self._leases[0]))

    def hand_over(self) -> bytes:
        """Store what waits, and return the keys of the leases that keep the pages until this object is closed.

        If this process dies first, a collector deletes those leases, by which the commit can tell.
        """
        self.secure()
        leases, self._leases = self._leases, []
        return msgspec.msgpack.encode(leases)

    def include(self, receipt: bytes) -> None:
        self._token = self._token or self._database.hold_lease()  # So that `close` deletes them.
        self._leases += msgspec.msgpack.decode(receipt)

    def commit(self, value: bytes | None, roots: Sequence[PageId]) -> Head:
        with self._database.write() as table:
            self._check_head(table)
            sweeps = table.sweeps()
            for other in self._adopted:
                if other.token != sweeps and read_head(table, other.name).revision != other.revision:
                    raise RetryError(f"{other.name!r} changed and was collected during this commit; try again")
            if not table.damaged() <= self.damaged:
                raise RetryError("verify found damaged pages while this commit was open; commit again")
            if any(table.get(key) is None for key in self._leases):
                raise RetryError("this commit's lease was lost and its pages may be gone; commit again")
            self._store(table, self._waiting)
            head = Head(self._head.name, value, tuple(roots), self._head.revision + 1, sweeps)
            write_head(table, head)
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

    def _check_head(self, table: KeyValueTable) -> None:
        if read_head(table, self._head.name).revision != self._head.revision:
            raise conflict(self._head.name)

    def _lease(self, table: KeyValueTable, page_ids: Iterable[PageId]) -> None:
        self._token = self._token or self._database.hold_lease()
        key = LEASE + self._token + len(self._leases).to_bytes(4, "big")
        self._leases.append(key)
        table.put(key, b"".join(page_ids))

    def _store(self, table: KeyValueTable, batch: Mapping[PageId, bytes]) -> None:
        add_forms(table, batch, table.damaged() if self.damaged else (), swept=table.sweeps() != self._sweeps)


class _WithWaiting(Overlay):
    """A waiting form is shown only if it is going to be stored. A duplicate is dropped, with its rank and bases."""

    def __init__(self, waiting: Mapping[PageId, bytes], table: KeyValueTable, damaged: Collection[PageId]) -> None:
        super().__init__(waiting, table)
        self._damaged = damaged

    def new_form(self, page_id: PageId) -> bytes | None:
        form = self.forms.get(page_id)
        return None if form is None or is_sound(page_id, self.under.header, self._damaged) else form
