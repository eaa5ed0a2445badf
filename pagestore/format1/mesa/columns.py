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
from pagestore.format1.mesa.layout import MesaColumn
from pagestore.values.bulk import flatten, gather, unflatten


class ColumnDecoder:
    """Turns the nodes of one layout into lists of live values. `row` gives the object with a number."""

    def __init__(self, arrays: list[Any], unpickled: list[list[Any]], row: Callable[[int], Any]) -> None:
        self.weakly_held: list[Any] = []
        self._arrays, self._unpickled, self._row = arrays, unpickled, row

    def column(self, node: MesaColumn) -> list[Any]:
        match node:
            case layout.MesaScalars(packed):
                return list(msgspec.msgpack.decode(packed))
            case layout.MesaSame(value, size):
                return self.column(value) * size
            case layout.MesaJoined(columns):
                return flatten(map(self.column, columns))
            case layout.MesaMixed(tags, columns):
                return gather(list(map(self.column, columns)), tags)
            case layout.MesaReferences(tables, differences):
                numbers = np.cumsum(differences)
                if tables:
                    numbers[np.argsort(tables, kind="stable")] = numbers.copy()
                return list(map(self._row, numbers.tolist()))
            case layout.MesaSequences(kind, lengths, items):
                return list(map(list if kind == "list" else tuple, unflatten(self.column(items), self.column(lengths))))
            case layout.MesaDeques(items, limits):
                return list(map(deque, self.column(items), self.column(limits)))
            case layout.MesaDicts(weak, lengths, keys, values):
                names = self.column(keys)
                if weak:
                    self.weakly_held += names
                pairs = unflatten(list(zip(names, self.column(values), strict=True)), self.column(lengths))
                dicts = map(dict, pairs)
                return list(map(WeakKeyDictionary, dicts)) if weak else list(dicts)
            case layout.MesaRecords(fields):
                rows = zip(*map(self.column, fields.values()), strict=True)
                return list(map(dict, map(zip, repeat(list(map(intern, fields))), rows)))
            case layout.MesaWeakMethods(functions, owners):
                parts = self.column(functions), self.column(owners)
                self.weakly_held += flatten(parts)
                return list(map(WeakMethod, map(MethodType, *parts)))
            case layout.MesaArrays(start, stop):
                return self._arrays[start:stop]
            case layout.MesaChoices(choices, picks):
                return list(map(self.column(choices).__getitem__, picks))
            case layout.MesaPickled(index):
                return self._unpickled[index]


def stands_alone(node: MesaColumn) -> bool:
    """Whether it can be decoded before anything is unpickled."""
    match node:
        case layout.MesaSame(inner, _) | layout.MesaSequences(_, _, inner):
            return stands_alone(inner)
        case layout.MesaJoined(columns) | layout.MesaMixed(_, columns):
            return all(map(stands_alone, columns))
    return isinstance(node, layout.MesaScalars)
