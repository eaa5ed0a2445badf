"""Paths into arrays and across collections give what Python's own indexing gives, from few pages."""

import random
import subprocess
import sys
import tracemalloc
from collections import OrderedDict, defaultdict, deque
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import polars as pl
import pyarrow as pa
import pytest

import pagestore
from pagestore import NotFoundError, UsageError
from pagestore.trees import arrays
from pagestore.values.paths import follow
from pagestore.values.tiling import flaw_in
from tests.values.exact import assert_same

RECORD = np.dtype([("id", "<i2"), ("at", ">f8", (3,)), ("name", "U3")])


def random_key(rng, shape):
    def along(length):
        end = lambda: rng.choice([None, rng.randint(-length - 2, length + 2)])  # noqa: E731
        if length and rng.random() < 0.35:
            return rng.choice([int, np.int32])(rng.randrange(-length, length))
        return slice(end(), end(), rng.choice([None, None, 1, 2, 7, -1, -3]))

    key = list(map(along, shape))
    first, last = sorted(rng.randint(0, len(key)) for _ in range(2))
    if rng.random() < 0.4:
        key[first:last] = [...]
    else:
        del key[last:]
    if rng.random() < 0.2:
        key.insert(rng.randint(0, len(key)), None)
    return key[0] if len(key) == 1 and rng.random() < 0.7 else tuple(key)


def numbered(shape, dtype):
    dtype = np.dtype(dtype)
    if dtype == RECORD:
        array = np.zeros(shape, dtype)
        array["id"], array["at"], array["name"] = numbered(shape, "i2"), numbered((*shape, 3), "f8"), "abc"
        return array
    return np.arange(np.prod(shape, dtype=int)).reshape(shape).astype(dtype)


def arrays_of_every_layout():
    host, frozen = numbered((90, 70), "f8"), numbered((80, 80), "f8")
    frozen.flags.writeable = False
    return {
        "c": numbered((20, 30, 40), "f8"),
        "fortran": np.asfortranarray(numbered((20, 30, 40), "i4")),
        "transposed": numbered((20, 30, 40), "c16").transpose(1, 2, 0).copy("K"),
        "odd width": numbered((100, 90), "S7"),
        "dates": numbered((9000,), "M8[s]"),
        "records": numbered((40, 30), RECORD),
        "short": numbered((4, 5), "u1"),
        "many short": [numbered((30, 10), "f4") + n for n in range(200)],
        "nothing": np.zeros((3, 0, 2)),
        "no axes": np.array(2.5),
        "host": host,
        "view": host[80:3:-3, 5::2].T,
        "other dtype": host.view(np.uint16)[1:, 1:],
        "repeated": np.broadcast_to(host[3], (5, 70)),
        "frozen": frozen,
        "objects": numbered((30, 40), object),
        "fortran objects": np.asfortranarray(numbered((3, 4), object)),
        "strings": numbered((700,), np.dtypes.StringDType()),
    }


def test_basic_indexing_equals_numpys(run, monkeypatch):
    monkeypatch.setattr(arrays, "PAGE_BYTES", 5000)  # So that rows and cells cross the ends of pages.
    state, rng = arrays_of_every_layout(), random.Random(0)
    checkpoint = run.save(state)
    for name in [*state] * 40:
        path = (name, rng.randrange(200)) if name == "many short" else (name,)
        expected = follow(state, path)
        while isinstance(expected, np.ndarray) and (len(path) == 1 or rng.random() < 0.6):
            by_field = expected.dtype.names and rng.random() < 0.4
            key = rng.choice(RECORD.names) if by_field else random_key(rng, expected.shape)
            path, expected = (*path, key), expected[key]
        found = checkpoint.load(path)
        assert type(found) is type(expected), path
        np.testing.assert_array_equal(found, expected, str(path), strict=True)
        assert not isinstance(found, np.ndarray) or found.base is None or name == "repeated", path


def test_other_indexing_works_too_and_keeps_no_more_than_its_result(run):
    u = numbered((300, 300), "f8")
    run.save({"u": u, "records": numbered((5,), RECORD)})
    assert_same(u[[5, 2]], run.load(path=("u", [5, 2])))
    assert run.load(path=("u", u > 89_997)).tolist() == [89_998, 89_999]
    assert run.load(path=("u", [5, 2], 1)).base is None
    assert run.load(path=("records", 3, "at", 1)) == run.load(path=("records", 3, 1, 1)) == 10


@pytest.mark.parametrize("key", [300, (1, 2, 3), (..., ...), np.s_[::0], np.s_[0.5:], "x", (0, -301), 1.0])
def test_a_key_that_numpy_refuses_is_not_found(run, key):
    run.save({"u": np.zeros((300, 300))})
    with pytest.raises(NotFoundError, match=r"there is no state\['u'\]\["):
        run.load(path=("u", key))


