"""The data file as a whole: how it is created, checked and written anew."""

from collections.abc import Iterable, Iterator
from typing import Any

import lmdb

from pagestore.errors import FormatError
from pagestore.pages.page import Buffer

MAX_READERS = 254
# Without `meminit`, the unused parts of LMDB's pages would hold whatever was in the process's memory before.
SETTINGS: dict[str, Any] = {"subdir": False, "mode": 0o666, "max_readers": MAX_READERS, "meminit": True}

_BYTES_PER_WRITE = 16 << 20
_ENTRY_OVERHEAD = 64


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
