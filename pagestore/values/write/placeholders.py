"""Values that stand in a state for content which is already encoded."""

from typing import TYPE_CHECKING, Any

from pagestore.trees.drafts import PageDraft
from pagestore.values.handler import Handler
from pagestore.values.handlers import Placeholder
from pagestore.values.nodes import Node
from pagestore.values.write.page import ColumnPlace

if TYPE_CHECKING:
    from pagestore.values.write.encoder import Encoder


class Unread(Placeholder):
    """A long value, or a view, that `update` has no reason to read. It has the handler of the real one."""

    cls: type
    layout: Any  # for an array

    def encode(self, encoder: "Encoder", place: ColumnPlace, encode: Any = None) -> Node:
        """The node for this value. For a table's rows, `encode` stores them as themselves and not as references."""
        raise NotImplementedError


class Sealed(Placeholder):
    """A value that its owner promises never to change. It is encoded once, and loads as the value itself.

    It must be a tree of plain data that shares nothing with the rest of the state.
    """

    handler = Handler("sealed", "sealed", object, mutable=False, leaf=True)

    def __init__(self, value: Any) -> None:
        self.value = value
        self.draft: PageDraft | None = None
