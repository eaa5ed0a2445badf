"""Converters for well-known types, one module a library, each imported only when it is needed."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from typing import Any

import numpy as np

from pagestore.trees.drafts import Array
from pagestore.values.handler import Handler
from pagestore.values.handlers import add_handler, converter_named
from pagestore.values.nodes import SCALAR_TYPES
from pagestore.values.pieces import Partial, StatePiece

IMMUTABLE_LEAF: dict[str, Any] = {"mutable": False, "leaf": True, "repeatable": True}
"""The options for a type such as a dtype, whose values never change and whose state is plain data."""


def add_converter(
    library: str,
    cls: Any,
    to_state: Callable[[Any], Any],
    from_state: Callable[[Any], Any],
    *,
    name: str | None = None,
    **options: Any,
) -> Handler:
    """Put a converter for `cls` in the table of types, and return it. The options are fields of `Handler`.

    Its values are stored under "library.Class", or "library.name", so neither may change afterwards.
    """
    handler = Handler("converted", f"{library}.{name or cls.__name__}", cls, to_state, from_state, **options)
    add_handler(handler)
    return handler


def expect(part: Any, cls: type) -> Any:
    """Return a part of a stored state, checked to be exactly of this class.

    A forged state could otherwise hand a constructor something that it accepts, such as a vast range for a list.
    """
    if type(part) is not cls:
        raise TypeError(f"it has a {type(part).__name__} where a {cls.__name__} belongs")
    return part


def save_by_name(name: str, generator: Any) -> None:
    """Save a process-wide generator by name. A copy of it would draw the very numbers that it goes on to draw."""
    ordinary = converter_named(name)
    shared = Handler("converted", f"{name}.shared", type(generator), lambda _: (), lambda _: generator, leaf=True)
    add_handler(shared)
    add_handler(replace(ordinary, name=f"{name}.any", choose=lambda value: shared if value is generator else ordinary))


def is_basic(key: Any) -> bool:
    """Whether it is one of NumPy's basic indexes that go forwards, on which all array libraries agree."""
    return all(
        each is None or each is Ellipsis or is_position(each) or (type(each) is slice and _is_plain_range(each))
        for each in (key if type(key) is tuple else [key])
    )


def is_position(key: Any) -> bool:
    return type(key) is int or isinstance(key, np.integer)


def _is_plain_range(key: slice) -> bool:
    return all(end is None or is_position(end) for end in (key.start, key.stop, key.step)) and (key.step or 1) > 0


def cells_in(part: Any) -> Array:
    """The array in a state. A path that leads to one cell leaves a NumPy scalar there."""
    return np.asarray(part) if isinstance(part, np.generic) else expect(part, np.ndarray)


def named_part(state: StatePiece, key: Any) -> Any:
    """The `Handler.part` of a converter in `TABLE_LIKE`, which takes the name of a column or variable."""
    with suppress(LookupError, TypeError):
        return state[0][key] if type(key) is str else NotImplemented
    return NotImplemented


def table_part(name: str, state: StatePiece, key: Any) -> Any:
    """The `Handler.part` of a table whose state starts with its columns and ends with its number of rows."""
    if not (type(key) is slice and is_basic(key) and (names := state[0].keys())):
        return named_part(state, key)
    *between, rows = (state[at] for at in range(1, len(state)))
    return Partial(name, ({each: state[0][each][key] for each in names}, *between, len(range(rows.load())[key])))


def rows_of(values: StatePiece, rows: slice) -> Any:
    """Some rows of a stored column of Arrow's or polars', unread. None unless it has one cell or one text for each."""
    if values.shape is not None:
        return values[rows]
    kind = values[0].load()
    if kind == "cells":
        return kind, values[1][rows], None if values[2].shape is None else values[2][rows]
    return (kind, values[1][rows]) if kind == "items" else None


def column_part(name: str, state: StatePiece, key: Any) -> Any:
    """The `Handler.part` of a column of Arrow's or polars'. The library makes the Python value for one position."""
    if is_position(key):
        key = int(key)
        one = rows_of(state[0], slice(key, key + 1 or None))
        return NotImplemented if one is None else converter_named(name).build(_loaded((one, state[1])))[0]
    rows = rows_of(state[0], key) if type(key) is slice and is_basic(key) else None
    return NotImplemented if rows is None else Partial(name, (rows, state[1]))


def _loaded(part: Any) -> Any:
    return tuple(map(_loaded, part)) if type(part) is tuple else part if type(part) in SCALAR_TYPES else part.load()
