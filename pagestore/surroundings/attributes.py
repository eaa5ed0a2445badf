"""Which class attributes belong to a simulation, and how a change to one is noticed."""

import io
import itertools
import operator
import pickle
import queue
from collections.abc import Iterator, Mapping, Sized
from contextlib import suppress
from enum import Enum
from functools import partial
from gc import get_referents
from types import FunctionType, GeneratorType, ModuleType
from typing import Any, TypeAlias

from pagestore.surroundings import generators
from pagestore.values.names import is_own, module_of
from pagestore.values.nodes import SCALAR_TYPES

Place: TypeAlias = tuple[str, str]
"""A class as `module:QualifiedName`, and one of its attributes."""
Frozen: TypeAlias = bytes | str | int | None
"""A pickle, the `repr` of an `itertools.count`, or a hash of what cannot be pickled. None if no copy is needed."""

ABSENT: Any = object()
METHOD_KINDS: dict[str, Any] = {"staticmethod": staticmethod, "classmethod": classmethod}

_FEW_ITEMS = 32
_CODE = type, FunctionType, staticmethod, classmethod
_PLUMBING = {
    "pagestore",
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


def is_code(value: object) -> bool:
    return isinstance(value, _CODE)


def is_plumbing(value: object) -> bool:
    """Whether it is of a kind that is never a simulation's data, such as a lock or a logger."""
    return type(value).__module__.partition(".")[0] in _PLUMBING


def is_setting(name: str, value: object) -> bool:
    """Data, or code that the program may switch. Not what Python itself keeps in a class, nor a property."""
    if value is ABSENT or (name.startswith("_") and name.endswith("_")) or name == "_abc_impl":
        return False
    if isinstance(value, Mapping) and value:
        key, item = next(iter(value.items()))
        if isinstance(key, type) and callable(item):  # A table of handlers by type, which imports fill.
            return False
    return is_code(value) or not (isinstance(value, ModuleType) or hasattr(type(value), "__get__"))


def holds_data(value: object) -> bool:
    """Of a value that cannot be pickled: as opposed to a library's connection, which is simply opened again."""
    if isinstance(value, io.IOBase) or is_plumbing(value):
        return False
    return isinstance(value, Sized | Iterator | queue.Queue | partial) or is_own(module_of(type(value)))


def frozen(value: Any) -> Frozen:
    """It compares equal for as long as nothing in the value changes."""
    cls = type(value)
    if cls is itertools.count:
        return repr(value)
    if cls in SCALAR_TYPES or (cls in (tuple, frozenset) and SCALAR_TYPES.issuperset(map(type, value))):
        return None
    if is_code(value) or isinstance(value, Enum) or is_plumbing(value) or (callable(value) and not holds_data(value)):
        return None
    with suppress(Exception):
        return pickle.dumps(value, pickle.HIGHEST_PROTOCOL)
    with suppress(Exception):
        _Describer(written := io.BytesIO(), pickle.HIGHEST_PROTOCOL).dump(value)
        return hash(written.getvalue())
    return len(value) if isinstance(value, Sized) else -1


def frozen_data(namespace: Mapping[str, Any]) -> dict[str, Any]:
    """Something for each data value in it that compares equal for as long as the value stays the same."""
    values = {name: v for name, v in list(namespace.items()) if is_setting(name, v) and not callable(v)}
    return {name: repr(v) if is_counter(v) else frozen(v) or id(v) for name, v in values.items()}


def is_counter(value: object) -> bool:
    return type(value) in SCALAR_TYPES or type(value) is itertools.count


def count_from(text: str) -> Any:
    return itertools.count(*(float(n) if "." in n else int(n) for n in text[len("count(") : -1].split(",")))


def glance(value: Any) -> Any:
    """Quicker than `frozen`, whatever the size. It sees a value replaced, resized or advanced, and into a small one."""
    cls = type(value)
    if cls in (list, dict, set):
        items = () if len(value) > _FEW_ITEMS else value.values() if cls is dict else value
        return id(value), len(value), [item if type(item) in SCALAR_TYPES else id(item) for item in items]
    if is_counter(value):
        return repr(value)
    if generators.is_generator(value):
        return id(value), generators.checksum(generators.read(value))
    inside: Any = None
    with suppress(Exception):
        if isinstance(value, Sized | Iterator):
            inside = operator.length_hint(value)
        elif not is_code(value):
            inside = [
                len(v) if type(v) in (list, dict, set) else is_counter(v) and repr(v) for v in vars(value).values()
            ]
    return id(value), inside


class _Describer(pickle.Pickler):
    """Writes the data in a value that cannot be pickled, and of the rest only its id. Nothing loads the result."""

    def reducer_override(self, value: Any) -> Any:
        if value is tuple:
            return NotImplemented
        if isinstance(value, GeneratorType):  # It refers to its variables, and to the iterators of its open loops.
            frame, loops = value.gi_frame, [part for part in get_referents(value) if isinstance(part, Iterator)]
            return tuple, ((frame.f_lasti, dict(frame.f_locals), loops) if frame else (),)
        if not is_code(value) and (holds_data(value) or generators.is_generator(value)):
            with suppress(Exception):
                return value.__reduce_ex__(pickle.HIGHEST_PROTOCOL)
        return tuple, ((id(value),),)
