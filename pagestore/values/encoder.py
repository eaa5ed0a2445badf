"""One pass over a state that turns its values into nodes, a column at a time.

This module tells kinds of values apart and deals with sharing; `encode_containers` and `encode_leaves` lay them out.
"""

import array
from collections.abc import Callable, Hashable, Sequence
from itertools import repeat
from typing import Any, TypeAlias

import numpy as np

from pagestore.errors import LimitError
from pagestore.records import pack
from pagestore.values import encode_containers, encode_leaves, nodes
from pagestore.values.classes import attributes_of, enum_parts, has_identity, refuse_attributes
from pagestore.values.columns import Unread, deal, kinds_of, number_keys, types_in
from pagestore.values.draft_page import PageBuilder, Place
from pagestore.values.nodes import MAX_DEPTH, SCALAR_TYPES, Data, Node
from pagestore.values.registry import Converter, RefusedError, converter_for, instance_kind, name_of, slots_of
from pagestore.values.sharing import UNCOUNTED, Plan, Sightings

Encode: TypeAlias = Callable[[Any, list[Any], Place, int], Node]
States: TypeAlias = dict[tuple[int, int], tuple[Any, Any]]
"""Values that converters were given and their states, by the value's id and how often it had been met before."""

_CONTAINERS = {dict: True, list: True, set: True, tuple: False, frozenset: False}  # and whether each is mutable
_BUFFERS = (bytearray, array.array)
_NAMED_ENTRIES = 64
_SURVEY_DEPTH = 16


class Encoder:
    """`holders`, throughout, is how many of the encoder's own lists and dicts refer to each value of a column."""

    def __init__(self, plan: Plan, states: States, allow_pickle: bool) -> None:
        self.sightings = Sightings(plan)
        self.page = PageBuilder()
        self.entries: list[tuple[Any, Place]] = []  # the shared table
        self.referred: set[int] = set()  # entries, since the caller last reset it
        self.needs_complete = False  # whether something was built from an entry, since the caller last reset it
        self.to_pickle: dict[int, tuple[int, Any]] = {}
        self.private = 0  # how many converters with arrays of their own are under way
        self._entry_numbers: dict[int, int] = {}
        self._uses: dict[int, int] = {}
        self._states = states  # kept between passes, because a state may hold fresh objects that a plan names
        self._allow_pickle = allow_pickle
        self._building = self._hashing = 0

    def column(self, values: list[Any], place: Place, holders: int) -> Node:
        if place.depth > MAX_DEPTH:
            raise LimitError(f"a value is nested more than {MAX_DEPTH} levels deep; keep long chains in a list or dict")
        types = types_in(values)
        if types <= SCALAR_TYPES:
            return encode_leaves.scalars(self, values, types, place)
        if len(types) == 1 and not isinstance(values[0], Unread):
            return self._of_type(types.pop(), values, place, holders)
        kinds = kinds_of(values, types)
        merged = dict.fromkeys(SCALAR_TYPES, str)
        return self.split(list(map(merged.get, kinds, kinds)), self._of_type, values, place, holders)

    def keys(self, keys: list[Any], place: Place) -> Node:
        """A column whose values are hashed when they are loaded."""
        self._hashing += 1
        column = self.column(keys, place, UNCOUNTED)
        self._hashing -= 1
        return column

    def contents(self, cls: type, values: list[Any], place: Place) -> Node:
        """The values themselves, all of one type, even if they are shared."""
        if cls in _CONTAINERS:
            return encode_containers.containers(self, cls, values, place, 0 if _CONTAINERS[cls] else UNCOUNTED)
        if cls is np.ndarray:
            return encode_leaves.arrays(self, values, place)
        if issubclass(cls, np.number | np.bool_ | np.datetime64) and cls.__module__ == "numpy":
            return encode_leaves.numpy_scalars(self, values, place)
        if converter := converter_for(cls):
            if cls in _BUFFERS:
                self.sightings.buffers += values
            return self.converted(converter, values, place)
        kind, name = instance_kind(cls), name_of(cls)
        if kind is None or name is None:
            return self._unsupported(cls, values, place)
        if kind == "enum":
            return nodes.Instances(kind, name, self.column(enum_parts(values), place, UNCOUNTED))
        if kind == "namedtuple":
            if cls.__dictoffset__:
                refuse_attributes(*values)
            plain = list(map(tuple.__getitem__, values, repeat(slice(None))))  # The class may define `__iter__`.
            return nodes.Instances(kind, name, encode_containers.containers(self, tuple, plain, place, UNCOUNTED))
        attributes, copied = attributes_of(values), bool(slots_of(cls))
        if has_identity(cls) and not copied:
            self.sightings.note_namespaces(values, attributes)
        extra = int(copied) if has_identity(cls) else UNCOUNTED
        return nodes.Instances(kind, name, encode_containers.containers(self, dict, attributes, place, extra))

    def split(self, keys: Sequence[Hashable], encode: Encode, values: list[Any], place: Place, holders: int) -> Node:
        """Encode the values in one column for each distinct key."""
        if keys.count(keys[0]) == len(keys):
            return encode(keys[0], values, place, holders)
        distinct, tags = number_keys(keys)
        names = deal(place.names, tags, len(distinct)) if place.names else repeat(None)
        columns = []
        for key, group, group_names in zip(distinct, deal(values, tags, len(distinct)), names, strict=False):
            columns.append(encode(key, group, Place(place.path, place.depth, group_names), holders + 1))
        return nodes.Mixed(self.data(tags, place, "tags"), columns)

    def data(self, plain: object, place: Place, role: str) -> Data:
        return self.page.data(pack(plain), place, role)

    def converted(self, converter: Converter, values: list[Any], place: Place) -> Node:
        if converter.mutable or converter.name.startswith("user."):
            states = [self._kept_state(converter, value) for value in values]
        else:
            states = list(map(converter.to_state, values))
        builds = converter.contents is None
        self._building += builds
        self.private += converter.private_arrays
        try:
            column = self.column(states, Place(place.path, place.depth + builds, place.names), UNCOUNTED)
        except RefusedError as refusal:
            refusal.within.append(list(zip(values, states, strict=True)))
            raise
        self._building -= builds
        self.private -= converter.private_arrays
        return nodes.Converted(converter.name, column)

    def entry(self, value: Any, place: Place) -> int:
        """The value's number in the shared table."""
        if id(value) not in self.sightings.plan.shared:
            return 0  # Met twice against the plan, so this pass will be thrown away.
        number = self._entry_numbers.setdefault(id(value), len(self.entries))
        if number == len(self.entries):
            self.entries.append((value, place))
        self.referred.add(number)
        return number

    def _kept_state(self, converter: Converter, value: Any) -> Any:
        # An immutable gets a state for each place that holds it, or else its identity would show.
        uses = self._uses[id(value)] = 0 if converter.mutable else self._uses.get(id(value), -1) + 1
        if (id(value), uses) not in self._states:
            self._states[id(value), uses] = value, converter.to_state(value)
        return self._states[id(value), uses][1]

    def _of_type(self, cls: type, values: list[Any], place: Place, holders: int) -> Node:
        if cls in SCALAR_TYPES:
            return encode_leaves.scalars(self, values, types_in(values), place)
        # An array may be a view's host, which is shared even if nothing else refers to it.
        flags = self.sightings.note(values, UNCOUNTED if cls is np.ndarray else holders) if _mutable(cls) else None
        if flags is None:
            return self.contents(cls, values, place)
        return self.split(
            flags,
            lambda shared, group, place, _: self._shared(group, place) if shared else self.contents(cls, group, place),
            values,
            place,
            holders,
        )

    def _shared(self, values: list[Any], place: Place) -> Node:
        numbers = [
            self.entry(value, place.row(index) if len(values) <= _NAMED_ENTRIES else place)
            for index, value in enumerate(values)
        ]
        if self._building or self._hashing:
            for value in values:
                plain_memory = type(value) in _BUFFERS or (type(value) is np.ndarray and not value.dtype.hasobject)
                if not plain_memory and (self._building or _hashed_by_value(type(value))):
                    self.sightings.ordered = self.needs_complete = True
        # As differences, so that an entry that comes or goes changes one number and not all that follow.
        return nodes.Shared(self.data(np.diff(numbers, prepend=0).tolist(), place, "entries"))

    def _unsupported(self, cls: type, values: list[Any], place: Place) -> Node:
        if not self._allow_pickle:
            raise RefusedError(_why_unsupported(cls), values[0])
        found = self.to_pickle
        positions = [found.setdefault(id(value), (len(found), value))[0] for value in values]
        return nodes.Pickled(self.data(positions, place, "pickled"))


