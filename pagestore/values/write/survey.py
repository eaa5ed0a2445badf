"""Finds the entries of a state that shares objects, and puts them in tables. `graph` says which objects are entries."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from pagestore.trees.drafts import Array
from pagestore.values.addresses import FEW, AddressIndex, addresses, lengths, reference_counts, same_objects, take
from pagestore.values.bulk import Tags, deal, flatten, number_types, types_in
from pagestore.values.classifier import Classifier
from pagestore.values.handler import Handler, RefusedError
from pagestore.values.handlers import ARRAY, DICT, FROZENSET, LIST, SET, TUPLE
from pagestore.values.nodes import LONG_ITEMS, SCALAR_TYPES
from pagestore.values.write.fields import CACHED_DICTS, Fields, fetch, fields_of, keys_and_values, slot_fields
from pagestore.values.write.graph import MAX_DEPTH, SHALLOW, LiveGraph, takes_all
from pagestore.values.write.memo import Memo

_WORTH_KEEPING = 256
_FEW_TO_WALK = 8


class _LaterError(Exception):
    """A set holds objects with identity, so it is put in order when the rest has been met."""


class Survey(LiveGraph):
    """Meets every object once, a level at a time. The order in which it does depends on the state alone."""

    def __init__(self, classifier: Classifier, values: list[Any], memo: Memo) -> None:
        super().__init__(classifier)
        self._level = 0
        self._depth = 0  # the last level that had an object with identity
        self._memo = memo
        self._index = AddressIndex(memo.before.object_count if memo.before else 0)
        self._objects: list[Any] = []  # by their numbers in the index
        self._taken_apart: list[tuple[int, list[Any], Fields]] = []  # each with its first instance's number
        self._lone: list[list[Any]] = []
        self._few_repeats: list[int] = []
        self._repeats: list[Array] = []
        self._deep: list[Any] = []
        self._waiting_sets: list[Any] = []
        self._all_met = False
        self._walk(values)
        memo.object_count = self._index.size
        self.views = self.buffers.views()
        self._make_tables()
        self._tabled = {handler for handler, _ in self.tables}
        self.editable = self._depth < SHALLOW and not (self._deep or self.set_order.by_content)
        self.ambiguous = self.set_order.ambiguous
        self._require_buildable()

    def entries(self, values: list[Any], handlers: list[Handler]) -> Tags | None:
        if self._tabled.isdisjoint(handlers):
            return None
        numbers = self._index.numbers(values)
        if len(values) < FEW:
            few = list(map(self._entry_of.item, numbers))
            return few if max(few) >= 0 else None
        found: Array = self._entry_of[numbers]
        return found if found.max() >= 0 else None

    def fields(self, instances: list[Any], most: int | None = None) -> Fields | None:
        number = self._index.number(instances[0]) if self._taken_apart and len(instances) > 1 else -1
        for first, batch, fields in self._taken_apart:
            if 0 <= (start := number - first) < len(batch) and same_objects(instances, batch, start):
                return Fields(fields.keys, [column[start : start + len(instances)] for column in fields.columns[:most]])
        return None

    def _walk(self, level: list[Any]) -> None:
        while level or self._waiting_sets:
            if not level:
                sets, self._waiting_sets, self._all_met = self._waiting_sets, [], True
                self.orders.update((id(value), self.set_order.sorted(value)) for value in sets)
                level, self._all_met = flatten(self.orders[id(value)] for value in sets), False
                self._level = self._depth + 1
            following: list[Any] = []
            self._visit(level, following, deep=self._level >= MAX_DEPTH)
            level, self._level = following, self._level + 1

    def _visit(self, values: list[Any], following: list[Any], *, deep: bool = False, attributes: bool = False) -> None:
        """Meet the values, and add their parts to `following`. A value's state is on its own level."""
        typed = number_types(values)
        if SCALAR_TYPES.issuperset(typed[0]):
            return
        handlers, tags = self.classifier.number(values, typed)
        wanted = [not handler.leaf or handler.mutable for handler in handlers]
        groups = deal(values, tags, len(handlers), wanted)
        # By name, so that what one branch of the state holds does not change the order within another.
        for tag in sorted(range(len(handlers)), key=lambda tag: handlers[tag].name) if len(handlers) > 1 else [0]:
            handler, group = handlers[tag], groups[tag]
            if not wanted[tag]:
                continue
            are_lone = handler.mutable and not deep and self._are_lone(group)
            if handler.mutable or deep:
                group = group if are_lone else self._new(group)
                if deep:
                    self._deep += group
                if not group:
                    continue
                self._depth = self._level
            self.note_buffers(handler, group)
            is_many = len(group) >= _WORTH_KEEPING
            if handler is DICT and is_many and not (attributes or are_lone) and (fields := fields_of(group)):
                self._add_fields(group, fields, following)
            elif handler.kind == "container":
                self._add_parts(handler, group, following, attributes)
            elif not handler.leaf and handler is not ARRAY:
                is_many &= handler.is_attributes
                fields = slot_fields(handler, group) if is_many else None
                states = [] if fields else self.classifier.states(handler, group)
                if fields := fields or (_unshared_fields(states) if is_many else None):
                    self._add_fields(group, fields, following)
                    continue
                if handler.contents is not None:  # A load copies a container's items, so those cannot be an entry.
                    states = flatten(state if type(state) is tuple else [state] for state in states)
                self._visit(states, following, attributes=handler.is_attributes)

    def _add_fields(self, instances: list[Any], fields: Fields, following: list[Any]) -> None:
        """Meet the attributes of many like instances or dicts, and keep their columns for the encoder."""
        self._taken_apart.append((self._index.size - len(instances), instances, fields))
        found = [set(self.classifier.number(column)[0]) for column in fields.columns]
        for column, handlers in zip(fields.columns, found, strict=True):
            if handlers in ({LIST}, {DICT}) and reference_counts(column).max() <= 2:  # its holder and its column
                self._lone.append(column)
        found = [{handler for handler in handlers if handler.mutable or not handler.leaf} for handlers in found]
        columns = [column for column, handlers in zip(fields.columns, found, strict=True) if handlers]
        # The parts of each type must be met in the same order as if the instances had been looked at one by one.
        names = [handler.name for handlers in found for handler in handlers]
        if len(set(names)) < len(names):
            flatten(zip(*columns, strict=True), following)
        else:  # Of a column that is one object throughout, such as the model, two are enough to show that it is shared.
            flatten(
                (column[:2] if _is_one_mutable(self.classifier, column) else column for column in columns), following
            )

    def _are_lone(self, values: list[Any]) -> bool:
        """Whether these are known to be held by one attribute each, so that they need not be looked up."""
        return any(len(column) == len(values) and same_objects(column, values) for column in self._lone)

    def _new(self, values: list[Any]) -> list[Any]:
        """Those of the values that are met for the first time. The others are noted as shared."""
        new, repeats = self._index.add(values)
        self._objects += new
        if isinstance(repeats, list):
            self._few_repeats += repeats
        else:
            self._repeats.append(repeats)
        return new

    def _add_parts(self, handler: Handler, values: list[Any], following: list[Any], attributes: bool) -> None:
        """Add what these containers hold to `following`. `attributes` says that they are instances' dicts."""
        if handler is DICT:
            values = values if len(values) < FEW or lengths(values).any() else []
            for start in range(0, len(values), CACHED_DICTS):
                _add_items(values[start : start + CACHED_DICTS], following, attributes)
        elif handler in (SET, FROZENSET):
            flatten(filter(None, map(self._known_members, filter(None, values))), following)
        elif handler is LIST and (max(map(len, values)) if len(values) < FEW else lengths(values).max()) > LONG_ITEMS:
            for value in values:
                is_remembered = len(value) > LONG_ITEMS and self._level < SHALLOW
                following += value[self._memo.known_items(value[:]) :] if is_remembered else value
        else:
            flatten(values, following)

    def _known_members(self, value: Any) -> list[Any] | None:
        """A set's members in their stored order. None if all are scalars, or if the order must wait."""
        if SCALAR_TYPES.issuperset(map(type, value)):
            return None
        try:
            self.orders[id(value)] = self.members(value)
        except _LaterError:
            self._waiting_sets.append(value)
        return self.orders.get(id(value))

    def number_of(self, member: Any) -> int:
        if not self._all_met:
            raise _LaterError
        return self._index.number(member)

    def _make_tables(self) -> None:
        """Choose the entries, and number them by their handlers' names and then in the order that they were met."""
        hosts = [view.host for view in self.views.values()]
        self._new(hosts)  # One may have been made up.
        is_entry = np.zeros(len(self._objects), bool)
        is_entry[[*self._few_repeats, *map(self._index.number, hosts + self._deep)]] = True
        for repeats in self._repeats:
            is_entry[repeats] = True
        self._entry_of = np.full(len(self._objects) + 1, -1, np.int32)  # The last is for the number -1.
        handlers, tags = self.classifier.number(self._objects) if is_entry.any() else ([], [])
        tags = np.asarray(tags) if len(tags) else np.zeros(len(self._objects), np.uint8)
        size = 0
        for tag in sorted(range(len(handlers)), key=lambda tag: handlers[tag].name):
            of_class = tags == tag
            numbers = np.flatnonzero(of_class & is_entry)
            if takes_all(handlers[tag].kind, len(numbers)):
                numbers = np.flatnonzero(of_class)
            if len(numbers):
                self._entry_of[numbers] = np.arange(size, size + len(numbers))
                self.tables.append((handlers[tag], take(self._objects, numbers)))
                size += len(numbers)

    def _require_buildable(self) -> None:
        """Refuse a value that is among its own constructor's arguments, which no load could build."""
        done: set[int] = set()
        for handler, values in self.tables:
            for value in values if _needs_parts(handler) and not self._have_plain_arguments(handler, values) else ():
                path, stack = {id(value): value}, [self._arguments(value)]
                while stack and id(value) not in done:
                    if (part := next(stack[-1], None)) is None:
                        stack.pop()
                        done.add(path.popitem()[0])
                    elif id(part) in path:
                        raise RefusedError(
                            "is part of a cycle, but can only be built from parts that are complete; "
                            "break the cycle, or restore that part with __setstate__",
                            part,
                        )
                    elif id(part) not in done:
                        path[id(part)] = part
                        stack.append(self._arguments(part))

    def _have_plain_arguments(self, handler: Handler, values: list[Any]) -> bool:
        """Whether all are built from just leaves and tuples of those, which is quick to see for many at once."""
        if handler.kind == "container" or len(values) < _FEW_TO_WALK:
            return False
        states = [self.classifier.state(handler, value) for value in values]
        parts = flatten(state[: handler.head] for state in states) if handler.fill else states
        while parts:
            handlers, tags = self.classifier.number(parts)
            if not all(each.leaf or each is TUPLE for each in handlers):
                return False
            parts = flatten(deal(parts, tags, len(handlers))[handlers.index(TUPLE)]) if TUPLE in handlers else []
        return True

    def _arguments(self, value: Any) -> Iterator[Any]:
        """The parts that must be built before the value can be: all but those that a load creates blank."""
        handler = self.classifier.of(value)
        if handler.kind == "container":
            parts = [*value, *value.values()] if handler is DICT else list(value)
        else:
            state = self.classifier.state(handler, value)
            parts = list(state[: handler.head]) if handler.fill else [state]
        for part in () if SCALAR_TYPES.issuperset(types_in(parts)) else parts:
            inner = self.classifier.of(part)
            if _needs_parts(inner) or (inner.kind == "container" and self._entry_of[self._index.number(part)] < 0):
                yield part


