"""Takes dataclasses and enum members apart and puts them together, without running any of their code."""

import enum
from collections.abc import Callable
from functools import reduce
from itertools import repeat
from operator import attrgetter, is_, or_
from typing import Any

from pagestore.values.columns import exhaust
from pagestore.values.registry import RefusedError, slots_of


def has_identity(cls: Any) -> bool:
    """Whether holding one instance of this dataclass in two places is part of a state."""
    return not (cls.__dataclass_params__.frozen and cls.__dataclass_params__.eq)


def attributes_of(instances: list[Any]) -> list[dict[str, Any]]:
    """All attributes, declared or not. Without slots these are the instances' own dicts."""
    cls = type(instances[0])
    slots = slots_of(cls)
    if not slots and cls.__dictoffset__:
        return list(map(vars, instances))
    if len(slots) > 1 and not cls.__dictoffset__:
        try:
            return list(map(dict, map(zip, repeat(slots), map(attrgetter(*slots), instances))))
        except AttributeError:  # A slot is empty.
            pass
    return [
        {name: getattr(instance, name) for name in slots if hasattr(instance, name)} | getattr(instance, "__dict__", {})
        for instance in instances
    ]


def refuse_attributes(*values: Any, own: Callable[[str], bool] = lambda _: False) -> None:
    """For values that are stored without their `__dict__`, apart from what their class keeps there."""
    for value in filter(vars, values):
        if names := [name for name in vars(value) if not own(name)]:
            raise RefusedError(
                f"is a {type(value).__name__} with the attribute {names[0]!r} set on it, which would be lost; "
                "keep that elsewhere in the state, or save with allow_pickle=True",
                value,
            )


def enum_parts(members: list[Any]) -> list[Any]:
    """Names, so that members may be renumbered. Combined flags give their unnamed bits and then their names."""
    named = type(members[0]).__members__
    names = list(map(attrgetter("_name_"), members))
    if all(map(is_, map(named.get, names), members)):
        return names
    return [name if named.get(name) is member else _flags(member) for name, member in zip(names, members, strict=True)]


def enum_member(cls: Any, part: Any) -> Any:
    """The inverse of `enum_parts`. Raises `KeyError` for a name that is gone."""
    if isinstance(part, str):
        return cls.__members__[part]
    if not issubclass(cls, enum.Flag) or type(part) is not tuple:
        raise TypeError(f"a member of {cls.__name__} has no name")
    return cls(reduce(or_, [cls.__members__[name]._value_ for name in part[1:]], part[0]))


def _flags(member: Any) -> tuple[Any, ...]:
    if not isinstance(member, enum.Flag):
        raise RefusedError(f"is not a named member of {type(member).__name__}; save its value instead", member)
    named = [flag for flag in type(member) if flag._value_ & member._value_]
    return member._value_ & ~sum(flag._value_ for flag in named), *(flag._name_ for flag in named)


def blank_instances(cls: type, count: int) -> list[Any]:
    return list(map(object.__new__, repeat(cls, count)))


def set_attributes(instances: list[Any], attributes: list[dict[str, Any]]) -> None:
    cls = type(instances[0])
    slots = slots_of(cls)
    if not slots and cls.__dictoffset__:
        exhaust(map(object.__setattr__, instances, repeat("__dict__"), attributes))
        return
    for name in slots:
        having = [row for row in zip(instances, attributes, strict=True) if name in row[1]]
        exhaust(map(object.__setattr__, [row[0] for row in having], repeat(name), [row[1].pop(name) for row in having]))
    if any(attributes):
        exhaust(map(dict.update, map(vars, instances), attributes))
