"""Converters for well-known types, one module a library, each imported only when it is needed."""

from typing import Any


def expect(part: Any, cls: type) -> Any:
    """A part of a stored state, checked before a constructor that takes anything, such as a vast range, gets it."""
    if type(part) is not cls:
        raise TypeError(f"it has a {type(part).__name__} where a {cls.__name__} belongs")
    return part
