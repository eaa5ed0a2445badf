"""The S3 backend on a MinIO of its own: requests against their targets, and times beside the peers'."""

import importlib.util
import os
import shutil
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager, nullcontext
from itertools import islice
from pathlib import Path
from statistics import mean, median

import numpy as np

import pagestore
from tests import servers
from tools.bench.calls import stall
from tools.bench.commands import print_commands
from tools.bench.measure import digest, ms, print_table, require, timed, times
from tools.bench.peers import Peer
from tools.bench.s3_peers import Icechunk, Pagestore, PickleZstd
from tools.bench.s3_proxy import Relay, relay
from tools.bench.workloads import WORKLOADS

_DELAY = 0.020
_TINY_COMMITS, _SCATTERED_COMMITS = 2000, 100
# A peer does the same work at every step, and so does pagestore on `dense`. Elsewhere its work has a period of 16.
_STEPS, _DELTA_STEPS = 4, 33
_RESTORES = 3
_TIMED = ("local", "scattered", "dense")


def run(scale: float, *only: str) -> None:
    """`only` may name "requests", "calls", and workloads to time."""
    require(shutil.which("minio"), "it needs `minio` on the PATH, which conda-forge has as minio-server")
    require(set(only) <= {"requests", "calls", *_TIMED}, f"its rows are requests, calls, {', '.join(_TIMED)}")
    servers.isolate_from_aws()
    if not only or "requests" in only:
        with minio() as endpoint, relayed(endpoint, 0.0) as counter:
            print_table(["Requests", "Counted", "Target"], [*_count_tiny(counter), *_count_large(counter, scale)])
    if not only or "calls" in only:
        _time_calls(scale)
    if workloads := [name for name in _TIMED if not only or name in only]:
        for delay in (0.0, _DELAY):
            header = [f"{delay * 1000:.0f} ms added a request", "Store", "First save", "Later saves", "Cold restore"]
            print_table(header, (row for name in workloads for row in _race(name, scale, delay)))
        print("Later saves are a mean, and restores a median. In brackets: how many times faster pagestore is.")
        print("The targets are 5 for later saves of `local` and `scattered`, and 1 for saves and restores of `dense`.")


@contextmanager
def minio() -> Iterator[str]:
    with tempfile.TemporaryDirectory() as folder, servers.minio_server(folder) as endpoint:
        os.environ["AWS_ENDPOINT_URL"] = endpoint
        yield endpoint


@contextmanager
def relayed(endpoint: str, delay: float) -> Iterator[Relay]:
    with relay(endpoint, delay) as counter:
        os.environ["AWS_ENDPOINT_URL"] = counter.endpoint
        yield counter


def _time_calls(scale: float) -> None:
    location, steps = f"s3://{servers.BUCKET}/calls", max(int(_TINY_COMMITS * scale), 3)
    with minio(), tempfile.TemporaryDirectory() as folder:
        with pagestore.open(location) as store:
            rows = (stall(store.run(name), name, Path(folder), scale) for name in _TIMED)
            print_table(["", "pagestore", "Beside", "Better by"], rows)
        stores = {
            f"{steps:,} `tiny` checkpoints": ("tiny", 1.0, steps),
            f"3 `local` of {1024 * scale:,.0f} MiB": ("local", 8 * scale, 3),
        }
        print_commands(stores, location)


def _race(workload: str, scale: float, delay: float) -> Iterator[list[str]]:
    rivals = [PickleZstd, Icechunk] if importlib.util.find_spec("icechunk") else [PickleZstd]
    with minio() as endpoint, relayed(endpoint, delay) if delay else nullcontext():
        ours = _time(Pagestore(), workload, scale, _STEPS if workload == "dense" else _DELTA_STEPS)
        yield [f"`{workload}`", Pagestore.name, *map(ms, ours)]
        for rival in rivals:
            theirs = _time(rival(), workload, scale, _STEPS)
            yield [
                f"`{workload}`",
                rival.name,
                *(f"{ms(b)} ({times(b / a)})" for a, b in zip(ours, theirs, strict=True)),
            ]


def _time(peer: Peer, workload: str, scale: float, steps: int) -> list[float]:
    digests, saves = [], []
    with closing(peer):
        for step, state in enumerate(islice(WORKLOADS[workload](scale), steps)):
            saves.append(timed(peer.save, step, state)[0])
            digests.append(digest(state))
    restores = [_restore(peer, step, digests) for step in np.linspace(1, steps - 1, _RESTORES, dtype=int).tolist()]
    return [saves[0], mean(saves[1:]), median(restores)]


def _restore(peer: Peer, step: int, digests: Sequence[bytes]) -> float:
    seconds, restored = timed(peer.load, step)
    require(digest(restored) == digests[step], f"{peer.name} restored step {step} wrongly")
    return seconds


def _count_tiny(counter: Relay) -> Iterator[list[str]]:
    _, commits, loads = _count(counter, "tiny", 1.0, _TINY_COMMITS, stride=37)
    yield _counted("A small commit, median", median(commits), 2)
    yield _counted(f"A small commit, mean of {len(commits):,}", mean(commits), 2.2)
    yield _counted(f"Open and load a `tiny` step, worst of {len(loads)}", max(loads), 25)


def _count_large(counter: Relay, scale: float) -> Iterator[list[str]]:
    location, commits, loads = _count(counter, "dense", scale, 1, stride=1)
    yield _counted("Create a store and first save `dense`", commits[0], 40)
    yield _counted("Open and load `dense`", loads[0], 40)
    with pagestore.open(location) as store:
        store.run("bench").fork("fork")
    yield _counted("Open and fork `dense`", counter.requests(), 12)
    _, _, loads = _count(counter, "scattered", scale, _SCATTERED_COMMITS, stride=7)
    yield _counted(f"Open and load a `scattered` step, worst of {len(loads)}", max(loads), 150)


def _count(counter: Relay, workload: str, scale: float, steps: int, stride: int) -> tuple[str, list[int], list[int]]:
    """A new store, the requests of each save, the first with the store's creation, and those of some cold loads."""
    digests, commits, loads = [], [], []
    with closing(Pagestore()) as store:
        for step, state in enumerate(islice(WORKLOADS[workload](scale), steps)):
            store.save(step, state)
            commits.append(counter.requests())
            digests.append(digest(state))
    for step in range(steps - 1, -1, -stride):
        _restore(store, step, digests)
        loads.append(counter.requests())
    return store.location, commits, loads


def _counted(what: str, count: float, target: float) -> list[str]:
    return [what, f"{count:.4g}", f"{target:g}" + ("" if count <= target else " (missed)")]
