"""Applies a patch file to a run's newest state, as one new commit that says what it changed."""

import re
import reprlib
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path as FilePath
from typing import Any, NamedTuple

import numpy as np

from pagestore.checkpoint import Checkpoint, as_stored
from pagestore.errors import NotFoundError, UsageError
from pagestore.exchange.files import read_tree, reading
from pagestore.exchange.nested_lists import from_cells
from pagestore.exchange.notation import Reader, tag_of, unescaped
from pagestore.exchange.text import MAX_DEPTH, too_deep
from pagestore.history.journal import SAVE_THE_NEWEST_FIRST, require_no_events_after
from pagestore.history.writing.open_commit import OpenCommit
from pagestore.run import Run, open_run_of, view_of
from pagestore.support.user_files import FileName
from pagestore.values.copies import state_hash
from pagestore.values.paths import Path, as_path, follow, show_path
from pagestore.values.read.finding import find
from pagestore.values.read.lazy_tree import StoredValue
from pagestore.values.read.root import StoredRoot
from pagestore.values.stand_ins import stand_ins

EVENT_TYPE = "pagestore.edit"

_INDEXES = re.compile(r"-?[0-9]{1,30}(?:, ?-?[0-9]{1,30})*")
_DELETE, _ABSENT, _EMPTY_TABLE = object(), object(), object()
_REPR = reprlib.Repr()
_REPR.maxstring = _REPR.maxother = 80


class Change(NamedTuple):
    """One value that a patch changes.

    Attributes:
        path: Where it is, as text such as `state['params']['dt']`.
        before: A short description of the old value, or None if the patch adds it.
        after: A short description of the new value, or None if the patch deletes it.
    """

    path: str
    before: str | None
    after: str | None


class _Exactly(NamedTuple):
    """A value that replaces another as it is written, whatever the other's type."""

    value: Any


@dataclass(frozen=True)
class Correction:
    """What `edit` did or, in a dry run, would do.

    Attributes:
        changes: Each value that the patch changes. Those that it leaves as they were are not listed.
        checkpoint: The corrected checkpoint. None in a dry run, or if there are no changes.
    """

    changes: list[Change]
    checkpoint: Checkpoint | None


def edit(
    run: Run,
    patch: FileName,
    *,
    path: Any = (),
    reason: str = "",
    add: bool = False,
    dry_run: bool = False,
    max_bytes: int | None = None,
) -> Correction:
    """Merge a patch file into the run's newest state, and commit the result in that checkpoint's place.

    The new checkpoint has the same step, and its `corrected` is the old one. The journal gets an event that lists the
    changes. None of the state's classes is needed, and no hook runs.

    Args:
        run: The run to correct.
        patch: A .toml, .json, .npy or .npz file in the shape of the state, with only what changes.
        path: The part of the state that the patch is for. By default, all of it.
        reason: Why, for the journal's event.
        add: Whether the patch may name keys that the state lacks. Without it, a misspelt key is an error.
        dry_run: Only list the changes, and commit nothing.
        max_bytes: As for `read_state`.

    Returns:
        The changes, and the new checkpoint.

    Raises:
        NotFoundError: There is no such file, checkpoint, path or key.
        FormatError: The file is malformed.
        LimitError: The file is too large, or nested too deeply.
        UsageError: A value does not fit its place.
        ReplayError: The run has events after its newest checkpoint.
    """
    newest, root = run.checkpoint(), as_path(path)
    require_no_events_after(view_of(run), as_stored(newest).entry, cure=SAVE_THE_NEWEST_FIRST)
    with reading(patch) as (stream, kind), stand_ins():
        tree = read_tree(stream, kind, max_bytes)
        wanted = list(_leaves(tree, (), Reader() if kind in ("toml", "json") else None))

    def compare(stored: StoredRoot) -> list[tuple[Path, Any, Any]]:
        state = _State(stored.peek())
        found = (state.change(root, keys, value, add) for keys, value in wanted)
        return [change for change in found if change]

    with stand_ins():
        changes = as_stored(newest).read_state(compare)
    described = [Change(show_path(at), _short(old), _short(new)) for at, old, new in changes]
    if dry_run or not changes:
        return Correction(described, None)
    assignments = {at: new for at, _, new in changes if new is not _DELETE}
    # From the back, so that deleting one item of a list does not move the next.
    deletions = [at for at, _, new in changes if new is _DELETE]
    deletions.sort(key=lambda at: (len(at), at[-1] if type(at[-1]) is int else 0), reverse=True)
    event = {
        "type": EVENT_TYPE,
        "reason": reason,
        "patch": FilePath(patch).name,
        "corrects": newest.id,
        "changes": [change._asdict() for change in described],
    }

    def correct(commit: OpenCommit) -> None:
        commit.update(assignments, deletions)
        commit.append(event)  # No reducer is ever given it, since replay starts again from a correction.

    with open_run_of(run).changing(), stand_ins():
        return Correction(described, Checkpoint(open_run_of(run).checkpoint(None, None, correct, correcting=True)))


