"""Runs one step function live, recorded, replayed or as a what-if scenario."""

import os
from collections.abc import Callable, Iterable
from functools import partial
from itertools import repeat
from typing import Any

from pagestore.checkpoint import Checkpoint, as_stored
from pagestore.engines.awaiting import Waiter, driven
from pagestore.engines.checked_states import (
    checked_state,
    checked_state_by_time,
    earliest_checkpoint,
    nearest_checkpoint,
)
from pagestore.engines.context import Context
from pagestore.engines.modes import Calling
from pagestore.engines.notes import may_be_equal
from pagestore.engines.params_history import ParamsHistory
from pagestore.engines.policy import SAVE_ON, STOP_ON, CheckpointPolicy
from pagestore.engines.recorded import archived
from pagestore.engines.recording import SCENARIO_ARCHIVE, Recording, Send
from pagestore.engines.scenario import Choice, Scenario
from pagestore.engines.simulation import Simulation
from pagestore.engines.step import Step
from pagestore.errors import ConflictError, NotFoundError, UsageError
from pagestore.history.journal import Reducer
from pagestore.history.lookup import last_step_by
from pagestore.history.outbox import Effect
from pagestore.history.params import read_params
from pagestore.history.timeline import SURROUNDED
from pagestore.history.writing import succession
from pagestore.history.writing.launching import require_same_setting
from pagestore.run import Run, open_run_of, view_of
from pagestore.store import open_store_of
from pagestore.support.awaitables import not_awaitable
from pagestore.support.names import checked_step
from pagestore.surroundings import generators
from pagestore.surroundings.generators import State
from pagestore.surroundings.keeper import Keeper, left_as_they_are
from pagestore.surroundings.streams import Course
from pagestore.values.copies import private_copy

Until = int | Callable[[Any], bool] | None

_DEFAULT_SECONDS = 60


