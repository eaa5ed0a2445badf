"""The placeholders that `update` puts in a state for what it has no reason to read."""

import sys
from collections.abc import Callable, Iterator
from functools import cached_property
from operator import index as as_index
from typing import Any

import numpy as np
from msgspec.structs import replace

from pagestore.errors import FormatError
from pagestore.support.records import pack
from pagestore.values import dtypes, nodes
from pagestore.values.bulk import types_in
from pagestore.values.handler import Handler
from pagestore.values.handlers import ARRAY, SCALAR, Placeholder, converter_named
from pagestore.values.paths import Described, Path
from pagestore.values.read.columns import Column
from pagestore.values.read.container_columns import ContainerColumn, PagedColumn
from pagestore.values.read.key_search import likely_first
from pagestore.values.read.loader import Loader
from pagestore.values.read.source import decoding
from pagestore.values.stand_ins import StandIn
from pagestore.values.write import containers
from pagestore.values.write.containers import Carried, PageItems
from pagestore.values.write.cuts import Cutter
from pagestore.values.write.encoder import Encoder
from pagestore.values.write.leaves import ArrayLayout, long_leaf
from pagestore.values.write.page import ColumnPlace
from pagestore.values.write.placeholders import Unread


class NeedsWholeStateError(Exception):
    """The change cannot be made without reading all of the state."""


class Pointer(Placeholder):
    """Stands for a reference to an entry. A path that goes through it reads the entry."""

    handler = Handler("sealed", "reference", object, mutable=False, leaf=True)

    def __init__(self, entry: int, read: Callable[[int], Any]) -> None:
        self.entry = entry
        self._read = read

    def opened(self) -> Any:
        return self._read(self.entry)


class UnreadView(Unread):
    """Stands for an array that is a view of another. A path into it needs the whole state."""

    handler, cls = ARRAY, np.ndarray

    def __init__(self, dtype: np.dtype[Any], shape: tuple[int, ...], strides: tuple[int, ...]) -> None:
        self.dtype, self.shape, self.strides = dtype, shape, strides
        self.layout = ArrayLayout("view", pack(dtypes.describe(dtype)))

    def opened(self) -> Any:
        raise NeedsWholeStateError


class UnreadLeaf(Unread):
    """A long array or text. It is read if a path goes into it."""

    def __init__(self, column: Column) -> None:
        self._column = column
        self._value: Any = None
        self.cls = (
            np.ndarray if isinstance(column.node, nodes.LongArray) else {"str": str, "bytes": bytes}[column.node.kind]
        )
        self.handler, self.layout = ARRAY if self.cls is np.ndarray else SCALAR, ArrayLayout("long")

    def opened(self) -> Any:
        if self.layout.axes or not self.layout.writeable:
            raise NeedsWholeStateError
        if self._value is None:
            self._value = Loader(self._column.source.root).load_one(self._column, 0)
        return self._value

    def encode(self, encoder: Encoder, place: ColumnPlace, encode: Any = None) -> nodes.Node:
        if self._value is not None:
            return long_leaf(encoder, self._value, place)
        node, role = self._column.node, "array" if self.cls is np.ndarray else "text"
        return replace(node, data=encoder.page.link(self._column.source.target(node.data), place, role))  # type: ignore[no-any-return]


