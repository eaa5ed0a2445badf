"""The conformance suite: it holds a blob store to each rule of the contract, and then keeps a store on it."""

import logging
import multiprocessing
import random
import threading
import warnings
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress
from multiprocessing.connection import Connection
from typing import TypeAlias

import numpy as np

from pagestore.backends.objects.blobs import BlobStore
from pagestore.backends.objects.packs import PACK_BYTES
from pagestore.errors import BackendError, ConflictError, UsageError
from pagestore.store import open as open_store

Connect: TypeAlias = Callable[[], BlobStore]

_RIVALS = 6
_ROUNDS = 12
_SWAPS = 50
_PROCESSES = 3
_SECONDS_FOR_A_PROCESS = 120
_COUNTER = "heads/counter"
_ALL_BYTES = bytes(range(256))
_LONGEST_KEY = "heads/A-z_0.9~=2F".ljust(200, "x")


def check_blob_store(connect: Connect, *, listed: int = 1100) -> None:
    """Test a blob store, and raise a `BackendError` that names the first rule that it breaks.

    `connect` is called several times. Each call returns a handle on the same place, which must be empty (`UsageError`
    if it is not) and is left holding a small store. `listed` is how many packs, and how many records, are written
    to try a long listing. Forked processes call `connect` too, and race; a warning is logged if they cannot reach it.
    No test can show that a write survives a power cut, or that a race is never lost.
    """
    blobs = connect()
    if not isinstance(blobs, BlobStore):
        lacking = [name for name in vars(BlobStore) if not name.startswith("_") and not hasattr(blobs, name)]
        raise BackendError(f"{blobs!r} is not a blob store, since it lacks {', '.join(lacking)}")
    if any(True for start in ("", "heads/", "packs/") for _ in blobs.objects(start)):
        raise UsageError(f"{blobs.location} is not empty; check a blob store in a place that can be thrown away")
    _check_records(blobs, connect())
    _check_versions(blobs, connect())
    _check_packs(blobs, connect())
    _check_listing(blobs, connect(), listed)
    _check_races([connect() for _ in range(_RIVALS // 2)] * 2)
    _check_processes(blobs, connect)
    _check_store(blobs, connect())


def _require(holds: object, rule: str) -> None:
    if not holds:
        raise BackendError(f"the blob store breaks a rule: {rule}")


def _check_records(writer: BlobStore, reader: BlobStore) -> None:
    for key in ("check", _LONGEST_KEY):
        _require(reader.get(key) is None, "get gives None for a record that does not exist")
        first = writer.put_if(key, _ALL_BYTES, None).etag
        _require(first, "put_if without an etag creates a record, and gives its etag")
        _require(reader.get(key) == (_ALL_BYTES, first), "get gives a new record at once, with the etag of put_if")
        _require(reader.put_if(key, b"x", None).etag is None, "put_if without an etag fails if the record exists")
        second = writer.put_if(key, b"second", first).etag
        _require(second, "put_if with the current etag succeeds")
        _require(second != first, "a record's etag changes with its body")
        _require(reader.get(key) == (b"second", second), "get gives the newest version at once")
        _require(reader.put_if(key, b"x", first).etag is None, "put_if with an old etag fails")
        _require(writer.get(key) == (b"second", second), "a put_if that fails changes nothing")
        etags = [blob.etag for blob in reader.objects(key)]
        _require(etags in ([""], [second]), "objects gives a record, with its current etag or with none")


def _check_versions(writer: BlobStore, reader: BlobStore) -> None:
    key, large = "heads/versions", random.Random(1).randbytes((1 << 20) + 1001)
    etags = [writer.put_if(key, large, None).etag]
    _require(reader.get(key) == (large, etags[0]), "get gives a large record whole")
    bodies = [b"%04d" % number * 1000 for number in range(_SWAPS)]

    def swap_all() -> None:
        for body in bodies:
            etag = writer.put_if(key, body, etags[-1]).etag
            _require(etag, "put_if with the current etag succeeds")
            _require(etag not in etags, "a record's etag changes with its body, even at once and at the same size")
            etags.append(etag)

    with ThreadPoolExecutor(1) as pool:
        swapping = pool.submit(swap_all)
        while not swapping.done():
            stored = reader.get(key)
            _require(stored and stored.body in (large, *bodies), "get during a swap gives the old record or the new")
        swapping.result()


def _check_packs(writer: BlobStore, reader: BlobStore) -> None:
    key, body = "packs/check", random.Random(0).randbytes(PACK_BYTES + 1001)
    _require(reader.get_range("packs/absent", 0, 1) is None, "get_range gives None for a pack that does not exist")
    writer.put(key, body)
    for offset, length in ((0, len(body)), (0, 1), (1000, 70_000), (len(body) - 1, 1)):
        _require(reader.get_range(key, offset, length) == body[offset : offset + length], "get_range gives just those")
    _require(reader.get_range(key, len(body) - 5, 100) == body[-5:], "get_range gives fewer bytes at a pack's end")
    _require(reader.get_range(key, len(body) + 5, 100) == b"", 'get_range gives b"" past the end of a pack')
    _require(
        writer.delete([key, "packs/absent"]) == {}, "delete gives {} if all packs are gone, also if one already was"
    )
    _require(reader.get_range(key, 0, 1) is None, "a deleted pack cannot be read")


def _check_listing(writer: BlobStore, reader: BlobStore, count: int) -> None:
    def sizes(start: str) -> list[tuple[str, int]]:
        return sorted((blob.key, blob.size) for blob in reader.objects(start))

    _require(sizes("packs/") == [], "objects gives no deleted pack")
    packs = sorted((f"packs/check_{number}", number % 7 + 1) for number in range(count))
    with ThreadPoolExecutor(_RIVALS) as pool:
        list(pool.map(lambda pack: writer.put(pack[0], bytes(pack[1])), [*packs, ("packs/check-0", 1)]))
    _require(
        sizes("packs/") == [("packs/check-0", 1), *packs], "objects gives each pack once and at once, with its size"
    )
    _require(sizes("packs/check_") == packs, "objects gives only the keys that begin with exactly `start`")
    _require([key for key, _ in sizes("")] == ["check"], "objects leaves out keys that have a further slash")
    writer.delete([key for key, _ in packs])
    _require(sizes("packs/") == [("packs/check-0", 1)], "delete removes all the packs that it is given, and no other")
    writer.delete(["packs/check-0"])
    records = sorted(f"heads/check_{number}" for number in range(count))
    with ThreadPoolExecutor(_RIVALS) as pool:
        list(pool.map(lambda key: writer.put_if(key, b"x", None), records))
    _require([key for key, _ in sizes("heads/check_")] == records, "objects gives each record once and at once")


def _check_races(rivals: list[BlobStore]) -> None:
    start = threading.Barrier(len(rivals))

    def race(key: str, etag: str | None) -> str | None:
        def enter(number: int) -> tuple[bytes, str | None]:
            body = f"{etag} {number}".encode()
            start.wait()
            return body, rivals[number].put_if(key, body, etag).etag

        won = [entry for entry in pool.map(enter, range(len(rivals))) if entry[1]]
        _require(len(won) == 1, f"of several put_if at once from one version, one succeeds ({len(won)} did)")
        _require(rivals[0].get(key) == won[0], "after a race, the record is the winner's")
        return won[0][1]

    with ThreadPoolExecutor(len(rivals)) as pool:
        for number in range(_ROUNDS):
            race(f"heads/race-{number}", race(f"heads/race-{number}", None))


def _check_processes(blobs: BlobStore, connect: Connect) -> None:
    """Processes raise one counter. Two swaps that succeed from one version leave it below the number of successes."""
    context, pipes = multiprocessing.get_context("fork"), []
    with ExitStack() as stack:
        for _ in range(_PROCESSES):
            ours, theirs = map(stack.enter_context, context.Pipe())
            process = context.Process(target=_count, args=(connect, theirs))
            with warnings.catch_warnings():
                warnings.simplefilter("ignore", DeprecationWarning)  # about threads; a child that hangs is given up
                process.start()
            stack.callback(process.join)
            stack.callback(process.kill)
            theirs.close()
            pipes.append(ours)
        blobs.put_if(_COUNTER, b"0", None)  # Only now, so that a forked copy of a store in memory lacks it.
        if None in _ask(pipes):
            logging.getLogger("pagestore").warning(
                "only threads were raced: no other process reaches %s", blobs.location
            )
            return
        wins = _ask(pipes)
    _require(None not in wins, "get and put_if work in several processes at once")
    stored = blobs.get(_COUNTER)
    _require(
        stored and int(stored.body) == sum(filter(None, wins)),
        "of several processes' put_if from one version, one succeeds",
    )


def _ask(pipes: list[Connection]) -> list[int | None]:
    """Let all the processes take their next step. None is from one that cannot."""
    answers: list[int | None] = [None] * len(pipes)
    with suppress(EOFError, OSError):
        for pipe in pipes:
            pipe.send(None)
        for number, pipe in enumerate(pipes):
            answers[number] = pipe.recv() if pipe.poll(_SECONDS_FOR_A_PROCESS) else None
    return answers


def _count(connect: Connect, pipe: Connection) -> None:
    pipe.recv()
    blobs = connect()
    pipe.send(0 if blobs.get(_COUNTER) else None)
    pipe.recv()
    wins = 0
    for _ in range(2 * _SWAPS):
        if not (stored := blobs.get(_COUNTER)):
            return
        wins += bool(blobs.put_if(_COUNTER, b"%d" % (int(stored.body) + 1), stored.etag).etag)
    pipe.send(wins)


def _check_store(here: BlobStore, there: BlobStore) -> None:
    cells = np.random.default_rng(0).random(50_000)
    with open_store(here) as store, open_store(there, create=False) as other:
        run = store.run("check")
        for step in range(4):
            cells[step * 9000 :][:9000] += 1
            run.save({"cells": cells}, step)
        stale = other.run("check")
        run.fork("fork").prune(keep_last=1)
        run.save({})
        try:
            stale.save({})
        except ConflictError:
            store.delete_run("check")
        _require(other.runs() == ["fork"], "a stale writer gets ConflictError, and another handle sees a deletion")
        _require(other.gc(compact=True).deleted_pages, "gc finds what a deleted run has left")
        _require(np.array_equal(store.run("fork").load(path="cells"), cells), "a fork loads after gc")
        _require(store.verify().ok, "verify finds nothing wrong")
