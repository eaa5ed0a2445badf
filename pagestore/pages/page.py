"""What a page is, and how its id follows from its canonical bytes."""

from collections.abc import Sequence
from typing import Any, NamedTuple, TypeAlias

import numpy as np
from blake3 import blake3

from pagestore.errors import LimitError, UsageError

ID_BYTES = 32
MAX_BODY_BYTES = 64 << 20
MAX_LINKS = 1 << 20

PageId: TypeAlias = bytes
Octets: TypeAlias = np.ndarray[Any, np.dtype[np.uint8]]
Positions: TypeAlias = np.ndarray[Any, np.dtype[np.intp]]
Buffer: TypeAlias = bytes | memoryview


class Page(NamedTuple):
    """A page's content. Only an engine's own pages have a domain."""

    body: Buffer
    links: tuple[PageId, ...] = ()
    domain: bytes = b""


def preamble(links: Sequence[PageId], domain: bytes = b"") -> bytes:
    """What is hashed before the body. Our own pages have the empty domain, so they never collide with an engine's."""
    if domain:
        return domain + b"\0"
    return b"\0" + len(links).to_bytes(4, "little") + b"".join(links)


def page_id(body: Buffer, links: Sequence[PageId] = (), domain: bytes = b"") -> PageId:
    hasher = blake3(preamble(links, domain))
    hasher.update(body)
    return hasher.digest()


def checked_id(page: Page) -> PageId:
    """The id of a page that is about to be stored. Raises `LimitError` if the page is too large."""
    if len(page.body) > MAX_BODY_BYTES or len(page.links) > MAX_LINKS:
        raise LimitError(f"a page may have at most {MAX_BODY_BYTES >> 20} MiB and {MAX_LINKS:,} links")
    return page_id(*page)


def parse_id(given: str | bytes) -> PageId:
    """An id as users give it: 64 hex digits or 32 bytes."""
    try:
        parsed = bytes.fromhex(given) if isinstance(given, str) else given
    except ValueError:
        parsed = b""
    if not isinstance(parsed, bytes) or len(parsed) != ID_BYTES:
        raise UsageError(f"{given!r} is not a page id; give 64 hex digits or 32 bytes")
    return parsed


def octets(buffer: Buffer) -> Octets:
    """The buffer as an array, which is the array behind it if it has one.

    A page that is kept from save to save passes between the two types each time, and must not gain a wrapper with each.
    """
    behind = buffer.obj if isinstance(buffer, memoryview) else None
    if isinstance(behind, np.ndarray) and behind.dtype == np.uint8 and behind.shape == (len(buffer),):
        return behind
    return np.frombuffer(buffer, np.uint8)
