"""States whose parts repeat each other at different ages, so that a save meets pages that are stored already.

Every array, and every town, follows from a tick alone. Runs that reach one tick by different strides therefore hold the
same pages, as deltas on different bases.
"""

from collections.abc import Callable
from functools import cache
from random import Random
from typing import Any, NamedTuple, Self

import numpy as np

from pagestore.trees import arrays
from tools.stress.graphs import town_at

Parts = dict[str, Any]
ArrayAt = Callable[[int], Any]  # an array, or a town

_TICKS_PER_PAGE = 13
_PERIOD = 24 * _TICKS_PER_PAGE  # Above 256, so that the longest skip back is reached before the states come round.


@cache
def noise(seed: int, size: int) -> np.ndarray:
    return np.random.default_rng(seed).random(size)


def _field(tick: int) -> np.ndarray:
    """A few numbers change with each tick, which calls for patches."""
    field, changed = noise(5, 4200).copy(), tick % _PERIOD
    field[:changed] += 1
    field[2048 : 2048 + changed] += 1
    return field


def _queue(tick: int) -> np.ndarray:
    """Rows leave at the front and join at the back, which calls for deltas on two bases."""
    page = arrays.PAGE_BYTES // 8
    shift = page // _TICKS_PER_PAGE
    return noise(6, shift * _PERIOD).take(np.arange(page * 15 // 4) + tick % _PERIOD * shift, mode="wrap")


def tide(time: int) -> np.ndarray:
    """Every number changes, smoothly in time and in space. Its first row has special values, and tells the time."""
    place = np.arange(max(arrays.PAGE_BYTES // 8 * 5 // 4 // 60, 70) * 60).reshape(-1, 60) / 900
    tide = (place - 2) / (1 + (place - time % 50 / 100) ** 2) + noise(5, place.size).reshape(place.shape) * 1e-7
    tide[0, :5] = time, np.nan, -np.inf, -0.0, 5e-324
    return tide


def _time_levels(at: ArrayAt, step: int) -> Parts:
    return {"older": at(step - 2), "old": at(step - 1), "now": at(step)}


def _last_frames(at: ArrayAt, step: int) -> Parts:
    return {"frames": [at(earlier) for earlier in range(max(step - 3, 0), step)], "now": at(step)}


def _ring_buffer(at: ArrayAt, step: int) -> Parts:
    return {"ring": [at(step - 1 - (step - 1 - slot) % 3) for slot in range(3)], "now": at(step)}


def _best_so_far(at: ArrayAt, step: int) -> Parts:
    return {"best": at(step // 3 * 3 - 1), "now": at(step)}


def _snapshot(at: ArrayAt, step: int) -> Parts:
    return {"snapshot": at(step // 16 * 16 + 4) if step % 16 >= 5 else None, "now": at(step)}


def _swapped_buffers(at: ArrayAt, step: int) -> Parts:
    return {"even": at(step - step % 2), "odd": at(step - 1 + step % 2)}


def _periodic_orbit(at: ArrayAt, step: int) -> Parts:
    return {"behind": at((step - 3) % 11), "now": at(step % 11)}


def _alone(at: ArrayAt, step: int) -> Parts:
    return {"now": at(step)}


_ARRAYS = {"field": _field, "queue": _queue, "tide": tide, "town": town_at}
_PATTERNS = {
    "time levels": _time_levels,
    "last frames": _last_frames,
    "ring buffer": _ring_buffer,
    "best so far": _best_so_far,
    "snapshot": _snapshot,
    "swapped buffers": _swapped_buffers,
    "periodic orbit": _periodic_orbit,
    "alone": _alone,
}


class Course(NamedTuple):
    """The way that a run takes through the ticks, and the copies that it keeps on the way."""

    pattern: str
    array: str
    keys_reversed: bool = False
    start: int = 0
    stride: int = 1

    @classmethod
    def chosen(cls, chance: Random) -> Self:
        return cls(*chance.choice(KINDS)[:3], start=chance.randrange(12), stride=chance.choice([1, 1, 2, 3]))

    def tick(self, step: int) -> int:
        return self.start + step * self.stride

    def parts(self, step: int) -> Parts:
        parts = _PATTERNS[self.pattern](lambda at: _ARRAYS[self.array](self.tick(at)), step)
        return dict(reversed(parts.items())) if self.keys_reversed else parts


KINDS = [Course(pattern, array, order) for pattern in _PATTERNS for array in _ARRAYS for order in (False, True)]
