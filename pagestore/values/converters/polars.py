"""Converters for polars' series, frames and dtypes. They do not need pyarrow.

A series' state is `(values, (name, dtype))`. The values are rebuilt from what the series means, so they do not depend
on its chunks, on the bytes under its nulls, or on the numbers that this process has given to categories.
"""

from functools import partial
from typing import Any

import numpy as np
import polars as pl

from pagestore.trees.drafts import Array
from pagestore.values.converters import IMMUTABLE_LEAF, add_converter, column_part, expect, table_part
from pagestore.values.handler import RefusedError
from pagestore.values.handlers import add_deriver
from pagestore.values.loans import apart

_INTEGERS = [f"{sign}Int{bits}" for sign in ("", "U") for bits in (8, 16, 32, 64)]
_AS_IN_NUMPY = {*_INTEGERS, "Float16", "Float32", "Float64", "Boolean"}
_AS_NUMBERS = {*_AS_IN_NUMPY, "Date", "Time", "Datetime", "Duration", "Enum"}
_AS_TEXT = {"Categorical", "Decimal", "Int128", "UInt128"}
_AS_ITEMS = {"String", "Binary", "Null", "Object"}
_ARGUMENTS = {"Datetime": ("time_unit", "time_zone"), "Duration": ("time_unit",), "Decimal": ("precision", "scale")}


def _dtype_state(dtype: Any) -> Any:
    """Its name, or a tuple of that and its arguments."""
    dtype = dtype() if isinstance(dtype, type) else dtype  # As in `pl.List(pl.Int8)`.
    match name := dtype.base_type().__name__:
        case "Enum":
            return name, *dtype.categories
        case "Categorical" if not dtype.categories.is_global():
            pool = dtype.categories
            return name, pool.name(), pool.namespace(), _dtype_state(pool.physical())
        case "List":
            return name, _dtype_state(dtype.inner)
        case "Map":
            return name, _dtype_state(dtype.key), _dtype_state(dtype.value)
        case "Array":
            return name, _dtype_state(dtype.inner), dtype.size
        case "Struct":
            return name, *((field.name, _dtype_state(field.dtype)) for field in dtype.fields)
    if name not in _AS_NUMBERS | _AS_TEXT | _AS_ITEMS:
        raise RefusedError(f"holds values of polars' dtype {dtype}, which cannot be saved exactly; cast them")
    return (name, *(getattr(dtype, each) for each in _ARGUMENTS[name])) if name in _ARGUMENTS else name


def _dtype(state: Any) -> Any:
    match state:
        case ("Enum", *categories):
            return pl.Enum(categories)
        case ("Categorical", name, namespace, physical):
            return pl.Categorical(pl.Categories(name, namespace, _dtype(physical)))
        case ("List", inner):
            return pl.List(_dtype(inner))
        case ("Map", key, value):
            return _dtype_class("Map")(_dtype(key), _dtype(value))
        case ("Array", inner, size):
            return pl.Array(_dtype(inner), size)
        case ("Struct", *fields):
            return pl.Struct({name: _dtype(inner) for name, inner in fields})
    name, *arguments = state if type(state) is tuple else [state]
    return _dtype_class(name)(*arguments)


def _dtype_class(name: str) -> Any:
    return expect(vars(pl)[name], type(pl.DataType))


def _as_pairs(dtype: Any) -> Any:
    return pl.List(pl.Struct({"key": dtype.key, "value": dtype.value}))


def _values_state(series: Any) -> Any:
    series = series.alias("values")  # polars takes a name such as "*" or "^a$" for a pattern.
    name = series.dtype.base_type().__name__
    if name in _AS_TEXT or name in _AS_ITEMS:
        return "items", (series.cast(pl.String) if name in _AS_TEXT else series).to_list()
    if name == "Map":
        return "pairs", _values_state(series.cast(_as_pairs(series.dtype)))
    valid = apart(series.is_not_null().to_numpy()) if series.null_count() else None
    if name in _AS_NUMBERS:
        numbers = series.to_physical()
        cells = apart((numbers if valid is None else numbers.fill_null(strategy="zero")).to_numpy())
        return cells if valid is None and name in _AS_IN_NUMPY else ("cells", cells, valid)
    rows = series.drop_nulls()
    if name == "Struct":
        return "records", len(rows), valid, list(map(_values_state, rows.struct.unnest().get_columns()))
    lists = rows.arr.to_list() if name == "Array" else rows
    lengths = lists.list.len()
    items = lists.filter(lengths > 0).explode()
    return "lists", lengths.to_numpy().astype(np.int64), valid, _values_state(items)


