"""An MPI job saves every step beside a collector. One rank is killed, and it is launched again with another number.

No acknowledged step is lost, every kept step is whole and right, and what the killed jobs left behind is freed.
"""

import os
import signal
import subprocess
import sys
import time
from collections import Counter
from contextlib import suppress
from random import Random
from typing import Any

import numpy as np
import psutil

import pagestore
from pagestore.engines.mpi import Block, Group
from pagestore.run import view_of
from tools.stress.children import PATIENCE_SECONDS, Report, children
from tools.stress.graphs import town_at
from tools.stress.sites import NewSite, Site, form_kinds, low_limits, require_sound
from tools.stress.states import fingerprint

_SHAPE, _CHANGES, _CYCLE = (60, 400), 40, 7


def _field(step: int) -> np.ndarray[Any, Any]:
    """A few cells change at each step, and its pages come round again when they may be garbage."""
    field = np.random.default_rng(0).random(_SHAPE)
    field.flat[np.random.default_rng(step % _CYCLE).integers(0, field.size, _CHANGES)] = step // (3 * _CYCLE)
    return field


def _state(step: int, rows: slice) -> dict[str, Any]:
    """What the rank that has these rows holds. Every rank has the same town."""
    place = np.arange(_SHAPE[0] * _SHAPE[1]).reshape(_SHAPE) / 9000
    swell = 1 / (2 + (place - step % 100 / 100) ** 2)  # Smooth, so that `compression="small"` predicts it.
    arrays = {"u": _field(step), "swell": swell}
    blocks = {name: Block(array[rows].copy(), (rows.start, 0), _SHAPE) for name, array in arrays.items()}
    return {"step": step, "town": town_at(step), **blocks}


def _fingerprint(state: dict[str, Any]) -> str:
    return fingerprint({name: value.array if isinstance(value, Block) else value for name, value in state.items()})


def _job(location: str, compression: str) -> None:
    from mpi4py import MPI

    comm = MPI.COMM_WORLD
    mine = slice(*(_SHAPE[0] * rank // comm.size for rank in (comm.rank, comm.rank + 1)))
    with low_limits(), pagestore.open(location, compression=compression) as store:
        group = Group(store.run("field"), comm)
        if comm.rank == 0 and group.run.step is None:
            group.run.set_retention(keep_last=3)
        state, step = group.resume(lambda: _state(0, mine))
        assert _fingerprint(state) == _fingerprint(_state(step, mine)), "resumed wrongly"
        processes = comm.gather(os.getpid())
        while True:
            if comm.rank == 0:
                print(step, *processes, flush=True)  # type: ignore[misc]
            step += 1
            group.save(_state(step, mine), step)


def _collect(report: Report, site: Site) -> None:
    with site.open() as store:
        while True:
            store.gc(compact=site.has_packs)
            report(None)
            time.sleep(0.05)


def _run_and_kill(site: Site, random: Random) -> int:
    """Return the last step that the job acknowledged."""
    command = ["mpiexec", "-n", str(random.randint(2, 3)), sys.executable, "-m", "mpi4py", "-m", __name__]
    command += [site.location, random.choice(["small", "fast"])]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT) as job:
        try:
            assert job.stdout is not None
            lines = [job.stdout.readline() for _ in range(random.randint(2, 6))]
            assert all(line[:1].isdigit() for line in lines), b"".join([*lines, job.stdout.read(4000)]).decode()
            time.sleep(random.uniform(0, 0.05))
            os.kill(int(random.choice(lines[0].split()[1:])), signal.SIGKILL)
            lines += job.communicate(timeout=PATIENCE_SECONDS)[0].splitlines()
        finally:
            with suppress(psutil.NoSuchProcess):
                for process in psutil.Process(job.pid).children(recursive=True) if job.poll() is None else ():
                    process.kill()
            job.kill()
    assert not any(b"pagestore.errors" in line for line in lines), b"\n".join(lines).decode()
    return max(int(line.split()[0]) for line in lines if line[:1].isdigit())


def run_groups(new_site: NewSite, seed: int, count: int) -> Counter[str]:
    site, random, counts = new_site(), Random(seed), Counter[str]()
    site.open().close()
    for _ in range(count):
        with children() as start:
            collector = start(_collect, site)
            acknowledged = _run_and_kill(site, random)
            collector.kill()
        with site.open() as store:
            assert store.runs() == ["field"]
            run = store.run("field")
            assert run.step in (acknowledged, acknowledged + 1), f"step {acknowledged} was saved, not {run.step}"
            for checkpoint in run.checkpoints():
                expected = _fingerprint(_state(checkpoint.step, slice(0, None)))
                assert fingerprint(checkpoint.load()) == expected, f"step {checkpoint.step} is wrong"
            require_sound(store)
            counts["predicted forms"] += form_kinds(store)["predicted forms"]
            counts.update(kills=1, collections=len(collector.heard), kills_inside_a_commit=view_of(run).head.pending)
            counts["saves"] = acknowledged
    with site.open() as store:
        site.require_nothing_left(store)
    return counts


if __name__ == "__main__":
    _job(*sys.argv[1:])
