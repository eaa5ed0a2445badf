"""Reads stored values for looking at: it needs no class, unpickles nothing, and leaves what is large unread.

Scalars and short containers come back as themselves. Everything else comes back as one of the stand-ins here.
"""

import math
import struct
from collections.abc import Callable, Hashable, Iterator
from dataclasses import dataclass
from functools import cached_property, lru_cache, partial
from itertools import accumulate
from operator import index as as_index
from typing import Any, NamedTuple

import numpy as np

from pagestore import records
from pagestore.pages.page import PageId
from pagestore.pages.reader import PageReader
from pagestore.trees.drafts import Array
from pagestore.trees.tree import Leaf
from pagestore.values import dtypes, nodes
from pagestore.values.decoder import INTEGERS, SHAPES, VIEW_LAYOUTS, Decoder
from pagestore.values.nodes import Node
from pagestore.values.paths import Path, no_such_path
from pagestore.values.registry import Converter, converter_named
from pagestore.values.source import Source, counted
from pagestore.values.spans import Blob, Blobs, StoredArray

COLLECTIONS = frozenset({dict, list, tuple, set, frozenset})


@dataclass(frozen=True, eq=False)
class Boxed:
    """An instance of a class, as its name and the plain value that it was saved as."""

    kind: str  # "dataclass", "namedtuple", "enum" or "converted"
    name: str
    state: Any
    fields: list[str]

    @property
    def converter(self) -> Converter | None:
        """Only pagestore's own for Python and NumPy, which need nothing of the engine's."""
        ours = self.kind == "converted" and self.name.startswith(("python.", "numpy."))
        return converter_named(self.name) if ours else None

    def contents(self) -> Any:
        """What a path leads into."""
        state, converter = resolve(self.state), self.converter
        if self.kind == "namedtuple":
            return dict(zip(self.fields, (item for _, item in items_of(state)), strict=False))
        return resolve(state[converter.contents[0]]) if converter and converter.contents else state


@dataclass(frozen=True, eq=False)
class Reference:
    """An object that is held in more than one place."""

    outline: "Outline"
    entry: int


@dataclass(frozen=True, eq=False)
class Apart:
    """A value on a page of its own."""

    page: PageId
    read: Callable[[], Any]


@dataclass(frozen=True, eq=False)
class ArrayView:
    """An array in another's memory."""

    dtype: np.dtype[Any]
    shape: tuple[int, ...]
    offset: int
    strides: tuple[int, ...]
    host: Reference

    def load(self) -> Array:
        host = resolve(self.host)
        if isinstance(host, StoredArray):
            blob, start, size = host.blob, host.offset, host.nbytes
        else:
            data = resolve(host.state)
            blob = data.blob if isinstance(data, Text) else Blob(data)
            start, size = 0, blob.size
        return np.ndarray(self.shape, self.dtype, blob.read(start, start + size), self.offset, self.strides)


@dataclass(frozen=True, eq=False)
class Text:
    """A long str or bytes."""

    kind: str
    blob: Blob


class Opaque:
    """A pickled object."""


class Chunk(NamedTuple):
    """One page of a collection's keys or items. A short collection is one chunk with no id."""

    id: PageId | None
    size: int
    read: Callable[[], list[Any]]


@dataclass(frozen=True, eq=False)
class Paged:
    """A long collection."""

    kind: str
    length: int
    roots: tuple[PageId, ...]
    read_keys: Callable[[], list[Chunk]]
    read_items: Callable[[], list[Chunk]]


