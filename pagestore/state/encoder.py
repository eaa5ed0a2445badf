"""One pass over a state that turns its values into nodes, a column at a time."""

from collections import Counter
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from itertools import repeat
from operator import attrgetter, itemgetter, length_hint
from typing import Any, NamedTuple

import numpy as np

from pagestore.errors import LimitError
from pagestore.paging.drafts import Array, ArrayDraft, BlobDraft, Chunk, ChunksDraft
from pagestore.paging.tree import Leaf
from pagestore.state import dtypes, nodes
from pagestore.state.classes import attributes_of, has_identity
from pagestore.state.columns import Unread, deal, flatten, kinds_of, number_keys, types_in
from pagestore.state.cuts import find_cuts
from pagestore.state.draft_page import INLINE_BYTES, PageBuilder, Place
from pagestore.state.nodes import LONG_BYTES, LONG_ITEMS, MAX_DEPTH, Data, Node, pack
from pagestore.state.ordering import sorted_members
from pagestore.state.registry import Converter, RefusedError, converter_for, instance_kind, name_of, slots_of
from pagestore.state.sharing import UNCOUNTED, Plan, Sightings

SCALAR_TYPES = frozenset({type(None), bool, int, float, str, bytes})
_CONTAINERS = {dict: True, list: True, set: True, tuple: False, frozenset: False}  # and whether each is mutable
_MAX_FIELDS, _MAX_SHAPES, _MAX_TUPLE_FIELDS = 256, 32, 16
_SEPARATE_KEYS, _SEPARATE_DEPTH = 64, 4

Encode = Callable[[Any, list[Any], Place, int], Node]


class Piece(NamedTuple):
    """One page's worth of a long collection: its items, and for a dict their keys."""

    keys: list[Any] | None
    items: list[Any]
    mark: int


def cut_into_pieces(keys: list[Any] | None, items: list[Any]) -> Iterator[Piece]:
    cuts = find_cuts(items) if keys is None else find_cuts(keys, keys=True)
    start = 0
    for stop, mark in [*cuts, (len(items), 0)]:
        if stop > start:
            yield Piece(None if keys is None else keys[start:stop], items[start:stop], mark)
        start = stop


