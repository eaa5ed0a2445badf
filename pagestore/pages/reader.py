"""Turns stored forms back into pages, and checks each page against its id."""

import struct
from collections import Counter
from collections.abc import Sequence
from typing import TypeAlias

import numpy as np

from pagestore.errors import CorruptPageError, MissingPageError
from pagestore.pages import zstd
from pagestore.pages.backend import FormSource, FormView
from pagestore.pages.form import LANES, MAX_RANK, PATCH, RANK_STEP, RAW, Header, parse_header
from pagestore.pages.graph import bases_first
from pagestore.pages.page import Buffer, Octets, Page, PageId, octets, page_id, parse_id, preamble
from pagestore.pages.patch import apply_patch
from pagestore.pages.whole import decode_lanes
from pagestore.pages.workers import parallel_map

_RECENT_BYTES = 48 << 20
_ENTRY_BYTES = 256  # about what Python adds to each body that is kept
_MOST_BYTES_FOR_BASES = 1 << 30

_Stored: TypeAlias = tuple[PageId, Header, Buffer]  # a form, with its payload


class _TooDeepError(Exception):
    pass


class PageReader:
    """The `StatePageProvider` over any backend's forms."""

    remembered_page_bytes = 0

    def __init__(self, source: FormSource) -> None:
        self.source = source
        self._recent: dict[PageId, bytes] = {}  # bodies that may be bases
        self._recent_bytes = 0

    def get(self, page_id: str | bytes) -> bytes:
        body, links, domain = self.read(parse_id(page_id))
        return bytes(body) if domain else preamble(links) + body

    def links(self, page_id: str | bytes) -> tuple[str, ...]:
        return tuple(link.hex() for link in self.header(parse_id(page_id)).links)

    def header(self, wanted: PageId) -> Header:
        with self.source.view() as view:
            return self.header_in(view, wanted)

    def header_in(self, view: FormView, wanted: PageId) -> Header:
        header = view.header(wanted)
        if header is None:
            raise MissingPageError(wanted)
        return header

    def read(self, wanted: PageId, out: Octets | None = None) -> Page:
        """The page. With `out`, which must be of the body's size, the body is decoded into it."""
        with self.source.view() as view:
            return self.read_in(view, wanted, out)

    def read_in(self, view: FormView, wanted: PageId, out: Octets | None = None) -> Page:
        try:
            header, body = self._rebuild(view, wanted, out, 0)
        except _TooDeepError:
            header, body = self._rebuild_deep(view, wanted, out)
        if page_id(body, header.links, header.domain) != wanted:
            raise CorruptPageError(wanted, "its bytes do not match its id")
        if 0 < len(body) <= self.remembered_page_bytes:
            self._remember(wanted, body)
        return Page(body, header.links, header.domain)

    def read_many(self, wanted: Sequence[PageId], *, large: bool = False) -> list[Page]:
        """Threads pay only for `large` pages. On small ones they just take turns at the GIL."""
        self.source.prefetch(wanted)
        return parallel_map(self.read, wanted) if large else list(map(self.read, wanted))

    def _rebuild(self, view: FormView, wanted: PageId, out: Octets | None, depth: int) -> tuple[Header, Buffer]:
        """The header and the body. `depth` is that of the forms that wait for it."""
        chain: list[_Stored] = []
        current = wanted
        while True:
            chain.append(_stored(view, current, wanted))
            header = chain[-1][1]
            depth += RANK_STEP.get(len(header.bases), 0)
            if depth > MAX_RANK:
                raise _TooDeepError
            if len(header.bases) != 1 or header.bases[0] in self._recent:
                break
            current = header.bases[0]
        bases = b"".join([self._base(view, base, depth) for base in header.bases])
        return chain[0][1], _decode_chain(chain, bases, out)

    def _rebuild_deep(self, view: FormView, wanted: PageId, out: Octets | None) -> tuple[Header, Buffer]:
        """For a chain that is deeper than the rank rule allows, as format 1 stores can have.

        Recursion could take exponential time there. This decodes each form once, and keeps its body while it is needed.
        """
        bodies: dict[PageId, bytes] = {}
        forms: dict[PageId, _Stored] = {}

        def bases_of(key: PageId) -> tuple[PageId, ...]:
            if key != wanted and (body := self._recent.get(key)) is not None:
                bodies[key] = body
                return ()
            forms[key] = _stored(view, key, wanted)
            return forms[key][1].bases

        *under, _ = bases_first([wanted], bases_of)
        uses = Counter(base for _, header, _ in forms.values() for base in header.bases)

        def decode(key: PageId, into: Octets | None) -> Buffer:
            bases = forms[key][1].bases
            body = _decode_chain([forms[key]], b"".join([bodies[base] for base in bases]), into)
            for base in bases:
                uses[base] -= 1
                if not uses[base]:
                    del bodies[base]
            return body

        for key in filter(forms.__contains__, under):
            bodies[key] = self._remember(key, decode(key, None))
            if sum(map(len, bodies.values())) > _MOST_BYTES_FOR_BASES:
                raise CorruptPageError(wanted, "its delta bases are too many to hold in memory")
        return forms[wanted][1], decode(wanted, out)

    def _base(self, view: FormView, base: PageId, depth: int) -> bytes:
        """Neighbouring pages with two bases share one of them, all the way down their chains."""
        return self._recent.get(base) or self._remember(base, self._rebuild(view, base, None, depth)[1])

    def _remember(self, key: PageId, body: Buffer) -> bytes:
        self._recent_bytes += len(body) + _ENTRY_BYTES
        if self._recent_bytes > _RECENT_BYTES:
            kept = list(self._recent.copy().items())
            self._recent = dict(kept[len(kept) // 4 + 1 :])
            self._recent_bytes = len(body) + sum(len(other) + _ENTRY_BYTES for other in self._recent.copy().values())
        copy = self._recent[key] = bytes(body)
        return copy

    def forget(self) -> None:
        """Drop the bodies that were kept as bases."""
        self._recent, self._recent_bytes = {}, 0


def _stored(view: FormView, key: PageId, wanted: PageId) -> _Stored:
    form = view.form(key)
    if form is None:
        raise MissingPageError(key, "" if key == wanted else f"it is a delta base of {wanted.hex()}")
    header = parse_header(key, form)
    return key, header, memoryview(form)[header.header_bytes :]


def _decode_chain(chain: Sequence[_Stored], body: Buffer, out: Octets | None) -> Buffer:
    """The body of the chain's first form, given the joined bodies of its last form's bases."""
    if out is not None and len(out) != chain[0][1].body_bytes:
        raise CorruptPageError(chain[0][0], "it is not of the size that its parent records")
    for key, header, payload in reversed(chain):
        try:
            body = _decode(header, payload, body, out)
        except (ValueError, IndexError, ZeroDivisionError, struct.error) as error:
            raise CorruptPageError(key, f"its payload cannot be decoded: {error}") from None
    if out is None or _array_behind(body) is out:
        return body
    out[:] = octets(body)
    return out.data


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
