"""Finds where two stored values differ, reading only the pages that they do not have in common."""

from collections import deque
from collections.abc import Callable, Hashable, Iterable, Iterator
from dataclasses import replace
from functools import partial
from itertools import accumulate, count, islice, repeat, zip_longest
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from pagestore.errors import NotFoundError
from pagestore.inspect.array_diff import changed_cells
from pagestore.inspect.difference import Difference
from pagestore.inspect.matching import align, entries_that_may_differ, token
from pagestore.inspect.summary import array_title, describe, is_atom, is_code, kind_of, part_at
from pagestore.values.handlers import TABLE_LIKE, TENSOR_STEPS
from pagestore.values.nodes import LONG_ITEMS
from pagestore.values.paths import ATTRIBUTES, Described, Path, show_path
from pagestore.values.read.grids import Cells
from pagestore.values.read.lazy_tree import (
    Apart,
    Boxed,
    Chunk,
    Collection,
    Reference,
    StoredArray,
    StoredValue,
    read_chunks,
    resolve,
    step_for,
)
from pagestore.values.read.source import decoding

_CONTEXT = 16  # characters shown before the first that differs
_MOST_STEPS = 10_000
_ABSENT = object()


class Pair(NamedTuple):
    """The nodes at one path in the two states, which are yet to be compared."""

    path: Path
    old: Any
    new: Any


class _Meeting(NamedTuple):
    """Where a shared object was first met, and opposite which."""

    partner: int | None
    path: Path
    turn: int


Token: TypeAlias = Callable[[Any], Hashable]
_Entry: TypeAlias = tuple[Any, Any, int]
"""A key, its item and its position; or a whole page of each."""
_Entries: TypeAlias = dict[Hashable, _Entry]
Steps: TypeAlias = Iterator[Difference | Pair]


def differences(old: Any, new: Any, path: Path, limit: int | None, comparison: "Comparison") -> list[Difference]:
    """The first `limit` differences under `path` of two lazy trees.

    A shared object comes once, by its shortest path.
    """
    with decoding():
        start = Pair(path, *(_part_or_absent(side, path) for side in (old, new)))
        if start.old is _ABSENT and start.new is _ABSENT:
            part_at(new, path)
        return list(islice(comparison.run(start), limit))


def _part_or_absent(side: Any, path: Path) -> Any:
    try:
        return part_at(side, path)
    except NotFoundError:
        return _ABSENT


