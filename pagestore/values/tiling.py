"""Checks that rectangular tiles make up one array."""

import math
from collections import Counter
from collections.abc import Sequence
from typing import TypeAlias

Box: TypeAlias = tuple[Sequence[int], Sequence[int]]
"""The index of a tile's first cell in the whole array, and the tile's shape."""


def flaw_in(shape: Sequence[int], boxes: Sequence[Box]) -> str | None:
    """Why the boxes do not cover each cell of the array exactly once, as the end of a sentence about them."""
    for start, size in boxes:
        if not len(start) == len(size) == len(shape):
            return f"do not all have the array's {len(shape)} axes"
        if any(at < 0 or length < 0 or at + length > end for at, length, end in zip(start, size, shape, strict=True)):
            return f"include one of shape {tuple(size)} at {tuple(start)}, which is not inside {tuple(shape)}"
    weighted = Counter((tuple(start), tuple(size)) for start, size in boxes if math.prod(size))
    if math.prod(shape):
        weighted[(0,) * len(shape), tuple(shape)] -= 1
    if (found := _first_uneven(weighted)) is None:
        return None
    cell, excess = found
    return f"overlap at the cell {cell}" if excess > 0 else f"leave out the cell {cell}"


def _first_uneven(
    boxes: Counter[tuple[tuple[int, ...], tuple[int, ...]]],
) -> tuple[tuple[int, ...], int] | None:
    """The first cell at which the weights of the boxes over it do not add up to zero, and their sum there.

    Along the first axis that sum changes only at the boxes' faces, so it is zero everywhere if at each position the
    faces that begin and end there cancel out. This takes time for each box, and not for each pair or each cell.
    """
    faces: dict[int, Counter[tuple[tuple[int, ...], tuple[int, ...]]]] = {}
    for (start, size), weight in boxes.items():
        if weight and not start:
            return (), weight
        if weight:
            faces.setdefault(start[0], Counter())[start[1:], size[1:]] += weight
            faces.setdefault(start[0] + size[0], Counter())[start[1:], size[1:]] -= weight
    for position in sorted(faces)[:-1]:  # If all the others cancel out, so does the last.
        if found := _first_uneven(faces[position]):
            return (position, *found[0]), found[1]
    return None