class Outline(Decoder):
    def __init__(self, reader: PageReader, root_id: PageId) -> None:
        super().__init__(reader, root_id)
        self._blobs = Blobs(reader)
        self._group_values = lru_cache(64)(self._read_group)

    def values(self, count: int = 1) -> list[Any]:
        return self.load(self.root.column, count, self.source)

    def entry(self, number: int) -> Any:
        group, index = self.locate_entry(number)
        return self._group_values(group)[index]

    @cached_property
    def group_marks(self) -> list[Hashable]:
        """For each shared entry, something that is equal in another root only if the entry's stored group is."""
        marks: list[Hashable] = []
        for group in self.groups:
            links = tuple(map(self.source.target, links_of(group.column)))
            marks += [(len(marks), records.pack(group.column), links)] * group.size
        return marks

    def column(self, node: Node, count: int, source: Source) -> list[Any]:
        match node:
            case nodes.Instances():
                states = self.column(node.contents, count, source)
                return [Boxed(node.kind, node.cls.name, state, node.cls.fields) for state in states]
            case nodes.Converted():
                states = self.column(node.states, count, source)
                return [Boxed("converted", node.converter, state, []) for state in states]
            case nodes.Shared():
                return [Reference(self, entry) for entry in accumulate(source.listed(node.entries, count, INTEGERS))]
            case nodes.Pickled():
                return [Opaque() for _ in source.listed(node.positions, count)]
            case nodes.Elsewhere() if count == 1:
                page = source.target(node.page)
                return [Apart(page, lru_cache(1)(lambda: self._read_leaf(source, Leaf(page, 1, 0))[0]))]
            case nodes.Views():
                dtype = dtypes.rebuild(node.dtype)
                return [
                    ArrayView(dtype, shape, offset, strides, Reference(self, host))
                    for host, offset, shape, strides in source.listed(node.layouts, count, VIEW_LAYOUTS)
                ]
            case nodes.Arrays():
                dtype, blob = dtypes.rebuild(node.dtype), self._blob(node.data, source)
                shapes = source.listed(node.shapes, count, SHAPES)
                starts = accumulate((math.prod(shape) * dtype.itemsize for shape in shapes), initial=0)
                return [
                    StoredArray(dtype, shape, node.fortran, blob, at) for shape, at in zip(shapes, starts, strict=False)
                ]
            case nodes.LongArray() | nodes.LongText() | nodes.LongSequence() | nodes.LongDict():
                return counted([self._unread(node, source)], count)
        return super().column(node, count, source)

    def _unread(self, node: nodes.Long, source: Source) -> Any:
        match node:
            case nodes.LongArray():
                blob = self._blob(node.data, source)
                return StoredArray(dtypes.rebuild(node.dtype), tuple(node.shape), node.fortran, blob)
            case nodes.LongText():
                return Text(node.kind, self._blob(node.data, source))
            case nodes.LongSequence():
                items = partial(self._chunks_under, source, node.items)
                return Paged(node.kind, node.length, (source.target(node.items),), list, items)
        keys, items = (partial(self._chunks_under, source, link) for link in (node.keys, node.values))
        return Paged("dict", node.length, (source.target(node.keys), source.target(node.values)), keys, items)

    def _blob(self, data: nodes.Data, source: Source) -> Blob:
        return Blob(data) if isinstance(data, bytes) else Blob(root=source.target(data), blobs=self._blobs)

    def _chunks_under(self, source: Source, link: nodes.Link) -> list[Chunk]:
        return [Chunk(leaf.id, leaf.size, partial(self._read_leaf, source, leaf)) for leaf in source.leaves(link)]

    def _read_leaf(self, source: Source, leaf: Leaf) -> list[Any]:
        return self.load(*next(source.chunks([leaf])))

    def _read_group(self, number: int) -> list[Any]:
        group = self.groups[number]
        return self.load(group.column, group.size, self.source)


def links_of(node: Any) -> Iterator[nodes.Link]:
    """The links that a node and those inside it use. Every integer field but a length is one."""
    for name in node.__struct_fields__:
        field = getattr(node, name)
        if type(field) is int and name != "length":
            yield field
        for inner in field if type(field) is list else [field]:
            if isinstance(inner, records.Record):
                yield from links_of(inner)


def resolve(value: Any) -> Any:
    """The value behind a `Reference` or an `Apart`."""
    for _ in range(nodes.MAX_DEPTH):
        if isinstance(value, Reference):
            value = value.outline.entry(value.entry)
        elif isinstance(value, Apart):
            value = value.read()
        else:
            return value
    raise ValueError("a shared object is nothing but a reference to itself")


