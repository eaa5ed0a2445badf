"""The verbs that edit, share and mend."""

import json
import subprocess
import sys

import numpy as np
import pytest
from click.testing import CliRunner

import pagestore
from pagestore.cli import main
from tests.damage import delete_page


@pytest.fixture(autouse=True)
def in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def cli(*arguments, status=0):
    result = CliRunner().invoke(main, arguments, catch_exceptions=False)
    assert result.exit_code == status, result.output
    return json.loads(result.stdout) if "--json" in arguments else result.output


def test_a_state_is_written_corrected_shared_and_copied(durable_location, tmp_path):
    (tmp_path / "start.toml").write_text('u = { "$array" = [1.5, 2] }\n[params]\ndt = 0.1\n')
    (tmp_path / "fix.json").write_text('{"params": {"dt": 0.05}}')
    first = cli("import", durable_location, "a", "start.toml", "--step", "7", "--json")
    assert "0.1 -> 0.05" in cli("edit", durable_location, "a", "fix.json", "--dry-run")
    second = cli("edit", durable_location, "a", "fix.json", "-m", "finer", "--json")["checkpoint"]
    assert second["step"] == 7
    cli("export", durable_location, "a@7", "again.json")
    assert cli("import", "other", "b", "again.json", "--json")["state_hash"] == second["state_hash"]
    cli("export", durable_location, "a", "u.npy", "--path", "u")
    assert np.load("u.npy").tolist() == [1.5, 2]
    assert "1 checkpoint," in cli("pack", durable_location, "a", "a.pack")
    assert "1 checkpoint," in cli("pack", durable_location, "a@7", "one.pack")
    assert "--as" in cli("unpack", durable_location, "one.pack", status=1)
    cli("unpack", durable_location, "one.pack", "--as", "c")
    assert cli("copy", durable_location, "copy", "--run", "a", "--json")["runs"] == ["a"]
    assert "Copied 1 run" in cli("copy", durable_location, "copy")
    assert "no damage" in cli("verify", durable_location)
    with pagestore.open("copy") as store:
        assert (store.run("a").checkpoint().id, store.run("c").checkpoint().corrected.id) == (second["id"], first["id"])


@pytest.mark.parametrize(
    ("arguments", "status", "message"),
    [
        ("import new a broken.json", 1, "line 1"),
        ("import new a absent.json", 2, "no file"),
        ("import new a state.yaml", 2, "must end in"),
        ("import new a fine.json --time nan", 2, "finite"),
        ("import new a fine.json --module no_such_module", 2, "cannot import"),
        ("import s a fine.json", 1, "already exists"),
        ("unpack new fine.json", 1, "not a packed file"),
        ("unpack new s", 2, "is a folder"),
        ("copy s new --run b", 2, "no run 'b'"),
        ("copy absent new", 2, "absent"),
        ("export s a fine.json", 2, "--overwrite"),
        ("export s a new/out.json", 2, "no folder"),
        ("export s a@5 out.json", 2, "no checkpoint"),
        ("edit new a fine.json", 2, "new"),
        ("verify new", 2, "new"),
        ("verify s --repair-from new", 2, "new"),
        ("salvage new --yes", 2, "new"),
    ],
)
def test_a_mistake_gets_one_line_and_creates_nothing(tmp_path, arguments, status, message):
    (tmp_path / "fine.json").write_text("{}")
    (tmp_path / "broken.json").write_text("{")
    cli("import", "s", "a", "fine.json")
    (line,) = cli(*arguments.split(), status=status).splitlines()
    assert message in line
    assert sorted(file.name for file in tmp_path.iterdir()) == ["broken.json", "fine.json", "s"]


ENGINE = """
import collections, dataclasses, enum, pagestore

Agent = dataclasses.make_dataclass("Agent", ["at", "mood"], slots=True)
Agent.__module__ = __name__
Point = collections.namedtuple("Point", "x y")
Mood, Can = enum.Enum("Mood", "CALM CROSS"), enum.Flag("Can", "READ WRITE")

class Clock:
    def __init__(self, ticks):
        self.ticks = ticks

pagestore.register(Clock, lambda clock: clock.ticks, Clock)

def state(mood):
    agents = [Agent(Point(x, 1), Mood.CALM) for x in range(3000)]
    agents[2].mood = mood
    return {"agents": agents, "boss": agents[1], "can": Can.READ, "by": {Mood.CALM: 1}, "clock": Clock(5)}
"""


def test_a_state_of_the_engines_own_types_is_edited_without_its_code(tmp_path):
    def python(*arguments):
        return subprocess.run([sys.executable, *arguments], check=True, stdout=subprocess.PIPE, text=True).stdout

    (tmp_path / "engine.py").write_text(ENGINE)
    (tmp_path / "fix.toml").write_text('agents.2.mood = { "$enum" = "engine:Mood", value = "CROSS" }')
    before, after = python(
        "-c",
        "from engine import *; print(pagestore.open('s').run('a').save(state(Mood.CALM)).state_hash);"
        "print(pagestore.state_hash(state(Mood.CROSS)))",
    ).split()
    save_flags = "from engine import *; print(pagestore.open('s').run('flags').save(Can.READ | Can.WRITE).state_hash)"
    flags = python("-c", save_flags).strip()
    python("-m", "pagestore", "export", "s", "flags", "flags.json", "--module", "engine")
    (tmp_path / "engine.py").unlink()
    assert flags in python("-m", "pagestore", "import", "s", "c", "flags.json", "--json")
    python("-m", "pagestore", "export", "s", "a", "state.toml")
    assert before in python("-m", "pagestore", "import", "s", "b", "state.toml", "--json")
    assert after in python("-m", "pagestore", "edit", "s", "a", "fix.toml", "--json")


@pytest.fixture
def lost_page():
    with pagestore.open("s") as store:
        run = store.run("a\\[red]")
        for state in ["bad"] * 5 + ["sound", "bad"]:
            run.save(state)
        store.pack(run.name, "backup.pack")
        delete_page(store, run.checkpoint().state_hash)
        return run.checkpoint().state_hash


def test_verify_names_the_damage_and_repairs_it(lost_page):
    said = cli("verify", "s", "--quick", status=1)
    assert f"{lost_page} is missing" in said and "steps 0 to 4, 6" in said
    assert len(cli("verify", "s", "--json", status=1)["faults"][0]["checkpoints"]) == 6
    assert "Repaired 1 page" in cli("verify", "s", "--repair-from", "backup.pack")
    assert cli("verify", "s", "--json")["ok"]


def test_salvage_says_what_goes_and_waits_to_be_told(lost_page):
    assert "ends at step 5" in cli("salvage", "s", "--dry-run")
    assert "--yes" in cli("salvage", "s", status=2)
    cli("verify", "s", status=1)
    report = cli("salvage", "s", "--yes", "--json")
    assert (report["losses"][0]["damaged"], report["after"]["ok"]) == ([0, 1, 2, 3, 4, 6], True)
    assert "No run or tag needs" in cli("salvage", "s")
