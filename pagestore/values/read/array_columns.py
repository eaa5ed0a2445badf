"""The columns that are made of bytes: arrays, views of them, NumPy's numbers and long text."""

import math
from dataclasses import replace
from functools import partial
from itertools import accumulate, repeat
from operator import mul
from typing import TYPE_CHECKING, Annotated, Any, NewType, TypeAlias

import msgspec
import numpy as np
from numpy.lib.stride_tricks import as_strided

from pagestore.errors import FormatError
from pagestore.pages.page import Octets
from pagestore.trees.drafts import Array
from pagestore.values import dtypes, nodes
from pagestore.values.read.byte_ranges import Blob
from pagestore.values.read.cell_reader import read_arrays
from pagestore.values.read.columns import COLUMNS, Blanks, Column, Natural, Rows, pick
from pagestore.values.read.grids import Cells, Tiles, bounds_of
from pagestore.values.read.lazy_attribute import lazy
from pagestore.values.read.lazy_tree import Boxed, StoredArray, Text, resolve
from pagestore.values.read.source import counted
from pagestore.values.tiling import flaw_in

if TYPE_CHECKING:
    from collections.abc import Iterator

    from pagestore.values.read.loader import Loader

_MAX_AXES, _FEW_AXES = 64, 32
Shape = Annotated[tuple[Natural, ...], msgspec.Meta(max_length=_MAX_AXES)]
_SHAPES = NewType("_SHAPES", list[Shape])
_LAYOUTS = NewType("_LAYOUTS", list[tuple[Natural, Shape, tuple[int, ...]]])
_BOXES = NewType("_BOXES", list[tuple[Shape, Shape]])

ViewLayout: TypeAlias = tuple[int, tuple[int, ...], tuple[int, ...]]
"""A view's offset, shape and strides."""


class _BytesColumn(Column):
    """What these columns have in common."""

    @lazy
    def dtype(self) -> np.dtype[Any]:
        return dtypes.rebuild(self.node.dtype)

    def blob(self, data: nodes.Data) -> Blob:
        return (
            Blob(data) if isinstance(data, bytes) else Blob(root=self.source.target(data), blobs=self.source.root.blobs)
        )


class NumberColumn(_BytesColumn):
    """NumPy's scalar numbers."""

    @lazy
    def _values(self) -> list[Any]:
        if self.dtype.kind not in "biufcmM" and not dtypes.is_ml(self.dtype):
            raise FormatError(f"stored numbers have the dtype {self.dtype}")
        return counted(list(np.frombuffer(self.source.data(self.node.data), self.dtype)), self.count)

    def peek(self, index: int) -> Any:
        return self._values[index]

    def build(self, loader: "Loader", rows: Rows, blanks: Blanks) -> list[Any]:
        return pick(self._values, rows)[:]


class ShortArrayColumn(_BytesColumn):
    """Arrays whose bytes lie end to end in one blob."""

    @lazy
    def _shapes(self) -> list[tuple[int, ...]]:
        return self.source.listed(self.node.shapes, self.count, _SHAPES)

    @lazy
    def _starts(self) -> list[int]:
        return [0, *accumulate(map(mul, map(math.prod, self._shapes), repeat(self.dtype.itemsize)))]

    @lazy
    def _blob(self) -> Blob:
        return self.blob(self.node.data)

    def peek(self, index: int) -> Any:
        cells = Cells.dense(self.dtype, self._shapes[index], self.node.fortran, self._blob, self._starts[index])
        return StoredArray(self, index, cells, fortran=self.node.fortran)

    def build(self, loader: "Loader", rows: Rows, blanks: Blanks) -> list[Any]:
        dtype, shapes = self.dtype, self._shapes
        order: Any = "F" if self.node.fortran else "C"
        if not dtype.itemsize:
            return [np.ndarray(shape, dtype, order=order) for shape in pick(shapes, rows)]
        if rows is not None:
            bodies = [self._blob.read(*self._starts[row : row + 2]) for row in rows]
            pairs = zip(pick(shapes, rows), bodies, strict=True)
            return [np.ndarray(shape, dtype, body, order=order).copy(order) for shape, body in pairs]
        data = self.source.data(self.node.data)
        are_rows = len(shapes) > 1 and order == "C" and 0 < len(shapes[0]) < _FEW_AXES and 0 not in shapes[0]
        are_rows = are_rows and not dtype.subdtype and shapes.count(shapes[0]) == len(shapes)
        if len(data) != (len(shapes) * math.prod(shapes[0]) * dtype.itemsize if are_rows else self._starts[-1]):
            raise FormatError("stored arrays do not add up to their data")
        if are_rows:  # Taking a row of one array is several times as fast as constructing an array.
            return list(map(np.ndarray.copy, np.ndarray((len(shapes), *shapes[0]), dtype, data)))
        view: Any = np.ndarray
        memory = np.frombuffer(data, np.uint8).copy()  # Views of an array are quicker to make than views of bytes.
        views = map(view, shapes, repeat(dtype), repeat(memory), self._starts, repeat(None), repeat(order))
        return list(map(np.ndarray.copy, views, repeat(order)))


