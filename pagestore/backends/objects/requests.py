"""A store handle's way to its blob store, and the threads on which its requests run."""

import os
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from functools import cache, partial
from typing import TypeVar

from pagestore.backends.objects.blobs import BlobStore, LaggingBlobStore, Listed, Stored, Swap, UnansweredError
from pagestore.errors import BackendError, PagestoreError, UsageError
from pagestore.pages.workers import start_work
from pagestore.support.signals import refuse_inside_a_busy_handler

Item = TypeVar("Item")
Result = TypeVar("Result")

REQUESTS_AT_ONCE = 16


class BlobClient:
    """Passes requests on while the handle is open. The errors of a `foreign` blob store become pagestore's."""

    def __init__(self, store: BlobStore, *, foreign: bool = False, on_close: Callable[[], None] = lambda: None) -> None:
        self.store = store
        self.location = store.location
        self.lagging = store if isinstance(store, LaggingBlobStore) else None
        is_shared_folder = self.lagging and not foreign
        self.address = store.location if is_shared_folder else store
        self._foreign = foreign
        self._on_close = on_close
        self._closed = False

    def get(self, key: str, *, newest: bool = False) -> Stored | None:
        """With `newest`, it is not out of date even on a store that lags."""
        with self._request("read", key):
            return self.lagging.get_newest(key) if newest and self.lagging else self.store.get(key)

    def put_if(self, key: str, body: bytes, etag: str | None) -> Swap:
        with self._request("write", key, UnansweredError):
            return self.store.put_if(key, body, etag)

    def get_range(self, key: str, offset: int, length: int) -> bytes | None:
        with self._request("read", key):
            return self.store.get_range(key, offset, length)

    def put(self, key: str, body: bytes) -> None:
        with self._request("write", key):
            self.store.put(key, body)

    def delete(self, keys: Sequence[str]) -> dict[str, str]:
        with self._request("delete from", ""):
            return self.store.delete(keys) if keys else {}

    def objects(self, start: str) -> Iterator[Listed]:
        with self._request("list", start):
            yield from self.store.objects(start)

    @contextmanager
    def on_reserve(self) -> Iterator[None]:
        """Lend a shared folder's reserve to the block. What is left goes back at once, before a save can take it."""
        if self.lagging:
            self.lagging.spend_reserve()
        try:
            yield
        finally:
            self.keep_reserve()

    def keep_reserve(self) -> None:
        if self.lagging:
            self.lagging.keep_reserve()

    def close(self) -> None:
        self._closed = True
        self._on_close()

    def check_open(self) -> None:
        refuse_inside_a_busy_handler()
        if self._closed:
            raise UsageError(f"the store {self.location!r} is closed; open it again")

    @contextmanager
    def _request(self, verb: str, key: str, failure: type[BackendError] = BackendError) -> Iterator[None]:
        self.check_open()
        try:
            yield
        except Exception as error:
            if not self._foreign or isinstance(error, PagestoreError | MemoryError):
                raise
            raise failure(f"cannot {verb} {self.location}/{key}: {error!r}") from error


def in_background(request: Callable[[], Result]) -> Future[Result]:
    """Start a request, which must not wait for another one."""
    return start_work(_pool(), request)


def in_parallel(request: Callable[[Item], Result], items: Sequence[Item]) -> list[Result]:
    return [future.result() for future in [in_background(partial(request, item)) for item in items]]


@cache
def _pool() -> ThreadPoolExecutor:
    return ThreadPoolExecutor(REQUESTS_AT_ONCE, "pagestore-blobs")


os.register_at_fork(after_in_child=_pool.cache_clear)
