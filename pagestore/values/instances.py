"""Handlers for classes whose instances are taken apart and put together without running any of their code."""

import dataclasses
import enum
import struct
import sys
from collections.abc import Callable
from contextlib import suppress
from functools import partial, reduce
from itertools import repeat
from operator import attrgetter, itemgetter, or_, setitem
from types import BuiltinFunctionType, FunctionType, GetSetDescriptorType, MemberDescriptorType
from typing import Any

import numpy as np

from pagestore.errors import FormatError, UnsupportedValueError
from pagestore.values.bulk import exhaust, map_distinct, types_in
from pagestore.values.handler import Handler, RefusedError
from pagestore.values.names import module_of
from pagestore.values.nodes import SCALAR_TYPES
from pagestore.values.trust import current_trust

_HEAP_TYPE = 1 << 9
_POINTER = struct.calcsize("P")
_COPIES: dict[type, Callable[[Any], Any]] = {
    dict: lambda value: dict(dict.items(value)),
    list: list.copy,
    set: lambda value: set(set.__iter__(value)),
    frozenset: lambda value: frozenset(frozenset.__iter__(value)),
    tuple: lambda value: tuple(tuple.__iter__(value)),
    str: str.__str__,
    bytes: lambda value: bytes(memoryview(value)),
    int: int.__int__,
    float: float.__float__,
    np.ndarray: lambda value: np.ndarray.view(value, np.ndarray),
}
_FILLS: dict[type, Callable[[Any, Any], object]] = {dict: dict.update, list: list.extend, set: set.update}
_HARMLESS_MODULES = {"collections", "random", "datetime"}
_NO_SETTER = SCALAR_TYPES | {tuple, list, dict, FunctionType}  # of what a class may have under an attribute's name
BUILT_IN_BASES = frozenset(_COPIES)
_HARMLESS_CLASSES = BUILT_IN_BASES | {object, BaseException, np.matrix, np.recarray, np.memmap}