class LongArrayColumn(_BytesColumn):
    """One array with pages of its own, which the loader fills later."""

    def peek(self, index: int) -> Any:
        cells = Cells.dense(self.dtype, _shape(self.node.shape), self.node.fortran, self.blob(self.node.data))
        return StoredArray(self, index, cells, fortran=self.node.fortran)

    def build(self, loader: "Loader", rows: Rows, blanks: Blanks) -> list[Any]:
        if (size := math.prod(self.node.shape[:_MAX_AXES]) * self.dtype.itemsize) <= nodes.LONG_BYTES:
            raise FormatError(f"a paged array claims to have {size} bytes")
        if (array := loader.leave_unread(self)) is None:
            loader.claim(size)
            array = loader.empty(self.node.shape, self.dtype, "F" if self.node.fortran else "C")
            loader.fill_later(self.source.target(self.node.data), memory_of(array))
        return counted([array], self.count)


class TiledColumn(_BytesColumn):
    """One array whose tiles the ranks of a group wrote."""

    @lazy
    def _tiles(self) -> Tiles:
        shape, boxes = _shape(self.node.shape), self.source.listed(self.node.boxes, len(self.node.tiles), _BOXES)
        if flaw := flaw_in(shape, boxes):
            raise FormatError(f"the tiles of a stored array {flaw}")
        pairs = zip(boxes, map(self.blob, self.node.tiles), strict=True)
        return Tiles(
            self.dtype, shape, [(at, Cells.dense(self.dtype, size, False, blob)) for (at, size), blob in pairs]
        )

    def peek(self, index: int) -> Any:
        return StoredArray(self, index, self._tiles)

    def build(self, loader: "Loader", rows: Rows, blanks: Blanks) -> list[Any]:
        loader.claim(self._tiles.nbytes)
        return counted(read_arrays([self._tiles]), self.count)


class LongTextColumn(_BytesColumn):
    """One `str` or `bytes` with pages of its own."""

    def peek(self, index: int) -> Any:
        return Text(self, index, self.node.kind, self.blob(self.node.data))

    def build(self, loader: "Loader", rows: Rows, blanks: Blanks) -> list[Any]:
        if (text := loader.leave_unread(self)) is None:
            data = self.source.data(self.node.data)
            loader.claim(len(data))
            text = data if self.node.kind == "bytes" else data.decode("utf-8", "surrogatepass")
        return counted([text], self.count)


