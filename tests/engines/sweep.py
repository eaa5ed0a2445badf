"""A model for the ensemble tests, in a module that workers can import."""

import os
import signal
from contextlib import suppress

import numpy as np

from pagestore.engines import Driver


def init():
    return {"field": np.zeros(2000), "rng": np.random.default_rng(0), "stats": {"mean": 0.0}}


def step(state, context):
    if context.params_changed:
        state["rng"] = np.random.default_rng(context.params["seed"])
    state["field"][state["rng"].integers(2000, size=50)] += (context.params or {}).get("rate", 1)
    state["stats"]["mean"] = float(state["field"].mean())
    return state


DRIVER = Driver(init, step, every_steps=2)


def record_and_die_once(marker, run, until, by=signal.SIGKILL):
    """The worker that has the run "m1" signals itself in step 9, the first time."""

    def fatal_step(state, context):
        if (run.name, context.step) == ("m1", 9):
            with suppress(FileExistsError), open(marker, "x"):
                os.kill(os.getpid(), by)
        return step(state, context)

    Driver(init, fatal_step, every_steps=2).record(run, until)
