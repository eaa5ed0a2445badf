"""Finds where two stored values differ, reading only the pages that they do not have in common."""

from collections import Counter
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from difflib import SequenceMatcher
from functools import partial
from itertools import accumulate, islice, repeat, zip_longest
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from pagestore.errors import NotFoundError
from pagestore.trees.drafts import Array
from pagestore.values.decoder import decoding
from pagestore.values.difference import Difference
from pagestore.values.outline import (
    Apart,
    ArrayView,
    Boxed,
    Chunk,
    Outline,
    Paged,
    Reference,
    is_collection,
    item_chunks,
    key_chunks,
    kind_of,
    length_of,
    part_at,
    read_chunks,
    resolve,
    token,
)
from pagestore.values.paths import Path, show_path
from pagestore.values.spans import StoredArray
from pagestore.values.summary import array_title, describe, is_atom, rebuilt

# Aligning takes time for each pair of equal items, and at worst for each pair of items.
_MOST_EQUAL_PAIRS, _MOST_PAIRS = 1 << 18, 1 << 26
_CONTEXT = 16  # characters shown before the first that differs
_ABSENT = object()


class _Pair(NamedTuple):
    path: Path
    old: Any
    new: Any


class _Meeting(NamedTuple):
    """Where a shared object was first met, and opposite which."""

    partner: int | None
    path: Path
    turn: int


Token: TypeAlias = Callable[[Any], Hashable]
_Entries: TypeAlias = dict[Hashable, tuple[Any, Any]]
_Steps: TypeAlias = Iterator[Difference | _Pair]


def differences(old: Outline, new: Outline, path: Path, limit: int | None) -> list[Difference]:
    """A shared object is reported once, and a pickled one only if it came, went or took another value's place."""
    with decoding():
        start = _Pair(path, *(_part_or_absent(side, path) for side in (old, new)))
        if start.old is _ABSENT and start.new is _ABSENT:
            part_at(new.values()[0], path)
        comparison = _Comparison(skip_equal_pages=True)
        found = list(islice(comparison.run(start), limit))
        if len(found) != limit and comparison.may_have_missed(old, new):
            found = list(islice(_Comparison(skip_equal_pages=False).run(start), limit))
    return found


def _part_or_absent(side: Outline, path: Path) -> Any:
    try:
        return part_at(side.values()[0], path)
    except NotFoundError:
        return _ABSENT


