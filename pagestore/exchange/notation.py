"""Writes what TOML and JSON lack as tables with a "$" key, and reads those back. docs/files.md lists them."""

import datetime as dt
import math
import struct
from collections.abc import Callable
from decimal import Decimal
from typing import Any, Literal

import numpy as np

from pagestore.errors import FormatError, LimitError, PagestoreError, UnsupportedValueError
from pagestore.exchange.nested_lists import MAX_CELLS, describe_dtype, from_cells, from_hex, parse_dtype, to_cells
from pagestore.exchange.text import MAX_DEPTH, too_deep
from pagestore.trees.drafts import Array
from pagestore.values.classifier import Classifier, handler_of
from pagestore.values.handler import Handler
from pagestore.values.handlers import ARRAY, converter_named
from pagestore.values.nodes import ClassName
from pagestore.values.paths import Path, show_path
from pagestore.values.stored_handlers import stored_handler
from pagestore.values.trust import FULL_TRUST

_DOUBLE = struct.Struct(">d")
_FLOAT_NAMES = {_DOUBLE.pack(float(name)): name for name in ("nan", "-nan", "inf", "-inf")}
_STATE_TAGS = {"converted": "$object", "subclass": "$subclass", "hooked": "$hooked", "reduced": "$reduced"}
_CLOCKS: dict[str, Any] = {"$datetime": dt.datetime, "$date": dt.date, "$time": dt.time}


def tag_of(table: dict[str, Any]) -> str | None:
    """The key that makes a table notation, such as "$tuple", or None. A user's own key has "$$" in place of "$"."""
    return next((key for key in table if key.startswith("$") and not key.startswith("$$")), None)


def unescaped(key: str) -> str:
    return key.removeprefix("$")


def _is_text(value: Any) -> bool:
    return type(value) is str and (value.isascii() or value == value.encode(errors="replace").decode())


