"""The addresses, types and lengths of many objects at once, as NumPy arrays.

A list is an array of pointers, and each object starts with a header that holds its type. Reading those directly is
about ten times as fast as `map(id, ...)` or `map(type, ...)`, which is what lets a save look at every object in less
time than pickle takes. Nothing is ever written. An interpreter that fails the self-test gets the same answers from
`map`. Pass only lists that no other thread changes.
"""

import sys
from itertools import count, repeat
from types import SimpleNamespace
from typing import Any

import numpy as np

from pagestore.trees.blobs import MIXER
from pagestore.trees.drafts import Array

FEW = 96
"""With fewer values than this, NumPy's fixed costs outweigh its speed."""

_WORD = 8
_COUNT_WORD, _TYPE_WORD, _LENGTH_WORD, _ITEMS_WORD = 0, 1, 2, 3
_KEYS_WORD, _VALUES_WORD = 4, 5  # of a dict
_WORTH_A_TABLE, _FEW_PROBES, _WORTH_BORROWING = 1024, 48, 512


class _Portable:
    """Answers with Python's own functions, on any interpreter."""

    def addresses(self, values: list[Any], start: int = 0, stop: int | None = None) -> Array:
        """The `id` of each value from `start` to `stop`."""
        return np.fromiter(map(id, values[start:stop]), np.int64)

    def type_addresses(self, values: list[Any]) -> Array:
        """The `id` of each value's type."""
        return np.fromiter(map(id, map(type, values)), np.int64, len(values))

    def lengths(self, values: list[Any]) -> Array:
        """For values that are exactly of the types str, bytes, list, tuple or dict."""
        return np.fromiter(map(len, values), np.int64, len(values))

    def reference_counts(self, values: list[Any]) -> Array:
        """How many references there are to each value, the list's own included."""
        return np.fromiter(map(sys.getrefcount, values), np.int64, len(values)) - 1

    def take(self, values: list[Any], positions: Array) -> list[Any]:
        """The values at these positions."""
        return list(map(values.__getitem__, positions.tolist()))

    def key_tables(self, dicts: list[Any]) -> Array | None:
        """For each exact dict, the address of the keys that it shares with others, or 0. None if that is not known."""
        return None


