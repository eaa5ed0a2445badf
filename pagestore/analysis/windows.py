"""Reads the same cells of one variable at many steps, into one array."""

from collections.abc import Sequence
from functools import cache
from typing import Any

import numpy as np

from pagestore.analysis.variables import ValueOutline, Variable, described, value_at
from pagestore.errors import NotFoundError, UnsupportedValueError
from pagestore.history.series import read_series
from pagestore.history.stored_checkpoint import StoredCheckpoint
from pagestore.trees.drafts import Array
from pagestore.trees.reading import require_room
from pagestore.values.dtypes import as_numbers
from pagestore.values.path_text import path_text
from pagestore.values.paths import show_path
from pagestore.values.read.finding import Found
from pagestore.values.read.root import StoredRoot


def read_window(checkpoints: Sequence[StoredCheckpoint], variable: Variable, key: tuple[Any, ...]) -> Array:
    """An array with a row for each checkpoint.

    For each axis, `key` has an index, a rising slice or a list of indexes.
    """
    indexes = [np.arange(length)[each] for length, each in zip(variable.shape, key, strict=True)]
    # Lists are picked from the slice that spans them. Every axis is kept until the end, which makes padding simple.
    spans = tuple(
        each if isinstance(each, slice) else slice(int(taken.min(initial=length)), int(taken.max(initial=-1)) + 1)
        for each, taken, length in zip(key, indexes, variable.shape, strict=True)
    )
    spans = tuple(slice(*span.indices(length)) for span, length in zip(spans, variable.shape, strict=True))
    spanned = tuple(len(range(span.start, span.stop, span.step)) for span in spans)
    require_room(len(checkpoints) * variable.dtype.itemsize * int(np.prod([taken.size for taken in indexes])))
    block = np.empty((len(checkpoints), *(taken.size for taken in indexes)), variable.dtype)

    holds = cache(variable.holds)

    def look(root: StoredRoot) -> Found | Array | ValueOutline:
        """An outline if there is nothing to read."""
        outline, take, _ = value_at(root, variable.path, variable.rows)
        has_cells = outline.dtype is not None and 0 not in outline.shape
        return take((*spans, ...)) if has_cells and holds(outline) else outline

    rows = read_series(checkpoints, [look])
    for at, wanted in enumerate(checkpoints):
        checkpoint, (value,) = next(rows, (None, [ValueOutline()]))
        if checkpoint is not wanted:
            raise NotFoundError(f"step {wanted.step} was pruned after this dataset was opened; open it again")
        row = _padded(value, variable, spanned, wanted.step)
        for axis, (each, taken, span) in enumerate(zip(key, indexes, spans, strict=True)):
            row = row.take(taken - span.start, axis) if np.ndim(each) else row
        block[at] = row
    return block.reshape(len(block), *(taken.size for taken in indexes if taken.ndim))


def _padded(value: Array | ValueOutline, variable: Variable, shape: tuple[int, ...], step: int) -> Array:
    """One step's cells in the variable's dtype, and filled up to `shape`. An outline stands for no cells."""
    if isinstance(value, ValueOutline):
        if not variable.holds(value):
            expected = described(ValueOutline(variable.dtype, variable.shape, False, variable.dimensions))
            raise UnsupportedValueError(
                f"{show_path(variable.path)} is {described(value)} at step {step}, and the dataset took it for "
                f"{expected} from a sample of the steps; open the run with paths=[{path_text(variable.path)!r}], "
                "which looks at every step"
            )
        return np.full(shape, variable.filler, variable.dtype) if 0 not in shape else np.empty(shape, variable.dtype)
    mask, value = np.ma.getmask(value), as_numbers(np.ma.getdata(value))
    cast = value.astype(variable.dtype, copy=False)
    may_change = value.dtype != cast.dtype and value.dtype.kind in "iuMm"
    if may_change and not _is_exact(value if mask is np.ma.nomask else value[~mask], cast.dtype):
        raise UnsupportedValueError(
            f"{show_path(variable.path)} has values at step {step} that {variable.dtype} cannot hold exactly, and "
            "other steps need that dtype; read it with run.series"
        )
    if mask is not np.ma.nomask:
        cast = np.where(mask, np.full((), variable.filler, variable.dtype), cast)
    if cast.shape == shape:
        return cast
    padded = np.full(shape, variable.filler, variable.dtype)
    padded[tuple(map(slice, cast.shape))] = cast
    return padded


def _is_exact(values: Array, dtype: np.dtype[Any]) -> bool:
    """Whether `dtype` keeps these values. Floats round large integers, and dates in a finer unit wrap around."""
    with np.errstate(invalid="ignore"):
        return np.array_equal(values.astype(dtype).real.astype(values.dtype), values, equal_nan=True)
