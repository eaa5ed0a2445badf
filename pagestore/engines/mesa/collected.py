"""Keeps a DataCollector's agent records as columns, each step's encoded once, and turns them back into rows.

In the saved collector, a step's list of rows is replaced by a tuple that says which of its columns held NumPy scalars.
The list stays as it is if its rows are not plain, or if some other object refers to it too, which its count of
references shows.
"""

from operator import itemgetter
from sys import getrefcount
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

from pagestore.engines.mesa.plain import from_vector, is_plain, to_vector
from pagestore.values.addresses import same_objects
from pagestore.values.bulk import types_in
from pagestore.values.write.placeholders import Sealed

# For each attribute that holds records, its name in the state. The second has a dict by class at each step.
_RECORDS = {"_agent_records": "agents", "_agenttype_records": "agent_types"}
# The count of references to a list that only one dict holds, as `move_out` takes it.
_ONLY_ITS_OWNER = max(map(getrefcount, {0: []}.values()))


class _Records(NamedTuple):
    """One step's records as columns. Rows are immutable, so the columns hold while the list has these very rows."""

    rows: list[Any]
    names: list[str]
    columns: Sealed
    numpy_scalars: tuple[bool, ...]  # for each column


_converted: WeakKeyDictionary[Any, dict[tuple[Any, ...], _Records]] = WeakKeyDictionary()


def move_out(collector: Any) -> tuple[dict[str, Any], dict[str, Any]]:
    """The collector's plain data, and the attributes to save in place of those that it has moved out of."""
    known, current = _converted.get(collector, {}), {}

    def move(records: dict[Any, Any], path: tuple[Any, ...], levels: int, owned: bool) -> tuple[Any, Any]:
        plain, remaining = {}, dict.fromkeys(records)
        counts = list(map(getrefcount, records.values()))
        for (key, rows), references in zip(records.items(), counts, strict=True):
            remaining[key], is_owned = rows, owned and references <= _ONLY_ITS_OWNER
            # The key is a step, a class's name or, in newer Mesa, a time.
            if type(name := name_of_key(key)) not in (str, int, float) or name in plain:
                continue
            if levels > 1 and type(rows) is dict:
                plain[name], remaining[key] = move(rows, (*path, key), levels - 1, is_owned)
            elif levels == 1 and type(rows) is list:
                reporters = collector.agenttype_reporters.get(key, ()) if path else collector.agent_reporters
                if found := _as_columns(rows, ["Step", "AgentID", *reporters], known.get((*path, key))):
                    current[*path, key], plain[name] = found, found.columns
                    remaining[key] = found.numpy_scalars if is_owned else rows
        return plain, remaining if owned else records

    attributes, replaced = vars(collector), {}
    plain = {
        "model": _plain_lists(attributes.get("model_vars")),
        "tables": {
            name: _plain_lists(table) for name, table in attributes.get("tables", {}).items() if type(name) is str
        },
    }
    for levels, (attribute, name) in enumerate(_RECORDS.items(), 1):
        if type(attributes.get(attribute)) is dict:
            owned = max(map(getrefcount, map(attributes.get, [attribute]))) <= _ONLY_ITS_OWNER
            plain[name], replaced[attribute] = move(attributes[attribute], (), levels, owned)
    _converted[collector] = current
    return plain, replaced


def move_back(collector: Any, plain: dict[str, Any]) -> None:
    """Give a loaded collector its rows again, from the plain data that `move_out` returned."""
    for attribute, name in _RECORDS.items():
        if name in plain:
            _restore(vars(collector)[attribute], plain[name])


def rows_of(columns: dict[str, Any], numpy_scalars: tuple[bool, ...]) -> list[tuple[Any, ...]]:
    return list(zip(*map(from_vector, columns.values(), numpy_scalars), strict=True))


def _restore(remaining: dict[Any, Any], plain: dict[Any, Any]) -> None:
    for key, part in remaining.items():
        if type(part) is tuple and name_of_key(key) in plain:
            remaining[key] = rows_of(plain[name_of_key(key)], part)
        elif type(part) is dict and name_of_key(key) in plain:
            _restore(part, plain[name_of_key(key)])


def _plain_lists(lists: Any) -> dict[str, list[Any]]:
    """The state holds these very lists twice, and so stores them once."""
    items = lists.items() if isinstance(lists, dict) else ()
    return {name: values for name, values in items if type(name) is str and type(values) is list and is_plain(values)}


def _as_columns(rows: list[Any], names: list[Any], known: _Records | None) -> _Records | None:
    """None unless the rows are tuples of plain, immutable values. `known` is what the last save made of them."""
    if known and known.names == names and len(rows) == len(known.rows) and same_objects(known.rows, rows):
        return known
    if types_in(rows) != {tuple} or set(map(len, rows)) != {len(set(names))} or not is_plain(names, immutable=True):
        return None
    columns = [list(map(itemgetter(index), rows)) for index in range(len(rows[0]))]
    if len(columns) != len(names) or not all(is_plain(column, immutable=True) for column in columns):
        return None
    vectors, numpy_scalars = zip(*map(to_vector, columns), strict=True)
    return _Records(rows[:], names, Sealed(dict(zip(names, vectors, strict=True))), numpy_scalars)


def name_of_key(key: Any) -> Any:
    """The key under which the plain data has these records: a step or a time, or the name of a class of agents."""
    if isinstance(key, float) and key.is_integer():
        return int(key)
    return key.__name__ if isinstance(key, type) else key
