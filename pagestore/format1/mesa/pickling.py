"""Reads the pickle of whatever was not in a column. It names rows and arrays by number."""

import io
import pickle
import weakref
from collections.abc import Callable
from typing import Any

from pagestore.engines.mesa.internals import new_cell_class
from pagestore.format1.mesa.layout import Absent, Kept


class ModelUnpickler(pickle.Unpickler):
    def __init__(self, stream: bytes, occupant_count: int, row: Callable[[type, int], Any], arrays: list[Any]) -> None:
        empty_lists = pickle.MARK + (pickle.EMPTY_LIST + pickle.MEMOIZE) * occupant_count + pickle.LIST + pickle.STOP
        super().__init__(io.BytesIO(empty_lists + stream))
        self.weakly_held: list[Any] = []
        self._row, self._arrays = row, arrays
        self.occupants: list[list[Any]] = self.load()

    def find_class(self, module: str, name: str) -> Any:
        if not module.startswith("pagestore.engines.mesa."):
            return super().find_class(module, name)
        return {
            "Placeholder.row": self._row,
            "Placeholder.array": self._arrays.__getitem__,
            "Placeholder.weak": self._weak,
            "Absent": Absent,
            "_Kept": Kept,
            "_new_cell_class": lambda bases, namespace: new_cell_class(bases[0], "__slots__" in namespace),
        }[name]

    def _weak(self, method: bool, target: Any) -> Any:
        if target is None:
            return weakref.ref(set())  # dead at once, as the saved one was
        self.weakly_held += [target.__self__, target.__func__] if method else [target]
        return weakref.WeakMethod(target) if method else weakref.ref(target)
