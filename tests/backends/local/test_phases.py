"""The collector is killed, or overtaken by a writer, in each of its phases."""

import os
import signal

import numpy as np
import pytest

import pagestore
from pagestore.backends.local import collector

PHASES = ["re-encoding", "marking", "sweeping", "thinning"]


def state(step):
    u = np.random.default_rng(0).random(20_000)
    u[: step * 50] = step
    return {"u": u, "step": step}


@pytest.fixture
def pruned(tmp_path, monkeypatch):
    monkeypatch.setattr(collector, "_SCANNED_PER_BATCH", 4)
    monkeypatch.setattr(collector, "_SLABS_PER_BATCH", 2)
    with pagestore.open(tmp_path / "s") as store:
        run = store.run("a")
        for step in range(12):
            run.save(state(step))
        run.prune(keep_last=2)
    return tmp_path / "s"


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
@pytest.mark.parametrize("phase", [*PHASES, "replacing the file"])
def test_after_a_kill_the_next_save_and_collection_work(pruned, phase):
    def die_at(now, *_):
        if now == phase:
            os.kill(os.getpid(), signal.SIGKILL)

    if (child := os.fork()) == 0:
        try:
            os.replace = lambda *_, **__: die_at("replacing the file")
            pagestore.open(pruned).gc(compact=True, progress=die_at)
        finally:
            os._exit(0)
    assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == -signal.SIGKILL
    with pagestore.open(pruned) as store:
        store.run("a").save(state(3))
        store.gc(compact=True)
        hashes = [pagestore.state_hash(checkpoint.load()) for checkpoint in store.run("a").checkpoints()]
        assert hashes == [pagestore.state_hash(state(step)) for step in (10, 11, 3)]
        assert store.verify().ok
        assert store.gc().deleted_pages == 0


@pytest.mark.parametrize("phase", PHASES)
def test_a_writer_stores_the_garbage_again_between_batches(pruned, phase):
    with pagestore.open(pruned) as store:
        run = store.run("b")

        def write_at(now, *_):
            if now == phase and (step := len(run.checkpoints())) < 10:
                run.save(state(step))

        store.gc(compact=True, progress=write_at)
        assert run.step is not None
        for checkpoint in run.checkpoints():
            assert np.array_equal(checkpoint.load("u"), state(checkpoint.step)["u"])
        assert store.verify().ok
