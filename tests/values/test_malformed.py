"""Pages whose ids are right and whose content is not."""

import random
import struct
import tracemalloc
from collections import OrderedDict, deque
from contextlib import suppress

import msgspec
import numpy as np
import pytest

from pagestore import CorruptPageError, FormatError, LimitError, NotFoundError, UnsupportedValueError, UsageError
from pagestore.pages.page import Page
from pagestore.pages.reader import PageReader
from pagestore.support.records import pack
from pagestore.values import nodes
from pagestore.values.copies import Scratch
from pagestore.values.edit import edited
from pagestore.values.nodes import OldShared, OldViews
from pagestore.values.read.root import StoredRoot
from tests.values.pages import pages_of
from tests.values.samples import Access, Agent, Pair

VAST = 1 << 50


def scalars(*values):
    return nodes.Scalars(pack(values))


def sequence(kind, length, items):
    return nodes.Sequences(kind, pack([length]), items)


def vast_range():
    return nodes.Converted("python.range", sequence("tuple", 3, scalars(0, 1 << 28, 1)))


def with_entry(column, entry, blank=None, needs=()):
    return nodes.Root(column, pack([[1, blank, list(needs), entry]]))


def graph(column, rows, wire, size=1):
    table = nodes.Entries("container", nodes.ClassName("list", []), size, rows)
    return nodes.Root(column, graph=nodes.Graph([table], struct.pack("<i", wire), True))


FIRST_ENTRY = OldShared(pack([0]))
EIGHT_BYTES = nodes.Arrays("|u1", False, pack([[8]]), bytes(8))
MALFORMED = {
    "unknown node": [[99], None, None, None],
    "unknown field": [[0, pack([1]), 0], None, None, None],
    "too many values": scalars(1, 2),
    "a list among scalars": scalars([1]),
    "an extension among scalars": scalars(msgspec.msgpack.Ext(1, b"")),
    "vast length": sequence("list", VAST, scalars(1)),
    "vast table": sequence("list", VAST, nodes.Table(["a"], [])),
    "unhashable member": sequence("set", 1, sequence("list", 0, scalars())),
    "tag without a column": nodes.Mixed(pack([3]), []),
    "missing link": nodes.LongText("str", 5),
    "vast short array": nodes.Arrays("<f8", False, pack([[VAST]]), b""),
    "pointers": nodes.Arrays("|O", False, pack([[1]]), bytes(8)),
    "dtype with a shape": nodes.Arrays("(9,f8", False, pack([[]]), b""),
    "vast long array": nodes.LongArray("<f8", False, [VAST], 0),
    "vast long text": nodes.LongText("bytes", 0),
    "vast long list": nodes.LongSequence("list", VAST, 0),
    "long list of another length": nodes.LongSequence("list", 600, 0),
    "missing entry": FIRST_ENTRY,
    "entry that is itself": with_entry(FIRST_ENTRY, FIRST_ENTRY),
    "negative entry": with_entry(OldShared(pack([-1])), sequence("list", 0, scalars()), "list"),
    "reference without a wire": graph(nodes.References(1), sequence("list", 0, scalars()), 0),
    "wire past the tables": graph(nodes.References(0), sequence("list", 0, scalars()), 1),
    "table of another type": graph(nodes.References(0), scalars(1), 0),
    "vast table of entries": graph(nodes.References(0), sequence("list", 0, scalars()), 0, size=VAST),
    "list filled from a range": with_entry(FIRST_ENTRY, vast_range(), "list"),
    "view past its host": with_entry(OldViews("|u1", pack([[0, 4, [5], [1]]])), EIGHT_BYTES),
    "view that overflows": with_entry(OldViews("|u1", pack([[0, 0, [5], [1 << 62]]])), EIGHT_BYTES),
    "counter of a range": nodes.Converted("python.Counter", vast_range()),
    "tuple of a range": nodes.Instances(
        "namedtuple", nodes.ClassName(f"{Pair.__module__}:Pair", ["id", "data"]), vast_range()
    ),
    "endless nesting": msgspec.Raw(b"\x92\x01\x91" * 100_000),
}


@pytest.mark.parametrize("name", MALFORMED)
def test_nonsense_is_refused_before_much_is_allocated(name):
    pages, content = Scratch(), MALFORMED[name]
    tree = pages.add(Page(b"\0" + struct.pack("<QQ", VAST, 0), (pages.add(Page(b"leaf")),)))
    root = pages.add(
        Page(bytes(4) + pack(content if isinstance(content, list | nodes.Root) else nodes.Root(content)), (tree,))
    )
    tracemalloc.start()
    try:
        with pytest.raises((FormatError, LimitError)):
            StoredRoot(PageReader(pages), root).load()
        assert tracemalloc.get_traced_memory()[1] < 16 << 20
    finally:
        tracemalloc.stop()


def mutated(value, rng):
    """With one part changed, looking inside packed data too."""
    if isinstance(value, bytes) and rng.random() < 0.8:
        with suppress(msgspec.DecodeError, UnicodeError, TypeError):
            return pack(mutated(msgspec.msgpack.decode(value), rng))
    if isinstance(value, list) and value and rng.random() < 0.95:
        at = rng.choices(range(len(value)), [len(pack(part)) ** 0.7 for part in value])[0]
        return [*value[:at], mutated(value[at], rng), *value[at + 1 :]]
    return rng.choice([None, True, -1, 0, 1, 2, 5, 13, VAST, 2**64 - 1, "", "set", "|O", b"", b"\x90", [], [value], {}])


@pytest.mark.parametrize("shares", [False, True])
def test_random_changes_to_a_root_give_a_value_or_one_of_our_errors(shares):
    u, rng = np.arange(5000.0), random.Random(shares)
    rows = [Agent(n, Pair(np.float32(n), {n, 2**70})) for n in range(3)]
    state = {
        "rows": rows,
        "u": u,
        "long": dict.fromkeys(range(600)),
        "log": [0] * 600,
        "text": "x" * 40_000,
        "more": [deque([np.eye(2)]), OrderedDict(a=Access(3)), np.random.default_rng(0), np.array([None]), (1, "a")],
        "again": [rows, rows[0], u[1:]] if shares else None,
    }
    pages = Scratch()
    for page in pages_of(state).values():
        pages.add(page)
    labels = 4 * len(page.links)
    content, malformed = msgspec.msgpack.decode(page.body[labels:]), 0
    for _ in range(500):
        root = pages.add(Page(page.body[:labels] + pack(mutated(content, rng)), page.links))
        for path in [(), ("rows", 1, "data", 0), ("long", 9), ("log", 9), None]:
            try:
                if path is None:
                    edited(StoredRoot(PageReader(pages), root), [(("long", 9), 1), (("log", 9), 1)], [])
                else:
                    StoredRoot(PageReader(pages), root).load(path)
            except (FormatError, LimitError):
                malformed += 1
            except (UnsupportedValueError, NotFoundError, UsageError, CorruptPageError):
                pass  # It now names a class, a key or a page other than it did.
    assert malformed > 500
