"""Points at one stored value, and moves into its parts without reading the rest."""

import math
from bisect import bisect_right
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import accumulate, islice
from operator import index as as_index
from typing import Any, Self

import numpy as np
from msgspec.structs import replace

from pagestore.errors import NotFoundError
from pagestore.pages.page import Buffer, Page, PageId, octets
from pagestore.pages.reader import PageReader
from pagestore.records import pack
from pagestore.trees.reading import read_pages
from pagestore.trees.tree import Leaf
from pagestore.values import dtypes, nodes
from pagestore.values.decoder import INTEGERS, NATURALS, SHAPES, Decoder, decoding
from pagestore.values.nodes import Node
from pagestore.values.paths import Path, follow, no_such_path
from pagestore.values.registry import converter_named
from pagestore.values.source import Source

_PAGES_PER_SEARCH = 128
_MAX_NEEDLES = 100  # With more, decoding every page is quicker.


@dataclass(frozen=True)
class Cursor:
    """`node` is a column of one, and is never a mere wrapper: `Rows`, `Mixed` or `Elsewhere`."""

    decoder: Decoder
    node: Node
    source: Source

    @classmethod
    def at_root(cls, reader: PageReader, root_id: PageId, *, allow_pickle: bool = False) -> Self:
        decoder = Decoder(reader, root_id, allow_pickle=allow_pickle)
        return cls.at_row(decoder, decoder.root.column, 1, 0, decoder.source)

    @classmethod
    def at_row(cls, decoder: Decoder, column: Node, count: int, index: int, source: Source) -> Self:
        with decoding():
            node = slice_column(column, count, index, index + 1, source)
            while isinstance(node, nodes.Rows | nodes.Mixed | nodes.Elsewhere):
                if isinstance(node, nodes.Elsewhere):
                    node, source = source.follow(node.page)
                else:
                    node = node.rows[0] if isinstance(node, nodes.Rows) else node.columns[0]
        return cls(decoder, node, source)

    def load(self, path: Path = ()) -> Any:
        """The value at `path`. Inside a value that is stored whole, such as an array, Python's indexing applies."""
        cursor, entries = self, []
        for depth, key in enumerate(path):
            if isinstance(cursor.node, nodes.Shared):
                entries.append((cursor, depth, cursor._entry(cursor.node)))
            try:
                child = cursor.child(key)
            except LookupError:
                raise no_such_path(path[: depth + 1]) from None
            if child is None:
                break
            cursor = child
        else:
            depth = len(path)
        value = self.decoder.load(cursor.node, 1, cursor.source)[0]
        # A part that leads back to an object on its path must be that object's own part, and not a copy of it.
        for owner, owner_depth, entry in entries:
            if self.decoder.has_built(entry):
                return follow(owner.load(), path, owner_depth)
        return follow(value, path, depth)

    def opened(self) -> Self:
        """The plain dict or sequence that holds this value's parts, if there is one, or else the value itself."""
        node = self.node
        if isinstance(node, nodes.Shared):
            number, index = self.decoder.locate_entry(self._entry(node))
            group = self.decoder.groups[number]
            with decoding():
                return self.at_row(self.decoder, group.column, group.size, index, self.decoder.source).opened()
        if isinstance(node, nodes.Instances) and node.kind != "enum":
            return self._row(node.contents, 1, 0)
        if isinstance(node, nodes.Converted) and node.converter.startswith("python."):
            path = converter_named(node.converter).contents
            if path is not None:
                state = self._row(node.states, 1, 0)
                return (state.child(path[0]) or state) if path else state
        return self

    def child(self, key: Any) -> Self | None:
        """The part under `key`, or None if only the loaded value can tell. Raises `LookupError` if there is none."""
        try:
            with decoding():
                return self._child(key)
        except NotFoundError:
            raise KeyError(key) from None

    def _child(self, key: Any) -> Self | None:
        outer = self.node
        if isinstance(outer, nodes.Instances) and outer.kind == "namedtuple" and isinstance(key, str):
            key = _find(outer.cls.fields, key)
        if isinstance(key, slice):
            return None
        inner = self.opened()
        node, source = inner.node, inner.source
        match node:
            case nodes.Table(keys=None):
                return inner._row(node.columns[_position(key, len(node.columns))], 1, 0)
            case nodes.Table(keys=list(keys)):
                return inner._row(node.columns[_find(keys, key)], 1, 0)
            case nodes.Dicts():
                (length,) = source.listed(node.lengths, 1, NATURALS)
                return inner._row(node.values, length, _find(self.decoder.load(node.keys, length, source), key))
            case nodes.Sequences(kind="list" | "tuple"):
                (length,) = source.listed(node.lengths, 1, NATURALS)
                return inner._row(node.items, length, _position(key, length))
            case nodes.LongSequence(kind="list" | "tuple"):
                leaves = source.leaves(node.items, node.length)
                return inner._in_leaves(leaves, *locate(leaves, _position(key, node.length)))
            case nodes.LongDict():
                for number, keys in key_pages(self.decoder, source, source.leaves(node.keys, node.length), [key]):
                    with suppress(NotFoundError):
                        index = _find(keys, key)
                        return inner._in_leaves(source.leaves(node.values, node.length), number, index)
                raise no_such_path((key,))
        return None

    def _entry(self, node: nodes.Shared) -> int:
        entry: int = self.source.listed(node.entries, 1, INTEGERS)[0]
        return entry

    def _row(self, column: Node, count: int, index: int) -> Self:
        return self.at_row(self.decoder, column, count, index, self.source)

    def _in_leaves(self, leaves: Sequence[Leaf], number: int, index: int) -> Self:
        column, count, source = next(self.source.chunks([leaves[number]]))
        return self.at_row(self.decoder, column, count, index, source)


