"""Turns a column of any values into nodes and back, with a few passes in C for each column."""

from collections import deque
from collections.abc import Callable
from itertools import repeat
from operator import attrgetter, call, is_, itemgetter
from sys import intern
from types import MethodType
from typing import Any, Protocol
from weakref import WeakKeyDictionary, WeakMethod

import msgspec
import numpy as np

from pagestore.engines.mesa import layout
from pagestore.engines.mesa.layout import ROW_BITS, Column
from pagestore.engines.mesa.plain import MAX_DEPTH, UNCOUNTED, are_owned, is_plain_array
from pagestore.values.columns import deal, flatten, gather, number_keys, types_in, unflatten
from pagestore.values.nodes import SCALAR_TYPES

_TAKEN_APART = {list, tuple, dict, deque, WeakKeyDictionary, WeakMethod, np.ndarray}
_SLICE = 8192  # so many values stay in the processor's cache from one pass to the next
_SCALAR, _ROW, _OTHER = "scalar", "row", "other"


class Rows(Protocol):
    numbers: dict[int, int]  # by id

    def is_row_class(self, cls: type) -> bool: ...

    def adopt(self, objects: list[Any]) -> None: ...


class ColumnEncoder:
    def __init__(self, rows: Rows) -> None:
        self.arrays: list[Any] = []
        self.to_pickle: list[list[Any]] = []
        self._rows = rows

    def column(self, values: list[Any], holders: int, depth: int = 0) -> Column:
        if len(values) > 1 and all(map(is_, values, repeat(values[0]))):
            return layout.Same(self.column(values[:1], UNCOUNTED, depth), len(values))
        if len(values) > _SLICE:
            starts = range(0, len(values), _SLICE)
            return layout.Joined([self.column(values[at : at + _SLICE], holders + 1, depth) for at in starts])
        families = {cls: self._family(cls) for cls in types_in(values)}
        if len(set(families.values())) <= 1:
            return self._of_family(next(iter(families.values()), _SCALAR), values, holders, depth + 1)
        distinct, tags = number_keys(list(map(families.__getitem__, map(type, values))))
        groups = deal(values, tags, len(distinct))
        return layout.Mixed(tags, [self.column(group, holders + 1, depth) for group in groups])

    def pickled(self, values: list[Any]) -> layout.Pickled:
        self.to_pickle.append(values)
        return layout.Pickled(len(self.to_pickle) - 1)

    def sequences(self, kind: str, values: list[Any], item_holders: int, depth: int = 0) -> Column:
        return layout.Sequences(kind, self._lengths(values), self.column(flatten(values), item_holders, depth))

    def _family(self, cls: type) -> object:
        if cls in SCALAR_TYPES:
            return _SCALAR
        if cls in _TAKEN_APART:
            return cls
        return _ROW if self._rows.is_row_class(cls) else _OTHER

    def _of_family(self, family: object, values: list[Any], holders: int, depth: int) -> Column:
        if family is _SCALAR:
            try:
                return layout.Scalars(msgspec.Raw(msgspec.msgpack.encode(values)))
            except (OverflowError, UnicodeEncodeError):
                return self.pickled(values)
        if family is _ROW:
            if (references := self._references(values)) is None:
                self._rows.adopt(values)
            return references or self.column(values, holders, depth)
        if family is _OTHER:
            return self._others(values)
        if depth > MAX_DEPTH:
            return self.pickled(values)
        if family is np.ndarray:
            if not all(map(is_plain_array, values)):
                return self.pickled(values)
            self.arrays += values
            return layout.Arrays(len(self.arrays) - len(values), len(self.arrays))
        if family is WeakMethod:
            return self._weak_methods(values, depth)
        owned = are_owned(values, holders)
        if family is tuple:  # What a shared tuple holds is shared too.
            return self.sequences("tuple", values, 1 if owned else UNCOUNTED, depth)
        if not owned:
            return self._references(values) or self.pickled(values)
        if family is list:
            return self.sequences("list", values, 1, depth)
        if family is deque:
            limits = self.column(list(map(attrgetter("maxlen"), values)), UNCOUNTED)
            return layout.Deques(self.sequences("list", values, 1, depth), limits)
        return self._dicts(family, values, depth)

    def _others(self, values: list[Any]) -> Column:
        """A few objects that are named over and over, such as an enum's members, are pickled once each."""
        ids = list(map(id, values))
        distinct = dict(zip(ids, values, strict=True))
        if len(distinct) * 2 > len(values):
            return self.pickled(values)
        return layout.Choices(self.pickled(list(distinct.values())), number_keys(ids)[1])

    def _lengths(self, values: list[Any]) -> Column:
        return self.column(list(map(len, values)), UNCOUNTED)

    def _dicts(self, cls: Any, values: list[Any], depth: int) -> Column:
        keys = flatten(values)
        if cls is dict and 0 < len(values[0]) < len(values):
            fields = list(values[0])
            if all(type(name) is str and name.isascii() for name in fields) and _repeats(keys, fields, len(values)):
                return layout.Records(
                    {name: self.column(list(map(itemgetter(name), values)), 1, depth) for name in fields}
                )
        # `keys` keeps the weak ones alive until their values and lengths are read.
        items = self.column(flatten(map(cls.values, values)), 1, depth)
        return layout.Dicts(cls is not dict, self._lengths(values), self.column(keys, UNCOUNTED, depth), items)

    def _weak_methods(self, values: list[Any], depth: int) -> Column:
        methods = list(map(call, values))
        if types_in(methods) != {MethodType}:
            return self.pickled(values)
        functions, owners = (list(map(attrgetter(part), methods)) for part in ("__func__", "__self__"))
        return layout.WeakMethods(self.column(functions, UNCOUNTED, depth), self.column(owners, UNCOUNTED, depth))

    def _references(self, values: list[Any]) -> Column | None:
        try:
            numbers = np.fromiter(map(self._rows.numbers.__getitem__, map(id, values)), np.int64, len(values))
        except KeyError:
            return None
        tables = numbers >> ROW_BITS
        mixed = len(values) > 1 and bool((tables != tables[0]).any())
        if mixed:
            numbers = numbers[tables.argsort(kind="stable")]
        numbers[1:] -= numbers[:-1]
        return layout.References(tables.tolist() if mixed else [], numbers.tolist())


