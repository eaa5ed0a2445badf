"""Converters for SciPy's sparse matrices and arrays, which keep their format, their order and their index types."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
from scipy import sparse

from pagestore.values.converters import add_converter, expect
from pagestore.values.instances import refuse_attributes

_COMPRESSED = ("data", "indices", "indptr")
_FIELDS = {
    "csr": _COMPRESSED,
    "csc": _COMPRESSED,
    "bsr": _COMPRESSED,
    "coo": ("data", "coords"),
    "dia": ("data", "offsets"),
}
_OWN_ATTRIBUTES = {*_COMPRESSED, "coords", "offsets", "rows", "dtype", "maxprint", "has_canonical_format"}


def _state(matrix: Any) -> tuple[Any, ...]:
    refuse_attributes(matrix, own=lambda name: name in _OWN_ATTRIBUTES or name.startswith("_"))
    shape = tuple(map(int, matrix.shape))
    if matrix.format in _FIELDS:
        return shape, *(getattr(matrix, name) for name in _FIELDS[matrix.format])
    if matrix.format == "dok":
        keys = np.array(list(matrix.keys()), np.int64).reshape(-1, len(shape))
        return shape, np.array(list(matrix.values()), matrix.dtype), keys
    return shape, matrix.dtype, list(map(list, matrix.rows)), list(map(list, matrix.data))


def _from_arrays(cls: Any, fields: tuple[str, ...], state: tuple[Any, ...]) -> Any:
    shape, *parts = state
    for part in parts:
        for array in part if type(part) is tuple else [part]:
            expect(array, np.ndarray)
    matrix = cls(tuple(parts), shape=shape)
    if fields is _COMPRESSED:
        matrix.check_format(full_check=True)  # SciPy's compiled routines trust the indices.
    # The constructor may have narrowed, trimmed or copied them.
    for name, part in zip(fields, parts, strict=True):
        setattr(matrix, name, part)
    return matrix


def _from_keys(cls: Any, state: tuple[Any, ...]) -> Any:
    shape, values, keys = state
    if not ((expect(keys, np.ndarray) >= 0) & (keys < shape)).all():
        raise ValueError("an index is out of range")
    matrix = cls(shape, dtype=values.dtype)
    # Assigning items would drop explicit zeros.
    matrix._dict.update(zip(map(tuple, keys.tolist()) if len(shape) > 1 else keys[:, 0].tolist(), values, strict=True))
    return matrix


def _from_rows(cls: Any, state: tuple[Any, ...]) -> Any:
    shape, dtype, rows, data = state
    if len(expect(rows, list)) != shape[0]:
        raise ValueError("the rows do not match the shape")
    matrix = cls(shape, dtype=dtype)
    for number, (columns, values) in enumerate(zip(rows, data, strict=True)):
        if len(expect(columns, list)) != len(expect(values, list)) or not all(0 <= at < shape[1] for at in columns):
            raise ValueError("an index is out of range")
        matrix.rows[number], matrix.data[number] = columns, values
    return matrix


def _builder(form: str, cls: type) -> Callable[[Any], Any]:
    if form in _FIELDS:
        return partial(_from_arrays, cls, _FIELDS[form])
    return partial(_from_keys if form == "dok" else _from_rows, cls)


for _form in (*_FIELDS, "dok", "lil"):
    for _name in (f"{_form}_matrix", f"{_form}_array"):
        _cls = getattr(sparse, _name)
        add_converter("scipy", _cls, _state, _builder(_form, _cls), name=_name)
