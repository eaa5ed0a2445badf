"""Mesa's own example models, resumed in a fresh process."""

import pickle
import subprocess
import sys
from pathlib import Path

import pytest

import pagestore

pytest.importorskip("mesa")

from pagestore.engines.mesa import attach, load, reseed, save
from pagestore.pages.page import checked_id
from pagestore.trees import writer
from tools.bench.mesa import MODELS, advance, build, outcome

ROOT = Path(__file__).parents[2]
SIDES = dict.fromkeys(MODELS, 50) | {"VirusOnNetwork": 16}  # Newer Mesa is slow to lay a network out.

RESUME = """
import pickle, sys
import pagestore
from pagestore.pages.page import checked_id
from pagestore.trees import writer
from pagestore.engines.mesa import load
from tools.bench.mesa import MODELS, advance, outcome

outcomes = {}
with pagestore.open(sys.argv[1]) as store:
    for name in MODELS:
        model = load(store.run(name), allow_pickle=True)
        for _ in range(3):
            advance(model)
        outcomes[name] = outcome(model)
sys.stdout.buffer.write(pickle.dumps(outcomes))
"""


def python(*arguments):
    done = subprocess.run([sys.executable, *map(str, arguments)], cwd=ROOT, capture_output=True, check=False)
    assert done.returncode == 0, done.stderr.decode()
    return done.stdout


@pytest.fixture(scope="module")
def outcomes(tmp_path_factory):
    location, uninterrupted = tmp_path_factory.mktemp("mesa") / "store", {}
    with pagestore.open(location) as store:
        for name, side in SIDES.items():
            model = attach(store.run(name), build(name, side), every_steps=4, allow_pickle=True)
            for _ in range(7):
                advance(model)
            assert store.run(name).step == 4
            uninterrupted[name] = outcome(model)
    return uninterrupted, pickle.loads(python("-c", RESUME, location))


@pytest.mark.parametrize("name", MODELS)
def test_a_fresh_process_goes_on_as_if_never_stopped(outcomes, name):
    uninterrupted, resumed = (each[name] for each in outcomes)
    assert uninterrupted["steps"] == 7
    assert [part for part in uninterrupted if resumed[part] != uninterrupted[part]] == []


def test_the_comparison_covers_events_and_layers(outcomes):
    assert len(outcomes[1]["WolfSheep"]["events"]) > 500
    assert {True, False} == {empty for row in outcomes[1]["Schelling"]["layers"]["empty"] for empty in row}


@pytest.mark.parametrize("name", MODELS)
def test_saving_and_loading_at_every_step_changes_nothing(name):
    with pagestore.open("memory://") as store:
        run, untouched, model = store.run("r"), build(name, 10), build(name, 10)
        for _ in range(5):
            advance(untouched)
            advance(model)
            save(run, model)
            model = load(run, allow_pickle=True)
        assert outcome(model) == outcome(untouched)


def test_forks_follow_their_seeds(local_store):
    run, model = local_store.run("base"), build("WolfSheep", 10)
    save(run, model)

    def future(name, seed):
        branch = load(run.fork(name), allow_pickle=True)
        generators = branch.random, branch.rng
        reseed(branch, seed)
        assert branch.grid.random is branch.agents.random is branch.grid[0, 0].random is generators[0]
        assert branch.rng is generators[1]
        for _ in range(3):
            advance(branch)
        return outcome(branch)["agents"], branch.rng.random(), branch.rng.spawn(1)[0].random()

    first, again, other = future("a", 5), future("b", 5), future("c", 6)
    assert first == again
    assert all(ours != theirs for ours, theirs in zip(first, other, strict=True))


def test_a_save_does_not_encode_or_read_the_records_of_earlier_steps(local_store, monkeypatch):
    model, run, hashed = build("Schelling", 30), local_store.run("r"), []
    monkeypatch.setattr(writer, "checked_id", lambda page: hashed.append(len(page.body)) or checked_id(page))
    totals = []
    for _ in range(40):
        advance(model)
        hashed.clear()
        save(run, model)
        totals.append(sum(hashed))
    assert totals[-1] < totals[1] * 1.1


def test_the_documented_example_resumes(tmp_path):
    script = ROOT / "docs/examples/mesa_schelling.py"
    first, second = (python(script, tmp_path / "store", steps).decode().splitlines() for steps in (7, 9))
    assert (first[0], second[0]) == ("base starts at step 0", "base starts at step 7")
    assert second[1].startswith(first[1].removesuffix("]") + ", ")
