import collections
import dataclasses
import datetime as dt
import decimal
import enum
import io
import pathlib
import random
import struct
import uuid
import zipfile
import zoneinfo
from typing import NamedTuple

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays

import pagestore
from pagestore import FormatError, LimitError, UnsupportedValueError, exchange, state_hash

TEXT = ["toml", "json"]


@dataclasses.dataclass
class Agent:
    name: str
    at: tuple


class Pair(NamedTuple):
    x: int
    y: float


class Mood(enum.Enum):
    CALM = 1


for cls in (Agent, Pair, Mood):
    pagestore.register(cls)

SHARED, GRID = [1, 2], np.arange(6.0).reshape(2, 3)
VALUES = {
    "order": {
        "table": {"b": {"x": 1}, "a": 2, "e": {}},
        "scalar": 1,
        "rows": [{"a": {"b": 1}, "c": 2}],
        "last": {"z": {"y": 0}},
    },
    "roots": [1, "two"],
    "none": None,
    "empty": {},
    "keys": {"1": "b", 1: "a", (1,): "c", None: 0, "\ud800": "\udfff"},
    "dollars": {"$tuple": [1], "$$x": {"$": 1}, "a.b": 1, "": 2, 'é \n"\x7f\0': "\r\n\u2028😀"},
    "numbers": [1, 1.0, True, -0.0, 1e22, 5e-324, 2**63, -(2**63), 10**5000, 1 - 2j, decimal.Decimal("1.10")],
    "floats": [float("nan"), -float("nan"), float("-inf"), struct.unpack(">d", bytes.fromhex("7ff8000000000123"))[0]],
    "containers": [(), (1, [2]), {1, "a"}, frozenset({(1, 2)}), b"\0\xff", bytearray(b"a")],
    "library": [
        collections.deque([1], 3),
        collections.Counter("aab"),
        collections.defaultdict(list, a=[1]),
        uuid.UUID(int=5),
        pathlib.PurePosixPath("a/b"),
    ],
    "times": [
        dt.datetime(2020, 1, 2, 3),
        dt.datetime(2020, 1, 2, tzinfo=dt.UTC),
        dt.date(2020, 1, 2),
        dt.time(1, fold=1),
        dt.datetime(2020, 1, 2, tzinfo=zoneinfo.ZoneInfo("Europe/Oslo")),
    ],
    "generators": [random.Random(1), np.random.default_rng(1), np.random.RandomState(1)],
    "classes": [Agent("a", (1, 2)), Pair(1, 2.0), Mood.CALM],
    "sharing": {"a": SHARED, "b": {"c": SHARED}, "grid": GRID, "same": GRID, "equal": [1, 2]},
    "arrays": [
        np.asfortranarray(GRID),
        np.float32([0.1, np.nan, np.inf]),
        np.zeros((0, 3)),
        np.array(2),
        np.array(["a", "bc"]),
        np.array([1], ">u8") - 2,
        np.ones(2, "i2,f4"),
        np.array(["2020-01-02", "NaT"], "M8[D]"),
        np.array([1, None]),
        np.ma.array([1, 2], mask=[0, 1]),
    ],
    "scalars": [
        np.float32(0.1),
        np.float64(1),
        np.int8(-3),
        np.bool_(True),
        np.datetime64("2020-01-02"),
        np.str_("a"),
        np.complex64(1j),
    ],
}


def written(folder, name, content):
    file = folder / name
    file.write_bytes(content.encode() if isinstance(content, str) else content)
    return file


@pytest.mark.parametrize("kind", TEXT)
@pytest.mark.parametrize("name", VALUES)
def test_an_unedited_export_imports_to_the_same_hash(tmp_path, kind, name):
    with pagestore.open("memory://") as store:
        saved = store.run("a").save(VALUES[name])
        assert exchange.export(saved, tmp_path / f"s.{kind}") == saved.state_hash
        again = exchange.import_run(store.run("b"), exchange.read_state(tmp_path / f"s.{kind}"))
        assert again.state_hash == saved.state_hash


