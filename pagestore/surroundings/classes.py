"""Notices which attributes of the program's own classes change, and sets them again."""

import inspect
import itertools
import operator
import pickle
import sys
import threading
from collections.abc import Iterator, Mapping, MutableMapping, MutableSequence, MutableSet
from contextlib import suppress
from enum import Enum
from functools import lru_cache
from types import ModuleType
from typing import Any, ClassVar, NamedTuple
from weakref import WeakSet, WeakValueDictionary

import numpy as np

from pagestore.support.after_fork import now_and_after_fork
from pagestore.surroundings.attributes import ABSENT, Frozen, Place, count_from, frozen, glance, is_code, is_setting
from pagestore.surroundings.generators import is_generator
from pagestore.surroundings.importing import call_after_imports
from pagestore.surroundings.reaching import reachable
from pagestore.values.handlers import omitted_from
from pagestore.values.names import is_own, module_of

_CONTAINERS = MutableMapping, MutableSequence, MutableSet, np.ndarray
_SECONDS_FOR_THE_LOCK = 2
_value_of = operator.attrgetter("value")

awaited: dict[Place, Any] = {}
"""Values for classes that do not exist yet. They are set when the program imports them."""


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


class Original(NamedTuple):
    """What an attribute was when a watch first saw it."""

    held: _Held
    copy: Frozen = None

    @classmethod
    def of(cls, value: Any) -> "Original":
        return cls(_Held(value)) if (copy := frozen(value)) is None else cls(_Held.of(value), copy)

    @property
    def was_changed_in_place(self) -> bool:
        return self.copy is not None and frozen(self.held.value) != self.copy

    def value(self) -> Any:
        """The object itself if it is still as it was, and else a new one like it, where that is possible."""
        if not isinstance(self.copy, str | bytes) or not self.was_changed_in_place:
            return self.held.value
        return count_from(self.copy) if isinstance(self.copy, str) else pickle.loads(self.copy)

    def detached(self) -> "Original":
        """One that does not hold the object, which may be the attribute's present value too."""
        return Original(_Held(None), self.copy) if isinstance(self.copy, str | bytes) else self


class _Slots:
    """Some attributes, in the form in which it is quickest to see that each is still the same object."""

    def __init__(self, owners: Mapping[str, Any], originals: Mapping[Place, Original]) -> None:
        self._holders = [vars(owners[class_name]) for class_name, _ in originals]
        self._names = [name for _, name in originals]
        self._held = [original.held for original in originals.values()]

    def are_in_place(self) -> bool:
        if not self._names:
            return True
        try:
            present = map(operator.getitem, self._holders, self._names)
            return all(map(operator.is_, present, map(_value_of, self._held)))
        except KeyError:
            return False


class ClassWatch:
    """Finds the class attributes that have changed since it was made.

    It looks at every save, so the usual case, in which none has, takes only a few calls of `map`.
    """

    def __init__(self) -> None:
        self.changed: set[Place] = set()
        self.originals: dict[Place, Original] = {}
        self._owners: dict[str, Any] = {}
        self._references: dict[Place, int] = {}  # how many there were when the state was last searched
        self._modules = -1
        call_after_imports(_after_import)
        self.discover()
        with _watches.lock:
            _watches.all.add(self)

    def look(self, *, inside: bool = True) -> None:
        """Add to `changed` what has changed by now. Without `inside`, it sees only data that was replaced."""
        if len(sys.modules) != self._modules or list(map(len, self._namespaces)) != self._sizes:
            self.discover()
        if not self.originals:
            return
        if self._data.are_in_place() and not (
            inside and (not self._code.are_in_place() or any(o.was_changed_in_place for o in self._mutables.values()))
        ):
            return
        with _watches.lock:
            for place, original in self.originals.items():
                if place not in self.changed and (
                    self.value(place) is not original.held.value or (inside and original.was_changed_in_place)
                ):
                    self.changed.add(place)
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
            self.changed.update(found)
            self._index()

    def value(self, place: Place) -> Any:
        return vars(self._owners[place[0]]).get(place[1], ABSENT) if place[0] in self._owners else ABSENT

    def values(self) -> dict[Place, Any]:
        """Of the changed attributes. Code that is the original again, or only wraps it, needs no keeping."""
        found = {place: self.value(place) for place in sorted(self.changed)}
        return {
            place: value
            for place, value in found.items()
            if is_setting(place[1], value) and not _is_same_code(value, self.originals[place].held.value)
        }

    def deleted(self) -> list[Place]:
        return [place for place in self.changed if self.value(place) is ABSENT]

    def glances(self) -> dict[Place, Any]:
        """For each attribute that has changed, or can change in place. It is quick enough to take around any call."""
        self.look(inside=False)
        places = [*self.changed, *self._mutables]
        return {place: glance(self.value(place)) for place in places} if places else {}

    def put_back(self) -> None:
        self.look()
        for place in self.changed:
            assign(self._owners[place[0]], place[1], self.originals[place].value())

    def set(self, values: Mapping[Place, Any]) -> None:
        """Only on the program's own classes, whatever a store names. `ABSENT` deletes."""
        self.look(inside=False)
        for place, value in values.items():
            if (owner := self._owners.get(place[0])) is None:
                awaited[place] = value
            elif _may_set(owner, place[1], value):
                self.originals.setdefault(place, Original(_Held(ABSENT)))
                assign(owner, place[1], value)
                self.changed.add(place)
        self._index()

    def discover(self) -> None:
        """Find the classes and the attributes that are new."""
        with _watches.lock:
            self._modules = len(sys.modules)
            modules, known = own_modules(), self._owners
            found = {id(owner): (name, owner) for module in modules for owner, name in _classes_in(module, module)}
            self._owners = known | dict(found.values())
            for class_name, owner in self._owners.items():
                is_known = known.get(class_name) is owner
                omitted = _omitted_from(owner)
                for name, value in list(vars(owner).items()):
                    place = class_name, name
                    if not (is_known and place in self.originals) and name not in omitted and is_setting(name, value):
                        self.originals[place] = Original.of(ABSENT if is_known else value)
            self._namespaces = list(map(vars, [*modules, *self._owners.values()]))
            self._sizes = list(map(len, self._namespaces))
            self._index()

    def _index(self) -> None:
        with _watches.lock:
            watched = {place: original for place, original in self.originals.items() if place not in self.changed}
        code = {place: original for place, original in watched.items() if is_code(original.held.value)}
        self._code = _Slots(self._owners, code)
        self._data = _Slots(self._owners, {place: each for place, each in watched.items() if place not in code})
        self._mutables = {place: original for place, original in watched.items() if original.copy is not None}
        self._shareable = {place: each.held for place, each in self._mutables.items() if _is_shareable(each.held.value)}


