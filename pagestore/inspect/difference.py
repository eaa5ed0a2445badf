"""What a comparison of two states reports."""

from dataclasses import dataclass
from typing import Literal, TypeAlias

from pagestore.support.units import plural
from pagestore.values.paths import Path, show_path

Kind: TypeAlias = Literal["added", "removed", "changed", "type", "shape", "cells", "order", "sharing"]


@dataclass(frozen=True)
class Difference:
    """One place where two states differ. `str` gives it in one line.

    Attributes:
        path: Where it is, as `load(path=)` takes it.
        kind: "added" or "removed" for a key, item or member; "changed" for another value of the same type; "type" or
            "shape" if those differ; "cells" for an array's values; "order" for a dict's keys; and "sharing" if an
            object is held in several places in only one of the states.
        before: A short description of the old value, or None if there was none. For "cells", the first that differs.
        after: The same for the new value.
        cells: How many cells differ, in any bit. This and the rest are None unless the kind is "cells".
        total_cells: How many cells the array has.
        first_cell: The index of the first cell that differs, in the order that they are stored.
        max_change: The largest absolute change, leaving out cells that are NaN on either side. None if no cell has one.
    """

    path: Path
    kind: Kind
    before: str | None
    after: str | None
    cells: int | None = None
    total_cells: int | None = None
    first_cell: tuple[int, ...] | None = None
    max_change: float | None = None

    @property
    def text(self) -> str:
        """What differs, without the path."""
        change = f"{self.before} -> {self.after}"
        match self.kind:
            case "added" | "removed":
                return f"{self.kind} {self.after or self.before}"
            case "cells":
                amount = "" if self.max_change is None else f", by up to {self.max_change:.6g}"
                share = f"{self.cells:,} of {plural(self.total_cells or 0, 'cell')}"
                return f"{share} changed{amount}; first at {list(self.first_cell or ())}: {change}"
            case "changed":
                return change if self.before != self.after else f"changed inside {self.after}"
            case "order":
                return f"keys in another order: {self.before} came where {self.after} comes"
        return f"{self.kind} {change}"

    def __str__(self) -> str:
        return f"{show_path(self.path)}: {self.text}"
