"""Reads parts of many checkpoints of one run, in time and memory that follow what is asked for."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from numbers import Integral
from typing import Any, TypeAlias

from pagestore.errors import MissingPageError, NotFoundError, UsageError
from pagestore.history.stored_checkpoint import StoredCheckpoint
from pagestore.history.timeline import state_of
from pagestore.pages.bulk import BulkReader
from pagestore.values.paths import Path, UnevenItemsError, no_such_path
from pagestore.values.read.finding import Found, load_together
from pagestore.values.read.root import StoredRoot
from pagestore.values.trust import Trust

Look: TypeAlias = Callable[[StoredRoot], Any]
"""Gives what is wanted of one state: a `Found`, which is then loaded, or anything else, which is passed on."""

MISSING: Any = object()
"""In place of a part that a state does not have."""

_STEPS_AT_ONCE = 256
_BYTES_AT_ONCE = 32 << 20


def thinned(checkpoints: list[StoredCheckpoint], every: int | None) -> list[StoredCheckpoint]:
    """Those whose step is a multiple of `every`, as `keep_every` has it."""
    if every is None:
        return checkpoints
    if isinstance(every, bool) or not isinstance(every, Integral) or every < 1:
        raise UsageError(f"every is a number of steps, at least 1, and not {every!r}")
    kept = [checkpoint for checkpoint in checkpoints if checkpoint.step % every == 0]
    if checkpoints and not kept:
        first, last = checkpoints[0].step, checkpoints[-1].step
        raise NotFoundError(f"none of the checkpoints from step {first} to {last} is at a multiple of {every}")
    return kept


def values_at(checkpoints: Sequence[StoredCheckpoint], path: Path, *, allow_pickle: bool) -> dict[int, Any]:
    """By step, for those checkpoints that have the path. It is a `NotFoundError` if none has."""
    rows = read_series(checkpoints, [lambda root: root.find(path)], allow_pickle=allow_pickle)
    values = {checkpoint.step: value for checkpoint, (value,) in rows if value is not MISSING}
    if checkpoints and not values:
        raise NotFoundError(f"{no_such_path(path)} in any checkpoint of run {checkpoints[0].view.name!r}")
    return values


def read_series(
    checkpoints: Sequence[StoredCheckpoint], looks: Sequence[Look], *, allow_pickle: bool = False
) -> Iterator[tuple[StoredCheckpoint, list[Any]]]:
    """Each checkpoint with a value for each look. One that a writer prunes meanwhile is left out."""
    if not checkpoints:
        return
    view = checkpoints[0].view
    reader, trust = BulkReader(view.reader.source, view.reader.recent), Trust(view.trust, allow_pickle)
    done = 0
    while batch := checkpoints[done : done + _STEPS_AT_ONCE]:
        try:
            reader.source.prefetch([state_of(checkpoint.entry) for checkpoint in batch])
            rows = _read(((each, StoredRoot(reader, state_of(each.entry), trust)) for each in batch), looks)
        except MissingPageError:  # Only a checkpoint's own `read` can tell damage from a prune.
            for checkpoint in batch:
                with unless_absent():
                    yield checkpoint, checkpoint.read_state(partial(_read_one, checkpoint, looks), allow_pickle)
            done += len(batch)
        else:
            yield from zip(batch, rows, strict=False)
            done += len(rows)


@contextmanager
def unless_absent() -> Iterator[None]:
    """Ends the block if what it reads is not there. A part that only some items have is not simply absent."""
    try:
        yield
    except UnevenItemsError:
        raise
    except NotFoundError:
        pass


def _read_one(checkpoint: StoredCheckpoint, looks: Sequence[Look], root: StoredRoot) -> list[Any]:
    return _read([(checkpoint, root)], looks)[0]


def _read(roots: Iterable[tuple[StoredCheckpoint, StoredRoot]], looks: Sequence[Look]) -> list[list[Any]]:
    """The values of the first few roots. Their arrays are read together, so a page that they share is read once."""
    values: list[Any] = []
    arrays: dict[int, Found] = {}
    size = count = 0
    for checkpoint, root in roots:
        count += 1
        for look in looks:
            try:
                value = look(root)
                if isinstance(value, Found) and (array := value.array):
                    # Without its column, it does not keep the open state in memory.
                    arrays[len(values)], value = value._replace(node=replace(array, column=None, view=None)), None
                    size += array.cells.nbytes
                values.append(value.load() if isinstance(value, Found) else value)
            except UnevenItemsError as error:
                raise UnevenItemsError(f"at step {checkpoint.step}, {error}") from None
            except NotFoundError:
                values.append(MISSING)
        if size >= _BYTES_AT_ONCE:
            break
    for at, value in zip(arrays, load_together(list(arrays.values())), strict=True):
        values[at] = value
    return [values[row * len(looks) : (row + 1) * len(looks)] for row in range(count)]