class _Watches:
    """An import on any thread tells them all."""

    def __init__(self) -> None:
        self.all: WeakSet[ClassWatch] = WeakSet()
        now_and_after_fork(self, _Watches._reset_lock)

    def _reset_lock(self) -> None:
        self.lock = threading.RLock()


_watches = _Watches()


def _after_import() -> None:
    # A thread that has the lock may be waiting for this very import, since pickling imports the modules that it names.
    if _watches.lock.acquire(timeout=_SECONDS_FOR_THE_LOCK):
        try:
            for watch in list(_watches.all):
                watch.discover()
        finally:
            _watches.lock.release()
    set_awaited()


def set_awaited() -> None:
    for place in list(awaited):
        if (owner := owner_named(place[0])) is not None and _may_set(owner, place[1], value := awaited.pop(place)):
            assign(owner, place[1], value)


def assign(owner: Any, name: str, value: Any) -> None:
    if value is not ABSENT:
        setattr(owner, name, value)
    elif name in vars(owner):
        delattr(owner, name)


def _may_set(owner: Any, name: str, value: Any) -> bool:
    is_allowed = is_setting(name, inspect.getattr_static(owner, name, None)) and name not in _omitted_from(owner)
    return is_allowed and (value is ABSENT or is_setting(name, value))


def _omitted_from(owner: Any) -> tuple[str, ...]:
    return omitted_from(owner if isinstance(owner, type) else type(owner))


def _is_same_code(value: Any, original: Any) -> bool:
    if not is_code(original):
        return False
    with suppress(ValueError):
        return inspect.unwrap(value) is inspect.unwrap(original)
    return False


def _is_shareable(value: Any) -> bool:
    is_counter = type(value) is itertools.count
    return is_counter or isinstance(value, _CONTAINERS) or is_generator(value) or is_own(module_of(type(value)))


def own_modules() -> list[ModuleType]:
    modules = map(sys.modules.get, _own_module_names(len(sys.modules), next(reversed(sys.modules))))
    return [module for module in modules if isinstance(module, ModuleType)]


@lru_cache(maxsize=1)
def _own_module_names(module_count: int, newest: str) -> list[str]:
    names = list(sys.modules)
    packages = {name for name in names if "." not in name} - sys.stdlib_module_names
    own = set(filter(is_own, packages))
    return [name for name in names if name.partition(".")[0] in own]


def _classes_in(owner: Any, module: ModuleType, path: str = "") -> Iterator[tuple[Any, str]]:
    """Each class that is bound in the owner, with the name that finds it. An enum's members count as classes here."""
    for name, value in list(vars(owner).items()):
        if issubclass(type(value), type) and value.__module__ == module.__name__:
            is_defined_here = value.__qualname__ == path + name
            if is_defined_here or (not path and "<locals>" in value.__qualname__):
                full_name = f"{module_of(module)}:{path}{name}"
                yield value, full_name
                yield from _classes_in(value, module, f"{path}{name}.") if is_defined_here else ()
                members = value.__members__ if issubclass(value, Enum) else {}
                yield from ((member, f"{full_name}.{key}") for key, member in members.items())


def owner_named(name: str) -> Any:
    """One of the program's own classes, or an enum's member, by the name that `_classes_in` gave it. Else None."""
    module = sys.modules.get(module_name := name.partition(":")[0])
    found = _classes_in(module, module) if module and is_own(module_name) else ()
    return next((owner for owner, its_name in found if its_name == name), None)
