"""Opens each kind of node as a column. This is the one place that knows how nodes are laid out.

A column can `peek` at one value, which gives a scalar or a node of the lazy tree in `stored`, and can `build` live
values in bulk. It reads and decodes its parts only when one of those needs them.
"""

from bisect import bisect_right
from collections import Counter
from collections.abc import Callable, Iterator
from functools import partial
from itertools import accumulate, groupby, repeat
from operator import setitem
from typing import TYPE_CHECKING, Annotated, Any, NamedTuple, NewType, TypeAlias

import msgspec
import numpy as np

from pagestore.errors import FormatError
from pagestore.trees.drafts import Array
from pagestore.trees.reading import read_pages, require_room
from pagestore.trees.tree import Leaf
from pagestore.values import nodes
from pagestore.values.addresses import FEW
from pagestore.values.bulk import deal, exhaust, flatten, gather
from pagestore.values.nodes import SEQUENCE_TYPES, Node
from pagestore.values.read.lazy import lazy
from pagestore.values.read.source import Source, counted
from pagestore.values.read.stored import Apart, Boxed, Chunk, Collection, Reference

if TYPE_CHECKING:
    from pagestore.values.read.loader import Loader

Natural = Annotated[int, msgspec.Meta(ge=0)]
# Decoders are looked up by their schema, and a `NewType` is far quicker to hash than what it stands for.
NATURALS = NewType("NATURALS", list[Natural])

Rows: TypeAlias = list[int] | None
"""Some of a column's values, in rising order, or None for all."""
Blanks: TypeAlias = list[Any] | None
"""For entries, the objects that were created empty, and that the values are to be put into."""

_POINTER_BYTES = 8
_MOST_OPEN_PAGES = 1024


class Column:
    def __init__(self, node: Any, count: int, source: Source) -> None:
        self.node = node
        self.count = count
        self.source = source
        self._parts: dict[object, Column] = {}

    def peek(self, index: int) -> Any:
        raise NotImplementedError

    def build(self, loader: "Loader", rows: Rows, blanks: Blanks) -> list[Any]:
        """Use it through `loader.column`."""
        raise NotImplementedError

    def parts(self) -> Iterator["Column"]:
        """The columns directly inside it."""
        return iter(())

    def holders_of(self, rows: Array) -> Iterator["Holding"] | None:
        """Where some of its values really are, if it only passes on those of other columns."""
        return None

    def peek_all(self, start: int, stop: int) -> list[Any]:
        return list(map(self.peek, range(start, stop)))

    def chunks(self, start: int, stop: int) -> list[Chunk]:
        return [Chunk(None, stop - start, self, start)]

    def part(self, key: object, node: Node, count: int) -> "Column":
        """A column inside it, which is opened once."""
        return self._parts.get(key) or self._parts.setdefault(key, open_column(node, count, self.source))


class Holding(NamedTuple):
    """Of the rows that were asked for, those at the positions `which` are these `rows` of this column."""

    which: Array
    column: Column
    rows: Array


def _by_number(numbers: Array) -> Iterator[tuple[int, Array]]:
    """Each distinct number, from the lowest, and its positions."""
    order = np.argsort(numbers, kind="stable")
    for which in np.split(order, np.flatnonzero(np.diff(numbers[order])) + 1):
        yield numbers.item(which[0]), which


def pick(values: list[Any], rows: Rows) -> list[Any]:
    return values if rows is None else list(map(values.__getitem__, rows))


class Scalars(Column):
    @lazy
    def _values(self) -> list[Any]:
        return self.source.scalars(self.node.values, self.count)

    def peek(self, index: int) -> Any:
        return self._values[index]

    def peek_all(self, start: int, stop: int) -> list[Any]:
        return self._values[start:stop]

    def build(self, loader: "Loader", rows: Rows, blanks: Blanks) -> list[Any]:
        # A fresh list, since it may become one of the user's.
        return self.source.scalars(self.node.values, self.count) if rows is None else pick(self._values, rows)


class Separate(Column):
    def peek(self, index: int) -> Any:
        return self._row(index).peek(0)

    def build(self, loader: "Loader", rows: Rows, blanks: Blanks) -> list[Any]:
        wanted = range(len(counted(self.node.rows, self.count))) if rows is None else rows
        return [loader.column(self._row(row), None, blanks and [blanks[at]])[0] for at, row in enumerate(wanted)]

    def holders_of(self, rows: Array) -> Iterator[Holding]:
        return (Holding(which, self._row(row), np.zeros_like(which)) for row, which in _by_number(rows))

    def parts(self) -> Iterator[Column]:
        return map(self._row, range(self.count))

    def _row(self, index: int) -> Column:
        return self.part(index, counted(self.node.rows, self.count)[index], 1)


