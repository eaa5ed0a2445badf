"""The few parts of the data file that LMDB trusts when it opens, read without LMDB, since it can crash on them.

The layout is that of LMDB 0.9 on a 64-bit machine. Call these inside a read, so that no page is reused meanwhile.
"""

import os
import struct
from bisect import bisect_right
from contextlib import suppress
from typing import NamedTuple

_BRANCH, _LEAF = 1, 2
_INTEGER_KEYS, _TREE_FLAGS = 0x08, 0x7E
_MOST_LEVELS = 16
_META = struct.Struct("=40xIH34xQ4xH34xQ8xQ")
_PAGE = struct.Struct("=Q2xHHH")  # its number, its kind, and where the gap between its offsets and entries lies
_ENTRY = struct.Struct("=IHH")  # in a branch, the low and the high part of a child's number; the key's length
_MALFORMED = (ValueError, IndexError, struct.error, OverflowError, OSError)


class _Meta(NamedTuple):
    """One of the file's two snapshots."""

    page_bytes: int
    free_flags: int
    free_root: int  # of the list of free pages
    flags: int
    root: int
    write: int  # the number of the write that made it


class _BTreePage:
    """A page of a B-tree. Raises `ValueError` unless all its entries start inside it."""

    def __init__(self, descriptor: int, number: int, page_bytes: int) -> None:
        self._page = os.pread(descriptor, min(page_bytes, 1 << 16), number * page_bytes)
        own_number, self.kind, gap_start, gap_end = _PAGE.unpack_from(self._page)
        self.offsets = struct.unpack_from(f"={(gap_start - _PAGE.size) // 2}H", self._page, _PAGE.size)
        inside = gap_start <= gap_end <= min(self.offsets) and max(self.offsets) + _ENTRY.size <= len(self._page)
        if own_number != number or self.kind not in (_BRANCH, _LEAF) or not inside:
            raise ValueError

    def key(self, offset: int) -> bytes:
        start = offset + _ENTRY.size
        return self._page[start : start + _ENTRY.unpack_from(self._page, offset)[2]]

    def child(self, offset: int) -> int:
        low, high, _ = _ENTRY.unpack_from(self._page, offset)
        return int(low | high << 32)


class Snapshots(NamedTuple):
    """The numbers of the writes that made the file's two snapshots.

    LMDB takes the newer by the numbers that they claim, which have no checksum. But each write also files the pages
    that it frees under its own number, so the last key of a snapshot's free list tells which write it really is.
    """

    claimed: tuple[int, int]
    real: tuple[int, int]
    page_bytes: int

    @property
    def can_be_renumbered(self) -> bool:
        """Claims that follow each other may be right, and the damage be in a free list."""
        return abs(self.claimed[0] - self.claimed[1]) != 1


def confused_snapshots(descriptor: int) -> Snapshots | None:
    """The snapshots, if LMDB would take the older for the newer, and so hide the last write."""
    with suppress(*_MALFORMED):  # A new file has no free pages, and other damage hides no write.
        metas = _metas(descriptor)
        first, second = (_last_free_key(descriptor, meta) for meta in metas)
        claimed = metas[0].write, metas[1].write
        # Without locks it takes the snapshot with the higher number, and with them the one that its parity names.
        if abs(first - second) == 1 and {claimed[1] > claimed[0], max(claimed) % 2 == 1} != {second > first}:
            return Snapshots(claimed, (first, second), metas[0].page_bytes)
    return None


def renumber(descriptor: int, snapshots: Snapshots) -> None:
    for slot, number in enumerate(snapshots.real):
        os.pwrite(descriptor, struct.pack("=Q", number), slot * snapshots.page_bytes + _META.size - 8)


def can_look_up(descriptor: int, write: int, key: bytes) -> bool:
    """Whether the pages that lead to `key`, in the snapshot of that write, are well formed."""
    with suppress(*_MALFORMED):
        meta = _metas(descriptor)[write % 2]
        number = meta.root
        for _ in range(_MOST_LEVELS if (meta.flags, meta.free_flags & _TREE_FLAGS) == (0, _INTEGER_KEYS) else 0):
            node = _BTreePage(descriptor, number, meta.page_bytes)
            if node.kind == _LEAF:
                return True
            number = node.child(node.offsets[bisect_right(node.offsets, key, lo=1, key=node.key) - 1])
    return False


def _metas(descriptor: int) -> tuple[_Meta, _Meta]:
    first = _Meta(*_META.unpack(os.pread(descriptor, _META.size, 0)))
    return first, _Meta(*_META.unpack(os.pread(descriptor, _META.size, first.page_bytes)))


def _last_free_key(descriptor: int, meta: _Meta) -> int:
    number = meta.free_root
    for _ in range(_MOST_LEVELS):
        node = _BTreePage(descriptor, number, meta.page_bytes)
        if node.kind == _LEAF:
            return int(struct.unpack("=Q", node.key(node.offsets[-1]))[0])
        number = node.child(node.offsets[-1])
    raise ValueError