class Surveyor(Encoder):
    """Finds the plan of a state that looks too deep, as a ring of objects does until they are known to be shared."""

    def __init__(self, states: States, allow_pickle: bool) -> None:
        super().__init__(Plan(), states, allow_pickle)
        self._postponed: list[tuple[type, list[Any]]] = []

    def survey(self, values: list[Any]) -> Plan:
        self.column(values, Place(), UNCOUNTED)
        while self._postponed:
            self.page = PageBuilder()
            self.contents(*self._postponed.pop(), Place())
        return self.sightings.true_plan()

    def contents(self, cls: type, values: list[Any], place: Place) -> Node:
        # A converter can make fresh objects without end, so nothing under one is postponed.
        if place.depth < _SURVEY_DEPTH or self._building or not _mutable(cls):
            return super().contents(cls, values, place)
        self._postponed.append((cls, values))
        return nodes.Rows([])


def _mutable(cls: type) -> bool:
    if cls in _CONTAINERS:
        return _CONTAINERS[cls]
    if cls is np.ndarray:
        return True
    if issubclass(cls, np.generic):
        return False
    if converter := converter_for(cls):
        return converter.mutable
    return instance_kind(cls) == "dataclass" and has_identity(cls) and name_of(cls) is not None


def _hashed_by_value(cls: Any) -> bool:
    return cls.__hash__ not in (None, object.__hash__)


def _why_unsupported(cls: type) -> str:
    name = cls.__qualname__
    if instance_kind(cls):
        return f"is a {name}, a class that cannot be found by its name; call pagestore.register({cls.__name__})"
    if cls.__module__ == "builtins":
        return f"is a {name}, which cannot be saved exactly; leave it out, or save with allow_pickle=True"
    known = next((base for base in cls.__mro__[1:-1] if base.__module__ in ("builtins", "numpy", "collections")), None)
    convert = f"convert it to a plain {known.__name__}" if known else "leave it out"
    return (
        f"is a {name}, which cannot be saved exactly; {convert}, "
        f"call pagestore.register({cls.__name__}, to_state, from_state), or save with allow_pickle=True"
    )
