"""Cuts a stream of bytes where its content says, so that an insert or a delete moves no distant cut."""

from collections.abc import Iterable, Iterator

import numpy as np

from pagestore.pages.page import Buffer, Octets, octets
from pagestore.trees.drafts import Array

MIXER = np.uint64(0x9E3779B97F4A7C15)

_MIN_BYTES, _MAX_BYTES = 32 << 10, 160 << 10
_WINDOW = 8
_BATCH_BYTES = 2 << 20


def cut_blob(pieces: Iterable[Buffer], width: int) -> Iterator[tuple[bytes, int]]:
    """Each page's body and mark. A page ends at the place with the highest hash between its least and most size."""
    waiting: list[Buffer] = []
    waiting_bytes = 0
    for piece in pieces:
        waiting.append(piece)
        waiting_bytes += len(piece)
        if waiting_bytes >= _BATCH_BYTES:
            *pages, (rest, _) = _cut(b"".join(waiting), width)
            yield from pages
            waiting, waiting_bytes = [rest], len(rest)
    yield from _cut(b"".join(waiting), width)


def sliding_words(data: Octets, stride: int) -> Array:
    """The eight bytes that start at every `stride`-th byte."""
    return np.ndarray(max((len(data) - _WINDOW) // stride + 1, 0), "<u8", data, 0, (stride,))


def _cut(data: bytes, width: int) -> Iterator[tuple[bytes, int]]:
    start = 0
    if len(data) > _MAX_BYTES + _WINDOW:
        places = _candidates(octets(data), width or 1)
        hashes = sliding_words(octets(data), 1)[places] * MIXER
        while len(data) - start > _MAX_BYTES + _WINDOW:
            low, high = places.searchsorted((start + _MIN_BYTES, start + _MAX_BYTES))
            best = low + hashes[low:high].argmax() if low < high else None
            stop, mark = (start + _MAX_BYTES, 1) if best is None else (int(places[best]), int(hashes[best]))
            yield data[start:stop], mark
            start = stop
    yield data[start:], 0


def _candidates(data: Octets, stride: int) -> Array:
    """About one place in 32, found with byte arithmetic, which is far cheaper than hashing every place."""
    first, second, third = (data[offset : len(data) - _WINDOW + offset : stride] for offset in (0, 1, 6))
    mixed = first - second * np.uint8(3)
    mixed += third + third
    return np.flatnonzero((mixed & np.uint8(31)) == 1) * stride
