"""Values that differ between the ranks of a group, as any reader sees them: a list with an item for each rank."""

from collections.abc import Iterator
from typing import TYPE_CHECKING, Any
from weakref import WeakKeyDictionary

import numpy as np

from pagestore.errors import FormatError
from pagestore.pages.page import PageId
from pagestore.trees.drafts import Array
from pagestore.values import nodes
from pagestore.values.converters import expect
from pagestore.values.handler import Handler
from pagestore.values.handlers import add_handler
from pagestore.values.read.columns import COLUMNS, Blanks, Column, Holding, Rows
from pagestore.values.read.lazy_attribute import lazy
from pagestore.values.read.lazy_tree import Chunk, Collection
from pagestore.values.read.source import counted

if TYPE_CHECKING:
    from pagestore.values.read.loader import Loader
    from pagestore.values.read.root import StoredRoot


class ByRank(list[Any]):
    """Each rank's value, in the order of the ranks. It is saved as such, so a group can resume an edited state."""


BY_RANK = Handler(
    "converted",
    "python.ByRank",
    ByRank,
    lambda values: (list(values),),
    lambda state: ByRank(expect(state[0], list)),
    contents=(0,),
)

# A rank's values may share objects with each other, so then one load builds all of them, once.
_built: "WeakKeyDictionary[Loader, dict[tuple[int, PageId], list[Any]]]" = WeakKeyDictionary()


class GatheredColumn(Column):
    """One list, with an item for each rank. Each item is under the root that its rank wrote."""

    @property
    def table(self) -> PageId:
        return self.source.target(self.node.table)

    @lazy
    def root_ids(self) -> list[PageId]:
        if not 0 <= self.node.index < self.node.count:
            raise FormatError("a stored value by rank is not among those that the ranks wrote")
        return counted(list(self.source.reader.read(self.table).links), self.node.ranks)

    @lazy
    def _items(self) -> "_Items":
        return _Items(self.node, self.root_ids, self)

    def peek(self, index: int) -> Any:
        return Collection(self, index, list, self.node.ranks)

    def chunks_of(self, index: int, *, keys: bool) -> list[Chunk]:
        return self._items.chunks(0, self.node.ranks)

    def item(self, index: int, position: int) -> Any:
        return self._items.peek(position)

    def holdings(self, index: int, positions: range | Array, *, keys: bool = False) -> list[Holding]:
        """Where some ranks' items are: each under that rank's own root."""
        self.source.reader.source.prefetch([self.root_ids[rank] for rank in positions])
        row = np.array([self.node.index])
        return [Holding(np.array([at]), self._items.root(rank).column, row) for at, rank in enumerate(positions)]

    def build(self, loader: "Loader", rows: Rows, blanks: Blanks) -> list[Any]:
        return counted([loader.column(self._items)], self.count)

    def parts(self) -> Iterator[Column]:
        for root in map(self._items.root, range(self.node.ranks)):
            yield root.column
            yield from (table.rows for table in root.tables)


class _Items(Column):
    """The items of that list."""

    def __init__(self, node: nodes.Gathered, root_ids: list[PageId], owner: Column) -> None:
        super().__init__(node, len(root_ids), owner.source)
        self._root_ids = root_ids

    def root(self, rank: int) -> "StoredRoot":
        outer = self.source.root
        return type(outer)(outer.reader, self._root_ids[rank], outer.trust, self.node.count)

    def peek(self, index: int) -> Any:
        return self.root(index).peek(self.node.index)

    def build(self, loader: "Loader", rows: Rows, blanks: Blanks) -> list[Any]:
        ranks = range(self.count) if rows is None else rows
        self.source.reader.source.prefetch([self._root_ids[rank] for rank in ranks])
        return [self._value(rank, _built.setdefault(loader, {})) for rank in ranks]

    def _value(self, rank: int, built: dict[tuple[int, PageId], list[Any]]) -> Any:
        if (key := (rank, self._root_ids[rank])) not in built:
            if not (root := self.root(rank)).has_entries:
                return root.load(index=self.node.index)
            built[key] = root.load_all()
        return built[key][self.node.index]


add_handler(BY_RANK)
COLUMNS[nodes.Gathered] = GatheredColumn
