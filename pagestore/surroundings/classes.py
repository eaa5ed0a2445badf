"""Notices which data attributes of the program's own classes change, and sets them again."""

import inspect
import itertools
import operator
import pickle
import sys
from collections.abc import Iterator, Mapping, MutableMapping, MutableSequence, MutableSet, Sized
from contextlib import suppress
from enum import Enum
from functools import lru_cache
from types import FunctionType, ModuleType
from typing import Any, ClassVar, TypeAlias
from weakref import WeakValueDictionary

import numpy as np

from pagestore.errors import UnsupportedValueError
from pagestore.surroundings.generators import is_generator
from pagestore.surroundings.reaching import reachable
from pagestore.values.handlers import omitted_from
from pagestore.values.names import is_own, module_of
from pagestore.values.nodes import SCALAR_TYPES

Place: TypeAlias = tuple[str, str]
"""A class as `module:QualifiedName`, and one of its attributes."""

ABSENT: Any = object()
_NO_DATA = {
    "logging",
    "threading",
    "_thread",
    "_io",
    "socket",
    "asyncio",
    "concurrent",
    "multiprocessing",
    "typing",
    "re",
}
_value_of = operator.attrgetter("value")
_CONTAINERS = MutableMapping, MutableSequence, MutableSet, np.ndarray


class _Held:
    """The one reference that all watches together have to a value, so that other references can be counted."""

    _all: ClassVar["WeakValueDictionary[int, _Held]"] = WeakValueDictionary()

    def __init__(self, value: Any) -> None:
        self.value = value

    @classmethod
    def of(cls, value: Any) -> "_Held":
        return cls._all.setdefault(id(value), cls(value))

    @property
    def other_references(self) -> int:
        """Beside those of its class, of this and of the call that counts them."""
        return sys.getrefcount(self.value) - 3


class ClassWatch:
    """Compares with the moment at which it was made. It runs at every save, so the usual case is a few `map`s."""

    def __init__(self) -> None:
        self.changed: dict[Place, Any] = {}
        self._first: dict[Place, tuple[_Held, Any]] = {}  # each value, and a frozen copy if it can change
        self._owners: dict[str, Any] = {}
        self._references: dict[Place, int] = {}  # how many there were when the state was last searched
        self._modules = -1
        self._discover()

    def look(self, *, inside: bool = True) -> None:
        """Add to `changed` what has changed by now. Without `inside`, no container is read."""

        def differs(held: _Held, frozen: Any) -> bool:
            return frozen is not None and (inside or isinstance(frozen, str)) and _frozen(held.value) != frozen

        if len(sys.modules) != self._modules or list(map(len, self._namespaces)) != self._sizes:
            self._discover()
        with suppress(KeyError):
            present = map(operator.getitem, self._holders, self._names)
            are_in_place = all(map(operator.is_, present, map(_value_of, self._held)))
            if are_in_place and not any(itertools.starmap(differs, self._mutables)):
                return
        for place, (held, frozen) in self._first.items():
            owner = self._owners[place[0]]
            if place not in self.changed and (
                vars(owner).get(place[1], ABSENT) is not held.value or differs(held, frozen)
            ):
                self.changed[place] = owner
        self._index()

    def add_those_shared_with(self, state: Any) -> None:
        """They must stay shared after a load, in case they change later. A generator always counts, for `reseed=`."""
        found, suspects = [], {}
        for place, held in self._shareable.items():
            if is_generator(held.value):
                found.append(place)
            elif (count := held.other_references) > self._references.get(place, 0):  # Searching the state is slow.
                self._references[place], suspects[id(held.value)] = count, place
        found += [suspects[id(each)] for each in reachable(state) if id(each) in suspects] if suspects else ()
        if found:
            self.changed |= {place: self._owners[place[0]] for place in found}
            self._index()

    def values(self) -> dict[Place, Any]:
        found = {place: vars(owner).get(place[1], ABSENT) for place, owner in self.changed.items()}
        return {place: value for place, value in found.items() if _is_setting(place, value)}

    def deleted(self) -> list[Place]:
        return [place for place, owner in self.changed.items() if place[1] not in vars(owner)]

    def counters(self) -> dict[Place, Any]:
        """The changed attributes that are numbers or text. An `itertools.count` is given as a list of its `repr`."""
        self.look(inside=False)
        plain = {
            place: value for place, value in self.values().items() if type(value) in (*SCALAR_TYPES, itertools.count)
        }
        return {place: [repr(value)] if type(value) is itertools.count else value for place, value in plain.items()}

    def set_counters(self, values: Mapping[Place, Any]) -> None:
        self.set({place: _count_from(value[0]) if type(value) is list else value for place, value in values.items()})

    def first_value(self, place: Place) -> Any:
        """What a changed attribute was at first, or `ABSENT`."""
        held, frozen = self._first.get(place, (_Held(ABSENT), None))
        value = held.value
        if isinstance(frozen, str):
            return _count_from(frozen)
        return pickle.loads(frozen) if isinstance(frozen, bytes) and _frozen(value) != frozen else value

    def release(self, place: Place) -> None:
        """Stop holding the attribute's first value, which may be its present one too."""
        if (first := self.first_value(place)) is not ABSENT:
            self._first[place] = _Held(first), None

    def put_back(self) -> None:
        self.look()
        for place, cls in self.changed.items():
            if (value := self.first_value(place)) is not ABSENT:
                setattr(cls, place[1], value)

    def set(self, values: Mapping[Place, Any]) -> None:
        """Only data is set, and only on the program's own classes, whatever a store names."""
        for place, value in values.items():
            (class_name, name), module = place, place[0].partition(":")[0]
            if module not in sys.modules:
                raise UnsupportedValueError(f"the run has changed {class_name}.{name}; import {module} before resuming")
            owner = self._owners.get(class_name)
            if owner is not None and _is_setting(place, inspect.getattr_static(owner, name, None)):
                if _is_setting(place, value):
                    setattr(owner, name, value)
                elif value is ABSENT and name in vars(owner):
                    delattr(owner, name)
                self.changed[place] = owner
        self._index()

    def _discover(self) -> None:
        self._modules = len(sys.modules)
        modules, known = own_modules(), self._owners.copy()
        found = {id(owner): (name, owner) for module in modules for owner, name in _classes_in(module, module.__name__)}
        self._owners |= dict(found.values())
        for class_name, owner in self._owners.items():
            is_known = known.get(class_name) is owner
            omitted = omitted_from(owner if isinstance(owner, type) else type(owner))
            for name, value in list(vars(owner).items()):
                place = class_name, name
                if not (is_known and place in self._first) and name not in omitted and _is_setting(place, value):
                    self._first[place] = (_Held(ABSENT), None) if is_known else (_Held.of(value), _frozen(value))
        self._namespaces = list(map(vars, [*modules, *self._owners.values()]))
        self._sizes = list(map(len, self._namespaces))
        self._index()

    def _index(self) -> None:
        watched = {place: first for place, first in self._first.items() if place not in self.changed}
        self._holders = [vars(self._owners[class_name]) for class_name, _ in watched]
        self._names = [name for _, name in watched]
        self._held = [held for held, _ in watched.values()]
        self._mutables = [first for first in watched.values() if first[1] is not None]
        self._shareable = {
            place: held for place, (held, frozen) in watched.items() if frozen is not None and _is_shareable(held.value)
        }


