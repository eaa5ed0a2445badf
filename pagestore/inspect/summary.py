"""Describes stored values: in one line, as a tree of their first parts, or as plain data for JSON."""

import math
import warnings
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from itertools import chain, count, islice
from typing import Any

import numpy as np

from pagestore.errors import PagestoreError
from pagestore.support.units import plural, size
from pagestore.trees.arrays import PAGE_BYTES
from pagestore.trees.drafts import Array
from pagestore.values import dtypes
from pagestore.values.copies import stored_copy
from pagestore.values.paths import Path, contents_of, short_name, show_key, show_path
from pagestore.values.read.cell_reader import read_arrays
from pagestore.values.read.finding import find
from pagestore.values.read.grids import Grid, Selection
from pagestore.values.read.lazy_tree import (
    Boxed,
    Collection,
    Opaque,
    Reference,
    StoredArray,
    Text,
    resolve,
    step_for,
)
from pagestore.values.read.root import StoredRoot
from pagestore.values.read.source import decoding

_BRACKETS = {dict: "{}", list: "[]", tuple: "()", set: "{}", frozenset: ("frozenset({", "})")}
_GENERATORS = frozenset({"python.Random", "numpy.Generator", "numpy.RandomState"})
_FIRST_CELLS, _SHOWN_CELLS, _PLAIN_CELLS = 3, 6, 1000
_PLAIN_DEPTH = 100


@dataclass(frozen=True)
class Summary:
    """A stored value in brief, as `Checkpoint.summary` gives it. `print` shows it as a tree.

    Attributes:
        key: Its key or index in its parent or, at the top, its path.
        type: The full name of its type.
        text: One line that describes it.
        length: How many parts it has, or None for a scalar or an array.
        shape: Its shape, if it is an array or a tensor.
        dtype: Likewise, the name of its dtype.
        parts: Summaries of its first parts, as many and as deep as were asked for.
    """

    key: str
    type: str
    text: str
    length: int | None = None
    shape: tuple[int, ...] | None = None
    dtype: str | None = None
    parts: tuple["Summary", ...] = ()

    def lines(self, indent: str = "") -> Iterator[str]:
        """The tree as lines of text, each starting with `indent`."""
        yield f"{indent}{self.key}: {self.text}"
        for part in self.parts:
            yield from part.lines(indent + "  ")
        if self.parts and (more := (self.length or 0) - len(self.parts)):
            yield f"{indent}  ... and {more:,} more"

    def __str__(self) -> str:
        return "\n".join(self.lines())


def summarise_state(root: StoredRoot, path: Path, depth: int, items: int) -> Summary:
    with decoding():
        return summarise(part_at(root.peek(), path), show_path(path), depth, items)


