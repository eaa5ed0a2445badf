"""Converters for PyTorch's tensors, and for its dtypes, devices, sizes, storages and generators.

A tensor's state is `(cells, requires_grad, grad, details, whether it shares its memory with a NumPy array)`. The cells
are a NumPy array over the tensor's own memory, so tensors that overlap are found and stored as any views are.
"""

import math
import warnings
import weakref
from dataclasses import replace
from functools import cache, partial
from typing import Any, cast

import numpy as np
import torch
from torch.utils._device import DeviceContext

from pagestore.errors import EnvironmentMismatchError
from pagestore.trees.drafts import Array
from pagestore.trees.reading import require_room
from pagestore.values import dtypes, hooks
from pagestore.values.converters import IMMUTABLE_LEAF, add_converter, cells_in, expect, is_basic, save_by_name
from pagestore.values.handler import Handler, RefusedError
from pagestore.values.handlers import TENSOR_STEPS, add_deriver, add_handler, omitted_from
from pagestore.values.instances import allow_calls, hook_modules, without
from pagestore.values.loans import Allocation, Loan, base_of, lent_bytes, loan_of
from pagestore.values.pieces import Partial, StatePiece

_PLAIN_CLASSES = torch.Tensor, torch.nn.Parameter
_BY_ROW, _BY_COLUMN = ("crow_indices", "col_indices", "values"), ("ccol_indices", "row_indices", "values")
_SPARSE_PARTS = {
    torch.sparse_coo: ("_indices", "_values"),
    **dict.fromkeys((torch.sparse_csr, torch.sparse_bsr), _BY_ROW),
    **dict.fromkeys((torch.sparse_csc, torch.sparse_bsc), _BY_COLUMN),
}
# The storage that a load has made of an array, by the array's id and the device, for the other views of that array.
_storages: weakref.WeakValueDictionary[tuple[int, str], Any] = weakref.WeakValueDictionary()


def _name(constant: Any) -> str:
    return str(constant).removeprefix("torch.")


def _constant(cls: type, name: str) -> Any:
    return expect(vars(torch)[name], cls)


@cache
def _numpy_dtype(dtype: Any) -> np.dtype[Any]:
    is_numpys = _name(dtype) in np.sctypeDict and not dtypes.is_ml(np.dtype(_name(dtype)))
    return np.dtype(_name(dtype)) if is_numpys else dtypes.as_bits(_name(dtype), dtype.itemsize)


@cache
def _torch_dtype(dtype: np.dtype[Any]) -> Any:
    found = _constant(torch.dtype, dtype.names[0] if dtype.names else dtype.name)
    if _numpy_dtype(found) != dtype:
        raise TypeError(f"{dtype} is not a dtype of PyTorch's")
    return found


def _default_strides(shape: tuple[int, ...]) -> tuple[int, ...]:
    strides, step = [], 1
    for length in reversed(shape):
        strides.append(step)
        step *= length or 1
    return tuple(reversed(strides))


def _bytes_of(storage: Any) -> Array:
    """Not through `Tensor.numpy`, after which a tensor can never be resized."""
    return lent_bytes(storage, storage.data_ptr(), storage.nbytes()) if storage.nbytes() else np.empty(0, np.uint8)


def _on_cpu(storage: Any, copies: dict[Any, Any]) -> Any:
    """A device's storage is copied once in a save, so that the tensors in it still overlap."""
    if storage.device.type == "cpu":
        return storage
    if (key := (storage.device, storage.data_ptr(), storage.nbytes())) not in copies:
        copies[key] = storage, storage.cpu()
    return copies[key][1]


def _cells(storage: Any, dtype: np.dtype[Any], offset: int, shape: tuple[int, ...], strides: tuple[int, ...]) -> Array:
    if 0 in shape:
        return np.empty(shape, dtype)
    size = dtype.itemsize
    return np.ndarray(shape, dtype, _bytes_of(storage), offset * size, [stride * size for stride in strides])


def _refuse_autograd(tensor: Any) -> None:
    try:
        is_leaf = tensor.is_leaf
    except RuntimeError:  # It is a view, taken without gradients, of something that has changed since.
        is_leaf = False
    if not is_leaf:
        reason = "is a tensor that is part of an autograd graph, which cannot be saved; keep its .detach() instead"
        raise RefusedError(reason, tensor, can_be_omitted=True)
    if tensor._backward_hooks or tensor._post_accumulate_grad_hooks:
        raise RefusedError("is a tensor with hooks, which would be lost; remove them while saving", tensor)


