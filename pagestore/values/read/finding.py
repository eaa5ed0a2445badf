"""Follows a path through the lazy tree, as far as it can go without building anything, and loads what it finds."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import reduce
from operator import getitem
from typing import Any, NamedTuple

import numpy as np

from pagestore.errors import FormatError, NotFoundError, PagestoreError
from pagestore.trees.drafts import Array
from pagestore.trees.reading import require_room
from pagestore.values import names
from pagestore.values.handler import Handler
from pagestore.values.handlers import ARRAY_LIKE, OBJECT_ARRAY, USER, converter_named
from pagestore.values.paths import (
    ATTRIBUTES,
    PLAIN_COPY,
    Path,
    UnevenItemsError,
    follow,
    holds_attributes,
    holds_items,
    no_such_path,
)
from pagestore.values.pieces import Partial
from pagestore.values.read.across import load_reached, walk_across
from pagestore.values.read.array_columns import ShortArrayColumn
from pagestore.values.read.byte_ranges import Blob
from pagestore.values.read.cell_reader import read_arrays
from pagestore.values.read.columns import Holding
from pagestore.values.read.grids import Cells, selection_for
from pagestore.values.read.guards import guarded
from pagestore.values.read.lazy_tree import MOST_HOPS, Boxed, Collection, StoredArray, StoredValue, read_chunks, resolve
from pagestore.values.read.source import decoding
from pagestore.values.stored_handlers import stored_handler
from pagestore.values.trust import find_or_import

_NEEDS_LIVE_VALUE = object()
_LIBRARIES_WITH_VIEWS = frozenset({"pandas", "polars", "pyarrow", "xarray"})


class Found(NamedTuple):
    """The node at the first `depth` steps of a path. Any further steps can be taken only in its live value."""

    node: Any
    path: Path
    depth: int

    @property
    def is_whole(self) -> bool:
        """Whether the node is at the end of the path."""
        return self.depth == len(self.path)

    @property
    def array(self) -> StoredArray | None:
        """The node, if the path ends at cells of an array that can be read by themselves."""
        return self.node if self.is_whole and isinstance(self.node, StoredArray) and self.node.loads_as_a_copy else None

    @property
    def is_selection(self) -> bool:
        """Whether the node is made of parts of what the state holds, such as a row of an array or a frame's column."""
        is_cells = isinstance(self.node, StoredArray) and self.node.column is None
        return is_cells or isinstance(self.node, Across | PartOfValue | PartOfSubclass)

    def load(self) -> Any:
        """The live value at the end of the path."""
        value = self.node.load() if isinstance(self.node, StoredValue) else self.node
        return value if self.is_whole else _detached(follow(value, self.path, self.depth))


@dataclass(eq=False)
class Across(StoredValue):
    """Some items of a collection, and in each the part at the steps of `path` from `depth` on."""

    collection: Collection
    positions: range | Array
    path: Path = ()
    depth: int = 0

    def load(self) -> Any:
        cls, steps = self.collection.cls, self.path[self.depth :]
        keys = self._keys() if cls is dict else None
        with decoding():
            reached = list(walk_across(self._holdings(keys=False), steps))
        # Small arrays are quicker to load together, and to index afterwards, than to read one by one.
        together = [
            each for each in reached if each.steps_taken == len(steps) or isinstance(each.column, ShortArrayColumn)
        ]
        values = load_reached(together, len(self.positions))
        parts: dict[int, Found] = {}
        lacking: list[NotFoundError] = []
        for group in (group for group in reached if group.steps_taken < len(steps)):
            for place, row in group.each_row():
                label = int(self.positions[place]) if keys is None else keys[place]
                path, start = (*self.path[: self.depth - 1], label, *steps), self.depth + group.steps_taken
                try:
                    if isinstance(group.column, ShortArrayColumn):
                        values[place] = _index_array(values[place], path, start)
                    else:
                        with decoding():
                            parts[place] = find(group.column.peek(row), path, start)
                except UnevenItemsError:
                    raise
                except NotFoundError as error:
                    lacking.append(error)
        if lacking:
            raise (
                lacking[0] if len(lacking) == len(values) else UnevenItemsError(f"{lacking[0]}, which other items have")
            )
        for place, value in zip(parts, load_together(list(parts.values())), strict=True):
            values[place] = value
        return dict(zip(keys, values, strict=True)) if keys is not None else tuple(values) if cls is tuple else values

    def _keys(self) -> list[Any]:
        with decoding():
            return load_reached(list(walk_across(self._holdings(keys=True), ())), len(self.positions))

    def _holdings(self, *, keys: bool) -> list[Holding]:
        return self.collection.column.holdings(self.collection.index, self.positions, keys=keys)  # type: ignore[no-any-return]


@dataclass(eq=False)
class PartOfValue(StoredValue):
    """What a converter's `part` has made of a step into one of its values."""

    handler: Handler
    state: Any

    @property
    def name(self) -> str:
        return self.handler.name

    @property
    def values(self) -> Any:
        """As `Boxed.values`."""
        return resolve(_Piece(self.state)[0].node) if self.name in ARRAY_LIKE else None

    @property
    def array(self) -> StoredArray | None:
        return self.values if isinstance(self.values, StoredArray) else None

    def load(self) -> Any:
        state = _Piece(self.state).load()
        with decoding(), self.column.source.root.trust.applied():
            return guarded(self.handler, self.handler.build, state)


