"""Paths into a state: how one is followed in Python values, shown, and found for a given object."""

import reprlib
from collections import deque
from collections.abc import Iterator, Mapping, Sequence
from types import SimpleNamespace
from typing import Any, TypeAlias

import numpy as np

from pagestore.errors import NotFoundError, UsageError
from pagestore.values.classes import attributes_of
from pagestore.values.nodes import MAX_DEPTH, SCALAR_TYPES
from pagestore.values.registry import RefusedError, converter_for, instance_kind

Path: TypeAlias = tuple[Any, ...]

_MAX_WALK_DEPTH = 4 * MAX_DEPTH
_KEYS = reprlib.Repr()
_KEYS.maxstring = _KEYS.maxother = _KEYS.maxlong = 200


def as_path(path: object) -> Path:
    """A tuple or list of keys; anything else is a single key."""
    return tuple(path) if isinstance(path, tuple | list) else (path,)


def show_path(path: Sequence[Any], root: str = "state") -> str:
    return root + "".join(f"[{_KEYS.repr(key)}]" for key in path)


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
        except (LookupError, TypeError, ValueError, NotImplementedError):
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
    except (TypeError, ValueError, AttributeError, OverflowError, NotImplementedError) as error:
        raise UsageError(f"cannot set {show_path(path)}: {error}") from None


def remove(owner: Any, path: Path) -> None:
    follow(owner, path, len(path) - 1)
    try:
        del (vars(owner) if type(owner) is SimpleNamespace else owner)[path[-1]]
    except (TypeError, ValueError, AttributeError) as error:
        raise UsageError(f"cannot delete {show_path(path)}: {error}") from None


def find_paths(roots: list[Any], refusal: RefusedError, name: str) -> list[str]:
    """Where each refused object is. Slow, so it is only for error messages."""
    states = {id(value): state for converted in refusal.within for value, state in converted}
    wanted = {id(value) for value in refusal.values}
    found: dict[int, str] = {}
    for value, path, fault in walk(roots, name, states):
        if id(value) in wanted:
            found.setdefault(id(value), path)
        elif fault is not None and fault.reason == refusal.reason and len(wanted) <= 1:
            return [path]
        if wanted and len(found) == len(wanted):
            break
    return [found.get(id(value), f"a part of the {name}") for value in refusal.values or [None]]


def walk(roots: list[Any], name: str, states: Mapping[int, Any]) -> Iterator[tuple[Any, str, RefusedError | None]]:
    """Each object that has a path, nearest first, with its converter's refusal if any. `states` are known already."""
    waiting = deque((root, name if len(roots) == 1 else f"{name} {index}", 0) for index, root in enumerate(roots))
    visited = {}
    while waiting:
        value, path, depth = waiting.popleft()
        if id(value) in visited or type(value) in SCALAR_TYPES:
            continue
        visited[id(value)] = value
        try:
            parts = list(_parts(value, states)) if depth < _MAX_WALK_DEPTH else []
        except RefusedError as refusal:
            yield value, path, refusal
        else:
            yield value, path, None
            waiting.extend((part, path + step, depth + 1) for step, part in parts)


def _parts(value: Any, states: Mapping[int, Any]) -> Iterator[tuple[str, Any]]:
    cls = type(value)
    converter = None if cls is np.ndarray and not value.dtype.hasobject else converter_for(cls)
    if converter and converter.contents is None:
        yield f" (in its {cls.__name__})", states[id(value)] if id(value) in states else converter.to_state(value)
    elif has_attributes(value):
        yield from ((f".{name}", item) for name, item in attributes_of([value])[0].items())
    elif isinstance(value, dict):
        for key, item in value.items():
            yield " (in a key)", key
            if type(item) not in SCALAR_TYPES:
                yield show_path([key], ""), item
    elif isinstance(value, list | tuple | deque):
        yield from ((f"[{index}]", item) for index, item in enumerate(value))
    elif isinstance(value, set | frozenset):
        yield from ((" (in a member)", item) for item in value)
