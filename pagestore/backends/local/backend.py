"""`Backend` over a local table."""

from collections.abc import Collection, Sequence

from pagestore.backends.local.collector import collect
from pagestore.backends.local.table import DAMAGE, HEAD, Database, Table, unpack_head
from pagestore.backends.local.transaction import LocalTransaction
from pagestore.errors import FormatError, UsageError
from pagestore.pages.backend import GcReport, Head, OnFault, Progress, reraise
from pagestore.pages.page import PageId


class LocalBackend:
    """Also its own `FormSource`, since all heads share one set of pages."""

    def __init__(self, location: str, database: Database) -> None:
        self.location = location
        self._open_database: Database | None = database

    @property
    def _database(self) -> Database:
        if self._open_database is None:
            raise UsageError(f"the store {self.location!r} is closed; open it again")
        return self._open_database

    def head(self, name: str) -> Head:
        with self._database.read() as table:
            return table.head(name)

    def heads(self, prefix: str = "", on_fault: OnFault = reraise) -> list[Head]:
        start, heads = prefix.encode(), []
        with self._database.read() as table:
            sweeps = table.sweeps()
            for rest, record in table.scan(HEAD + start):
                try:
                    heads.append(unpack_head(start + rest, record, sweeps))
                except FormatError as error:
                    on_fault(error)
        return [head for head in heads if head.value is not None]

    def source(self, head: Head | None = None, *, cached: bool = True) -> "LocalBackend":
        return self

    def view(self) -> Table:
        return self._database.read()

    def prefetch(self, page_ids: Sequence[PageId]) -> None:
        """The kernel reads ahead."""

    def begin(self, head: Head) -> LocalTransaction:
        return LocalTransaction(self._database, head)

    def damaged(self, head: Head) -> Collection[PageId]:
        with self._database.read() as table:
            return table.damaged()

    def record_damage(self, head: Head, page_ids: Collection[PageId]) -> None:
        with self._database.write() as table:
            for page_id in page_ids:
                table.put(DAMAGE + page_id, b"")

    def shares_pages(self) -> bool:
        return True

    def collect(self, *, dry_run: bool, compact: bool, progress: Progress) -> GcReport:
        return collect(self._database, self, dry_run=dry_run, compact=compact, progress=progress)

    def close(self) -> None:
        database, self._open_database = self._open_database, None
        if database is not None:
            database.close()

    def __del__(self) -> None:
        if self._open_database is not None:
            self._open_database.abandon()
