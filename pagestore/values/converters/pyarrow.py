"""Converters for Arrow's arrays, tables, scalars, types and schemas.

A column's state is `(values, type)`. The values are rebuilt from what the column means, so they do not depend on its
chunks, on what it is a slice of, or on the bytes under its nulls.
"""

from functools import partial
from itertools import pairwise
from typing import Any

import numpy as np
import pyarrow as pa
from pyarrow import types

from pagestore.errors import UnsupportedValueError
from pagestore.trees.drafts import Array
from pagestore.values.converters import add_converter, column_part, expect, table_part
from pagestore.values.handler import RefusedError
from pagestore.values.handlers import add_deriver
from pagestore.values.loans import apart

_TEXTS = pa.string(), pa.large_string(), pa.string_view(), pa.binary(), pa.large_binary(), pa.binary_view()
_LIST_VIEWS = pa.ListViewType, pa.LargeListViewType
_LARGE_LISTS = pa.LargeListType, pa.LargeListViewType


def _schema_state(schema: Any) -> tuple[bytes, int]:
    """Arrow's own encoding, and how many extension types it has, since it reads an unknown one as a plain type."""
    state = schema.serialize().to_pybytes(), _extension_count(schema)
    try:
        _schema(state)
    except UnsupportedValueError:
        raise RefusedError("has an Arrow extension type that is not registered; register it with pyarrow") from None
    return state


def _schema(state: tuple[bytes, int]) -> Any:
    schema = pa.ipc.read_schema(pa.py_buffer(expect(state[0], bytes)))
    if _extension_count(schema) < state[1]:
        raise UnsupportedValueError("this state holds an Arrow extension type; register it with pyarrow before loading")
    return schema


def _extension_count(schema: Any) -> int:
    return sum(isinstance(each, pa.BaseExtensionType) for kind in schema.types for each in _types_in(kind))


def _types_in(kind: Any) -> list[Any]:
    if isinstance(kind, pa.BaseExtensionType):
        return [kind, *_types_in(kind.storage_type)]
    inner = [kind.value_type] if types.is_dictionary(kind) else [kind.field(at).type for at in range(kind.num_fields)]
    return [kind, *(each for part in inner for each in _types_in(part))]


def _type_state(kind: Any) -> Any:
    """Its name, if that is enough."""
    try:
        return str(kind) if pa.type_for_alias(str(kind)) == kind else _schema_state(pa.schema([("", kind)]))
    except ValueError:
        return _schema_state(pa.schema([("", kind)]))


def _type(state: Any) -> Any:
    return pa.type_for_alias(state) if type(state) is str else _schema(state).types[0]


def _numpy_dtype(kind: Any) -> np.dtype[Any] | None:
    """For the types whose cells mean the same to NumPy."""
    if types.is_timestamp(kind) or types.is_duration(kind):
        return np.dtype(f"{'M' if types.is_timestamp(kind) else 'm'}8[{kind.unit}]")
    letter = "f" if types.is_floating(kind) else "i" if types.is_signed_integer(kind) else "u"
    is_number = types.is_floating(kind) or types.is_integer(kind)
    return np.dtype(f"{letter}{kind.byte_width}") if is_number else np.dtype(bool) if types.is_boolean(kind) else None


def _cell_dtype(kind: Any) -> np.dtype[Any]:
    if (dtype := _numpy_dtype(kind)) is not None:
        return dtype
    return np.dtype(f"{'i' if types.is_temporal(kind) and kind.byte_width <= 8 else 'V'}{kind.byte_width}")


