"""The table in a dict, for tests and throwaway runs."""

import os
import threading
from collections.abc import Iterator
from contextlib import AbstractContextManager
from typing import Any, Self

from pagestore.backends.local.table import SLAB, TOKEN_BYTES, Table
from pagestore.pages.page import Buffer


class MemoryDatabase:
    def __init__(self) -> None:
        self._shelves: dict[int, dict[bytes, bytes]] = {}  # by first byte, so that a scan sorts one kind of key
        self._table_lock = threading.RLock()
        self._collector_lock = threading.Lock()
        self._held: set[bytes] = set()

    def read(self) -> Table:
        return _MemoryTable(self._shelves, self._table_lock)

    write = read

    def hold_lease(self) -> bytes:
        token = os.urandom(TOKEN_BYTES)
        self._held.add(token)
        return token

    def release_lease(self, token: bytes) -> None:
        self._held.discard(token)

    def is_held(self, token: bytes) -> bool:
        return token in self._held

    def collecting(self, *, alone: bool) -> AbstractContextManager[Any]:
        return self._collector_lock

    def shrink(self) -> int:
        return 0

    def reusable_bytes(self) -> int:
        return 0

    def close(self) -> None:
        self._shelves = {}

    abandon = close


class _MemoryTable(Table):
    def __init__(self, shelves: dict[int, dict[bytes, bytes]], lock: threading.RLock) -> None:
        self._shelves = shelves
        self._lock = lock
        self._undo: dict[bytes, bytes | None] = {}

    def __enter__(self) -> Self:
        self._lock.acquire()
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        if error is not None:
            for key, value in self._undo.items():
                self._set(key, value)
            self._shelves[SLAB[0]] = dict(sorted(self._shelves.get(SLAB[0], {}).items()))
        self._lock.release()

    def get(self, key: bytes) -> bytes | None:
        return self._shelves.get(key[0], {}).get(key)

    def put(self, key: bytes, value: bytes) -> None:
        self._undo.setdefault(key, self.get(key))
        self._set(key, value)

    def delete(self, key: bytes) -> None:
        self._undo.setdefault(key, self.get(key))
        self._set(key, None)

    def has(self, key: bytes) -> bool:
        return self.get(key) is not None

    def keys(self, prefix: bytes, start: bytes = b"") -> Iterator[bytes]:
        shelf = self._shelves.get(prefix[0], {})
        return iter(sorted(key for key in shelf if key.startswith(prefix) and key >= prefix + start))

    def scan(self, prefix: bytes) -> Iterator[tuple[bytes, Buffer]]:
        return ((key[len(prefix) :], self._shelves[prefix[0]][key]) for key in self.keys(prefix))

    def last_slab(self) -> bytes:
        return next(reversed(self._shelves.get(SLAB[0], {})), b"")

    def _set(self, key: bytes, value: bytes | None) -> None:
        shelf = self._shelves.setdefault(key[0], {})
        if value is None:
            shelf.pop(key, None)
        else:
            shelf[key] = value
