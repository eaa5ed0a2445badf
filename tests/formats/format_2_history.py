"""The history that the checked-in stores of format 2 hold: every kind of node, codec, head and field of a timeline.

`python -m tests.formats.format_2_history` writes them again. Once format 2 is released, neither they nor this change.
"""

import collections
import dataclasses
import enum
import json
import multiprocessing
import random
import shutil
import sys
from fractions import Fraction
from pathlib import Path
from typing import NamedTuple
from unittest import mock

import numpy as np
from blake3 import blake3

import pagestore
from pagestore.engines import Driver
from pagestore.engines.mpi import Block, Group
from tests.backends.s3 import fake
from tools.stress.simulated_ranks import on_ranks

FOLDER = Path(__file__).parent / "format_2"
ENVIRONMENT = pagestore.Environment("fixture", "2", [pagestore.Plugin("plugin", "2", "hash", "contract")])
TRUST = ["tests"]
STEPS = 19
GRID = np.arange(24.0).reshape(6, 4)


class Agent:
    def __init__(self, name, home=None):
        self.name, self.home, self.friends = name, home, []


@dataclasses.dataclass(frozen=True)
class Team:
    name: str


class Point(NamedTuple):
    x: float
    y: float


class Colour(enum.Enum):
    RED = 1


class Stack(list):
    pass


class Hooked:
    def __getstate__(self):
        return [self.value]

    def __setstate__(self, state):
        (self.value,) = state


class Reduced:
    def __init__(self, value):
        self.value = value

    def __reduce__(self):
        return Reduced, (self.value,)


class Settings:
    """Runs change this attribute, so it is among their surroundings."""

    launches = 0


def values():
    """Every kind of node that one process writes, and every way to build an instance but a pickle."""
    grid, hooked, stack, ring = GRID.copy(), Hooked(), Stack([1]), [Agent("a"), Agent("b")]
    hooked.value, stack.label = 1, "top"
    ring[0].friends, ring[1].friends = [ring[1]], ring
    frozen = np.arange(24).reshape(2, 3, 4).copy().transpose(1, 0, 2)
    frozen.flags.writeable = False
    return {
        "scalars": [None, True, 1, -0.0, float("inf"), "é", b"\0", 2**70, "\ud800", 1j],
        "containers": [(1, "a"), (2, "b"), {3}, frozenset({(1, 2)}), {1: 2, (1,): [3]}, collections.deque([1], 2)],
        "records": [{"id": n, "share": Fraction(n, 3)} for n in range(3)],
        "classes": [Point(1.0, 2.0), Colour.RED, *[Team("red")] * 2, stack, hooked, Reduced(2), ring],
        "built in order": [hooked, Reduced(ring), collections.deque([ring]), (ring,)] * 2,
        "objects as keys": [{agent: agent.name for agent in ring}, set(ring)],
        "numpy": [np.float32(1.5), grid, grid[1:, ::-2], np.asfortranarray(grid + 1), np.zeros(2, "i1,>f8"), frozen],
        "long": ["a line of text\n" * 3000, b"bytes" * 7000, set(range(600)), np.arange(5000, dtype=">i8")],
        "own page": {f"key {n}": "x" * 30 for n in range(300)},
    }


def crowd(step):
    """So many references that the wires are stored in labels, and so many entries that their table is paged."""
    home = {"name": "town"}
    agents = [Agent(n, home) for n in range(step, 560)]
    for at, agent in enumerate(agents):
        agent.friends += agents[at - 1], agents[at - 3]
    return {"agents": agents, "by name": {agent.name: [agent] for agent in agents}}


def state(step):
    """Arrays that are patched and moved, and collections that are edited, for the codecs that are the default."""
    patched = np.frombuffer(blake3(b"patched").digest(4200), "u1").astype("<i8")
    patched[: step * 50 : 50] = step
    patched[4000 : 4000 + (100 if step > 5 else 0)] = 7
    return {
        "step": step,
        "patched": patched,
        "moved": np.arange(300_000, dtype="<i8")[30_000 * (step >= STEPS - 1) :] * 3,
        "agents": {key: {"id": key, "wealth": key * (step if key % 400 == 0 else 1)} for key in range(step, 700)},
    }


def fields(step):
    """For `compression="small"`: smooth floats, smooth integers, and numbers with a common factor. All are exact."""
    row, column = np.indices((66, 64))
    speed = np.frombuffer(blake3(b"speed").digest(row.size), "u1").reshape(row.shape) // 64  # Only the past tells this.
    smooth = (row * row * 3 + column * row).astype("<i8")
    moving = smooth + speed.astype("<i8") * 4097 * (step + 1) ** 2
    counts = (np.frombuffer(blake3(b"counts").digest(4200), "u1") % 5).astype("<i8") * 1_000_003
    return {"floats": (smooth * (step + 1) - 3000) / 1024, "integers": moving, "counts": counts}


def decisions(step):
    return {f"{step}-{n}": {"n": n} for n in range(60 if step == 1 else 2)}


