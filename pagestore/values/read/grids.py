"""Where the cells of a stored array are, and NumPy's basic indexing on that description, which reads nothing."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import accumulate
from operator import mul
from typing import Any, Self, TypeAlias

import numpy as np

from pagestore.trees.drafts import Array
from pagestore.values.read.byte_ranges import Blob

Selection: TypeAlias = list[int | range | None]
"""What to take along each axis, in order. An integer drops its axis, and None adds one of length 1."""


@dataclass(frozen=True, eq=False)
class _Shaped:
    dtype: np.dtype[Any]
    shape: tuple[int, ...]

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def nbytes(self) -> int:
        return self.size * self.dtype.itemsize


@dataclass(frozen=True, eq=False)
class Cells(_Shaped):
    """An array that lies in a blob, as a NumPy array lies in its buffer."""

    strides: tuple[int, ...]
    blob: Blob
    offset: int = 0

    @classmethod
    def dense(cls, dtype: np.dtype[Any], shape: tuple[int, ...], fortran: bool, blob: Blob, offset: int = 0) -> Self:
        """One whose cells lie end to end, in C's order or Fortran's."""
        fastest_first = shape if fortran else shape[::-1]
        strides = tuple(accumulate(fastest_first, mul, initial=dtype.itemsize))[:-1]
        return cls(dtype, shape, strides if fortran else strides[::-1], blob, offset)

    @classmethod
    def of(cls, array: Array) -> Self:
        """The cells of a live array."""
        return cls.dense(array.dtype, array.shape, False, Blob(array.tobytes()))

    @property
    def bounds(self) -> tuple[int, int]:
        """Its first byte in the blob, and the end of its last. It must have cells."""
        return bounds_of(self.offset, self.shape, self.strides, self.dtype.itemsize)

    @property
    def axes_in_memory(self) -> list[int]:
        """Its axes, from the one with the longest stride to the one with the shortest."""
        return sorted(range(len(self.shape)), key=lambda axis: -abs(self.strides[axis]))

    def select(self, selection: Selection) -> "Cells":
        """The cells that `selection_for` has chosen."""
        shape, strides, offset, old_strides = [], [], self.offset, iter(self.strides)
        for taken in selection:
            stride = 0 if taken is None else next(old_strides)
            if isinstance(taken, int):
                offset += taken * stride
            else:
                taken = range(1) if taken is None else taken
                offset += taken.start * stride
                shape.append(len(taken))
                strides.append(taken.step * stride if len(taken) > 1 else stride)
        return Cells(self.dtype, tuple(shape), tuple(strides), self.blob, offset)

    def field(self, name: str) -> "Cells":
        """One field of every record. A field that is itself an array adds its axes."""
        dtype, start = _field_of(self.dtype, name)
        inner = Cells.dense(dtype.base, dtype.shape, False, self.blob)
        return Cells(dtype.base, self.shape + inner.shape, self.strides + inner.strides, self.blob, self.offset + start)

    def transpose(self, axes: list[int]) -> "Cells":
        shape, strides = (tuple(each[axis] for axis in axes) for each in (self.shape, self.strides))
        return Cells(self.dtype, shape, strides, self.blob, self.offset)

    def empty(self) -> Array:
        """An array to read it into, with its axes in the same order in memory, which makes the copy quickest."""
        axes = self.axes_in_memory
        strides = Cells.dense(self.dtype, tuple(self.shape[axis] for axis in axes), False, self.blob).strides
        return np.ndarray(self.shape, self.dtype, strides=[strides[axes.index(axis)] for axis in range(len(axes))])

    def placed_in(self, array: Array) -> Iterator[tuple["Cells", Array]]:
        """What to read, and into which part of `array`."""
        yield self, array


@dataclass(frozen=True, eq=False)
class Tiles(_Shaped):
    """An array that is made of smaller ones, each with the index of its first cell.

    Its methods are those of `Cells`.
    """

    tiles: list[tuple[tuple[int, ...], Cells]]

    def select(self, selection: Selection) -> "Tiles":
        shape = tuple(1 if taken is None else len(taken) for taken in selection if not isinstance(taken, int))
        return Tiles(self.dtype, shape, [tile for each in self.tiles if (tile := _select_in_tile(*each, selection))])

    def field(self, name: str) -> "Tiles":
        dtype, _ = _field_of(self.dtype, name)
        tiles = [(start + (0,) * dtype.ndim, cells.field(name)) for start, cells in self.tiles]
        return Tiles(dtype.base, self.shape + dtype.shape, tiles)

    def empty(self) -> Array:
        return np.empty(self.shape, self.dtype)

    def placed_in(self, array: Array) -> Iterator[tuple[Cells, Array]]:
        for start, cells in self.tiles:
            box: Any = *(slice(at, at + length) for at, length in zip(start, cells.shape, strict=True)), ...
            yield cells, array[box]


Grid: TypeAlias = Cells | Tiles


def bounds_of(offset: int, shape: tuple[int, ...], strides: tuple[int, ...], itemsize: int) -> tuple[int, int]:
    """The first byte of an array that has cells, and the end of its last. NumPy's own arithmetic can overflow."""
    reaches = [(length - 1) * stride for length, stride in zip(shape, strides, strict=True)]
    return offset + sum(min(reach, 0) for reach in reaches), offset + sum(max(reach, 0) for reach in reaches) + itemsize


def selection_for(key: Any, shape: tuple[int, ...]) -> Selection | None:
    """What `array[key]` takes, or None if that is not basic indexing. Raises as NumPy does for a key out of range."""
    keys = list(key) if isinstance(key, tuple) else [key]
    if not all(each is None or each is ... or isinstance(each, slice) or _is_integer(each) for each in keys):
        return None
    ellipses = [at for at, each in enumerate(keys) if each is ...]
    left_out = len(shape) - sum(each is not None and each is not ... for each in keys)
    if left_out < 0 or len(ellipses) > 1:
        raise IndexError(key)
    at = ellipses[0] if ellipses else len(keys)
    keys[at : at + 1] = [slice(None)] * left_out
    lengths = iter(shape)
    return [None if each is None else range(next(lengths))[each] for each in keys]


def _field_of(dtype: np.dtype[Any], name: str) -> tuple[np.dtype[Any], int]:
    """A field's dtype and offset."""
    if dtype.fields is None:
        raise KeyError(name)
    return dtype.fields[name][:2]


def _is_integer(key: Any) -> bool:
    """Whether NumPy takes the key for a position. It takes a boolean for a mask."""
    return isinstance(key, int | np.integer) and not isinstance(key, bool | np.timedelta64)


def _select_in_tile(start: tuple[int, ...], cells: Cells, selection: Selection) -> tuple[tuple[int, ...], Cells] | None:
    """The part of a selection that lies in one tile, if any does."""
    new_start, edges = [], zip(start, cells.shape, strict=True)
    inside: Selection = []
    for taken in selection:
        if taken is None:
            new_start.append(0)
            inside.append(None)
            continue
        low, length = next(edges)
        line = range(taken, taken + 1) if isinstance(taken, int) else taken
        # How many of the selected indexes come before the tile, and how many before its end.
        near, far = (low, low + length) if line.step > 0 else (low + length - 1, low - 1)
        first, last = (len(range(line.start, edge, line.step)) for edge in (near, far))
        if not (part := line[first:last]):
            return None
        if isinstance(taken, int):
            inside.append(taken - low)
        else:
            new_start.append(first)
            inside.append(range(part.start - low, part.stop - low, part.step))
    return tuple(new_start), cells.select(inside)
