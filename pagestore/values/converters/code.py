"""Converters for references to code, which is stored by name, and for weak references."""

import functools
import sys
import types
import weakref
from collections import deque
from collections.abc import Callable
from contextvars import ContextVar
from operator import attrgetter
from random import Random
from typing import Any

from pagestore.values import names
from pagestore.values.bulk import map_distinct
from pagestore.values.converters import add_converter, expect
from pagestore.values.handler import RefusedError
from pagestore.values.hooks import Named
from pagestore.values.names import MissingCodeError
from pagestore.values.trust import FULL_TRUST, current_trust, find_or_import, is_plain_type, module_called_by

_PLAIN_OWNERS = list, dict, set, deque, Random
_COMPILED_METHODS = types.MethodDescriptorType, types.ClassMethodDescriptorType, types.WrapperDescriptorType

weakly_held: ContextVar[list[Any] | None] = ContextVar("weakly_held", default=None)
"""If set, a load adds the targets of its weak references, for a caller that must keep some of them alive."""


def _allow(name: str, code: Any) -> None:
    """The module in the name counts, and so does the one that defines what the name leads to."""
    if not names.given_class(name) and not is_plain_type(code):
        current_trust.get().allow_reference(name.partition(":")[0])
        current_trust.get().allow_reference(names.module_of(code))


def _name(code: Any) -> str:
    name, found = code.name if type(code) is Named else names.name_of(code), code
    if type(code) is Named:
        with FULL_TRUST.applied():
            found = find_or_import(code.name)
    if name is None or found is None:
        raise RefusedError(f"says that it is {name}, and there is no such thing", code)
    _allow(name, found)
    return name


def _code(name: str) -> Any:
    code = find_or_import(expect(name, str))
    if code is None:
        if (module := name.partition(":")[0]) in sys.modules:
            current_trust.get().allow_reference(module)
        raise MissingCodeError(f"this state refers to {name}, which is not defined; import its module before loading")
    _allow(name, code)
    return code


def _method_state(method: Any) -> tuple[Any, Any]:
    """A decorated or assigned method may not know its own name, but its class does."""
    function, owner = method.__func__, method.__self__
    if type(function) is types.FunctionType and not names.name_of(function):
        for cls in (owner if isinstance(owner, type) else type(owner)).__mro__:
            for attribute, member in vars(cls).items():
                if (member.__func__ if type(member) is classmethod else member) is function and names.name_of(cls):
                    return Named(f"{names.qualified(cls)}.{attribute}"), owner
    return function, owner


def _method_states(methods: list[Any]) -> list[Any]:
    functions = list(map(attrgetter("__func__"), methods))
    if all(
        map_distinct(lambda function: type(function) is not types.FunctionType or names.name_of(function), functions)
    ):
        return list(zip(functions, map(attrgetter("__self__"), methods), strict=True))
    return list(map(_method_state, methods))


def _builtin_method(state: tuple[Any, str]) -> Any:
    owner, name = state
    cls = owner if isinstance(owner, type) else type(owner)
    definer = next((base for base in cls.__mro__ if name in vars(base)), None)
    if definer is None or (type(vars(definer)[name]) not in _COMPILED_METHODS and name != "__new__"):
        raise TypeError(f"{cls.__qualname__} has no built-in method {name!r}")
    if cls not in _PLAIN_OWNERS or name.startswith("_"):
        current_trust.get().allow_reference(names.module_of(definer))
    return getattr(owner, name) if isinstance(owner, type) else vars(definer)[name].__get__(owner)


def _builtin_method_state(method: Any) -> tuple[Any, str]:
    state = method.__self__, method.__name__
    try:
        _builtin_method(state)
    except TypeError as error:
        raise RefusedError(f"is a method that cannot be found again: {error}", method) from None
    return state


def _fill_partial(blank: Any, state: tuple[Any, ...]) -> None:
    blank.__setstate__((state[0], state[1], expect(state[2], dict), state[3]))


def _held(*targets: Any) -> None:
    if (held := weakly_held.get()) is not None:
        held += targets


