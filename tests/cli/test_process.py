"""Mistakes, help, and the command as a real process: pipes, terminals, Ctrl-C and the launchers."""

import os
import pty
import signal
import subprocess
import sys
from contextlib import contextmanager, suppress
from pathlib import Path

import pytest
from click.testing import CliRunner

import pagestore
from pagestore.cli import main

COMMAND = [sys.executable, "-m", "pagestore"]
TOOLS = Path(__file__).parents[2] / "tools"


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["log", "nope"], "no run 'nope'"),
        (["log", "a\nb"], "printable"),
        (["log", "base", "--from", "3", "--to", "2"], "is after"),
        (["log", "base", "--all", "--last", "2"], "not both"),
        (["show", "nope@3"], "no run 'nope'"),
        (["show", "base@x"], "whole number"),
        (["show", "@nope"], "no tag 'nope'"),
        (["show", "base@99"], "no checkpoint at step 99"),
        (["show", "base@9999999999999999999"], "64-bit"),
        (["show", "base@1", "--time", "1"], "not both"),
        (["show", "base", "--time", "nan"], "finite"),
        (["show", "base", "--path", "u.100"], "there is no state['u'][100]"),
        (["show", "base", "--path", "[open('x')]"], "not a path"),
        (["diff", "base@1", "base", "--path", "nope"], "there is no"),
        (["rewind", "base"], "base@5"),
        (["rewind", "base@9", "--yes"], "no step 9"),
        (["fork", "base", ""], "printable"),
        (["prune", "base", "--yes"], "--keep-last"),
        (["prune", "base", "--drop-journal", "--yes"], "--keep-last"),
        (["delete", "--tag", "base", "--yes"], "no tag"),
        (["report", "notes.txt"], ".html"),
        (["report", "no/such/folder/page.html"], "no/such/folder"),
    ],
)
def test_a_mistake_gets_one_line_and_status_2(local, arguments, cause):
    result = local(*arguments, status=2)
    assert cause in result.stderr
    assert (result.stdout, result.stderr.count("\n")) == ("", 1)


def test_a_store_is_not_created_by_accident(no_store):
    no_store.location += "-absent"
    for arguments in (["ls"], ["gc"], ["du"], ["fork", "a", "b"], ["delete", "a", "--yes"]):
        no_store(*arguments, status=2)
    with pytest.raises(pagestore.NotFoundError):
        pagestore.open(no_store.location, create=False)


def test_every_verb_is_listed_and_has_an_example():
    overview = CliRunner().invoke(main, ["--help"]).stdout
    for verb in main.list_commands(None):
        assert f"\n  {verb} " in overview
        assert f"  pagestore {verb} " in CliRunner().invoke(main, [verb, "--help"]).stdout


def test_looking_imports_nothing_heavy(local):
    script = (
        "import sys; from pagestore.cli import main\n"
        "for verb in (['ls'], ['log', 'base'], ['show', 'base']):\n"
        "    main([verb[0], sys.argv[1], *verb[1:]], standalone_mode=False)\n"
        "assert not {'rich', 'boto3', 'pandas', 'pagestore.cli.demo'} & sys.modules.keys()"
    )
    subprocess.run([sys.executable, "-c", script, local.location], check=True, capture_output=True)


def test_a_closed_pipe_is_silent(local):
    reading, writing = os.pipe()
    os.close(reading)
    result = subprocess.run([*COMMAND, "log", local.location, "base"], stdout=writing, stderr=subprocess.PIPE)
    os.close(writing)
    assert (result.returncode, result.stderr) == (141, b"")


@pytest.mark.parametrize(("tool", "told"), [("gc", "in use"), ("verify", "pages")])
def test_the_launchers_run_quietly_in_a_pipe(local, tool, told):
    result = subprocess.run([sys.executable, TOOLS / f"{tool}.py", local.location], capture_output=True, text=True)
    assert (result.returncode, result.stderr) == (0, "")
    assert told in result.stdout


@contextmanager
def on_terminal(*arguments):
    ours, theirs = pty.openpty()
    process = subprocess.Popen(
        [*COMMAND, *arguments],
        stdin=theirs,
        stdout=theirs,
        stderr=theirs,
        env=os.environ | {"TERM": "xterm"},
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),  # A background job inherits it ignored.
    )
    os.close(theirs)
    try:
        yield process, ours
    finally:
        process.kill()
        process.wait()
        os.close(ours)


def read_until(terminal, wanted):
    seen = b""
    with suppress(OSError):  # The terminal was closed.
        while wanted not in seen and (more := os.read(terminal, 4096)):
            seen += more
    assert wanted in seen
    return seen


@pytest.mark.parametrize(("answer", "status", "steps"), [(b"\n", 1, 6), (b"y\n", 0, 3)])
def test_a_terminal_is_asked_for_consent(local, answer, status, steps):
    with on_terminal("rewind", local.location, "base@2") as (process, terminal):
        assert b"3 checkpoints" in read_until(terminal, b"Go ahead?")
        os.write(terminal, answer)
        assert process.wait() == status
    assert len(local.steps()) == steps


def test_progress_shows_on_a_terminal_and_ctrl_c_leaves_the_store_sound(local):
    with on_terminal("demo", local.location, "--size", "64", "--steps", "100000") as (process, terminal):
        read_until(terminal, b"simulating")
        process.send_signal(signal.SIGINT)
        assert b"Traceback" not in read_until(terminal, b"interrupted")
        assert process.wait() == 130
    local("verify")
    assert local.json("demo", "--steps", "2")["resumed"]
