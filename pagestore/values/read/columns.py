"""Opens each kind of node as a column, and holds the columns that need no module of their own.

A column can `peek` at one value, which gives a scalar or a node of the lazy tree in `lazy_tree`. It can also `build`
live values in bulk. It reads and decodes its parts only when one of those two needs them.
"""

from collections import Counter
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Annotated, Any, NamedTuple, NewType, TypeAlias

import msgspec
import numpy as np

from pagestore.trees.drafts import Array
from pagestore.trees.reading import require_room
from pagestore.values import nodes
from pagestore.values.addresses import FEW
from pagestore.values.bulk import deal, gather
from pagestore.values.nodes import Node
from pagestore.values.read.lazy_attribute import lazy
from pagestore.values.read.lazy_tree import Apart, Boxed, Chunk, Reference
from pagestore.values.read.source import Source, counted

if TYPE_CHECKING:
    from pagestore.values.read.loader import Loader

Natural = Annotated[int, msgspec.Meta(ge=0)]
# Decoders are looked up by their schema, and a `NewType` is far quicker to hash than what it stands for.
NATURALS = NewType("NATURALS", list[Natural])

Rows: TypeAlias = list[int] | None
"""Some of a column's values, in rising order, or None for all."""
Blanks: TypeAlias = list[Any] | None
"""For entries, the objects that were created empty, and that the values are to be put into."""

POINTER_BYTES = 8


class Column:
    """An open node, which has `count` values."""

    def __init__(self, node: Any, count: int, source: Source) -> None:
        self.node = node
        self.count = count
        self.source = source
        self._parts: dict[object, Column] = {}

    def peek(self, index: int) -> Any:
        """One value, unread: a scalar, or a `StoredValue`."""
        raise NotImplementedError

    def build(self, loader: "Loader", rows: Rows, blanks: Blanks) -> list[Any]:
        """The live values of these rows. Call it through `loader.column`."""
        raise NotImplementedError

    def parts(self) -> Iterator["Column"]:
        """The columns directly inside it."""
        return iter(())

    def holders_of(self, rows: Array) -> Iterator["Holding"] | None:
        """If this column only passes on the values of other columns, where these rows are in those. Otherwise None."""
        return None

    def peek_all(self, start: int, stop: int) -> list[Any]:
        return list(map(self.peek, range(start, stop)))

    def chunks(self, start: int, stop: int) -> list[Chunk]:
        """The rows from `start` to `stop`, in runs that are each on one page."""
        return [Chunk(None, stop - start, self, start)]

    def part(self, key: object, node: Node, count: int) -> "Column":
        """A column inside it, which is opened once."""
        return self._parts.get(key) or self._parts.setdefault(key, open_column(node, count, self.source))


class Holding(NamedTuple):
    """Of the rows that were asked for, those at the positions `which` are these `rows` of this column."""

    which: Array
    column: Column
    rows: Array


def positions_by_number(numbers: Array) -> Iterator[tuple[int, Array]]:
    """Each distinct number, from the lowest, and its positions."""
    order = np.argsort(numbers, kind="stable")
    for which in np.split(order, np.flatnonzero(np.diff(numbers[order])) + 1):
        yield numbers.item(which[0]), which


def pick(values: list[Any], rows: Rows) -> list[Any]:
    """The values of these rows. For all rows, that is the same list and no copy."""
    return values if rows is None else list(map(values.__getitem__, rows))


class ScalarColumn(Column):
    """None, booleans, numbers and short text."""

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


class SeparateColumn(Column):
    """Values that each have a node of their own."""

    def peek(self, index: int) -> Any:
        return self._row(index).peek(0)

    def build(self, loader: "Loader", rows: Rows, blanks: Blanks) -> list[Any]:
        wanted = range(len(counted(self.node.rows, self.count))) if rows is None else rows
        return [loader.column(self._row(row), None, blanks and [blanks[at]])[0] for at, row in enumerate(wanted)]

    def holders_of(self, rows: Array) -> Iterator[Holding]:
        return (Holding(which, self._row(row), np.zeros_like(which)) for row, which in positions_by_number(rows))

    def parts(self) -> Iterator[Column]:
        return map(self._row, range(self.count))

    def _row(self, index: int) -> Column:
        return self.part(index, counted(self.node.rows, self.count)[index], 1)


class MixedColumn(Column):
    """Values of several kinds, with a column for each kind and a tag for each value."""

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
        for tag, which in positions_by_number(np.array(self._tags)[rows]):
            yield Holding(which, self._column(tag), places[which])

    def parts(self) -> Iterator[Column]:
        return map(self._column, range(len(self.node.columns)))

    def _column(self, tag: int) -> Column:
        return self.part(tag, self.node.columns[tag], self._sizes[tag])


class ElsewhereColumn(Column):
    """A column that is on another page."""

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


class StateColumn(Column):
    """Values that a handler builds from their states: instances and converted values."""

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


class ReferenceColumn(Column):
    """References to entries."""

    @lazy
    def entries(self) -> Array:
        require_room(self.count * POINTER_BYTES)
        wires = self.source.root.wires(self.source.first_wire + self.node.start, 1 if self.node.same else self.count)
        return wires.repeat(self.count) if self.node.same else wires

    def peek(self, index: int) -> Any:
        return Reference(self, index, self.entries.item(index))

    def build(self, loader: "Loader", rows: Rows, blanks: Blanks) -> list[Any]:
        return loader.entries(self.entries if rows is None else self.entries[rows]) if self.count else []

    def holders_of(self, rows: Array) -> Iterator[Holding]:
        root, entries = self.source.root, self.entries[rows]
        for number, which in positions_by_number(np.searchsorted(root.table_starts, entries, "right") - 1):
            yield Holding(which, root.tables[number].rows, entries[which] - root.table_starts[number])


COLUMNS: dict[type, Callable[[Any, int, Source], Column]] = {
    nodes.Scalars: ScalarColumn,
    nodes.Rows: SeparateColumn,
    nodes.Mixed: MixedColumn,
    nodes.Elsewhere: ElsewhereColumn,
    nodes.References: ReferenceColumn,
    **dict.fromkeys((nodes.Instances, nodes.Converted), StateColumn),
}
"""The column for each kind of node. `container_columns`, `array_columns`, `by_rank` and `format1` add theirs."""


def open_column(node: Any, count: int, source: Source) -> Column:
    return COLUMNS[type(node)](node, count, source)
