"""A shared folder on a real disk, as its users meet it."""

import errno
import fcntl
import mmap
import os
import pickle
import shutil
import stat
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from click.testing import CliRunner

import pagestore
from pagestore.backends import mounts
from pagestore.backends.mounts import DATA, SHARED
from pagestore.cli import main
from pagestore.errors import BackendError, CommitUnknownError, ConflictError, FormatError, NotFoundError, UsageError
from pagestore.support import backoff


def cells(seed):
    return np.random.default_rng(seed).random(10_000)


@pytest.fixture
def shared(tmp_path):
    with pagestore.open(tmp_path / "s", shared=True) as store:
        store.run("a").save(cells(0))
        yield store


def mount_as(monkeypatch, kind):
    monkeypatch.setattr(mounts, "filesystem_type", lambda folder: kind)


def everything(folder):
    return {path: path.is_file() and path.read_bytes() for path in folder.rglob("*")}


def fail_with(code):
    def fail(*arguments, **options):
        raise OSError(code, os.strerror(code))

    return fail


@pytest.mark.parametrize(
    "kind", ["nfs4", "lustre", "gpfs", "fuse", "fuse.sshfs", "virtiofs", "vboxsf", "fakeowner", "new"]
)
def test_a_filesystem_that_others_may_share_gets_a_shared_folder_and_no_locks(tmp_path, monkeypatch, kind):
    pagestore.open(tmp_path / "local").close()
    mount_as(monkeypatch, kind)
    for path, options in (("local", {}), ("local", {"shared": True}), ("new", {"shared": False})):
        with pytest.raises(BackendError, match=f"{kind}.*--shared.*single_host"):
            pagestore.open(tmp_path / path, **options)
    assert os.listdir(tmp_path) == ["local"]
    pagestore.open(tmp_path / "alone", single_host=True).close()
    pagestore.open(tmp_path / "s").close()
    assert (tmp_path / "alone" / DATA).exists() and os.listdir(tmp_path / "s") == [SHARED]


def test_a_mounted_bucket_is_only_read(shared, monkeypatch):
    mount_as(monkeypatch, "fuse.s3fs")
    with pytest.raises(BackendError, match="s3://"):
        pagestore.open(shared.location)
    assert pagestore.open(shared.location, readonly=True).runs() == ["a"]


def test_a_store_is_known_by_its_contents(shared, tmp_path):
    assert mounts.filesystem_type(str(tmp_path / "not" / "yet"))
    pagestore.open(tmp_path / "local").run("b").save(1)
    for wanted in (None, False, True):
        assert pagestore.open(shared.location, shared=wanted).runs() == ["a"]
        assert pagestore.open(tmp_path / "local", shared=wanted).runs() == ["b"]
    assert pickle.loads(pickle.dumps(shared)).runs() == ["a"]
    with pytest.raises(FormatError, match="other files"):
        pagestore.open(tmp_path, shared=True)
    with pytest.raises(NotFoundError):
        pagestore.open(tmp_path / "absent", shared=True, create=False)
    with pytest.raises(UsageError, match="memory"):
        pagestore.open("memory://", shared=True)
    shutil.copy(tmp_path / "local" / DATA, shared.location)
    with pytest.raises(FormatError, match="two stores"):
        pagestore.open(shared.location)


def test_the_command_makes_one(local_store, tmp_path):
    local_store.run("a").save(1)
    for arguments in (["copy", local_store.location, f"{tmp_path}/s", "--shared"], ["verify", f"{tmp_path}/s"]):
        assert CliRunner().invoke(main, arguments).exit_code == 0
    assert os.listdir(tmp_path / "s") == [SHARED]


def test_many_make_the_store_and_their_runs_at_once(tmp_path):
    def work(number):
        with pagestore.open(tmp_path / "s", shared=True) as store:
            store.run(str(number)).save(number)
            store.gc()

    with ThreadPoolExecutor(6) as pool:
        list(pool.map(work, range(6)))
    store = pagestore.open(tmp_path / "s")
    assert [store.run(name).load() for name in store.runs()] == list(range(6))
    assert not list(tmp_path.rglob("*.draft"))


