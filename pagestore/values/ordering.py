"""The order in which a set's members are stored, which must not depend on hash seeds or addresses."""

import struct
from collections.abc import Collection
from itertools import pairwise
from typing import Any

import numpy as np

from pagestore.records import pack
from pagestore.values.classes import attributes_of
from pagestore.values.columns import flatten, types_in
from pagestore.values.registry import RefusedError, converter_for, instance_kind


def sorted_members(members: Collection[Any]) -> list[Any]:
    listed = list(members)
    types = types_in(listed)
    if len(listed) < 2 or types in ({int}, {str}, {bytes}):
        return sorted(listed)
    if types == {tuple} and types_in(flatten(listed)) in ({int}, {str}):
        return sorted(listed)
    keyed = sorted(((_key(member, True), member) for member in listed), key=lambda pair: pair[0])
    for (key, member), (next_key, _) in pairwise(keyed):
        if key == next_key and b"\0opaque" in key and member == member:
            raise RefusedError(
                "is a set whose members differ only in identity or in mutable parts, so it has no stable order; "
                "use a list or a dict, or give each member an id field",
                members,
            )
    return [member for _, member in keyed]


def _key(value: Any, top: bool = False) -> bytes:
    """Equal for equal values. Mutable parts are left out, since they may lead anywhere, even back here."""
    cls = type(value)
    label = f"{cls.__module__}.{cls.__qualname__}".replace("__mp_main__", "__main__").partition("._")[0].encode()
    kind = instance_kind(cls)
    parts: list[bytes]
    if cls is float:
        parts = [struct.pack(">d", value)]
    elif cls is int:
        parts = [b"%x" % value]
    elif value is None or cls in (str, bytes, bool):
        parts = [ascii(value).encode()]
    elif kind == "enum":
        parts = [_key(value._name_), _key(value._value_)]
    elif cls is tuple or kind == "namedtuple":
        parts = [_key(item, top) for item in value]
    elif cls is frozenset:
        parts = sorted(_key(item, top) for item in value)
    elif isinstance(value, np.generic):
        parts = [value.dtype.str.encode(), ascii(value.item()).encode()]
    elif (converter := converter_for(cls)) and (top or not converter.mutable):
        state = converter.to_state(value)
        parts = [_key(tuple(state.items()) if type(state) is dict else tuple(state) if type(state) is list else state)]
        parts += [b"\0opaque"] * converter.mutable
    elif kind == "dataclass" and (top or ((frozen := cls.__dataclass_params__).frozen and frozen.eq)):
        parts = [_key(tuple(attributes_of([value])[0].items())), b"\0opaque"]
    else:
        parts = [b"\0opaque"]
    return pack([label, parts])
