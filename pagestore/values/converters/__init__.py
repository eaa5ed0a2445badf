"""Converters for well-known types, one module a library, each imported only when it is needed."""

from contextlib import suppress
from dataclasses import replace
from typing import Any

import numpy as np

from pagestore.trees.drafts import Array
from pagestore.values.handler import Handler
from pagestore.values.handlers import add_handler, converter_named
from pagestore.values.nodes import SCALAR_TYPES
from pagestore.values.pieces import Partial, StatePiece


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
    """The `part` of a converter in `TABLE_LIKE`."""
    with suppress(LookupError, TypeError):
        return state[0][key] if type(key) is str else NotImplemented
    return NotImplemented


def table_part(name: str, state: StatePiece, key: Any) -> Any:
    """The `part` of a table whose state starts with its columns and ends with its number of rows."""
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
    """The `part` of such a column. The library itself makes the Python value for one position."""
    if is_position(key):
        key = int(key)
        one = rows_of(state[0], slice(key, key + 1 or None))
        return NotImplemented if one is None else converter_named(name).build(_loaded((one, state[1])))[0]
    rows = rows_of(state[0], key) if type(key) is slice and is_basic(key) else None
    return NotImplemented if rows is None else Partial(name, (rows, state[1]))


def _loaded(part: Any) -> Any:
    return tuple(map(_loaded, part)) if type(part) is tuple else part if type(part) in SCALAR_TYPES else part.load()
