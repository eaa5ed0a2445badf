"""Checks the names, steps and times that users give."""

import math
from collections.abc import Iterable
from numbers import Real
from operator import index
from typing import Any

from pagestore.errors import UsageError

MAX_NAME_BYTES = 200


def checked_name(name: object, kind: str) -> str:
    """Any printable text will do, since no backend uses a name as a path."""
    if not isinstance(name, str) or not name.isprintable() or not 0 < len(name.encode()) <= MAX_NAME_BYTES:
        raise UsageError(f"the name of {kind} is printable text of 1 to {MAX_NAME_BYTES} bytes, not {name!a}")
    return str(name)


def checked_step(step: Any) -> int:
    try:
        if not isinstance(step, bool) and -(2**63) < index(step) < 2**63 - 1:
            return index(step)
    except TypeError:
        pass
    raise UsageError(f"a step is a 64-bit integer, not {step!r}; simulated time goes in time=")


def checked_time(time: Any) -> float:
    if not isinstance(time, Real) or isinstance(time, bool) or not math.isfinite(time):
        raise UsageError(f"a time is a finite number, not {time!r}")
    return float(time)


def checked_packages(trust: Iterable[str]) -> tuple[str, ...]:
    names = tuple(trust) if isinstance(trust, Iterable) and not isinstance(trust, str) else (None,)
    if not all(isinstance(name, str) and all(map(str.isidentifier, name.split("."))) for name in names):
        raise UsageError(f'trust= takes a list of packages as they are imported, such as ["starsim"], not {trust!r}')
    return tuple(map(str, names))
