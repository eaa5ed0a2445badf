"""Single calls that have targets of their own: update, background saves, resuming, policies, verify and start-up."""

import random
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from statistics import mean, median

import pagestore
from tools.bench.measure import digest, mb, ms, print_table, require, timed, times
from tools.bench.peers import Pickle, PickleZstd
from tools.bench.workloads import WORKLOADS

Part = Callable[[Path, float], Iterator[list[str]]]


def compared(label: str, ours: float, other: str, theirs: float) -> list[str]:
    return [label, ms(ours), f"{other}: {ms(theirs)}", times(theirs / ours)]


def update(root: Path, scale: float) -> Iterator[list[str]]:
    rng, state = random.Random(0), next(WORKLOADS["agents"](5 * scale))
    with pagestore.open(root / "pages") as store:
        run, seconds = store.run("a"), []
        run.save(state)
        for _ in range(20):
            keys = rng.sample(range(len(state["agents"])), 10)
            for key in keys:
                state["agents"][key]["wealth"] += 1
            seconds.append(timed(run.update, {("agents", key): state["agents"][key] for key in keys})[0])
        require(digest(run.load()) == digest(state), "update gave another state")
    theirs = median(timed(PickleZstd(root).save, 0, state)[0] for _ in range(3))
    yield compared(f"`update` of 10 records in {len(state['agents']):,}", median(seconds), "pickle + zstd", theirs)


def stall(run: pagestore.Run, name: str, root: Path, scale: float) -> list[str]:
    """Waiting for each save stands for the compute between saves."""
    ours, theirs = [], []
    for _, state in zip(range(10), WORKLOADS[name](scale), strict=False):
        ours.append(timed(run.save, state, background=True)[0])
        run.wait()
        theirs.append(timed(Pickle(root).save, len(theirs), state)[0])
    require(digest(run.load()) == digest(state), "a background save stored another state")
    return compared(f"Stall of a background save, `{name}`", mean(ours[1:]), "plain pickle", median(theirs[1:]))


def background(root: Path, scale: float) -> Iterator[list[str]]:
    with pagestore.open(root / "pages") as store:
        for name in ("dense", "local", "scattered"):
            yield stall(store.run(name), name, root, scale)


def resume(root: Path, scale: float) -> Iterator[list[str]]:
    for name in ("local", "scattered", "agents"):
        sizes, states = [], WORKLOADS[name](scale)
        for _ in range(2):
            with pagestore.open(root / name) as store:
                for _ in range(3):
                    store.run("a").save(next(states))
                    sizes.append(store.gc(dry_run=True).live_bytes)
        resumed, usual = sizes[3] - sizes[2], (sizes[2] - sizes[0]) / 2
        yield [f"First save after reopening, `{name}`", mb(resumed), f"others: {mb(usual)}", times(usual / resumed)]


def policy(root: Path, scale: float) -> Iterator[list[str]]:
    """The two runs take turns, so that both meet the same disk."""
    for name, size, count in (("tiny", 1, 4000), ("local", 1, 150), ("dense", 1 / 16, 150)):
        with pagestore.open(root / f"{name}-thin") as thin, pagestore.open(root / f"{name}-full") as full:
            runs = thin.run("a"), full.run("a")
            runs[0].set_retention(keep_last=10)
            states = zip(range(count), WORKLOADS[name](size * scale), strict=False)
            seconds = [[timed(run.save, state)[0] for run in runs] for _, state in states]
            require(runs[0].checkpoint().state_hash == runs[1].checkpoint().state_hash, "the runs differ")
        ours, theirs = (mean(column) for column in zip(*seconds, strict=True))
        label = f"`{name}`" + (" of 8 MiB" if size < 1 else "")
        yield compared(f"Mean of {count:,} saves with `keep_last=10`, {label}", ours, "no policy", theirs)


def verify(root: Path, scale: float) -> Iterator[list[str]]:
    with pagestore.open(root) as store:
        run = store.run("a")
        for _, state in zip(range(10), WORKLOADS["dense"](scale), strict=False):
            run.save(state)
    with pagestore.open(root) as store:
        restoring = sum(timed(checkpoint.load)[0] for checkpoint in store.run("a").checkpoints())
    with pagestore.open(root) as store:
        seconds, report = timed(store.verify)
    require(report.ok, "verify found damage")
    yield compared("`verify` of 10 `dense` checkpoints", seconds, "restoring them", restoring)


def start(root: Path, scale: float) -> Iterator[list[str]]:
    pagestore.open(root).close()
    code = (
        "import sys, time; a = time.perf_counter(); import numpy; b = time.perf_counter(); import pagestore; "
        "pagestore.open(sys.argv[1]); print(b - a, time.perf_counter() - b)"
    )
    runs = [subprocess.check_output([sys.executable, "-c", code, root]).split() for _ in range(9)]
    numpy, ours = (median(map(float, column)) for column in zip(*runs, strict=True))
    yield ["`import pagestore` and `open`, after NumPy", ms(ours), f"NumPy: {ms(numpy)}", ""]


def run_parts(parts: Iterable[Part], scale: float, only: tuple[str, ...]) -> None:
    def rows() -> Iterator[list[str]]:
        for part in parts:
            if not only or part.__name__ in only:
                with tempfile.TemporaryDirectory() as root:
                    yield from part(Path(root), scale)

    print_table(["", "pagestore", "Beside", "Better by"], rows())


def run(scale: float, *only: str) -> None:
    run_parts((update, background, resume, policy, verify, start), scale, only)
