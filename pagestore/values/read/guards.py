"""Checks around the calls of a handler's functions in a load, whose stored input may be damaged or forged."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import numpy as np

from pagestore.errors import FormatError, PagestoreError, UnsupportedValueError
from pagestore.values import stand_ins
from pagestore.values.bulk import types_in
from pagestore.values.handler import HOOKED_KINDS, Handler, itself
from pagestore.values.handlers import USER
from pagestore.values.read.tasks import Task

if TYPE_CHECKING:
    pass

_PLAIN_STATES = {tuple, dict, set, np.ndarray, Task}
_ANY_STATE = "numpy.Generator", "numpy.StringDType", "python.mappingproxy"  # They only hold on to it.


def require_plain(handler: Handler, states: list[Any], has_foreign_parts: bool) -> None:
    """Refuse a state that has an object where one of our own converters expects plain data.

    Converters index and unpack their states, which would run the code of an object that a forged store had put there.
    """
    if (
        handler.is_attributes
        or handler.name.startswith(USER)
        or handler.name in _ANY_STATE
        or handler.from_state is itself
    ):
        return
    plain = not has_foreign_parts or (not handler.leaf and types_in(states) <= _PLAIN_STATES)
    if not plain and not issubclass(handler.cls, stand_ins.StandIn):
        raise FormatError(f"a stored {handler.name} has an object where plain data belongs")


def guarded(handler: Handler, call: Callable[..., Any], *arguments: Any) -> Any:
    """Call one of a handler's functions.

    A failure is a `FormatError`, unless users' code or a missing library caused it.
    """
    try:
        return call(*arguments)
    except (MemoryError, PagestoreError):
        raise
    except Exception as error:
        # One of our own converters fails only on nonsense, unless this machine lacks a library or a time zone.
        is_missing = isinstance(error, ImportError) or type(error).__name__ in (
            "ZoneInfoNotFoundError",
            "UnknownTimeZoneError",
        )
        is_ours = handler.kind not in HOOKED_KINDS and not handler.name.startswith(USER)
        fault = FormatError if is_ours and not is_missing else UnsupportedValueError
        raise fault(f"a stored {handler.name.removeprefix(USER)} cannot be rebuilt: {error!r}") from error