class Comparison:
    """One walk over two lazy trees side by side."""

    def __init__(self) -> None:
        self._compared: set[tuple[int, int]] = set()
        self._partners: tuple[dict[int, _Meeting], ...] = {}, {}
        self._waiting: deque[Pair] = deque()  # of references
        self._waiting_and_equal: deque[Pair] = deque()
        self._waiting_without_path: deque[Pair] = deque()
        self._may_differ: Any = _ABSENT  # as `entries_that_may_differ` gives it, once a reference has been met
        self._unvisited: set[int] = set()  # of those
        self._owner: Path | None = None  # the path of the value being compared, if no path leads into it

    def run(self, start: Pair) -> Iterator[Difference]:
        """All differences under a pair.

        Entries wait their turn, nearest first, so paths are short and nothing recurses.
        """
        yield from self._walk(start)
        # Entries that are surely equal are walked only to find a path to one that may not be.
        while queue := self._waiting or (self._unvisited and self._waiting_and_equal) or self._waiting_without_path:
            path, old, new = queue.popleft()
            if queue is not self._waiting_without_path:
                yield from self._walk(Pair(path, old.target, new.target))
            elif self._is_first_time(old, new):
                yield from self._whole(path, old.target, new.target)

    def _is_surely_equal(self, old: Reference, new: Reference) -> bool:
        if self._may_differ is _ABSENT:
            self._may_differ = entries_that_may_differ(old.column.source.root, new.column.source.root)
            self._unvisited = set(self._may_differ or ())
        self._unvisited.discard(new.entry)
        return self._may_differ is not None and old.entry == new.entry and new.entry not in self._may_differ

    def _is_first_time(self, old: Reference, new: Reference) -> bool:
        known = len(self._compared)
        self._compared.add((old.entry, new.entry))
        return len(self._compared) > known

    def _walk(self, start: Pair) -> Iterator[Difference]:
        stack = [self.values(*start)]
        while stack:
            step = next(stack[-1], None)
            if step is None:
                stack.pop()
            elif isinstance(step, Difference):
                yield step
            else:
                stack.append(self.values(*step))

    def _whole(self, path: Path, old: Any, new: Any, owners: tuple[Boxed, Boxed] | None = None) -> list[Difference]:
        """Compares parts that have no path of their own, and reports what it finds at their owner's."""
        outer, self._owner = self._owner, path if self._owner is None else self._owner
        found = [replace(difference, path=path) for difference in self._walk(Pair(path, old, new))]
        self._owner = outer
        return [_changed(path, *owners)] if found and owners and is_atom(owners[0]) else found

    def _tokens(self) -> list[Token]:
        """A `token` function for each side. Entries' numbers shift, so one goes by its partner, or by its content."""
        turns = [len(partners) for partners in self._partners]  # Later pairings must not rename it midway.

        def name(side: int, shared: Reference) -> Hashable:
            met = self._partners[side].get(shared.entry)
            partner = met.partner if met and met.turn < turns[side] else None
            if partner is not None and self._partners[1 - side][partner].partner == shared.entry:
                return "paired", shared.entry if side else partner
            return token(resolve(shared))

        return [partial(token, shared=partial(name, side)) for side in (0, 1)]

    def values(self, path: Path, old: Any, new: Any) -> Steps:
        """The differences between two nodes themselves, and the pairs of their parts that are yet to be compared."""
        if old is _ABSENT or new is _ABSENT:
            yield _added(path, new) if old is _ABSENT else _removed(path, old)
            return
        if isinstance(old, Apart) and isinstance(new, Apart) and old.page == new.page:
            return
        old, new = (side.read() if isinstance(side, Apart) else side for side in (old, new))
        if isinstance(old, Reference) or isinstance(new, Reference):
            yield from self._sharing(path, old, new)
            if isinstance(old, Reference) and isinstance(new, Reference):
                if not self._are_partners(old, new):
                    return
                if self._owner is not None:
                    self._waiting_without_path.append(Pair(self._owner, old, new))
                elif self._is_first_time(old, new):
                    if self._is_surely_equal(old, new):
                        self._waiting_and_equal.append(Pair(path, old, new))
                    elif isinstance(old.target, StoredArray):
                        yield Pair(path, old.target, new.target)
                    else:
                        self._waiting.append(Pair(path, old, new))
                return
            if len(path) > _MOST_STEPS:  # Only a malformed store has a cycle that is not all references.
                raise RecursionError
            old, new = resolve(old), resolve(new)
        if kind_of(old) != kind_of(new):
            yield Difference(path, "type", describe(old), describe(new))
        elif isinstance(old, Boxed) and isinstance(new, Boxed):
            yield from self._boxed(path, old, new)
        elif isinstance(old, StoredArray) and isinstance(new, StoredArray):
            yield from self._arrays(path, old, new)
        elif isinstance(old, Collection):
            compare = {dict: self._dicts, set: self._sets, frozenset: self._sets}.get(old.cls, self._lists)
            yield from compare(path, old, new)
        elif token(old) != token(new):
            yield _changed(path, old, new)

    def _are_partners(self, old: Reference, new: Reference) -> bool:
        """Whether either entry was first met opposite the other. Comparing any others could pair all with all."""
        return self._partners[0][old.entry].partner == new.entry or self._partners[1][new.entry].partner == old.entry

    def _sharing(self, path: Path, old: Any, new: Any) -> Steps:
        """Pair up entries, and report a place that holds a shared object on one side but not on the other."""
        entries = [side.entry if isinstance(side, Reference) else None for side in (old, new)]
        sides = []
        for partners, entry, partner in zip(self._partners, entries, reversed(entries), strict=True):
            met = None if entry is None else partners.setdefault(entry, _Meeting(partner, path, len(partners)))
            apart = met and met.path != path and (partner is None or met.partner != partner)
            sides.append(f"the same object as {show_path(met.path)}" if met and apart else "a separate object")
        if sides[0] != sides[1]:
            yield Difference(path, "sharing", sides[0], sides[1])

    def _boxed(self, path: Path, old: Boxed, new: Boxed) -> Steps:
        if old.kind != new.kind and {old.kind, new.kind} != {"object", "dataclass"}:
            yield Difference(path, "type", describe(old), describe(new))
        elif old.kind == "namedtuple" and old.fields == new.fields:
            fields = (read_chunks(resolve(side.state).item_chunks()) for side in (old, new))
            yield from _items(path, zip(old.fields, *fields, strict=True))
        elif old.kind in ("object", "dataclass"):
            yield Pair(path, old.state, new.state)
        elif old.name in ("torch.Tensor", "torch.Parameter"):
            parts = zip(*(read_chunks(resolve(side.state).item_chunks()) for side in (old, new)), strict=True)
            for step, (was, now) in zip(TENSOR_STEPS, parts, strict=False):
                yield from [Pair((*path, step), was, now)] if step else self._whole(path, was, now)
        elif not is_code(old):
            shown = set() if is_atom(old) else old.contents().keys() & new.contents().keys()
            yield from self._states(Pair(path, old.state, new.state), (), shown, (old, new))

    def _states(self, pair: Pair, place: Path, shown: set[Path], owners: tuple[Boxed, Boxed]) -> Steps:
        """Compare two states from `place` down. A difference outside the `shown` places is reported at the owner."""
        path, old, new = pair.path, resolve(pair.old), resolve(pair.new)
        if place in shown:
            is_hidden = any(owner.hides_attributes_at(place) for owner in owners)
            yield pair._replace(path=(*path, ATTRIBUTES)) if is_hidden else pair
        elif any(each[: len(place)] == place for each in shown) and _keys(old) == _keys(new):
            for (key, was), (_, now) in zip(old.items(), new.items(), strict=True):
                yield from self._states(Pair(path, was, now), (*place, key), shown, owners)
        elif found := self._whole(*pair, owners):
            # A deque's maxlen, or a defaultdict's factory.
            is_setting = bool(shown) and owners[0].kind == "converted" and owners[0].name not in TABLE_LIKE
            was, now = (
                f"{kind_of(owner)} with {describe(side)}" for owner, side in zip(owners, (old, new), strict=True)
            )
            yield from [Difference(path, "type", was, now)] if is_setting else found

    def _arrays(self, path: Path, old: StoredArray, new: StoredArray) -> Steps:
        titles, was, now = (array_title(old), array_title(new)), old.cells, new.cells
        if titles[0] != titles[1] or was.dtype != now.dtype or old.axes != new.axes:
            yield Difference(path, "type" if was.shape == now.shape else "shape", *titles)
        # The objects in a view are compared where its host is.
        if was.shape != now.shape or was.dtype != now.dtype or was.dtype.hasobject:
            return
        if old.view and new.view and old.view[1:] == new.view[1:]:
            hosts = old.view[0], new.view[0]
            if (hosts[0].entry, hosts[1].entry) in self._compared or not any(Comparison().run(Pair(path, *hosts))):
                return
        if old.read or new.read:
            was, now = Cells.of(old.array()), Cells.of(new.array())
        yield from changed_cells(path, was, now)

    def _dicts(self, path: Path, old: Collection, new: Collection) -> Steps:
        sides = [list(zip(side.key_chunks(), side.item_chunks(), strict=True)) for side in (old, new)]
        if old.length == new.length <= LONG_ITEMS:  # Most dicts are records with the same few keys.
            keys, other_keys = (side[0][0].read() for side in sides)
            if set(map(type, keys + other_keys)) <= {str, int} and keys == other_keys:
                yield from _items(path, zip(keys, *(side[0][1].read() for side in sides), strict=True))
                return
        common = {keys.id for keys, _ in sides[0] if keys.id} & {keys.id for keys, _ in sides[1]}
        tokens = self._tokens()
        was: _Entries = {}
        now: _Entries = {}
        waiting: _Entries = {}  # of `was`, not compared yet
        # Keys are compared as soon as both sides have shown them, so a caller that has enough reads no further.
        # That a key is gone, new or out of order can be told only after the last page.
        for number, pages in enumerate(zip_longest(*(_pages(side, common) for side in sides), fillvalue=()), 1):
            olds, news = map(_enter, (was, now), pages, tokens)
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
        added = {step_for(new[0], new[2]): new for entry, new in now.items() if entry not in was}
        for entry, (key, item, position) in waiting.items():
            if entry in now:
                yield from self._entries(path, waiting[entry], now[entry])
            elif _is_same_object(step := step_for(key, position), key, added.get(step)):
                yield from self._entries(path, waiting[entry], added.pop(step))
            else:
                yield _removed((*path, step), item)
        yield from (_added((*path, step), item) for step, (_, item, _) in added.items())

    def _entries(self, path: Path, old: _Entry, new: _Entry) -> Steps:
        key, item, position = new
        if not isinstance(key, Chunk):
            if isinstance(key, StoredValue):  # A key may be an object with contents of its own, which have no path.
                yield from self._whole(path, old[0], key)
            yield from _items(path, [(key, old[1], item)], position)
        elif item.id is None or item.id != old[1].id:
            yield from _items(path, zip(key.read(), old[1].read(), item.read(), strict=True), position)

    def _sets(self, path: Path, old: Collection, new: Collection) -> Steps:
        sides = old.item_chunks(), new.item_chunks()
        common = {chunk.id for chunk in sides[0] if chunk.id} & {chunk.id for chunk in sides[1]}
        members = (read_chunks([chunk for chunk in side if chunk.id not in common]) for side in sides)
        was, now = map(_enter, ({}, {}), (zip(side, repeat(None), repeat(0)) for side in members), self._tokens())
        for entry, (member, _, _) in was.items():
            if entry not in now:
                yield _removed(path, member)
            elif isinstance(member, StoredValue):
                yield from self._whole(path, member, now[entry][0])
        yield from (_added(path, member) for entry, (member, _, _) in now.items() if entry not in was)

    def _lists(self, path: Path, old: Collection, new: Collection) -> Steps:
        """Items are paired by index if the lengths are equal. Otherwise what was inserted and deleted is found."""
        was, now = old.item_chunks(), new.item_chunks()
        if old.length == new.length <= LONG_ITEMS:
            yield from _items(path, zip(range(old.length), read_chunks(was), read_chunks(now), strict=True))
            return
        was_at, now_at = ([0, *accumulate(chunk.size for chunk in side)] for side in (was, now))
        by_index = old.length == new.length
        marks = [
            [(chunk.id or object(), by_index and at) for chunk, at in zip(side, starts, strict=False)]
            for side, starts in ((was, was_at), (now, now_at))
        ]
        for same, olds, news in align(*marks):
            if same:
                continue
            start = was_at[olds.start], now_at[news.start]
            before, after = read_chunks(was[olds.start : olds.stop]), read_chunks(now[news.start : news.stop])
            if by_index:
                yield from _items(path, zip(range(start[1], now_at[news.stop]), before, after, strict=True))
            else:
                yield from _shifted(path, list(before), list(after), *start, self._tokens())


