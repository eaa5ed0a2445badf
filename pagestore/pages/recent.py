"""Keeps the last few versions of predicted pages, so that reading the next step decodes one form, not a chain."""

from collections import OrderedDict
from collections.abc import Iterable, Mapping
from contextlib import suppress
from threading import RLock

from pagestore.pages.page import PageId
from pagestore.support.after_fork import now_and_after_fork

_ENTRY_BYTES = 1024  # about what Python and the ids add to each body


class RecentPages:
    """Bodies that have been checked against their ids. Beyond `capacity` bytes, those kept longest ago go first."""

    def __init__(self, capacity: int) -> None:
        self.capacity = capacity
        now_and_after_fork(self, RecentPages._reset)

    def _reset(self) -> None:
        self._entries: OrderedDict[PageId, tuple[bytes, tuple[PageId, ...]]] = OrderedDict()
        self._lock = RLock()  # A signal handler may read.
        self.nbytes = 0

    def get(self, page_id: PageId) -> bytes | None:
        entry = self._entries.get(page_id)
        return None if entry is None else entry[0]

    def advance(self, versions: Mapping[PageId, bytes], used: Iterable[PageId]) -> None:
        """Keep a page's newest versions. Drop the bodies that were `used` to decode them, and any kept with those."""
        with self._lock:
            for key in used:
                self.drop(self._entries.get(key, (b"", ()))[1])
            self.drop(versions)
            together = tuple(versions)
            for key, body in versions.items():
                self._entries[key] = body, together
                self.nbytes += len(body) + _ENTRY_BYTES
            self.resize(self.capacity)

    def drop(self, page_ids: Iterable[PageId]) -> None:
        with self._lock:
            for key in page_ids:
                with suppress(KeyError):
                    self.nbytes -= len(self._entries.pop(key)[0]) + _ENTRY_BYTES

    def resize(self, capacity: int) -> None:
        with self._lock:
            self.capacity = capacity
            while self._entries and self.nbytes > capacity:
                self.drop([next(iter(self._entries))])


NOTHING_KEPT = RecentPages(0)
