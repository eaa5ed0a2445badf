"""More runs as format 1 stored them: shared objects, pickles, a Mesa model, a recording and bad ranks.

The stores and packed files in `format_1_runs` were written by `write_all` under the last release of format 1. Never
write them again, and never change what these functions give.
"""

import dataclasses
import random
from collections import OrderedDict, defaultdict, deque
from types import SimpleNamespace

import numpy as np
from blake3 import blake3

import pagestore
from pagestore.engines import Driver
from tests.backends.s3 import fake


@dataclasses.dataclass(eq=False)
class Agent:
    id: int
    friends: list


@dataclasses.dataclass(frozen=True)
class Team:
    name: str


class Engine:
    def __init__(self, cells):
        self.cells = cells


def shared():
    rng, agents, u = random.Random(1), [Agent(n, []) for n in range(600)], np.arange(5000.0)
    for agent in agents:
        agent.friends += rng.sample(agents, 2)
    ring = [deque(), OrderedDict(), defaultdict(list), SimpleNamespace()]
    ring[0].append(ring[1])
    ring[1]["next"], ring[2]["next"], ring[3].next = ring[2], ring[3], ring[0]
    generator, keys = np.random.default_rng(1), {agent: agent.id for agent in agents[:3]}
    return {"agents": agents, "keys": keys, "ring": ring, "u": u, "view": u[1::2], "rngs": [generator] * 2, "t": 0}


def pickled():
    return {"engine": Engine(np.arange(5000.0)), "rule": lambda x: 2 * x, "t": 0}


def init():
    """Its long list and its frozen dataclass, which is held twice, have other hashes in format 2."""
    return {"log": list(range(600)), "teams": [Team("red")] * 2}


def step(state, context):
    state["log"].append(context.input("size", len, state["log"]))
    context.decide(f"log {context.step}", state["log"])
    context.emit(state["log"])
    return state


def count(state, event):
    return {"total": state["total"] + event}


def schelling():
    from mesa.examples.basic.schelling.model import Schelling

    return Schelling(width=6, height=6, seed=1)


def repeating(step):
    """An array, and a copy of it that is refreshed now and then. Format 1 gave some of its deltas too low a rank."""
    cells = np.frombuffer(blake3(b"cells").digest(4200), "u1").astype("<i8")
    best = cells.copy()
    cells[: step + 1] += 1
    best[: step // 3 * 3] += 1
    return {"best": best, "u": cells}


def write(store):
    from pagestore.engines import mesa

    store.run("shared").save(shared())
    store.run("pickled").save(pickled(), allow_pickle=True)
    model = mesa.attach(store.run("mesa"), schelling(), allow_pickle=True)
    for _ in range(3):
        model.step()
    Driver(init, step, every_steps=2).record(store.run("recorded"), 6)
    store.run("recorded").prune(keep_every=4)
    small = store.run("small")
    for total in range(3):
        with small.commit() as commit:
            commit.append(1)
            commit.save({"total": total})
    small.append(1)
    small.prune(keep_every=10)
    for at in range(20):
        store.run("ranks").save(repeating(at))


def write_all(folder):
    """The runs in a local store, in a bucket and, where there is none yet, in a packed file each."""
    with pagestore.open(folder / "local") as store:
        write(store)
        for name in store.runs():
            if not (folder / f"{name}.pack").exists():
                store.pack(name, folder / f"{name}.pack")
    for lock in (folder / "local").glob("*lock"):
        lock.unlink()
    bucket = fake.FakeBucket()
    with pagestore.open(fake.LOCATION, client=fake.FakeClient(bucket)) as store:
        write(store)
    for key, body in bucket.objects.items():
        (path := folder / "s3" / key.partition("/")[2]).parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(body)
