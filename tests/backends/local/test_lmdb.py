"""LMDB never shows through."""

import multiprocessing
import os
import signal
import subprocess
import sys
import textwrap
from pathlib import Path

import lmdb
import numpy as np
import pytest

import pagestore
from pagestore import BackendError, FormatError, NotFoundError, UsageError
from pagestore.backends.local import folder
from pagestore.store import backend_of
from tests.damage import stored_pages

FORK = multiprocessing.get_context("fork")
pytestmark = pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")


def start(path, code):
    """A process with the store open, once `code` has printed a line."""
    script = "import sys, numpy as np, pagestore\nstore = pagestore.open(sys.argv[1])\n" + textwrap.dedent(code)
    process = subprocess.Popen([sys.executable, "-c", script, path], stdin=subprocess.PIPE, stdout=subprocess.PIPE)
    assert process.stdout.readline()
    return process


def test_opening_twice_and_closing_one(tmp_path):
    first = pagestore.open(tmp_path / "s")
    (tmp_path / "link").symlink_to(tmp_path / "s")
    with pagestore.open(tmp_path / "link") as second:
        run = first.run("a")
        run.save(1)
        first.close()
        first.close()
        assert second.run("a").load() == 1
        with pytest.raises(UsageError, match="closed"):
            run.load()


def save_in_worker(run):
    return run.save(np.full(400_000, 7.0)).step


def test_a_forked_pool_saves_and_the_parent_reads_on(local_store):
    local_store.run("a").save(np.ones(400_000))
    assert local_store.run("a").load().sum() == 400_000
    with FORK.Pool(2) as pool:
        assert pool.map(save_in_worker, [local_store.run(name) for name in "bcd"]) == [0, 0, 0]
    child = FORK.Process(target=save_in_worker, args=(local_store.run("a"),))
    child.start()
    child.join()
    assert [local_store.run(name).load()[0] for name in "abcd"] == [7] * 4


def test_more_killed_readers_than_slots(local_store, monkeypatch):
    monkeypatch.setattr("pagestore.support.backoff.sleep", lambda seconds: None)
    local_store.run("a").save(1)

    def fill_the_slots():
        held = []
        with pytest.raises(BackendError, match="reading it at once"):
            for _ in range(2000):
                held.append(backend_of(local_store).view().__enter__())
        os.kill(os.getpid(), signal.SIGKILL)

    for _ in range(2):
        child = FORK.Process(target=fill_the_slots)
        child.start()
        child.join()
        assert child.exitcode == -signal.SIGKILL
        assert local_store.run("a").load() == 1


def test_another_processs_open_commit_is_kept_until_it_dies(local_store):
    code = """
        with store.run("a").commit() as commit:
            commit.save(np.random.default_rng(0).random(4_000_000))
            print(flush=True)
            input()
    """
    with start(local_store.location, code) as writer:
        report = local_store.gc()
        assert (report.deleted_pages, report.pending_bytes > 10**7) == (0, True)
        with pytest.raises(BackendError, match="another process has it open"):
            local_store.gc(compact=True)
        writer.kill()
    assert local_store.gc(compact=True).deleted_bytes == report.pending_bytes
    assert not stored_pages(local_store)


def test_a_collector_paused_after_marking_loses_nothing(local_store):
    states = [np.random.default_rng(seed).random(50_000) for seed in range(2)]
    local_store.run("garbage").save(states[0])
    local_store.delete_run("garbage")
    local_store.run("parent").save(states[1])

    def meanwhile(phase, done, total):
        if phase == "sweeping" and "parent" in local_store.runs():
            local_store.run("reuser").save(states[0])
            local_store.run("parent").fork("fork")
            local_store.delete_run("parent")

    local_store.gc(progress=meanwhile)
    assert np.array_equal(local_store.run("reuser").load(), states[0])
    assert np.array_equal(local_store.run("fork").load(), states[1])


def test_it_works_under_an_address_space_limit(tmp_path):
    code = """
        import resource, sys, numpy as np, psutil
        limit = psutil.Process().memory_info().vms + 2**30
        resource.setrlimit(resource.RLIMIT_AS, (limit, limit))
        import pagestore
        assert pagestore.open(sys.argv[1]).run("a").save(np.arange(3e6)).load()[-1] == 3e6 - 1
    """
    subprocess.run([sys.executable, "-c", textwrap.dedent(code), tmp_path / "s"], check=True)


def test_importing_and_opening_load_nothing_heavy(tmp_path):
    code = "import sys, pagestore; pagestore.open(sys.argv[1]); print(*sys.modules)"
    modules = subprocess.check_output([sys.executable, "-c", code, tmp_path / "s"], text=True).split()
    assert "lmdb" in modules
    assert not {"boto3", "botocore", "click", "rich", "pandas", "cloudpickle"} & set(modules)


@pytest.mark.parametrize("size", [0, 100, 8192, 300_000])
def test_a_truncated_file_is_refused_and_left_alone(tmp_path, size):
    with pagestore.open(tmp_path) as store:
        store.run("a").save(np.random.default_rng(0).random(100_000))
    os.truncate(tmp_path / folder.DATA, size)
    with pytest.raises(FormatError, match="cut short"):
        pagestore.open(tmp_path)
    assert (tmp_path / folder.DATA).stat().st_size == size


def test_what_is_not_a_store_is_refused_and_left_alone(tmp_path):
    (tmp_path / "notes.txt").write_text("mine")
    for path in (tmp_path, tmp_path / "notes.txt"):
        with pytest.raises(FormatError, match="not a store"):
            pagestore.open(path)
    with pytest.raises(NotFoundError):
        pagestore.open(tmp_path / "absent", create=False)
    for location in ("gs://bucket", Path("s3://bucket/prefix"), Path("memory://"), "s3:/bucket"):
        with pytest.raises(UsageError):
            pagestore.open(location)
    assert os.listdir(tmp_path) == ["notes.txt"]


def test_a_lost_foreign_or_newer_data_file_is_not_a_new_store(tmp_path):
    pagestore.open(tmp_path).close()
    data = tmp_path / folder.DATA
    with lmdb.open(str(data), subdir=False) as environment, environment.begin(write=True) as transaction:
        transaction.put(b"format", b"pagestore 99")
    with pytest.raises(FormatError, match="pagestore 99"):
        pagestore.open(tmp_path)
    data.write_bytes(b"something else" * 9999)
    with pytest.raises(FormatError, match="not a store's"):
        pagestore.open(tmp_path)
    data.unlink()
    with pytest.raises(FormatError, match="lost its data file"):
        pagestore.open(tmp_path)
