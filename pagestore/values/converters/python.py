"""Converters for the standard library's types."""

import array
import datetime as dt
import pathlib
import random
import struct
import sys
import types
import zoneinfo
from collections import Counter, OrderedDict, defaultdict, deque
from collections.abc import Callable
from decimal import Decimal
from fractions import Fraction
from typing import Any
from uuid import UUID, SafeUUID

from pagestore.values.classes import refuse_attributes
from pagestore.values.converters import expect
from pagestore.values.registry import Converter, RefusedError, add_converter

_FACTORY_TYPES = list, dict, set, tuple, frozenset, int, float, bool, str, bytes, complex, Counter, deque, OrderedDict
_FACTORIES: dict[str | None, Any] = {None: None} | {factory.__name__: factory for factory in _FACTORY_TYPES}
_TWISTER = struct.Struct("<625I")


def _immutable(cls: type, to_state: Callable[[Any], Any], from_state: Callable[[Any], Any]) -> None:
    add_converter(Converter(f"python.{cls.__name__}", cls, to_state, from_state, mutable=False))


def _mutable(cls: type, to_state: Callable[[Any], Any], from_state: Callable[[Any], Any], **options: Any) -> None:
    add_converter(Converter(f"python.{cls.__name__}", cls, to_state, from_state, **options))


def _clock(value: dt.time | dt.datetime) -> tuple[Any, ...]:
    return value.hour, value.minute, value.second, value.microsecond, value.tzinfo, value.fold


def _zone_key(zone: zoneinfo.ZoneInfo) -> str:
    if zone.key is None:
        raise RefusedError("is a time zone read from a file, with no key to find it by; use ZoneInfo(key)", zone)
    return zone.key


def _mapping_state(value: dict[Any, Any]) -> dict[Any, Any]:
    refuse_attributes(value)
    return dict(value)


def _uuid_state(value: UUID) -> bytes | tuple[bytes, int]:
    return value.bytes if value.is_safe is SafeUUID.unknown else (value.bytes, value.is_safe.value)


def _uuid(state: bytes | tuple[bytes, int]) -> UUID:
    return UUID(bytes=state) if isinstance(state, bytes) else UUID(bytes=state[0], is_safe=SafeUUID(state[1]))


def _defaultdict_state(value: defaultdict[Any, Any]) -> tuple[str | None, dict[Any, Any]]:
    for name, factory in _FACTORIES.items():
        if factory is value.default_factory:
            return name, dict(value)
    raise RefusedError("is a defaultdict whose factory is code; use a built-in type such as list or int", value)


def _refill_defaultdict(blank: defaultdict[Any, Any], value: defaultdict[Any, Any]) -> None:
    blank.default_factory = value.default_factory
    blank.update(value)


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
_immutable(slice, lambda value: (value.start, value.stop, value.step), lambda state: slice(*state))
_immutable(Decimal, lambda value: str(value).replace("e", "E"), Decimal)
_immutable(Fraction, Fraction.as_integer_ratio, lambda state: Fraction(state[0], expect(state[1], int)))
_immutable(UUID, _uuid_state, _uuid)
_immutable(dt.date, dt.date.toordinal, dt.date.fromordinal)
_immutable(dt.time, _clock, lambda state: dt.time(*state[:-1], fold=state[-1]))
_immutable(
    dt.datetime,
    lambda value: (value.year, value.month, value.day, *_clock(value)),
    lambda state: dt.datetime(*state[:-1], fold=state[-1]),
)
_immutable(dt.timedelta, lambda value: (value.days, value.seconds, value.microseconds), lambda s: dt.timedelta(*s))
_immutable(dt.timezone, lambda value: value.__getinitargs__(), lambda state: dt.timezone(*state))
_immutable(zoneinfo.ZoneInfo, _zone_key, zoneinfo.ZoneInfo)
for _path in (pathlib.PosixPath, pathlib.PurePosixPath, pathlib.PureWindowsPath):
    _immutable(_path, str, _path)

_mutable(bytearray, bytes, lambda state: bytearray(expect(state, bytes)))
_mutable(array.array, lambda value: (value.typecode, sys.byteorder, value.tobytes()), _array)
_mutable(random.Random, _random_state, _random)
_mutable(
    OrderedDict, _mapping_state, lambda state: OrderedDict(expect(state, dict)), refill=OrderedDict.update, contents=()
)
_mutable(Counter, _mapping_state, lambda state: Counter(expect(state, dict)), refill=dict.update, contents=())
_mutable(
    defaultdict,
    _defaultdict_state,
    lambda state: defaultdict(_FACTORIES[state[0]], expect(state[1], dict)),
    refill=_refill_defaultdict,
    contents=(1,),
)
_mutable(
    deque,
    lambda value: (value.maxlen, list(value)),
    lambda state: deque(expect(state[1], list), state[0]),
    refill=lambda blank, value: blank.__init__(value, value.maxlen),
    contents=(1,),
)
_mutable(
    types.SimpleNamespace,
    lambda value: dict(vars(value)),
    lambda state: types.SimpleNamespace(**state),
    refill=lambda blank, value: blank.__dict__.update(vars(value)),
    contents=(),
)
