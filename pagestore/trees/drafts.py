"""Content that is ready to be stored but has no ids yet. Large arrays and texts in it are still the caller's own."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from pagestore.pages.codecs.planning import nearest_strides
from pagestore.pages.page import Buffer, Octets, PageId

LABEL_BYTES = 4
_PIECE = 1 << 20
_ARRAYS_IN_A_PIECE = 64

Array: TypeAlias = np.ndarray[Any, Any]


@dataclass(slots=True)
class PageDraft:
    """One page. Its body starts with a label for each link, by which the next save finds what a child replaces."""

    body: bytes
    children: list["Draft"]
    lasting: bool = False  # Nothing under it can change, so it may be part of the next save too.
    id: PageId | None = None  # once it has been written


@dataclass(slots=True)
class ArrayDraft:
    """An array's bytes in C order, for pages of a fixed size."""

    array: Array
    width: int
    significant: Octets | None = None  # for items with padding: 0xFF for each byte that counts
    strides: tuple[int, int] = field(init=False)  # to a number's neighbours; a background save flattens `array`

    def __post_init__(self) -> None:
        self.strides = nearest_strides(self.array.shape, self.array.itemsize // self.width)

    def read(self, start: int, stop: int) -> Octets:
        return _without_padding(_byte_range(self.array, start, stop), self.significant, start)


@dataclass(slots=True)
class BlobDraft:
    """Bytes, text as UTF-8, or many small arrays, end to end, for pages that are cut by content."""

    parts: list[bytes] | list[str] | list[Array]
    width: int = 0
    significant: Octets | None = None
    lasting: bool = False  # as for a page
    id: PageId | None = None

    def pieces(self) -> Iterator[Buffer]:
        parts: list[Any] = self.parts
        if parts and isinstance(parts[0], np.ndarray):
            for at in range(0, len(parts), _ARRAYS_IN_A_PIECE):
                data = b"".join(map(np.ndarray.tobytes, parts[at : at + _ARRAYS_IN_A_PIECE]))
                yield data if self.significant is None else _masked(data, self.significant)
            return
        for part in parts:
            for at in range(0, len(part), _PIECE):
                piece = part[at : at + _PIECE]
                yield piece.encode("utf-8", "surrogatepass") if isinstance(piece, str) else piece


class ChunkDraft(NamedTuple):
    """One page of a long collection, with the `size` and the `mark` that its `Leaf` will have."""

    page: PageDraft | PageId
    size: int
    mark: int


@dataclass(slots=True)
class ChunksDraft:
    """A long collection, already cut into pages."""

    chunks: list[ChunkDraft]


Draft: TypeAlias = PageDraft | ArrayDraft | BlobDraft | ChunksDraft | PageId
"""An id stands for content that the head already reaches."""


def walk(draft: Draft) -> Iterator[Draft]:
    """The draft and all under it that may still change."""
    yield draft
    if isinstance(draft, PageDraft) and not draft.lasting:
        for child in draft.children:
            yield from walk(child)
    elif isinstance(draft, ChunksDraft):
        for chunk in draft.chunks:
            yield from walk(chunk.page)


def text_bytes(draft: Draft) -> int:
    """The size of the pages and text under a draft."""
    if isinstance(draft, PageDraft):
        return len(draft.body) + sum(map(text_bytes, draft.children))
    if isinstance(draft, ChunksDraft):
        return sum(text_bytes(chunk.page) for chunk in draft.chunks)
    return sum(map(len, draft.parts)) if isinstance(draft, BlobDraft) else 0


def _byte_range(array: Array, start: int, stop: int) -> Octets:
    """Copies no more of a strided array than the rows that the range touches."""
    if array.flags.c_contiguous:
        return array.reshape(-1).view(np.uint8)[start:stop]
    row_bytes = array.nbytes // len(array)
    first, last = start // row_bytes, (min(stop, array.nbytes) - 1) // row_bytes
    if row_bytes <= _PIECE or array.ndim == 1:
        return _byte_range(array[first : last + 1].copy(), start - first * row_bytes, stop - first * row_bytes)
    rows = range(first, last + 1)
    return np.concatenate([_byte_range(array[n], max(start - n * row_bytes, 0), stop - n * row_bytes) for n in rows])


def _masked(data: bytes, significant: Octets) -> Buffer:
    return _without_padding(np.frombuffer(data, np.uint8), significant, 0).data


def _without_padding(data: Octets, significant: Octets | None, start: int) -> Octets:
    if significant is None:
        return data
    skip = start % len(significant)
    return data & np.tile(significant, len(data) // len(significant) + 2)[skip : skip + len(data)]
