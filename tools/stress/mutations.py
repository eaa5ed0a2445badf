"""Seeded changes to bytes and to MessagePack records, of the kinds that break careless decoders."""

from random import Random
from typing import Any

import msgspec

_EDGES = (0, 1, 2, 3, 8, 63, 64, 255, 256, 2**16, 2**26, 2**31, 2**32 - 1, 2**63 - 1, 2**64 - 1)
_STRANGERS = (None, True, -1, -(2**63), float("nan"), float("inf"), "", "x", b"", b"x" * 32, [], [[]], {})


def mutated_bytes(chance: Random, data: bytes) -> bytes:
    changed = bytearray(data)
    for _ in range(chance.choice([1, 1, 2, 4])):
        # Lengths and layouts are mostly near the start.
        at = chance.randrange(min(len(changed), chance.choice([8, 24, 200, len(changed)])) + 1)
        match chance.randrange(6):
            case 0:
                del changed[at:]
            case 1:
                changed[at:at] = chance.randbytes(chance.randint(1, 9))
            case 2:
                del changed[at : at + chance.randint(1, 9)]
            case 3:
                width = chance.choice([1, 4, 8])
                changed[at : at + width] = chance.choice(_EDGES).to_bytes(8, "little")[:width]
            case _ if at < len(changed):
                changed[at] ^= 1 << chance.randrange(8)
    return bytes(changed)


def mutated_record(chance: Random, packed: bytes, may_be_invalid: bool = True) -> bytes:
    """Mostly valid MessagePack of nearly the right shape, which gets past a decoder's first checks."""
    if chance.random() < 0.1 and may_be_invalid:
        return mutated_bytes(chance, packed)
    holder = [msgspec.msgpack.decode(packed)]
    places, waiting = [], [holder]
    for container in waiting:
        for key in container if isinstance(container, dict) else range(len(container)):
            places.append((container, key))
            if isinstance(container[key], list | dict):
                waiting.append(container[key])
    container, key = chance.choice(places if may_be_invalid else places[1:])
    alike = [other[at] for other, at in places if type(other[at]) is type(container[key])]
    container[key] = msgspec.msgpack.decode(msgspec.msgpack.encode(_replacement(chance, container[key], alike)))
    return msgspec.msgpack.encode(holder[0])


def _replacement(chance: Random, value: Any, alike: list[Any]) -> Any:
    if chance.random() < 0.15:
        return chance.choice(_STRANGERS)
    if chance.random() < 0.4:
        return chance.choice(alike)
    match value:
        case int():
            return chance.choice([max(value - 1, -1), min(value + 1, _EDGES[-1]), -1, *_EDGES])
        case bytes() if _is_a_packed_list(value) and chance.random() < 0.8:
            return mutated_record(chance, value)
        case bytes():
            return chance.choice([b"", value[:-1], mutated_bytes(chance, value)])
        case list():
            return chance.choice([[], value[1:], value[:-1], value[::-1], value * 2, [[], *value]])
    return chance.choice(_STRANGERS)


def _is_a_packed_list(data: bytes) -> bool:
    try:
        return isinstance(msgspec.msgpack.decode(data), list)
    except (ValueError, TypeError, msgspec.DecodeError):
        return False
