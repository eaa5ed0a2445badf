"""Takes a model apart into a state: plain columns, a layout for its other attributes, and a pickle of the rest."""

import copyreg
import io
import pickle
from dataclasses import dataclass
from enum import Enum
from functools import cache
from itertools import chain, count, repeat
from operator import attrgetter, itemgetter
from typing import Any

import mesa
import msgspec

from pagestore.engines.mesa import collected, internals
from pagestore.engines.mesa.columns import ColumnEncoder
from pagestore.engines.mesa.layout import OCCUPANTS, ROW_BITS, WHOLE_STATE, Absent, Layout, Table
from pagestore.engines.mesa.pickling import ModelPickler
from pagestore.engines.mesa.plain import UNCOUNTED, Plainness, plainness, to_vector
from pagestore.errors import UnsupportedValueError
from pagestore.values.columns import deal, number_keys, types_in

KEPT_ALIVE = "_pagestore_kept_alive"  # an attribute that loading may add to a model


@dataclass(frozen=True)
class _Group:
    """The objects of one table."""

    number: int
    cls: type
    home: list[str]
    objects: list[Any]


class _Rows:
    """Numbers each object that will be a row. Objects found later join a table that has not been written yet."""

    def __init__(self) -> None:
        self.numbers: dict[int, int] = {}
        self.groups: list[_Group] = []
        self.is_row_class: Any = cache(internals.is_row_class)
        self._open: dict[type, _Group] = {}

    def adopt(self, objects: list[Any], home: list[str] | None = None) -> None:
        new = dict(zip(map(id, objects), objects, strict=True))
        for known in new.keys() & self.numbers.keys():
            del new[known]
        objects = list(new.values())
        if len(types := types_in(objects)) > 1:
            classes, tags = number_keys(list(map(type, objects)))
            for group in deal(objects, tags, len(classes)):
                self.adopt(group)
        elif types and self.is_row_class(cls := types.pop()):
            self._add(cls, objects, home)

    def close(self, group: _Group) -> None:
        if self._open.get(group.cls) is group:
            del self._open[group.cls]

    def _add(self, cls: type, objects: list[Any], home: list[str] | None) -> None:
        group = None if home else self._open.get(cls)
        if group is None:
            group = _Group(len(self.groups) + 1, cls, home or [], [])
            self.groups.append(group)
            if not home:
                self._open[cls] = group
        self.numbers.update(zip(map(id, objects), count((group.number << ROW_BITS) + len(group.objects))))
        group.objects.extend(objects)
        if issubclass(cls, internals.ORDERED_OWNERS):
            for owner in objects:
                self.adopt(internals.members_in_order(owner))


def disassemble(model: Any) -> dict[str, Any]:
    rows = _Rows()
    encoder = ColumnEncoder(rows)
    state: dict[str, Any] = {"model": {}, "agents": {}, "collected": {}, "layers": internals.layers_of(model)}
    occupants = _adopt_known_parts(model, rows)
    occupant_column = encoder.sequences("list", occupants, UNCOUNTED)

    stream = io.BytesIO()
    pickler = ModelPickler(stream, rows, encoder.arrays, occupants)
    tables: list[Table] = []
    pickles = pickled = 0
    while len(tables) < len(rows.groups):  # Both columns and pickles can turn up more rows.
        group = rows.groups[len(tables)]
        rows.close(group)
        tables.append(_table(group, encoder, state))
        if len(tables) == len(rows.groups):
            _dump(pickler, encoder.to_pickle[pickled:])
            pickles, pickled = pickles + 1, len(encoder.to_pickle)

    models = chain.from_iterable(group.objects for group in rows.groups if issubclass(group.cls, mesa.Model))
    agent_ids = [(rows.numbers[id(each)], internals.next_agent_id(each)) for each in models]
    layout = Layout(len(occupants), occupant_column, tables, pickles, agent_ids, internals.next_event_id())
    return state | {"arrays": encoder.arrays, "layout": msgspec.msgpack.encode(layout), "rest": stream.getvalue()}


