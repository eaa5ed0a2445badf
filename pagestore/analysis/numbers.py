"""Finds the arrays and numbers of a state, whichever library they belong to, without that library."""

from collections import deque
from collections.abc import Iterator
from typing import Any

import numpy as np

from pagestore.inspect.summary import is_atom
from pagestore.values.dtypes import name_of_bits
from pagestore.values.handlers import converter_named
from pagestore.values.nodes import LONG_ITEMS
from pagestore.values.paths import Path
from pagestore.values.read.parts import Found, PartOfValue, find
from pagestore.values.read.root import StoredRoot
from pagestore.values.read.source import decoding
from pagestore.values.read.stored import Boxed, Collection, Reference, StoredArray, resolve, step_for

_MOST_ITEMS_TO_ENTER = 16  # of a list, or a dict whose keys are not names. One with more is taken for a population.
_MOST_DEPTH, _MOST_VALUES = 8, 5000


def find_numbers(root: StoredRoot, path: Path) -> Found:
    """Like `root.find`, but a tensor or another array of some library's is found as its NumPy array."""
    found = root.find(path)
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
            elif data_under_mask(value):
                paths.append(path)
            elif isinstance(value, Boxed) and value.name == "pandas.DataFrame":
                paths += [(*path, label) for label in _array_columns(value)]
            elif _is_number(value) or _is_list_of_numbers(value):
                paths.append(path)
            elif len(path) < _MOST_DEPTH and not (isinstance(stored, Reference) and stored.entry in seen):
                seen.add(stored.entry if isinstance(stored, Reference) else None)
                waiting.extend(((*path, key), part) for key, part in _parts(value))
    return paths


def _array_of(value: Any) -> StoredArray | None:
    if isinstance(value, Boxed) and value.kind == "subclass":  # A subclass of ndarray is stored with a plain copy.
        value = resolve(value.holders().get((0,)))
    elif isinstance(value, Boxed | PartOfValue):
        value = value.array
    return value if isinstance(value, StoredArray) and not value.cells.dtype.hasobject else None


def data_under_mask(value: Any) -> StoredArray | None:
    """If the node is a masked array of numbers, those numbers."""
    is_masked = isinstance(value, Boxed) and value.name == "numpy.MaskedArray"
    data = _array_of(resolve(resolve(value.state).item(0))) if is_masked else None
    return data if data and data.cells.dtype.kind in "biufc" else None


def _array_columns(frame: Boxed) -> list[Any]:
    """The labels of a pandas frame's columns that are NumPy arrays. xarray, which asks for these, needs pandas too."""
    labels = PartOfValue(frame.column, 0, converter_named("pandas.Index"), resolve(frame.state).item(2)).load()
    columns = (find(frame, (label,)) for label in labels[:LONG_ITEMS].tolist())
    return [column.path[0] for column in columns if column.is_whole and _array_of(column.node)]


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


def _parts(value: Any) -> Iterator[tuple[Any, Any]]:
    is_opened = isinstance(value, Boxed) and not is_atom(value)
    for holder in map(resolve, value.contents().values() if is_opened else [value]):
        if not isinstance(holder, Collection) or holder.cls in (set, frozenset) or holder.length > LONG_ITEMS:
            continue
        items = list(holder.items())
        if is_opened and value.kind == "namedtuple":
            yield from zip(value.fields, (item for _, item in items), strict=False)
        elif len(items) <= _MOST_ITEMS_TO_ENTER or all(type(key) is str for key, _ in items):
            yield from ((step_for(key, position), item) for position, (key, item) in enumerate(items))
