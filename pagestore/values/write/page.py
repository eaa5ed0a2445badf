"""Collects one page's links while its nodes are being made."""

import zlib
from typing import Any, NamedTuple

import msgspec

from pagestore.support.records import pack
from pagestore.trees.drafts import LABEL_BYTES, BlobDraft, Draft, PageDraft
from pagestore.values.nodes import Data, Elsewhere, Link, Node

INLINE_BYTES = 64 << 10
_OWN_PAGE_BYTES = 8 << 10


class ColumnPlace(NamedTuple):
    """Where a column is in the state.

    The path only makes links' labels, by which a page is paired with its earlier version. So it need not be exact, but
    it should be the same at the next save.
    """

    path: str = ""
    depth: int = 0
    names: list[Any] | None = None  # each value's key, if it is in a dict

    def field(self, name: object) -> "ColumnPlace":
        return ColumnPlace(f"{self.path}/{name}", self.depth + 1, self.names)

    def inside(self, names: list[Any] | None = None) -> "ColumnPlace":
        return ColumnPlace(self.path + "/", self.depth + 1, names)

    def row(self, index: int) -> "ColumnPlace":
        name = self.names and self.names[index]
        named = (type(name) is str and len(name) < 200) or (type(name) is int and abs(name) < 2**64)
        return ColumnPlace(f"{self.path}{name!a}" if named else self.path, self.depth)


class PageBuilder:
    """One page that is being made."""

    def __init__(self, first_wire: int = 0, inline_bytes: int = INLINE_BYTES) -> None:
        self.first_wire = first_wire  # References count from here, so that a page does not change when another does.
        self.inline_bytes = inline_bytes
        self.inline_numbers = INLINE_BYTES // 4
        self.children: list[Draft] = []
        self._labels: list[bytes] = []
        self._uses: dict[str, int] = {}

    def link(self, draft: Draft, place: ColumnPlace, role: str) -> Link:
        """Add a child page, with a label made from its place and its `role` in the node."""
        name = f"{place.path}:{role}"
        use = self._uses[name] = self._uses.get(name, -1) + 1
        self._labels.append(zlib.crc32(ascii((name, use)).encode()).to_bytes(LABEL_BYTES, "little"))
        self.children.append(draft)
        return len(self.children) - 1

    def data(self, data: bytes, place: ColumnPlace, role: str) -> Data:
        return data if len(data) <= self.inline_bytes else self.link(BlobDraft([data]), place, role)

    def set_apart(self, node: Node, links_before: int, place: ColumnPlace) -> Any:
        """Give a sizeable node a page of its own, so that reading its siblings does not read it."""
        packed = pack(node)
        if len(packed) < _OWN_PAGE_BYTES or len(self.children) > links_before:
            return msgspec.Raw(packed)
        return Elsewhere(self.link(PageDraft(packed, []), place, "page"))

    def finish(self, content: object) -> PageDraft:
        """The page's draft: its links' labels, and then the packed content."""
        return PageDraft(b"".join([*self._labels, pack(content)]), self.children)
