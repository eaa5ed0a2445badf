"""Builds Python values from nodes, a column at a time."""

import math
from bisect import bisect_right
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cached_property
from itertools import accumulate, repeat
from operator import setitem
from typing import Annotated, Any

import msgspec
import numpy as np

from pagestore.cycle_collector import paused_cycle_collector
from pagestore.errors import FormatError, LimitError, PagestoreError, UnsupportedValueError
from pagestore.pages.page import Octets, PageId
from pagestore.pages.reader import PageReader
from pagestore.records import unpack
from pagestore.trees.drafts import Array
from pagestore.trees.reading import fill_arrays
from pagestore.values import dtypes, nodes
from pagestore.values.classes import attributes_of, blank_instances, enum_member, set_attributes
from pagestore.values.columns import exhaust, gather, types_in, unflatten
from pagestore.values.nodes import SEQUENCE_TYPES, Node
from pagestore.values.registry import class_named, converter_named
from pagestore.values.sharing import post_order
from pagestore.values.source import Source, counted, require_room

Natural = Annotated[int, msgspec.Meta(ge=0)]
NATURALS = list[Natural]
INTEGERS = list[int]
_MAX_AXES = 64
_POINTER_BYTES = 8
Shape = Annotated[tuple[Natural, ...], msgspec.Meta(max_length=_MAX_AXES)]
SHAPES = list[Shape]
VIEW_LAYOUTS = list[tuple[Natural, Natural, Shape, tuple[int, ...]]]

_REFILLS: dict[str, tuple[type, Callable[[Any, Any], object]]] = {
    "list": (list, list.extend),
    "dict": (dict, dict.update),
    "set": (set, set.update),
}


@contextmanager
def decoding() -> Iterator[None]:
    """Pauses the cycle collector, which would otherwise take most of the time, and reports nonsense as such."""
    try:
        with paused_cycle_collector():
            yield
    except PagestoreError:
        raise
    except (ValueError, TypeError, LookupError, AttributeError, ArithmeticError, RecursionError) as error:
        raise FormatError(f"a stored value is malformed ({type(error).__name__}: {error})") from error
    except MemoryError:
        raise LimitError("this value does not fit in memory; load a part of it with path=") from None


