"""Tells whether the model that `attach` is given is the one that its run began with.

Mesa does not keep a model's arguments, and a function that makes the model must not be called when the run exists. So
they are read from what a new model shows, and from what a lambda or a `partial` would pass.
"""

import dis
import inspect
from contextlib import suppress
from functools import partial
from types import FunctionType
from typing import Any

import mesa
import numpy as np

from pagestore.engines.mesa.checkpoints import load
from pagestore.engines.recorded import archived
from pagestore.errors import EnvironmentMismatchError, NotFoundError
from pagestore.run import Run

_ARCHIVE = "pagestore.mesa"
_UNKNOWN: Any = object()
_MOST_ITEMS = 100


def record_parameters(run: Run, given: Any, model: Any) -> None:
    """Store what can be seen of a new run's parameters. `given` is the model or its factory, and `model` the model."""
    with run.commit(run.step) as commit:
        commit.retain(_ARCHIVE, _plain(_shown_by(model) | _passed_by(given)))


def require_same_parameters(run: Run, given: Any, allow_pickle: bool) -> None:
    """Raise `EnvironmentMismatchError` if a parameter that shows both now and in the run's record has changed."""
    now = _plain(_shown_by(given) if isinstance(given, mesa.Model) else _passed_by(given))
    was = archived(run, _ARCHIVE) if now else {}
    if was is None:  # The run was begun by `save`, or by a release that kept no such record.
        was = {}
        with suppress(NotFoundError):
            was = _plain(_shown_by(load(run, 0, allow_pickle=allow_pickle)))
    if was.get("class", now.get("class")) != now.get("class", was.get("class")):
        return  # `attach` has a clearer error for that.
    if changes := [f"{key} was {was[key]!r} and is {now[key]!r}" for key in now if not _is_same(was, now, key)]:
        raise EnvironmentMismatchError(
            f"run {run.name!r} was started with another model: {'; '.join(changes)}. Use another name. To go on from "
            "this run with other values, attach the model's class to a fork, and set them on the model that you get"
        )


def _is_same(was: dict[str, Any], now: dict[str, Any], key: str) -> bool:
    return key not in was or was[key] == now[key] or repr(was[key]) == repr(now[key])  # The last is for NaN.


def _shown_by(model: Any) -> dict[str, Any]:
    """What a model that has not stepped yet, its space or all of its agents hold under the names of its parameters."""
    if model.steps:
        return {}
    found: dict[str, Any] = {"class": type(model).__qualname__}
    names = inspect.signature(type(model)).parameters
    owners = [vars(model), *(getattr(vars(model).get(name), "__dict__", {}) for name in ("grid", "space"))]
    for name in names:
        found[name] = next((owner[name] for owner in owners if name in owner), _UNKNOWN)
        if found[name] is _UNKNOWN and name in ("width", "height"):
            found[name] = getattr(vars(model).get("grid"), name, _UNKNOWN)
        if found[name] is _UNKNOWN:
            held = [vars(agent)[name] for agent in model.agents if name in vars(agent)]
            if len(held) > 1 and _is_plain(held[0]) and all(_is_plain(value) and value == held[0] for value in held):
                found[name] = held[0]
    scenario = getattr(vars(model).get("_scenario"), "__dict__", {})
    found |= {f"scenario.{name}": value for name, value in scenario.items() if name != "rng"}
    found["seed"] = _given_seed(vars(model).get("rng"))
    if found["seed"] is not _UNKNOWN:  # Otherwise their number may be a matter of chance.
        found["the number of agents"] = len(model.agents)
    return found


def _given_seed(rng: Any) -> Any:
    """The seed that the user gave, if any. `model._seed` cannot tell, since some versions of Mesa make one up.

    NumPy draws 128 bits of entropy where no seed is given, so a shorter one came from the user.
    """
    entropy = getattr(rng.bit_generator.seed_seq, "entropy", None) if isinstance(rng, np.random.Generator) else None
    return entropy if isinstance(entropy, int | np.integer) and int(entropy) < 2**64 else _UNKNOWN


def _passed_by(factory: Any) -> dict[str, Any]:
    """The values that a `partial` holds, or that a lambda's bytecode reads, by a description of each."""
    if isinstance(factory, partial):
        return {f"argument {key}": value for key, value in (*enumerate(factory.args), *factory.keywords.items())}
    if not isinstance(factory, FunctionType) or factory.__name__ != "<lambda>":
        return {}
    known = inspect.getclosurevars(factory)
    defaults = {name: each.default for name, each in inspect.signature(factory).parameters.items()}
    variables = {**known.globals, **known.nonlocals, **defaults}
    found: dict[str, Any] = {}
    path, value = "", _UNKNOWN
    for instruction in dis.get_instructions(factory):
        name = instruction.argval
        if instruction.opname == "LOAD_ATTR" and value is not _UNKNOWN:
            path, value = f"{path}.{name}", inspect.getattr_static(value, name, _UNKNOWN)
        elif instruction.opname == "LOAD_CONST" and type(value) is dict and _is_plain(name) and name in value:
            del found[path]  # Only this item is passed, and the others may be settings of the job.
            path, value = f"{path}[{name!r}]", value[name]
        elif instruction.opname in ("LOAD_GLOBAL", "LOAD_DEREF", "LOAD_FAST"):
            path, value = name, variables.get(name, _UNKNOWN)
        else:
            value = _UNKNOWN
            continue
        found[path] = value
    # Two lambdas' literals are compared only if they name the same keywords, and the same variables.
    constants = [each for each in factory.__code__.co_consts if each is not None]
    keywords = [each for each in constants if type(each) is tuple and each and {str}.issuperset(map(type, each))]
    names = [name for each in keywords for name in each] + sorted(_plain(found))
    found[f"what the lambda spells out ({', '.join(names)})"] = [each for each in constants if each not in keywords]
    return found


def _plain(values: dict[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in values.items() if _is_plain(value)}


def _is_plain(value: Any) -> bool:
    if type(value) in (list, tuple, dict):
        parts = [*value, *value.values()] if type(value) is dict else value
        return len(parts) <= _MOST_ITEMS and all(map(_is_plain, parts))
    return value is None or type(value) in (bool, int, float, str) or isinstance(value, np.number)
