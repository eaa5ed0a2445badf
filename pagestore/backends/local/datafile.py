"""The data file as a whole: how it is created, checked and written anew."""

import os
import struct
from collections.abc import Iterable, Iterator
from contextlib import suppress
from typing import Any

import lmdb

from pagestore.errors import FormatError
from pagestore.pages.page import Buffer

MAX_READERS = 254
# Without `meminit`, the unused parts of LMDB's pages would hold whatever was in the process's memory before.
SETTINGS: dict[str, Any] = {"subdir": False, "mode": 0o666, "max_readers": MAX_READERS, "meminit": True}

_BYTES_PER_WRITE = 16 << 20
_ENTRY_OVERHEAD = 64

# The layout of LMDB 0.9 on a 64-bit machine.
_META = struct.Struct("=40xI36xQ56xQ")  # the page size, the root of the list of free pages, the number of the write
_PAGE = struct.Struct("=Q2xHH2x")  # its number, its flags, where its table of entries ends
_ENTRY = struct.Struct("=IH2xQ")  # in a branch, the low and high parts of the child's number; the key
_BRANCH, _LEAF = 1, 2
_MOST_LEVELS = 16


def write_new(path: str, entries: Iterable[tuple[Buffer, Buffer]], map_bytes: int) -> None:
    """Write entries, which are in order, to a new file. It is not yet durable.

    LMDB's own compacting copy would carry over the unused parts of pages, in which format 1 left process memory.
    """
    with lmdb.open(path, map_bytes, lock=False, sync=False, lib_version=0, **SETTINGS) as environment:
        for batch in _batches(entries):
            with environment.begin(write=True) as transaction:
                if transaction.cursor().putmulti(batch, append=True)[1] != len(batch):
                    raise FormatError(f"the data file beside {path!r} has keys out of order; run `pagestore verify`")


def structural_faults(path: str) -> list[str]:
    """What is wrong with the file's B-trees. It reads without mapping, so no damage can crash it."""
    from lmdb.verify import VerifyError, verify

    try:
        return list(verify(path, subdir=False))  # type: ignore[no-untyped-call]
    except VerifyError as error:
        return [str(error)]


def hides_last_write(descriptor: int) -> bool:
    """Whether LMDB would take the older of the file's two snapshots for the newer.

    It goes by their numbers, which have no checksum. But each write also files the pages that it frees under its own
    number, so the last key of a snapshot's free list tells which write it really is.
    """
    with suppress(struct.error, OverflowError, OSError):
        page_bytes = _META.unpack(os.pread(descriptor, _META.size, 0))[0]
        metas = [_META.unpack(os.pread(descriptor, _META.size, slot * page_bytes)) for slot in (0, 1)]
        first, second = (_last_key(descriptor, root, page_bytes) for _, root, _ in metas)
        if first is not None and second is not None and abs(first - second) == 1:
            claimed = [number for _, _, number in metas]
            # Without locks it takes the snapshot with the higher number, and with them the one that its parity names.
            return {claimed[1] > claimed[0], max(claimed) % 2 == 1} != {second > first}
    return False


def _last_key(descriptor: int, number: int, page_bytes: int) -> int | None:
    for _ in range(_MOST_LEVELS):
        page = os.pread(descriptor, min(page_bytes, 1 << 16), number * page_bytes)
        own_number, flags, end = _PAGE.unpack_from(page)
        if own_number != number or flags not in (_BRANCH, _LEAF):
            break
        low, high, key = _ENTRY.unpack_from(page + bytes(8), struct.unpack_from("=H", page, end - 2)[0])
        if flags == _LEAF:
            return int(key)
        number = low | high << 32
    return None


def _batches(entries: Iterable[tuple[Buffer, Buffer]]) -> Iterator[list[tuple[Buffer, Buffer]]]:
    batch, size = [], 0
    for entry in entries:
        batch.append(entry)
        size += len(entry[1]) + _ENTRY_OVERHEAD
        if size >= _BYTES_PER_WRITE:
            yield batch
            batch, size = [], 0
    if batch:
        yield batch
