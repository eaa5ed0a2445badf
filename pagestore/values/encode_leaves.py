"""Lays out columns of the values that hold no others: scalars, text, NumPy's numbers and arrays."""

from functools import partial
from operator import attrgetter, length_hint
from typing import TYPE_CHECKING, Any

import numpy as np

from pagestore.records import pack
from pagestore.trees.drafts import Array, ArrayDraft, BlobDraft
from pagestore.values import dtypes, nodes
from pagestore.values.columns import Unread
from pagestore.values.draft_page import INLINE_BYTES, Place
from pagestore.values.nodes import LONG_BYTES, SCALAR_TYPES, Data, Node
from pagestore.values.registry import RefusedError, converter_named

if TYPE_CHECKING:
    from pagestore.values.encoder import Encoder


def scalars(encoder: "Encoder", values: list[Any], types: set[type], place: Place) -> Node:
    if types <= SCALAR_TYPES and not ((str in types or bytes in types) and _any_is_long(values, len(types) == 1)):
        try:
            return nodes.Scalars(encoder.data(values, place, "scalars"))
        except (OverflowError, UnicodeEncodeError):
            pass
    return encoder.split(list(map(_scalar_kind, values)), partial(_scalars_of_kind, encoder), values, place, 0)


def numpy_scalars(encoder: "Encoder", values: list[Any], place: Place) -> Node:
    def of_dtype(dtype: np.dtype[Any], group: list[Any], place: Place, _: int) -> Node:
        return nodes.NumpyScalars(dtypes.describe(dtype), _numbers(encoder, [np.array(group, dtype)], place))

    return encoder.split(list(map(attrgetter("dtype"), values)), of_dtype, values, place, 0)


def arrays(encoder: "Encoder", values: list[Any], place: Place) -> Node:
    real = [array for array in values if not isinstance(array, Unread)]
    if not encoder.private:
        encoder.sightings.buffers += real
    kinds = {id(array.dtype): array for array in real}
    described = {key: None if array.dtype.hasobject else pack(_describe(array)) for key, array in kinds.items()}
    views = encoder.sightings.plan.views

    def layout(array: Any) -> tuple[Any, ...]:
        if isinstance(array, Unread):
            return ("long",)
        if (dtype := described[id(array.dtype)]) is None:
            return ("objects",)
        if id(array) in views:
            return "view", dtype
        return ("long",) if array.nbytes > LONG_BYTES else ("short", dtype, array.ndim > 1 and array.flags.fnc)

    return encoder.split(list(map(layout, values)), partial(_arrays_of_layout, encoder), values, place, 0)


def long_leaf(encoder: "Encoder", value: Any, place: Place) -> Node:
    if isinstance(value, Unread):
        return value.encode(encoder, place)
    if type(value) is not np.ndarray:
        link = encoder.page.link(BlobDraft([value]), place, "text")
        return nodes.LongText("str" if type(value) is str else "bytes", link)
    fortran = value.flags.fnc
    width, significant = dtypes.word_bytes(value.dtype), dtypes.significant_bytes(value.dtype)
    link = encoder.page.link(ArrayDraft(value.T if fortran else value, width, significant), place, "array")
    return nodes.LongArray(_describe(value), fortran, list(value.shape), link)


def rows_of(rows: list[Node]) -> Node:
    return rows[0] if len(rows) == 1 else nodes.Rows(rows)


def is_plain_text(text: str) -> bool:
    try:
        return len(text.encode()) <= 4 * LONG_BYTES
    except UnicodeEncodeError:
        return False


def _any_is_long(values: list[Any], all_sized: bool) -> bool:
    size = len if all_sized else length_hint
    return sum(map(size, values)) > LONG_BYTES and max(map(size, values)) > LONG_BYTES  # A sum is the quicker.


def _long_leaves(encoder: "Encoder", values: list[Any], place: Place) -> Node:
    return rows_of([long_leaf(encoder, value, place.row(index)) for index, value in enumerate(values)])


def _scalar_kind(value: Any) -> str:
    """How a scalar is stored: plain, long, or by the converter of this name."""
    if isinstance(value, Unread) or (isinstance(value, str | bytes) and len(value) > LONG_BYTES):
        return "long"
    if isinstance(value, str):
        return "plain" if is_plain_text(value) else "python.str"
    return "python.int" if isinstance(value, int) and not -(2**63) <= value < 2**64 else "plain"


def _scalars_of_kind(encoder: "Encoder", kind: str, values: list[Any], place: Place, _: int) -> Node:
    if kind == "plain":
        return nodes.Scalars(encoder.data(values, place, "scalars"))
    if kind == "long":
        return _long_leaves(encoder, values, place)
    return encoder.converted(converter_named(kind), values, place)


def _arrays_of_layout(encoder: "Encoder", layout: tuple[Any, ...], values: list[Array], place: Place, _: int) -> Node:
    if layout[0] == "long":
        return _long_leaves(encoder, values, place)
    if layout[0] == "objects":
        return encoder.converted(converter_named("numpy.ndarray"), values, place)
    if layout[0] == "view":
        plan, layouts = encoder.sightings.plan, []
        for array in values:
            host, offset = plan.views[id(array)]
            layouts.append((encoder.entry(plan.hosts[host], place), offset, array.shape, _strides(array)))
        return nodes.Views(_describe(values[0]), encoder.data(layouts, place, "views"))
    shapes = encoder.data(list(map(attrgetter("shape"), values)), place, "shapes")
    parts = [array.T for array in values] if layout[2] else values
    return nodes.Arrays(_describe(values[0]), layout[2], shapes, _numbers(encoder, parts, place))


def _strides(view: Array) -> list[int]:
    """The stride of an axis of length one means nothing, and depends on how the view was made."""
    return [stride if length > 1 else 0 for length, stride in zip(view.shape, view.strides, strict=True)]


def _numbers(encoder: "Encoder", parts: list[Array], place: Place) -> Data:
    dtype = parts[0].dtype
    blob = BlobDraft(parts, dtypes.word_bytes(dtype), dtypes.significant_bytes(dtype))
    # Numbers compress and patch better on pages of their own.
    if sum(map(attrgetter("nbytes"), parts)) > INLINE_BYTES // 4:
        return encoder.page.link(blob, place, "numbers")
    return b"".join(blob.pieces())


def _describe(array: Array) -> Any:
    try:
        return dtypes.describe(array.dtype)
    except TypeError as error:
        raise RefusedError(f"cannot be saved because {error}; convert it with astype", array) from None
