"""NumPy dtypes as plain data, and which of their bytes carry a value."""

import importlib
import re
from contextlib import suppress
from typing import Any

import numpy as np

from pagestore.pages.page import Octets
from pagestore.trees.drafts import Array
from pagestore.values.names import MissingCodeError

ML = "ml_dtypes"
"""The package that gives NumPy bfloat16, and the floats and integers of eight bits or fewer."""
_LONG_DOUBLES = np.longdouble, np.clongdouble
_X87_BYTES = 10
_SIMPLE = re.compile(r"[<>|=][?a-zA-Z]\d*(\[\w+\])?")


def describe(dtype: np.dtype[Any]) -> Any:
    """The dtype as plain data. Raises `TypeError` for one that cannot be rebuilt exactly."""
    if dtype.metadata:
        raise TypeError("its dtype carries metadata")
    if dtype.subdtype:
        return [describe(dtype.subdtype[0]), list(dtype.subdtype[1])]
    if dtype.fields is None or dtype.names is None:
        if is_ml(dtype) and dtype.isnative:
            return f"{ML}.{dtype.type.__name__}"
        if dtype.isbuiltin == 2 or dtype.kind not in "biufcmMSUVO":
            raise TypeError(f"its dtype {dtype} is not one of NumPy's own")
        return dtype.str if np.dtype(dtype.str).type is dtype.type else dtype.byteorder + dtype.char
    fields: list[Any] = [(name, *dtype.fields[name]) for name in dtype.names]
    if dtype.type not in (np.void, np.record) or any(
        not isinstance(title, str) for field in fields for title in field[3:]
    ):
        raise TypeError("its dtype has a scalar type of its own, or titles that are not text")
    return {
        "fields": [[name, describe(inner), *rest] for name, inner, *rest in fields],
        "itemsize": dtype.itemsize,
        "aligned": dtype.isalignedstruct,
    } | ({"record": True} if dtype.type is np.record else {})


def rebuild(description: Any, *, objects: bool = False) -> np.dtype[Any]:
    """The inverse of `describe`.

    A dtype with pointers is refused without `objects`: stored bytes must not become one.
    """
    dtype: np.dtype[Any]
    if isinstance(description, str) and description.startswith(f"{ML}."):
        dtype = _ml_dtype(description.removeprefix(f"{ML}."))
    elif isinstance(description, str):
        if not _SIMPLE.fullmatch(description) or description[1] in "aT":
            raise ValueError(f"{description!r} is not a dtype")
        dtype = np.dtype(description)
    elif isinstance(description, list):
        dtype = np.dtype((rebuild(description[0], objects=objects), tuple(description[1])))
    else:
        fields = description["fields"]
        layout: Any = {
            "names": [field[0] for field in fields],
            "formats": [rebuild(field[1], objects=objects) for field in fields],
            "offsets": [field[2] for field in fields],
            "titles": [field[3] if len(field) > 3 else None for field in fields],
            "itemsize": description["itemsize"],
        }
        dtype = np.dtype(layout, align=bool(description["aligned"]))
        dtype = np.dtype((np.record, dtype)) if description.get("record") else dtype
    if dtype.hasobject and not objects:
        raise ValueError("an array of bytes claims to hold objects")
    return dtype


def is_ml(dtype: np.dtype[Any]) -> bool:
    """Whether the dtype comes from the package ml_dtypes."""
    return dtype.type.__module__ == ML


def _ml_dtype(name: str) -> np.dtype[Any]:
    try:
        cls = vars(importlib.import_module(ML)).get(name)
    except ImportError:
        cls = None
    if not (isinstance(cls, type) and issubclass(cls, np.generic)):
        raise MissingCodeError(
            f"this state holds numbers of the dtype {name!r:.40}; install or upgrade {ML} to load it"
        )
    return np.dtype(cls)


def as_bits(name: str, itemsize: int) -> np.dtype[Any]:
    """A dtype for numbers that NumPy lacks, without ml_dtypes: one field of unsigned integers, named for the type."""
    return np.dtype([(name, f"<u{itemsize}")])


def name_of_bits(dtype: np.dtype[Any]) -> str | None:
    """The name that `as_bits` was given, if this is a float that it describes."""
    name = dtype.names[0] if dtype.names and len(dtype.names) == 1 else ""
    return name if name.startswith(("bfloat16", "float8_")) and dtype[0].kind == "u" else None


def as_numbers(array: Array) -> Array:
    """For looking at bfloat16 and the like: the same numbers in a dtype of NumPy's own. Other arrays are unchanged."""
    if (name := name_of_bits(array.dtype)) == "bfloat16":  # It is the upper half of a float32.
        return np.asarray(array[name].astype(np.uint32) << 16).view(np.float32)
    with suppress(MissingCodeError):
        array = array.view(_ml_dtype(name)) if name else array
    if not is_ml(array.dtype):
        return array
    kind = array.dtype.name
    return array.astype(np.int8 if "int" in kind else np.complex64 if "complex" in kind else np.float32)


def word_bytes(dtype: np.dtype[Any]) -> int:
    """The size of the numbers that an item is made of, for comparing and compressing."""
    size = {"c": dtype.itemsize // 2, "U": 4}.get(dtype.kind, dtype.itemsize)
    return next(width for width in (8, 4, 2, 1) if size % width == 0)


def significant_bytes(dtype: np.dtype[Any]) -> Octets | None:
    """A mask over one item that is 0 at its padding, or None if it has none."""
    if dtype.fields is None and dtype.type not in _LONG_DOUBLES:
        return None
    mask = _mask(dtype)
    return None if mask.all() else mask


def padding_bytes(dtype: np.dtype[Any]) -> int:
    """How many bytes of one item carry no value."""
    mask = significant_bytes(dtype)
    return 0 if mask is None else len(mask) - int(np.count_nonzero(mask))


def _mask(dtype: np.dtype[Any]) -> Octets:
    if dtype.subdtype:
        return np.resize(_mask(dtype.subdtype[0]), dtype.itemsize)
    mask = np.full(dtype.itemsize, 0xFF if dtype.fields is None else 0, np.uint8)
    for inner, offset, *_ in (dtype.fields or {}).values():
        mask[offset : offset + inner.itemsize] |= _mask(inner)
    if dtype.type in _LONG_DOUBLES and np.finfo(np.longdouble).nmant == 63:
        numbers = mask.reshape(-1, np.dtype(np.longdouble).itemsize)
        (numbers if dtype.isnative else numbers[:, ::-1])[:, _X87_BYTES:] = 0
    return mask
