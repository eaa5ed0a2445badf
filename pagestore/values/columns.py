"""Operations on whole columns of Python values, each a few passes in C."""

from collections import deque
from collections.abc import Hashable, Iterable, Iterator, Sequence
from functools import reduce
from itertools import accumulate, repeat
from operator import countOf, iadd
from typing import Any

from pagestore.values.nodes import Node


class Unread:
    """Stands for a paged value that `update` has no reason to read."""

    kind: type

    def encode(self, encoder: Any, place: Any) -> Node:
        raise NotImplementedError


def types_in(values: list[Any]) -> set[type]:
    if len(values) > 16 and countOf(map(type, values), first := type(values[0])) == len(values):
        return {first}
    return set(map(type, values))


def kinds_of(values: list[Any], types: set[type]) -> list[type]:
    """Each value's type, or the type that it stands for."""
    if any(issubclass(cls, Unread) for cls in types):
        return [value.kind if isinstance(value, Unread) else type(value) for value in values]
    return list(map(type, values))


def number_keys(keys: Sequence[Hashable]) -> tuple[list[Any], list[int]]:
    """The distinct keys in order of appearance, and each key's place among them."""
    distinct = list(dict.fromkeys(keys))
    return distinct, list(map(dict(zip(distinct, range(len(distinct)), strict=True)).__getitem__, keys))


def deal(values: Iterable[Any], tags: list[int], count: int) -> list[list[Any]]:
    groups: list[list[Any]] = [[] for _ in range(count)]
    exhaust(map(list.append, map(groups.__getitem__, tags), values))
    return groups


def gather(groups: Sequence[list[Any]], tags: list[int]) -> list[Any]:
    """The inverse of `deal`."""
    return list(map(next, map(list(map(iter, groups)).__getitem__, tags)))


def flatten(sequences: Iterable[Iterable[Any]]) -> list[Any]:
    return reduce(iadd, sequences, [])


def unflatten(items: list[Any], lengths: list[int]) -> Iterator[Sequence[Any]]:
    if len(lengths) > 1 and lengths[0] and lengths.count(lengths[0]) == len(lengths):
        return zip(*repeat(iter(items), lengths[0]), strict=False)
    stops = list(accumulate(lengths))
    return map(items.__getitem__, map(slice, [0, *stops], stops))


def exhaust(calls: Iterator[object]) -> None:
    deque(calls, 0)
