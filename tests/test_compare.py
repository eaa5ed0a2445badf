import collections
import copy
import dataclasses
import datetime
import enum
import random
import struct
from decimal import Decimal

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import pagestore
from pagestore.checkpoint import compare
from pagestore.pages.reader import PageReader


@dataclasses.dataclass
class Agent:
    id: int
    wealth: float


class Mood(enum.Enum):
    CALM = 1
    CROSS = 2


Spot = collections.namedtuple("Spot", "x y")


class Trap:
    def __init__(self, note):
        self.note = note

    def __reduce__(self):
        return pytest.fail, (f"unpickled {self.note}",)


def saved(*states, **options):
    return [pagestore.open("memory://").run("r").save(state, **options) for state in states]


def found(old, new, **options):
    return [(d.path, d.kind) for d in compare(*saved(old, new), **options)]


@pytest.fixture
def bytes_read(monkeypatch):
    sizes, read = [], PageReader.read

    def counting(self, *arguments):
        page = read(self, *arguments)
        sizes.append(len(page.body))
        return page

    monkeypatch.setattr(PageReader, "read", counting)
    return sizes


OTHER_NAN = struct.unpack(">d", bytes.fromhex("7ff8000000000001"))[0]
LONG = list(range(5000))


@pytest.mark.parametrize(
    ("old", "new", "expected"),
    [
        (1, 2, [((), "changed")]),
        (1, 1.0, [((), "type")]),
        ([1], [True], [((0,), "type")]),
        ([0.0], [-0.0], [((0,), "changed")]),
        (float("nan"), OTHER_NAN, [((), "changed")]),
        ([float("nan"), 1], [float("nan"), 2], [((1,), "changed")]),
        ([1], (1,), [((), "type")]),
        (1, 2**70, [((), "changed")]),
        (10**5000, 10**5000 + 1, [((), "changed")]),
        ("a", "\ud800", [((), "changed")]),
        ("a" * 50_000, "a" * 50_000 + "b", [((), "changed")]),
        (b"a", b"a" * 50_000, [((), "changed")]),
        (bytearray(b"a"), bytearray(b"b"), [((), "changed")]),
        ({"a": 1, "b": 2}, {"b": 2, "a": 1}, [((), "order")]),
        ({"a": 1, "b": 2}, {"b": 2, "c": 1}, [(("a",), "removed"), (("c",), "added")]),
        ({1: 0}, {1.0: 0}, [((1,), "removed"), ((1.0,), "added")]),
        ({(1, Decimal(2)): 0}, {(1, Decimal(2)): 1}, [(((1, Decimal(2)),), "changed")]),
        ({1, 2}, {2, 3}, [((), "removed"), ((), "added")]),
        (set(LONG), set(LONG) - {77}, [((), "removed")]),
        ([1, 2, 3], [1, 9, 2, 3], [((1,), "added")]),
        (LONG, [-1, *LONG[:4000], *LONG[4001:], -2], [((0,), "added"), ((4000,), "removed"), ((5000,), "added")]),
        (LONG[:512], LONG[:513], [((512,), "added")]),
        (dict.fromkeys(LONG), dict.fromkeys([*LONG[1:], 0]), [((), "order")]),
        (dict.fromkeys(LONG), dict.fromkeys(LONG[1:]) | {3000: 1}, [((0,), "removed"), ((3000,), "type")]),
        (Agent(1, 2.0), Agent(1, 3.0), [(("wealth",), "changed")]),
        (Spot(1, 2), Spot(1, 3), [(("y",), "changed")]),
        (Spot(1, 2), (1, 2), [((), "type")]),
        (Mood.CALM, Mood.CROSS, [((), "changed")]),
        (datetime.date(2020, 1, 1), datetime.date(2020, 1, 2), [((), "changed")]),
        (collections.deque([1], 3), collections.deque([2], 4), [((), "type"), ((0,), "changed")]),
        (collections.Counter("ab"), collections.Counter("abb"), [(("b",), "changed")]),
        (np.random.default_rng(1), np.random.default_rng(2), [((), "changed")]),
        (random.Random(1), random.Random(2), [((), "changed")]),
        (np.float32(1), np.float64(1), [((), "type")]),
        (np.float32(1), np.float32(2), [((), "changed")]),
        (np.zeros(3), np.zeros(4), [((), "shape")]),
        (np.zeros(3), np.zeros(3, ">f8"), [((), "type")]),
        (np.zeros(3), -np.zeros(3), [((), "cells")]),
        (np.array(1), np.array(2), [((), "cells")]),
        (np.eye(3), np.asfortranarray(np.eye(3)), [((), "type")]),
        (np.zeros(2, "i2,S3"), np.ones(2, "i2,S3"), [((), "cells")]),
    ],
    ids=lambda value: type(value).__name__,
)
def test_each_kind_of_difference_is_found_at_its_path(old, new, expected):
    assert found(old, new) == expected
    nested = found({"same": copy.deepcopy(old), "x": old}, {"same": copy.deepcopy(old), "x": new})
    assert nested == [(("x", *path), kind) for path, kind in expected]
    assert all(str(difference).startswith("state") for difference in compare(*saved(old, new)))


