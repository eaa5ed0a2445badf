"""The columns of dicts, lists, tuples and sets, short and long."""

from bisect import bisect_right
from collections.abc import Iterator
from functools import partial
from itertools import accumulate, groupby, repeat
from operator import setitem
from typing import TYPE_CHECKING, Any

import numpy as np

from pagestore.errors import FormatError
from pagestore.trees.drafts import Array
from pagestore.trees.reading import read_pages, require_room
from pagestore.trees.tree import Leaf
from pagestore.values import nodes
from pagestore.values.bulk import exhaust, flatten
from pagestore.values.nodes import SEQUENCE_TYPES, Node
from pagestore.values.read.columns import (
    COLUMNS,
    NATURALS,
    POINTER_BYTES,
    Blanks,
    Column,
    Holding,
    Rows,
    open_column,
    pick,
    positions_by_number,
)
from pagestore.values.read.lazy_attribute import lazy
from pagestore.values.read.lazy_tree import Chunk, Collection
from pagestore.values.read.source import Source, counted

if TYPE_CHECKING:
    from pagestore.values.read.loader import Loader

_MOST_OPEN_PAGES = 1024


class PagedColumn(Column):
    """The keys or the items of a long collection. Its node is the link to their tree."""

    def __init__(self, link: int, count: int, source: Source, wired: nodes.Wired | None) -> None:
        super().__init__(link, count, source)
        self._wired = wired
        self._open_pages: dict[int, Column] = {}

    @lazy
    def leaves(self) -> list[Leaf]:
        return self.source.leaves(self.node, self.count)

    @lazy
    def starts(self) -> list[int]:
        return [0, *accumulate(leaf.size for leaf in self.leaves)]

    @lazy
    def first_wires(self) -> list[int]:
        """Each page's first wire, and then the end of the last one's."""
        if self._wired is None:
            return [0] * (len(self.leaves) + 1)
        counts = counted(self._wired.counts, len(self.leaves))
        return list(accumulate(counts, initial=self.source.first_wire + self._wired.start))

    def page(self, number: int, read: Any = None) -> Column:
        """The column on one page. `read` is that page, if the caller has read it already."""
        if number not in self._open_pages:
            if len(self._open_pages) > _MOST_OPEN_PAGES:
                del self._open_pages[next(iter(self._open_pages))]
            self._open_pages[number] = self._opened(number, read or self.source.reader.read(self.leaves[number].id))
        return self._open_pages[number]

    def peek(self, index: int) -> Any:
        number = bisect_right(self.starts, index) - 1
        return self.page(number).peek(index - self.starts[number])

    def chunks(self, start: int, stop: int) -> list[Chunk]:
        # Equal pages hold equal values only if they have no references.
        wires, known = self.first_wires, self.source.root.record.old_shared is None
        return [
            Chunk(leaf.id if known and wires[n] == wires[n + 1] else None, leaf.size, self, self.starts[n])
            for n, leaf in enumerate(self.leaves)
        ]

    def peek_all(self, start: int, stop: int) -> list[Any]:
        """The rows must all be on one page."""
        number = bisect_right(self.starts, start) - 1
        return self.page(number).peek_all(start - self.starts[number], stop - self.starts[number])

    def build(self, loader: "Loader", rows: Rows, blanks: Blanks) -> list[Any]:
        values: list[Any] = []
        if rows is None:
            loader.claim(self.count * POINTER_BYTES)
            for page in self.parts():
                values += loader.column(page, None, blanks and blanks[len(values) : len(values) + page.count])
                loader.page_built()
            return values
        for following, group in groupby(rows, partial(bisect_right, self.starts)):
            inner = [row - self.starts[following - 1] for row in group]
            values += loader.column(self.page(following - 1), inner, blanks and blanks[len(values) :][: len(inner)])
        return values

    def holders_of(self, rows: Array) -> Iterator[Holding]:
        groups = list(positions_by_number(np.searchsorted(self.starts, rows, "right") - 1))
        pages = read_pages(self.source.reader, [self.leaves[number].id for number, _ in groups])
        for (number, which), page in zip(groups, pages, strict=True):
            yield Holding(which, self.page(number, page), rows[which] - self.starts[number])

    def parts(self) -> Iterator[Column]:
        for number, page in enumerate(read_pages(self.source.reader, [leaf.id for leaf in self.leaves])):
            yield self._open_pages.get(number) or self._opened(number, page)

    def _opened(self, number: int, page: Any) -> Column:
        node, source = self.source.open(page, self.first_wires[number])
        return open_column(node, self.leaves[number].size, source)


