"""A run's parameters, which it must be resumed with."""

import reprlib
from collections.abc import Iterator
from typing import Any

from pagestore.errors import EnvironmentMismatchError
from pagestore.history.view import View
from pagestore.trees.drafts import PageDraft
from pagestore.values.copies import private_copy
from pagestore.values.paths import Path, show_path
from pagestore.values.read.root import StoredRoot
from pagestore.values.trust import Trust
from pagestore.values.write.capture import capture

_ABSENT = object()


def read_params(view: View) -> Any:
    root = view.timeline.params
    return view.read(lambda at: StoredRoot(at.reader, root, Trust(at.trust)).load()) if root else None


def capture_params(view: View, params: Any) -> PageDraft | None:
    """A draft of the parameters as they are now, whatever the caller does to them before it is stored."""
    return None if params is None else capture([private_copy(params, trust=Trust(view.trust), name="params")]).draft


def require_params(view: View, params: Any) -> None:
    if differences := list(_differences(read_params(view), params, ())):
        raise EnvironmentMismatchError(
            f"run {view.name!r} was started with other parameters: {'; '.join(differences[:10])}. "
            "Use another name, or run.fork(name, params=...) to go on with these"
        )


def _differences(was: Any, now: Any, path: Path) -> Iterator[str]:
    """The order of a dict's keys is no difference here."""
    from pagestore.format1.comparing import are_alike

    if type(was) is dict and type(now) is dict:
        for key in was | now:
            yield from _differences(was.get(key, _ABSENT), now.get(key, _ABSENT), (*path, key))
    elif was is _ABSENT or now is _ABSENT or not are_alike(was, now):
        yield f"{show_path(path, 'params')} was {_shown(was)} and is {_shown(now)}"


def _shown(value: Any) -> str:
    return "absent" if value is _ABSENT else reprlib.repr(value)
