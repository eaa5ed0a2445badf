"""Finds the arrays and numbers of a state, whichever library they belong to, without that library."""

import warnings
from collections import deque
from collections.abc import Iterator
from typing import Any

import numpy as np

from pagestore.inspect.summary import is_atom
from pagestore.values.dtypes import name_of_bits
from pagestore.values.handlers import ARRAY_LIKE, converter_named
from pagestore.values.nodes import LONG_ITEMS
from pagestore.values.paths import PLAIN_COPY, Path, show_path
from pagestore.values.read.finding import Found, PartOfSubclass, PartOfValue, find
from pagestore.values.read.lazy_tree import Boxed, Collection, Reference, StoredArray, resolve, step_for
from pagestore.values.read.root import StoredRoot
from pagestore.values.read.source import decoding

_MOST_ITEMS_TO_ENTER = 16  # of a list, or a dict whose keys are not names. One with more is taken for a population.
_MOST_NAMES_TO_ENTER = 4096
_MOST_DEPTH, _MOST_VALUES = 8, 20_000
_WITH_NULLS = "cells", "IntegerArray", "FloatingArray", "BooleanArray"  # how columns of numbers with nulls are stored


def as_stored_array(found: Found) -> Found:
    """If a tensor or another library's array was found, the NumPy array of its cells. Otherwise what was found."""
    with decoding():
        array = _array_of(resolve(found.node)) if found.is_whole else None
    return found._replace(node=array) if array else found


def numeric_paths(root: StoredRoot) -> list[Path]:
    """The paths of a state's arrays, numbers and short lists of numbers, nearest the top first."""
    paths, seen = [], set()
    with decoding():
        waiting: deque[tuple[Path, Any]] = deque([((), root.peek())])
        for _ in range(_MOST_VALUES):
            if not waiting:
                break
            path, stored = waiting.popleft()
            value = resolve(stored)
            if array := _array_of(value):
                paths += [(*path, *field) for field in _fields(array.cells.dtype)]
            elif isinstance(value, Boxed) and value.name == "pandas.DataFrame":
                paths += [(*path, label) for label in _array_columns(value)]
            elif _is_number(value) or _is_list_of_numbers(value) or data_under_mask(value) or _has_nulls(value):
                paths.append(path)
            elif len(path) < _MOST_DEPTH and not (isinstance(stored, Reference) and stored.entry in seen):
                seen.add(stored.entry if isinstance(stored, Reference) else None)
                waiting.extend(((*path, key), part) for key, part in _parts(value, path))
    if waiting:
        _warn(f"the state has over {_MOST_VALUES:,} parts, so those from {show_path(waiting[0][0])} on are")
    return paths


def _array_of(value: Any) -> StoredArray | None:
    if isinstance(value, Boxed) and value.kind == "subclass":  # A subclass of ndarray is stored with a plain copy.
        value = resolve(value.holders().get(PLAIN_COPY))
    elif isinstance(value, Boxed | PartOfValue | PartOfSubclass):
        value = value.array
    return value if isinstance(value, StoredArray) and not value.cells.dtype.hasobject else None


def data_under_mask(value: Any) -> StoredArray | None:
    """If the node is a masked array of numbers, those numbers."""
    is_masked = isinstance(value, Boxed) and value.name == "numpy.MaskedArray"
    data = _array_of(resolve(resolve(value.state).item(0))) if is_masked else None
    return data if data and data.cells.dtype.kind in "biufc" else None


def dimensions_of(value: Any) -> tuple[Any, ...]:
    """If the node is one of xarray's arrays, the names of its dimensions."""
    is_named = isinstance(value, Boxed) and value.name in ("xarray.DataArray", "xarray.Variable")
    return tuple(find(value.state, (1, "dims")).load()) if is_named else ()


def _has_nulls(value: Any) -> bool:
    """Whether it is a column of pandas', polars' or Arrow's, of numbers that may be missing."""
    if not (isinstance(value, Boxed | PartOfValue) and value.name in ARRAY_LIKE):
        return False
    stored = resolve(value.values)
    if not (isinstance(stored, Collection) and stored.length > 1):
        return False
    inner = resolve(stored.item(1))
    return stored.item(0) in _WITH_NULLS or (stored.item(0) == "arrow" and bool(_array_of(inner) or _has_nulls(inner)))


def _array_columns(frame: Boxed) -> list[Any]:
    """The labels of a pandas frame's columns of numbers. xarray, which asks for these, needs pandas too."""
    labels = PartOfValue(frame.column, 0, converter_named("pandas.Index"), resolve(frame.state).item(2)).load()
    columns = [column for label in labels.tolist() if (column := find(frame, (label,))).is_whole]
    return [column.path[0] for column in columns if _array_of(column.node) or _has_nulls(column.node)]


def _fields(dtype: np.dtype[Any]) -> Iterator[Path]:
    """Records have a path for each field."""
    if dtype.names is None or name_of_bits(dtype):
        yield ()
    else:
        yield from ((name, *inner) for name in dtype.names for inner in _fields(dtype[name].base))


def _is_number(value: Any) -> bool:
    is_complex = isinstance(value, Boxed) and value.name == "python.complex"
    return is_complex or isinstance(value, int | float | np.number | np.bool_ | np.datetime64)


def _is_list_of_numbers(value: Any) -> bool:
    is_short_list = isinstance(value, Collection) and value.cls in (list, tuple) and 0 < value.length <= LONG_ITEMS
    return is_short_list and all(_is_number(item) for _, item in value.items())


def _parts(value: Any, path: Path) -> Iterator[tuple[Any, Any]]:
    is_opened = isinstance(value, Boxed) and not is_atom(value)
    for holder in map(resolve, value.contents().values() if is_opened else [value]):
        if not isinstance(holder, Collection) or holder.cls in (set, frozenset) or not holder.length:
            continue
        has_names = type(next(holder.items())[0]) is str
        if is_opened and value.kind == "namedtuple":
            yield from zip(value.fields, (item for _, item in holder.items()), strict=False)
        elif holder.length <= (_MOST_NAMES_TO_ENTER if has_names else _MOST_ITEMS_TO_ENTER):
            yield from ((step_for(key, position), item) for position, (key, item) in enumerate(holder.items()))
        elif has_names:
            _warn(f"{show_path(path)} has over {_MOST_NAMES_TO_ENTER:,} keys, so its parts are")


def _warn(what_is: str) -> None:
    warnings.warn(f"{what_is} left out of the dataset; name those that you want in paths=", stacklevel=2)
