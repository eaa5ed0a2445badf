"""Converters for well-known types, one module a library, each imported only when it is needed."""

from dataclasses import replace
from typing import Any

from pagestore.values.handler import Handler
from pagestore.values.handlers import add_handler, converter_named


def expect(part: Any, cls: type) -> Any:
    """A part of a stored state, checked before a constructor that takes anything, such as a vast range, gets it."""
    if type(part) is not cls:
        raise TypeError(f"it has a {type(part).__name__} where a {cls.__name__} belongs")
    return part


def save_by_name(name: str, generator: Any) -> None:
    """Save a process-wide generator by name. A copy of it would draw the very numbers that it goes on to draw."""
    ordinary = converter_named(name)
    shared = Handler("converted", f"{name}.shared", type(generator), lambda _: (), lambda _: generator, leaf=True)
    add_handler(shared)
    add_handler(replace(ordinary, name=f"{name}.any", choose=lambda value: shared if value is generator else ordinary))