def test_it_needs_no_locks_or_maps_and_a_small_commit_leaves_one_file(tmp_path, monkeypatch):
    for module, name in ((fcntl, "flock"), (fcntl, "lockf"), (mmap, "mmap"), (os, "link")):
        monkeypatch.setattr(module, name, fail_with(errno.ENOSYS))
    store = pagestore.open(tmp_path, shared=True)
    run, stale = store.run("a"), store.run("a")
    run.save(0)
    stale.refresh()
    before = len(everything(tmp_path))
    for step in range(40):
        run.save(step)
    assert len(everything(tmp_path)) == before + 40
    with pytest.raises(ConflictError):
        stale.save(1)
    store.gc()
    assert len(everything(tmp_path)) <= before + 5


def test_every_file_is_flushed_before_it_is_renamed(tmp_path, monkeypatch):
    flushed, rename = set(), os.rename

    def checked_rename(old, new):
        assert os.stat(old).st_ino in flushed
        rename(old, new)

    monkeypatch.setattr(os, "fsync", lambda descriptor: flushed.add(os.fstat(descriptor).st_ino))
    monkeypatch.setattr(os, "rename", checked_rename)
    pagestore.open(tmp_path / "s", shared=True).run("a").save(cells(0))
    files = [path for path in tmp_path.rglob("*") if path.is_file() and path.parent.name != "reserve"]
    assert {path.stat().st_ino for path in files} <= flushed


def test_all_is_as_open_as_the_folder_whatever_the_umask(tmp_path):
    tmp_path.chmod(0o3770)
    umask = os.umask(0o077)
    try:
        with pagestore.open(tmp_path, shared=True) as store:
            store.run("a").save(cells(0))
            store.gc()
    finally:
        os.umask(umask)
    assert {(path.is_dir(), stat.S_IMODE(path.stat().st_mode)) for path in tmp_path.rglob("*")} == {
        (True, 0o2770),
        (False, 0o660),
    }


@pytest.mark.skipif(os.getuid() != 0, reason="only root can act as several users")
def test_a_group_shares_it_and_a_stranger_reads():
    code = """if True:
        import os, tempfile, numpy.ma, pagestore
        def as_user(user, groups, work, *arguments):
            if not (child := os.fork()):
                os.setgroups(groups), os.setgid(user), os.setuid(user), os.umask(0o077)
                work(*arguments)
                os._exit(0)
            assert os.waitpid(child, 0)[1] == 0
        def write(name):
            with pagestore.open(folder, shared=True) as store:
                store.run("a").save(name)
                store.run("a").fork(name)
                store.gc(compact=True)
        def read():
            store = pagestore.open(folder, readonly=True)
            assert store.run("a").load() == "second" and store.verify().ok
            try:
                pagestore.open(folder).run("a").save(0)
            except pagestore.BackendError as error:
                print(error, flush=True)
        # The other users may not be able to read Python's own files, so a rehearsal imports all that they will need.
        with tempfile.TemporaryDirectory(dir="/tmp") as folder:
            write("first"), write("second"), read()
        with tempfile.TemporaryDirectory(dir="/tmp") as folder:
            os.chown(folder, 0, 61000), os.chmod(folder, 0o775)
            as_user(61001, [61000], write, "first"), as_user(61002, [61000], write, "second")
            as_user(61003, [], read)
    """
    assert "permission is denied" in subprocess.check_output([sys.executable, "-c", code], text=True)


def test_reading_changes_nothing_even_beside_damage(shared, tmp_path, monkeypatch):
    shared.run("b").save(cells(1))
    max((tmp_path / "s").rglob("*.pack"), key=os.path.getmtime).unlink()
    times = {path: path.stat().st_mtime_ns for path in tmp_path.rglob("*")}
    store = pagestore.open(shared.location, readonly=True)
    assert not store.verify().ok
    assert store.runs() == ["a", "b"]
    assert times == {path: path.stat().st_mtime_ns for path in tmp_path.rglob("*")}


