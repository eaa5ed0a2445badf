"""The lazy tree over a stored value, which serves paths, loads of parts, updates, comparisons and summaries.

Its nodes need no class and run no code, and read only what is asked of them. A scalar stands for itself.
"""

from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate
from operator import index as as_index
from typing import TYPE_CHECKING, Any, NamedTuple

from pagestore.errors import FormatError, PagestoreError, UnsupportedValueError
from pagestore.pages.page import PageId
from pagestore.trees.drafts import Array
from pagestore.values import names
from pagestore.values.handler import HOOKED_KINDS, Handler, hashes_by_identity
from pagestore.values.handlers import ARRAY_LIKE, OBJECT_ARRAY, TABLE_LIKE, USER, own_converter
from pagestore.values.nodes import SCALAR_TYPES
from pagestore.values.paths import (
    DICT_ITEMS,
    PLAIN_COPY,
    Described,
    Path,
    contents_of,
    holds_attributes,
    short_name,
    show_key,
)
from pagestore.values.read.byte_ranges import Blob
from pagestore.values.read.cell_reader import read_arrays
from pagestore.values.read.grids import Cells, Grid, selection_for
from pagestore.values.read.key_search import likely_first
from pagestore.values.read.source import decoding

if TYPE_CHECKING:
    from pagestore.values.read.columns import Column

MOST_HOPS = 8
_PRINTABLE_INT_BITS = 14_000  # Python refuses to print an integer of more than 4,300 digits


@dataclass(eq=False)
class StoredValue:
    """A node of the lazy tree: the value at `index` in a column, unread."""

    column: Any
    index: int

    def load(self) -> Any:
        """The live value, with all that it refers to."""
        from pagestore.values.read.loader import Loader

        return Loader(self.column.source.root).load_one(self.column, self.index)


class Chunk(NamedTuple):
    """One page of a collection's keys or items. Equal ids mean equal values. A short collection is one chunk."""

    id: PageId | None
    size: int
    column: "Column"
    start: int

    def read(self) -> list[Any]:
        return self.column.peek_all(self.start, self.start + self.size)


@dataclass(eq=False)
class Collection(StoredValue):
    """A dict, list, tuple, set or frozenset."""

    cls: Any
    length: int

    def key_chunks(self) -> list[Chunk]:
        return self.column.chunks_of(self.index, keys=True)  # type: ignore[no-any-return]

    def item_chunks(self) -> list[Chunk]:
        return self.column.chunks_of(self.index, keys=False)  # type: ignore[no-any-return]

    def item(self, position: int) -> Any:
        return self.column.item(self.index, position)

    def items(self) -> Iterator[tuple[Any, Any]]:
        """Each item with its key or its index, read as needed."""
        items = read_chunks(self.item_chunks())
        return zip(read_chunks(self.key_chunks()), items, strict=True) if self.cls is dict else enumerate(items)

    def position(self, key: Any) -> int:
        """Where the item for a path's step is. Raises `LookupError` or `TypeError` if there is none."""
        if self.cls in (set, frozenset):
            raise KeyError(key)
        if self.cls is not dict:
            return range(self.length)[as_index(key)]
        if type(key) is Described and key.position is not None:
            return range(self.length)[key.position]
        hash(key)
        chunks = self.key_chunks()
        starts = [0, *accumulate(chunk.size for chunk in chunks)]
        for number in likely_first(chunks[0].column, [key]) if len(chunks) > 1 else [0]:
            keys = _steps(chunks[number], starts[number], key)
            # By hash, as a dict does: `list.index` would take `np.int64(1) == (1,)` for a match.
            if (found := dict(zip(keys, range(len(keys)), strict=True)).get(key)) is not None:
                return starts[number] + found
        raise KeyError(key)


