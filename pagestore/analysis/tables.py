"""The values at some paths over a run as plain data, and as the columns of a table. It needs none of their classes."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from functools import partial
from typing import Any

from pagestore.analysis.numeric_parts import as_stored_array
from pagestore.analysis.plain import as_plain
from pagestore.errors import UnsupportedValueError
from pagestore.history.series import MISSING, read_series
from pagestore.history.stored_checkpoint import StoredCheckpoint
from pagestore.inspect.summary import plain
from pagestore.values.paths import Path, show_key
from pagestore.values.read.lazy_tree import Boxed, resolve
from pagestore.values.read.root import StoredRoot
from pagestore.values.read.source import decoding


def plain_series(
    checkpoints: Sequence[StoredCheckpoint], paths: Sequence[Path]
) -> Iterator[tuple[StoredCheckpoint, list[Any]]]:
    """Each checkpoint with its value at each path, as lists, dicts and scalars, or as `MISSING`."""
    for checkpoint, values in read_series(checkpoints, [partial(_look, path) for path in paths]):
        yield checkpoint, [value if value is MISSING else as_plain(value) for value in values]


def cells_of(name: str, value: Any) -> Iterator[tuple[str, Any]]:
    """Each scalar in a plain value, with the title of its column."""
    if type(value) is dict:
        for key, item in value.items():
            yield from cells_of(f"{name}.{key}" if str(key).isidentifier() else f"{name}[{show_key(key)}]", item)
    elif type(value) is list:
        for index, item in enumerate(value):
            yield from cells_of(f"{name}[{index}]", item)
    else:
        yield name, value


def _look(path: Path, root: StoredRoot) -> Any:
    """What cannot be built here, such as an instance of the engine's, is given in the form that it is stored in."""
    found = as_stored_array(root.find(path))
    if found.is_selection or found.array or not found.is_whole:
        return found
    with decoding():
        node = resolve(found.node)
        with suppress(UnsupportedValueError):
            if not isinstance(node, Boxed) or node.kind == "converted":
                return found.load()
        return plain(found.node)
