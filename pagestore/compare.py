"""Compares and summarises checkpoints from their stored form, without the engine's classes."""

from typing import TYPE_CHECKING, Any

from pagestore.checkpoint import Checkpoint
from pagestore.errors import UsageError
from pagestore.pages.reader import PageReader
from pagestore.values.decoder import decoding
from pagestore.values.difference import Difference
from pagestore.values.paths import as_path, show_path

if TYPE_CHECKING:
    from pagestore.values.summary import Summary

__all__ = ["Difference", "compare", "summary"]


def compare(a: Checkpoint, b: Checkpoint, *, path: Any = (), limit: int | None = 100) -> list[Difference]:
    """The first `limit` places where the state of `b` differs from that of `a`, at or under `path`.

    The two may be of any runs and stores. Pages that they have in common are not read, and nothing is unpickled, so
    a change inside a pickled object is not seen.
    """
    from pagestore.values.diff import differences
    from pagestore.values.outline import Outline

    if not (isinstance(a, Checkpoint) and isinstance(b, Checkpoint)):
        raise UsageError("compare takes two checkpoints, such as run.checkpoint(step=40)")
    if limit is not None and limit < 1:
        raise UsageError("limit must be at least 1, or None for every difference")
    keys = as_path(path)
    if a.state_hash == b.state_hash and not keys:
        return []
    found = a.read(
        lambda old: b.read(lambda new: differences(Outline(old, _root(a)), Outline(new, _root(b)), keys, limit))
    )
    if not (found or keys or a.pickled or b.pickled):
        # The hashes differ, and all that they cover besides values is which objects and memory are shared.
        return [Difference((), "sharing", "equal values", "equal values that share objects or memory differently")]
    return found


def summary(checkpoint: Checkpoint, path: Any = (), *, depth: int = 2, items: int = 20) -> "Summary":
    """The state, or its part at `path`, in brief. Of a large array or collection it reads only the first page."""
    from pagestore.values.outline import Outline, part_at
    from pagestore.values.summary import summarise

    if depth < 0 or items < 1:
        raise UsageError("depth must be at least 0, and items at least 1")
    keys = as_path(path)

    def read(reader: PageReader) -> "Summary":
        with decoding():
            part = part_at(Outline(reader, _root(checkpoint)).values()[0], keys)
            return summarise(part, show_path(keys), depth, items)

    return checkpoint.read(read)


def _root(checkpoint: Checkpoint) -> bytes:
    return bytes.fromhex(checkpoint.state_hash)
