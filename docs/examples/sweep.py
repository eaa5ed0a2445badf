"""Forks one epidemic into six, advances them on a process pool, and compares them in pandas.

Stop it at any point and run it again: only the unfinished runs go on.
"""

from concurrent.futures import ProcessPoolExecutor

import numpy as np
import pandas as pd

import pagestore
from pagestore.engines import Driver, Ensemble


def init():
    return {"people": {"healthy": 9990, "ill": 10}, "rng": None}


def step(state, context):
    if context.params_changed:
        state["rng"] = np.random.default_rng(context.params["seed"])
    people, rng = state["people"], state["rng"]
    infected = int(rng.binomial(people["healthy"], context.params["contact"] * people["ill"] / 10_000))
    people["ill"] += infected - int(rng.binomial(people["ill"], 0.1))
    people["healthy"] -= infected
    return state


driver = Driver(init, step, every_steps=10)

if __name__ == "__main__":
    with pagestore.open("epidemic.pages") as store:
        warm_up = store.run("warm-up")
        driver.record(warm_up, until=20, params={"contact": 0.3, "seed": 0})
        members = {
            f"contact {contact} seed {seed}": {"contact": contact, "seed": seed}
            for contact in (0.05, 0.3)
            for seed in (1, 2, 3)
        }
        ensemble = Ensemble(warm_up, members)
        with ProcessPoolExecutor(2) as pool:
            ensemble.advance(driver.record, until=50, executor=pool)
        frame = pd.DataFrame(ensemble.table({"ill": ("people", "ill")}))
        print(frame.pivot_table("ill", index="step", columns="contact").round())
