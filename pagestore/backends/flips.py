"""Mends a checksummed record in which one bit has flipped. A head is small, and a whole run hangs on it."""

from collections.abc import Callable

_MOST_BYTES = 32 << 10  # The search takes time by the square of the size.


def with_one_bit_mended(stored: bytes, is_sound: Callable[[bytes], bool]) -> bytes | None:
    """The sound record that differs from `stored` in one bit, if there is one."""
    if len(stored) <= _MOST_BYTES:
        for at, byte in enumerate(stored):
            for bit in range(8):
                if is_sound(candidate := stored[:at] + bytes([byte ^ 1 << bit]) + stored[at + 1 :]):
                    return candidate
    return None
