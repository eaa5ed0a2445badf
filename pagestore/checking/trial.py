"""One trial of a model, in a process of its own: straight through, or resumed from the straight run's checkpoint.

Only a new process shows what a resumed job would lack, such as a module's globals.
"""

import os
import pickle
import subprocess
import sys
import traceback
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from types import FunctionType
from typing import Any

import cloudpickle
from msgspec.structs import replace

from pagestore.checking.contents import LiveContents
from pagestore.errors import UsageError
from pagestore.run import open_run_of
from pagestore.store import open as open_store
from pagestore.support.awaitables import not_awaitable
from pagestore.surroundings import generators
from pagestore.surroundings.attributes import frozen_data
from pagestore.surroundings.classes import own_modules
from pagestore.values.handlers import registrations

STRAIGHT = "straight"

_LAUNCH = (
    "import pickle, sys; sys.path[:] = pickle.load(open(sys.argv[1], 'rb')); "
    "from pagestore.checking.trial import main; main(*sys.argv[2:])"
)


@dataclass
class TrialOutcome:
    """What a trial's process reports back."""

    contents: dict[int, LiveContents] = field(default_factory=dict)  # by step
    changed_globals: list[str] = field(default_factory=list)
    failure: tuple[int, str] | None = None  # the step that raised, and what
    details: str = ""  # its traceback


@dataclass
class ModelUnderTrial:
    """What a trial's process needs from the one that called `check`."""

    init: Callable[[], Any]
    step: Callable[[Any], Any]
    steps: int
    script: dict[str, Any] = field(default_factory=dict)  # the classes and functions of `__main__`
    streams: dict[str, Any] = field(default_factory=generators.read_all)
    registered: list[Callable[[], object]] = field(default_factory=lambda: list(filter(_travels, registrations())))


class Trials:
    """Starts the trials of one model. They exchange files, and share a store, in `folder`."""

    def __init__(self, folder: Path, model: ModelUnderTrial) -> None:
        self.folder = folder
        for name, value in list(vars(sys.modules["__main__"]).items()):
            if isinstance(value, type | FunctionType) and value.__module__ == "__main__" and _travels(value):
                model.script[name] = value
        try:
            (folder / "model").write_bytes(cloudpickle.dumps(model))
        except Exception as error:
            raise UsageError(
                f"check sends init and step to a new process, and cannot: {error}. Define them in a module, or make "
                "what they use inside init"
            ) from error
        (folder / "path").write_bytes(pickle.dumps(sys.path))

    @property
    def location(self) -> Path:
        return self.folder / "store"

    def run(self, name: str, hash_seed: int, resume_at: int | None = None) -> TrialOutcome:
        """Run the model in a new process as the run `name`: from the start, or from the straight run's `resume_at`."""
        arguments = [self.folder / "path", self.folder, name, *([] if resume_at is None else [resume_at])]
        ended = subprocess.run(
            [sys.executable, "-c", _LAUNCH, *map(str, arguments)],
            env=os.environ | {"PYTHONHASHSEED": str(hash_seed)},
            stdin=subprocess.DEVNULL,
            capture_output=True,
        )
        if ended.returncode or not (self.folder / name).exists():
            said = ended.stderr.decode(errors="replace")[-2000:]
            raise UsageError(f"the model's process ended with status {ended.returncode} during the check:\n{said}")
        outcome: TrialOutcome = pickle.loads((self.folder / name).read_bytes())
        return outcome


def main(folder: str, name: str, resume_at: str | None = None) -> None:
    """The program of a trial's process. It saves every step, and leaves its outcome in the file `name`."""
    model: ModelUnderTrial = pickle.loads(Path(folder, "model").read_bytes())
    for attribute, value in model.script.items():
        setattr(sys.modules["__main__"], attribute, value)
    for register_again in model.registered:
        register_again()
    generators.write_all(model.streams)
    outcome, before = TrialOutcome(), _globals_of(model)
    step = int(resume_at or 0)
    with open_store(Path(folder, "store")) as store:
        try:
            run = store.run(STRAIGHT)
            if resume_at is not None:
                run = run.fork(name, step)
                # A fork would get other random streams, so it is made to look like the straight run itself.
                open_run_of(run).rewrite(lambda timeline, _: replace(timeline, provenance=None))
            state, _ = run.resume(model.init, allow_pickle=True)
            outcome.contents[step] = LiveContents.of(state)
            while step < model.steps:
                step += 1
                result = not_awaitable(model.step(state), "step")
                state = state if result is None else result
                run.save(state, step, allow_pickle=True)
                outcome.contents[step] = LiveContents.of(state)
        except Exception as error:
            outcome.failure, outcome.details = (step, f"{type(error).__name__}: {error}"), traceback.format_exc()
    after = _globals_of(model)
    outcome.changed_globals = [key for key, value in after.items() if before.get(key, value) != value]
    Path(folder, name).write_bytes(pickle.dumps(outcome))


def _travels(value: Any) -> bool:
    """Whether it can be sent to a trial. A script may have functions that use what cannot, such as an open store."""
    try:
        cloudpickle.dumps(value)
    except Exception:
        return False
    return True


def _globals_of(model: ModelUnderTrial) -> dict[str, Any]:
    """A snapshot of the data in the model's modules and closures, by name, to see later which has changed."""
    functions = [model.init, model.step, *model.script.values()]
    functions += [each for cls in model.script.values() if isinstance(cls, type) for each in vars(cls).values()]
    namespaces = [*map(vars, own_modules()), *(f.__globals__ for f in functions if isinstance(f, FunctionType))]
    found: dict[str, Any] = {}
    for namespace in {id(each): each for each in namespaces}.values():
        module = namespace.get("__name__", "__main__")
        found |= {f"{module}.{name}": frozen for name, frozen in frozen_data(namespace).items()}
    for function in (model.init, model.step):
        if isinstance(function, FunctionType) and function.__closure__:
            cells = dict(zip(function.__code__.co_freevars, function.__closure__, strict=True))
            values = frozen_data({name: cell.cell_contents for name, cell in cells.items()})
            found |= {f"{function.__qualname__}.{name}": frozen for name, frozen in values.items()}
    return found
