"""The copies of a model's results that any reader can load, with no Mesa and none of the model's code."""

import zlib
from enum import Enum
from itertools import chain, count, repeat
from operator import itemgetter
from typing import Any

import numpy as np

from pagestore.values.bulk import flatten, map_distinct, types_in
from pagestore.values.copies import state_hash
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
    """Numbers of one type as an array, or other values as they are, and whether they were NumPy scalars."""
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
    """Those of a model's attributes that are plain, with members of enums by name."""
    found = {name: _readable([value]) for name, value in attributes.items()}
    return {name: values[0] for name, values in found.items() if values}


def agent_columns(agents_by_type: dict[type, Any]) -> dict[str, dict[str, Any]]:
    """By class name, a column for each plain attribute."""
    tables: dict[str, dict[str, Any]] = {}
    for title, (cls, agents) in _by_title(agents_by_type).items():
        rows = Attributes(cls).of_all(list(agents))
        columns = {name: _readable(_column(rows, name)) for name in _names_in(rows)}
        if table := {name: to_vector(column)[0] for name, column in columns.items() if column}:
            tables[title] = table
    return tables


def checksums(tables: dict[str, dict[str, Any]]) -> dict[str, dict[str, Any]]:
    """A checksum of each column, by which a load tells which of them `update` or `edit` has changed."""
    return {title: {name: _checksum(column) for name, column in table.items()} for title, table in tables.items()}


def apply_edits(model: Any, state: dict[str, Any], agents_by_type: dict[type, Any]) -> None:
    """Where a copy has been changed since it was saved, change the model to match."""
    as_saved, sums = state["as_saved"]
    for name, value in state["model"].items():
        if name not in as_saved or (value is not as_saved[name] and state_hash(value) != state_hash(as_saved[name])):
            _set(model, name, value)
    for title, (_, agents) in _by_title(agents_by_type).items():
        for name, column in state["agents"].get(title, {}).items():
            if _checksum(column) != sums.get(title, {}).get(name):
                for agent, value in zip(agents, from_vector(column, False), strict=True):
                    _set(agent, name, value)


def _set(owner: Any, name: str, value: Any) -> None:
    attributes = Attributes(type(owner))
    old: Any = attributes.of(owner).get(name)
    if isinstance(old, Enum) and value in type(old).__members__:
        value = type(old)[value]
    elif type(old) in _NUMPY_SCALARS and type(value) in _DTYPES:
        value = old.dtype.type(value)
    if old is not None or value is not None:  # None also stands for an attribute that this agent lacks.
        attributes.update(owner, {name: value})


def _checksum(column: Any) -> int | str:
    return zlib.crc32(column.tobytes()) if type(column) is np.ndarray else state_hash(column)


def _by_title(agents_by_type: dict[type, Any]) -> dict[str, tuple[type, Any]]:
    """By the name of each class, with a number after it if another class has it too."""
    found: dict[str, tuple[type, Any]] = {}
    for cls, agents in agents_by_type.items():
        candidates = chain([cls.__name__], (f"{cls.__name__} {number}" for number in count(2)))
        found[next(title for title in candidates if title not in found)] = cls, agents
    return found


def _names_in(rows: list[dict[str, Any]]) -> list[str]:
    """The names of the attributes that any of these agents has."""
    # Mostly the first agent has them all. A set shows that quickly, but its order would vary from save to save.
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
