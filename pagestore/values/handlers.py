"""The one table of types: the built-in handlers, the converters, and what users register.

To add a library's types, write a module in `converters` and name it in `FAMILIES`. For a class that is not in this
table, `classifier` derives a handler.
"""

import importlib
import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from dataclasses import replace
from functools import partial
from typing import Any, Protocol, TypeVar

import numpy as np

from pagestore.errors import UsageError
from pagestore.values import instances, names
from pagestore.values.handler import Handler
from pagestore.values.names import MissingCodeError
from pagestore.values.nodes import SCALAR_TYPES

Class = TypeVar("Class", bound=type)

USER = "user."  # starts the stored name of a converter that `register` made
_CACHED_HASH = "_attrs_cached_hash"
# For each library, its modules in `converters`. They are imported when a value or a stored name first needs them.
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
handlers_by_class = {handler.cls: handler for handler in (*_by_name.values(), _ANY_ARRAY)} | dict.fromkeys(
    SCALAR_TYPES, SCALAR
)
_by_base: dict[type, Handler] = {}
_derivers: dict[type, Callable[[Any, str | None], Handler | None]] = {}
_omitted: dict[type, tuple[str, ...]] = {np.memmap: ("_mmap",)}  # Its cells are saved, and its file is not.
_imported: set[str] = set()
_registered: set[type] = set()
_registrations: dict[tuple[type, str, str], Callable[[], object]] = {}  # by class, name and what the call sets
current_adapter: ContextVar["Adapter | None"] = ContextVar("adapter", default=None)


class Adapter(Protocol):
    """Lets an engine's adapter choose handlers during a save. A method returns None to leave the choice as it is."""

    def for_instances(self, cls: type) -> Handler | None:
        """The handler for instances of a class that is not in the table."""

    def for_class(self, cls: type) -> Handler | None:
        """The handler for a class that the state holds as a value, and that cannot be found by a name."""


class Placeholder:
    """A value of pagestore's own that takes the place of another in a state, and says which handler it needs."""

    handler: Handler

    def opened(self) -> Any:
        """The real value, or whatever else a path that goes into this placeholder should index."""
        return self


def add_handler(handler: Handler, cls: type | None = None) -> None:
    """Make the handler load its name and save `cls`, which by default is the handler's own class.

    The converters for `int`, `str` and `ndarray` get only their names, since most values of those have nodes of their
    own.
    """
    _by_name[handler.name] = handler
    if cls or handler.cls not in (*SCALAR_TYPES, np.ndarray):
        handlers_by_class[cls or handler.cls] = handler


def added_handler(cls: type) -> Handler | None:
    """The handler that was added for this class, or registered for one of its bases with `subclasses=True`."""
    return handlers_by_class.get(cls) or next((_by_base[base] for base in cls.__mro__ if base in _by_base), None)


def add_deriver(base: type, derive: Callable[[Any, str | None], Handler | None]) -> None:
    """Have `derive(cls, name)` make the handler for each subclass of a library's class, or decline with None."""
    _derivers[base] = derive


