"""The pco codec: pcodec, for numbers that nothing predicts. It finds common factors, few values and skewed ranges.

It is given integers only. Its modes for floats multiply as they decode, which would depend on the rounding mode.
"""

from collections.abc import Sequence

import numpy as np

from pagestore.pages.page import Buffer, Octets

MOST_BYTES = 1 << 20


def encode(body: Buffer, width: int) -> list[Buffer]:
    from pcodec import ChunkConfig, standalone

    numbers = np.require(np.frombuffer(body, f"<i{width}"), f"=i{width}", "A")
    return [standalone.simple_compress(numbers, ChunkConfig(enable_8_bit=True))]


def decode(payload: Buffer, width: int, size: int, bases: Sequence[Buffer], out: Octets | None) -> Buffer:
    from pcodec import standalone

    if size % width:
        raise ValueError("it is not a whole number of numbers")
    numbers = np.empty(size // width, f"=i{width}")
    try:
        progress = standalone.simple_decompress_into(bytes(payload), numbers)
    except BaseException as error:  # A panic in Rust is no `Exception`, and its class cannot be imported.
        if not isinstance(error, RuntimeError) and type(error).__name__ != "PanicException":
            raise
        raise ValueError(f"pcodec says: {error}") from None
    if not progress.finished or progress.n_processed != len(numbers):
        raise ValueError("it is not of the size that its header records")
    return numbers.astype(f"<i{width}", copy=False).view(np.uint8).data