class Attributes:
    """Reads and writes the slots and the `__dict__` of one class's instances, past any property or `__getattr__`."""

    def __init__(self, cls: type, omit: tuple[str, ...] = ()) -> None:
        self._cls, self._omit = cls, omit
        self.slots = {
            name: member
            for base in reversed(cls.__mro__)
            if "__slots__" in vars(base)
            for name, member in vars(base).items()
            if type(member) is MemberDescriptorType
        }
        found = [vars(base)["__dict__"] for base in cls.__mro__ if "__dict__" in vars(base)]
        self._dict = next((each for each in found if type(each) in (GetSetDescriptorType, MemberDescriptorType)), None)
        self._direct = cls.__getattribute__ is object.__getattribute__ and found[:1] in ([], [self._dict])  # type: ignore[comparison-overlap]
        self.only_dict = self._dict is not None and not self.slots

    def of(self, instance: Any) -> dict[str, Any]:
        """An instance's attributes. If it has no slots and nothing is omitted, the result is its own `__dict__`."""
        found: dict[str, Any] = self._dict.__get__(instance) if self._dict else {}
        if self.slots:
            filled = {}
            for name, slot in self.slots.items():
                try:
                    filled[name] = slot.__get__(instance)
                except AttributeError:  # It is empty.
                    continue
            found = filled | found
        return without(found, self._omit)

    def of_all(self, instances: list[Any]) -> list[dict[str, Any]]:
        """`of` for many instances at once."""
        if not self._omit and self._dict and self.only_dict:
            return list(map(vars if self._direct else self._dict.__get__, instances))
        if fields := self.slot_columns(instances):
            found = list(map(dict.copy, repeat(dict.fromkeys(self.slots), len(instances))))
            for name, column in zip(*fields, strict=True):
                exhaust(map(setitem, found, repeat(name), column))
            if self._dict:
                exhaust(map(dict.update, found, map(self._dict.__get__, instances)))
            return found
        return list(map(self.of, instances))

    def slot_columns(self, instances: list[Any]) -> tuple[list[str], list[list[Any]]] | None:
        """The slots' names and a column for each, unless one is empty or left out."""
        if self.slots and not self._omit:
            with suppress(AttributeError):
                return list(self.slots), [list(map(self._reader(name), instances)) for name in self.slots]
        return None

    def _reader(self, name: str) -> Callable[[Any], Any]:
        is_plain = self._direct and name.isidentifier() and _in_class(self._cls, "__getattr__") is None
        slot = self.slots[name]
        return attrgetter(name) if is_plain and _in_class(self._cls, name) is slot else slot.__get__

    def can_assign(self, names: list[str]) -> bool:
        """Whether `setattr` just stores each of these where `set_all` would, and runs no code."""
        for name in ("__setattr__", "__delattr__"):
            if _in_class(self._cls, name) is not vars(object)[name]:
                return False
        if _in_class(self._cls, "__dict__") is not self._dict:
            return False
        for name in names:
            found = _in_class(self._cls, name)
            if name in self.slots:
                if found is not self.slots[name]:
                    return False
            elif self._dict is None or type(found) not in _NO_SETTER:
                return False
        return True

    def set_all(self, instances: list[Any], attributes: list[dict[str, Any]]) -> None:
        """Give each instance its attributes.

        Without slots the dict itself becomes its `__dict__`, so it stays shared.
        """
        if not types_in(attributes) <= {dict}:
            raise FormatError(f"the attributes of a stored {self._cls.__qualname__} are not a dict")
        if self._dict and self.only_dict:
            exhaust(map(self._dict.__set__, instances, attributes))
        elif all(map(self.slots.keys().__le__, map(dict.keys, attributes))):
            for name, slot in self.slots.items():
                exhaust(map(slot.__set__, instances, map(itemgetter(name), attributes)))
            for instance, found in zip(instances, attributes, strict=True):
                if len(found) > len(self.slots):
                    self.update(instance, {name: found[name] for name in found if name not in self.slots})
        else:
            exhaust(map(self.update, instances, attributes))

    def update(self, instance: Any, attributes: dict[str, Any]) -> None:
        for name, value in attributes.items():
            if name in self.slots:
                self.slots[name].__set__(instance, value)
            elif self._dict:
                self._dict.__get__(instance)[name] = value
            else:
                raise UnsupportedValueError(f"{self._cls.__qualname__} no longer has a slot for the attribute {name!r}")

    def remove(self, instance: Any, name: str) -> None:
        if name in self.slots:
            self.slots[name].__delete__(instance)
        elif self._dict:
            del self._dict.__get__(instance)[name]


def _in_class(cls: type, name: str) -> Any:
    """What the class or its bases have under the name, or None."""
    for base in cls.__mro__:
        if name in (members := vars(base)):
            return members[name]
    return None


def without(attributes: dict[str, Any], omit: tuple[str, ...]) -> dict[str, Any]:
    """The attributes, with None in place of those that are in `omit`."""
    return {name: None if name in omit else value for name, value in attributes.items()} if omit else attributes


def refuse_attributes(*values: Any, own: Callable[[str], bool] = lambda _: False) -> None:
    """Refuse a value whose `__dict__` is not stored, if that has an attribute that is not the class's `own`."""
    for value in filter(vars, values):
        if names := [name for name in vars(value) if not own(name)]:
            raise RefusedError(
                f"is a {type(value).__name__} with the attribute {names[0]!r} set on it, which would be lost; "
                "keep that elsewhere in the state",
                value,
            )


def allow_calls(modules: set[str]) -> None:
    """Require that the current trust covers each of these modules."""
    for module in modules:
        current_trust.get().allow_call(module)


def hook_modules(cls: type, *hooks: str) -> set[str]:
    """The modules that define these methods of the class, apart from built-in types whose methods do no harm."""
    modules = set()
    for hook in hooks:
        for base in cls.__mro__:
            if hook in vars(base):
                if base not in _HARMLESS_CLASSES:
                    modules.add(module_of(base))
                break
    return modules - _HARMLESS_MODULES


