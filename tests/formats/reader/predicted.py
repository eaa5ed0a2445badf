"""A reader of lanes and of predicted forms, written from docs/format.md alone, in Python's own integers."""

import struct
from math import comb

import zstandard

FRACTION_BITS = {4: 23, 8: 52}


def from_lanes(payload, width, size):
    count, body, offset = size // width, bytearray(size), 0
    while offset < width:
        lane_width, length = struct.unpack_from("<BI", payload)
        lane, payload = payload[5 : 5 + length], payload[5 + length :]
        lane = lane if length == count * lane_width else zstandard.decompress(lane)
        for byte in range(lane_width):
            body[offset + byte : count * width : width] = lane[byte::lane_width]
        offset += lane_width
    return bytes(body[: count * width]) + payload


def numbers(data, width):
    return [int.from_bytes(data[at : at + width], "little") for at in range(0, len(data), width)]


def from_stream(data, count):
    width, length = struct.unpack_from("<BI", data)
    return numbers(from_lanes(data[5 : 5 + length], width, count * width), width), data[5 + length :]


def layout(width):
    """The bits of a number, those of its fraction, and its exponent's bias."""
    return 8 * width, FRACTION_BITS[width], 2 ** (8 * width - FRACTION_BITS[width] - 2) - 1


def fixed(number, width, shift):
    bits, fraction, bias = layout(width)
    exponent, mantissa = divmod(number % 2 ** (bits - 1), 2**fraction)
    power = exponent - bias - fraction + shift
    size = (2**fraction + mantissa) << power if power >= 0 else (2**fraction + mantissa) >> -power
    if exponent in (0, 2 * bias + 1) or size >= 2 ** (bits - 1):
        return 0
    return -size if number >> (bits - 1) else size


def float_bits(integer, width, shift):
    bits, fraction, bias = layout(width)
    if not integer:
        return 0
    sign = integer >> (bits - 1)
    size = 2**bits - integer if sign else integer
    top = size.bit_length() - 1
    return sign << (bits - 1) | (top - shift + bias) << fraction | (size << fraction >> top) % 2**fraction


def from_predicted(payload, width, size, bases):
    is_fixed, shift, near, far, near_order, far_order = struct.unpack_from("<BhIIBB", payload)
    count, modulus = size // width, 256**width
    folded, rest = from_stream(payload[13:], count)
    values = [-(each + 1) // 2 if each % 2 else each // 2 for each in folded]
    for stride, order in ((far, far_order), (near, near_order)):
        for rows in range(order, 0, -1):
            for at in range(rows * stride, count):
                values[at] += values[at - stride]
    for back, base in enumerate(bases, 1):
        for at, number in enumerate(numbers(base, width)):
            values[at] -= (-1) ** back * comb(len(bases), back) * (fixed(number, width, shift) if is_fixed else number)
    if is_fixed:
        cut_off, rest = from_stream(rest, count)
        values = [float_bits(value % modulus, width, shift) + more for value, more in zip(values, cut_off, strict=True)]
    assert not rest
    return b"".join((value % modulus).to_bytes(width, "little") for value in values)
