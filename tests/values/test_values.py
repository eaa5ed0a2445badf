import array
import datetime as dt
import random
import re
import struct
import subprocess
import sys
import threading
import uuid
from collections import Counter, OrderedDict, defaultdict, deque
from decimal import Decimal
from fractions import Fraction
from pathlib import Path, PureWindowsPath
from zoneinfo import ZoneInfo

import numpy as np
import pytest
from hypothesis import given

from pagestore import UnsupportedValueError, state_hash
from tests.values.exact import assert_same, check_exact, round_trip
from tests.values.samples import Access, Agent, Box, Colour, Frozen, Pair, Point, Slotted, seeded, trees

ODD_NAN = struct.unpack("<d", struct.pack("<Q", 0xFFF8_0000_0000_1234))[0]
PADDED = np.dtype([("a", "u1"), ("b", ">f8", (2,))], align=True)


def changed(value, change):
    change(value)
    return value


def with_note(value):
    value.note = 1
    return value


VALUES = {
    "sets": [{(1, 2), (3, 4)}, frozenset({frozenset({1}), frozenset()}), {1, "a", None, 2.5, Frozen(1), Colour.RED}],
    "lookalikes": [(1, 2), [1, 2], 1, 1.0, True, 0, False, "", b"", (), [], {}, set(), None],
    "integers": [2**63, 2**64 - 1, 2**64, -(2**63), -(2**63) - 1, 10**5000, -(2**300_000)],
    "numbers": [complex(-0.0, ODD_NAN), Decimal("1.10"), Decimal("-0E+3"), Decimal("sNaN7"), Fraction(1, 3)],
    "floats": [-0.0, ODD_NAN, float("nan"), float("inf"), -float("inf"), 5e-324],
    "text": ["\ud800", "\ud83d\ude00", "é\0", "\ud800" * 20_000, "é\udc00" * 40_000, b"\xff" * 40_000],
    "buffers": [bytearray(b"ab"), bytearray(50_000), array.array("d", [1.5])],
    "keys": [{"1": "b", 1: "a", (1,): "c"}, {"__type__": "set", "$ref": 0}, {"\ud800": 1}, {"k" * 40_000: 1}],
    "equal keys": [{1: 0}, {1.0: 0}, {True: 0}, {"a": 0}, {np.str_("a"): 0}, {Access.READ: 0}],
    "key order": [{"a": 1, "b": 2}, {"b": 1, "a": 2}] * 5,
    "times": [
        dt.datetime(2020, 1, 2, 3, 4, 5, 6),
        dt.datetime(2020, 11, 1, 1, 30, fold=1, tzinfo=ZoneInfo("America/New_York")),
        dt.datetime(1, 1, 1, tzinfo=dt.timezone(dt.timedelta(minutes=90), "odd")),
        dt.time(1, tzinfo=dt.UTC),
        dt.date.max,
        dt.timedelta(-1, 2, 3),
    ],
    "collections": [
        deque([1, 2], 5),
        changed(OrderedDict(a=1, b=2), lambda value: value.move_to_end("a")),
        Counter(a=0, b=-2),
        defaultdict(list, a=[1]),
        defaultdict(None),
    ],
    "others": [uuid.UUID(int=7), Path("/a/b"), PureWindowsPath("C:/x"), range(1, 9, 2), slice(1, None)],
    "numpy scalars": [
        *(cls(3) for cls in (np.int8, np.uint64, np.longlong, np.float16, np.float64, np.longdouble, np.complex64)),
        *(np.True_, np.datetime64(1, "D"), np.datetime64(1, "ns"), np.datetime64("NaT", "s"), np.timedelta64(3, "h")),
        *(np.str_("a\0"), np.bytes_(b"a\0"), np.ones(1, PADDED)[0], np.dtype(">i2"), PADDED),
    ],
    "odd arrays": [
        *(np.array(1.5), np.empty((0, 3)), np.empty(3, "V0"), np.broadcast_to(np.arange(3), (2, 3))),
        np.array([[1], "a", None], object),
        np.array(["a", "long" * 9], np.dtypes.StringDType()),
        np.array([(1, [2])], [("a", "i4"), ("b", "O")]),
    ],
    "masked arrays": [
        np.ma.array([1.0, 2.0]),
        np.ma.array([(1, 2.0)], [("a", "i1"), ("b", "f4")], mask=[(True, False)]),
        np.ma.array([None, "a"], mask=[True, False]),
        np.ma.array([1, 2], mask=[False, False]),
        np.ma.array(np.arange(9000.0), mask=np.arange(9000) % 2, fill_value=-1, hard_mask=True),
    ],
    "classes": [Agent(1), with_note(Agent(2)), Slotted(1, [2]), Frozen(1), Pair(1), Point(1, 2)],
    "empty slot": [changed(Slotted(1), lambda value: delattr(value, "data")), Slotted(2)],
    "enums": [Colour.CRIMSON, Colour.GREEN, Access.ALL, Access(0), Access.READ | Access.RUN, Access(9), ~Access.READ],
    "long": [list(range(3000)), tuple(range(600)), set(range(600)), dict.fromkeys(map(str, range(3000)))],
}


@pytest.mark.parametrize("name", VALUES)
def test_values_come_back_exactly_alone_and_in_columns(name):
    check_exact(VALUES[name])
    for value in VALUES[name]:
        check_exact(value)
        check_exact([{"field": round_trip(value)} for _ in range(3)])


