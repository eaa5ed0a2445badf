"""Builds live values from columns, in bulk.

An entry is created blank when it is first referred to, and filled when its table's turn comes. So cycles close, and a
long chain of objects needs no recursion. Whatever must wait for complete parts is left to `tasks`.

Columns call back into the loader for containers, states and references. It tells what lay under a column by comparing
counters (`unsettled`, `tasks.count`) before and after building it, which is far quicker than looking at the values.
"""

import gc
from collections import Counter, defaultdict
from collections.abc import Callable
from functools import partial
from itertools import islice, repeat
from operator import itemgetter
from typing import TYPE_CHECKING, Any

import numpy as np

from pagestore.errors import FormatError
from pagestore.pages.page import Octets, PageId
from pagestore.trees.drafts import Array
from pagestore.trees.reading import fill_arrays, require_room
from pagestore.values import stand_ins
from pagestore.values.addresses import FEW, addresses, same_objects, take
from pagestore.values.bulk import exhaust, flatten, types_in, unflatten
from pagestore.values.handler import Handler, hashes_by_identity
from pagestore.values.handlers import DICT
from pagestore.values.nodes import SCALAR_TYPES, ClassName
from pagestore.values.read.array_columns import view_of
from pagestore.values.read.columns import Blanks, Column, Rows, StateColumn
from pagestore.values.read.container_columns import TableColumn
from pagestore.values.read.guards import guarded, require_plain
from pagestore.values.read.needs import needs_of
from pagestore.values.read.source import decoding
from pagestore.values.read.tasks import Task, Tasks
from pagestore.values.stored_handlers import stored_handler
from pagestore.values.trust import UntrustedError

if TYPE_CHECKING:
    from pagestore.values.read.root import StoredRoot

_VISITS_BEFORE_WHOLE_TABLE = 64
_MOST_TABLES_UNDER_WAY = 3
_WORTH_ASSIGNING = 32


class _Entries(dict[int, Any]):
    """The entries by number, for a load of one part. Each is created when it is first reached."""

    def __init__(self, create: Callable[[int], Any]) -> None:
        self._create = create

    def __missing__(self, entry: int) -> Any:
        return self.setdefault(entry, self._create(entry))


