"""Stored bytes and arrays that are read a range at a time, and compared by page id before they are read."""

import math
from bisect import bisect_left, bisect_right
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache
from itertools import accumulate
from typing import Any, Self

import numpy as np

from pagestore.errors import FormatError
from pagestore.pages.page import PageId
from pagestore.pages.reader import PageReader
from pagestore.trees.arrays import PAGE_BYTES
from pagestore.trees.drafts import Array
from pagestore.trees.tree import Leaf, read_leaves

_READ_AHEAD = 32

Piece = tuple[PageId, int, int]
"""A page, and a range of its body."""


class Blobs:
    """Reads paged bytes, and remembers the last few pages, since neighbouring small arrays share them."""

    def __init__(self, reader: PageReader) -> None:
        self.reader = reader
        self.page = lru_cache(4)(reader.read)


class Blob:
    """Bytes that are either at hand or under a root page."""

    def __init__(self, inline: bytes = b"", root: PageId | None = None, blobs: Blobs | None = None) -> None:
        self.inline = inline
        self.root = root
        self._blobs = blobs

    @cached_property
    def _leaves(self) -> list[Leaf]:
        return read_leaves(self.root, self._blobs.reader.read_many) if self.root and self._blobs else []

    @cached_property
    def _starts(self) -> list[int]:
        return [0, *accumulate(leaf.size for leaf in self._leaves)]

    @property
    def size(self) -> int:
        return self._starts[-1] if self.root else len(self.inline)

    def pieces(self, start: int, stop: int) -> list[Piece]:
        """Where a range is stored; nowhere if the bytes are at hand."""
        starts = self._starts
        numbers = range(bisect_right(starts, start) - 1, min(bisect_left(starts, stop), len(self._leaves)))
        return [(self._leaves[n].id, max(start - starts[n], 0), min(stop, starts[n + 1]) - starts[n]) for n in numbers]

    def prefetch(self, pieces: list[Piece]) -> None:
        if self._blobs:
            self._blobs.reader.source.prefetch([page for page, _, _ in pieces])

    def read(self, start: int, stop: int) -> bytes:
        data = self.inline[start:stop]
        if self._blobs:
            data = b"".join([self._blobs.page(page).body[low:high] for page, low, high in self.pieces(start, stop)])
        if len(data) != stop - start:
            raise FormatError("a stored value is shorter than its description says")
        return data


@dataclass(frozen=True, eq=False)
class Cells:
    """An array that lies in a range of a blob."""

    dtype: np.dtype[Any]
    shape: tuple[int, ...]
    fortran: bool
    blob: Blob
    offset: int = 0

    @classmethod
    def of(cls, array: Array) -> Self:
        return cls(array.dtype, array.shape, False, Blob(array.tobytes()))

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def nbytes(self) -> int:
        return self.size * self.dtype.itemsize

    def cells(self, start: int, stop: int) -> Array:
        """These cells, in the order that they are stored."""
        return np.ndarray(stop - start, self.dtype, self.blob.read(*self._bytes(start, stop)))

    def load(self) -> Array:
        return self.cells(0, self.size).reshape(self.shape, order="F" if self.fortran else "C")

    def row(self, index: int) -> Self:
        """`array[index]`, for an array in C order."""
        start = range(self.shape[0])[index] * (self.nbytes // self.shape[0])
        return replace(self, shape=self.shape[1:], offset=self.offset + start)

    def unlike(self, other: Self) -> Iterator[tuple[int, int]]:
        """Ranges of cells, outside which two arrays of one dtype, shape and order are the same bytes of a page."""
        if not self.nbytes or (self.blob.root and (self.blob.root, self.offset) == (other.blob.root, other.offset)):
            return
        step = max(PAGE_BYTES // self.dtype.itemsize, 1)
        ranges = [(start, min(start + step, self.size)) for start in range(0, self.size, step)]
        ranges = [
            cells for cells in ranges if not self._pieces(*cells) or self._pieces(*cells) != other._pieces(*cells)
        ]
        for at in range(0, len(ranges), _READ_AHEAD):
            batch = ranges[at : at + _READ_AHEAD]
            for array in (self, other) if len(batch) > 1 else ():
                array.blob.prefetch([piece for cells in batch for piece in array._pieces(*cells)])
            yield from batch

    def _bytes(self, start: int, stop: int) -> tuple[int, int]:
        return self.offset + start * self.dtype.itemsize, self.offset + stop * self.dtype.itemsize

    def _pieces(self, start: int, stop: int) -> list[Piece]:
        return self.blob.pieces(*self._bytes(start, stop))
