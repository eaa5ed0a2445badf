"""Finds all that a value holds, as it is in memory and whatever its hooks would save."""

import gc
import sys
from collections.abc import Iterator
from types import FunctionType, ModuleType
from typing import Any

import numpy as np

from pagestore.surroundings import generators
from pagestore.values.nodes import SCALAR_TYPES


def reachable(root: Any) -> Iterator[Any]:
    """Each object once, without scalars, classes, modules and the process-wide generators."""
    shared = [*generators.process_wide().values(), *map(vars, filter(None, list(sys.modules.values())))]
    seen, level = set(map(id, shared)), [root]
    while level:
        below: list[Any] = []
        for value in level:
            if type(value) in SCALAR_TYPES or id(value) in seen or isinstance(value, type | ModuleType):
                continue
            seen.add(id(value))
            yield value
            if isinstance(value, np.ndarray):
                below += value.flat if value.dtype == object else ()
            elif isinstance(value, FunctionType):
                below += value.__closure__ or (), value.__defaults__
            elif not generators.is_generator(value):
                below += gc.get_referents(value)
        level = below
