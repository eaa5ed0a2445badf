"""Finds a decision's position by its key's hash.

Random keys would rewrite most of one sorted tree at every commit. So the index is a few sorted tiers, each at least
four times the size of the next, and new keys are merged upwards only now and then.
"""

from collections.abc import Iterator, Sequence
from typing import Self

import numpy as np
from blake3 import blake3

from pagestore.pages.page import Buffer, Page, PageId
from pagestore.pages.reader import PageReader
from pagestore.support.records import Record, pack
from pagestore.trees.drafts import Array
from pagestore.trees.reading import read_pages
from pagestore.trees.tree import Leaf, build_tree, read_leaves
from pagestore.trees.writer import DraftWriter
from pagestore.values.read.source import decoding

_PER_PAGE = 4096
_IN_HEAD = 48
_GROWTH = 4


class Tier(Record):
    """A tree of pages that hold hashes of keys in order, each with its decision's position."""

    root: PageId
    size: int
    limit: int  # positions from here on were rewound, and no longer count


TierCache = dict[PageId, Array]
"""Whole tiers by root, each as a row of hashes above a row of positions. Checking a batch needs nearly all of one."""


def hash_keys(keys: Sequence[str | int]) -> Array:
    return np.frombuffer(b"".join([blake3(key).digest(8) for key in map(pack, keys)]), "<u8")


class KeyIndex(Record):
    tiers: list[Tier] = []  # noqa: RUF012  Oldest first.
    recent: list[tuple[int, int]] = []  # noqa: RUF012  Hash and position, until there are enough for a tier.

    def candidates(self, reader: PageReader, hashes: Array, cache: TierCache) -> Iterator[tuple[int, int]]:
        """Each index into `hashes` with a position that has that hash."""
        yield from _matches(_sorted(np.array(self.recent, np.uint64).reshape(-1, 2).T), hashes)
        for tier in reversed(self.tiers):
            if tier.root in cache or len(hashes) * _PER_PAGE > tier.size * 4:
                pairs = _whole(reader, tier, cache)
            else:
                leaves = read_leaves(tier.root, reader.read_many)
                marks = np.array([leaf.mark for leaf in leaves], np.uint64)
                wanted = np.unique(np.maximum(marks.searchsorted(hashes, "right") - 1, 0))
                pairs = _read(reader, [leaves[number] for number in wanted])
            yield from (match for match in _matches(pairs, hashes) if match[1] < tier.limit)

    def extended(self, reader: PageReader, writer: DraftWriter, hashes: Array, start: int, cache: TierCache) -> Self:
        end = start + len(hashes)
        if len(self.recent) + len(hashes) <= _IN_HEAD:
            return type(self)(self.tiers, [*self.recent, *zip(hashes.tolist(), range(start, end), strict=True)])
        parts = [
            np.array(self.recent, np.uint64).reshape(-1, 2).T,
            np.stack((hashes, np.arange(start, end, dtype="u8"))),
        ]
        tiers = self.tiers.copy()
        while tiers and tiers[-1].size < _GROWTH * sum(part.shape[1] for part in parts):
            tier = tiers.pop()
            pairs = _whole(reader, tier, cache)
            parts.append(pairs[:, pairs[1] < tier.limit])
        merged = _sorted(np.concatenate(parts, axis=1))
        tiers.append(Tier(_write(writer, merged), merged.shape[1], end))
        for root in cache.keys() - {tier.root for tier in tiers}:
            del cache[root]
        cache[tiers[-1].root] = merged
        return type(self)(tiers)

    def before(self, end: int) -> Self:
        """Without the positions from `end` on. It reads and writes nothing, so a fork stays cheap."""
        starts = [0, *(tier.limit for tier in self.tiers)]
        tiers = [Tier(t.root, t.size, min(t.limit, end)) for t, s in zip(self.tiers, starts, strict=False) if s < end]
        return type(self)(tiers, [pair for pair in self.recent if pair[1] < end])


def _sorted(pairs: Array) -> Array:
    return np.take(pairs, np.argsort(pairs[0], kind="stable"), axis=1)


def _matches(pairs: Array, hashes: Array) -> Iterator[tuple[int, int]]:
    firsts = pairs[0].searchsorted(hashes)
    if pairs.size:
        for index in np.flatnonzero(pairs[0].take(firsts, mode="clip") == hashes).tolist():
            stop = pairs[0].searchsorted(hashes[index], "right")
            yield from ((index, position) for position in pairs[1, firsts[index] : stop].tolist())


def _whole(reader: PageReader, tier: Tier, cache: TierCache) -> Array:
    if tier.root not in cache:
        cache[tier.root] = _read(reader, read_leaves(tier.root, reader.read_many))
    return cache[tier.root]


def _read(reader: PageReader, leaves: Sequence[Leaf]) -> Array:
    with decoding():
        return np.concatenate([_pairs(page.body) for page in read_pages(reader, [leaf.id for leaf in leaves])], axis=1)


def _pairs(body: Buffer) -> Array:
    return np.frombuffer(body, np.uint8).reshape(16, -1).T.copy().view("<u8").T


def _write(writer: DraftWriter, pairs: Array) -> PageId:
    leaves, start = [], 0
    while start < pairs.shape[1]:
        # Equal hashes stay on one page.
        stop = int(pairs[0].searchsorted(pairs[0, min(start + _PER_PAGE, pairs.shape[1]) - 1], "right"))
        # Byte by byte, since the high bytes of sorted hashes and of positions compress.
        planes = np.ascontiguousarray(pairs[:, start:stop].T, "<u8").view(np.uint8).T.tobytes()
        leaves.append(Leaf(writer.write_page(Page(planes)), stop - start, int(pairs[0, start])))
        start = stop
    return build_tree(leaves, writer.write_page)
