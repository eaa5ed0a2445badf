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
from functools import cache, partial
from itertools import repeat
from types import FunctionType, ModuleType
from typing import Any, NamedTuple

import mesa
from mesa.discrete_space import Cell, DiscreteSpace

from pagestore.engines.mesa import collected, internals, plain
from pagestore.values import names
from pagestore.values.bulk import exhaust
from pagestore.values.converters.code import weakly_held
from pagestore.values.handler import Handler, itself
from pagestore.values.handlers import adapted, add_handler, omitted_from
from pagestore.values.hooks import PASSED_OVER, pickled_handler, reduce_to_attributes
from pagestore.values.instances import attribute_handler
from pagestore.values.trust import find_or_import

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
_CELL_CLASS_BY_VALUE = pickled_handler(
    type, lambda cls: (internals.new_cell_class, (cls.__bases__[0], "__slots__" in vars(cls)))
)
add_handler(_HOOK)  # A loaded model gets the original method, and is attached to nothing.


@contextmanager
def state_of(model: Any) -> Iterator[dict[str, Any]]:
    """Gives the state to save. Save it inside the `with` block, where Mesa's classes get their special treatment."""
    adapter, results = _Adapter(model), {}
    for name, value in vars(model).items():
        is_collector = isinstance(value, mesa.DataCollector) and internals.is_only_attributes(type(value))
        if is_collector and id(value) not in adapter.replaced:
            results[name], adapter.replaced[id(value)] = collected.move_out(value)
    own = model.__getstate__() if internals.has_own_state(type(model)) else _without_kept_alive(vars(model))
    attributes, agents = (
        plain.model_attributes(own) if type(own) is dict else {},
        plain.agent_columns(_agents_of(model)),
    )
    with names.naming(name=adapter.name), adapted(adapter):
        yield {
            "model": attributes,
            "agents": agents,
            "as_saved": (attributes.copy(), plain.checksums(agents)),
            "layers": internals.layers_of(model),
            "collected": results,
            "objects": model,
            "next_ids": (internals.next_agent_id(model), internals.next_event_id()),
        }


def model_of(load_state: Callable[[], Any]) -> Any:
    """Call `load_state`, and make a working model of the state that it returns."""

    @cache
    def cell_class(name: str) -> type | None:
        base = find_or_import(name.partition(" of ")[2]) if name.startswith(_CELL_CLASS) else None
        return (
            internals.new_cell_class(base, _SLOTTED in name)
            if isinstance(base, type) and issubclass(base, Cell)
            else None
        )

    held: list[Any] = []
    outside: list[tuple[Any, dict[str, Any]]] = []
    tokens = weakly_held.set(held), _loaded_outside.set(outside)
    try:
        with names.naming(find=cell_class):
            state = load_state()
    finally:
        weakly_held.reset(tokens[0])
        _loaded_outside.reset(tokens[1])
    model, (agent_id, event_id) = state["objects"], state["next_ids"]
    for owner, parts in outside:
        del vars(owner)[_OUTSIDE]
        if "cell_class" in parts and internals.is_cell_class(owner.cell_klass):
            internals.set_class_attributes(owner.cell_klass, *parts["cell_class"])
    for name, results in state["collected"].items():
        collected.move_back(vars(model)[name], results)
    inner_ids = [(owner, parts["next_id"]) for owner, parts in outside if "next_id" in parts]
    internals.restore_ids([(model, agent_id), *inner_ids], event_id)
    plain.apply_edits(model, state, _agents_of(model))
    keep_orphans_alive(model, held)
    return model


def keep_orphans_alive(model: Any, held: list[Any]) -> None:
    """Of `held`, the targets of the model's weak references, make the model hold those that it does not reach.

    Only the script that saved the model kept those alive, and without them their events would silently not run. Agents
    are left out, since one that the model does not hold has been removed.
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


class _Adapter:
    """How one save treats Mesa's classes."""

    def __init__(self, model: Any) -> None:
        self.replaced: dict[int, dict[str, Any]] = {}  # by a collector's id, attributes to save in place of its own
        self._model = model
        self._cell_classes: dict[type, int] = {}

    def name(self, cls: type) -> str | None:
        if not internals.is_cell_class(cls) or (base := names.name_of(cls.__bases__[0])) is None:
            return None
        number = self._cell_classes.setdefault(cls, len(self._cell_classes))
        return f"{_CELL_CLASS}{number}{_SLOTTED * ('__slots__' in vars(cls))} of {base}"

    def for_class(self, cls: type) -> Handler | None:
        return _CELL_CLASS_BY_VALUE if internals.is_cell_class(cls) else None

    def for_instances(self, cls: type) -> Handler | None:
        if issubclass(cls, internals.StepHook):
            return _HOOK
        if not internals.is_only_attributes(cls):
            return None
        name, cached = names.name_of(cls), internals.cached_names(cls)
        plain_handler = attribute_handler(cls, name or "", omitted_from(cls))
        handler = replace(plain_handler, fields=plain_handler.fields or PASSED_OVER)

        def to_states(values: list[Any]) -> list[Any]:
            states = plain_handler.states(values)
            if not cached:
                return list(map(self._edited, values, states))
            states = list(map(dict.copy, states)) if plain_handler.keeps_state else states
            for attribute in cached:
                exhaust(map(dict.pop, states, repeat(attribute), repeat(None)))
            return states

        if cached or issubclass(cls, mesa.Model | mesa.DataCollector | DiscreteSpace):
            handler = replace(handler, to_state=lambda it: to_states([it])[0], to_states=to_states, keeps_state=False)
        return handler if name else pickled_handler(cls, partial(reduce_to_attributes, handler.to_state))

    def _edited(self, value: Any, attributes: dict[str, Any]) -> dict[str, Any]:
        outside: dict[str, Any] = {}
        if isinstance(value, mesa.Model):
            attributes = _without_kept_alive(attributes)
            outside = {} if value is self._model else {"next_id": internals.next_agent_id(value)}
        elif internals.is_cell_class(cell_class := attributes.get("cell_klass", object)):
            outside = {"cell_class": internals.class_attributes(cell_class)}
        return attributes | self.replaced.get(id(value), {}) | ({_OUTSIDE: _Outside(value, outside)} if outside else {})


def _agents_of(model: Any) -> dict[type, Any]:
    return {cls: agents for cls, agents in model.agents_by_type.items() if not internals.has_own_state(cls)}


def _without_kept_alive(attributes: dict[str, Any]) -> dict[str, Any]:
    return {name: item for name, item in attributes.items() if name != KEPT_ALIVE}
