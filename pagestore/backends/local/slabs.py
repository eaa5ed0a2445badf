"""Slabs: the small forms of one commit, end to end in one table value.

Under their random ids, such values would fill LMDB's pages by half, and each commit would rewrite as many pages as
it has forms. A slab is appended, and only a few bytes of index go under each id.
"""

import struct
from collections.abc import Container, Iterator, Mapping, Sequence
from itertools import accumulate

from pagestore.pages.page import Buffer, PageId

NUMBER_BYTES = 6
_TARGET_BYTES = 60 << 10
_COUNTS = struct.Struct("<HH")  # slots, and those that are not empty
_SPAN = struct.Struct("<II")


def fill_slabs(forms: Mapping[PageId, bytes]) -> Iterator[dict[PageId, bytes]]:
    slab: dict[PageId, bytes] = {}
    size = 0
    for page_id, form in forms.items():
        slab[page_id] = form
        size += len(form) + 4
        if size >= _TARGET_BYTES:
            yield slab
            slab, size = {}, 0
    if slab:
        yield slab


def pack_slab(forms: Sequence[Buffer]) -> bytes:
    offsets = accumulate(map(len, forms), initial=_COUNTS.size + 4 * (len(forms) + 1))
    counts = _COUNTS.pack(len(forms), sum(map(bool, forms)))
    return b"".join((counts, struct.pack(f"<{len(forms) + 1}I", *offsets), *forms))


def slot_of(slab: Buffer, slot: int) -> Buffer:
    """Empty, which no form is, if the slab is too damaged to have such a slot."""
    at = _COUNTS.size + 4 * slot
    if at + _SPAN.size > len(slab):
        return b""
    start, stop = _SPAN.unpack_from(slab, at)
    return slab[start:stop]


def slots_in_use(slab: Buffer) -> int:
    return int.from_bytes(slab[2:4], "little")


def thinned(slab: Buffer, live: Container[int], last: int) -> bytes:
    """The slab with only the live slots, which keep their numbers."""
    return pack_slab([slot_of(slab, slot) if slot in live else b"" for slot in range(last + 1)])
