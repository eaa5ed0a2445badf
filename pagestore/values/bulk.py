"""Operations on whole lists of Python values, each a few passes in C."""

from collections import defaultdict, deque
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from functools import reduce
from itertools import accumulate, count, repeat
from operator import iadd
from typing import Any, TypeAlias

import numpy as np

from pagestore.trees.drafts import Array
from pagestore.values.addresses import FEW, addresses, take, type_addresses

Tags: TypeAlias = list[int] | Array
"""For each value of a list, the number of its group. Groups are numbered in order of first appearance."""

_MOST_PASSES = 64


def types_in(values: list[Any]) -> set[type]:
    """The distinct types of the values."""
    return set(map(type, values) if len(values) < FEW else number_types(values)[0])


def number_types(values: list[Any]) -> tuple[list[type], Tags]:
    """The distinct types, and each value's place among them. The tags are empty if there is only one type."""
    if len(values) >= FEW:
        words = type_addresses(values)
        if not np.count_nonzero(words != words.item(0)):
            return [type(values[0])], []
        if len(values) >= 4 * FEW and (found := _number_words(words)):
            return [type(values[first]) for first in found[0]], found[1]
    return number_keys(list(map(type, values)))


def map_distinct(function: Callable[[Any], Any], values: list[Any]) -> list[Any]:
    """`map`, for a list in which a few objects come again and again."""
    if len(values) >= FEW and (found := _number_words(addresses(values))):
        results = [function(values[first]) for first in found[0]]
        return take(results, np.asarray(found[1])) if len(results) > 1 else results * len(values)
    by_id = {key: function(value) for key, value in dict(zip(map(id, values), values, strict=True)).items()}
    return list(map(by_id.__getitem__, map(id, values)))


def _number_words(words: Array) -> tuple[list[int], Tags] | None:
    """Where each distinct word first comes, and the tags. None if there are too many for a pass over each to pay."""
    others = words != words[0]
    if not others[first := others.argmax()]:
        return [0], []
    firsts, tags = [0], np.zeros(len(words), np.uint8)
    while others[first]:
        if len(firsts) > min(_MOST_PASSES, len(words) // 32):
            return None
        same = words == words[first]
        tags += same.view(np.uint8) * np.uint8(len(firsts))
        firsts.append(int(first))
        others ^= same
        first = others.argmax()
    return firsts, tags


def number_flags(flags: list[bool] | Array) -> tuple[list[bool], Tags]:
    """Like `number_types`, for booleans."""
    if isinstance(flags, list):
        return number_keys(flags)
    first = bool(flags[0])
    others = flags != first
    return ([first, not first], others.view(np.uint8)) if others.any() else ([first], [])


def number_keys(keys: Sequence[Hashable]) -> tuple[list[Any], list[int]]:
    """Like `number_types`, for any keys."""
    if len(keys) < 2 or (keys[0] is keys[-1] and keys.count(keys[0]) == len(keys)):
        return list(keys[:1]), []
    numbers: dict[Hashable, int] = defaultdict(count().__next__)
    tags = list(map(numbers.__getitem__, keys))
    return list(numbers), tags if len(numbers) > 1 else []


def merge_groups(keys: Sequence[Hashable], tags: Tags) -> tuple[list[Any], Tags]:
    """Given a key for each group, make one group of those with equal keys."""
    distinct, merged = number_keys(keys)
    if len(distinct) == len(keys) or not merged:
        return distinct, tags if merged else []
    return distinct, list(map(merged.__getitem__, tags)) if isinstance(tags, list) else np.array(merged)[tags]


def deal(values: list[Any], tags: Tags, size: int, wanted: Sequence[bool] = ()) -> list[list[Any]]:
    """Sort the values into `size` groups by their tags. A group that is not `wanted` may be left empty."""
    if not len(tags):
        return [values] * size
    if not isinstance(tags, list):
        return [take(values, np.flatnonzero(tags == tag)) if not wanted or wanted[tag] else [] for tag in range(size)]
    groups: list[list[Any]] = [[] for _ in range(size)]
    exhaust(map(list.append, map(groups.__getitem__, tags), values))
    return groups


def gather(groups: Sequence[Iterable[Any]], tags: list[int]) -> list[Any]:
    """The inverse of `deal`: for each tag, the next value of that group."""
    return list(map(next, map(list(map(iter, groups)).__getitem__, tags)))


def as_list(numbers: Tags) -> list[int]:
    return numbers if isinstance(numbers, list) else numbers.tolist()


def flatten(sequences: Iterable[Iterable[Any]], onto: list[Any] | None = None) -> list[Any]:
    """The items of all the sequences in one list, which is `onto` if that is given."""
    return reduce(iadd, sequences, [] if onto is None else onto)


def unflatten(items: list[Any], lengths: list[int]) -> Iterator[Sequence[Any]]:
    """The inverse of `flatten`: the items in runs of these lengths."""
    if len(lengths) == 1:
        return iter([items])
    if lengths and lengths[0] and lengths.count(lengths[0]) == len(lengths):
        return zip(*repeat(iter(items), lengths[0]), strict=False)
    stops = list(accumulate(lengths))
    return map(items.__getitem__, map(slice, [0, *stops], stops))


def exhaust(calls: Iterator[object]) -> None:
    """Run an iterator for its effects, without a loop in Python."""
    deque(calls, 0)
