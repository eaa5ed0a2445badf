"""Converters for JAX's arrays and typed random keys.

An array's state is `(cells, whether its type is weak, placement)`. The placement is None unless the array is committed
to its devices.
"""

from operator import attrgetter
from typing import Any

import jax
import numpy as np
from jax._src.lax.lax import _convert_element_type  # No public function makes a weak type of any dtype.
from jax.sharding import Mesh, NamedSharding, PartitionSpec, SingleDeviceSharding

from pagestore.errors import EnvironmentMismatchError
from pagestore.values.converters import cells_in, expect, is_basic
from pagestore.values.handler import Handler, RefusedError
from pagestore.values.handlers import add_deriver, add_handler
from pagestore.values.loans import apart
from pagestore.values.pieces import Partial, StatePiece


def _array_state(array: Any) -> tuple[Any, ...]:
    _require_readable(array)
    return apart(np.asarray(array)), array.weak_type, _placement(array.sharding) if array.committed else None


def _require_readable(array: Any) -> None:
    if array.is_deleted():
        raise RefusedError("is a JAX array that has been deleted or donated", array, can_be_omitted=True)
    if not (array.is_fully_addressable or array.is_fully_replicated):
        raise RefusedError("is a JAX array that spans other processes; save its addressable shards", array)


def _placement(sharding: Any) -> tuple[Any, ...]:
    """`(platform, memory kind, id)`, or the same with a mesh's ids, and then its shape, names, types and the spec."""
    first = next(iter(sharding.device_set))
    if type(sharding) is SingleDeviceSharding:
        return first.platform, sharding.memory_kind, first.id
    if type(sharding) is not NamedSharding:
        raise RefusedError(f"has a {type(sharding).__name__}, which cannot be saved; give it a NamedSharding")
    mesh = sharding.mesh
    axes = mesh.devices.shape, mesh.axis_names, tuple(kind.name for kind in mesh.axis_types)
    ids = tuple(device.id for device in mesh.devices.flat)
    return first.platform, sharding.memory_kind, ids, *axes, tuple(sharding.spec)


def _sharding(placement: tuple[Any, ...]) -> Any:
    """None, for the default device, if the devices are absent and the program has chosen one."""
    platform, memory_kind, ids, *layout = expect(placement, tuple)
    try:
        present = {device.id: device for device in jax.devices(expect(platform, str))}
        devices = [present[number] for number in (ids if layout else [ids])]
    except (KeyError, RuntimeError):
        if jax.config.jax_default_device is not None:
            return None
        raise EnvironmentMismatchError(
            f"this state holds a JAX array on the {platform:.20} devices {ids!r:.60}, which are not available here; "
            "to put it on another, load inside `with jax.default_device(...):`"
        ) from None
    if not layout:
        return SingleDeviceSharding(devices[0], memory_kind=memory_kind)
    shape, names, kinds, spec = layout
    mesh = Mesh(np.reshape(devices, shape), names, axis_types=tuple(jax.sharding.AxisType[kind] for kind in kinds))
    return NamedSharding(mesh, PartitionSpec(*spec), memory_kind=memory_kind)


def _array(state: tuple[Any, ...]) -> Any:
    cells, is_weak, placement = cells_in(state[0]), *state[1:]
    if jax.dtypes.canonicalize_dtype(cells.dtype) != cells.dtype:
        raise EnvironmentMismatchError(
            f"this state holds a JAX array of {cells.dtype}, which JAX would cut to 32 bits here; "
            'call jax.config.update("jax_enable_x64", True) before loading'
        )
    with jax.ensure_compile_time_eval():
        array = jax.device_put(cells)
        array = _convert_element_type(array, cells.dtype, weak_type=True) if is_weak else array
        return _placed(array, placement)


def _placed(array: Any, placement: Any) -> Any:
    sharding = placement and _sharding(placement)
    return jax.device_put(array, sharding) if sharding else array


def _array_part(state: StatePiece, key: Any) -> Any:
    """A slice is on the default device. A position past the end is an error, where JAX would take the last."""
    return Partial("jax.Array", (state[0][key], state[1], None)) if is_basic(key) else NotImplemented


def _keys_state(keys: Any) -> tuple[Any, ...]:
    _require_readable(keys)
    if type(algorithm := jax.random.key_impl(keys)) is not str:
        raise RefusedError("is a key of an algorithm that is not one of JAX's own; save its key_data", keys)
    return (
        apart(np.asarray(jax.random.key_data(keys))),
        algorithm,
        _placement(keys.sharding) if keys.committed else None,
    )


def _keys(state: tuple[Any, ...]) -> Any:
    return _placed(jax.random.wrap_key_data(_array((state[0], False, None)), impl=expect(state[1], str)), state[2])


def _scalar_type(name: str) -> Any:
    return expect(vars(jax.numpy)[name], _SCALAR_TYPE)


def _keys_part(state: StatePiece, key: Any) -> Any:
    """The last axis of what is stored is inside each key, and a path cannot reach it."""
    keys = key if type(key) is tuple else (key,)
    if not is_basic(key):
        return NotImplemented
    return Partial("jax.Key", (state[0][(*keys, slice(None))], state[1], None))


def _derive(cls: type, _: str | None) -> Handler:
    """The classes of arrays and keys are private, and move between releases."""
    if issubclass(cls, jax.core.Tracer):
        return Handler("converted", "jax.Tracer", cls, _refuse_tracer)
    return _KEYS if cls.__name__ == "PRNGKeyArray" else _ARRAY


def _refuse_tracer(tracer: Any) -> None:
    raise RefusedError("is a JAX tracer, which has no value; save outside jit, grad and vmap", tracer)


_SCALAR_TYPE = type(jax.numpy.float32)
_ARRAY = Handler("converted", "jax.Array", jax.Array, _array_state, _array, part=_array_part)
_KEYS = Handler("converted", "jax.Key", jax.Array, _keys_state, _keys, part=_keys_part)
_DTYPE = Handler("converted", "jax.dtype", _SCALAR_TYPE, attrgetter("__name__"), _scalar_type, mutable=False, leaf=True)
for _handler in (_ARRAY, _KEYS, _DTYPE):
    add_handler(_handler)
add_deriver(jax.Array, _derive)
add_deriver(jax.core.Tracer, _derive)
