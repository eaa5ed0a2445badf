"""How a converter lets a path go into one of its values without reading all of it.

A handler's `part(state, key)` gets the value's state as a `StatePiece`, and says what `value[key]` is. It returns:

- a `Partial`, for a value that a converter builds from pieces;
- a piece of the state itself; or
- `NotImplemented`, to have the whole value loaded and indexed.

It raises `LookupError` if there is no such key.
"""

from typing import Any, NamedTuple, Protocol

import numpy as np


class StatePiece(Protocol):
    """A state, or a piece of one, that has not been read."""

    def __getitem__(self, key: Any) -> "StatePiece":
        """The piece at one step of a path. An array takes NumPy's indexing, and stays unread."""

    def __len__(self) -> int:
        """The number of items of a collection, or of rows of an array."""

    def keys(self) -> list[Any] | None:
        """None unless it is a dict."""

    @property
    def shape(self) -> tuple[int, ...] | None:
        """None unless it is a NumPy array without objects."""

    @property
    def dtype(self) -> np.dtype[Any] | None:
        """None unless it is a NumPy array without objects."""

    def load(self) -> Any:
        """The live value. One cell of an array is a NumPy scalar."""


class Partial(NamedTuple):
    """What the converter of this name builds from a state, whose tuples, lists and dicts may hold pieces."""

    converter: str
    state: Any