def kind_of(value: Any) -> str:
    """The full name of a resolved value's type."""
    if isinstance(value, Boxed):
        return value.name.removeprefix("python.")
    if isinstance(value, Paged | Text):
        return value.kind
    if isinstance(value, StoredArray | ArrayView):
        return "numpy.ndarray"
    if isinstance(value, np.generic):
        return f"numpy.{type(value).__name__}"
    return "pickled" if isinstance(value, Opaque) else type(value).__name__


def is_collection(value: Any) -> bool:
    return type(value) in COLLECTIONS or isinstance(value, Paged)


def length_of(collection: Any) -> int:
    return collection.length if isinstance(collection, Paged) else len(collection)


def key_chunks(mapping: Any) -> list[Chunk]:
    return mapping.read_keys() if isinstance(mapping, Paged) else [Chunk(None, len(mapping), lambda: list(mapping))]


def item_chunks(collection: Any) -> list[Chunk]:
    if isinstance(collection, Paged):
        return collection.read_items()
    if type(collection) in (set, frozenset):  # In an order that is the same in every process.
        return [
            Chunk(None, len(collection), lambda: sorted(collection, key=lambda member: repr(token(resolve(member)))))
        ]
    return [Chunk(None, len(collection), lambda: list(collection.values() if type(collection) is dict else collection))]


def read_chunks(chunks: list[Chunk]) -> Iterator[Any]:
    for chunk in chunks:
        yield from chunk.read()


def items_of(collection: Any) -> Iterator[tuple[Any, Any]]:
    """Each item with its key or its index, read as needed."""
    items = read_chunks(item_chunks(collection))
    if kind_of(collection) != "dict":
        return enumerate(items)
    return zip(read_chunks(key_chunks(collection)), items, strict=True)


def token(value: Any, shared: Callable[[Reference], Hashable] = lambda _: None) -> Hashable:
    """Matches keys and items across states, telling 1 from 1.0 and 0.0 from -0.0. It reads nothing large.

    Equal tokens prove equal values only where there is no stand-in but `Boxed`. `shared` names a shared object.
    """
    cls = type(value)
    if cls is str or cls is int or value is None:
        return value  # type: ignore[no-any-return]
    if cls is float:
        return "float", struct.pack(">d", value)
    if cls in (set, frozenset):
        return cls.__name__, frozenset(token(member, shared) for member in value)
    if cls in COLLECTIONS:
        return cls.__name__, *[token(part, shared) for part in (value.items() if cls is dict else value)]
    match value:
        case Boxed():
            return "boxed", value.name, token(value.state, shared)
        case Apart():
            return token(resolve(value), shared)
        case Reference():
            return "shared", shared(value)
        case Paged():
            return value.kind, value.roots
        case Text():
            return value.kind, value.blob.root
        case StoredArray() | ArrayView():
            return "array", value.shape
        case np.generic():
            return value.dtype.str, value.tobytes()
    return (cls.__name__,) if cls is Opaque else (cls.__name__, value)


def part_at(value: Any, path: Path) -> Any:
    for depth, key in enumerate(path):
        try:
            value = _part(resolve(value), key)
        except (LookupError, TypeError):
            raise no_such_path(path[: depth + 1]) from None
    return value


def _part(value: Any, key: Any) -> Any:
    if isinstance(value, Boxed):
        by_position = value.kind == "namedtuple" and not isinstance(key, str)
        return _part(resolve(value.state) if by_position else value.contents(), key)
    if isinstance(value, StoredArray | ArrayView):
        if isinstance(value, StoredArray) and not value.fortran and type(key) is int:
            row = value.row(key)
            return row if row.shape else row.load()[()]
        try:
            part = value.load()[key]
        except ValueError:
            raise KeyError(key) from None
        return StoredArray.of(part) if isinstance(part, np.ndarray) else part
    if kind_of(value) == "dict":
        for keys, items in zip(key_chunks(value), item_chunks(value), strict=True):
            if key in (listed := keys.read()):
                return items.read()[listed.index(key)]
    elif kind_of(value) in ("list", "tuple"):
        position = range(length_of(value))[as_index(key)]
        for chunk in item_chunks(value):
            if position < chunk.size:
                return chunk.read()[position]
            position -= chunk.size
    raise KeyError(key)
