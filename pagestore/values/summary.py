"""Describes outlined values: in one line, as a tree of their first parts, or as plain data for JSON."""

import math
import warnings
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from itertools import islice
from typing import Any

import numpy as np

from pagestore.trees.arrays import PAGE_BYTES
from pagestore.units import plural, size
from pagestore.values.outline import (
    ArrayView,
    Boxed,
    Opaque,
    Reference,
    Text,
    is_collection,
    items_of,
    kind_of,
    length_of,
    resolve,
)
from pagestore.values.spans import StoredArray

_BRACKETS = {"dict": "{}", "list": "[]", "tuple": "()", "set": "{}", "frozenset": ("frozenset({", "})")}
_GENERATORS = frozenset({"python.Random", "numpy.Generator", "numpy.RandomState"})
_SHOWN_CELLS, _PLAIN_CELLS = 6, 1000
_PLAIN_DEPTH = 100
_PRINTABLE_INT_BYTES = 1700  # Python refuses to print an integer of more than 4,300 digits


@dataclass(frozen=True)
class Summary:
    """A stored value in brief. `print` shows it as a tree."""

    key: str  # its key or index in its parent
    type: str
    text: str
    length: int | None = None  # how many parts it has, of which `parts` are the first
    shape: tuple[int, ...] | None = None
    dtype: str | None = None
    parts: tuple["Summary", ...] = ()

    def lines(self, indent: str = "") -> Iterator[str]:
        yield f"{indent}{self.key}: {self.text}"
        for part in self.parts:
            yield from part.lines(indent + "  ")
        if self.parts and (more := (self.length or 0) - len(self.parts)):
            yield f"{indent}  ... and {more:,} more"

    def __str__(self) -> str:
        return "\n".join(self.lines())


