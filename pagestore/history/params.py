"""A run's parameters, which it must be resumed with."""

import reprlib
from collections.abc import Iterator
from typing import Any

from pagestore.errors import EnvironmentMismatchError
from pagestore.history.view import View
from pagestore.state.decoder import load_values
from pagestore.state.paths import Path, show_path
from pagestore.state.snapshot import state_hash

_ABSENT = object()


def read_params(view: View) -> Any:
    root = view.timeline.params
    return view.read(lambda at: load_values(at.reader, root)[0]) if root else None


def require_params(view: View, params: Any) -> None:
    if differences := list(_differences(read_params(view), params, ())):
        raise EnvironmentMismatchError(
            f"run {view.name!r} was started with other parameters: {'; '.join(differences[:10])}. "
            "Use another name, or run.fork(name, params=...) to go on with these"
        )


def _differences(was: Any, now: Any, path: Path) -> Iterator[str]:
    """The order of a dict's keys is no difference here."""
    if type(was) is dict and type(now) is dict:
        for key in was | now:
            yield from _differences(was.get(key, _ABSENT), now.get(key, _ABSENT), (*path, key))
    elif was is _ABSENT or now is _ABSENT or state_hash(was) != state_hash(now):
        yield f"{show_path(path, 'params')} was {_shown(was)} and is {_shown(now)}"


def _shown(value: Any) -> str:
    return "absent" if value is _ABSENT else reprlib.repr(value)
