"""Ctrl-C, finalisers and forks, which come at any moment and in any lock."""

import faulthandler
import gc
import itertools
import os
import signal
import sys
import threading

import numpy as np
import pytest

import pagestore
from pagestore.backends.local import opening
from pagestore.backends.local.gate import Gate
from pagestore.store import backend_of, open_store_of


def ends(function):
    thread = threading.Thread(target=function, daemon=True)
    thread.start()
    thread.join(30)
    return not thread.is_alive()


def interrupt_at(moment):
    """Python handles a signal as a function starts or a built-in one returns. The list shows if one was raised."""
    moments, fired = itertools.count(), []

    def profile(frame, event, argument):
        if event in ("call", "c_return") and frame.f_globals["__name__"].startswith("pagestore"):
            resumes = event == "call" and frame.f_lineno != frame.f_code.co_firstlineno
            if not resumes and next(moments) == moment:
                fired.append(moment)
                raise KeyboardInterrupt

    sys.setprofile(profile)
    return fired


@pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")
def test_ctrl_c_at_any_point_of_a_save_leaves_a_handle_that_works(tmp_path):
    store = pagestore.open(tmp_path / "s")
    run, other, u = store.run("a"), store.run("b"), np.zeros(10_000)
    run.save(u)
    landed = set()
    for moment in itertools.count():
        step, before = run.step, u.copy()
        u[moment] += 1
        try:
            fired = interrupt_at(moment)
            run.save(u)
            if not fired:
                break
        except KeyboardInterrupt:
            other.append(moment)  # The traceback is still alive, with whatever it was holding.
        finally:
            sys.setprofile(None)
        assert run.step == store.run("a").step
        landed.add(run.step > step)
        assert np.array_equal(run.load(), u if run.step > step else before)
        assert run.save(u).state_hash == pagestore.state_hash(u)
    assert moment > 100
    assert landed == {False, True}
    assert store.verify().ok
    assert ends(store.close)


def test_a_visitor_that_never_left_blocks_neither_its_own_thread_nor_others_once_dropped():
    gate, visitor = Gate(), threading.Event()
    gate.enter(visitor)
    gate.shut()
    gate.open()
    closer = threading.Thread(target=gate.shut, daemon=True)
    closer.start()
    closer.join(0.05)
    assert closer.is_alive()
    del visitor
    assert ends(closer.join)


def test_a_handle_that_is_finalised_during_a_fork_or_an_open_is_closed_later(tmp_path):
    stores = [pagestore.open(tmp_path / "s")]
    database = backend_of(stores[0])._database

    def drop_inside_the_locks():
        opening._before_fork()
        stores.clear()
        gc.collect()
        opening._after_fork_in_parent()

    assert ends(drop_inside_the_locks)
    with pagestore.open(tmp_path / "s") as again:
        assert again.run("a").save(1).load() == 1
    assert database.handles == 0


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_a_child_can_use_a_handle_that_another_thread_was_using_at_the_fork(local_store):
    run, inside, forked = local_store.run("a"), threading.Event(), threading.Event()

    def hold():
        with run.commit(), open_store_of(local_store).cache._lock:
            inside.set()
            forked.wait(30)

    thread = threading.Thread(target=hold)
    thread.start()
    assert inside.wait(30)
    if (child := os.fork()) == 0:
        try:
            signal.signal(signal.SIGALRM, signal.SIG_DFL)
            signal.alarm(30)
            run.save("from the child")
        finally:
            os._exit(0)
    forked.set()
    thread.join()
    os.waitpid(child, 0)
    assert local_store.run("a").load() == "from the child"


@pytest.mark.parametrize("interrupted", ["load", "save", "gc"])
def test_a_signal_handler_that_saves_at_any_point_saves_or_is_told_why_not(tmp_path, interrupted):
    store = pagestore.open(tmp_path / "s")
    run, notice, u = store.run("main"), store.run("notice"), np.arange(300_000.0)
    run.save(u)
    outcomes = []

    def handler(number, frame):
        try:
            outcomes.append(notice.save(u + len(outcomes)).step)
        except pagestore.UsageError as error:
            assert "signal handler" in str(error)
            outcomes.append(None)

    def signal_at(moment):
        moments = itertools.count()

        def profile(frame, event, argument):
            is_ours = event in ("call", "c_return") and frame.f_globals.get("__name__", "").startswith("pagestore")
            if is_ours and next(moments) == moment:
                signal.raise_signal(signal.SIGUSR1)

        sys.setprofile(profile)

    action = {"load": run.load, "save": lambda: run.save(u), "gc": store.gc}[interrupted]
    before = signal.signal(signal.SIGUSR1, handler)
    faulthandler.dump_traceback_later(100, exit=True, file=sys.__stderr__)
    try:
        for moment in range(0, 100_000, 7):
            signal_at(moment)
            action()
            sys.setprofile(None)
            if len(outcomes) <= moment // 7 or len(outcomes) == 150:
                break
    finally:
        sys.setprofile(None)
        faulthandler.cancel_dump_traceback_later()
        signal.signal(signal.SIGUSR1, before)
    assert len(outcomes) > 20
    reads_take_a_lock = (tmp_path / "s" / "read.turn").exists()
    assert reads_take_a_lock or (None in outcomes) == (interrupted != "load")
    for number, step in enumerate(outcomes):
        assert step is None or notice.load(step)[0] == number
    assert store.verify().ok
    store.close()
