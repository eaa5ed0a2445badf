"""One LMDB transaction, as a `KeyValueTable`."""

import threading
import weakref
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any, Self

import lmdb

from pagestore.backends.local.failures import explain
from pagestore.backends.local.locks import Turn
from pagestore.backends.local.table import FORMAT_KEY, FORMAT_MARKS, HEAD, REGISTER, KeyValueTable, Occupancy
from pagestore.errors import FormatError
from pagestore.pages.backend import FORMAT_VERSION
from pagestore.pages.page import Buffer

if TYPE_CHECKING:
    from pagestore.backends.local.lmdb import LmdbDatabase


class LmdbTable(KeyValueTable):
    def __init__(self, database: "LmdbDatabase", write: bool) -> None:
        self._database = database
        self._write = write
        self._transaction: Any = None
        self._turn: Turn | None = None

    def __enter__(self) -> Self:
        try:
            self._database.gate.enter(self)
            if self._write:
                self._begin_writing()
            else:
                self._transaction = self._database.begin_reading()
        except BaseException as error:
            self._end()
            if isinstance(error, OSError | lmdb.Error):
                raise explain(self._database.folder.path, error) from None
            raise
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        try:
            if self._write and error is None:
                self._transaction.commit()
        except lmdb.Error as failure:
            error = failure
        finally:
            self._end()
        if isinstance(error, lmdb.MemoryError):
            raise MemoryError from None
        if isinstance(error, lmdb.Error):
            raise explain(self._database.folder.path, error) from None

    def get(self, key: bytes) -> Buffer | None:
        return self._transaction.get(key)  # type: ignore[no-any-return]

    def put(self, key: bytes, value: bytes) -> None:
        self._transaction.put(key, value)

    def delete(self, key: bytes) -> None:
        self._transaction.delete(key)

    def has(self, key: bytes) -> bool:
        return bool(self._transaction.cursor().set_key(key))

    def keys(self, prefix: bytes, start: bytes = b"") -> Iterator[bytes]:
        cursor = self._transaction.cursor()
        if cursor.set_range(prefix + start):
            for key in map(bytes, cursor.iternext(values=False)):
                if not key.startswith(prefix):
                    return
                yield key

    def scan(self, prefix: bytes) -> Iterator[tuple[bytes, Buffer]]:
        cursor = self._transaction.cursor()
        if cursor.set_range(prefix) if prefix else cursor.first():
            for key, value in cursor.iternext():
                if key[: len(prefix)] != prefix:
                    return
                yield bytes(key[len(prefix) :]), value

    def purge(self, unwanted: Callable[[bytes, Buffer], bool]) -> None:
        cursor = self._transaction.cursor()
        cursor.first()
        while key := bytes(cursor.key()):
            if unwanted(key, cursor.value()):
                cursor.delete()  # It moves on to the next.
            else:
                cursor.next()

    def occupancy(self) -> Occupancy:
        counts = self._transaction.stat()
        pages = 2 + counts["branch_pages"] + counts["leaf_pages"] + counts["overflow_pages"]
        return Occupancy(pages * counts["psize"], counts["entries"], self._transaction.id())

    def last_slab(self) -> bytes:
        cursor = self._transaction.cursor()
        return bytes(cursor.key()) if cursor.last() else b""

    def _begin_writing(self) -> None:
        """Writes never nest, so one that this thread still has open was cut off by Ctrl-C, and holds the lock."""
        database, thread = self._database, threading.get_ident()
        if (earlier := database.last_writes.get(thread)) and (table := earlier()):
            table._abort()
        database.last_writes[thread] = weakref.ref(self)
        self._turn = database.turn_to_write()
        if self._turn:
            self._turn.take()
        self._transaction = database.begin_writing()
        if (mark := self.get(FORMAT_KEY)) != FORMAT_MARKS[FORMAT_VERSION]:
            require_known_format(database.folder.path, mark)
            self._upgrade()

    def _upgrade(self) -> None:
        """With the first change, so that an earlier release refuses to open a store that has anything new in it."""
        self.put(FORMAT_KEY, FORMAT_MARKS[FORMAT_VERSION])
        for key in list(self.keys(HEAD)):
            self.put(REGISTER + key.removeprefix(HEAD), b"")

    def _abort(self) -> None:
        """It does nothing after a commit."""
        try:
            if self._transaction is not None:
                self._transaction.abort()
        finally:
            if self._turn:
                self._turn.end()

    def _end(self) -> None:
        self._abort()
        self._transaction = None  # A forked child can drop the environment only if nothing refers to it.
        if self._write:
            self._database.last_writes.pop(threading.get_ident(), None)
        self._database.gate.leave(self)


def require_known_format(folder: str, mark: Buffer | None) -> None:
    if mark not in FORMAT_MARKS.values():
        raise FormatError(
            f"{folder!r} has the format {mark and bytes(mark)!r}, and this release reads formats up to "
            f"{FORMAT_VERSION}; upgrade pagestore or, if the store is damaged, restore it from a copy"
        )
