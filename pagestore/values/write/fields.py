"""Dicts with the same text keys, taken apart into a column for each key."""

import gc
from operator import itemgetter
from typing import Any, NamedTuple

import numpy as np

from pagestore.values.addresses import FEW, addresses, key_tables, lengths
from pagestore.values.bulk import flatten, types_in
from pagestore.values.handler import Handler
from pagestore.values.nodes import LONG_BYTES

MAX_FIELDS = 256
CACHED_DICTS = 1024
"""About as many dicts as the processor's cache holds, so that a second pass over them is cheap."""
_PAIRS_IN_ORDER = gc.get_referents({3: 4, 1: 2}) == [4, 3, 2, 1]
_VALUES_IN_ORDER = gc.get_referents({"b": 2, "c": 3, "a": 1}) == [2, 3, 1]


class Fields(NamedTuple):
    keys: list[str]
    columns: list[list[Any]]


def fetch(dicts: list[dict[Any, Any]]) -> list[Any]:
    """The dicts' values and some of their keys, in no certain order, as Python's collector sees them.

    This is several times as fast as iterating over dicts that are scattered in memory, and leaves them in the cache.
    """
    return gc.get_referents(*dicts)


def keys_and_values(dicts: list[dict[Any, Any]], fetched: list[Any]) -> tuple[list[Any], list[Any]] | None:
    """All keys and all values in order, from what `fetch` gave. None if that left out keys, as it does text ones."""
    is_whole = _PAIRS_IN_ORDER and len(fetched) == 2 * lengths(dicts).sum()
    return (fetched[1::2], fetched[::2]) if is_whole else None


def have_text_keys(sizes: Any, fetched: list[Any]) -> bool:
    """True only if all keys of dicts of these sizes are exactly `str`, which is when `fetch` leaves them out."""
    return _VALUES_IN_ORDER and _PAIRS_IN_ORDER and len(fetched) == np.sum(sizes)


def same_keys(keys: list[Any], count: int) -> list[str] | None:
    """The keys of each of `count` dicts of one length, given all of them end to end, if they are the same text."""
    fields = keys[: len(keys) // count]
    if types_in(fields) != {str} or len(fields) > MAX_FIELDS or not is_plain_text("".join(fields)):
        return None
    if len(keys) >= FEW and (addresses(keys).reshape(count, -1) == addresses(fields)).all():
        return fields  # Most often they are the very same objects.
    return fields if types_in(keys) == {str} and keys == fields * count else None


def columns_from(dicts: list[dict[str, Any]], fetched: list[Any]) -> list[list[Any]] | None:
    """For dicts with the same keys, a column for each, from what `fetch` gave, if the order of that is known.

    It is the same for dicts that all have keys of their own, or that all share one table of keys, as attributes do.
    """
    width = len(dicts[0])
    if len(fetched) != width * len(dicts) or not _VALUES_IN_ORDER:
        return None
    probe = dicts[0].copy()
    for place, key in enumerate(dicts[0]):
        probe[key] = place
    tables = key_tables([*dicts, probe])
    if tables is None or (tables != tables[0]).any() or len(order := fetch([probe])) != width:
        return None
    return [fetched[order.index(place) :: width] for place in range(width)]


def fields_of(dicts: list[dict[str, Any]]) -> Fields | None:
    """The keys of many dicts and a column for each, or None if their keys differ."""
    sizes = lengths(dicts)
    if not 0 < sizes.min() == sizes.max() <= MAX_FIELDS:
        return None
    found = Fields(list(dicts[0]), [[] for _ in dicts[0]])
    for start in range(0, len(dicts), CACHED_DICTS):
        some = dicts[start : start + CACHED_DICTS]
        fetched = fetch(some)
        if same_keys(flatten(some), len(some)) != found.keys:
            return None
        parts = columns_from(some, fetched) or [list(map(itemgetter(key), some)) for key in found.keys]
        for column, part in zip(found.columns, parts, strict=True):
            column += part
    return found


def slot_fields(handler: Handler, instances: list[Any]) -> Fields | None:
    """Likewise for instances that have only slots, all of them filled, without making a dict for each."""
    found = handler.to_fields(instances) if handler.to_fields else None
    return Fields(*found) if found and same_keys(found[0], 1) else None


def is_plain_text(text: str) -> bool:
    """Whether the text is valid Unicode, and short enough to be stored inside a node."""
    try:
        return len(text.encode()) <= 4 * LONG_BYTES
    except UnicodeEncodeError:
        return False
