"""More runs as format 1 stored them: shared objects, pickles, a Mesa model and a recording.

The packed files in `format_1_runs` were written by `write_all` under the last release of format 1. Never write them
again, and never change what these functions give.
"""

import dataclasses
import random
from collections import OrderedDict, defaultdict, deque
from types import SimpleNamespace

import numpy as np

import pagestore
from pagestore.engines import Driver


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


def write_all(folder):
    from pagestore.engines import mesa

    with pagestore.open("memory://") as store:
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
        for name in store.runs():
            store.pack(name, f"{folder}/{name}.pack")