@pytest.mark.parametrize("code", [errno.ENOSPC, errno.EDQUOT])
@pytest.mark.parametrize("call", ["fsync", "rename"])
def test_a_full_disk_is_named_and_leaves_nothing(shared, tmp_path, monkeypatch, call, code):
    run, before = shared.run("a"), everything(tmp_path)
    with monkeypatch.context() as full:
        full.setattr(os, call, fail_with(code))
        with pytest.raises(BackendError, match="full, or a quota"):
            run.save(cells(1))
    assert everything(tmp_path) == before
    run.save(cells(2))


def test_a_commit_that_cannot_be_flushed_is_not_acknowledged(shared, monkeypatch):
    rename = os.rename

    def last_that_works(old, new):
        rename(old, new)
        if new.endswith(".current"):
            monkeypatch.setattr(os, "fsync", fail_with(errno.EIO))

    monkeypatch.setattr(os, "rename", last_that_works)
    with pytest.raises(CommitUnknownError):
        shared.run("a").save(1)


@pytest.mark.parametrize("replaced", [False, True])
def test_a_store_that_was_moved_is_left_alone(shared, tmp_path, replaced):
    run = shared.run("a")
    os.rename(shared.location, tmp_path / "moved")
    if replaced:
        pagestore.open(shared.location, shared=True).run("a").save(1)
    before = everything(tmp_path)
    for change in (lambda: run.save(2), lambda: run.fork("b"), shared.gc):
        with pytest.raises(BackendError, match="moved, deleted or replaced"):
            change()
    assert everything(tmp_path) == before


def test_a_copy_without_the_empty_directories_works(shared, tmp_path):
    shared.gc()
    pagestore.open(tmp_path / "empty", shared=True)
    for path in sorted(tmp_path.rglob("*"), reverse=True):
        if path.is_dir() and not os.listdir(path):
            path.rmdir()
    for name in ("s", "empty"):
        store = pagestore.open(tmp_path / name)
        store.run("b").save(1)
        store.gc()
        assert store.run("b").load() == 1


@pytest.mark.parametrize("was_collected", [False, True])
@pytest.mark.parametrize("lost", ["directory", "*", "*.record"])
def test_a_lost_head_stops_its_run_and_gc_until_salvage_drops_it(shared, tmp_path, lost, was_collected):
    shared.run("b").save(cells(1))
    if was_collected:
        shared.gc()
    (head,) = tmp_path.rglob("run=2Fa.*.head")
    shutil.rmtree(head) if lost == "directory" else [path.unlink() for path in head.glob(lost)]
    store, packs, before = pagestore.open(shared.location), sorted(tmp_path.rglob("*.pack")), everything(tmp_path)
    with pytest.raises(FormatError, match="'run/a' is lost"):
        pagestore.open(shared.location).run("a")
    assert everything(tmp_path) == before
    with pytest.raises(FormatError, match="'run/a' is lost"):
        store.gc()
    assert sorted(tmp_path.rglob("*.pack")) == packs and not store.verify().ok
    store.salvage()
    store.gc()
    assert shared.runs() == store.runs() == ["b"]


def test_a_damaged_roster_stops_only_gc_and_new_runs_and_can_be_made_anew(shared, tmp_path):
    roster = tmp_path / "s" / SHARED / "roster"
    next(roster.glob("*.record")).write_bytes(b"noise")
    assert shared.runs() == ["a"] and shared.run("a").save(1)
    with pytest.raises(FormatError, match="delete it"):
        shared.gc()
    shutil.rmtree(roster)
    pagestore.open(shared.location).gc()
    assert b"run=2Fa" in next(roster.glob("*.record")).read_bytes()


@pytest.fixture
def caching_mount(tmp_path):
    """The folder "server", seen through a mount that keeps names and attributes for 30 seconds."""
    server, client = tmp_path / "server", tmp_path / "client"
    server.mkdir(), client.mkdir()
    command = ["bindfs", "--no-allow-other", "-o", "entry_timeout=30,attr_timeout=30", server, client]
    if not shutil.which("bindfs") or subprocess.run(command, check=False).returncode:
        pytest.skip("it needs bindfs, and the right to mount")
    yield client
    subprocess.run(["fusermount", "-u", "-z", client], check=True)


