"""A strict equality that owes nothing to the code under test: types, order, bits, layout and what is shared."""

import dataclasses
import datetime as dt
import enum
import random
import struct
from collections import defaultdict, deque
from types import SimpleNamespace

import numpy as np

import pagestore

CONTAINERS = (dict, list, deque, set, bytearray, np.ndarray, SimpleNamespace, random.Random)


def round_trip(state, **options):
    with pagestore.open("memory://") as store:
        return store.run("r").save(state, **options).load(**options)


def check_exact(state):
    """The loaded state, once it is known to be the same as `state` and to have the same hash."""
    with pagestore.open("memory://") as store:
        checkpoint = store.run("r").save(state)
        loaded = checkpoint.load()
    assert_same(state, loaded)
    assert pagestore.state_hash(loaded) == checkpoint.state_hash
    return loaded


def assert_same(expected, actual):
    partners, taken, waiting = {}, set(), [(expected, actual)]
    while waiting:
        left, right = waiting.pop()
        assert type(left) is type(right)
        if _has_identity(left):
            assert left is not right, "what loads is the caller's own"
            if id(left) in partners:
                assert partners[id(left)][1] is right, "a shared object came back as two"
                continue
            assert id(right) not in taken, "two objects came back as one"
            partners[id(left)] = left, right
            taken.add(id(right))
        (own, parts), (other_own, other_parts) = _take_apart(left), _take_apart(right)
        assert own == other_own
        waiting += zip(parts, other_parts, strict=True)


def _has_identity(value):
    return dataclasses.is_dataclass(value) or isinstance(value, CONTAINERS)


def _take_apart(value):
    """What must be equal, and the parts that are compared in turn."""
    if isinstance(value, np.ma.MaskedArray):
        return (value.hardmask, value.mask is np.ma.nomask, repr(value.fill_value)), [value.data, np.array(value.mask)]
    if isinstance(value, np.ndarray | np.generic):
        layout = value.dtype, value.dtype.str, value.dtype.type, value.shape, value.flags.fnc
        if value.dtype.names:
            return layout, [np.array(value[name], order="C") for name in value.dtype.names]
        if value.dtype.hasobject:
            return layout, value.ravel().tolist()
        return (layout, repr(value) if value.dtype.char in "gG" else value.tobytes()), []
    if isinstance(value, enum.Enum):
        return id(value), []
    if isinstance(value, float | complex):
        return struct.pack("dd", value.real, value.imag), []
    if isinstance(value, dict):
        return value.default_factory if isinstance(value, defaultdict) else None, [*value, *value.values()]
    if isinstance(value, list | tuple | deque):
        return getattr(value, "maxlen", None), list(value)
    if isinstance(value, set | frozenset):
        return None, sorted(value, key=_sort_key)
    if dataclasses.is_dataclass(value) or isinstance(value, SimpleNamespace):
        names = [*getattr(value, "__slots__", ()), *getattr(value, "__dict__", ())]
        names = [name for name in names if hasattr(value, name)]
        return names, [getattr(value, name) for name in names]
    if isinstance(value, random.Random):
        return value.getstate(), []
    if isinstance(value, dt.time | dt.datetime):
        return repr(value), []
    return value if isinstance(value, int) else repr(value), []


def _sort_key(value):
    if isinstance(value, tuple | frozenset):
        parts = list(map(_sort_key, value))
        return repr((type(value), parts if isinstance(value, tuple) else sorted(parts)))
    return repr((type(value), struct.pack("d", value) if isinstance(value, float) else value))
