"""Decodes the columns of a model's layout."""

from collections import deque
from collections.abc import Callable
from itertools import repeat
from sys import intern
from types import MethodType
from typing import Any
from weakref import WeakKeyDictionary, WeakMethod

import msgspec
import numpy as np

from pagestore.format1.mesa import layout
from pagestore.format1.mesa.layout import Column
from pagestore.values.bulk import flatten, gather, unflatten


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
