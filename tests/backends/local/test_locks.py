"""Processes that come, go and are killed. These matter most where LMDB's locks are semaphores, as on macOS."""

import multiprocessing
import os
import signal

import pytest

import pagestore
from pagestore.backends.local import locks
from pagestore.store import backend_of

FORK = multiprocessing.get_context("fork")
pytestmark = pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")


@pytest.fixture(autouse=True, params=[True, False], ids=["locks by descriptor", "POSIX locks"])
def kind_of_locks(request, monkeypatch):
    monkeypatch.setattr(locks, "_LOCKS_BY_DESCRIPTOR", locks._LOCKS_BY_DESCRIPTOR and request.param)


def exit_codes(*jobs):
    def bounded(job):
        signal.alarm(60)
        job()

    children = [FORK.Process(target=bounded, args=(job,)) for job in jobs]
    for child in children:
        child.start()
    for child in children:
        child.join()
    return [child.exitcode for child in children]


def test_a_writer_that_is_killed_in_mid_write_holds_up_nobody(local_store):
    def die_writing():
        with backend_of(local_store)._database.write():
            os.kill(os.getpid(), signal.SIGKILL)

    local_store.run("r").save(0)
    for _ in range(2):
        assert exit_codes(die_writing) == [-signal.SIGKILL]
        assert exit_codes(lambda: local_store.run("r").save(1)) == [0]
    assert local_store.run("r").save(2).step == 3


def test_processes_that_keep_opening_and_closing_a_new_store(tmp_path):
    def come_and_go():
        for step in range(60):
            with pagestore.open(tmp_path) as store:
                assert store.run(str(os.getpid())).save(step).step == step

    assert exit_codes(*[come_and_go] * 4) == [0] * 4
    with pagestore.open(tmp_path) as store:
        assert [store.run(name).load() for name in store.runs()] == [59] * 4
        assert store.verify().ok