@dataclass(eq=False)
class Boxed(StoredValue):
    """A value that is stored as a state: an instance, or what a converter builds."""

    @property
    def kind(self) -> str:
        return self.column.kind  # type: ignore[no-any-return]

    @property
    def name(self) -> str:
        return self.column.cls.name  # type: ignore[no-any-return]

    @property
    def fields(self) -> list[str]:
        return self.column.cls.fields  # type: ignore[no-any-return]

    @property
    def state(self) -> Any:
        return self.column.states.peek(self.index)

    @property
    def converter(self) -> Handler | None:
        """Its converter, if that is one of ours for Python or NumPy."""
        return own_converter(self.name) if self.kind == "converted" else None

    @property
    def values(self) -> Any:
        """The node that holds the cells of a tensor, a column or the like."""
        return self._first_of(ARRAY_LIKE)

    @property
    def array(self) -> "StoredArray | None":
        """Those cells, if they are stored as one array."""
        return values if isinstance(values := self.values, StoredArray) else None

    def _first_of(self, converters: frozenset[str]) -> Any:
        state = resolve(self.state) if self.kind == "converted" and self.name in converters else None
        return resolve(state.item(0)) if isinstance(state, Collection) and state.length else None

    def holders(self) -> dict[Path, Any]:
        """The parts of its state that a path's step is looked up in, by their places there."""
        if self.name == OBJECT_ARRAY:  # An array of objects with one axis is indexed as its list of items is.
            dtype, shape, _, items = read_chunks(resolve(self.state).item_chunks())
            return {(3,): items} if resolve(shape).length == 1 and resolve(dtype).state == "|O" else {}
        found = {}
        for place in contents_of(self.kind, self.name):
            holder = self.state
            for step in place:
                inner = resolve(holder)
                holder = None
                if isinstance(inner, Collection) and inner.cls is (tuple if type(step) is int else dict):
                    with suppress(LookupError):
                        holder = inner.item(inner.position(step))
            if holder is not None and (len(place) < 2 or getattr(resolve(holder), "cls", None) is dict):
                found[place] = holder
        return found

    def hides_attributes_at(self, place: Path) -> bool:
        """Whether the attributes at this place in its state have a name that is also one of its keys."""
        if not holds_attributes(self.kind, place):
            return False
        holders = {at: resolve(holder) for at, holder in self.holders().items()}
        dicts = {at: holder for at, holder in holders.items() if isinstance(holder, Collection) and holder.cls is dict}
        mapping = dicts.get(PLAIN_COPY if self.kind == "subclass" else DICT_ITEMS)
        if mapping is None or place not in dicts:
            return False
        for name in read_chunks(dicts[place].key_chunks()):
            with suppress(KeyError):
                return mapping.position(name) >= 0
        return False

    def contents(self) -> dict[Path, Any]:
        """The holders to show to people: those that have no other holder inside them."""
        if isinstance(named := self._first_of(TABLE_LIKE), Collection) and named.cls is dict:
            return {(0,): named}
        holders = self.holders()
        if (2, 1) not in holders:  # Then this is not pickle's pair of attributes and slots.
            holders.pop((2, 0), None)
        outer = {place[:-1] for place in holders if place}
        return {place: holder for place, holder in holders.items() if place not in outer}


@dataclass(eq=False)
class Reference(StoredValue):
    """Leads to an entry: an object that is held in more than one place, or that lies deep in a graph."""

    entry: int

    @cached_property
    def target(self) -> Any:
        root = self.column.source.root
        number, row = root.locate(self.entry)
        return root.tables[number].rows.peek(row)


@dataclass(eq=False)
class Apart(StoredValue):
    """A value on a page of its own."""

    page: PageId
    read: Callable[[], Any]


@dataclass(eq=False)
class StoredArray(StoredValue):
    """An array, or with no column, what a path has selected of one."""

    cells: Grid
    read: Callable[[], Array] | None = None  # if `cells` gives only the dtype and the shape
    view: tuple[Any, int, tuple[int, ...]] | None = None  # its host, offset and strides
    writeable: bool = True
    fortran: bool = False
    axes: tuple[int, ...] | None = None  # how it is transposed, if its order is neither C's nor Fortran's
    is_cell: bool = False  # whether it loads as a NumPy scalar

    @property
    def loads_as_a_copy(self) -> bool:
        """False if it is loaded with its host. A copy of a view that repeats cells could be of any size."""
        if self.read or not (self.view and isinstance(self.cells, Cells)):
            return not self.read
        start, stop = self.cells.bounds
        return self.cells.nbytes <= stop - start

    def load(self) -> Any:
        if not self.loads_as_a_copy:
            return super().load()
        with decoding():
            return self.finished(self.array())

    def array(self) -> Array:
        """Its cells, for looking at."""
        return self.read() if self.read else read_arrays([self.cells])[0]

    def finished(self, array: Array) -> Any:
        """What it loads as, given an array that its cells were read into."""
        array.flags.writeable = self.writeable
        return array[()] if self.is_cell else array

    def index_by(self, key: Any) -> "StoredArray | None":
        """`array[key]`, unread, or None if that takes more than basic indexing or a field's name."""
        if self.read:
            return None
        if isinstance(key, str) and not (self.is_cell and not self.cells.dtype.names):
            field = self.cells.field(key)
            return StoredArray(None, 0, field, is_cell=self.is_cell and not field.shape)
        if self.is_cell or (selection := selection_for(key, self.cells.shape)) is None:
            return None
        part = self.cells.select(selection)
        has_ellipsis = any(each is ... for each in (key if isinstance(key, tuple) else [key]))
        return StoredArray(None, 0, part, is_cell=not (part.shape or has_ellipsis))


