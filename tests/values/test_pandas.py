import datetime as dt
import re
import subprocess
import sys

import numpy as np
import pandas as pd
import pytest

import pagestore
from pagestore import UnsupportedValueError, state_hash
from pagestore.checkpoint import as_stored
from pagestore.inspect.summary import plain
from tests.values.exact import assert_same, round_trip
from tests.values.pages import pages_of

ZONED = pd.date_range("2021-10-30", periods=3, freq="D", tz="Europe/Paris", name="when")
COLUMNS = {
    "float32": np.array([-0.0, np.nan, 1], "f4"),
    "bool": np.array([True, False, True]),
    "complex": np.array([1j, 2, 3]),
    "objects": pd.Series([1, "a", (2,)], dtype=object),
    "object text": pd.Series(["a", None, np.nan], dtype=object),
    "object times": pd.Series([dt.datetime(2020, 1, n) for n in (1, 2, 3)], dtype=object),
    "inferred text": ["a", None, "c"],
    "string": pd.array(["a", None, "é"], "string[python]"),
    "Int8": pd.array([1, None, 3], "Int8"),
    "UInt64": pd.array([2**64 - 1, None, 3], "UInt64"),
    "Float64": pd.arrays.FloatingArray(np.array([np.nan, 1, 2]), np.array([False, True, False])),
    "boolean": pd.array([True, None, False]),
    "categorical": pd.Categorical(["b", None, "a"], ["b", "unused", "a"], ordered=True),
    "binned": pd.cut([1, 5, 9], 2),
    "seconds": np.array([1, "NaT", 3], "M8[s]"),
    "durations": np.array([1, "NaT", 3], "m8[ms]"),
    "zoned": ZONED.array,
    "utc": pd.to_datetime(["2020", None, "2021"], utc=True).as_unit("s").array,
    "periods": pd.PeriodIndex(["2020Q1", None, "2021Q1"], freq="Q-NOV").array,
    "intervals": pd.arrays.IntervalArray.from_breaks([0, 1, 2, 4], "left"),
    "sparse": pd.arrays.SparseArray([np.nan, 1, np.nan]),
    "blocks": pd.arrays.SparseArray([7, 1, 7], fill_value=7, kind="block"),
}
INDEXES = [
    *(pd.Index(values, dtype=getattr(values, "dtype", None)) for values in COLUMNS.values()),
    pd.RangeIndex(10, 1, -3, name=("a", 1)),
    pd.Index([(1, 2), (3, 4), (5, 6)], tupleize_cols=False),
    pd.MultiIndex.from_product([["a", None], ZONED], names=["k", None])[1:4],
    ZONED,
    pd.date_range("2020", periods=3, freq=pd.DateOffset(months=2, days=1)),
    pd.bdate_range("2020", periods=3, freq="C", weekmask="Mon Thu", holidays=["2020-01-06"]),
    pd.timedelta_range("1h", periods=3, freq="15min"),
    pd.period_range("2020", periods=3, freq="2M"),
    pd.IntervalIndex.from_breaks(pd.date_range("2020", periods=4, tz="UTC")),
]


def check(value):
    loaded = round_trip(value)
    assert type(loaded) is type(value)
    if isinstance(value, pd.DataFrame):
        pd.testing.assert_frame_equal(loaded, value, check_exact=True, check_index_type=True, check_column_type=True)
    elif isinstance(value, pd.Series):
        pd.testing.assert_series_equal(loaded, value, check_exact=True, check_index_type=True)
    elif isinstance(value, pd.Index):
        pd.testing.assert_index_equal(loaded, value, exact=True)
    assert repr(loaded) == repr(value)
    assert state_hash(loaded) == state_hash(value)
    return loaded


@pytest.mark.parametrize("name", COLUMNS)
def test_columns(name):
    series = pd.Series(COLUMNS[name], name=name)
    for value in (series, series[::-2], series[:0], series.to_frame()):
        check(value)
    if isinstance(series.dtype, np.dtype):
        assert_same(series.to_numpy(), round_trip(series).to_numpy())
    else:
        pd.testing.assert_extension_array_equal(check(series.array), series.array)


@pytest.mark.parametrize("index", INDEXES, ids=lambda index: f"{type(index).__name__}-{index.dtype}")
def test_indexes(index):
    assert getattr(check(index), "freq", None) == getattr(index, "freq", None)
    check(pd.DataFrame(np.eye(3), index, index))


