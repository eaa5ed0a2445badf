"""The order in which a set's members are stored, which must not depend on hash seeds or addresses."""

import struct
from collections.abc import Callable, Collection
from itertools import pairwise
from operator import itemgetter
from typing import Any

import numpy as np

from pagestore.support.records import pack
from pagestore.values.bulk import flatten, types_in
from pagestore.values.classifier import Classifier
from pagestore.values.handlers import ARRAY, DICT, FROZENSET, SET

_OBJECTS_DEEP = 4
_ARRAY_CELLS = 256


def natural_order(members: Collection[Any]) -> list[Any] | None:
    """The members sorted, if they are integers, text, bytes, or tuples of only integers or only text.

    Otherwise None.
    """
    listed = list(members)
    types = types_in(listed)
    if (
        not types
        or types in ({int}, {str}, {bytes})
        or (types == {tuple} and types_in(flatten(listed)) in ({int}, {str}))
    ):
        return sorted(listed)
    return listed if len(listed) < 2 else None


class SetOrder:
    """Puts the members of a set in an order that does not depend on their addresses or on the hash seed.

    A member that the state also holds outside the set is sorted by its number there. Any other is sorted by content.
    """

    def __init__(self, classifier: Classifier, number_of: Callable[[Any], int]) -> None:
        self._classifier = classifier
        self._number_of = number_of  # an object's place among those that were met so far, or -1
        self.by_content = False  # whether the content of an object with identity has decided an order
        self.ambiguous = False  # whether two such objects could not be told apart

    def sorted(self, members: Collection[Any]) -> list[Any]:
        listed = list(members)
        if all(self._classifier.for_class(cls).mutable for cls in types_in(listed)):
            numbers = list(map(self._number_of, listed))
            if min(numbers) >= 0:
                return list(map(itemgetter(1), sorted(zip(numbers, listed, strict=True))))
        keyed = sorted(
            zip([self._key(member, _OBJECTS_DEEP) for member in listed], listed, strict=True), key=itemgetter(0)
        )
        self.ambiguous |= any(key == following and b"\0object" in key for (key, _), (following, _) in pairwise(keyed))
        return list(map(itemgetter(1), keyed))

    def _key(self, value: Any, depth: int) -> bytes:
        """Bytes to sort a member by. It looks through at most `depth` objects that have identity."""
        cls = type(value)
        if cls is float:
            return b"f" + struct.pack(">d", value)
        if cls is int:
            return b"i%x" % value
        if value is None or cls in (str, bytes, bool):
            return b"t" + ascii(value).encode()
        handler = self._classifier.of(value)
        name = handler.name
        if handler.mutable:
            if (number := self._number_of(value)) >= 0:
                return b"n" + number.to_bytes(8, "big")
            self.by_content, name, depth = True, "\0object " + name, depth - 1
        if depth < 0 or handler.kind == "sealed":
            return pack(name)
        if handler.kind == "number" or handler is ARRAY:
            cells = np.asarray(value)
            return pack([name, cells.dtype.str, cells.shape, ascii(cells.flat[:_ARRAY_CELLS].tolist())])
        if handler.kind != "container":
            state = self._classifier.state(handler, value)
            return pack([name, self._parts(state, depth) if type(state) is dict else self._key(state, depth)])
        parts = self._parts(value, depth) if handler is DICT else [self._key(item, depth) for item in value]
        return pack([name, sorted(parts) if handler in (SET, FROZENSET) else parts])

    def _parts(self, mapping: dict[Any, Any], depth: int) -> list[bytes]:
        return [self._key(part, depth) for pair in mapping.items() for part in pair]
