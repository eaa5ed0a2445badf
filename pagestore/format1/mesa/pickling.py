"""Reads the pickle of whatever was not in a column. It names rows and arrays by number."""

import io
import pickle
import weakref
from collections.abc import Callable
from typing import Any

from pagestore.format1.mesa.layout import Absent, KeptWhole


class ModelUnpickler(pickle.Unpickler):
    """Maps the names that the old pickles use, of modules that are gone, to what does their work today."""

    def __init__(
        self,
        stream: bytes,
        occupant_count: int,
        row: Callable[[type, int], Any],
        arrays: list[Any],
        new_cell_class: Callable[..., type],
    ) -> None:
        empty_lists = pickle.MARK + (pickle.EMPTY_LIST + pickle.MEMOIZE) * occupant_count + pickle.LIST + pickle.STOP
        super().__init__(io.BytesIO(empty_lists + stream))
        self.weakly_held: list[Any] = []
        self._row, self._arrays, self._new_cell_class = row, arrays, new_cell_class
        self.occupants: list[list[Any]] = self.load()

    def find_class(self, module: str, name: str) -> Any:
        if not module.startswith("pagestore.engines.mesa."):
            return super().find_class(module, name)
        return {
            "Placeholder.row": self._row,
            "Placeholder.array": self._arrays.__getitem__,
            "Placeholder.weak": self._weak,
            "Absent": Absent,
            "_Kept": KeptWhole,
            "_new_cell_class": lambda bases, namespace: self._new_cell_class(bases[0], "__slots__" in namespace),
        }[name]

    def _weak(self, method: bool, target: Any) -> Any:
        if target is None:
            return weakref.ref(set())  # dead at once, as the saved one was
        self.weakly_held += [target.__self__, target.__func__] if method else [target]
        return weakref.WeakMethod(target) if method else weakref.ref(target)
