"""The command names the state before a correction, and forks at a time."""

import pytest
from click.testing import CliRunner

import pagestore
from pagestore import exchange
from pagestore.cli import main


@pytest.fixture
def command(tmp_path):
    with pagestore.open(tmp_path / "s") as store:
        run = store.run("r")
        for step in range(3):
            run.save({"n": 700 + step}, time=step / 2)
        (tmp_path / "fix.toml").write_text("n = 555")
        exchange.edit(run, tmp_path / "fix.toml")
    return lambda verb, *rest: CliRunner().invoke(main, [verb, str(tmp_path / "s"), *map(str, rest)])


def test_the_state_before_a_correction(command, tmp_path):
    shown = command("diff", "r@2~", "r").output
    assert shown.index("702") < shown.index("555")
    assert "has 1 correction" in command("show", "r@2~~").output
    for refused in ("fork", "r@2~", "f"), ("tag", "r@2~", "t"):
        assert "can only be read" in command(*refused).output


def test_a_fork_at_a_time(command):
    assert "at step 1" in command("fork", "r", "f", "--time", "0.7").output
    assert "not both" in command("fork", "r@1", "g", "--time", "0.7").output