def _leaves(tree: Any, keys: tuple[str, ...], notation: Reader | None) -> Iterator[tuple[tuple[str, ...], Any]]:
    """Each value of a patch, with its keys. A plain table is merged key by key, and anything else is one value."""
    if len(keys) > MAX_DEPTH:
        raise too_deep()
    if isinstance(tree, dict) and not (notation and tag_of(tree)):
        if keys and not tree:
            yield keys, _EMPTY_TABLE
        for key, item in tree.items():
            yield from _leaves(item, (*keys, unescaped(key) if notation else key), notation)
    elif notation is None:
        yield keys, tree
    elif isinstance(tree, dict) and tree == {"$delete": True}:
        yield keys, _DELETE
    else:
        value = notation.value(tree, keys, len(keys))
        yield keys, _Exactly(value) if isinstance(tree, dict) and "$value" in tree else value


class _State:
    """The state that a patch is for. It reads only what the patch's paths lead to, and each thing on the way once."""

    def __init__(self, root: Any) -> None:
        self._places: dict[Path, Any] = {(): root}
        self._changed: set[Path] = set()
        self._new_tables: dict[Path, dict[str, Any]] = {}

    def change(self, root: Path, keys: tuple[str, ...], value: Any, add: bool) -> tuple[Path, Any, Any] | None:
        """The path that the keys mean, what is there, and what should be. None if those are the same."""
        path, exact = root, type(value) is _Exactly
        value = value.value if exact else value
        if self._at(path) is _ABSENT and (keys or not add):
            raise NotFoundError(f"there is no {show_path(path)}")
        for depth, text in enumerate(keys):
            key = next((key for key in _meanings(text) if self._at((*path, key)) is not _ABSENT), _ABSENT)
            if key is _ABSENT:
                return self._addition(path, keys[depth:], {} if value is _EMPTY_TABLE else value, add)
            if type(key) is int and key < 0 and isinstance(owner := self._loaded(path), list | np.ndarray):
                key += len(owner)
            path = (*path, key)
        if value is _EMPTY_TABLE:
            return None
        if path in self._changed:
            raise UsageError(f"the patch names {show_path(path)} twice")
        self._changed.add(path)
        old = self._loaded(path)
        if value is _DELETE:
            if not path:
                raise UsageError("a patch cannot delete the whole state; `pagestore delete` drops a run")
            return path, old, value
        if not path and not exact and isinstance(old, dict) and not isinstance(value, dict):
            raise UsageError("this patch would replace the whole state; name the part that it is for with --path")
        if not exact and type(value) in (list, np.ndarray, bool, int, float) and _is_tensor(old):
            # In place, so that it keeps its type and whatever else holds it, such as an optimizer.
            return None if old.tolist() == np.asarray(value).tolist() else ((*path, ...), old, value)
        in_array = bool(path) and isinstance(self._at(path[:-1]), np.ndarray)
        try:
            new = value if exact and not in_array else _like(old, value, in_array)
        except ValueError as error:
            raise UsageError(f"cannot set {show_path(path)}: {error}") from None
        return None if old is not _ABSENT and state_hash(old) == state_hash(new) else (path, old, new)

    def _addition(self, path: Path, keys: tuple[str, ...], value: Any, add: bool) -> tuple[Path, Any, Any] | None:
        """Like `change`, where the first of the `keys` is not in the state."""
        if value is _DELETE or not add:
            hint = "" if value is _DELETE else "; check its spelling, or pass --add (add=True) to add it"
            raise NotFoundError(f"there is no {show_path((*path, keys[0]))}{hint}")
        owner = self._loaded(path)
        if isinstance(owner, list | tuple | np.ndarray | np.generic | str | int | float | None):
            raise UsageError(f"{show_path(path)} is a {type(owner).__name__}, and takes no new key; replace it whole")
        numbered = isinstance(owner, dict) and bool(owner) and all(type(key) is int for key in owner)
        new = (*path, _meanings(keys[0])[-1] if numbered else keys[0])
        if len(keys) == 1:
            return new, _ABSENT, value
        # Later keys of the patch may go into the same new table, and fill it in.
        is_first = new not in self._new_tables
        table = inner = self._new_tables.setdefault(new, {})
        for key in keys[1:-1]:
            inner = inner.setdefault(key, {})
        inner[keys[-1]] = value
        return (new, _ABSENT, table) if is_first else None

    def _at(self, path: Path) -> Any:
        """A node of the lazy tree or, inside a value that is stored whole, the value."""
        if path not in self._places:
            owner = self._at(path[:-1])
            try:
                part = find(owner, path[-1:]) if isinstance(owner, StoredValue) else None
                if part and part.is_whole and not part.is_selection:
                    found = part.node
                else:
                    owner = self._loaded(path[:-1])
                    found = _ABSENT if isinstance(owner, str | bytes) else follow(owner, path[-1:])
            except (LookupError, NotFoundError):
                found = _ABSENT
            self._places[path] = found
        return self._places[path]

    def _loaded(self, path: Path) -> Any:
        if isinstance(place := self._at(path), StoredValue):
            self._places[path] = place.load()
        return self._places[path]


