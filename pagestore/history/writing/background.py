"""Saves that return once the state is copied, and are stored in order on another thread."""

import atexit
import os
from collections import deque
from collections.abc import Callable, Iterable
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import ExitStack
from dataclasses import dataclass

import numpy as np

from pagestore.errors import BackendError
from pagestore.history.stored_checkpoint import StoredCheckpoint
from pagestore.pages.page import Octets
from pagestore.pages.workers import parallel_map, start_work
from pagestore.support.after_fork import now_and_after_fork
from pagestore.trees.drafts import ArrayDraft, BlobDraft, Draft, walk

_COPY_BYTES = 4 << 20


@dataclass
class QueuedSave:
    """What stands behind a `PendingSave`."""

    step: int
    future: Future[StoredCheckpoint]
    buffers: list[Octets]  # its copies of the state's arrays

    def wait(self, timeout: float | None = None) -> StoredCheckpoint:
        """An error that this raises counts as reported, so the run's next call does not raise it again."""
        self.future.exception(timeout)
        _outstanding.pop(self.future, None)
        return self.future.result()


class Saver:
    """One run's queue."""

    def __init__(self, store_id: bytes, name: str) -> None:
        self.store_id = store_id
        self.name = name
        self._spare: list[Octets]
        now_and_after_fork(self, Saver._reset)

    @property
    def newest_step(self) -> int | None:
        return self._pending[-1].step if self._pending else None

    def settle(self, at_most: int = 0) -> None:
        """Wait until at most so many saves are under way. Raises the error of one that failed, once."""
        while self._pending and (len(self._pending) > at_most or self._pending[0].future.done()):
            save = self._pending[0]
            if save.future.exception():
                # Those behind it are refused, and this one error stands for them all.
                wait([later.future for later in self._pending])
                unreported = save.future in _outstanding
                while self._pending:
                    _outstanding.pop(self._pending.pop().future, None)
                if unreported:
                    save.wait()
            else:
                self._spare, save.buffers = self._pending.popleft().buffers or self._spare, []

    def submit(self, step: int, drafts: list[Draft], store: Callable[[], StoredCheckpoint]) -> QueuedSave:
        buffers = self._detach(drafts) if drafts else []
        previous = self._pending[-1] if self._pending else None

        def run() -> StoredCheckpoint:
            if previous is not None and previous.future.exception():
                raise BackendError(f"step {step} was not saved, because the save of step {previous.step} failed")
            return store()

        future = start_work(self._thread, run)
        save = QueuedSave(step, future, buffers)
        self._pending.append(save)
        _outstanding[future] = self
        future.add_done_callback(_forget_if_saved)
        return save

    def _reset(self) -> None:
        self._pending: deque[QueuedSave] = deque()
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


# Saves that are under way, or whose failure nobody has heard of. It keeps their queues when the handles are dropped.
_outstanding: dict[Future[StoredCheckpoint], Saver] = {}
os.register_at_fork(after_in_child=_outstanding.clear)


def _forget_if_saved(future: Future[StoredCheckpoint]) -> None:
    if future.exception() is None:
        _outstanding.pop(future, None)


def wait_for_saves(store_id: bytes, name: str | None = None) -> None:
    """Wait for a store's saves, or for one run's, and leave their failures to be reported."""
    savers = _outstanding.copy().items()
    if futures := [future for future, saver in savers if saver.store_id == store_id and name in (None, saver.name)]:
        wait(futures)


@atexit.register
def settle_saves(store_id: bytes | None = None) -> None:
    """Wait for a store's saves, or at exit for all, and raise the error of any that failed."""
    with ExitStack() as stack:
        for saver in set(_outstanding.copy().values()):
            if store_id in (None, saver.store_id):
                stack.callback(saver.settle)