SCALARS = st.none() | st.booleans() | st.integers() | st.floats() | st.text(max_size=4) | st.binary(max_size=3)
KEYS = st.text("a$. é", max_size=2)
STATES = st.recursive(
    SCALARS
    | arrays.arrays(arrays.scalar_dtypes(), arrays.array_shapes(min_dims=0, max_dims=3, min_side=0, max_side=2)).map(
        np.copy
    ),
    lambda inner: (
        st.lists(inner, max_size=3)
        | st.tuples(inner)
        | st.dictionaries(KEYS, inner, max_size=4)
        | st.dictionaries(KEYS | st.integers(), inner, max_size=2)
    ),
    max_leaves=10,
)


@settings(max_examples=150, derandomize=True, deadline=None, database=None)
@given(STATES, st.sampled_from(TEXT))
def test_any_state_survives(tmp_path_factory, state, kind):
    file = tmp_path_factory.getbasetemp() / f"any.{kind}"
    exchange.write_state(state, file, overwrite=True)
    assert state_hash(exchange.read_state(file)) == state_hash(state)


def test_toml_reads_as_a_person_would_write_it(tmp_path):
    state = {"pos": {"x": 1}, "owner": None, "u": np.float32([0.1, 2]), "params": {"dt": 0.1, "size": (2, 3)}}
    exchange.write_state(state, tmp_path / "s.toml")
    assert (tmp_path / "s.toml").read_text().splitlines() == [
        "pos.x = 1",
        'owner = { "$none" = true }',
        'u = { "$array" = [0.1, 2.0], dtype = "float32" }',
        "",
        "[params]",
        "dt = 0.1",
        'size = { "$tuple" = [2, 3] }',
    ]


def test_arrays_go_to_files_that_numpy_reads_and_come_from_those_it_writes(tmp_path):
    state = {"z": np.asfortranarray(GRID), "fields": {"u": np.arange(3, dtype=">i2"), "file": np.ones(2, "i2,f4")}}
    with pagestore.open("memory://") as store:
        saved = store.run("a").save(state)
        assert exchange.export(saved, tmp_path / "s.NPZ") == saved.state_hash
        exchange.export(saved, tmp_path / "u.npy", path=("fields", "u"))
    with np.load(tmp_path / "s.NPZ") as archive:
        assert list(archive) == ["z", "fields/u", "fields/file"]
    assert np.load(tmp_path / "u.npy").tolist() == [0, 1, 2]
    np.savez_compressed(tmp_path / "theirs.npz", b=GRID, a=np.array(1))
    assert state_hash(exchange.read_state(tmp_path / "theirs.npz")) == state_hash({"b": GRID, "a": np.array(1)})


def cycle():
    ring = {"next": []}
    ring["next"].append(ring)
    return ring


@pytest.mark.parametrize(
    ("kind", "state", "message"),
    [
        ("toml", cycle(), r"state\['next'\]\[0\] is part of a cycle"),
        ("json", {"u": GRID, "inner": {"v": GRID[1:]}}, r"state\['inner'\]\['v'\] shares its memory with state\['u'\]"),
        ("json", {"big": np.zeros(3_000_000, "u1")}, r"state\['big'\] takes the file past"),
        ("npz", {"u": GRID, "v": GRID}, r"state\['v'\] shares its memory with state\['u'\]"),
        ("npz", {"u": GRID, "p": {"dt": 0.1}}, r"state\['p'\]\['dt'\] is a float"),
        ("npz", {"a/b": GRID}, r"state\['a/b'\] has a key"),
        ("npy", np.array([None]), "state is an array of objects"),
    ],
)
def test_what_a_format_cannot_hold_is_refused_with_its_path_and_leaves_no_file(tmp_path, kind, state, message):
    with pytest.raises((UnsupportedValueError, LimitError), match=message):
        exchange.write_state(state, tmp_path / f"s.{kind}")
    assert list(tmp_path.iterdir()) == []


