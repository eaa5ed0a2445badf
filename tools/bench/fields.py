"""Solvers in which every number changes, with both kinds of compression, beside pcodec and pickle + zstd."""

import os
import pickle
import tempfile
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from itertools import islice
from pathlib import Path
from statistics import geometric_mean, mean, median
from typing import Literal, NamedTuple

import numpy as np
from pcodec import ChunkConfig, standalone

import pagestore
from tools.bench.measure import digest, disk_bytes, ms, print_table, require, timed, times
from tools.bench.peers import Peer, PickleZstd
from tools.bench.solvers import FIELDS, OTHERS, State

_WARM_UP, _CHECKPOINTS = 100, 64
_FAR_APART, _CHECKPOINTS_FAR_APART = 50, 16  # Most of this time goes to the solvers.
_PCODEC_CHUNK = 1 << 18  # its own default, in numbers


class Pcodec(Peer):
    """Its defaults, on two threads, and one fsynced file a checkpoint."""

    def __init__(self, folder: Path) -> None:
        super().__init__(folder)
        self._threads = ThreadPoolExecutor(2)

    def save(self, step: int, state: State) -> None:
        numbers = [array.reshape(-1).view(array.real.dtype) for array in state.values()]
        chunks = [chunk for flat in numbers for chunk in np.array_split(flat, -(-len(flat) // _PCODEC_CHUNK))]
        config = ChunkConfig(enable_8_bit=True)
        with open(self.folder / str(step), "wb") as file:
            pickle.dump(list(self._threads.map(lambda chunk: standalone.simple_compress(chunk, config), chunks)), file)
            file.flush()
            os.fsync(file.fileno())

    def close(self) -> None:
        self._threads.shutdown()


class Store(Peer):
    def __init__(self, folder: Path, compression: Literal["fast", "small"]) -> None:
        super().__init__(folder)
        self._store = pagestore.open(folder, compression=compression)
        self._run = self._store.run("bench")

    def save(self, step: int, state: State) -> None:
        self._run.save(state, step=step)

    def load(self, step: int) -> State:
        with pagestore.open(self.folder) as store:
            state: State = store.run("bench").load(step=step)
        return state

    def close(self) -> None:
        self._store.close()


class Measured(NamedTuple):
    """By peer: raw bytes over stored bytes, the mean save, the worst restore, and the mean restore in order."""

    ratio: dict[str, float]
    save: dict[str, float]
    worst: dict[str, float]
    in_order: dict[str, float]


def run(scale: float, *only: str) -> None:
    """Without `only`, the solvers that the targets are set for. `others` stands for those that nothing is tuned to."""
    names = list(OTHERS) if only == ("others",) else only or list(FIELDS)
    every_step, far_apart = {}, {}
    for name in names:
        states = islice((FIELDS | OTHERS)[name](scale), _WARM_UP, None)
        every_step[name] = _measure(islice(states, _CHECKPOINTS), restores=True)
        far_apart[name] = _measure(islice(states, 0, _FAR_APART * _CHECKPOINTS_FAR_APART, _FAR_APART), restores=False)
    print(f"Raw bytes over stored bytes, and the mean save, with every step saved, {_CHECKPOINTS} times:\n")
    _print_saves(every_step)
    print(f"The same with every {_FAR_APART}th step saved, {_CHECKPOINTS_FAR_APART} times:\n")
    _print_saves(far_apart)
    print("Restores with every step saved, and how many times as long as pickle + zstd's median they take:\n")
    header = ["Solver", "pickle + zstd", "fast, worst", "fast, in order", "small, worst", "small, in order"]
    print_table(header, (_restore_row(name, measured) for name, measured in every_step.items()))


def _measure(states: Iterator[State], *, restores: bool) -> Measured:
    makers: dict[str, Callable[[Path], Peer]] = {
        "zstd": PickleZstd,
        "pcodec": Pcodec,
        "fast": lambda folder: Store(folder, "fast"),
        "small": lambda folder: Store(folder, "small"),
    }
    with tempfile.TemporaryDirectory() as root:
        peers = {name: make(Path(tempfile.mkdtemp(dir=root))) for name, make in makers.items()}
        saves: dict[str, list[float]] = {name: [] for name in peers}
        digests, raw_bytes = [], 0
        for step, state in enumerate(states):
            digests.append(digest(state))
            raw_bytes += sum(array.nbytes for array in state.values())
            for name, peer in peers.items():
                saves[name].append(timed(peer.save, step, state)[0])
        for peer in peers.values():
            peer.close()
        ratios = {name: raw_bytes / disk_bytes(peer.folder) for name, peer in peers.items()}
        measured = Measured(ratios, {name: mean(seconds) for name, seconds in saves.items()}, {}, {})
        if restores:
            measured.worst["zstd"] = measured.in_order["zstd"] = median(_restores(peers["zstd"].load, digests))
        for name in ("fast", "small"):
            with pagestore.open(peers[name].folder) as store:
                in_order = mean(_restores(store.run("bench").load, digests))
            if restores:
                measured.in_order[name] = in_order
                measured.worst[name] = _worst_restore(peers[name], digests)
    return measured


def _restores(load: Callable[..., State], digests: list[bytes]) -> list[float]:
    seconds = []
    for step, expected in enumerate(digests):
        took, state = timed(load, step=step)
        require(digest(state) == expected, f"step {step} was restored wrongly")
        seconds.append(took)
    return seconds


def _worst_restore(peer: Peer, digests: list[bytes]) -> float:
    """Each from a new handle. The slowest few are tried again, so that one hiccup does not decide."""
    slowest = sorted(zip(_restores(peer.load, digests), range(len(digests)), strict=True))[-6:]
    return max(min(seconds, timed(peer.load, step)[0]) for seconds, step in slowest)


def _print_saves(results: dict[str, Measured]) -> None:
    gains = {name: ratio["small"] / ratio["pcodec"] for name, (ratio, *_) in results.items()}
    rows = []
    for name, (ratio, save, *_) in results.items():
        cells = [f"{ratio[peer]:.2f}, {ms(save[peer])}" for peer in ratio]
        rows.append([name, *cells, times(gains[name]), times(save["pcodec"] / save["small"])])
    rows.append(["Geometric mean", "", "", "", "", times(geometric_mean(gains.values())), ""])
    peers = ["pickle + zstd", "pcodec", "fast", "small"]
    print_table(["Solver", *peers, "small beside pcodec: disk", "save"], rows)


def _restore_row(name: str, measured: Measured) -> list[str]:
    peer = measured.worst["zstd"]
    seconds = [kind[ours] for ours in ("fast", "small") for kind in (measured.worst, measured.in_order)]
    return [name, ms(peer), *(f"{ms(each)} ({times(each / peer)})" for each in seconds)]
