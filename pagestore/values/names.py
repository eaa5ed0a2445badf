"""How classes, functions and modules are named in a store, and found again by those names."""

import os
import sys
import types
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import cache, lru_cache
from pathlib import Path
from types import MethodType, ModuleType
from typing import Any

from pagestore.errors import UnsupportedValueError

PYTHON = f"{sys.implementation.name} {sys.version_info.major}.{sys.version_info.minor}"

registered_classes: dict[str, type] = {}
"""Classes that `register` gave a name, which is looked up before any module."""
_UNLISTED = {f"builtins:{cls.__name__}": cls for cls in vars(types).values() if type(cls) is type}
"""The interpreter's own types, such as that of None, which the module that they claim does not list."""


class MissingCodeError(UnsupportedValueError):
    """A load needs code that is not there, or that it may not use."""


@lru_cache(maxsize=4096)
def package_of(module: str) -> str:
    """The top-level package.

    Compiled modules of the standard library, such as `_operator`, count as their public ones.
    """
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
    """Whether a module's file is installed or in the standard library. `depth` is how many packages it is in.

    A folder counts as one of installed packages if it has a .dist-info, which installers leave there.
    """
    path = Path(file).resolve()
    if path.is_relative_to(Path(os.__file__).resolve().parent) or {"site-packages", "dist-packages"} & {*path.parts}:
        return True
    top = Path(file).parents[depth + (path.stem == "__init__") :]
    return bool(top) and any(top[0].glob("*.dist-info"))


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


def qualified(code: Any) -> str:
    """The name `module:QualifiedName`, whether or not it leads back to the code."""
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
    """Whether `found` is `code` defined again, as in a notebook or by a reload, while the old one is still in use."""
    if type(found) is not type(code) or qualified(found) != name or "<" in name:
        return False
    if isinstance(code, type):
        return list(map(qualified, found.__mro__)) == list(map(qualified, code.__mro__))
    return not hasattr(found, "__wrapped__") and not getattr(code, "__closure__", None)
