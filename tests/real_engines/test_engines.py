"""Third-party engines, unchanged: each is killed, resumes in a new process, forks, and is read without its code."""

import pickle
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from tools.bench.engines import ENGINES

ROOT = Path(__file__).parents[2]
SETUP = """
import os, pickle, signal, sys
import numpy as np
import pagestore
from tools.bench.engines import ENGINES

name, folder = sys.argv[1:]
engine = ENGINES[name]
options = {"allow_pickle": engine.needs_pickle}

def report(name, value):
    with open(f"{folder}/{name}", "wb") as file:
        pickle.dump(np.array(value), file)
"""
# The state that is never loaded goes on to the end, and only then is the process killed, in the middle of a commit.
KILLED = """
run = pagestore.open(f"{folder}/store", trust=engine.trust).run("base")
state, step = run.resume(lambda: engine.build(0.05), **options)
for step in range(1, 9):
    engine.step(state)
    report(step, engine.result(state))
    if step <= 4:
        run.save(state, step, **options)
with run.commit(8) as commit:
    commit.save(state, **options)
    os.kill(os.getpid(), signal.SIGKILL)
"""
RESUMED = """
__import__(engine.package)
if name == "agentpy":
    import tools.bench.engine_models

store = pagestore.open(f"{folder}/store", trust=engine.trust)
for run, first in (store.run("base"), 4), (store.run("base").fork("fork", 2), 2):
    state, step = run.resume(lambda: sys.exit("it started again"), **options)
    assert step == first
    for step in range(step + 1, 9):
        engine.step(state)
        run.save(state, step, **options)
    report(run.name, engine.result(state))
"""
READ = """
run = pagestore.open(f"{folder}/store", readonly=True).run("base")
report("read", run.load(path=engine.path))
report("series", run.series(engine.path, 3, 4)[3])
assert pagestore.compare(run.checkpoint(7), run.checkpoint(8), limit=3)
assert str(run.checkpoint().summary())
assert engine.package not in sys.modules
"""


@pytest.mark.parametrize("name", ENGINES)
def test_an_engine_is_killed_resumes_bit_for_bit_forks_and_is_read_by_path(name, tmp_path):
    def python(script):
        return subprocess.run([sys.executable, "-c", SETUP + script, name, tmp_path], cwd=ROOT).returncode

    def reported(what):
        array = pickle.loads((tmp_path / str(what)).read_bytes())
        return array.dtype, array.shape, array.tobytes()

    assert [python(script) for script in (KILLED, RESUMED, READ)] == [-signal.SIGKILL, 0, 0]
    assert reported("base") == reported("fork") == reported("read") == reported(8)
    assert reported("series") == reported(3) != reported(8)
