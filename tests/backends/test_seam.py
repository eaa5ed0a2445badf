"""The two contracts: all works on a backend with only the declared members, and on a blob store that a user brings."""

import pickle
import runpy
import threading
import time
from pathlib import Path

import numpy as np
import pytest

import pagestore
from pagestore.backends import open_backend
from pagestore.backends.objects.folder import FolderBlobs
from pagestore.backends.objects.folder_files import Files
from pagestore.backends.objects.s3 import S3Blobs
from pagestore.blobs import Listed, Stored, Swap, check_blob_store
from pagestore.errors import BackendError, CommitUnknownError, UsageError
from pagestore.pages import backend as contract
from pagestore.store import backend_of

EXAMPLE = Path(__file__).parents[2] / "docs/examples/sqlite_blobs.py"
GIVES = {
    "begin": contract.Transaction,
    "contribute": contract.Contribution,
    "source": contract.FormSource,
    "excerpt_source": contract.FormSource,
}


class Only:
    """Has the members that a protocol declares, and so have the objects that it gives."""

    def __init__(self, real, protocol):
        self.__real, self.__protocol = real, protocol

    def __getattr__(self, name):
        if not hasattr(self.__protocol, name):
            raise AttributeError(f"{self.__protocol.__name__} declares no {name}")
        member = getattr(self.__real, name)
        if name == "fresh_sources":
            return lambda: lambda head: Only(member()(head), contract.PlacedSource)
        if name not in GIVES:
            return member
        return (lambda *a, **k: Only(member(*a, **k), GIVES[name])) if callable(member) else Only(member, GIVES[name])


@pytest.mark.parametrize("kind", ["lmdb", "folder"])
def test_a_backend_needs_only_the_declared_members(new_location, tmp_path, kind, monkeypatch):
    monkeypatch.setattr("pagestore.store.open_backend", lambda *a, **k: Only(open_backend(*a, **k), contract.Backend))
    store, copy = (pagestore.open(new_location(kind)) for _ in range(2))
    run = store.run("a")
    run.set_retention(keep_last=3)
    for step in range(5):
        saved = run.save({"cells": np.arange(9999) + step})
    run.fork("b").tag("t")
    assert store.pages.links(saved.id) and store.pages.get(saved.id)
    store.copy_to(copy)
    store.pack("a", tmp_path / "a.pack")
    copy.unpack(tmp_path / "a.pack", "c")
    store.delete_run("a")
    store.undo("a")
    assert store.verify(repair_from=copy).ok and store.verify(quick=True).ok
    store.salvage()
    store.usage()
    store.report(tmp_path / "report.html")
    assert store.gc(compact=True).deleted_pages
    assert (
        copy.run("c").load(path=("cells", 0)) == pickle.loads(pickle.dumps(store)).run("b").load(path=("cells", 0)) == 4
    )


def test_backends_are_page_providers(store):
    assert isinstance(backend_of(store), pagestore.StatePageProvider)
    with pytest.raises(pagestore.MissingPageError):
        backend_of(store).get(bytes(32))
    saved = store.run("a").save({"a": 1})
    assert all(map(backend_of(store).get, backend_of(store).links(saved.id)))


def test_a_shared_folder_conforms(tmp_path):
    check_blob_store(lambda: FolderBlobs(Files(str(tmp_path), readonly=False), create=True), listed=20)


def test_minio_conforms(new_location):
    location = new_location("minio")
    check_blob_store(lambda: S3Blobs(location), listed=20)


def test_the_example_runs(capsys):
    runpy.run_path(str(EXAMPLE), run_name="__main__")
    assert capsys.readouterr().out == "{'people': 3}\n"


