"""Lays out columns of the values that hold no others: scalars, text, NumPy's numbers and arrays."""

from functools import partial
from itertools import repeat
from operator import attrgetter, is_, length_hint
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from pagestore.support.records import pack
from pagestore.trees.drafts import Array, ArrayDraft, BlobDraft
from pagestore.values import dtypes, nodes
from pagestore.values.addresses import FEW, lengths
from pagestore.values.bulk import number_keys, types_in
from pagestore.values.handler import RefusedError
from pagestore.values.handlers import OBJECT_ARRAY, converter_named
from pagestore.values.nodes import LONG_BYTES, SCALAR_TYPES, Data, Node
from pagestore.values.write.fields import is_plain_text
from pagestore.values.write.page import ColumnPlace
from pagestore.values.write.placeholders import Unread
from pagestore.values.write.views import HostedView, axis_order

if TYPE_CHECKING:
    from pagestore.values.write.encoder import Encoder

_FEW_ARRAYS = 8


class ArrayLayout(NamedTuple):
    """What the arrays of one node have in common."""

    form: str  # "short", "long", "view" or "objects"
    dtype: bytes = b""
    fortran: bool = False
    axes: tuple[int, ...] | None = None  # their order in memory, if it is neither C's nor Fortran's
    writeable: bool = True


def scalars(encoder: "Encoder", values: list[Any], types: list[type], place: ColumnPlace) -> Node:
    """The node for scalars of these `types`. Those that MessagePack cannot hold, or that are long, are set apart."""
    size = _text_size(values, types) if str in types or bytes in types else 0
    if size >= 0 and SCALAR_TYPES.issuperset(types):
        try:
            return nodes.Scalars(
                _text(encoder, values, place)
                if size > encoder.page.inline_bytes
                else encoder.data(values, place, "scalars")
            )
        except (OverflowError, UnicodeEncodeError):
            pass
    kinds = number_keys(list(map(_scalar_kind, values)))
    return encoder.split(kinds, partial(_scalars_of_kind, encoder), values, place)


def numpy_scalars(encoder: "Encoder", values: list[Any], place: ColumnPlace) -> Node:
    def of_dtype(dtype: np.dtype[Any], group: list[Any], place: ColumnPlace) -> Node:
        return nodes.NumpyScalars(dtypes.describe(dtype), _numbers(encoder, [np.array(group, dtype)], place))

    return encoder.split(number_keys(list(map(attrgetter("dtype"), values))), of_dtype, values, place)


def arrays(encoder: "Encoder", values: list[Any], place: ColumnPlace) -> Node:
    """The node for arrays, with a column for each `ArrayLayout` among them."""
    views, private = encoder.graph.views, encoder.graph.buffers.private
    described: dict[int, bytes] = {}

    def layout(array: Any) -> tuple[Any, ...]:
        if type(array) is not np.ndarray:
            return array.layout  # type: ignore[no-any-return]
        flags = array.flags
        writeable = flags.writeable or id(array) in private
        if array.dtype.hasobject and id(array) not in views:
            return "objects", b"", False, None, writeable
        if (dtype := described.get(id(array.dtype))) is None:
            dtype = described[id(array.dtype)] = pack(_describe(array))
        if id(array) in views:
            return "view", dtype, False, None, writeable
        axes = None if flags.forc or (order := axis_order(array)) == tuple(range(array.ndim)) else order
        fortran = flags.fnc or (axes is not None and axis_order(array.T) == tuple(range(array.ndim)))
        if array.nbytes > LONG_BYTES:
            return "long", b"", False, None if fortran else axes, writeable
        return "short", dtype, fortran, None if fortran else axes, writeable

    is_one_layout = len(values) >= _FEW_ARRAYS and _are_alike(values, views)
    layouts = number_keys(list(map(layout, values[:1] if is_one_layout else values)))
    return encoder.split(layouts, partial(_arrays_of_layout, encoder), values, place)


def _are_alike(values: list[Any], views: dict[int, HostedView]) -> bool:
    """Whether all are short, writeable and in C order, with the very same dtype, and none is stored as a view."""
    return (
        types_in(values) == {np.ndarray}
        and all(map(is_, map(attrgetter("dtype"), values), repeat(values[0].dtype)))
        and all(map(attrgetter("flags.carray"), values))
        and max(map(attrgetter("nbytes"), values)) <= LONG_BYTES
        and (not views or views.keys().isdisjoint(map(id, values)))
    )


def rows_of(rows: list[Node]) -> Node:
    """The node for values that each have one of these nodes."""
    return rows[0] if len(rows) == 1 else nodes.Rows(rows)