class _Comparison:
    def __init__(self, *, skip_equal_pages: bool) -> None:
        self._skips = skip_equal_pages
        self._skipped = False
        self._compared: set[tuple[int, int]] = set()
        self._partners: tuple[dict[int, _Meeting], ...] = {}, {}

    def run(self, start: _Pair) -> Iterator[Difference]:
        """On a stack of its own, because chains of shared objects can be of any length."""
        stack = [self._values(*start)]
        while stack:
            step = next(stack[-1], None)
            if step is None:
                stack.pop()
            elif isinstance(step, Difference):
                yield step
            else:
                stack.append(self._values(*step))

    def may_have_missed(self, old: Outline, new: Outline) -> bool:
        """Equal pages can refer to shared objects that differ, and only reading those pages tells the path."""
        marks = enumerate(zip(old.group_marks, new.group_marks, strict=False))
        return self._skipped and any(was != now and (entry, entry) not in self._compared for entry, (was, now) in marks)

    def _tokens(self) -> list[Token]:
        """For each side. Entry numbers shift, so a shared object goes by the one it was paired with, or by content."""
        turns = [len(partners) for partners in self._partners]  # Later pairings must not rename it midway.

        def name(side: int, shared: Reference) -> Hashable:
            met = self._partners[side].get(shared.entry)
            partner = met.partner if met and met.turn < turns[side] else None
            if partner is not None and self._partners[1 - side][partner].partner == shared.entry:
                return "paired", shared.entry if side else partner
            return token(resolve(shared))

        return [partial(token, shared=partial(name, side)) for side in (0, 1)]

    def _skip(self, old_id: object, new_id: object) -> bool:
        same = self._skips and old_id is not None and old_id == new_id
        self._skipped |= same
        return same

    def _values(self, path: Path, old: Any, new: Any) -> _Steps:
        if old is _ABSENT or new is _ABSENT:
            yield _added(path, new) if old is _ABSENT else _removed(path, old)
            return
        if isinstance(old, Apart) and isinstance(new, Apart) and self._skip(old.page, new.page):
            return
        old, new = (side.read() if isinstance(side, Apart) else side for side in (old, new))
        if isinstance(old, Reference) or isinstance(new, Reference):
            yield from self._sharing(path, old, new)
            if isinstance(old, Reference) and isinstance(new, Reference):
                if (old.entry, new.entry) in self._compared:
                    return
                self._compared.add((old.entry, new.entry))
            old, new = resolve(old), resolve(new)
        if kind_of(old) != kind_of(new):
            yield Difference(path, "type", describe(old), describe(new))
        elif isinstance(old, Boxed) and isinstance(new, Boxed):
            yield from self._boxed(path, old, new)
        elif isinstance(old, StoredArray | ArrayView) and isinstance(new, StoredArray | ArrayView):
            yield from self._arrays(path, old, new)
        elif not is_collection(old):
            if token(old) != token(new):
                yield _changed(path, old, new)
        elif not (isinstance(old, Paged) and isinstance(new, Paged) and self._skip(old.roots, new.roots)):
            compare = {"dict": self._dicts, "set": self._sets, "frozenset": self._sets}.get(kind_of(old), self._lists)
            yield from compare(path, old, new)

    def _sharing(self, path: Path, old: Any, new: Any) -> _Steps:
        entries = [side.entry if isinstance(side, Reference) else None for side in (old, new)]
        sides = []
        for partners, entry, partner in zip(self._partners, entries, reversed(entries), strict=True):
            met = None if entry is None else partners.setdefault(entry, _Meeting(partner, path, len(partners)))
            apart = met and met.path != path and (partner is None or met.partner != partner)
            sides.append(f"the same object as {show_path(met.path)}" if met and apart else "a separate object")
        if sides[0] != sides[1]:
            yield Difference(path, "sharing", sides[0], sides[1])

    def _boxed(self, path: Path, old: Boxed, new: Boxed) -> _Steps:
        if is_atom(old):
            if any(self.run(_Pair(path, old.state, new.state))):
                yield _changed(path, old, new)
            return
        if (converter := old.converter) and converter.contents:  # A deque's maxlen, or a defaultdict's factory.
            was, now = (f"{kind_of(side)} with {describe(resolve(side.state)[0])}" for side in (old, new))
            if was != now:
                yield Difference(path, "type", was, now)
        yield _Pair(path, old.contents(), new.contents())

    def _arrays(self, path: Path, old: StoredArray | ArrayView, new: StoredArray | ArrayView) -> _Steps:
        titles = array_title(old), array_title(new)
        if titles[0] != titles[1] or old.dtype != new.dtype:
            yield Difference(path, "type" if old.shape == new.shape else "shape", *titles)
        if old.shape != new.shape or old.dtype != new.dtype:
            return
        if isinstance(old, ArrayView) and isinstance(new, ArrayView):
            hosts = _Pair(path, old.host, new.host)
            if (old.offset, old.strides) == (new.offset, new.strides) and (
                (old.host.entry, new.host.entry) in self._compared
                or not any(_Comparison(skip_equal_pages=True).run(hosts))
            ):
                return
        if not (isinstance(old, StoredArray) and isinstance(new, StoredArray) and old.fortran == new.fortran):
            old, new = StoredArray.of(old.load()), StoredArray.of(new.load())
        yield from _cells(path, old, new)

    def _dicts(self, path: Path, old: Any, new: Any) -> _Steps:
        sides = [list(zip(key_chunks(side), item_chunks(side), strict=True)) for side in (old, new)]
        was_ids, now_ids = ({keys.id for keys, _ in side if keys.id} for side in sides)
        common = was_ids & now_ids if self._skips else set()
        self._skipped |= bool(common)
        tokens = self._tokens()
        was: _Entries = {}
        now: _Entries = {}
        waiting: _Entries = {}  # of `was`, not compared yet
        # Keys are compared as soon as both sides have shown them, so a caller that has enough reads no further.
        # That a key is gone, new or out of order can be told only after the last page.
        for number, pages in enumerate(zip_longest(*sides), 1):
            olds, news = map(_enter, (was, now), (_page_entries(page, common) for page in pages), tokens)
            waiting.update(olds)
            if number < max(map(len, sides)):
                for entry in (*olds, *news):
                    if entry in waiting and entry in now:
                        yield from self._entries(path, waiting.pop(entry), now[entry])
        orders = [entry for entry in was if entry in now], [entry for entry in now if entry in was]
        for here, there in zip(*orders, strict=True):
            if here != there:
                keys = [key.read()[0] if isinstance(key, Chunk) else key for key in (was[here][0], now[there][0])]
                yield Difference(path, "order", describe(keys[0]), describe(keys[1]))
                break
        for entry, (key, item) in waiting.items():
            if entry in now:
                yield from self._entries(path, (key, item), now[entry])
            else:
                yield _removed((*path, rebuilt(key)), item)
        yield from (_added((*path, rebuilt(key)), item) for entry, (key, item) in now.items() if entry not in was)

    def _entries(self, path: Path, old: tuple[Any, Any], new: tuple[Any, Any]) -> _Steps:
        key, item = old
        if not isinstance(key, Chunk):
            if type(key) not in (str, int):  # A key may be an object with contents of its own.
                yield _Pair((*path, rebuilt(key)), key, new[0])
            yield from _items(path, [(key, item, new[1])])
        elif not self._skip(item.id, new[1].id):
            yield from _items(path, zip(key.read(), item.read(), new[1].read(), strict=True))

    def _sets(self, path: Path, old: Any, new: Any) -> _Steps:
        sides = item_chunks(old), item_chunks(new)
        was_ids, now_ids = ({chunk.id for chunk in side if chunk.id} for side in sides)
        common = was_ids & now_ids if self._skips else set()
        self._skipped |= bool(common)
        members = (read_chunks([chunk for chunk in side if chunk.id not in common]) for side in sides)
        was, now = map(_enter, ({}, {}), (zip(side, repeat(None)) for side in members), self._tokens())
        for entry, (member, _) in was.items():
            yield _Pair(path, member, now[entry][0]) if entry in now else _removed(path, member)
        yield from (_added(path, member) for entry, (member, _) in now.items() if entry not in was)

    def _lists(self, path: Path, old: Any, new: Any) -> _Steps:
        """Items are paired by index if the lengths are equal. Otherwise what was inserted and deleted is found."""
        was, now = item_chunks(old), item_chunks(new)
        was_at, now_at = ([0, *accumulate(chunk.size for chunk in side)] for side in (was, now))
        by_index = length_of(old) == length_of(new)
        marks = [
            [(chunk.id or object(), by_index and at) for chunk, at in zip(side, starts, strict=False)]
            for side, starts in ((was, was_at), (now, now_at))
        ]
        for same, olds, news in _align(*marks):
            if same and self._skip(True, True):
                continue
            start = was_at[olds.start], now_at[news.start]
            before, after = read_chunks(was[olds.start : olds.stop]), read_chunks(now[news.start : news.stop])
            if same or by_index:
                yield from _items(path, zip(range(start[1], now_at[news.stop]), before, after, strict=True))
            else:
                yield from _shifted(path, list(before), list(after), *start, self._tokens())