def _repeats(keys: list[Any], fields: list[str], times: int) -> bool:
    # A dict has no key twice, so if the total is right and the pattern holds, no dict can be longer than another.
    if len(keys) != len(fields) * times:
        return False
    expected = fields * times
    return all(map(is_, keys, expected)) or (types_in(keys) == {str} and keys == expected)


class ColumnDecoder:
    def __init__(self, arrays: list[Any], unpickled: list[list[Any]], row: Callable[[int], Any]) -> None:
        self.weakly_held: list[Any] = []
        self._arrays, self._unpickled, self._row = arrays, unpickled, row

    def column(self, node: Column) -> list[Any]:
        match node:
            case layout.Scalars(packed):
                return list(msgspec.msgpack.decode(packed))
            case layout.Same(value, size):
                return self.column(value) * size
            case layout.Joined(columns):
                return flatten(map(self.column, columns))
            case layout.Mixed(tags, columns):
                return gather(list(map(self.column, columns)), tags)
            case layout.References(tables, differences):
                numbers = np.cumsum(differences)
                if tables:
                    numbers[np.argsort(tables, kind="stable")] = numbers.copy()
                return list(map(self._row, numbers.tolist()))
            case layout.Sequences(kind, lengths, items):
                return list(map(list if kind == "list" else tuple, unflatten(self.column(items), self.column(lengths))))
            case layout.Deques(items, limits):
                return list(map(deque, self.column(items), self.column(limits)))
            case layout.Dicts(weak, lengths, keys, values):
                names = self.column(keys)
                if weak:
                    self.weakly_held += names
                pairs = unflatten(list(zip(names, self.column(values), strict=True)), self.column(lengths))
                dicts = map(dict, pairs)
                return list(map(WeakKeyDictionary, dicts)) if weak else list(dicts)
            case layout.Records(fields):
                rows = zip(*map(self.column, fields.values()), strict=True)
                return list(map(dict, map(zip, repeat(list(map(intern, fields))), rows)))
            case layout.WeakMethods(functions, owners):
                parts = self.column(functions), self.column(owners)
                self.weakly_held += flatten(parts)
                return list(map(WeakMethod, map(MethodType, *parts)))
            case layout.Arrays(start, stop):
                return self._arrays[start:stop]
            case layout.Choices(choices, picks):
                return list(map(self.column(choices).__getitem__, picks))
            case layout.Pickled(index):
                return self._unpickled[index]


def stands_alone(node: Column) -> bool:
    """Whether it can be decoded before anything is unpickled."""
    match node:
        case layout.Same(inner, _) | layout.Sequences(_, _, inner):
            return stands_alone(inner)
        case layout.Joined(columns) | layout.Mixed(_, columns):
            return all(map(stands_alone, columns))
    return isinstance(node, layout.Scalars)
