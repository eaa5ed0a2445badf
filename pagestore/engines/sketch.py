"""Sketches: a few bytes that depend on a sample of a state, and take microseconds to compute whatever its size.

The sample has only what a save and a load keep exactly. It moves with the step, so that a lasting difference is soon
met. Sketches are stored, and their first byte says whether the sample was the whole state. A change to what goes into a
sketch needs other first bytes, or replays of old runs would seem to diverge.
"""

import marshal
from collections import Counter, OrderedDict, defaultdict, deque
from collections.abc import Iterable
from contextlib import suppress
from enum import Enum
from itertools import chain, islice
from typing import Any

import numpy as np
from blake3 import blake3

from pagestore.errors import PagestoreError
from pagestore.surroundings import generators
from pagestore.values.classifier import Classifier
from pagestore.values.handler import RefusedError

_OF_A_PART, _OF_THE_WHOLE = b"p", b"w"
# The most that is sampled: values in all, items of a collection, cells of an array, and characters of a text.
_VALUES, _ITEMS, _CELLS, _CHARACTERS = 128, 32, 512, 1024
_NUMBERS = frozenset({type(None), bool, int, float, complex})
_MAPPINGS = frozenset({dict, defaultdict, OrderedDict, Counter})
_MARSHAL_VERSION = 2  # the last that does not record which objects are the same


def covers_the_state(sketch: bytes) -> bool:
    return sketch.startswith(_OF_THE_WHOLE)


def sketches_differ(one: bytes, other: bytes) -> bool:
    return bool(one and other) and one != other


class Sketcher:
    """Computes sketches. It remembers how to open each class, so one should serve many steps."""

    def __init__(self) -> None:
        self._table = Classifier()
        self._is_whole = True

    def sketch(self, state: Any, step: int) -> bytes:
        self._is_whole = True
        seen: list[Any] = []
        waiting = [state]
        for value in waiting:  # It grows as the loop goes, level by level.
            if type(value) in _NUMBERS or (type(value) is str and len(value) <= _CHARACTERS):
                seen.append(value)
            elif len(waiting) < _VALUES:
                summary, parts = self._opened(value, step)
                seen.append(summary)
                waiting += parts
            else:
                self._is_whole = False
        digest = blake3(marshal.dumps(seen, _MARSHAL_VERSION)).digest(8)
        return (_OF_THE_WHOLE if self._is_whole else _OF_A_PART) + digest

    def _opened(self, value: Any, step: int) -> tuple[Any, Iterable[Any]]:
        """What `marshal` can take of a value, and the parts to look at next."""
        cls = type(value)
        if cls in _MAPPINGS:
            return (cls.__name__, len(value)), chain.from_iterable(self._ends(value.items()))
        if cls is list or cls is tuple:
            return (cls.__name__, len(value)), self._spread(value, step, _ITEMS)
        if cls is deque:
            return (cls.__name__, len(value)), self._ends(value)
        if cls is str or cls is bytes:
            return (len(value), self._spread(value, step, _CHARACTERS)), ()
        if (cls is np.ndarray or isinstance(value, np.number | np.bool_)) and _has_no_padding(value.dtype):
            cells = value if value.size <= _CELLS else self._spread(value.flat, step, _CELLS)
            return (value.dtype.str, value.shape, cells.tobytes()), ()
        if cls in (set, frozenset) and len(value) <= _ITEMS and {int, str}.issuperset(map(type, value)):
            return (cls.__name__, len(value)), sorted(value, key=repr)
        if isinstance(value, Enum):
            return value.name, ()
        with suppress(PagestoreError, RefusedError):
            handler = self._table.for_class(cls)
            if handler.is_attributes and handler.repeatable:
                attributes = handler.to_state(value)
                return cls.__name__, chain.from_iterable(self._ends(attributes.items()))
            if generators.is_generator(value) and handler.name.startswith(("python.", "numpy.")):
                if value in generators.process_wide().values():
                    return "the process's", ()
                self._is_whole &= cls.__module__.startswith(("random", "numpy."))
                return generators.checksum(generators.read(value)), ()
        self._is_whole = False
        return None, ()

    def _spread(self, items: Any, step: int, most: int) -> Any:
        """About `most` evenly spaced items, at an offset that changes with the step."""
        if len(items) <= most:
            return items
        self._is_whole = False
        stride = -(-len(items) // most)
        return items[len(items) - 1 - step % stride :: -stride]

    def _ends(self, items: Any) -> Any:
        """The first and the last few items of a collection that cannot be indexed quickly."""
        if len(items) <= _ITEMS:
            return items
        self._is_whole = False
        return chain(islice(items, _ITEMS // 4), islice(reversed(items), _ITEMS // 4))


def _has_no_padding(dtype: np.dtype[Any]) -> bool:
    return dtype.kind in "biufc" and dtype.char not in "gG"
