"""Reads the nodes that only format 1 wrote: its table of shared objects, its array views and its pickled values.

Importing this module, which `pagestore` does, adds them to the reader's table of columns.
"""

import pickle
from functools import cached_property
from itertools import accumulate
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np

from pagestore.errors import FormatError, UnsupportedValueError
from pagestore.support.records import Record, unpack
from pagestore.trees.drafts import Array
from pagestore.trees.reading import fill_arrays, require_room
from pagestore.values import nodes
from pagestore.values.hooks import require_consent
from pagestore.values.nodes import OldPickled, OldShared, OldViews
from pagestore.values.read.array_columns import Shape, ViewColumn
from pagestore.values.read.columns import COLUMNS, NATURALS, Blanks, Column, Natural, ReferenceColumn, Rows, pick
from pagestore.values.read.lazy_tree import Opaque
from pagestore.values.read.loader import Loader
from pagestore.values.read.root import StoredRoot, StoredTable
from pagestore.values.read.source import Source, no_such_entry

_LAYOUTS = list[tuple[Natural, Natural, Shape, tuple[int, ...]]]
_unpickled: WeakKeyDictionary[Loader, list[Any]] = WeakKeyDictionary()


class _Group(Record):
    size: int
    blank: nodes.ClassName | str | None
    needs: list[int]
    column: nodes.Node


def _shared_tables(shared: nodes.Data, source: Source) -> list[StoredTable]:
    tables = []
    for group in unpack(source.data(shared), list[_Group]):
        if isinstance(group.blank, nodes.ClassName):
            kind, cls = "dataclass", group.blank
        else:
            kind = group.blank and ("container" if group.blank in ("list", "dict", "set") else "converted")
            cls = nodes.ClassName(group.blank or "", [])
        tables.append(StoredTable(kind, cls, group.size, group.column, source))
    return tables


class _References(ReferenceColumn):
    """References to entries. Its node is an `OldShared`, or a list of the entries' numbers."""

    @cached_property
    def entries(self) -> Array:
        is_listed = isinstance(self.node, list)
        found = (
            self.node if is_listed else list(accumulate(self.source.listed(self.node.entries, self.count, list[int])))
        )
        if found and not 0 <= min(found) <= max(found) < self.source.root.table_starts[-1]:
            raise no_such_entry()
        return np.array(found, np.int64)


class _Views(ViewColumn):
    def __init__(self, node: OldViews, count: int, source: Source) -> None:
        super().__init__(node, count, source)
        listed = source.listed(node.layouts, count, _LAYOUTS)
        self.layouts = [layout[1:] for layout in listed]
        self.hosts = _References([layout[0] for layout in listed], count, source)


class _Pickled(Column):
    """Objects in the root's one pickle, which each load unpickles at most once."""

    def peek(self, index: int) -> Any:
        return Opaque(self, index)

    def build(self, loader: Loader, rows: Rows, blanks: Blanks) -> list[Any]:
        if loader not in _unpickled:
            _unpickled[loader] = _unpickle(loader.root.source, loader.root.record)
        return pick(_unpickled[loader], pick(self.source.listed(self.node.positions, self.count, NATURALS), rows))


def _unpickle(source: Source, root: nodes.Root) -> list[Any]:
    stored = root.old_pickle
    if stored is None:
        raise FormatError("a stored value is in a pickle that its root does not have")
    require_consent(stored.python)
    require_room(sum(size for size, _ in stored.buffers))
    buffers = [(source.target(link), np.empty(size, np.uint8)) for size, link in stored.buffers]
    fill_arrays(source.reader, buffers)
    stream = source.data(stored.stream)
    try:
        return list(pickle.loads(stream, buffers=[buffer for _, buffer in buffers]))
    except Exception as error:
        raise UnsupportedValueError(f"this state's pickled part cannot be loaded: {error}") from error


COLUMNS.update({OldShared: _References, OldViews: _Views, OldPickled: _Pickled})
StoredRoot.open_old_tables = _shared_tables
