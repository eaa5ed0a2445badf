"""An array's cells as nested lists, and back without rounding, wrapping or cutting any short."""

import math
import warnings
from typing import Any

import numpy as np

from pagestore.trees.drafts import Array
from pagestore.values import dtypes

MAX_CELLS = 1 << 21
_MAX_ARRAY_BYTES = 256 << 20

# For each kind of dtype whose cells are readable, the types that may be written for one.
_WRITTEN_AS: dict[str, tuple[type, ...]] = {
    "b": (bool,),
    "i": (int,),
    "u": (int,),
    "f": (float, int),
    "c": (complex, float, int),
    "U": (str,),
    "S": (bytes,),
    "M": (str,),
    "m": (int,),
}


def describe_dtype(dtype: np.dtype[Any]) -> Any:
    """The dtype's usual name, such as "float32", if that says all. Otherwise its stored description."""
    described = dtypes.describe(dtype)
    has_name = dtype.kind in "biufcmM" and not dtypes.is_ml(dtype)
    return dtype.name if has_name and dtypes.describe(np.dtype(dtype.name)) == described else described


def parse_dtype(written: Any) -> np.dtype[Any]:
    """The inverse of `describe_dtype`."""
    is_name = isinstance(written, str) and not written.startswith(dtypes.ML)
    return dtypes.rebuild(dtypes.describe(np.dtype(written)) if is_name else written)


def to_cells(array: Array) -> Any:
    """The array as nested lists, or None if those would not give back the same bits."""
    kind = array.dtype.kind
    if kind not in _WRITTEN_AS or array.dtype.char in "gG" or dtypes.is_ml(array.dtype):
        return None
    if kind == "f" and array.itemsize < 8:  # 0.1, not 0.10000000149011612
        shown = np.where(np.isfinite(array), array.astype(str).astype(float), array)
    else:
        shown = array.astype({"M": str, "m": np.int64}.get(kind, array.dtype), copy=False)
    try:
        cells = shown.tolist()
        return cells if from_cells(cells, array.dtype, array.shape).tobytes() == array.tobytes() else None
    except ValueError:
        return None


def from_cells(cells: Any, dtype: np.dtype[Any] | None, shape: tuple[int, ...] | None = None) -> Array:
    """The array that nested lists describe. Raises `ValueError`, with the cause, if a cell does not fit.

    Without a dtype, it takes the first of bool, int64, float64, complex128 and text that fits.
    """
    flat, found = _flattened(cells)
    types = set(map(type, flat))
    if dtype is None:
        fitting = (name for name in ("?", "i8", "f8", "c16", "U") if types <= {*_WRITTEN_AS[np.dtype(name).kind]})
        dtype = np.dtype(next(fitting, "f8") if flat else "f8")
    if dtype.kind not in _WRITTEN_AS:
        raise ValueError(f"cells of {dtype} can only be given as hexadecimal bytes")
    if not types <= set(_WRITTEN_AS[dtype.kind]):
        at = next(at for at, cell in enumerate(flat) if type(cell) not in _WRITTEN_AS[dtype.kind])
        where = f" at {[int(index) for index in np.unravel_index(at, found)]}" if found else ""
        raise ValueError(f"{flat[at]!r:.40}{where} is not a value of {dtype}")
    longest = max(map(len, flat), default=0) if dtype.kind in "US" else 0
    characters = dtype.itemsize // (4 if dtype.kind == "U" else 1)
    if 0 < characters < longest:
        raise ValueError(f"{max(flat, key=len)!r:.40} is too long for {dtype}; widen the dtype")
    if max(dtype.itemsize, longest * 4) * len(flat) > _MAX_ARRAY_BYTES:
        raise ValueError(f"it would take more than {_MAX_ARRAY_BYTES >> 20} MiB; give it as a .npy file")
    try:
        with warnings.catch_warnings(action="error"), np.errstate(over="raise"):
            array = np.array(flat, dtype)
            if dtype.kind == "M" and np.any((array != np.array(flat, "M8")) & ~np.isnat(array)):
                raise ValueError(f"a time is more precise than {dtype}")
    except (OverflowError, FloatingPointError, Warning) as error:
        raise ValueError(f"a cell does not fit {dtype} ({error})") from None
    if shape is not None and shape != found and (flat or 0 not in shape):
        raise ValueError(f"its cells have the shape {found}, not {shape}")
    return array.reshape(found if shape is None else shape).copy()


def from_hex(text: str, dtype: np.dtype[Any], shape: tuple[int, ...]) -> Array:
    data = bytes.fromhex(text)
    if not dtype.itemsize or len(data) != math.prod(shape) * dtype.itemsize:
        raise ValueError(f"{len(data)} bytes are not an array of {dtype} with the shape {shape}")
    return np.frombuffer(data, dtype).reshape(shape).copy()


def _flattened(cells: Any) -> tuple[list[Any], tuple[int, ...]]:
    flat, shape = [cells], []
    while flat and isinstance(flat[0], list):
        length = len(flat[0])
        for number, row in enumerate(flat):
            if not isinstance(row, list) or len(row) != length:
                raise ValueError(f"row {number} does not have {length} cells, as row 0 has")
        shape.append(length)
        flat = [cell for row in flat for cell in row]
    return flat, tuple(shape)
