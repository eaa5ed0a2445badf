"""The nodes and records that only format 1 wrote."""

from typing import Any, TypeAlias

from pagestore.support.records import Record


class Shared(Record, tag=10):
    """Numbers of entries, as differences."""

    entries: bytes | int


class SharedViews(Record, tag=11):
    """Arrays in an entry's memory, each as [entry, offset, shape, strides]."""

    dtype: Any
    layouts: bytes | int


class Pickled(Record, tag=12):
    """Positions in the root's pickled list."""

    positions: bytes | int


OldNode: TypeAlias = Shared | SharedViews | Pickled


class OldPickle(Record):
    python: str
    stream: int
    buffers: list[tuple[int, int]]
