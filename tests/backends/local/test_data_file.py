"""What the data file holds, and what damage to it or to its place does."""

import fcntl
import json
import multiprocessing
import os
import shutil
import struct
import subprocess
import sys
from pathlib import Path

import lmdb
import numpy as np
import pytest

import pagestore
from pagestore import BackendError, FormatError, UsageError
from pagestore.backends.local import datafile, folder

FORK = multiprocessing.get_context("fork")
pytestmark = pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
FORMAT_1 = Path(__file__).parents[2] / "formats" / "format_1" / "local"
WRITE_NUMBER, ROOT = 144, 128  # where they lie in each of the file's first two pages


def in_another_process(location, code):
    script = f"import pagestore; store = pagestore.open({str(location)!r}); {code}"
    return subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True).stdout.strip()


def raises_in_a_child(error, action):
    def expect():
        with pytest.raises(error):
            action()

    child = FORK.Process(target=expect)
    child.start()
    child.join()
    return child.exitcode == 0


@pytest.fixture
def forty_steps(tmp_path):
    with pagestore.open(tmp_path / "s") as store:
        run, u = store.run("r"), np.random.default_rng(0).random(6000)
        for step in range(40):
            u[step] = 0
            run.save(u)
    return tmp_path / "s"


def flip(location, at, bit):
    with open(location / folder.DATA, "r+b") as file:
        os.pwrite(file.fileno(), bytes([os.pread(file.fileno(), 1, at)[0] ^ 1 << bit]), at)


def snapshots(location):
    """Where the older and the newer start."""
    data = (location / folder.DATA).read_bytes()
    page = os.sysconf("SC_PAGE_SIZE")
    return sorted((0, page), key=lambda start: struct.unpack_from("=Q", data, start + WRITE_NUMBER))


