"""Saves a model to a run and loads it again."""

from collections.abc import Callable
from functools import cache, partial
from typing import Any, Literal, overload

import mesa

from pagestore.checkpoint import Checkpoint, PendingSave, as_stored
from pagestore.engines.mesa.collected import name_of_key, rows_of
from pagestore.engines.mesa.internals import new_cell_class, require_model, restore_ids
from pagestore.engines.mesa.plain import from_vector
from pagestore.engines.mesa.state import keep_orphans_alive, model_of, state_of
from pagestore.errors import EnvironmentMismatchError, FormatError, NotFoundError, UsageError
from pagestore.format1.mesa.assembly import MesaFunctions, assemble
from pagestore.history.stored_checkpoint import StoredCheckpoint
from pagestore.history.writing.resuming import part_at_a_load, resumed
from pagestore.run import Run, open_run_of
from pagestore.surroundings.stored import Surroundings

_LAYOUT = "2"


@overload
def save(
    run: Run,
    model: Any,
    step: int | None = None,
    *,
    meta: Any = None,
    allow_pickle: bool = True,
    background: Literal[False] = False,
) -> Checkpoint: ...


@overload
def save(
    run: Run,
    model: Any,
    step: int | None = None,
    *,
    meta: Any = None,
    allow_pickle: bool = True,
    background: Literal[True],
) -> PendingSave: ...


def save(
    run: Run,
    model: Any,
    step: int | None = None,
    *,
    meta: Any = None,
    allow_pickle: bool = True,
    background: Any = False,
) -> Checkpoint | PendingSave:
    """Commit a checkpoint of a Mesa model to `run`. Call it between steps.

    Args:
        step: By default `model.steps`.
        meta: Any value to keep beside the model.
        allow_pickle: Store lambdas, closures and local classes by value. If it is False those are an error, and so is
            any code that the store's `trust=` does not cover.
        background: Return as soon as the model may change again, and store it on another thread.

    Returns:
        The `Checkpoint` or, with `background`, a `PendingSave`.

    Raises:
        UnsupportedValueError: A part of the model cannot be saved. The message has its path.
        UsageError: `model` is no Mesa model, or the run is already past that step.
    """
    require_model(model)
    with state_of(model) as parts:
        state = {"versions": {"Mesa": mesa.__version__, "layout": _LAYOUT}, **parts}
        at = model.steps if step is None else step
        saved: Checkpoint | PendingSave = run.save(
            state, at, meta=meta, allow_pickle=allow_pickle, background=background
        )
    return saved


def load(run: Run, step: int | None = None, *, allow_pickle: bool = False) -> Any:
    """Return a new model from a checkpoint of `run`. It is attached to nothing.

    Args:
        step: By default the newest checkpoint's.
        allow_pickle: Load pickled code, and trust every package. Without it the store's `trust=` must have "mesa".

    Raises:
        NotFoundError: There is no checkpoint at that step.
        EnvironmentMismatchError: It was saved under another version of Mesa, or another environment.
        UnsupportedValueError: A class is not defined, or a package is not trusted.
        UsageError: The checkpoint is not of a Mesa model.
    """
    checkpoint, opened = as_stored(run.checkpoint(step)), open_run_of(run)
    part_at_a_load(opened.view, opened.author.keeper)
    return _model_in(run, checkpoint, partial(checkpoint.load, allow_pickle=allow_pickle))


def resume(run: Run, allow_pickle: bool) -> Any:
    """The newest model, with the process's generators and class attributes as they were when it was saved."""

    def model_and_surroundings(checkpoint: StoredCheckpoint) -> tuple[Any, Surroundings]:
        loaded = cache(partial(checkpoint.load_with_surroundings, allow_pickle))
        return _model_in(run, checkpoint, lambda: loaded()[0]), loaded()[1]

    opened = open_run_of(run)
    return resumed(opened.view, opened.author, model_and_surroundings, None, may_go_back=True)[0]


def _model_in(run: Run, checkpoint: StoredCheckpoint, load_state: Callable[[], Any]) -> Any:
    """Check the versions, which can be read whatever they are, and only then load the model."""
    what = f"step {checkpoint.step} of run {run.name!r}"
    if run.declared_environment is not None:
        checkpoint.check_environment(run.declared_environment)
    try:
        version, layout = (checkpoint.load(("versions", name)) for name in ("Mesa", "layout"))
    except NotFoundError:
        raise UsageError(f"{what} is not a Mesa checkpoint; read it with run.load()") from None
    if version != mesa.__version__:
        raise EnvironmentMismatchError(
            f"{what} was saved under other versions: Mesa was {version} and is {mesa.__version__}. "
            "Load the model under those, or read its plain parts with run.load(path=...)"
        )
    if layout == "1":
        functions = MesaFunctions(from_vector, keep_orphans_alive, name_of_key, new_cell_class, restore_ids, rows_of)
        return assemble(load_state(), functions)
    if layout != _LAYOUT:
        raise FormatError(f"{what} has the Mesa layout {layout!r}, which this release does not read")
    return model_of(load_state)
