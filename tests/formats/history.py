"""The history that the checked-in stores hold. It must never change: a new format gets a module of its own.

`python -m tests.formats.history FOLDER` writes the stores, and is run once, when a format is fixed.
"""

import collections
import dataclasses
import datetime
import decimal
import enum
import json
import sys
from pathlib import Path
from typing import NamedTuple

import numpy as np
from blake3 import blake3

import pagestore
from tests import servers

ENVIRONMENT = pagestore.Environment("fixture", "1", [pagestore.Plugin("plugin", "2", "hash", "contract")])
STEPS = 19


@dataclasses.dataclass
class Agent:
    name: str
    friends: list


class Point(NamedTuple):
    x: float
    y: float


class Colour(enum.Enum):
    RED = 1


def values():
    """One of each kind of node."""
    grid, ring = np.arange(12.0).reshape(3, 4), [Agent("a", []), Agent("b", [])]
    ring[0].friends.append(ring[1])
    ring[1].friends.append(ring[0])
    return {
        "scalars": [None, True, 1, -0.0, float("inf"), "é", b"\0", 2**70, "\ud800", 1j],
        "containers": [(1, "a"), (2, "b"), {3}, frozenset({(1, 2)}), {1: 2, (1,): [3]}, collections.deque([1], 2)],
        "library": [decimal.Decimal("1.10"), datetime.datetime(2027, 1, 2, 3, 4, tzinfo=datetime.UTC), bytearray(b"x")],
        "classes": [Point(1.0, 2.0), Colour.RED, ring],
        "numpy": [np.float32(1.5), grid, grid[1:], np.asfortranarray(grid + 1), np.zeros(2, "i1,>f8")],
        "text": "a line of text\n" * 3000,
        "set": set(range(600)),
        "own page": {f"key {n}": "x" * 30 for n in range(300)},
    }


def state(step):
    """Arrays that are patched and moved, and collections that are edited, so that every codec is used."""
    field = np.frombuffer(blake3(b"field").digest(40_000), "<u4").astype(">f8") if step % 2 else np.zeros(2)
    patched = np.frombuffer(blake3(b"patched").digest(40_000), "<i8").copy()
    patched[: step * 50 : 50] = step
    patched[4000 : 4000 + (200 if step > 5 else 0)] = 7
    return {
        "step": step,
        "field": field[:4200],
        "patched": patched,
        "moved": np.arange(300_000, dtype="<i8")[30_000 * (step >= STEPS - 1) :] * 3,
        "agents": {key: {"id": key, "wealth": key * (step if key % 400 == 0 else 1)} for key in range(step, 1500)},
        "log": [(n, "entry") for n in range(600 + step)],
        "values": values(),
    }


def decisions(step):
    return {f"{step}-{n}": {"n": n} for n in range(60 if step == 1 else 2)}


def write(store):
    run = store.run("main", environment=ENVIRONMENT)
    run.resume(lambda: state(0), params={"dt": 0.5})
    for step in range(1, STEPS):
        with run.commit(time=step / 2) as commit:
            commit.save(state(step), meta={"step": step})
            commit.append({"event": step})
            for key, record in decisions(step).items():
                commit.decide(key, record)
            if step == 2:
                commit.retain("cold", [1, 2, 3])
                leaf = commit.pages.put("engine", b"leaf")
                commit.retain("pages", pagestore.PageRoot(commit.pages.put("engine", b"root", [leaf])))
                delivered, _ = commit.emit("delivered"), commit.emit("pending")
    run.append({"event": STEPS})
    run.outbox.acknowledge(delivered)
    run.tag("early", step=2)
    run.fork("fork é", step=3).set_retention(keep_last=100)
    return {checkpoint.step: [checkpoint.id, checkpoint.state_hash] for checkpoint in run.checkpoints()}


def write_all(folder):
    with pagestore.open(folder / "local") as store:
        ids = write(store)
        store.gc(compact=True)
        store.pack("main", folder / "main.pack")
    for lock in (folder / "local").glob("*lock"):
        lock.unlink()
    (folder / "ids.json").write_text(json.dumps(ids, indent=1) + "\n")
    servers.isolate_from_aws()
    with servers.moto_server() as endpoint:
        client = servers.s3_client(endpoint)
        with pagestore.open(f"s3://{servers.BUCKET}/s3", client=client) as store:
            write(store)
        for listed in client.list_objects_v2(Bucket=servers.BUCKET)["Contents"]:
            (folder / listed["Key"]).parent.mkdir(parents=True, exist_ok=True)
            body = client.get_object(Bucket=servers.BUCKET, Key=listed["Key"])["Body"].read()
            (folder / listed["Key"]).write_bytes(body)


if __name__ == "__main__":
    from tests.formats import history  # Under this name, which the stored classes then have.

    history.write_all(Path(sys.argv[1]))
