"""Takes one rank's state apart just far enough to find its blocks, and to compare the rest with the other ranks'."""

from collections import deque
from contextlib import suppress
from dataclasses import dataclass, field
from enum import Enum
from itertools import islice
from types import SimpleNamespace
from typing import Any, NamedTuple

import numpy as np

from pagestore.engines.mpi.blocks import BLOCK, INSIDE, Block, BlockBounds, BlockLayout, Route, links_among, show_route
from pagestore.errors import UnsupportedValueError, UsageError
from pagestore.support.records import pack
from pagestore.trees.drafts import Array
from pagestore.trees.writer import draft_id
from pagestore.values.bulk import deal, flatten, types_in
from pagestore.values.classifier import Classifier
from pagestore.values.handler import Handler, RefusedError
from pagestore.values.handlers import ARRAY, DICT, LIST, SCALAR, TUPLE
from pagestore.values.nodes import LONG_BYTES, LONG_ITEMS, SCALAR_TYPES
from pagestore.values.trust import FULL_TRUST, Trust
from pagestore.values.write.capture import capture

STREAMS, CLASSES = "the process-wide random generators", "the class attributes"  # what a rank saves beside its state

# A value that holds no block is opened only if it is small. Small dicts and objects are mostly the state's skeleton,
# whose parts users name in paths, and large ones are its data.
_MOST_PARTS, _MOST_KEYS, _MOST_ITEMS = 2048, 128, 16
_SHORT_TEXT = 64
_SAMPLE_ITEMS, _SAMPLE_CELLS = 8, 1024


class Tie(NamedTuple):
    """Two parts that hold the same object, which they still must after a load."""

    route: Route
    other: Route
    is_alias: bool  # whether they are that very object, and do not just lead to it


class SampleSignature(NamedTuple):
    """The first signature of a long value, from a few of its items. Only if the ranks agree on it is all compared."""

    length: int
    digest: bytes


class OpenedSignature(NamedTuple):
    """The signature of a value that was opened into parts, each of which has a signature of its own."""

    kind: str
    name: str
    keys: tuple[str, ...]


class RankSummary(NamedTuple):
    """What rank 0 is told of an outline."""

    signatures: dict[Route, Any]  # of every part
    ties: list[Tie]
    layout: BlockLayout


@dataclass
class OutlinePart:
    """One value in an outline."""

    value: Any
    handler: Handler
    keys: list[Any] | None = None  # if it has been opened
    same_as: Route | None = None  # if an earlier part is this very object
    arrays: list[Array] = field(default_factory=list)  # all that it holds, if it has not been opened


