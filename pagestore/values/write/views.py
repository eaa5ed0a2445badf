"""Finds the arrays of a state that share memory, and the one that each set of them is stored as views of."""

import array as arrays
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import combinations, compress, count, repeat
from operator import attrgetter, is_not
from typing import Any, NamedTuple

import numpy as np
from numpy.lib.array_utils import byte_bounds

from pagestore.trees.drafts import Array
from pagestore.values import dtypes
from pagestore.values.handler import RefusedError
from pagestore.values.loans import Loan, lent_bytes, loan_of

BUFFER_TYPES = bytearray, arrays.array
_MAY_BORROW = np.ndarray, np.generic
_OWNERS = np.ndarray, bytes, *BUFFER_TYPES
_APART = 0  # in place of an owner's id


class HostedView(NamedTuple):
    """The buffer that a view is stored in, and the place of the view's first cell there, in bytes."""

    host: Any
    offset: int


@dataclass
class _Extent:
    """A buffer of the state, with the range of addresses that it spans and its `order` among those that were met."""

    value: Any
    array: Array
    low: int
    high: int
    order: int
    private: bool
    loan: Loan | None = None


class Buffers:
    """The arrays and other buffers of one state, in the order that they were met."""

    def __init__(self) -> None:
        self.values: list[Any] = []
        self.private: set[int] = set()  # the ids of those inside frames and the like

    def note_private(self, state: Any) -> None:
        """Mark the arrays in the state of a frame or the like, which are never tied to those of another."""
        if type(state) is np.ndarray:
            self.private.add(id(state))
        elif type(state) in (tuple, list) and not {np.ndarray, tuple, list}.isdisjoint(map(type, state)):
            for part in state:
                self.note_private(part)

    def views(self) -> dict[int, HostedView]:
        """The host of each array that is stored as a view, by that array's id."""
        views = {}
        for cluster in self._clusters():
            if host := _host(cluster):
                _tell_lenders(cluster)
                for view in cluster:
                    if view is not host:
                        views[id(view.value)] = HostedView(host.value, _address(view.array) - host.low)
        return views

    def _clusters(self) -> Iterator[list[_Extent]]:
        """The sets of buffers whose ranges of addresses overlap, and that are not all private."""
        buffers = self.values
        bases = list(map(getattr, buffers, repeat("base"), repeat(None)))
        borrowers = list(compress(count(), map(is_not, bases, repeat(None))))
        if len(buffers) < 2 or not borrowers:
            return
        owners: list[int | None] = list(map(id, buffers))
        for order in borrowers:
            owners[order] = _owner(bases[order])
        lenders = set(map(owners.__getitem__, borrowers)) - {_APART}
        by_owner = defaultdict(list)
        for order in compress(count(), map(lenders.__contains__, owners)):
            by_owner[owners[order]].append(order)
        # Memory that something else lends, such as a tensor, may be anyone's. Then all go by their addresses.
        if None in by_owner:
            by_owner = defaultdict(list, {None: [order for order, owner in enumerate(owners) if owner != _APART]})
        for relatives in by_owner.values():
            if len(relatives) > 1 and not self.private.issuperset(id(buffers[order]) for order in relatives):
                for cluster in _overlapping(filter(None, map(self._extent, relatives))):
                    if not all(extent.private for extent in cluster):
                        yield cluster

    def _extent(self, order: int) -> _Extent | None:
        value = self.values[order]
        array = value if isinstance(value, np.ndarray) else np.frombuffer(value, np.uint8)
        if not array.nbytes:
            return None
        loan = loan_of(array)
        low, high = loan.bounds if loan else (0, 0)
        if high - low != array.nbytes or not array.flags.forc:  # Most tensors are all of their storage.
            low, high = byte_bounds(array)
        return _Extent(value, array, low, high, order, id(value) in self.private, loan)


def _owner(buffer: Any) -> int | None:
    """The id of the object that owns the memory, or None if that cannot be told."""
    while True:
        if isinstance(buffer, memoryview):
            buffer = buffer.obj
        elif isinstance(buffer, _MAY_BORROW) and buffer.base is not None:
            buffer = buffer.base
        elif type(buffer) is Loan and buffer.is_apart:
            return _APART
        else:
            return id(buffer) if isinstance(buffer, _OWNERS) else None


def _tell_lenders(cluster: list[_Extent]) -> None:
    """Tell each tensor's loan whether a NumPy array of the state lies in the same memory."""
    loans = [extent.loan for extent in cluster if extent.loan]
    for loan in loans:
        loan.is_shared_with_numpy = len(loans) < len(cluster)


