"""Jobs under a real `mpiexec`, and the manual's scripts."""

import os
import re
import shutil
import signal
import subprocess
import sys
import time
from contextlib import contextmanager, suppress
from pathlib import Path

import numpy as np
import psutil
import pytest

import pagestore
from tools.stress.groups import run_groups
from tools.stress.sites import Site

DOCS = Path(__file__).parents[2] / "docs"
PRELUDE = """
import os, random, signal, sys
import numpy as np, pagestore, pytest
from mpi4py import MPI
from pagestore.engines import CheckpointPolicy
from pagestore.engines.mpi import Block, Group, agreement
comm, store = MPI.COMM_WORLD, pagestore.open("s.pages")
"""


@contextmanager
def started(command, **options):
    with psutil.Popen(command, **options) as process:
        try:
            yield process
        finally:
            with suppress(psutil.NoSuchProcess):
                for each in [*process.children(recursive=True), process]:
                    each.kill()


def job(folder, ranks, program):
    (folder / "job.py").write_text(PRELUDE + program)
    with started(["mpiexec", "-n", str(ranks), sys.executable, "-m", "mpi4py", "job.py"], cwd=folder) as process:
        assert process.wait(60) == 0


def test_the_guide_shows_the_scripts_that_are_tested():
    shown = re.findall(r"^```\w+\n(.*?)^```", (DOCS / "clusters.md").read_text(), re.DOTALL | re.MULTILINE)
    for name in "heat.py", "heat.sbatch", "scratch.py":
        assert (DOCS / "examples" / name).read_text() in shown


def test_the_batch_script_survives_pre_emption_and_goes_on_with_fewer_ranks(tmp_path, new_location):
    for name in "heat.py", "heat.sbatch":
        shutil.copy(DOCS / "examples" / name, tmp_path)
    for name, body in ("srun", 'exec mpiexec -n "$RANKS" "$@"'), ("scontrol", 'echo "$@" >> requests'):
        (tmp_path / name).write_text(f"#!/bin/sh\n{body}\n")
        (tmp_path / name).chmod(0o755)
    path = os.pathsep.join([str(tmp_path), str(Path(sys.executable).parent), os.environ["PATH"]])
    settings = os.environ | {"PATH": path, "STORE": new_location("folder"), "SLURM_JOB_ID": "17"}
    with pagestore.open(settings["STORE"]) as store:
        with started(["bash", "heat.sbatch"], cwd=tmp_path, env=settings | {"RANKS": "3"}) as script:
            deadline = time.monotonic() + 60
            while store.run("heat").step is None:
                assert script.poll() is None and time.monotonic() < deadline
                time.sleep(0.02)
            script.terminate()
            [child for child in script.children(recursive=True) if child.cmdline()[0] == "python"][-1].terminate()
            assert script.wait(60) == 0
        last = store.run("heat").step + 20
        with started(
            ["bash", "heat.sbatch"], cwd=tmp_path, env=settings | {"RANKS": "2", "STEPS": str(last)}
        ) as script:
            assert script.wait(60) == 0
        u = np.zeros((98, 64))
        u[1:-1, 0] = np.arange(96)
        for _ in range(last):
            u[1:-1, 1:-1] += 0.2 * (u[:-2, 1:-1] + u[2:, 1:-1] + u[1:-1, :-2] + u[1:-1, 2:] - 4 * u[1:-1, 1:-1])
        np.testing.assert_array_equal(store.run("heat").load(last, path="u"), u[1:-1])
    assert (tmp_path / "requests").read_text() == "requeue 17\n"


def test_the_scratch_recipe_works_at_the_first_launch_and_after_a_kill(tmp_path, new_location):
    archive, settings = new_location("folder"), os.environ | {"TMPDIR": str(tmp_path)}
    command = [sys.executable, DOCS / "examples/scratch.py", archive]
    with pagestore.open(archive) as store:
        with started([*command, "1000000"], env=settings) as first:
            while store.run("job-17").step is None:
                assert first.poll() is None
                time.sleep(0.02)
            first.send_signal(signal.SIGKILL)  # It leaves its folder behind, with steps that were not copied.
            first.wait()
        last = store.run("job-17").step + 5
        subprocess.run([*command, str(last)], env=settings, check=True)
        assert store.run("job-17").load(last) == last * (last + 1) // 2


