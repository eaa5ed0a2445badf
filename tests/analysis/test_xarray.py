"""Runs opened with `xarray.open_dataset`."""

import pickle
from dataclasses import dataclass, field

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
import xarray as xr
from distributed import Client

import pagestore
from pagestore import NotFoundError, UnsupportedValueError, UsageError
from pagestore.analysis import variables
from pagestore.pages.reader import PageReader


@dataclass
class World:
    fields: dict
    energy: float = 0
    people: list = field(default_factory=list)
    rng: np.random.Generator = field(default_factory=np.random.default_rng)


def solve(store, steps=6, seed=0, name="r"):
    """Returns every step of `u`."""
    run, u = store.run(name, overwrite=True), np.random.default_rng(seed).random((90, 70))
    world = World({"u": u, "v": np.asfortranarray(u, np.float32), "row": u[3]})
    world.people = [{"wealth": n, "world": world} for n in range(40)]
    kept = []
    for step in range(steps):
        run.save(world, step * 2, time=step / 4)
        kept.append(u.copy())
        u *= 1.01
        world.energy = float(u.sum())
    return np.array(kept)


def opened(location, **options):
    return xr.open_dataset(location, engine="pagestore", **options)


def test_a_run_opens_on_every_backend(durable_location):
    with pagestore.open(durable_location) as store:
        u = solve(store)
    with opened(durable_location, run="r") as ds:
        assert set(ds) == {"energy", "fields.u", "fields.v", "fields.row"}
        assert ds.step.values.tolist() == [0, 2, 4, 6, 8, 10]
        assert ds.time.values.tolist() == [0, 0.25, 0.5, 0.75, 1, 1.25]
        assert ds["fields.v"].dtype == np.float32
        assert (ds["fields.u"] * ds["fields.v"] * ds["fields.row"]).shape == u.shape
        assert np.array_equal(ds["fields.u"].sel(step=4), u[2])
        assert ds.energy.values.tolist() == [0, *u[1:].sum((1, 2))]


