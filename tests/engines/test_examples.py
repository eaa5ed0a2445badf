import runpy
import subprocess
import sys
from pathlib import Path

import pandas as pd
import pytest

import pagestore
from pagestore.engines import DivergenceError, Driver, find_divergence, recorded_inputs, table

EXAMPLES = Path(__file__).parents[2] / "docs" / "examples"


def output(folder, name, *arguments):
    command = [sys.executable, EXAMPLES / name, *arguments]
    return subprocess.run(command, cwd=folder, stdout=subprocess.PIPE, text=True, check=True, timeout=120).stdout


def test_trading(tmp_path):
    first, again = output(tmp_path, "trading.py"), output(tmp_path, "trading.py")
    assert again.splitlines() == [line for line in first.splitlines() if not line.startswith("order")]
    recorded, replayed, scenario = (line.partition(": ")[2] for line in again.splitlines()[:3])
    assert recorded == replayed != scenario
    assert "diverged at step 3" in again


def test_sweep(tmp_path):
    assert output(tmp_path, "sweep.py") == output(tmp_path, "sweep.py")
    with pagestore.open(tmp_path / "epidemic.pages", readonly=True) as store:
        frame = pd.DataFrame(table(map(store.run, store.runs()), {"ill": ("people", "ill")}, start=50))
    assert frame["ill"].nunique() > 2
    assert frame[frame.contact == 0.05].ill.max() < frame[frame.contact == 0.3].ill.min()


def test_simpy_recovers_after_a_kill_and_branches(tmp_path):
    pytest.importorskip("simpy")
    killed = f"""
import os, runpy, pagestore
bank = runpy.run_path({str(EXAMPLES / "simpy_bank.py")!r})
run = pagestore.open("bank.pages").run("bank")
bank["driver"].record(run, until=lambda bank: bank.env.now == 7 * 60 and os.kill(os.getpid(), 9))
"""
    assert subprocess.run([sys.executable, "-c", killed], cwd=tmp_path, timeout=120).returncode == -9
    with pagestore.open(tmp_path / "bank.pages") as store:
        before = list(recorded_inputs(store.run("bank")))
    assert len(before) == 6
    assert "rush:" in output(tmp_path, "simpy_bank.py", "12")
    example = runpy.run_path(str(EXAMPLES / "simpy_bank.py"))
    with pagestore.open(tmp_path / "bank.pages") as store:
        run, rush = store.run("bank"), store.run("rush")
        assert list(recorded_inputs(run))[:6] == before
        for each in run, rush:
            unbroken = example["observe"](example["driver"].replay(each))
            assert pagestore.state_hash(unbroken) == each.checkpoint(12).state_hash
        assert find_divergence(run, rush).step == 3
        assert rush.outbox.pending()

        def reseeded(bank, context):
            bank.random.seed(2)
            return example["one_hour"](bank, context)

        with pytest.raises(DivergenceError):
            Driver(example["Bank"], reseeded, observe=example["observe"]).replay(run)