def _adopt_known_parts(model: Any, rows: _Rows) -> list[list[Any]]:
    """Number the parts that have a natural order or a place in the state. Returns the cells' lists of agents."""
    rows.adopt([model], ["model"])
    spaces = internals.spaces_of(model)
    rows.adopt(spaces)
    occupants = internals.occupant_lists([cell for space in spaces for cell in internals.members_in_order(space)])
    rows.numbers.update(zip(map(id, occupants), count(OCCUPANTS << ROW_BITS)))
    names: set[str] = set()
    for cls, agents in model.agents_by_type.items():
        candidates = chain([cls.__name__], (f"{cls.__name__} {number}" for number in count(2)))
        names.add(name := next(name for name in candidates if name not in names))
        rows.adopt(list(agents), ["agents", name])
    for name, value in vars(model).items():
        if isinstance(value, mesa.DataCollector) and not internals.has_own_state(type(value)):
            rows.adopt([value], ["collected", name])
    return occupants


def _table(group: _Group, encoder: ColumnEncoder, state: dict[str, Any]) -> Table:
    own_state = internals.has_own_state(group.cls)
    table = Table(encoder.pickled([group.cls]), len(group.objects), group.home, own_state, {}, {})
    section = group.home[0] if group.home else None
    slots = [] if own_state else slot_names(group.cls)
    if own_state:
        dicts = list(map(_own_state, group.objects))
    elif section == "collected":
        state["collected"][group.home[1]], remaining = collected.move_out(group.objects[0])
        dicts = [remaining]
    else:
        dicts = list(map(vars, group.objects)) if hasattr(group.objects[0], "__dict__") else []
    skipped = {KEPT_ALIVE, *internals.cached_names(group.cls)}
    for name in chain(slots, _names_in(dicts)):
        if name in skipped:
            continue
        if type(name) is not str:
            raise UnsupportedValueError(f"a {group.cls.__name__} has an attribute named {name!r}; name it with text")
        values = _slot_values(group.objects, name) if name in slots else _dict_values(dicts, name)
        found = plainness(values, 1) if section in ("model", "agents") else Plainness.NONE
        if found < Plainness.OWNED:
            table.columns[name] = encoder.column(values, 1)
        if section == "model" and (readable := values if found else _readable_copy(values)):
            state["model"][name], numpy_scalars = readable[0], False
        elif section == "agents" and (readable := values if found else _readable_copy(values)):
            state["agents"].setdefault(group.home[1], {})[name], numpy_scalars = to_vector(readable)
        if found >= Plainness.OWNED:
            table.published[name] = numpy_scalars
    return table


def slot_names(cls: type) -> list[str]:
    return list(copyreg._slotnames(cls))  # type: ignore[attr-defined]


def _own_state(value: Any) -> dict[str, Any]:
    state = value.__getstate__()
    return state if type(state) is dict and types_in(list(state)) <= {str} else {WHOLE_STATE: state}


def _names_in(dicts: list[dict[str, Any]]) -> list[str]:
    if not dicts:
        return []
    # The union is quicker, but only the slow way gives an order that is the same at each save.
    same = len(set().union(*dicts)) == len(dicts[0])
    return list(dicts[0] if same else dict.fromkeys(chain.from_iterable(dicts)))


def _dict_values(dicts: list[dict[str, Any]], name: str) -> list[Any]:
    try:
        return list(map(itemgetter(name), dicts))
    except KeyError:
        return list(map(dict.get, dicts, repeat(name), repeat(Absent.ABSENT)))


def _slot_values(objects: list[Any], name: str) -> list[Any]:
    try:
        return list(map(attrgetter(name), objects))
    except AttributeError:
        return list(map(getattr, objects, repeat(name), repeat(Absent.ABSENT)))


def _readable_copy(values: list[Any]) -> list[Any] | None:
    """For readers only: members of an enum by name, and None for an attribute that an agent lacks."""
    enums = {cls for cls in types_in(values) if issubclass(cls, Enum)}
    if not enums:
        return None
    copy = [None if value is Absent.ABSENT else value._name_ if type(value) in enums else value for value in values]
    return copy if plainness(copy, UNCOUNTED) else None


def _dump(pickler: ModelPickler, columns: list[list[Any]]) -> None:
    try:
        pickler.dump(columns)
    except (pickle.PicklingError, TypeError, AttributeError, ValueError, NotImplementedError, RecursionError) as error:
        raise UnsupportedValueError(
            f"a part of the model cannot be pickled: {error}; leave it out with __getstate__ on the class that holds it"
        ) from error
