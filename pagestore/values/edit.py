"""Applies changes to a stored state while reading, and writing again, only the pages that they touch.

The top of the state is loaded with placeholders (see `unread`) for its long values and its references. It is then
changed like any other value, and encoded as usual. So the result has the hash that loading all of it and saving it
would give. A change that may alter which objects are entries needs the whole state. Either way no hook runs and no
class needs to be there, because such objects are loaded as stand-ins.
"""

from collections.abc import Sequence
from contextlib import closing
from typing import Any

import numpy as np

from pagestore.errors import UsageError
from pagestore.support.cycle_collector import paused_cycle_collector
from pagestore.trees.drafts import Array
from pagestore.values import nodes, stand_ins
from pagestore.values.bulk import Tags, types_in
from pagestore.values.classifier import Classifier
from pagestore.values.copies import stored_copy
from pagestore.values.handler import Handler, RefusedError, hashes_by_identity
from pagestore.values.handlers import USER
from pagestore.values.paths import NeedsLiveValueError, Path, assign, remove, show_path
from pagestore.values.read.columns import Column, Rows
from pagestore.values.read.container_columns import ContainerColumn
from pagestore.values.read.loader import Loader
from pagestore.values.read.root import StoredRoot
from pagestore.values.read.source import decoding
from pagestore.values.trust import FULL_TRUST
from pagestore.values.unread import NeedsWholeStateError, Paged, Pointer, UnreadLeaf, UnreadView
from pagestore.values.write.capture import Capture, capture, entries_of, finish
from pagestore.values.write.encoder import Encoder
from pagestore.values.write.graph import NotATreeError, Tree, takes_all
from pagestore.values.write.memo import Memo
from pagestore.values.write.page import ColumnPlace
from pagestore.values.write.placeholders import Unread
from pagestore.values.write.views import HostedView


def edited(
    root: StoredRoot,
    changes: Sequence[tuple[Path, Any]],
    deletions: Sequence[Path],
    *,
    whole: bool = False,
    allow_pickle: bool = False,
) -> Capture:
    """The state with copies of `changes` assigned, in order, and then `deletions` made. `whole` reads all of it."""
    if () in deletions:
        raise UsageError("the empty path is the whole state, which cannot be deleted")
    options = {"trust": root.trust, "allow_pickle": allow_pickle}
    copies = [(path, _stored(value, name=show_path(path), **options)) for path, value in changes]
    if root.record.old_pickle:  # It holds live objects, which no stand-in can take the place of.
        state = _changed(root.load(), [(path, _load(copy, Loader)) for path, copy in copies], deletions)
        return capture([state], trust=root.trust, allow_pickle=allow_pickle)
    with stand_ins.stand_ins():
        if not whole and _can_stay_in_place(root, [copy for _, copy in copies]):
            try:
                paths = [path for path, _ in copies] + list(deletions)
                with paused_cycle_collector(), closing(_InPlace(root, paths)) as in_place:
                    return in_place.edit(copies, deletions)
            except (NeedsWholeStateError, NeedsLiveValueError, NotATreeError, RefusedError):
                pass
        values = [(path, _load(copy, _Loader)) for path, copy in copies]
        return capture([_changed(_Loader(root).load_all()[0], values, deletions)], allow_pickle=allow_pickle)


def _stored(value: Any, **options: Any) -> Any:
    return value if type(value) in nodes.SCALAR_TYPES else stored_copy(value, **options)


def _load(copy: Any, loader: type[Loader]) -> Any:
    return loader(copy).load_all()[0] if isinstance(copy, StoredRoot) else copy


def _changed(state: Any, changes: Sequence[tuple[Path, Any]], deletions: Sequence[Path]) -> Any:
    for path, value in changes:
        if path:
            assign(state, path, value)
        else:
            state = value
    for path in deletions:
        remove(state, path)
    return state


