"""Handlers for values that say how they are saved, through pickle's protocol, and for code that has no name.

No pickle is written. What `__reduce__` returns is stored as ordinary values, in the state
`(function, arguments, attributes, list items, dict items, setter, packages)`, and a load makes the calls that
pickle would. The packages are those whose code that calls. They are for listing only: a load checks for itself.
"""

import copyreg
import io
import pickle
import sys
import weakref
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from types import FunctionType, GeneratorType, NoneType
from typing import Any

from pagestore.errors import EnvironmentMismatchError
from pagestore.values.handler import Handler, RefusedError
from pagestore.values.instances import Attributes, allow_calls, hook_modules, without
from pagestore.values.names import PYTHON, MissingCodeError, module_of, package_of, qualified
from pagestore.values.trust import current_trust, is_built_in_error, module_called_by

_SAVING = "__reduce_ex__", "__reduce__", "__getstate__", "__getnewargs__", "__getnewargs_ex__"
_GENERATED = "dataclasses", "attr._make"  # Their hooks only copy slots, which needs no call.
_NEW, _NEW_WITH_KEYWORDS = "new", "new with keywords"
_FUNCTIONS: dict[Any, str] = {vars(copyreg)["__newobj__"]: _NEW, vars(copyreg)["__newobj_ex__"]: _NEW_WITH_KEYWORDS}
_PROTOCOL = 4  # Under 5, buffers come as `PickleBuffer`s, which are no values.
_HEAD = 2
PASSED_OVER = ("hooks passed over",)
"""Stored as a class's fields if an adapter saved its instances as attributes, although the class has hooks."""
_module_with = vars(pickle)["whichmodule"]

_unfilled_classes: weakref.WeakSet[type] = weakref.WeakSet()


@dataclass(frozen=True)
class Named:
    """In a state, stands for the object of this name."""

    name: str


def has_hooks(cls: type, base: type) -> bool:
    """Whether the class takes over from `base` how it is saved or restored."""
    hooks = (
        vars(each).get(hook) for each in cls.__mro__ if each not in base.__mro__ for hook in (*_SAVING, "__setstate__")
    )
    return cls in copyreg.dispatch_table or any(
        hook is not None and getattr(hook, "__module__", None) not in _GENERATED for hook in hooks
    )


def reduced_handler(cls: type, name: str, omit: tuple[str, ...] = ()) -> Handler:
    """For a class whose instances are created by the call that their `__reduce__` gives."""
    return Handler("reduced", name, cls, partial(_state, _reduce, omit), _create, _fill, _HEAD)


def reduces_itself(cls: Any) -> bool:
    """Whether the class has a `__reduce__` or `__reduce_ex__` other than that of `object`, or one in `copyreg`."""
    is_default = cls.__reduce_ex__ is object.__reduce_ex__ and cls.__reduce__ is object.__reduce__
    return not is_default or cls in copyreg.dispatch_table


def starts_blank(cls: Any, base: type) -> bool:
    """Whether the class's hooks only deal with its state, and leave it to pickle to create an empty instance."""
    takes_arguments = hasattr(cls, "__getnewargs__") or hasattr(cls, "__getnewargs_ex__")
    is_plain = base in (object, dict, list) and cls.__new__ is base.__new__
    return is_plain and not (takes_arguments or reduces_itself(cls))


def hooked_handler(cls: type, name: str, base: Any, omit: tuple[str, ...] = ()) -> Handler:
    """For a class that `starts_blank`. Its state has no function and no arguments."""
    allow_calls(hook_modules(cls, "__del__"))

    def to_state(value: Any) -> tuple[Any, ...]:
        return None, (), *_state(_reduce, omit, value)[_HEAD:]

    return Handler("hooked", name, cls, to_state, lambda _: base.__new__(cls), _fill)


def gained_setstate_handler(cls: Any, name: str, kind: str) -> Handler | None:
    """For instances that were saved as attributes, if their class has since gained a `__setstate__`."""
    setter = getattr(cls, "__setstate__", None)
    if setter is None or getattr(setter, "__module__", None) in _GENERATED:
        return None
    modules = hook_modules(cls, "__setstate__", "__del__")
    # Format 1 passed over a dataclass's hooks, so there this one may expect another state, and needed no trust.
    has_own_state = cls.__getstate__ is not object.__getstate__
    if kind == "dataclass" and (has_own_state or not all(map(current_trust.get().covers, modules))):
        return None
    allow_calls(modules)
    slots = Attributes(cls).slots

    def fill(value: Any, attributes: dict[str, Any]) -> None:
        in_slots = {name: attributes.pop(name) for name in slots if name in attributes}
        setter(value, (attributes or None, in_slots) if in_slots else attributes)

    return Handler("hooked", name, cls, from_state=lambda _: object.__new__(cls), fill=fill)


