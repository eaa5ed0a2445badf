"""Real kills and signals, in other processes."""

import json
import signal
import subprocess
import sys

import pytest

import pagestore
from pagestore.engines import Choice, find_divergence
from tests.engines import shop

UNBROKEN = pagestore.state_hash(shop.driver().live(20))


class Program:
    def __init__(self, location, log):
        self.location, self.log = location, log
        log.touch()

    def __call__(self, mode, signals):
        command = [sys.executable, shop.__file__, self.location, mode, json.dumps(signals), str(self.log)]
        return subprocess.run(command, capture_output=True, timeout=120).returncode

    def logged(self, kind):
        return [line[1:] for line in map(json.loads, self.log.read_text().splitlines()) if line[0] == kind]

    def checkpoints(self, name="shop"):
        with pagestore.open(self.location) as store:
            return {cp.step: cp.state_hash for cp in store.run(name).checkpoints()}


@pytest.fixture
def program(request, new_location, tmp_path):
    return Program(new_location(getattr(request, "param", "lmdb")), tmp_path / "log")


@pytest.mark.parametrize("program", ["lmdb", "moto"], indirect=True)
def test_kills_lose_no_step_and_call_no_source_twice(program):
    assert program("record", {9: ["SIGKILL"]}) == -signal.SIGKILL
    assert list(program.checkpoints()) == [0, 5]
    assert program("record", {"sent 13": ["SIGKILL"]}) == -signal.SIGKILL
    assert program("record", {}) == 0
    assert program.checkpoints()[20] == UNBROKEN
    assert program.logged("call") == [[day] for day in range(1, 21) if day % 3]
    sent = program.logged("sent")
    assert [step for step, _ in sent] == [2, 5, 8, 10, 11, 13, 13, 16, 19]
    assert len({delivery_id for _, delivery_id in sent}) == 8


def test_signals_save_at_the_end_of_the_step(program):
    assert program("record", {3: ["SIGUSR1"], 7: ["SIGTERM"]}) == 128 + signal.SIGTERM
    assert program("record", {9: ["SIGINT"]}) == -signal.SIGINT
    assert program("record", {13: ["SIGINT", "SIGINT"]}) == -signal.SIGINT
    assert program.logged("end") == []
    assert program("record", {}) == 0
    assert list(program.checkpoints()) == [0, 3, 5, 7, 9, 10, 15, 20]
    assert program.checkpoints()[20] == UNBROKEN


def test_a_plain_loop_stops_and_resumes(program):
    assert program("loop", {2: ["SIGUSR1"], 7: ["SIGTERM"]}) == 0
    assert program("loop", {13: ["SIGKILL"]}) == -signal.SIGKILL
    assert program("loop", {}) == 0
    state = shop.init()
    for _ in range(20):
        shop.plain_step(state)
    assert list(program.checkpoints()) == [0, 2, 5, 7, 10, 15, 20]
    assert program.checkpoints()[20] == pagestore.state_hash(state)


def test_a_killed_scenario_goes_on(program):
    with pagestore.open(program.location) as store:
        shop.driver().record(store.run("shop"), 20)
    assert program("scenario", {14: ["SIGKILL"]}) == -signal.SIGKILL
    assert program("scenario", {}) == 0
    assert program.logged("call") == []
    with pagestore.open(program.location) as store:
        unbroken = shop.driver().scenario(store.run("shop"), "unbroken", [Choice("price", 0.5, step=7)])
        assert store.run("cheap").checkpoint(20).state_hash == unbroken.checkpoint(20).state_hash != UNBROKEN
        assert find_divergence(store.run("cheap"), unbroken) is None