class Driver:
    """Runs a simulation with crash recovery, exact replay and what-if branches. See docs/driver.md.

    `init`, `step`, sources and `send` may be `async def`. Inside a running event loop, the methods of a driver with an
    async `init`, `step` or `send` are to be awaited. Anywhere else they return their results.

    Args:
        init: `init()` returns the state at step 0.
        step: `step(state, context)` returns the next state, which may be the same object. It must read everything that
            can vary, apart from random generators, through the `Context`.
        every_steps: Checkpoint at the multiples of this step. There is also a checkpoint on signals, and at the end.
        every_seconds: Checkpoint this often. With neither of the two, it is every minute.
        time: `time(state)` gives commits their simulated time.
        observe: For a state that cannot be saved: checkpoints hold `observe(state)`, and recovery starts at `init()`.
        apply: `apply(state, event)` returns the state after an event that other code appended to the run.
        allow_pickle: Save and load lambdas, closures and local classes, and trust every package.
        background: Go on stepping while commits are stored. An effect is still sent only after its commit.
        save_on: The signals that ask for a checkpoint.
        stop_on: The signals that ask for a checkpoint and a stop.

    Raises:
        UsageError: A function is not callable, an interval is not positive, or a signal cannot be caught.
    """

    def __init__(
        self,
        init: Callable[[], Any],
        step: Callable[[Any, Context], Any],
        *,
        every_steps: int | None = None,
        every_seconds: float | None = None,
        time: Callable[[Any], float] | None = None,
        observe: Callable[[Any], Any] | None = None,
        apply: Reducer | None = None,
        allow_pickle: bool = False,
        background: bool = False,
        save_on: Iterable[int] = SAVE_ON,
        stop_on: Iterable[int] = STOP_ON,
    ) -> None:
        optional = [function for function in (time, observe, apply) if function is not None]
        if not all(map(callable, [init, step, *optional])):
            raise UsageError("a driver's init, step, time, observe and apply are functions; pass them without calling")
        if every_steps is None and every_seconds is None:
            every_seconds = _DEFAULT_SECONDS
        # This refuses bad values now, and not after a run was started.
        policy = CheckpointPolicy(every_steps, every_seconds, save_on=save_on, stop_on=stop_on)
        self._policy = partial(
            CheckpointPolicy, every_steps, every_seconds, save_on=policy.save_on, stop_on=policy.stop_on, comm=False
        )
        self._simulation = Simulation(init, step, time, observe, apply, allow_pickle)
        self._background = background

    def live(self, until: Until, *, params: Any = None, send: Send | None = None) -> Any:
        """Run from step 0, calling every source and storing nothing, and return the last state.

        Args:
            until: The last step, or a function of the state that says when to stop, or None for no end.
            params: What the steps get as `context.params`.
            send: Is called with each `Effect` when its step has ended.
        """
        done = _stop_rule(until)
        history = ParamsHistory({}).continued(1, private_copy(params, name="params"))

        async def work(waiter: Waiter) -> Any:
            state, step, sent, uid = await self._simulation.new_state(waiter), 0, 0, os.urandom(12)
            keeper = Keeper(watching=False)
            while not done(step, state):
                step += 1
                taken = Step(step, Calling(), history, waiter, keeper, uid)
                state = await self._simulation.next_state(state, taken)
                for note in taken.effects:
                    if send:
                        await waiter.result(send(Effect(note.name, step, note.value, sent)), "send")
                        sent += 1
                if waiter.may_suspend:
                    await waiter.let_others_run()
            return state

        return self._driven(work, send)

    def record(self, run: Run, until: Until, *, params: Any = None, send: Send | None = None) -> Any:
        """Start `run`, or recover it and go on, and return the state at `until`.

        Like `run.resume`, recovery puts back the process-wide generators and the class attributes that the run changed.
        A signal to stop saves at the step's end, and then raises `KeyboardInterrupt` or `SystemExit`.

        Args:
            until: The last step, or a function of the state that says when to stop, or None for no end. If the run is
                already past that step, its state there is returned, and no step is added.
            params: What the steps get as `context.params`. They are stored with a new run, and compared with those of a
                run that exists.
            send: Is called with each `Effect`, at least once, after its step has committed.

        Raises:
            DivergenceError: The steps after the last checkpoint do not go as they were recorded.
            EnvironmentMismatchError: The run has other parameters, or another environment.
            ConflictError: Another writer has changed the run.
        """
        done = _stop_rule(until)
        open_store_of(run.store).require_writable()

        async def work(waiter: Waiter) -> Any:
            recording = Recording(self._simulation, run, self._policy(), waiter, self._background, send)
            if run.step is None:
                state, streams = await recording.start(params), open_run_of(run).author.keeper.kept_generators()
            else:
                require_same_setting(open_run_of(run), params)
                await recording.deliver()
                if until is not None and not callable(until) and until < run.step:
                    # The program's next run must find the generators where this one left them.
                    if as_stored(run.checkpoint()).has_flag(SURROUNDED):
                        await self._resumed(run, waiter)
                    return await self._loaded(run, nearest_checkpoint(run, until), until, waiter)
                state, streams = await self._resumed(run, waiter)
            history = ParamsHistory.of(run).continued(_step_in(run, None) + 1, read_params(view_of(run)))
            return await recording.advance(state, done, repeat(Calling()), history, streams)

        return self._driven(work, send)

    def load(self, run: Run, step: int | None = None, *, time: float | None = None) -> Any:
        """Return a state of `run`, replayed from the nearest checkpoint. By default it is the newest.

        No source is called, and the process-wide generators and class attributes are left as they were.

        Args:
            step: The step whose state is wanted. It need not have a checkpoint.
            time: In place of `step`: the last step at or before this simulated time.

        Raises:
            NotFoundError: The run has no such step, or no kept checkpoint and journal lead to it.
            DivergenceError: The steps do not go as they were recorded.
        """
        if time is None:
            at = _step_in(run, step)
            return self._driven(partial(self._loaded, run, nearest_checkpoint(run, at), at))
        return self._driven(
            partial(checked_state_by_time, self._simulation, run, last_step_by(view_of(run), step, time), time)
        )

    def replay(self, run: Run, until: int | None = None, *, start: int | None = None) -> Any:
        """Take the recorded steps of `run` again, check them against the recording, and return the last state.

        No source is called, and nothing is stored or sent. Unlike `load`, it also checks the class attributes.

        Args:
            until: The last step to take. By default it is the newest.
            start: Begin at the last checkpoint at or before this step. By default it begins as early as it can.

        Raises:
            NotFoundError: The run has no such step, or no kept checkpoint and journal lead to it.
            ReplayError: Anything differs from the recording. For a step or a state it is a `DivergenceError`.
        """
        last = _step_in(run, until)
        if start is not None and checked_step(start) > last:
            raise UsageError(f"a replay cannot start at step {start} and end at step {last}")
        base = earliest_checkpoint(run, last) if start is None else nearest_checkpoint(run, start)
        return self._driven(partial(self._loaded, run, base, last, strict=True))

    def scenario(
        self, run: Run, name: str, choices: Iterable[Choice], until: int | None = None, *, allow_live: bool = False
    ) -> Any:
        """Record what would have happened with other inputs, in a fork of `run`, and return the fork's `Run`.

        The fork starts just before the first choice. After a crash, the same call goes on from its last commit.

        Args:
            name: The fork's name.
            choices: The inputs that get other values. All other inputs get their recorded ones.
            until: The last step to take. By default it is the newest of `run`.
            allow_live: Call the source of an input that was not recorded, which otherwise is an error.

        Raises:
            UsageError: A choice matches no input or several, or is of a type that its input never had.
            ConflictError: The name is taken by another scenario, or by one of a run that has since been replaced.
            ReplayError: The code is not the recorded one, a step asks for an input that was not recorded, or a chosen
                input is never asked for.
        """
        open_store_of(run.store).require_writable()
        last = _step_in(run, until)
        scenario = Scenario(run, choices, last, allow_live)
        label, fork_step = {"name": name, "choices": scenario.identity}, scenario.fork_step

        async def work(waiter: Waiter) -> Run:
            with left_as_they_are():
                if run.store.run(name).step is None:  # The replay comes first, so that a failure leaves no fork.
                    keeper, base = Keeper(watching=True), nearest_checkpoint(run, fork_step)
                    state, streams = await checked_state(
                        self._simulation, run, base, fork_step, waiter, keeper, beyond=True
                    )
                    fork = run.fork(name, fork_step)
                    open_run_of(fork).author.keeper = keeper
                else:
                    fork = run.fork(name, fork_step, params=read_params(view_of(run)), exist_ok=True)
                    if fork.step != fork_step and not _is_labelled(fork, label):
                        raise ConflictError(
                            f"run {name!r} exists, and not with these choices; use another name, or delete it"
                        )
                    state, streams = await self._recovered(fork, waiter, run if fork.step == fork_step else None)
                recording = Recording(self._simulation, fork, self._policy(), waiter, self._background, label=label)
                modes = scenario.modes(_step_in(fork, None))
                await recording.advance(state, _stop_rule(last), modes, ParamsHistory.of(run), streams)
            return fork

        return self._driven(work)

    def _driven(self, work: Callable[[Waiter], Any], send: Send | None = None) -> Any:
        return driven(work, self._simulation.init, self._simulation.step, send)

    async def _loaded(self, run: Run, base: Checkpoint, step: int, waiter: Waiter, strict: bool = False) -> Any:
        with left_as_they_are():
            keeper = Keeper(watching=False)
            return (await checked_state(self._simulation, run, base, step, waiter, keeper, strict=strict))[0]

    async def _resumed(self, run: Run, waiter: Waiter) -> tuple[Any, dict[str, State]]:
        """Like `_recovered`, and it gives the run its place among the runs of this process, as `Run.resume` does."""
        author, own_streams, trails = open_run_of(run).author, generators.read_all(), succession.trails()
        state, streams = await self._recovered(run, waiter)
        course = Course(run.name, view_of(run).timeline.parts_at, {})
        author.keeper.streams.set_out(course, _step_in(run, None), own_streams, trails)
        author.succession.resume(view_of(run), author.keeper.streams, streams, own_streams, trails)
        return state, streams

    async def _recovered(self, run: Run, waiter: Waiter, source: Run | None = None) -> tuple[Any, dict[str, State]]:
        """The run's newest state and its generators, with the process set for the next step.

        If `source` is given, its steps are replayed instead. It is the parent of a fork that has taken no step yet, and
        its later steps can confirm the state.
        """
        step, source = _step_in(run, None), source or run
        base = nearest_checkpoint(source, step)
        return await checked_state(self._simulation, source, base, step, waiter, open_run_of(run).author.keeper)


def _stop_rule(until: Until) -> Callable[[int, Any], bool]:
    """A test of whether to stop, given a step and the state after it."""
    if callable(until):
        return lambda step, state: bool(not_awaitable(until(state), "until"))
    last = float("inf") if until is None else checked_step(until)
    return lambda step, state: step >= last


def _step_in(run: Run, step: int | None) -> int:
    """The step, once it is known to be in the run, or the newest step for None."""
    if run.step is None:
        raise NotFoundError(f"run {run.name!r} has no step yet; record it first")
    if step is not None and checked_step(step) > run.step:
        raise NotFoundError(f"run {run.name!r} has no step {step}; its newest is {run.step}")
    return run.step if step is None else checked_step(step)


def _is_labelled(fork: Run, label: dict[str, str]) -> bool:
    """Whether the fork is this very scenario."""
    found = archived(fork, SCENARIO_ARCHIVE)
    return bool(found) and found["name"] == label["name"] and may_be_equal(found["choices"], label["choices"])
