"""A forked child has only the thread that forked, so what other threads held or had queued must start afresh."""

import os
import weakref
from collections.abc import Callable
from typing import Any, TypeVar

Owner = TypeVar("Owner")

_resets: "weakref.WeakKeyDictionary[Any, Callable[[Any], None]]" = weakref.WeakKeyDictionary()


def now_and_after_fork(owner: Owner, reset: Callable[[Owner], None]) -> None:
    """Call `reset(owner)` now, and in each child that is forked while `owner` lives."""
    reset(owner)
    _resets[owner] = reset


def _reset_all() -> None:
    for owner, reset in list(_resets.items()):
        reset(owner)


os.register_at_fork(after_in_child=_reset_all)