def _values(state: Any, dtype: Any) -> Any:
    match state:
        case np.ndarray():
            return _values(("cells", state, None), dtype)
        case ("items", list(items)):
            is_text = dtype.base_type().__name__ in _AS_TEXT
            return pl.Series(values=items, dtype=pl.String).cast(dtype) if is_text else pl.Series("", items, dtype)
        case ("pairs", pairs):
            return _values(pairs, _as_pairs(dtype)).cast(dtype)
        case ("cells", np.ndarray() as cells, valid):
            numbers = pl.Series(values=cells if valid is None else cells[expect(valid, np.ndarray)])
            rows = dtype.categories.gather(numbers).cast(dtype) if dtype == pl.Enum else numbers.cast(dtype)
        case ("records", int(length), valid, list(fields)):
            pairs = zip(fields, dtype.fields, strict=True)
            columns = {field.name: _values(values, field.dtype) for values, field in pairs}
            rows = _frame((columns, length)).to_struct()
        case ("lists", np.ndarray() as lengths, valid, items):
            rows = _lists(lengths, _values(items, dtype.inner)).cast(dtype)
        case _:
            raise ValueError("its values are of no known kind")
    return rows if valid is None else _with_nulls(rows, expect(valid, np.ndarray))


def _lists(lengths: Array, items: Any) -> Any:
    if lengths.sum() != len(items):
        raise ValueError("its lists do not add up to their items")
    owners = np.repeat(np.arange(len(lengths)), lengths)
    grouped = pl.DataFrame({"owner": owners, "items": items}).group_by("owner", maintain_order=True).agg("items")
    with_empty = grouped["items"].append(items.clear().implode())
    return with_empty.gather(np.where(lengths > 0, np.cumsum(lengths > 0) - 1, len(with_empty) - 1))


def _with_nulls(rows: Any, valid: Array) -> Any:
    places = pl.Series(values=np.maximum(np.cumsum(valid) - 1, 0)).scatter(np.flatnonzero(~valid), None)
    return rows.gather(places) if len(rows) else rows.clear(len(valid))


def _series_state(series: Any) -> tuple[Any, Any]:
    details = series.name, _dtype_state(series.dtype)  # First, since this refuses the dtypes that are not known.
    return _values_state(series), details


def _series(state: tuple[Any, Any]) -> Any:
    name, dtype = state[1]
    return _values(state[0], _dtype(dtype)).alias(name)


def _frame_state(frame: Any) -> tuple[Any, int]:
    return {column.name: column for column in frame.get_columns()}, frame.height


def _frame(state: tuple[Any, int]) -> Any:
    columns = {name: expect(column, pl.Series) for name, column in expect(state[0], dict).items()}
    return pl.DataFrame(columns) if columns or not state[1] else pl.DataFrame(height=expect(state[1], int))


def _put_column(frame: Any, key: Any, item: Any) -> None:
    if type(key) is not str:
        frame[key] = item
    elif len(column := pl.Series(key, item)) != frame.height:
        raise ValueError(f"the frame has {frame.height} rows, and the column {len(column)}")
    elif key in frame.columns:
        frame.replace_column(frame.get_column_index(key), column)
    else:
        frame.insert_column(frame.width, column)


_add = partial(add_converter, "polars")


_add(pl.Series, _series_state, _series, part=partial(column_part, "polars.Series"))
_add(pl.DataFrame, _frame_state, _frame, part=partial(table_part, "polars.DataFrame"), put=_put_column)
_add(type(pl.DataType), lambda cls: cls.__name__, _dtype_class, **IMMUTABLE_LEAF)
_DTYPE = _add(pl.DataType, _dtype_state, _dtype, **IMMUTABLE_LEAF)
add_deriver(pl.DataType, lambda *_: _DTYPE)
