"""The pco codec: pcodec, for numbers that nothing predicts. It finds common factors, few values and skewed ranges.

It is given integers only. Its modes for floats multiply as they decode, which would depend on the rounding mode.
"""

from collections.abc import Sequence

import numpy as np

from pagestore.pages.page import Buffer, Octets
from pagestore.pages.workers import CORES

MOST_BYTES = 1 << 20

_WORKING_BYTES = 16 << 20  # more than pcodec takes for one page


def encode(body: Buffer, width: int) -> list[Buffer]:
    from pcodec import ChunkConfig, standalone

    numbers = np.require(np.frombuffer(body, f"<i{width}"), f"=i{width}", "A")
    _require_working_memory()
    return [standalone.simple_compress(numbers, ChunkConfig(enable_8_bit=True))]


def decode(payload: Buffer, width: int, size: int, bases: Sequence[Buffer], out: Octets | None) -> Buffer:
    from pcodec import standalone

    if size % width:
        raise ValueError("it is not a whole number of numbers")
    numbers = np.empty(size // width, f"=i{width}")
    _require_working_memory()
    try:
        progress = standalone.simple_decompress_into(bytes(payload), numbers)
    except BaseException as error:  # A panic in Rust is no `Exception`, and its class cannot be imported.
        if not isinstance(error, RuntimeError) and type(error).__name__ != "PanicException":
            raise
        raise ValueError(f"pcodec says: {error}") from None
    if not progress.finished or progress.n_processed != len(numbers):
        raise ValueError("it is not of the size that its header records")
    return numbers.astype(f"<i{width}", copy=False).view(np.uint8).data


def _require_working_memory() -> None:
    """pcodec ends the process if an allocation fails, so raise `MemoryError` while there is room for every thread.

    The block is never touched, and so takes no time or real memory.
    """
    np.empty((CORES + 1) * _WORKING_BYTES, np.uint8)