def field_names(cls: type) -> tuple[str, ...]:
    return tuple(field.name for field in dataclasses.fields(cls)) if "__dataclass_fields__" in vars(cls) else ()


def attribute_handler(cls: type, name: str, omit: tuple[str, ...] = (), saved: list[str] | None = None) -> Handler:
    """For an instance that is only its attributes. For a load, `saved` are the fields that it was stored with."""
    allow_calls(hook_modules(cls, "__del__"))
    attributes, fields = Attributes(cls, omit), field_names(cls)
    gained = [] if saved is None else _gained_fields(cls, name, saved)

    def from_states(states: list[Any], blanks: list[Any] | None) -> list[Any]:
        for field in gained:
            for state in states:
                if field.name not in state:
                    factory = field.default_factory
                    if factory is field.default:  # Both are missing.
                        raise changed_class(name, f"has gained the field {field.name!r}, which has no default")
                    state[field.name] = field.default if factory is dataclasses.MISSING else factory()
        instances = blanks or list(map(object.__new__, repeat(cls, len(states))))
        attributes.set_all(instances, states)
        return instances

    def assign(keys: list[str], columns: list[list[Any]], blanks: list[Any] | None) -> list[Any]:
        instances = blanks or list(map(object.__new__, repeat(cls, len(columns[0]))))
        for key, column in zip(keys, columns, strict=True):
            exhaust(map(setattr, instances, repeat(sys.intern(key)), column))
        return instances

    def from_fields(keys: list[str]) -> Any:
        return partial(assign, keys) if not gained and attributes.can_assign(keys) else None

    return Handler(
        "dataclass" if "__dataclass_fields__" in vars(cls) else "object",
        name,
        cls,
        attributes.of,
        lambda _: object.__new__(cls),
        lambda instance, state: from_states([state], [instance]),
        fields=fields,
        passive=True,
        keeps_state=attributes.only_dict and not gained and not omit,
        repeatable=True,
        to_states=attributes.of_all,
        to_fields=None if cls.__dictoffset__ else attributes.slot_columns,
        from_fields=from_fields,
        from_states=from_states,
    )


def _gained_fields(cls: Any, name: str, saved: list[str]) -> list[dataclasses.Field[Any]]:
    """The fields that a dataclass has now and was not saved with. Raises if it has lost one."""
    if "__dataclass_fields__" not in vars(cls):
        return []
    fields = {field.name: field for field in dataclasses.fields(cls)}
    if gone := [field for field in saved if field not in fields]:
        raise changed_class(name, f"no longer has the field {gone[0]!r}")
    return [field for field in fields.values() if field.name not in saved]


def changed_class(name: str, fault: str) -> UnsupportedValueError:
    """The error for a class that no longer fits what was stored."""
    return UnsupportedValueError(
        f"{name} {fault}; to load it as it was saved, call pagestore.register(OldClass, name={name!r})"
    )


def subclass_handler(cls: Any, name: str, base: Any, omit: tuple[str, ...] = ()) -> Handler:
    """For a subclass of a built-in type. Its state is a plain copy and its attributes."""
    allow_calls(hook_modules(cls, "__del__", "__array_finalize__"))
    attributes = Attributes(cls, omit)

    def create(head: tuple[Any, ...]) -> Any:
        if head and type(head[0]) is not base:
            raise changed_class(name, f"was saved as a subclass of {type(head[0]).__name__}")
        return head[0].view(cls) if base is np.ndarray else base.__new__(cls, *head)

    def to_state(value: Any) -> tuple[Any, dict[str, Any] | None]:
        own = attributes.of(value)
        return _COPIES[base](value), None if own is value else own

    def fill(value: Any, state: tuple[Any, Any]) -> None:
        if type(state[0]) is not base:
            raise changed_class(name, f"was saved as a subclass of {type(state[0]).__name__}")
        if base in _FILLS:
            _FILLS[base](value, state[0])
        # A dict whose keys are its attributes has itself as its `__dict__`.
        if state[1] is None:
            object.__setattr__(value, "__dict__", value)
        else:
            attributes.set_all([value], [state[1]])

    return Handler("subclass", name, cls, to_state, create, fill, head=int(base not in _FILLS))