def _items(path: Path, triples: Iterable[tuple[Any, Any, Any]]) -> _Steps:
    for key, old, new in triples:
        # Most items are equal scalars. A zero has a sign that `==` does not see.
        if not (type(old) is type(new) and (type(old) in (str, int) or (type(old) is float and old)) and old == new):
            yield _Pair((*path, key if type(key) in (str, int) else rebuilt(key)), old, new)


def _shifted(path: Path, old: list[Any], new: list[Any], old_start: int, new_start: int, tokens: list[Token]) -> _Steps:
    """A removed item has its old index, and any other its new one."""
    for _, olds, news in _align(list(map(tokens[0], old)), list(map(tokens[1], new))):
        for was, now in zip_longest(olds, news):
            if now is None:
                yield _removed((*path, old_start + was), old[was])
            elif was is None:
                yield _added((*path, new_start + now), new[now])
            else:
                yield from _items(path, [(new_start + now, old[was], new[now])])


def _align(old: Sequence[Hashable], new: Sequence[Hashable]) -> Iterator[tuple[bool, range, range]]:
    """Stretches that cover both sequences, and whether the two sides of each are equal."""
    most = min(len(old), len(new))
    head = next((n for n in range(most) if old[n] != new[n]), most)
    tail = next((n for n in range(most - head) if old[-1 - n] != new[-1 - n]), most - head)
    olds, news = range(head, len(old) - tail), range(head, len(new) - tail)
    was, now = old[head : olds.stop], new[head : news.stop]
    if head:
        yield True, range(head), range(head)
    counts = Counter(now)
    if sum(map(counts.__getitem__, was)) > _MOST_EQUAL_PAIRS or len(was) * len(now) > _MOST_PAIRS:
        yield False, olds, news
    else:
        for tag, a, b, c, d in SequenceMatcher(None, was, now, autojunk=False).get_opcodes():
            yield tag == "equal", range(head + a, head + b), range(head + c, head + d)
    if tail:
        yield True, range(olds.stop, len(old)), range(news.stop, len(new))


