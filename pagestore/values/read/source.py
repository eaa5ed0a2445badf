"""Reads what nodes point at: their data, the pages under their links, and the wires of their references."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any, NewType, Self

from pagestore.errors import FormatError, LimitError, PagestoreError
from pagestore.pages.page import Page, PageId
from pagestore.support.cycle_collector import paused_cycle_collector
from pagestore.support.records import unpack
from pagestore.trees.drafts import LABEL_BYTES
from pagestore.trees.reading import WORTH_THREADS, read_pages, require_room
from pagestore.trees.tree import Leaf, read_leaves
from pagestore.values.nodes import MAX_PAGE_ITEMS, SCALAR_TYPES, Data, Link, Node

if TYPE_CHECKING:
    from pagestore.values.read.root import StoredRoot

_WITHOUT_BYTES = NewType("_WITHOUT_BYTES", list[bool | int | float | str | None])


@contextmanager
def decoding() -> Iterator[None]:
    """For all reading of stored values. It turns the errors that malformed pages cause into `FormatError`.

    It also pauses Python's cycle collector, which would otherwise take most of a load's time.
    """
    try:
        with paused_cycle_collector():
            yield
    except PagestoreError:
        raise
    except (ValueError, TypeError, LookupError, AttributeError, ArithmeticError, RecursionError) as error:
        raise FormatError(f"a stored value is malformed ({type(error).__name__}: {error})") from error
    except MemoryError:
        raise LimitError("this value does not fit in memory; load a part of it with path=") from None


class Source:
    """The page that a node came from, which gives meaning to the node's links and wires."""

    def __init__(self, root: "StoredRoot", links: Sequence[PageId] = (), first_wire: int = 0) -> None:
        self.root = root
        self.reader = root.reader
        self.links = links
        self.first_wire = first_wire

    def open(self, page: Page, first_wire: int, schema: Any = Node) -> tuple[Any, Self]:
        """Another page's content, and the source for that."""
        content = unpack(memoryview(page.body)[LABEL_BYTES * len(page.links) :], schema)
        return content, type(self)(self.root, page.links, first_wire)

    def target(self, link: Link) -> PageId:
        """The page that a link leads to."""
        if not 0 <= link < len(self.links):
            raise FormatError("a stored value uses a link that its page does not have")
        return self.links[link]

    def data(self, data: Data) -> bytes:
        """All of the bytes, whether they are inline or under a link."""
        if isinstance(data, bytes):
            return data
        leaves = self.leaves(data)
        require_room(size := sum(leaf.size for leaf in leaves))
        bodies = []
        for leaf, page in zip(
            leaves, read_pages(self.reader, [leaf.id for leaf in leaves], large=size > WORTH_THREADS), strict=True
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
        """The list of `count` items that these bytes hold, checked against `schema`."""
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


def counted(values: list[Any], count: int) -> list[Any]:
    """The values, checked to be `count` in number."""
    if len(values) != count:
        raise FormatError(f"a stored column has {len(values)} values where {count} are expected")
    return values


def no_such_entry() -> FormatError:
    return FormatError("a stored value refers to a shared object that is not there")
