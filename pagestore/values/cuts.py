"""Where a long collection is cut into pages.

A cut depends only on the items since the cut before it, so an edit moves no distant cut, and `update` can find
the new cuts without the rest of the collection. Items are told apart by their first field, which is usually an
id that does not change; where that finds no cut, by all the fields of the last few items.
"""

import dataclasses
import zlib
from collections.abc import Iterator
from contextlib import suppress
from itertools import islice, repeat
from operator import attrgetter, itemgetter
from typing import Any, NamedTuple

import numpy as np

from pagestore.trees.blobs import MIXER, sliding_words
from pagestore.trees.drafts import Array
from pagestore.values.columns import deal, flatten, number_keys, types_in
from pagestore.values.nodes import LONG_BYTES, LONG_ITEMS, MAX_PAGE_ITEMS
from pagestore.values.registry import instance_kind

_MIN_ITEMS, _LATE_ITEMS = 256, 2048
_ONE_IN_1024, _ONE_IN_256 = np.uint64(1 << 54), np.uint64(1 << 56)
_WINDOW = 24
_DEPTH = 3
_BATCH = 1 << 15


class Piece(NamedTuple):
    """One page's worth of a long collection: its items, and for a dict their keys."""

    keys: list[Any] | None
    items: list[Any]
    mark: int


def cut_into_pieces(items: list[Any]) -> Iterator[Piece]:
    return (Piece(None, items[start:stop], mark) for start, stop, mark in _spans(items, keys=False))


def cut_dict(mapping: dict[Any, Any]) -> Iterator[Piece]:
    # A list of all the values would be two more passes over them that miss the processor's cache.
    keys, values = list(mapping), iter(mapping.values())
    for start, stop, mark in _spans(keys, keys=True):
        yield Piece(keys[start:stop], list(islice(values, stop - start)), mark)


def _spans(items: list[Any], *, keys: bool) -> Iterator[tuple[int, int, int]]:
    start = 0
    for stop, mark in [*find_cuts(items, keys=keys), (len(items), 0)]:
        if stop > start:
            yield start, stop, mark
        start = stop


def find_cuts(items: list[Any], *, keys: bool = False) -> list[tuple[int, int]]:
    """The end and the mark of each complete page. Whatever follows the last is an unfinished one."""
    cuts: list[tuple[int, int]] = []
    start = hashed_from = hashed_to = 0
    while len(items) - start >= _MIN_ITEMS:
        limit = min(start + MAX_PAGE_ITEMS, len(items))
        if limit > hashed_to:
            hashed_from, hashed_to = start, start + _BATCH
            hashes = _mix(_fingerprints(items[hashed_from:hashed_to], _DEPTH, whole=keys))
            places = np.flatnonzero((hashes[1:] < _ONE_IN_1024) & (hashes[1:] != hashes[:-1])) + 2 + hashed_from
        index = places.searchsorted(start + _MIN_ITEMS)
        cut = None
        if index < len(places) and places[index] <= limit:
            limit = int(places[index])
            cut = limit, int(hashes[limit - 1 - hashed_from])
        cut = _late_cut(items, start + _LATE_ITEMS, limit) or cut
        if cut is None and limit - start < MAX_PAGE_ITEMS:
            break
        cuts.append(cut or (limit, 1))
        start = cuts[-1][0]
    return cuts


def _late_cut(items: list[Any], first: int, limit: int) -> tuple[int, int] | None:
    for start in range(first, limit + 1, _MIN_ITEMS):
        window = items[start - _WINDOW : min(start + _MIN_ITEMS - 1, limit)]
        weights = _mix(np.arange(_WINDOW, dtype=np.uint64)) | np.uint64(1)
        rolled = _mix(np.convolve(_mix(_fingerprints(window, _DEPTH, whole=True)), weights, "valid"))
        hits = np.flatnonzero(rolled < _ONE_IN_256)
        if len(hits):
            return start + int(hits[0]), int(rolled[hits[0]])
    return None


def _mix(numbers: Array) -> Array:
    mixed = (numbers + MIXER) * MIXER
    mixed ^= mixed >> np.uint64(29)
    mixed *= MIXER
    return mixed


