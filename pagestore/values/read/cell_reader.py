"""Reads cells of stored arrays into memory of their own, from just the pages that hold them."""

from bisect import bisect_right
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from pagestore.errors import FormatError
from pagestore.pages.page import Buffer, PageId
from pagestore.pages.reader import PageReader
from pagestore.pages.workers import CORES, parallel_map
from pagestore.trees.drafts import Array
from pagestore.trees.reading import WORTH_THREADS, read_pages, require_room
from pagestore.trees.tree import Extent, leaves_within
from pagestore.values.bulk import exhaust
from pagestore.values.read.byte_ranges import too_short
from pagestore.values.read.grids import Cells, Grid, bounds_of

_PAGES_AHEAD = 256


class _Copy(NamedTuple):
    """Cells that lie at `offset` with these strides, and the array to copy them to."""

    offset: int
    strides: tuple[int, ...]
    target: Array

    def make(self, body: Buffer) -> None:
        self.target[...] = np.ndarray(self.target.shape, self.target.dtype, body, self.offset, self.strides)


class _Job(NamedTuple):
    """A page, and the copies to make from its body."""

    leaf: Extent
    copies: list[_Copy]


def read_arrays(grids: Sequence[Grid]) -> list[Array]:
    """Read each grid into a new array. A page that several need is read once, and no page is kept."""
    require_room(sum(grid.nbytes for grid in grids))
    arrays = [grid.empty() for grid in grids]
    fill(part for grid, array in zip(grids, arrays, strict=True) for part in grid.placed_in(array))
    return arrays


def fill(parts: Iterable[tuple[Cells, Array]]) -> None:
    """Copy cells into arrays of the same dtype and shape."""
    paged: dict[PageReader, list[tuple[PageId, Cells, _Copy]]] = defaultdict(list)
    for cells, target in parts:
        if not target.nbytes:
            continue
        blob, copy = cells.blob, _forwards(cells, target)
        if blob.root and blob.blobs:
            paged[blob.blobs.reader].append((blob.root, cells, copy))
        elif cells.bounds[1] > len(blob.inline):
            raise too_short()
        else:
            copy.make(blob.inline)
    for reader, wanted in paged.items():
        _fill_from_pages(reader, wanted)


def _fill_from_pages(reader: PageReader, wanted: list[tuple[PageId, Cells, _Copy]]) -> None:
    ranges = [(root, *cells.bounds) for root, cells, _ in wanted]
    trees = leaves_within(ranges, lambda page_ids: list(read_pages(reader, page_ids)))
    jobs: dict[tuple[PageId, int], _Job] = {}
    for (_, _, stop), (_, _, whole), leaves in zip(ranges, wanted, trees, strict=True):
        if not leaves or leaves[-1].stop < stop:
            raise too_short()
        for leaf, copy in _by_page(whole, leaves, [leaf.stop for leaf in leaves]):
            job = jobs.setdefault((leaf.id, leaf.stop - leaf.start), _Job(leaf, []))
            job.copies.append(copy._replace(offset=copy.offset - leaf.start))
    # A page is usually a delta on its own earlier versions, so a thread takes the versions of one page in turn.
    in_turn = sorted(jobs.values(), key=lambda job: job.leaf.start)
    for at in range(0, len(in_turn), _PAGES_AHEAD):
        window = in_turn[at : at + _PAGES_AHEAD]
        reader.source.prefetch([job.leaf.id for job in window])
        threads = CORES if sum(job.leaf.stop - job.leaf.start for job in window) > WORTH_THREADS else 1
        share = -(-len(window) // threads)
        shares = [window[first : first + share] for first in range(0, len(window), share)]
        parallel_map(lambda some: exhaust(map(partial(_copy_from_page, reader), some)), shares, threads)
    reader.forget()  # A checkpoint's handle keeps its reader.


def _copy_from_page(reader: PageReader, job: _Job) -> None:
    page_id, size, copies = job.leaf.id, job.leaf.stop - job.leaf.start, job.copies
    first = copies[0]
    if first.target.nbytes == size and first.target.flags.c_contiguous and first.strides == first.target.strides:
        body = reader.read(page_id, first.target.reshape(-1).view(np.uint8)).body
        copies = copies[1:]
    elif len(body := reader.read(page_id).body) != size:
        raise FormatError(f"page {page_id.hex()} is not of the size that its tree records")
    for copy in copies:
        copy.make(body)


def _forwards(cells: Cells, target: Array) -> _Copy:
    """The copy of these cells as plain bytes, with axes flipped and sorted so as to read the blob from the front."""
    axes = [axis for axis in cells.axes_in_memory if cells.shape[axis] > 1]
    turned: Any = *(slice(None, None, -1 if stride < 0 else 1) for stride in cells.strides), ...
    single = [axis for axis in range(target.ndim) if axis not in axes]
    target = target.view(f"V{target.itemsize}")[turned].transpose(axes + single).squeeze()
    return _Copy(cells.bounds[0], tuple(abs(cells.strides[axis]) for axis in axes), target)


def _by_page(copy: _Copy, leaves: list[Extent], stops: list[int]) -> Iterator[tuple[Extent, _Copy]]:
    """Cuts a copy into those that each lie within one page."""
    offset, strides, target = copy
    if not any(strides):  # It is one cell, which may still cross the end of a page, so its bytes become the rows.
        strides, target = (1, *strides), np.moveaxis(target[..., None].view(np.uint8), -1, 0)
    row_bytes = bounds_of(0, target.shape[1:], strides[1:], target.itemsize)[1]
    row = 0
    while row < len(target):
        start = offset + row * strides[0]
        leaf = leaves[bisect_right(stops, start)]
        if (rows := (leaf.stop - start - row_bytes) // strides[0] + 1) > 0:
            yield leaf, _Copy(start, strides, target[row : row + rows])
        else:
            yield from _by_page(_Copy(start, strides[1:], target[row, ...]), leaves, stops)
        row += max(rows, 1)
