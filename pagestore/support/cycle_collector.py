"""Pauses Python's cycle collector, which would otherwise take most of the time that making many objects takes."""

import gc
import os
from collections.abc import Iterator
from contextlib import contextmanager

_pauses: set[object] = set()


@contextmanager
def paused_cycle_collector() -> Iterator[None]:
    """Only a caller that finds it on turns it off, and later on again, so no order of threads can leave it off."""
    if not gc.isenabled():
        yield
        return
    pause = object()
    try:
        _pauses.add(pause)
        gc.disable()
        yield
    finally:
        gc.enable()
        _pauses.discard(pause)


def _end_pauses() -> None:
    """A forked child lacks the threads that would have ended their pauses."""
    if _pauses:
        gc.enable()
        _pauses.clear()


os.register_at_fork(after_in_child=_end_pauses)
