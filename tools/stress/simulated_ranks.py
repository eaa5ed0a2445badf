"""Runs the ranks of a job as threads of one process, on as much of mpi4py's communicator as a `Group` uses."""

import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any, Self, TypeVar

Result = TypeVar("Result")

_PATIENCE_SECONDS = 120


class Communicator:
    def __init__(self, rank: int, barrier: threading.Barrier, slots: list[bytes]) -> None:
        self.rank = rank
        self.size = len(slots)
        self.moved_bytes = 0  # that this rank sent or received
        self._barrier = barrier
        self._slots = slots

    def Get_rank(self) -> int:
        return self.rank

    def Get_size(self) -> int:
        return self.size

    def Ibarrier(self) -> Self:
        return self

    def Test(self) -> bool:
        self._barrier.wait()
        return True

    def scatter(self, messages: list[bytes] | None, root: int) -> bytes:
        if messages is not None:
            self._slots[:] = messages
        self._barrier.wait()
        self.moved_bytes += sum(map(len, messages or [self._slots[self.rank]]))
        return self._slots[self.rank]

    def gather(self, message: bytes, root: int) -> list[bytes] | None:
        self._slots[self.rank] = message
        self._barrier.wait()
        self.moved_bytes += sum(map(len, self._slots if self.rank == root else [message]))
        return list(self._slots) if self.rank == root else None


def on_ranks(count: int, program: Callable[[Any], Result]) -> list[Result]:
    """What `program(comm)` returns on each rank. One that waits for the others in vain raises, and does not hang."""
    barrier, slots = threading.Barrier(count, timeout=_PATIENCE_SECONDS), [b""] * count
    errors: list[BaseException] = []

    def main(rank: int) -> Any:
        try:
            return program(Communicator(rank, barrier, slots))
        except BaseException as error:
            errors.append(error)
            barrier.abort()
            return None

    with ThreadPoolExecutor(count) as threads:
        results = list(threads.map(main, range(count)))
    for error in sorted(errors, key=lambda error: isinstance(error, threading.BrokenBarrierError)):
        raise error
    return results
