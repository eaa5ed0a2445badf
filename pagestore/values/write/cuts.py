"""Where a long collection is cut into pages.

A cut depends only on the items since the cut before it. So an edit moves no distant cut, and `update` can find the new
cuts without the rest of the collection. Each item has a *print*: a number that depends on that item alone. An *early*
cut goes by prints of the items' first field, which is usually an id that does not change. If none comes, a *late* cut
goes by all fields of the last few items. A cut's *mark* is the hash that chose it, by which the next save recognises
the page.
"""

import zlib
from contextlib import suppress
from itertools import islice, repeat
from typing import Any

import numpy as np

from pagestore.trees.blobs import MIXER, sliding_words
from pagestore.trees.drafts import Array
from pagestore.values.addresses import lengths, take
from pagestore.values.bulk import deal, flatten, number_types
from pagestore.values.handler import Handler
from pagestore.values.handlers import ARRAY, DICT, LIST, OBJECT_ARRAY, SCALAR, TUPLE
from pagestore.values.nodes import LONG_BYTES, LONG_ITEMS, SCALAR_TYPES
from pagestore.values.write.fields import fetch
from pagestore.values.write.graph import LiveGraph
from pagestore.values.write.placeholders import Unread

# In items: the least on a page, the mean distance between candidate cuts, where late cuts start, and the most.
_FOR_RECORDS, _FOR_SMALL_ITEMS = (1024, 512, 3072, 4096), (2048, 2048, 10240, 16384)
_FOR_ENTRIES = 4096, 1024, 11264, 12288
_SMALL_TEXT, _SMALL_TUPLE = 48, 4
_ONE_IN_256 = np.uint64(1 << 56)
_WINDOW, _STRETCH = 24, 256
_DEPTH, _FIELDS_TRIED = 3, 3


