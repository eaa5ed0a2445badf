"""Saves that return once the state is copied, and are stored in order on another thread."""

import atexit
import os
import weakref
from collections import deque
from collections.abc import Callable, Iterable
from concurrent.futures import Future, ThreadPoolExecutor, wait
from typing import TYPE_CHECKING

import numpy as np

from pagestore.errors import BackendError
from pagestore.pages.page import Octets
from pagestore.pages.workers import parallel_map
from pagestore.paging.drafts import ArrayDraft, BlobDraft, Draft, walk

if TYPE_CHECKING:
    from pagestore.checkpoint import Checkpoint

_COPY_BYTES = 4 << 20


class PendingSave:
    """A background save. It is durable only once `wait` has returned."""

    def __init__(self, step: int, future: "Future[Checkpoint]", buffers: list[Octets]) -> None:
        self.step = step
        self._future = future
        self._buffers = buffers
        self._reported = False

    def done(self) -> bool:
        return self._future.done()

    def wait(self, timeout: float | None = None) -> "Checkpoint":
        """The checkpoint, or the save's error. Raises `TimeoutError` if it is still running."""
        self._future.exception(timeout)
        self._reported = True
        return self._future.result()

    result = wait


class Saver:
    """One run's queue."""

    def __init__(self) -> None:
        self._spare: list[Octets]
        self._reset()
        _savers.add(self)

    @property
    def newest_step(self) -> int | None:
        return self._pending[-1].step if self._pending else None

    def settle(self, at_most: int = 0) -> None:
        """Wait until at most so many saves are under way. Raises the error of one that failed, once."""
        while self._pending and (len(self._pending) > at_most or self._pending[0].done()):
            save = self._pending[0]
            if save._future.exception():
                # Those behind it are refused, and this one error stands for them all.
                wait([later._future for later in self._pending])
                self._pending.clear()
                if not save._reported:
                    save.wait()
            else:
                self._spare, save._buffers = self._pending.popleft()._buffers, []

    def submit(self, step: int, drafts: Iterable[Draft], store: Callable[[], "Checkpoint"]) -> PendingSave:
        buffers = self._detach(drafts)
        previous = self._pending[-1] if self._pending else None

        def run() -> "Checkpoint":
            if previous is not None and previous._future.exception():
                raise BackendError(f"step {step} was not saved, because the save of step {previous.step} failed")
            return store()

        self._pending.append(PendingSave(step, self._thread.submit(run), buffers))
        return self._pending[-1]

    def _reset(self) -> None:
        self._pending: deque[PendingSave] = deque()
        self._spare = []
        self._thread = ThreadPoolExecutor(1, "pagestore-save")

    def _detach(self, drafts: Iterable[Draft]) -> list[Octets]:
        """Point the drafts at copies of the caller's arrays. Fresh memory is slow to touch, so buffers are reused."""
        spare: dict[int, list[Octets]] = {}
        while self._spare:
            spare.setdefault(len(self._spare[-1]), []).append(self._spare.pop())
        buffers: list[Octets] = []
        arrays: list[tuple[ArrayDraft, Octets]] = []
        for draft in (part for root in drafts for part in walk(root)):
            if isinstance(draft, BlobDraft) and isinstance(draft.parts[0], np.ndarray):
                draft.parts, draft.significant = [b"".join(draft.pieces())], None
            elif isinstance(draft, ArrayDraft):
                size = draft.array.nbytes
                buffers.append(spare[size].pop() if spare.get(size) else np.empty(size, np.uint8))
                arrays.append((draft, buffers[-1]))
        parallel_map(_copy, [(*pair, at) for pair in arrays for at in range(0, len(pair[1]), _COPY_BYTES)])
        for draft, buffer in arrays:
            draft.array, draft.significant = buffer, None
        return buffers


def _copy(job: tuple[ArrayDraft, Octets, int]) -> None:
    draft, buffer, at = job
    buffer[at : at + _COPY_BYTES] = draft.read(at, at + _COPY_BYTES)


_savers: weakref.WeakSet[Saver] = weakref.WeakSet()


@atexit.register
def _report_at_exit() -> None:
    """A program that never closes its store still hears of a failure."""
    for saver in list(_savers):
        saver.settle()


def _forget_parents_saves() -> None:
    for saver in list(_savers):
        saver._reset()


os.register_at_fork(after_in_child=_forget_parents_saves)
