"""A small simulation for the tests. As a program it records a run, and signals itself at chosen points."""

import json
import os
import random
import signal
import sys

import numpy as np

import pagestore
from pagestore.engines import CheckpointPolicy, Choice, Driver


def init():
    return {"cash": 0.0, "stock": np.zeros(50), "rng": random.Random(1), "day": 0}


def price_of(day):
    return float(day * 7 % 11)


def unreachable(*args):
    raise BaseException("a source was called")  # An Exception would become a SourceError, which a step may catch.


def stepper(source=price_of, fee=lambda day: 0):
    """Every third day is quiet."""

    def step(state, context):
        state["day"] += 1
        state["stock"][state["rng"].randrange(50)] += 1
        state["cash"] -= fee(context.step)
        if context.step % 3:
            price = context.input("price", source, context.step)
            state["cash"] += price
            context.decide(f"day {context.step}", {"buy": price < 5})
            if price < 5:
                context.emit({"order": context.step, "price": price})
        return state

    return step


def driver(source=price_of, **options):
    return Driver(init, stepper(source), **{"every_steps": 5} | options)


OFFLINE = driver(unreachable)
CHANGED = Driver(init, stepper(unreachable, fee=lambda day: day == 7))


def doing(action, **options):
    """A driver whose state is the list of what `action(context)` returned at each step."""
    return Driver(list, lambda state, context: [*state, action(context)], **options)


def hash_at(step):
    return pagestore.state_hash(driver().live(step))


def steps_of(run):
    return [checkpoint.step for checkpoint in run.checkpoints()]


def plain_step(state):
    state["stock"][state["rng"].randrange(50)] += 1
    return state


def main(location, mode, signals, log):
    """`signals` maps a step to the names of the signals that come during it. `log` gets calls and deliveries."""
    signal.signal(signal.SIGINT, signal.default_int_handler)
    signals = json.loads(signals)

    def interrupt(key):
        for name in signals.get(str(key), []):
            os.kill(os.getpid(), getattr(signal, name))

    def write(*line):
        with open(log, "a") as file:
            print(json.dumps(line), file=file)

    def source(day):
        write("call", day)
        return price_of(day)

    def step(state, context):
        interrupt(context.step)
        return stepper(source)(state, context)

    def send(effect):
        write("sent", effect.step, effect.delivery_id)
        interrupt(f"sent {effect.step}")

    with pagestore.open(location) as store:
        run = store.run("shop")
        if mode == "record":
            Driver(init, step, every_steps=5).record(run, 20, send=send)
        elif mode == "scenario":
            Driver(init, step, every_steps=5).scenario(run, "cheap", [Choice("price", 0.5, step=7)])
        else:
            state, day = run.resume(init)
            with CheckpointPolicy(every_steps=5) as policy:
                while day < 20 and not policy.stopping:
                    state, day = plain_step(state), day + 1
                    interrupt(day)
                    if policy.due(day):
                        run.save(state, day)
                        policy.saved(day)
    write("end")


if __name__ == "__main__":
    main(*sys.argv[1:])