def namedtuple_handler(cls: Any, name: str) -> Handler:
    """For instances of a named tuple that have no attributes besides their fields."""
    allow_calls(hook_modules(cls, "__del__"))

    def from_states(states: list[Any], _: object = None) -> list[Any]:
        if states and (types_in(states), set(map(len, states))) != ({tuple}, {len(cls._fields)}):
            raise FormatError(f"a stored {name} does not match its fields")
        return list(map(tuple.__new__, repeat(cls), states))

    return Handler(
        "namedtuple",
        name,
        cls,
        _COPIES[tuple],
        lambda state: from_states([state])[0],
        fields=tuple(cls._fields),
        mutable=False,
        passive=True,
        repeatable=True,
        # The class may define `__iter__`.
        to_states=lambda values: list(map(tuple.__getitem__, values, repeat(slice(None)))),
        from_states=from_states,
    )


def enum_handler(cls: Any, name: str) -> Handler:
    """Members are stored by name, so they may be renumbered. Combined flags give their unnamed bits, then names."""
    members = dict(cls.__members__)

    def to_state(member: Any) -> Any:
        known = member._name_
        return known if members.get(known) is member else _flags(member)

    def from_states(states: list[Any], _: object = None) -> list[Any]:
        try:
            return list(map(members.__getitem__ if types_in(states) == {str} else partial(_member, cls), states))
        except (KeyError, ValueError) as error:
            raise UnsupportedValueError(f"{name} no longer has the member {error}") from None

    return Handler(
        "enum",
        name,
        cls,
        to_state,
        lambda state: from_states([state])[0],
        mutable=False,
        leaf=True,
        repeatable=True,
        to_states=partial(map_distinct, to_state),
        from_states=from_states,
    )


def _member(cls: Any, state: Any) -> Any:
    if isinstance(state, str):
        return cls.__members__[state]
    if not issubclass(cls, enum.Flag) or type(state) is not tuple:
        raise TypeError(f"a member of {cls.__name__} has no name")
    return cls(reduce(or_, [cls.__members__[name]._value_ for name in state[1:]], state[0]))


def _flags(member: Any) -> tuple[Any, ...]:
    if not isinstance(member, enum.Flag):
        raise RefusedError(f"is not a named member of {type(member).__name__}; save its value instead", member)
    named = [flag for flag in type(member) if flag._value_ & member._value_]
    return member._value_ & ~sum(flag._value_ for flag in named), *(flag._name_ for flag in named)


def built_in_base(cls: type) -> type | None:
    """`object` or the plain type that the class extends; None if instances may have state that no attribute shows."""
    base = next((each for each in cls.__mro__ if each in BUILT_IN_BASES), object)
    own = [each for each in cls.__mro__ if each not in base.__mro__]
    if any(_is_compiled(each) and each.__basicsize__ > object.__basicsize__ for each in own) or _is_compiled(cls):
        return object if cls is object else None
    slots = sum(len(Attributes(each).slots) for each in own[:1] if hasattr(each, "__slots__"))
    pointers = slots + (cls.__dictoffset__ > 0) + (cls.__weakrefoffset__ > 0) + bool(base.__itemsize__)
    return base if cls.__basicsize__ <= base.__basicsize__ + pointers * _POINTER else None


def _is_compiled(cls: type) -> bool:
    return not cls.__flags__ & _HEAP_TYPE or type(vars(cls).get("__new__")) is BuiltinFunctionType


def namedtuple_base(cls: type) -> type | None:
    """The base that `namedtuple` made, if the class is a named tuple."""
    made = (base for base in cls.__mro__ if "_fields" in vars(base) and "_make" in vars(base))
    return next(made, None) if issubclass(cls, tuple) else None
