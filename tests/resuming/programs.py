"""Random programs, each in several forms of loop and as a driver. As a script, it runs one until it kills itself."""

import asyncio
import itertools
import os
import random
import signal
import sys

import numpy as np

import pagestore
from pagestore.engines import Driver

LAST_STEP, SHORT = 24, 12
ACTIONS = ["draw", "numpy", "birth", "event", "events", "decision", "archive", "effect", "save"]


class Agent:
    born = 0
    tickets = itertools.count(100)
    everyone = []  # noqa: RUF012

    def __init__(self):
        Agent.born += 1
        self.id, self.ticket, self.wealth = Agent.born, next(Agent.tickets), 0
        Agent.everyone.append(self)


def plan(seed):
    """What each step does."""
    rng = random.Random(seed)
    odds = {action: rng.choice([0, 0.2, 0.6]) for action in ACTIONS}
    return {step: {a for a in ACTIONS if rng.random() < odds[a]} for step in range(1, LAST_STEP + 1)}


def init():
    return {"agents": [], "total": 0.0, "own": random.Random(1)}


def advance(state, actions):
    state["total"] += state["own"].random()
    if "draw" in actions:
        state["total"] += random.gauss(0, 1)
    if "numpy" in actions:
        state["total"] += float(np.random.normal())
    if "birth" in actions:
        state["agents"].append(Agent())
    for agent in Agent.everyone[-2:]:
        agent.wealth += 1
    return state


def as_a_loop(run, seed, maybe_die, send):
    steps = plan(seed)
    state, step = run.resume(init)
    while step < LAST_STEP:
        step += 1
        actions, total = steps[step], advance(state, steps[step])["total"]
        if "event" in actions:
            run.append(total, step)
            maybe_die()
        with run.commit(step) as commit:
            if "events" in actions:
                commit.extend([step, total])
            if "decision" in actions:
                commit.decide(step, total)
            if "archive" in actions:
                commit.retain(f"ledger {step % 2}", [step, total])
            if "effect" in actions:
                commit.emit(total)
            if "save" in actions or step == LAST_STEP:
                commit.save(state)
        maybe_die()
        run.outbox.deliver(send)
    run.outbox.deliver(send)


def record(run, step, actions, total, maybe_die):
    """Each kind in a commit of its own."""
    for kind in sorted(actions & {"event", "decision", "effect"}):
        with run.commit(step) as commit:
            if kind == "decision":
                commit.decide(step, total)
            else:
                (commit.append if kind == "event" else commit.emit)(total)
        maybe_die()


def counting_from_zero(run, seed, maybe_die, send):
    steps = plan(seed)
    state, done = run.resume(init)
    for step in range(done, SHORT):
        actions = steps[step + 1] | ({"event"} if step == 0 else set())
        record(run, step, actions, advance(state, actions)["total"], maybe_die)
        if "save" in actions or step + 1 == SHORT:
            run.save(state, step + 1)
            maybe_die()
    record(run, SHORT, {"effect"}, -1, maybe_die)
    run.outbox.deliver(send)


def saving_and_then_logging(run, seed, maybe_die, send):
    steps, every = plan(seed), 1 + seed % 3
    state, done = run.resume(init)
    for step in range(done + 1, SHORT + 1):
        total = advance(state, steps[step])["total"]
        if step % every == 0:
            run.save(state, step)
        # Until one step has been logged in full, nothing shows that records are missing.
        may_die = maybe_die if step > every else lambda: None
        may_die()
        record(run, step, {"event", "effect"}, total + (random.random() if seed % 2 else 0), may_die)
    run.outbox.deliver(send)