@dataclass(eq=False)
class PartOfSubclass(StoredValue):
    """The cells that some steps select of an instance of a subclass of ndarray."""

    whole: Boxed
    steps: Path
    array: StoredArray

    def load(self) -> Any:
        """The class works out the part's type and attributes, on an instance that has no cells of its own."""
        array, state = self.array.load(), _Piece(self.whole.state)
        if not isinstance(array, np.ndarray):
            return array
        hollow = np.broadcast_to(np.zeros((), state[0].dtype), state[0].shape or ()), state[1].load()
        with decoding(), self.column.source.root.trust.applied():
            handler = stored_handler(self.whole.kind, self.whole.column.cls)
            model = guarded(handler, reduce, getitem, self.steps, guarded(handler, handler.build, hollow))
        part = array.view(type(model))
        if hasattr(model, "__dict__"):
            vars(part).update(vars(model))
        return part


def find(value: Any, path: Path, start: int = 0) -> Found:
    """Follow `path` from `value`, which is at its first `start` steps.

    Raises `NotFoundError` if a step leads nowhere.
    """
    with decoding():
        for depth in range(start, len(path)):
            try:
                part = _child(value, path[depth])
            except (LookupError, TypeError, ValueError) as error:
                if isinstance(error, PagestoreError):
                    raise
                raise no_such_path(path[: depth + 1]) from None
            if part is _NEEDS_LIVE_VALUE:
                return Found(value, path, depth)
            if isinstance(part, Across):
                return Found(replace(part, path=path, depth=depth + 1), path, len(path))
            value = part
        inner = resolve(value)  # An array that is shared loads like any other.
        return Found(inner if isinstance(inner, StoredArray) and inner.loads_as_a_copy else value, path, len(path))


def load_together(parts: Sequence[Found]) -> list[Any]:
    """The values of several parts. All their arrays are read at once, on all cores, and each page only once."""
    arrays = {at: array for at, part in enumerate(parts) if (array := part.array)}
    with decoding():
        read = dict(zip(arrays, read_arrays([array.cells for array in arrays.values()]), strict=True))
    return [arrays[at].finished(read[at]) if at in arrays else part.load() for at, part in enumerate(parts)]


def _index_array(array: Array, path: Path, start: int) -> Any:
    for depth in range(start, len(path)):
        try:
            array = array[path[depth]]
        except (LookupError, TypeError, ValueError):
            raise no_such_path(path[: depth + 1]) from None
    return _detached(array)


def _detached(value: Any) -> Any:
    """The value, or a copy if it is a slice that would keep all of a live array or table in memory."""
    if type(value).__module__.partition(".")[0] in _LIBRARIES_WITH_VIEWS:
        from pagestore.values.copies import private_copy

        return private_copy(value, allow_pickle=True)
    is_view = isinstance(value, np.ndarray | np.void) and value.base is not None
    return value.copy("K") if is_view and value is not np.ma.masked else value


def _child(value: Any, key: Any, hops: int = 0) -> Any:
    """The node at one step. This is `paths.follow` for stored values, and the two must agree."""
    value = resolve(value)
    if isinstance(value, Collection):
        return _item(value, key)
    if isinstance(value, StoredArray):
        return value.index_by(key) or _NEEDS_LIVE_VALUE
    if isinstance(value, PartOfValue):
        return _by_converter(value, value.handler, key)
    if isinstance(value, PartOfSubclass):
        cells = value.array.index_by(key)
        return replace(value, steps=(*value.steps, key), array=cells) if cells else _NEEDS_LIVE_VALUE
    if not isinstance(value, Boxed):
        return _NEEDS_LIVE_VALUE
    if hops > MOST_HOPS:
        raise FormatError("a stored object is nothing but a wrapper of itself")
    if value.name == OBJECT_ARRAY or not (holders := value.holders()):
        return _by_converter(value, _converter_of(value), key)
    if value.kind == "namedtuple" and isinstance(key, str):
        key = value.fields.index(key)
    if value.kind == "subclass" and isinstance(array := resolve(holders.get(PLAIN_COPY)), StoredArray):
        holders[PLAIN_COPY] = PartOfSubclass(value.column, 0, value, (), array)
        if not isinstance(key, str) and _indexes_in_its_own_way(value):
            return _NEEDS_LIVE_VALUE
    undecided = False
    for place, holder in holders.items():
        is_dict = isinstance(key, slice) and getattr(resolve(holder), "cls", None) is dict
        if is_dict and not holds_items(value.kind, value.name, place):
            continue
        with suppress(LookupError, TypeError):
            if (part := _child(holder, key, hops + 1)) is not _NEEDS_LIVE_VALUE:
                return part
            undecided = True
    for place, holder in holders.items() if type(key) is str and key == ATTRIBUTES else ():
        if holds_attributes(value.kind, place):
            return holder
    # A registered type may also have an indexing of its own.
    if undecided or (value.name.startswith(USER) and hasattr(getattr(_converter_of(value), "cls", 0), "__getitem__")):
        return _NEEDS_LIVE_VALUE
    raise KeyError(key)


