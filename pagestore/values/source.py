"""A stored page of nodes, and what its nodes' links lead to."""

import os
from collections.abc import Iterator, Sequence
from typing import Any, Self

from pagestore.errors import FormatError, LimitError
from pagestore.pages.page import Page, PageId
from pagestore.pages.reader import PageReader
from pagestore.records import unpack
from pagestore.trees.drafts import LABEL_BYTES
from pagestore.trees.reading import read_pages
from pagestore.trees.tree import Leaf, read_leaves
from pagestore.values.nodes import MAX_PAGE_ITEMS, SCALAR_TYPES, Data, Link, Node

_MEMORY_BYTES = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
_WITHOUT_BYTES = list[bool | int | float | str | None]


class Source:
    """The links of the page that a node came from, and the means to follow them."""

    def __init__(self, reader: PageReader, links: Sequence[PageId] = ()) -> None:
        self.reader = reader
        self.links = links

    def open(self, page: Page, schema: Any = Node) -> tuple[Any, Self]:
        """A page's content, and the source for that content's links."""
        content = unpack(memoryview(page.body)[LABEL_BYTES * len(page.links) :], schema)
        return content, type(self)(self.reader, page.links)

    def target(self, link: Link) -> PageId:
        if not 0 <= link < len(self.links):
            raise FormatError("a stored value uses a link that its page does not have")
        return self.links[link]

    def follow(self, link: Link) -> tuple[Node, Self]:
        return self.open(self.reader.read(self.target(link)))

    def data(self, data: Data) -> bytes:
        if isinstance(data, bytes):
            return data
        leaves = self.leaves(data)
        require_room(sum(leaf.size for leaf in leaves))
        bodies = []
        for leaf, page in zip(
            leaves, read_pages(self.reader, [leaf.id for leaf in leaves], large=len(leaves) > 4), strict=True
        ):
            if len(page.body) != leaf.size:
                raise FormatError(f"page {leaf.id.hex()} is not of the size that its tree records")
            bodies.append(page.body)
        return b"".join(bodies)

    def scalars(self, data: Data, count: int) -> list[Any]:
        packed = self.data(data)
        try:
            values = unpack(packed, _WITHOUT_BYTES)
        except FormatError:  # msgspec has no schema for text and bytes together, so that takes a pass of its own.
            values = unpack(packed, list)
            if not SCALAR_TYPES.issuperset(map(type, values)):
                raise
        return counted(values, count)

    def listed(self, data: Data, count: int, schema: Any = list) -> list[Any]:
        values: list[Any] = unpack(self.data(data), schema)
        return counted(values, count)

    def leaves(self, link: Link, items: int | None = None) -> list[Leaf]:
        """A tree's leaves, which for a collection are checked against its number of `items`."""
        leaves = read_leaves(self.target(link), self.reader.read_many)
        if items is not None:
            sizes = [leaf.size for leaf in leaves]
            if sum(sizes) != items or not 0 < min(sizes) <= max(sizes) <= MAX_PAGE_ITEMS:
                raise FormatError("the pages of a stored collection do not add up to its length")
        return leaves

    def chunks(self, leaves: Sequence[Leaf]) -> Iterator[tuple[Node, int, Self]]:
        for leaf, page in zip(leaves, read_pages(self.reader, [leaf.id for leaf in leaves]), strict=True):
            node, source = self.open(page)
            yield node, leaf.size, source


def require_room(size: int) -> None:
    if size > _MEMORY_BYTES:
        raise LimitError(
            f"a stored value takes {size:,} bytes, more than this machine's memory; load a part with path="
        )


def counted(values: list[Any], count: int) -> list[Any]:
    if len(values) != count:
        raise FormatError(f"a stored column has {len(values)} values where {count} are expected")
    return values
