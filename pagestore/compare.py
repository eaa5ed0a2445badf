"""Compares checkpoints from their stored form, without the engine's classes."""

from typing import Any

from pagestore.checkpoint import Checkpoint
from pagestore.errors import UsageError
from pagestore.history.timeline import FORMAT_2, flags_of
from pagestore.inspect.difference import Difference
from pagestore.values.paths import as_path

__all__ = ["Difference", "compare"]


def compare(a: Checkpoint, b: Checkpoint, *, path: Any = (), limit: int | None = 100) -> list[Difference]:
    """The first `limit` places where the state of `b` differs from that of `a`, at or under `path`.

    The two may be of any runs and stores. Pages that they have in common are not read, and no hook is run. The path of
    each difference can be given to `load`, `series`, `summary` and `update`.

    Raises:
        NotFoundError: Neither state has anything at `path`.
    """
    from pagestore.format1.comparing import AcrossFormats
    from pagestore.inspect.diff import Comparison, differences

    if not (isinstance(a, Checkpoint) and isinstance(b, Checkpoint)):
        raise UsageError("compare takes two checkpoints, such as run.checkpoint(step=40)")
    if limit is not None and limit < 1:
        raise UsageError("limit must be at least 1, or None for every difference")
    keys = as_path(path)
    if not keys and a.fingerprint.equals(b.fingerprint):
        return []
    way = AcrossFormats if (flags_of(a._entry) ^ flags_of(b._entry)) & FORMAT_2 else Comparison
    found = a.read_state(lambda old: b.read_state(lambda new: differences(old.peek(), new.peek(), keys, limit, way())))
    if not (found or keys) and a.fingerprint.equals(b.fingerprint) is False:
        # The hashes differ, and all that they cover besides values is which objects and memory are shared.
        return [Difference((), "sharing", "equal values", "equal values that share objects or memory differently")]
    return found