def test_a_slice_reads_only_its_pages(run, reads):
    u = np.random.default_rng(0).random((16, 1 << 17))  # A row is a page.
    names = np.array([f"{n:0200}" for n in range(40_000)], object).reshape(200, 200)
    checkpoint = run.save({"u": u, "f": u.T.copy("F"), "view": u[3:, ::2], "names": names})
    for path, pages in [
        (("u", 5), 1),
        (("u", np.s_[::8, 100]), 2),
        (("u", np.s_[4:], 2, np.s_[-5:]), 1),
        (("f", np.s_[:, 3]), 1),
        (("view", 2), 1),
        (("names", np.s_[17, 5:9]), 1),
    ]:
        reads.clear()
        checkpoint.load(path)
        assert 0 < sum(reads.values()) < (pages + 0.1) * 2**20, path


def test_a_view_loads_without_the_rest_of_its_host(run):
    u = np.random.default_rng(0).random((2000, 1000))
    run.save({"u": u, "row": u[7]})
    tracemalloc.start()
    row = run.load(path="row")
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert row.tolist() == u[7].tolist()
    assert peak < u.nbytes / 4


class Measured(np.ndarray):
    def __array_finalize__(self, other):
        self.unit = getattr(other, "unit", None)


@pytest.mark.filterwarnings("ignore:the matrix subclass")
def test_a_slice_of_a_subclass_is_of_that_class(reads):
    lengths = numbered((1000, 1000), "f8").view(Measured)
    lengths.unit = "km"
    state = {"lengths": lengths, "records": numbered((5,), RECORD).view(np.recarray), "matrix": np.matrix(np.eye(3))}
    with pagestore.open("memory://", trust=["numpy", __name__]) as store:
        checkpoint = store.run("r").save(state | {"record": state["records"][2]})
        reads.clear()
        row = checkpoint.load(("lengths", np.s_[5:], 0))
        assert (type(row), row.unit, row[1], checkpoint.load(("lengths", "unit"))) == (Measured, "km", 5001, "km")
        assert sum(reads.values()) < 1.1 * 2**20
        assert checkpoint.load(("records", np.s_[3:])).id.tolist() == [3, 4]
        assert checkpoint.load(("records", 3)).id == checkpoint.load("record").id + 1 == 3
        assert checkpoint.load(("matrix", np.s_[:, 0])).shape == follow(state, ("matrix", np.s_[:, 0])).shape == (3, 1)


def test_a_recarray_loads_in_a_process_that_has_not_used_one(tmp_path):
    program = "import numpy as np, pagestore; run = pagestore.open('s').run('r'); "
    program += "print(run.resume(lambda: [r := np.ones(1, [('a', 'i4')]).view(np.recarray), r[0]])[0][0].a)"
    for _ in range(2):
        assert subprocess.check_output([sys.executable, "-c", program], cwd=tmp_path) == b"[1]\n"


@pytest.mark.parametrize("make", [pl.DataFrame, pa.table, pa.record_batch])
def test_rows_of_a_table_keep_none_of_the_rest(run, reads, make):
    table = make({"a": np.arange(3e5), "lists": [[n] for n in range(10)] * 30_000})
    checkpoint = run.save({"table": table, "numbers": make({"a": np.arange(1e6)})})
    reads.clear()
    assert checkpoint.load(("numbers", np.s_[5:8])).equals(make({"a": [5.0, 6, 7]}))
    assert sum(reads.values()) < 1.1 * 2**20
    tracemalloc.start()
    rows = checkpoint.load(("table", np.s_[5:8]))
    held = tracemalloc.get_traced_memory()[0]
    tracemalloc.stop()
    assert rows.equals(table[5:8])
    assert held < 2**20


def test_polars_takes_no_name_for_a_pattern(run):
    frame = pl.DataFrame({"": [1, None], "^a$": [[2], None], "*": [{"^a$": 1, "a": 2, "*": 3, "": None}, None]})
    loaded = run.save(frame).load()
    assert loaded.columns == frame.columns
    assert loaded.rows() == frame.rows()


class Person:
    def __init__(self, number):
        self.wealth, self.position, self.home = number * 1.5, np.array([number, -number]), None


@dataclass(slots=True)
class Firm:
    wealth: float
    position: np.ndarray
    home: object


class Trade(NamedTuple):
    wealth: int
    position: tuple
    home: object


class Hooked(Person):
    def __getstate__(self):
        return vars(self) | {"extra": 1}


def members(count):
    made = [Person, lambda n: Firm(n, np.full(2, n), None), lambda n: Trade(n, (n, 1), None), Hooked]
    made += [lambda n: {"wealth": n, "position": [n, n], "home": None, f"only {n % 50}": 0}]
    return [made[n % 7 % len(made)](n) for n in range(count)]


