"""What it costs a recording to keep what lets its states be checked."""

import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any
from unittest.mock import patch

import numpy as np

import pagestore
from pagestore.engines import Context, Driver
from pagestore.engines.state_evidence import EvidenceTaker
from tools.bench.calls import run_parts
from tools.bench.measure import ms, timed

STATES: dict[str, tuple[Callable[[], Any], float]] = {  # each with the seconds that a step computes
    "a few numbers": (dict, 0),
    "a few numbers, 1 ms a step": (dict, 0.001),
    "20,000 records, 1 ms a step": (lambda: {"agents": [{"id": n, "x": n / 7} for n in range(20_000)]}, 0.001),
    "32 MiB of cells, 1 ms a step": (lambda: {"u": np.random.default_rng(0).random(1 << 22)}, 0.001),
}


def checks(root: Path, scale: float) -> Iterator[list[str]]:
    steps, evidence = int(3000 * scale), EvidenceTaker.evidence
    for label, (init, compute) in STATES.items():
        spent: list[float] = []

        def step(state: Any, context: Context, compute: float = compute) -> Any:
            end = time.perf_counter() + compute
            while time.perf_counter() < end:
                pass
            return state | {"last": context.input("tick", int)}

        def measured(*arguments: Any, spent: list[float] = spent, **options: Any) -> Any:
            seconds, result = timed(evidence, *arguments, **options)
            spent.append(seconds)
            return result

        with pagestore.open(root) as store, patch.object(EvidenceTaker, "evidence", measured):
            whole = timed(Driver(init, step).record, store.run(label), steps)[0]
        yield [
            f"Sketches and hashes, {label}",
            ms(sum(spent)),
            f"the run: {ms(whole)}",
            f"{sum(spent) / whole:.1%} of it",
        ]


def run(scale: float, *only: str) -> None:
    run_parts((checks,), scale, only)
