"""A group's save beside its ranks saving separate runs at once, and what one rank costs among 8 to 1,024."""

import json
import subprocess
import sys
import threading
import time
from collections.abc import Iterable, Iterator, Sequence
from statistics import median
from typing import Any, NamedTuple

import numpy as np

import pagestore
from pagestore.backends.objects.blobs import Listed, Stored, Swap
from pagestore.engines.mpi import Block, Group
from tools.bench.measure import mb, ms, print_table, require, times
from tools.stress.simulated_ranks import on_ranks
from tools.stress.sites import sites

_RANKS, _SAVES, _COLUMNS = 2, 20, 1024
_SIMULATED_ROWS = 8


class Cost(NamedTuple):
    requests: int
    stored_bytes: int  # to and from the store
    message_bytes: int  # to and from other ranks


class _CountingBlobs:
    """One rank's connection to a blob store in memory."""

    location = "blobs in memory"
    _lock = threading.Lock()

    def __init__(self, blobs: dict[str, bytes]) -> None:
        self._blobs = blobs
        self.sizes: list[int] = []  # of each request

    def get(self, key: str) -> Stored | None:
        self.sizes.append(len(body := self._blobs.get(key) or b""))
        return Stored(body, str(hash(body))) if key in self._blobs else None

    def put_if(self, key: str, body: bytes, etag: str | None) -> Swap:
        self.sizes.append(len(body))
        with self._lock:
            if etag != (str(hash(self._blobs[key])) if key in self._blobs else None):
                return Swap(None, False)
            self._blobs[key] = body
        return Swap(str(hash(body)), False)

    def get_range(self, key: str, offset: int, length: int) -> bytes | None:
        self.sizes.append(len(body := self._blobs.get(key, b"")[offset : offset + length]))
        return body if key in self._blobs else None

    def put(self, key: str, body: bytes) -> None:
        self.sizes.append(len(body))
        self._blobs[key] = body

    def delete(self, keys: Sequence[str]) -> dict[str, str]:
        self.sizes.append(0)
        for key in keys:
            self._blobs.pop(key, None)
        return {}

    def objects(self, start: str) -> Iterable[Listed]:
        self.sizes.append(0)
        found = [(key, body) for key, body in list(self._blobs.items()) if key.startswith(start)]
        return [Listed(key, len(body), str(hash(body))) for key, body in found if "/" not in key[len(start) :]]


def _state(rank: int, ranks: int, rows: int) -> dict[str, Any]:
    random = np.random.default_rng(rank)
    block = Block(random.random((rows, _COLUMNS)), (rank * rows, 0), (ranks * rows, _COLUMNS))
    return {"t": 0, "u": block, "random": random}


def _advance(state: dict[str, Any], cells: np.ndarray[Any, Any], is_dense: bool) -> None:
    state["t"] += 1
    if is_dense:
        cells *= 0.999
    else:
        cells.flat[state["random"].integers(0, cells.size, cells.size // 1000)] += 1


def costs(ranks: int) -> dict[str, Cost]:
    """Of a fourth save, and of a resume by a new job: the most for any rank but 0, and rank 0's."""
    blobs: dict[str, bytes] = {}
    pagestore.open(_CountingBlobs(blobs)).close()

    def job(comm: Any, saves: int) -> tuple[Cost, bytes]:
        with pagestore.open(counted := _CountingBlobs(blobs)) as store:
            group = Group(store.run("r"), comm)
            state, _ = group.resume(lambda: _state(comm.rank, ranks, _SIMULATED_ROWS))
            for _ in range(saves):
                _advance(state, state["u"].array, is_dense=False)
                counted.sizes, comm.moved_bytes = [], 0
                group.save(state)
            return Cost(len(counted.sizes), sum(counted.sizes), comm.moved_bytes), state["u"].array.tobytes()

    found, arrays = {}, []
    for what, saves in ("save", 3), ("resume", 0):
        each, cells = zip(*on_ranks(ranks, lambda comm: job(comm, saves)), strict=True)  # noqa: B023
        found |= {what: Cost(*map(max, zip(*each[1:], strict=True))), f"{what} on rank 0": each[0]}
        arrays.append(cells)
    require(arrays[0] == arrays[1], "the ranks resumed with other cells than they saved")
    return found


def _timed_job(location: str, shared: bool, rows: int, is_dense: bool) -> None:
    """On each rank. A save counts until the last rank is done, and the two kinds take turns."""
    from mpi4py import MPI

    comm, seconds = MPI.COMM_WORLD, ([], [])  # type: ignore[var-annotated]
    with pagestore.open(location, shared=shared or None) as store:
        group, own = Group(store.run("group"), comm), store.run(f"rank {comm.rank}")
        state, _ = group.resume(lambda: _state(comm.rank, comm.size, rows))
        # The two must not hold equal pages, or one would find the other's.
        alone = _state(comm.size + comm.rank, 2 * comm.size, rows)
        alone["u"] = alone["u"].array
        own.save(alone)
        for _ in range(_SAVES):
            _advance(state, state["u"].array, is_dense)
            _advance(alone, alone["u"], is_dense)
            for taken, save, saved in (seconds[0], group.save, state), (seconds[1], own.save, alone):
                comm.Barrier()
                began = time.perf_counter()
                save(saved)
                taken.append(time.perf_counter() - began)
                taken[-1] = comm.allreduce(taken[-1], MPI.MAX)
        stored = group.run.load(path=("u", slice(comm.rank * rows, (comm.rank + 1) * rows)))
        require(np.array_equal(stored, state["u"].array), "the group's array is not what its ranks saved")
    if comm.rank == 0:
        print(json.dumps(list(map(median, seconds))))


def _timed_rows(scale: float, backends: Sequence[str]) -> Iterator[list[object]]:
    for backend in backends:
        with sites(backend) as new_site:
            for change, rows in ("0.1% of cells", 8), ("0.1% of cells", 8192), ("every cell", 2048):
                site, rows = new_site(), max(int(rows * scale), 1)
                site.open().close()
                arguments = json.dumps([site.location, site.shared, rows, change == "every cell"])
                command = ["mpiexec", "-n", str(_RANKS), sys.executable, "-m", "mpi4py", "-m", __name__, arguments]
                group, apart = json.loads(subprocess.check_output(command))
                yield [backend, mb(rows * _COLUMNS * 8), change, ms(group), ms(apart), times(group / apart)]


def run(scale: float, *only: str) -> None:
    backends = [name for name in ("lmdb", "folder", "minio") if not only or name in only]
    if backends:
        header = ["Store", "A rank's block", "Changed", f"Group of {_RANKS}", "Separate runs", "Ratio"]
        print_table(header, _timed_rows(scale, backends))
    if not only or "costs" in only:
        header = ["Ranks", "Call", "Requests", "Bytes to and from the store", "Bytes of messages"]
        found = ((ranks, costs(ranks)) for ranks in (8, 64, 256, 1024) if ranks <= max(1024 * scale, 8))
        print_table(
            header,
            ([ranks, what, cost[0], *map(mb, cost[1:])] for ranks, each in found for what, cost in each.items()),
        )


if __name__ == "__main__":
    _timed_job(*json.loads(sys.argv[1]))
