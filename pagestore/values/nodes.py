"""The nodes that state pages are made of.

A node describes a column: a list of values, whose length its parent knows. One value is a column of one. Values
of one kind are taken apart into columns of their parts, so that the work is done by `map` and not by a Python loop.
"""

from typing import Any, Literal, TypeAlias

from pagestore.support.records import Record

MAX_PAGE_ITEMS = 1 << 15  # of a long collection
LONG_ITEMS = 512  # a collection with more items is paged
LONG_BYTES = 32 << 10  # so is an array, bytes or text that is longer
ASSEMBLED = "assembled"  # what a root says `about` itself if it has `Tiled` or `Gathered` nodes

Link: TypeAlias = int
"""An index into the links of the page that holds the node."""
Data: TypeAlias = bytes | Link
"""Bytes, inline or under a link."""
SequenceKind: TypeAlias = Literal["list", "tuple", "set", "frozenset"]
SEQUENCE_KINDS: dict[type, SequenceKind] = {list: "list", tuple: "tuple", set: "set", frozenset: "frozenset"}
SEQUENCE_TYPES: dict[str, type] = {kind: cls for cls, kind in SEQUENCE_KINDS.items()}
SCALAR_TYPES = frozenset({type(None), bool, int, float, str, bytes})
InstanceKind: TypeAlias = Literal[
    "object", "dataclass", "namedtuple", "enum", "subclass", "hooked", "reduced", "pickled"
]


class ClassName(Record):
    """A class that must already be imported or registered."""

    name: str
    fields: list[str]  # of a dataclass or a named tuple; for "pickled", the interpreter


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
    """Lists, tuples or sets: the length of each, and one column of all their items."""

    kind: SequenceKind
    lengths: Data
    items: "Node"


class Dicts(Record, tag=4):
    """The length of each dict, and one column each of all their keys and all their values."""

    lengths: Data
    keys: "Node"
    values: "Node"


class Table(Record, tag=5):
    """Dicts with the same text keys or, without keys, tuples of one length: a column for each field."""

    keys: list[str] | None
    columns: list["Node"]


class Arrays(Record, tag=6):
    """Short arrays of one dtype, with their bytes end to end."""

    dtype: Any
    fortran: bool
    shapes: Data
    data: Data


class NumpyScalars(Record, tag=7):
    """NumPy's numbers of one dtype."""

    dtype: Any
    data: Data


class Instances(Record, tag=8):
    """Instances of one class, each built from one of the contents, in the way that `kind` names."""

    kind: InstanceKind
    cls: ClassName
    contents: "Node"


class Converted(Record, tag=9):
    """Values that a named converter builds from their states."""

    converter: str
    states: "Node"


class OldShared(Record, tag=10):
    """Only format 1 wrote this node and the next two. It holds numbers of entries, as differences."""

    entries: Data


class OldViews(Record, tag=11):
    """Arrays in an entry's memory, each as [entry, offset, shape, strides]."""

    dtype: Any
    layouts: Data


class OldPickled(Record, tag=12):
    """Positions in the list that the root's `old_pickle` holds."""

    positions: Data


class LongArray(Record, tag=13):
    """One array, whose bytes are under a link."""

    dtype: Any
    fortran: bool
    shape: list[int]
    data: Link


class LongText(Record, tag=14):
    """One `str` or `bytes`, whose bytes are under a link."""

    kind: Literal["str", "bytes"]
    data: Link


class LongSequence(Record, tag=15):
    """One list, tuple or set, as a tree of pages that each hold a column of items."""

    kind: SequenceKind
    length: int
    items: Link


class LongDict(Record, tag=16):
    """One dict, as two trees that are cut at the same places."""

    length: int
    keys: Link
    values: Link


class Elsewhere(Record, tag=17):
    """The column is the whole of another page."""

    page: Link


class References(Record, tag=18):
    """Entries of the root's tables. Their numbers are the wires from `start` on, among those of this page."""

    start: int
    same: bool = False  # whether one wire stands for them all, as where every agent refers to its model


class Views(Record, tag=19):
    """Arrays in the memory of others, each as [offset, shape, strides]."""

    dtype: Any
    layouts: Data
    hosts: "Node"


class Arranged(Record, tag=20):
    """Arrays that are read-only, or are these transposed by `axes`."""

    axes: list[int] | None
    writeable: bool
    arrays: "Node"


class Wired(Record, tag=21):
    """A long collection with references in it. Its wires begin at `start`, and `counts` has the number on each page."""

    start: int
    counts: list[int]
    collection: LongSequence | LongDict


class Labelled(Record, tag=22):
    """The top of a large graph: its real root, and its wires written in labels that last from save to save."""

    root: Link
    wires: Link
    labels: Link


class Tiled(Record, tag=23):
    """One array, made of rectangular tiles that were written apart. Each box is a tile's [start, shape]."""

    dtype: Any
    shape: list[int]
    boxes: Data
    tiles: list[Link]


class Gathered(Record, tag=30):
    """A list with an item for each rank of a group, which that rank wrote.

    The page `table` links to the ranks' own root pages. Each holds `count` values, and the item is number `index`.
    """

    ranks: int
    table: Link
    index: int
    count: int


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
    | LongArray
    | LongText
    | LongSequence
    | LongDict
    | Elsewhere
    | References
    | Views
    | Arranged
    | Wired
    | Tiled
    | Gathered
    | OldShared
    | OldViews
    | OldPickled
)


class Entries(Record):
    """A table of the objects of one type that are reached by reference. `rows` is one list, if there are many."""

    kind: str
    cls: ClassName
    size: int
    rows: Node


class Graph(Record):
    """The entries, numbered through the tables in order, and the wires: the entry that each reference leads to."""

    tables: list[Entries]
    wires: bytes  # or, under a `Labelled` page, only their hash
    editable: bool  # whether every change that keeps the references also keeps the entries and their order


class OldPickle(Record):
    """The one pickle in which format 1 kept whatever it had no node for."""

    python: str
    stream: Link
    buffers: list[tuple[int, Link]]  # each with its size


class Root(Record):
    """A whole value, or a batch of them."""

    column: Node | Labelled
    old_shared: Data | None = None
    old_pickle: OldPickle | None = None
    about: Any = None  # for a batch, its place in the history that it belongs to
    graph: Graph | None = None  # left out if there is none
