"""Exports a state to a TOML, JSON, .npy or .npz file, and starts a run from one."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path as FilePath
from typing import Any, BinaryIO

import numpy as np

from pagestore.checkpoint import Checkpoint, as_stored
from pagestore.errors import ConflictError, FormatError, LimitError, UnsupportedValueError, UsageError
from pagestore.exchange import notation, numpy_files, text
from pagestore.run import Run
from pagestore.support.user_files import FileName, file_errors, new_file, open_existing
from pagestore.trees.drafts import Array
from pagestore.values.copies import fingerprint, state_hash
from pagestore.values.paths import Path, as_path, show_path
from pagestore.values.stand_ins import stand_ins

_FORMATS = "toml", "json", "npy", "npz"


def export(checkpoint: Checkpoint, file: FileName, *, path: Any = (), overwrite: bool = False) -> str:
    """Write a checkpoint's state, or a part of it, to a file. It needs none of the state's classes, and runs no hook.

    Args:
        checkpoint: The checkpoint.
        file: Its extension chooses the format: .toml, .json, .npy or .npz.
        path: The part to write. By default, the whole state.
        overwrite: Whether to replace a file that exists.

    Returns:
        The `state_hash` that importing the file gives.

    Raises:
        NotFoundError: The state has no such path, or there is no folder for the file.
        UnsupportedValueError: The format cannot hold the value exactly, or the value has pickled code.
        LimitError: The value is too large, or nested too deeply, for text.
        UsageError: The extension is none of those, or the file exists.
    """
    format_of(file)
    at = as_path(path)
    if checkpoint.pickled and not at:
        raise UnsupportedValueError(
            f"step {checkpoint.step} has pickled parts, which are never exported; choose others with --path, or `pack`"
        )
    with stand_ins():  # So it needs no class, and runs no hook.
        value = checkpoint.load(at)
        if not at and fingerprint(value).equals(as_stored(checkpoint).fingerprint) is False:
            raise UnsupportedValueError(
                f"step {checkpoint.step} would not import to the same state with its types as they are defined here; "
                "export a part with --path"
            )
        return write_state(value, file, overwrite=overwrite, at=at)


def import_run(run: Run, state: Any, *, step: int = 0, time: float | None = None) -> Checkpoint:
    """Start a new run from a state, such as one that `read_state` gave.

    Args:
        run: A run that has no commit yet.
        state: Its first state.
        step: The step of that checkpoint.
        time: The simulated time of that checkpoint.

    Returns:
        The checkpoint.

    Raises:
        ConflictError: The run has begun already. It is left as it is.
        UnsupportedValueError: The state cannot be saved.
    """
    taken = ConflictError(f"run {run.name!r} already exists, and is unchanged; import under another name")
    if run.step is not None:
        raise taken
    try:
        with run.commit(step, time=time) as commit:
            commit.save(state)
            commit.mark_discontinuity()  # It follows from nothing, so whoever first resumes it says its parameters.
        assert commit.checkpoint is not None
        return commit.checkpoint
    except ConflictError:
        raise taken from None


def write_state(value: Any, file: FileName, *, overwrite: bool = False, at: Path = ()) -> str:
    """Write a live value to a file, which appears only once it has been read back and found the same.

    Args:
        value: The value.
        file: Its extension chooses the format: .toml, .json, .npy or .npz.
        overwrite: Whether to replace a file that exists.
        at: The value's path in its state, for error messages.

    Returns:
        The `state_hash` that importing the file gives.

    Raises:
        UnsupportedValueError: The format cannot hold the value exactly.
        LimitError: The value is too large, or nested too deeply, for text.
        UsageError: The extension is none of those, or the file exists.
    """
    kind = format_of(file)
    value = numpy_files.as_written(value) if kind in ("npy", "npz") else value
    expected = state_hash(value)
    with new_file(FilePath(file), overwrite=overwrite) as stream:
        written = _write(stream, kind, value, at)
        stream.flush()
        size = stream.tell()
        stream.seek(0)
        with _naming(file), stand_ins():
            again = _read(stream, kind, size)
        if state_hash(again) != expected:
            raise UnsupportedValueError(
                f"{_culprit(value, again, written, at)}, which a .{kind} file cannot hold; "
                "export a part of the state with --path, or use `pack`"
            )
    return expected


def read_state(file: FileName, *, max_bytes: int | None = None) -> Any:
    """Read the value in a file. The classes that it names must be imported or registered, and no package is trusted.

    Args:
        file: Its extension says the format: .toml, .json, .npy or .npz.
        max_bytes: The most that an .npy or .npz file may unpack to. By default an .npz may unpack to 256 MiB, or to
            50 times its size if that is more.

    Returns:
        The value.

    Raises:
        NotFoundError: There is no such file.
        FormatError: The file is malformed. The message has the line or the path.
        LimitError: The file is too large, or nested too deeply.
        UnsupportedValueError: It names a class that is missing, or code that would need trust.
        UsageError: The extension is none of those.
    """
    with reading(file) as (stream, kind):
        return _read(stream, kind, max_bytes)


def format_of(file: FileName) -> str:
    kind = FilePath(file).suffix.lower().removeprefix(".")
    if kind not in _FORMATS:
        raise UsageError(f"the name {os.fspath(file)!r} must end in .toml, .json, .npy or .npz, to say its format")
    return kind


@contextmanager
def reading(file: FileName) -> Iterator[tuple[BinaryIO, str]]:
    """Open a file, and give it with its format. Errors inside the block get the file's name."""
    kind = format_of(file)
    with open_existing(FilePath(file)) as stream, file_errors(FilePath(file), "read"), _naming(file):
        yield stream, kind


