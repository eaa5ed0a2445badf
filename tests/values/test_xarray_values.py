"""xarray's values come back identical, with their indexes and encodings, and are read by variable and by slice."""

import re

import numpy as np
import pandas as pd
import pytest
import xarray as xr

import pagestore
from pagestore import state_hash


def weather(days=3, places=2):
    cells = np.arange(days * places, dtype=float).reshape(days, places)
    dataset = xr.Dataset(
        {"heat": (("day", "place"), cells, {"unit": "K"}), "rain": (("place", "day"), -cells.T), "count": 3},
        {
            "day": pd.date_range("2020", periods=days),
            "place": np.arange(places).astype("U4"),
            "height": ("place", np.arange(places, dtype=np.float32)),
        },
        {"title": "weather"},
    )
    dataset["heat"].encoding["dtype"] = np.dtype("i2")
    return dataset


def assert_same(expected, actual):
    assert type(expected) is type(actual)
    xr.testing.assert_identical(expected, actual)
    assert re.sub(r"\d+B", "", repr(expected)) == re.sub(r"\d+B", "", repr(actual))  # It has dtypes and orders too.
    assert state_hash(expected) == state_hash(actual)


def tree():
    inner = xr.Dataset({"wind": ("day", [1, 2, 3])})
    return xr.DataTree.from_dict({"/": weather(), "/coast": inner, "/coast/bay": inner * 2}, name="all")


VALUES = {
    "dataset": weather,
    "array": lambda: weather()["heat"],
    "variable": lambda: weather()["heat"].variable,
    "index variable": lambda: weather()["day"].variable,
    "coordinate": lambda: weather()["place"],
    "one cell": lambda: weather()["heat"][1, 1],
    "stacked": lambda: weather().stack(both=["day", "place"]),
    "without indexes": lambda: weather().drop_indexes("day"),
    "another index": lambda: weather().set_xindex("height"),
    "a range": lambda: xr.Dataset(coords=xr.Coordinates.from_xindex(xr.indexes.RangeIndex.arange(0, 1, 0.5, dim="x"))),
    "binned": lambda: weather().groupby_bins("height", 2).mean(),
    "categories": lambda: xr.Dataset({"kind": ("x", pd.Categorical(["a", "b"])), "any": ("x", np.array([1, None]))}),
    "tree": tree,
}


@pytest.mark.parametrize("name", VALUES)
def test_round_trip(run, name):
    value = VALUES[name]()
    assert_same(value, run.save(value).load())


def test_what_values_share_they_still_do(run):
    dataset, days, nodes = weather(), np.arange(3), tree()
    state = [dataset, dataset["heat"][1], dataset["heat"].values, days, dataset.assign_coords(day=days)]
    loaded = run.save(state := [*state, nodes["coast"], nodes]).load()
    assert state_hash(loaded) == state_hash(state) and loaded[5].parent is loaded[6]
    loaded[2][1, 0] = -1
    assert loaded[0].sel(day="2020-01-02", place="0")["heat"] == loaded[1][0] == -1
    assert loaded[0]["heat"].encoding == {"dtype": np.dtype("i2")} and loaded[0].indexes["day"].freq == "D"


def test_lazy_values_are_saved_with_their_cells_and_stay_lazy(run, tmp_path):
    weather().drop_encoding().to_netcdf(tmp_path / "w.nc", engine="scipy")
    with xr.open_dataset(tmp_path / "w.nc", engine="scipy") as opened:
        chunked = weather().chunk(day=2) + 1
        run.save([opened, chunked])
        assert not opened["heat"].variable._in_memory and chunked.chunks
        expected = opened.load()
    (tmp_path / "w.nc").unlink()
    loaded = run.load()
    xr.testing.assert_identical(loaded[0], expected)
    xr.testing.assert_identical(loaded[1], chunked)
    assert loaded[1].chunks == chunked.chunks and state_hash(loaded) == run.checkpoint().state_hash


def test_paths_give_what_indexing_gives_from_few_pages(run, reads):
    dataset, nodes = weather(2000, 200), tree()
    run.save({"data": dataset, "tree": nodes})
    for steps, pages in (["rain"], 4), (["heat", np.s_[5:9, -1]], 1), (["heat", 7, 2], 1), (["heat", "height"], 0):
        reads.clear()
        part, expected = run.load(path=("data", *steps)), dataset
        for step in steps:
            expected = expected[step]
        xr.testing.assert_identical(part, expected)
        assert sum(reads.values()) < pages * 2**20 + 100_000
    xr.testing.assert_identical(run.load(path=("tree", "coast", "bay", "wind")), nodes["coast/bay/wind"])
    xr.testing.assert_identical(run.load(path=("tree", "coast")), nodes["coast"].copy())


def test_a_dataset_is_compared_shown_and_updated_by_variable(run):
    dataset = weather()
    first, second = run.save({"data": dataset}), run.update({("data", "heat", (2, 1)): 0.5})
    dataset["heat"][2, 1] = 0.5
    assert second.state_hash == state_hash({"data": dataset})
    assert [(each.path, each.first_cell) for each in pagestore.compare(first, second)] == [(("data", "heat"), (2, 1))]
    assert "heat: xarray.DataArray array float64 (3, 2)" in str(second.summary())