def _can_stay_in_place(root: StoredRoot, copies: list[Any]) -> bool:
    """Whether assigning these copies is sure to add no entry, and to move no object into a table."""
    graph, roots = root.record.graph, [copy for copy in copies if isinstance(copy, StoredRoot)]
    if any(copy.has_entries for copy in roots):
        return False
    if graph is None:
        return True
    # A new instance may belong in a table, and anything far down may be too deep to stay in place.
    tabled = {table.cls.name for table in graph.tables if takes_all(table.kind, table.size)}
    return graph.editable and all(_is_shallow(copy.column, tabled, 8) for copy in roots)


def _is_shallow(column: Any, tabled: set[str], depth: int) -> bool:
    """Whether the column is less than `depth` deep, and has no instance of a class that is in `tabled`."""
    is_tabled = isinstance(getattr(column, "cls", None), nodes.ClassName) and column.cls.name in tabled
    return depth > 0 and not is_tabled and all(_is_shallow(part, tabled, depth - 1) for part in column.parts())


class _Loader(Loader):
    """Also gives stand-ins for values that a path enters through their states, so that an edit changes the state."""

    def handler(self, kind: str, cls: nodes.ClassName) -> Handler:
        handler = super().handler(kind, cls)
        if issubclass(handler.cls, stand_ins.StandIn) or not self._needs_stand_in(handler):
            return handler
        return stand_ins.stand_in_handler(kind, cls.name, tuple(cls.fields), handler)

    def _needs_stand_in(self, handler: Handler) -> bool:
        if handler.kind == "converted":
            by_state = handler.contents is not None or handler.name.startswith(USER)
            return handler.mutable and by_state
        return handler.kind == "subclass" and handler.starts_blank


class _PartLoader(_Loader):
    """Leaves placeholders for long values and references, except where a real object is built from them."""

    def __init__(self, root: StoredRoot, edit: "_InPlace | None" = None) -> None:
        super().__init__(root)
        self._edit = edit
        self._reading_all = edit is None
        self._last_keys: list[Any] = []  # in their stored order, which a set forgets

    def part(self, column: Column) -> list[Any]:
        """All values of a column, with placeholders in them."""
        return self.run_load(lambda: self.column(column))

    def entries(self, entries: Array) -> list[Any]:
        assert self._edit is not None
        self.unsettled += 1
        return list(map(self._edit.pointer, entries.tolist()))

    def leave_unread(self, column: Column) -> Any:
        if self._reading_all or self._edit is None:
            return None
        return Paged(column, self._edit.paths, self.part) if isinstance(column, ContainerColumn) else UnreadLeaf(column)

    def keys(self, column: Column, rows: Rows) -> tuple[list[Any], bool]:
        before = self.unsettled
        keys = self._fully(column, rows)
        plain = self.unsettled == before or all(
            hashes_by_identity(cls) or cls in nodes.SCALAR_TYPES for cls in types_in(keys)
        )
        if not plain:
            raise NeedsWholeStateError  # A key's hash may depend on what it refers to.
        self._last_keys = keys
        return keys, False

    def containers(self, cls: Any, lengths: list[int], *parts: Any) -> list[Any]:
        values = super().containers(cls, lengths, *parts)
        if cls in (set, frozenset) and self._edit and not nodes.SCALAR_TYPES.issuperset(types_in(self._last_keys)):
            members = iter(self._last_keys)
            for value, length in zip(values, lengths, strict=True):
                self._edit.keep_order(value, [next(members) for _ in range(length)])
        return values

    def states(self, handler: Handler, column: Column, rows: Rows) -> list[Any]:
        if issubclass(handler.cls, stand_ins.StandIn) or handler.kind in ("object", "dataclass", "namedtuple"):
            states = self.column(column, rows)
            if handler.kind != "converted" and not types_in(states).isdisjoint({Paged, Pointer}):
                raise NeedsWholeStateError
            return states
        return self._fully(column, rows)

    def view(self, dtype: np.dtype[Any], layout: Any, host: Any) -> Any:
        assert self._edit is not None
        if self._reading_all or dtype.hasobject:
            raise NeedsWholeStateError
        view = UnreadView(dtype, *layout[1:])
        self._edit.views[id(view)] = HostedView(host, layout[0])
        self._edit.kept.append(view)
        return view

    def arranged(self, axes: list[int] | None, writeable: bool, array: Any) -> Any:
        if isinstance(array, stand_ins.StandIn):
            raise NeedsWholeStateError
        if not isinstance(array, Unread):
            return super().arranged(axes, writeable, array)
        array.layout = array.layout._replace(axes=axes and tuple(np.argsort(axes).tolist()), writeable=writeable)
        return array

    def _needs_stand_in(self, handler: Handler) -> bool:
        holds_others = handler.kind == "converted" and handler.mutable and not handler.leaf
        return holds_others or super()._needs_stand_in(handler)

    def _fully(self, column: Column, rows: Rows) -> list[Any]:
        """Build these rows with no long value left unread."""
        was, self._reading_all = self._reading_all, True
        values = self.column(column, rows)
        self._reading_all = was
        return values


