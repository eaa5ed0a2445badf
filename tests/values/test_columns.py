"""Arrow's and polars' values come back exactly, hash by what they mean, and are read by column and by row."""

import datetime as dt
import subprocess
import sys
from decimal import Decimal
from uuid import UUID

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from polars.testing import assert_frame_equal, assert_series_equal

import pagestore
from pagestore import NotFoundError, UnsupportedValueError, state_hash
from tests.values.exact import round_trip

NOON = dt.datetime(2020, 1, 2, 12)
RECORD = pa.struct([("x", pa.list_(pa.string_view())), pa.field("y", pa.int8(), nullable=False)])
ARROW = [
    *((kind, [1, 2]) for kind in (pa.int8(), pa.uint64(), pa.float32(), pa.date32(), pa.duration("ms"))),
    *((kind, ["", "é"]) for kind in (pa.string(), pa.large_string(), pa.string_view())),
    *((kind, [b"ab", b"\0\xff"]) for kind in (pa.binary(), pa.binary(2))),
    *((kind(pa.int32()), [[], [1, None]]) for kind in (pa.list_, pa.large_list, pa.list_view, pa.large_list_view)),
    (pa.bool_(), [True, False]),
    (pa.null(), [None, None]),
    (pa.time64("us"), [1, 2]),
    (pa.timestamp("us", "Europe/Paris"), [NOON, NOON.replace(day=3)]),
    (pa.decimal128(30, 2), [Decimal("1.25"), Decimal("-3")]),
    (pa.month_day_nano_interval(), [(1, 2, 3), (0, 0, -1)]),
    (pa.list_(pa.list_(pa.float64()), 2), [[[1.0], None], [[], [2.0, 3.0]]]),
    (pa.map_(pa.string(), pa.int8()), [[("a", 1), ("b", None)], []]),
    (RECORD, [{"x": ["a", None], "y": 1}, {"x": None, "y": 2}]),
    (pa.dictionary(pa.int8(), pa.string(), ordered=True), ["b", "a"]),
    (pa.uuid(), [UUID(int=1).bytes, UUID(int=2).bytes]),
]
POLARS = [
    *((dtype, [1, 2]) for dtype in (pl.Int8, pl.UInt64, pl.Int128, pl.Float16, pl.Float32, pl.Date, pl.Time)),
    *((dtype, ["b", "é"]) for dtype in (pl.String, pl.Categorical, pl.Enum(["z", "é", "b"]))),
    (pl.Categorical(pl.Categories("own", physical=pl.UInt8)), ["b", "a"]),
    (pl.Boolean, [True, False]),
    (pl.Null, [None, None]),
    (pl.Binary, [b"", b"\xff"]),
    (pl.Duration("ns"), [1, -2]),
    (pl.Datetime("ms", "Europe/Paris"), [NOON, NOON.replace(day=3)]),
    (pl.Decimal(38, 2), [Decimal("1" * 36 + ".25"), Decimal("-3")]),
    (pl.List(pl.List(pl.Categorical)), [[], [["a", None], None, []]]),
    (pl.Map(pl.String, pl.Date), [{"a": NOON.date(), "b": None}, {}]),
    (pl.Array(pl.Int8, (1, 2)), [[[1, None]], [None]]),
    (pl.Struct({"x": pl.List(pl.Date), "y": pl.String}), [{"x": [NOON.date()], "y": "a"}, {"x": None, "y": None}]),
]


@pytest.mark.parametrize(("kind", "items"), ARROW, ids=str)
def test_arrow_columns(run, kind, items):
    array = pa.array([*items, None, None, *items], kind)
    state = [array, array[1:4], array[:2], array[2:4], array[:0], pa.chunked_array([array[:3], array[3:]]), kind]
    loaded = run.save(state).load()
    assert loaded == state and list(map(type, loaded)) == list(map(type, state))
    assert state_hash(loaded) == state_hash(state)
    assert state_hash(state[5]) == state_hash(pa.chunked_array([array]))
    for key in 1, 2, -1, slice(1, 4), slice(2):
        assert run.load(path=(5, key)) == state[5][key]


@pytest.mark.parametrize(("dtype", "items"), POLARS, ids=str)
def test_polars_columns(run, dtype, items):
    series = pl.Series("a", [*items, None, None, *items], dtype)
    state = [series, series[1:4], series[:2], series[2:4], series[:0], series[:3].append(series[3:])]
    loaded = run.save(state).load()
    for old, new in zip(state, loaded, strict=True):
        assert_series_equal(old, new, check_exact=True)
    assert state_hash(loaded) == state_hash(state) and state_hash(state[5]) == state_hash(series)
    assert_series_equal(run.load(path=(0, slice(1, 5, 2))), series[1:5:2])
    assert [repr(run.load(path=(0, at))) for at in (1, 2, -1)] == [repr(series[at]) for at in (1, 2, -1)]
    assert round_trip([dtype, series.dtype]) == [dtype, series.dtype]


