"""Saves, restores and disk on the five workloads, beside every peer."""

import tempfile
from collections.abc import Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass, field
from operator import methodcaller
from pathlib import Path
from statistics import mean, median
from typing import Any

from tools.bench.measure import digest, mb, ms, print_table, require, timed, times
from tools.bench.peers import Icechunk, Pagestore, PausedPickleZstd, Peer, Pickle, PickleZstd, Restic, Sqlite
from tools.bench.workloads import WORKLOADS

RATIOS = ["First save", "Save", "Restore, median", "Restore, worst", "Disk a checkpoint"]
_OTHER_PEERS = Pickle, PickleZstd, PausedPickleZstd, Sqlite, Icechunk, Restic
_OTHER_PEERS_STEPS = 5
_RIVAL_RESTORES = 10


@dataclass
class Result:
    peer: Peer
    saves: list[float] = field(default_factory=list)
    first_saves: list[float] = field(default_factory=list)  # more of them, since one alone is mostly noise
    restores: list[float] = field(default_factory=list)

    def figures(self) -> list[float]:
        saves, restores = self.saves, self.restores
        return [
            median([saves[0], *self.first_saves]),
            mean(saves[1:]),
            median(restores),
            max(restores),
            self.peer.size() / len(saves),
        ]


def race(states: Iterator[Any], steps: int, peers: Sequence[type[Peer]], root: Path) -> list[Result]:
    """The peers take turns at each step, so that they meet the same machine.

    Every restore is checked. Each is the better of two, or the worst step would be the one that met a hiccup.
    """
    results = [Result(peer(Path(tempfile.mkdtemp(dir=root)))) for peer in peers]
    stride = max(steps // _RIVAL_RESTORES, 1)
    digests = []
    for step, state in zip(range(steps), states, strict=False):
        digests.append(digest(state))
        for result in results:
            if step == 0 and isinstance(result.peer, Pagestore | PickleZstd | Sqlite):
                result.first_saves = [_first_save(type(result.peer), state, root) for _ in range(4)]
            result.saves.append(timed(result.peer.save, step, state)[0])
            if step % stride:
                result.peer.forget(step)
    del state, states  # A restore is timed as in a new process, without the simulation's objects.
    for result in results:
        result.peer.close()
    for step in range(steps):
        for result in results:
            if isinstance(result.peer, Pagestore) or step % stride == 0:
                result.restores.append(min(_restore(result.peer, step, digests[step]) for _ in range(2)))
    return results


def _restore(peer: Peer, step: int, expected: bytes) -> float:
    seconds, restored = timed(peer.load, step)
    require(digest(restored) == expected, f"{peer.name} restored step {step} wrongly")
    return seconds


def _first_save(peer: type[Peer], state: Any, root: Path) -> float:
    with tempfile.TemporaryDirectory(dir=root) as folder, closing(peer(Path(folder))) as fresh:
        return timed(fresh.save, 0, state)[0]


def beside(ours: Result, rival: Result) -> list[str]:
    """Each of our figures, and how many times better it is. Our worst restore meets the rival's median."""
    theirs = rival.figures()
    theirs[3] = theirs[2]
    formats = [ms, ms, ms, ms, mb]
    return [f"{show(a)} ({times(b / a)})" for show, a, b in zip(formats, ours.figures(), theirs, strict=True)]


def run(scale: float, *only: str) -> None:
    peer_rows = []

    def rows() -> Iterator[list[str]]:
        for name in only or WORKLOADS:
            rival = Sqlite if name == "tiny" else PickleZstd
            with tempfile.TemporaryDirectory() as root:
                ours, theirs = race(
                    WORKLOADS[name](scale), 10 if name == "dense" else 100, [Pagestore, rival], Path(root)
                )
                yield [f"`{name}`", rival.name, *beside(ours, theirs)]
                others = [] if only else [peer for peer in _OTHER_PEERS if peer is not rival]
                others = list(filter(methodcaller("handles", next(WORKLOADS[name](scale))), others))
                rest = race(WORKLOADS[name](scale), _OTHER_PEERS_STEPS, others, Path(root)) if others else []
                for result in (theirs, *rest):
                    _, save, restore, _, size = result.figures()
                    peer_rows.append(
                        [f"`{name}`", result.peer.name, len(result.saves), ms(save), ms(restore), mb(size)]
                    )

    print_table(["Workload", "Beside", *RATIOS], rows())
    print_table(["Workload", "Peer", "Checkpoints", "Save", "Restore", "Disk a checkpoint"], peer_rows)
