import multiprocessing
import signal
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from pagestore import UsageError
from pagestore.engines import CheckpointPolicy
from pagestore.engines import policy as policy_module

SIGNALS = signal.SIGTERM, signal.SIGUSR1, signal.SIGINT


def saves(policy, steps):
    due = []
    for step in steps:
        if policy.due(step):
            policy.saved(step)
            due.append(step)
    return due


@pytest.mark.parametrize(
    ("steps", "expected"), [(range(1, 25), [10, 20]), (range(18, 31), [20, 30]), (range(7, 36, 7), [14, 21, 35])]
)
def test_every_steps_falls_on_multiples_or_just_past_them(steps, expected):
    assert saves(CheckpointPolicy(every_steps=10), steps) == expected


def test_seconds_count_from_the_last_save(monkeypatch):
    now = 0
    monkeypatch.setattr(policy_module, "monotonic", lambda: now)
    policy, due = CheckpointPolicy(every_seconds=10), []
    for step in range(1, 8):
        now += 4
        due += saves(policy, [step])
    assert due == [3, 6]


@pytest.mark.parametrize(
    "options",
    [{"every_steps": bad} for bad in (0, -1, 1.5, True, "5")] + [{"every_seconds": bad} for bad in (0, float("nan"))],
)
def test_bad_intervals_are_refused(options):
    with pytest.raises(UsageError, match="positive"):
        CheckpointPolicy(**options)


def test_a_signal_after_due_still_gets_its_save():
    with CheckpointPolicy() as policy:
        assert not policy.due(1)
        signal.raise_signal(signal.SIGTERM)
        assert not policy.stopping
        assert policy.due(2)
        assert policy.stopping
    with pytest.raises(SystemExit, match="143"):
        policy.raise_if_stopped()


def test_a_saved_step_is_not_due_again():
    with CheckpointPolicy() as policy:
        policy.saved(3)
        signal.raise_signal(signal.SIGTERM)
        assert not policy.due(3)
        assert policy.stopping


def test_handlers_are_put_back_after_an_error_and_the_policy_can_be_used_again():
    before, policy = list(map(signal.getsignal, SIGNALS)), CheckpointPolicy()
    with pytest.raises(UsageError, match="already in use"), policy:
        signal.raise_signal(signal.SIGTERM)
        policy.__enter__()
    assert list(map(signal.getsignal, SIGNALS)) == before
    with policy:
        assert not policy.due(1)


def test_another_thread_counts_steps():
    def loop():
        with CheckpointPolicy(every_steps=2) as policy:
            return saves(policy, range(1, 5))

    with ThreadPoolExecutor(1) as pool:
        assert pool.submit(loop).result() == [2, 4]


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_child_forked_inside_the_loop_can_be_terminated():
    processes = multiprocessing.get_context("fork")
    started = processes.Event()

    def wait():
        started.set()
        for _ in range(300):
            time.sleep(0.1)

    with CheckpointPolicy():
        child = processes.Process(target=wait)
        child.start()
        started.wait(30)
        child.terminate()
        child.join()
    assert child.exitcode == -signal.SIGTERM
