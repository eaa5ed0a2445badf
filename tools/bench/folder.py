"""A shared folder beside a local store on the same disk: saves, restores, disk, and the files that a commit leaves."""

import tempfile
from collections.abc import Iterator
from pathlib import Path

from tools.bench.measure import print_table
from tools.bench.peers import Pagestore, SharedPagestore
from tools.bench.states import RATIOS, beside, race
from tools.bench.workloads import WORKLOADS


def run(scale: float, *only: str) -> None:
    def rows() -> Iterator[list[str]]:
        for name in only or WORKLOADS:
            steps = 10 if name == "dense" else 100
            with tempfile.TemporaryDirectory() as root:
                shared, local = race(WORKLOADS[name](scale), steps, [SharedPagestore, Pagestore], Path(root), every=5)
                files = sum(1 for _ in shared.peer.folder.rglob("*"))
                yield [f"`{name}`", *beside(shared, local), f"{files / steps:.1f}"]

    print_table(["Shared folder, beside a local store", *RATIOS, "Files a checkpoint"], rows())
