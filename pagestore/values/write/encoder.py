"""One pass over a state that turns its values into nodes, a column at a time.

This module tells kinds of values apart and writes references; `containers` and `leaves` lay the values out.
"""

from collections.abc import Callable
from types import SimpleNamespace
from typing import Any, TypeAlias

import numpy as np

from pagestore.support.records import pack
from pagestore.trees.drafts import Array
from pagestore.values import nodes
from pagestore.values.addresses import FEW
from pagestore.values.bulk import Tags, as_list, deal, number_flags, number_types
from pagestore.values.handler import Handler, RefusedError
from pagestore.values.handlers import SCALAR, TUPLE
from pagestore.values.nodes import SCALAR_TYPES, Data, Node
from pagestore.values.write import containers, leaves
from pagestore.values.write.graph import SHALLOW, LiveGraph, Tree
from pagestore.values.write.memo import Memo
from pagestore.values.write.page import ColumnPlace, PageBuilder
from pagestore.values.write.placeholders import Sealed

Encode: TypeAlias = Callable[[Any, list[Any], ColumnPlace], Node]

_SEALED_INLINE_BYTES = 1 << 20
_WORTH_A_GUESS = 1024
_NO_WIRES = np.zeros(0, "<i4")


class Encoder:
    """Makes nodes, and collects the links and wires that they need."""

    def __init__(self, graph: LiveGraph, memo: Memo) -> None:
        self.graph = graph
        self.classifier = graph.classifier
        self.memo = memo
        self.page = PageBuilder()
        self.wire_count = self.reference_count = 0
        self.changeable = 0  # counts the columns whose values could change while keeping their addresses
        self.met: set[Handler] = set()
        self.as_in_format_1 = True  # False once anything is laid out in a way that format 1 lacked
        self._wires: list[Tags] = []
        self.classifier.start_pass()

    def column(self, values: list[Any], place: ColumnPlace) -> Node:
        """The node for any values. Those that are entries become references."""
        if len(values) < 2 * FEW and SCALAR_TYPES.issuperset(types := set(map(type, values))):
            return leaves.scalars(self, values, list(types), place)
        if len(values) >= _WORTH_A_GUESS and (wires := self.graph.all_entries(values)) is not None:
            return self.references(wires)
        typed = number_types(values)
        if SCALAR_TYPES.issuperset(typed[0]):
            return leaves.scalars(self, values, typed[0], place)
        groups = self.classifier.number(values, typed)
        entries = self.graph.entries(values, groups[0])
        if entries is None:
            return self.split(groups, self.contents, values, place)

        def referred_or_not(referred: bool, group: list[Any], place: ColumnPlace) -> Node:
            if not referred:
                return self.split(self.classifier.number(group), self.contents, group, place)
            return self.references(
                [n for n in entries if n >= 0] if isinstance(entries, list) else entries[entries >= 0]
            )

        flags = [entry >= 0 for entry in entries] if isinstance(entries, list) else entries >= 0
        return self.split(number_flags(flags), referred_or_not, values, place)

    def contents(self, handler: Handler, values: list[Any], place: ColumnPlace) -> Node:
        """The node for values of one handler. It holds the values themselves, even if they are entries."""
        if handler is SCALAR:
            return leaves.scalars(self, values, number_types(values)[0], place)
        self.graph.note(handler, values, place.depth)
        self.changeable += handler.mutable or place.depth >= SHALLOW or not _is_constant(handler)
        self.met.add(handler)
        if handler.kind == "container":
            return containers.containers(self, handler, values, place)
        if handler.cls is np.ndarray:
            return leaves.arrays(self, values, place)
        if handler.kind == "number":
            return leaves.numpy_scalars(self, values, place)
        if handler.kind == "sealed":
            return leaves.rows_of([self._sealed(value, place.row(index)) for index, value in enumerate(values)])
        return self.by_state(handler, values, place)

    def by_state(self, handler: Handler, values: list[Any], place: ColumnPlace) -> Node:
        """The node for values that are stored as their states."""
        if handler.is_attributes and (fields := self.graph.fields(values)):
            columns = [self.column(column, place.field(key)) for key, column in zip(*fields, strict=True)]
            return nodes.Instances(handler.kind, handler.class_name, nodes.Table(fields.keys, columns))  # type: ignore[arg-type]
        states = self.classifier.states(handler, values)
        states = list(map(handler.settle, states)) if handler.settle else states
        if (
            handler.cls is SimpleNamespace
            and (shared := self.graph.entries(states, self.classifier.number(states)[0])) is not None
        ):
            culprit = values[int(np.argmax(shared))]
            raise RefusedError("has a __dict__ that the state also holds elsewhere; hold a copy there", culprit)
        if handler.kind != "converted":
            return nodes.Instances(handler.kind, handler.class_name, self.column(states, place))  # type: ignore[arg-type]
        inner = ColumnPlace(place.path, place.depth + (handler.contents is None), place.names)
        return nodes.Converted(handler.name, self.column(states, inner))

    def split(self, groups: tuple[list[Any], Tags], encode: Encode, values: list[Any], place: ColumnPlace) -> Node:
        """Encode the values in one column for each group."""
        keys, tags = groups
        if len(keys) == 1:
            return encode(keys[0], values, place)
        names = deal(place.names, tags, len(keys)) if place.names else [None] * len(keys)
        columns = [
            encode(key, group, ColumnPlace(place.path, place.depth, group_names))
            for key, group, group_names in zip(keys, deal(values, tags, len(keys)), names, strict=True)
        ]
        return nodes.Mixed(self.data(as_list(tags), place, "tags"), columns)

    def data(self, plain: object, place: ColumnPlace, role: str) -> Data:
        """Plain data for a node, packed: inline if it is short, and otherwise under a link."""
        return self.page.data(pack(plain), place, role)

    def references(self, entries: Tags) -> nodes.References:
        """The node for references to these entries."""
        same = len(entries) > 1 and entries[0] == entries[-1] and np.min(entries) == np.max(entries)
        node = nodes.References(self.wire_count - self.page.first_wire, bool(same))
        self.reference_count += len(entries)
        self.add_wires(entries[:1] if same else entries)
        return node

    def add_wires(self, entries: Tags) -> None:
        self._wires.append(entries)
        self.wire_count += len(entries)
        self.changeable += 1

    def wires(self) -> Array:
        """The entry of each reference so far."""
        return np.concatenate(self._wires, dtype="<i4", casting="unsafe") if self._wires else _NO_WIRES

    def _sealed(self, sealed: Sealed, place: ColumnPlace) -> Node:
        if sealed.draft is None:
            inner = Encoder(Tree(self.classifier.fresh()), Memo())
            inner.page = PageBuilder(inline_bytes=_SEALED_INLINE_BYTES)
            sealed.draft = inner.page.finish(inner.column([sealed.value], ColumnPlace(depth=containers.SEPARATE_DEPTH)))
            sealed.draft.lasting = True
        return nodes.Elsewhere(self.page.link(sealed.draft, place, "page"))


def _is_constant(handler: Handler) -> bool:
    """Whether its values can never change, unless their parts do, and can be kept alive with no effect."""
    if handler.kind == "namedtuple":
        return not (handler.cls.__dictoffset__ or hasattr(handler.cls, "__del__"))
    return handler is TUPLE or handler.kind in ("number", "enum", "sealed")