class Loader:
    """Serves one load, under its root's trust."""

    def __init__(self, root: "StoredRoot") -> None:
        self.root = root
        self.tasks = Tasks(self._fill_arrays)
        self.unsettled = 0  # rises with each reference, behind which something may be incomplete
        self.empty: Callable[..., Array] = np.empty  # makes the long arrays of the state that is being read
        self._handlers: dict[tuple[str, ...], Handler] = {}
        self._objects: Any = _Entries(self._reach)
        self._reached: dict[int, list[int]] = defaultdict(list)  # by table, the rows that are yet to be read
        self._unread: set[int] = set()  # in a whole load, the tables that cannot start blank and are yet to be read
        self._tables_under_way = 0
        self._has_tasks_for_entries = False
        self._complete: set[int] = set()  # entries that are known to need nothing more
        self._referred: list[Array] | None = None  # the entries that the table being read refers to
        self._unfilled: list[tuple[PageId, Octets]] = []
        self._read_only: list[Any] = []
        self._claimed = 0
        self._collector_was_on = False
        self._foreign = 0  # rises with each column of values that may have code of their own
        self._watched: tuple[Column | None, int] = None, 0
        self._sightings: list[Any] = []

    def load_all(self) -> list[Any]:
        """All of the root's values."""
        return self.run_load(self._all)

    def load_rows(self, column: Column, rows: list[int]) -> list[Any]:
        return self.load_groups([(column, rows)])

    def load_groups(self, groups: list[tuple[Column, list[int]]]) -> list[Any]:
        """Some rows of each of several columns, end to end. What they share is built once."""

        def some() -> list[Any]:
            values = flatten(self.column(column, rows) for column, rows in groups)
            self._read_reached()
            return values

        return self.run_load(some)

    def load_one(self, column: Column, index: int) -> Any:
        """One value, with all that it refers to.

        A value that leads back to an object that holds it is built twice. The one inside that object is the one to
        return.
        """

        def one() -> list[Any]:
            self._watched = column, index
            self.column(column, None if column.count == 1 else [index])
            self._read_reached()
            return self._sightings[-1:]

        return self.run_load(one)[0]

    def column(self, column: Column, rows: Rows = None, blanks: Blanks = None) -> list[Any]:
        """The live values of some rows of a column, put into `blanks` if those are given."""
        if rows is not None and len(rows) in (0, column.count):
            if not rows:
                return []
            rows = None
        values = column.build(self, rows, blanks)
        watched, index = self._watched
        if column is watched and (rows is None or index in rows):
            self._sightings.append(values[index if rows is None else rows.index(index)])
        return values

    def entries(self, entries: Array) -> list[Any]:
        """The objects with these numbers. Some may still be blanks, or tasks."""
        values = self._objects_of(entries)
        self._foreign += 1
        if self._referred is not None:
            self._referred.append(entries)
        has_tasks = self._has_tasks_for_entries and Task in types_in(values)
        if has_tasks and self._unread:
            waiting = (entry for entry, value in zip(entries.tolist(), values, strict=True) if type(value) is Task)
            for number in {self.root.locate(entry)[0] for entry in waiting}:
                self._read_table(number)
            values = self._objects_of(entries)
            has_tasks = Task in types_in(values)
        self.unsettled += entries.item(0) not in self._complete or not self._complete.issuperset(entries.tolist())
        self.tasks.count += has_tasks
        return values

    def containers(
        self, cls: Any, lengths: list[int], keys: Column | None, items: Column, rows: Rows, blanks: Blanks
    ) -> list[Any]:
        """Containers of these lengths, made of the `rows` of `keys` and `items`."""
        waiting, hashed_later = self.tasks.count, False
        if keys is not None or cls in (set, frozenset):
            hashed, hashed_later = self.keys(keys or items, rows)
        values = self.column(items, rows) if keys is not None or cls in (list, tuple) else hashed
        if hashed_later or (self.tasks.count != waiting and Task in types_in(values)):
            key_rows = repeat(None) if keys is None else unflatten(hashed, lengths)
            arguments: Any = (
                repeat(cls),
                key_rows,
                unflatten(values, lengths),
                blanks or repeat(None),
                repeat(hashed_later),
            )
            return list(map(self.tasks.container, *arguments))
        contents: Any = (
            unflatten(values, lengths)
            if keys is None
            else map(islice, repeat(zip(hashed, values, strict=False)), lengths)
        )
        if blanks:
            exhaust(map(list.extend if cls is list else cls.update, blanks, contents))
            return blanks
        return [values] if cls is list and len(lengths) == 1 else list(map(cls, contents))

    def keys(self, column: Column, rows: Rows) -> tuple[list[Any], bool]:
        """Values that will be hashed, and whether hashing must wait until they are complete."""
        before, unfilled = self.unsettled + self.tasks.count, len(self._unfilled)
        values = self.column(column, rows)
        if len(self._unfilled) > unfilled:
            self._fill_arrays()
        if self.unsettled + self.tasks.count == before:
            return values, False
        types = types_in(values) - SCALAR_TYPES
        return values, any(cls is Task or not hashes_by_identity(cls) for cls in types)

    def from_states(self, column: StateColumn, rows: Rows, blanks: Blanks) -> list[Any]:
        """The values that a handler builds from their states, or tasks for those that must wait."""
        handler = self.handler(column.kind, column.cls)
        unsettled, waiting, foreign = self.unsettled, self.tasks.count, self._foreign
        table = column.states
        if isinstance(table, TableColumn) and (assign := self._assigner(handler, table)):
            fields = table.build_fields(self, rows)
            if self.tasks.count == waiting:
                self._foreign += 1
                if self.unsettled != unsettled:
                    self.tasks.walkable.add(handler.cls)
                self.tasks.without_dicts.add(handler.cls)
                return guarded(handler, assign, fields, blanks)  # type: ignore[no-any-return]
            states = table.joined(self, fields, rows, None, has_tasks=True)
        else:
            outer, self.empty = self.empty, handler.empty or np.empty
            states = self.states(handler, table, rows)
            self.empty = outer
        require_plain(handler, states, self._foreign != foreign)
        self._foreign += not handler.leaf or handler.name == "python.name"
        has_references, has_tasks = self.unsettled != unsettled, self.tasks.count != waiting
        if stand_ins.wanted.get() and (has_references or has_tasks) and not (handler.passive or handler.fill):
            handler = stand_ins.stand_in_handler(column.kind, handler.name, handler.fields, handler)
        self.unsettled += issubclass(handler.cls, stand_ins.StandIn)
        if blanks and not handler.starts_blank:
            raise FormatError("a table of shared objects is not of the type that it declares")
        if has_references or has_tasks:
            if handler.passive:
                self.tasks.walkable.add(handler.cls)
            # A dict that is an entry may not have been filled yet.
            copies_entry = handler.is_attributes and not all(states)
            if not handler.keeps_state and (has_tasks or copies_entry or not handler.passive):
                return list(map(partial(self._later, handler), states, blanks or repeat(None)))
        if not handler.passive:
            self._fill_arrays()
        if handler.from_states:
            return guarded(handler, handler.from_states, states, blanks)  # type: ignore[no-any-return]
        return guarded(handler, list, map(handler.build, states, blanks or repeat(None)))  # type: ignore[no-any-return]

    def _assigner(self, handler: Handler, table: TableColumn) -> Callable[..., list[Any]] | None:
        """A way to build many instances straight from a table's columns, without making a dict for each."""
        keys = table.node.keys
        if table.count < _WORTH_ASSIGNING or not keys or table is self._watched[0] or stand_ins.wanted.get():
            return None
        return handler.from_fields(keys) if handler.from_fields else None

    def states(self, handler: Handler, column: Column, rows: Rows) -> list[Any]:
        return self.column(column, rows)

    def handler(self, kind: str, cls: ClassName) -> Handler:
        key = kind, cls.name, *cls.fields
        return self._handlers.get(key) or self._handlers.setdefault(key, stored_handler(kind, cls))

    def view(self, dtype: np.dtype[Any], layout: Any, host: Any) -> Any:
        if type(host) is Task:
            return self.tasks.add(Task(lambda parts: view_of(dtype, layout, parts[0]), [host]))
        return view_of(dtype, layout, host)

    def arranged(self, axes: list[int] | None, writeable: bool, array: Any) -> Any:
        if type(array) is Task:
            return self.tasks.add(Task(lambda parts: self.arranged(axes, writeable, parts[0]), [array]))
        array = np.ndarray.transpose(array, axes) if axes else array
        if not writeable:  # Only at the end, since it has yet to be filled, and may have views that are writeable.
            self._read_only.append(array)
        return array

    def leave_unread(self, column: Column) -> Any:
        """A placeholder for a long value, or None to have it read. Only the loaders of `edit` give one."""

    def fill_later(self, root: PageId, memory: Octets) -> None:
        """Note an array to be read. All are read together, which uses all cores and makes few remote requests."""
        self._unfilled.append((root, memory))

    def page_built(self) -> None:
        """Let Python's collector see the new objects now. It must do so once, and they are still in the cache."""
        if self._collector_was_on and gc.get_count()[0] > gc.get_threshold()[0] > 0:
            gc.collect(0)

    def claim(self, size: int) -> None:
        """Count memory that the load is about to take, and raise if the total does not fit."""
        self._claimed += max(size, 0)
        require_room(self._claimed)

    def run_load(self, build: Callable[[], list[Any]]) -> list[Any]:
        """Call `build` under the root's trust, and then complete its values: run their tasks and fill their arrays."""
        trust, self._collector_was_on = self.root.trust, gc.isenabled()
        try:
            with decoding(), trust.applied():
                values = self.tasks.finish(build())
                self._fill_arrays()
                while self._read_only:
                    self._read_only.pop().flags.writeable = False
                return values
        except UntrustedError as error:
            lacking = {package for package in needs_of(self.root).packages if not trust.covers(package)}
            raise UntrustedError(trust, lacking | error.packages) from None
        finally:
            # The loader is on a cycle, and must not keep alive what only weak references lead to.
            self._objects, self._sightings = _Entries(self._reach), []

    def _all(self) -> list[Any]:
        root = self.root
        if root.has_entries:
            root.all_wires  # noqa: B018  Read at once, and not piece by piece.
            self._objects = []
            for number, table in enumerate(root.tables):
                self._objects += self._blanks(number, table.size)
            # What cannot start blank is read first, or as soon as it is referred to, so that little has to wait for it.
            firsts = [self._objects[start] for start in root.table_starts[:-1]]
            self._unread = {number for number, first in enumerate(firsts) if type(first) is Task}
            blank = [number for number in range(len(firsts)) if number not in self._unread]
            for number in sorted(self._unread):
                self._read_table(number)
            for number in blank:
                self._read_blank_table(number)
        return self.column(root.column)

    def _objects_of(self, entries: Array) -> list[Any]:
        if type(self._objects) is list:
            return take(self._objects, entries)
        return list(map(self._objects.__getitem__, entries.tolist()))

    def _read_table(self, number: int) -> None:
        """Read a table that cannot start blank, unless that is under way or would recurse too far."""
        if number not in self._unread or self._tables_under_way >= _MOST_TABLES_UNDER_WAY:
            return
        self._unread.remove(number)
        self._tables_under_way += 1
        counts = self.unsettled, self.tasks.count
        self._read_rows(number, None)
        rows = slice(*self.root.table_starts[number : number + 2])
        if self.root.tables[number].kind == "array" and self.tasks.count != counts[1]:
            self._objects[rows] = self.tasks.run_if_possible(self._objects[rows])  # views of hosts in their own table
            is_complete = Task not in types_in(self._objects[rows])
        else:
            is_complete = (self.unsettled, self.tasks.count) == counts
        if is_complete:
            self._complete.update(range(rows.start, rows.stop))
        self._tables_under_way -= 1

    def _read_blank_table(self, number: int) -> None:
        """Fill a table's blanks. If they have no tasks and refer only to each other, `tasks` need not walk them."""
        start, stop = self.root.table_starts[number : number + 2]
        waiting, self._referred = self.tasks.count, []
        self._read_rows(number, None)
        referred, self._referred = self._referred, None
        is_plain = stop - start >= FEW and self.tasks.count == waiting
        if is_plain and all(start <= entries.min() and entries.max() < stop for entries in referred):
            self.tasks.rule_out(addresses(self._objects, start, stop))

    def _blanks(self, number: int, count: int) -> list[Any]:
        """Blanks for so many entries of a table or, if its type cannot start blank, tasks that stand for them."""
        table = self.root.tables[number]
        handler = None if table.kind is None else self.handler(table.kind, table.cls)
        if handler is None or not handler.starts_blank:
            self._has_tasks_for_entries = True
            return [Task(itemgetter(0), ()) for _ in range(count)]
        if handler.is_attributes:
            self.tasks.walkable.add(handler.cls)
            return list(map(object.__new__, repeat(handler.cls, count)))
        if handler is DICT:
            return list(map(dict.copy, repeat({}, count)))
        return list(map(handler.from_state, repeat((), count)))

    def _reach(self, entry: int) -> Any:
        number, row = self.root.locate(entry)
        self._reached[number].append(row)
        return self._blanks(number, 1)[0]

    def _read_reached(self) -> None:
        """Read the entries that a load of one part has reached, and those that they reach in turn."""
        visits: Counter[int] = Counter()
        while self._reached:
            number = next(iter(self._reached))
            visits[number] += 1
            if visits[number] == _VISITS_BEFORE_WHOLE_TABLE:  # Along a chain, each visit finds just one more row.
                self.entries(np.arange(*self.root.table_starts[number : number + 2]))
            self._read_rows(number, sorted(self._reached.pop(number)))

    def _read_rows(self, number: int, rows: Rows) -> None:
        table, start = self.root.tables[number], self.root.table_starts[number]
        entries = range(start, start + table.size) if rows is None else [start + row for row in rows]
        objects = self._objects[start : start + table.size] if rows is None else [self._objects[at] for at in entries]
        if type(objects[0]) is not Task:
            if not same_objects(objects, self.column(table.rows, rows, objects)):
                raise FormatError("a table of shared objects is not of the type that it declares")
            return
        for entry, waiting, value in zip(entries, objects, self.column(table.rows, rows), strict=True):
            self.tasks.stand_for(waiting, value)
            self._objects[entry] = value

    def _later(self, handler: Handler, state: Any, blank: Any) -> Any:
        """Leave the building of one value to a task, and return what takes its place until then."""
        if handler.fill is None:
            task = Task(lambda parts: guarded(handler, handler.from_state, parts[0]), [state])
            if handler.adopt:
                task.blank, task.adopt = partial(object.__new__, handler.cls), handler.adopt
            return self.tasks.add(task)
        fill = handler.fill

        def complete(value: Any, parts: list[Any]) -> None:
            guarded(handler, fill, value, parts[0])

        if handler.starts_blank:
            return self.tasks.add(Task(None, (), complete, [state]), handler.from_state(()) if blank is None else blank)
        head = (state.head if type(state) is Task else state)[: handler.head]
        return self.tasks.add(
            Task(lambda parts: guarded(handler, handler.from_state, tuple(parts)), head, complete, [state])
        )

    def _fill_arrays(self) -> None:
        if self._unfilled:
            arrays, self._unfilled = self._unfilled, []
            fill_arrays(self.root.reader, arrays)