class Decoder:
    """Decodes parts of one root. Parts that it decodes share their shared objects."""

    def __init__(self, reader: PageReader, root_id: PageId, *, allow_pickle: bool = False) -> None:
        self.root: nodes.Root
        self.root, self.source = Source(reader).open(reader.read(root_id), nodes.Root)
        self.leave_unread: Callable[[nodes.Long, Source], Any] | None = None
        self._allow_pickle = allow_pickle
        self._unfilled: list[tuple[PageId, Octets]] = []
        self._entries: dict[int, list[Any]] = {}
        self._started: set[int] = set()
        self._in_table = False
        self._claimed = 0

    def load(self, node: Node, count: int, source: Source) -> list[Any]:
        self._claimed = 0
        with decoding():
            values = self.column(node, count, source)
            self._fill_arrays()
        return values

    def load_whole(self, node: Node, count: int, source: Source) -> list[Any]:
        self._claimed = 0
        with decoding():
            return self._whole(node, count, source)

    @cached_property
    def groups(self) -> list[nodes.Group]:
        groups: list[nodes.Group] = unpack(self.source.data(self.root.shared or b"\x90"), list[nodes.Group])
        if any(not 0 < group.size <= nodes.MAX_PAGE_ITEMS or min(group.needs, default=0) < 0 for group in groups):
            raise FormatError("a group of shared objects is outside the format's limits")
        return groups

    @cached_property
    def _group_starts(self) -> list[int]:
        return [0, *accumulate(group.size for group in self.groups)]

    def locate_entry(self, entry: int) -> tuple[int, int]:
        """A shared entry's group, and its place in that."""
        group = bisect_right(self._group_starts, entry) - 1
        if not 0 <= group < len(self.groups):
            raise FormatError("a stored value refers to a shared object that is not there")
        return group, entry - self._group_starts[group]

    def has_built(self, entry: int) -> bool:
        """Whether a part that was loaded reaches this shared entry's group."""
        return self.locate_entry(entry)[0] in self._started

    def column(self, node: Node, count: int, source: Source) -> list[Any]:
        match node:
            case nodes.Scalars():
                return source.scalars(node.values, count)
            case nodes.Rows():
                return [self.column(row, 1, source)[0] for row in counted(node.rows, count)]
            case nodes.Dicts():
                lengths = source.listed(node.lengths, count, NATURALS)
                keys = self._whole(node.keys, sum(lengths), source)
                items = self.column(node.values, len(keys), source)
                return list(map(dict, map(zip, unflatten(keys, lengths), unflatten(items, lengths))))
            case nodes.Sequences():
                lengths = source.listed(node.lengths, count, NATURALS)
                items = (self._whole if "set" in node.kind else self.column)(node.items, sum(lengths), source)
                return list(map(SEQUENCE_TYPES[node.kind], unflatten(items, lengths)))
            case nodes.Table():
                return self._table(node, count, source)
            case nodes.Mixed():
                tags = source.listed(node.tags, count, NATURALS)
                sizes = Counter(tags)
                return gather(
                    [self.column(column, sizes[tag], source) for tag, column in enumerate(node.columns)], tags
                )
            case nodes.Elsewhere():
                inner, inner_source = source.follow(node.page)
                return self.column(inner, count, inner_source)
            case nodes.Arrays():
                return _arrays(node, count, source)
            case nodes.NumpyScalars():
                dtype = dtypes.rebuild(node.dtype)
                if dtype.kind not in "biufcmM":
                    raise FormatError(f"stored numbers have the dtype {dtype}")
                return counted(list(np.frombuffer(source.data(node.data), dtype)), count)
            case nodes.Instances():
                return self._instances(node, count, source)
            case nodes.Converted():
                return self._converted(node, count, source)
            case nodes.Shared():
                return self._shared(list(accumulate(source.listed(node.entries, count, INTEGERS))))
            case nodes.Views():
                layouts = source.listed(node.layouts, count, VIEW_LAYOUTS)
                hosts, dtype = self._shared([layout[0] for layout in layouts]), dtypes.rebuild(node.dtype)
                return [_view(host, dtype, *layout[1:]) for host, layout in zip(hosts, layouts, strict=True)]
            case nodes.Pickled():
                return list(map(self._unpickled.__getitem__, source.listed(node.positions, count, NATURALS)))
        return counted([(self.leave_unread or self.long)(node, source)], count)

    def long(self, node: nodes.Long, source: Source) -> Any:
        match node:
            case nodes.LongText():
                data = source.data(node.data)
                self._claim(len(data))
                return data if node.kind == "bytes" else data.decode("utf-8", "surrogatepass")
            case nodes.LongArray():
                dtype = dtypes.rebuild(node.dtype)
                if (size := math.prod(node.shape[:_MAX_AXES]) * dtype.itemsize) <= nodes.LONG_BYTES:
                    raise FormatError(f"a paged array claims to have {size} bytes")
                self._claim(size)
                array = np.empty(node.shape, dtype, "F" if node.fortran else "C")
                self._unfilled.append((source.target(node.data), _memory(array)))
                return array
            case nodes.LongSequence():
                items = self._chunks(
                    node.items, node.length, source, self._whole if "set" in node.kind else self.column
                )
                return items if node.kind == "list" else SEQUENCE_TYPES[node.kind](items)
        keys = self._chunks(node.keys, node.length, source, self._whole)
        return dict(zip(keys, self._chunks(node.values, node.length, source, self.column), strict=True))

    def _claim(self, size: int) -> None:
        """Many values can name the same pages, so a small store can describe more than any machine holds."""
        self._claimed += max(size, 0)
        require_room(self._claimed)

    def _chunks(self, link: int, length: int, source: Source, decode: Callable[..., list[Any]]) -> list[Any]:
        items: list[Any] = []
        self._claim(length * _POINTER_BYTES)
        for chunk in source.chunks(source.leaves(link, length)):
            items += decode(*chunk)
        return items

    def _whole(self, node: Node, count: int, source: Source) -> list[Any]:
        """A column that is about to be hashed or built from, so that no part of it may be left for later."""
        if isinstance(node, nodes.Scalars):
            return source.scalars(node.values, count)
        leave_unread, self.leave_unread = self.leave_unread, None
        unfilled = len(self._unfilled)
        values = self.column(node, count, source)
        if len(self._unfilled) > unfilled or self._entries:
            self._fill_arrays()
        self.leave_unread = leave_unread
        return values

    def _fill_arrays(self) -> None:
        if self._unfilled:
            arrays, self._unfilled = self._unfilled, []
            fill_arrays(self.source.reader, arrays)

    def _table(self, node: nodes.Table, count: int, source: Source) -> list[Any]:
        columns = [self.column(column, count, source) for column in node.columns]
        if node.keys is None or not columns:
            return counted(list(zip(*columns, strict=True)), count)
        rows = list(map(dict.copy, repeat(dict.fromkeys(node.keys), count)))
        for key, column in zip(node.keys, columns, strict=True):
            exhaust(map(setitem, rows, repeat(key), column))
        return rows

    def _instances(self, node: nodes.Instances, count: int, source: Source) -> list[Any]:
        cls = class_named(node.cls, node.kind)
        leave_unread = self.leave_unread
        if not isinstance(node.contents, nodes.Table | nodes.Dicts | nodes.Sequences):
            self.leave_unread = None  # The attributes or the tuple itself may be long.
        contents = self.column(node.contents, count, source)
        self.leave_unread = leave_unread
        if node.kind == "namedtuple":
            if contents and (types_in(contents), set(map(len, contents))) != ({tuple}, {len(node.cls.fields)}):
                raise FormatError(f"a stored {node.cls.name} does not match its fields")
            return list(map(tuple.__new__, repeat(cls), contents))
        if node.kind == "enum":
            try:
                return list(map(enum_member, repeat(cls), contents))
            except (KeyError, ValueError) as error:
                raise UnsupportedValueError(f"{node.cls.name} no longer has the member {error}") from None
        instances = blank_instances(cls, count)
        if instances:
            set_attributes(instances, contents)
        return instances

    def _converted(self, node: nodes.Converted, count: int, source: Source) -> list[Any]:
        converter = converter_named(node.converter)
        states = self._whole(node.states, count, source)
        try:
            return list(map(converter.from_state, states))
        except MemoryError:
            raise
        except Exception as error:
            # One of our own converters fails only on nonsense, unless this machine lacks a library or a time zone.
            ours = not node.converter.startswith("user.") and not _is_missing_here(error)
            fault = FormatError if ours else UnsupportedValueError
            raise fault(f"a stored {node.converter.removeprefix('user.')} cannot be rebuilt: {error!r}") from error

    def _shared(self, entries: list[int]) -> list[Any]:
        places = list(map(self.locate_entry, entries))
        groups = dict.fromkeys(group for group, _ in places)
        if not self._in_table:
            self._in_table = True
            for group in post_order(groups, lambda number: self.groups[number].needs, self._started):
                self._complete(group)
            self._in_table = False
        objects = {group: self._objects(group) for group in groups}
        return [objects[group][index] for group, index in places]

    def _objects(self, number: int) -> list[Any]:
        """A group's objects, which are still empty if it is part of the cycle that is being closed."""
        if number not in self._entries:
            group = self.groups[number]
            if group.blank is None:
                self._entries[number] = []  # A malformed table must not recurse without end.
                self._entries[number] = self.column(group.column, group.size, self.source)
            elif isinstance(group.blank, nodes.ClassName):
                self._entries[number] = blank_instances(class_named(group.blank, "dataclass"), group.size)
            else:
                cls = _blank_type(group.blank)[0]
                self._entries[number] = [cls() for _ in range(group.size)]
        return self._entries[number]

    def _complete(self, number: int) -> None:
        group, objects = self.groups[number], self._objects(number)
        if group.blank is not None:
            values = self.column(group.column, group.size, self.source)
            if types_in(values) != {type(objects[0])}:
                raise FormatError("a group of shared objects is not of the type that it declares")
            if isinstance(group.blank, nodes.ClassName):
                set_attributes(objects, attributes_of(values))
            else:
                exhaust(map(_blank_type(group.blank)[1], objects, values))

    @cached_property
    def _unpickled(self) -> list[Any]:
        if not self._allow_pickle or self.root.pickle is None:
            raise UnsupportedValueError(
                "this state holds pickled objects, and loading those runs code; "
                "pass allow_pickle=True if you trust whoever wrote it"
            )
        from pagestore.values.pickling import load_pickle

        stored = self.root.pickle
        buffers = [(self.source.target(link), np.empty(size, np.uint8)) for size, link in stored.buffers]
        fill_arrays(self.source.reader, buffers)
        return load_pickle(stored, self.source.data(stored.stream), [buffer for _, buffer in buffers])