def _page_entries(page: tuple[Chunk, Chunk] | None, common: set[bytes]) -> Iterable[tuple[Any, Any]]:
    """A page of keys that both sides have stands for all of its keys, in the order as well."""
    if page is None:
        return ()
    keys, items = page
    return [page] if keys.id in common else zip(keys.read(), items.read(), strict=True)


def _enter(known: _Entries, entries: Iterable[tuple[Any, Any]], token_of: Token) -> _Entries:
    """Add the entries by token, and return just them. Keys that look alike, as two NaNs do, go by their order."""
    added: _Entries = {}
    latest: dict[Hashable, int] = {}
    for entry in entries:
        mark = first = entry[0].id if isinstance(entry[0], Chunk) else token_of(entry[0])
        while mark in known:
            latest[first] = latest.get(first, 0) + 1
            mark = latest[first], first
        known[mark] = added[mark] = entry
    return added


def _cells(path: Path, old: StoredArray, new: StoredArray) -> _Steps:
    count, first, largest = 0, None, None
    width = old.dtype.itemsize
    word = f"u{width}" if width in (1, 2, 4, 8) else f"V{width}"
    for start, stop in old.unlike(new):
        was, now = old.cells(start, stop), new.cells(start, stop)
        places = np.flatnonzero(was.view(word) != now.view(word))
        if len(places):
            count += len(places)
            first = first or (start + int(places[0]), str(was[places[0]])[:60], str(now[places[0]])[:60])
            if (change := _largest_change(was[places], now[places])) is not None:
                largest = max(largest or 0.0, change)
    if first:
        index = np.unravel_index(first[0], old.shape, "F" if old.fortran else "C")
        yield Difference(path, "cells", first[1], first[2], count, old.size, tuple(map(int, index)), largest)


def _largest_change(was: Array, now: Array) -> float | None:
    if was.dtype.kind in "iu":  # Unsigned arithmetic gives the exact distance, even between the extremes.
        return float((np.maximum(was, now).astype(np.uint64) - np.minimum(was, now).astype(np.uint64)).max())
    if was.dtype.kind not in "fc":
        return None
    with np.errstate(all="ignore"):
        largest = float(np.fmax.reduce(np.abs(now.astype(np.result_type(now, np.float64)) - was)))
    return None if np.isnan(largest) else largest


def _changed(path: Path, old: Any, new: Any) -> Difference:
    if isinstance(old, float) and repr(old) == repr(new):
        before, after = (f"nan (0x{np.float64(one).view(np.uint64):016x})" for one in (old, new))
        return Difference(path, "changed", before, after)
    if type(old) is type(new) and isinstance(old, str | bytes):
        skip = next(
            (n for n, (was, now) in enumerate(zip(old, new, strict=False)) if was != now), min(len(old), len(new))
        )
        if skip > _CONTEXT * 2:
            before, after = (f"...{describe(side[skip - _CONTEXT :])}" for side in (old, new))
            return Difference(path, "changed", before, after)
    return Difference(path, "changed", describe(old, 100), describe(new, 100))


def _added(path: Path, value: Any) -> Difference:
    return Difference(path, "added", None, describe(value))


def _removed(path: Path, value: Any) -> Difference:
    return Difference(path, "removed", describe(value), None)