class Encoder:
    """`holders`, throughout, is how many of the encoder's own lists and dicts refer to each value of a column."""

    def __init__(self, plan: Plan, states: dict[int, tuple[Any, Any]], allow_pickle: bool) -> None:
        self.sightings = Sightings(plan)
        self.page = PageBuilder()
        self.entries: list[tuple[Any, Place]] = []  # the shared table
        self.referred: set[int] = set()  # entries, since the caller last reset it
        self.needs_complete = False  # whether something was built from an entry, since the caller last reset it
        self.to_pickle: dict[int, tuple[int, Any]] = {}
        self._entry_numbers: dict[int, int] = {}
        self._states = states  # kept between passes, because a state may hold fresh objects that a plan names
        self._allow_pickle = allow_pickle
        self._building = self._hashing = self._private = 0

    def column(self, values: list[Any], place: Place, holders: int) -> Node:
        if place.depth > MAX_DEPTH:
            raise LimitError(f"a value is nested more than {MAX_DEPTH} levels deep; keep long chains in a list or dict")
        types = types_in(values)
        if types <= SCALAR_TYPES:
            return self._scalars(values, types, place)
        if len(types) == 1 and not isinstance(values[0], Unread):
            return self._of_type(types.pop(), values, place, holders)
        kinds = kinds_of(values, types)
        merged = dict.fromkeys(SCALAR_TYPES, str)
        return self._split(list(map(merged.get, kinds, kinds)), self._of_type, values, place, holders)

    def contents(self, cls: type, values: list[Any], place: Place, holders: int = UNCOUNTED) -> Node:
        """The values themselves, all of one type, even if they are shared."""
        if cls in _CONTAINERS:
            return self._containers(cls, values, place, 0 if _CONTAINERS[cls] else UNCOUNTED)
        if cls is np.ndarray:
            return self._arrays(values, place)
        if issubclass(cls, np.number | np.bool_ | np.datetime64) and cls.__module__ == "numpy":
            return self._split(list(map(attrgetter("dtype"), values)), self._numpy_scalars, values, place, 0)
        if converter := converter_for(cls):
            if cls is bytearray:
                self.sightings.buffers += values
            return self._converted(converter, values, place)
        kind, name = instance_kind(cls), name_of(cls)
        if kind is None or name is None:
            return self._unsupported(cls, values, place)
        if kind == "enum":
            parts = [member._value_ if member._name_ not in cls.__members__ else member._name_ for member in values]  # type: ignore[attr-defined]
            return nodes.Instances(kind, name, self.column(parts, place, UNCOUNTED))
        if kind == "namedtuple":
            return nodes.Instances(kind, name, self._containers(tuple, list(map(tuple, values)), place, UNCOUNTED))
        extra = int(bool(slots_of(cls))) if has_identity(cls) else UNCOUNTED
        return nodes.Instances(kind, name, self._containers(dict, attributes_of(values), place, extra))

    def _of_type(self, cls: type, values: list[Any], place: Place, holders: int) -> Node:
        if cls in SCALAR_TYPES:
            return self._scalars(values, types_in(values), place)
        # An array may be a view's host, which is shared even if nothing else refers to it.
        flags = self.sightings.note(values, UNCOUNTED if cls is np.ndarray else holders) if _mutable(cls) else None
        if flags is None:
            return self.contents(cls, values, place)
        return self._split(
            flags,
            lambda shared, group, place, _: self._shared(group, place) if shared else self.contents(cls, group, place),
            values,
            place,
            holders,
        )

    def _split(self, keys: Sequence[Hashable], encode: Encode, values: list[Any], place: Place, holders: int) -> Node:
        """Encode the values in one column for each distinct key."""
        if keys.count(keys[0]) == len(keys):
            return encode(keys[0], values, place, holders)
        distinct, tags = number_keys(keys)
        names = deal(place.names, tags, len(distinct)) if place.names else repeat(None)
        columns = [
            encode(key, group, Place(place.path, place.depth, group_names), holders + 1)
            for key, group, group_names in zip(distinct, deal(values, tags, len(distinct)), names, strict=False)
        ]
        return nodes.Mixed(self._data(tags, place, "tags"), columns)

    def _data(self, plain: object, place: Place, role: str) -> Data:
        return self.page.data(pack(plain), place, role)

    def _scalars(self, values: list[Any], types: set[type], place: Place) -> Node:
        sized = str in types or bytes in types
        if types <= SCALAR_TYPES and not (
            sized and max(map(len if len(types) == 1 else length_hint, values)) > LONG_BYTES
        ):
            try:
                return nodes.Scalars(self.page.data(pack(values), place, "scalars"))
            except (OverflowError, UnicodeEncodeError):
                pass
        return self._split(list(map(_scalar_kind, values)), self._scalars_of_kind, values, place, 0)

    def _scalars_of_kind(self, kind: type | None, values: list[Any], place: Place, holders: int) -> Node:
        if kind is None:
            return nodes.Scalars(self._data(values, place, "scalars"))
        converter = converter_for(kind) if kind is not Unread else None
        return self._converted(converter, values, place) if converter else self._long_rows(values, place, 0)

    def _containers(self, cls: type, values: list[Any], place: Place, extra: int) -> Node:
        """`extra` is added to the holders of the items: the containers may be our own, or immutable."""
        lengths = list(map(len, values))
        uniform = lengths.count(lengths[0]) == len(lengths)
        if (lengths[0] if uniform else max(lengths)) > LONG_ITEMS:
            return self._split(
                [length > LONG_ITEMS for length in lengths],
                lambda long, group, place, _: (
                    self._long_rows(group, place, extra) if long else self._containers(cls, group, place, extra)
                ),
                values,
                place,
                0,
            )
        if cls is dict:
            return self._dicts(values, lengths, uniform, place, extra)
        tabular = cls is tuple and uniform and len(values) > 1 and lengths[0] <= _MAX_TUPLE_FIELDS
        if tabular and len(set(kinds_of(first := list(values[0]), types_in(first)))) > 1:
            return self._table(None, range(lengths[0]), values, place, extra)
        hashed = cls in (set, frozenset)
        items = flatten(map(sorted_members, values) if hashed else values)
        column = self._keys(items, place.inside()) if hashed else self.column(items, place.inside(), extra + 1)
        return nodes.Sequences(cls.__name__, self._data(lengths, place, "lengths"), column)  # type: ignore[arg-type]

    def _dicts(self, values: list[Any], lengths: list[int], uniform: bool, place: Place, extra: int) -> Node:
        keys = flatten(values)
        if len(values) > 1 and types_in(keys) == {str}:
            fields = keys[: lengths[0]]
            if uniform and keys == fields * len(values):
                if len(fields) <= _MAX_FIELDS and _plain_text(fields):
                    return self._table(fields, fields, values, place, extra)
            elif 1 < len(Counter(shapes := list(map(tuple, values)))) <= min(_MAX_SHAPES, len(values) // 4):
                return self._split(
                    shapes, lambda _, group, at, __: self._containers(dict, group, at, extra), values, place, 0
                )
        key_column = self._keys(keys, place.field("keys")._replace(names=None))
        items, inner = flatten(map(dict.values, values)), place.inside(keys)
        if len(values) == 1 and len(keys) <= _SEPARATE_KEYS and place.depth < _SEPARATE_DEPTH:
            column = self._separately(items, inner)
        else:
            column = self.column(items, inner, extra + 1)
        return nodes.Dicts(self._data(lengths, place, "lengths"), key_column, column)

    def _table(self, keys: list[str] | None, fields: Iterable[Any], rows: list[Any], place: Place, extra: int) -> Node:
        columns = [self.column(list(map(itemgetter(name), rows)), place.field(name), extra + 1) for name in fields]
        return nodes.Table(keys, columns)

    def _separately(self, items: list[Any], place: Place) -> Node:
        """Near the root, a dict's values are unrelated things that users load one at a time."""
        if SCALAR_TYPES.issuperset(map(type, items)):
            return self.column(items, place, UNCOUNTED)
        rows = []
        for index, item in enumerate(items):
            links_before, row = len(self.page.children), place.row(index)
            rows.append(self.page.set_apart(self.column([item], row, UNCOUNTED), links_before, row))
        return nodes.Rows(rows)

    def _keys(self, keys: list[Any], place: Place) -> Node:
        self._hashing += 1
        column = self.column(keys, place, UNCOUNTED)
        self._hashing -= 1
        return column

    def _long_rows(self, values: list[Any], place: Place, extra: int) -> Node:
        rows = [self.long(value, place.row(index), extra) for index, value in enumerate(values)]
        return rows[0] if len(rows) == 1 else nodes.Rows(rows)

    def long(self, value: Any, place: Place, extra: int) -> Node:
        if isinstance(value, Unread):
            return value.encode(self, place)
        cls = type(value)
        if cls is np.ndarray:
            fortran = _is_fortran(value)
            width, significant = dtypes.word_bytes(value.dtype), dtypes.significant_bytes(value.dtype)
            link = self.page.link(ArrayDraft(value.T if fortran else value, width, significant), place, "array")
            return nodes.LongArray(_describe(value), fortran, list(value.shape), link)
        if cls in (str, bytes):
            return nodes.LongText("str" if cls is str else "bytes", self.page.link(BlobDraft([value]), place, "text"))
        if cls is dict:
            return self.paged(cls, cut_into_pieces(list(value), list(value.values())), place, extra + 2)
        if cls is list:
            return self.paged(cls, cut_into_pieces(None, value), place, extra + 1)
        members = list(value) if cls is tuple else sorted_members(value)
        return self.paged(cls, cut_into_pieces(None, members), place, UNCOUNTED)

    def paged(self, cls: type, pieces: Iterable[Piece | tuple[Leaf, ...]], place: Place, holders: int) -> Node:
        """A long collection, from pieces and from leaves that are already stored."""
        keys: list[Chunk] = []
        items: list[Chunk] = []
        owner, depth = self.page, max(place.depth + 1, _SEPARATE_DEPTH)
        for piece in pieces:
            if not isinstance(piece, Piece):
                keys += [Chunk(*leaf) for leaf in piece[:-1]]
                items.append(Chunk(*piece[-1]))
                continue
            if piece.keys is not None:
                self.page = PageBuilder()
                keys.append(
                    Chunk(self.page.finish(self._keys(piece.keys, Place("", depth))), len(piece.keys), piece.mark)
                )
            self.page, inner = PageBuilder(), Place("", depth, piece.keys)
            hashed = cls in (set, frozenset)
            column = self._keys(piece.items, inner) if hashed else self.column(piece.items, inner, holders)
            items.append(Chunk(self.page.finish(column), len(piece.items), piece.mark))
        self.page = owner
        length = sum(chunk.size for chunk in items)
        if cls is dict:
            key_link = owner.link(ChunksDraft(keys), place, "keys")
            return nodes.LongDict(length, key_link, owner.link(ChunksDraft(items), place, "values"))
        return nodes.LongSequence(cls.__name__, length, owner.link(ChunksDraft(items), place, "items"))  # type: ignore[arg-type]

    def _arrays(self, arrays: list[Any], place: Place) -> Node:
        real = [array for array in arrays if not isinstance(array, Unread)]
        if not self._private:
            self.sightings.buffers += real
        kinds = {id(array.dtype): array for array in real}
        described = {key: None if array.dtype.hasobject else pack(_describe(array)) for key, array in kinds.items()}
        views = self.sightings.plan.views

        def layout(array: Any) -> tuple[Any, ...]:
            if isinstance(array, Unread):
                return ("long",)
            if (dtype := described[id(array.dtype)]) is None:
                return ("objects",)
            if id(array) in views:
                return "view", dtype
            return ("long",) if array.nbytes > LONG_BYTES else ("short", dtype, array.ndim > 1 and _is_fortran(array))

        return self._split(list(map(layout, arrays)), self._arrays_of_layout, arrays, place, 0)

    def _arrays_of_layout(self, layout: tuple[Any, ...], arrays: list[Array], place: Place, holders: int) -> Node:
        if layout[0] == "long":
            return self._long_rows(arrays, place, 0)
        if layout[0] == "objects":
            return self._converted(converter_for(np.ndarray), arrays, place)  # type: ignore[arg-type]
        if layout[0] == "view":
            layouts = []
            for array in arrays:
                host, offset = self.sightings.plan.views[id(array)]
                layouts.append((self._entry(self._states[host][0], place), offset, array.shape, array.strides))
            return nodes.Views(_describe(arrays[0]), self._data(layouts, place, "views"))
        shapes = self._data(list(map(attrgetter("shape"), arrays)), place, "shapes")
        parts = [array.T for array in arrays] if layout[2] else arrays
        return nodes.Arrays(_describe(arrays[0]), layout[2], shapes, self._numbers(parts, place))

    def _numpy_scalars(self, dtype: np.dtype[Any], values: list[Any], place: Place, holders: int) -> Node:
        return nodes.NumpyScalars(dtypes.describe(dtype), self._numbers([np.array(values, dtype)], place))

    def _numbers(self, arrays: list[Array], place: Place) -> Data:
        dtype = arrays[0].dtype
        blob = BlobDraft(arrays, dtypes.word_bytes(dtype), dtypes.significant_bytes(dtype))
        # Numbers compress and patch better on pages of their own.
        if sum(map(attrgetter("nbytes"), arrays)) > INLINE_BYTES // 4:
            return self.page.link(blob, place, "numbers")
        return b"".join(blob.pieces())

    def _converted(self, converter: Converter, values: list[Any], place: Place) -> Node:
        if converter.mutable:
            for value in values:
                if self._states.get(id(value), (None, _NO_STATE))[1] is _NO_STATE:
                    self._states[id(value)] = value, converter.to_state(value)
            states = [self._states[id(value)][1] for value in values]
        else:
            states = list(map(converter.to_state, values))
        builds = converter.contents is None
        self._building += builds
        self._private += converter.private_arrays
        column = self.column(states, Place(place.path, place.depth + builds, place.names), UNCOUNTED)
        self._building -= builds
        self._private -= converter.private_arrays
        return nodes.Converted(converter.name, column)

    def _shared(self, values: list[Any], place: Place) -> Node:
        numbers = [
            self._entry(value, place.row(index) if len(values) <= _SEPARATE_KEYS else place)
            for index, value in enumerate(values)
        ]
        if self._building or self._hashing:
            for value in values:
                plain_memory = type(value) is bytearray or (type(value) is np.ndarray and not value.dtype.hasobject)
                if not plain_memory and (self._building or _hashed_by_value(type(value))):
                    self.sightings.ordered = self.needs_complete = True
        # As differences, so that an entry that comes or goes changes one number and not all that follow.
        return nodes.Shared(self._data(np.diff(numbers, prepend=0).tolist(), place, "entries"))

    def _entry(self, value: Any, place: Place) -> int:
        if id(value) not in self.sightings.plan.shared:
            return 0  # Met twice against the plan, so this pass will be thrown away.
        number = self._entry_numbers.setdefault(id(value), len(self.entries))
        if number == len(self.entries):
            self.entries.append((value, place))
        self.referred.add(number)
        return number

    def _unsupported(self, cls: type, values: list[Any], place: Place) -> Node:
        if not self._allow_pickle:
            raise RefusedError(_why_unsupported(cls), values[0])
        found = self.to_pickle
        positions = [found.setdefault(id(value), (len(found), value))[0] for value in values]
        return nodes.Pickled(self._data(positions, place, "pickled"))


_NO_STATE = object()


def keep_alive(states: dict[int, tuple[Any, Any]], value: Any) -> None:
    """Let a later pass find a view's host by its id."""
    states.setdefault(id(value), (value, _NO_STATE))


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


def _scalar_kind(value: Any) -> type | None:
    """None for what MessagePack holds, `Unread` for what is paged, or else the type whose converter is needed."""
    if isinstance(value, Unread) or (isinstance(value, str | bytes) and len(value) > LONG_BYTES):
        return Unread
    if isinstance(value, str):
        return None if _plain_text([value]) else str
    return int if isinstance(value, int) and not -(2**63) <= value < 2**64 else None


def _plain_text(texts: list[str]) -> bool:
    try:
        return len("".join(texts).encode()) <= 4 * LONG_BYTES
    except UnicodeEncodeError:
        return False


def _is_fortran(array: Array) -> bool:
    return array.flags.f_contiguous and not array.flags.c_contiguous


def _describe(array: Array) -> Any:
    try:
        return dtypes.describe(array.dtype)
    except TypeError as error:
        raise RefusedError(f"cannot be saved because {error}; convert it with astype", array) from None


def _why_unsupported(cls: type) -> str:
    name = cls.__qualname__
    if instance_kind(cls):
        return f"is a {name}, a class that cannot be found by its name; call pagestore.register({cls.__name__})"
    known = next((base for base in cls.__mro__[1:-1] if base.__module__ in ("builtins", "numpy", "collections")), None)
    convert = f"convert it to a plain {known.__name__}" if known else "leave it out"
    return (
        f"is a {name}, which cannot be saved exactly; {convert}, "
        f"call pagestore.register({cls.__name__}, to_state, from_state), or save with allow_pickle=True"
    )
