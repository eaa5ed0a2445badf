"""What a path means, how it is shown, and how it is followed and assigned to in live values.

A step is a key of a dict, an index of a sequence, or an attribute's name. If a value is stored as a state, the step is
looked up in certain parts of that state. Those parts are its *holders*, and `contents_of` gives their *places*: their
own paths within the state. A slice of a collection takes several items, and the steps after it are taken in each of
them. Stored values follow the same rules, in `read.finding`.
"""

import enum
import re
import reprlib
import warnings
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from operator import setitem
from types import FunctionType
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from pagestore.errors import NotFoundError, PagestoreError, UnsupportedValueError, UsageError
from pagestore.values.classifier import handler_of
from pagestore.values.handler import HOOKED_KINDS, Handler
from pagestore.values.handlers import USER, Placeholder, own_converter
from pagestore.values.instances import Attributes
from pagestore.values.stand_ins import StandIn
from pagestore.values.trust import FULL_TRUST

Path: TypeAlias = tuple[Any, ...]

ATTRIBUTES = "__dict__"
"""The step to an object's attributes, for when its keys hide them."""

_KEYS = reprlib.Repr()
_KEYS.maxstring = _KEYS.maxother = _KEYS.maxlong = 2000
_KEYS.maxtuple = _KEYS.maxfrozenset = 100
_NO_SUCH_KEY = LookupError, TypeError, ValueError, NotImplementedError

# Places in the state of a value with hooks (see `hooks`). `_DROPPED` holds the attributes that those hooks left out.
_OWN_STATE, _LIST_ITEMS, DICT_ITEMS, _DROPPED = (2,), (3,), (4,), (7,)
_IN_REDUCED = (
    DICT_ITEMS,
    _LIST_ITEMS,
    _OWN_STATE,
    (*_OWN_STATE, 0),
    (*_OWN_STATE, 1),
    (*_OWN_STATE, "__dict__"),
    _DROPPED,
)
# Places in the state of an instance of a subclass of a built-in type.
PLAIN_COPY, _SUBCLASS_ATTRIBUTES = (0,), (1,)


class NeedsLiveValueError(UnsupportedValueError):
    """A path leads into a stand-in whose state says nothing about its keys."""

    def __str__(self) -> str:
        return "the path leads into a value that cannot be built here; replace that value whole"


class UnevenItemsError(NotFoundError):
    """Of the items that a slice takes, some have the rest of the path and others do not."""


@dataclass(frozen=True, repr=False)
class Described:
    """In a path, a key that is given by how it is shown, because it cannot be built again.

    A key that is only equal to itself, or whose class is missing, is shown with its place in its dict, as `Agent@17`.
    """

    text: str

    @property
    def position(self) -> int | None:
        found = re.fullmatch(r"[\w.<>]+ ?@ ?([0-9]{1,30})", self.text)
        return int(found[1]) if found else None

    def __repr__(self) -> str:
        return self.text


class _Several(NamedTuple):
    """What a slice takes of a collection: each item with its key or its index."""

    cls: type
    items: list[tuple[Any, Any]]


def as_path(path: object) -> Path:
    """A tuple or list of keys; anything else is a single key."""
    return tuple(path) if isinstance(path, tuple | list) else (path,)


def show_path(path: Sequence[Any], root: str = "state") -> str:
    """The path as Python's indexing, such as `state['people'][17]`."""
    return root + "".join(f"[{show_key(key)}]" for key in path)


def show_key(key: Any) -> str:
    """One step as it is written between brackets."""
    if isinstance(key, enum.Enum) and key._name_:
        return f"{type(key).__qualname__}.{key._name_}"
    if isinstance(key, StandIn) and type(key.state) is str and (key.handler.kind == "enum" or key.handler.leaf):
        return f"{short_name(key.handler.name)}.{key.state}" if key.handler.kind == "enum" else short_name(key.state)
    if isinstance(key, slice):
        ends = ["" if end is None else show_key(end) for end in (key.start, key.stop, key.step)]
        return ":".join(ends).removesuffix(":" * (key.step is None))
    if type(key) is tuple and any(isinstance(each, slice) or each is ... for each in key):
        return ", ".join("..." if each is ... else show_key(each) for each in key)
    if type(key) is tuple:
        return f"({', '.join(map(show_key, key))}{',' * (len(key) == 1)})"
    return key.__qualname__ if isinstance(key, type | FunctionType) else _KEYS.repr(key)


def short_name(name: str) -> str:
    """A stored name of a class, without its module."""
    return name.rpartition(":")[2].removeprefix(USER)


def no_such_path(path: Path) -> NotFoundError:
    return NotFoundError(f"there is no {show_path(path)}")


