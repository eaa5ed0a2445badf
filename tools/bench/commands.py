"""Whole commands, start-up included, on a long run and on a large state."""

import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from statistics import median

import pagestore
from tools.bench.measure import ms, print_table, timed
from tools.bench.workloads import WORKLOADS

_LOOKS = ["ls {store}", "log {store} a", "show {store} a@1", "diff {store} a@1 a@2"]
_WORK = [
    "du {store}",
    "report {store} {out}/report.html",
    "verify {store}",
    "pack {store} a {out}/a.pack",
    "unpack {out}/unpacked {out}/a.pack",
    "copy {store} {out}/copy",
    "fork {store} a@1 b",
    "prune {store} a --keep-last 2 --yes",
    "gc {store} --compact",
]


def _seconds(*arguments: str) -> float:
    return timed(subprocess.run, [sys.executable, *arguments], check=True, stdout=subprocess.DEVNULL)[0]


def _column(location: str | None, workload: str, size: float, steps: int) -> Iterator[str]:
    with tempfile.TemporaryDirectory() as out:
        folder = f"{location}-{workload}" if location else Path(out, "store")
        with pagestore.open(folder) as store:
            run = store.run("a")
            for _, state in zip(range(steps), WORKLOADS[workload](size), strict=False):
                run.save(state)
        for command in _LOOKS + _WORK:
            arguments = [word.format(store=folder, out=out) for word in command.split()]
            yield ms(median(_seconds("-m", "pagestore", *arguments) for _ in range(3 if command in _LOOKS else 1)))


def print_commands(stores: dict[str, tuple[str, float, int]], location: str | None = None) -> None:
    """Each store is a workload, its size and its steps. They are local unless `location` starts their S3 URLs."""
    columns = [list(_column(location, *store)) for store in stores.values()]
    print_table(["Command", *stores], zip((f"`{c.split()[0]}`" for c in _LOOKS + _WORK), *columns, strict=True))


def run(scale: float, *only: str) -> None:
    steps = max(int(100_000 * scale), 3)
    print_commands(
        {
            f"{steps:,} `tiny` checkpoints": ("tiny", 1.0, steps),
            f"3 `local` of {1024 * scale:,.0f} MiB": ("local", 8 * scale, 3),
            f"3 `agents` of {1e6 * scale:,.0f}": ("agents", 5 * scale, 3),
        }
    )
    print(f"Starting Python and importing NumPy: {ms(median(_seconds('-c', 'import numpy') for _ in range(5)))}")