class Paged(Unread):
    """Stands for a long collection, and reads just the pages that are indexed.

    `paths` are those of the edit, so that one search finds all their keys. With `rows`, the items are a table's
    entries.
    """

    def __init__(
        self, column: ContainerColumn, paths: list[Path], load: Callable[[Column], list[Any]], rows: bool = False
    ) -> None:
        self.cls, self.handler = column.cls, converter_named(column.cls.__name__)
        self._column = column
        self._trees: list[PagedColumn] = list(column.parts())  # type: ignore[arg-type]
        self._wanted = [key for path in paths for key in path if _is_hashable(key)]
        self._load = load
        self._are_rows = rows
        self._length: int = column.lengths[0]
        if not column.is_long or not nodes.LONG_ITEMS < self._length <= sys.maxsize:
            raise FormatError(f"a paged collection claims to have {self._length} items")
        self._open: dict[int, Any] = {}
        self._page_of_key: dict[Any, int] = {}

    def __len__(self) -> int:
        return self._length

    def __getitem__(self, key: Any) -> Any:
        page, key = self._find(key)
        return page[key]

    def __setitem__(self, key: Any, value: Any) -> None:
        page, key = self._find(key, changing=True)
        before = len(page)
        page[key] = value
        self._length += len(page) - before

    def __delitem__(self, key: Any) -> None:
        page, key = self._find(key, changing=True)
        del page[key]
        self._page_of_key.pop(key, None)
        self._length -= 1
        if self._length <= nodes.LONG_ITEMS:
            raise NeedsWholeStateError

    def encode(self, encoder: Encoder, place: ColumnPlace, encode: Any = None) -> nodes.Node:
        if self._open or self._column.wired:
            return containers.paged(encoder, self.cls, self._pieces(encoder), place, encode)
        source, node, roles = self._column.source, self._column.node, containers.roles_of(self.cls)
        links = {role: encoder.page.link(source.target(getattr(node, role)), place, role) for role in roles}
        return replace(node, **links)  # type: ignore[no-any-return]

    @cached_property
    def _unsearched(self) -> Iterator[int]:
        return likely_first(self._trees[0], self._wanted, self._page_of_key)

    def _find(self, key: Any, *, changing: bool = False) -> tuple[Any, Any]:
        """The open page that holds `key`, or would get it, and the key within that page."""
        if self.cls is dict and type(key) is not Described:
            while key not in self._page_of_key and (searched := next(self._unsearched, None)) is not None:
                keys = self._load(self._trees[0].page(searched))
                if type(key) not in (str, int) and any(
                    issubclass(cls, Placeholder | StandIn) for cls in types_in(keys)
                ):
                    raise NeedsWholeStateError  # One of those may be the key.
                found = set(keys).intersection(self._wanted)
                self._page_of_key |= dict.fromkeys(found, searched)
            return self._page(self._page_of_key.get(key, len(self._trees[0].leaves) - 1)), key
        if (self.cls is not list and (self.cls is not tuple or changing)) or isinstance(key, slice):
            raise NeedsWholeStateError
        position = range(self._length)[as_index(key)]
        for number, leaf in enumerate(self._trees[0].leaves):
            size = len(self._open[number]) if number in self._open else leaf.size
            if position < size:
                break
            position -= size
        return self._page(number), position

    def _page(self, number: int) -> Any:
        if number not in self._open:
            with decoding():
                *keys, items = [self._load(tree.page(number)) for tree in self._trees]
                if keys and not nodes.SCALAR_TYPES.issuperset(map(type, keys[0])) and self._column.wired:
                    raise NeedsWholeStateError
                self._open[number] = dict(zip(keys[0], items, strict=True)) if keys else items
        return self._open[number]

    def _pieces(self, encoder: Encoder) -> Iterator[PageItems | Carried]:
        """The pages to write. An open page is cut again, with as many after it as it takes to reach an old cut."""
        columns: list[list[Any]] = [[] for _ in self._trees]
        wires, root = self._trees[0].first_wires, self._column.source.root
        with decoding():
            pages = list(zip(*[tree.leaves for tree in self._trees], strict=True))
        for number, leaves in enumerate(pages):
            if number not in self._open and not columns[0]:
                yield Carried(leaves, root.all_wires[wires[number] : wires[number + 1]])
                continue
            page = self._page(number)
            columns = [
                [*old, *new]
                for old, new in zip(columns, (page, page.values()) if self.cls is dict else [page], strict=True)
            ]
            cutter, start = Cutter(encoder.graph, columns, rows=self._are_rows), 0
            while start < len(columns[0]) and (cut := cutter.next_cut(start))[1]:
                yield PageItems([column[start : cut[0]] for column in columns], cut[1])
                start = cut[0]
            columns = [column[start:] for column in columns]
        if columns[0]:
            yield PageItems(columns, 0)


def _is_hashable(key: object) -> bool:
    try:
        hash(key)
    except TypeError:
        return False
    return True