def load_values(reader: PageReader, root_id: PageId, count: int = 1, *, allow_pickle: bool = False) -> list[Any]:
    decoder = Decoder(reader, root_id, allow_pickle=allow_pickle)
    return decoder.load(decoder.root.column, count, decoder.source)


def _is_missing_here(error: Exception) -> bool:
    return isinstance(error, ImportError) or type(error).__name__ in ("ZoneInfoNotFoundError", "UnknownTimeZoneError")


def _blank_type(name: str) -> tuple[type, Callable[[Any, Any], object]]:
    if name in _REFILLS:
        return _REFILLS[name]
    converter = converter_named(name)
    if converter.refill is None:
        raise FormatError(f"a {name} cannot be created empty")
    return converter.cls, converter.refill


def _memory(array: Array) -> Octets:
    return array.reshape(-1, order="A").view(np.uint8)


def _view(host: Any, dtype: np.dtype[Any], offset: int, shape: tuple[int, ...], strides: tuple[int, ...]) -> Array:
    memory = _memory(host) if isinstance(host, np.ndarray) else np.frombuffer(host, np.uint8)
    # NumPy's own check can overflow.
    reaches = [(length - 1) * stride for length, stride in zip(shape, strides, strict=True)]
    low, high = sum(min(reach, 0) for reach in reaches), sum(max(reach, 0) for reach in reaches)
    if 0 in (*shape, dtype.itemsize) or offset + low < 0 or offset + high + dtype.itemsize > len(memory):
        raise FormatError("a stored view lies outside its array")
    return np.ndarray(shape, dtype, memory, offset, strides)


def _arrays(node: nodes.Arrays, count: int, source: Source) -> list[Any]:
    dtype, data = dtypes.rebuild(node.dtype), source.data(node.data)
    shapes = source.listed(node.shapes, count, SHAPES)
    sizes = [math.prod(shape) * dtype.itemsize for shape in shapes]
    if sum(sizes) != len(data):
        raise FormatError("stored arrays do not add up to their data")
    order: Any = "F" if node.fortran else "C"
    if not dtype.itemsize:
        return [np.ndarray(shape, dtype, order=order) for shape in shapes]
    starts = accumulate(sizes, initial=0)
    return [
        np.ndarray(shape, dtype, data, at, None, order).copy(order) for shape, at in zip(shapes, starts, strict=False)
    ]
