"""The journal and the decision archive, beside SQLite with pickled rows and the same batches."""

import pickle
import random
import tempfile
from collections.abc import Iterator
from contextlib import closing
from pathlib import Path
from statistics import median
from typing import Any
from unittest import mock

import pagestore
from pagestore.pages.reader import PageReader
from tools.bench.measure import disk_bytes, mb, ms, print_table, require, timed, times
from tools.bench.peers import durable_sqlite

_DECISIONS_PER_COMMIT = 4096


def record(rng: random.Random) -> dict[str, Any]:
    return {"agent": rng.randrange(10**6), "action": rng.choice(["buy", "sell", "hold"]), "amount": rng.random()}


def decisions(store: pagestore.Store, database: Any, root: Path, scale: float) -> Iterator[list[str]]:
    rng, run = random.Random(0), store.run("decisions")
    database.execute("create table decisions (key text primary key, step integer, record blob)")

    def ours(batch: dict[str, Any]) -> None:
        with run.commit() as commit:
            for key, value in batch.items():
                commit.decide(key, value)
            commit.save({"step": commit.step})

    def theirs(step: int, batch: dict[str, Any]) -> None:
        with database:
            rows = [(key, step, pickle.dumps(value, 5)) for key, value in batch.items()]
            database.executemany("insert into decisions values (?, ?, ?)", rows)

    our_time = their_time = 0.0
    samples = []
    for step in range(max(int(1e6 * scale) // _DECISIONS_PER_COMMIT, 1)):
        batch = {f"{rng.getrandbits(128):032x}": record(rng) for _ in range(_DECISIONS_PER_COMMIT)}
        samples.append(rng.choice(list(batch.items())))
        our_time += timed(ours, batch)[0]
        their_time += timed(theirs, step, batch)[0]
    yield [f"{len(run.decisions):,} decisions", ms(our_time), ms(their_time), times(their_time / our_time)]
    store.gc(compact=True)
    database.execute("pragma wal_checkpoint(truncate)")
    our_size, their_size = disk_bytes(root / "pages"), (root / "db").stat().st_size
    yield ["Their disk, compacted", mb(our_size), mb(their_size), times(their_size / our_size)]
    reads = []
    for key, value in samples:
        with mock.patch.object(PageReader, "read", autospec=True, side_effect=PageReader.read) as read:
            require(store.run("decisions").decisions[key] == value, "a decision came back wrong")
        reads.append(read.call_count)
    yield ["Most pages for a lookup from a fresh handle", str(max(reads)), "", ""]
    empty = store.run("empty")
    pairs = [(timed(run.save, step)[0], timed(empty.save, step)[0]) for step in range(200)]
    full, none = map(median, zip(*pairs, strict=True))
    yield ["A save with them behind it, and with none", f"{ms(full)}, {ms(none)}", "", ""]


def journal(store: pagestore.Store, database: Any, root: Path, scale: float) -> Iterator[list[str]]:
    database.execute("create table journal (position integer primary key, step integer, event blob)")

    def extend(run: pagestore.Run, events: list[Any]) -> None:
        with run.commit() as commit:
            commit.extend(events)

    def append(run: pagestore.Run, events: list[Any]) -> None:
        with run.commit() as commit:
            for event in events:
                commit.append(event)

    def theirs(step: int, events: list[Any]) -> None:
        with database:
            rows = [(step, pickle.dumps(event, 5)) for event in events]
            database.executemany("insert into journal (step, event) values (?, ?)", rows)

    for ours, size, commits in ((extend, 1000, 300), (append, 1000, 300), (append, 1, 2000)):
        rng, run = random.Random(0), store.run(f"{ours.__name__} {size}")
        our_time = their_time = 0.0
        commits = max(int(commits * scale), 1)
        for step in range(commits):
            events = [record(rng) for _ in range(size)]
            our_time += timed(ours, run, events)[0]
            their_time += timed(theirs, step, events)[0]
        require([entry.event for entry in run.journal(commits - 1)] == events, "the journal came back wrong")
        label = f"A commit of {size:,} by `{ours.__name__}`"
        yield [label, ms(our_time / commits), ms(their_time / commits), times(their_time / our_time)]


def run(scale: float, *only: str) -> None:
    def rows() -> Iterator[list[str]]:
        for part in (decisions, journal):
            if not only or part.__name__ in only:
                with (
                    tempfile.TemporaryDirectory() as root,
                    pagestore.open(Path(root, "pages")) as store,
                    closing(durable_sqlite(Path(root, "db"))) as database,
                ):
                    yield from part(store, database, Path(root), scale)

    print_table(["", "pagestore", "SQLite", "Better by"], rows())