@pytest.mark.parametrize("dtype", ["f4", ">i8", "?", "c16", "M8[ms]", "U3", "S2", "g", PADDED])
@pytest.mark.parametrize("rows", [4, 3000])
def test_arrays_keep_dtype_and_layout(dtype, rows):
    grid = np.arange(rows * 24).reshape(rows, 4, 6).astype(dtype)
    for value in (grid, np.asfortranarray(grid), grid[::-2, :, 1:], grid.transpose(1, 0, 2)):
        assert check_exact(value).flags.writeable


@seeded(200)
@given(trees)
def test_any_tree_comes_back_exactly(state):
    check_exact(state)


@pytest.mark.parametrize(
    ("wrong", "right"),
    [(1, True), (0.0, -0.0), ({1: 1, 2: 2}, {2: 2, 1: 1}), ([[]] * 2, [[], []]), (np.eye(2), np.eye(2).T)],
)
def test_both_the_hash_and_the_strict_equality_tell_near_misses_apart(wrong, right):
    assert state_hash(wrong) != state_hash(right)
    with pytest.raises(AssertionError):
        assert_same(wrong, right)


def test_random_streams_go_on_exactly():
    bits = np.random.PCG64, np.random.PCG64DXSM, np.random.MT19937, np.random.Philox, np.random.SFC64
    generators = [np.random.Generator(cls(5)) for cls in bits]
    plain, legacy = random.Random(1), np.random.RandomState(2)

    def draw(plain, legacy, generators):  # Each of these leaves half of a draw buffered.
        drawn = [(g.integers(9, dtype=np.uint32), g.spawn(1)[0].random()) for g in generators]
        return plain.gauss(0, 1), legacy.normal(), drawn

    state = plain, legacy, generators
    draw(*state)
    loaded = round_trip(state)
    assert state_hash(loaded) == state_hash(state)
    assert [draw(*loaded) for _ in range(3)] == [draw(*state) for _ in range(3)]


def test_padding_bytes_are_no_part_of_the_hash():
    for size in (2, 5000):
        clean, dirty = np.zeros(size, PADDED), np.zeros(size, PADDED)
        dirty.view("u1")[1 :: PADDED.itemsize] = 9
        assert state_hash(clean) == state_hash(dirty)


def test_the_hash_is_the_same_in_every_process():
    script = (
        "import pagestore; from tests.values.test_values import VALUES;"
        "words = {str(n) for n in range(3000)};"
        "print(pagestore.state_hash([VALUES, words, {(word, None) for word in words}, sorted(words)]))"
    )
    root = Path(__file__).parents[2]
    hashes = {
        subprocess.check_output([sys.executable, "-c", script], cwd=root, env={"PYTHONHASHSEED": seed}) for seed in "12"
    }
    assert len(hashes) == 1


def subclass(base, *arguments):
    return type("Mine", (base,), {})(*arguments)


REFUSED = {
    "lambda": lambda: 0,
    "generator": (n for n in ()),
    "file": sys.__stdin__,
    "lock": threading.Lock(),
    "local class": type("Mine", (), {}),
    **{f"local {base.__name__} subclass": subclass(base) for base in (object, list, dict, tuple, str, int, deque)},
    "dtype metadata": np.zeros(1, np.dtype(float, metadata={"unit": "m"})),
    "Random attribute": with_note(random.Random()),
}


@pytest.mark.parametrize("name", REFUSED)
def test_what_cannot_be_exact_is_refused_by_path_and_nothing_is_committed(run, name):
    run.save(0)
    agents = [Agent(n, {"x": 1}) for n in range(600)]
    agents[555].data["x"] = REFUSED[name]
    with pytest.raises(UnsupportedValueError, match=re.escape("state['agents'][555]['data']['x'] ")):
        run.save({"agents": agents})
    run.refresh()
    assert (run.step, run.load()) == (0, 0)


@pytest.mark.parametrize("key", [subclass(str, "a"), subclass(int, 1)])
def test_a_key_of_a_subclass_is_refused_even_beside_equal_plain_keys(key):
    with pytest.raises(UnsupportedValueError, match=r"state\[20\] \(in a key\)"):
        state_hash([{"a": 0} for _ in range(20)] + [{key: 0}])


def test_a_fault_inside_a_registered_type_is_located():
    with pytest.raises(UnsupportedValueError, match=re.escape("state[0]['f'] is a function")):
        state_hash([Box({"f": lambda: 0})])


@pytest.mark.parametrize("dtype", ["i1", "f4", "U1", "O", "M8[s]", "i1,f4"])
def test_looking_at_a_masked_array_does_not_change_its_hash(dtype):
    masked = np.ma.array(np.zeros(2, dtype), mask=True)
    before = state_hash(masked)
    assert "fill_value" in repr(masked)
    assert state_hash(masked) == before


def test_a_uuid_keeps_whether_it_is_safe():
    assert round_trip(uuid.UUID(int=1, is_safe=uuid.SafeUUID.safe)).is_safe is uuid.SafeUUID.safe


@pytest.mark.parametrize(
    "wrap",
    [lambda inner: [1, inner], lambda inner: {"a": inner, "b": 1}, Agent, Slotted, Pair, lambda inner: deque([inner])],
)
def test_nesting_has_no_limit(wrap):
    state = None
    for depth in range(2000):
        state = wrap(state)
        if depth in (14, 15, 30, 31, 32, 33, 100, 1999):
            check_exact(state)
