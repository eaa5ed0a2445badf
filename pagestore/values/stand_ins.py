"""Values that hold a stored state in place of the object that it describes, and are saved again as that object.

With them a state can be edited or exported by a program that lacks its classes, or must not run their hooks.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import lru_cache
from operator import attrgetter
from typing import Any, ClassVar

from pagestore.values.handler import Handler

wanted: ContextVar[bool] = ContextVar("stand_ins_wanted", default=False)


class StandIn:
    """The base of the classes that `stand_in_handler` makes, one for each stored class."""

    __slots__ = ("__weakref__", "state")
    handler: ClassVar[Handler]
    state: Any

    def __repr__(self) -> str:
        return f"<{self.handler.name}>"


@contextmanager
def stand_ins() -> Iterator[None]:
    """Within this, a load gives a stand-in for whatever needs code that is missing or not trusted."""
    token = wanted.set(True)
    try:
        yield
    finally:
        wanted.reset(token)


@lru_cache(maxsize=4096)
def stand_in_handler(kind: Any, name: str, fields: tuple[str, ...], like: Handler | None = None) -> Handler:
    """A handler that loads a stored class as stand-ins, and saves those under that class's name again.

    `like` is the real handler, if there is one.
    """
    cls: Any = type("StandIn", (StandIn,), {"__slots__": ()})
    handler = cls.handler = Handler(
        kind,
        name,
        cls,
        attrgetter("state"),
        lambda _: cls(),
        lambda value, state: setattr(value, "state", state),
        fields=fields,
        mutable=like.mutable if like else kind not in ("enum", "namedtuple"),
        leaf=like.leaf if like else kind == "enum",
        passive=True,
        repeatable=True,
        private_arrays=bool(like and like.private_arrays),
        contents=like.contents if like else None,
    )
    return handler