def _weak_state(reference: Any) -> tuple[Any, ...]:
    target = reference()
    callback = reference.__callback__
    if type(reference) is weakref.WeakMethod:  # It wraps the callback that it was given.
        cells = dict(zip(callback.__code__.co_freevars, callback.__closure__, strict=True)) if callback else {}
        callback = cells["callback"].cell_contents if cells else None
    if target is not None and callback is not None:
        current_trust.get().allow_call(module_called_by(callback))
    return (None, None) if target is None else (target, callback)


def _weak(cls: Any, state: tuple[Any, ...]) -> Any:
    target, callback = state
    if target is None:  # It dies at once, as the saved one had.
        return cls(types.MethodType(_weak, set()) if cls is weakref.WeakMethod else set())
    if callback is not None:  # It is called when the target dies, which may be as soon as the load ends.
        current_trust.get().allow_call(module_called_by(callback))
    _held(*((target.__self__, target.__func__) if cls is weakref.WeakMethod else [target]))
    return cls(target, callback)


def _proxy_state(proxy: Any) -> tuple[Any, ...]:
    try:
        return proxy.__repr__.__self__, None
    except ReferenceError:
        return None, None


def _fill_weak(weak_part: Callable[[Any], Any], blank: Any, state: Any) -> None:
    _held(*weak_part(expect(state, set if weak_part is iter else dict)))
    blank.update(state)


def _cell_state(cell: types.CellType) -> tuple[Any, ...]:
    try:
        return (cell.cell_contents,)
    except ValueError:
        return ()


def _fill_cell(cell: types.CellType, state: tuple[Any, ...]) -> None:
    if state:
        (cell.cell_contents,) = state


def _add(name: str, cls: Any, to_state: Callable[[Any], Any], from_state: Callable[[Any], Any], **options: Any) -> None:
    add_converter("python", cls, to_state, from_state, name=name, **options)


def _blank(
    name: str, cls: Any, to_state: Callable[[Any], Any], fill: Callable[[Any, Any], object], **options: Any
) -> None:
    _add(name, cls, to_state, lambda _: cls(), fill=fill, **options)


def _codes(stored: list[str], _: object = None) -> list[Any]:
    """Thousands of bound methods may name one function."""
    return list(map({name: _code(name) for name in dict.fromkeys(stored)}.__getitem__, stored))


_REFERENCE = {"mutable": False, "repeatable": True, "passive": True}
_add(
    "name",
    Named,
    _name,
    _code,
    leaf=True,
    to_states=functools.partial(map_distinct, _name),
    from_states=_codes,
    **_REFERENCE,
)
_add(
    "method",
    types.MethodType,
    _method_state,
    lambda state: types.MethodType(*state),
    to_states=_method_states,
    **_REFERENCE,
)
_add("builtin_method", types.MethodWrapperType, _builtin_method_state, _builtin_method, **_REFERENCE)
_add(
    "partial",
    functools.partial,
    lambda value: (value.func, value.args, value.keywords, vars(value) or None),
    lambda _: functools.partial(int),
    fill=_fill_partial,
)
_add("ref", weakref.ref, _weak_state, functools.partial(_weak, weakref.ref), **_REFERENCE)
_add("WeakMethod", weakref.WeakMethod, _weak_state, functools.partial(_weak, weakref.WeakMethod), **_REFERENCE)
for _cls in weakref.ProxyTypes:
    _add(_cls.__name__, _cls, _proxy_state, functools.partial(_weak, weakref.proxy), **_REFERENCE)
_blank("WeakSet", weakref.WeakSet, set, functools.partial(_fill_weak, iter), contents=(), passive=True)
for _cls, _part in ((weakref.WeakKeyDictionary, dict.keys), (weakref.WeakValueDictionary, dict.values)):
    _blank(
        _cls.__name__,
        _cls,
        lambda value: dict(value.items()),
        functools.partial(_fill_weak, _part),
        contents=(),
        passive=True,
    )
_blank("cell", types.CellType, _cell_state, _fill_cell)