def test_every_kind_of_selection(local_store):
    u = solve(local_store)
    lazy = opened(local_store, cache=False)["fields.u"]
    real = xr.DataArray(u, dims=lazy.dims)
    points = xr.DataArray([5, 0, 5], dims="point")
    keys = [3, -1, slice(None), slice(4, 1, -2), slice(1, 6, 3), slice(2, 2), [4, 0, 4], [], points, [1]]
    for turn in range(len(keys) ** 2):
        key = keys[turn % len(keys)], keys[turn // len(keys)], keys[turn * 7 % len(keys)]
        np.testing.assert_array_equal(lazy[key].values, real[key].values, str(key), strict=True)


def test_nothing_large_is_read_until_it_is_asked_for(local_store, monkeypatch):
    run, u = local_store.run("r"), np.random.default_rng(0).random((8, 1 << 17))
    for step in range(4):
        run.save({"u": u + step}, step)
    decoded, read = [], PageReader.read
    monkeypatch.setattr(PageReader, "read", lambda *given: decoded.append(len((page := read(*given)).body)) or page)
    ds = opened(local_store.location)
    repr(ds)
    assert sum(decoded) < 20_000
    assert ds.u[[0, 3], 5, 9].values.tolist() == [u[5, 9], u[5, 9] + 3]
    assert sum(decoded) < 2.1 * 2**20


def test_paths_and_ranges(local_store):
    solve(local_store)
    ds = opened(local_store, paths=["people[:].wealth", ("fields", "u", 5)], start=1, stop=10, every=4)
    assert dict(ds.sizes) == {"step": 2, "dim_0": 40, "dim_1": 70}
    assert ds["people[:].wealth"].sel(step=8).values.tolist() == list(range(40))
    assert list(opened(local_store, paths={"e": "energy"})) == ["e"]
    assert "energy" not in opened(local_store, drop_variables="energy")
    with pytest.raises(NotFoundError, match=r"no state\['enrgy'\]"):
        opened(local_store, paths=["enrgy"])
    with pytest.raises(UnsupportedValueError, match="not numbers"):
        opened(local_store, paths=["rng"])
    with pytest.raises(NotFoundError, match="no run 'x'"):
        opened(local_store, run="x")
    solve(local_store, name="other")
    with pytest.raises(UsageError, match="'other', 'r'"):
        opened(local_store)


def test_what_states_hold(local_store):
    records = np.array([(1, (2, 3))], [("id", ">i4"), ("at", "f4", 2)])
    state = {"time": 2.5, "step": True, "records": records, "a.b": [1, 2.5], "layers": [np.eye(2), 1j], "text": "x"}
    state |= {"series": pd.Series([4, 5], [1, 0]), "day": np.datetime64("2020-01-02", "s")}
    state |= {"frame": pd.DataFrame({"x": [6, 7], "name": ["a", "b"]}), "masked": np.ma.masked_equal([1, 2], 2)}
    local_store.run("r").save(state)
    ds = opened(local_store).isel(step=0)
    assert {name: value.values.tolist() for name, value in ds.drop_vars("day").fillna(-1).items()} == {
        "state.time": 2.5,
        "state.step": True,
        "records.id": [1],
        "records.at": [[2, 3]],
        "['a.b']": [1, 2.5],
        "series": [4, 5],
        "frame.x": [6, 7],
        "masked": [1, -1],
        "layers.0": [[1, 0], [0, 1]],
        "layers.1": 1j,
    }
    assert ds.day == state["day"]
    assert np.isnan(ds.time)


def test_a_list_that_numpy_would_change_makes_no_variable(local_store):
    local_store.run("r").save({"text": [1, "a"], "large": [0.5, 2**53 + 1], "by id": {7: {"x": np.nan}, 9: {"x": 2}}})
    for path in "text", "large":
        with pytest.raises(UnsupportedValueError, match="not numbers"):
            opened(local_store, paths=[path])
    np.testing.assert_array_equal(opened(local_store, paths={"x": "['by id'][:].x"}).x, [[np.nan, 2]])


def run_of(store, *states):
    run = store.run("r", overwrite=True)
    for state in states:
        run.save(state)
    return store


def test_the_items_of_a_dict_keep_their_place_when_others_go(local_store):
    run_of(local_store, {1: {"w": 10}, 2: {"w": 20}, 3: {"w": 30}}, {4: {"w": 40}, 3: {"w": 31}, 2: {"w": 20}})
    w = opened(local_store, paths={"w": "[:].w"}).w
    assert w.key_0.values.tolist() == [1, 2, 3, 4]
    np.testing.assert_array_equal(w, [[10, 20, 30, np.nan], [np.nan, 20, 31, 40]])
    assert w.sel(key_0=3).values.tolist() == [30, 31]


def test_an_attribute_that_only_some_items_have_is_an_error(local_store):
    run_of(local_store, [{"v": 0}], [{"w": 1}, {"w": 2}], [{"w": 1}, {"v": 2}])
    assert local_store.run("r").series((np.s_[:], "w"), stop=2) == {1: [1, 2]}
    for read in lambda: opened(local_store, paths=["[:].w"]), lambda: local_store.run("r").series((np.s_[:], "w")):
        with pytest.raises(NotFoundError, match=r"at step 2, there is no state\[1\]\['w'\]"):
            read()


def test_nulls_and_masks_are_nan(local_store):
    columns = {"a": [1, None], "text": ["x", "y"]}
    state = {
        "pandas": pd.DataFrame(columns).convert_dtypes(),
        "polars": pl.DataFrame(columns),
        "arrow": pa.table(columns),
    }
    state["backed"] = pd.DataFrame(columns).convert_dtypes(dtype_backend="pyarrow")
    ds = opened(run_of(local_store, state)).fillna(-1)
    assert {name: value.values.tolist() for name, value in ds.items()} == {f"{name}.a": [[1, -1]] for name in state}
    ds = opened(run_of(local_store, [{"m": np.ma.masked_equal([1, -999], -999)}]), paths={"m": "[:].m"})
    np.testing.assert_array_equal(ds.m, [[[1, np.nan]]])


@pytest.mark.parametrize(
    "states",
    [
        [pl.Series([2**53 + 1, None])],
        [np.array(["3020-01-01"], "M8[D]"), np.array(["2020-01-01"], "M8[ns]")],
        [xr.DataArray(np.eye(2), dims=("x", "y")), xr.DataArray(np.eye(2), dims=("y", "x"))],
    ],
)
def test_values_that_one_array_would_change_are_an_error(local_store, states):
    with pytest.raises(UnsupportedValueError, match=r"cannot hold exactly|makes no array"):
        opened(run_of(local_store, *states), paths=[()]).load()


def test_names_are_kept_and_what_is_left_out_is_said(local_store):
    state = {"step": 7, "state": {"step": 9}, "h": xr.DataArray(np.eye(2), dims=("lat", "time"))}
    state |= {"weights": dict.fromkeys(map(str, range(600)), 1.5), "crowd": dict.fromkeys(map(str, range(5000)), 1)}
    with pytest.warns(UserWarning, match=r"state\['crowd'\] has over 4,096 keys"):
        ds = opened(run_of(local_store, state))
    assert (len(ds), ds["state['step']"].item(), ds["state.step"].item()) == (603, 7, 9)
    assert ds.h.dims == ("step", "lat", "dim_0")


def test_what_changes_its_shape_is_padded_and_what_makes_no_array_is_left_out(local_store):
    run = local_store.run("r")
    for step, count in enumerate([0, 2, 3, 1]):
        state = {
            "ids": np.arange(count),
            "log": [0.5] * count,
            "odd": np.zeros((2,) * step),
            "big": np.full(count, 2**60 + 1),
        }
        run.save(state | ({"late": step} if step > 1 else {}), step)
    with pytest.warns(UserWarning, match=r"state\['odd'\] makes no array .* \(\) at step 0, and .* \(2,\) at step 1"):
        ds = opened(local_store)
    nan = np.nan
    np.testing.assert_array_equal(ds.ids[:, 1:], [[nan, nan], [1, nan], [1, 2], [nan, nan]])
    np.testing.assert_array_equal(ds.ids[:, [2, 0]], [[nan, nan], [nan, 0], [2, 0], [nan, 0]])
    np.testing.assert_array_equal(ds.late, [nan, nan, 2, 3])
    assert ds.log.sum("dim_0").values.tolist() == [0, 1, 1.5, 0.5]
    assert "odd" not in ds
    with pytest.raises(UnsupportedValueError, match="cannot hold exactly"):
        ds.big.load()


@pytest.mark.parametrize("odd", [np.arange(4), np.arange(3) / 2, np.arange(2), None])
def test_a_change_between_the_sampled_steps_is_an_error_and_never_a_wrong_number(local_store, monkeypatch, odd):
    monkeypatch.setattr(variables, "_SAMPLED_STEPS", 3)
    run = local_store.run("r")
    for step in range(5):
        run.save({"n": odd if step == 2 else np.arange(3)}, step)
    with pytest.raises(UnsupportedValueError, match=r"at step 2.*paths=\['n'\]"):
        opened(local_store).n.load()
    row = opened(local_store, paths=["n"]).n[2].values
    assert row[~np.isnan(row)].tolist() == ([] if odd is None else odd.tolist())


def test_a_dataset_never_mixes_two_histories(local_store):
    before = solve(local_store)
    old = opened(local_store.location, chunks={"step": 2})["fields.u"]
    sent = pickle.dumps(opened(local_store.location))
    after = solve(local_store, seed=1)
    new = opened(local_store.location, chunks={"step": 2})["fields.u"]
    assert np.array_equal((new - old).compute(), after - before)
    local_store.gc()
    for stale in old, pickle.loads(sent):
        with pytest.raises(NotFoundError, match="open it again"):
            stale.compute()


def test_chunks_are_read_on_dask_workers(local_store):
    u = solve(local_store)
    options = {"n_workers": 1, "threads_per_worker": 2, "host": "127.0.0.1", "dashboard_address": "127.0.0.1:0"}
    with Client(**options), opened(local_store.location, chunks={"step": 2, "dim_0": 50}) as ds:
        assert ds["fields.u"].chunks[:2] == ((2, 2, 2), (50, 40))
        assert np.array_equal(ds["fields.u"].max("step").compute(), u.max(0))
