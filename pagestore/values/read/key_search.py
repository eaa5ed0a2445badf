"""Finds the pages of a long dict's keys that are worth decoding first, from their bytes alone."""

from collections.abc import Container, Iterator, Sequence
from itertools import accumulate, islice
from typing import Any

import numpy as np

from pagestore.pages.page import Buffer, octets
from pagestore.support.records import pack
from pagestore.trees.reading import read_pages

_PAGES_PER_SEARCH = 32
_MAX_NEEDLES = 100  # With more, decoding every page is quicker.


def likely_first(keys: Any, wanted: Sequence[Any], found: Container[Any] = ()) -> Iterator[int]:
    """The number of every page of a `PagedColumn`, starting with those whose bytes hold a wanted key.

    The search for a key ends when the caller adds it to `found`.
    """
    sought: list[Any] = [key for key in wanted if type(key) is int and abs(key) < 2**63]
    sought += [key for key in wanted if type(key) is str and key.isprintable()]
    later = []
    pages = enumerate(read_pages(keys.source.reader, [leaf.id for leaf in keys.leaves]))
    while batch := list(islice(pages, _PAGES_PER_SEARCH)):
        needles = [pack(key) for key in sought if key not in found]
        likely = _containing([page.body for _, page in batch], needles)
        for index, (number, page) in enumerate(batch):
            if index in likely:
                keys.page(number, page)
                yield number
            else:
                later.append((number, page))
    # A key can equal one of another type, as 1.0 equals 1, so its bytes prove nothing by their absence.
    for number, page in later:
        keys.page(number, page)
        yield number


def _containing(bodies: list[Buffer], needles: list[bytes]) -> set[int]:
    """The bodies that may hold a needle. NumPy finds a byte ten times as fast as `in` finds a few."""
    found: set[int] = set()
    if len(needles) <= _MAX_NEEDLES:
        data, ends = octets(b"".join(bodies)), list(accumulate(map(len, bodies)))
        for needle in needles:
            places = np.flatnonzero(data == needle[-1])
            for back, byte in enumerate(needle[-2:-9:-1], 1):
                places = places[data.take(places - back, mode="clip") == byte]
            found.update(np.searchsorted(ends, places, "right").tolist())
    return found