def test_an_old_handle_leaves_a_new_store_alone_on_a_caching_mount(tmp_path, caching_mount):
    store = pagestore.open(caching_mount / "s", shared=True)
    run = store.run("a")
    run.save(cells(0))
    shutil.rmtree(tmp_path / "server/s")
    pagestore.open(tmp_path / "server/s", shared=True).run("b").save(cells(1))
    before = everything(tmp_path / "server")
    for change in (lambda: run.save(2), lambda: run.fork("c"), store.gc):
        with pytest.raises(BackendError, match="moved, deleted or replaced"):
            change()
    assert everything(tmp_path / "server") == before


def test_a_handle_soon_notices_that_a_backup_has_replaced_its_store(shared, tmp_path, monkeypatch):
    shutil.copytree(shared.location, tmp_path / "backup")
    run, pauses = shared.run("a"), []
    run.save(1)
    shutil.rmtree(shared.location)
    os.rename(tmp_path / "backup", shared.location)
    monkeypatch.setattr(backoff, "sleep", pauses.append)
    for change in (lambda: run.save(2), lambda: run.save(3), shared.gc):
        with pytest.raises(BackendError, match="moved, deleted or replaced"):
            change()
    assert sum(pauses) < 5
    store = pagestore.open(shared.location)
    assert np.array_equal(store.run("a").load(), cells(0)) and store.verify().ok


def test_a_copy_over_an_earlier_copy_is_refused(shared, tmp_path):
    shutil.copytree(shared.location, tmp_path / "copy")
    shared.run("a").save(1)
    shutil.copytree(shared.location, tmp_path / "copy", dirs_exist_ok=True)
    with pytest.raises(FormatError, match=r"has 2 \.current files"):
        pagestore.open(tmp_path / "copy").run("a")


def test_what_other_programs_leave_does_not_stop_gc(shared, tmp_path):
    for path in list((tmp_path / "s").rglob("*")):
        path.with_name(f"._{path.name}").write_bytes(b"attributes")
    (door,) = (path for path in (tmp_path / "s" / SHARED / "doors").iterdir() if path.is_dir())
    (door / "@eaDir").mkdir()
    (door / "@eaDir" / "thumbnail").touch()
    shared.run("a").save(1)
    shared.run("a").prune(keep_last=1)
    store = pagestore.open(shared.location)
    assert store.gc().deleted_pages and store.verify().ok and store.usage().disk_bytes
    assert store.runs() == ["a"]


def test_a_running_job_keeps_to_the_permissions_that_the_owner_sets_later(tmp_path):
    tmp_path.chmod(0o700)
    store = pagestore.open(tmp_path, shared=True)
    store.run("a").save(cells(0))
    subprocess.run(["chmod", "-R", "g+rwX", tmp_path], check=True)
    store.run("a").save(cells(1))
    store.run("a").fork("b")
    store.gc()
    assert all(path.stat().st_mode & 0o060 == 0o060 for path in tmp_path.rglob("*"))


def test_a_read_only_filesystem_is_named(shared, monkeypatch):
    run = shared.run("a")
    monkeypatch.setattr(os, "open", fail_with(errno.EROFS))
    with pytest.raises(BackendError, match=r"mounted read-only\. To read it, pass readonly=True$"):
        run.save(1)


def test_a_save_does_not_rely_on_garbage_that_verify_found_gone(shared, tmp_path):
    (pack,) = tmp_path.rglob("*.pack")
    run = shared.run("a")
    run.save(cells(1))
    run.prune(keep_last=1)
    pack.unlink()
    store = pagestore.open(shared.location)
    assert store.verify().ok
    store.run("a").save(cells(0))
    assert np.array_equal(pagestore.open(shared.location).run("a").load(), cells(0))


def test_a_load_from_a_lost_pack_raises_and_does_not_try_for_ever(tmp_path, monkeypatch):
    with pagestore.open(tmp_path / "s", shared=True) as store:
        store.run("r").save(cells(0))
    for pack in (tmp_path / "s" / SHARED / "packs").iterdir():
        pack.unlink()
    rename, swaps_left = os.rename, [None] * 50
    monkeypatch.setattr(os, "rename", lambda *names, **options: swaps_left.pop() or rename(*names, **options))
    with pagestore.open(tmp_path / "s") as store, pytest.raises(pagestore.MissingPageError):
        store.run("r").load()