def own_modules() -> list[ModuleType]:
    modules = map(sys.modules.get, _own_module_names(len(sys.modules)))
    return [module for module in modules if isinstance(module, ModuleType)]


@lru_cache(maxsize=1)
def _own_module_names(module_count: int) -> list[str]:
    names = list(sys.modules)
    packages = {name for name in names if "." not in name} - sys.stdlib_module_names
    own = set(filter(is_own, packages))
    return [name for name in names if name.partition(".")[0] in own]


def is_data(name: str, value: object) -> bool:
    """As opposed to code, and to what Python itself keeps in a class or a module."""
    if value is ABSENT or (name.startswith("_") and name.endswith("_")) or name == "_abc_impl":
        return False
    return not (callable(value) or isinstance(value, ModuleType) or hasattr(type(value), "__get__"))


def _is_setting(place: Place, value: object) -> bool:
    """Data, or a class or a function that was defined elsewhere, as a strategy that the program switches is."""
    code = value.__func__ if isinstance(value, staticmethod) else value
    if isinstance(code, type | FunctionType) and not place[1].endswith("_"):
        return "." not in code.__qualname__
    if isinstance(value, Mapping) and value:
        key, item = next(iter(value.items()))
        if isinstance(key, type) and callable(item):  # A table of handlers by type, which imports fill, is code.
            return False
    return is_data(place[1], value)


def _is_shareable(value: Any) -> bool:
    is_counter = type(value) is itertools.count
    return is_counter or isinstance(value, _CONTAINERS) or is_generator(value) or is_own(module_of(type(value)))


def _count_from(text: str) -> Any:
    return itertools.count(*map(int, text.removeprefix("count(").removesuffix(")").split(",")))


def frozen_data(namespace: Mapping[str, Any]) -> dict[str, Any]:
    """Something for each data value in it that compares equal for as long as the value stays the same."""
    values = {name: value for name, value in list(namespace.items()) if is_data(name, value)}
    return {name: repr(v) if type(v) in SCALAR_TYPES else _frozen(v) or id(v) for name, v in values.items()}


def _classes_in(owner: Any, module: str, path: str = "") -> Iterator[tuple[Any, str]]:
    """Each class that is bound in the owner, with the name that finds it. An enum's members count as classes here."""
    for name, value in list(vars(owner).items()):
        if isinstance(value, type) and value.__module__ == module:
            is_defined_here = value.__qualname__ == path + name
            if is_defined_here or (not path and "<locals>" in value.__qualname__):
                yield value, f"{module}:{path}{name}"
                yield from _classes_in(value, module, f"{path}{name}.") if is_defined_here else ()
                members = value.__members__ if issubclass(value, Enum) else {}
                yield from ((member, f"{module}:{path}{name}.{key}") for key, member in members.items())


def owner_named(name: str) -> Any:
    """One of the program's own classes, or an enum's member, by the name that `_classes_in` gave it. Else None."""
    module = name.partition(":")[0]
    found = _classes_in(sys.modules[module], module) if module in sys.modules and is_own(module) else ()
    return next((owner for owner, its_name in found if its_name == name), None)


def _frozen(value: Any) -> bytes | str | int | None:
    """None for a value that cannot change in place, or that is no simulation's data, such as a lock or a logger."""
    cls = type(value)
    if cls is itertools.count:
        return repr(value)
    is_code = isinstance(value, type | FunctionType | staticmethod | Enum)
    if cls in SCALAR_TYPES or is_code or cls.__module__.partition(".")[0] in _NO_DATA:
        return None
    try:
        return pickle.dumps(value, pickle.HIGHEST_PROTOCOL)
    except Exception:  # Then only a change of its length is noticed.
        return len(value) if isinstance(value, Sized) else -1
