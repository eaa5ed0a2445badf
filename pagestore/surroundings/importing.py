"""Tells when the program has imported one of its own modules, before the code that imported it goes on.

A step may import a module and change one of its classes at once. Only here can the class be seen, or set, in between.
"""

import sys
import threading
from collections.abc import Callable
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

from pagestore.values.names import is_own, package_of


class _OfThisThread(threading.local):
    is_importing = False


_thread = _OfThisThread()


def call_after_imports(function: Callable[[], None]) -> None:
    """From now on. An import that sets off others counts as one, since a package may set its own classes up."""
    _thread.is_importing = False  # The whole program may be running inside an import.
    if not any(isinstance(finder, _Finder) for finder in sys.meta_path):
        sys.meta_path.insert(0, _Finder(function))


class _Finder:
    """It finds just what the finders after it would, and leaves the modules of libraries alone."""

    def __init__(self, function: Callable[[], None]) -> None:
        self._function = function

    def find_spec(self, name: str, path: Any = None, target: ModuleType | None = None) -> ModuleSpec | None:
        package = package_of(name)
        if package in sys.stdlib_module_names or (package != name and not is_own(package)):
            return None
        for finder in sys.meta_path[sys.meta_path.index(self) + 1 :]:
            if not hasattr(finder, "find_spec"):
                return None
            if (spec := finder.find_spec(name, path, target)) is not None:
                if spec.has_location and hasattr(spec.loader, "exec_module") and _may_be_own(spec):
                    spec.loader = _Loader(spec.loader, self._function)  # type: ignore[assignment]
                return spec
        return None


def _may_be_own(spec: ModuleSpec) -> bool:
    return str(spec.origin).endswith(".py") and "-packages" not in str(spec.origin)


class _Loader:
    """Stands in for a module's loader until the module is run, so the module itself never sees it."""

    def __init__(self, loader: Any, function: Callable[[], None]) -> None:
        self._loader, self._function = loader, function

    def __getattr__(self, name: str) -> Any:
        return getattr(object.__getattribute__(self, "_loader"), name)

    def exec_module(self, module: Any) -> None:
        module.__loader__ = module.__spec__.loader = self._loader
        was_importing, _thread.is_importing = _thread.is_importing, True
        try:
            self._loader.exec_module(module)
        finally:
            _thread.is_importing = was_importing
        if not was_importing:
            self._function()
