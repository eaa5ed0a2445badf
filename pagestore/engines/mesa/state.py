"""A model as a state: the model itself, saved like any graph of objects, and plain copies of its results beside it.

Mesa's own pickling hooks lose state, so its objects are saved as their attributes. The rest of this module is for what
Mesa keeps outside its objects: a class for each grid's cells, and the counters that give out ids.
"""

import gc
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import replace
from functools import cache
from types import FunctionType, ModuleType
from typing import Any, NamedTuple

import mesa

from pagestore.checkpoint import Checkpoint
from pagestore.engines.mesa import collected, internals, plain
from pagestore.values import names
from pagestore.values.converters.code import weakly_held
from pagestore.values.handler import Handler, itself
from pagestore.values.handlers import adapted, add_handler, omitted_from
from pagestore.values.instances import attribute_handler

KEPT_ALIVE = "_pagestore_kept_alive"  # an attribute that loading may add to a model
_OUTSIDE = "_pagestore_outside"  # one that exists only in the stored form
_CELL_CLASS, _SLOTTED = "mesa:GridCell ", " with slots"

_loaded_outside: ContextVar[list[tuple[Any, dict[str, Any]]]] = ContextVar("loaded_outside")


class _Outside(NamedTuple):
    """What Mesa keeps outside a grid, or a model that is inside another. A load collects these, to put them back."""

    owner: Any
    parts: dict[str, Any]


_PASSING: dict[str, Any] = {"mutable": False, "passive": True, "repeatable": True}
add_handler(
    Handler(
        "converted", "mesa.outside", _Outside, tuple, lambda state: _loaded_outside.get([]).append(state), **_PASSING
    )
)
_HOOK = Handler("converted", "mesa.hook", internals.StepHook, lambda hook: hook.original, itself, **_PASSING)
add_handler(_HOOK)  # A loaded model gets the original method, and is attached to nothing.


@contextmanager
def state_of(model: Any) -> Iterator[dict[str, Any]]:
    """The state to save, within the `with` block."""
    results, replaced = {}, {}
    for name, value in vars(model).items():
        if (
            isinstance(value, mesa.DataCollector)
            and internals.is_only_attributes(type(value))
            and id(value) not in replaced
        ):
            results[name], replaced[id(value)] = collected.move_out(value)
    cell_classes: list[type] = []
    state = {
        "model": plain.model_attributes({name: value for name, value in vars(model).items() if name != KEPT_ALIVE}),
        "agents": plain.agent_columns(
            {cls: agents for cls, agents in model.agents_by_type.items() if not internals.has_own_state(cls)}
        ),
        "layers": internals.layers_of(model),
        "collected": results,
        "objects": model,
        "next_ids": (internals.next_agent_id(model), internals.next_event_id()),
    }
    if internals.has_own_state(type(model)):
        own = model.__getstate__()
        state["model"] = plain.model_attributes(own) if type(own) is dict else {}

    def edit(value: Any, attributes: dict[str, Any]) -> dict[str, Any]:
        outside: dict[str, Any] = {}
        if isinstance(value, mesa.Model):
            attributes = {name: item for name, item in attributes.items() if name != KEPT_ALIVE}
            outside = {} if value is model else {"next_id": internals.next_agent_id(value)}
        elif internals.is_cell_class(cell_class := attributes.get("cell_klass", object)):
            outside = {"cell_class": internals.class_attributes(cell_class)}
        return attributes | replaced.get(id(value), {}) | ({_OUTSIDE: _Outside(value, outside)} if outside else {})

    def name_cell_class(cls: type) -> str | None:
        if not internals.is_cell_class(cls) or (base := names.name_of(cls.__bases__[0])) is None:
            return None
        cell_classes.extend([cls] * (cls not in cell_classes))
        return f"{_CELL_CLASS}{cell_classes.index(cls)}{_SLOTTED * ('__slots__' in vars(cls))} of {base}"

    with names.naming(name=name_cell_class), adapted(lambda cls: _handler(cls, edit)):
        yield state


def model_of(checkpoint: Checkpoint, allow_pickle: bool) -> Any:
    @cache
    def cell_class(name: str) -> type | None:
        base = names.find_or_import(name.partition(" of ")[2]) if name.startswith(_CELL_CLASS) else None
        return internals.new_cell_class(base, _SLOTTED in name) if isinstance(base, type) and issubclass(base, internals.Cell) else None

    held: list[Any] = []
    outside: list[tuple[Any, dict[str, Any]]] = []
    tokens = weakly_held.set(held), _loaded_outside.set(outside)
    try:
        with names.naming(find=cell_class):
            state = checkpoint.load(allow_pickle=allow_pickle)
    finally:
        weakly_held.reset(tokens[0])
        _loaded_outside.reset(tokens[1])
    model, (agent_id, event_id) = state["objects"], state["next_ids"]
    for owner, parts in outside:
        del vars(owner)[_OUTSIDE]
        for name, value in parts.get("cell_class", {}).items():
            if internals.is_cell_class(owner.cell_klass):
                setattr(owner.cell_klass, name, value)
    for name, results in state["collected"].items():
        collected.move_back(vars(model)[name], results)
    inner_ids = [(owner, parts["next_id"]) for owner, parts in outside if "next_id" in parts]
    internals.restore_ids([(model, agent_id), *inner_ids], event_id)
    keep_orphans_alive(model, held)
    return model


def keep_orphans_alive(model: Any, held: list[Any]) -> None:
    """Without the targets of weak references that only the saving script kept alive, events would silently not run.

    A removed agent is not among them: it was on its way out.
    """
    is_named = [type(value) is FunctionType and names.name_of(value) is not None for value in held]
    sought = {
        id(value): value
        for value, named in zip(held, is_named, strict=True)
        if not (named or isinstance(value, mesa.Agent | type))
    }
    seen, level = {id(model)}, [model]
    while level and not sought.keys() <= seen:
        passable = [value for value in level if not isinstance(value, type | ModuleType | FunctionType | weakref.ref)]
        found = {id(value): value for value in gc.get_referents(*passable) if id(value) not in seen}
        seen.update(found)
        level = list(found.values())
    if orphans := [value for key, value in sought.items() if key not in seen]:
        vars(model)[KEPT_ALIVE] = orphans


def _handler(cls: type, edit: Callable[[Any, dict[str, Any]], dict[str, Any]]) -> Handler | None:
    if issubclass(cls, internals.StepHook):
        return _HOOK
    if not internals.is_only_attributes(cls) or (name := names.name_of(cls)) is None:
        return None
    handler, cached = attribute_handler(cls, name, omitted_from(cls)), internals.cached_names(cls)

    def to_states(values: list[Any]) -> list[Any]:
        states = handler.states(values)
        if not cached:
            return list(map(edit, values, states))
        states = list(map(dict.copy, states)) if handler.keeps_state else states
        for attribute in cached:
            for state in states:
                state.pop(attribute, None)
        return states

    if not (cached or issubclass(cls, mesa.Model | mesa.DataCollector | internals.DiscreteSpace)):
        return handler
    return replace(handler, to_state=lambda value: to_states([value])[0], to_states=to_states, keeps_state=False)