def test_a_pickled_state_is_not_exported(local_store, tmp_path):
    saved = local_store.run("a").save({"f": lambda: 1, "x": 2}, allow_pickle=True)
    with pytest.raises(UnsupportedValueError, match="pickled parts"):
        exchange.export(saved, tmp_path / "s.json")
    assert exchange.export(saved, tmp_path / "s.json", path="x") == state_hash(2)


def test_a_file_is_replaced_only_on_request_and_only_by_a_whole_one(tmp_path):
    file = written(tmp_path, "s.json", "[1]")
    with pytest.raises(pagestore.UsageError, match="already exists"):
        exchange.write_state([2], file)
    with pytest.raises(UnsupportedValueError):
        exchange.write_state(cycle(), file, overwrite=True)
    assert file.read_text() == "[1]"
    exchange.write_state([2], file, overwrite=True)
    assert (exchange.read_state(file), list(tmp_path.iterdir())) == ([2], [file])


@pytest.mark.parametrize("start", ["", "\ufeff"])
@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
def test_files_as_people_save_them_read_like_clean_ones(tmp_path, start, newline):
    for name, text in {
        "s.TOML": '# note\nname = """é\nb"""\n[p]\nn = 1\n',
        "s.Json": '{"name": "é\\nb",\n"p": {"n": 1}}\n',
    }.items():
        file = written(tmp_path, name, start + text.replace("\n", newline))
        assert exchange.read_state(file) == {"name": "é\nb", "p": {"n": 1}}


BROKEN = [
    ("toml", "a = 1\nb = \n", "line 2, column 5: Invalid value"),
    ("toml", "a = 1\nb = 2\na = 3\n", "line 3.*given twice"),
    ("toml", "a = 1\nb = [1,\n", "line 2, at the end"),
    ("toml", b"a = 1\nb = '\xe9'\n", "line 2: it is not UTF-8"),
    ("toml", "a = 1".encode("utf-16"), "line 1: it is not UTF-8"),
    ("toml", "a" + ".a" * 200_000 + " = 1", "nested more than"),
    ("toml", "a = " + "[" * 100_000, "nested more than"),
    ("toml", "a =\xa01", r"line 1, column 4: Invalid value, at '\\xa01'"),
    ("toml", " \n", "it is empty"),
    ("json", '{"x": {"a": 1},\n"a": "{",\n"\\u0061": 2}', "line 3: the key 'a' is given twice"),
    ("json", '{"a": 1,\n}', "line [12]"),
    ("json", "[" * 200 + "]" * 200, "nested more than"),
    ("json", "[" * 200_000, "nested more than"),
    ("json", "[1,\n1e999]", "line 2: 1e999 is too large"),
    ("json", "[1,\n" + "9" * 5000 + "]", "line 2: an integer is too long"),
    ("json", '{"a": {"$tupel": [1]}}', r"state\['a'\].*no such notation"),
    ("json", '{"$dict": [[1, 2], [1.0, 3]]}', "given twice"),
    ("json", '{"$tuple": [1], "b": 2}', "'b' does not belong"),
    ("json", '{"$same": "x"}', r"no \$shared value"),
    ("json", '{"u": {"$array": [[1, 2], [3, 4.5]], "dtype": "int64"}}', r"state\['u'\].*4.5 at \[1, 1\]"),
    ("json", '{"$array": [[1, 2], [3]]}', "row 1 does not have 2"),
    ("json", '{"$array": [300], "dtype": "uint8"}', "does not fit uint8"),
    ("json", '{"$array": [1e300], "dtype": "float32"}', "does not fit float32"),
    ("json", '{"$array": ["abc"], "dtype": "<U2"}', "too long"),
    ("json", '{"$array": ["2020-01-02T03"], "dtype": "datetime64[D]"}', "more precise"),
    ("json", '{"$array": ["a"], "dtype": "<U500000000"}', "would take more than"),
    ("json", '{"$array": [], "shape": [100000, 100000]}', "have the shape"),
    ("json", '{"$array": "0000000000000000", "dtype": "O", "shape": [1], "hex": true}', "objects"),
    ("npy", b"not an array", "not a .npy array"),
    ("npz", b"not an archive", "not a whole .npz"),
]