class Mixed(Column):
    @lazy
    def _tags(self) -> list[int]:
        return self.source.listed(self.node.tags, self.count, NATURALS)

    @lazy
    def _sizes(self) -> Counter[int]:
        tags, count = self._tags, len(self.node.columns)
        if len(tags) < FEW or count > 256:
            return Counter(tags)
        return Counter(dict(enumerate(np.bincount(np.frombuffer(bytes(tags), np.uint8)).tolist())))

    @lazy
    def _places(self) -> list[int]:
        """Each value's place in its own column."""
        return gather([range(self._sizes[tag]) for tag in range(len(self.node.columns))], self._tags)

    def peek(self, index: int) -> Any:
        return self._column(self._tags[index]).peek(self._places[index])

    def build(self, loader: "Loader", rows: Rows, blanks: Blanks) -> list[Any]:
        tags, count = pick(self._tags, rows), len(self.node.columns)
        wanted = [None] * count if rows is None else deal(pick(self._places, rows), tags, count)
        into = deal(blanks, tags, count) if blanks else [None] * count
        groups = [loader.column(self._column(tag), wanted[tag], into[tag]) for tag in range(count)]
        return gather(groups, tags)

    def holders_of(self, rows: Array) -> Iterator[Holding]:
        places = np.array(self._places)[rows]
        for tag, which in _by_number(np.array(self._tags)[rows]):
            yield Holding(which, self._column(tag), places[which])

    def parts(self) -> Iterator[Column]:
        return map(self._column, range(len(self.node.columns)))

    def _column(self, tag: int) -> Column:
        return self.part(tag, self.node.columns[tag], self._sizes[tag])


class Elsewhere(Column):
    @lazy
    def _inner(self) -> Column:
        page = self.source.reader.read(self.source.target(self.node.page))
        node, source = self.source.open(page, self.source.first_wire)
        return open_column(node, self.count, source)

    def peek(self, index: int) -> Any:
        if self.count > 1 or self.source.root.has_entries:
            return self._inner.peek(index)
        return Apart(self, 0, self.source.target(self.node.page), lambda: self._inner.peek(0))

    def build(self, loader: "Loader", rows: Rows, blanks: Blanks) -> list[Any]:
        return loader.column(self._inner, rows, blanks)

    def holders_of(self, rows: Array) -> Iterator[Holding]:
        yield Holding(np.arange(len(rows)), self._inner, rows)

    def parts(self) -> Iterator[Column]:
        yield self._inner


class Pages(Column):
    """The keys or the items of a long collection. Its node is the link to their tree."""

    def __init__(self, link: int, count: int, source: Source, wired: nodes.Wired | None) -> None:
        super().__init__(link, count, source)
        self._wired = wired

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
        if number not in self._parts:
            if len(self._parts) > _MOST_OPEN_PAGES:
                del self._parts[next(iter(self._parts))]
            self._parts[number] = self._opened(number, read or self.source.reader.read(self.leaves[number].id))
        return self._parts[number]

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
        """Within one page."""
        number = bisect_right(self.starts, start) - 1
        return self.page(number).peek_all(start - self.starts[number], stop - self.starts[number])

    def build(self, loader: "Loader", rows: Rows, blanks: Blanks) -> list[Any]:
        values: list[Any] = []
        if rows is None:
            loader.claim(self.count * _POINTER_BYTES)
            for page in self.parts():
                values += loader.column(page, None, blanks and blanks[len(values) : len(values) + page.count])
                loader.page_built()
            return values
        for following, group in groupby(rows, partial(bisect_right, self.starts)):
            inner = [row - self.starts[following - 1] for row in group]
            values += loader.column(self.page(following - 1), inner, blanks and blanks[len(values) :][: len(inner)])
        return values

    def holders_of(self, rows: Array) -> Iterator[Holding]:
        groups = list(_by_number(np.searchsorted(self.starts, rows, "right") - 1))
        pages = read_pages(self.source.reader, [self.leaves[number].id for number, _ in groups])
        for (number, which), page in zip(groups, pages, strict=True):
            yield Holding(which, self.page(number, page), rows[which] - self.starts[number])

    def parts(self) -> Iterator[Column]:
        for number, page in enumerate(read_pages(self.source.reader, [leaf.id for leaf in self.leaves])):
            yield self._parts.get(number) or self._opened(number, page)

    def _opened(self, number: int, page: Any) -> Column:
        node, source = self.source.open(page, self.first_wires[number])
        return open_column(node, self.leaves[number].size, source)


