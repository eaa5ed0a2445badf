"""One process-wide thread pool for work that releases the GIL: hashing, zstd, NumPy and I/O."""

import os
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from typing import Any, TypeVar

Item = TypeVar("Item")
Result = TypeVar("Result")

CORES = min(len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1, 8)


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

    try:
        helpers = [_pool().submit(drain) for _ in range(min(threads, len(items)) - 1)]
    except RuntimeError:  # The interpreter is exiting, and an exit handler still wants to save.
        helpers = []
    try:
        drain()
    finally:
        errors = [helper.exception() for helper in helpers if not helper.cancel()]
    for error in errors:
        if error:
            raise error
    return results