def _unshared_fields(dicts: list[Any]) -> Fields | None:
    """`fields_of` for instances' dicts, if their reference counts show that nothing else holds any of them."""
    return fields_of(dicts) if types_in(dicts) == {dict} and reference_counts(dicts).max() <= 2 else None


def _is_one_mutable(classifier: Classifier, values: list[Any]) -> bool:
    return (
        values[0] is values[-1]
        and classifier.of(values[0]).mutable
        and bool((addresses(values) == id(values[0])).all())
    )


def _add_items(dicts: list[dict[Any, Any]], following: list[Any], attributes: bool) -> None:
    """Add the dicts' keys and values to `following`, leaving out scalars where that saves time."""
    both = None
    if len(dicts) >= FEW and not attributes and type(next(iter(dicts[0]), None)) is not str:
        both = keys_and_values(dicts, fetch(dicts))
    elif len(dicts) >= FEW and SCALAR_TYPES.issuperset(map(type, dicts[0].values())):  # noqa: SIM102
        if SCALAR_TYPES.issuperset(types_in(fetch(dicts))):  # For this, the order of their parts does not matter.
            return
    if not attributes and not SCALAR_TYPES.issuperset(types_in(keys := both[0] if both else flatten(dicts))):
        following += keys
    flatten([both[1]] if both else map(dict.values, dicts), following)


def _needs_parts(handler: Handler) -> bool:
    """Whether the handler's values can be created only from parts that exist already."""
    return not (handler.leaf or handler.starts_blank or handler.adopt or handler is ARRAY)