def _indexes_in_its_own_way(array: Boxed) -> bool:
    """Whether a subclass of ndarray changes what an index means, as `matrix` does and `recarray` does not."""
    with array.column.source.root.trust.applied():
        cls = find_or_import(array.name)
    owner = next((base for base in getattr(cls, "__mro__", ()) if "__getitem__" in vars(base)), np.ndarray)
    return owner not in (np.ndarray, np.recarray, np.memmap)


def _item(collection: Collection, key: Any) -> Any:
    if not isinstance(key, slice):
        return collection.item(collection.position(key))
    with suppress(KeyError, TypeError):  # From Python 3.12 on, a slice can be a dict's key.
        return collection.item(collection.position(key))
    if collection.cls in (set, frozenset) and key != slice(None):
        raise KeyError(key)
    return Across(collection.column, 0, collection, range(collection.length)[key])


def _converter_of(value: Boxed) -> Handler | None:
    with suppress(names.MissingCodeError):
        return converter_named(value.name) if value.kind == "converted" else None
    return None


def _by_converter(value: Boxed | PartOfValue, handler: Handler | None, key: Any) -> Any:
    """The node at one step into a converted value, as its converter's `part` gives it."""
    hook = handler and (_part_of_objects if handler.name == OBJECT_ARRAY else handler.part)
    part = hook(_Piece(value.state), key) if hook else NotImplemented
    if isinstance(part, Partial):
        return PartOfValue(value.column, 0, converter_named(part.converter), part.state)
    return _NEEDS_LIVE_VALUE if part is NotImplemented else _Piece(part).node


def _part_of_objects(state: Any, key: Any) -> Any:
    """The `part` for an array of objects, or of strings of any length, whose state has its items in a list."""
    dtype, shape, fortran = (state[at].load() for at in range(3))
    if dtype.names or (selection := selection_for(key, shape)) is None:
        return NotImplemented
    places = Cells.dense(np.dtype(np.uint8), shape, fortran, Blob()).select(selection)
    if not (places.shape or ... in (key if isinstance(key, tuple) else [key])):
        return state[3][places.offset]
    require_room(places.size * dtype.itemsize)
    along_axes = np.ix_(*(np.arange(n) * stride for n, stride in zip(places.shape, places.strides, strict=True)))
    return Partial(OBJECT_ARRAY, (dtype, places.shape, False, state[3][np.ravel(sum(along_axes, places.offset))]))


class _Piece:
    """The `StatePiece` for a node, or for what a converter's `part` has put together from pieces and live values."""

    def __init__(self, node: Any) -> None:
        self.node: Any = node.node if isinstance(node, _Piece) else node

    def __getitem__(self, key: Any) -> "_Piece":
        node = resolve(self.node)
        if isinstance(node, Collection) and isinstance(key, np.ndarray):
            node = Across(node.column, 0, node, range(node.length))
        if isinstance(node, Across):
            return _Piece(_some_of(node, key))
        part = _child(node, key) if isinstance(node, StoredValue) else node[key]
        return _Piece(_detached(self.load()[key]) if part is _NEEDS_LIVE_VALUE else part)

    def __len__(self) -> int:
        node = resolve(self.node)
        if isinstance(node, Collection | Across):
            return node.length if isinstance(node, Collection) else len(node.positions)
        return self.shape[0] if self.shape else len(self.load() if isinstance(node, StoredValue) else node)

    def keys(self) -> list[Any] | None:
        node = resolve(self.node)
        if isinstance(node, Collection) and node.cls is dict:
            return [_Piece(key).load() for key in read_chunks(node.key_chunks())]
        return list(node) if type(node) is dict else None

    @property
    def shape(self) -> tuple[int, ...] | None:
        return self._array.shape if self._array is not None else None

    @property
    def dtype(self) -> np.dtype[Any] | None:
        return self._array.dtype if self._array is not None else None

    def load(self) -> Any:
        node = self.node
        if isinstance(node, StoredValue):
            return find(node, ()).load()
        if type(node) is dict:
            return {key: _Piece(item).load() for key, item in node.items()}
        return type(node)(_Piece(item).load() for item in node) if type(node) in (tuple, list) else node

    @property
    def _array(self) -> Any:
        node = resolve(self.node)
        array = node.cells if isinstance(node, StoredArray) else node if isinstance(node, np.ndarray) else None
        return None if array is None or array.dtype.hasobject else array


def _some_of(items: Across, key: Any) -> Any:
    """Python's indexing of a list, and NumPy's by an array of positions."""
    positions = items.positions
    if isinstance(key, np.ndarray) and isinstance(positions, range):
        if key.size and not 0 <= key.min() <= key.max() < len(positions):
            raise IndexError(key)
        return replace(items, positions=positions.start + key * positions.step)
    chosen = positions[key]
    return (
        replace(items, positions=chosen) if isinstance(key, slice | np.ndarray) else items.collection.item(int(chosen))
    )
