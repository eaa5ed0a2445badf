"""The patch codec: the positions and new values of the words that differ from a base, then any new tail."""

import struct
from collections.abc import Sequence
from typing import Any

import numpy as np

from pagestore.pages import zstd
from pagestore.pages.page import Buffer, Octets, Positions, octets

# Whether the rest is a zstd frame; the bytes in one gap, or 0 for runs; how many gaps or runs.
_PREFIX = struct.Struct("<?BI")
_RUNS = 0
_MIN_MEAN_RUN = 48
_PROBES, _RUN_BYTES = 12, 16
_WORDS: dict[int, np.dtype[Any]] = {width: np.dtype(f"<u{width}") for width in (1, 2, 4, 8)}


def words(data: Octets, width: int) -> np.ndarray[Any, Any]:
    return data[: len(data) // width * width].view(_WORDS[width])


def changed_words(base: Octets, body: Octets, width: int, limit: int) -> Positions | None:
    """Where the part that both have differs, or None if most of it does, or more than `limit` words."""
    shared = min(len(base), len(body))
    differing = words(base[:shared], width) != words(body[:shared], width)
    count = np.count_nonzero(differing)
    if count > min(len(differing) // 2, limit):
        return None
    return differing.nonzero()[0] if count else np.empty(0, np.intp)


def shares_runs(base: Octets, body: Octets, width: int) -> bool:
    """Whether any of a few short runs of the body's words is anywhere in the base."""
    old, new, length = words(base, width), words(body, width), _RUN_BYTES // width
    for at in np.linspace(0, len(new) - length, _PROBES, dtype=np.intp).tolist():
        places = np.flatnonzero(old[:-length] == new[at])
        for offset in range(1, length):
            places = places[old[places + offset] == new[at + offset]]
        if len(places):
            return True
    return False


def encode(body: Octets, width: int, base_bytes: int, positions: Positions) -> list[Buffer]:
    shared = min(base_bytes, len(body)) // width * width
    values = words(body, width)[positions]
    gaps = positions.copy()
    gaps[1:] -= positions[:-1]
    breaks = gaps != 1
    breaks[:1] = True
    if np.count_nonzero(breaks) * _MIN_MEAN_RUN <= len(positions):
        firsts = breaks.nonzero()[0]
        gap_bytes, count = _RUNS, len(firsts)
        places = np.stack((positions[firsts], np.diff(firsts, append=len(positions))), axis=1).astype("<u4")
    else:
        places = gaps.astype(np.min_scalar_type(gaps.max()).newbyteorder("<"))
        gap_bytes, count = places.itemsize, len(places)
    plain = b"".join((places.data, values.data, body[shared:].data))
    frame = zstd.compress(plain)
    # A restore applies many patches, so a small gain is not worth decompressing each of them.
    packed = len(frame) < len(plain) * 0.8
    return [_PREFIX.pack(packed, gap_bytes, count), frame if packed else plain]


def decode(payload: Buffer, width: int, size: int, bases: Sequence[Buffer], out: Octets | None) -> Buffer:
    """A chain of patches changes one array in place."""
    [base] = bases
    target = array_behind(base)
    if target is None or len(target) != size:
        target = np.empty(size, np.uint8) if out is None else out
        target[: len(base)] = octets(base)[:size]
    _apply(payload, width, len(base), target)
    return target.data


def array_behind(body: Buffer) -> Octets | None:
    return body.obj if isinstance(body, memoryview) and isinstance(body.obj, np.ndarray) else None


def _apply(payload: Buffer, width: int, base_bytes: int, out: Octets) -> None:
    """Turn `out`, which starts with the base, into the patched page. Raises `ValueError` or `IndexError`."""
    packed, gap_bytes, count = _PREFIX.unpack_from(payload)
    plain = payload[_PREFIX.size :]
    if packed:
        plain = memoryview(zstd.decompress(plain, 5 * len(out)))
    shared = min(base_bytes, len(out)) // width * width
    if gap_bytes == _RUNS:
        at = 8 * count
        target = out.data[:shared]
        for start, length in struct.iter_unpack("<II", plain[:at]):
            end = at + length * width
            target[start * width : (start + length) * width] = plain[at:end]
            at = end
    elif gap_bytes in _WORDS:
        positions = np.frombuffer(plain, _WORDS[gap_bytes], count).astype(np.intp)
        values = np.frombuffer(plain, _WORDS[width], count, count * gap_bytes)
        words(out[:shared], width)[np.add.accumulate(positions)] = values
        at = count * (gap_bytes + width)
    else:
        raise ValueError("its patch has an unknown layout")
    if len(plain) - at != len(out) - shared:
        raise ValueError("its patch does not fit its page")
    if shared < len(out):
        out[shared:] = octets(plain[at:])
