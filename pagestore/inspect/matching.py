"""Tells which keys and items of two states correspond."""

import struct
from collections import Counter
from collections.abc import Callable, Hashable, Iterator, Sequence
from difflib import SequenceMatcher
from typing import Any

import numpy as np

from pagestore.inspect.summary import is_code
from pagestore.values.nodes import LONG_ITEMS
from pagestore.values.read.container_columns import PagedColumn
from pagestore.values.read.lazy_tree import (
    Apart,
    Boxed,
    Collection,
    Reference,
    StoredArray,
    StoredValue,
    Text,
    read_chunks,
    resolve,
)
from pagestore.values.read.root import StoredRoot

# Aligning takes time for each pair of equal items, and at worst for each pair of items.
_MOST_EQUAL_PAIRS, _MOST_PAIRS = 1 << 18, 1 << 26


def token(value: Any, shared: Callable[[Reference], Hashable] = lambda _: None) -> Hashable:
    """Matches keys and items across states, telling 1 from 1.0 and 0.0 from -0.0. It reads nothing large.

    Equal tokens prove equal values only for scalars and text. `shared` names an entry.
    """
    cls = type(value)
    if cls is str or cls is int or value is None:
        return value  # type: ignore[no-any-return]
    if cls is float:
        return "float", struct.pack(">d", value)
    match value:
        case Collection():
            keys, items = value.key_chunks() if value.cls is dict else [], value.item_chunks()
            if value.length > LONG_ITEMS:
                return value.cls, value.length, *[chunk.id for chunk in (*keys, *items)]
            return value.cls, *[token(part, shared) for part in read_chunks([*keys, *items])]
        case Boxed():
            return "boxed", value.name, None if is_code(value) else token(value.state, shared)
        case Apart():
            return token(resolve(value), shared)
        case Reference():
            return "shared", shared(value)
        case Text():
            return value.kind, value.blob.root
        case StoredArray():
            return "array", value.cells.shape
        case np.generic():
            return value.dtype.str, value.tobytes()
    return (cls.__name__,) if isinstance(value, StoredValue) else (cls.__name__, value)


def align(old: Sequence[Hashable], new: Sequence[Hashable]) -> Iterator[tuple[bool, range, range]]:
    """Stretches that cover both sequences, and whether the two sides of each are equal."""
    most = min(len(old), len(new))
    head = next((n for n in range(most) if old[n] != new[n]), most)
    tail = next((n for n in range(most - head) if old[-1 - n] != new[-1 - n]), most - head)
    olds, news = range(head, len(old) - tail), range(head, len(new) - tail)
    was, now = old[head : olds.stop], new[head : news.stop]
    if head:
        yield True, range(head), range(head)
    counts = Counter(now)
    if sum(map(counts.__getitem__, was)) > _MOST_EQUAL_PAIRS or len(was) * len(now) > _MOST_PAIRS:
        yield False, olds, news
    else:
        for tag, a, b, c, d in SequenceMatcher(None, was, now, autojunk=False).get_opcodes():
            yield tag == "equal", range(head + a, head + b), range(head + c, head + d)
    if tail:
        yield True, range(olds.stop, len(old)), range(news.stop, len(new))


def entries_that_may_differ(old: StoredRoot, new: StoredRoot) -> set[int] | None:
    """If two graphs have the same wires, the entries that are not on a page which both have. Otherwise None."""
    graphs = old.record.graph, new.record.graph
    if not (graphs[0] and graphs[1] and graphs[0].wires == graphs[1].wires and old.table_starts == new.table_starts):
        return None
    found = set(range(old.table_starts[-1]))
    for start, *tables in zip(old.table_starts, old.tables, new.tables, strict=False):
        was, now = (table.rows for table in tables)
        if isinstance(was, PagedColumn) and isinstance(now, PagedColumn):
            for page in _pages_of(was) & _pages_of(now):
                found.difference_update(range(start + page[1], start + page[2]))
    return found


def _pages_of(rows: PagedColumn) -> set[tuple[bytes, int, int, int]]:
    ids = (leaf.id for leaf in rows.leaves)
    return set(zip(ids, rows.starts, rows.starts[1:], rows.first_wires, strict=False))
