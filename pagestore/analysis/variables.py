"""Works out, for each array or number of a run, the one dtype and shape that hold it at every step."""

import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache, partial
from itertools import repeat
from typing import Any, NamedTuple

import numpy as np

from pagestore.analysis.numeric_parts import as_stored_array, data_under_mask, dimensions_of, numeric_paths
from pagestore.analysis.plain import as_array
from pagestore.errors import NotFoundError, UnsupportedValueError
from pagestore.history.series import read_series, unless_absent
from pagestore.history.stored_checkpoint import StoredCheckpoint
from pagestore.trees.drafts import Array
from pagestore.values.dtypes import as_numbers
from pagestore.values.handler import hashes_by_identity
from pagestore.values.paths import Path, no_such_path, show_path
from pagestore.values.read.finding import Found, find
from pagestore.values.read.grids import Grid
from pagestore.values.read.lazy_tree import resolve
from pagestore.values.read.root import StoredRoot
from pagestore.values.read.source import decoding

_SAMPLED_STEPS = 64
_SEARCHED_STEPS = 8
_FAMILIES = "biufc", "M", "m", "U", "S"  # Dtypes of different families have none in common that keeps their values.


class ValueOutline(NamedTuple):
    """A value's dtype and shape at one step. The dtype is None where there is no value."""

    dtype: np.dtype[Any] | None = None
    shape: tuple[int, ...] = ()
    is_masked: bool = False
    dimensions: tuple[Any, ...] = ()  # their names, if it has any


class Value(NamedTuple):
    """The value at a path in one state. `take` gives, or finds, its cells at a slice for each axis."""

    outline: ValueOutline
    take: Callable[[tuple[Any, ...]], Found | Array] = np.empty
    keys: Sequence[Any] = ()  # of its rows, if it was taken across a dict


@dataclass(frozen=True, eq=False)
class Variable:
    """The value at a path over a run. Where it is smaller than `shape`, masked or absent, the rest is `filler`."""

    path: Path
    dtype: np.dtype[Any]
    shape: tuple[int, ...]
    is_padded: bool
    dimensions: tuple[Any, ...]
    rows: dict[Any, int]  # if it is taken across a dict, the row of each key that the dict ever has

    @property
    def filler(self) -> Any:
        """None if its dtype has no value that can stand for nothing."""
        return {"f": np.nan, "c": np.nan, "M": "NaT", "m": "NaT", "U": "", "S": b""}.get(self.dtype.kind)

    def holds(self, outline: ValueOutline) -> bool:
        """Whether a value of this outline can be given in its dtype and shape."""
        if outline.dtype is None or (outline.shape != self.shape and 0 in outline.shape):
            return self.filler is not None
        if len(outline.shape) != len(self.shape) or any(np.greater(outline.shape, self.shape)):
            return False
        if outline.dimensions != self.dimensions:
            return False
        is_like = any({outline.dtype.kind, self.dtype.kind} <= set(family) for family in _FAMILIES)
        fits = (outline.shape == self.shape and not outline.is_masked) or self.filler is not None
        # Whether floats hold integers exactly is checked as those are read.
        is_integer_as_float = outline.dtype.kind in "iu" and self.dtype.kind in "fc"
        return fits and is_like and (is_integer_as_float or np.can_cast(outline.dtype, self.dtype))


class _Seen(NamedTuple):
    """What a path has had over some checkpoints."""

    steps: dict[ValueOutline, int]  # the first with each outline
    rows: dict[Any, int]


def all_variables(checkpoints: Sequence[StoredCheckpoint]) -> list[Variable]:
    """A variable for each array and number that a few evenly spaced checkpoints have.

    Its dtype and shape come from a larger sample. Only if they change within that is every checkpoint looked at.
    """
    found = read_series(_spread(checkpoints, _SEARCHED_STEPS), [numeric_paths])
    paths = list(dict.fromkeys(path for _, (paths,) in reversed(list(found)) for path in paths))
    outlines = _outlines(sample := _spread(checkpoints, _SAMPLED_STEPS), paths)
    if len(sample) < len(checkpoints) and (changing := [at for at, seen in enumerate(outlines) if len(seen.steps) > 1]):
        for at, seen in zip(changing, _outlines(checkpoints, [paths[at] for at in changing]), strict=True):
            outlines[at] = seen
    variables = []
    for path, seen in zip(paths, outlines, strict=True):
        try:
            variables.append(_variable(path, seen))
        except UnsupportedValueError as error:
            warnings.warn(f"{error}, so it is left out of the dataset", stacklevel=2)
    return variables


def named_variables(checkpoints: Sequence[StoredCheckpoint], paths: Sequence[Path]) -> list[Variable]:
    """A variable for each of these paths, whose dtype and shape are looked up in every checkpoint."""
    return list(map(_variable, paths, _outlines(checkpoints, paths)))