@dataclass(eq=False)
class Text(StoredValue):
    """A long str or bytes."""

    kind: str
    blob: Blob


class Opaque(StoredValue):
    """An object in a pickle that format 1 wrote."""


def read_chunks(chunks: list[Chunk]) -> Iterator[Any]:
    """The keys or items in these chunks, read a page at a time."""
    for chunk in chunks:
        yield from chunk.read()


def resolve(value: Any) -> Any:
    """The value behind a `Reference` or an `Apart`."""
    for _ in range(MOST_HOPS):
        if type(value) is Reference:
            value = value.target
        elif type(value) is Apart:
            value = value.read()
        else:
            return value
    raise FormatError("a shared object is nothing but a reference to itself")


def _steps(keys: Chunk, first: int, wanted: Any) -> list[Any]:
    """A page of a dict's keys, in the form to compare `wanted` with."""
    found = keys.read()
    if type(wanted) is Described:
        return [Described(show_key(step_for(key, first + at))) for at, key in enumerate(found)]
    if SCALAR_TYPES.issuperset(map(type, found)):
        return found
    if keys.id or not keys.column.source.root.has_entries:
        from pagestore.values.read.loader import Loader

        with suppress(UnsupportedValueError):  # Then those keys that can be built are built one by one.
            return Loader(keys.column.source.root).load_rows(
                keys.column, list(range(keys.start, keys.start + keys.size))
            )
    # Hooks run only for a caller who has such a key in hand.
    hooks = names.qualified(type(wanted))
    return [step_for(key, first + at, hooks) for at, key in enumerate(found)]


def step_for(key: Any, position: int, hooks: str = "") -> Any:
    """A stored key as a path has it: the key itself if an equal one can be built, and otherwise a `Described`.

    Building a key runs hooks only if `hooks` is the name of the key's class.
    """
    if not isinstance(key, StoredValue):
        return Described("nan") if type(key) is float and key != key else key
    inner = resolve(key)
    if isinstance(inner, Collection) and inner.cls is tuple:
        parts = tuple(step_for(part, position, hooks) for part in read_chunks(inner.item_chunks()))
        if Described not in map(type, parts):
            return parts
    elif _equals_its_copy(inner, hooks):
        with suppress(PagestoreError):
            built = key.load()
            is_printable = (
                built.bit_length() < _PRINTABLE_INT_BITS if type(built) is int else " at 0x" not in show_key(built)
            )
            if is_printable or hooks:
                return built
    if isinstance(inner, Boxed) and type(inner.state) is str and (inner.kind == "enum" or inner.name == "python.name"):
        return Described(f"{short_name(inner.name)}.{inner.state}" if inner.kind == "enum" else short_name(inner.state))
    name = short_name(inner.name) if isinstance(inner, Boxed) else "key"
    return Described(f"{name if name.replace('.', '').isidentifier() else 'key'}@{position}")


def _equals_its_copy(key: Any, hooks: str) -> bool:
    """Whether the key may be built, and would then equal any other copy of it."""
    if not isinstance(key, Boxed):
        return isinstance(key, Collection | Text)
    if key.kind in HOOKED_KINDS or key.name.startswith(USER):
        return key.name == hooks if key.kind != "converted" else not hooks.startswith("builtins:") and bool(hooks)
    if key.name in ARRAY_LIKE:  # A tensor is equal only to itself.
        return False
    if key.kind == "converted":
        return key.converter is None or key.converter.leaf or not (key.converter.mutable or key.converter.passive)
    cls = names.find(key.name)
    return isinstance(cls, type) and not hashes_by_identity(cls)