class Writer:
    """Turns one value into a tree that the format can hold."""

    def __init__(self, syntax: Literal["toml", "json"]) -> None:
        self.arrays: list[tuple[Path, Array]] = []
        self._toml = syntax == "toml"
        # By identity: the object, which keeps that identity its own, where it was first met, and its tree.
        self._met: dict[int, tuple[Any, Path, Any]] = {}
        self._open: set[int] = set()
        self._labels: dict[int, str] = {}
        self._cells = 0
        self._classifier = Classifier()

    def document(self, value: Any, path: Path) -> Any:
        """The tree for a whole file. `path` is the value's own, for error messages."""
        with FULL_TRUST.applied():
            tree = self._tree(value, path, 0)
        if self._labels:  # Only now is it known which values are met again.
            tree = self._labelled(tree, {id(self._met[key][2]): label for key, label in self._labels.items()})
        return {"$value": tree} if self._toml and not isinstance(tree, dict) else tree

    def _labelled(self, tree: Any, labels: dict[int, str]) -> Any:
        if isinstance(tree, dict):
            inner: Any = {key: self._labelled(item, labels) for key, item in tree.items()}
        else:
            inner = [self._labelled(item, labels) for item in tree] if isinstance(tree, list) else tree
        return {"$shared": labels[id(tree)], "value": inner} if id(tree) in labels else inner

    def _tree(self, value: Any, path: Path, depth: int) -> Any:
        cls = type(value)
        if cls is bool or _is_text(value):
            return value
        if value is None:
            return {"$none": True} if self._toml else None
        if cls is int:
            return value if -(2**63) <= value < 2**63 else {"$int": str(value) if abs(value) < 2**256 else hex(value)}
        if cls is float:
            if math.isfinite(value):
                return value
            name = _FLOAT_NAMES.get(bits := _DOUBLE.pack(value), "0x" + bits.hex())
            return value if self._toml and name in ("nan", "inf", "-inf") else {"$float": name}
        if depth > MAX_DEPTH // 3:
            raise LimitError(f"{show_path(path)} is nested too deeply for text; export a part of the state")
        if not self._classifier.of(value).mutable:
            return self._composite(value, path, depth)
        if id(value) in self._open:
            raise UnsupportedValueError(f"{show_path(path)} is part of a cycle, which text cannot hold; use `pack`")
        if id(value) in self._met:
            label = f"{len(self._labels) + 1}: {show_path(self._met[id(value)][1])}"
            return {"$same": self._labels.setdefault(id(value), label)}
        self._open.add(id(value))
        tree = self._composite(value, path, depth)
        self._open.remove(id(value))
        self._met[id(value)] = value, path, tree
        return tree

    def _composite(self, value: Any, path: Path, depth: int) -> Any:
        def part(item: Any, *key: Any) -> Any:
            return self._tree(item, (*path, *key), depth + 1)

        cls = type(value)
        if cls is dict:
            if all(map(_is_text, value)):
                return {"$" * key.startswith("$") + key: part(item, key) for key, item in value.items()}
            return {"$dict": [[part(key), part(item, key)] for key, item in value.items()]}
        if cls in (list, tuple):
            items = [part(item, index) for index, item in enumerate(value)]
            return items if cls is list else {"$tuple": items}
        if cls in (set, frozenset):
            return {f"${cls.__name__}": [part(member) for member in _in_order(value)]}
        if cls is bytes:
            return {"$bytes": value.hex()}
        if cls is complex:
            return {"$complex": [part(value.real), part(value.imag)]}
        if cls is Decimal:
            return {"$decimal": str(value)}
        if cls in _CLOCKS.values() and repr(cls.fromisoformat(value.isoformat())) == repr(value):
            return {f"${cls.__name__}": value.isoformat()}
        handler = self._classifier.of(value)
        if handler is ARRAY:
            self.arrays.append((path, value))
            return self._array("$array", value, path, depth)
        if handler.kind == "number":
            return self._array("$scalar", np.asarray(value), path, depth)
        if cls in (int, str):
            handler = converter_named(f"python.{cls.__name__}")
        state = self._classifier.state(handler, value)
        if handler.kind == "enum":
            return {"$enum": handler.name, "value": part(state)}
        if handler.kind == "namedtuple":
            return {"$namedtuple": handler.name, "fields": part(dict(zip(handler.fields, state, strict=True)))}
        if handler.kind == "dataclass" and tuple(state) != handler.fields:
            raise UnsupportedValueError(f"{show_path(path)} has other attributes than its fields; use `pack`")
        if handler.kind in ("dataclass", "object"):
            return {"$dataclass" if handler.kind == "dataclass" else "$instance": handler.name, "fields": part(state)}
        if handler.kind == "pickled":
            raise UnsupportedValueError(f"{show_path(path)} holds pickled code, which is never exported")
        return {_STATE_TAGS[handler.kind]: handler.name, "state": part(state)}

    def _array(self, tag: str, array: Array, path: Path, depth: int) -> dict[str, Any]:
        self._cells += array.size
        if self._cells > MAX_CELLS:
            raise LimitError(
                f"{show_path(path)} takes the file past {MAX_CELLS:,} array cells; "
                "export arrays to .npy or .npz, and the rest part by part with --path"
            )
        cells = to_cells(array)
        tree = {tag: [] if cells is None else self._tree(cells, path, depth), "dtype": describe_dtype(array.dtype)}
        if cells is None:
            tree |= {tag: array.tobytes().hex(), "hex": True}
        if tag == "$array" and (cells is None or not array.size):
            tree["shape"] = list(array.shape)
        if array.flags.f_contiguous and not array.flags.c_contiguous:
            tree["order"] = "F"
        if tag == "$array" and not array.flags.writeable:
            tree["writeable"] = False
        return tree


def _in_order(members: Any) -> list[Any]:
    return sorted(members, key=None if {*map(type, members)} <= {int, float} else repr)


class Reader:
    """Turns one tree back into a value. It imports nothing that the tree names."""

    def __init__(self) -> None:
        self._shared: dict[str, Any] = {}

    def value(self, tree: Any, path: Path = (), depth: int = 0) -> Any:
        """The value for a tree that is at `path` in its file."""
        if not isinstance(tree, dict | list):
            return tree
        if depth > MAX_DEPTH:
            raise too_deep()

        def part(item: Any, *key: Any) -> Any:
            return self.value(item, (*path, *key), depth + 1)

        if isinstance(tree, list):
            return [part(item, at) if isinstance(item, dict | list) else item for at, item in enumerate(tree)]
        tag = tag_of(tree)
        if tag is None:
            return {unescaped(key): part(item, unescaped(key)) for key, item in tree.items()}
        try:
            _check_keys(tag, tree)
            return self._tagged(tag, tree, part)
        except (PagestoreError, RecursionError, MemoryError):
            raise
        except Exception as error:  # A converter, given a state that a person wrote, can fail in any way.
            raise FormatError(f"{show_path(path)} is not a valid {tag!r:.40}: {error!s:.300}") from None

    def _tagged(self, tag: str, tree: dict[str, Any], part: Callable[..., Any]) -> Any:
        given = tree[tag]
        match tag:
            case "$value":
                return part(given)
            case "$none":
                if not given:
                    raise ValueError("it takes true")
                return None
            case "$int":
                return int(given, 0)
            case "$float":
                return _DOUBLE.unpack(bytes.fromhex(given[2:]))[0] if given.startswith("0x") else float(given)
            case "$bytes":
                return bytes.fromhex(given)
            case "$decimal":
                return Decimal(given)
            case "$complex":
                real, imaginary = part(given)
                return complex(real, imaginary)
            case "$datetime" | "$date" | "$time":
                return _clock(tag, given)
            case "$tuple":
                return tuple(part(given))
            case "$set" | "$frozenset":
                return (set if tag == "$set" else frozenset)(part(given))
            case "$dict":
                return _dict(given, part)
            case "$array" | "$scalar":
                return _array(tree, part(given), scalar=tag == "$scalar")
            case "$shared":
                value = part(tree["value"])
                if given in self._shared or not handler_of(value).mutable:
                    raise ValueError(f"{given!r} must name one mutable value, such as a list or an array")
                return self._shared.setdefault(given, value)
            case "$same":
                if given not in self._shared:
                    raise ValueError(f"no $shared value named {given!r} comes before it")
                return self._shared[given]
            case "$enum":
                return _handler("enum", given, []).build(part(tree["value"]))
            case "$object" | "$subclass" | "$hooked" | "$reduced":
                kind = next(kind for kind, known in _STATE_TAGS.items() if known == tag)
                return _handler(kind, given, []).build(part(tree["state"]))
        fields = part(tree["fields"])
        if tag == "$namedtuple":
            return _handler("namedtuple", given, list(fields)).build(tuple(fields.values()))
        if tag == "$dataclass":
            return _handler("dataclass", given, list(fields)).build(fields)
        return _handler("object", given, []).build(fields)


