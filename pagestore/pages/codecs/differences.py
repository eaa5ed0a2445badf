"""Exact differences of a page's numbers, in time and in space, and their inverses.

Smooth data has tiny differences of a high order. They are taken of unsigned integers, which wrap around alike on
every processor. Floats become integers in one of two ways: as their bits, or in fixed point, which keeps a field smooth
where it crosses zero or a power of two. Fixed point uses only floating-point operations whose result is exact, so no
rounding mode, and no flushing of denormals, can change it.

Results go into arrays that the caller provides, since touching fresh memory takes longer than the arithmetic.
"""

from collections.abc import Sequence
from math import comb, isqrt
from typing import Any, TypeAlias

import numpy as np

Words: TypeAlias = np.ndarray[Any, Any]  # unsigned integers

_LONG_ROW = 64  # NumPy's running sum goes down one column at a time, which is slow if the rows are longer.


def shift_limit(width: int) -> int:
    """Within this many binary places of 1, a denormal is 0 in fixed point, and no integer turns into one."""
    return -np.finfo(f"f{width}").minexp - 8 * width


def to_fixed_point(words: Words, shift: int, out: Words, spare: Words) -> Words:
    """Floats times `2 ** shift`, cut towards zero, or 0 for those that do not fit."""
    width = words.itemsize
    limit, scaled = 2.0 ** (8 * width - 1), spare.view(f"<f{width}")
    with np.errstate(all="ignore"):
        np.multiply(words.view(scaled.dtype), _power_of_two(shift, width), out=scaled)
        if not (-limit < scaled.min() and scaled.max() < limit):  # Processors disagree on such a cast.
            np.copyto(scaled, 0, where=~((-limit < scaled) & (scaled < limit)))
        np.copyto(out.view(f"<i{width}"), scaled, "unsafe")
    return out


def to_float_bits(integers: Words, shift: int, out: Words) -> Words:
    """The floats that `to_fixed_point` has cut its input down to. Each came from a float, so none is rounded."""
    width = integers.itemsize
    floats = out.view(f"<f{width}")
    np.copyto(floats, integers.view(f"<i{width}"), "unsafe")
    floats *= _power_of_two(-shift, width)
    return out


def _power_of_two(exponent: int, width: int) -> Words:
    """Built from its bits, as a library's `pow` need not be exact in every rounding mode."""
    info = np.finfo(f"f{width}")
    return np.array((exponent + info.maxexp - 1) << info.nmant, f"<u{width}").view(f"<f{width}")


def extrapolate(earlier: Sequence[Words], shift: int | None, sign: int, total: Words, spare: Sequence[Words]) -> None:
    """Add to `total`, times `sign`, the next value of the polynomial through the `earlier` versions, newest first."""
    term = spare[0]
    for back, words in enumerate(earlier, 1):
        integers = words if shift is None else to_fixed_point(words, shift, term, spare[1])
        if (weight := comb(len(earlier), back)) > 1:
            integers = np.multiply(integers, weight, out=term)
        (np.add if sign * (-1) ** back < 0 else np.subtract)(total, integers, out=total)


def take_differences(values: Words, stride: int, order: int, spare: Words) -> tuple[Words, Words]:
    """The array that has the result, and the other. Each pass leaves one more row at the start as it is."""
    for done in range(order):
        start = min((done + 1) * stride, len(values))
        spare[:start] = values[:start]
        np.subtract(values[start:], values[start - stride : len(values) - stride], out=spare[start:])
        values, spare = spare, values
    return values, spare


def sum_up(values: Words, stride: int, order: int) -> None:
    """Undo `take_differences`, in place."""
    for done in reversed(range(order)):
        part = values[done * stride :]
        if len(part) <= stride:
            continue
        rows = part[: len(part) // stride * stride].reshape(-1, stride)
        _sum_rows(rows)
        part[rows.size :] += rows[-1, : len(part) - rows.size]


def _sum_rows(rows: Words) -> None:
    """Long rows are summed within groups, all groups at once, as a call for each row would fight for the GIL."""
    if rows.shape[1] <= _LONG_ROW:
        np.add.accumulate(rows, 0, rows.dtype, rows)
        return
    group = isqrt(len(rows)) + 1
    for at in range(1, group):
        below = rows[at::group]
        below += rows[at - 1 :: group][: len(below)]
    for at in range(group, len(rows), group):
        rows[at : at + group] += rows[at - 1]