def several_runs(run, seed, maybe_die, send):
    """Replicates that are seeded once, and advanced in rounds."""
    steps = plan(seed)
    for until in [SHORT // 2] if seed % 2 else [2, 4, 6]:
        for name in "abr":
            gain = random.random() if seed % 2 else 0
            member = run.store.run(name)
            state, done = member.resume(init, gain)
            for step in range(done + 1, until + 1):
                actions = steps[step] - {"birth"} | {"draw"}
                Agent.born += name == "a" and seed % 2
                state["total"] += gain + Agent.born
                record(member, step, actions, advance(state, actions)["total"], maybe_die)
                if "save" in actions or step == until:
                    member.save(state, step)
                maybe_die()


def writing_ahead(run, seed, maybe_die, send):
    steps = plan(seed)
    state, done = run.resume(init, apply=advance)
    if "save" in steps.get(done, ()) and run.checkpoint().step < done:
        run.save(state, done)
    for step in range(done + 1, SHORT + 1):
        with run.commit(step) as commit:
            commit.append(sorted(steps[step] - {"numpy"}))
            commit.decide(step, np.random.random())
        maybe_die()
        advance(state, steps[step] - {"numpy"})
        if "save" in steps[step] and step < SHORT:
            run.save(state, step)
    if run.checkpoint().step < SHORT:
        run.save(state, SHORT)


def with_the_driver(run, seed, maybe_die, send):
    steps = plan(seed)

    def step(state, context):
        maybe_die()
        actions = steps[context.step]
        if "event" in actions:
            state["total"] += context.input("global", random.random)
        if "events" in actions:
            state["total"] += context.input("own", state["own"].randrange, 100)
        if "decision" in actions:
            context.decide(context.step, state["total"])
        if "effect" in actions:
            context.emit(state["total"])
        maybe_die()
        return advance(state, actions)

    async def ask(number):
        await asyncio.sleep(0)
        return number + random.random()

    async def async_step(state, context):
        if "archive" in steps[context.step]:
            state["total"] += sum(await asyncio.gather(*(context.input("ask", ask, n) for n in range(3))))
        return step(state, context)

    driver = Driver(init, async_step if seed % 2 else step, every_steps=7, background=seed % 3 == 0)
    driver.record(run, LAST_STEP, send=send)


def job(location, form, seed, lifetime, log):
    """It dies at its `lifetime`-th chance."""
    chances = itertools.count(1)

    def maybe_die():
        if next(chances) == lifetime:
            os.kill(os.getpid(), signal.SIGKILL)

    def send(effect):
        with open(log, "a") as file:
            print(effect.delivery_id, effect.effect, file=file)
        maybe_die()

    random.seed(seed)
    np.random.seed(seed)
    with pagestore.open(location) as store:
        globals()[form](store.run("r"), seed, maybe_die, send)


def until_it_ends(location, form, seed, lifetimes, log):
    """Each launch is a fork of this process, which has run nothing of the program. Returns how many were killed."""
    for kills, lifetime in enumerate([*lifetimes, 0]):
        if (child := os.fork()) == 0:
            try:
                job(location, form, seed, lifetime, log)
            except BaseException:
                sys.excepthook(*sys.exc_info())
                os._exit(1)
            os._exit(0)
        status = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
        if status == 0:
            return kills
        assert status == -signal.SIGKILL, f"program {seed} failed after {kills} kills"
    raise AssertionError("the last launch has no lifetime")


def results(location, log):
    with pagestore.open(location) as store, open(log, "a+") as file:
        run = store.run("r")
        file.seek(0)
        sent = dict(line.split() for line in file)  # A receiver drops repeats by their ids.
        return {
            "states": {checkpoint.step: checkpoint.state_hash for checkpoint in run.checkpoints()},
            "archives": {name: archive.load() for name, archive in run.checkpoint().archives.items()},
            "events": [(entry.step, _without_ids(entry.event)) for entry in run.journal()],
            "decisions": dict(run.decisions),
            "sent": list(sent.values()),
        }


def _without_ids(event):
    if not isinstance(event, dict):
        return event
    return [(kind, value) for kind, _, _, value, *_ in event["pagestore.step"]]


def main(folder, form, *seeds):
    kills = 0
    for seed in map(int, seeds):
        rng, outcomes = random.Random(seed), []
        for name, lifetimes in (
            ("straight", []),
            ("killed", [rng.randint(1, 30 if form in ("as_a_loop", "with_the_driver") else 8) for _ in range(5)]),
        ):
            location, log = f"{folder}/{name}-{seed}", f"{folder}/{name}-{seed}.log"
            kills += until_it_ends(location, form, seed, lifetimes, log)
            outcomes.append(results(location, log))
        for part, straight in outcomes[0].items():
            assert outcomes[1][part] == straight, f"program {seed} has other {part}: {outcomes[1][part]} {straight}"
    print(kills)


if __name__ == "__main__":
    main(*sys.argv[1:])