def test_no_flip_in_a_snapshots_number_hides_the_last_commit(forty_steps, tmp_path):
    noticed = 0
    for start in snapshots(forty_steps):
        for bit in [*range(9), 63]:
            copy = shutil.copytree(forty_steps, tmp_path / f"{start}-{bit}")
            flip(copy, start + WRITE_NUMBER + bit // 8, bit % 8)
            with pagestore.open(copy) as store:
                if store.verify().ok:
                    assert store.run("r").step == 39
                    continue
                noticed += 1
                for use in (store.gc, lambda: store.run("r")):
                    with pytest.raises(FormatError, match=r"hides its last commit|is damaged"):
                        use()
            with pagestore.open(copy) as store:
                if bit > 1:
                    assert store.salvage().restored == [""]
                    assert (store.run("r").step, store.verify().ok) == (39, True)
    assert noticed >= 10


def test_no_flip_in_the_top_page_kills_verify(forty_steps):
    data = (forty_steps / folder.DATA).read_bytes()
    root = struct.unpack_from("=Q", data, snapshots(forty_steps)[1] + ROOT)[0] * os.sysconf("SC_PAGE_SIZE")

    def verify_and_save():
        for at in range(10, 24):
            for bit in range(8):
                (forty_steps / folder.DATA).write_bytes(data)
                flip(forty_steps, root + at, bit)
                try:
                    with pagestore.open(forty_steps) as store:
                        if store.verify(quick=True).ok:
                            assert store.run("r").save(0).step == 40
                except FormatError:
                    continue

    child = FORK.Process(target=verify_and_save)
    child.start()
    child.join()
    assert child.exitcode == 0


def save_beside_a_secret(location):
    with pagestore.open(location) as store:
        for _ in range(20):
            count = len(json.loads(json.dumps([{"patient": n, "note": "NOT-IN-THE-STATE"} for n in range(500)])))
            store.run("r").save({"count": count, "x": np.random.default_rng().random(1000)})


def test_memory_that_is_in_no_state_stays_out_of_the_file(tmp_path):
    save_beside_a_secret(tmp_path)
    assert b"NOT-IN-THE-STATE" not in (tmp_path / folder.DATA).read_bytes()


def test_compaction_clears_what_lies_in_the_unused_parts_of_pages(forty_steps):
    secret, page = b"NOT-IN-THE-STATE", os.sysconf("SC_PAGE_SIZE")
    data = bytearray((forty_steps / folder.DATA).read_bytes())
    for end in range(3 * page, len(data) + 1, page):
        if not any(data[end - 64 : end]):  # The tail of a large value's last page.
            data[end - len(secret) : end] = secret
    (forty_steps / folder.DATA).write_bytes(data)
    assert secret in data
    with pagestore.open(forty_steps) as store:
        store.gc(compact=True)
        assert store.verify().ok
    assert secret not in (forty_steps / folder.DATA).read_bytes()


def test_a_store_that_was_moved_aside_touches_neither_place(tmp_path):
    store = pagestore.open(tmp_path / "s")
    run = store.run("old")
    run.save(1)
    os.rename(tmp_path / "s", tmp_path / "moved")
    in_another_process(tmp_path / "s", "store.run('new').save(2)")
    before = [(tmp_path / name / folder.DATA).read_bytes() for name in ("s", "moved")]
    assert raises_in_a_child(BackendError, lambda: run.save(3))
    for change in (lambda: store.gc(compact=True), store.gc, lambda: run.save(3)):
        with pytest.raises(BackendError, match="moved, deleted or replaced"):
            change()
    assert before == [(tmp_path / name / folder.DATA).read_bytes() for name in ("s", "moved")]
    store.close()


@pytest.mark.parametrize("name", ["", folder.DATA, folder.LOCK])
def test_a_save_into_what_was_deleted_is_an_error(tmp_path, name):
    with pagestore.open(tmp_path / "s") as store:
        run = store.run("r")
        run.save(1)
        (os.unlink if name else shutil.rmtree)(tmp_path / "s" / name)
        with pytest.raises(BackendError, match="moved, deleted or replaced"):
            run.save(2)


def is_locked_for_others(path, at):
    def probe():
        with open(path, "r+b") as file:
            fcntl.lockf(file, fcntl.LOCK_EX | fcntl.LOCK_NB, 1, at)

    return raises_in_a_child(OSError, probe)


@pytest.mark.skipif(sys.platform != "linux", reason="elsewhere the locks are taken again at the next use")
def test_a_process_that_reads_its_own_files_keeps_its_locks_and_leases(local_store, tmp_path):
    u = np.random.default_rng(0).random(4_000_000)
    with local_store.run("r").commit() as commit:
        commit.save(u)
        shutil.copytree(local_store.location, tmp_path / "backup")
        for at in (0, os.getpid()):
            assert is_locked_for_others(Path(local_store.location, folder.LOCK), at)
        assert in_another_process(local_store.location, "print(store.gc().deleted_pages)") == "0"
    np.testing.assert_equal(local_store.run("r").load(), u)


def test_another_container_with_the_same_process_id_is_named(forty_steps):
    holder = """if True:
        import fcntl, sys
        with open(sys.argv[1], "r+b") as file:
            fcntl.lockf(file, fcntl.LOCK_EX, 1, int(sys.argv[2]))  # as LMDB does, at its process's id
            print(flush=True)
            input()
    """
    command = [sys.executable, "-c", holder, forty_steps / folder.LOCK, str(os.getpid())]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as twin:
        twin.stdout.readline()
        with pytest.raises(BackendError, match="same process id"):
            pagestore.open(forty_steps)
        twin.communicate(b"\n")
    pagestore.open(forty_steps).close()


def test_a_new_file_is_flushed_through_the_drives_cache_where_that_takes_asking(local_store, monkeypatch):
    flushed, real = [], fcntl.fcntl
    monkeypatch.setattr(fcntl, "F_FULLFSYNC", -51, raising=False)
    monkeypatch.setattr(
        fcntl,
        "fcntl",
        lambda file, what, *rest: flushed.append(os.fstat(file).st_ino) if what == -51 else real(file, what, *rest),
    )
    local_store.gc(compact=True)
    assert flushed == [os.stat(Path(local_store.location, name)).st_ino for name in (folder.DATA, "")]


def test_a_format_1_store_is_marked_at_its_first_change_and_not_before(tmp_path):
    def mark():
        with lmdb.open(str(tmp_path / "s" / folder.DATA), **datafile.SETTINGS) as env, env.begin() as transaction:
            return transaction.get(b"format"), transaction.get(b"crun/main")

    shutil.copytree(FORMAT_1, tmp_path / "s")
    with pagestore.open(tmp_path / "s") as store:
        assert store.verify().ok
    assert mark() == (b"pagestore 1", None)
    with pagestore.open(tmp_path / "s") as store:
        store.run("new").save(1)
    assert mark() == (b"pagestore 2", b"")


@pytest.mark.parametrize("location", ["laptop:/data/x", "me@laptop:x", "laptop:", "host.example:~/x", "C:\\runs"])
def test_a_path_on_another_machine_is_refused(tmp_path, monkeypatch, location):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(UsageError, match=r"rsync.*\./"):
        pagestore.open(location)
    assert not os.listdir()
    for local in (f"./{location}", location, "2027-01-02T14:00.pages", "seed:a.pages"):
        pagestore.open(local).close()
