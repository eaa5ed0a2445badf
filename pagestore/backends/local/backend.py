"""`Backend` over a local table."""

import sys
from collections.abc import Callable, Collection, Container, Iterable, Sequence

from pagestore.backends.local.collector import collect
from pagestore.backends.local.heads import clear_head, read_head, read_heads, sound_record
from pagestore.backends.local.pacing import is_due, is_oversized
from pagestore.backends.local.table import DAMAGE, PAGE, Database, KeyValueTable
from pagestore.backends.local.transaction import LocalTransaction
from pagestore.errors import FormatError, UsageError
from pagestore.pages.backend import DamagedHeadError, Footprint, GcReport, Head, OnFault, Progress, no_progress, reraise
from pagestore.pages.page import PageId
from pagestore.pages.reader import PageReader

_KEYS_OF_A_SMALL_STORE = 5000


class LocalBackend:
    """A store in LMDB or in memory. It is also its own `FormSource`, since all heads share one set of pages."""

    def __init__(self, location: str, database: Database) -> None:
        self.location = self.address = location
        self._open_database: Database | None = database

    @property
    def _database(self) -> Database:
        if self._open_database is None:
            raise UsageError(f"the store {self.location!r} is closed; open it again")
        return self._open_database

    def get(self, page_id: str | bytes) -> bytes:
        return PageReader(self).get(page_id)

    def links(self, page_id: str | bytes) -> tuple[str, ...]:
        return PageReader(self).links(page_id)

    def head(self, name: str) -> Head:
        self._notice_hidden_commit(reraise)
        with self._database.read() as table:
            return read_head(table, name)

    def heads(self, prefix: str = "", on_fault: OnFault = reraise) -> list[Head]:
        self._notice_hidden_commit(on_fault)
        with self._database.read() as table:
            return read_heads(table, prefix, on_fault)

    def source(self, head: Head | None = None, *, cached: bool = True) -> "LocalBackend":
        return self

    def fresh_sources(self) -> Callable[[Head], "LocalBackend"]:
        return self.source

    def place(self, page_id: PageId) -> bytes:
        return page_id

    def vanished(self) -> Collection[PageId]:
        """A writer looks at the table itself."""
        return ()

    def view(self) -> KeyValueTable:
        return self._database.read()

    def prefetch(self, page_ids: Sequence[PageId]) -> None:
        """The kernel reads ahead."""

    def begin(self, head: Head) -> LocalTransaction:
        return LocalTransaction(self._database, head)

    def contribute(self, invitation: bytes, earlier: object) -> LocalTransaction:
        return LocalTransaction.invited(self._database, invitation, self.location)

    def excerpt(self, head: Head, page_ids: Collection[PageId]) -> bytes:
        """The table finds any page at once."""
        return b""

    def excerpt_source(self, excerpts: Iterable[bytes]) -> "LocalBackend":
        return self

    def damaged(self, head: Head) -> Collection[PageId]:
        with self._database.read() as table:
            return table.damaged()

    def record_damage(self, head: Head, page_ids: Collection[PageId]) -> None:
        with self._database.write() as table:
            for page_id in page_ids:
                table.put(DAMAGE + page_id, b"")

    def shares_pages(self) -> bool:
        return True

    def can_restore(self, fault: DamagedHeadError) -> bool:
        if not fault.key:
            return self._database.can_show_last_commit()
        with self._database.read() as table:
            return sound_record(table, fault) is not None

    def clear(self, fault: DamagedHeadError) -> None:
        if not fault.key and self.can_restore(fault):
            self._database.show_last_commit()
        with self._database.write() as table:
            table.note_sweep()  # If the last commit is still hidden, this write takes its place.
            if fault.key:
                clear_head(table, fault)

    def check_structure(self) -> list[str]:
        return self._database.check_structure()

    def collect(self, *, dry_run: bool, compact: bool, progress: Progress, ignoring: str | None = None) -> GcReport:
        self._notice_hidden_commit(reraise)
        compact = compact and not dry_run
        with self._database.collecting(alone=compact):
            for problem in () if dry_run else self.check_structure():
                raise FormatError(problem)
            return collect(self._database, self, progress, dry_run=dry_run, compact=compact, ignoring=ignoring)

    def collect_if_due(self, head: Head, least_bytes: int, *, urgent: bool) -> None:
        database = self._database

        def due() -> bool:
            with database.read() as table:
                return is_due(table, least_bytes, urgent=urgent)

        if not due():
            return
        with database.collecting(alone=False, wait=False) as has_turn:
            if not (has_turn and due()):  # Another writer may have collected in between.
                return
            report, size = collect(database, self, no_progress), database.disk_bytes()
            oversized = is_oversized(size, size - report.reusable_bytes, report.live_bytes, least_bytes)
            if oversized and database.try_to_be_alone() and not database.check_structure():
                database.shrink()

    def footprint(self, *, quick: bool) -> Footprint:
        with self._database.read() as table:
            is_small = table.occupancy().keys <= _KEYS_OF_A_SMALL_STORE
        return Footprint(self._database.disk_bytes(), self._database.reusable_bytes(), True, is_small)

    def garbage_bytes(self, kept: Container[PageId]) -> int:
        with self._database.read() as table:
            return sum(table.stored_bytes(key) for key, _ in table.scan(PAGE) if key not in kept)

    def close(self) -> None:
        database, self._open_database = self._open_database, None
        if database is not None:
            database.close()

    def __del__(self, is_finalizing: Callable[[], bool] = sys.is_finalizing) -> None:
        if self._open_database is not None and not is_finalizing():  # By then the modules may be gone.
            self._open_database.abandon()

    def _notice_hidden_commit(self, on_fault: OnFault) -> None:
        if self._database.hides_last_commit():
            on_fault(DamagedHeadError("", "has damage in its data file that hides its last commit", b"", b""))
