"""The table in a dict, for tests and throwaway runs."""

import os
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Self

from pagestore.backends.local.table import SLAB, TOKEN_BYTES, KeyValueTable, Occupancy
from pagestore.pages.page import Buffer


@dataclass
class _Content:
    shelves: dict[int, dict[bytes, bytes]] = field(default_factory=dict)  # by first byte, so that a scan sorts few
    used_bytes: int = 0
    writes: int = 0


class MemoryDatabase:
    def __init__(self) -> None:
        self._content = _Content()
        self._table_lock = threading.RLock()
        self._collector_lock = threading.Lock()
        self._held: set[bytes] = set()

    def read(self) -> KeyValueTable:
        return _MemoryTable(self._content, self._table_lock)

    write = read

    def hold_lease(self) -> bytes:
        token = os.urandom(TOKEN_BYTES)
        self._held.add(token)
        return token

    def release_lease(self, token: bytes) -> None:
        self._held.discard(token)

    def is_held(self, token: bytes) -> bool:
        return token in self._held

    @contextmanager
    def collecting(self, *, alone: bool, wait: bool = True) -> Iterator[bool]:
        has_turn = self._collector_lock.acquire(blocking=wait)
        try:
            yield has_turn
        finally:
            if has_turn:
                self._collector_lock.release()

    def try_to_be_alone(self) -> bool:
        return True

    def shrink(self) -> int:
        return 0

    def disk_bytes(self) -> int:
        return self._content.used_bytes

    def reusable_bytes(self) -> int:
        return 0

    def check_structure(self) -> list[str]:
        return []

    def hides_last_commit(self) -> bool:
        return False

    can_show_last_commit = hides_last_commit

    def show_last_commit(self) -> None:
        """Memory hides none."""

    def close(self) -> None:
        self._content = _Content()

    abandon = close


class _MemoryTable(KeyValueTable):
    def __init__(self, content: _Content, lock: threading.RLock) -> None:
        self._content = content
        self._shelves = content.shelves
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
        self._content.writes += bool(self._undo)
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
        shelves = [self._shelves.get(prefix[0], {})] if prefix else self._shelves.values()
        return iter(
            sorted(key for shelf in shelves for key in shelf if key.startswith(prefix) and key >= prefix + start)
        )

    def scan(self, prefix: bytes) -> Iterator[tuple[bytes, Buffer]]:
        return ((key[len(prefix) :], self._shelves[key[0]][key]) for key in self.keys(prefix))

    def purge(self, unwanted: Callable[[bytes, Buffer], bool]) -> None:
        for key, value in self.scan(b""):
            if unwanted(key, value):
                self.delete(key)

    def occupancy(self) -> Occupancy:
        return Occupancy(self._content.used_bytes, sum(map(len, self._shelves.values())), self._content.writes)

    def last_slab(self) -> bytes:
        return next(reversed(self._shelves.get(SLAB[0], {})), b"")

    def _set(self, key: bytes, value: bytes | None) -> None:
        shelf = self._shelves.setdefault(key[0], {})
        self._content.used_bytes += len(value or b"") - len(shelf.get(key, b""))
        if value is None:
            shelf.pop(key, None)
        else:
            shelf[key] = value
