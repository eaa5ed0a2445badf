"""The one table of types: the handlers that were added to it, and those that it derives from a live value's class."""

import enum
import importlib
import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from dataclasses import dataclass, replace
from functools import cached_property, partial
from itertools import repeat
from operator import attrgetter
from types import BuiltinFunctionType, FunctionType, ModuleType
from typing import Any, Protocol, TypeVar

import numpy as np

from pagestore.errors import UsageError
from pagestore.values import dtypes, hooks, instances, names, stand_ins
from pagestore.values.bulk import Tags, as_list, deal, gather, map_distinct, merge_groups, number_keys, number_types
from pagestore.values.handler import Handler, RefusedError
from pagestore.values.names import MissingCodeError
from pagestore.values.nodes import SCALAR_TYPES

Class = TypeVar("Class", bound=type)

USER = "user."
_CACHED_HASH = "_attrs_cached_hash"
# Our own modules of converters, which are imported when a value or a name first calls for them.
FAMILIES = {
    "python": ("python", "code"),
    "torch": ("torch", "torch_objects"),
    **{package: (package,) for package in ("numpy", "pandas", "scipy", "jax", "xarray", "polars", "pyarrow")},
}
ARRAY_LIKE = frozenset(
    {"torch.Tensor", "torch.Parameter", "jax.Array", "xarray.Variable", "xarray.DataArray"}
    | {"pandas.Series", "polars.Series", "pyarrow.Array", "pyarrow.ChunkedArray"}
)
"""Converters whose state is a tuple. If its first item is an array, that holds exactly the value's cells."""
TABLE_LIKE = frozenset(
    {"xarray.Dataset", "xarray.DataTree", "polars.DataFrame", "pyarrow.Table", "pyarrow.RecordBatch"}
)
"""Converters whose state is a tuple. If its first item is a dict, that holds the value's columns or variables."""
TENSOR_STEPS = None, "requires_grad", "grad", None
"""The steps by which a path reaches the first items of the state of one of PyTorch's tensors."""


def _container(cls: Any, fill: Callable[[Any, Any], object] | None = None) -> Handler:
    return Handler("container", cls.__name__, cls, from_state=cls, fill=fill, mutable=fill is not None)


SCALAR = Handler("scalar", "scalar", object, mutable=False, leaf=True)
DICT, LIST, SET = _container(dict, dict.update), _container(list, list.extend), _container(set, set.update)
TUPLE, FROZENSET = _container(tuple), _container(frozenset)
ARRAY = Handler("array", "ndarray", np.ndarray)
_ANY_ARRAY = replace(ARRAY, choose=lambda array: converter_named(OBJECT_ARRAY) if array.dtype.hasobject else ARRAY)

OBJECT_ARRAY = "numpy.ndarray"
"""The name of the converter for arrays whose items are pointers."""

_by_name = {handler.name: handler for handler in (DICT, LIST, SET, TUPLE, FROZENSET, ARRAY)}
_by_class = {handler.cls: handler for handler in (*_by_name.values(), _ANY_ARRAY)} | dict.fromkeys(SCALAR_TYPES, SCALAR)
_by_base: dict[type, Handler] = {}
_derivers: dict[type, Callable[[Any, str | None], Handler | None]] = {}
_omitted: dict[type, tuple[str, ...]] = {np.memmap: ("_mmap",)}  # Its cells are saved, and its file is not.
_imported: set[str] = set()
_registrations: dict[type, Callable[[], object]] = {}
_adapter: ContextVar["Adapter | None"] = ContextVar("adapter", default=None)


class Adapter(Protocol):
    """What an engine's adapter knows better than the table. None leaves the choice to the table."""

    def for_instances(self, cls: type) -> Handler | None: ...

    def for_class(self, cls: type) -> Handler | None:
        """For a class that is itself in the state, and has no name."""


class Placeholder:
    """A value of pagestore's own that takes the place of another in a state, and says which handler it needs."""

    handler: Handler

    def opened(self) -> Any:
        """What a path that goes into it indexes."""
        return self


def add_handler(handler: Handler, cls: type | None = None) -> None:
    """Use the handler for its name and for `cls`, by default its own class unless that has nodes of its own."""
    _by_name[handler.name] = handler
    if cls or handler.cls not in (*SCALAR_TYPES, np.ndarray):
        _by_class[cls or handler.cls] = handler


