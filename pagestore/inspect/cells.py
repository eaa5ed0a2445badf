"""Compares two stored arrays cell by cell, reading only the pages that differ."""

from collections.abc import Iterator

import numpy as np

from pagestore.inspect.difference import Difference
from pagestore.trees.drafts import Array
from pagestore.values.paths import Path
from pagestore.values.read.spans import Cells


def changed_cells(path: Path, old: Cells, new: Cells) -> Iterator[Difference]:
    changed, first, largest = 0, None, None
    width = old.dtype.itemsize
    word = f"u{width}" if width in (1, 2, 4, 8) else f"V{width}"
    for start, stop in old.unlike(new):
        was, now = old.cells(start, stop), new.cells(start, stop)
        places = np.flatnonzero(was.view(word) != now.view(word))
        if len(places):
            changed += len(places)
            first = first or (start + int(places[0]), str(was[places[0]])[:60], str(now[places[0]])[:60])
            if (change := _largest_change(was[places], now[places])) is not None:
                largest = max(largest or 0.0, change)
    if first:
        index = np.unravel_index(first[0], old.shape, "F" if old.fortran else "C")
        yield Difference(path, "cells", first[1], first[2], changed, old.size, tuple(map(int, index)), largest)


def _largest_change(was: Array, now: Array) -> float | None:
    if was.dtype.kind in "iu":  # Unsigned arithmetic gives the exact distance, even between the extremes.
        return float((np.maximum(was, now).astype(np.uint64) - np.minimum(was, now).astype(np.uint64)).max())
    if was.dtype.kind not in "fc":
        return None
    with np.errstate(all="ignore"):
        largest = float(np.fmax.reduce(np.abs(now.astype(np.result_type(now, np.float64)) - was)))
    return None if np.isnan(largest) else largest
