"""Turns stored forms back into pages, and checks each page against its id."""

import struct
from collections import Counter
from collections.abc import Callable, Sequence
from functools import cached_property
from typing import TypeAlias

from pagestore.errors import CorruptPageError, MissingPageError
from pagestore.pages.backend import FormSource, FormView
from pagestore.pages.codecs import CODECS, PREDICTED
from pagestore.pages.codecs.patch import array_behind
from pagestore.pages.form import MAX_RANK, Header, parse_header
from pagestore.pages.graph import bases_first
from pagestore.pages.page import Buffer, Octets, Page, PageId, octets, page_id, parse_id, preamble
from pagestore.pages.recent import RecentPages
from pagestore.pages.smallest import can_predict_from
from pagestore.pages.workers import parallel_map
from pagestore.support.limits import memory_limit

_REMEMBERED_BYTES = 48 << 20
_OWN_RECENT_BYTES = 96 << 20  # enough for each thread to read one chain of predicted forms in order
_ENTRY_BYTES = 256  # about what Python adds to each body that is kept
_MOST_BYTES_FOR_BASES = 1 << 30

_Stored: TypeAlias = tuple[PageId, Header, Buffer]  # a form, with its payload


class _TooDeepError(Exception):
    """A chain is deeper than the rank rule allows, so it must be read by the slower way that does not recurse."""


