"""Compares checkpoints from their stored form, without the engine's classes."""

from pagestore.format1.comparing import AcrossFormats
from pagestore.history.stored_checkpoint import StoredCheckpoint
from pagestore.history.timeline import FORMAT_2
from pagestore.inspect.diff import Comparison, differences
from pagestore.inspect.difference import Difference
from pagestore.values.paths import Path


def compare_states(a: StoredCheckpoint, b: StoredCheckpoint, path: Path, limit: int | None) -> list[Difference]:
    """The first `limit` differences between two checkpoints' states, or their parts at `path`."""
    if not path and a.fingerprint.equals(b.fingerprint):
        return []
    way = Comparison if a.has_flag(FORMAT_2) == b.has_flag(FORMAT_2) else AcrossFormats
    found = a.read_state(lambda old: b.read_state(lambda new: differences(old.peek(), new.peek(), path, limit, way())))
    if not (found or path) and a.fingerprint.equals(b.fingerprint) is False:
        # The hashes differ, and all that they cover besides values is which objects and memory are shared.
        return [Difference((), "sharing", "equal values", "equal values that share objects or memory differently")]
    return found