def add_deriver(base: type, derive: Callable[[Any, str | None], Handler | None]) -> None:
    """For a library's class that has subclasses. Given one and its name, `derive` makes its handler, or declines."""
    _derivers[base] = derive


def derived_by_library(cls: type, name: str | None) -> Handler | None:
    for base in cls.__mro__[:-1]:
        _load_family(base.__module__)
    derive = next((_derivers[base] for base in cls.__mro__ if base in _derivers), None)
    return derive(cls, name) if derive else None


def register(
    cls: Class,
    to_state: Callable[[Any], Any] | None = None,
    from_state: Callable[[Any], Any] | None = None,
    *,
    name: str | None = None,
    mutable: bool = True,
    subclasses: bool = False,
    omit: Iterable[str] = (),
) -> Class:
    """Change how a class is saved, in this process. Ordinary classes need no registering.

    Args:
        cls: The class. It is also returned, so this works as a decorator.
        to_state: Gives anything that can be saved in place of a value. It needs `from_state` too.
        from_state: Builds the value again from what `to_state` gave. It needs no `trust=`.
        name: The name to save the class under, and to load it by. The default is `module:QualifiedName`. Without the
            two functions, use it for a class that is defined in a function or was saved under another name.
        mutable: False if it does not matter whether two equal values are one object.
        subclasses: Whether the two functions also serve subclasses that are not registered themselves.
        omit: Attributes to leave out of this class and its subclasses, such as an open file. They load as None.

    Raises:
        UsageError: The class is built in, or the arguments do not go together.
    """
    if not isinstance(cls, type):
        raise UsageError(f"register takes a class, not a {type(cls).__name__}")
    if cls.__module__ == "builtins" or cls is np.ndarray:
        raise UsageError(f"{cls.__name__} is built in, and how it is stored cannot be changed")
    omit = (omit,) if isinstance(omit, str) else tuple(omit)
    name = name or names.qualified(cls)
    options: dict[str, Any] = {"name": name, "mutable": mutable, "subclasses": subclasses, "omit": omit}
    again = partial(register, cls, to_state, from_state, **options)
    if to_state is None and from_state is None and not subclasses:
        _registrations[cls] = again
        names.registered_classes[name] = cls
        if omit:
            _omitted[cls] = omit
        return cls
    if to_state is None or from_state is None or omit:
        raise UsageError(f"registering {cls.__qualname__} takes both to_state and from_state, or else omit")
    _load_family(cls.__module__)  # Or it would later replace the user's handler.
    replaced = _by_name.get(USER + name)
    if replaced and names.qualified(replaced.cls) != names.qualified(cls) and _by_class.get(replaced.cls) is replaced:
        del _by_class[replaced.cls]  # Its values would load as the new class.
        _by_base.pop(replaced.cls, None)
    adopt = _adopt if mutable and instances.built_in_base(cls) is object else None
    add_handler(Handler("converted", USER + name, cls, to_state, from_state, mutable=mutable, adopt=adopt))
    _by_base.pop(cls, None)
    if subclasses:
        _by_base[cls] = _by_class[cls]
    _registrations[cls] = again
    return cls


def registrations() -> list[Callable[[], object]]:
    """The calls of `register` so far, for another process to make again."""
    return list(_registrations.values())


def is_registered(cls: type) -> bool:
    return any(base in _registrations for base in cls.__mro__)


def omitted_from(cls: type) -> tuple[str, ...]:
    omitted = tuple(name for base in cls.__mro__ for name in _omitted.get(base, ()))
    # attrs can cache a hash, which holds only in the process that made it.
    hasher = getattr(cls.__hash__, "__code__", None) if hasattr(cls, "__attrs_attrs__") else None
    return (*omitted, _CACHED_HASH) if hasher and _CACHED_HASH in hasher.co_names else omitted


@contextmanager
def adapted(adapter: Adapter) -> Iterator[None]:
    """Within this, a save asks `adapter` before it derives a handler of its own."""
    token = _adapter.set(adapter)
    try:
        yield
    finally:
        _adapter.reset(token)


def _adopt(blank: Any, value: Any) -> None:
    if type(blank) is not type(value):
        blank.__class__ = type(value)
    attributes = instances.Attributes(type(value))
    attributes.update(blank, attributes.of(value))
    if type(value).__dictoffset__:  # What `from_state` has tied to the other instance then acts on this one's state.
        object.__setattr__(value, "__dict__", vars(blank))