def _items(path: Path, triples: Iterable[tuple[Any, Any, Any]], first: int = 0) -> Steps:
    """A pair for each (key, old item, new item), except those that are plainly equal."""
    for position, (key, old, new) in enumerate(triples, first):
        # Most items are equal scalars. A zero has a sign that `==` does not see.
        if not (type(old) is type(new) and (type(old) in (str, int) or (type(old) is float and old)) and old == new):
            yield Pair((*path, step_for(key, position)), old, new)


def _shifted(path: Path, old: list[Any], new: list[Any], old_start: int, new_start: int, tokens: list[Token]) -> Steps:
    """Compare items between which some were inserted or deleted. A removed one has its old index, others their new."""
    for _, olds, news in align(list(map(tokens[0], old)), list(map(tokens[1], new))):
        for was, now in zip_longest(olds, news):
            if now is None:
                yield _removed((*path, old_start + was), old[was])
            elif was is None:
                yield _added((*path, new_start + now), new[now])
            else:
                yield from _items(path, [(new_start + now, old[was], new[now])])


def _is_same_object(step: Any, key: Any, other: _Entry | None) -> bool:
    """Whether a removed key and an added one are one object that changed: unshared, and in the same position."""
    is_unshared = other is not None and not isinstance(key, Reference) and not isinstance(other[0], Reference)
    return is_unshared and type(step) is Described and step.position is not None


def _keys(collection: Collection) -> list[Hashable]:
    return [token(key) for key, _ in collection.items()]


def _pages(pages: list[tuple[Chunk, Chunk]], common: set[bytes]) -> Iterator[Iterable[_Entry]]:
    """The entries of a dict, page by page. A page of keys that both sides have is one entry, and is not read."""
    first = 0
    for keys, items in pages:
        yield (
            [(keys, items, first)] if keys.id in common else zip(keys.read(), items.read(), count(first), strict=False)
        )
        first += keys.size


def _enter(known: _Entries, entries: Iterable[_Entry], token_of: Token) -> _Entries:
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
