"""Saves a model to a run and loads it again."""

import sys
from typing import Any, Literal, overload

import mesa

from pagestore.background import PendingSave
from pagestore.checkpoint import Checkpoint
from pagestore.engines.mesa.assembly import assemble
from pagestore.engines.mesa.disassembly import disassemble
from pagestore.engines.mesa.internals import require_model
from pagestore.errors import EnvironmentMismatchError, NotFoundError, UsageError
from pagestore.run import Run

_VERSIONS = {
    "Python": f"{sys.implementation.name} {sys.version_info.major}.{sys.version_info.minor}",
    "Mesa": mesa.__version__,
    "layout": "1",
}


@overload
def save(
    run: Run, model: Any, step: int | None = None, *, meta: Any = None, background: Literal[False] = False
) -> Checkpoint: ...


@overload
def save(
    run: Run, model: Any, step: int | None = None, *, meta: Any = None, background: Literal[True]
) -> PendingSave: ...


def save(
    run: Run, model: Any, step: int | None = None, *, meta: Any = None, background: Any = False
) -> Checkpoint | PendingSave:
    """Commit a checkpoint of the model, at `model.steps` unless `step` is given. Call it between steps."""
    require_model(model)
    # The model's own pickle is bytes to the store, so a bare object is what marks the checkpoint as pickled.
    state = {"versions": _VERSIONS, **disassemble(model), "pickled": object()}
    at = model.steps if step is None else step
    saved: Checkpoint | PendingSave = run.save(state, at, meta=meta, allow_pickle=True, background=background)
    return saved


def load(run: Run, step: int | None = None, *, allow_pickle: bool = False) -> Any:
    """The newest model, or the one at `step`. Loading runs code from the store, so it needs `allow_pickle=True`."""
    require_consent(allow_pickle)
    checkpoint = run.checkpoint(step)
    what = f"step {checkpoint.step} of run {run.name!r}"
    try:
        recorded = {name: checkpoint.load(("versions", name), allow_pickle=True) for name in _VERSIONS}
    except NotFoundError:
        raise UsageError(f"{what} is not a Mesa checkpoint; read it with run.load()") from None
    if differing := [name for name in _VERSIONS if recorded[name] != _VERSIONS[name]]:
        differences = "; ".join(f"{name} was {recorded[name]} and is {_VERSIONS[name]}" for name in differing)
        raise EnvironmentMismatchError(
            f"{what} was saved under other versions: {differences}. "
            "Load the model under those, or read its plain parts with run.load(path=...)"
        )
    return assemble(checkpoint.load(allow_pickle=True))


def require_consent(allow_pickle: bool) -> None:
    if not allow_pickle:
        raise UsageError("loading a Mesa model runs pickled code; pass allow_pickle=True if you trust the store")
