"""The tree of pages that lists a long sequence's leaves.

Where a node ends depends on its children's ids and not on their positions, so an insert changes only nearby nodes.
"""

import struct
from bisect import bisect_left, bisect_right
from collections.abc import Callable, Sequence
from itertools import accumulate, chain
from typing import NamedTuple

from pagestore.errors import FormatError, LimitError
from pagestore.pages.page import Page, PageId

MAX_LEAVES = 1 << 22

_ENTRY = struct.Struct("<QQ")
_MIN_FANOUT, _MAX_FANOUT = 16, 256
_MAX_HEIGHT = 8


class Leaf(NamedTuple):
    """An entry of a tree: a page of the sequence or, in a higher node, a node below."""

    id: PageId
    size: int  # in bytes or in items
    mark: int  # a few bytes of content, by which the next save recognises this leaf after it has moved


def build_tree(leaves: Sequence[Leaf], store: Callable[[Page], PageId]) -> PageId:
    """Give `store` each node of the tree over these leaves, and return the root's id."""
    if len(leaves) > MAX_LEAVES:
        raise LimitError(f"one value takes more than {MAX_LEAVES:,} pages; split it into several")
    for height in range(_MAX_HEIGHT):
        nodes, start = [], 0
        for stop, leaf in enumerate(leaves, 1):
            if stop == len(leaves) or stop - start == _MAX_FANOUT or (stop - start >= _MIN_FANOUT and leaf.id[0] < 4):
                children = leaves[start:stop]
                body = bytes([height]) + b"".join([_ENTRY.pack(size, mark) for _, size, mark in children])
                node = store(Page(body, tuple([child.id for child in children])))
                nodes.append(Leaf(node, sum([child.size for child in children]), children[0].mark))
                start = stop
        leaves = nodes
        if len(nodes) == 1:
            break
    return leaves[0].id


def read_leaves(root: PageId, read_many: Callable[[Sequence[PageId]], list[Page]]) -> list[Leaf]:
    """All the leaves under a root, in order. Raises `FormatError` if it is not the root of a tree."""
    level, height = [root], None
    while True:
        # Equal stretches of a sequence share a node, which is read once.
        children: dict[PageId, list[Leaf]] = {}
        distinct = list(dict.fromkeys(level))
        for at in range(0, len(distinct), _MAX_FANOUT):
            batch = distinct[at : at + _MAX_FANOUT]
            for node, page in zip(batch, read_many(batch), strict=True):
                height, children[node] = _open_node(root, page, height)
        _require_few(root, sum(map(len, map(children.__getitem__, level))), height)
        entries = list(chain.from_iterable(map(children.__getitem__, level)))
        if not height:
            return entries
        level, height = [entry.id for entry in entries], height - 1


class Extent(NamedTuple):
    """A page, and the range of its sequence that lies under it."""

    id: PageId
    start: int
    stop: int


def leaves_within(
    ranges: Sequence[tuple[PageId, int, int]], read_many: Callable[[Sequence[PageId]], list[Page]]
) -> list[list[Extent]]:
    """For each root, start and stop, the leaves that overlap that range. Only the nodes above those are read.

    All the trees are read together, a level at a time, so that a remote store is asked for much at once.
    """
    levels = [[Extent(root, 0, -1)] for root, _, _ in ranges]  # A root's size is not known before it is read.
    heights: dict[int, int | None] = dict.fromkeys(range(len(ranges)))  # of the trees that are not done
    while heights:
        distinct = list(dict.fromkeys(node.id for number in heights for node in levels[number]))
        pages = dict(zip(distinct, read_many(distinct), strict=True))
        for number, height in list(heights.items()):
            (root, start, stop), below = ranges[number], []
            for node in levels[number]:
                height, children = _open_node(root, pages[node.id], height)
                ends = list(accumulate([child.size for child in children], initial=node.start))
                if node.stop not in (-1, ends[-1]):
                    raise FormatError(f"the sizes in the tree under page {root.hex()} do not add up")
                wanted = range(max(bisect_right(ends, start) - 1, 0), min(bisect_left(ends, stop), len(children)))
                below += [Extent(children[at].id, ends[at], ends[at + 1]) for at in wanted]
                _require_few(root, len(below), height)
            levels[number] = below
            if height and below:
                heights[number] = height - 1
            else:
                del heights[number]
    return levels


def _open_node(root: PageId, page: Page, height: int | None) -> tuple[int, list[Leaf]]:
    """A node's height, which must be `height` if that is given, and its children."""
    body, links, _ = page
    well_formed = 0 < len(links) <= _MAX_FANOUT and len(body) == 1 + _ENTRY.size * len(links)
    if not well_formed or body[0] >= _MAX_HEIGHT or height not in (None, body[0]):
        raise FormatError(f"the tree under page {root.hex()} has a malformed node")
    pairs = zip(links, _ENTRY.iter_unpack(body[1:]), strict=True)
    return body[0], [Leaf(link, size, mark) for link, (size, mark) in pairs]


def _require_few(root: PageId, children: int, height: int | None) -> None:
    """`children` is how many the nodes at this height have between them."""
    if children > MAX_LEAVES // (_MIN_FANOUT if height else 1) + 1:
        raise LimitError(f"the tree under page {root.hex()} has more than {MAX_LEAVES:,} leaves")