@pytest.mark.parametrize("backend", ["lmdb", "folder", "minio"])
def test_a_killed_rank_leaves_the_last_whole_step(new_location, backend):
    counts = run_groups(lambda: Site(new_location(backend), shared=backend == "folder"), 1, 1)
    assert counts["kills"] == 1
    assert counts["saves"] and counts["collections"]


SURROUNDED = """
class Particle:
    made = 0

def init():
    random.seed(comm.rank)
    np.random.seed(5)
    return {"draws": [], "u": Block(np.zeros(1), comm.rank, comm.size)}

def go(name, last):
    Particle.made = 0
    group = Group(store.run(name))
    state, step = group.resume(init)
    for step in range(step + 1, last + 1):
        Particle.made += 1 + comm.rank
        state["draws"].append((random.random(), np.random.random(), Particle.made))
        if comm.rank == 0:
            group.run.append("logged", step)
        if step != 3:
            group.save(state, step)
    if comm.rank == 0 and name == "edited":
        group.run.update({"note": 1})
"""


def test_each_ranks_generators_and_class_attributes_resume_and_fork(tmp_path):
    job(tmp_path, 2, SURROUNDED + 'go("straight", 5); go("cut", 3); go("edited", 2)')
    with pagestore.open(tmp_path / "s.pages") as store:
        for name, seed in ("luck", 1), ("same luck", 1):
            store.run("straight").fork(name, 2, reseed=seed)
        job(tmp_path, 2, SURROUNDED + 'go("cut", 5); go("edited", 5); go("luck", 5); go("same luck", 5)')
        straight, cut, luck, same = (
            store.run(name).load(path="draws") for name in ("straight", "cut", "luck", "same luck")
        )
        assert store.run("edited").load(path="draws") == [draws[:4] for draws in straight]
    assert cut == straight
    assert luck == same
    (own, common, made), (other, also_common, _) = luck[0][-1], luck[1][-1]
    assert len({own, other, straight[0][-1][0], straight[1][-1][0]}) == 4
    assert (made, also_common) == (5, common)
    assert common != straight[0][-1][1]


def test_policies_agree_with_or_without_a_group(tmp_path):
    program = """
def loop(last, first=0, signalled=None, **options):
    saves, step = [], first
    with CheckpointPolicy(**options) as policy:
        while step < last and not policy.stopping:
            step += 1
            if (comm.rank, step) in (signalled or {}):
                signal.raise_signal(signalled[comm.rank, step])
            if policy.due(step):
                saves.append(step)
                policy.saved(step)
    return saves, step, policy.stop_signal

signals = {(0, 2): signal.SIGUSR1, (1, 6): signal.SIGTERM}
assert loop(9, signalled=signals, every_steps=4) == ([2, 4, 6], 6, signal.SIGTERM)
assert loop(3, every_seconds=1e-9 if comm.rank else 1e9)[0] == [1, 2, 3]
assert loop(9, signalled=signals, comm=False)[:2] == [([2], 9), ([6], 6)][comm.rank]
with pytest.raises(pagestore.UsageError, match="different steps, from 1 to 2"):
    loop(9, first=comm.rank)
assert loop(2 + 2 * comm.rank, every_steps=1)[0] == [1, 2, 3, 4][: 2 + 2 * comm.rank]
Group(store.run("r"), comm.Dup())
assert loop(9, signalled=signals)[:2] == ([2, 6], 6)
with pytest.raises(ZeroDivisionError) as raised:
    Group(store.run("r")).resume(lambda: 1 / (comm.rank - 1))
assert comm.rank or raised.value.__notes__ == ["It was raised on rank 1."]

agreement.PATIENCE_SECONDS, agreement._have_parted, agreement._group_comms = 0.05, False, {}
if comm.rank == 0:
    with pytest.raises(pagestore.UsageError, match="not all have asked"):
        loop(3)
comm.Barrier()
if comm.rank:
    CheckpointPolicy().due(1)
"""
    job(tmp_path, 2, program)