class ViewColumn(_BytesColumn):
    """Arrays that lie in the memory of their hosts."""

    @lazy
    def dtype(self) -> np.dtype[Any]:
        return np.dtype(object) if self.node.dtype == "|O" else dtypes.rebuild(self.node.dtype)

    @lazy
    def layouts(self) -> list[ViewLayout]:
        return self.source.listed(self.node.layouts, self.count, _LAYOUTS)

    @lazy
    def hosts(self) -> Column:
        return self.part("hosts", self.node.hosts, self.count)

    def peek(self, index: int) -> Any:
        offset, shape, strides = layout = self.layouts[index]
        host = self.hosts.peek(index)
        view, inner = (host, offset, strides), resolve(host)
        if isinstance(inner, StoredArray) and isinstance(inner.cells, Cells) and not (inner.read or inner.view):
            _require_inside(self.dtype, layout, inner.cells.nbytes)
            if not self.dtype.hasobject:
                cells = Cells(self.dtype, shape, strides, inner.cells.blob, inner.cells.offset + offset)
                return StoredArray(self, index, cells, None, view)
        outline = Cells(self.dtype, shape, strides, Blob())
        return StoredArray(self, index, outline, lambda: view_of(self.dtype, layout, host.load()), view)

    def build(self, loader: "Loader", rows: Rows, blanks: Blanks) -> list[Any]:
        pairs = zip(pick(self.layouts, rows), loader.column(self.hosts, rows), strict=True)
        return [loader.view(self.dtype, layout, host) for layout, host in pairs]

    def parts(self) -> "Iterator[Column]":
        yield self.hosts


class ArrangedColumn(Column):
    """The arrays of another column, transposed or made read-only."""

    @lazy
    def _arrays(self) -> Column:
        return self.part("arrays", self.node.arrays, self.count)

    def peek(self, index: int) -> Any:
        inner, axes = resolve(self._arrays.peek(index)), self.node.axes
        if isinstance(inner, Boxed):  # An array of objects.
            return inner
        arranged: StoredArray = replace(inner, column=self, index=index, writeable=self.node.writeable)
        if axes:
            if sorted(axes) != list(range(len(inner.cells.shape))) or inner.read:
                raise FormatError("a stored array cannot be transposed as its description says")
            arranged.cells, arranged.axes, arranged.fortran = inner.cells.transpose(axes), tuple(axes), False
        return arranged

    def build(self, loader: "Loader", rows: Rows, blanks: Blanks) -> list[Any]:
        arrange = partial(loader.arranged, self.node.axes, self.node.writeable)
        return list(map(arrange, loader.column(self._arrays, rows)))

    def parts(self) -> "Iterator[Column]":
        yield self._arrays


def memory_of(buffer: Any) -> Octets:
    """All the bytes of a dense array or of another buffer."""
    if not isinstance(buffer, np.ndarray):
        return np.frombuffer(buffer, np.uint8)
    if buffer.dtype.hasobject:
        raise FormatError("a stored view lies in an array of objects")
    return buffer.ravel("K").view(np.uint8)


def view_of(dtype: np.dtype[Any], layout: ViewLayout, host: Any) -> Array:
    """The view with this layout in a live host, checked to lie inside it."""
    offset, shape, strides = layout
    if dtype.hasobject:
        if (
            type(host) is not np.ndarray
            or host.dtype != dtype
            or any(size % dtype.itemsize for size in (offset, *strides))
        ):
            raise FormatError("a stored view of objects is not in line with its array")
        memory = host.ravel("K")
    else:
        memory = memory_of(host)
    _require_inside(dtype, layout, memory.nbytes)
    if dtype.hasobject:
        return as_strided(memory[offset // dtype.itemsize :], shape, strides)
    return np.ndarray(shape, dtype, memory, offset, strides)


def _require_inside(dtype: np.dtype[Any], layout: ViewLayout, host_bytes: int) -> None:
    start, stop = bounds_of(*layout, dtype.itemsize)
    if 0 in (*layout[1], dtype.itemsize) or start < 0 or stop > host_bytes:
        raise FormatError("a stored view lies outside its array")


def _shape(lengths: list[int]) -> tuple[int, ...]:
    if len(lengths) > _MAX_AXES or min(lengths, default=0) < 0:
        raise FormatError("a stored array has a shape that no array can have")
    return tuple(lengths)


COLUMNS.update(
    {
        nodes.NumpyScalars: NumberColumn,
        nodes.Arrays: ShortArrayColumn,
        nodes.LongArray: LongArrayColumn,
        nodes.LongText: LongTextColumn,
        nodes.Tiled: TiledColumn,
        nodes.Views: ViewColumn,
        nodes.Arranged: ArrangedColumn,
    }
)
