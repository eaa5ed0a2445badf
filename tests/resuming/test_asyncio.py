"""The driver awaits steps, sources and `send`. Everything else refuses an awaitable before it commits."""

import asyncio
import os
import random
import signal

import pytest

from pagestore import UsageError
from pagestore.engines import Choice, Driver, SourceError, recorded_inputs

DELAYS = {"slow": 0.03, "quick": 0.0, "middle": 0.015}


async def ask(name):
    await asyncio.sleep(DELAYS[name])
    return name


async def unreachable(name):
    raise BaseException("a source was called")


def talk(source):
    async def step(said, context):
        async def agent(name):
            said.append(await context.input("llm", source, name))
            context.emit(name)
            said.append(await context.input("llm", source, "quick") + " after " + name)

        await asyncio.gather(*map(agent, DELAYS))
        return said

    return Driver(list, step)


def test_concurrent_inputs_are_replayed_in_the_order_of_their_answers(store):
    run, sent = store.run("r"), []

    async def send(effect):
        await asyncio.sleep(0)
        sent.append(effect.effect)

    said = talk(ask).record(run, 2, send=send)
    assert [each for each in said[:6] if each in DELAYS] == sent[:3] != list(DELAYS)
    assert (len(sent), run.outbox.pending()) == (6, [])
    assert talk(unreachable).replay(run) == said
    fork = talk(unreachable).scenario(run, "s", [Choice("llm", "SLOW", step=2, occurrence=0)])
    assert fork.load() == said[:6] + [each.upper() if each == "slow" else each for each in said[6:]]
    assert talk(unreachable).replay(fork) == fork.load()


def test_two_runs_share_a_running_loop_and_leave_the_signal_handlers_as_they_were(local_store):
    async def server():
        runs = [local_store.run(name) for name in "ab"]
        states = await asyncio.gather(talk(ask).record(runs[0], 1), talk(ask).record(runs[1], 3))
        assert [await talk(unreachable).load(run) for run in runs] == states

    before = signal.getsignal(signal.SIGTERM)
    asyncio.run(server())
    assert signal.getsignal(signal.SIGTERM) == before


def test_timeouts_and_failures_happen_again(local_store):
    def driver(slow, failing):
        async def step(seen, context):
            try:
                await asyncio.wait_for(context.input("slow", slow, 60), 0.01)
            except TimeoutError:
                seen.append("timeout")
            try:
                await context.input("failing", failing, "nobody")
            except SourceError as error:
                seen.append(error.type_name)
            return seen

        return Driver(list, step)

    run = local_store.run("r")
    assert driver(asyncio.sleep, ask).record(run, 1) == ["timeout", "KeyError"]
    assert driver(unreachable, unreachable).replay(run) == ["timeout", "KeyError"]
    assert [given.failed for given in recorded_inputs(run)] == [True, True]


def test_an_ordinary_step_may_have_an_async_source_outside_a_loop_alone(local_store):
    driver = Driver(list, lambda said, context: [*said, context.input("llm", ask, "quick")])
    assert driver.record(local_store.run("a"), 2) == ["quick"] * 2

    async def server():
        with pytest.raises(UsageError, match="make the step `async def`"):
            driver.record(local_store.run("b"), 2)

    asyncio.run(server())
    assert local_store.run("b").step == 0


def test_elsewhere_an_awaitable_is_refused(local_store):
    async def later(*_):
        return 1

    run = local_store.run("r")
    with pytest.raises(UsageError, match="init returned something to await"):
        run.resume(later)
    with run.commit() as commit:
        commit.save(0)
        commit.emit("mail")
    for call in (lambda: run.outbox.deliver(later), lambda: run.retry(later), lambda: Driver(int, max).live(later)):
        with pytest.raises(UsageError, match="something to await"):
            call()
    assert (run.step, len(run.outbox.pending())) == (0, 1)


@pytest.mark.parametrize("background", [False, True])
def test_chosen_signals_and_background_saves(local_store, background):
    def step(cells, context):
        cells[0] = context.input("step", int, context.step)
        if context.step in (3, 5):
            os.kill(os.getpid(), signal.SIGUSR2 if context.step == 3 else signal.SIGHUP)
        return cells

    options = {"background": background, "save_on": [signal.SIGUSR2], "stop_on": [signal.SIGHUP]}
    with pytest.raises(SystemExit) as stop:
        Driver(lambda: bytearray(100_000), step, **options).record(run := local_store.run("r"), 10)
    assert stop.value.code == 128 + signal.SIGHUP
    assert run.series((0,)) == {0: 0, 3: 3, 5: 5}
    with pytest.raises(UsageError, match="SIGKILL"):
        Driver(list, step, stop_on=[signal.SIGKILL])


def test_a_timeout_keeps_its_place_among_the_answers_and_sources_may_draw_at_once(local_store):
    async def noisy(seconds):
        random.random()
        await asyncio.sleep(seconds)
        return random.random()

    async def step(seen, context):
        async def agent(seconds, patience):
            try:
                seen.append(await asyncio.wait_for(context.input("ask", noisy, seconds), patience) + random.random())
            except TimeoutError:
                seen.append("timeout")

        await asyncio.gather(agent(60, 0.02), agent(0.05, 60), agent(0, 60), agent(0, 60))
        return seen

    driver = Driver(list, step)
    assert driver.record(run := local_store.run("r"), 2) == driver.replay(run)
