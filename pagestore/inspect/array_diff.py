"""Compares two stored arrays cell by cell, in bounded memory, reading only the pages that differ where it can tell."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from pagestore.inspect.difference import Difference
from pagestore.trees.arrays import PAGE_BYTES
from pagestore.trees.drafts import Array
from pagestore.values.dtypes import as_numbers
from pagestore.values.paths import Path
from pagestore.values.read.cell_reader import read_arrays
from pagestore.values.read.grids import Cells, Grid, Tiles

_READ_AHEAD = 32
_BOX_BYTES = 32 << 20


class _Stretch(NamedTuple):
    """The same cells of both arrays: in C's order, those from `start` on of the box with this corner and shape."""

    was: Array
    now: Array
    corner: tuple[int, ...]
    shape: tuple[int, ...]
    start: int = 0


def changed_cells(path: Path, old: Grid, new: Grid) -> Iterator[Difference]:
    """One difference if two arrays of one dtype and shape differ. It names the first such cell in stored order."""
    axes = list(range(len(old.shape)))
    if isinstance(old, Cells) and isinstance(new, Cells) and old.strides == new.strides and axes != old.axes_in_memory:
        axes = old.axes_in_memory
        old, new = old.transpose(axes), new.transpose(axes)
    changed, firsts, largest = 0, [], None
    width = old.dtype.itemsize
    word = f"u{width}" if width in (1, 2, 4, 8) else f"V{width}"
    for was, now, corner, shape, start in _stretches(old, new, (0,) * len(axes)) if old.nbytes else ():
        places = np.flatnonzero(was.view(word) != now.view(word))
        if len(places):
            changed += len(places)
            index = np.add(corner, np.unravel_index(start + places[0], shape)).tolist()
            was, now = as_numbers(was[places]), as_numbers(now[places])
            firsts.append((index, str(was[0])[:60], str(now[0])[:60]))
            if (change := _largest_change(was, now)) is not None:
                largest = max(largest or 0.0, change)
    if firsts:
        index, before, after = min(firsts)
        where = tuple(index[axes.index(axis)] for axis in range(len(axes)))
        yield Difference(path, "cells", before, after, changed, old.size, where, largest)


def _stretches(old: Grid, new: Grid, corner: tuple[int, ...]) -> Iterator[_Stretch]:
    """The parts of the two arrays that may differ, read a bounded amount at a time."""
    if isinstance(old, Tiles) and isinstance(new, Tiles) and _boxes(old) == _boxes(new):
        for (place, old_tile), (_, new_tile) in zip(old.tiles, new.tiles, strict=True):
            yield from _stretches(old_tile, new_tile, tuple(np.add(corner, place).tolist()))
    elif isinstance(old, Cells) and isinstance(new, Cells) and old.strides == new.strides and _is_in_c_order(old):
        for start, stop in _unlike(old, new):
            was, now = (np.frombuffer(each.blob.read(*_bytes(each, start, stop)), old.dtype) for each in (old, new))
            yield _Stretch(was, now, corner, old.shape, start)
    elif old.nbytes <= _BOX_BYTES or old.size == 1:
        was, now = read_arrays([old, new])
        yield _Stretch(was.ravel(), now.ravel(), corner, old.shape)
    else:
        axis = next(axis for axis, length in enumerate(old.shape) if length > 1)
        for half in range(old.shape[axis] // 2), range(old.shape[axis] // 2, old.shape[axis]):
            box = [half if each == axis else range(length) for each, length in enumerate(old.shape)]
            moved = tuple(at + taken.start for at, taken in zip(corner, box, strict=True))
            yield from _stretches(old.select([*box]), new.select([*box]), moved)


def _boxes(array: Tiles) -> list[tuple[tuple[int, ...], tuple[int, ...]]]:
    return [(start, cells.shape) for start, cells in array.tiles]


def _is_in_c_order(cells: Cells) -> bool:
    dense = Cells.dense(cells.dtype, cells.shape, False, cells.blob).strides
    return all(length == 1 or a == b for length, a, b in zip(cells.shape, cells.strides, dense, strict=True))


def _unlike(old: Cells, new: Cells) -> Iterator[tuple[int, int]]:
    """The ranges of cells that may differ. Outside them, both arrays are the same bytes of the same pages."""
    if old.blob.root and (old.blob.root, old.offset) == (new.blob.root, new.offset):
        return

    def pieces(array: Cells, cells: tuple[int, int]) -> list[tuple[bytes, int, int]]:
        return array.blob.pieces(*_bytes(array, *cells))

    step = max(PAGE_BYTES // old.dtype.itemsize, 1)
    ranges = [(start, min(start + step, old.size)) for start in range(0, old.size, step)]
    ranges = [cells for cells in ranges if not (held := pieces(old, cells)) or held != pieces(new, cells)]
    for at in range(0, len(ranges), _READ_AHEAD):
        batch = ranges[at : at + _READ_AHEAD]
        for array in (old, new) if len(batch) > 1 else ():
            array.blob.prefetch([piece for cells in batch for piece in pieces(array, cells)])
        yield from batch


def _bytes(array: Cells, start: int, stop: int) -> tuple[int, int]:
    return array.offset + start * array.dtype.itemsize, array.offset + stop * array.dtype.itemsize


def _largest_change(was: Array, now: Array) -> float | None:
    if was.dtype.kind in "iu":  # Unsigned arithmetic gives the exact distance, even between the extremes.
        return float((np.maximum(was, now).astype(np.uint64) - np.minimum(was, now).astype(np.uint64)).max())
    if was.dtype.kind not in "fc":
        return None
    with np.errstate(all="ignore"):
        largest = float(np.fmax.reduce(np.abs(now.astype(np.result_type(now, np.float64)) - was)))
    return None if np.isnan(largest) else largest