def derived_by_library(cls: type, name: str | None) -> Handler | None:
    """The handler that the nearest base's function from `add_deriver` makes for this class, if any."""
    for base in cls.__mro__[:-1]:
        import_converters(base.__module__)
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
        cls: The class. With no other argument, this works as a decorator.
        to_state: Gives anything that can be saved in place of a value. It needs `from_state` too.
        from_state: Builds the value again from what `to_state` gave. It needs no `trust=`.
        name: The name to save the class under, and to load it by. The default is `module:QualifiedName`. Without the
            two functions, use it for a class that is defined in a function or was saved under another name.
        mutable: False if it does not matter whether two equal values are one object.
        subclasses: Whether the two functions also serve subclasses that are not registered themselves.
        omit: Attributes to leave out of this class and its subclasses, such as an open file. They load as None.

    Returns:
        The class.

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
        _note_registration(cls, name, "omit" if omit else "name", again)
        names.registered_classes[name] = cls
        if omit:
            _omitted[cls] = omit
        return cls
    if to_state is None or from_state is None or omit:
        raise UsageError(f"registering {cls.__qualname__} takes both to_state and from_state, or else omit")
    import_converters(cls.__module__)  # Imported later, our converter would replace the user's.
    replaced = _by_name.get(USER + name)
    if (
        replaced
        and names.qualified(replaced.cls) != names.qualified(cls)
        and handlers_by_class.get(replaced.cls) is replaced
    ):
        del handlers_by_class[replaced.cls]  # Its values would load as the new class.
        _by_base.pop(replaced.cls, None)
    adopt = _adopt if mutable and instances.built_in_base(cls) is object else None
    add_handler(Handler("converted", USER + name, cls, to_state, from_state, mutable=mutable, adopt=adopt))
    _by_base.pop(cls, None)
    if subclasses:
        _by_base[cls] = handlers_by_class[cls]
    _note_registration(cls, name, "functions", again)
    return cls


def _note_registration(cls: type, name: str, what: str, again: Callable[[], object]) -> None:
    """Calls for one class add up, so a call takes the place only of an earlier one that set the same thing."""
    _registered.add(cls)
    _registrations.pop((cls, name, what), None)  # They are made again in order, and the last one wins.
    _registrations[cls, name, what] = again


def registrations() -> list[Callable[[], object]]:
    """The calls of `register` so far, for another process to make again."""
    return list(_registrations.values())


def is_registered(cls: type) -> bool:
    """Whether `register` was called for the class or for one of its bases."""
    return not _registered.isdisjoint(cls.__mro__)


def omitted_from(cls: type) -> tuple[str, ...]:
    """The attributes that are saved as None for instances of this class."""
    omitted = tuple(name for base in cls.__mro__ for name in _omitted.get(base, ()))
    # attrs can cache a hash, which holds only in the process that made it.
    hasher = getattr(cls.__hash__, "__code__", None) if hasattr(cls, "__attrs_attrs__") else None
    return (*omitted, _CACHED_HASH) if hasher and _CACHED_HASH in hasher.co_names else omitted


@contextmanager
def adapted(adapter: Adapter) -> Iterator[None]:
    """Within this, a save asks `adapter` before it derives a handler of its own."""
    token = current_adapter.set(adapter)
    try:
        yield
    finally:
        current_adapter.reset(token)


def _adopt(blank: Any, value: Any) -> None:
    """Make a blank that already stands in a cycle into the value that `from_state` has built."""
    if type(blank) is not type(value):
        blank.__class__ = type(value)
    attributes = instances.Attributes(type(value))
    attributes.update(blank, attributes.of(value))
    if type(value).__dictoffset__:  # What `from_state` has tied to the other instance then acts on this one's state.
        object.__setattr__(value, "__dict__", vars(blank))


def converter_named(name: str) -> Handler:
    """The handler that was added under this name. Raises `MissingCodeError`, with the cure, if there is none."""
    if name not in _by_name:
        try:
            import_converters(name)
        except ImportError as error:
            raise MissingCodeError(f"this state holds a {name}; install {error.name} to load it") from None
    if name not in _by_name:
        shown = name.removeprefix(USER)
        raise MissingCodeError(f"this state holds a {shown!r}; call pagestore.register for it before loading")
    return _by_name[name]


def import_converters(dotted: str) -> None:
    """Import our converters for the library that a dotted name starts with, if we have any."""
    package = str(dotted).partition(".")[0]
    family = "python" if package in sys.stdlib_module_names else package
    if family in FAMILIES and family not in _imported:
        for module in FAMILIES[family]:
            importlib.import_module(f"pagestore.values.converters.{module}")
        _imported.add(family)


def own_converter(name: str) -> Handler | None:
    """The converter of this name if it is for Python or NumPy, which are always installed. Otherwise None."""
    with suppress(MissingCodeError):
        return converter_named(name) if name.startswith(("python.", "numpy.")) else None
    return None
