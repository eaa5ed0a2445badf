"""Live values of any array library as Python's lists, dicts and scalars, or as one NumPy array. A null is None."""

import datetime
from decimal import Decimal
from typing import Any

import numpy as np

from pagestore.inspect.summary import plain
from pagestore.trees.drafts import Array
from pagestore.values.copies import stored_copy
from pagestore.values.dtypes import as_numbers
from pagestore.values.paths import show_key
from pagestore.values.read.source import decoding

_PLAIN_TYPES = frozenset({type(None), bool, int, float, str})
_MOST_DEPTH = 32


def as_plain(value: Any, depth: int = 0) -> Any:
    """The value as JSON can hold it, though NaN and integer keys stay. Whatever has no such form becomes text."""
    cls = type(value)
    if cls in _PLAIN_TYPES:
        return value
    if cls.__name__ in ("NAType", "NaTType", "MaskedConstant"):
        return None
    if isinstance(value, datetime.date | datetime.time | datetime.timedelta | Decimal | complex):
        return str(value)
    if cls in (list, tuple) and _PLAIN_TYPES.issuperset(map(type, value)):
        return list(value)
    contents: Any = _contents(value) if depth < _MOST_DEPTH else None
    if type(contents) is dict:
        keys = (key if type(key) in (str, int) else show_key(key) for key in contents)
        return {key: as_plain(item, depth + 1) for key, item in zip(keys, contents.values(), strict=True)}
    if type(contents) in (list, tuple):
        return [as_plain(item, depth + 1) for item in contents]
    if isinstance(contents, np.ndarray):
        return _plain_array(contents, depth + 1)
    with decoding():
        return plain(stored_copy(value, allow_pickle=True).peek())


def as_array(value: Any) -> Array:
    """The value as one array. It is masked where there are nulls, and holds objects if no other dtype is exact."""
    contents = _contents(value)
    if isinstance(contents, np.ndarray) and not contents.dtype.hasobject:
        return contents
    if type(value) is complex:
        return np.array(value)
    try:
        if type(contents) in (list, tuple) and _are_of_one_dtype(contents):
            return np.array(contents)
        given = np.array(as_plain(value), object)
        is_null = np.equal(given, None)  # type: ignore[call-overload]
        known = np.array(given[~is_null].tolist())
    except ValueError:  # Such as lists of unequal lengths.
        return np.empty((), object)
    # NumPy turns numbers beside text into text, and rounds large integers beside floats.
    if known.ndim > 1 or known.dtype.kind not in "biuf" or not ((known == given[~is_null]) | (known != known)).all():
        return given if not _is_text(contents) else np.array(contents)
    array = np.zeros(given.shape, known.dtype)
    array[~is_null] = known
    return np.ma.MaskedArray(array, is_null) if is_null.any() else array


def _are_of_one_dtype(items: Any) -> bool:
    types = set(map(type, items))
    if types == {float} or types == {complex}:
        return True
    is_numpys = all(cls is np.ndarray or issubclass(cls, np.generic) for cls in types)
    return is_numpys and len({item.dtype for item in items}) == 1


def _is_text(items: Any) -> bool:
    return type(items) in (list, tuple) and set(map(type, items)) == {str}


def _contents(value: Any) -> Any:
    """The array, list or dict that a value holds, if it is of a library that we know."""
    library = type(value).__module__.partition(".")[0]
    if isinstance(value, np.ndarray | np.generic):
        return value if np.ma.isMaskedArray(value) else as_numbers(np.asarray(value))
    if library == "torch" and hasattr(value, "resolve_conj"):
        tensor = value.detach().cpu().to_dense().resolve_conj().resolve_neg()
        return (tensor.float() if tensor.is_floating_point() and tensor.itemsize < 4 else tensor).numpy()
    if library in ("jax", "jaxlib", "xarray") and isinstance(getattr(value, "dtype", None), np.dtype):
        return as_numbers(np.asarray(value))
    if library == "pandas" and isinstance(getattr(value, "dtype", None), np.dtype):
        return np.asarray(value)
    for method in _METHODS.get(library, ()):
        if hasattr(type(value), method):
            found = getattr(value, method)()
            return dict(found) if method == "items" else found
    return value


_METHODS = {
    "pandas": ("to_list", "tolist", "items"),
    "polars": ("to_list", "to_dict"),
    "pyarrow": ("to_pydict", "to_pylist"),
    "xarray": ("items",),
}


def _plain_array(array: Any, depth: int) -> Any:
    if array.dtype.names and not array.ndim:
        return {name: as_plain(array[name], depth) for name in array.dtype.names}
    if array.dtype.names:
        return [as_plain(record, depth) for record in array]
    kind = array.dtype.kind
    if kind in "biuU" or (kind == "f" and array.itemsize <= 8):
        return array.tolist()
    return array.astype(str).tolist() if kind in "fcmM" else as_plain(array.tolist(), depth)
