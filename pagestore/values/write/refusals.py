"""Finds the path of a value that a save has refused. It is slow, and serves only the error message."""

from collections import deque
from collections.abc import Iterator
from typing import Any

from pagestore.values import nodes
from pagestore.values.classifier import Classifier
from pagestore.values.handler import RefusedError
from pagestore.values.handlers import ARRAY, DICT
from pagestore.values.paths import contents_of, part_of, show_path
from pagestore.values.write.placeholders import Unread

_LONGEST_PATH = 2000  # characters


def paths_of_refused(roots: list[Any], classifier: Classifier, refusal: RefusedError, name: str) -> list[str]:
    """The path of each refused value. It may also add a hint about `omit=` to the refusal's reason."""
    wanted = {id(value) for value in refusal.values}
    found: dict[int, str] = {}
    waiting = deque((root, name if len(roots) == 1 else f"{name} {index}", None) for index, root in enumerate(roots))
    visited = {}
    while waiting and len(found) < len(wanted):
        value, path, owner = waiting.popleft()
        if id(value) in visited or type(value) in nodes.SCALAR_TYPES:
            continue
        visited[id(value)] = value
        if id(value) in wanted:
            found[id(value)] = path
            if owner and len(wanted) == 1 and refusal.can_be_omitted:
                refusal.reason += "; to leave it out, call pagestore.register({}, omit=[{!r}])".format(*owner)
        path = path if len(path) < _LONGEST_PATH else f"{path[: _LONGEST_PATH // 4]}...{path[-_LONGEST_PATH // 4 :]}"
        try:
            waiting.extend((part, path + step, inner or owner) for step, part, inner in _parts(value, classifier))
        except RefusedError:
            continue
    return [found.get(id(value), f"a part of the {name}") for value in refusal.values or [None]]


def _parts(value: Any, classifier: Classifier) -> Iterator[tuple[str, Any, Any]]:
    """Each part with its step in a path and, if it is an attribute, its owner's class and its name."""
    handler = classifier.of(value)
    if handler is DICT:
        for key, item in value.items():
            yield " (in a key)", key, None
            if type(item) not in nodes.SCALAR_TYPES:
                yield show_path([key], ""), item, None
    elif handler.kind == "container":
        is_set = isinstance(value, set | frozenset)
        yield from ((" (in a member)" if is_set else f"[{index}]", item, None) for index, item in enumerate(value))
    elif not (handler.leaf or handler is ARRAY or isinstance(value, Unread)):
        state = classifier.state(handler, value)
        for path in contents_of(handler.kind, handler.name):
            holder = part_of(state, path)
            if type(holder) is dict and handler.kind != "converted":
                for key, item in holder.items():
                    yield show_path([key], ""), item, (handler.cls.__qualname__, key) if type(key) is str else None
            if type(holder) in (dict, list, tuple, set):
                yield "", holder, None
        yield f" (in its {handler.cls.__name__})", state, None
