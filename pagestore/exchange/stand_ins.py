"""Types that take the place of an engine's own, so that the command line can carry their values without its code.

They stay registered until the process ends, so this is for short-lived programs only.
"""

import dataclasses
import enum
import types
from collections import namedtuple
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from operator import attrgetter
from typing import Any

from pagestore.errors import FormatError, UnsupportedValueError
from pagestore.values.registry import register, when_missing

_make_namedtuple: Any = namedtuple  # A type checker wants literal fields.


@contextmanager
def stand_ins() -> Iterator[None]:
    token = when_missing.set(_define)
    try:
        yield
    finally:
        when_missing.reset(token)


def _define(kind: str, name: str, fields: list[str]) -> None:
    module, _, qualified = name.partition(":")
    cls: Any
    try:
        if kind == "dataclass":
            cls = dataclasses.make_dataclass("StandIn", fields, init=False, eq=False)
        elif kind == "namedtuple":
            cls = _make_namedtuple("StandIn", fields, rename=True)
        elif kind == "enum":
            cls = types.new_class("StandIn", (enum.Flag,), {"metaclass": _OpenEnum})
        else:
            cls = dataclasses.make_dataclass("StandIn", ["state"], eq=False)
    except (TypeError, ValueError) as error:
        raise FormatError(f"{name!r} cannot have the fields {fields!r:.200}: {error}") from None
    if kind == "converted":
        register(cls, attrgetter("state"), cls, name=name)
    else:
        register(cls, name=name)
    cls.__module__, cls.__qualname__ = module, qualified  # The order in which a set is stored depends on these.


class _OpenEnum(enum.EnumType):
    """An enum that has whichever members it is asked for."""

    @property
    def __members__(cls) -> Any:
        return _members(cls)

    def __call__(cls, value: Any) -> Any:  # type: ignore[override]
        raise UnsupportedValueError(f"combined flags of {cls.__qualname__} need their class; pass --module")


class _Members(dict[str, Any]):
    def __init__(self, cls: type) -> None:
        self._cls = cls

    def __missing__(self, name: str) -> Any:
        member: Any = object.__new__(self._cls)
        member._name_, member._value_ = name, 0  # Only names are stored.
        return self.setdefault(name, member)


_members = cache(_Members)