class PageReader:
    """The `StatePageProvider` over any backend's forms."""

    remembered_page_bytes = 0

    def __init__(self, source: FormSource, recent: RecentPages | None = None) -> None:
        """Readers that share `recent` speed each other up. By default a reader has its own."""
        self.source = source
        if recent is not None:
            self.recent = recent
        self._remembered: dict[PageId, bytes] = {}  # bodies that may be bases
        self._remembered_bytes = 0

    @cached_property
    def recent(self) -> RecentPages:
        return RecentPages(min(memory_limit() // 8, _OWN_RECENT_BYTES))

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
            _check(wanted, header, body)
        else:
            if not (header.codec == PREDICTED and header.bases):  # `_rebuild_predicted` has checked those.
                _check(wanted, header, body)
        if 0 < len(body) <= self.remembered_page_bytes:
            self._remember(wanted, body)
        return Page(body, header.links, header.domain)

    def read_many(self, wanted: Sequence[PageId], *, large: bool = False) -> list[Page]:
        """Threads pay only for `large` pages. On small ones they just take turns at the GIL."""
        self.source.prefetch(wanted)
        return parallel_map(self.read, wanted) if large else list(map(self.read, wanted))

    def _rebuild(self, view: FormView, wanted: PageId, out: Octets | None, depth: int) -> tuple[Header, Buffer]:
        """The page's header and its unchecked body. `depth` is how much of the rank limit the deltas above it use."""
        chain: list[_Stored] = []
        current = wanted
        while True:
            chain.append(_stored(view, current, wanted))
            header = chain[-1][1]
            if not header.bases:
                return chain[0][1], _decode_chain(chain, [], out)
            if header.codec == PREDICTED:
                body = self.recent.get(current) or self._rebuild_predicted(view, chain[-1])
                return chain[0][1], _decode_chain(chain[:-1], [body], out) if chain[:-1] else _placed(wanted, body, out)
            depth += CODECS[header.codec].rank_steps[len(header.bases)]
            if depth > MAX_RANK:
                raise _TooDeepError
            if len(header.bases) != 1 or header.bases[0] in self._remembered:
                return chain[0][1], _decode_chain(chain, [self._base(view, base, depth) for base in header.bases], out)
            current = header.bases[0]

    def _rebuild_deep(self, view: FormView, wanted: PageId, out: Octets | None) -> tuple[Header, Buffer]:
        """For a chain that is deeper than the rank rule allows, as format 1 stores can have."""
        top = _stored(view, wanted, wanted)
        bases, _ = _decode_bases(view, top, self._remembered.get, lambda key, _, body: self._remember(key, body))
        return top[1], _decode_chain([top], [bases[base] for base in top[1].bases], out)

    def _rebuild_predicted(self, view: FormView, top: _Stored) -> bytes:
        """The checked body. It is kept with its bases, which are checked too, for the read of its next version."""
        wanted, header, _ = top

        def check_if_kept(key: PageId, its_header: Header, body: bytes) -> None:
            if key in header.bases:
                _check(key, its_header, body)

        bases, used = _decode_bases(view, top, self.recent.get, check_if_kept)
        body = bytes(_decode_chain([top], [bases[base] for base in header.bases], None))
        _check(wanted, header, body)
        if can_predict_from(header):
            self.recent.advance(bases | {wanted: body}, used)
        else:  # Its chain ends here, so one who reads in order has no more use for any of it.
            self.recent.advance({} if used else {wanted: body}, used)
        return body

    def _base(self, view: FormView, base: PageId, depth: int) -> bytes:
        """A base's body, which is remembered: neighbouring pages with two bases share one, all down their chains."""
        return self._remembered.get(base) or self._remember(base, self._rebuild(view, base, None, depth)[1])

    def _remember(self, key: PageId, body: Buffer) -> bytes:
        self._remembered_bytes += len(body) + _ENTRY_BYTES
        if self._remembered_bytes > _REMEMBERED_BYTES:
            kept = list(self._remembered.copy().items())
            self._remembered = dict(kept[len(kept) // 4 + 1 :])
            self._remembered_bytes = len(body) + sum(
                len(other) + _ENTRY_BYTES for other in self._remembered.copy().values()
            )
        copy = self._remembered[key] = bytes(body)
        return copy

    def forget(self) -> None:
        """Drop the bodies that were kept as bases."""
        self._remembered, self._remembered_bytes = {}, 0


def _stored(view: FormView, key: PageId, wanted: PageId) -> _Stored:
    form = view.form(key)
    if form is None:
        raise MissingPageError(key, "" if key == wanted else f"it is a delta base of {wanted.hex()}")
    header = parse_header(key, form)
    return key, header, memoryview(form)[header.header_bytes :]


def _check(key: PageId, header: Header, body: Buffer) -> None:
    if page_id(body, header.links, header.domain) != key:
        raise CorruptPageError(key, "its bytes do not match its id")


def _decode_bases(
    view: FormView,
    top: _Stored,
    known: Callable[[PageId], bytes | None],
    on_decoded: Callable[[PageId, Header, bytes], object],
) -> tuple[dict[PageId, bytes], list[PageId]]:
    """The bodies of a form's bases, and the pages under it whose bodies were `known`.

    Where bases are shared, recursion takes exponential time. This decodes each form once, and keeps its body while it
    is needed.
    """
    wanted = top[0]
    bodies: dict[PageId, bytes] = {}
    forms = {wanted: top}

    def bases_of(key: PageId) -> tuple[PageId, ...]:
        if key != wanted:
            if (body := known(key)) is not None:
                bodies[key] = body
                return ()
            forms[key] = _stored(view, key, wanted)
        return forms[key][1].bases

    *under, _ = bases_first([wanted], bases_of)
    used = list(bodies)
    uses = Counter(base for _, header, _ in forms.values() for base in header.bases)
    for key in filter(forms.__contains__, under):
        header = forms[key][1]
        bodies[key] = bytes(_decode_chain([forms[key]], [bodies[base] for base in header.bases], None))
        on_decoded(key, header, bodies[key])
        for base in header.bases:
            uses[base] -= 1
            if not uses[base]:
                del bodies[base]
        if sum(map(len, bodies.values())) > _MOST_BYTES_FOR_BASES:
            raise CorruptPageError(wanted, "its delta bases are too many to hold in memory")
    return bodies, used


def _decode_chain(chain: Sequence[_Stored], bases: Sequence[Buffer], out: Octets | None) -> Buffer:
    """The body of the chain's first form, given the bodies of its last form's bases."""
    for key, header, payload in reversed(chain):
        size = header.body_bytes
        room = out if out is not None and len(out) == size else None
        try:
            bases = [CODECS[header.codec].decode(payload, header.width, size, bases, room)]
            if len(bases[0]) != size:
                raise ValueError("it is not of the size that its header records")
        except (ValueError, IndexError, ZeroDivisionError, struct.error) as error:
            raise CorruptPageError(key, f"its payload cannot be decoded: {error}") from None
    return _placed(chain[0][0], bases[0], out)


def _placed(key: PageId, body: Buffer, out: Octets | None) -> Buffer:
    """The body, copied into `out` unless there is none or it was decoded there."""
    if out is None or array_behind(body) is out:
        return body
    if len(out) != len(body):
        raise CorruptPageError(key, "it is not of the size that its parent records")
    out[:] = octets(body)
    return out.data
