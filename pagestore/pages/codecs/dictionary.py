"""The dictionary codec: one zstd frame, which may refer to the bodies of its bases. Without bases it is plain zstd."""

from collections.abc import Sequence

from pagestore.pages import zstd
from pagestore.pages.page import Buffer, Octets


def encode(body: Buffer, bases: Sequence[Buffer]) -> list[Buffer]:
    return [zstd.compress_against(body, _joined(bases))]


def decode(payload: Buffer, width: int, size: int, bases: Sequence[Buffer], out: Octets | None) -> Buffer:
    return zstd.decompress(payload, size, _joined(bases))


def _joined(bases: Sequence[Buffer]) -> Buffer:
    return bases[0] if len(bases) == 1 else b"".join(bases)
