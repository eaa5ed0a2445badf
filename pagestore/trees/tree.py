"""The tree of pages that lists a long sequence's leaves. Nodes end at ids of a certain kind, so edits stay local."""

import struct
from collections.abc import Callable, Sequence
from itertools import chain
from typing import NamedTuple

from pagestore.errors import FormatError, LimitError
from pagestore.pages.page import Page, PageId

MAX_LEAVES = 1 << 22

_ENTRY = struct.Struct("<QQ")
_MIN_FANOUT, _MAX_FANOUT = 16, 256
_MAX_HEIGHT = 8


class Leaf(NamedTuple):
    id: PageId
    size: int  # in bytes or in items
    mark: int  # a few bytes of content, by which the next save recognises this leaf after it has moved


def build_tree(leaves: Sequence[Leaf], store: Callable[[Page], PageId]) -> PageId:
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
    level, height = [root], None
    while True:
        # Equal stretches of a sequence share a node, which is read once.
        children: dict[PageId, list[Leaf]] = {}
        distinct = list(dict.fromkeys(level))
        for at in range(0, len(distinct), _MAX_FANOUT):
            batch = distinct[at : at + _MAX_FANOUT]
            for node, (body, links, _) in zip(batch, read_many(batch), strict=True):
                well_formed = 0 < len(links) <= _MAX_FANOUT and len(body) == 1 + _ENTRY.size * len(links)
                if not well_formed or body[0] >= _MAX_HEIGHT or height not in (None, body[0]):
                    raise FormatError(f"the tree under page {root.hex()} has a malformed node")
                height = body[0]
                pairs = zip(links, _ENTRY.iter_unpack(body[1:]), strict=True)
                children[node] = [Leaf(link, size, mark) for link, (size, mark) in pairs]
        if sum(map(len, map(children.__getitem__, level))) > MAX_LEAVES // (_MIN_FANOUT if height else 1) + 1:
            raise LimitError(f"the tree under page {root.hex()} has more than {MAX_LEAVES:,} leaves")
        entries = list(chain.from_iterable(map(children.__getitem__, level)))
        if not height:
            return entries
        level, height = [entry.id for entry in entries], height - 1