def _tensor_state(tensor: Any, copies: dict[Any, Any] | None = None) -> tuple[Any, ...]:
    cls, details = type(tensor), {}
    with torch._C.DisableTorchFunction():
        _refuse_autograd(tensor)
        cells = _cells_state(tensor, {} if copies is None else copies)
        if type(cells) is np.ndarray:
            # Even the stride of an axis of length one counts: it tells channels_last, which picks other kernels.
            if tensor.stride() != _default_strides(cells.shape):
                details["strides"] = tensor.stride()
            if not tensor.is_cpu:
                details["device"] = str(tensor.device)
        if cls not in _PLAIN_CLASSES:
            details["class"] = cls
            allow_calls(hook_modules(cls, "__del__"))
        if tensor.is_inference():
            details["inference"] = True
        if tensor.requires_grad and getattr(tensor, "grad_dtype", tensor.dtype) != tensor.dtype:
            details["grad_dtype"] = tensor.grad_dtype
        if vars(tensor):
            details["attributes"] = without(dict(vars(tensor)), omitted_from(cls))
        return cells, tensor.requires_grad, tensor.grad, details or None, False


def _cells_state(tensor: Any, copies: dict[Any, Any]) -> Any:
    """An array or, for a tensor that is not simply its memory, a tuple that starts with its kind."""
    shape = tuple(tensor.shape)
    if tensor.layout in _SPARSE_PARTS:
        parts = [getattr(tensor.detach(), name)() for name in _SPARSE_PARTS[tensor.layout]]
        return "sparse", tensor.layout, shape, parts, tensor.is_sparse and tensor.is_coalesced()
    if tensor.is_meta:
        return "meta", tensor.dtype, shape, tensor.stride()
    if tensor.is_conj():
        return "conjugate", tensor.detach().conj()
    if tensor.is_neg():
        return "negative", torch._neg_view(tensor.detach())
    try:
        storage = _on_cpu(tensor.untyped_storage(), copies)
        return _cells(storage, _numpy_dtype(tensor.dtype), tensor.storage_offset(), shape, tensor.stride())
    except (RuntimeError, TypeError, ValueError) as error:
        raise RefusedError(f"is a tensor whose memory cannot be read ({error})", tensor) from None


def _settled(state: tuple[Any, ...]) -> tuple[Any, ...]:
    loan = loan_of(state[0])
    return (*state[:-1], True) if loan and loan.is_shared_with_numpy else state


def _device(name: str) -> Any:
    """The device of this name or, if it is absent, the one that the program has asked for."""
    try:
        return torch.empty(0, device=expect(name, str)).device
    except (AssertionError, ImportError, RuntimeError) as error:
        if any(type(mode) is DeviceContext for mode in torch.overrides._get_current_function_mode_stack()):
            return torch.empty(0).device
        raise EnvironmentMismatchError(
            f"this state holds a tensor on the device {name!r:.40}, which is not available here; "
            'to put it on another, load inside `with torch.device("cpu"):`'
        ) from error


def _new_storage(size: int) -> Any:
    require_room(size)
    return torch.UntypedStorage(size, device="cpu")


def _empty(shape: tuple[int, ...], dtype: np.dtype[Any], order: Any) -> Array:
    storage = _new_storage(math.prod(shape) * dtype.itemsize)
    return np.ndarray(shape, dtype, lent_bytes(storage, storage.data_ptr(), storage.nbytes(), Allocation), order=order)


def _storage_for(host: Array, device: Any, is_shared_with_numpy: bool) -> Any:
    """Unless NumPy shares it, the memory is PyTorch's own, which can be resized and is aligned as kernels expect."""
    key = id(host), str(device)
    if (storage := _storages.get(key)) is None:
        memory = host.ravel("K").view(np.uint8)
        if is_shared_with_numpy:
            storage = torch.from_numpy(memory).untyped_storage()
        elif isinstance(lender := cast(Any, host.base), Loan):
            storage = lender.owner
        else:
            storage = _new_storage(host.nbytes)
            _bytes_of(storage)[:] = memory
        storage = _storages[key] = storage.to(device=device) if device else storage
        weakref.finalize(host, _storages.pop, key, None)
    return storage