def value_at(root: StoredRoot, path: Path, rows: dict[Any, int] | None = None) -> Value:
    """The value at a path, which is loaded only if it is not stored as an array. `rows` is as in `Variable`.

    A value of None counts as absent.
    """
    live = None
    with unless_absent():
        found = root.find(path)
        with decoding():
            node = resolve(found.node) if found.is_whole else None
            dimensions, data = dimensions_of(node), data_under_mask(node)
        if array := as_stored_array(found).array:
            return Value(_outline(array.cells, dimensions), lambda key: Found(array.index_by(key), (), 0))
        if data:
            return Value(_outline(data.cells)._replace(is_masked=True), lambda key: find(found.node, (key,)))
        live = found.load()
    if live is None or live is np.ma.masked:
        return Value(ValueOutline())
    is_by_key = type(live) is dict and found.is_selection
    keys = list(live) if is_by_key else []
    if any(key is not None and (hashes_by_identity(type(key)) or key != key) for key in keys):
        raise UnsupportedValueError(f"{show_path(path)} has keys that cannot be matched from one step to the next")
    loaded = as_array(list(live.values()) if is_by_key else live)
    if rows and keys and len(loaded.shape):
        by_key = np.ma.MaskedArray(np.zeros((len(rows), *loaded.shape[1:]), loaded.dtype), True)
        by_key[list(map(rows.__getitem__, keys))] = loaded
        loaded = by_key if np.ma.is_masked(by_key) else by_key.data
    return Value(_outline(loaded, dimensions), loaded.__getitem__, keys)


def _outline(cells: Grid | Array, dimensions: tuple[Any, ...] = ()) -> ValueOutline:
    return ValueOutline(_dtype_for(cells.dtype), cells.shape, np.ma.isMaskedArray(cells), dimensions)


@cache
def _dtype_for(stored: np.dtype[Any]) -> np.dtype[Any]:
    dtype: np.dtype[Any] = as_numbers(np.empty(0, stored)).dtype
    return dtype if dtype.isnative else dtype.newbyteorder("=")


def _spread(checkpoints: Sequence[StoredCheckpoint], count: int) -> list[StoredCheckpoint]:
    """The first, the second, the last, and some evenly between. The first is often unlike all others."""
    places = np.linspace(0, len(checkpoints) - 1, count - 1).round().astype(int).tolist()
    return [checkpoints[at] for at in sorted({*places, min(1, len(checkpoints) - 1)})]


def _outlines(checkpoints: Sequence[StoredCheckpoint], paths: Sequence[Path]) -> list[_Seen]:
    def look(path: Path, seen: _Seen, root: StoredRoot) -> ValueOutline:
        value = value_at(root, path)
        for key in value.keys:
            seen.rows.setdefault(key, len(seen.rows))
        return value.outline

    found = [_Seen({}, {}) for _ in paths]
    for checkpoint, row in read_series(checkpoints, list(map(partial, repeat(look), paths, found))):
        for seen, outline in zip(found, row, strict=True):
            seen.steps.setdefault(outline, checkpoint.step)
    return found


def _variable(path: Path, seen: _Seen) -> Variable:
    """The variable that holds all that was seen at a path. Raises if those values make no one array."""
    present = {outline: step for outline, step in seen.steps.items() if outline.dtype is not None}
    if not present:
        raise NotFoundError(f"{no_such_path(path)} in any of these checkpoints")
    # An empty list has no dtype of its own, nor the axes that its items will add.
    telling = {outline: step for outline, step in present.items() if 0 not in outline.shape} or present
    dtypes = [outline.dtype for outline in telling if outline.dtype is not None]
    is_one_family = any(all(dtype.kind in family for dtype in dtypes) for family in _FAMILIES)
    if not is_one_family or len({(len(outline.shape), outline.dimensions) for outline in telling}) > 1:
        raise UnsupportedValueError(f"{show_path(path)} makes no array over the run: it is {_listed(telling)}")
    shape = tuple(map(max, zip(*(outline.shape for outline in telling), strict=True)))
    shape = (len(seen.rows), *shape[1:]) if seen.rows else shape
    is_padded = any(outline.dtype is None or outline.is_masked or outline.shape != shape for outline in seen.steps)
    dtype = np.result_type(*dtypes)
    dtype = np.dtype(float) if is_padded and dtype.kind in "biu" else dtype
    return Variable(path, dtype, shape, is_padded, next(iter(telling)).dimensions, seen.rows)


def _listed(outlines: dict[ValueOutline, int]) -> str:
    """Describes the first few outlines that differ in more than their size."""
    kinds: dict[Any, str] = {}
    for outline, step in outlines.items():
        kinds.setdefault(
            (outline.dtype, len(outline.shape), outline.dimensions), f"{described(outline)} at step {step}"
        )
    return ", and ".join(list(kinds.values())[:3])


def described(outline: ValueOutline) -> str:
    if outline.dtype is None or outline.dtype.hasobject:
        return "absent" if outline.dtype is None else "not numbers"
    return f"{outline.dtype} of the shape {outline.shape}" + f" along {outline.dimensions}" * bool(outline.dimensions)
