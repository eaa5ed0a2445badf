"""The stored form of a page: a checksummed header, then a payload that one of the codecs wrote.

The header carries the links and the delta bases, so that the collector never opens a payload.
"""

import struct
from collections.abc import Sequence
from typing import NamedTuple

from blake3 import blake3

from pagestore.errors import CorruptPageError, FormatError, UsageError
from pagestore.pages.codecs import CODECS
from pagestore.pages.page import ID_BYTES, MAX_LINKS, Buffer, Page, PageId

MAX_RANK = 63

_WIDTHS = (0, 1, 2, 4, 8)
_FIXED = struct.Struct("<BBBBBHIII")
_RANK_AT, _BASE_COUNT_AT = 2, 3
_CHECKSUM_BYTES = 8


class Recipe(NamedTuple):
    """How a payload turns into a body."""

    codec: int
    width: int  # bytes in one of the body's numbers; 0 when it is not an array of numbers
    bases: tuple[PageId, ...] = ()
    rank: int = 0  # above the rank of every base, which rules out cycles and bounds chains; see ranks.py
    age: int = 0  # changes since the last whole form; guides the next writer only
    budget: int = 0  # payload bytes that the chain may still grow by; guides the next writer only


class Header(NamedTuple):
    """A parsed header: a `Recipe`, the page's links and domain, and sizes."""

    codec: int
    width: int
    bases: tuple[PageId, ...]
    rank: int
    age: int
    budget: int
    links: tuple[PageId, ...]
    domain: bytes
    body_bytes: int
    header_bytes: int
    stored_bytes: int


def pack_form(page_id: PageId, page: Page, recipe: Recipe, payload: Sequence[Buffer]) -> bytes:
    codec, width, bases, rank, age, budget = recipe
    body, links, domain = page
    fixed = _FIXED.pack(codec, width, rank, len(bases), len(domain), age, budget, len(body), len(links))
    header = b"".join((fixed, *bases, *links, domain))
    return b"".join((header, _checksum(page_id, header), *payload))


def parse_header(page_id: PageId, form: Buffer, stored_bytes: int | None = None) -> Header:
    """Check and read the header. `form` may be the header alone if `stored_bytes` gives the form's length."""
    if len(form) < _FIXED.size:
        raise CorruptPageError(page_id, "its header is cut short")
    codec, width, rank, base_count, domain_bytes, age, budget, body_bytes, link_count = _FIXED.unpack_from(form)
    ids_end = _FIXED.size + (base_count + link_count) * ID_BYTES
    end = ids_end + domain_bytes
    if link_count > MAX_LINKS or len(form) < end + _CHECKSUM_BYTES:
        raise CorruptPageError(page_id, "its header is cut short")
    header = bytes(form[:end])
    if _checksum(page_id, header) != form[end : end + _CHECKSUM_BYTES]:
        raise CorruptPageError(page_id, "its header fails its checksum")
    if codec not in CODECS:
        raise FormatError(f"page {page_id.hex()} uses the unknown codec {codec}; upgrade pagestore")
    if (
        base_count not in CODECS[codec].rank_steps
        or width not in _WIDTHS
        or body_bytes > CODECS[codec].most_bytes
        or rank > MAX_RANK
        or (rank == 0) != (base_count == 0)
    ):
        raise CorruptPageError(page_id, "its header is outside the format's limits")
    ids = tuple([header[at : at + ID_BYTES] for at in range(_FIXED.size, ids_end, ID_BYTES)])
    return Header(
        codec,
        width,
        ids[:base_count],
        rank,
        age,
        budget,
        ids[base_count:],
        header[ids_end:],
        body_bytes,
        end + _CHECKSUM_BYTES,
        len(form) if stored_bytes is None else stored_bytes,
    )


def is_delta(form: Buffer) -> bool:
    """For a form that this process has made or checked. It is much quicker than `parse_header`."""
    return form[_BASE_COUNT_AT] != 0


def least_rank(codec: int, base_ranks: Sequence[int]) -> int:
    """The lowest rank that a form of this codec may have, on bases of these ranks."""
    return max(base_ranks, default=0) + CODECS[codec].rank_steps[len(base_ranks)]


def with_rank(page_id: PageId, form: Buffer, rank: int) -> bytes:
    end = parse_header(page_id, form).header_bytes
    header = bytearray(form[: end - _CHECKSUM_BYTES])
    header[_RANK_AT] = rank
    return b"".join((header, _checksum(page_id, bytes(header)), form[end:]))


def require_same_links(page_id: PageId, stored: Header | None, links: Sequence[PageId]) -> None:
    """An engine's id covers only the body, so two callers could claim different links for it."""
    if stored is not None and stored.links != tuple(links):
        raise UsageError(f"page {page_id.hex()} is already stored with other links; one page has one list of links")


def _checksum(page_id: PageId, header: bytes) -> bytes:
    return blake3(page_id + header).digest(_CHECKSUM_BYTES)