class _Direct(_Portable):
    """Answers by reading CPython's memory. Its arrays span all of that, so they are hidden here from debuggers."""

    def __init__(self) -> None:
        # An array cannot start at address 0, so index n is the word at address 8 * (n + 1).
        layout = {"version": 3, "shape": (1 << 54,), "data": (_WORD, True)}
        self._words: Array = np.asarray(SimpleNamespace(__array_interface__=layout | {"typestr": "=i8"}))
        self._objects = np.asarray(SimpleNamespace(__array_interface__=layout | {"typestr": "|O"}))
        self.reads_dicts = dict.__basicsize__ == 6 * _WORD

    def addresses(self, values: list[Any], start: int = 0, stop: int | None = None) -> Array:
        return self._words[self._items(values)][start:stop].copy()

    def type_addresses(self, values: list[Any]) -> Array:
        return self._header(values, _TYPE_WORD)

    def lengths(self, values: list[Any]) -> Array:
        return self._header(values, _LENGTH_WORD)

    def reference_counts(self, values: list[Any]) -> Array:
        return self._header(values, _COUNT_WORD)

    def take(self, values: list[Any], positions: Array) -> list[Any]:
        if len(positions) < _WORTH_BORROWING:
            objects = self._objects[self._items(values)][positions]
        else:  # An array of objects would visit each object twice more, to count its own references up and down.
            picked = self._words[self._items(values)].take(positions)
            start = picked.__array_interface__["data"][0] // _WORD - 1
            objects = self._objects[start : start + len(picked)]
        taken: list[Any] = objects.tolist()
        return taken

    def key_tables(self, dicts: list[Any]) -> Array | None:
        if not self.reads_dicts:
            return None
        tables: Array = self._header(dicts, _KEYS_WORD) * (self._header(dicts, _VALUES_WORD) != 0)
        return tables

    def _header(self, values: list[Any], word: int) -> Array:
        """One word of each value's header."""
        positions = self._words[self._items(values)] >> 3
        if word != 1:
            positions += word - 1
        words: Array = self._words.take(positions)
        return words

    def _items(self, values: list[Any]) -> slice:
        """Where in `_words` a list keeps the pointers to its items."""
        if type(values) is not list:
            raise TypeError(f"expected a list, not a {type(values).__name__}")
        start = self._words.item(id(values) // _WORD + _ITEMS_WORD - 1) // _WORD - 1
        return slice(start, start + len(values))


def _quickest() -> _Portable:
    """`_Direct` if it passes a self-test. The sizes are checked first, so that the test follows no wrong pointer."""
    portable = _Portable()
    if sys.implementation.name != "cpython" or (object.__basicsize__, list.__basicsize__) != (2 * _WORD, 5 * _WORD):
        return portable
    direct, sample = _Direct(), ["text", "ü∑", b"bytes", [1], (1, 2, 3), {1: 2, 3: 4}, {}]
    readers = "addresses", "type_addresses", "lengths"
    agree = all(np.array_equal(getattr(direct, name)(sample), getattr(portable, name)(sample)) for name in readers)
    counts = [reader.reference_counts([sample[-1], []]).tolist() for reader in (direct, portable)]
    if not agree or counts != [[2, 1]] * 2:
        return portable
    direct.reads_dicts = _tells_shared_keys(direct)
    return direct


def _tells_shared_keys(reader: _Direct) -> bool:
    class Sample:
        def __init__(self) -> None:
            self.attribute = 1

    tables = reader.key_tables([vars(Sample()), vars(Sample()), {"attribute": 1}, {1: 2}, {}])
    return tables is not None and bool(tables[0] == tables[1] != 0) and not tables[2:].any()


_reader = _quickest()
addresses, type_addresses, lengths, take = _reader.addresses, _reader.type_addresses, _reader.lengths, _reader.take
reference_counts, key_tables = _reader.reference_counts, _reader.key_tables


def same_objects(kept: list[Any], values: list[Any], start: int = 0) -> bool:
    """Whether `values`, from `start` on, begins with the very objects of `kept`."""
    return addresses(kept).tobytes() == addresses(values, start, start + len(kept)).tobytes()


def _first_slot(address: Any, mask: int) -> Any:
    """Where an address belongs in the hash table. Objects that were made together stay close, which suits the cache.

    Objects of one size use only every few slots, so each stretch of memory is shifted into the gaps of the one before.
    """
    return (address >> 5) + (address >> 5 + mask.bit_length()) & mask


class AddressIndex:
    """Numbers objects by identity, in the order that they are added. It holds addresses, and keeps nothing alive.

    Large batches go into a hash table in NumPy arrays, and small ones into a dict. Each is far quicker at its size.
    """

    def __init__(self, expected: int = 0) -> None:
        self.size = 0
        self._expected = expected
        self._recent: dict[int, int] = {}
        self._keys = self._numbers = np.zeros(0, np.int64)

    def add(self, values: list[Any]) -> tuple[list[Any], list[int] | Array]:
        """Add the values. Returns those that are new, each once, and the numbers of those that were met before."""
        if len(values) < (_FEW_PROBES if len(self._keys) else _WORTH_A_TABLE):
            return self._add_few(values)
        wanted = addresses(values)
        self._make_room(0)
        if self.number(values[0]) < 0 and self.number(values[-1]) < 0:  # Most are new, so looking first is wasted.
            self._make_room(len(values))
            slots = self._claim(wanted)
            numbers = self._numbers[slots]
            unknown = np.flatnonzero(numbers < 0)
            slots = slots if len(unknown) == len(slots) else slots[unknown]
        else:
            numbers = self._numbers[self._slots(wanted)]
            unknown = np.flatnonzero(numbers < 0)
            self._make_room(len(unknown))
            slots = self._claim(wanted[unknown])
        # Of several writes to one slot the last stays, so going backwards leaves each object's first position.
        self._numbers[slots[::-1]] = unknown[::-1]
        is_first = self._numbers[slots] == unknown
        firsts = unknown[is_first]
        self._numbers[slots[is_first]] = np.arange(self.size, self.size + len(firsts))
        self.size += len(firsts)
        if len(firsts) == len(values):
            return values, []
        return take(values, firsts), np.concatenate((numbers[numbers >= 0], self._numbers[slots[~is_first]]))

    def number(self, value: object) -> int:
        """The value's number, or -1."""
        address = id(value)
        if (number := self._recent.get(address, -1)) >= 0 or not len(self._keys):
            return number
        mask = len(self._keys) - 1
        slot = _first_slot(address, mask)
        while self._keys.item(slot) not in (address, 0):
            slot = slot + ((address * int(MIXER) & 2**64 - 1) >> 40 | 1) & mask
        found: int = self._numbers.item(slot)
        return found

    def numbers(self, values: list[Any]) -> list[int] | Array:
        """Each value's number, or -1."""
        if not len(self._keys):
            return list(map(self._recent.get, map(id, values), repeat(-1)))
        if len(values) < _FEW_PROBES:
            return list(map(self.number, values))
        self._make_room(0)
        wanted = addresses(values)
        if wanted[0] == wanted[-1] and (wanted == wanted[0]).all():  # Every agent refers to the one model.
            return np.full(len(values), self.number(values[0]))
        numbers: Array = self._numbers[self._slots(wanted)]
        return numbers

    def _add_few(self, values: list[Any]) -> tuple[list[Any], list[int] | Array]:
        recent, numbers = self._recent, self.numbers(values)
        if min(numbers, default=0) >= 0:
            return [], numbers
        if len(values) > _FEW_PROBES and max(numbers) < 0 and len(set(map(id, values))) == len(values):
            recent.update(zip(map(id, values), count(self.size)))
            self.size += len(values)
            return values, []
        new, repeats = [], []
        for value, number in zip(values, numbers, strict=True):
            if number < 0 and (number := recent.setdefault(id(value), self.size)) == self.size:
                self.size += 1
                new.append(value)
            else:
                repeats.append(number)
        return new, repeats

    def _slots(self, wanted: Array) -> Array:
        """For each address, the slot that holds it, or the empty one where it belongs."""
        mask = len(self._keys) - 1
        slots: Array = _first_slot(wanted, mask)
        found = self._keys[slots]
        looking = np.flatnonzero((found != wanted) & (found != 0))
        while len(looking):
            sought = wanted[looking]
            steps = (sought.view(np.uint64) * MIXER >> np.uint64(40)).view(np.int64) | 1
            slots[looking] = following = slots[looking] + steps & mask
            found = self._keys[following]
            looking = looking[(found != sought) & (found != 0)]
        return slots

    def _claim(self, wanted: Array) -> Array:
        """Like `_slots`, but each address is put in its slot. Where two want the same one, the loser tries again."""
        slots = self._slots(wanted)
        self._keys[slots] = wanted
        lost = np.flatnonzero(self._keys[slots] != wanted)
        if len(lost):
            slots[lost] = self._claim(wanted[lost])
        return slots

    def _make_room(self, more: int) -> None:
        """Keep the table at most half full, and move the recent addresses into it."""
        if 2 * (self.size + more) >= len(self._keys):
            used = np.flatnonzero(self._keys)
            keys, numbers = self._keys[used], self._numbers[used]
            capacity = 1 << (3 * max(self.size + more, self._expected) + 1).bit_length()
            self._keys, self._numbers = np.zeros(capacity, np.int64), np.full(capacity, -1, np.int32)
            self._numbers[self._claim(keys)] = numbers
        if self._recent:
            self._numbers[self._claim(np.fromiter(self._recent, np.int64))] = list(self._recent.values())
            self._recent = {}
