"""Parts of states, through Python, xarray and the command, beside loading the whole states that hold them."""

import shutil
import subprocess
import sys
import tempfile
import tracemalloc
from collections.abc import Callable, Iterator
from itertools import islice
from statistics import median
from typing import Any

import numpy as np
import xarray

import pagestore
from tests import servers
from tools.bench.measure import mb, ms, print_table, require, timed, times
from tools.bench.objects import town
from tools.bench.s3 import minio, relayed
from tools.bench.s3_proxy import Relay
from tools.bench.solvers import FIELDS

_STEPS, _MANY_STEPS, _TRIES = 40, 2000, 3


def run(scale: float, *only: str) -> None:
    """`only` may name "lmdb" and "minio"."""
    if not only or "lmdb" in only:
        with tempfile.TemporaryDirectory() as folder:
            _print("LMDB", f"{folder}/runs.pages", scale, None)
    if not only or "minio" in only:
        require(shutil.which("minio"), "it needs `minio` on the PATH, which conda-forge has as minio-server")
        servers.isolate_from_aws()
        with minio() as endpoint, relayed(endpoint, 0.0) as counter:
            _print("MinIO", f"s3://{servers.BUCKET}/reading", scale, counter)


def _print(title: str, location: str, scale: float, counter: Relay | None) -> None:
    def row(name: str, read: Callable[[pagestore.Run], Any], run_name: str, whole: float) -> list[str]:
        seconds = median(_cold(location, run_name, read, counter)[0] for _ in range(_TRIES))
        requests = _cold(location, run_name, read, counter)[1]
        tracemalloc.start()
        _cold(location, run_name, read, counter)
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        return [name, ms(seconds), times(whole / seconds), mb(peak), *([requests] if counter else [])]

    def rows() -> Iterator[list[str]]:
        for run_name, reads in _cases(location, scale):
            whole, _ = _cold(location, run_name, _load_every_step, counter)
            yield from (row(name, read, run_name, whole) for name, read in reads.items())

    print_table([title, "Time", "Faster than whole loads", "Peak memory", *["Requests"] * bool(counter)], rows())


def _load_every_step(run: pagestore.Run) -> None:
    for checkpoint in run.checkpoints():
        checkpoint.load()


def _cold(location: str, name: str, read: Callable[[pagestore.Run], Any], counter: Relay | None) -> tuple[float, str]:
    """On a run that has just been opened."""
    with pagestore.open(location, readonly=True) as store:
        opened = store.run(name)
        counter and counter.requests()
        return timed(read, opened)[0], str(counter and counter.requests())


def _cases(location: str, scale: float) -> Iterator[tuple[str, dict[str, Callable[[pagestore.Run], Any]]]]:
    """Saves each run, and gives its name and what to read of it."""
    rng = np.random.default_rng(0)
    large = rng.random((int(16384 * scale), 8192))
    _save(location, "large", [{"u": large}])
    title, middle = f"A row of {large.nbytes / 2**30:g} GiB", len(large) // 3
    del large
    yield "large", {title: lambda run: run.load(path=("u", middle))}

    def patched(u: np.ndarray) -> Iterator[Any]:
        for step in range(_STEPS):
            u[:64, step : step + 64] += 1
            yield {"u": u}

    def in_xarray(run: pagestore.Run) -> Any:
        with xarray.open_dataset(location, engine="pagestore", run=run.name) as dataset:
            return dataset.u[:, 5].values

    def by_command(run: pagestore.Run) -> None:
        command = [sys.executable, "-m", "pagestore", "series", location, run.name, "u[5, 7]", "--csv"]
        subprocess.run(command, check=True, stdout=subprocess.DEVNULL)

    for rows in 512, int(4096 * scale):
        _save(location, name := f"patched {rows}", patched(rng.random((rows, 2048))))
        yield name, {f"`series` of a row, {_STEPS} steps of {rows / 64:g} MiB": lambda run: run.series(("u", 5))}
    yield name, {"The same in xarray, with opening": in_xarray, "A cell of that by the command": by_command}
    for seed, compression in enumerate(["fast", "small"]):  # With one seed, the two runs would share their pages.
        _save(location, compression, islice(FIELDS["wave"](4 * scale, seed), _STEPS), compression=compression)
        yield compression, {f'`series` of a row of `wave`, "{compression}"': lambda run: run.series(("u", 5))}
    _save(location, "long", ({"u": rng.random((8, 16)), "energy": rng.random()} for _ in range(_MANY_STEPS)))
    yield (
        "long",
        {
            f"`series` of a number, {_MANY_STEPS:,} small steps": lambda run: run.series("energy"),
            "A row of those in xarray": in_xarray,
        },
    )
    _save(location, "town", islice(town(scale), 1))
    yield "town", {"The wealth of all in `town`": lambda run: run.load(path=("people", np.s_[:], "wealth"))}


def _save(location: str, name: str, states: Any, **options: Any) -> None:
    with pagestore.open(location, **options) as store:
        saving = store.run(name)
        for state in states:
            saving.save(state)
