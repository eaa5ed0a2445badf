"""Compares a state of format 1 with one of format 2, apart from what format 1 did not keep."""

from collections.abc import Iterator
from typing import Any

from pagestore.inspect.diff import Comparison, Pair, Steps, differences
from pagestore.inspect.difference import Difference
from pagestore.values.copies import state_hash, stored_copy
from pagestore.values.paths import Path
from pagestore.values.read.lazy_tree import Boxed, Opaque, StoredArray, resolve


class AcrossFormats(Comparison):
    """A comparison that ignores the differences that come only from the two formats."""

    def values(self, path: Path, old: Any, new: Any) -> Steps:
        was, now = resolve(old), resolve(new)
        if isinstance(was, Opaque) or isinstance(now, Opaque):
            return
        if isinstance(was, Boxed) and isinstance(now, Boxed):
            if was.name.startswith("pandas.") and now.name.startswith("pandas."):  # Their states have changed.
                again = (stored_copy(side.load(), allow_pickle=True).peek() for side in (was, now))
                yield from Comparison().run(Pair(path, *again))
                return
            if was.name == now.name and was.kind != now.kind:  # Format 1 passed over a dataclass's hooks.
                return
        # It kept neither the identity of a frozen dataclass, nor an array's flag and order of axes.
        is_dataclass = isinstance(was, Boxed) and was.kind == "dataclass"
        is_like_array = (
            isinstance(was, StoredArray) and isinstance(now, StoredArray) and was.cells.dtype == now.cells.dtype
        )
        unkept = {"sharing"} if is_dataclass else {"type"} if is_like_array else set()
        yield from _without(unkept, path, super().values(path, old, new))


def _without(kinds: set[str], path: Path, steps: Steps) -> Iterator[Difference | Pair]:
    return (step for step in steps if not (isinstance(step, Difference) and step.kind in kinds and step.path == path))


def are_alike(recorded: Any, value: Any) -> bool:
    """Whether a value equals one that was loaded, and that format 1 may have stored."""
    if state_hash(recorded) == state_hash(value):
        return True
    old, new = (stored_copy(side).peek() for side in (recorded, value))
    return not differences(old, new, (), 1, AcrossFormats())
