"""The values at some paths over a run as plain data, and as the columns of a table. It needs none of their classes."""

from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any

import numpy as np

from pagestore.analysis.numbers import find_numbers
from pagestore.checkpoint import Checkpoint
from pagestore.inspect.summary import plain
from pagestore.series import MISSING, read_series
from pagestore.values.copies import stored_copy
from pagestore.values.dtypes import as_numbers
from pagestore.values.paths import Path, show_key
from pagestore.values.read.root import StoredRoot
from pagestore.values.read.source import decoding

_PLAIN_TYPES = frozenset({type(None), bool, int, float, str})


def plain_series(checkpoints: Sequence[Checkpoint], paths: Sequence[Path]) -> Iterator[tuple[Checkpoint, list[Any]]]:
    """Each checkpoint with its value at each path, as lists, dicts and scalars, or as `MISSING`."""
    for checkpoint, values in read_series(checkpoints, [partial(_look, path) for path in paths]):
        yield checkpoint, [value if value is MISSING else _plain(value) for value in values]


def cells_of(name: str, value: Any) -> Iterator[tuple[str, Any]]:
    """Each scalar in a plain value, with the title of its column."""
    if type(value) is dict:
        for key, item in value.items():
            yield from cells_of(f"{name}.{key}" if str(key).isidentifier() else f"{name}[{show_key(key)}]", item)
    elif type(value) is list:
        for index, item in enumerate(value):
            yield from cells_of(f"{name}[{index}]", item)
    else:
        yield name, value


def _look(path: Path, root: StoredRoot) -> Any:
    found = find_numbers(root, path)
    if found.is_selection or found.array or not found.is_whole:
        return found
    with decoding():
        return plain(found.node)


def _plain(value: Any) -> Any:
    if type(value) in _PLAIN_TYPES:
        return value
    if type(value) in (list, tuple):
        return list(value) if _PLAIN_TYPES.issuperset(map(type, value)) else list(map(_plain, value))
    if type(value) is dict:
        return {key if type(key) in (str, int) else show_key(key): _plain(item) for key, item in value.items()}
    if isinstance(value, np.ndarray | np.generic):
        return _plain_array(value if isinstance(value, np.ma.MaskedArray) else as_numbers(np.asarray(value)))
    for method in "to_pylist", "tolist", "to_list":  # Arrow's; those of pandas, PyTorch and JAX; polars'.
        if hasattr(type(value), "__array__") and hasattr(type(value), method):
            return _plain(getattr(value, method)())
    with decoding():
        return plain(stored_copy(value, allow_pickle=True).peek())


def _plain_array(array: Any) -> Any:
    kind = array.dtype.kind
    if array.dtype.names and not array.ndim:
        return {name: _plain(array[name]) for name in array.dtype.names}
    if array.dtype.names:
        return list(map(_plain, array))
    if kind in "biuU" or (kind == "f" and array.itemsize <= 8):
        return array.tolist()
    return array.astype(str).tolist() if kind in "fcmM" else _plain(array.tolist())
