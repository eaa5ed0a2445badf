"""Chooses a page's stored form: whole, or a delta on which base.

A page's versions are numbered by age. Most are deltas on the version before; every 16th skips back 16
versions and every 256th skips back 256. So a read applies at most 45 deltas, and a change is stored at
most three times, however large the page that it is in. A byte budget ends a chain once it would be
slower to read than a few whole pages.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple

from pagestore.pages import zstd
from pagestore.pages.codecs import DICTIONARY, LANES, PATCH, RAW, ZSTD, dictionary, patch
from pagestore.pages.codecs.patch import changed_words, shares_runs
from pagestore.pages.codecs.whole import choose_lanes, encode_lanes
from pagestore.pages.form import MAX_RANK, Header, Recipe, least_rank, pack_form
from pagestore.pages.page import Buffer, Page, PageId, Positions, octets

_RADIX = 16
_MAX_AGE = _RADIX**3 - 1
_BUDGET_IN_WHOLE_PAGES = 2
_WORTH_PROBING, _TINY_SHARE = 128 << 10, 64
_MIN_COMPRESSED_BYTES = 160


class Base(NamedTuple):
    """A stored page that a new one may be a delta on."""

    id: PageId
    header: Header
    body: Buffer


def whole_form(page_id: PageId, page: Page, width: int = 0) -> bytes:
    """A form of the page that needs no other page. `width` is the size of its numbers, or 0 if it has none."""
    return form_without_bases(page_id, page, width, *encode_whole(page.body, width))


def form_without_bases(page_id: PageId, page: Page, width: int, codec: int, payload: Sequence[Buffer]) -> bytes:
    budget = _BUDGET_IN_WHOLE_PAGES * sum(map(len, payload))
    return pack_form(page_id, page, Recipe(codec, width, budget=budget), payload)


def first_size(header: Header) -> int:
    """The payload size of the form that began this chain of predicted forms. They all inherit its budget unspent."""
    return header.budget // _BUDGET_IN_WHOLE_PAGES


def next_age(previous: Header, position: int) -> int | None:
    """The age of the version after `previous`, or None if it should be whole."""
    if previous.age == 0:
        # Neighbouring pages start at different ages, so that their longer skips fall on different saves.
        return 1 + position % (_RADIX - 1)
    return previous.age + 1 if previous.age < _MAX_AGE else None


def base_for_age(age: int, previous: PageId, header_of: Callable[[PageId], Header]) -> PageId:
    """The version that one of this age skips back to."""
    skip = 1
    while age % (skip * _RADIX) == 0:
        skip *= _RADIX
    for _ in range(MAX_RANK):  # A damaged store may have a cycle.
        if (header := header_of(previous)).age <= age - skip or len(header.bases) != 1:
            break
        previous = header.bases[0]
    return previous


def most_changes(base: Header) -> int:
    """With more changed words than this, a patch would hardly ever fit the budget, and is not worth trying."""
    return base.budget // 3


def patch_form(
    page_id: PageId, page: Page, width: int, base: Base, age: int, positions: Positions | None = None
) -> bytes | None:
    """A delta that keeps every word in its place, or None if that does not pay.

    Given the `positions` that changed, it does not look at the base's body.
    """
    body = octets(page.body)
    if positions is None:
        positions = changed_words(octets(base.body), body, width, most_changes(base.header))
    if positions is None:
        return None
    payload = patch.encode(body, width, base.header.body_bytes, positions)
    return _delta_form(page_id, page, PATCH, width, [base], age, payload)


def dictionary_form(page_id: PageId, page: Page, width: int, bases: Sequence[Base], age: int) -> bytes | None:
    """A delta that also finds what moved, or None if that does not pay."""
    payload = dictionary.encode(page.body, [base.body for base in bases])
    return _delta_form(page_id, page, DICTIONARY, width, bases, age, payload)


def delta_form(page_id: PageId, page: Page, width: int, base: Base, age: int) -> bytes | None:
    """A patch where the numbers stayed in place, or else a dictionary delta."""
    form = patch_form(page_id, page, width, base, age) if width else None
    if form or not may_have_moved(page, width, base):
        return form
    return dictionary_form(page_id, page, width, [base], age)


def may_have_moved(page: Page, width: int, base: Base) -> bool:
    """False for a large page of numbers on which a dictionary delta would take long and save next to nothing."""
    if not width or len(page.body) < _WORTH_PROBING:
        return True
    is_tiny_whole = not base.header.bases and base.header.stored_bytes * _TINY_SHARE < len(base.body)
    return not is_tiny_whole and shares_runs(octets(base.body), octets(page.body), width)


def encode_whole(body: Buffer, width: int) -> tuple[int, list[Buffer]]:
    """The codec and payload for `body`, an array of `width`-byte numbers or, with a width of 0, anything."""
    if len(body) < _MIN_COMPRESSED_BYTES:
        return RAW, [body]
    if width and (lanes := choose_lanes(octets(body), width)):
        return LANES, encode_lanes(octets(body), width, lanes)
    frame = zstd.compress(body)
    return (ZSTD, [frame]) if len(frame) < len(body) else (RAW, [body])


def _delta_form(
    page_id: PageId, page: Page, codec: int, width: int, bases: Sequence[Base], age: int, payload: Sequence[Buffer]
) -> bytes | None:
    """The form, or None if its chain would be too deep, or its payload too large for the chain's budget or the page."""
    size = sum(map(len, payload))
    rank = least_rank(codec, [base.header.rank for base in bases])
    budget = max(base.header.budget for base in bases)
    if rank > MAX_RANK or size * 3 > budget or size * 3 > len(page.body) * 2:
        return None
    recipe = Recipe(codec, width, tuple(base.id for base in bases), rank, age, budget - size)
    return pack_form(page_id, page, recipe, payload)
