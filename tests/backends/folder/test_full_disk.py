"""A shared folder under a quota of blocks or of files: there is always a way out."""

import errno
import os
import threading
from itertools import count

import numpy as np
import pytest

import pagestore
from pagestore.backends.objects.folder_files import Files
from pagestore.errors import BackendError
from tests.backends.folder.fake import failure

BLOCK = 4096


def blocks_and_files(folder):
    sizes = [os.path.getsize(f"{parent}/{name}") for parent, _, names in os.walk(folder) for name in names]
    folders = sum(1 for _ in os.walk(folder))
    return sum(-(-size // BLOCK) for size in sizes) + folders, len(sizes) + folders


@pytest.fixture(params=["blocks", "files"])
def limit(request, tmp_path, monkeypatch):
    """`limit(spare)` lets the store grow by only so many more blocks, or files."""
    unit, most, lock = ["blocks", "files"].index(request.param), float("inf"), threading.RLock()

    def limited(call, grows):
        def within_quota(files, name, *body):
            with lock:
                if grows and not os.path.exists(f"{files.root}/{name}"):
                    blocks = -(-len(body[0]) // BLOCK) if body else int(call.__name__ == "mkdir")
                    if blocks_and_files(tmp_path)[unit] + (blocks, 1)[unit] > most:
                        raise failure(errno.EDQUOT)
                return call(files, name, *body)

        return within_quota

    def set_limit(spare):
        nonlocal most
        most = blocks_and_files(tmp_path)[unit] + spare

    monkeypatch.setattr(os, "fsync", lambda descriptor: None)
    for name in ("write", "occupy", "mkdir", "rename", "unlink", "rmdir"):
        monkeypatch.setattr(Files, name, limited(getattr(Files, name), name in ("write", "occupy", "mkdir")))
    return set_limit


def state(step):
    return np.random.default_rng(step).random(5000)


def fill(run):
    with pytest.raises(BackendError, match="full, or a quota"):
        for step in count(1000):
            run.save(state(step))


def test_a_run_with_a_policy_outlasts_a_quota_that_its_garbage_fills(tmp_path, limit):
    run = pagestore.open(tmp_path, shared=True).run("a")
    run.set_retention(keep_last=2)
    limit(30)
    for step in range(80):
        run.save({"step": step})
    assert pagestore.open(tmp_path).run("a").load() == {"step": 79}


@pytest.mark.parametrize("spare", [0, 2, 4, 5, 6])
@pytest.mark.parametrize(
    "release", [lambda store: store.delete_run("a"), lambda store: store.run("a").prune(keep_last=1)]
)
def test_a_full_store_can_be_freed_even_if_a_job_saves_before_the_gc(tmp_path, limit, release, spare):
    store = pagestore.open(tmp_path, shared=True)
    store.run("b").save(0)
    for step in range(16):
        store.run("a").save(state(step))
    limit(spare)
    store = pagestore.open(tmp_path)
    release(store)
    fill(store.run("b"))
    assert store.gc().returned_bytes > 10 * state(0).nbytes
    store.run("b").save(1)
    assert store.verify().ok


def test_a_policy_keeps_the_files_few(tmp_path, monkeypatch):
    monkeypatch.setattr(os, "fsync", lambda descriptor: None)
    run = pagestore.open(tmp_path, shared=True).run("a")
    run.set_retention(keep_last=2)
    for step in range(400):
        run.save(step)
    assert len(list(tmp_path.rglob("*.pack"))) < 300
