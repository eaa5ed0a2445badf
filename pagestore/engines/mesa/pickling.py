"""The pickle of whatever is not in a column. It names rows and arrays by number, so it stays small and shallow."""

import io
import pickle
import sys
import weakref
from collections.abc import Callable
from functools import reduce
from types import FunctionType
from typing import Any

import cloudpickle
import numpy as np

from pagestore.engines.mesa.columns import Rows
from pagestore.engines.mesa.internals import reduce_cell_class
from pagestore.engines.mesa.plain import is_plain_array


class Placeholder:
    """Names that the stream calls. The unpickler answers them with the methods of the load that is under way."""

    class row: ...

    class array: ...

    class weak: ...


class ModelPickler(cloudpickle.Pickler):  # type: ignore[misc]
    def __init__(self, stream: io.BytesIO, rows: Rows, arrays: list[Any], occupants: list[list[Any]]) -> None:
        super().__init__(stream, 5)
        self._rows, self._arrays = rows, arrays
        # No hook sees a plain list, but one that is in the memo is written as its place there.
        self.memo = dict(zip(map(id, occupants), enumerate(occupants), strict=True))

    def reducer_override(self, value: Any) -> Any:
        cls = type(value)
        if self._rows.is_row_class(cls):
            if id(value) not in self._rows.numbers:
                self._rows.adopt([value])
            return Placeholder.row, (cls, self._rows.numbers[id(value)])
        if cls is np.ndarray and is_plain_array(value):
            self._arrays.append(value)
            return Placeholder.array, (len(self._arrays) - 1,)
        if cls is weakref.ref or cls is weakref.WeakMethod:
            return Placeholder.weak, (cls is weakref.WeakMethod, value())
        if cls is weakref.WeakKeyDictionary or cls is weakref.WeakValueDictionary:
            return cls, (), None, None, iter(list(value.items()))
        if cls is FunctionType or issubclass(cls, type):
            if _is_in_script(value):
                return NotImplemented
            if cls is not FunctionType and (reduced := reduce_cell_class(value)):
                return reduced
            return super().reducer_override(value)
        return NotImplemented


def _is_in_script(value: Any) -> bool:
    """cloudpickle would copy these, and the resumed script's `isinstance(agent, Wolf)` would then be false."""
    if value.__module__ != "__main__":
        return False
    found: Any = sys.modules["__main__"]
    return reduce(lambda owner, name: getattr(owner, name, None), value.__qualname__.split("."), found) is value


class ModelUnpickler(pickle.Unpickler):
    def __init__(self, stream: bytes, occupant_count: int, row: Callable[[type, int], Any], arrays: list[Any]) -> None:
        empty_lists = pickle.MARK + (pickle.EMPTY_LIST + pickle.MEMOIZE) * occupant_count + pickle.LIST + pickle.STOP
        super().__init__(io.BytesIO(empty_lists + stream))
        self.weakly_held: list[Any] = []
        self._row, self._arrays = row, arrays
        self.occupants: list[list[Any]] = self.load()

    def find_class(self, module: str, name: str) -> Any:
        found = super().find_class(module, name)
        if module != __name__:
            return found
        answers = {
            Placeholder.row: self._row,
            Placeholder.array: self._arrays.__getitem__,
            Placeholder.weak: self._weak,
        }
        return answers[found]

    def _weak(self, method: bool, target: Any) -> Any:
        if target is None:
            return weakref.ref(set())  # dead at once, as the saved one was
        self.weakly_held += [target.__self__, target.__func__] if method else [target]
        return weakref.WeakMethod(target) if method else weakref.ref(target)