def _is_tensor(value: Any) -> bool:
    return isinstance(value, getattr(sys.modules.get("torch"), "Tensor", ()))


def _meanings(text: str) -> list[Any]:
    """The keys that a file's text may mean. Files have only text keys, so "17" may be 17, and "3,4" an array's cell."""
    if not _INDEXES.fullmatch(text):
        return [text]
    numbers = tuple(map(int, text.split(",")))
    return [text, numbers[0] if len(numbers) == 1 else numbers]


def _like(old: Any, new: Any, in_array: bool) -> Any:
    """The new value in the old one's type, where a plain number or list replaces a float, a tuple or an array."""
    if type(old) is np.ndarray or isinstance(old, np.generic):
        if in_array and isinstance(new, np.ndarray | np.generic):
            if (new.dtype, new.shape) != (old.dtype, old.shape):
                raise ValueError(f"it is {_short(old)}, inside an array, and the patch has {_short(new)}")
        elif not old.dtype.hasobject and (in_array or type(new) in (list, bool, int, float, complex)):
            is_scalar = isinstance(old, np.generic)
            array = from_cells(new, old.dtype, old.shape if in_array or is_scalar else None)
            if array.ndim != old.ndim:
                raise ValueError(f"it is {_short(old)}; give a list of as many dimensions, or a $value")
            return array[()] if is_scalar else array.copy("F" if np.isfortran(old) else "C")
    if isinstance(old, int | float | complex | np.number | np.bool_) and type(new) is str:
        raise ValueError(f"it is {_short(old)}, and {_short(new)} is text; leave out the quotes, or give a $value")
    if type(old) is float and type(new) is int and abs(new) <= 2**53:
        return float(new)
    return tuple(new) if type(old) is tuple and type(new) is list else new


def _short(value: Any) -> str | None:
    if value is _ABSENT or value is _DELETE:
        return None
    if isinstance(value, np.ndarray):
        return f"an array of {value.dtype} with the shape {value.shape}"
    if type(value) is int and abs(value) > 2**256:
        return f"an integer of {value.bit_length()} bits"
    return str(value) if isinstance(value, np.number) else _REPR.repr(value)