class _InPlace(Tree):
    """An edit that leaves the entries, their order and all references as they are."""

    all_read = False

    def __init__(self, root: StoredRoot, paths: list[Path]) -> None:
        super().__init__(Classifier(allow_pickle=True))
        self.paths = paths
        self.kept: list[Any] = []  # objects that are looked up by id, so must stay alive
        self._root = root
        self._loader = _PartLoader(root, self)
        self._pointers: dict[int, Pointer] = {}
        self._references_read = 0
        self._rows: dict[int, Any] = {}

    def edit(self, copies: Sequence[tuple[Path, Any]], deletions: Sequence[Path]) -> Capture:
        root = self._root
        values = [(path, _load(copy, _PartLoader)) for path, copy in copies]
        state = _changed(self._loader.part(root.column)[0], values, deletions)
        with decoding(), root.trust.applied():
            handlers = [self._loader.handler(table.kind or "", table.cls) for table in root.tables]
        self.tables = list(zip(handlers, map(self._rows_of, range(len(handlers))), strict=True))
        with decoding(), FULL_TRUST.applied():
            encoder = Encoder(self, Memo())
            column = encoder.column([state], ColumnPlace())
            tables = [entries_of(encoder, *table) for table in self.tables]
            self.confirm()
        # One wire can stand for many references, so those are counted too.
        if encoder.reference_count != self._references_read or not np.array_equal(encoder.wires(), root.all_wires):
            raise NeedsWholeStateError
        return finish(encoder, column, tables, None, root.labels)

    def close(self) -> None:
        """Let go of the pages that were opened.

        The edit is on cycles, so Python's collector would have to walk them.
        """
        self.classifier.close()
        vars(self).clear()

    def pointer(self, entry: int) -> Pointer:
        """The placeholder for one more reference to this entry."""
        self._references_read += 1
        return self._pointers.get(entry) or self._pointers.setdefault(entry, Pointer(entry, self._entry))

    def keep_order(self, members: Any, ordered: list[Any]) -> None:
        """Have a set written again in the order that it was stored in."""
        self.orders[id(members)] = ordered
        self.kept.append(members)

    def entries(self, values: list[Any], handlers: list[Handler]) -> Tags | None:
        if Pointer.handler not in handlers:
            return None
        return [value.entry if type(value) is Pointer else -1 for value in values]

    def note_buffers(self, handler: Handler, values: list[Any]) -> None:
        if handler.kind != "container":
            super().note_buffers(handler, [value for value in values if not isinstance(value, Unread)])

    def _entry(self, entry: int) -> Any:
        number, row = self._root.locate(entry)
        return self._rows_of(number)[row]

    def _rows_of(self, number: int) -> Any:
        """The entries of one table, which open page by page if they are many."""
        if number not in self._rows:
            table = self._root.tables[number]
            if table.paged:
                self._rows[number] = Paged(
                    ContainerColumn(table.node, 1, table.source), [], self._loader.part, rows=True
                )
            else:
                self._rows[number] = self._loader.part(table.rows)
        return self._rows[number]