def _overlapping(extents: Iterator[_Extent]) -> Iterator[list[_Extent]]:
    """The groups of extents that overlap. Tensors in one storage count as overlapping, with all that lies between."""
    ordered = sorted(extents, key=attrgetter("low"))
    last_in = {id(extent.loan.owner): extent for extent in ordered if extent.loan}
    cluster: list[_Extent] = []
    reach = 0
    for extent in ordered:
        if extent.low >= reach:
            if len(cluster) > 1:
                yield cluster
            cluster = []
        cluster.append(extent)
        reach = max(reach, extent.high, last_in[id(extent.loan.owner)].high if extent.loan else 0)
    if len(cluster) > 1:
        yield cluster


def _host(cluster: list[_Extent]) -> _Extent | None:
    """The buffer that the others are stored as views of, or None if they only interleave."""

    def rank(extent: _Extent) -> tuple[Any, ...]:
        # Which of them owns the memory is no part of the state. Padding is not stored, so it must hide no view.
        padding = dtypes.padding_bytes(extent.array.dtype)
        return extent.value is extent.array, extent.private, padding, extent.array.flags.fnc, extent.order

    if any(_pairs([extent for extent in cluster if extent.private])):
        public = next(extent.value for extent in cluster if not extent.private)
        raise RefusedError("is the memory of two frames or series, which a load would tie together; copy it", public)
    bounds = cluster[0].low, max(extent.high for extent in cluster)
    # Pointers can be viewed only as the very same kind of item.
    dtypes_met = {extent.array.dtype for extent in cluster}
    can_be_viewed = dtypes_met == {np.dtype(object)} or not any(dtype.hasobject for dtype in dtypes_met)
    hosts = [
        extent
        for extent in cluster
        if can_be_viewed and (extent.low, extent.high) == bounds and _is_dense(extent.array)
    ]
    if hosts:
        return min(hosts, key=rank)
    storages = [id(extent.loan.owner) for extent in cluster if extent.loan]
    if len(set(storages)) < len(storages):
        return _host_in_storage(cluster, *bounds)
    if (pair := next(_pairs(cluster), None)) is None:
        return None
    if any(dtype.hasobject for dtype in dtypes_met):
        raise RefusedError(
            "overlap in memory, and no contiguous array of objects in the state covers both; "
            "put the array that they are views of in the state too, or copy one of them",
            *pair,
        )
    return _made_up_host(cluster, *bounds)


def _host_in_storage(cluster: list[_Extent], low: int, high: int) -> _Extent:
    """For tensors in one storage. They are not copied if they fill their part of it, as parameters in a flat one do."""
    dtype, reach = cluster[0].array.dtype, low
    for extent in cluster:
        if extent.low <= reach and _is_dense(extent.array) and not dtypes.padding_bytes(extent.array.dtype):
            reach = max(reach, extent.high)
    memory = lent_bytes(cluster, low, high - low) if reach == high else _made_up_host(cluster, low, high).array
    memory = memory if (high - low) % dtype.itemsize or dtypes.padding_bytes(dtype) else memory.view(dtype)
    return _Extent(memory, memory, low, high, 0, False)


def _made_up_host(cluster: list[_Extent], low: int, high: int) -> _Extent:
    """For views of an array that is not in the state. What lies between their cells is not either, so it is zero."""
    memory = np.zeros(high - low, np.uint8)
    for extent in cluster:
        array = extent.array
        np.ndarray(array.shape, array.dtype, memory, _address(array) - low, array.strides)[...] = array
    return _Extent(memory, memory, low, high, 0, False)


def _address(array: Array) -> int:
    return int(array.__array_interface__["data"][0])


def _is_dense(array: Array) -> bool:
    return array.flags.forc or (not array.dtype.hasobject and array.transpose(axis_order(array)).flags.c_contiguous)


def axis_order(array: Array) -> tuple[int, ...]:
    """The axes from the slowest in memory to the fastest. The order in which a sum adds up depends on it."""
    moving = [axis for axis in range(array.ndim) if array.shape[axis] > 1 and array.strides[axis]]
    by_stride = iter(sorted(moving, key=lambda axis: -abs(array.strides[axis])))
    return tuple(next(by_stride) if axis in moving else axis for axis in range(array.ndim))


def _pairs(cluster: list[_Extent]) -> Iterator[tuple[Any, Any]]:
    """The pairs of buffers that really have a byte in common."""
    for first, second in combinations(cluster, 2):
        if np.shares_memory(first.array, second.array):
            yield first.value, second.value