@pytest.mark.parametrize("count", [3, 40, 1100])
def test_a_step_after_a_slice_is_taken_in_every_item(run, count):
    everyone, people = members(count), list(map(Person, range(count)))
    for person in people:
        person.home = people[0]
    state = {
        "list": everyone,
        "again": everyone[::-2] * 2,
        "people": people,
        "tuple": tuple(members(count)),
        "dict": dict(zip(map(str, range(count)), members(count), strict=True)),
        "deque": deque(members(count)),
        "ordered": OrderedDict(enumerate(members(count))),
        "default": defaultdict(list, enumerate(members(count))),
    }
    checkpoint = run.save(state)
    for name, collection in state.items():
        for some in np.s_[:], np.s_[-2::-3], np.s_[5:2]:
            pairs = list(collection.items() if isinstance(collection, dict) else enumerate(collection))[some]
            for steps in ("wealth",), ("position", 1):
                expected = {key: follow(item, steps) for key, item in pairs}
                if not isinstance(collection, dict):
                    expected = (tuple if name == "tuple" else list)(expected.values())
                assert_same(expected, checkpoint.load((name, some, *steps)))
                assert_same(expected, follow(state, (name, some, *steps)))
    homes = checkpoint.load(("people", np.s_[:], "home"))
    assert len(homes) == count
    assert all(home is homes[0].home for home in homes)


def test_slices_nest_and_go_through_sets_and_records(run):
    towns = [{"name": name, "people": list(map(Person, range(size)))} for name, size in (("a", 1), ("b", 3))]
    run.save({"towns": towns, "set": {Person(2), Person(4)}, "rows": [(1, "x"), (2, "y")]})
    assert run.load(path=("towns", np.s_[:], "people", np.s_[-2:], "wealth")) == [[0], [1.5, 3]]
    assert sorted(run.load(path=("set", np.s_[:], "wealth"))) == [3, 6]
    assert run.load(path=("rows", np.s_[:], 1)) == ["x", "y"]
    assert run.load(path=("towns", 0, np.s_[:1])) == {"name": "a"}


def test_an_item_without_the_attribute_is_named(run):
    run.save({"people": {"ann": Person(1), "bob": {"debt": 1}}, "one": Person(1)})
    with pytest.raises(NotFoundError, match=r"there is no state\['people'\]\['bob'\]\['wealth'\], which other"):
        run.load(path=("people", np.s_[:], "wealth"))
    with pytest.raises(NotFoundError, match=r"there is no state\['one'\]\[:\]$"):
        run.load(path=("one", np.s_[:]))


def test_an_attribute_across_objects_needs_neither_their_class_nor_their_other_parts(run, reads):
    class Local:
        def __init__(self, number):
            self.wealth, self.memory = number, np.random.default_rng(number).random(5000)

    pagestore.register(Local, name="gone:Local")
    checkpoint = run.save(list(map(Local, range(300))))
    del pagestore.values.names.registered_classes["gone:Local"]
    reads.clear()
    assert checkpoint.load((np.s_[:], "wealth")) == list(range(300))
    assert sum(reads.values()) < 50_000


def test_a_change_across_items_is_refused(run):
    run.save({"rows": [[1, 2], [3, 4]]})
    with pytest.raises(UsageError, match="give a path for each"):
        run.update(delete=[("rows", np.s_[:], 0)])
    assert run.load() == {"rows": [[1, 2], [3, 4]]}


def test_boxes_must_cover_each_cell_once():
    rng = random.Random(0)
    for _ in range(400):
        shape = [rng.randint(0, 4) for _ in range(rng.randint(0, 3))]
        boxes = [([0] * len(shape), shape)]
        for _ in range(6 * bool(shape)):
            (start, size), axis = boxes.pop(rng.randrange(len(boxes))), rng.randrange(len(shape))
            cut, unit = rng.randint(0, size[axis]), np.eye(len(shape), dtype=int)[axis]
            boxes += [(start, size + unit * (cut - size[axis])), (start + unit * cut, size - unit * cut)]
        boxes = [(list(map(int, start)), list(map(int, size))) for start, size in boxes]
        boxes = boxes[rng.random() < 0.3 :] + boxes[: rng.random() < 0.3][::-1] + boxes[-1:] * (rng.random() < 0.3)
        covered = np.zeros(shape, int)
        for start, size in boxes:
            covered[tuple(slice(at, at + length) for at, length in zip(start, size, strict=True))] += 1
        wrong = [tuple(map(int, cell)) for cell in np.argwhere(covered != 1)]
        expected = wrong and f"{'overlap at' if covered[wrong[0]] else 'leave out'} the cell {wrong[0]}"
        assert flaw_in(shape, boxes) == (expected or None)
