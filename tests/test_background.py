import subprocess
import sys
import threading
import weakref

import numpy as np
import pytest

import pagestore
from pagestore import BackendError, ConflictError
from pagestore.store import backend_of


@pytest.fixture
def held(local_store, monkeypatch):
    """Commits wait until this event is set."""
    event, begin = threading.Event(), backend_of(local_store).begin

    def wait_then_begin(head):
        assert event.wait(30)
        return begin(head)

    monkeypatch.setattr(backend_of(local_store), "begin", wait_then_begin)
    yield event
    event.set()


def test_saves_keep_their_order_and_the_ids_of_foreground_saves(store):
    run, state, hashes = store.run("a"), {"u": np.zeros((600, 500), order="F"), "n": [0]}, []
    for step in range(5):
        state["u"][step] = state["n"][0] = step + 1
        hashes.append(pagestore.state_hash(state))
        pending = run.save(state, background=True)
        assert pending.step == run.step == step
    assert pending.wait().step == 4
    assert [checkpoint.state_hash for checkpoint in run.checkpoints()] == hashes


def test_a_change_right_after_the_call_is_not_saved(local_store, held):
    state = {"u": np.ones(100_000), "rows": [np.ones(50) for _ in range(100)], "log": [1], "raw": bytearray(99_999)}
    expected = pagestore.state_hash(state)
    pending = local_store.run("a").save(state, meta=state, background=True)
    state["u"][:] = state["rows"][5][:] = state["log"][0] = state["raw"][0] = 2
    assert not pending.done()
    held.set()
    assert pagestore.state_hash(pending.wait().load()) == pagestore.state_hash(pending.wait().meta) == expected


def test_the_queue_is_bounded(local_store, held):
    run = local_store.run("a")
    run.save(0, background=True)
    second = threading.Thread(target=lambda: run.save(1, background=True))
    second.start()
    second.join(0.2)
    assert second.is_alive()
    held.set()
    second.join()
    assert run.load() == 1


def test_a_failure_is_raised_once_at_the_next_call_and_prunes_nothing(local_store):
    run = local_store.run("a")
    run.set_retention(keep_last=1)
    run.save(0)
    local_store.run("a").append("another writer")
    run.save(1, background=True)
    with pytest.raises(ConflictError):
        run.save(2, background=True)
    assert run.step == 0
    assert local_store.run("a").load(step=0) == 0


def test_saves_queued_behind_a_failure_fail_too(tmp_path, monkeypatch):
    store = pagestore.open(tmp_path / "s", background_queue=2)
    queued = threading.Event()

    def fail(head):
        assert queued.wait(30)
        raise BackendError("the disk is full")

    monkeypatch.setattr(backend_of(store), "begin", fail)
    run = store.run("a")
    run.save(0, background=True)
    second = run.save(1, background=True)
    queued.set()
    with pytest.raises(BackendError, match="step 0 failed"):
        second.wait()
    with pytest.raises(BackendError, match="disk is full"):
        store.close()


def test_a_program_that_just_ends_still_saves(tmp_path):
    code = "import sys, numpy, pagestore; pagestore.open(sys.argv[1]).run('a').save(numpy.ones(10**6), background=True)"
    subprocess.run([sys.executable, "-c", code, tmp_path / "s"], check=True)
    with pagestore.open(tmp_path / "s") as store:
        assert store.run("a").load().sum() == 10**6


def test_a_new_handle_sees_the_saves_of_one_that_was_dropped_and_their_copies_are_freed(local_store):
    copies = []
    for step in range(5):
        pending = local_store.run("a").save(np.full(100_000, step), background=True)
        copies.append(weakref.ref(pending._queued.buffers[0]))
        assert pending.step == step
    assert local_store.runs() == ["a"]
    assert local_store.run("a").load()[0] == 4
    assert [copy() for copy in copies[:3]] == [None] * 3


def test_a_failure_is_reported_though_every_handle_was_dropped(tmp_path):
    code = """
import gc, sys, concurrent.futures, pagestore
store = pagestore.open(sys.argv[1])
stale = store.run("a")
store.run("a").save(0)
concurrent.futures.wait([stale.save(1, background=True)._future])
del store, stale
gc.collect()
"""
    ended = subprocess.run([sys.executable, "-c", code, tmp_path / "s"], capture_output=True, text=True, check=False)
    assert "ConflictError" in ended.stderr


def test_a_closed_store_takes_no_save(local_store):
    run = local_store.run("a")
    local_store.close()
    with pytest.raises(pagestore.UsageError, match="closed"):
        run.save(0, background=True)
