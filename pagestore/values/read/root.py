"""An open root page: the top of the lazy tree over its values, its tables of entries, and its wires."""

from bisect import bisect_right
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate
from typing import Any, ClassVar

import numpy as np
from blake3 import blake3

import pagestore.values.read.by_rank  # noqa: F401  It adds its column.
from pagestore.errors import FormatError
from pagestore.pages.page import PageId
from pagestore.pages.reader import PageReader
from pagestore.trees.drafts import Array
from pagestore.trees.reading import require_room
from pagestore.values import nodes
from pagestore.values.paths import Path
from pagestore.values.read.byte_ranges import Blob, Blobs
from pagestore.values.read.columns import Column, open_column
from pagestore.values.read.container_columns import open_rows
from pagestore.values.read.finding import Found, find
from pagestore.values.read.loader import Loader
from pagestore.values.read.source import Source, decoding, no_such_entry
from pagestore.values.trust import NO_TRUST, Trust

_WIRE = np.dtype("<i4")
_BYTES_FOR_AN_ENTRY = 64


@dataclass(frozen=True)
class StoredTable:
    """One of a root's tables of entries."""

    kind: str | None  # None if its type is not known before its rows are read
    cls: nodes.ClassName
    size: int
    node: nodes.Node
    source: Source
    paged: bool = False

    @cached_property
    def rows(self) -> Column:
        return (
            open_rows(self.node, self.size, self.source)
            if self.paged
            else open_column(self.node, self.size, self.source)
        )


class StoredRoot:
    """An open root page, from which loads and lazy trees start. It holds `count` values: one, except in a batch."""

    open_old_tables: ClassVar[Callable[[nodes.Data, Source], list[StoredTable]]]
    """Opens the tables of a root that format 1 wrote. `format1.columns` provides it."""

    def __init__(self, reader: PageReader, root_id: PageId, trust: Trust = NO_TRUST, count: int = 1) -> None:
        self.reader = reader
        self.trust = trust
        self.count = count
        self.record: nodes.Root
        self.record, self.source = Source(self).open(reader.read(root_id), 0, nodes.Root)
        self._top = self.record.column, self.source
        if isinstance(top := self.record.column, nodes.Labelled):
            self.record, self.source = self.source.open(reader.read(self.source.target(top.root)), 0, nodes.Root)
        self.has_entries = self.record.graph is not None or self.record.old_shared is not None

    @cached_property
    def column(self) -> Column:
        with decoding():
            return open_column(self.record.column, self.count, self.source)

    @cached_property
    def blobs(self) -> Blobs:
        return Blobs(self.reader)

    def peek(self, index: int = 0) -> Any:
        """One of its values, as the top of a lazy tree."""
        with decoding():
            return self.column.peek(index)

    def load_all(self) -> list[Any]:
        """All of its values, live."""
        return Loader(self).load_all()

    def load(self, path: Path = (), index: int = 0) -> Any:
        """A value's part at `path`."""
        if not path and self.count == 1:
            return self.load_all()[0]
        return self.find(path, index).load()

    def find(self, path: Path, index: int = 0) -> Found:
        """A value's part at `path`, unread."""
        return find(self.peek(index), path)

    @cached_property
    def tables(self) -> list[StoredTable]:
        if self.record.old_shared is not None:
            tables = StoredRoot.open_old_tables(self.record.old_shared, self.source)
        else:
            listed = self.record.graph.tables if self.record.graph else []
            tables = [
                StoredTable(each.kind, each.cls, each.size, each.rows, self.source, each.size > nodes.LONG_ITEMS)
                for each in listed
            ]
        if any(table.size <= 0 for table in tables):
            raise FormatError("a table of shared objects is empty")
        require_room(_BYTES_FOR_AN_ENTRY * sum(table.size for table in tables))
        return tables

    @cached_property
    def table_starts(self) -> list[int]:
        """Each table's first entry, and then the number of entries."""
        return [0, *accumulate(table.size for table in self.tables)]

    def locate(self, entry: int) -> tuple[int, int]:
        """An entry's table, and its row in that."""
        number = bisect_right(self.table_starts, entry) - 1
        if not 0 <= number < len(self.tables):
            raise no_such_entry()
        return number, entry - self.table_starts[number]

    def wires(self, start: int, count: int) -> Array:
        """The entries that `count` references lead to, from the wire `start` on."""
        if "all_wires" in vars(self) or not isinstance(self._top[0], nodes.Labelled):
            found = self.all_wires[start : start + count]
        else:
            found = self._entries_of(self._wire_blob.read(start * _WIRE.itemsize, (start + count) * _WIRE.itemsize))
        if start < 0 or len(found) != count:
            raise FormatError("a stored value has more references than wires")
        return found

    @cached_property
    def all_wires(self) -> Array:
        top, source = self._top
        stored = self.record.graph.wires if self.record.graph else b""
        if not isinstance(top, nodes.Labelled):
            return self._checked(np.frombuffer(stored, _WIRE))
        wires = self._entries_of(source.data(top.wires))
        if blake3(wires.tobytes()).digest() != stored:
            raise FormatError("the wires of a stored graph are not those that its root records")
        return wires

    @cached_property
    def labels(self) -> Array | None:
        """Each entry's label, if the wires are stored in labels."""
        top, source = self._top
        return np.frombuffer(source.data(top.labels), _WIRE) if isinstance(top, nodes.Labelled) else None

    @cached_property
    def _wire_blob(self) -> Blob:
        top, source = self._top
        assert isinstance(top, nodes.Labelled)
        return Blob(root=source.target(top.wires), blobs=Blobs(self.reader))

    @cached_property
    def _entry_by_label(self) -> Array:
        labels = self.labels
        if labels is None or len(labels) != self.table_starts[-1] or labels.min() < 0:
            raise FormatError("the labels of a stored graph do not match its tables")
        require_room((int(labels.max()) + 1) * _WIRE.itemsize)
        entries = np.zeros(int(labels.max()) + 1, _WIRE)
        entries[labels] = np.arange(1, len(labels) + 1)  # One too many, so that untouched memory means "none".
        return entries

    def _entries_of(self, labelled: bytes) -> Array:
        return self._checked(self._entry_by_label[np.frombuffer(labelled, _WIRE)] - 1)

    def _checked(self, wires: Array) -> Array:
        if len(wires) and not 0 <= wires.min() <= wires.max() < self.table_starts[-1]:
            raise no_such_entry()
        return wires


def hash_of(reader: PageReader, labelled: PageId) -> PageId:
    """The hash of a state whose top page is `Labelled`."""
    links = reader.header(labelled).links
    if not links:
        raise FormatError(f"page {labelled.hex()} is not the top of a graph")
    return links[0]
