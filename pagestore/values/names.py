"""How code is named in a store and found again, and whose code a load may refer to or call."""

import importlib
import os
import sys
import types
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from types import MethodType, ModuleType
from typing import Any

import numpy as np
import numpy.rec  # `recarray` claims this module, which NumPy imports only when it is first used.

from pagestore.errors import UnsupportedValueError

PYTHON = f"{sys.implementation.name} {sys.version_info.major}.{sys.version_info.minor}"
_PLAIN_TYPES = object, type(None), bool, int, float, complex, str, bytes, list, tuple, dict, set, frozenset
_ACTIVATIONS = "torch.nn.functional:relu", "torch._C._nn:gelu"

registered_classes: dict[str, type] = {}
"""Classes that `register` gave a name, which is looked up before any module."""
_UNLISTED = {f"builtins:{cls.__name__}": cls for cls in vars(types).values() if type(cls) is type}
"""The interpreter's own types, such as that of None, which the module that they claim does not list."""


class MissingCodeError(UnsupportedValueError):
    """A load needs code that is not there, or that it may not use."""


class UntrustedError(MissingCodeError):
    """A load needs a package that is not in `trust=`."""

    def __init__(self, trust: "Trust", packages: set[str], what: str = "state") -> None:
        super().__init__(trust, packages, what)
        self.packages = packages

    def __str__(self) -> str:
        trust, packages, what = self.args
        return (
            f"loading this {what} uses code of {', '.join(sorted(packages))}; if you trust whoever writes to this "
            f"store, open it with trust={sorted({*trust.packages, *packages})}"
        )


@dataclass(frozen=True)
class Trust:
    """The one place that decides whether stored data may lead to a module's code."""

    packages: Iterable[str] = ()
    everything: bool = False
    lacking: set[str] | None = None  # A save collects what is not trusted here; a load raises instead.

    def covers(self, module: str) -> bool:
        return self.everything or package_of(module) in map(package_of, self.packages)

    def allow_call(self, module: str) -> None:
        if self.covers(module):
            return
        if self.lacking is None:
            raise UntrustedError(self, {package_of(module)})
        self.lacking.add(package_of(module))

    def allow_reference(self, module: str) -> None:
        if not (self.everything or is_own(module)):
            self.allow_call(module)

    def applied(self) -> "_Applied":
        """Within a `with` block, make this the trust that handlers consult."""
        return _Applied(self)


class _Applied:
    def __init__(self, trust: Trust) -> None:
        self._trust = trust

    def __enter__(self) -> None:
        self._token = current_trust.set(self._trust)

    def __exit__(self, *_: object) -> None:
        current_trust.reset(self._token)


NO_TRUST, FULL_TRUST = Trust(), Trust(everything=True)
current_trust: ContextVar[Trust] = ContextVar("current_trust", default=NO_TRUST)


def package_of(module: str) -> str:
    """The standard library's compiled halves, such as `_operator`, count as the modules that people import."""
    package = module.partition(".")[0]
    public = package.removeprefix("_")
    return public if package in sys.stdlib_module_names and public in sys.stdlib_module_names else package


def is_own(module: str) -> bool:
    """Whether the module is the program's: imported, and neither in the standard library nor installed."""
    if module == "__main__":
        return True
    found = sys.modules.get(module)
    if not isinstance(found, ModuleType) or package_of(module) == "pagestore":
        return False
    if isinstance(file := vars(found).get("__file__"), str):
        return not _is_library_file(file, module.count("."))
    package = package_of(module)
    return is_own(package) if package != module else module not in sys.stdlib_module_names


@cache
def _is_library_file(file: str, depth: int) -> bool:
    """`depth` is how many packages the module is in. An installer leaves a .dist-info beside what it installs."""
    path = Path(file).resolve()
    if path.is_relative_to(Path(os.__file__).resolve().parent) or {"site-packages", "dist-packages"} & {*path.parts}:
        return True
    top = Path(file).parents[depth + (path.stem == "__init__") :]
    return bool(top) and any(top[0].glob("*.dist-info"))


def is_built_in_error(code: Any) -> bool:
    return issubclass(type(code), type) and issubclass(code, BaseException) and code.__module__ == "builtins"


