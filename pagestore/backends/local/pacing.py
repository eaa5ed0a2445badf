"""When a local table is due for an automatic collection. The table itself keeps the account, for all its writers."""

import struct
from typing import NamedTuple

from pagestore.backends.local.table import COLLECTED_KEY, KeyValueTable

_LAYOUT = struct.Struct("<5Q")
# A collection costs about as much as a dozen small commits, and one more for every hundred keys.
_COMMITS_BETWEEN, _KEYS_FOR_ONE_MORE = 256, 2


class _Collected(NamedTuple):
    """As of the end of the last collection."""

    used_bytes: int = 0
    keys: int = 0
    writes: int = 0
    live_bytes: int = 0
    file_bytes: int = 0


def note_collection(table: KeyValueTable, live_bytes: int, file_bytes: int) -> None:
    table.put(COLLECTED_KEY, _LAYOUT.pack(*table.occupancy(), live_bytes, file_bytes))


def is_due(table: KeyValueTable, least_bytes: int, *, urgent: bool) -> bool:
    now, stored = table.occupancy(), table.get(COLLECTED_KEY)
    last = _Collected(*_LAYOUT.unpack(stored)) if stored and len(stored) == _LAYOUT.size else _Collected()
    # This bounds the file, whatever it costs.
    if now.used_bytes - last.used_bytes >= max(least_bytes, last.live_bytes // 2):
        return True
    # This notices that less is live than before, at a small share of the commits' time. A new file counts from 0.
    writes = now.writes - last.writes if now.writes >= last.writes else now.writes
    paid_for = urgent or writes >= _COMMITS_BETWEEN + last.keys // _KEYS_FOR_ONE_MORE
    return paid_for and max(now.used_bytes, last.file_bytes) >= 2 * least_bytes


def is_oversized(file_bytes: int, used_bytes: int, live_bytes: int, least_bytes: int) -> bool:
    """Whether the file is much larger than the growth between two collections explains."""
    return file_bytes > 3 * (live_bytes + least_bytes) and file_bytes > used_bytes * 3 // 2