class InMemory:
    location = "here"

    def __init__(self):
        self.blobs, self.lock = {}, threading.Lock()

    def __reduce__(self):
        return InMemory, (), {"blobs": self.blobs}

    def get(self, key):
        return self.blobs.get(key)

    def put_if(self, key, body, etag):
        with self.lock:
            return self.swap(key, body, etag)

    def swap(self, key, body, etag, between=lambda: None):
        if self.blobs.get(key, Stored(b"", None)).etag != etag:
            return Swap(None)
        between()
        self.blobs[key] = Stored(body, self.etag_of(body))
        return Swap(self.etag_of(body))

    def etag_of(self, body):
        return str(hash(body))

    def get_range(self, key, offset, length):
        return self.blobs[key].body[offset : offset + length] if key in self.blobs else None

    def put(self, key, body):
        self.swap(key, body, None)

    def delete(self, keys):
        for key in keys:
            self.blobs.pop(key, None)
        return {}

    def objects(self, start):
        found = [key for key in list(self.blobs) if key.startswith(start) and "/" not in key.removeprefix(start)]
        return [Listed(key, len(self.blobs[key].body)) for key in found]


def vanish(blobs, key):
    blobs.blobs.pop(key, None)
    time.sleep(0.005)


FLAWS = {
    "one succeeds": ("put_if", lambda self, *swap: self.swap(*swap, lambda: time.sleep(0.005))),
    "old etag fails": ("put_if", lambda self, key, body, etag: self.swap(key, body, etag and self.get(key).etag)),
    "fails if the record exists": (
        "put_if",
        lambda self, key, body, _: self.swap(key, body, (self.get(key) or [None])[-1]),
    ),
    "past the end": ("get_range", lambda self, *wanted: InMemory.get_range(self, *wanted) or None),
    "just those": ("get_range", lambda self, key, *_: self.get(key) and self.get(key).body),
    "each pack once": ("objects", lambda self, start: InMemory.objects(self, start)[:1000]),
    "deleted pack": ("delete", lambda self, keys: {}),
    "at the same size": ("etag_of", lambda self, body: str(len(body))),
    "large record whole": ("put_if", lambda self, key, body, etag: InMemory.put_if(self, key, body[:65535], etag)),
    "during a swap": ("put_if", lambda self, key, *swap: self.swap(key, *swap, lambda: vanish(self, key))),
    "each record once": (
        "objects",
        lambda self, start: InMemory.objects(self, start)[: 1000 if "heads" in start else None],
    ),
}


@pytest.mark.parametrize("rule", FLAWS)
def test_the_suite_names_the_rule_that_is_broken(rule):
    blobs = type("Flawed", (InMemory,), dict([FLAWS[rule]]))()
    with pytest.raises(BackendError, match=rule):
        check_blob_store(lambda: blobs)


def test_the_suite_finds_a_lock_that_holds_only_among_threads(tmp_path):
    lock = threading.Lock()

    class LockedInOneProcess(FolderBlobs):
        def put_if(self, key, body, etag):
            with lock:
                if getattr(self.get(key), "etag", None) != etag:
                    return Swap(None)
                time.sleep(0.001)
                while not (swap := super().put_if(key, body, getattr(self.get(key), "etag", None))).etag:
                    pass
                return swap

    with pytest.raises(BackendError, match="several processes' put_if"):
        check_blob_store(lambda: LockedInOneProcess(Files(str(tmp_path), readonly=False), create=True), listed=2)


def test_the_suite_refuses_a_place_in_use_and_names_what_is_lacking():
    blobs = InMemory()
    check_blob_store(lambda: blobs)
    before = dict(blobs.blobs)
    with pytest.raises(UsageError, match="not empty"):
        check_blob_store(lambda: blobs)
    assert blobs.blobs == before
    with pytest.raises(BackendError, match="lacks location, put_if"):
        check_blob_store(dict)
    with pytest.raises(UsageError, match="BlobStore"):
        pagestore.open({})


def test_a_users_errors_become_pagestores_and_a_swap_that_raises_may_have_landed(monkeypatch):
    def fail(*_):
        raise TimeoutError("no reply")

    blobs = InMemory()
    store = pagestore.open(blobs)
    run = store.run("a")
    run.save(0)
    monkeypatch.setattr(blobs, "put_if", lambda *swap: fail(blobs.swap(*swap)))
    run.save(1)
    monkeypatch.setattr(blobs, "put_if", fail)
    with pytest.raises(CommitUnknownError, match="no reply"):
        run.save(2)
    monkeypatch.setattr(blobs, "get", fail)
    with pytest.raises(BackendError, match=r"cannot read here/heads.*no reply"):
        store.run("a")
    assert pickle.loads(pickle.dumps(store)).run("a").load() == 1