def contents_of(kind: str, name: str) -> tuple[Path, ...]:
    """The places in a state where a step is looked up, in order. With none, only the live value can be indexed."""
    if kind in ("object", "dataclass", "namedtuple") or name.startswith(USER):
        return ((),)
    if kind in HOOKED_KINDS:
        return () if name in ("builtins:function", "builtins:type", "builtins:code") else _IN_REDUCED
    if kind == "subclass":
        return PLAIN_COPY, _SUBCLASS_ATTRIBUTES
    converter = own_converter(name) if kind == "converted" else None
    if converter is None or converter.contents is None:
        return ()
    return (converter.contents,) if converter.contents else ((0,), (1,), ())  # A mapping's attributes come second.


def holds_attributes(kind: str, place: Path) -> bool:
    """Whether a dict at this place in a state holds the value's attributes."""
    if kind == "subclass":
        return place == _SUBCLASS_ATTRIBUTES
    return kind in HOOKED_KINDS and place in (_OWN_STATE, _DROPPED)


def holds_items(kind: str, name: str, place: Path) -> bool:
    """Whether a dict at this place in a state is the value's own mapping, which a slice goes through."""
    if kind in HOOKED_KINDS:
        return place == DICT_ITEMS
    return place == PLAIN_COPY if kind == "subclass" else kind == "converted" and not name.startswith(USER)


def part_of(state: Any, place: Path) -> Any:
    """What a live state has at one of those places, or None."""
    for step in place:
        fits = (
            type(state) is tuple and step < len(state) if type(step) is int else type(state) is dict and step in state
        )
        state = state[step] if fits else None
    return state


def follow(value: Any, path: Path, start: int = 0) -> Any:
    """The part of a live `value` at `path[start:]`."""
    for depth in range(start, len(path)):
        try:
            value = _step(value, path[depth])
        except _NO_SUCH_KEY:
            raise no_such_path(path[: depth + 1]) from None
        if isinstance(value, _Several):
            before, after = path[:depth], path[depth + 1 :]
            parts = [follow(item, (*before, key, *after), depth + 1) for key, item in value.items]
            if value.cls is dict:
                return dict(zip([key for key, _ in value.items], parts, strict=True))
            return tuple(parts) if value.cls is tuple else parts
    return value


def assign(state: Any, path: Path, value: Any) -> None:
    """Set the part of a live state at `path`, which is not empty."""

    def put(holder: Any, key: Any) -> None:
        if isinstance(holder, np.ndarray) and holder.dtype.kind in "iub" and isinstance(value, float) and value % 1:
            raise ValueError(f"an array of {holder.dtype} cannot hold {value}")
        _put(holder, key, value)

    _change(state, path, "set", put)


def _put(holder: Any, key: Any, value: Any) -> None:
    assign_item = None if isinstance(holder, _AttributesOf) else handler_of(holder).put
    (assign_item or setitem)(holder, key, value)


def remove(state: Any, path: Path) -> None:
    """Delete the part of a live state at `path`, which is not empty."""
    follow(state, path)
    _change(state, path, "delete", lambda holder, key: holder.__delitem__(key))


def _change(state: Any, path: Path, verb: str, change: Any) -> None:
    """Call `change(container, key)` for the path's last step. `verb` is for error messages."""
    owners = [state]
    for depth in range(1, len(path)):
        owners.append(follow(owners[-1], path[:depth], depth - 1))
        if isinstance(path[depth - 1], slice) and isinstance(_step(owners[-2], path[depth - 1]), _Several):
            raise UsageError(f"cannot {verb} {show_path(path)}: it names a part of several items; give a path for each")
    try:
        with warnings.catch_warnings(action="ignore"):  # pandas and SciPy warn of just what is put right here.
            # Indexing a frame, a sparse matrix or a slice gives a copy, which must be put back when it has changed.
            copies = [_step(owner, key) is not part for owner, key, part in zip(owners, path, owners[1:], strict=False)]
            if copies[-1:] == [True]:
                follow(owners[-1], path, len(path) - 1)
            change(*_place_for(owners[-1], path[-1], verb))
            while copies and copies.pop():
                part = owners.pop()
                _put(*_place_for(owners[-1], path[len(owners) - 1], "set"), part)
    except PagestoreError:
        raise
    except LookupError:
        raise no_such_path(path) from None
    except (TypeError, ValueError, AttributeError, OverflowError, NotImplementedError) as error:
        raise UsageError(f"cannot {verb} {show_path(path)}: {error}") from None


class _AttributesOf:
    """An instance's attributes as items."""

    def __init__(self, instance: Any) -> None:
        self._instance = instance

    def __setitem__(self, name: str, value: Any) -> None:
        Attributes(type(self._instance)).update(self._instance, {name: value})

    def __delitem__(self, name: str) -> None:
        Attributes(type(self._instance)).remove(self._instance, name)