@pytest.mark.parametrize("order", "CF")
def test_arrays_say_how_many_cells_and_by_how_much(order):
    old = np.zeros((700, 500), order=order)
    new = old.copy(order)
    new[3, 4], new[600, 400], new[650, 450] = 0.5, -2.0, np.nan
    (difference,) = compare(*saved(old, new))
    assert (difference.cells, difference.total_cells, difference.max_change) == (3, 350_000, 2.0)
    assert str(difference) == "state: 3 of 350,000 cells changed, by up to 2; first at [3, 4]: 0.0 -> 0.5"


def test_integer_changes_do_not_overflow():
    assert compare(*saved(np.array([-128], "i1"), np.array([127], "i1")))[0].max_change == 255


def test_only_pages_that_differ_are_read(bytes_read):
    rng = np.random.default_rng(0)
    state = {
        "u": rng.random(2 << 20),
        "v": rng.random(1 << 20),
        "agents": {n: {"id": n, "x": float(n)} for n in range(60_000)},
        "log": list(range(100_000)),
        "small": [rng.random(1000) for _ in range(500)],
    }
    state["inner"] = state["u"][1:-1]
    (old,) = saved(state)
    state["u"][5] = state["agents"][40_000]["x"] = state["small"][250][0] = -1.0
    state["log"].insert(50_000, -1)
    (new,) = saved(state)
    bytes_read.clear()
    assert [d.path for d in compare(old, new)] == [("u",), ("agents", 40_000, "x"), ("log", 50_000), ("small", 250)]
    assert sum(bytes_read) < 2.8 * 2**20
    bytes_read.clear()
    assert compare(new, new) == bytes_read == []


def test_a_limit_ends_the_reading_of_a_long_dict(bytes_read):
    old = {key: {"name": f"agent-{key}", "wealth": key} for key in range(40_000)}
    new = {key: {**old[key], "wealth": -1} if key % 100 == 1 else old[key] for key in old if key % 500}
    new[0] = old[0]
    checkpoints = saved(old, new)
    bytes_read.clear()
    first = compare(*checkpoints, limit=10)
    pages_for_ten = len(bytes_read)
    bytes_read.clear()
    every = compare(*checkpoints, limit=None)
    assert pages_for_ten * 4 < len(bytes_read)
    assert first == every[:10]
    changed = [((key, "wealth"), "changed") for key in range(1, 40_000, 100)]
    removed = [((key,), "removed") for key in range(500, 40_000, 500)]
    assert sorted((d.path, d.kind) for d in every) == sorted([*changed, *removed, ((), "order")])


def test_a_change_in_a_shared_object_is_found_behind_equal_pages():
    agents = [Agent(n, 0.0) for n in range(2000)]
    state = {"all": agents, "by_id": dict(enumerate(agents))}
    (old,) = saved(state)
    agents[1500].wealth = 1.0
    assert [d.path for d in compare(old, *saved(state))] == [("all", 1500, "wealth")]


def test_shared_objects_are_matched_when_others_come_and_go():
    @dataclasses.dataclass(eq=False)
    class Bird:
        id: int
        age: int = 0

    pagestore.register(Bird, name="Bird")
    birds = [Bird(n) for n in range(6)]
    (old,) = saved({"all": birds, "nests": {bird: bird.id for bird in birds}, "flying": {birds[5]}})
    del birds[1]
    birds[3].age = 1
    (new,) = saved({"all": birds, "nests": {bird: bird.id for bird in birds}, "flying": {birds[4]}})
    assert [(d.path[0], d.kind, d.before) for d in compare(old, new)] == [
        ("all", "removed", "Bird(id=1, age=0)"),
        ("nests", "removed", "1"),
        ("all", "changed", "0"),
    ]


def test_text_is_shown_from_near_its_first_change():
    assert compare(*saved("a" * 500 + "b", "a" * 500 + "c"))[0].after == f"...'{'a' * 16}c'"


def test_sharing_and_cycles():
    one = [1]
    assert found({"a": one, "b": one}, {"a": [1], "b": [1]}) == [(("b",), "sharing")]
    rings = []
    for last in (0, 1):
        nodes = [{"value": 0} for _ in range(1200)]
        for node, following in zip(nodes, [*nodes[1:], nodes[0]], strict=True):
            node["next"] = following
        nodes[-1]["value"] = last
        rings.append(nodes)
    ((path, kind),) = found(*rings)
    assert (path[-1], kind) == ("value", "changed")


