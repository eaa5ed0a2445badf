"""Paths into a state: how one is followed in Python values, shown, and found for a given object."""

import reprlib
from collections import deque
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from types import SimpleNamespace
from typing import Any, TypeAlias

import numpy as np

from pagestore.errors import NotFoundError, UsageError
from pagestore.state.classes import attributes_of
from pagestore.state.registry import RefusedError, converter_for, instance_kind

Path: TypeAlias = tuple[Any, ...]


def as_path(path: object) -> Path:
    """A tuple or list of keys; anything else is a single key."""
    return tuple(path) if isinstance(path, tuple | list) else (path,)


def show_path(path: Sequence[Any], root: str = "state") -> str:
    return root + "".join(f"[{reprlib.repr(key)}]" for key in path)


def no_such_path(path: Path) -> NotFoundError:
    return NotFoundError(f"there is no {show_path(path)}")


def has_attributes(value: object) -> bool:
    """Whether a key means an attribute of this value rather than an item."""
    return type(value) is SimpleNamespace or instance_kind(type(value)) == "dataclass"


def follow(value: Any, path: Path, start: int = 0) -> Any:
    """The part of `value` at `path[start:]`. It never adds a key to a defaultdict."""
    for depth in range(start, len(path)):
        key = path[depth]
        try:
            if has_attributes(value):
                value = attributes_of([value])[0][key]
            elif isinstance(key, str) and instance_kind(type(value)) == "namedtuple":
                value = value[value._fields.index(key)]
            elif isinstance(value, Mapping) and key not in value:
                raise KeyError(key)
            else:
                value = value[key]
        except (LookupError, TypeError, ValueError):
            raise no_such_path(path[: depth + 1]) from None
    return value


def assign(owner: Any, path: Path, value: Any) -> None:
    """Set the last key of `path` in `owner`, which is the value at the rest of it."""
    try:
        if has_attributes(owner):
            if path[-1] not in attributes_of([owner])[0] and type(owner) is not SimpleNamespace:
                raise KeyError(path[-1])
            setattr(owner, path[-1], value)
        else:
            owner[path[-1]] = value
    except LookupError:
        raise no_such_path(path) from None
    except (TypeError, ValueError, AttributeError, OverflowError) as error:
        raise UsageError(f"cannot set {show_path(path)}: {error}") from None


def remove(owner: Any, path: Path) -> None:
    follow(owner, path, len(path) - 1)
    try:
        del (vars(owner) if type(owner) is SimpleNamespace else owner)[path[-1]]
    except (TypeError, ValueError) as error:
        raise UsageError(f"cannot delete {show_path(path)}: {error}") from None


def find_paths(roots: list[Any], wanted: Sequence[object], name: str) -> list[str]:
    """Where each wanted object is. Slow, so it is only for error messages."""
    found: dict[int, str] = {}
    waiting = deque((root, name if len(roots) == 1 else f"{name} {index}") for index, root in enumerate(roots))
    visited = {}
    while waiting and len(found) < len(wanted):
        value, path = waiting.popleft()
        if any(value is target for target in wanted):
            found.setdefault(id(value), path)
        elif id(value) not in visited and not isinstance(value, str | bytes | int | float):
            visited[id(value)] = value
            waiting.extend((part, path + step) for step, part in _parts(value))
    return [found.get(id(target), f"a part of the {name}") for target in wanted]


def _parts(value: Any) -> Iterator[tuple[str, Any]]:
    if isinstance(value, dict):
        for key, item in value.items():
            yield " (in a key)", key
            yield show_path([key], ""), item
    elif isinstance(value, list | tuple | deque):
        yield from ((f"[{index}]", item) for index, item in enumerate(value))
    elif isinstance(value, set | frozenset):
        yield from ((" (in a member)", item) for item in value)
    elif has_attributes(value):
        yield from ((f".{name}", item) for name, item in attributes_of([value])[0].items())
    elif (not isinstance(value, np.ndarray) or value.dtype.hasobject) and (converter := converter_for(type(value))):
        with suppress(RefusedError):
            yield f" (in its {type(value).__name__})", converter.to_state(value)