class Cutter:
    """Cuts one collection, which for a dict is two columns. A dict is cut by its keys."""

    def __init__(self, graph: LiveGraph, columns: list[list[Any]], *, rows: bool = False) -> None:
        self._graph = graph
        self._columns = columns
        self._rows = rows

    def next_cut(self, start: int) -> tuple[int, int]:
        """The end and the mark of the page that begins at `start`. The mark is 0 if the items ran out first."""
        is_small = not self._rows and all(_is_small(column[start]) for column in self._columns)
        least, distance, late, most = _FOR_SMALL_ITEMS if is_small else _FOR_ENTRIES if self._rows else _FOR_RECORDS
        limit = min(start + most, len(self._columns[0]))
        cut = self._early_cut(start + least, limit, distance)
        cut = self._late_cut(start + late, cut[0] if cut else limit) or cut
        return (cut[0], cut[1] | 2) if cut else (limit, int(limit - start == most))

    def _early_cut(self, first: int, limit: int, distance: int) -> tuple[int, int] | None:
        """After the first item whose hash is among the lowest in `distance`, and differs from the one before."""
        for start in range(first, limit + 1, distance):
            hashes = self._hashed(start - 2, min(start + distance - 1, limit), whole=len(self._columns) == 2)
            hits = np.flatnonzero((hashes[1:] < np.uint64(2**64 // distance)) & (hashes[1:] != hashes[:-1]))
            if len(hits):
                return start + int(hits[0]), int(hashes[hits[0] + 1])
        return None

    def _late_cut(self, first: int, limit: int) -> tuple[int, int] | None:
        """After the first window of items whose combined hash is among the lowest one in 256."""
        weights = _mix(np.arange(_WINDOW, dtype=np.uint64)) | np.uint64(1) if first <= limit else np.zeros(0)
        for start in range(first, limit + 1, _STRETCH):
            hashes = self._hashed(start - _WINDOW, min(start + _STRETCH - 1, limit), whole=True)
            rolled = _mix(np.convolve(hashes, weights, "valid"))
            hits = np.flatnonzero(rolled < _ONE_IN_256)
            if len(hits):
                return start + int(hits[0]), int(rolled[hits[0]])
        return None

    def _hashed(self, start: int, stop: int, *, whole: bool) -> Array:
        return _mix(self._prints(self._columns[0][start:stop], _DEPTH, whole, self._rows))

    def _prints(self, values: list[Any], depth: int, whole: bool, rows: bool = False) -> Array:
        """The print of each value, which is the same in every process.

        It is of all fields if `whole`, or else the first.

        It is 0 for a reference and for a long value, since `update` does not read those.
        """
        prints = np.zeros(len(values), np.uint64)
        types, tags = number_types(values)
        if len(types) > 1:
            groups = [self._prints(group, depth, whole, rows) for group in deal(values, tags, len(types))]
            prints[np.argsort(tags, kind="stable")] = np.concatenate(groups)
            return prints
        if not types or issubclass(types[0], Unread):
            return prints
        if types[0] in SCALAR_TYPES:
            return _scalar_prints(values, types[0])
        handlers, tags = self._graph.classifier.number(values, (types, tags))
        entries = None if rows else self._graph.entries(values, handlers)
        for tag, handler in enumerate(handlers):
            if entries is None and len(handlers) == 1:
                return self._prints_by(handler, values, depth, whole)
            in_place = np.ones(len(values), bool) if entries is None else np.less(entries, 0)
            if len(chosen := np.flatnonzero(in_place & np.equal(tags, tag) if len(tags) else in_place)):
                prints[chosen] = self._prints_by(handler, take(values, chosen), depth, whole)
        return prints

    def _prints_by(self, handler: Handler, values: list[Any], depth: int, whole: bool) -> Array:
        """The prints of values that have one handler."""
        prints = np.zeros(len(values), np.uint64)
        if handler is ARRAY:
            views = self._graph.views
            return np.fromiter((0 if id(each) in views else _array_print(each) for each in values), np.uint64)
        if handler.kind == "number":
            with np.errstate(all="ignore"):
                is_real = issubclass(handler.cls, np.integer | np.floating) and handler.cls is not np.timedelta64
                return np.array(values, np.float64).view(np.uint64) if is_real else prints
        if not depth or handler is SCALAR or handler.kind == "sealed" or handler.name == OBJECT_ARRAY:
            return prints
        if not whole and (fields := self._graph.fields(values, _FIELDS_TRIED)):
            for column in fields.columns:
                if len(silent := np.flatnonzero(prints == 0)):
                    prints[silent] = self._prints(
                        column if len(silent) == len(column) else take(column, silent), depth - 1, False
                    )
            return prints
        if handler.kind != "container":
            classifier = self._graph.classifier
            states = (
                handler.states(values) if handler.repeatable else list(map(classifier.state, repeat(handler), values))
            )
            return self._prints(states, depth - (handler.kind == "converted"), whole)
        if handler not in (DICT, LIST, TUPLE):
            return prints
        sizes = lengths(values)
        usable = np.flatnonzero((sizes > 0) & (sizes <= LONG_ITEMS))
        if len(usable) < len(values):
            values, sizes = take(values, usable), sizes[usable]
        if handler is DICT:
            fetch(values)
        parts = map(dict.values, values) if handler is DICT else values
        if len(usable):
            prints[usable] = (
                self._of_all(flatten(parts), sizes, depth) if whole else self._of_first(values, handler is DICT, depth)
            )
        return prints

    def _of_first(self, values: list[Any], are_dicts: bool, depth: int) -> Array:
        """The print of each container's first field that has one.

        An agent's first is often its model, which has none.
        """
        prints, silent = np.zeros(len(values), np.uint64), np.arange(len(values))
        for skipped in range(_FIELDS_TRIED):
            fields = map(iter, map(dict.values, values) if are_dicts else values)
            fields = map(islice, fields, repeat(skipped), repeat(None)) if skipped else fields
            prints[silent] = found = self._prints(list(map(next, fields, repeat(None))), depth - 1, False)
            if not len(still := np.flatnonzero(found == 0)):
                break
            values, silent = take(values, still), silent[still]
        return prints

    def _of_all(self, fields: list[Any], sizes: Array, depth: int) -> Array:
        """A print for each container, from all of its fields, which are given end to end."""
        starts = np.cumsum(sizes) - sizes
        places = (np.arange(len(fields)) - np.repeat(starts, sizes)).astype(np.uint64)
        return np.add.reduceat(_mix(self._prints(fields, depth - 1, True) + _mix(places)), starts)


def _is_small(item: Any) -> bool:
    if type(item) is tuple:
        return len(item) <= _SMALL_TUPLE and all(type(field) is not tuple and _is_small(field) for field in item)
    return len(item) <= _SMALL_TEXT if type(item) in (str, bytes) else type(item) in SCALAR_TYPES


def _mix(numbers: Array) -> Array:
    mixed = (numbers + MIXER) * MIXER
    mixed ^= mixed >> np.uint64(29)
    mixed *= MIXER
    return mixed


def _scalar_prints(values: list[Any], cls: type) -> Array:
    if cls is int or cls is bool:
        with suppress(OverflowError):
            return np.fromiter(values, np.int64, len(values)).view(np.uint64)
        return np.array([value % 2**64 for value in values], np.uint64)
    if cls is float:
        return np.fromiter(values, np.float64, len(values)).view(np.uint64)
    prints = np.zeros(len(values), np.uint64)
    if cls in (str, bytes):
        sizes = lengths(values)
        usable = np.flatnonzero((sizes > 0) & (sizes <= LONG_BYTES))
        if len(usable):
            prints[usable] = _text_prints(values if len(usable) == len(values) else take(values, usable), sizes[usable])
    return prints


def _text_prints(texts: list[Any], sizes: Array) -> Array:
    """From the length and the low bytes of eight characters at the start, in the middle and at the end."""
    if type(texts[0]) is bytes:
        data = b"".join(texts)
    elif (joined := "".join(texts)).isascii():
        data = joined.encode()
    else:
        data = joined.encode("utf-32-le", "surrogatepass")[::4]
    windows = sliding_words(np.frombuffer(data + bytes(8), np.uint8), 1)
    starts, slack = np.cumsum(sizes) - sizes, np.maximum(sizes - 8, 0)
    # Shifting drops the bytes that belong to the next text.
    prints = _mix(windows[starts] << (8 * (8 + slack - sizes)).astype(np.uint64)) + sizes.astype(np.uint64)
    if slack.any():
        prints += (_mix(windows[starts + slack // 2]) * MIXER + windows[starts + slack]) * (slack > 0)
    return prints


def _array_print(array: Array) -> int:
    if array.nbytes > LONG_BYTES or array.dtype.char not in "?bBhHiIlLqQefdFD":
        return 0
    return zlib.crc32(array.tobytes()[:64])