def test_what_lies_under_a_null_is_no_part_of_the_value():
    def columns(hidden):
        mask, numbers = np.array([False, True]), np.array([1, hidden])
        offsets, items = pa.array([0, 1, 1 + hidden], pa.int32()), pa.array(range(1 + hidden))
        arrays = [
            pa.array(numbers, mask=mask),
            pa.ListArray.from_arrays(offsets, items, mask=pa.array(mask)),
            pa.StructArray.from_arrays([numbers], ["x"], mask=pa.array(mask)),
        ]
        return arrays, list(map(pl.Series, arrays))

    assert state_hash(columns(2)) == state_hash(columns(3))


def test_the_bits_of_floats_are_kept():
    bits = np.array([0x7FF8_0000_0000_0001, 1 << 63, 1], np.uint64)
    for column in round_trip([pa.array(bits.view(float)), pl.Series(bits.view(float)).extend_constant(None, 1)]):
        assert column[:3].to_numpy().view(np.uint64).tolist() == bits.tolist()


def test_rare_arrow_values():
    union = pa.UnionArray.from_sparse(pa.array([0, 1, 0], pa.int8()), [pa.array([1, 2, 3]), pa.array(["a", "b", "c"])])
    runs = pa.RunEndEncodedArray.from_arrays([2, 5], [1.5, None])
    unlike = pa.chunked_array([pa.array([each, None]).dictionary_encode("encode") for each in "ab"])
    schema = pa.schema([pa.field("a", pa.int64(), False, {"unit": "m"}), ("a", pa.string())], {"by": "me"})
    table = pa.table([[1], ["x"]], schema=schema)
    state = [union[1:], runs[1:4], unlike, table, table.to_batches()[0], table.select([]), pa.scalar([1]), schema]
    loaded = round_trip([*state, schema.field(0)])
    assert loaded == [*state, schema.field(0)] and len(loaded[5]) == 1
    assert loaded[3].schema.equals(schema, check_metadata=True)


class Metres(pa.ExtensionType):
    def __init__(self):
        super().__init__(pa.float64(), "test.metres")

    def __arrow_ext_serialize__(self):
        return b""

    @classmethod
    def __arrow_ext_deserialize__(cls, storage_type, serialized):
        return cls()


def test_an_extension_type_must_be_registered(run):
    array = pa.ExtensionArray.from_storage(Metres(), pa.array([1.5]))
    pa.register_extension_type(Metres())
    try:
        assert run.save(array).load() == array
    finally:
        pa.unregister_extension_type("test.metres")
    for action in (run.load, lambda: run.save(array)):
        with pytest.raises(UnsupportedValueError, match="register it"):
            action()


def test_pandas_with_arrow_dtypes():
    frame = pa.table({"n": [1, None], "lists": [[1.5], None], "text": ["a", "b"]}).to_pandas(types_mapper=pd.ArrowDtype)
    frame = frame.set_index("text")
    loaded = round_trip([frame, frame["n"].array])
    pd.testing.assert_frame_equal(loaded[0], frame)
    pd.testing.assert_extension_array_equal(loaded[1], frame["n"].array)


@pytest.mark.parametrize("make", [pa.table, pl.DataFrame, pd.DataFrame])
def test_a_column_or_a_few_rows_read_only_their_pages(run, reads, make):
    table = make({name: np.arange(400_000) * at for at, name in enumerate("abc", 1)})
    run.save({"table": table})
    for path, pages in (("b",), 4), (("c", slice(5, 9)), 1), (("c", 300_000), 1):
        reads.clear()
        part, expected = run.load(path=("table", *path)), table[path[0]][path[1]] if path[1:] else table[path[0]]
        assert type(part) is type(expected) and state_hash(part) == state_hash(expected)
        assert sum(reads.values()) < pages * 2**20 + 10_000
    with pytest.raises(NotFoundError):
        run.load(path=("table", "c", 400_000))


def test_a_frame_is_compared_shown_and_updated_by_column(run):
    frame = pl.DataFrame({"a": [1, 2], "b": [0.5, 1.5]})
    first = run.save({"frame": frame})
    second = run.update({("frame", "b", 1): 4.0, ("frame", "c"): ["x", "y"]})
    assert_frame_equal(second.load("frame"), frame.with_columns(b=pl.Series([0.5, 4]), c=pl.Series(["x", "y"])))
    found = [(each.path[1], each.kind, each.first_cell) for each in pagestore.compare(first, second)]
    assert found == [("b", "cells", (1,)), ("c", "added", None)]
    assert "b: polars.Series array float64 (2,)" in str(second.summary())


def test_no_library_is_imported_that_the_program_has_not():
    program = """if True:
        import sys
        sys.modules["pyarrow"] = None
        import numpy as np, pagestore
        run = pagestore.open("memory://").run("r")
        run.save({"a": np.ones(3)}).summary()
        assert not {"torch", "jax", "ml_dtypes", "xarray", "polars", "pandas"} & sys.modules.keys()
        import polars as pl
        frame = pl.DataFrame({"a": [[1], None], "b": [{"c": "d"}, None], "e": [True, None]})
        assert run.save(frame).load().equals(frame)
    """
    subprocess.run([sys.executable, "-c", program], check=True, timeout=100)