def rank_state(comm, step):
    rows = slice(*(len(GRID) * rank // comm.size for rank in (comm.rank, comm.rank + 1)))
    return {"step": step, "u": Block(GRID[rows] + step, (rows.start, 0), GRID.shape), "own": [comm.rank, step]}


def draw(run, until, save_every=1):
    """A job that uses the global generator and a class attribute, and has events between its checkpoints."""
    drawn, done = run.resume(list)
    for step in range(done + 1, until + 1):
        drawn.append(random.random())
        Settings.launches += 1
        if step % save_every == 0:
            run.save(drawn, step)
        else:
            run.append(drawn[-1], step)
    return drawn


def driven_step(total, context):
    return total + (context.input("gift", int, 5) if context.step % 4 == 0 else 1)


DRIVER = Driver(int, driven_step, every_steps=6)


def _write_main(store):
    run = store.run("main", environment=ENVIRONMENT)
    run.resume(lambda: state(0), params={"dt": 0.5})
    for step in range(1, STEPS):
        with run.commit(time=step / 2) as commit:
            commit.save(state(step), meta={"step": step})
            commit.append({"event": step})
            for key, record in decisions(step).items():
                commit.decide(key, record)
            if step == 2:
                leaf = commit.pages.put("engine", b"leaf")
                commit.retain("pages", pagestore.PageRoot(commit.pages.put("engine", b"root", [leaf])))
                delivered, _ = commit.emit("delivered"), commit.emit("pending")
    with store.run("main").commit() as commit:  # Another writer, and a context that no checkpoint has.
        commit.append({"event": STEPS})
        commit.retain("cold", [1, 2, 3])
    run.outbox.acknowledge(delivered)
    run.tag("early", step=2)


def _write_changes(store):
    """A correction, a standing policy, and a rewind and a deletion that can be undone."""
    run = store.run("changed é")
    run.set_retention(keep_last=100)
    thinned = store.run("thinned")
    thinned.set_retention(keep_last=20)
    for step in range(2):
        thinned.save(step)
    for step in range(3):
        run.save({"step": step})
    run = store.run(run.name, environment=ENVIRONMENT)
    run.migrate(lambda old: old | {"corrected": True})
    run.save({"step": 3})
    run.rewind(2)
    store.run("deleted").save("gone")
    store.delete_run("deleted")


def _write_group(store):
    def job(comm):
        group = Group(store.run("group"), comm)
        group.resume(lambda: rank_state(comm, 0))
        group.save(rank_state(comm, 1), 1)

    on_ranks(2, job)


def _write_surroundings(store):
    random.seed(1)
    draw(store.run("first"), 2)
    draw(store.run("second"), 5, save_every=3)  # It claims the stream that the first has left.
    runs = [store.run(name) for name in ("left", "right")]
    for run in runs:
        run.resume(list)
    for step in (1, 2):
        for run in runs:
            run.save([random.random()], step)
    runs[1].append(random.random(), 2)  # in the tail of a checkpoint
    fork = store.run("first").fork("first fork")  # Its stream parts from its parent's, between checkpoints.
    fork.resume(list, apply=lambda drawn, event: [*drawn, event])
    for step in (3, 4):
        fork.append(random.random(), step)


def write(store, small):
    """`small` is a handle on the same store with `compression="small"`. It changes the process's surroundings."""
    _write_main(store)
    store.run("values").save(values())
    for step in range(2):
        store.run("crowd").save(crowd(step))
    for step in range(5):
        small.run("fields").save(fields(step))
    store.gc()
    _write_group(store)
    DRIVER.record(store.run("driven"), 6)
    store.run("driven").fork("driven fork", 3)  # The driver never committed step 3.
    _write_changes(store)
    _write_surroundings(store)


def hashes(store):
    return {name: {str(each.step): each.state_hash for each in store.run(name).checkpoints()} for name in store.runs()}


def _write_layout(folder, layout):
    bucket = fake.FakeBucket()
    location = fake.LOCATION if layout == "s3" else folder / layout
    options = {"client": fake.FakeClient(bucket)} if layout == "s3" else {"shared": layout == "shared"}
    with (
        mock.patch("pagestore.backends.objects.catalog.BLOCK_BYTES", 8192),  # So that a small index has blocks.
        pagestore.open(location, trust=TRUST, **options) as store,
        pagestore.open(location, compression="small", **options) as small,
    ):
        write(store, small)
        if layout == "local":
            store.pack("main", folder / "main.pack")
            (folder / "hashes.json").write_text(json.dumps(hashes(store), indent=1) + "\n")
    for key, body in bucket.objects.items():
        (path := folder / layout / key.partition("/")[2]).parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(body)


def write_all(folder, layouts=("local", "s3", "shared")):
    """Each in a child, which starts with the same surroundings as the others."""
    for layout in layouts:
        shutil.rmtree(folder / layout, ignore_errors=True)
        if layout == "local":
            (folder / "main.pack").unlink(missing_ok=True)
        child = multiprocessing.get_context("fork").Process(target=_write_layout, args=(folder, layout))
        child.start()
        child.join()
        assert child.exitcode == 0
    for lock in folder.glob("local/*lock"):
        lock.unlink()
    shutil.rmtree(folder / "shared/pages.shared/reserve", ignore_errors=True)  # It is large, and holds nothing.


if __name__ == "__main__":
    from tests.formats import format_2_history  # Under this name, which the stored classes then have.

    format_2_history.write_all(Path(sys.argv[1]) if sys.argv[1:] else FOLDER, *filter(None, [sys.argv[2:]]))
