"""What users' calls cost on S3, and how they fare beside a collector on a real server."""

import threading
from concurrent.futures import ThreadPoolExecutor
from itertools import islice

import numpy as np
import pytest

import pagestore
from pagestore.maintenance.copy import copy_runs
from pagestore.store import backend_of
from tests.backends.s3.fake import LOCATION, FakeBucket, FakeClient, refusal
from tools.bench.workloads import WORKLOADS


def connect(bucket, hook=None):
    client = FakeClient(bucket, hook)
    return pagestore.open(LOCATION, client=client), client


def fill(store, workload, scale, steps):
    run = store.run("a")
    return run, [run.save(state).state_hash for state in islice(WORKLOADS[workload](scale), steps)]


def test_the_requests_of_a_long_run_of_small_commits(bucket):
    store, client = connect(bucket)
    run, hashes = fill(store, "tiny", 1, 2000)
    assert client.counts().total() <= 2.2 * 2000
    run.fork("b", step=1000)
    assert client.counts().total() <= 12
    for step in range(1999, 0, -111):
        store, client = connect(bucket)
        assert pagestore.state_hash(store.run("a").load(step=step)) == hashes[step]
        assert client.counts().total() <= 25
        store, client = connect(bucket)
        cold = store.run("a")
        client.counts()
        cold.fork(f"at {step}", step)
        assert client.counts().total() <= 12


@pytest.mark.parametrize(("workload", "scale"), [("tiny", 1), ("scattered", 0.02), ("local", 0.02), ("agents", 0.02)])
def test_a_pruned_and_compacted_store_is_about_as_small_as_a_copy(bucket, workload, scale):
    store, _ = connect(bucket)
    run, hashes = fill(store, workload, scale, 300 if workload == "tiny" else 60)
    run.fork("b", step=55).prune(keep_last=1)
    run.prune(keep_last=len(hashes) // 2)
    for number in range(20):
        run.fork(f"fork {number}", step=len(hashes) - 1 - number % 4)
    store.gc(compact=True)
    fresh = FakeBucket()
    copy_runs(backend_of(store), backend_of(connect(fresh)[0]))
    assert bucket.size() <= 1.2 * fresh.size()
    assert pagestore.state_hash(connect(bucket)[0].run("b").load()) == hashes[55]


def test_read_only_credentials_can_load_and_find_damage(bucket):
    def read_only(request, send):
        if request.verb in ("PUT", "DELETE"):
            raise refusal(403, "AccessDenied")
        return send()

    _, hashes = fill(connect(bucket)[0], "dense", 0.01, 1)
    store, _ = connect(bucket, read_only)
    assert pagestore.state_hash(store.run("a").load()) == hashes[0]
    assert store.verify().ok
    with pytest.raises(pagestore.BackendError, match="denied"):
        store.run("a").save({})
    for key, body in bucket.packs().items():
        bucket.objects[key] = body[:5000] + bytes(100) + body[5100:]
    assert not store.verify().ok


@pytest.mark.parametrize("server", ["moto", "minio"])
def test_writers_forks_and_readers_never_notice_two_collectors(new_location, server):
    location, finished = new_location(server), threading.Event()

    def state(step):
        cells = np.random.default_rng(0).random(40_000)
        cells[step % 5 * 100 : step % 5 * 100 + 50] = 0  # It oscillates, so garbage comes back to life.
        return {"cells": cells}

    def work(name):
        with pagestore.open(location) as store, pagestore.open(location) as reader:
            run = store.run(name)
            for step in range(16):
                run.save(state(step))
                if step % 4 == 3:
                    run.prune(keep_last=2)
                    parent, run = run.name, run.fork(f"{name}{step}")
                    store.delete_run(parent)
                assert np.array_equal(reader.run(run.name).load()["cells"], state(step)["cells"])

    def collect(compact):
        with pagestore.open(location) as store:
            while not finished.is_set():
                store.gc(compact=compact)

    with pagestore.open(location) as store, ThreadPoolExecutor(4) as pool:
        collectors = [pool.submit(collect, compact) for compact in (False, True)]
        try:
            list(pool.map(work, "ab"))
        finally:
            finished.set()
        for collector in collectors:
            collector.result()
        assert store.runs() == ["a15", "b15"]
        assert store.verify().ok


@pytest.mark.parametrize("harm", ["lost", "cut"])
def test_a_quick_verify_misses_no_pack_that_a_full_one_needs(bucket, small_packs, harm):
    store, client = connect(bucket)
    store.run("a").save({"cells": np.random.default_rng(0).random(100_000)})
    spare = pagestore.open("memory://")
    store.copy_to(spare)
    client.counts()
    assert store.verify(quick=True).ok
    assert sum(request.is_("LIST", "packs/") for request in client.log) == 1
    healthy = dict(bucket.objects)
    assert len(bucket.packs()) > 1
    for key, body in bucket.packs().items():
        bucket.objects = {name: stored for name, stored in healthy.items() if name != key}
        if harm == "cut":
            bucket.objects[key] = body[:-1]
        store, _ = connect(bucket)
        assert not store.verify(quick=True).ok
        store.verify(repair_from=spare)
        assert store.verify().ok


def test_a_first_commit_that_never_ended_is_named_by_gc_and_can_be_deleted(new_location):
    location = new_location("moto")
    with pagestore.open(location) as store, pagestore.open(location) as writer:
        transaction = backend_of(writer).begin(backend_of(writer).head("run/killed"))
        transaction.secure()
        assert (store.runs(), store.gc().pending_heads) == ([], ("run/killed",))
        store.delete_run("killed")
        assert store.gc().pending_heads == ()
        with pytest.raises(pagestore.ConflictError):
            transaction.commit(b"", ())
