"""What pagestore knows of Mesa's private parts, and of how they differ between its versions."""

import copyreg
from collections.abc import Callable
from contextlib import suppress
from functools import cached_property
from itertools import count
from numbers import Integral
from operator import getitem
from pkgutil import resolve_name
from typing import Any

import mesa
from mesa.discrete_space import Cell, CellCollection, DiscreteSpace, grid, property_layer

from pagestore.errors import UnsupportedValueError, UsageError


def _classes(*names: str) -> list[Any]:
    """Those of the named classes that this Mesa has."""
    found = []
    for name in names:
        with suppress(ImportError, AttributeError):
            found.append(resolve_name(name))
    return found


Event = _classes("mesa.time:Event", "mesa.experimental.devs.eventlist:SimulationEvent")[0]
EventList = _classes("mesa.time:EventList", "mesa.experimental.devs.eventlist:EventList")[0]

# Mesa's own pickling hooks on these only work around pickle, and lose state as they do.
_PLAIN_CLASSES = (
    *(mesa.Model, mesa.Agent, mesa.DataCollector, Cell, CellCollection, DiscreteSpace, Event, EventList),
    *_classes("mesa.agent:AgentSet", "mesa.agentset:AbstractAgentSet"),
)
_MADE_WITH_A_CLASS = {"__module__", "__doc__", "__dict__", "__weakref__", "__slots__", "__slotnames__", "_abc_impl"}


def require_model(model: object) -> None:
    if not isinstance(model, mesa.Model):
        raise UsageError(f"expected a mesa.Model, not a {type(model).__name__}; save other states with run.save")
    if "_user_step" not in vars(model):
        raise UsageError(f"this {type(model).__name__} is not set up; call super().__init__() in its __init__")


def is_only_attributes(cls: type) -> bool:
    """Whether this is one of Mesa's classes, or a subclass, that is saved as its attributes whatever its hooks say."""
    if not any(base in _PLAIN_CLASSES for base in cls.__mro__):
        return False
    builds_itself = _overrides(cls, "__new__", "__reduce__", "__reduce_ex__")
    # Mesa's own pickling of a space loses state, and a subclass's methods would build on it.
    in_space = issubclass(cls, Cell | DiscreteSpace)
    if (in_space and (builds_itself or has_own_state(cls))) or (builds_itself and issubclass(cls, mesa.Model)):
        named = cls.__bases__[0] if is_cell_class(cls) else cls
        raise UnsupportedValueError(
            f"{named.__qualname__} defines how it is created or pickled, so it cannot be restored exactly; "
            "remove its __new__, __reduce__, __getstate__ and __setstate__"
        )
    return not (builds_itself or has_own_state(cls))


def has_own_state(cls: type) -> bool:
    """Whether the class's author chose what is saved. Mesa's own hooks only work around pickle, and do not count."""
    return _overrides(cls, "__getstate__", "__setstate__")


def _overrides(cls: type, *methods: str) -> bool:
    bases = [base for base in cls.__mro__[:-1] if base.__module__.partition(".")[0] != "mesa"]
    return any(method in vars(base) for base in bases for method in methods)


def cached_names(cls: type) -> set[str]:
    """Attributes that Mesa computes again when they are missing."""
    cache = getattr(cls, "neighborhood", None)
    return {"neighborhood"} if isinstance(cache, cached_property) and cache is vars(Cell)["neighborhood"] else set()


def layers_of(model: Any) -> dict[str, dict[str, Any]]:
    """The arrays of the property layers, by the model's name for the grid and by their own."""
    found = {}
    for name, value in vars(model).items():
        if isinstance(value, DiscreteSpace):
            layers = vars(value).get("_mesa_property_layers", {})
        else:
            layers = value.properties if type(value).__module__ == "mesa.space" and hasattr(value, "properties") else {}
        if layers:
            found[name] = {key: layer.data for key, layer in layers.items() if not layer.data.dtype.hasobject}
    return found


def is_cell_class(cls: type) -> bool:
    """Whether a grid made this class for its cells. It holds the grid's layers, so a loaded grid needs a new one."""
    return cls.__name__ == "GridCell" and "_mesa_properties" in vars(cls)


