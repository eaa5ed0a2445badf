"""zstandard with one context a thread, and with sizes checked before anything is allocated."""

import threading

import zstandard

from pagestore.pages.page import Buffer


class _Contexts(threading.local):
    # A context shared between threads crashes the process.
    def __init__(self) -> None:
        self.compressor = zstandard.ZstdCompressor(level=1)
        self.decompressor = zstandard.ZstdDecompressor()


_contexts = _Contexts()


def compress(data: Buffer) -> bytes:
    try:
        return _contexts.compressor.compress(data)
    except zstandard.ZstdError as error:
        raise _translated(error) from None


def compress_against(data: Buffer, reference: Buffer) -> bytes:
    """Compress `data` as if `reference` came right before it."""
    bits = max((len(data) + len(reference)).bit_length(), 10)
    # The level's own table is too small: zstd indexes only the last 8 << hash_log bytes of a reference. A larger one
    # than that needs is slow to fill, once it has outgrown the processor's cache.
    hash_log = min(max(bits - 2, 10), 17 if len(reference) <= 8 << 17 else 18)
    parameters = zstandard.ZstdCompressionParameters.from_level(
        1, window_log=bits, hash_log=hash_log, min_match=7, write_content_size=True
    )
    try:
        return zstandard.ZstdCompressor(compression_params=parameters, dict_data=_dictionary(reference)).compress(data)
    except zstandard.ZstdError as error:
        raise _translated(error) from None


def decompress(frame: Buffer, limit: int, reference: Buffer | None = None) -> bytes:
    """The frame's content. Raises `ValueError` if it is malformed or longer than `limit`."""
    try:
        if not 0 <= zstandard.frame_content_size(frame) <= limit:
            raise ValueError("a frame is longer than its page")
        context = zstandard.ZstdDecompressor(dict_data=_dictionary(reference)) if reference else _contexts.decompressor
        return context.decompress(frame, allow_extra_data=False)
    except zstandard.ZstdError as error:
        raise _translated(error) from None


def _translated(error: zstandard.ZstdError) -> Exception:
    """A lack of memory must not pass for a corrupt page."""
    return MemoryError() if "not enough memory" in str(error) else ValueError(str(error))


def _dictionary(reference: Buffer) -> zstandard.ZstdCompressionDict:
    return zstandard.ZstdCompressionDict(reference, dict_type=zstandard.DICT_TYPE_RAWCONTENT)