def summarise(value: Any, key: str, depth: int, items: int) -> Summary:
    """A node's summary, down to `depth` levels. It has the first `items` parts at the top, and fewer below."""
    value = resolve(value)
    kind = kind_of(value)
    if isinstance(array := value.array if isinstance(value, Boxed) else value, StoredArray):
        text = ("" if array is value else f"{kind} ") + array_title(array) + _array_cells(array)
        return Summary(key, kind, text, None, array.cells.shape, _dtype_name(array))
    line, collections = describe(value, 100), _collections(value)
    if not collections:
        return Summary(key, kind, line)
    length = sum(collection.length for collection in collections)
    if depth <= 0 or not length or (key != "state" and "..." not in line and "array " not in line):
        return Summary(key, kind, line, length)
    fewer = max(items // 4, min(items, 8))
    parts = tuple(
        summarise(item, _label(name, position), depth - 1, fewer)
        for position, name, item in islice(_items(value, collections), items)
    )
    return Summary(key, kind, f"{short_name(kind)} of {plural(length, 'item')}", length, parts=parts)


def kind_of(value: Any) -> str:
    """The full name of a resolved value's type."""
    if isinstance(value, Boxed):
        return value.name.removeprefix("python.")
    if isinstance(value, Collection):
        return str(value.cls.__name__)
    if isinstance(value, Text):
        return value.kind
    if isinstance(value, StoredArray):
        return "numpy.ndarray"
    if isinstance(value, np.generic):
        return f"numpy.{type(value).__name__}"
    return "pickled" if isinstance(value, Opaque) else type(value).__name__


def is_code(value: Boxed) -> bool:
    """Whether it is code by value. Equal code may be stored differently, so it is never compared."""
    return value.kind == "pickled" and not contents_of(value.kind, value.name)


def is_atom(value: Boxed) -> bool:
    """Whether its stored parts would mean nothing to a reader, as for a date or a random generator."""
    converter = value.converter
    return (
        value.kind == "enum" or is_code(value) or value.name in _GENERATORS or bool(converter and not converter.mutable)
    )


def array_title(array: StoredArray) -> str:
    """An array's dtype, shape and layout, in a few words."""
    layout = " view" if array.view else " Fortran" if array.fortran else " transposed" if array.axes else ""
    return f"array {_dtype_name(array)} {array.cells.shape}{layout}{'' if array.writeable else ' read-only'}"


def _dtype_name(array: StoredArray) -> str:
    return dtypes.name_of_bits(array.cells.dtype) or str(array.cells.dtype)


def describe(value: Any, width: int = 60) -> str:
    """Like `repr`, cut at `width`. It reads only as much as it shows."""
    text = ""
    for word in _words(value, width):
        text += word
        if len(text) > width:
            return text[: width - 3] + "..."
    return text


def plain(value: Any, within: tuple[int | None, ...] = (), shown: set[int] | None = None) -> Any:
    """A node as data for JSON. An instance is an object with "$type", and what JSON cannot hold is its description.

    `within` has the entries on the way to this node, and `shown` the instances that were written out already.
    """
    entry, shown = value.entry if isinstance(value, Reference) else None, set() if shown is None else shown
    value = resolve(value)
    # An instance is written out once, or a graph would take for ever.
    if len(within) > _PLAIN_DEPTH or (entry is not None and (entry in within or entry in shown)):
        return "..."
    if entry is not None and isinstance(value, Boxed):
        shown.add(entry)

    def inner(part: Any) -> Any:
        return plain(part, (*within, entry), shown)

    if isinstance(value, np.number | np.bool_) and value.dtype.kind in "biuf" and value.itemsize <= 8:
        value = value.item()
    elif (
        isinstance(value, Boxed)
        and kind_of(value) in ("int", "str")
        and type(built := step_for(value, 0)) in (int, str)
    ):
        value = built
    if value is None or type(value) in (bool, int, str) or (type(value) is float and math.isfinite(value)):
        return value
    if type(value) is list:
        return list(map(inner, value))
    if isinstance(value, Text) and value.kind == "str":
        return value.blob.read(0, value.blob.size).decode("utf-8", "surrogatepass")
    if isinstance(value, StoredArray) and _shown_kind(value) in "biufU" and value.cells.size <= _PLAIN_CELLS:
        return inner(dtypes.as_numbers(value.array()).tolist())
    if isinstance(value, Boxed) and value.name.startswith(("torch.", "jax.")) and value.array:
        return {"$type": kind_of(value), "$value": inner(value.array)}
    if isinstance(value, Boxed) and not is_atom(value):
        collections = _collections(value)
        if collections and (value.kind == "namedtuple" or all(each.cls is dict for each in collections)):
            contents = _as_object([[inner(key), inner(item)] for _, key, item in _items(value, collections)])
        else:
            contents = inner(collections[0] if len(collections) == 1 else value.state)
        return {"$type": kind_of(value)} | (contents if isinstance(contents, dict) else {"$value": contents})
    if not isinstance(value, Collection):
        return describe(value, 1000)
    if value.cls is not dict:
        return [inner(item) for _, item in value.items()]
    return _as_object([[inner(key), inner(item)] for key, item in value.items()])


def _as_object(pairs: list[list[Any]]) -> dict[str, Any]:
    return dict(pairs) if all(type(key) is str for key, _ in pairs) else {"$items": pairs}


def _collections(value: Any) -> list[Collection]:
    """The collections that hold a resolved value's parts."""
    if isinstance(value, Boxed):
        holders = [] if is_atom(value) else map(resolve, value.contents().values())
        found = [holder for holder in holders if isinstance(holder, Collection)]
        return [collection for collection in found if collection.length] or found[:1]
    return [value] if isinstance(value, Collection) else []


def _items(value: Any, collections: list[Collection]) -> Iterator[tuple[int, Any, Any]]:
    """Each part's place, key and value."""
    items = chain.from_iterable(collection.items() for collection in collections)
    if isinstance(value, Boxed) and value.kind == "namedtuple":
        return zip(count(), value.fields, (item for _, item in items), strict=False)
    return ((position, *pair) for position, pair in enumerate(items))


def _label(key: Any, position: int) -> str:
    if type(key) is str and key.isidentifier():
        return key
    return describe(key) if type(key) in (str, bytes) else show_key(step_for(key, position))


def _words(value: Any, width: int) -> Iterator[str]:
    """A node's description, in pieces. Each level yields before it descends, so a cycle ends when the line is full."""
    value = resolve(value)
    if isinstance(value, StoredArray):
        yield array_title(value)
        if not value.view and value.cells.size <= _SHOWN_CELLS:
            yield f" [{_listed(value.array().ravel())}]"
    elif isinstance(value, Text):
        head = value.blob.read(0, min(width, value.blob.size))
        shown = head.decode(errors="replace") if value.kind == "str" else head
        yield f"{value.kind} of {size(value.blob.size)}: {shown!r}"
    elif isinstance(value, Opaque):
        yield "<pickled>"
    elif isinstance(value, Boxed):
        yield from _boxed_words(value, width)
    elif isinstance(value, Collection):
        kind, length = kind_of(value), value.length
        opening, closing = (f"{kind}(", ")") if "set" in kind and not length else _BRACKETS[value.cls]
        yield f"{kind} of {length:,}: {opening}" if length > 20 else opening
        for number, (key, item) in enumerate(value.items()):
            yield ", " * bool(number)
            if kind == "dict":
                yield from _words(key, width)
                yield ": "
            yield from _words(item, width)
        yield ",)" if (kind, length) == ("tuple", 1) else closing
    else:
        yield repr(value[: width + 1] if isinstance(value, str | bytes) else value)


def _boxed_words(value: Boxed, width: int) -> Iterator[str]:
    name, converter = short_name(kind_of(value)), value.converter
    if type(value.state) is str and (value.kind == "enum" or value.name == "python.name"):
        yield f"{name}.{value.state}" if value.kind == "enum" else f"<{value.state}>"
        return
    if value.name in _GENERATORS or is_code(value):
        yield f"<{'pickled ' * (value.kind == 'pickled')}{name}>"
        return
    if converter and not converter.mutable and not converter.passive:
        with suppress(PagestoreError, ValueError):  # A part is missing here, or too long to print.
            yield repr(value.load())
            return
    if array := value.array:
        yield f"{name} "
        yield from _words(array, width)
        return
    collections = _collections(value)
    yield f"{name}("
    if collections and value.kind != "converted" and (value.kind == "namedtuple" or collections[0].cls is dict):
        for position, key, item in _items(value, collections):
            yield f"{', ' * bool(position)}{_label(key, position)}="
            yield from _words(item, width)
    else:
        yield from _words(collections[0] if collections else value.state, width)
    yield ")"


def _array_cells(array: StoredArray) -> str:
    """The range of an array of at most a page, and the first cells of a larger one."""
    stored = array.cells
    if array.view or not stored.nbytes:
        return ""
    if stored.size <= _SHOWN_CELLS:
        return f" [{_listed(array.array().ravel())}]"
    if stored.nbytes > PAGE_BYTES or _shown_kind(array) not in "biuf":
        return f", {size(stored.nbytes)}, starts {_listed(_first_cells(stored))}"
    cells = dtypes.as_numbers(array.array())
    with warnings.catch_warnings(action="ignore"):
        low, high, mean = np.nanmin(cells), np.nanmax(cells), np.nanmean(cells, dtype=np.float64)
    missing = f", {nans:,} NaN" if (nans := np.count_nonzero(cells != cells)) else ""
    return f", {size(stored.nbytes)}, min {_listed([low])}, max {_listed([high])}, mean {mean:.6g}{missing}"


def _shown_kind(array: StoredArray) -> str:
    return str(dtypes.as_numbers(np.empty(0, array.cells.dtype)).dtype.kind)


def _first_cells(cells: Grid) -> Array:
    """Those of the smallest corner that has enough."""
    corner: Selection = []
    wanted = _FIRST_CELLS
    for length in reversed(cells.shape):
        corner.insert(0, range(min(length, wanted)))
        wanted = -(-wanted // length)
    return read_arrays([cells.select(corner)])[0].ravel()[:_FIRST_CELLS]


def _listed(cells: Any) -> str:
    cells = dtypes.as_numbers(cells) if isinstance(cells, np.ndarray) else cells
    return ", ".join(f"{cell:.6g}" if isinstance(cell, np.floating) else str(cell)[:40] for cell in cells)


def part_at(value: Any, path: Path) -> Any:
    """The node at a path. A part that has no node of its own, such as a frame's column, is loaded and given one."""
    found = find(value, path)
    is_array = isinstance(found.node, StoredArray) and not found.node.is_cell
    if found.is_whole and (is_array or not found.is_selection):
        return found.node
    return stored_copy(found.load(), allow_pickle=True).peek()
