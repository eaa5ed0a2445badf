"""The checked-in stores of format 2 open whole and go on, and the same states still have the same hashes."""

import json
import random
import subprocess
import sys

import numpy as np
import pytest

import pagestore
from pagestore.engines.mpi import Group
from tests.formats import format_2_history as history
from tests.formats.format_2_history import FOLDER
from tests.formats.reader import layouts
from tests.formats.reader.runs import Run
from tools.stress.simulated_ranks import on_ranks

HASHES = json.loads((FOLDER / "hashes.json").read_text())


@pytest.fixture(params=["local", "s3", "shared"])
def stored(request, open_copy):
    return open_copy(FOLDER / request.param, trust=history.TRUST)


def test_every_checkpoint_loads_with_its_hash(stored):
    assert stored.verify().ok
    assert history.hashes(stored) == HASHES
    for name in stored.runs():
        for checkpoint in stored.run(name).checkpoints():
            assert pagestore.state_hash(checkpoint.load()) == checkpoint.state_hash


def test_the_packed_run_comes_back(open_copy):
    store = open_copy(FOLDER / "main.pack")
    run = store.run("main", environment=history.ENVIRONMENT)
    assert history.hashes(store) == {"main": HASHES["main"]} and store.verify().ok
    assert [entry.event["event"] for entry in run.journal()] == list(range(1, history.STEPS + 1))
    assert (run.params, run.decisions["1-7"]) == ({"dt": 0.5}, {"n": 7})
    assert [effect.effect for effect in run.outbox.pending()] == ["pending"]


def test_every_kind_of_run_goes_on(stored, monkeypatch):
    monkeypatch.setattr(history.Settings, "launches", 0)
    expected = random.Random(1)
    stream, drawn = [expected.random() for _ in range(8)], history.draw(stored.run("second"), 6, save_every=3)
    assert drawn[:5] == stream[2:7]
    assert drawn[5] != stream[7] == stored.run("left").load(1)[0]  # That run has claimed the rest of the stream.
    assert history.Settings.launches == 8
    assert history.DRIVER.record(stored.run("driven fork"), 9) == 17
    history.DRIVER.replay(stored.run("driven"))
    assert stored.undo("deleted").load() == "gone"
    assert stored.undo("changed é").step == 3
    assert stored.run("changed é").checkpoint(2).corrected.load() == {"step": 2}

    def job(comm):
        state, step = Group(stored.run("group"), comm).resume(lambda: history.rank_state(comm, 0))
        return step, state["own"], state["u"].array

    steps, own, blocks = zip(*on_ranks(2, job), strict=True)
    assert (steps, own) == ((1, 1), ([0, 1], [1, 1])) and np.array_equal(np.vstack(blocks), history.GRID + 1)
    for name, state in {"fields": history.fields(5), "crowd": history.crowd(2)}.items():
        stored.run(name).save(state)
        stored.run(name).prune(keep_last=2)
    stored.gc(compact=True)
    assert stored.verify().ok
    assert pagestore.state_hash(stored.run("fields").load(4)) == HASHES["fields"]["4"]


def test_what_is_written_today_has_the_same_hashes_and_fields(tmp_path):
    """If this fails, the format has changed."""
    subprocess.run([sys.executable, "-m", history.__name__, tmp_path, "local"], cwd=FOLDER.parents[2], check=True)
    assert json.loads((tmp_path / "hashes.json").read_text()) == HASHES
    _, heads = layouts.local(tmp_path / "local")
    assert heads.keys() == layouts.local(FOLDER / "local")[1].keys()
    assert Run(heads["run/main"]).roots() == set(heads["run/main"].roots)
