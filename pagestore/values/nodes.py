"""The nodes that state pages are made of.

A node describes a column: a list of values, whose length its parent knows. One value is a column of one. Values
of one kind are taken apart into columns of their parts, so that the work is done by `map` and not by a Python loop.
"""

from typing import Any, Literal, TypeAlias

from pagestore.records import Record

MAX_DEPTH = 128
MAX_PAGE_ITEMS = 4096  # of a long collection, and of a group of shared objects
LONG_ITEMS = 512  # a collection with more items is paged
LONG_BYTES = 32 << 10  # so is an array, bytes or text that is longer

Link: TypeAlias = int
"""An index into the links of the page that holds the node."""
Data: TypeAlias = bytes | Link
"""Bytes, inline or under a link."""
SequenceKind: TypeAlias = Literal["list", "tuple", "set", "frozenset"]
SEQUENCE_KINDS: dict[type, SequenceKind] = {list: "list", tuple: "tuple", set: "set", frozenset: "frozenset"}
SEQUENCE_TYPES: dict[str, type] = {kind: cls for cls, kind in SEQUENCE_KINDS.items()}
SCALAR_TYPES = frozenset({type(None), bool, int, float, str, bytes})


class ClassName(Record):
    """A class that must already be imported or registered, and the fields that it must still have."""

    name: str
    fields: list[str]


class Scalars(Record, tag=0):
    """None, booleans, 64-bit integers, floats, short text and short bytes."""

    values: Data


class Rows(Record, tag=1):
    """Each value has a node of its own."""

    rows: list["Node"]


class Mixed(Record, tag=2):
    """Each value is the next one of the column that its tag numbers."""

    tags: Data
    columns: list["Node"]


class Sequences(Record, tag=3):
    kind: SequenceKind
    lengths: Data
    items: "Node"


class Dicts(Record, tag=4):
    lengths: Data
    keys: "Node"
    values: "Node"


class Table(Record, tag=5):
    """Dicts with the same text keys or, without keys, tuples of one length: a column for each field."""

    keys: list[str] | None
    columns: list["Node"]


class Arrays(Record, tag=6):
    dtype: Any
    fortran: bool
    shapes: Data
    data: Data


class NumpyScalars(Record, tag=7):
    dtype: Any
    data: Data


class Instances(Record, tag=8):
    """Dataclasses from dicts of their attributes, named tuples from tuples, or enum members from their names."""

    kind: Literal["dataclass", "namedtuple", "enum"]
    cls: ClassName
    contents: "Node"


class Converted(Record, tag=9):
    """Values that a named converter builds from their states."""

    converter: str
    states: "Node"


class Shared(Record, tag=10):
    """Numbers of entries in the root's table of objects that are held in more than one place."""

    entries: Data


class Views(Record, tag=11):
    """Arrays in a shared entry's memory, each as [entry, offset, shape, strides]."""

    dtype: Any
    layouts: Data


class Pickled(Record, tag=12):
    """Positions in the root's pickled list."""

    positions: Data


class LongArray(Record, tag=13):
    dtype: Any
    fortran: bool
    shape: list[int]
    data: Link


class LongText(Record, tag=14):
    kind: Literal["str", "bytes"]
    data: Link


class LongSequence(Record, tag=15):
    kind: SequenceKind
    length: int
    items: Link


class LongDict(Record, tag=16):
    length: int
    keys: Link
    values: Link


class Elsewhere(Record, tag=17):
    """The column is the whole of another page, which has no links."""

    page: Link


Long: TypeAlias = LongArray | LongText | LongSequence | LongDict
Node: TypeAlias = (
    Scalars
    | Rows
    | Mixed
    | Sequences
    | Dicts
    | Table
    | Arrays
    | NumpyScalars
    | Instances
    | Converted
    | Shared
    | Views
    | Pickled
    | LongArray
    | LongText
    | LongSequence
    | LongDict
    | Elsewhere
)


class Group(Record):
    """Consecutive shared entries of one type."""

    size: int
    blank: ClassName | str | None  # what to create empty first, so that cycles can close
    needs: list[int]  # the groups that this one refers to
    column: Node


class Pickle(Record):
    python: str
    stream: Link
    buffers: list[tuple[int, Link]]


class Root(Record):
    """A whole value, or a batch of them."""

    column: Node
    shared: Data | None = None  # a list of `Group`
    pickle: Pickle | None = None
    about: Any = None  # for a batch, its place in the history that it belongs to
