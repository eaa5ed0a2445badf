"""Saves, restores and disk on the five workloads, beside every peer."""

import gc
import math
import tempfile
from collections.abc import Callable, Iterator, Sequence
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
_OTHER_PEERS = Pickle, Sqlite, Icechunk, Restic
_OTHER_PEERS_STEPS = 5
_RIVAL_RESTORES = 10


@dataclass
class Result:
    peer: Peer
    saves: list[float] = field(default_factory=list)
    first_saves: list[float] = field(default_factory=list)  # more of them, since one alone is mostly noise
    restores: list[float] = field(default_factory=list)

    def figures(self) -> list[float]:
        saves, restores = self.saves, self.restores or [math.inf]
        return [
            median([saves[0], *self.first_saves]),
            mean(saves[1:]),
            median(restores),
            max(restores),
            self.peer.size() / len(saves),
        ]


def race(
    states: Iterator[Any],
    steps: int,
    peers: Sequence[type[Peer]],
    root: Path,
    fingerprint: Callable[[Any], bytes] = digest,
    every: int = 1,
) -> list[Result]:
    """The peers take turns at each step, so that they meet the same machine.

    pagestore restores `every` so many steps, and each restore is checked. Each is the better of two, or the worst step
    would be the one that met a hiccup.
    """
    results = [Result(peer(Path(tempfile.mkdtemp(dir=root)))) for peer in peers]
    stride = max(steps // _RIVAL_RESTORES // every, 1) * every
    digests = {}
    for step, state in zip(range(steps), states, strict=False):
        if step % every == 0:
            digests[step] = fingerprint(state)
        for result in results:
            if step == 0 and isinstance(result.peer, Pagestore | PickleZstd | Sqlite):
                result.first_saves = [_first_save(type(result.peer), state, root) for _ in range(4)]
            result.saves.append(timed(result.peer.save, step, state)[0])
            if step % stride:
                result.peer.forget(step)
    del state, states  # A restore is timed as in a new process, without the simulation's objects.
    for result in results:
        result.peer.close()
    for step, expected in digests.items():
        for result in results:
            if isinstance(result.peer, Pagestore) or step % stride == 0:
                tries = [_restore(result.peer, step, check) for check in (None, (fingerprint, expected))]
                result.restores.extend([] if None in tries else [min(tries)])
    return results


def _restore(peer: Peer, step: int, check: tuple[Callable[[Any], bytes], bytes] | None) -> Any:
    """Its time, or None if a pickle cannot load what it saved."""
    gc.collect()  # The restore before may have left a graph behind.
    try:
        seconds, restored = timed(peer.load, step)
    except RecursionError:
        require(not isinstance(peer, Pagestore), f"pagestore could not restore step {step}")
        return None
    require(check is None or check[0](restored) == check[1], f"{peer.name} restored step {step} wrongly")
    return seconds


def _first_save(peer: type[Peer], state: Any, root: Path) -> float:
    with tempfile.TemporaryDirectory(dir=root) as folder, closing(peer(Path(folder))) as fresh:
        return timed(fresh.save, 0, state)[0]


def beside(ours: Result, rival: Result) -> list[str]:
    """Each of our figures, and how many times better it is. Our worst restore meets the rival's median."""
    theirs = rival.figures()
    theirs[3] = theirs[2]
    formats = [ms, ms, ms, ms, mb]
    cells = zip(formats, ours.figures(), theirs, strict=True)
    return [f"{show(a)} ({times(b / a) if b < math.inf else 'the peer fails'})" for show, a, b in cells]


def run(scale: float, *only: str) -> None:
    peer_rows = []

    def rows() -> Iterator[list[str]]:
        for name in only or WORKLOADS:
            rival = Sqlite if name == "tiny" else PausedPickleZstd
            with tempfile.TemporaryDirectory() as root:
                ours, theirs = race(
                    WORKLOADS[name](scale), 10 if name == "dense" else 100, [Pagestore, rival], Path(root)
                )
                yield [f"`{name}`", rival.name, *beside(ours, theirs)]
                others = [] if only else [peer for peer in (PausedPickleZstd, *_OTHER_PEERS) if peer is not rival]
                others = list(filter(methodcaller("handles", next(WORKLOADS[name](scale))), others))
                rest = race(WORKLOADS[name](scale), _OTHER_PEERS_STEPS, others, Path(root)) if others else []
                for result in (theirs, *rest):
                    _, save, restore, _, size = result.figures()
                    peer_rows.append(
                        [f"`{name}`", result.peer.name, len(result.saves), ms(save), ms(restore), mb(size)]
                    )

    print_table(["Workload", "Beside", *RATIOS], rows())
    print_table(["Workload", "Peer", "Checkpoints", "Save", "Restore", "Disk a checkpoint"], peer_rows)
