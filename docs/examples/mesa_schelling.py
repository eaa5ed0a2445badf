"""Run Mesa's Schelling model so that it survives a crash, then branch it: python mesa_schelling.py STORE [STEPS]."""

import sys

from mesa.examples.basic.schelling.model import Schelling

import pagestore
from pagestore.engines import CheckpointPolicy
from pagestore.engines.mesa import attach, reseed

WARM_UP = 5


def seeded_model():
    model = Schelling()
    reseed(model, 1)
    return model


def main(location, steps=20):
    with pagestore.open(location) as store, CheckpointPolicy(every_steps=1) as policy:
        base = store.run("base")
        model = attach(base, seeded_model, policy=policy, allow_pickle=True)
        print(f"base starts at step {model.steps}")
        while model.steps < max(steps, WARM_UP):
            model.step()

        for seed in 2, 3:
            fork = base.fork(f"seed-{seed}", WARM_UP, exist_ok=True)
            model = attach(fork, seeded_model, policy=policy, allow_pickle=True)
            if model.steps == WARM_UP:  # A fork that is resumed further on has its own generators already.
                reseed(model, seed)
            while model.steps < steps:
                model.step()
            print(fork.name, list(fork.series(("model", "happy")).values()))


if __name__ == "__main__":
    main(sys.argv[1], *map(int, sys.argv[2:]))