def is_plain_type(code: Any) -> bool:
    """Whether it is a type of plain data, which states often name as a dtype or a default, and which needs no trust.

    The two activation functions that PyTorch's own layers hold count too.
    """
    if not isinstance(code, type):
        return type(code) in (types.FunctionType, types.BuiltinFunctionType) and qualified(code) in _ACTIVATIONS
    is_number = issubclass(code, np.generic) and code.__module__ in ("numpy", "ml_dtypes")
    return code in _PLAIN_TYPES or is_built_in_error(code) or is_number


def module_of(code: Any) -> str:
    """The module that defines a class or function, whichever module it was found in."""
    if isinstance(code, ModuleType):
        module = code.__name__
    elif isinstance(code, MethodType):
        return module_of(code.__func__)
    else:
        owner = getattr(code, "__objclass__", None) or getattr(code, "__self__", None)  # for compiled methods
        module = getattr(code, "__module__", None) or (owner if isinstance(owner, type) else type(code)).__module__
    # multiprocessing runs the main script under this other name in its workers.
    return "__main__" if module == "__mp_main__" else str(module)


def module_called_by(function: Any) -> str:
    """The module whose code runs when this is called. An instance could claim any `__module__`, so its class counts."""
    cls = type(function)
    if cls is MethodType:
        return module_called_by(function.__func__)
    is_code = issubclass(cls, type) or cls in (types.FunctionType, types.BuiltinFunctionType)
    return module_of(function if is_code or cls.__name__ == "cython_function_or_method" else cls)


def qualified(code: Any) -> str:
    return f"{module_of(code)}:{'' if isinstance(code, ModuleType) else code.__qualname__}"


def _nothing(_: object) -> None:
    return None


_naming: ContextVar[tuple[Callable[[type], str | None], Callable[[str], type | None]]]
_naming = ContextVar("naming", default=(_nothing, _nothing))


@contextmanager
def naming(
    name: Callable[[type], str | None] = _nothing, find: Callable[[str], type | None] = _nothing
) -> Iterator[None]:
    """Within this, the classes that an engine makes at run time are named, or found, by these functions."""
    token = _naming.set((name, find))
    try:
        yield
    finally:
        _naming.reset(token)


def given_class(name: str) -> type | None:
    """The class that the program itself has given this name. A reference to it needs no trust."""
    return registered_classes.get(name) or _naming.get()[1](name)


def find(name: str) -> Any:
    """What is already imported under the name, or None. It runs no code."""
    if known := given_class(name) or _UNLISTED.get(name):
        return known
    module, _, path = name.partition(":")
    found: Any = sys.modules.get(module)
    for part in path.split(".") if path else ():
        found = vars(found).get(part) if isinstance(found, ModuleType | type) else None
        if type(found) in (classmethod, staticmethod):
            found = found.__func__
    return found


def find_or_import(name: str) -> Any:
    """Like `find`, but a trusted package is imported if need be, as its own code may do at any time."""
    module, _, path = name.partition(":")
    if (found := find(name)) is None and module != "__main__" and current_trust.get().covers(module):
        with suppress(ImportError, AttributeError, ValueError):
            lazy: Any = importlib.import_module(module)
            for part in path.split(".") if path else ():  # A package may make its names only when they are asked for.
                lazy = getattr(lazy, part)
            return find(name) if type(lazy) is MethodType else lazy
    return found


def name_of(code: Any) -> str | None:
    """The name by which a later process finds a class, function or module, if there is one."""
    if isinstance(code, type) and (given := [name for name, cls in registered_classes.items() if cls is code]):
        return given[-1]
    if isinstance(code, type) and (made := _naming.get()[0](code)):
        return made
    name = qualified(code)
    found = find(name)
    return name if found is code or _is_redefinition(found, code, name) else None


def _is_redefinition(found: Any, code: Any, name: str) -> bool:
    """What was defined again, as in a notebook or by a reload, still has its earlier self in use."""
    if type(found) is not type(code) or qualified(found) != name or "<" in name:
        return False
    if isinstance(code, type):
        return list(map(qualified, found.__mro__)) == list(map(qualified, code.__mro__))
    return not hasattr(found, "__wrapped__") and not getattr(code, "__closure__", None)
