"""Which types can be saved, and how a stored name finds its type without importing or running anything."""

import dataclasses
import enum
import importlib
import sys
from collections.abc import Callable
from contextvars import ContextVar
from dataclasses import dataclass
from types import BuiltinFunctionType, MemberDescriptorType, ModuleType
from typing import Any, Literal, TypeVar

from pagestore.errors import UnsupportedValueError, UsageError
from pagestore.values.nodes import ClassName

Class = TypeVar("Class", bound=type)
InstanceKind = Literal["dataclass", "namedtuple", "enum"]

_HEAP_TYPE = 1 << 9
# Our own modules of converters, which are imported when a value or a name first calls for them.
_FAMILIES = {"python", "numpy", "pandas", "scipy"}


class RefusedError(Exception):
    """A value cannot be saved. The encoder does not track paths, so it finds this one's afterwards."""

    def __init__(self, reason: str, *values: object, final: bool = False) -> None:
        self.reason = reason
        self.values = values
        self.final = final  # whether pickling the state would be no cure
        self.within: list[list[tuple[Any, Any]]] = []  # the converted values that it may be in, with their states


@dataclass(frozen=True)
class Converter:
    """Turns values of exactly one type into states that can be saved, and back."""

    name: str
    cls: type
    to_state: Callable[[Any], Any]
    from_state: Callable[[Any], Any]
    mutable: bool = True  # whether holding one object in two places is part of a state
    refill: Callable[[Any, Any], object] | None = None  # copies a value into a `cls()`, so that cycles can close
    contents: tuple[int, ...] | None = None  # for a mere container: the path in its state to its items
    private_arrays: bool = False  # its arrays are its own business, even if they are views of others


_by_class: dict[type, Converter] = {}
_by_name: dict[str, Converter] = {}
_named_classes: dict[str, type] = {}

when_missing: ContextVar[Callable[[str, str, list[str]], None] | None] = ContextVar("when_missing", default=None)
"""Told the kind, name and fields of a stored type that is not defined, so that it can register a stand-in."""


def add_converter(converter: Converter) -> None:
    _by_class[converter.cls] = _by_name[converter.name] = converter


def register(
    cls: Class,
    to_state: Callable[[Any], Any] | None = None,
    from_state: Callable[[Any], Any] | None = None,
    *,
    name: str | None = None,
    mutable: bool = True,
) -> Class:
    """Make a type storable under `name`, by default its module and qualified name.

    `to_state(value)` gives anything that can be saved, and `from_state(state)` builds the value again. Pass
    `mutable=False` if it does not matter whether two equal values are one object. A dataclass, enum or named tuple
    needs no functions, and needs registering only if it is defined in a function or was saved under another name.
    """
    name = name or _qualified(cls)
    if to_state is not None and from_state is not None:
        if cls.__module__ == "builtins" or _qualified(cls) == "numpy:ndarray":
            raise UsageError(f"{cls.__name__} is built in, and how it is stored cannot be changed")
        _load_family(cls.__module__)  # Or it would later replace the user's converter.
        replaced = _by_name.get(f"user.{name}")
        if replaced and _qualified(replaced.cls) != _qualified(cls) and _by_class.get(replaced.cls) is replaced:
            del _by_class[replaced.cls]  # Its values would load as the new class.
        add_converter(Converter(f"user.{name}", cls, to_state, from_state, mutable))
    elif to_state is None and from_state is None and instance_kind(cls):
        _named_classes[name] = cls
    else:
        raise UsageError(f"registering {cls.__qualname__} takes both to_state and from_state")
    return cls


def converter_for(cls: type) -> Converter | None:
    if cls not in _by_class:
        _load_family(cls.__module__)
    return _by_class.get(cls)


def converter_named(name: str) -> Converter:
    if name not in _by_name:
        try:
            _load_family(name)
        except ImportError as error:
            raise UnsupportedValueError(f"this state holds a {name}; install {error.name} to load it") from None
    if name not in _by_name and name.startswith("user.") and (stand_in := when_missing.get()):
        stand_in("converted", name.removeprefix("user."), [])
    if name not in _by_name:
        shown = name.removeprefix("user.")
        raise UnsupportedValueError(f"this state holds a {shown!r}; call pagestore.register for it before loading")
    return _by_name[name]


def _load_family(dotted: str) -> None:
    package = str(dotted).partition(".")[0]
    family = "python" if package in sys.stdlib_module_names else package
    if family in _FAMILIES:
        importlib.import_module(f"pagestore.values.converters.{family}")


def instance_kind(cls: type) -> InstanceKind | None:
    if issubclass(cls, enum.Enum):
        return "enum"
    if issubclass(cls, tuple):
        return "namedtuple" if any("_fields" in vars(base) and "_make" in vars(base) for base in cls.__mro__) else None
    return "dataclass" if "__dataclass_fields__" in vars(cls) and not any(map(_in_c, cls.__mro__[:-1])) else None


def _in_c(cls: type) -> bool:
    """Whether instances may have state that no attribute shows."""
    return not cls.__flags__ & _HEAP_TYPE or isinstance(vars(cls).get("__new__"), BuiltinFunctionType)


def slots_of(cls: type) -> list[str]:
    members = [item for base in reversed(cls.__mro__) for item in vars(base).items()]
    return list(dict.fromkeys(name for name, member in members if isinstance(member, MemberDescriptorType)))


def name_of(cls: type) -> ClassName | None:
    """None if a later process would not find the class by any name."""
    names = [name for name, named in _named_classes.items() if named is cls]
    name = names[-1] if names else _qualified(cls)
    # A class that was defined again, as in a notebook, still has instances of its earlier self.
    found = _find(name)
    alike = found is cls or (found and (instance_kind(found), _fields(found)) == (instance_kind(cls), _fields(cls)))
    return ClassName(name, _fields(cls)) if alike else None


def class_named(stored: ClassName, kind: InstanceKind) -> Any:
    if _find(stored.name) is None and (stand_in := when_missing.get()):
        stand_in(kind, stored.name, stored.fields)
    cls = _find(stored.name)
    if cls is None or instance_kind(cls) != kind:
        raise UnsupportedValueError(
            f"this state holds the {kind} {stored.name}, which is not defined; import its module before loading, "
            f"or call pagestore.register(TheClass, name={stored.name!r})"
        )
    if _fields(cls) != stored.fields:
        raise UnsupportedValueError(
            f"{stored.name} was saved with the fields {stored.fields} and now has {_fields(cls)}; "
            f"to load it, call pagestore.register(OldClass, name={stored.name!r}) with a class of the old fields"
        )
    return cls


def _qualified(cls: type) -> str:
    # multiprocessing runs the main script under this other name in its workers.
    return f"{'__main__' if cls.__module__ == '__mp_main__' else cls.__module__}:{cls.__qualname__}"


def _fields(cls: type) -> list[str]:
    if dataclasses.is_dataclass(cls):
        return [field.name for field in dataclasses.fields(cls)]
    return list(getattr(cls, "_fields", ())) if issubclass(cls, tuple) else []


def _find(name: str) -> type | None:
    if name in _named_classes:
        return _named_classes[name]
    module, _, path = name.partition(":")
    found: object = sys.modules.get(module)
    for part in path.split("."):
        # Not getattr, which may run a module's code.
        found = vars(found).get(part) if isinstance(found, ModuleType | type) else None
    return found if isinstance(found, type) else None
