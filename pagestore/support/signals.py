"""A signal handler runs in the middle of whatever its thread was doing, so it must not wait for what that holds.

It may save while pagestore computes, or reads a local store. Anywhere else it gets an error instead of a deadlock.
"""

import sys
from collections.abc import Iterator
from types import FrameType

from pagestore.errors import UsageError

# The modules that hold a lock, or a write on the store, while their code runs.
_HOLDERS = frozenset(
    f"pagestore.{name}"
    for name in (
        "backends.local.collector",
        "backends.local.opening",
        "backends.local.transaction",
        "backends.objects.packs",
        "backends.objects.requests",
        "backends.objects.s3",
        "backends.objects.source",
        "backends.objects.transaction",
        "history.writing.background",
        "trees.cache",
    )
)
# And these functions, elsewhere.
_HOLDING_CALLS = frozenset(
    ["Turn.around"]
    + [f"LocalBackend.{name}" for name in ("check_structure", "clear", "collect", "collect_if_due", "record_damage")]
)


def refuse_inside_a_busy_handler() -> None:
    """Raise if the caller is a signal handler that has interrupted one of those."""
    frame: FrameType | None = sys._getframe(1)
    outermost_holder = None
    while frame is not None:
        if frame.f_globals.get("__name__") in _HOLDERS or frame.f_code.co_qualname in _HOLDING_CALLS:
            outermost_holder = frame
        frame = frame.f_back
    if outermost_holder and any(map(_is_handler, _frames_above(outermost_holder))):
        raise UsageError(
            "a signal handler interrupted pagestore while it was using a store, and cannot use one itself. Set a flag "
            "in the handler and save in your loop, as pagestore.engines.CheckpointPolicy does"
        )


def _frames_above(outer: FrameType) -> Iterator[FrameType]:
    frame: FrameType | None = sys._getframe(1)
    while frame is not None and frame is not outer:
        if not str(frame.f_globals.get("__name__")).startswith("pagestore."):
            yield frame
        frame = frame.f_back


def _is_handler(frame: FrameType) -> bool:
    """Python calls a handler with the frame that it interrupted, which no other callback is given."""
    variables = list(frame.f_locals.values())
    variables += [value for rest in variables if type(rest) is tuple and len(rest) <= 3 for value in rest]  # *args
    return any(value is frame.f_back for value in variables)
