"""Tells which values the store can hold as they are, and which containers nothing else refers to.

`holders`, throughout the package, counts the references to each value of a column that are accounted for, apart from
the column's own: one for its owner, and one for each list that the column was dealt from. A container with any more
may be shared, so it goes to the pickle, which keeps identity. Too low a count is therefore only slower.
"""

from enum import IntEnum
from sys import getrefcount
from typing import Any

import numpy as np

from pagestore.values.columns import flatten, types_in
from pagestore.values.nodes import SCALAR_TYPES

UNCOUNTED = -(1 << 30)
MAX_DEPTH = 12

_IN_ONE_LIST = max(map(getrefcount, [object()]))
_NUMPY_SCALARS = frozenset(np.dtype(code).type for code in "?bBhHiIlLqQefd")
_DTYPES: dict[type, Any] = {bool: np.bool_, int: np.int64, float: np.float64}


class Plainness(IntEnum):
    NONE = 0
    READABLE = 1  # The store can hold a copy, but a container in it may be shared.
    OWNED = 2
    IMMUTABLE = 3


def are_owned(values: list[Any], holders: int) -> bool:
    return holders >= 0 and max(map(getrefcount, values)) <= _IN_ONE_LIST + holders


def plainness(values: list[Any], holders: int, depth: int = 0) -> Plainness:
    types = types_in(values)
    others = types - SCALAR_TYPES - _NUMPY_SCALARS
    if not others:
        return Plainness.IMMUTABLE
    if depth > MAX_DEPTH or not others <= {tuple, list, dict, np.ndarray}:
        return Plainness.NONE
    found = Plainness.IMMUTABLE
    for cls in others:
        group = values if len(types) == 1 else [value for value in values if type(value) is cls]
        found = min(found, _plainness_of(cls, group, holders + (group is not values), depth + 1))
        if not found:
            break
    return found


def _plainness_of(cls: type, values: list[Any], holders: int, depth: int) -> Plainness:
    if cls is np.ndarray:  # Every array goes to the store, which keeps their identity itself.
        return Plainness.OWNED if all(map(is_plain_array, values)) else Plainness.NONE
    owned = are_owned(values, holders)
    if not owned:
        values = list(dict(zip(map(id, values), values, strict=True)).values())
    if cls is dict and plainness(flatten(values), UNCOUNTED, depth) is not Plainness.IMMUTABLE:
        return Plainness.NONE
    items = plainness(flatten(map(dict.values, values) if cls is dict else values), 1 if owned else UNCOUNTED, depth)
    return items if cls is tuple else min(items, Plainness.OWNED if owned else Plainness.READABLE)


def is_plain_array(array: Any) -> bool:
    return array.dtype.kind in "biufcmMSU"


def to_vector(values: list[Any]) -> tuple[Any, bool]:
    """Numbers of one type as an array, and anything else as it is; and whether they were NumPy's own scalars."""
    types = types_in(values)
    cls = types.pop() if len(types) == 1 else object
    if cls in _DTYPES or cls in _NUMPY_SCALARS:
        try:
            return np.fromiter(values, _DTYPES.get(cls, cls), len(values)), cls in _NUMPY_SCALARS
        except OverflowError:
            pass
    return values, False


def from_vector(vector: Any, numpy_scalars: bool) -> list[Any]:
    return list(vector) if numpy_scalars or isinstance(vector, list) else vector.tolist()
