"""Decides which of a state's objects are *entries*: stored once in a table, and reached by reference.

An object is an entry if the state holds it twice, if it hosts views, if it lies too deep to be nested, or if many other
instances of its class are entries. Everything else is stored in place. Most states have no entries, so a save first
assumes that and checks as it goes, with a `Tree`. Only if that fails does it make a `Survey`, and start again.
"""

import weakref
from collections.abc import Collection
from functools import cached_property
from typing import Any

import numpy as np

from pagestore.trees.drafts import Array
from pagestore.values.addresses import FEW, addresses
from pagestore.values.bulk import Tags
from pagestore.values.classifier import Classifier
from pagestore.values.handler import Handler
from pagestore.values.nodes import LONG_ITEMS, SCALAR_TYPES
from pagestore.values.write.fields import Fields
from pagestore.values.write.ordering import SetOrder, natural_order
from pagestore.values.write.views import BUFFER_TYPES, Buffers, HostedView

MAX_DEPTH = 32
SHALLOW = MAX_DEPTH // 2
"""Above this depth, a value that is itself less deep than this cannot become an entry for lying too deep."""
_FIRST_CHECK = 4096


class NotATreeError(Exception):
    """The state may have entries."""


class LiveGraph:
    """What the encoder asks about a live state: which objects are entries, which arrays are views, and sets' order."""

    all_read = True  # False if the state may hold `Unread` values

    def __init__(self, classifier: Classifier) -> None:
        self.classifier = classifier
        self.tables: list[tuple[Handler, list[Any]]] = []
        self.views: dict[int, HostedView] = {}
        self.buffers = Buffers()
        self.orders: dict[int, list[Any]] = {}  # by a set's id
        self.editable = True  # whether a change that leaves the references alone leaves the entries and their order too
        self.ambiguous = False  # whether equal states may come out differently

    @cached_property
    def set_order(self) -> SetOrder:
        # Through a weak reference: a cycle would keep the state's objects alive until Python's collector came.
        graph = weakref.proxy(self)
        return SetOrder(self.classifier, lambda member: graph.number_of(member))

    def entries(self, values: list[Any], handlers: list[Handler]) -> Tags | None:
        """Each value's entry or -1, or None if none is an entry."""
        raise NotImplementedError

    def all_entries(self, values: list[Any]) -> Array | None:
        """Each value's entry if all have one, or else None. A few are tried first, which usually settles it."""
        sample = [values[0], values[len(values) // 3], values[len(values) // 2], values[-1]]
        if not self.tables or not SCALAR_TYPES.isdisjoint(map(type, sample)):
            return None
        handlers = self.classifier.number(sample)[0]
        if (sampled := self.entries(sample, handlers)) is None or min(sampled) < 0:
            return None
        entries = np.asarray(self.entries(values, handlers))
        return entries if entries.min() >= 0 else None

    def note(self, handler: Handler, values: list[Any], depth: int) -> None:
        """The encoder is about to store these values themselves."""

    def fields(self, instances: list[Any], most: int | None = None) -> Fields | None:
        """The first `most` fields of these instances or dicts, if they have been taken apart already."""

    def members(self, value: Collection[Any]) -> list[Any]:
        """A set's members, in the order that they are stored."""
        ordered = self.orders.get(id(value)) or natural_order(value)
        return self.set_order.sorted(value) if ordered is None else ordered

    def number_of(self, member: Any) -> int:
        """An object's place among those that have been met, or -1, by which a set's members are ordered."""
        raise NotImplementedError

    def note_buffers(self, handler: Handler, values: list[Any]) -> None:
        """Collect the arrays among these values, so that those which share memory can be found."""
        if handler.cls is np.ndarray or handler.cls in BUFFER_TYPES:
            self.buffers.values += values
        elif handler.private_arrays:
            for value in values:
                self.buffers.note_private(self.classifier.state(handler, value))


class Tree(LiveGraph):
    """Assumes that there are no entries, and raises `NotATreeError` soon after that proves wrong."""

    def __init__(self, classifier: Classifier) -> None:
        super().__init__(classifier)
        self._met: list[Any] = []  # They stay alive, so that no address is used again.
        self._next_check = _FIRST_CHECK

    def entries(self, values: list[Any], handlers: list[Handler]) -> Tags | None:
        return None

    def note(self, handler: Handler, values: list[Any], depth: int) -> None:
        if depth >= MAX_DEPTH:
            raise NotATreeError
        if handler.mutable:
            self._met += values
            # A cycle multiplies the values at each level, so the check cannot wait until the end.
            if len(self._met) > self._next_check:
                self._next_check = 4 * len(self._met)
                self._require_distinct()
        self.note_buffers(handler, values)

    def confirm(self) -> None:
        """Raise `NotATreeError` if any object was met twice, or any arrays share memory. Call it after encoding."""
        self._require_distinct()
        if self.buffers.views():
            raise NotATreeError

    def _require_distinct(self) -> None:
        if len(self._met) < FEW:
            distinct = len(set(map(id, self._met))) == len(self._met)
        else:
            found = addresses(self._met)
            found.sort()
            distinct = not (found[1:] == found[:-1]).any()
        if not distinct:
            raise NotATreeError

    def number_of(self, member: Any) -> int:
        raise NotATreeError  # The order of a set of objects depends on where else they are.


def takes_all(kind: str, entries: int) -> bool:
    """Whether a table with so many entries takes every instance of its class, so that none moves in and out of it."""
    return entries > LONG_ITEMS and kind in ("object", "dataclass", "subclass", "hooked", "reduced")