@pytest.mark.parametrize(("kind", "content", "message"), BROKEN, ids=range(len(BROKEN)))
def test_a_broken_file_gets_its_place_and_cause(tmp_path, kind, content, message):
    with pytest.raises((FormatError, LimitError), match=f"s.{kind}': .*{message}"):
        exchange.read_state(written(tmp_path, f"s.{kind}", content))


def test_a_file_cannot_have_a_module_imported(tmp_path):
    with pytest.raises(UnsupportedValueError, match="not defined"):
        exchange.read_state(written(tmp_path, "s.json", '{"$dataclass": "this:X", "fields": {}}'))


def test_huge_text_is_refused(tmp_path):
    with (tmp_path / "s.json").open("wb") as stream:
        stream.truncate(1 << 30)
    with pytest.raises(LimitError, match="64 MiB"):
        exchange.read_state(tmp_path / "s.json")


def test_pickles_bombs_and_repeated_names_in_array_files_are_refused(tmp_path, monkeypatch):
    np.save(tmp_path / "o.npy", np.array([None]))
    np.savez(tmp_path / "o.npz", a=np.array([None]))
    for name in ("o.npy", "o.npz"):
        with pytest.raises(FormatError, match="pickled objects"):
            exchange.read_state(tmp_path / name)
    header = io.BytesIO()
    np.lib.format.write_array_header_1_0(header, {"descr": "<f8", "fortran_order": False, "shape": (10**12,)})
    with pytest.raises(FormatError, match="calls for 8,000,000,000,000 bytes"):
        exchange.read_state(written(tmp_path, "lie.npy", header.getvalue()))
    monkeypatch.setattr("pagestore.exchange.numpy_files._ALWAYS_ALLOWED_BYTES", 1000)
    np.savez_compressed(tmp_path / "bomb.npz", a=np.zeros(1 << 20))
    with pytest.raises(LimitError, match="unpacks to"):
        exchange.read_state(tmp_path / "bomb.npz")
    assert exchange.read_state(tmp_path / "bomb.npz", max_bytes=9 << 20)["a"].size == 1 << 20
    np.save(tmp_path / "a.npy", GRID)
    with zipfile.ZipFile(tmp_path / "twice.npz", "w") as archive:
        archive.write(tmp_path / "a.npy", "a.npy")
        archive.write(tmp_path / "a.npy", "a")
    with pytest.raises(FormatError, match="given twice"):
        exchange.read_state(tmp_path / "twice.npz")


def test_any_damage_to_an_npz_is_an_error_of_ours_or_changes_no_cell(tmp_path):
    np.savez_compressed(tmp_path / "s.npz", a=GRID)
    sound, refused = (tmp_path / "s.npz").read_bytes(), 0
    for at in range(len(sound)):
        try:
            state = exchange.read_state(
                written(tmp_path, "s.npz", sound[:at] + bytes([sound[at] ^ 0x81]) + sound[at + 1 :])
            )
            assert np.array_equal(state["a"], GRID)
        except (FormatError, LimitError):
            refused += 1
    assert refused > len(sound) / 2


def test_import_never_touches_a_run_that_exists(local_store):
    local_store.run("a").save("mine")
    with pytest.raises(pagestore.ConflictError, match="already exists"):
        exchange.import_run(local_store.run("a"), "theirs", step=5)
    assert local_store.run("a").load() == "mine"


@pytest.mark.parametrize(("tag", "example"), [("$date", "2020-12-31"), ("$time", "23:59"), ("$datetime", "31T23")])
def test_a_date_in_another_form_is_refused_with_an_example(tmp_path, tag, example):
    (tmp_path / "s.json").write_text(f'{{"start": {{"{tag}": "02/01/2020"}}}}')
    with pytest.raises(pagestore.FormatError, match=rf"state\['start'\].*02/01/2020.*such as .*{example}"):
        exchange.read_state(tmp_path / "s.json")
