"""Turns stored forms back into pages, and checks each page against its id."""

import struct
from collections.abc import Sequence

import numpy as np

from pagestore.errors import CorruptPageError, MissingPageError
from pagestore.pages import zstd
from pagestore.pages.backend import FormSource, FormView
from pagestore.pages.form import LANES, MAX_RANK, PATCH, RANK_STEP, RAW, Header, parse_header
from pagestore.pages.page import Buffer, Octets, Page, PageId, octets, page_id, parse_id, preamble
from pagestore.pages.patch import apply_patch
from pagestore.pages.whole import decode_lanes
from pagestore.pages.workers import parallel_map

_RECENT_BYTES = 48 << 20
_ENTRY_BYTES = 256  # about what Python adds to each body that is kept


class PageReader:
    """The `StatePageProvider` over any backend's forms."""

    remembered_page_bytes = 0

    def __init__(self, source: FormSource) -> None:
        self.source = source
        self._recent: dict[PageId, tuple[bytes, int]] = {}  # bodies that may be bases, with the depth of their chains
        self._recent_bytes = 0

    def get(self, page_id: str | bytes) -> bytes:
        body, links, domain = self.read(parse_id(page_id))
        return bytes(body) if domain else preamble(links) + body

    def links(self, page_id: str | bytes) -> tuple[str, ...]:
        return tuple(link.hex() for link in self.header(parse_id(page_id)).links)

    def header(self, wanted: PageId) -> Header:
        with self.source.view() as view:
            header = view.header(wanted)
        if header is None:
            raise MissingPageError(wanted)
        return header

    def read(self, wanted: PageId, out: Octets | None = None) -> Page:
        """The page. With `out`, which must be of the body's size, the body is decoded into it."""
        with self.source.view() as view:
            return self.read_in(view, wanted, out)

    def read_in(self, view: FormView, wanted: PageId, out: Octets | None = None) -> Page:
        header, body, depth = self._rebuild(view, wanted, out, 0)
        if page_id(body, header.links, header.domain) != wanted:
            raise CorruptPageError(wanted, "its bytes do not match its id")
        if 0 < len(body) <= self.remembered_page_bytes:
            self._remember(wanted, body, depth)
        return Page(body, header.links, header.domain)

    def read_many(self, wanted: Sequence[PageId], *, large: bool = False) -> list[Page]:
        """Threads pay only for `large` pages. On small ones they just take turns at the GIL."""
        self.source.prefetch(wanted)
        return parallel_map(self.read, wanted) if large else list(map(self.read, wanted))

    def _rebuild(self, view: FormView, wanted: PageId, out: Octets | None, above: int) -> tuple[Header, Buffer, int]:
        """The header, the body, and the depth of its chain. `above` is the depth of the forms that wait for it."""
        chain: list[tuple[PageId, Header, Buffer]] = []
        current, depth = wanted, 0
        while True:
            form = view.form(current)
            if form is None:
                raise MissingPageError(current, f"it is a delta base of {wanted.hex()}" if chain else "")
            header = parse_header(current, form)
            chain.append((current, header, memoryview(form)[header.header_bytes :]))
            depth += RANK_STEP.get(len(header.bases), 0)
            _check_depth(wanted, above + depth)
            if len(header.bases) != 1 or header.bases[0] in self._recent:
                break
            current = header.bases[0]
        top = chain[0][1]
        if out is not None and len(out) != top.body_bytes:
            raise CorruptPageError(wanted, "it is not of the size that its parent records")
        body: Buffer = b""
        if header.bases:
            bodies, depths = zip(*[self._base(view, base, above + depth) for base in header.bases], strict=True)
            body, depth = b"".join(bodies), depth + max(depths)
            _check_depth(wanted, above + depth)
        for current, header, payload in reversed(chain):
            try:
                body = _decode(header, payload, body, out)
            except (ValueError, IndexError, ZeroDivisionError, struct.error) as error:
                raise CorruptPageError(current, f"its payload cannot be decoded: {error}") from None
        if out is None or _array_behind(body) is out:
            return top, body, depth
        out[:] = octets(body)
        return top, out.data, depth

    def _base(self, view: FormView, base: PageId, above: int) -> tuple[bytes, int]:
        """Neighbouring pages with two bases share one of them, all the way down their chains."""
        return self._recent.get(base) or self._remember(base, *self._rebuild(view, base, None, above)[1:])

    def _remember(self, key: PageId, body: Buffer, depth: int) -> tuple[bytes, int]:
        self._recent_bytes += len(body) + _ENTRY_BYTES
        if self._recent_bytes > _RECENT_BYTES:
            kept = list(self._recent.copy().items())
            self._recent = dict(kept[len(kept) // 4 + 1 :])
            self._recent_bytes = len(body) + sum(len(other) + _ENTRY_BYTES for other, _ in self._recent.copy().values())
        entry = self._recent[key] = bytes(body), depth
        return entry

    def forget(self) -> None:
        """Drop the bodies that were kept as bases."""
        self._recent, self._recent_bytes = {}, 0


def _check_depth(wanted: PageId, depth: int) -> None:
    if depth > MAX_RANK:
        raise CorruptPageError(wanted, "its delta chain is too deep")


def _decode(header: Header, payload: Buffer, base: Buffer, out: Octets | None) -> Buffer:
    """One step up a chain. A memoryview result is ours to overwrite, and lies in `out` where that fits."""
    size = header.body_bytes
    if header.codec not in (LANES, PATCH):
        body = bytes(payload) if header.codec == RAW else zstd.decompress(payload, size, base)
        if len(body) != size:
            raise ValueError("it is not of the size that its header records")
        return body
    target = _array_behind(base)
    if target is None or len(target) != size:
        target = out if out is not None and len(out) == size else np.empty(size, np.uint8)
        target[: len(base)] = octets(base)[:size]
    if header.codec == LANES:
        decode_lanes(payload, header.width, target)
    else:
        apply_patch(payload, header.width, len(base), target)
    return target.data


def _array_behind(body: Buffer) -> Octets | None:
    return body.obj if isinstance(body, memoryview) and isinstance(body.obj, np.ndarray) else None
