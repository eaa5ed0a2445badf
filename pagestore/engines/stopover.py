"""A copy of the state in the middle of a replay, so that a second pass need not take the steps before it again."""

import sys
from enum import Enum
from typing import Any, NamedTuple

import numpy as np

from pagestore.errors import UnsupportedValueError
from pagestore.surroundings import generators
from pagestore.surroundings.generators import State
from pagestore.surroundings.keeper import Keeper
from pagestore.surroundings.reaching import reachable
from pagestore.values.copies import private_copy
from pagestore.values.handlers import is_registered
from pagestore.values.hooks import has_hooks

_LARGEST_BYTES = 128 << 20  # A larger state is computed again, since its job may have no memory for a copy.
_EXACTLY_SAVED = "builtins", "collections", "random", "numpy"


class Stopover(NamedTuple):
    """All that a replay needs to go on from the end of `step`."""

    step: int
    state: Any
    streams: dict[str, State]  # of all the process-wide generators
    set_streams: set[str]  # the names of those that the replay has set
    agreed_at: int | None


def stopover_at(step: int, state: Any, keeper: Keeper, set_streams: set[str], agreed_at: int | None) -> Stopover | None:
    """None unless a copy is sure to be as good as the state itself, since nothing checks the copy afterwards.

    It is not sure if a class saves itself in its own way, or if class attributes are part of the simulation.
    """
    keeper.watch.look()
    keeper.watch.add_those_shared_with(state)
    if keeper.watch.changed or not _is_small_and_exactly_saved(state):
        return None
    try:
        return Stopover(step, private_copy(state), generators.read_all(), set(set_streams), agreed_at)
    except UnsupportedValueError:
        return None


def _is_small_and_exactly_saved(state: Any) -> bool:
    size, classes = 0, set()
    for value in reachable(state):
        classes.add(type(value))
        size += value.nbytes if isinstance(value, np.ndarray) else sys.getsizeof(value, 0)
        if size > _LARGEST_BYTES:
            return False
    others = (cls for cls in classes if cls.__module__.partition(".")[0] not in _EXACTLY_SAVED)
    return all(issubclass(cls, Enum) or not (has_hooks(cls, object) or is_registered(cls)) for cls in others)