class Containers(Column):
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
            Pages(link, total, source, self.wired) if self.is_long else open_column(link, total, source)
            for link in links
        ]
        self.keys, self.items = opened[0] if self.cls is dict else None, opened[-1]

    @lazy
    def _starts(self) -> list[int]:
        return [0, *accumulate(self.lengths)]

    def peek(self, index: int) -> Any:
        return Collection(self, index, self.cls, self.lengths[index])

    def chunks_of(self, index: int, *, keys: bool) -> list[Chunk]:
        column = self.keys if keys and self.keys else self.items
        return column.chunks(self._starts[index], self._starts[index + 1])

    def item(self, index: int, position: int) -> Any:
        return self.items.peek(self._starts[index] + position)

    def holdings(self, index: int, positions: range | Array, *, keys: bool = False) -> list[Holding]:
        """Where some of one container's keys or items are."""
        require_room(len(positions) * _POINTER_BYTES)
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


class Table(Column):
    def peek(self, index: int) -> Any:
        return Collection(self, index, tuple if self.node.keys is None else dict, len(self.node.columns))

    def chunks_of(self, index: int, *, keys: bool) -> list[Chunk]:
        values = self.node.keys if keys else [column.peek(index) for column in self.parts()]
        return [Chunk(None, len(self.node.columns), Listed(values, len(values), self.source), 0)]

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


class Listed(Column):
    """Values that have been peeked at already."""

    def peek(self, index: int) -> Any:
        return self.node[index]

    def peek_all(self, start: int, stop: int) -> list[Any]:
        values: list[Any] = self.node[start:stop]
        return values

    def build(self, loader: "Loader", rows: Rows, blanks: Blanks) -> list[Any]:
        """Only for a table's keys, which are text."""
        return list(pick(self.node, rows))


class States(Column):
    """Instances and converted values."""

    def __init__(self, node: nodes.Instances | nodes.Converted, count: int, source: Source) -> None:
        super().__init__(node, count, source)
        self.kind: str
        if isinstance(node, nodes.Instances):
            self.kind, self.cls, self.states = node.kind, node.cls, open_column(node.contents, count, source)
        else:
            self.kind, self.cls = "converted", nodes.ClassName(node.converter, [])
            self.states = open_column(node.states, count, source)

    def peek(self, index: int) -> Any:
        return Boxed(self, index)

    def build(self, loader: "Loader", rows: Rows, blanks: Blanks) -> list[Any]:
        return loader.from_states(self, rows, blanks)

    def parts(self) -> Iterator[Column]:
        yield self.states


class References(Column):
    @lazy
    def entries(self) -> Array:
        require_room(self.count * _POINTER_BYTES)
        wires = self.source.root.wires(self.source.first_wire + self.node.start, 1 if self.node.same else self.count)
        return wires.repeat(self.count) if self.node.same else wires

    def peek(self, index: int) -> Any:
        return Reference(self, index, self.entries.item(index))

    def build(self, loader: "Loader", rows: Rows, blanks: Blanks) -> list[Any]:
        return loader.entries(self.entries if rows is None else self.entries[rows]) if self.count else []

    def holders_of(self, rows: Array) -> Iterator[Holding]:
        root, entries = self.source.root, self.entries[rows]
        for number, which in _by_number(np.searchsorted(root.table_starts, entries, "right") - 1):
            yield Holding(which, root.tables[number].rows, entries[which] - root.table_starts[number])


COLUMNS: dict[type, Callable[[Any, int, Source], Column]] = {
    nodes.Scalars: Scalars,
    nodes.Rows: Separate,
    nodes.Mixed: Mixed,
    nodes.Elsewhere: Elsewhere,
    nodes.Table: Table,
    nodes.References: References,
    **dict.fromkeys((nodes.Instances, nodes.Converted), States),
    **dict.fromkeys((nodes.Sequences, nodes.Dicts, nodes.LongSequence, nodes.LongDict, nodes.Wired), Containers),
}
"""`arrays` adds the nodes that hold bytes, and `pagestore.format1` those that are no longer written."""


def open_column(node: Any, count: int, source: Source) -> Column:
    if type(node) not in COLUMNS:
        import pagestore.format1.columns  # noqa: F401

    return COLUMNS[type(node)](node, count, source)


def open_rows(node: Node, count: int, source: Source) -> Column:
    """The rows of a table that is stored as one long list."""
    listed = open_column(node, 1, source)
    if not (isinstance(listed, Containers) and listed.cls is list and listed.lengths == [count]):
        raise FormatError("a table of shared objects is not of the size that it declares")
    return listed.items
