"""The table of codecs. To add one, write a module with its encoder and its decoder, and give it a row here.

A codec that needs no base and has `encode` in its row is tried on pages of numbers under `compression="small"`. When
to make a delta, and on which base, is decided in `pages.chains`.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

from pagestore.pages.codecs import dictionary, patch, pco, predicted, whole
from pagestore.pages.page import MAX_BODY_BYTES, Buffer, Octets

RAW, ZSTD, LANES, PATCH, DICTIONARY, PREDICTED, PCO = range(7)


class Codec(NamedTuple):
    """What the rest of the store needs to know of one way to store a body."""

    name: str
    # Takes the payload, the header's width and size, the bases' bodies, and memory of that size to decode into.
    # It may overwrite a base that is a memoryview. It raises `ValueError`, `IndexError` or `struct.error`.
    decode: Callable[[Buffer, int, int, Sequence[Buffer], Octets | None], Buffer]
    # For each number of bases that it allows, how far above them a form must rank: further if it is slow to read.
    rank_steps: Mapping[int, int] = {0: 0}
    most_bytes: int = MAX_BODY_BYTES  # the largest body that it takes
    # Takes a body and the width of its numbers, and returns the payload in pieces.
    encode: Callable[[Buffer, int], list[Buffer]] | None = None


CODECS = {
    RAW: Codec("raw", whole.decode_raw),
    ZSTD: Codec("zstd", dictionary.decode),
    LANES: Codec("lanes", whole.decode_lanes),
    PATCH: Codec("patch", patch.decode, {1: 1}),
    DICTIONARY: Codec("dictionary", dictionary.decode, {1: 1, 2: 6}),  # A second base can double the work.
    PREDICTED: Codec(
        "predicted",
        predicted.decode,
        # Its bases are its first base and that one's own, so more of them do not multiply the work.
        {0: 0} | dict.fromkeys(range(1, predicted.MOST_BASES + 1), 4),
        predicted.MOST_BYTES,
    ),
    PCO: Codec("pco", pco.decode, most_bytes=pco.MOST_BYTES, encode=pco.encode),
}