def class_attributes(cls: type) -> tuple[dict[str, Any], dict[str, tuple[Any, str | None]]]:
    """What has been set on a cell class: its plain attributes, and the array and docstring of each layer's accessor.

    Newer Mesa reaches a layer through closures, which cannot be saved, and are made again from those two.
    """
    attributes = {name: value for name, value in vars(cls).items() if name not in _MADE_WITH_A_CLASS}
    accessors = {}
    for name, value in attributes.copy().items():
        getter: Any = value.fget if type(value) is property else None
        if getattr(getter, "__module__", None) == property_layer.__name__ and getter.__closure__:
            accessors[name] = getter.__closure__[0].cell_contents, attributes.pop(name).__doc__
    return attributes, accessors


def set_class_attributes(cls: type, attributes: dict[str, Any], accessors: dict[str, tuple[Any, str | None]]) -> None:
    made = {name: property_layer.create_property_accessors(*parts) for name, parts in accessors.items()}
    for name, value in (attributes | made).items():
        setattr(cls, name, value)


def new_cell_class(base: type, slotted: bool) -> type:
    namespace = {"__module__": grid.__name__, "_mesa_properties": set()} | ({"__slots__": ()} if slotted else {})
    cls = type("GridCell", (base,), namespace)
    copyreg.pickle(cls, grid.pickle_gridcell)
    return cls


def next_agent_id(model: Any) -> int | None:
    """The id that the model's next agent gets, or None if the model keeps that count itself, as in newer Mesa."""
    counter = getattr(mesa.Agent, "_ids", {}).get(model)
    return None if counter is None else _peek(counter)


def next_event_id() -> int:
    return _peek(Event._ids)


def restore_ids(agent_ids: list[tuple[Any, int | None]], event_id: int) -> None:
    for model, agent_id in agent_ids:
        if agent_id is not None:
            mesa.Agent._ids[model] = count(agent_id)
    # All models share this counter, and it breaks ties between events, so it must never go back.
    Event._ids = count(max(event_id, next_event_id()))


def _peek(counter: "count[int]") -> int:
    return int(repr(counter).removeprefix("count(").removesuffix(")"))


def reseed(model: Any, seed: int) -> None:
    """Seed `model.random` and `model.rng` in place, so that the spaces and agents that share them follow.

    Args:
        model: A `mesa.Model`.
        seed: An integer of 0 or more.

    Raises:
        UsageError: Either is something else.
    """
    require_model(model)
    if isinstance(seed, bool) or not isinstance(seed, Integral) or seed < 0:
        raise UsageError(f"a seed is an integer of 0 or more, not {seed!r}")
    bits = model.rng.bit_generator
    bits.__setstate__(type(bits)(int(seed)).__getstate__())
    model.random.seed(int(seed))
    model._seed, model._rng = int(seed), bits.state


class StepHook:
    """Stands in for one method of a model, and calls back after each step, when no event is half done."""

    def __init__(self, model: Any, original: Callable[..., None], after_step: Callable[[], None]) -> None:
        self._model, self.original, self._after_step = model, original, after_step

    @staticmethod
    def install(model: Any, after_step: Callable[[], None]) -> None:
        # Where steps are themselves events, the next one is scheduled only after the model's step has returned.
        if hasattr(model, "_advance_time"):
            model._advance_time = _ClockHook(model, model._advance_time, after_step)
            if simulator := getattr(model, "_simulator", None):  # It can run one event without the model's clock.
                simulator.run_next_event = _EventHook(model, simulator.run_next_event, after_step)
        else:
            model._user_step = StepHook(model, model._user_step, after_step)

    @staticmethod
    def require_none_on(model: Any) -> None:
        if any(isinstance(value, StepHook) for value in vars(model).values()):
            raise UsageError("this model is already attached to a run; fork that run, and attach to the fork")

    def __call__(self, *args: Any, **kwargs: Any) -> None:
        self.original(*args, **kwargs)
        self._after_step()

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy of the model gets the original method, and is attached to nothing."""
        return getitem, ((self.original,), 0)


class _EventHook(StepHook):
    """For a method that runs events, of which only some are steps."""

    def __call__(self, *args: Any) -> None:
        before = self._model.steps
        self.original(*args)
        if self._model.steps != before:
            self._after_step()


class _ClockHook(_EventHook):
    """For the method that advances the model's clock. It goes from event to event, so that no step is missed."""

    def __call__(self, until: float) -> None:
        while (time := self._next_event_time()) is not None and self._model.time <= time < until:
            super().__call__(time)
        super().__call__(until)

    def _next_event_time(self) -> Any:
        events = self._model._event_list
        try:
            event = events.pop_event()
        except IndexError:
            return None
        events.add_event(event)
        return event.time
