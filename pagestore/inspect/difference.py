"""What a comparison of two states reports."""

from dataclasses import dataclass
from typing import Literal, TypeAlias

from pagestore.support.units import plural
from pagestore.values.paths import Path, show_path

Kind: TypeAlias = Literal["added", "removed", "changed", "type", "shape", "cells", "order", "sharing"]


@dataclass(frozen=True)
class Difference:
    """One place where two states differ. `before` and `after` are short descriptions, and None where there is none.

    For "cells", they are the values of the first cell that differs.
    """

    path: Path
    kind: Kind
    before: str | None
    after: str | None
    cells: int | None = None  # how many differ, in any bit
    total_cells: int | None = None
    first_cell: tuple[int, ...] | None = None
    max_change: float | None = None  # the largest absolute one, leaving out cells that are NaN on either side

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