def _strided(cells: Array, details: dict[str, Any], is_shared_with_numpy: bool) -> Any:
    dtype, shape, size = _torch_dtype(cells.dtype), cells.shape, cells.itemsize
    strides = expect(details.get("strides", _default_strides(shape)), tuple)
    device = _device(details["device"]) if "device" in details else None
    if not cells.size:
        return torch.empty_strided(shape, strides, dtype=dtype, device=device or "cpu")
    if any(expect(stride, int) < 0 for stride in strides):
        raise ValueError("a stride is negative")
    axes = list(zip(shape, strides, cells.strides, strict=True))
    if any(length > 1 and stride * size != stored for length, stride, stored in axes):  # Its gaps were not stored.
        storage = _new_storage(size * (1 + sum((length - 1) * stride for length, stride, _ in axes)))
        stored, cells = cells, _cells(storage, cells.dtype, 0, shape, strides)
        cells[...] = stored
    host = base_of(cells)
    storage = _storage_for(host, device, is_shared_with_numpy)
    offset = cells.ctypes.data - host.ctypes.data
    if offset % size:
        storage, offset = storage[offset:], 0
    return torch.empty(0, dtype=dtype, device=storage.device).set_(storage, offset // size, shape, strides)


def _plain_tensor(cells: Any, details: dict[str, Any], is_shared_with_numpy: bool) -> Any:
    match cells:
        case ("sparse", torch.layout() as layout, tuple(shape), list(parts), bool(is_coalesced)):
            parts = [expect(part, torch.Tensor) for part in parts]
            options = {"size": shape, "device": parts[0].device, "check_invariants": True}  # Kernels trust the indices.
            with warnings.catch_warnings(action="ignore"):  # PyTorch calls most of these layouts a beta.
                if layout is torch.sparse_coo:
                    return torch.sparse_coo_tensor(*parts, is_coalesced=is_coalesced, **options)
                return torch.sparse_compressed_tensor(*parts, layout=layout, **options)
        case ("meta", torch.dtype() as dtype, tuple(shape), tuple(strides)):
            return torch.empty_strided(shape, strides, dtype=dtype, device="meta")
        case ("conjugate", inner):
            return expect(inner, torch.Tensor).conj().detach()
        case ("negative", inner):
            return torch._neg_view(expect(inner, torch.Tensor)).detach()
    return _strided(cells_in(cells), details, is_shared_with_numpy)


def _tensor(cls: Any, state: tuple[Any, ...]) -> Any:
    cells, requires_grad, grad, details, is_shared_with_numpy = state
    details = expect(details or {}, dict)
    cls = details.get("class", cls)
    if cls not in _PLAIN_CLASSES:
        if not issubclass(cls, torch.Tensor):
            raise TypeError("its class is not a tensor's")
        allow_calls(hook_modules(cls, "__del__"))
    with torch.inference_mode("inference" in details):
        tensor = _plain_tensor(cells, details, is_shared_with_numpy)
        with torch._C.DisableTorchFunction():
            tensor = tensor if cls is torch.Tensor else torch.Tensor._make_subclass(cls, tensor)
            tensor.requires_grad = requires_grad
            if "grad_dtype" in details:
                tensor.grad_dtype = details["grad_dtype"]
            if grad is not None:
                tensor.grad = grad
    vars(tensor).update(expect(details.get("attributes", {}), dict))
    return tensor


def _tensor_part(state: StatePiece, key: Any) -> Any:
    """A slice is a plain tensor, without a gradient."""
    if type(key) is str:
        return state[TENSOR_STEPS.index(key)]
    if state[0].shape is None or not is_basic(key):
        return NotImplemented
    details = state[3].load() or {}
    device = {"device": details["device"]} if "device" in details else None
    return Partial("torch.Tensor", (state[0][key], False, None, device, False))


def _put(tensor: Any, key: Any, item: Any) -> None:
    try:
        if type(key) is str:
            if key not in TENSOR_STEPS:
                raise KeyError(key)
            setattr(tensor, key, item)
            return
        given = torch.as_tensor(np.asarray(item) if isinstance(item, float | list) else item, device=tensor.device)
        if not (tensor.is_floating_point() or tensor.is_complex()) and (given.to(tensor.dtype) != given).any():
            raise ValueError(f"a tensor of {tensor.dtype} cannot hold {item}")
        with torch.inference_mode(tensor.is_inference()), torch.no_grad():
            tensor[key] = given.to(tensor.dtype)
    except RuntimeError as error:
        raise ValueError(error) from None


def _tensor_handler(cls: Any) -> Handler:
    return Handler(
        "converted",
        f"torch.{cls.__name__}",
        cls,
        _tensor_state,
        partial(_tensor, cls),
        to_state_among=_tensor_state,
        settle=_settled,
        empty=_empty,
        part=_tensor_part,
        put=_put,
    )


_TENSOR, _PARAMETER = map(_tensor_handler, _PLAIN_CLASSES)


def _derive_tensor(cls: Any, name: str | None) -> Handler:
    """Quantized and nested tensors, and subclasses with ways of their own, are saved through their hooks."""
    by_hooks = hooks.reduced_handler(cls, name or cls.__qualname__, omitted_from(cls))

    def reduce(tensor: Any) -> Any:
        _refuse_autograd(tensor)
        if tensor.grad is not None:
            raise RefusedError(f"is a {cls.__name__} whose grad would be lost; set that to None", tensor)
        return by_hooks.to_state(tensor)

    reduced = replace(by_hooks, to_state=reduce)
    plain = _PARAMETER if issubclass(cls, torch.nn.Parameter) else _TENSOR
    if hooks.has_hooks(cls, plain.cls) or cls.__torch_dispatch__ is not plain.cls.__torch_dispatch__:
        return reduced

    def choose(tensor: Any) -> Handler:
        with torch._C.DisableTorchFunction():
            return reduced if tensor.is_quantized or tensor.is_nested or tensor.is_mkldnn else plain

    return replace(plain, choose=choose)


def _storage_state(storage: Any, copies: dict[Any, Any] | None = None) -> tuple[Any, ...]:
    """Its own `__reduce__` gives a pickle."""
    is_typed = type(storage) is torch.TypedStorage
    untyped = storage._untyped_storage if is_typed else storage
    memory = _bytes_of(_on_cpu(untyped, {} if copies is None else copies))
    details = {} if untyped.device.type == "cpu" else {"device": str(untyped.device)}
    return memory, storage.dtype if is_typed else None, details, False


def _storage(state: tuple[Any, ...]) -> Any:
    memory, dtype, details, is_shared_with_numpy = state
    tensor = _strided(expect(memory, np.ndarray).view(np.uint8), expect(details, dict), is_shared_with_numpy)
    storage, start = tensor.untyped_storage(), tensor.storage_offset()
    storage = storage if storage.nbytes() == memory.nbytes else storage[start : start + memory.nbytes]
    return storage if dtype is None else torch.TypedStorage(wrap_storage=storage, dtype=dtype, _internal=True)


def _generator_state(generator: Any) -> tuple[str, bytes]:
    return str(generator.device), generator.get_state().numpy().tobytes()


def _generator(state: tuple[str, bytes]) -> Any:
    words = torch.frombuffer(bytearray(expect(state[1], bytes)), dtype=torch.uint8)
    return torch.Generator(_device(state[0])).set_state(words)


_add = partial(add_converter, "torch")


for _handler in (_TENSOR, _PARAMETER):
    add_handler(_handler)
    add_handler(
        replace(
            _derive_tensor(_handler.cls, f"{_handler.cls.__module__}:{_handler.cls.__name__}"),
            name=f"{_handler.name}.any",
        )
    )
add_deriver(torch.Tensor, _derive_tensor)
for _cls in (torch.dtype, torch.layout, torch.memory_format, torch.qscheme):
    _add(_cls, _name, partial(_constant, _cls), **IMMUTABLE_LEAF)
for _cls in (torch.UntypedStorage, torch.TypedStorage):
    _add(_cls, _storage_state, _storage, to_state_among=_storage_state, settle=_settled, empty=_empty)
_add(torch.device, str, lambda name: torch.device(expect(name, str)), **IMMUTABLE_LEAF)
_add(torch.Size, tuple, lambda lengths: torch.Size(expect(lengths, tuple)), **IMMUTABLE_LEAF)
_add(torch.Generator, _generator_state, _generator, leaf=True)
save_by_name("torch.Generator", torch.default_generator)
