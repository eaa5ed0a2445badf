import multiprocessing
import signal
import threading
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from contextlib import contextmanager
from functools import partial

import pandas as pd
import pytest

import pagestore
from pagestore import ConflictError, EnvironmentMismatchError, NotFoundError, UnsupportedValueError, UsageError
from pagestore.engines import Ensemble, EnsembleError, table
from tests.engines.sweep import DRIVER, record_and_die_once

MEMBERS = {f"m{index}": {"rate": index + 1, "seed": index} for index in range(4)}


def warmed_up(store):
    run = store.run("warm")
    DRIVER.record(run, 4)
    return run


def hashes(ensemble):
    return {name: run.checkpoint(14).state_hash for name, run in ensemble.items()}


@pytest.fixture(scope="module")
def unbroken():
    with pagestore.open("memory://") as store:
        ensemble = Ensemble(warmed_up(store), MEMBERS)
        ensemble.advance(DRIVER.record, 14)
        assert len(set(hashes(ensemble).values())) == 4
        return hashes(ensemble)


@contextmanager
def collecting(location):
    stop = threading.Event()

    def collect():
        rounds = 0
        with pagestore.open(location) as store:
            while not stop.wait(0.2):
                store.gc()
                rounds += 1
        return rounds

    with ThreadPoolExecutor(1) as pool:
        rounds = pool.submit(collect)
        try:
            yield
        finally:
            stop.set()
        assert rounds.result()


def pool():
    return ProcessPoolExecutor(2, multiprocessing.get_context("spawn"))


def test_a_process_pool_is_relaunched_after_a_kill(local_store, tmp_path, unbroken):
    work = partial(record_and_die_once, tmp_path / "killed")
    warm_up = warmed_up(local_store)
    warm_up.set_retention(keep_last=2)
    with collecting(local_store.location):
        with pool() as workers, pytest.raises(EnsembleError) as caught:
            Ensemble(warm_up, MEMBERS).advance(work, 14, workers)
        ensemble = Ensemble(warm_up, MEMBERS)
        assert ensemble["m1"].step == 8
        assert "m1" in caught.value.failures.keys() & ensemble.unfinished(14)
        with pool() as workers:
            ensemble.advance(work, 14, workers)
    assert hashes(ensemble) == unbroken
    assert local_store.verify().ok


def test_a_worker_that_is_told_to_end_saves_and_ends(local_store, tmp_path):
    ensemble = Ensemble(warmed_up(local_store), {"m1": MEMBERS["m1"]})
    with pool() as workers, pytest.raises(EnsembleError, match="BrokenProcessPool"):
        ensemble.advance(partial(record_and_die_once, tmp_path / "told", by=signal.SIGTERM), 14, workers)
    assert ensemble["m1"].checkpoint().step == 9


def test_dask_on_s3_outlives_a_killed_worker_and_gc(new_location, tmp_path, unbroken):
    distributed = pytest.importorskip("distributed")
    with pagestore.open(new_location("moto")) as store:
        warm_up = warmed_up(store)
        warm_up.set_retention(keep_last=2)
        ensemble = Ensemble(warm_up, MEMBERS)
        cluster = distributed.LocalCluster(
            n_workers=2,
            threads_per_worker=1,
            host="127.0.0.1",
            dashboard_address=None,
            scheduler_kwargs={"dashboard_address": "127.0.0.1:0", "dashboard": False},  # its health routes
            local_directory=tmp_path,
        )
        with cluster, distributed.Client(cluster) as client, collecting(store.location):
            ensemble.advance(partial(record_and_die_once, tmp_path / "killed"), 14, client.get_executor(pure=False))
        assert (tmp_path / "killed").exists()
        assert hashes(ensemble) == unbroken
        assert store.verify().ok


@pytest.mark.parametrize("threads", [False, True])
def test_a_failure_stops_no_other_member_and_a_relaunch_skips_the_finished(local_store, threads, unbroken):
    ensemble, started = Ensemble(warmed_up(local_store), MEMBERS), []
    with ThreadPoolExecutor(2) as workers:
        executor = workers if threads else None
        with pytest.raises(EnsembleError, match="'m2': ZeroDivisionError"):
            ensemble.advance(lambda run, until: 1 / (run.name != "m2") and DRIVER.record(run, until), 14, executor)
        ensemble.advance(lambda run, until: (started.append(run.name), DRIVER.record(run, until)), 14, executor)
    assert started == ["m2"]
    assert hashes(ensemble) == unbroken


def test_new_members_start_where_the_others_did(local_store):
    warm_up = warmed_up(local_store)
    Ensemble(warm_up, {"m1": MEMBERS["m1"]})
    DRIVER.record(warm_up, 8)
    assert {run.origin for run in Ensemble(warm_up, MEMBERS).values()} == {("warm", 4)}


@pytest.mark.parametrize(
    ("last", "error"),
    [
        ({"m0": {"rate": 9}}, EnvironmentMismatchError),
        ({"warm": {}}, ConflictError),
        ({"": {}}, UsageError),
        ({"bad": {"rule": lambda: 1}}, UnsupportedValueError),
    ],
)
def test_bad_members_are_refused_before_any_is_made(local_store, last, error):
    warm_up = warmed_up(local_store)
    Ensemble(warm_up, {"m0": MEMBERS["m0"]})
    with pytest.raises(error):
        Ensemble(warm_up, {"new": {}} | last)
    assert sorted(local_store.runs()) == ["m0", "warm"]


def test_the_table_has_a_row_for_each_run_and_checkpoint(local_store):
    ensemble = Ensemble(warmed_up(local_store), MEMBERS)
    ensemble.advance(DRIVER.record, 8)
    frame = pd.DataFrame(ensemble.table({"mean": ("stats", "mean")}))
    assert list(frame) == ["run", "step", "rate", "seed", "mean"]
    assert frame[["run", "step", "rate"]].values.tolist() == [
        [name, step, params["rate"]] for name, params in MEMBERS.items() for step in (4, 6, 8)
    ]
    assert frame["mean"].tolist() == [ensemble[row.run].load(row.step)["field"].mean() for row in frame.itertuples()]
    with pytest.raises(NotFoundError, match="typo"):
        ensemble.table(["typo"])
    with pytest.raises(UsageError, match="own column"):
        ensemble.table(["step"])


def test_a_table_of_unlike_runs(local_store):
    first, second = local_store.run("a"), local_store.run("b")
    first.resume(lambda: {"x": 1}, {"x": 5})
    second.save({"x": 2, "y": 3})
    expected = {"run": ["a", "b"], "step": [0, 0], "params.x": [5, None], "x": [1, 2], "y": [None, 3]}
    assert table([first, second], ["x", "y"]) == expected
