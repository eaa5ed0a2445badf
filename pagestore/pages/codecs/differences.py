"""Exact differences of a page's numbers, in time and in space, and their inverses.

Smooth data has tiny differences of a high order. They are taken of unsigned integers, which wrap around alike on
every processor. Floats become integers in one of two ways: as their bits, or in fixed point, which keeps a field smooth
where it crosses zero or a power of two. Fixed point uses only floating-point operations whose result is exact, so no
rounding mode, and no flushing of denormals, can change it.
"""

from collections.abc import Sequence
from itertools import pairwise
from math import comb
from typing import Any, TypeAlias

import numpy as np

Words: TypeAlias = np.ndarray[Any, Any]  # unsigned integers

_WORTH_A_LOOP = 192  # From this row length on, a loop over the rows beats NumPy's running sum.


def shift_limit(width: int) -> int:
    """Within this many binary places of 1, a denormal is 0 in fixed point, and no integer turns into one."""
    return -np.finfo(f"f{width}").minexp - 8 * width


def to_integers(words: Words, shift: int | None) -> Words:
    """Floats times `2 ** shift`, cut towards zero, or 0 for those that do not fit. Without a shift, their bits."""
    if shift is None:
        return words
    width = words.itemsize
    limit = 2.0 ** (8 * width - 1)
    with np.errstate(all="ignore"):
        scaled: Words = words.view(f"<f{width}") * _power_of_two(shift, width)
        if not (-limit < scaled.min() and scaled.max() < limit):  # Processors disagree on such a cast.
            scaled[~(np.abs(scaled) < limit)] = 0
        return scaled.astype(f"<i{width}").view(words.dtype)


def to_float_bits(integers: Words, shift: int) -> Words:
    """The floats that `to_integers` has cut its input down to. Each integer came from a float, so none is rounded."""
    width = integers.itemsize
    floats = integers.view(f"<i{width}").astype(f"<f{width}")
    floats *= _power_of_two(-shift, width)
    return floats.view(integers.dtype)


def _power_of_two(exponent: int, width: int) -> Words:
    """Built from its bits, as a library's `pow` need not be exact in every rounding mode."""
    info = np.finfo(f"f{width}")
    return np.array((exponent + info.maxexp - 1) << info.nmant, f"<u{width}").view(f"<f{width}")


def extrapolated(earlier: Sequence[Words], shift: int | None) -> Words:
    """The next value of the polynomial through each number's earlier values, which are given newest first."""
    total, term = np.zeros_like(earlier[0]), np.empty_like(earlier[0])
    for back, words in enumerate(earlier, 1):
        np.multiply(to_integers(words, shift), comb(len(earlier), back), out=term)
        (np.add if back % 2 else np.subtract)(total, term, out=total)
    return total


def differenced(values: Words, stride: int, order: int) -> Words:
    """Each pass leaves one more row of `stride` numbers at the start as it is, as those have too few before them."""
    for done in range(order):
        start = min((done + 1) * stride, len(values))
        result = np.empty_like(values)
        result[:start] = values[:start]
        np.subtract(values[start:], values[start - stride : len(values) - stride], out=result[start:])
        values = result
    return values


def sum_up(values: Words, stride: int, order: int) -> None:
    """Undo `differenced`, in place."""
    for done in reversed(range(order)):
        part = values[done * stride :]
        if len(part) <= stride:
            continue
        rows = part[: len(part) // stride * stride].reshape(-1, stride)
        if stride < _WORTH_A_LOOP:
            np.add.accumulate(rows, 0, values.dtype, rows)
        else:
            for above, row in pairwise(rows):
                row += above
        part[rows.size :] += rows[-1, : len(part) - rows.size]
