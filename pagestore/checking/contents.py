"""What a live state really holds, read past its classes' own hooks, which may leave things out of a save."""

import re
from collections import deque
from dataclasses import dataclass, field
from enum import Enum
from types import ModuleType
from typing import Any, Self

import numpy as np
from blake3 import blake3

from pagestore.surroundings import generators
from pagestore.values import hooks
from pagestore.values.handlers import FAMILIES, is_registered
from pagestore.values.instances import Attributes
from pagestore.values.nodes import SCALAR_TYPES
from pagestore.values.paths import Path

_MOST_VALUES = 300_000
_DEEPEST = 64  # Each value has its whole path, so a long chain of objects would take quadratic time and memory.
# Packages whose objects are not opened. Those in `FAMILIES` have converters, and are compared as they are saved.
_NOT_STATE = {*FAMILIES, "logging", "threading", "concurrent", "asyncio"}
_CACHE = re.compile(r"cache|memo(?!r)", re.IGNORECASE)


@dataclass
class LiveContents:
    """A flat description of a live state, by path, that can be sent to another process and compared there."""

    values: dict[Path, str] = field(default_factory=dict)  # each number, text, array and length, as short text
    hooked: dict[Path, str] = field(default_factory=dict)  # the class of each object that saves itself its own way
    sets: list[Path] = field(default_factory=list)  # the sets of several items, whose order may matter

    @classmethod
    def of(cls, state: Any) -> Self:
        """Walk the state level by level. Whatever lies beyond the limits is still compared in its saved form."""
        found, seen = cls(), set()
        waiting: deque[tuple[Path, Any]] = deque([((), state)])
        while waiting and len(found.values) < _MOST_VALUES:
            path, value = waiting.popleft()
            if (text := _as_text(value)) is not None:
                found.values[path] = text
            elif id(value) not in seen and len(path) < _DEEPEST:
                seen.add(id(value))
                waiting += (((*path, key), part) for key, part in found._parts(path, value))
        return found

    def hook_above(self, path: Path) -> str | None:
        """The class of the nearest object on this path that saves itself in its own way, if there is one."""
        return next((self.hooked[path[:n]] for n in range(len(path), -1, -1) if path[:n] in self.hooked), None)

    def _parts(self, path: Path, value: Any) -> list[tuple[Any, Any]]:
        cls = type(value)
        if isinstance(value, dict | list | tuple | deque | set | frozenset):
            self.values[path] = f"{cls.__name__} of {len(value)}"
            if isinstance(value, set | frozenset):
                self.sets += [path] * (len(value) > 1)
                return []
            items = value.items() if isinstance(value, dict) else enumerate(value)
            return [(key, part) for key, part in items if type(key) in SCALAR_TYPES]
        is_code = isinstance(value, type | ModuleType) or (callable(value) and hasattr(value, "__name__"))
        if is_code or cls.__module__.partition(".")[0] in _NOT_STATE:
            return []
        if hooks.has_hooks(cls, object) or is_registered(cls):
            self.hooked[path] = f"{cls.__module__}.{cls.__qualname__}"
        return [(name, part) for name, part in Attributes(cls).of(value).items() if not _CACHE.search(str(name))]


def _as_text(value: Any) -> str | None:
    if type(value) in SCALAR_TYPES or isinstance(value, np.generic | Enum):
        text = repr(value)
        return text if len(text) <= 60 else f"{text[:40]}... #{blake3(text.encode(errors='replace')).hexdigest(4)}"
    if isinstance(value, np.ndarray) and value.dtype.kind in "biufc":
        return f"array {value.shape} #{blake3(value.tobytes()).hexdigest(4)}"
    if generators.is_generator(value):
        return f"generator at #{generators.checksum(generators.read(value)):08x}"
    return None
