"""Moves a DataCollector's data out into plain, growing tables, and back.

What is moved leaves a mark in the collector's attributes: None for a list of values, and for a step's records a tuple
that says which columns hold NumPy scalars. What is not plain, or may be shared, stays and is stored with the rest.
"""

from collections.abc import Callable
from operator import is_, itemgetter
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

from pagestore.engines.mesa.plain import UNCOUNTED, Plainness, are_owned, from_vector, plainness, to_vector
from pagestore.values.columns import types_in

# For each attribute: its name in the state, and how many levels of dicts lead to its lists.
_PARTS = {
    "model_vars": ("model", 1),
    "tables": ("tables", 2),
    "_agent_records": ("agents", 1),
    "_agenttype_records": ("agent_types", 2),
}

Path = tuple[Any, ...]
Mover = Callable[[Path, list[Any], int], tuple[Any, Any]]


class _Records(NamedTuple):
    """One step's records. They are immutable, so while a list holds these very rows, its columns are still these."""

    rows: list[Any]
    vectors: list[Any]
    numpy_scalars: tuple[bool, ...]


_converted: WeakKeyDictionary[Any, dict[Path, _Records]] = WeakKeyDictionary()


def move_out(collector: Any) -> tuple[dict[str, Any], dict[str, Any]]:
    """The plain data, and the attributes that remain."""
    known, current = _converted.get(collector, {}), {}

    def move_values(path: Path, holder: list[Any], holders: int) -> tuple[Any, Any]:
        found = plainness(holder, holders)
        return holder[0] if found else None, None if found >= Plainness.OWNED else holder[0]

    def move_records(path: Path, holder: list[Any], holders: int) -> tuple[Any, Any]:
        owned, rows = are_owned(holder, holders), holder[0]
        reporters = collector.agent_reporters if len(path) == 1 else collector.agenttype_reporters.get(path[1], ())
        names = ["Step", "AgentID", *reporters]
        records = known.get(path)
        if records is None or len(rows) != len(records.rows) or not all(map(is_, rows, records.rows)):
            records = _to_columns(rows)
        if records is None or not len(records.vectors) == len(names) == len(set(names)) or not _are_keys(names):
            return None, rows
        current[path] = records
        return dict(zip(names, records.vectors, strict=True)), records.numpy_scalars if owned else rows

    plain, remaining = {}, {}
    for attribute, (name, levels) in _PARTS.items():
        if attribute in vars(collector):
            move = move_records if attribute.endswith("records") else move_values
            plain[name], remaining[attribute] = _move([vars(collector)[attribute]], 1, (), levels, move)
    _converted[collector] = current
    return plain, vars(collector) | remaining


def _move(holder: list[Any], holders: int, path: Path, levels: int, move: Mover) -> tuple[Any, Any]:
    """What is plain and what remains of the one value in `holder`."""
    if levels == 0 and type(holder[0]) is list:
        return move(path, holder, holders)
    if levels == 0 or type(holder[0]) is not dict or not _are_keys(names := list(map(_name, holder[0]))):
        return None, _Kept(holder[0])
    owned, source = are_owned(holder, holders) and len(set(names)) == len(names), holder[0]
    plain, remaining = {}, {}
    for name, key in zip(names, source, strict=True):
        part, remaining[key] = _move([source[key]], 1 if owned else UNCOUNTED, (*path, key), levels - 1, move)
        if part is not None:
            plain[name] = part
    return plain, remaining if owned else _Kept(source)


class _Kept(NamedTuple):
    """Wraps what stays whole, and might otherwise be taken for marks."""

    value: Any


def _to_columns(rows: list[Any]) -> _Records | None:
    if types_in(rows) != {tuple} or len(set(map(len, rows))) != 1:
        return None
    columns = [list(map(itemgetter(index), rows)) for index in range(len(rows[0]))]
    if not columns or any(plainness(column, UNCOUNTED) is not Plainness.IMMUTABLE for column in columns):
        return None
    vectors, numpy_scalars = zip(*map(to_vector, columns), strict=True)
    return _Records(rows[:], list(vectors), numpy_scalars)


def _name(key: Any) -> Any:
    if isinstance(key, float) and key.is_integer():
        return int(key)
    return key.__name__ if isinstance(key, type) else key


def _are_keys(names: list[Any]) -> bool:
    return types_in(names) <= {str, int, float}  # Newer Mesa keeps records by time.


def move_back(collector: Any, plain: dict[str, Any]) -> None:
    for attribute, (name, _) in _PARTS.items():
        if name in plain:
            vars(collector)[attribute] = _restored(vars(collector)[attribute], plain[name])


def _restored(remaining: Any, plain: Any) -> Any:
    match remaining:
        case _Kept(value):
            return value
        case None:
            return plain
        case tuple():
            return list(zip(*map(from_vector, plain.values(), remaining), strict=True))
        case dict():
            return {key: _restored(part, plain.get(_name(key))) for key, part in remaining.items()}
    return remaining