class ContainerColumn(Column):
    """Dicts or sequences, whose keys and items lie end to end in columns of their own."""

    def __init__(self, node: Any, count: int, source: Source) -> None:
        self.wired = node if isinstance(node, nodes.Wired) else None
        super().__init__(node.collection if self.wired else node, count, source)
        self.cls: type = SEQUENCE_TYPES[self.node.kind] if hasattr(self.node, "kind") else dict
        self.is_long = isinstance(self.node, nodes.LongSequence | nodes.LongDict)
        self.lengths = (
            counted([self.node.length], count) if self.is_long else source.listed(node.lengths, count, NATURALS)
        )
        links = (self.node.keys, self.node.values) if self.cls is dict else (self.node.items,)
        total = sum(self.lengths)
        opened = [
            PagedColumn(link, total, source, self.wired) if self.is_long else open_column(link, total, source)
            for link in links
        ]
        self.keys, self.items = opened[0] if self.cls is dict else None, opened[-1]

    @lazy
    def _starts(self) -> list[int]:
        return [0, *accumulate(self.lengths)]

    def peek(self, index: int) -> Any:
        return Collection(self, index, self.cls, self.lengths[index])

    def chunks_of(self, index: int, *, keys: bool) -> list[Chunk]:
        """One container's keys or items, page by page."""
        column = self.keys if keys and self.keys else self.items
        return column.chunks(self._starts[index], self._starts[index + 1])

    def item(self, index: int, position: int) -> Any:
        return self.items.peek(self._starts[index] + position)

    def holdings(self, index: int, positions: range | Array, *, keys: bool = False) -> list[Holding]:
        """Where some of one container's keys or items are."""
        require_room(len(positions) * POINTER_BYTES)
        rows = np.arange(positions.start, positions.stop, positions.step) if isinstance(positions, range) else positions
        return [
            Holding(np.arange(len(rows)), self.keys if keys and self.keys else self.items, rows + self._starts[index])
        ]

    def build(self, loader: "Loader", rows: Rows, blanks: Blanks) -> list[Any]:
        if self.is_long and (unread := loader.leave_unread(self)) is not None:
            return [unread]
        inner = None if rows is None else flatten(range(self._starts[row], self._starts[row + 1]) for row in rows)
        return loader.containers(self.cls, pick(self.lengths, rows), self.keys, self.items, inner, blanks)

    def parts(self) -> Iterator[Column]:
        return filter(None, (self.keys, self.items))


class TableColumn(Column):
    """Dicts with the same keys, or tuples of one length, with a column for each field."""

    def peek(self, index: int) -> Any:
        return Collection(self, index, tuple if self.node.keys is None else dict, len(self.node.columns))

    def chunks_of(self, index: int, *, keys: bool) -> list[Chunk]:
        values = self.node.keys if keys else [column.peek(index) for column in self.parts()]
        return [Chunk(None, len(self.node.columns), PeekedColumn(values, len(values), self.source), 0)]

    def item(self, index: int, position: int) -> Any:
        return self.field(position).peek(index)

    def field(self, position: int) -> Column:
        return self.part(position, self.node.columns[position], self.count)

    def holdings(self, index: int, positions: range | Array, *, keys: bool = False) -> list[Holding]:
        if keys:
            return [Holding(np.arange(len(positions)), self.chunks_of(index, keys=True)[0].column, np.array(positions))]
        return [Holding(np.array([at]), self.field(int(each)), np.array([index])) for at, each in enumerate(positions)]

    def build(self, loader: "Loader", rows: Rows, blanks: Blanks) -> list[Any]:
        waiting = loader.tasks.count
        columns = self.build_fields(loader, rows)
        return self.joined(loader, columns, rows, blanks, has_tasks=loader.tasks.count != waiting)

    def build_fields(self, loader: "Loader", rows: Rows) -> list[list[Any]]:
        return [loader.column(column, rows) for column in self.parts()]

    def joined(
        self, loader: "Loader", columns: list[list[Any]], rows: Rows, blanks: Blanks, *, has_tasks: bool
    ) -> list[Any]:
        """The dicts or tuples that have these fields."""
        count, keys = self.count if rows is None else len(rows), self.node.keys
        if has_tasks:
            cls = tuple if keys is None else dict
            rows_of_parts = zip(*columns, strict=True)
            return list(map(loader.tasks.container, repeat(cls), repeat(keys), rows_of_parts, blanks or repeat(None)))
        if keys is None or not columns:
            return counted(list(zip(*columns, strict=True)), count)
        dicts = blanks or list(map(dict.copy, repeat(dict.fromkeys(keys), count)))
        for key, column in zip(keys, columns, strict=True):
            exhaust(map(setitem, dicts, repeat(key), column))
        return dicts

    def parts(self) -> Iterator[Column]:
        return map(self.field, range(len(self.node.columns)))


class PeekedColumn(Column):
    """Values that have been peeked at already."""

    def peek(self, index: int) -> Any:
        return self.node[index]

    def peek_all(self, start: int, stop: int) -> list[Any]:
        values: list[Any] = self.node[start:stop]
        return values

    def build(self, loader: "Loader", rows: Rows, blanks: Blanks) -> list[Any]:
        """Only for a table's keys, which are text."""
        return list(pick(self.node, rows))


def open_rows(node: Node, count: int, source: Source) -> Column:
    """The rows of a table that is stored as one long list."""
    listed = open_column(node, 1, source)
    if not (isinstance(listed, ContainerColumn) and listed.cls is list and listed.lengths == [count]):
        raise FormatError("a table of shared objects is not of the size that it declares")
    return listed.items


COLUMNS[nodes.Table] = TableColumn
COLUMNS.update(
    dict.fromkeys((nodes.Sequences, nodes.Dicts, nodes.LongSequence, nodes.LongDict, nodes.Wired), ContainerColumn)
)
