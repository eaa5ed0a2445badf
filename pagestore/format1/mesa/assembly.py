"""Puts a model together from its plain columns, its layout and its pickle."""

import pickle
import sys
from collections.abc import Callable
from typing import Any, NamedTuple

import msgspec

from pagestore.errors import UnsupportedValueError
from pagestore.format1.mesa.columns import ColumnDecoder, stands_alone
from pagestore.format1.mesa.layout import OCCUPANTS, ROW_BITS, WHOLE_STATE, Absent, KeptWhole, ModelLayout, ObjectTable
from pagestore.format1.mesa.pickling import ModelUnpickler
from pagestore.values.instances import Attributes

_COLLECTED = {
    "model_vars": "model",
    "tables": "tables",
    "_agent_records": "agents",
    "_agenttype_records": "agent_types",
}
_MODEL = 1 << ROW_BITS


class MesaFunctions(NamedTuple):
    """The functions of `engines.mesa` that the old layout needs too. It is a higher layer, so it passes them in."""

    from_vector: Callable[..., list[Any]]
    keep_orphans_alive: Callable[..., object]
    name_of_key: Callable[..., Any]
    new_cell_class: Callable[..., type]
    restore_ids: Callable[..., object]
    rows_of: Callable[..., Any]


def assemble(state: dict[str, Any], functions: MesaFunctions) -> Any:
    """The model that a loaded state of the old layout describes."""
    assembly = _Assembly(state, functions)
    try:
        return assembly.build()
    except (pickle.UnpicklingError, ImportError, AttributeError) as error:
        raise UnsupportedValueError(
            f"the model cannot be rebuilt: {error}; define or import the classes that it had when it was saved"
        ) from error
    finally:
        vars(assembly).clear()  # It is on a cycle, and would keep removed agents in weak sets until the next gc.


class _Assembly:
    def __init__(self, state: dict[str, Any], functions: MesaFunctions) -> None:
        self._state = state
        self._functions = functions
        self._layout = msgspec.msgpack.decode(state["layout"], type=ModelLayout)
        self._objects: dict[int, list[Any]] = {}
        self._unpickled: list[list[Any]] = []
        self._decoder = ColumnDecoder(state["arrays"], self._unpickled, self._row)

    def build(self) -> Any:
        layout, decoder = self._layout, self._decoder
        unpickler = ModelUnpickler(
            self._state["rest"],
            layout.occupant_count,
            self._early_row,
            self._state["arrays"],
            self._functions.new_cell_class,
        )
        self._objects[OCCUPANTS] = unpickler.occupants
        for _ in range(layout.pickles):
            self._unpickled += unpickler.load()
        tables = list(enumerate(layout.tables, 1))
        for number, table in tables:
            self._create(decoder.column(table.cls)[0], number)
        for occupants, agents in zip(unpickler.occupants, decoder.column(layout.occupants), strict=True):
            occupants += agents
        for number, table in tables:
            for name, node in table.columns.items():
                if not stands_alone(node):
                    _assign(self._objects[number], table, name, decoder.column(node))
            if table.home[:1] == ["collected"]:
                _move_back(self._objects[number][0], self._state["collected"][table.home[1]], self._functions)
        agent_ids = [(self._row(number), agent_id) for number, agent_id in layout.next_agent_ids]
        self._functions.restore_ids(agent_ids, layout.next_event_id)
        for number, table in reversed(tables):  # As with pickle, the model's own __setstate__ comes last.
            for value in self._objects[number] if table.own_state else ():
                _set_own_state(value)
        model = self._row(_MODEL)
        self._functions.keep_orphans_alive(model, unpickler.weakly_held + decoder.weakly_held)
        vars(unpickler).clear()
        unpickler.memo.clear()
        vars(decoder).clear()
        return model

    def _row(self, number: int) -> Any:
        table, row = divmod(number, 1 << ROW_BITS)
        return self._objects[table][row]

    def _early_row(self, cls: type, number: int) -> Any:
        self._create(cls, number >> ROW_BITS)
        return self._row(number)

    def _create(self, cls: type, number: int) -> None:
        """Make a table's objects with their plain attributes, which a hash may need while the rest is unpickled."""
        if number in self._objects:
            return
        table = self._layout.tables[number - 1]
        objects = self._objects[number] = [object.__new__(cls) for _ in range(table.size)]
        for name, numpy_scalars in table.published.items():
            if table.home == ["model"]:
                values = [self._state["model"][name]]
            else:
                values = self._functions.from_vector(self._state["agents"][table.home[1]][name], numpy_scalars)
            _assign(objects, table, name, values)
        for name, node in table.columns.items():
            if stands_alone(node):
                _assign(objects, table, name, self._decoder.column(node))


def _assign(objects: list[Any], table: ObjectTable, name: str, values: list[Any]) -> None:
    name = sys.intern(name)  # as pickle does, which keeps attribute access fast
    in_slot = not table.own_state and name in Attributes(type(objects[0])).slots
    for owner, value in zip(objects, values, strict=True):
        if value is Absent.ABSENT:
            continue
        if in_slot:
            object.__setattr__(owner, name, value)
        else:
            vars(owner)[name] = value


def _set_own_state(value: Any) -> None:
    attributes = vars(value)
    if hasattr(type(value), "__setstate__"):
        state = attributes.get(WHOLE_STATE, dict(attributes))
        attributes.clear()
        value.__setstate__(state)
    elif state := attributes.pop(WHOLE_STATE, None):
        in_dict, in_slots = state if isinstance(state, tuple) else (state, {})
        attributes.update(in_dict or {})
        for name, item in in_slots.items():
            setattr(value, name, item)


def _move_back(collector: Any, plain: dict[str, Any], functions: MesaFunctions) -> None:
    for attribute, name in _COLLECTED.items():
        if name in plain:
            vars(collector)[attribute] = _restored(vars(collector)[attribute], plain[name], functions)


def _restored(remaining: Any, plain: Any, functions: MesaFunctions) -> Any:
    """What moved out left a mark: None for a list of values, and a tuple for a step's records."""
    match remaining:
        case KeptWhole(value):
            return value
        case None:
            return plain
        case tuple():
            return functions.rows_of(plain, remaining)
        case dict():
            return {
                key: _restored(part, plain.get(functions.name_of_key(key)), functions)
                for key, part in remaining.items()
            }
    return remaining
