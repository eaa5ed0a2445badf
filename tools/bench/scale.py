"""Ten times the usual sizes: large states, long runs, many runs, a large collection and a steady state."""

import multiprocessing
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import closing
from pathlib import Path
from statistics import mean, median
from typing import Any

import numpy as np
import psutil

import pagestore
from pagestore.pages.page import Page
from pagestore.store import backend_of
from pagestore.trees.writer import DraftWriter
from tools.bench.calls import compared, run_parts
from tools.bench.measure import digest, disk_bytes, graph_digest, mb, ms, require, timed, times
from tools.bench.objects import OBJECTS
from tools.bench.workloads import WORKLOADS


def extra_memory(action: Callable[[], Any]) -> tuple[float, int]:
    """Seconds, and the peak growth of private memory. Mapped files are the kernel's to drop, so they do not count."""
    process, done = psutil.Process(), threading.Event()

    def private() -> int:
        memory = process.memory_info()
        return memory.rss - getattr(memory, "shared", 0)

    samples = [private()]

    def watch() -> None:
        while not done.wait(0.05):
            samples.append(private())

    watcher = threading.Thread(target=watch)
    watcher.start()
    try:
        seconds = timed(action)[0]
    finally:
        done.set()
        watcher.join()
    return seconds, max(*samples, private()) - samples[0]


def _save_and_load(folder: Path, name: str, scale: float) -> tuple[float, float, int]:
    saves, grown = [], 0
    with pagestore.open(folder) as store:
        run = store.run("a")
        for _, state in zip(range(5), (WORKLOADS | OBJECTS)[name](scale), strict=False):
            seconds, extra = extra_memory(lambda state=state: run.save(state))
            saves.append(seconds)
            grown = max(grown, extra)
        fingerprint = graph_digest if name in OBJECTS else digest
        expected = fingerprint(state)
        del state
    with pagestore.open(folder) as store:
        loads = [timed(lambda: store.run("a").load())[0] for _ in range(3)]
        require(fingerprint(store.run("a").load()) == expected, f"{name} came back wrong")
    return median(saves[1:]), median(loads), grown


def large_states(root: Path, scale: float) -> Iterator[list[str]]:
    for name in ("dense", "local", "scattered", "agents", "town"):
        usual, large = (_save_and_load(root / f"{name}{size}", name, size * scale) for size in (1, 10))
        yield compared(f"`{name}` ×10: save, per tenth", large[0] / 10, "usual size", usual[0])
        yield compared(f"`{name}` ×10: load, per tenth", large[1] / 10, "usual size", usual[1])
        yield [f"`{name}` ×10: most memory that a save adds, cache included", mb(large[2]), "", ""]


def huge_array(root: Path, scale: float) -> Iterator[list[str]]:
    array = np.arange(int(4.5 * 2**27 * scale), dtype=np.float64)
    with pagestore.open(root, cache_bytes=0) as store:
        seconds, memory = extra_memory(lambda: store.run("a").save(array))
        loading, loaded = timed(store.run("a").load)
    require(digest(loaded) == digest(array), "the array came back wrong")
    yield [
        f"One array of {mb(array.nbytes)}, no cache: save, load, memory",
        f"{ms(seconds)}, {ms(loading)}, {mb(memory)}",
        "",
        "",
    ]


def _beside_fresh(label: str, root: Path, states: Iterator[Any]) -> Iterator[list[str]]:
    def load(folder: Path) -> Any:
        with pagestore.open(folder) as store:
            return store.run("0").load()

    folders = root / "full", root / "fresh"
    with pagestore.open(folders[0]) as full, pagestore.open(folders[1]) as fresh:
        runs = full.run("0"), fresh.run("0")
        saves = [[timed(run.save, state)[0] for run in runs] for _, state in zip(range(300), states, strict=False)]
    loads = [[timed(load, folder)[0] for folder in folders] for _ in range(100)]
    for action, pairs in (("save", saves), ("open and load", loads)):
        in_full, in_fresh = map(median, zip(*pairs, strict=True))
        yield compared(f"{label}: {action}", in_full, "a fresh store", in_fresh)


def long_run(root: Path, scale: float) -> Iterator[list[str]]:
    states, count = WORKLOADS["tiny"](), int(100_000 * scale)
    with pagestore.open(root / "full") as store:
        run = store.run("0")
        for _ in range(count):
            run.save(next(states))
    yield from _beside_fresh(f"{count:,} checkpoints", root, states)


def many_runs(root: Path, scale: float) -> Iterator[list[str]]:
    states, count = WORKLOADS["tiny"](), int(10_000 * scale)
    with pagestore.open(root / "full") as store:
        for name in range(count):
            store.run(str(name)).save(next(states))
    yield from _beside_fresh(f"{count:,} runs", root, states)


def _save_until(folder: Path, started: Any, stop: Any, longest: Any) -> None:
    with pagestore.open(folder) as store:
        run = store.run("beside")
        for state in WORKLOADS["tiny"]():
            longest.value = max(longest.value, timed(run.save, state)[0])
            started.set()
            if stop.wait(0.005):
                return


def collection(root: Path, scale: float) -> Iterator[list[str]]:
    rng, nodes = np.random.default_rng(0), int(5000 * scale)
    with pagestore.open(root) as store:
        for name in ("live", "dead"):
            with closing(backend_of(store).begin(backend_of(store).head(f"bench/{name}"))) as transaction:
                write = DraftWriter(transaction).write_page
                roots = [write(Page(b"", tuple(write(Page(rng.bytes(100))) for _ in range(99)))) for _ in range(nodes)]
                head = transaction.commit(b"", [write(Page(b"", tuple(roots)))])
        with closing(backend_of(store).begin(head)) as transaction:
            transaction.commit(None, ())
        context = multiprocessing.get_context("spawn")
        started, stop, longest, reports = context.Event(), context.Event(), context.Value("d"), []
        writer = context.Process(target=_save_until, args=(root, started, stop, longest))
        writer.start()
        try:
            require(started.wait(60), "the writer did not start")
            time.sleep(0.2)
            longest.value = 0
            seconds, memory = extra_memory(lambda: reports.append(store.gc()))
        finally:
            stop.set()
            writer.join()
    require(reports[0].deleted_pages == nodes * 100 + 1, "gc deleted the wrong number of pages")
    yield [f"gc of {nodes * 200:,} pages, half dead: time, memory", f"{ms(seconds)}, {mb(memory)}", "", ""]
    yield ["The longest save beside it", ms(longest.value), "", ""]


def steady_state(root: Path, scale: float) -> Iterator[list[str]]:
    steps, sizes = max(int(5000 * scale), 250), []
    with pagestore.open(root) as store:
        run = store.run("a")
        for step, state in zip(range(1, steps + 1), WORKLOADS["scattered"](0.05), strict=False):
            run.save(state)
            if step % 25 == 0:
                run.prune(keep_last=10)
                store.gc()
                sizes.append(disk_bytes(root))
        require(digest(run.load()) == digest(state), "the last state came back wrong")
    early, late = sizes[len(sizes) // 5], mean(sizes[-2:])
    yield [
        f"File after {steps:,} steps of save, prune and gc",
        mb(late),
        f"after a fifth: {mb(early)}",
        times(early / late),
    ]


def run(scale: float, *only: str) -> None:
    run_parts((large_states, huge_array, long_run, many_runs, collection, steady_state), scale, only)