def test_frames():
    frame = pd.DataFrame(COLUMNS)
    frame.columns = ["same"] * len(COLUMNS)
    frame.attrs = {"units": ["m"]}
    assert check(frame).attrs == {"units": ["m"]}
    assert not check(pd.DataFrame({"a": [1]}).set_flags(allows_duplicate_labels=False)).flags.allows_duplicate_labels
    for value in (pd.DataFrame(), pd.DataFrame(index=[1, 1]), pd.DataFrame(np.ones((2, 150)))):
        check(value)


def test_arrays_of_times_keep_their_freq():
    for array in (ZONED.array, ZONED.tz_localize(None).array, pd.timedelta_range("1h", periods=2, freq="h").array):
        assert pd.Index(check(array)).freq == pd.Index(array).freq


def test_scalars():
    repeated_hour = pd.Timestamp("2021-10-31 01:30:00.000000001", tz="UTC").tz_convert("Europe/Paris")
    values = [
        repeated_hour,
        pd.Timestamp("2020").as_unit("s"),
        pd.Timedelta(1),
        pd.Period("2020-03"),
        pd.Interval(0, 1),
    ]
    for value in values:
        loaded = check(value)
        assert (loaded, getattr(loaded, "unit", None)) == (value, getattr(value, "unit", None))
    assert check(pd.NA) is pd.NA
    assert check(pd.NaT) is pd.NaT


def test_what_pandas_shares_or_hides_is_no_part_of_the_state():
    frame = pd.DataFrame({"a": [1.0, 2.0], "b": pd.array([1, 2])}, index=[5, 6])
    frame.loc[5, "b"] = None
    fresh = pd.DataFrame({"a": [1.0, 2.0], "b": pd.array([None, 2], "Int64")}, index=[5, 6])
    state = [frame, frame[:], frame["a"], frame]
    assert state_hash(state) == state_hash([fresh, fresh.copy(), fresh["a"].copy(), fresh])
    first, second, column, again = round_trip(state)
    first.loc[5, "a"] = 9
    assert (second.loc[5, "a"], column[5], again.loc[5, "a"]) == (1, 1, 9)


def test_numeric_columns_are_paged_as_arrays():
    frame = pd.DataFrame(np.random.default_rng(0).random((300_000, 3)))
    before = pages_of(frame)
    frame.iloc[5, 1] = 0
    assert sorted(len(page.body) for key, page in pages_of(frame).items() if key not in before)[-2] < 1000
    assert pages_of(frame[2].to_numpy()).keys() & before.keys()
    check(frame)


def test_what_cannot_be_exact_is_refused_by_path():
    noted = pd.DataFrame({"a": [1]})
    noted.note = 1
    for value in (noted, pd.DataFrame({"f": [lambda: 0]}), type("Mine", (pd.DataFrame,), {})()):
        with pytest.raises(UnsupportedValueError, match=re.escape("state['frame'] ")):
            state_hash({"frame": value})


def test_a_frame_over_an_array_of_the_state_is_still_over_it():
    cells = np.zeros((2, 2))
    loaded = round_trip({"cells": cells, "frame": pd.DataFrame(cells, copy=False)})
    loaded["cells"][0, 1] = 9
    assert loaded["frame"].iloc[0, 1] == 9


def test_updating_a_cell_changes_it(run):
    run.save({"frame": pd.DataFrame({"x": [1.0, 2.0]})})
    run.update({("frame", "x", 0): 9.0})
    assert run.load()["frame"]["x"].tolist() == [9.0, 2.0]
    with pytest.raises(pagestore.NotFoundError):
        run.update({("frame", "x", 5): 9.0})
    (difference,) = pagestore.compare(*run.checkpoints())
    assert difference.path == ("frame",)


@pytest.mark.parametrize("storage", ["python", "pyarrow"])
def test_text_and_zones_do_not_depend_on_what_pandas_prefers_here(run, storage):
    def built():
        return pd.Series(["x", None], dtype="string"), pd.Timestamp("2020-01-01", tz="Europe/Paris")

    if storage == "pyarrow":
        pytest.importorskip("pyarrow")
    checkpoint = run.save(built())
    with pd.option_context("mode.string_storage", storage):
        assert state_hash(built()) == state_hash(run.load()) == checkpoint.state_hash
    stored = as_stored(checkpoint).read_state(lambda root: plain(root.peek()))
    assert stored[0]["$value"][0][:2] == ["string", None]
    assert stored[1]["$value"][1] == ["named", "Europe/Paris"]


def test_pandas_and_scipy_are_not_imported_for_other_states():
    script = "import pagestore, sys; pagestore.state_hash([1j, {2}]); print({'pandas', 'scipy'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == "set()\n"
