"""A stored page of nodes, and what its nodes' links lead to."""

from collections.abc import Iterator, Sequence
from typing import Any, Self

from pagestore.errors import FormatError
from pagestore.pages.page import Page, PageId
from pagestore.pages.reader import PageReader
from pagestore.paging.drafts import LABEL_BYTES
from pagestore.paging.reading import read_blob, read_pages
from pagestore.paging.tree import Leaf, read_leaves
from pagestore.state.nodes import Data, Link, Node, unpack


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
        return data if isinstance(data, bytes) else read_blob(self.reader, self.target(data))

    def listed(self, data: Data, count: int, schema: Any = list) -> list[Any]:
        values: list[Any] = unpack(self.data(data), schema)
        return counted(values, count)

    def leaves(self, link: Link) -> list[Leaf]:
        return read_leaves(self.target(link), self.reader.read_many)

    def chunks(self, leaves: Sequence[Leaf]) -> Iterator[tuple[Node, int, Self]]:
        for leaf, page in zip(leaves, read_pages(self.reader, [leaf.id for leaf in leaves]), strict=True):
            node, source = self.open(page)
            yield node, leaf.size, source


def counted(values: list[Any], count: int) -> list[Any]:
    if len(values) != count:
        raise FormatError(f"a stored column has {len(values)} values where {count} are expected")
    return values
