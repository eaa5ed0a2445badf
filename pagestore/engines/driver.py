"""Runs one step function live, recorded, replayed or as a what-if scenario."""

import os
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from itertools import repeat
from typing import Any

from pagestore.commit import Commit
from pagestore.engines.context import Calling, Context, Mode, Step
from pagestore.engines.evidence import ParamsHistory, archived, may_be_equal
from pagestore.engines.policy import CheckpointPolicy
from pagestore.engines.replay import Replay, Simulation, earliest_checkpoint, nearest_checkpoint
from pagestore.engines.scenario import Choice, Scenario
from pagestore.errors import ConflictError, NotFoundError, UsageError
from pagestore.history.journal import Reducer
from pagestore.history.outbox import Effect
from pagestore.history.params import require_params
from pagestore.names import checked_step
from pagestore.run import Run
from pagestore.values.copies import private_copy

Until = int | Callable[[Any], bool] | None

_DEFAULT_SECONDS = 60
_SCENARIO_ARCHIVE = "pagestore.scenario"


class Driver:
    """`init()` gives the state at step 0, and `step(state, context)` returns the next.

    It checkpoints `every_steps` or `every_seconds` (with neither, every minute), on signals, and at the end.
    `time(state)` gives commits their simulated time. `apply(state, event)` replays events that others appended.
    For a state that cannot be saved, checkpoints hold `observe(state)`, and recovery replays from `init()`.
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
    ) -> None:
        optional = [function for function in (time, observe, apply) if function is not None]
        if not all(map(callable, [init, step, *optional])):
            raise UsageError("a driver's init, step, time, observe and apply are functions; pass them without calling")
        if every_steps is None and every_seconds is None:
            every_seconds = _DEFAULT_SECONDS
        self._every = every_steps, every_seconds
        CheckpointPolicy(*self._every)  # It refuses bad values now, and not after a run was started.
        self._simulation = Simulation(init, step, observe, apply, allow_pickle)
        self._time = time

    def live(self, until: Until, *, params: Any = None, send: Callable[[Effect], object] | None = None) -> Any:
        """Call every source and store nothing. `send` gets each effect when its step ends."""
        done = _stop_rule(until)
        history = ParamsHistory({}).continued(1, private_copy(params, name="params"))
        state, step, sent, uid = self._simulation.new_state(), 0, 0, os.urandom(12)
        while not done(step, state):
            step += 1
            taken = Step(step, Calling(), history, uid)
            state = taken.take(self._simulation.step, state)
            for note in taken.effects:
                if send:
                    send(Effect(note.name, step, note.value, sent))
                    sent += 1
        return state

    def record(
        self, run: Run, until: Until, *, params: Any = None, send: Callable[[Effect], object] | None = None
    ) -> Any:
        """Start `run`, or recover it and go on, and return the state at `until`.

        `until` is a step, a test of the state, or None for no end. `send` gets each effect, at least once, after its
        step has committed. SIGTERM and Ctrl-C save at the next step's end, and raise as they would have.
        """
        done = _stop_rule(until)
        run.store.require_writable()
        if run.step is None:
            state = self._simulation.new_state()
            run.resume(lambda: self._simulation.saved_form(state), params, allow_pickle=self._simulation.allow_pickle)
        else:
            if params is not None:
                require_params(run.view, params)
            if send:
                run.outbox.deliver(send)
            if until is not None and not callable(until) and until < run.step:
                return self.load(run, until)
            state = self.load(run)
        history = ParamsHistory.of(run).continued(_step_in(run, None) + 1, run.params)
        return self._advance(run, state, done, repeat(Calling()), history, send=send)

    def load(self, run: Run, step: int | None = None) -> Any:
        """The newest state or the one at `step`, replayed from the nearest checkpoint."""
        at = _step_in(run, step)
        return Replay(self._simulation, run, nearest_checkpoint(run, at), at).finish()

    def replay(self, run: Run, until: int | None = None, *, start: int | None = None) -> Any:
        """Take the recorded steps again, from the oldest or from the checkpoint nearest `start`, and return the state.

        No source is called, and nothing is stored or sent. Any difference from the recording is a `ReplayError`.
        """
        last = _step_in(run, until)
        if start is not None and checked_step(start) > last:
            raise UsageError(f"a replay cannot start at step {start} and end at step {last}")
        base = earliest_checkpoint(run, last) if start is None else nearest_checkpoint(run, start)
        return Replay(self._simulation, run, base, last).finish()

    def scenario(
        self, run: Run, name: str, choices: Iterable[Choice], until: int | None = None, *, allow_live: bool = False
    ) -> Run:
        """Fork `run` before the first choice, and record the fork with the chosen inputs in place of the recorded.

        The same call again goes on after a crash. With `allow_live`, an input that was not recorded calls its source.
        """
        run.store.require_writable()
        last = _step_in(run, until)
        scenario = Scenario(run, choices, last, allow_live)
        label = {"name": name, "choices": scenario.identity}
        if run.store.run(name).step is None:
            state = self.load(run, scenario.fork_step)  # If this fails, there is no fork to clear away.
            fork = run.fork(name, scenario.fork_step)
        else:
            fork = run.fork(name, scenario.fork_step, params=run.params, exist_ok=True)
            if fork.step != scenario.fork_step and not _is_labelled(fork, label):
                raise ConflictError(f"run {name!r} exists, and not with these choices; use another name, or delete it")
            state = self.load(fork)
        modes = scenario.modes(_step_in(fork, None))
        self._advance(fork, state, _stop_rule(last), modes, ParamsHistory.of(run), label=label)
        return fork

    def _advance(
        self,
        run: Run,
        state: Any,
        done: Callable[[int, Any], bool],
        modes: Iterator[Mode],
        history: ParamsHistory,
        *,
        send: Callable[[Effect], object] | None = None,
        label: Any = None,
    ) -> Any:
        simulation, step, uid = self._simulation, _step_in(run, None), run.view.timeline.uid
        finished = done(step, state)
        if finished and run.checkpoint().step != step:
            run.save(simulation.saved_form(state), step, time=self._now(state), allow_pickle=simulation.allow_pickle)
        at_checkpoint = run.checkpoint().step == step
        with CheckpointPolicy(*self._every) as policy:
            while not (finished or policy.stopping):
                step += 1
                taken = Step(step, next(modes), history, uid)
                state = taken.take(simulation.step, state)
                finished = done(step, state)
                saving = policy.due(step) or finished
                # A step that noted nothing can be taken again from the one before, so it is not worth a commit.
                # The first after a checkpoint is: in a fork or after a rewind, its event is all that tells `run.load`
                # that the checkpoint is not the newest state.
                if saving or at_checkpoint or taken.notes or taken.params_changed or label:
                    run._commit_by(partial(self._write_step, taken, label, saving, state), step, self._now(state))
                    label = None
                at_checkpoint = saving
                if saving:
                    policy.saved(step)
                if send and taken.effects:
                    run.outbox.deliver(send)
        policy.raise_if_stopped()
        return state

    def _write_step(self, taken: Step, label: Any, saving: bool, state: Any, commit: Commit) -> None:
        taken.write(commit)
        if label:
            commit.retain(_SCENARIO_ARCHIVE, label)
        if saving:
            commit.save(self._simulation.saved_form(state), allow_pickle=self._simulation.allow_pickle)

    def _now(self, state: Any) -> float | None:
        return self._time(state) if self._time else None


def _stop_rule(until: Until) -> Callable[[int, Any], bool]:
    if callable(until):
        return lambda step, state: bool(until(state))
    last = float("inf") if until is None else checked_step(until)
    return lambda step, state: step >= last


def _step_in(run: Run, step: int | None) -> int:
    if run.step is None:
        raise NotFoundError(f"run {run.name!r} has no step yet; record it first")
    if step is not None and checked_step(step) > run.step:
        raise NotFoundError(f"run {run.name!r} has no step {step}; its newest is {run.step}")
    return run.step if step is None else checked_step(step)


def _is_labelled(fork: Run, label: dict[str, str]) -> bool:
    """Whether the fork is this very scenario."""
    found = archived(fork, _SCENARIO_ARCHIVE)
    return bool(found) and found["name"] == label["name"] and may_be_equal(found["choices"], label["choices"])
