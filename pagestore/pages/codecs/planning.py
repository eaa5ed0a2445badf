"""Chooses how to predict a page, by trying every combination of orders on a small sample of it."""

from collections.abc import Sequence
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np

from pagestore.pages.codecs.differences import Words, shift_limit, to_fixed_point, to_float_bits

MOST_ORDER = 7  # along one axis

_ORDERS_TRIED = (MOST_ORDER, 5)  # along the nearer axis and the further one
_MOST_SPOTS, _LEAST_SPOTS, _NUMBERS_PER_SPOT = 64, 16, 256
_LEAST_ROWS = 12  # An axis of which a page has fewer rows has too few neighbours.
_GOLDEN = 0.6180339887498949
# Reading a page that has bases means reading its whole chain, so they must save this share of its size.
_PRICE_OF_A_CHAIN = 0.04
# Each order takes time, so it must save this much of each number. Turning a base to fixed point takes more.
_BITS_PER_ORDER, _BITS_PER_CONVERSION = 0.25, 0.35
_FIXED_POINT_BITS = 1.0  # About what it costs that the bits which fixed point cuts off vary in number.
_SCALE_QUANTILE = 0.75


class PredictionPlan(NamedTuple):
    """How one page is predicted."""

    bases: int  # the order in time: how many earlier versions are used
    shift: int | None  # binary places in fixed point, or None to take the numbers' bits
    strides: tuple[int, int]  # how many numbers back the neighbours along two axes are
    orders: tuple[int, int]


def nearest_strides(shape: Sequence[int], numbers_per_item: int) -> tuple[int, int]:
    """The strides, in numbers, of a C-ordered array's last two long axes. A short one holds a vector's parts."""
    strides, stride = [], numbers_per_item
    for length in reversed(shape):
        if length >= _LEAST_ROWS:
            strides.append(stride)
        stride *= length
    near, far, *_ = [stride for stride in strides if stride < 1 << 32] + [0, 0]
    return near, far


def choose_plan(words: Words, earlier: Sequence[Words], strides: tuple[int, int]) -> PredictionPlan:
    """The plan that is likely to give the smallest form. `earlier` has the page's versions, newest first."""
    places = _sample_places(len(words), strides)
    sample = np.stack([version.take(places) for version in (words, *earlier)])
    spots = sample[0, 0, 0]
    options = []
    for shift in {None, _fitting_shift(spots)}:
        table, extra = sample.copy(), 0.0
        if shift is not None:
            to_fixed_point(sample, shift, table, np.empty_like(sample))
            cut_off = spots - to_float_bits(table[0, 0, 0], shift, np.empty_like(spots))
            cut_off[(sample == spots).all((0, 1, 2))] = 0  # Where a value repeats, as a fill value does, so does this.
            extra = _FIXED_POINT_BITS + float(_bits(cut_off))
        costs = _bits(_all_differences(table)) + extra
        costs[1:] *= 1 + _PRICE_OF_A_CHAIN
        costs += _edge_share(costs.shape, len(words), strides) * costs[0, 0, 0]
        costs += _price_of_time(costs.shape, is_fixed=shift is not None)
        bases, near, far = map(int, np.unravel_index(costs.argmin(), costs.shape))
        options.append((float(costs.min()), shift is not None, PredictionPlan(bases, shift, strides, (near, far))))
    return min(options)[2]


@lru_cache(64)
def _sample_places(count: int, strides: tuple[int, int]) -> np.ndarray[Any, Any]:
    """Positions by distance along each axis, and then by spot. The spots are spread so as to follow no period."""
    near, far = (
        np.arange(1 + (min(most, count // stride // 4) if stride else 0)) * stride
        for stride, most in zip(strides, _ORDERS_TRIED, strict=True)
    )
    reach = near[-1] + far[-1]
    spots = min(max(count // _NUMBERS_PER_SPOT, _LEAST_SPOTS), _MOST_SPOTS)
    starts = reach + (np.arange(1, spots + 1) * _GOLDEN % 1 * (count - reach)).astype(np.intp)
    places: np.ndarray[Any, Any] = np.sort(starts) - near[:, None, None] - far[:, None]
    return places


def _fitting_shift(words: Words) -> int | None:
    """The shift that makes the larger floats whole numbers, or None if these are hardly floats."""
    width = words.itemsize
    if width < 4:
        return None
    info = np.finfo(f"f{width}")
    exponents = np.sort(words << 1 >> info.nmant + 1)
    exponents = exponents[(exponents > 0) & (exponents < 2 * info.maxexp - 1)]
    if not len(exponents):
        return None
    shift = info.nmant + info.maxexp - 1 - int(exponents[int(len(exponents) * _SCALE_QUANTILE)])
    return shift if abs(shift) <= shift_limit(width) else None


def _all_differences(table: Words) -> Words:
    """Turn the sample, in place, so that `[a, b, c]` has the differences of those orders in time and space."""
    for axis in range(3):
        along = table.swapaxes(0, axis)
        for order in range(1, len(along)):
            along[order:] = along[order - 1 : -1] - along[order:]
    return table


def _bits(differences: Words) -> np.ndarray[Any, Any]:
    """About how many bits each takes, on average over the last axis."""
    with np.errstate(all="ignore"):
        sizes = np.abs(differences.view(f"<i{differences.itemsize}").astype(np.float32))
        sizes += 0.5
        bits: np.ndarray[Any, Any] = np.log2(sizes, out=sizes).mean(-1) + 1
    return bits


@lru_cache(64)
def _price_of_time(shape: tuple[int, ...], *, is_fixed: bool) -> np.ndarray[Any, Any]:
    orders = np.indices(shape)
    price: np.ndarray[Any, Any] = orders.sum(0) * _BITS_PER_ORDER + orders[0] * is_fixed * _BITS_PER_CONVERSION
    return price


def _edge_share(shape: tuple[int, ...], count: int, strides: tuple[int, int]) -> np.ndarray[Any, Any]:
    """The share of the numbers that has too few neighbours. The sample would seldom show them."""
    near, far = strides
    rows = np.arange(shape[1])[:, None] * near / (far or count)
    share: np.ndarray[Any, Any] = (rows + np.arange(shape[2]) * far / count) / 2
    return share
