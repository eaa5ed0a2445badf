"""Takes dataclasses apart and puts them together, without running any of their code."""

from itertools import repeat
from operator import attrgetter
from typing import Any

from pagestore.state.columns import exhaust
from pagestore.state.registry import slots_of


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
