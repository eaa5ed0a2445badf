"""The copies of a model's results that any reader can load, with no Mesa and none of the model's code."""

from enum import Enum
from itertools import chain, count, repeat
from operator import itemgetter
from typing import Any

import numpy as np

from pagestore.values.bulk import flatten, map_distinct, types_in
from pagestore.values.instances import Attributes
from pagestore.values.nodes import SCALAR_TYPES

_MAX_DEPTH = 12
_NUMPY_SCALARS = frozenset(np.dtype(code).type for code in "?bBhHiIlLqQefd")
_DTYPES: dict[type, Any] = {bool: np.bool_, int: np.int64, float: np.float64}


def is_plain(values: list[Any], *, immutable: bool = False, depth: int = 0) -> bool:
    """Whether they are None, numbers, text, bytes, arrays of those, or tuples, lists and dicts of the same."""
    types = types_in(values)
    others = types - SCALAR_TYPES - _NUMPY_SCALARS
    if others and (depth > _MAX_DEPTH or not others <= ({tuple} if immutable else {tuple, list, dict, np.ndarray})):
        return False
    for cls in others:
        group: list[Any] = values if len(types) == 1 else [value for value in values if type(value) is cls]
        if cls is np.ndarray:
            if any(array.dtype.kind not in "biufcmMSU" for array in group):
                return False
            continue
        if depth > 1:  # Each once, or a cycle would multiply them.
            group = list(dict(zip(map(id, group), group, strict=True)).values())
        parts = flatten(map(dict.values, group), flatten(group)) if cls is dict else flatten(group)
        if not is_plain(parts, immutable=immutable, depth=depth + 1):
            return False
    return True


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


def model_attributes(attributes: dict[str, Any]) -> dict[str, Any]:
    found = {name: _readable([value]) for name, value in attributes.items()}
    return {name: values[0] for name, values in found.items() if values}


def agent_columns(agents_by_type: dict[type, Any]) -> dict[str, dict[str, Any]]:
    """By class name, a column for each plain attribute."""
    tables: dict[str, dict[str, Any]] = {}
    for cls, agents in agents_by_type.items():
        candidates = chain([cls.__name__], (f"{cls.__name__} {number}" for number in count(2)))
        rows = Attributes(cls).of_all(list(agents))
        columns = {name: _readable(_column(rows, name)) for name in _names_in(rows)}
        if table := {name: to_vector(column)[0] for name, column in columns.items() if column}:
            tables[next(name for name in candidates if name not in tables)] = table
    return tables


def _names_in(rows: list[dict[str, Any]]) -> list[str]:
    # The union is quicker, but only the slow way gives an order that is the same at each save.
    same = not rows or len(set().union(*rows)) == len(rows[0])
    return list(rows[0] if rows and same else dict.fromkeys(flatten(rows)))


def _column(rows: list[dict[str, Any]], name: str) -> list[Any]:
    first = rows[0].get(name)
    if not isinstance(first, Enum) and not is_plain([first]):
        return []
    try:
        return list(map(itemgetter(name), rows))
    except KeyError:
        return list(map(dict.get, rows, repeat(name)))


def _readable(values: list[Any]) -> list[Any] | None:
    """The values with members of an enum by name, if that makes them plain."""
    if any(issubclass(cls, Enum) for cls in types_in(values)):
        values = map_distinct(lambda value: value._name_ if isinstance(value, Enum) else value, values)
    return values if is_plain(values) else None
