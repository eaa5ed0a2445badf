"""The full stress programme: every scenario at full length on each backend, a few runs at a time."""

import os
import signal
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor, as_completed
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

_LONGEST_RUN_SECONDS = 3600
_LINES_OF_A_FAILURE = 60
_BACKENDS = ("lmdb", "folder", "minio")


class Item(NamedTuple):
    scenario: str
    backend: str
    count: int | None  # None for every case


class Outcome(NamedTuple):
    passed: bool
    text: str  # one line of counts, or the command and the end of its output


def _on_each_backend(scenario: str, *counts: int | None) -> list[Item]:
    return [Item(scenario, backend, count) for backend, count in zip(_BACKENDS, counts, strict=True)]


# The longest come first, so that no core is idle at the end.
FULL = [
    *_on_each_backend("model", 200, 200, 200),
    *_on_each_backend("solver", 300_000, 20_000, 20_000),
    *_on_each_backend("overlaps", 1000, 1000, 1000),
    *_on_each_backend("repeats", 640, 640, 640),
    Item("fuzz", "memory", 5000),
    # Each round checks every step that is kept, so many short runs cost much less than a long one.
    Item("kills", "minio", 400),
    *[Item("kills", "folder", 600)] * 2,
    *[Item("kills", "lmdb", 600)] * 14,
    *_on_each_backend("crowd", 300, 300, 300),
    *_on_each_backend("threads", 120, 120, 120),
    *_on_each_backend("groups", 40, 40, 40),
    *_on_each_backend("pages", None, None, None),
    Item("outages", "fake-s3", None),
    Item("disk", "lmdb", 50),
]


def run_programme(items: Sequence[Item], seed: int, scale: float, jobs: int) -> Iterator[Outcome]:
    """Each item is a process with a seed of its own, and a failure does not stop the others."""
    running: set[int] = set()
    with ThreadPoolExecutor(jobs) as pool:
        runs = [pool.submit(_run, item, seed + number, scale, running) for number, item in enumerate(items)]
        try:
            yield from (run.result() for run in as_completed(runs))
        finally:
            pool.shutdown(wait=False, cancel_futures=True)
            for leader in list(running):  # Ctrl-C does not reach other process groups.
                _end_group(leader)


def _run(item: Item, seed: int, scale: float, running: set[int]) -> Outcome:
    arguments = [item.scenario, "--backend", item.backend, "--seed", str(seed)]
    if item.count:
        arguments += ["--count", str(max(round(item.count * scale), 1))]
    command, began = [sys.executable, "-m", "tools.stress", *arguments], time.monotonic()
    with tempfile.TemporaryFile("w+") as counts, tempfile.TemporaryFile("w+") as errors:
        # In a process group of its own, so that its children and its server can be ended with it.
        process = subprocess.Popen(
            command, stdout=counts, stderr=errors, cwd=Path(__file__).parents[2], process_group=0
        )
        deadline = threading.Timer(_LONGEST_RUN_SECONDS * max(scale, 1), _end_group, [process.pid])
        deadline.start()
        running.add(process.pid)
        _, status, usage = os.wait4(process.pid, 0)
        process.returncode = os.waitstatus_to_exitcode(status)
        deadline.cancel()
        running.remove(process.pid)
        _end_group(process.pid)
        counts.seek(0), errors.seek(0)
        cost = f"{time.monotonic() - began:.0f} s, {usage.ru_utime + usage.ru_stime:.0f} s of processor"
        title = f"{' '.join(arguments)} ({cost})"
        if process.returncode == 0:
            return Outcome(True, f"ok {title}: {'; '.join(map(str.strip, counts))}")
        ending = "    ".join(errors.readlines()[-_LINES_OF_A_FAILURE:])
        return Outcome(False, f"FAILED {title} with status {process.returncode}\n    {ending}")


def _end_group(leader: int) -> None:
    with suppress(ProcessLookupError):
        os.killpg(leader, signal.SIGKILL)