def summarise(value: Any, key: str, depth: int, items: int) -> Summary:
    """Down to `depth` levels, with the first `items` parts of each, and fewer below the top."""
    value = resolve(value)
    kind = kind_of(value)
    if isinstance(value, StoredArray | ArrayView):
        return Summary(key, kind, array_title(value) + _array_cells(value), None, value.shape, str(value.dtype))
    inner = value.contents() if isinstance(value, Boxed) and not is_atom(value) else value
    line = describe(value, 100)
    if not is_collection(inner):
        return Summary(key, kind, line)
    length = length_of(inner)
    if depth <= 0 or not length or (key != "state" and "..." not in line and "array " not in line):
        return Summary(key, kind, line, length)
    fewer = max(items // 4, min(items, 8))
    parts = tuple(
        summarise(item, name if type(name) is str and name.isidentifier() else describe(name), depth - 1, fewer)
        for name, item in islice(items_of(inner), items)
    )
    return Summary(key, kind, f"{short_name(kind)} of {plural(length, 'item')}", length, parts=parts)


def is_atom(value: Boxed) -> bool:
    """Whether its stored parts would mean nothing to a reader, as for a date or a random generator."""
    converter = value.converter
    return value.kind == "enum" or value.name in _GENERATORS or bool(converter and not converter.mutable)


def short_name(kind: str) -> str:
    return kind.rpartition(":")[2].removeprefix("user.")


def array_title(array: StoredArray | ArrayView) -> str:
    layout = " view" if isinstance(array, ArrayView) else " Fortran" if array.fortran else ""
    return f"array {array.dtype} {array.shape}{layout}"


def describe(value: Any, width: int = 60) -> str:
    """Like `repr`, cut at `width`. It reads only as much as it shows."""
    text = ""
    for word in _words(value, width):
        text += word
        if len(text) > width:
            return text[: width - 3] + "..."
    return text


def rebuilt(value: Any) -> Any:
    """A key as the caller would write it, or its description if that needs one of the engine's classes."""
    try:
        return _rebuilt(value)
    except LookupError:
        return Described(describe(value))


@dataclass(frozen=True, repr=False)
class Described:
    """In a path, a key whose class pagestore does not have."""

    text: str

    def __repr__(self) -> str:
        return self.text


def plain(value: Any, within: tuple[int | None, ...] = ()) -> Any:
    """As JSON holds it: an instance as an object with "$type", and what has no JSON form as its description."""
    entry = value.entry if isinstance(value, Reference) else None
    if len(within) > _PLAIN_DEPTH or (entry is not None and entry in within):
        return "..."
    value, within = resolve(value), (*within, entry)
    if isinstance(value, np.number | np.bool_) and value.dtype.kind in "biuf" and value.itemsize <= 8:
        value = value.item()
    elif isinstance(value, Boxed) and kind_of(value) in ("int", "str"):
        with suppress(LookupError):
            value = _rebuilt(value)
    if value is None or type(value) in (bool, int, str) or (type(value) is float and math.isfinite(value)):
        return value
    if isinstance(value, Text) and value.kind == "str":
        return value.blob.read(0, value.blob.size).decode("utf-8", "surrogatepass")
    if isinstance(value, StoredArray) and value.dtype.kind in "biufU" and value.size <= _PLAIN_CELLS:
        return plain(value.load().tolist(), within)
    if isinstance(value, Boxed) and not is_atom(value):
        contents = plain(value.contents(), within)
        return {"$type": kind_of(value)} | (contents if isinstance(contents, dict) else {"$value": contents})
    if not is_collection(value):
        return describe(value, 1000)
    if kind_of(value) != "dict":
        return [plain(item, within) for _, item in items_of(value)]
    pairs = [[plain(key, within), plain(item, within)] for key, item in items_of(value)]
    return dict(pairs) if all(type(key) is str for key, _ in pairs) else {"$items": pairs}


def _rebuilt(value: Any) -> Any:
    value = resolve(value)
    if kind_of(value) == "int" and isinstance(value, Boxed) and len(_rebuilt(value.state)) > _PRINTABLE_INT_BYTES:
        raise LookupError
    if isinstance(value, Boxed) and (converter := value.converter) and not converter.mutable:
        return converter.from_state(_rebuilt(value.state))
    if type(value) in (tuple, list, frozenset):
        return type(value)(map(_rebuilt, value))
    if type(value) is dict:
        return {key: _rebuilt(item) for key, item in value.items()}
    if isinstance(value, StoredArray) and not value.shape:
        return value.load()
    if value is None or isinstance(value, bool | int | float | str | bytes | np.generic):
        return value
    raise LookupError


def _words(value: Any, width: int) -> Iterator[str]:
    """Each level yields something before it descends, so a cycle ends when the line is full."""
    value = resolve(value)
    if isinstance(value, StoredArray | ArrayView):
        yield array_title(value)
        if isinstance(value, StoredArray) and value.size <= _SHOWN_CELLS:
            yield f" [{_listed(value.load().ravel())}]"
    elif isinstance(value, Text):
        head = value.blob.read(0, min(width, value.blob.size))
        shown = head.decode(errors="replace") if value.kind == "str" else head
        yield f"{value.kind} of {size(value.blob.size)}: {shown!r}"
    elif isinstance(value, Opaque):
        yield "<pickled>"
    elif isinstance(value, Boxed):
        yield from _boxed_words(value, width)
    elif is_collection(value):
        kind, length = kind_of(value), length_of(value)
        opening, closing = (f"{kind}(", ")") if "set" in kind and not length else _BRACKETS[kind]
        yield f"{kind} of {length:,}: {opening}" if length > 20 else opening
        for number, (key, item) in enumerate(items_of(value)):
            yield ", " * bool(number)
            if kind == "dict":
                yield from _words(key, width)
                yield ": "
            yield from _words(item, width)
        yield ",)" if (kind, length) == ("tuple", 1) else closing
    else:
        yield repr(value[: width + 1] if isinstance(value, str | bytes) else value)


def _boxed_words(value: Boxed, width: int) -> Iterator[str]:
    name = short_name(kind_of(value))
    if value.kind == "enum" and type(value.state) is str:
        yield f"{name}.{value.state}"
        return
    if value.name in _GENERATORS:
        yield f"<{name}>"
        return
    if value.converter and is_atom(value):
        try:
            yield repr(_rebuilt(value))
            return
        except LookupError:  # A part is too long to read or to print.
            pass
    contents = value.contents()
    yield f"{name}("
    if value.kind in ("dataclass", "namedtuple"):
        for number, (key, item) in enumerate(items_of(contents)):
            yield f"{', ' * bool(number)}{key}="
            yield from _words(item, width)
    else:
        yield from _words(contents, width)
    yield ")"


def _array_cells(array: StoredArray | ArrayView) -> str:
    """The range of an array of at most a page, and the first cells of a larger one."""
    if isinstance(array, ArrayView) or not array.nbytes:
        return ""
    if array.size <= _SHOWN_CELLS:
        return f" [{_listed(array.load().ravel())}]"
    if array.nbytes > PAGE_BYTES or array.dtype.kind not in "biuf":
        return f", {size(array.nbytes)}, starts {_listed(array.cells(0, 3))}"
    cells = array.cells(0, array.size)
    with warnings.catch_warnings(action="ignore"):
        low, high, mean = np.nanmin(cells), np.nanmax(cells), np.nanmean(cells, dtype=np.float64)
    missing = f", {count:,} NaN" if (count := np.count_nonzero(cells != cells)) else ""
    return f", {size(array.nbytes)}, min {_listed([low])}, max {_listed([high])}, mean {mean:.6g}{missing}"


def _listed(cells: Any) -> str:
    return ", ".join(f"{cell:.6g}" if isinstance(cell, np.floating) else str(cell)[:40] for cell in cells)
