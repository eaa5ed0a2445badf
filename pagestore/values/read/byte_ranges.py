"""Stored bytes that are read a range at a time."""

from bisect import bisect_left, bisect_right
from functools import cached_property, lru_cache
from itertools import accumulate

from pagestore.errors import FormatError
from pagestore.pages.page import PageId
from pagestore.pages.reader import PageReader
from pagestore.trees.tree import Leaf, read_leaves

PageRange = tuple[PageId, int, int]
"""A page, and a range of its body."""


class Blobs:
    """Reads paged bytes, and remembers the last few pages, since neighbouring small arrays share them."""

    def __init__(self, reader: PageReader) -> None:
        self.reader = reader
        self.page = lru_cache(4)(reader.read)


class Blob:
    """Stored bytes, which are either inline or in a tree of pages under `root`."""

    def __init__(self, inline: bytes = b"", root: PageId | None = None, blobs: Blobs | None = None) -> None:
        self.inline = inline
        self.root = root
        self.blobs = blobs

    @cached_property
    def _leaves(self) -> list[Leaf]:
        return read_leaves(self.root, self.blobs.reader.read_many) if self.root and self.blobs else []

    @cached_property
    def _starts(self) -> list[int]:
        return [0, *accumulate(leaf.size for leaf in self._leaves)]

    @property
    def size(self) -> int:
        return self._starts[-1] if self.root else len(self.inline)

    def pieces(self, start: int, stop: int) -> list[PageRange]:
        """The pages that hold a range, each with its part of it. There are none for inline bytes."""
        starts = self._starts
        numbers = range(bisect_right(starts, start) - 1, min(bisect_left(starts, stop), len(self._leaves)))
        return [(self._leaves[n].id, max(start - starts[n], 0), min(stop, starts[n + 1]) - starts[n]) for n in numbers]

    def prefetch(self, pieces: list[PageRange]) -> None:
        if self.blobs:
            self.blobs.reader.source.prefetch([page for page, _, _ in pieces])

    def read(self, start: int, stop: int) -> bytes:
        data = self.inline[start:stop]
        if self.blobs:
            data = b"".join([self.blobs.page(page).body[low:high] for page, low, high in self.pieces(start, stop)])
        if len(data) != stop - start:
            raise too_short()
        return data


def too_short() -> FormatError:
    return FormatError("a stored value is shorter than its description says")
