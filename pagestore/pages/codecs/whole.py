"""Two codecs that store a page on its own: raw, and zstd on the byte lanes of numbers.

Floats hardly compress as they lie, but their sign and exponent bytes do once they stand together. The
low bytes are usually noise, and stay together in wide lanes, which are cheaper to take apart and put back. So do
the high bytes of small integers, which are zero.
"""

import struct
from collections.abc import Sequence
from typing import Any

import numpy as np

from pagestore.pages import zstd
from pagestore.pages.page import Buffer, Octets, octets

_LANE = struct.Struct("<BI")
_SAMPLE_BYTES = 8192
_RARE = 32  # A byte that is set in fewer than one in this many numbers counts as zero.


def decode_raw(payload: Buffer, width: int, size: int, bases: Sequence[Buffer], out: Octets | None) -> Buffer:
    return bytes(payload)


def decode_lanes(payload: Buffer, width: int, size: int, bases: Sequence[Buffer], out: Octets | None) -> Buffer:
    out = np.empty(size, np.uint8) if out is None else out
    count = len(out) // width
    at = offset = 0
    while offset < width:
        lane_width, length = _LANE.unpack_from(payload, at)
        at += _LANE.size
        if lane_width not in (1, 2, 4) or offset + lane_width > width:
            raise ValueError("its lanes do not add up")
        stored = payload[at : at + length]
        lane = stored if length == count * lane_width else zstd.decompress(stored, count * lane_width)
        _lane(out, width, offset, lane_width)[:] = np.frombuffer(lane, f"<u{lane_width}", count)
        at += length
        offset += lane_width
    if len(payload) - at != len(out) % width:
        raise ValueError("its lanes do not add up")
    out[count * width :] = octets(payload[at:])
    return out.data


def _lane(data: Octets, width: int, offset: int, lane_width: int) -> np.ndarray[Any, Any]:
    return np.ndarray(len(data) // width, f"<u{lane_width}", data, offset, (width,))


def choose_lanes(data: Octets, width: int) -> list[int] | None:
    """Lane widths from a sample, or None where plain zstd does as well."""
    if width < 2 or len(data) < _SAMPLE_BYTES:
        return None
    start = (len(data) - _SAMPLE_BYTES) // 2 // width * width
    sample = data[start : start + _SAMPLE_BYTES]
    planes = np.ascontiguousarray(sample.reshape(-1, width).T)
    sizes = [len(zstd.compress(plane.data)) for plane in planes]
    if len(zstd.compress(sample.data)) <= sum(sizes) and np.any(sample != sample[0]):
        return None
    noisy = next((index for index, size in enumerate(sizes) if size < planes.shape[1]), width)
    wide = [lane_width for lane_width in (4, 2) if min(noisy, 6) & lane_width]
    zeros = next(
        (index for index, plane in enumerate(planes[::-1]) if np.count_nonzero(plane) * _RARE > len(plane)), width
    )
    high = [lane_width for lane_width in (2, 4) if min(zeros, width - max(sum(wide), 1)) & lane_width]
    return wide + [1] * (width - sum(wide) - sum(high)) + high


def encode_lanes(data: Octets, width: int, lanes: list[int]) -> list[Buffer]:
    parts: list[Buffer] = []
    offset = 0
    for lane_width in lanes:
        lane = np.ascontiguousarray(_lane(data, width, offset, lane_width)).view(np.uint8).data
        frame = zstd.compress(lane)
        stored = frame if len(frame) < len(lane) else lane
        parts += (_LANE.pack(lane_width, len(stored)), stored)
        offset += lane_width
    parts.append(data[len(data) // width * width :].data)
    return parts
