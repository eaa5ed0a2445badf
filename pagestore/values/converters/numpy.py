"""Converters for NumPy's types other than plain arrays and numbers."""

import copy
import math
from functools import partial
from typing import Any

import numpy as np

from pagestore.trees.drafts import Array
from pagestore.trees.reading import require_room
from pagestore.values import dtypes
from pagestore.values.converters import IMMUTABLE_LEAF, add_converter, expect, is_basic, save_by_name
from pagestore.values.handler import RefusedError
from pagestore.values.pieces import Partial, StatePiece

_MAX_POOL_WORDS = 1024


def _objects_state(array: Array) -> tuple[Any, ...]:
    """For an array whose items are pointers: objects, variable-width strings, or records with either."""
    fortran = array.flags.fnc
    flat = array.ravel("F" if fortran else "C")
    if array.dtype.names:
        return array.dtype, array.shape, fortran, [flat[name].copy() for name in array.dtype.names]
    return array.dtype, array.shape, fortran, flat.tolist()


def _blank_objects(head: tuple[Any, ...]) -> Array:
    dtype, shape, fortran = head
    if not dtype.hasobject:
        raise TypeError("it is not an array of objects")
    require_room(math.prod(expect(shape, tuple)) * dtype.itemsize)
    return np.empty(shape, dtype, "F" if fortran else "C")


def _fill_objects(array: Array, state: tuple[Any, ...]) -> None:
    flat, items = array.reshape(-1, order="A"), expect(state[3], list)
    for name, field in zip(array.dtype.names or (), items, strict=bool(array.dtype.names)):
        flat[name] = expect(field, np.ndarray)
    if not array.dtype.names:
        flat[:] = np.fromiter(items, object, len(items)).reshape(flat.shape)


def _record_state(record: np.void) -> Array:
    """A record of a structured array is a view of it, so its state is one too."""
    if record.base is None or record.dtype.hasobject:
        return np.array(record).copy()
    return np.asarray(record)


def _dtype_state(dtype: np.dtype[Any]) -> Any:
    if isinstance(dtype, np.dtypes.StringDType):
        return (dtype.coerce, dtype.na_object) if hasattr(dtype, "na_object") else (dtype.coerce,)
    try:
        return dtypes.describe(dtype)
    except TypeError as error:
        raise RefusedError(f"cannot be saved because {error}", dtype) from None


def _dtype(state: Any) -> Any:
    if isinstance(state, tuple):
        return np.dtypes.StringDType(**dict(zip(("coerce", "na_object"), state, strict=False)))
    return dtypes.rebuild(state, objects=True)


def _masked_state(array: Any) -> tuple[Any, ...]:
    mask = np.ma.getmask(array)
    return array.data, None if mask is np.ma.nomask else mask, _chosen_fill(array), array.hardmask


def _chosen_fill(array: Any) -> Array | None:
    """None for the default, which merely reading `fill_value` writes into an array."""
    if array._fill_value is None:
        return None
    fill, unset = np.array(array._fill_value), np.ma.MaskedArray(array.data)
    default = np.array(unset.fill_value, fill.dtype if fill.dtype.hasobject else None)
    return None if (fill.dtype, repr(fill.tolist())) == (default.dtype, repr(default.tolist())) else fill


def _masked(state: tuple[Any, ...]) -> Any:
    data, mask, fill, hard = state
    given = np.ma.nomask if mask is None else expect(mask, np.ndarray)
    array: Any = np.ma.MaskedArray(expect(data, np.ndarray), given, hard_mask=hard, shrink=False)
    if mask is None and not data.dtype.names:
        array._mask = np.ma.nomask
    array._fill_value = fill
    return array


def _masked_part(state: StatePiece, key: Any) -> Any:
    if (dtype := state[0].dtype) is None or dtype.names or not is_basic(key):
        return NotImplemented
    data, mask = state[0][key], None if state[1].shape is None else state[1][key]
    if data.shape:
        return Partial("numpy.MaskedArray", (data, mask, state[2], state[3]))
    if not isinstance(cell := data.load(), np.generic):
        return NotImplemented
    return np.ma.masked if mask is not None and mask.load() else cell


def _seed_sequence(state: dict[str, Any]) -> np.random.SeedSequence:
    if state["pool_size"] > _MAX_POOL_WORDS:
        raise ValueError("its pool is too large")
    return np.random.SeedSequence(**state)


def _bit_generator(cls: Any, state: tuple[Any, Any]) -> Any:
    generator = cls(state[1] and expect(state[1], np.random.SeedSequence))
    generator.state = state[0]
    if state[1] is None:  # Legacy seeding leaves no seed sequence, and the fresh one here is random.
        generator.__setstate__((state[0], None))
    return generator


def _random_state(state: tuple[Any, Any]) -> np.random.RandomState:
    generator = np.random.RandomState(state[0])
    generator.set_state(state[0].state | state[1])
    return generator


def _random_state_state(generator: Any) -> tuple[Any, Any]:
    state = generator.get_state(legacy=False)
    return generator._bit_generator, {key: state[key] for key in ("has_gauss", "gauss")}


_add = partial(add_converter, "numpy")


_add(np.ndarray, _objects_state, _blank_objects, fill=_fill_objects, head=3)
_add(np.str_, str.__str__, np.str_, **IMMUTABLE_LEAF)
_add(np.bytes_, bytes, lambda state: np.bytes_(expect(state, bytes)), **IMMUTABLE_LEAF)
for _record in np.void, np.record:
    _add(_record, _record_state, lambda state: state[()], mutable=False)
_add(np.ma.MaskedArray, _masked_state, _masked, part=_masked_part)
_add(type(np.ma.masked), lambda _: None, lambda _: np.ma.masked, **IMMUTABLE_LEAF)
_add(np.random.SeedSequence, lambda value: copy.deepcopy(value.state), _seed_sequence, leaf=True)
_add(np.random.Generator, lambda value: value.bit_generator, np.random.Generator)
_add(np.random.RandomState, _random_state_state, _random_state)
save_by_name("numpy.RandomState", np.random.mtrand._rand)
for _cls in (np.random.PCG64, np.random.PCG64DXSM, np.random.MT19937, np.random.Philox, np.random.SFC64):
    _add(_cls, lambda value: (value.state, value.seed_seq), partial(_bit_generator, _cls))
for _name in np.dtypes.__all__:
    if isinstance(_cls := getattr(np.dtypes, _name), type):
        _add(_cls, _dtype_state, _dtype, **IMMUTABLE_LEAF)
