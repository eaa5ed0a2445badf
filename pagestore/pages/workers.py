"""One process-wide thread pool for work that releases the GIL: hashing, zstd, NumPy and I/O."""

import os
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import cache
from typing import Any, TypeVar

from pagestore.limits import thread_limit

Item = TypeVar("Item")
Result = TypeVar("Result")

CORES = thread_limit()


@cache
def _pool() -> ThreadPoolExecutor:
    return ThreadPoolExecutor(CORES, "pagestore")


# A forked child has none of the pool's threads.
os.register_at_fork(after_in_child=_pool.cache_clear)


def parallel_map(work: Callable[[Item], Result], items: Sequence[Item], threads: int = CORES) -> list[Result]:
    """`work` on each item, on up to `threads` threads. The caller is one of them, so a busy pool cannot stall it."""
    if min(threads, len(items)) < 2:
        return [work(item) for item in items]
    results: list[Any] = [None] * len(items)
    waiting = list(reversed(range(len(items))))
    errors: list[BaseException] = []

    def drain() -> None:
        try:
            while True:
                try:
                    index = waiting.pop()
                except IndexError:
                    return
                results[index] = work(items[index])
        finally:
            waiting.clear()

    def help_out(busy: threading.Lock) -> None:
        with busy:
            try:
                drain()
            except BaseException as error:
                errors.append(error)

    # Helpers are awaited by lock and not by future, since a pool that fails to start a thread returns no future, and
    # may run the work all the same.
    helpers = [threading.Lock() for _ in range(min(threads, len(items)) - 1)]
    try:
        with suppress(RuntimeError):  # The job may have no more threads, or the interpreter is exiting.
            for busy in helpers:
                _pool().submit(help_out, busy)
        drain()
    finally:
        waiting.clear()
        for busy in helpers:
            with busy:
                pass
    if errors:
        del errors[1:]
        raise errors.pop()  # Left in the list, it would keep its own traceback alive in a cycle.
    return results
