"""NumPy's .npy and .npz files. Every size is checked before anything is allocated, and nothing is unpickled."""

import math
import os
import zipfile
import zlib
from collections import OrderedDict
from collections.abc import Iterator
from tokenize import TokenError
from typing import IO, Any, BinaryIO

import numpy as np
from numpy.lib import format as npy

from pagestore.errors import FormatError, LimitError, UnsupportedValueError
from pagestore.exchange.text import MAX_DEPTH, too_deep
from pagestore.trees.drafts import Array
from pagestore.values.classifier import handler_of
from pagestore.values.handlers import ARRAY_LIKE
from pagestore.values.paths import Path, show_path
from pagestore.values.trust import FULL_TRUST

MAX_MEMBERS = 100_000
# By default an .npz may unpack to this many bytes, or to this many times its own size.
_ALWAYS_ALLOWED_BYTES, _ALLOWED_GROWTH = 256 << 20, 50


def as_written(value: Any, depth: int = 0) -> Any:
    """The value as these files can hold it: with arrays for tensors, all writeable, and in C's or Fortran's order."""
    with FULL_TRUST.applied():
        handler = handler_of(value)
        if handler.name in ARRAY_LIKE and type(cells := handler.to_state(value)[0]) is np.ndarray:
            return cells.copy("A")
    if type(value) is np.ndarray:
        return value if value.flags.writeable and (value.flags.forc or value.ndim < 2) else value.copy("A")
    if type(value) in (dict, OrderedDict) and depth <= MAX_DEPTH:
        return {key: as_written(item, depth + 1) for key, item in value.items()}
    return value


def write_npy(stream: IO[bytes], value: Any, path: Path) -> list[tuple[Path, Array]]:
    """Write one array, and return it with its path."""
    if type(value) is not np.ndarray or value.dtype.hasobject:
        what = "an array of objects" if type(value) is np.ndarray else f"a {type(value).__name__}, not an array"
        raise UnsupportedValueError(
            f"{show_path(path)} is {what}; choose arrays with --path, or export to .toml or .json"
        )
    npy.write_array(stream, value, allow_pickle=False)
    return [(path, value)]


def write_npz(stream: BinaryIO, value: Any, path: Path) -> list[tuple[Path, Array]]:
    """Write a nest of dicts of arrays, and return each array with its path."""
    if type(value) is not dict:
        raise UnsupportedValueError(f"{show_path(path)} is not a dict of arrays; export one array to .npy")
    arrays = []
    with zipfile.ZipFile(stream, "w") as archive:
        for keys, item in _members(value, path, len(path)):
            with archive.open(zipfile.ZipInfo("/".join(keys[len(path) :]) + ".npy"), "w", force_zip64=True) as member:
                arrays += write_npy(member, item, keys)
    return arrays


def _members(table: dict[Any, Any], path: Path, start: int) -> Iterator[tuple[Path, Any]]:
    if len(path) - start > MAX_DEPTH:
        raise UnsupportedValueError(f"{show_path(path[: start + 3])} holds a cycle, or is nested too deeply")
    for key, item in table.items():
        if type(key) is not str or not key or not key.isprintable() or "/" in key:
            raise UnsupportedValueError(f"{show_path((*path, key))} has a key that cannot be a name in an .npz file")
        if type(item) is dict and item:
            yield from _members(item, (*path, key), start)
        else:
            yield (*path, key), item


def read_npy(stream: BinaryIO, max_bytes: int | None) -> Array:
    size = os.fstat(stream.fileno()).st_size
    _require_within(size, size if max_bytes is None else max_bytes)
    return _read_array(stream, size)


def read_npz(stream: BinaryIO, max_bytes: int | None) -> dict[str, Any]:
    """The file's arrays as a dict. Names with slashes become nested dicts."""
    if max_bytes is None:
        max_bytes = max(_ALWAYS_ALLOWED_BYTES, _ALLOWED_GROWTH * os.fstat(stream.fileno()).st_size)
    state: dict[str, Any] = {}
    try:
        with zipfile.ZipFile(stream) as archive:
            members = [member for member in archive.infolist() if not member.is_dir()]
            if len(members) > MAX_MEMBERS:
                raise LimitError(f"it holds more than {MAX_MEMBERS:,} arrays")
            _require_within(sum(member.file_size for member in members), max_bytes)
            for member in members:
                _place(state, member.filename, _read_member(archive, member))
    except (zipfile.BadZipFile, zlib.error, EOFError, NotImplementedError, ValueError, IndexError) as error:
        raise FormatError(f"it is not a whole .npz file ({error})") from None
    return state


def _read_member(archive: zipfile.ZipFile, member: zipfile.ZipInfo) -> Array:
    try:
        # Python does not bound what the other methods decompress in one call.
        if member.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED) or member.flag_bits & 1:
            raise FormatError("it is encrypted, or compressed in a way that NumPy does not write")
        if member.header_offset < 0:
            raise FormatError("it lies outside the file")
        with archive.open(member) as stream:
            return _read_array(stream, member.file_size)
    except FormatError as error:
        raise FormatError(f"{member.filename!r}: {error}") from None


def _place(state: dict[str, Any], name: str, array: Array) -> None:
    *parents, key = name.removesuffix(".npy").split("/")
    if len(parents) > MAX_DEPTH:
        raise too_deep()
    table: Any = state
    for parent in parents:
        table = table.setdefault(parent, {}) if isinstance(table, dict) else None
    if not isinstance(table, dict) or key in table:
        raise FormatError(f"the name {name!r} is given twice")
    table[key] = array


def _require_within(size: int, max_bytes: int) -> None:
    if size > max_bytes:
        raise LimitError(
            f"it unpacks to {size:,} bytes, over the limit of {max_bytes:,}; "
            "if you trust it, raise --max-bytes (max_bytes=)"
        )


def _read_array(stream: IO[bytes], size: int) -> Array:
    try:
        read_header = npy.read_array_header_1_0 if npy.read_magic(stream) == (1, 0) else npy.read_array_header_2_0
        shape, _, dtype = read_header(stream)
        if dtype.hasobject:
            raise FormatError("it holds pickled objects, which are never loaded; save numbers or fixed-width text")
        claimed, present = math.prod(shape) * dtype.itemsize, size - stream.tell()
        if claimed != present or not dtype.itemsize:
            raise FormatError(f"its header calls for {claimed:,} bytes of cells, and it has {present:,}")
        stream.seek(0)
        array: Array = npy.read_array(stream, allow_pickle=False)
    except (ValueError, TypeError, OverflowError, SyntaxError, TokenError) as error:
        raise FormatError(f"it is not a .npy array ({error!s:.200})") from None
    return array
