"""The cache and the threads follow the job's limits, and memory stays flat."""

import gc
import os
import subprocess
import sys
import textwrap
import threading
import tracemalloc
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import pagestore
from pagestore.backends.objects.packs import Packs
from pagestore.history.writing import background
from pagestore.pages import chains, workers
from pagestore.store import open_store_of
from pagestore.support import limits

MIB = 1 << 20


def run_script(code, *arguments):
    command = [sys.executable, "-c", textwrap.dedent(code), *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, timeout=100)


@pytest.fixture
def cgroups(tmp_path, monkeypatch):
    def make(memberships, files):
        for name, text in {"memberships": memberships, **files}.items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(text + "\n")
        limits._memory_of_the_job.cache_clear()

    monkeypatch.setattr(limits, "_MEMBERSHIPS", tmp_path / "memberships")
    monkeypatch.setattr(limits, "_GROUPS", tmp_path)
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(64), raising=False)
    yield make
    limits._memory_of_the_job.cache_clear()


def test_a_limit_on_the_job_counts_for_each_of_its_steps(cgroups):
    step = {"job/step/memory.max": "max", "job/step/cpu.max": "max 100000"}
    cgroups("0::/job/step", step | {"job/memory.max": str(800 * MIB), "job/cpu.max": "250000 100000"})
    assert (open_store_of(pagestore.open("memory://")).cache.capacity, limits.thread_limit()) == (100 * MIB, 3)


def test_the_first_version_of_cgroups_in_a_container(cgroups):
    files = {"memory/memory.limit_in_bytes": str(512 * MIB), "cpu,cpuacct/cpu.cfs_period_us": "100000"}
    cgroups("4:memory:/docker/1\n2:cpu,cpuacct:/docker/1", files | {"cpu,cpuacct/cpu.cfs_quota_us": "-1"})
    assert (limits.memory_limit(), limits.thread_limit()) == (512 * MIB, 4)
    cgroups("2:cpu,cpuacct:/docker/1", {"cpu,cpuacct/cpu.cfs_quota_us": "50000"})
    assert limits.thread_limit() == 1


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux counts mapped memory against this limit")
@pytest.mark.parametrize("cache_bytes", [None, 1 << 30])
def test_a_state_that_takes_most_of_the_jobs_memory(tmp_path, cache_bytes):
    done = run_script(
        f"""
        import resource, sys, numpy as np, psutil, pagestore
        u = np.random.default_rng(0).random(25_000_000)
        limit = psutil.Process().memory_info().data + 150 * 2**20
        resource.setrlimit(resource.RLIMIT_DATA, (limit, limit))
        run = pagestore.open(sys.argv[1], cache_bytes={cache_bytes}).run("r")
        for step in range(3):
            u[step::100_000] += 1
            assert run.save(u).state_hash == pagestore.state_hash(u)
        """,
        tmp_path,
    )
    assert done.returncode == 0, done.stderr
    with pagestore.open(tmp_path) as store:
        assert store.verify().ok
        assert store.usage().stored_bytes < 200 * MIB


def test_memory_that_runs_out_in_the_middle_of_a_commit(store, monkeypatch):
    u, run, real, failures = np.random.default_rng(0).random(600_000), store.run("r"), chains.patch_form, [3]
    run.save(u)

    def patch_form(*arguments):
        failures[0] -= 1
        if failures[0] == 0:
            raise MemoryError
        return real(*arguments)

    monkeypatch.setattr(chains, "patch_form", patch_form)
    u[::1000] = 0
    with run.commit() as commit:
        commit.append("kept")
        commit.save(u)
    assert failures[0] < 0
    assert open_store_of(store).cache.capacity < u.nbytes
    np.testing.assert_equal(run.load(), u)
    monkeypatch.setattr(chains, "whole_form", lambda *_: np.empty(1 << 55))
    with pytest.raises(pagestore.LimitError, match="too little memory"):
        run.save(u + 1)
    assert run.step == 1


def test_saving_an_array_again_and_again_keeps_no_more_memory(local_store):
    run, u = local_store.run("r"), np.zeros(5000)
    run.set_retention(keep_last=1)

    def memory_after(saves):
        for _ in range(saves):
            u[0] += 1
            run.save({"u": u})
        gc.collect()
        return tracemalloc.get_traced_memory()[0]

    tracemalloc.start()
    try:
        before = memory_after(50)
        assert memory_after(400) - before < 40_000
    finally:
        tracemalloc.stop()


def test_work_is_done_when_no_thread_can_be_started(monkeypatch):
    def refuse(self):
        raise RuntimeError("can't start new thread")

    monkeypatch.setattr(workers, "_helpers", workers._Helpers())
    monkeypatch.setattr(threading.Thread, "start", refuse)
    u = np.arange(1e6)
    np.testing.assert_equal(pagestore.open("memory://").run("r").save(u, background=True).wait().load(), u)


def test_a_background_save_after_the_main_thread_has_ended(tmp_path):
    done = run_script(
        """
        import sys, threading, numpy as np, pagestore
        run = pagestore.open(sys.argv[1]).run("r")
        def simulate():
            threading.main_thread().join()
            print([run.save(np.arange(1e6) + step, background=True).wait().step for step in range(2)])
        threading.Thread(target=simulate).start()
        """,
        tmp_path,
    )
    assert (done.stdout, done.stderr) == ("[0, 1]\n", "")


def test_loads_from_threads_leave_the_cycle_collector_as_it_was(local_store, monkeypatch):
    checkpoint, isenabled = local_store.run("r").save([{"id": n} for n in range(200)]), gc.isenabled

    def slowly():
        """Gives other threads their turn between the look and whatever is done about it."""
        enabled = isenabled()
        threading.Event().wait(0.001)
        return enabled

    monkeypatch.setattr(gc, "isenabled", slowly)
    for _ in range(20):
        with ThreadPoolExecutor(4) as pool:
            list(pool.map(lambda _: checkpoint.load(), range(8)))
        assert isenabled()
    gc.disable()
    try:
        checkpoint.load()
        assert not isenabled()
    finally:
        gc.enable()


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_a_child_that_is_forked_during_a_load_has_its_cycle_collector(local_store):
    class Slow:
        pass

    inside, forked = threading.Event(), threading.Event()
    pagestore.register(Slow, lambda _: 0, lambda _: (inside.set(), forked.wait(30), Slow())[2], name="limits:Slow")
    thread = threading.Thread(target=local_store.run("r").save(Slow()).load)
    thread.start()
    assert inside.wait(30)
    assert not gc.isenabled()
    if (child := os.fork()) == 0:
        os._exit(gc.isenabled())
    forked.set()
    thread.join()
    assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == 1


def test_a_background_save_without_room_for_its_copy(local_store, monkeypatch):
    run = local_store.run("r")
    monkeypatch.setattr(background, "_copy", lambda job: np.empty(1 << 55))
    with pytest.raises(pagestore.LimitError, match="a background save needs a copy"):
        run.save(np.zeros(1 << 20), background=True)
    assert run.save(np.zeros(1 << 20)).step == 0


def test_a_collection_that_runs_out_of_memory_says_so(local_store):
    local_store.run("r").save(1)
    with pytest.raises(pagestore.LimitError, match="gc ran out of memory"):
        local_store.gc(progress=lambda *_: np.empty(1 << 55))


def test_the_cache_of_a_bucket_follows_the_jobs_memory(cgroups):
    cgroups("0::/job", {"job/memory.max": str(800 * MIB)})
    assert Packs(None).read_ahead_bytes < 50 * MIB