def _text_size(values: list[Any], types: list[type]) -> int:
    """How many characters and bytes there are in all, or -1 if one value is long."""
    if len(values) >= 4 * FEW and len(types) == 1:
        sizes = lengths(values)
        return int(sizes.sum()) if sizes.max() <= LONG_BYTES else -1
    size = len if len(types) == 1 else length_hint
    total = sum(map(size, values))
    return total if total <= LONG_BYTES or max(map(size, values)) <= LONG_BYTES else -1  # A sum is the quicker.


def _text(encoder: "Encoder", values: list[Any], place: ColumnPlace) -> Data:
    """Link to a column with much text. Text is slow to cut and hash, so the last save's draft is reused if it fits."""
    draft = encoder.memo.text(values)
    if draft is None:
        draft = BlobDraft([pack(values)], lasting=True)
        encoder.memo.keep_text(values, draft)
    return encoder.page.link(draft, place, "scalars")


def _scalar_kind(value: Any) -> str:
    """How a scalar is stored: plain, long, or by the converter of this name."""
    if isinstance(value, Unread) or (isinstance(value, str | bytes) and len(value) > LONG_BYTES):
        return "long"
    if isinstance(value, str):
        return "plain" if is_plain_text(value) else "python.str"
    return "python.int" if isinstance(value, int) and not -(2**63) <= value < 2**64 else "plain"


def _scalars_of_kind(encoder: "Encoder", kind: str, values: list[Any], place: ColumnPlace) -> Node:
    if kind == "plain":
        return nodes.Scalars(encoder.data(values, place, "scalars"))
    if kind == "long":
        return rows_of([long_leaf(encoder, value, place.row(index)) for index, value in enumerate(values)])
    return encoder.by_state(converter_named(kind), values, place)


def long_leaf(encoder: "Encoder", value: Any, place: ColumnPlace) -> Node:
    """One long text or array."""
    if isinstance(value, Unread):
        return value.encode(encoder, place)
    if type(value) is not np.ndarray:
        link = encoder.page.link(BlobDraft([value]), place, "text")
        return nodes.LongText("str" if type(value) is str else "bytes", link)
    fortran = value.flags.fnc or (not value.flags.forc and axis_order(value) != tuple(range(value.ndim)))
    width, significant = dtypes.word_bytes(value.dtype), dtypes.significant_bytes(value.dtype)
    link = encoder.page.link(ArrayDraft(value.T if fortran else value, width, significant), place, "array")
    encoder.as_in_format_1 &= fortran == value.flags.fnc
    return nodes.LongArray(_describe(value), fortran, list(value.shape), link)


def _arrays_of_layout(encoder: "Encoder", key: tuple[Any, ...], values: list[Any], place: ColumnPlace) -> Node:
    layout = ArrayLayout(*key)
    if layout.axes:
        values = [array.transpose(layout.axes) if type(array) is np.ndarray else array for array in values]
    if layout.form == "long":
        node = rows_of([long_leaf(encoder, value, place.row(index)) for index, value in enumerate(values)])
    elif layout.form == "objects":
        node = encoder.by_state(converter_named(OBJECT_ARRAY), values, place)
    elif layout.form == "view":
        views = [encoder.graph.views[id(array)] for array in values]
        layouts = [(view.offset, array.shape, _strides(array)) for view, array in zip(views, values, strict=True)]
        hosts = encoder.column([view.host for view in views], place)
        node = nodes.Views(_describe(values[0]), encoder.data(layouts, place, "views"), hosts)
    else:
        shapes = encoder.data(list(map(attrgetter("shape"), values)), place, "shapes")
        parts = [array.T for array in values] if layout.fortran else values
        encoder.as_in_format_1 &= not layout.fortran or all(array.flags.fnc for array in values)
        node = nodes.Arrays(_describe(values[0]), layout.fortran, shapes, _numbers(encoder, parts, place))
    if layout.writeable and not layout.axes:
        return node
    encoder.as_in_format_1 = False
    return nodes.Arranged(np.argsort(layout.axes).tolist() if layout.axes else None, layout.writeable, node)


def _strides(view: Array) -> list[int]:
    """The strides, with 0 for an axis of length one.

    Such a stride means nothing, and depends on how the view was made.
    """
    return [stride if length > 1 else 0 for length, stride in zip(view.shape, view.strides, strict=True)]


def _numbers(encoder: "Encoder", parts: list[Array], place: ColumnPlace) -> Data:
    dtype = parts[0].dtype
    blob = BlobDraft(parts, dtypes.word_bytes(dtype), dtypes.significant_bytes(dtype))
    # Numbers compress and patch better on pages of their own.
    if sum(map(attrgetter("nbytes"), parts)) > encoder.page.inline_numbers:
        return encoder.page.link(blob, place, "numbers")
    return b"".join(blob.pieces())


def _describe(array: Array) -> Any:
    try:
        return dtypes.describe(array.dtype)
    except TypeError as error:
        raise RefusedError(f"cannot be saved because {error}; convert it with astype", array) from None