def _values_state(array: Any) -> Any:
    kind = array.type
    if isinstance(kind, pa.BaseExtensionType):
        return _values_state(array.storage)
    if any(types.is_union(each) or types.is_run_end_encoded(each) for each in _types_in(kind)):
        return "stream", _as_stream(array)
    if types.is_null(kind):
        return "nulls", len(array)
    if kind in _TEXTS or kind == pa.binary(0):
        return "items", array.to_numpy(zero_copy_only=False).tolist()
    if types.is_dictionary(kind):
        return "dictionary", _values_state(array.indices), _values_state(array.dictionary)
    valid = apart(array.is_valid().to_numpy(zero_copy_only=False)) if array.null_count else None
    if types.is_struct(kind):
        return "records", len(array), valid, list(map(_values_state, array.flatten()))
    if types.is_nested(kind):
        lists = array.view(pa.list_(kind.field(0))) if types.is_map(kind) else array
        lengths = lists.value_lengths().fill_null(0).to_numpy()
        return "lists", apart(lengths), valid, _values_state(lists.flatten())
    cells = _cells_of(array, valid)
    return cells if valid is None and _numpy_dtype(kind) is not None else ("cells", cells, valid)


def _cells_of(array: Any, valid: Array | None) -> Array:
    dtype = _cell_dtype(array.type)
    if not len(array):
        return np.empty(0, dtype)
    if dtype.kind == "b":
        return apart(array.fill_null(False).to_numpy(zero_copy_only=False))
    cells = np.frombuffer(array.buffers()[1], dtype, len(array), array.offset * dtype.itemsize)
    return apart(cells if valid is None else np.where(valid, cells, np.zeros((), dtype)))


def _as_stream(array: Any) -> bytes:
    """Unions and runs are rare, and are left in Arrow's own encoding."""
    batch, sink = pa.record_batch([pa.concat_arrays([array])], [""]), pa.BufferOutputStream()
    with pa.ipc.new_stream(sink, batch.schema) as writer:
        writer.write_batch(batch)
    return bytes(sink.getvalue())


def _values(state: Any, kind: Any) -> Any:
    if isinstance(kind, pa.BaseExtensionType):
        return pa.ExtensionArray.from_storage(kind, _values(state, kind.storage_type))
    match state:
        case np.ndarray():
            return _values(("cells", state, None), kind)
        case ("cells", np.ndarray() as cells, valid) if cells.dtype == _cell_dtype(kind):
            data = _bits(cells) if cells.dtype.kind == "b" else _buffer(cells)
            return pa.Array.from_buffers(kind, len(cells), [_bits(valid), data])
        case ("items", list(items)):
            return pa.array(items, kind)
        case ("nulls", int(length)) if types.is_null(kind):
            return pa.Array.from_buffers(kind, length, [None], length)
        case ("dictionary", indices, dictionary):
            parts = _values(indices, kind.index_type), _values(dictionary, kind.value_type)
            return pa.DictionaryArray.from_arrays(*parts, ordered=kind.ordered)
        case ("records", int(length), valid, list(fields)):
            children = [_values(values, field.type) for values, field in zip(fields, kind, strict=True)]
            return pa.Array.from_buffers(kind, length, [_bits(valid)], children=children)
        case ("lists", np.ndarray() as lengths, valid, items):
            return _lists(kind, lengths, valid, _values(items, kind.field(0).type))
        case ("stream", bytes(stream)):
            return pa.ipc.open_stream(stream).read_next_batch().column(0)
    raise ValueError("its values are of no known kind")


def _lists(kind: Any, lengths: Array, valid: Array | None, items: Any) -> Any:
    if types.is_fixed_size_list(kind):
        return _lists_of_one_length(kind, len(lengths), valid, items)
    offsets = np.zeros(len(lengths) + 1, np.int64 if isinstance(kind, _LARGE_LISTS) else np.int32)
    np.cumsum(lengths, out=offsets[1:])
    buffers = [offsets[:-1], np.diff(offsets)] if isinstance(kind, _LIST_VIEWS) else [offsets]
    return pa.Array.from_buffers(kind, len(lengths), [_bits(valid), *map(_buffer, buffers)], children=[items])


