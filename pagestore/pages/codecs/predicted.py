"""The predicted codec: what is left of a page's numbers once their past and their neighbours have foretold them."""

import struct
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import numpy as np

from pagestore.pages.codecs import differences
from pagestore.pages.codecs.differences import Words
from pagestore.pages.codecs.planning import MOST_ORDER, PredictionPlan
from pagestore.pages.codecs.whole import choose_lanes, decode_lanes, encode_lanes
from pagestore.pages.page import Buffer, Octets
from pagestore.pages.workers import CORES

MOST_BASES = 8
MOST_BYTES = 1 << 20

_PLAN = struct.Struct("<?hIIBB")  # whether it is in fixed point, the shift, two strides, and their orders
_STREAM = struct.Struct("<BI")  # the bytes in one of its numbers, and its length

_spare_memory: list[Octets] = []  # blocks for `_scratch`


def encode(words: Words, earlier: Sequence[Words], plan: PredictionPlan) -> list[Buffer]:
    """The payload for `words`, of which `earlier` has as many versions as the plan uses, newest first."""
    shift, cut_off = plan.shift, []
    with _scratch(words.nbytes, words.itemsize) as (residual, first, second):
        if shift is None:
            residual[:] = words
        else:
            differences.to_fixed_point(words, shift, residual, first)
            np.subtract(words, differences.to_float_bits(residual, shift, first), out=first)
            cut_off = [_encode_stream(first, second)]
        differences.extrapolate(earlier, shift, -1, residual, (first, second))
        for stride, order in zip(plan.strides, plan.orders, strict=True):
            residual, first = differences.take_differences(residual, stride, order, first)
        _fold(residual, first)
        head = _PLAN.pack(shift is not None, shift or 0, *plan.strides, *plan.orders)
        return [head, _encode_stream(residual, first), *cut_off]


def decode(payload: Buffer, width: int, size: int, bases: Sequence[Buffer], out: Octets | None) -> Buffer:
    shift, strides, orders = _read_plan(payload, width)
    if not size or size % width or any(len(base) != size for base in bases):
        raise ValueError("it and its bases do not have the same whole number of numbers")
    with _scratch(size, width) as (words, first, second):
        folded, rest = _decode_stream(payload[_PLAN.size :], first)
        _unfold(folded, words, second)
        for stride, order in zip(strides[::-1], orders[::-1], strict=True):
            differences.sum_up(words, stride, order)
        differences.extrapolate([np.frombuffer(base, words.dtype) for base in bases], shift, 1, words, (first, second))
        if shift is not None:
            cut_off, rest = _decode_stream(rest, first)
            np.add(differences.to_float_bits(words, shift, second), cut_off, out=words)
        if len(rest):
            raise ValueError("something follows its numbers")
        return words.tobytes()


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


@contextmanager
def _scratch(size: int, width: int) -> Iterator[list[Words]]:
    """Three arrays of `size` bytes. They are not the thread's own, because a signal handler may need some too."""
    try:
        block = _spare_memory.pop()
    except IndexError:
        block = np.empty((3, MOST_BYTES), np.uint8)
    yield [row[:size].view(f"<u{width}") for row in block]
    if len(_spare_memory) <= CORES:
        _spare_memory.append(block)


def _fold(residual: Words, spare: Words) -> None:
    """0, -1, 1, -2 and so on become 0, 1, 2, 3, so that the high bytes of all small residuals are zero."""
    signed = f"<i{residual.itemsize}"
    np.right_shift(residual.view(signed), 8 * residual.itemsize - 1, out=spare.view(signed))
    residual += residual
    residual ^= spare


def _unfold(folded: Words, out: Words, spare: Words) -> None:
    """`folded` may be narrower than `out`, and is overwritten."""
    signs = spare.view(folded.dtype)[: len(folded)]
    np.negative(np.bitwise_and(folded, 1, out=signs), out=signs)
    folded >>= 1
    folded ^= signs
    out.view(f"<i{out.itemsize}")[:] = folded.view(f"<i{folded.itemsize}")


def _encode_stream(numbers: Words, spare: Words) -> bytes:
    width = np.min_scalar_type(numbers.max()).itemsize
    if width < numbers.itemsize:
        numbers, wide = spare.view(f"<u{width}")[: len(numbers)], numbers
        numbers[:] = wide
    data = numbers.view(np.uint8)
    lanes = encode_lanes(data, width, choose_lanes(data, width) or [1] * width)
    return b"".join([_STREAM.pack(width, sum(map(len, lanes))), *lanes])


def _decode_stream(data: Buffer, room: Words) -> tuple[Words, Buffer]:
    """As many numbers as `room` has, in its memory, and what follows them."""
    width, length = _STREAM.unpack_from(data)
    end = _STREAM.size + length
    if width not in (1, 2, 4, 8) or width > room.itemsize or end > len(data):
        raise ValueError("its numbers do not fit it")
    numbers = room.view(f"<u{width}")[: len(room)]
    decode_lanes(data[_STREAM.size : end], width, numbers.nbytes, (), numbers.view(np.uint8))
    return numbers, data[end:]
