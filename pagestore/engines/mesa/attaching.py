"""Makes an unchanged model save itself as it steps."""

from collections.abc import Callable
from typing import Any

import mesa

from pagestore.engines.mesa.checkpoints import resume, save
from pagestore.engines.mesa.internals import StepHook, require_model
from pagestore.engines.mesa.parameters import record_parameters, require_same_parameters
from pagestore.engines.policy import CheckpointPolicy
from pagestore.errors import UsageError
from pagestore.history.writing.launching import first_state
from pagestore.run import Run, open_run_of


def attach(
    run: Run,
    model: Any,
    *,
    every_steps: int | None = None,
    every_seconds: float | None = None,
    policy: CheckpointPolicy | None = None,
    allow_pickle: bool = False,
) -> Any:
    """Return the model to go on with, which from now on saves itself to `run` as it steps.

    For a new run that is `model`, saved at once. Otherwise it is the run's newest model, with the process-wide
    generators and class attributes as they were. It also saves when `model.running` turns false. The first save fails
    unless a later load could succeed, so the store must trust "mesa".

    Args:
        model: A `mesa.Model`, or a function that makes one. The function is not called if the run exists.
        every_steps: Save at the multiples of this step.
        every_seconds: Save this often. With neither of the two, it saves after every step.
        policy: A `CheckpointPolicy` inside its `with` block, in place of those two, so that signals count too.
        allow_pickle: Save and load lambdas, closures and local classes, and trust every package.

    Raises:
        EnvironmentMismatchError: The run was started with a model of other parameters, or another version of Mesa.
        UnsupportedValueError: The model holds something that cannot be saved, or that the store does not trust.
        UsageError: `model` is no Mesa model, is attached already, or is of another class than the run's.
    """
    if policy is None:
        every_steps = 1 if every_steps is None and every_seconds is None else every_steps
        policy = CheckpointPolicy(every_steps, every_seconds, comm=False)
    elif every_steps is not None or every_seconds is not None:
        raise UsageError("give either a policy, or every_steps and every_seconds")
    is_factory = callable(model) and not isinstance(model, mesa.Model)
    if not is_factory:
        require_model(model)
    if run.step is None:
        chosen = first_state(open_run_of(run), model if is_factory else lambda: model)
        require_model(chosen)
        StepHook.require_none_on(chosen)
        save(run, chosen, allow_pickle=allow_pickle)
        record_parameters(run, model, chosen)
    else:
        require_same_parameters(run, model, allow_pickle)
        chosen = resume(run, allow_pickle)
        saved, given = type(chosen).__qualname__, type(model).__qualname__
        if not is_factory and saved != given:
            raise UsageError(f"run {run.name!r} holds a {saved}, not a {given}; attach this model to another run")
    policy.saved(chosen.steps)
    StepHook.install(chosen, _saver(run, chosen, policy, allow_pickle))
    return chosen


def _saver(run: Run, model: Any, policy: CheckpointPolicy, allow_pickle: bool) -> Callable[[], None]:
    was_running = model.running

    def after_step() -> None:
        nonlocal was_running
        finished, was_running = was_running and not model.running, model.running
        if policy.due(model.steps) or finished:
            save(run, model, allow_pickle=allow_pickle)
            policy.saved(model.steps)
        if policy.stopping:
            policy.raise_if_stopped()

    return after_step
