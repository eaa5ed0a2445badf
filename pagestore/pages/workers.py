"""Threads for work that releases the GIL: hashing, zstd, NumPy and I/O. Work gets done even if none can be started."""

import os
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import Executor, Future
from contextlib import suppress
from functools import partial
from queue import SimpleQueue
from typing import Any, TypeVar

from pagestore.support.limits import thread_limit

Item = TypeVar("Item")
Result = TypeVar("Result")

CORES = thread_limit()


class _Helpers:
    """Unlike an executor it takes no lock, so a signal handler can use it while the code that it interrupted does."""

    def __init__(self) -> None:
        self.restart()

    def restart(self) -> None:
        self._jobs: SimpleQueue[Callable[[], None]] = SimpleQueue()
        self._threads = 0

    def offer(self, job: Callable[[], None]) -> None:
        if self._threads < CORES:
            with suppress(RuntimeError):  # The job may have no more threads, or the interpreter is exiting.
                threading.Thread(target=self._work, name="pagestore", daemon=True).start()
                self._threads += 1
        if self._threads:
            self._jobs.put(job)

    def _work(self) -> None:
        while True:
            self._jobs.get()()


_helpers = _Helpers()
os.register_at_fork(after_in_child=_helpers.restart)  # A forked child has none of the threads.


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

    helpers = [threading.Lock() for _ in range(min(threads, len(items)) - 1)]
    try:
        for busy in helpers:
            _helpers.offer(partial(help_out, busy))
        drain()
    finally:
        waiting.clear()
        for busy in helpers:  # One that has not begun by now will find nothing to do.
            with busy:
                pass
    if errors:
        del errors[1:]
        raise errors.pop()  # Left in the list, it would keep its own traceback alive in a cycle.
    return results


def start_work(executor: Executor, work: Callable[[], Result]) -> Future[Result]:
    """Run `work` on the executor or, if that takes no more, at once. It takes none after the main thread has ended."""
    future: Future[Result] = Future()
    unclaimed = [work]  # An executor that fails to start a thread raises, and may run the work all the same.

    def run() -> None:
        try:
            claimed = unclaimed.pop()
        except IndexError:
            return
        try:
            future.set_result(claimed())
        except BaseException as error:
            future.set_exception(error)

    try:
        executor.submit(run)
    except RuntimeError:
        run()
    return future
