"""The S3 backend on a MinIO of its own: requests against their targets, and times beside the peers'."""

import importlib.util
import os
import shutil
import statistics
import tempfile
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from itertools import islice
from typing import NamedTuple

import numpy as np
from blake3 import blake3

import pagestore
from tests import servers
from tools.bench.s3_peers import Contender, Icechunk, Pagestore, PickleZstd, State
from tools.bench.s3_proxy import Relay, relay
from tools.bench.workloads import WORKLOADS

_DELAY = 0.020
_TINY_COMMITS, _SCATTERED_COMMITS = 2000, 100
# A peer does the same work at every step, and so does pagestore on `dense`. Elsewhere its work has a period of 16.
_STEPS, _DELTA_STEPS = 4, 33
_RESTORES = 3


class Times(NamedTuple):
    first_save: float
    later_save: float
    restore: float


def run(scale: float) -> None:
    if shutil.which("minio") is None:
        raise SystemExit("the S3 benchmark needs `minio` on the PATH; conda-forge has it as minio-server")
    servers.isolate_from_aws()
    with _server(0.0) as counted:
        _print_table(["Requests", "Counted", "Target"], [*_count_tiny(counted), *_count_large(counted, scale)])
    contenders: list[type[Contender]] = [Pagestore, PickleZstd]
    if importlib.util.find_spec("icechunk"):
        contenders.append(Icechunk)
    else:
        print("Icechunk is not installed, and is left out.\n")
    for delay in (None, _DELAY):
        rows = []
        for workload in ("local", "scattered", "dense"):
            with _server(delay) as server:
                times = {kind.name: _time(kind(server.endpoint), workload, scale) for kind in contenders}
            rows += [_row(workload, name, theirs, times[Pagestore.name]) for name, theirs in times.items()]
        title = f"{delay * 1000:.0f} ms added a request" if delay else "No delay added"
        _print_table([title, "Store", "First save", "Later saves (mean)", "Cold restore (median)"], rows)
    print("In brackets: how many times faster pagestore is. The targets are 5 for later saves of `local` and")
    print("`scattered`, and 1 for saves and restores of `dense`.")


class _Direct(NamedTuple):
    endpoint: str


@contextmanager
def _server(delay: float | None) -> Iterator[Relay | _Direct]:
    """An empty MinIO, behind a relay unless the delay is None."""
    with tempfile.TemporaryDirectory() as folder, servers.minio_server(folder) as endpoint:
        if delay is None:
            os.environ["AWS_ENDPOINT_URL"] = endpoint
            yield _Direct(endpoint)
        else:
            with relay(endpoint, delay) as relayed:
                os.environ["AWS_ENDPOINT_URL"] = relayed.endpoint
                yield relayed


def _count_tiny(server: Relay) -> Iterator[list[str]]:
    store = Pagestore(server.endpoint)
    prints, commits = _save_counted(server, store, "tiny", 1.0, _TINY_COMMITS)
    yield _count("A small commit, median", statistics.median(commits), 2)
    yield _count(f"A small commit, mean of {len(commits):,}", statistics.mean(commits), 2.2)
    loads = _load_counted(server, store, prints, range(_TINY_COMMITS - 1, -1, -37))
    yield _count(f"Open and load a `tiny` step, worst of {len(loads)}", max(loads), 25)


def _count_large(server: Relay, scale: float) -> Iterator[list[str]]:
    store = Pagestore(server.endpoint)
    setup = server.requests()
    prints, commits = _save_counted(server, store, "dense", scale, 1)
    yield _count("Create a store and first save `dense`", setup + commits[0], 40)
    yield _count("Open and load `dense`", *_load_counted(server, store, prints, [0]), 40)
    with pagestore.open(store.location) as fresh:
        parent = fresh.run("bench")
        server.requests()
        parent.fork("fork")
        yield _count("Fork `dense`, as a fresh handle's first write", server.requests(), 12)
    store = Pagestore(server.endpoint)
    prints, _ = _save_counted(server, store, "scattered", scale, _SCATTERED_COMMITS)
    loads = _load_counted(server, store, prints, range(_SCATTERED_COMMITS - 1, -1, -7))
    yield _count(f"Open and load a `scattered` step, worst of {len(loads)}", max(loads), 150)


def _save_counted(
    server: Relay, store: Pagestore, workload: str, scale: float, steps: int
) -> tuple[list[bytes], list[int]]:
    prints, counts = [], []
    server.requests()
    for step, state in enumerate(islice(WORKLOADS[workload](scale), steps)):
        store.save(state, step)
        counts.append(server.requests())
        prints.append(_fingerprint(state))
    return prints, counts


def _load_counted(server: Relay, store: Pagestore, prints: Sequence[bytes], steps: Sequence[int]) -> list[int]:
    counts = []
    for step in steps:
        _check(store, step, store.restore(step), prints)
        counts.append(server.requests())
    return counts


def _time(contender: Contender, workload: str, scale: float) -> Times:
    steps = _DELTA_STEPS if isinstance(contender, Pagestore) and workload != "dense" else _STEPS
    prints, saves, restores = [], [], []
    for step, state in enumerate(islice(WORKLOADS[workload](scale), steps)):
        start = time.perf_counter()
        contender.save(state, step)
        saves.append(time.perf_counter() - start)
        prints.append(_fingerprint(state))
    for step in np.linspace(1, steps - 1, _RESTORES, dtype=int).tolist():
        start = time.perf_counter()
        restored = contender.restore(step)
        restores.append(time.perf_counter() - start)
        _check(contender, step, restored, prints)
    return Times(saves[0], statistics.mean(saves[1:]), statistics.median(restores))


def _fingerprint(state: State) -> bytes:
    hasher = blake3()
    for name, value in sorted(state.items()):
        if isinstance(value, np.ndarray):
            hasher.update(repr((name, value.dtype.str, value.shape)).encode())
            hasher.update(np.ascontiguousarray(value).view(np.uint8).reshape(-1).data)
        else:
            hasher.update(repr((name, value)).encode())
    return hasher.digest()


def _check(contender: Contender, step: int, restored: State, prints: Sequence[bytes]) -> None:
    if _fingerprint(restored) != prints[step]:
        raise SystemExit(f"{contender.name} did not restore the state that was saved at step {step}")


def _count(what: str, counted: float, target: float) -> list[str]:
    return [what, f"{counted:.4g}", f"{target:g}" + ("" if counted <= target else " (missed)")]


def _row(workload: str, name: str, theirs: Times, ours: Times) -> list[str]:
    cells = [f"{seconds * 1000:.0f} ms" for seconds in theirs]
    if theirs is not ours:
        cells = [f"{cell} ({seconds / own:.1f})" for cell, seconds, own in zip(cells, theirs, ours, strict=True)]
    return [f"`{workload}`", name, *cells]


def _print_table(header: Sequence[str], rows: Sequence[Sequence[str]]) -> None:
    for cells in (header, ["---"] * len(header), *rows):
        print(f"| {' | '.join(cells)} |")
    print(flush=True)