def pickled_handler(cls: type, reduce: Callable[[Any], Any], omit: tuple[str, ...] = ()) -> Handler:
    """For code by value, and for instances of a class that is."""
    return Handler("pickled", qualified(cls), cls, partial(_state, reduce, omit), _create, _fill, _HEAD, (PYTHON,))


def reduce_to_attributes(attributes: Callable[[Any], dict[str, Any]], value: Any) -> tuple[Any, ...]:
    """A reduction that passes over the class's own hooks."""
    return _NEW, (type(value),), attributes(value), None, None, _set_attributes


def _set_attributes(value: Any, attributes: dict[str, Any]) -> None:
    Attributes(type(value)).update(value, attributes)


def stored_handler(kind: Any, name: str, fields: list[str]) -> Handler:
    """The handler that loads reduced or pickled values. Their states say what to call, so it needs no class."""
    if kind == "pickled":
        require_consent(fields[0])
    return Handler(kind, name, object, from_state=_create, fill=_fill, head=_HEAD, fields=tuple(fields))


def require_consent(python: str) -> None:
    """Raise unless pickled code may be loaded, and was pickled by this version of Python."""
    if not current_trust.get().everything:
        raise MissingCodeError(
            "this state holds pickled code, and loading that runs it; "
            "pass allow_pickle=True if you trust whoever wrote it"
        )
    if python != PYTHON:
        raise EnvironmentMismatchError(f"this state was pickled by {python}; load it there, not on {PYTHON}")


class CodeByValue:
    """Takes lambdas, closures and local classes apart with cloudpickle's reducers, for one save."""

    def __init__(self) -> None:
        import cloudpickle

        self._pickler = cloudpickle.Pickler(io.BytesIO(), _PROTOCOL)

    def knows(self, cls: type) -> bool:
        """Whether the class is a part of code, such as a property. Files are left out, which cloudpickle would copy."""
        return cls in self._pickler.dispatch_table and cls not in copyreg.dispatch_table and cls is not io.TextIOWrapper

    def handler(self, cls: type, omit: tuple[str, ...] = ()) -> Handler:
        return pickled_handler(cls, self._reduce, omit)

    def _reduce(self, value: Any) -> Any:
        if isinstance(value, type):
            # Not `reducer_override`, which finds some of these by a name that `name_of` has turned down.
            make, arguments, state, _, _, setter = sys.modules["cloudpickle.cloudpickle"]._dynamic_class_reduce(value)
            return _make_class, (make, *arguments), (setter, state), None, None, _fill_class
        if type(value) is FunctionType:
            make, arguments, *rest = self._pickler._dynamic_function_reduce(value)
            # With the real cells, closures that share a variable still do.
            return make, (*arguments[:-1], value.__closure__), *rest
        return self._pickler.dispatch_table[type(value)](value) if self.knows(type(value)) else _reduce(value)


def _make_class(make: Callable[..., type], *arguments: Any) -> type:
    """Create a pickled class. If this process saved it, cloudpickle gives the live one, which must not be filled."""
    alive = set(sys.modules["cloudpickle.cloudpickle"]._DYNAMIC_CLASS_TRACKER_BY_ID.values())
    cls = make(*arguments)
    if cls not in alive:
        _unfilled_classes.add(cls)
    return cls


def _fill_class(cls: type, state: tuple[Callable[[type, Any], object], Any]) -> None:
    if cls in _unfilled_classes:
        _unfilled_classes.discard(cls)
        state[0](cls, state[1])


def _reduce(value: Any) -> Any:
    cls: Any = type(value)
    if issubclass(cls, io.IOBase | GeneratorType) and not issubclass(cls, io.StringIO | io.BytesIO):
        raise TypeError("it is a running generator" if cls is GeneratorType else "it is a file")
    return copyreg.dispatch_table.get(cls, lambda _: cls.__reduce_ex__(value, _PROTOCOL))(value)


def _state(reduce: Callable[[Any], Any], omit: tuple[str, ...], value: Any) -> tuple[Any, ...]:
    """The state that the module's docstring describes. An eighth item has any attributes that the reduction dropped."""
    try:
        stream = "sys:stdout" if value is sys.stdout else "sys:stderr" if value is sys.stderr else None
        reduced = stream or reduce(value)
        if isinstance(reduced, str):
            return Named(stream or f"{_module_with(value, reduced)}:{reduced}"), None, None, None, None, None, ""
        padded: list[Any] = [*reduced, *[None] * (6 - len(reduced))]
        function, arguments, state, items, pairs, setter = padded
        items, pairs = None if items is None else list(items), None if pairs is None else _as_dict(list(pairs))
    except (MemoryError, RecursionError, RefusedError):
        raise
    except Exception as error:  # It ran the object's own code.
        reason = f"is a {type(value).__qualname__}, which cannot be saved ({error})"
        raise RefusedError(reason, value, can_be_omitted=True) from error
    state = _omitting(state, omit) if omit else state
    function = _FUNCTIONS.get(function, function) if type(function) is FunctionType else function
    saved = function, tuple(arguments), state, items or None, pairs or None, setter
    modules = _creating_modules(saved) | _filling_modules(type(value), saved)
    allow_calls(modules)
    dropped = without(_dropped_attributes(value, state), omit)
    return *saved, " ".join(sorted(set(map(package_of, modules)))), *[dropped] * bool(dropped)


