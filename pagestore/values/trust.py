"""Decides whose code a load may refer to or call."""

import importlib
import types
from collections.abc import Iterable
from contextlib import suppress
from contextvars import ContextVar
from dataclasses import dataclass
from types import MethodType
from typing import Any

import numpy as np
import numpy.rec  # `recarray` claims this module, which NumPy imports only when it is first used.

from pagestore.values.names import MissingCodeError, find, is_own, module_of, package_of, qualified

_PLAIN_TYPES = object, type(None), bool, int, float, complex, str, bytes, list, tuple, dict, set, frozenset
_ACTIVATIONS = "torch.nn.functional:relu", "torch._C._nn:gelu"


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
        """Whether the module's package is trusted."""
        return self.everything or package_of(module) in map(package_of, self.packages)

    def allow_call(self, module: str) -> None:
        """Raise `UntrustedError`, or in a save note the package, unless the module's code may be called."""
        if self.covers(module):
            return
        if self.lacking is None:
            raise UntrustedError(self, {package_of(module)})
        self.lacking.add(package_of(module))

    def allow_reference(self, module: str) -> None:
        """Like `allow_call`, for code that is only referred to. The program's own code needs no trust for that."""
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


def is_built_in_error(code: Any) -> bool:
    """Whether it is one of Python's own exception classes, which are safe to create."""
    return issubclass(type(code), type) and issubclass(code, BaseException) and code.__module__ == "builtins"


def is_plain_type(code: Any) -> bool:
    """Whether it is a type of plain data, which states often name as a dtype or a default, and which needs no trust.

    The two activation functions that PyTorch's own layers hold count too.
    """
    if not isinstance(code, type):
        return type(code) in (types.FunctionType, types.BuiltinFunctionType) and qualified(code) in _ACTIVATIONS
    is_number = issubclass(code, np.generic) and code.__module__ in ("numpy", "ml_dtypes")
    return code in _PLAIN_TYPES or is_built_in_error(code) or is_number


def module_called_by(function: Any) -> str:
    """The module whose code runs when this is called. An instance could claim any `__module__`, so its class counts."""
    cls = type(function)
    if cls is MethodType:
        return module_called_by(function.__func__)
    is_code = issubclass(cls, type) or cls in (types.FunctionType, types.BuiltinFunctionType)
    return module_of(function if is_code or cls.__name__ == "cython_function_or_method" else cls)


def find_or_import(name: str) -> Any:
    """Like `find`, but it imports the module if that is trusted."""
    module, _, path = name.partition(":")
    if (found := find(name)) is None and module != "__main__" and current_trust.get().covers(module):
        with suppress(ImportError, AttributeError, ValueError):
            lazy: Any = importlib.import_module(module)
            for part in path.split(".") if path else ():  # A package may make its names only when they are asked for.
                lazy = getattr(lazy, part)
            return find(name) if type(lazy) is MethodType else lazy
    return found