def _place_for(owner: Any, key: Any, verb: str) -> tuple[Any, Any]:
    """The container to change, and the key in it. A new key goes into a mapping, and never becomes an attribute."""
    owner = _opened(owner)
    handler = handler_of(owner)
    # A real container's state is a copy, and the container can be changed directly.
    is_container = not isinstance(owner, StandIn) and handler.kind == "converted" and hasattr(owner, "__setitem__")
    holders = {} if is_container else dict(_holders(owner, handler))
    if handler.kind == "namedtuple" or (holders and not handler.mutable):
        raise TypeError(f"a {short_name(handler.name)} cannot be changed; replace it whole")
    if handler.kind == "dataclass" and (verb == "delete" or _is_frozen(owner)):
        raise TypeError(f"it is a field of the {'frozen ' * _is_frozen(owner)}dataclass {short_name(handler.name)}")
    for holder in holders.values():
        with suppress(*_NO_SUCH_KEY):
            _index(holder, key)
            is_attribute = type(holder) is dict and not isinstance(owner, StandIn) and handler.kind != "converted"
            return (_AttributesOf(owner), key) if is_attribute else (holder, _live_key(holder, key))
    if not holders and isinstance(owner, StandIn):
        raise NeedsLiveValueError
    if not holders:
        return owner, _live_key(owner, key)
    place, holder = next(iter(holders.items()))
    if handler.is_attributes or place[:1] in (_OWN_STATE, _DROPPED) or not isinstance(owner, StandIn):
        raise KeyError(key)
    return holder, _live_key(holder, key)


def _is_frozen(instance: Any) -> bool:
    return not isinstance(instance, StandIn) and bool(type(instance).__dataclass_params__.frozen)


def _holders(value: Any, handler: Handler) -> Iterator[tuple[Path, Any]]:
    """Each holder of a live value, with its place."""
    if places := contents_of(handler.kind, handler.name):
        with FULL_TRUST.applied():
            state = handler.to_state(value)
        for place in places:
            holder = _opened(part_of(state, place))
            if holder is not None and (len(place) < 2 or type(holder) is dict):
                yield place, holder


def _opened(value: Any) -> Any:
    """The value behind any placeholders."""
    while isinstance(value, Placeholder) and (inner := value.opened()) is not value:
        value = inner
    return value


def _step(value: Any, key: Any) -> Any:
    """The part of a live value at one step, or `_Several` for a slice of a collection."""
    value = _opened(value)
    handler = handler_of(value)
    if handler.kind == "namedtuple" and isinstance(key, str):
        key = handler.fields.index(key)
    holders = dict(_holders(value, handler))
    for place, holder in holders.items():
        if not (isinstance(key, slice) and type(holder) is dict) or holds_items(handler.kind, handler.name, place):
            with suppress(*_NO_SUCH_KEY):
                # A subclass of ndarray is stored with a plain copy, but a part of it is of its own class.
                return (
                    _index(value, key) if isinstance(value, np.ndarray) and place == PLAIN_COPY else _step(holder, key)
                )
    for place, holder in holders.items() if type(key) is str and key == ATTRIBUTES else ():
        if type(holder) is dict and holds_attributes(handler.kind, place):
            return holder
    if handler.kind in ("object", "dataclass", "hooked", "reduced"):
        raise KeyError(key)
    if isinstance(value, StandIn):
        raise KeyError(key) if contents_of(handler.kind, handler.name) else NeedsLiveValueError
    if isinstance(key, slice) and handler.kind == "container" and type(value) is handler.cls:
        with suppress(KeyError, TypeError):  # From Python 3.12 on, a slice can be a dict's key.
            if type(value) is dict:
                return value[key]
        return _Several(handler.cls, _items_at(value, key))
    return _index(value, key)


def _items_at(collection: Any, positions: slice) -> list[tuple[Any, Any]]:
    if type(collection) is dict:
        return list(collection.items())[positions]
    if type(collection) in (set, frozenset) and positions != slice(None):
        raise KeyError(positions)
    items = collection if type(collection) in (list, tuple) else list(collection)
    return list(zip(range(len(items))[positions], items[positions], strict=True))


def _index(holder: Any, key: Any) -> Any:
    """`holder[key]`, except that it never adds a key to a defaultdict."""
    key = _live_key(holder, key)
    if isinstance(holder, Mapping) and key not in holder:
        raise KeyError(key)
    return holder[key]


def _live_key(holder: Any, key: Any) -> Any:
    """The key as the dict has it. That differs if `key` is a `Described`, or if the dict has a stand-in for it."""
    if type(holder) is not dict:
        return key
    if type(key) is Described and key.position is not None:
        return list(holder)[key.position]
    if type(key) is Described or (type(key) not in (str, int) and key not in holder):
        if any(isinstance(each, Placeholder) for each in holder):
            raise NeedsLiveValueError
        text = show_key(key)
        shown = (each for each in holder if type(key) is Described or isinstance(each, StandIn))
        key = next((each for each in shown if show_key(each) == text), key)
    if type(key) is Described:
        raise KeyError(key)
    return key