def read_tree(stream: BinaryIO, kind: str, max_bytes: int | None) -> Any:
    """What a file holds: its arrays, or its text as dicts and lists with the "$" notation still in them."""
    if kind in ("toml", "json"):
        return text.read_toml(stream) if kind == "toml" else text.read_json(stream)
    return numpy_files.read_npy(stream, max_bytes) if kind == "npy" else numpy_files.read_npz(stream, max_bytes)


def _read(stream: BinaryIO, kind: str, max_bytes: int | None) -> Any:
    tree = read_tree(stream, kind, max_bytes)
    return notation.Reader().value(tree) if kind in ("toml", "json") else tree


@contextmanager
def _naming(file: FileName) -> Iterator[None]:
    try:
        yield
    except (FormatError, LimitError) as error:
        raise type(error)(f"{os.fspath(file)!r}: {error}") from None


def _write(stream: BinaryIO, kind: str, value: Any, path: Path) -> list[tuple[Path, Array]]:
    """Write the value, and return the arrays that were met, each with its path."""
    if kind in ("npy", "npz"):
        return (
            numpy_files.write_npy(stream, value, path) if kind == "npy" else numpy_files.write_npz(stream, value, path)
        )
    writer = notation.Writer("toml" if kind == "toml" else "json")
    tree = writer.document(value, path)
    stream.write((text.toml_text(tree) if kind == "toml" else text.json_text(tree)).encode())
    return writer.arrays


def _culprit(value: Any, again: Any, written: list[tuple[Path, Array]], path: Path) -> str:
    """Says which part of a value did not come back the same from its file, as the start of a sentence."""
    owners: dict[int, Path] = {}
    for where, array in written:
        owner = array.base if isinstance(array.base, np.ndarray) else array
        if id(owner) in owners:
            return f"{show_path(where)} shares its memory with {show_path(owners[id(owner)])}"
        owners[id(owner)] = where
    while type(value) is type(again) and type(value) in (dict, list, tuple) and len(value) == len(again):
        keys = list(value) if type(value) is dict else range(len(value))
        ours, theirs = (list(side.values() if type(side) is dict else side) for side in (value, again))
        differing = (at for at in range(len(ours)) if state_hash(ours[at]) != state_hash(theirs[at]))
        if (at := next(differing, None)) is None:
            return f"{show_path(path)} has parts that share an object"
        value, again, path = ours[at], theirs[at], (*path, keys[at])
    return f"{show_path(path)} is a {type(value).__name__} with details"
