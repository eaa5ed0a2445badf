"""Converters for NumPy's types other than plain arrays and numbers."""

from functools import partial
from typing import Any

import numpy as np

from pagestore.trees.drafts import Array
from pagestore.values import dtypes
from pagestore.values.converters import expect
from pagestore.values.registry import Converter, RefusedError, add_converter
from pagestore.values.source import require_room

_MAX_POOL_WORDS = 1024


def _objects_state(array: Array) -> tuple[Any, ...]:
    """For an array whose items are pointers: objects, variable-width strings, or records with either."""
    fortran = array.flags.fnc
    flat = array.ravel("F" if fortran else "C")
    if array.dtype.names:
        return array.dtype, array.shape, fortran, [flat[name].copy() for name in array.dtype.names]
    return array.dtype, array.shape, fortran, flat.tolist()


def _objects(state: tuple[Any, ...]) -> Array:
    dtype, shape, fortran, items = state
    if not dtype.hasobject or type(items) is not list:
        raise TypeError("it is not an array of objects")
    if dtype.names:
        require_room(len(expect(items[0], np.ndarray)) * dtype.itemsize)
        flat = np.zeros(len(items[0]), dtype)
        for name, field in zip(dtype.names, items, strict=True):
            flat[name] = expect(field, np.ndarray)
    else:
        flat = np.fromiter(items, object, len(items)).astype(dtype, copy=False)
    return flat.reshape(shape, order="F" if fortran else "C").copy("K")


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


def _add(cls: type, to_state: Any, from_state: Any, **options: Any) -> None:
    add_converter(Converter(f"numpy.{cls.__name__}", cls, to_state, from_state, **options))


_add(np.ndarray, _objects_state, _objects)
_add(np.str_, str.__str__, np.str_, mutable=False)
_add(np.bytes_, bytes, lambda state: np.bytes_(expect(state, bytes)), mutable=False)
_add(np.void, lambda value: np.array(value).copy(), lambda state: state[()], mutable=False)
_add(np.ma.MaskedArray, _masked_state, _masked)
_add(type(np.ma.masked), lambda _: None, lambda _: np.ma.masked, mutable=False)
_add(np.random.SeedSequence, lambda value: value.state, _seed_sequence)
_add(np.random.Generator, lambda value: value.bit_generator, np.random.Generator)
_add(np.random.RandomState, _random_state_state, _random_state)
for _cls in (np.random.PCG64, np.random.PCG64DXSM, np.random.MT19937, np.random.Philox, np.random.SFC64):
    _add(_cls, lambda value: (value.state, value.seed_seq), partial(_bit_generator, _cls))
for _name in np.dtypes.__all__:
    if isinstance(_cls := getattr(np.dtypes, _name), type):
        _add(_cls, _dtype_state, _dtype, mutable=False)