class StateOutline:
    """One rank's state as a tree of parts, by their routes.

    A value is opened into its items or attributes if it is small, or if it leads to a block. Each part has a signature,
    which is a short value that equals another rank's if their parts are equal.
    """

    def __init__(self, state: Any, beside: dict[str, Any], allow_pickle: bool) -> None:
        """`beside` has the other values that the rank saves, by name. They are compared whole."""
        self.parts: dict[Route, OutlinePart] = {}
        self.blocks: dict[Route, Block] = {}
        self._allow_pickle = allow_pickle
        self._table = Classifier(allow_pickle)
        self._ties: set[Tie] = set()
        self._owners: dict[int, Route] = {}  # by its id, where each mutable object was met
        self._held: list[object] = []  # those objects, kept alive so that no other takes one of their ids
        self._closed: deque[Route] = deque()  # parts that were too large to open, and may still hide a block
        try:
            with FULL_TRUST.applied():
                self._add(("state",), state, _MOST_PARTS)
                while self._closed:
                    if self._leads_to_a_block(route := self._closed.popleft()):
                        self._open(route, 0)
                for name, value in beside.items():
                    self.parts[name,] = OutlinePart(value, self._table.of(value))
                    self._leads_to_a_block((name,))
        finally:
            self._table.close()
        self._tie_arrays()

    def layout(self) -> BlockLayout:
        bunches = {
            route: type(part.value).__name__
            for route, part in self.parts.items()
            if part.keys is not None
            and part.handler.kind == "container"
            and all(type(key) is not str and (*route, key) in self.blocks for key in part.keys)
        }
        pieces = {route: BlockBounds.of(block) for route, block in self.blocks.items()}
        return BlockLayout(pieces, bunches, links_among(self.blocks))

    def summary(self, trust: Trust) -> RankSummary:
        signatures = {route: self._signature(route, part, trust) for route, part in self.parts.items()}
        return RankSummary(signatures, list(self._ties), self.layout())

    def digests(self, routes: list[Route], trust: Trust) -> dict[Route, bytes]:
        """A digest of all that is in each of these parts. If one cannot be saved it raises as a save would."""
        return {route: self._digest(self.parts[route].value, route, trust) for route in routes}

    def _add(self, route: Route, value: Any, room: int) -> None:
        """Add a part, and open it if it is small. `room` is the most parts that it may be opened into.

        That number follows from the parts above it alone, so all ranks open the same parts.
        """
        handler = self._table.of(value)
        part = self.parts[route] = OutlinePart(value, handler)
        if handler is BLOCK:
            self.blocks[route] = value
        elif handler.mutable and id(value) in self._owners:
            other = self._owners[id(value)]
            part.same_as = other if self.parts[other].value is value else None
            self._ties.add(Tie(route, other, part.same_as is not None))
        elif handler is not SCALAR:
            if handler.mutable:
                self._owners[id(value)] = route
            if _is_small(value, handler, room):
                self._open(route, room)
            else:
                self._closed.append(route)

    def _open(self, route: Route, room: int) -> None:
        part = self.parts[route]
        if part.handler is DICT:
            items = list(part.value.items()) if all(map(_is_portable, part.value)) else None
        elif part.handler.kind == "container":
            items = list(enumerate(part.value)) if part.handler in (LIST, TUPLE) else None
        else:
            try:
                items = [(INSIDE, self._table.state(part.handler, part.value))]
            except RefusedError:
                items = None
        if items is not None:  # Otherwise it is captured whole, which says what is wrong with it.
            part.keys = [key for key, _ in items]
            for key, value in items:
                self._add((*route, key), value, room // len(items))

    def _leads_to_a_block(self, route: Route) -> bool:
        """Whether there is a block anywhere inside a part that has not been opened.

        If there is none, it notes the part as the owner of the objects inside. It stops at the objects that other parts
        own, and ties the part to those.
        """
        part = self.parts[route]
        met: dict[int, Any] = {id(part.value): part.value}
        others: set[Route] = set()
        level = self._contents(part, part.handler, [part.value])
        while not SCALAR_TYPES.issuperset(types_in(level)):
            handlers, tags = self._table.number(level)
            if BLOCK in handlers:
                part.arrays.clear()
                return True
            groups, level = deal(level, tags, len(handlers)), []
            for handler, group in zip(handlers, groups, strict=True):
                if handler.mutable:
                    found = dict(zip(map(id, group), group, strict=True))
                    owned = found.keys() & self._owners.keys()
                    others.update(self._owners[address] for address in owned)
                    for address in owned | (found.keys() & met.keys()):
                        del found[address]
                    met |= found
                    group = list(found.values())
                level += self._contents(part, handler, group)
        del met[id(part.value)]
        self._owners |= dict.fromkeys(met, route)
        self._held.append(met)
        self._ties.update(Tie(route, other, False) for other in others - {route})
        return False

    def _contents(self, part: OutlinePart, handler: Handler, values: list[Any]) -> list[Any]:
        if handler is ARRAY:
            part.arrays += values
        if handler is ARRAY or handler.leaf or not values:
            return []
        if handler.kind == "container":
            return flatten(map(dict.values, values), flatten(values)) if handler is DICT else flatten(values)
        try:
            return self._table.states(handler, values)
        except RefusedError:
            return []

    def _tie_arrays(self) -> None:
        """Tie the parts that hold views of one array. Raise for a view of a block, which could not be restored."""
        blocks: dict[int, list[Route]] = {}
        for route, block in self.blocks.items():
            blocks.setdefault(id(_base_of(block.array)), []).append(route)
        holders: dict[int, Route] = {}
        for route, part in self.parts.items():
            for array in part.arrays:
                if (first := holders.setdefault(base := id(_base_of(array)), route)) != route:
                    self._ties.add(Tie(route, first, False))
                for other in blocks.get(base, ()):
                    if np.shares_memory(array, self.blocks[other].array):
                        raise UsageError(
                            f"{show_route(route)} shares memory with the Block at {show_route(other)}, and would not "
                            "after resuming. Keep it out of the state: resume fills the Block's own array in place"
                        )

    def _signature(self, route: Route, part: OutlinePart, trust: Trust) -> Any:
        value = part.value
        if part.handler is BLOCK or part.same_as:
            return part.same_as
        if part.keys is not None:
            return OpenedSignature(part.handler.kind, part.handler.name, tuple(map(repr, part.keys)))
        if value is None or type(value) in (bool, float) or (type(value) is str and _is_short_text(value)):
            return pack(value)
        if type(value) is int:
            return value if value.bit_length() < 64 else hex(value)
        if (sample := _sample_of(value)) is not None:
            with suppress(UnsupportedValueError):  # The digest of the whole value raises with the right path.
                return SampleSignature(len(value), self._digest(sample, route, trust))
        return self._digest(value, route, trust)

    def _digest(self, value: Any, route: Route, trust: Trust) -> bytes:
        return draft_id(capture([value], trust=trust, allow_pickle=self._allow_pickle, name=show_route(route)).root)


def _sample_of(value: Any) -> Any:
    if type(value) is np.ndarray and value.nbytes > LONG_BYTES:
        return value.flat[:: value.size // _SAMPLE_CELLS + 1]
    if type(value) in (list, tuple, dict) and len(value) > LONG_ITEMS:
        return list(islice(value.items() if type(value) is dict else value, _SAMPLE_ITEMS))
    return None


def _is_small(value: Any, handler: Handler, room: int) -> bool:
    if handler is DICT:
        return len(value) <= min(room, _MOST_KEYS) and all(map(_is_portable, value))
    if handler in (LIST, TUPLE):
        has_parts = not SCALAR_TYPES.issuperset(map(type, value[:_MOST_ITEMS]))
        return not value or (has_parts and len(value) <= min(room, _MOST_ITEMS))
    return room > 0 and (handler.is_attributes or handler.kind == "namedtuple" or handler.cls is SimpleNamespace)


def _is_short_text(text: str) -> bool:
    return len(text) < _SHORT_TEXT and text.isascii()


def _is_portable(key: Any) -> bool:
    """Whether another rank's copy of the key equals it."""
    if type(key) is tuple:
        return all(map(_is_portable, key))
    return key is None or type(key) in (str, int, bytes, bool) or isinstance(key, np.integer | Enum)


def _base_of(array: Any) -> Any:
    while (base := getattr(array, "base", None)) is not None:
        array = base
    return array