@dataclass
class Table:
    """The table as one save sees it. Classes can change between saves, so what it derives from them ends with it."""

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
        """The table is on a cycle, and must not keep the state's objects alive until Python's collector comes."""
        vars(self).clear()

    def fresh(self) -> "Table":
        return Table(self.allow_pickle)

    def of(self, value: Any) -> Handler:
        handler = self.for_class(type(value))
        return handler.choose(value) if handler.choose else handler

    def for_class(self, cls: type) -> Handler:
        return _by_class.get(cls) or self._derived.get(cls) or self._derived.setdefault(cls, self._derive(cls))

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
        """A hook runs once in a save, however many passes that takes, and its fresh objects keep their identity."""
        return handler.states(values) if handler.repeatable else [self._state(handler, value) for value in values]

    def state(self, handler: Handler, value: Any) -> Any:
        """A value's state, for a look that does not count as a place that holds it."""
        return handler.to_state(value) if handler.repeatable else self._kept(handler, value, 0)

    def start_pass(self) -> None:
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
        if issubclass(cls, Placeholder | stand_ins.StandIn):
            return replace(SCALAR, choose=lambda value: value.handler)
        _load_family("python" if cls is hooks.Named else cls.__module__)
        if found := _by_class.get(cls) or next((_by_base[base] for base in cls.__mro__ if base in _by_base), None):
            return found
        is_number = issubclass(cls, np.number | np.bool_ | np.datetime64) and cls.__module__ == "numpy"
        if is_number or (issubclass(cls, np.generic) and cls.__module__ == dtypes.ML):
            return Handler("number", f"{cls.__module__}.{cls.__name__}", cls, mutable=False, leaf=True)
        if issubclass(cls, np.dtype):  # Another library's. All dtypes are stored alike.
            return converter_named("numpy.VoidDType")
        if issubclass(cls, type | ModuleType) or cls in (FunctionType, BuiltinFunctionType):
            return replace(SCALAR, choose=self._for_code)
        if (adapter := _adapter.get()) and (found := adapter.for_instances(cls)):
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
            and (adapter := _adapter.get())
            and (found := adapter.for_class(code))
        ):
            return found
        cls = type if isinstance(code, type) else type(code)
        if cls not in self._by_value:
            what = "a class that" if isinstance(code, type) else f"a {cls.__name__} that"
            self._by_value[cls] = self._pickled(cls, (), what, "TheClass" if isinstance(code, type) else None)
        return self._by_value[cls]

    def _pickled(self, cls: type, omit: tuple[str, ...], what: str, to_register: str | None) -> Handler:
        if self.allow_pickle:
            return self._code.handler(cls, omit)
        call = f"call pagestore.register({to_register}), " if to_register else ""
        reason = (
            f"is {what} cannot be found by its name; define it at the top of a module, {call}"
            "or save with allow_pickle=True"
        )
        return Handler("pickled", names.qualified(cls), cls, partial(_refuse, reason))


def _choices(choose: Callable[[Any], Handler], values: list[Any]) -> Iterable[Handler]:
    if type(values[0]) is np.ndarray and not any(map(attrgetter("dtype.hasobject"), values)):
        values = values[:1]  # An array's handler depends on that alone.
    return map_distinct(choose, values) if type(values[0]) is FunctionType else map(choose, values)


def _refuse(reason: str, value: Any) -> None:
    raise RefusedError(reason, value, can_be_omitted=True)


def converter_named(name: str) -> Handler:
    """The handler that was added under this name."""
    if name not in _by_name:
        try:
            _load_family(name)
        except ImportError as error:
            raise MissingCodeError(f"this state holds a {name}; install {error.name} to load it") from None
    if name not in _by_name:
        shown = name.removeprefix(USER)
        raise MissingCodeError(f"this state holds a {shown!r}; call pagestore.register for it before loading")
    return _by_name[name]


def _load_family(dotted: str) -> None:
    package = str(dotted).partition(".")[0]
    family = "python" if package in sys.stdlib_module_names else package
    if family in FAMILIES and family not in _imported:
        for module in FAMILIES[family]:
            importlib.import_module(f"pagestore.values.converters.{module}")
        _imported.add(family)


def own_converter(name: str) -> Handler | None:
    """One of pagestore's converters for Python or NumPy, which need nothing that may be missing."""
    with suppress(MissingCodeError):
        return converter_named(name) if name.startswith(("python.", "numpy.")) else None
    return None
