"""Finds the mutable objects that a state holds twice, and the arrays that share memory.

The encoder makes a pass under a `Plan` and notes here what it meets. If that shows the plan to be wrong, it makes
another pass. Most states share nothing, and need one.
"""

import sys
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from itertools import combinations, repeat
from operator import attrgetter, countOf, is_
from typing import Any

import numpy as np
from numpy.lib.array_utils import byte_bounds

from pagestore.trees.drafts import Array
from pagestore.values import dtypes
from pagestore.values.registry import RefusedError

UNCOUNTED = -(1 << 30)
"""For `holders` when a reference count proves nothing: the owner may be an immutable that is itself held twice."""


def _references_of_lone_object() -> int:
    owner: list[object] = [[]]
    return max(map(sys.getrefcount, owner[:])) - 1


_LONE = _references_of_lone_object()


@dataclass(frozen=True)
class Plan:
    shared: frozenset[int] = frozenset()  # ids of the objects that go in the shared table
    views: dict[int, tuple[int, int]] = field(default_factory=dict)  # by a view's id: its host's id and its offset
    ordered: bool = False  # whether something is built from shared objects, which must then be complete first
    hosts: dict[int, Any] = field(default_factory=dict, compare=False)  # by id


class Sightings:
    def __init__(self, plan: Plan) -> None:
        self.plan = plan
        self.seen: dict[int, Any] = {}  # The objects stay alive, so that no id is used again.
        self.buffers: list[Any] = []
        self.ordered = False
        self._repeated: set[int] = set()
        self._namespaces: list[tuple[Any, Any]] = []

    def note(self, values: list[Any], holders: int) -> list[bool] | None:
        """For each value, whether it is written as a reference; None if none is.

        `holders` is how many references the encoder itself has to each value, at the least. An object with only
        those and its owner's cannot be held anywhere else, which is much cheaper to learn than to track it.
        """
        if len(values) > 8 and holders > 0 and countOf(map(sys.getrefcount, values), _LONE + holders) == len(values):
            return None
        seen, ids = self.seen, list(map(id, values))
        if self.plan.shared.isdisjoint(ids) and seen.keys().isdisjoint(ids) and len(set(ids)) == len(ids):
            seen.update(zip(ids, values, strict=True))
            return None
        flags = []
        for identity, value in zip(ids, values, strict=True):
            if identity in seen:
                self._repeated.add(identity)
            flags.append(identity in seen or identity in self.plan.shared)
            seen[identity] = value
        return flags

    def note_namespaces(self, instances: list[Any], namespaces: list[Any]) -> None:
        """Watch the instances' own dicts, which are not stored as objects, and so cannot be shared."""
        if max(map(sys.getrefcount, namespaces)) > _LONE + 1:
            self._namespaces += zip(instances, namespaces, strict=True)

    def true_plan(self) -> Plan:
        owners: dict[int, Any] = {}
        for instance, namespace in self._namespaces:
            if id(namespace) in self.seen or owners.setdefault(id(namespace), instance) is not instance:
                raise RefusedError("has a __dict__ that the state also holds elsewhere; hold a copy there", instance)
        views, hosts = {}, {}
        clusters = list(_clusters(self.buffers))
        # Not the order of `buffers`, in which a host moves to the end once it is in the shared table.
        order = {identity: number for number, identity in enumerate(self.seen)} if clusters else {}
        for cluster in clusters:
            if host := _host(cluster, order):
                hosts[id(host.value)] = host.value
                for view in cluster:
                    if view is not host:
                        views[id(view.value)] = id(host.value), view.array.__array_interface__["data"][0] - host.low
        return Plan(frozenset(self._repeated.union(hosts)), views, self.ordered, hosts)


def overlapping_pairs(buffers: list[Any]) -> Iterator[tuple[Any, Any]]:
    for cluster in _clusters(buffers):
        yield from _pairs(cluster)


def _clusters(buffers: list[Any]) -> Iterator[list["_Extent"]]:
    """The sets of buffers whose ranges of addresses overlap."""
    if len(buffers) < 2 or all(map(is_, map(getattr, buffers, repeat("base"), repeat(None)), repeat(None))):
        return
    by_owner = defaultdict(list)
    for buffer in buffers:
        by_owner[id(_owner(buffer))].append(buffer)
    for relatives in by_owner.values():
        if len(relatives) > 1:
            yield from _overlapping_ranges(relatives)


def _owner(buffer: Any) -> Any:
    while (base := buffer.obj if isinstance(buffer, memoryview) else getattr(buffer, "base", None)) is not None:
        buffer = base
    return buffer


@dataclass
class _Extent:
    value: Any
    array: Array
    low: int
    high: int


def _overlapping_ranges(relatives: list[Any]) -> Iterator[list[_Extent]]:
    arrays = [value if isinstance(value, np.ndarray) else np.frombuffer(value, np.uint8) for value in relatives]
    extents = [_Extent(relatives[n], array, *byte_bounds(array)) for n, array in enumerate(arrays) if array.nbytes]
    cluster: list[_Extent] = []
    reach = 0
    for extent in sorted(extents, key=attrgetter("low")):
        if extent.low >= reach:
            if len(cluster) > 1:
                yield cluster
            cluster = []
        cluster.append(extent)
        reach = max(reach, extent.high)
    if len(cluster) > 1:
        yield cluster


def _host(cluster: list[_Extent], order: dict[int, int]) -> _Extent | None:
    """The buffer that the others are stored as views of, or None if they only interleave."""

    def rank(extent: _Extent) -> tuple[Any, ...]:
        # Which of them owns the memory is no part of the state. Padding is not stored, so it must hide no view.
        padding = dtypes.padding_bytes(extent.array.dtype)
        return extent.value is extent.array, padding, extent.array.flags.fnc, order.get(id(extent.value), 0)

    bounds = cluster[0].low, max(extent.high for extent in cluster)
    hosts = [
        extent
        for extent in cluster
        if (extent.low, extent.high) == bounds and extent.array.flags.forc and not extent.array.dtype.hasobject
    ]
    if hosts:
        return min(hosts, key=rank)
    if pair := next(_pairs(cluster), None):
        raise RefusedError(
            "overlap in memory, and no contiguous array of numbers in the state covers both; "
            "put the array that they are views of in the state too, or copy one of them",
            *pair,
            final=True,
        )
    return None


def _pairs(cluster: list[_Extent]) -> Iterator[tuple[Any, Any]]:
    for first, second in combinations(cluster, 2):
        if np.shares_memory(first.array, second.array):
            yield first.value, second.value


def post_order(starts: Iterable[int], successors: Callable[[int], Iterable[int]], visited: set[int]) -> Iterator[int]:
    """Each unvisited node that `starts` reach, after those that it leads to. Chains of any length are fine."""
    stack: list[tuple[int | None, Iterator[int]]] = [(None, iter(starts))]
    while stack:
        node, following = stack[-1]
        for successor in following:
            if successor not in visited:
                visited.add(successor)
                stack.append((successor, iter(successors(successor))))
                break
        else:
            stack.pop()
            if node is not None:
                yield node


def nodes_on_cycles(successors: list[list[int]]) -> set[int]:
    predecessors: list[list[int]] = [[] for _ in successors]
    for node, following in enumerate(successors):
        for successor in following:
            predecessors[successor].append(node)
    cyclic: set[int] = set()
    assigned: set[int] = set()
    for node in reversed(list(post_order(range(len(successors)), successors.__getitem__, set()))):
        component = list(post_order([node], predecessors.__getitem__, assigned))
        if len(component) > 1 or (component and node in successors[node]):
            cyclic.update(component)
    return cyclic