def locate(leaves: Sequence[Leaf], position: int) -> tuple[int, int]:
    """The leaf that holds an item, and the item's place in it."""
    starts = [0, *accumulate(leaf.size for leaf in leaves)]
    number = bisect_right(starts, position) - 1
    return number, position - starts[number]


def key_pages(
    decoder: Decoder, source: Source, leaves: Sequence[Leaf], wanted: Sequence[Any]
) -> Iterator[tuple[int, list[Any]]]:
    """A long dict's keys, page by page, starting with the pages whose bytes hold a wanted key."""

    def keys_of(number: int, page: Page) -> list[Any]:
        node, inner = source.open(page)
        return decoder.load_whole(node, leaves[number].size, inner)

    needles = [pack(key) for key in wanted if type(key) is int and abs(key) < 2**63]
    needles += [pack(key) for key in wanted if type(key) is str and key.isprintable()]
    later = []
    pages = enumerate(read_pages(source.reader, [leaf.id for leaf in leaves]))
    while batch := list(islice(pages, _PAGES_PER_SEARCH)):
        likely = _containing([page.body for _, page in batch], needles)
        for index, (number, page) in enumerate(batch):
            if index in likely:
                yield number, keys_of(number, page)
            else:
                later.append((number, page))
    # A key can equal one of another type, as 1.0 equals 1, so its bytes prove nothing by their absence.
    for number, page in later:
        yield number, keys_of(number, page)


def _containing(bodies: list[Buffer], needles: list[bytes]) -> set[int]:
    """The bodies that may hold a needle. NumPy finds a byte ten times as fast as `in` finds a few."""
    found: set[int] = set()
    if len(needles) <= _MAX_NEEDLES:
        data, ends = octets(b"".join(bodies)), list(accumulate(map(len, bodies)))
        for needle in needles:
            places = np.flatnonzero(data == needle[-1])
            for back, byte in enumerate(needle[-2:-9:-1], 1):
                places = places[data.take(places - back, mode="clip") == byte]
            found.update(np.searchsorted(ends, places, "right").tolist())
    return found


def slice_column(node: Node, count: int, start: int, stop: int, source: Source) -> Node:
    """The node for a column's values from `start` to `stop`, with the same links."""
    if (start, stop) == (0, count) and not (count == 1 and isinstance(node, nodes.Mixed)):
        return node

    def part(data: nodes.Data) -> bytes:
        return pack(source.listed(data, count)[start:stop])

    def same(column: Node) -> Node:
        return slice_column(column, count, start, stop, source)

    match node:
        case nodes.Scalars():
            return nodes.Scalars(part(node.values))
        case nodes.Rows():
            return nodes.Rows(node.rows[start:stop])
        case nodes.Table():
            return nodes.Table(node.keys, [same(column) for column in node.columns])
        case nodes.Instances():
            return replace(node, contents=same(node.contents))
        case nodes.Converted():
            return replace(node, states=same(node.states))
        case nodes.Views():
            return replace(node, layouts=part(node.layouts))
        case nodes.Pickled():
            return nodes.Pickled(part(node.positions))
        case nodes.Elsewhere():
            inner, inner_source = source.follow(node.page)
            return slice_column(inner, count, start, stop, inner_source)
        case nodes.Shared():
            steps = source.listed(node.entries, count, INTEGERS)
            return nodes.Shared(pack([sum(steps[: start + 1]), *steps[start + 1 : stop]][: stop - start]))
        case nodes.Mixed():
            tags = source.listed(node.tags, count, NATURALS)
            present = {tag: number for number, tag in enumerate(dict.fromkeys(tags[start:stop]))}
            columns = [
                slice_column(
                    node.columns[tag], tags.count(tag), tags[:start].count(tag), tags[:stop].count(tag), source
                )
                for tag in present
            ]
            return nodes.Mixed(pack([present[tag] for tag in tags[start:stop]]), columns)
        case nodes.Sequences() | nodes.Dicts():
            lengths = source.listed(node.lengths, count, NATURALS)
            span = sum(lengths), sum(lengths[:start]), sum(lengths[:stop])
            if isinstance(node, nodes.Sequences):
                return nodes.Sequences(node.kind, pack(lengths[start:stop]), slice_column(node.items, *span, source))
            keys, values = (slice_column(column, *span, source) for column in (node.keys, node.values))
            return nodes.Dicts(pack(lengths[start:stop]), keys, values)
        case nodes.NumpyScalars():
            size = dtypes.rebuild(node.dtype).itemsize
            return replace(node, data=source.data(node.data)[start * size : stop * size])
        case nodes.Arrays():
            size = dtypes.rebuild(node.dtype).itemsize
            ends = [0, *accumulate(math.prod(shape) * size for shape in source.listed(node.shapes, count, SHAPES))]
            return replace(node, shapes=part(node.shapes), data=source.data(node.data)[ends[start] : ends[stop]])
    return nodes.Rows([])  # A long value is a column of one, so this is the empty part of it.


def _position(key: Any, length: int) -> int:
    try:
        return range(length)[as_index(key)]
    except (TypeError, IndexError):
        raise no_such_path((key,)) from None


def _find(keys: list[Any], key: Any) -> int:
    """By hash, as a dict does: `list.index` would take `np.int64(1) == (1,)` for a match."""
    try:
        return dict(zip(keys, range(len(keys)), strict=True))[key]
    except (TypeError, KeyError):
        raise no_such_path((key,)) from None