def _lists_of_one_length(kind: Any, length: int, valid: Array | None, items: Any) -> Any:
    """A null takes up as many items as a list does, and those were not stored."""
    if valid is not None:
        pieces, start = [], 0
        for low, high in pairwise([0, *(np.flatnonzero(np.diff(valid)) + 1).tolist(), length]):
            size = (high - low) * kind.list_size
            pieces.append(items.slice(start, size) if valid[low] else pa.nulls(size, items.type))
            start += size if valid[low] else 0
        items = pa.concat_arrays(pieces)
    return pa.Array.from_buffers(kind, length, [_bits(valid)], children=[items])


def _buffer(array: Array) -> Any:
    return pa.py_buffer(np.ascontiguousarray(array).view(np.uint8))


def _bits(flags: Array | None) -> Any:
    return None if flags is None else _buffer(np.packbits(expect(flags, np.ndarray), bitorder="little"))


def _array_state(array: Any) -> tuple[Any, Any]:
    if not array.is_cpu:
        raise RefusedError("is Arrow data on a device; copy it to the CPU")
    return _values_state(array), _type_state(array.type)


def _array(state: tuple[Any, Any]) -> Any:
    array = _values(state[0], _type(state[1]))
    array.validate(full=True)  # Arrow's kernels trust offsets and indices.
    return array


def _chunked_state(column: Any) -> tuple[Any, Any]:
    try:
        chunks = column.chunks or [pa.nulls(0, column.type)]
        return _array_state(chunks[0] if len(chunks) == 1 else pa.concat_arrays(chunks))
    except (pa.ArrowInvalid, pa.ArrowCapacityError, pa.ArrowNotImplementedError):  # No one array can hold them.
        return ("chunks", list(map(_values_state, column.chunks))), _type_state(column.type)


def _chunked(state: tuple[Any, Any]) -> Any:
    match state:
        case (("chunks", list(chunks)), kind):
            return pa.chunked_array([_array((values, kind)) for values in chunks], _type(kind))
    return pa.chunked_array([_array(state)])


def _table_state(table: Any) -> tuple[Any, ...]:
    """The columns are a list if two have one name."""
    columns = dict(zip(table.schema.names, table.columns, strict=True))
    return columns if len(columns) == table.num_columns else table.columns, _schema_state(table.schema), len(table)


def _table(cls: Any, state: tuple[Any, ...]) -> Any:
    columns, schema = list(state[0].values()) if type(state[0]) is dict else expect(state[0], list), _schema(state[1])
    if not columns:
        rows = pa.Array.from_buffers(pa.struct([]), expect(state[2], int), [None], children=[])
        batch = pa.RecordBatch.from_struct_array(rows).replace_schema_metadata(schema.metadata)
        return batch if cls is pa.RecordBatch else pa.Table.from_batches([batch])
    return cls.from_arrays(columns, schema=schema)


def _add(cls: type, to_state: Any, from_state: Any, **options: Any) -> None:
    handler = add_converter("pyarrow", cls, to_state, from_state, **options)
    add_deriver(cls, lambda *_: handler)  # Each type has a subclass of its own.


_VALUE = {"mutable": False, "leaf": True}
_add(pa.Array, _array_state, _array, part=partial(column_part, "pyarrow.Array"))
_add(pa.ChunkedArray, _chunked_state, _chunked, part=partial(column_part, "pyarrow.ChunkedArray"))
for _cls in (pa.Table, pa.RecordBatch):
    _add(_cls, _table_state, partial(_table, _cls), part=partial(table_part, f"pyarrow.{_cls.__name__}"))
_add(pa.Scalar, lambda value: _array_state(pa.repeat(value, 1)), lambda state: _array(state)[0], mutable=False)
_add(pa.DataType, _type_state, _type, **_VALUE)
_add(pa.Schema, _schema_state, _schema, **_VALUE)
_add(pa.Field, lambda field: _schema_state(pa.schema([field])), lambda state: _schema(state).field(0), **_VALUE)
