"""Chooses the handler for each live value: one from the table of types, or else one derived from the value's class."""

import enum
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from functools import cached_property, partial
from itertools import repeat
from operator import attrgetter
from types import BuiltinFunctionType, FunctionType, ModuleType
from typing import Any

import numpy as np

from pagestore.values import dtypes, hooks, instances, names, stand_ins
from pagestore.values.bulk import Tags, as_list, deal, gather, map_distinct, merge_groups, number_keys, number_types
from pagestore.values.handler import Handler, RefusedError
from pagestore.values.handlers import (
    SCALAR,
    Placeholder,
    added_handler,
    converter_named,
    current_adapter,
    derived_by_library,
    handlers_by_class,
    import_converters,
    omitted_from,
)
from pagestore.values.trust import FULL_TRUST


@dataclass
class Classifier:
    """Gives handlers and states for the values of one save, and remembers both until it is closed.

    Classes can change between saves, so each save has a classifier of its own.
    """

    allow_pickle: bool = False

    def __post_init__(self) -> None:
        self._derived: dict[type, Handler] = {}
        self._chosen: dict[int, tuple[Any, Handler]] = {}  # for classes and functions, by id
        self._by_value: dict[type, Handler] = {}
        # By the value's id and how often it was met before. The value is kept, so that its id stays its own.
        self._states: dict[tuple[int, int], tuple[Any, Any]] = {}
        self._uses: dict[int, int] = {}
        self._common: dict[Any, Any] = {}

    def close(self) -> None:
        """Let go of the state's objects now. The classifier is on a cycle, so it would keep them until the next gc."""
        vars(self).clear()

    def fresh(self) -> "Classifier":
        """Another classifier with the same settings, which remembers nothing."""
        return Classifier(self.allow_pickle)

    def of(self, value: Any) -> Handler:
        handler = self.for_class(type(value))
        return handler.choose(value) if handler.choose else handler

    def for_class(self, cls: type) -> Handler:
        """The handler for a class. If that has a `choose`, each value may need another."""
        return handlers_by_class.get(cls) or self._derived.get(cls) or self._derived.setdefault(cls, self._derive(cls))

    def number(self, values: list[Any], typed: tuple[list[type], Tags] | None = None) -> tuple[list[Handler], Tags]:
        """The distinct handlers, and each value's place among them. `typed` is `number_types(values)`, if known."""
        types, tags = typed or number_types(values)
        if len(values) == 1:
            return [self.of(values[0])], tags
        handlers = list(map(self.for_class, types))
        for tag, handler in enumerate(handlers):
            if handler.choose:
                group = deal(values, tags, len(types), [each == tag for each in range(len(types))])[tag]
                chosen = set(_choices(handler.choose, group))
                if len(chosen) > 1:
                    return self._number_apart(values, types, tags)
                handlers[tag] = chosen.pop()
        return merge_groups(handlers, tags) if len(handlers) > 1 else (handlers, tags)

    def _number_apart(self, values: list[Any], types: list[type], tags: Tags) -> tuple[list[Handler], Tags]:
        """For values of which some of one type need different handlers."""
        groups = [
            map(handler.choose, group) if handler.choose else repeat(handler)
            for handler, group in zip(map(self.for_class, types), deal(values, tags, len(types)), strict=True)
        ]
        return number_keys(gather(groups, as_list(tags)) if len(tags) else list(groups[0]))

    def states(self, handler: Handler, values: list[Any]) -> list[Any]:
        """The values' states. A hook runs only once in a save, so every pass sees the same objects in a state."""
        return handler.states(values) if handler.repeatable else [self._state(handler, value) for value in values]

    def state(self, handler: Handler, value: Any) -> Any:
        """One value's state, for a look that does not count as one more place that holds the value."""
        return handler.to_state(value) if handler.repeatable else self._kept(handler, value, 0)

    def start_pass(self) -> None:
        """Begin another walk over the state, which meets the same places in the same order."""
        self._uses.clear()

    def _state(self, handler: Handler, value: Any) -> Any:
        if handler.mutable:
            return self._kept(handler, value, 0)
        # An immutable gets a state for each place that holds it, or else its identity would show.
        uses = self._uses[id(value)] = self._uses.get(id(value), -1) + 1
        return self._kept(handler, value, uses)

    def _kept(self, handler: Handler, value: Any, uses: int) -> Any:
        if (known := self._states.get((id(value), uses))) is None:
            try:
                among = handler.to_state_among
                state = among(value, self._common) if among else handler.to_state(value)
                known = self._states[id(value), uses] = value, state
            except RefusedError as refusal:
                refusal.values = refusal.values or (value,)
                raise
        return known[1]

    @cached_property
    def _code(self) -> hooks.CodeByValue:
        return hooks.CodeByValue()

    def _derive(self, cls: Any) -> Handler:
        """The handler for a class that has not been met. The first rule that fits decides."""
        if issubclass(cls, Placeholder | stand_ins.StandIn):
            return replace(SCALAR, choose=lambda value: value.handler)
        import_converters("python" if cls is hooks.Named else cls.__module__)
        if found := added_handler(cls):
            return found
        is_number = issubclass(cls, np.number | np.bool_ | np.datetime64) and cls.__module__ == "numpy"
        if is_number or (issubclass(cls, np.generic) and cls.__module__ == dtypes.ML):
            return Handler("number", f"{cls.__module__}.{cls.__name__}", cls, mutable=False, leaf=True)
        if issubclass(cls, np.dtype):  # Another library's. All dtypes are stored alike.
            return converter_named("numpy.VoidDType")
        if issubclass(cls, type | ModuleType) or cls in (FunctionType, BuiltinFunctionType):
            return replace(SCALAR, choose=self._for_code)
        if (adapter := current_adapter.get()) and (found := adapter.for_instances(cls)):
            return found
        omit = omitted_from(cls)
        name = names.name_of(cls)
        if found := derived_by_library(cls, name):
            return found
        # A class with no name needs one only if its own reduction names it.
        reduces_itself = hooks.reduces_itself(cls) and not issubclass(cls, enum.Enum)
        if name is None and instances.built_in_base(cls) and not reduces_itself:
            return self._pickled(cls, omit, f"a {cls.__qualname__}, whose class", cls.__name__)
        if name is not None and issubclass(cls, enum.Enum):
            return instances.enum_handler(cls, name)
        base = instances.built_in_base(cls)
        if name and base and hooks.has_hooks(cls, base) and hooks.starts_blank(cls, base):
            return hooks.hooked_handler(cls, name, base, omit)
        if name is None or base is None or hooks.has_hooks(cls, instances.namedtuple_base(cls) or base):
            if self.allow_pickle and not hooks.has_hooks(cls, object) and self._code.knows(cls):
                return self._code.handler(cls)
            return hooks.reduced_handler(cls, name or names.qualified(cls), omit)
        if base is object:
            return instances.attribute_handler(cls, name, omit)
        subclass = instances.subclass_handler(cls, name, base, omit)
        if not instances.namedtuple_base(cls):
            return subclass
        plain = instances.namedtuple_handler(cls, name)
        return replace(plain, choose=lambda value: subclass if vars(value) else plain) if cls.__dictoffset__ else plain

    def _for_code(self, code: Any) -> Handler:
        """The handler for a class, function or module that the state holds as a value."""
        if id(code) not in self._chosen:
            self._chosen[id(code)] = code, self._choose_for_code(code)
        return self._chosen[id(code)][1]

    def _choose_for_code(self, code: Any) -> Handler:
        if type(code) is BuiltinFunctionType and not isinstance(code.__self__, ModuleType | None):
            return converter_named("python.builtin_method")
        if names.name_of(code):
            return converter_named("python.name")
        if (
            isinstance(code, type)
            and self.allow_pickle
            and (adapter := current_adapter.get())
            and (found := adapter.for_class(code))
        ):
            return found
        cls = type if isinstance(code, type) else type(code)
        if cls not in self._by_value:
            what = "a class that" if isinstance(code, type) else f"a {cls.__name__} that"
            self._by_value[cls] = self._pickled(cls, (), what, "TheClass" if isinstance(code, type) else None)
        return self._by_value[cls]

    def _pickled(self, cls: type, omit: tuple[str, ...], what: str, to_register: str | None) -> Handler:
        """A handler that stores code by value or, if that is not allowed, one that refuses it and says why."""
        if self.allow_pickle:
            return self._code.handler(cls, omit)
        call = f"call pagestore.register({to_register}), " if to_register else ""
        reason = (
            f"is {what} cannot be found by its name; define it at the top of a module, {call}"
            "or save with allow_pickle=True"
        )
        return Handler("pickled", names.qualified(cls), cls, partial(_refuse, reason))


def handler_of(value: Any) -> Handler:
    """The handler for one value, outside a save. Nothing is stored, so trust and pickling set no limits."""
    with FULL_TRUST.applied():
        return Classifier(allow_pickle=True).of(value)


def _choices(choose: Callable[[Any], Handler], values: list[Any]) -> Iterable[Handler]:
    if type(values[0]) is np.ndarray and not any(map(attrgetter("dtype.hasobject"), values)):
        values = values[:1]  # An array's handler depends on that alone.
    return map_distinct(choose, values) if type(values[0]) is FunctionType else map(choose, values)


def _refuse(reason: str, value: Any) -> None:
    raise RefusedError(reason, value, can_be_omitted=True)
