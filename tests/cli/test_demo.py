import os
import shlex
import subprocess
import sys

import pytest

import pagestore

# As pip writes it into an environment.
SCRIPT = f"#!{sys.executable}\nfrom pagestore.cli import main\nmain()\n"


def test_the_demo_runs_and_resumes(no_store):
    first = no_store.json("demo", "--size", "64", "--steps", "4")
    assert (first["resumed"], first["last_step"], first["verified"]) == (False, 4, True)
    assert 0 < first["costs"]["pagestore"]["stored_bytes"] < first["costs"]["pickle + zstd"]["stored_bytes"]
    assert "Resumed a wildfire at step 4: 64 x 64" in no_store("demo", "--steps", "2").stdout
    assert no_store.steps("demo") == list(range(7))


def test_the_demo_leaves_the_undo_of_other_runs(no_store):
    no_store("demo", "--size", "64", "--steps", "2")
    no_store("fork", "demo", "mine")
    no_store("delete", "mine", "--yes")
    no_store("demo", "--steps", "2")
    no_store("undo", "mine")
    assert no_store.steps("mine") == [0, 1, 2]


def test_the_demo_leaves_a_users_run_of_its_name_alone(local):
    with pagestore.open(local.location) as store:
        store.run("demo").save("mine")
    assert "other parameters" in local("demo", status=1).stderr
    assert local.steps("demo") == [0]


@pytest.mark.parametrize(
    ("command", "is_on_the_path"),
    [("env/pagestore", False), ("pagestore", True), (f"{shlex.quote(sys.executable)} -m pagestore", False)],
    ids=["environment not active", "on the path", "as a module"],
)
def test_the_commands_that_the_demo_suggests_work_as_printed(tmp_path, command, is_on_the_path):
    def shell(line):
        environment = os.environ | {"PATH": str(script.parent if is_on_the_path else tmp_path)}
        return subprocess.check_output(line, shell=True, cwd=tmp_path, env=environment, text=True)

    script = tmp_path / "env" / "pagestore"
    script.parent.mkdir()
    script.write_text(SCRIPT)
    script.chmod(0o755)
    printed = shell(f"{command} demo 'my runs' --size 64 --steps 4")
    suggested = printed.partition("or try:\n")[2].splitlines()
    assert all(line.startswith(f"  {command} ") for line in suggested)
    shown, differences, _ = map(shell, suggested)
    assert "burnt_cells" in shown
    assert "wind" in differences
    assert (tmp_path / "report.html").exists()