def test_a_run_for_each_rank_stops_at_one_step_and_is_refused_on_fewer(tmp_path):
    loop = """
def loop():
    run = store.run(f"part-{comm.rank}")
    total, step = run.resume(lambda: comm.rank)
    with CheckpointPolicy(every_seconds=600) as policy:
        while step < 9 and not policy.stopping:
            total, step = comm.allreduce(total), step + 1
            if (comm.rank, step) == (2, 4):
                signal.raise_signal(signal.SIGTERM)
            if policy.due(step):
                run.save(total, step)
                policy.saved(step)
    return run.step
"""
    job(tmp_path, 3, loop + "assert loop() == 4")
    job(tmp_path, 1, loop + "with pytest.raises(pagestore.UsageError, match='one of 3 MPI ranks'): loop()")


def test_policies_heed_the_widest_group_and_a_signal_during_the_last_save(tmp_path):
    program = """
def loop(last, signal_at=None, **options):
    step = 0
    with CheckpointPolicy(**options) as policy:
        while step < last and not policy.stopping:
            step += 1
            policy.due(step)
            if (comm.rank, step) == (1, signal_at):
                signal.raise_signal(signal.SIGTERM)
    try:
        policy.raise_if_stopped()
    except SystemExit as stop:
        return step, stop.code
    return step, None

assert loop(3, signal_at=3) == (3, 143)
Group(store.run("main"))
assert loop(3) == (3, None)
assert loop(3, signal_at=3) == (3, 143)
Group(store.run(f"probes{comm.rank}"), MPI.COMM_SELF)
assert loop(9, signal_at=3) == (4, 143)
if comm.rank:
    with pytest.raises(pagestore.UsageError, match="some have left the loop.*Groups over different ranks"):
        loop(3)
else:
    loop(2)
assert loop(2 + comm.rank, comm=MPI.COMM_SELF) == (2 + comm.rank, None)
agreement._group_comms.clear()
for parts in (0, 0, 1), (0, 1, 1), (0, 1, 0):
    Group(store.run("r"), comm.Split(parts[comm.rank]))
with pytest.raises(pagestore.UsageError, match="cannot tell which"):
    loop(3)
"""
    job(tmp_path, 3, program)


REGISTERED = """
class Species:
    all, settings = [], {"dt": 1}

    def __init__(self, x):
        self.x = x
        Species.all.append(self)

def go(name, last, comm=comm):
    Species.all, Species.settings = [], {"dt": 1}
    group, own = Group(store.run(name), comm), comm.rank * name.startswith("own")
    u = Block(np.ones(2 // comm.size), comm.rank, 2)
    state, step = group.resume(lambda: {"species": [Species(own)], "settings": Species.settings, "u": u})
    assert state["species"][0] is Species.all[0] and state["settings"] is Species.settings
    for step in range(step + 1, last + 1):
        Species.all[0].x += 1
        group.save(state, step)
    assert (state["species"][0].x, state["u"].array[0]) == (last + own, 1)
    return state
"""


def test_class_attributes_still_share_objects_with_the_state(tmp_path):
    again = """
for name in "alike", "own":
    go(name, 2)
    go(name, 4)
    if comm.rank == 0:
        store.run(name).fork(name + " reseeded", reseed=1)
        store.run(name).fork(name + " edited").update({"note": 1})
    comm.Barrier()
    go(name + " reseeded", 5)
    assert go(name + " edited", 4)["note"] == 1
if comm.rank == 0:
    go("alike", 5, MPI.COMM_SELF)
    assert store.run("alike").load(path=("species", 0, "x")) == 5
"""
    job(tmp_path, 2, REGISTERED + again)


def test_streams_that_init_seeds_are_not_repeated_by_forks_or_by_more_ranks(tmp_path):
    program = """
def go(name, comm=comm):
    def init():
        np.random.seed(comm.rank)
        random.seed(7)
        return {}

    group = Group(store.run(name), comm)
    state, step = group.resume(init)
    drawn = np.random.random(), random.random()
    group.save(state, step + 1)
    return comm.allgather(drawn)

draws = [go("a")]
if comm.rank == 0:
    store.run("a").fork("b"), store.run("a").fork("c")
    go("single", MPI.COMM_SELF)
    store.run("single").fork("spread", reseed=1)
comm.Barrier()
draws += [go("b"), go("c"), go("b"), go("a")]
assert len({own for ranks in draws for own, _ in ranks}) == 10
assert len({common for ranks in draws for _, common in ranks}) == 5
with pytest.raises(pagestore.EnvironmentMismatchError, match="random generators for a single rank.*reseed=1"):
    go("single")
assert len({own for own, _ in go("spread")}) == 2
"""
    job(tmp_path, 2, program)
