"""Holds stored forms against the rank rule of docs/format.md, with a parser and a walk of its own."""

import struct
from typing import NamedTuple

from pagestore import DamageError, Store
from pagestore.store import backend_of

_FIXED = struct.Struct("<BBBBBHIII")
_ID_BYTES = 32
_HIGHEST_RANK = 63
_LEAST_RISE = {1: 1, 2: 6}  # by the number of bases
_PREDICTED, _PREDICTED_RISE = 5, 4
_LOOKS = 3


class _Form(NamedTuple):
    codec: int
    rank: int
    bases: list[bytes]
    links: list[bytes]


def require_ranked(store: Store, head_name: str) -> None:
    """Beside a collector one look can mix forms that were never stored together, so a breach must show each time."""
    breaches = rank_breaches(store, head_name)
    for _ in range(_LOOKS - 1):
        breaches = breaches and breaches & rank_breaches(store, head_name)
    assert not breaches, f"{len(breaches)} forms of {head_name} break the rank rule: {min(breaches)}"


def rank_breaches(store: Store, head_name: str) -> set[str]:
    forms, breaches = _forms_read_by(store, head_name), set()
    for page_id, (codec, rank, bases, _) in forms.items():
        below = [forms[base].rank for base in bases if base in forms]
        rise = _PREDICTED_RISE if codec == _PREDICTED else _LEAST_RISE.get(len(bases), 0)
        lowest = max(below, default=0) + rise if bases else 0
        if not lowest <= rank <= (_HIGHEST_RANK if bases else 0):
            breaches.add(f"page {page_id.hex()} has rank {rank}, on bases of ranks {below}")
    return breaches


def _forms_read_by(store: Store, head_name: str) -> dict[bytes, _Form]:
    """On S3 each head has an index of its own, and two heads may read different forms of one page."""
    head = backend_of(store).head(head_name)
    source, forms = backend_of(store).source(head), {}
    level = {(root, True) for root in head.roots}  # A page, and whether its links count. Those of a mere base do not.
    seen = set(level)
    while level:
        unread = sorted({page_id for page_id, _ in level} - forms.keys())
        source.prefetch(unread)
        with source.view() as view:
            for page_id in unread:
                try:
                    stored = view.form(page_id)
                except DamageError:  # It was collected since the head was read, or else verify will name it.
                    continue
                if stored is not None:
                    forms[page_id] = _parsed(stored)
        found = [(forms[page_id], is_linked) for page_id, is_linked in level if page_id in forms]
        level = {(base, False) for form, _ in found for base in form.bases}
        level |= {(link, True) for form, is_linked in found if is_linked for link in form.links}
        level -= seen
        seen |= level
    return forms


def _parsed(stored: bytes) -> _Form:
    codec, _, rank, bases, *_, links = _FIXED.unpack_from(stored)
    starts = range(_FIXED.size, _FIXED.size + (bases + links) * _ID_BYTES, _ID_BYTES)
    ids = [bytes(stored[at : at + _ID_BYTES]) for at in starts]
    return _Form(codec, rank, ids[:bases], ids[bases:])