def _omitting(state: Any, omit: tuple[str, ...]) -> Any:
    """Set attributes to None in a hook's state: a dict, pickle's pair of dicts, or pydantic's with a "__dict__"."""
    if type(state) is tuple:
        return tuple(without(part, omit) if type(part) is dict else part for part in state)
    if type(state) is dict and type(state.get("__dict__")) is dict:
        state = state | {"__dict__": without(state["__dict__"], omit)}
    return without(state, omit) if type(state) is dict else state


def _dropped_attributes(value: Any, state: Any) -> dict[str, Any]:
    """The attributes that the `__reduce__` of `defaultdict`, `Counter` and the like leaves out for a subclass."""
    cls = type(value)
    if not cls.__dictoffset__ or type(state) is dict or cls in copyreg.dispatch_table:
        return {}
    definer = next(base for base in cls.__mro__ if "__reduce__" in vars(base) or "__reduce_ex__" in vars(base))
    if definer in (object, cls) or package_of(module_of(definer)) not in sys.stdlib_module_names:
        return {}
    has_own_hook = any("__getstate__" in vars(base) for base in cls.__mro__ if base not in definer.__mro__)
    return {} if has_own_hook else dict(vars(value))


def _as_dict(pairs: list[Any]) -> Any:
    """The pairs as a dict, which a path can index.

    They stay pairs if a dict cannot hold their keys or tell them apart.
    """
    try:
        return mapping if len(mapping := dict(pairs)) == len(pairs) else pairs
    except TypeError:
        return pairs


def _creating_modules(head: tuple[Any, ...]) -> set[str]:
    """The modules whose code `_create` calls."""
    function, arguments = head[:_HEAD]
    if type(function) is str:
        return hook_modules(arguments[0], "__new__", "__del__")
    return set() if is_built_in_error(function) else {module_called_by(function)}


def _filling_modules(cls: type, state: tuple[Any, ...]) -> set[str]:
    """The modules whose code `_fill` calls."""
    attributes, items, pairs, setter = state[2:6]
    hooks = ["extend", "append"] * bool(items) + ["__setitem__"] * bool(pairs)
    hooks += ["__setstate__"] * (setter is None and attributes is not None)
    return hook_modules(cls, *hooks) | (set() if setter is None else {module_called_by(setter)})


def _create(head: tuple[Any, ...]) -> Any:
    function, arguments = head
    if arguments is None:
        return function
    _require_types([arguments], tuple)
    if type(function) is str and not issubclass(type(arguments[0]), type):
        raise TypeError("it names no class")
    allow_calls(_creating_modules(head))
    if type(function) is not str:
        return function(*arguments)
    cls, positional, keywords = (arguments[0], arguments[1:], {}) if function == _NEW else arguments
    _require_types([positional], tuple)
    _require_types([keywords], dict)
    return cls.__new__(cls, *positional, **keywords)


def _fill(value: Any, state: tuple[Any, ...]) -> None:
    _, arguments, attributes, items, pairs, setter, _, *dropped = state
    if arguments is None:
        return
    _require_types([items, pairs], list, dict, NoneType)
    cls = type(value)  # Hooks are looked up here, since a blank instance's `__getattr__` may never return.
    allow_calls(_filling_modules(cls, state))
    for part in dropped:
        Attributes(cls).update(value, dict(dict.items(part)))
    if items and hasattr(cls, "extend"):
        cls.extend(value, items)
    elif items:
        for item in items:
            cls.append(value, item)
    for key, item in pairs.items() if type(pairs) is dict else pairs or ():
        value[key] = item
    if attributes is None:
        return
    if setter := setter or getattr(cls, "__setstate__", None):
        setter(value, attributes)
    else:
        for part in attributes if type(attributes) is tuple else [attributes]:
            if part is not None:  # `__getstate__` may give a subclass of dict, even the value itself.
                Attributes(cls).update(value, dict(dict.items(part)))


def _require_types(parts: list[Any], *types: type) -> None:
    """Check parts of a stored state before use, since iterating over a forged object could call its code."""
    if not all(type(part) in types for part in parts):
        raise TypeError("its state is not what __reduce__ gives")