def test_a_view_is_compared_by_its_own_cells():
    base = np.arange(10.0)
    old, new = ({"view": host[2:], "base": host} for host in (base, np.where(base == 5, 0, base)))
    assert [(d.path, d.first_cell) for d in compare(*saved(old, new))] == [(("view",), (3,)), (("base",), (5,))]


def test_no_hook_is_run_and_pickled_code_is_not_compared():
    states = [{"t": Trap(note), "f": f} for note, f in [(1, lambda: 1), (1, lambda: 2), (2, lambda: 2)]]
    a, b, c = saved(*states, allow_pickle=True)
    assert a.state_hash != b.state_hash
    assert compare(a, b) == []
    assert [d.path for d in compare(a, c)] == [("t",)]
    assert "<pickled function>" in str(a.summary())


def test_the_engines_classes_are_not_needed(monkeypatch):
    old, new = saved(*({"agents": {Mood.CALM: Agent(1, wealth)}} for wealth in (1.0, 2.0)))
    monkeypatch.delitem(globals(), "Agent")
    monkeypatch.delitem(globals(), "Mood")
    with pytest.raises(pagestore.UnsupportedValueError):
        old.load()
    assert list(map(str, compare(old, new))) == ["state['agents'][Mood.CALM]['wealth']: 1.0 -> 2.0"]
    assert "{Mood.CALM: Agent(id=1, wealth=1.0)}" in str(old.summary())


def test_path_and_limit():
    old, new = {"a": [0] * 9, "b": 0}, {"a": [1] * 9, "b": 1, "c": 2}
    assert len(found(old, new, limit=4)) == 4
    assert len(found(old, new, limit=None)) == 11
    assert found(old, new, path="b") == [(("b",), "changed")]
    assert found(old, new, path="c") == [(("c",), "added")]
    with pytest.raises(pagestore.NotFoundError, match="'d'"):
        found(old, new, path="d")
    with pytest.raises(pagestore.UsageError):
        found(old, new, limit=0)


keys = st.none() | st.booleans() | st.integers(0, 2) | st.sampled_from([0.0, -0.0, 1.0, "", "a", b"a", 2**70])
values = st.recursive(
    keys | st.frozensets(keys, max_size=2),
    lambda inner: st.lists(inner, max_size=3) | st.tuples(inner) | st.dictionaries(keys, inner, max_size=3),
    max_leaves=6,
)


@settings(max_examples=150, derandomize=True, deadline=None, database=None)
@given(values, values)
def test_differences_are_found_exactly_when_hashes_differ(old, new):
    a, b = saved([old, 0], [new, 1])
    *inside, last = compare(a, b, limit=None)
    assert last.path == (1,)
    assert bool(inside) == (pagestore.state_hash(old) != pagestore.state_hash(new))


def test_a_summary_reads_the_first_page_of_what_is_large(bytes_read):
    state = {"u": np.arange(4.0 * 2**20), "small": np.arange(10), "agents": [Agent(n, 0.5) for n in range(50_000)]}
    (checkpoint,) = saved(state)
    bytes_read.clear()
    lines = str(checkpoint.summary()).splitlines()
    assert sum(bytes_read) < 1.3 * 2**20
    assert lines[:5] == [
        "state: dict of 3 items",
        "  u: array float64 (4194304,), 32.0 MiB, starts 0, 1, 2",
        "  small: array int64 (10,), 80 B, min 0, max 9, mean 4.5",
        "  agents: list of 50,000 items",
        "    0: Agent(id=0, wealth=0.5)",
    ]
    assert lines[-1] == "    ... and 49,992 more"


@pytest.mark.parametrize(
    ("path", "text"),
    [
        (("grid", 1, 2), "np.int64(5)"),
        (("grid", -1), "array int64 (3,) [3, 4, 5]"),
        (("spot", "y"), "2"),
        (("spot", 0), "1"),
        (("long", 4321), "4321"),
        (("queue", 0), "Decimal('1.5')"),
        (("loop",), "[[[["),
    ],
)
def test_a_summary_follows_paths(path, text):
    loop = []
    loop.append(loop)
    state = {"grid": np.arange(6).reshape(2, 3), "spot": Spot(1, 2), "long": LONG, "loop": loop}
    (checkpoint,) = saved(state | {"queue": collections.deque([Decimal("1.5")])})
    assert checkpoint.summary(path, depth=0).text.startswith(text)
    with pytest.raises(pagestore.NotFoundError):
        checkpoint.summary((*path, "nothing"))