def _fingerprints(values: list[Any], depth: int, *, whole: bool) -> Array:
    """A number for each value that depends on that value alone, in every process. It is 0 for a paged one."""
    types = types_in(values)
    if len(types) > 1:
        distinct, tags = number_keys(list(map(type, values)))
        return _by_group(values, tags, len(distinct), depth, whole)
    cls = types.pop() if types else type(None)
    if cls is int or cls is bool:
        with suppress(OverflowError):
            return np.fromiter(values, np.int64, len(values)).view(np.uint64)
        return np.array([value % 2**64 for value in values], np.uint64)
    if cls is float or (cls.__name__ != "timedelta64" and issubclass(cls, np.integer | np.floating)):
        with np.errstate(all="ignore"):
            return np.array(values, np.float64).view(np.uint64)
    if cls is np.ndarray:
        return np.fromiter(map(_array_fingerprint, values), np.uint64, len(values))
    kind = None if cls in (str, bytes, tuple, list, dict) else instance_kind(cls)
    if kind == "dataclass" and depth:
        names = [field.name for field in dataclasses.fields(cls)][: None if whole else 1]
        prints = np.zeros(len(values), np.uint64)
        for name in names:
            field = list(map(getattr, values, repeat(name), repeat(None)))
            prints = _mix(prints) + _fingerprints(field, depth - 1, whole=whole)
        return prints
    if kind == "enum":
        return _fingerprints(list(map(attrgetter("_name_"), values)), depth, whole=whole)
    if cls not in (str, bytes) and not (depth and (cls in (tuple, list, dict) or kind == "namedtuple")):
        return np.zeros(len(values), np.uint64)
    lengths = np.fromiter(map(len, values), np.intp, len(values))
    usable = (lengths > 0) & (lengths <= (LONG_BYTES if cls in (str, bytes) else LONG_ITEMS))
    if not usable.all():
        prints = np.zeros(len(values), np.uint64)
        prints[usable] = _fingerprints(deal(values, usable.tolist(), 2)[1], depth, whole=whole)
        return prints
    if cls in (str, bytes):
        return _text_fingerprints(values, lengths)
    parts = map(dict.values, values) if cls is dict else values
    if not whole:
        firsts = map(itemgetter(0), values) if cls in (tuple, list) else map(next, map(iter, parts))
        return _fingerprints(list(firsts), depth - 1, whole=False)
    fields = _fingerprints(flatten(parts), depth - 1, whole=True)
    starts = np.cumsum(lengths) - lengths
    places = (np.arange(len(fields)) - np.repeat(starts, lengths)).astype(np.uint64)
    return np.add.reduceat(_mix(fields + _mix(places)), starts)


def _text_fingerprints(texts: list[Any], lengths: Array) -> Array:
    """From the length and the low bytes of eight characters at the start, in the middle and at the end."""
    if type(texts[0]) is bytes:
        data = b"".join(texts)
    elif (joined := "".join(texts)).isascii():
        data = joined.encode()
    else:
        data = joined.encode("utf-32-le", "surrogatepass")[::4]
    windows = sliding_words(np.frombuffer(data + bytes(8), np.uint8), 1)
    starts, slack = np.cumsum(lengths) - lengths, np.maximum(lengths - 8, 0)
    # Shifting drops the bytes that belong to the next text.
    prints = _mix(windows[starts] << (8 * (8 + slack - lengths)).astype(np.uint64)) + lengths.astype(np.uint64)
    if slack.any():
        prints += (_mix(windows[starts + slack // 2]) * MIXER + windows[starts + slack]) * (slack > 0)
    return prints


def _by_group(values: list[Any], tags: list[int], count: int, depth: int, whole: bool) -> Array:
    prints = np.empty(len(values), np.uint64)
    groups = [_fingerprints(group, depth, whole=whole) for group in deal(values, tags, count)]
    prints[np.argsort(tags, kind="stable")] = np.concatenate(groups)
    return prints


def _array_fingerprint(array: Array) -> int:
    if array.nbytes > LONG_BYTES or array.dtype.char not in "?bBhHiIlLqQefdFD":
        return 0
    return zlib.crc32(array.tobytes()[:64])