def _handler(kind: str, name: str, fields: list[str]) -> Handler:
    return stored_handler(kind, ClassName(name, fields))


_ARRAY_KEYS = "dtype", "shape", "order", "hex", "writeable"
# The type under each tag, and the key that it needs beside it.
_TAGS: dict[str, tuple[type, str | None]] = {
    **dict.fromkeys(("$value", "$array", "$scalar"), (object, None)),
    **dict.fromkeys(("$int", "$float", "$bytes", "$decimal", "$same", *_CLOCKS), (str, None)),
    **dict.fromkeys(("$complex", "$tuple", "$set", "$frozenset", "$dict"), (list, None)),
    **dict.fromkeys(("$dataclass", "$namedtuple", "$instance"), (str, "fields")),
    **dict.fromkeys(("$shared", "$enum"), (str, "value")),
    **dict.fromkeys(_STATE_TAGS.values(), (str, "state")),
    "$none": (bool, None),
}


def _check_keys(tag: str, tree: dict[str, Any]) -> None:
    if tag not in _TAGS:
        raise ValueError(f"there is no such notation; for a key of your own, write {'$' + tag!r:.40}")
    expected, needed = _TAGS[tag]
    if not isinstance(tree[tag], expected):
        raise ValueError(f"it takes a {expected.__name__}, not {tree[tag]!r:.40}")
    if needed and needed not in tree:
        raise ValueError(f"it needs {needed!r} beside it")
    if extra := tree.keys() - {tag, needed, *(_ARRAY_KEYS if tag in ("$array", "$scalar") else ())}:
        raise ValueError(f"{min(extra)!r} does not belong beside it")


def _clock(tag: str, text: str) -> Any:
    cls = _CLOCKS[tag]
    try:
        return cls.fromisoformat(text)
    except ValueError:
        example = {"$date": "2020-12-31", "$time": "23:59:00", "$datetime": "2020-12-31T23:59:00"}[tag]
        raise ValueError(f"{text!r:.40} is not a {cls.__name__} in ISO form, such as {example!r}") from None


def _dict(pairs: list[Any], part: Callable[..., Any]) -> dict[Any, Any]:
    result = {}
    for pair in pairs:
        if not isinstance(pair, list) or len(pair) != 2:
            raise ValueError(f"it takes [key, value] pairs, not {pair!r:.40}")
        if (key := part(pair[0])) in result:
            raise ValueError(f"the key {key!r:.40} is given twice")
        result[key] = part(pair[1], key)
    return result


def _array(tree: dict[str, Any], cells: Any, *, scalar: bool) -> Any:
    dtype = parse_dtype(tree["dtype"]) if "dtype" in tree else None
    shape = () if scalar else tuple(tree["shape"]) if "shape" in tree else None
    if tree.get("order", "C") not in ("C", "F"):
        raise ValueError('its order is "C" or "F"')
    if not tree.get("hex"):
        array = from_cells(cells, dtype, shape)
    elif dtype is None or shape is None:
        raise ValueError("hexadecimal cells need a dtype and a shape")
    else:
        array = from_hex(cells, dtype, shape)
    if scalar:
        return array[()]
    array = array.copy("F" if tree.get("order") == "F" else "C")
    array.flags.writeable = tree.get("writeable", True) is not False
    return array
