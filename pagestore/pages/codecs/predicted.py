"""The predicted codec: what is left of a page's numbers once their past and their neighbours have foretold them."""

import struct
from collections.abc import Sequence

import numpy as np

from pagestore.pages.codecs import differences
from pagestore.pages.codecs.differences import Words
from pagestore.pages.codecs.planning import MOST_ORDER, Plan
from pagestore.pages.codecs.whole import decode_lanes, encode_lanes
from pagestore.pages.page import Buffer, Octets

MOST_BASES = 8
MOST_BYTES = 1 << 20

_PLAN = struct.Struct("<?hIIBB")  # whether it is in fixed point, the shift, two strides, and their orders
_STREAM = struct.Struct("<BI")  # the bytes in one of its numbers, and its length


def encode(words: Words, earlier: Sequence[Words], plan: Plan) -> list[Buffer]:
    """The payload for `words`, of which `earlier` has as many versions as the plan uses, newest first."""
    shift = plan.shift
    residual = integers = differences.to_integers(words, shift)
    if earlier:
        residual = integers - differences.extrapolated(earlier, shift)
    for stride, order in zip(plan.strides, plan.orders, strict=True):
        residual = differences.differenced(residual, stride, order)
    parts = [_PLAN.pack(shift is not None, shift or 0, *plan.strides, *plan.orders), *_encode_stream(_folded(residual))]
    if shift is not None:
        parts += _encode_stream(words - differences.to_float_bits(integers, shift))
    return parts


def decode(payload: Buffer, width: int, size: int, bases: Sequence[Buffer], out: Octets | None) -> Buffer:
    shift, strides, orders = _read_plan(payload, width)
    if not size or size % width or any(len(base) != size for base in bases):
        raise ValueError("it and its bases are not the same whole number of numbers")
    count, dtype = size // width, np.dtype(f"<u{width}")
    folded, rest = _decode_stream(payload[_PLAN.size :], count, width)
    words = _unfolded(folded.astype(dtype, copy=False))
    for stride, order in zip(strides[::-1], orders[::-1], strict=True):
        differences.sum_up(words, stride, order)
    if bases:
        words += differences.extrapolated([np.frombuffer(base, dtype) for base in bases], shift)
    if shift is not None:
        cut_off, rest = _decode_stream(rest, count, width)
        words = differences.to_float_bits(words, shift)
        words += cut_off
    if len(rest):
        raise ValueError("something follows its numbers")
    return words.view(np.uint8).data


def strides_of(payload: Buffer, width: int) -> tuple[int, int]:
    """Where the neighbours of a page's numbers are, for whoever encodes it again and does not know its array."""
    return _read_plan(payload, width)[1]


def _read_plan(payload: Buffer, width: int) -> tuple[int | None, tuple[int, int], tuple[int, int]]:
    is_fixed, shift, near, far, near_order, far_order = _PLAN.unpack_from(payload)
    if (
        not width
        or (is_fixed and (width < 4 or abs(shift) > differences.shift_limit(width)))
        or max(near_order, far_order) > MOST_ORDER
        or (near_order and not near)
        or (far_order and not far)
    ):
        raise ValueError("its prediction is outside the format's limits")
    return shift if is_fixed else None, (near, far), (near_order, far_order)


def _folded(residual: Words) -> Words:
    """0, -1, 1, -2 and so on become 0, 1, 2, 3, so that the high bytes of all small residuals are zero."""
    folded: Words = (residual.view(f"<i{residual.itemsize}") >> 8 * residual.itemsize - 1).view(residual.dtype)
    folded ^= residual << 1
    return folded


def _unfolded(folded: Words) -> Words:
    signs = folded & 1
    folded >>= 1
    folded ^= np.negative(signs, out=signs)
    return folded


def _encode_stream(numbers: Words) -> list[Buffer]:
    narrow = numbers.astype(np.min_scalar_type(numbers.max()).newbyteorder("<"), copy=False)
    lanes = encode_lanes(narrow.view(np.uint8), narrow.itemsize, [1] * narrow.itemsize)
    return [_STREAM.pack(narrow.itemsize, sum(map(len, lanes))), *lanes]


def _decode_stream(data: Buffer, count: int, most_width: int) -> tuple[Words, Buffer]:
    """The numbers, and what follows them."""
    width, length = _STREAM.unpack_from(data)
    end = _STREAM.size + length
    if width not in (1, 2, 4, 8) or width > most_width or end > len(data):
        raise ValueError("its numbers do not fit it")
    lanes = decode_lanes(data[_STREAM.size : end], width, count * width, (), None)
    return np.frombuffer(lanes, f"<u{width}"), data[end:]
