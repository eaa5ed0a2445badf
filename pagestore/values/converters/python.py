"""Converters for the standard library's types."""

import array
import datetime as dt
import gc
import itertools
import pathlib
import random
import re
import struct
import sys
import types
import warnings
import zoneinfo
from collections import Counter, OrderedDict, defaultdict, deque
from collections.abc import Callable
from decimal import Decimal
from fractions import Fraction
from functools import partial
from typing import Any
from uuid import UUID, SafeUUID

from pagestore.values.converters import add_converter, expect, save_by_name
from pagestore.values.handler import RefusedError
from pagestore.values.instances import refuse_attributes

_FACTORY_TYPES = list, dict, set, tuple, frozenset, int, float, bool, str, bytes, complex, Counter, deque, OrderedDict
_FACTORIES: dict[str | None, Any] = {None: None} | {factory.__name__: factory for factory in _FACTORY_TYPES}
_TWISTER = struct.Struct("<625I")


_add = partial(add_converter, "python")


def _immutable(cls: type, to_state: Callable[[Any], Any], from_state: Callable[[Any], Any], leaf: bool = True) -> None:
    _add(cls, to_state, from_state, mutable=False, repeatable=True, leaf=leaf)


def _container(cls: type, to_state: Callable[[Any], Any], fill: Callable[[Any, Any], object], *path: int) -> None:
    _add(cls, to_state, lambda _: cls(), fill=fill, contents=path, passive=True)


def _clock(value: dt.time | dt.datetime) -> tuple[Any, ...]:
    return value.hour, value.minute, value.second, value.microsecond, value.tzinfo, value.fold


def _zone_key(zone: zoneinfo.ZoneInfo) -> str:
    if zone.key is None:
        raise RefusedError("is a time zone read from a file, with no key to find it by; use ZoneInfo(key)", zone)
    return zone.key


def _mapping_state(value: dict[Any, Any]) -> Any:
    """Its items, or with attributes the tuple of both."""
    return (dict(value), dict(vars(value))) if vars(value) else dict(value)


def _fill_mapping(update: Callable[[Any, Any], object], blank: Any, state: Any) -> None:
    items, attributes = state if type(state) is tuple else (state, {})
    update(blank, expect(items, dict))
    if attributes:
        vars(blank).update(expect(attributes, dict))


def _uuid_state(value: UUID) -> bytes | tuple[bytes, int]:
    return value.bytes if value.is_safe is SafeUUID.unknown else (value.bytes, value.is_safe.value)


def _uuid(state: bytes | tuple[bytes, int]) -> UUID:
    return UUID(bytes=state) if isinstance(state, bytes) else UUID(bytes=state[0], is_safe=SafeUUID(state[1]))


def _defaultdict_state(value: defaultdict[Any, Any]) -> tuple[Any, dict[Any, Any]]:
    names = [name for name, factory in _FACTORIES.items() if factory is value.default_factory]
    return names[0] if names else value.default_factory, dict(value)


def _fill_defaultdict(blank: defaultdict[Any, Any], state: tuple[Any, Any]) -> None:
    blank.default_factory = _FACTORIES[state[0]] if type(state[0]) is str else state[0]
    blank.update(expect(state[1], dict))


def _count_state(counter: "itertools.count[Any]") -> tuple[Any, ...]:
    if integers := re.fullmatch(r"count\((-?\d+)(?:, (-?\d+))?\)", repr(counter)):
        return int(integers[1]), int(integers[2] or 1)
    with warnings.catch_warnings(action="ignore"):  # Python 3.12 deprecates this.
        try:
            return (*counter.__reduce__()[1], 1)[:2]
        except TypeError:
            raise RefusedError("is a count of something other than integers; keep the number itself", counter) from None


def _random_state(value: random.Random) -> tuple[int, bytes, float | None]:
    refuse_attributes(value, own="gauss_next".__eq__)
    version, words, gauss = value.getstate()
    return version, _TWISTER.pack(*words), gauss


def _random(state: tuple[int, bytes, float | None]) -> random.Random:
    value = random.Random(0)
    value.setstate((state[0], _TWISTER.unpack(state[1]), state[2]))
    return value


def _array(state: tuple[str, str, bytes]) -> Any:
    value = array.array(state[0], expect(state[2], bytes))
    if state[1] != sys.byteorder:
        value.byteswap()
    return value


# Only integers past 64 bits and text with lone surrogates come here.
_immutable(
    int,
    lambda value: value.to_bytes(value.bit_length() // 8 + 1, "little", signed=True),
    lambda state: int.from_bytes(expect(state, bytes), "little", signed=True),
)
_immutable(
    str, lambda value: value.encode("utf-8", "surrogatepass"), lambda state: state.decode("utf-8", "surrogatepass")
)
_immutable(complex, lambda value: (value.real, value.imag), lambda state: complex(*state))
_immutable(range, lambda value: (value.start, value.stop, value.step), lambda state: range(*state))
_immutable(slice, lambda value: (value.start, value.stop, value.step), lambda state: slice(*state), leaf=False)
_immutable(Decimal, lambda value: str(value).replace("e", "E"), Decimal)
_immutable(Fraction, Fraction.as_integer_ratio, lambda state: Fraction(state[0], expect(state[1], int)))
_immutable(UUID, _uuid_state, _uuid)
_immutable(dt.date, dt.date.toordinal, dt.date.fromordinal)
_immutable(dt.time, _clock, lambda state: dt.time(*state[:-1], fold=state[-1]), leaf=False)
_immutable(
    dt.datetime,
    lambda value: (value.year, value.month, value.day, *_clock(value)),
    lambda state: dt.datetime(*state[:-1], fold=state[-1]),
    leaf=False,
)
_immutable(dt.timedelta, lambda value: (value.days, value.seconds, value.microseconds), lambda s: dt.timedelta(*s))
_immutable(dt.timezone, lambda value: value.__getinitargs__(), lambda state: dt.timezone(*state))
_immutable(zoneinfo.ZoneInfo, _zone_key, zoneinfo.ZoneInfo)
for _path in (pathlib.PosixPath, pathlib.PurePosixPath, pathlib.PureWindowsPath):
    _immutable(_path, str, _path)

_immutable(re.Pattern, lambda value: (value.pattern, value.flags), lambda state: re.compile(*state))
for _constant in (Ellipsis, NotImplemented):
    _immutable(type(_constant), lambda _: None, partial(lambda constant, _: constant, _constant))

_add(bytearray, bytes, lambda state: bytearray(expect(state, bytes)), leaf=True)
_add(array.array, lambda value: (value.typecode, sys.byteorder, value.tobytes()), _array, leaf=True)
_add(random.Random, _random_state, _random, leaf=True)
save_by_name("python.Random", vars(random)["_inst"])
_add(itertools.count, _count_state, lambda state: itertools.count(*state), leaf=True)
_add(types.MappingProxyType, lambda value: gc.get_referents(value)[0], types.MappingProxyType, contents=())
_container(OrderedDict, _mapping_state, partial(_fill_mapping, OrderedDict.update))
_container(Counter, _mapping_state, partial(_fill_mapping, dict.update))
_container(defaultdict, _defaultdict_state, _fill_defaultdict, 1)
_container(deque, lambda value: (value.maxlen, list(value)), lambda it, s: it.__init__(expect(s[1], list), s[0]), 1)
_container(types.SimpleNamespace, vars, lambda blank, state: vars(blank).update(expect(state, dict)))
