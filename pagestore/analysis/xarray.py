"""The `engine="pagestore"` of `xarray.open_dataset`: a run's arrays and numbers, lazily, along a `step` dimension."""

import os
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import zip_longest
from typing import Any

import numpy as np
import xarray
from blake3 import blake3
from xarray.backends import BackendArray, BackendEntrypoint, CachingFileManager
from xarray.core import indexing

from pagestore.analysis.variables import Variable, all_variables, named_variables
from pagestore.analysis.windows import read_window
from pagestore.errors import NotFoundError, UsageError
from pagestore.history.lookup import list_checkpoints
from pagestore.history.series import thinned
from pagestore.history.stored_checkpoint import StoredCheckpoint
from pagestore.run import Run, view_of
from pagestore.store import Store
from pagestore.store import open as open_store
from pagestore.trees.drafts import Array
from pagestore.values.path_text import parse_path, path_text
from pagestore.values.paths import Path, as_path, show_key, show_path

_MOST_BYTES_IN_ONE_CHUNK = 128 << 20
_COORDINATES = "step", "time"
_HISTORY = "pagestore_history"


class PagestoreBackend(BackendEntrypoint):
    """Opens a run of a pagestore store. xarray finds it by the name "pagestore"."""

    description = "Open a pagestore run's arrays and numbers, lazily, over its steps"

    def open_dataset(  # type: ignore[override]
        self,
        filename_or_obj: "str | os.PathLike[str] | Store",
        *,
        run: str | None = None,
        paths: Iterable[Any] | Mapping[str, Any] | None = None,
        start: int | None = None,
        stop: int | None = None,
        every: int | None = None,
        drop_variables: str | Iterable[str] | None = None,
    ) -> xarray.Dataset:
        """A dataset of the run's checkpoints as they are now. No array is read until its values are asked for.

        Args:
            filename_or_obj: A store's location, or an open `Store`, which closing the dataset leaves open.
            run: The run's name. It may be left out if the store has only one.
            paths: The parts of the state to take, each a tuple or text such as "people[:].wealth", or a dict of them
                by the names that they should have. By default, the arrays and numbers near the top of the state.
            start: The first step to take.
            stop: The step to end before.
            every: Take only the steps that are multiples of this.
            drop_variables: Names to leave out.

        Returns:
            A dataset whose variables all have `step` as their first dimension, with a `time` coordinate along it.

        Raises:
            UsageError: The store has several runs and none is named, or a path is malformed.
            NotFoundError: There is no such store or run, it has no such checkpoints, or none of them has a path.
            UnsupportedValueError: The values at one of `paths` do not make one array.
        """
        store = filename_or_obj if isinstance(filename_or_obj, Store) else _absolute(os.fspath(filename_or_obj))
        opened = CachingFileManager(_OpenRun, store, run, mode="r")
        try:
            dataset = _dataset(opened, _named(paths), start, stop, every)
        except BaseException:
            opened.close()
            raise
        dataset = dataset.drop_vars(drop_variables or [], errors="ignore")
        dataset.set_close(opened.close)
        return dataset

    def guess_can_open(self, filename_or_obj: object) -> bool:
        """Whether it is an open store, or a name that ends in ".pages"."""
        is_path = isinstance(filename_or_obj, str | os.PathLike)
        return isinstance(filename_or_obj, Store) or (is_path and str(filename_or_obj).rstrip("/").endswith(".pages"))


class _OpenRun:
    """What each process that reads the dataset opens once. xarray gives it a mode, as it would a file."""

    def __init__(self, store: str | Store, name: str | None, mode: str) -> None:
        self._own_store = None if isinstance(store, Store) else open_store(store, readonly=True)
        opened = self._own_store or store
        assert isinstance(opened, Store)
        try:
            self.run: Run = opened.run(_only_run(opened) if name is None else name, create=False)
        except BaseException:
            self.close()
            raise

    def close(self) -> None:
        if self._own_store:
            self._own_store.close()


class _Steps:
    """The checkpoints that a dataset was opened on, in a form that can be sent to other processes."""

    def __init__(self, opened: "CachingFileManager[_OpenRun]", checkpoints: Sequence[StoredCheckpoint]) -> None:
        self._opened = opened
        self.numbers = np.array([checkpoint.step for checkpoint in checkpoints], np.int64)
        self.ids = np.array([_short_id(checkpoint) for checkpoint in checkpoints], np.uint64)

    def read(self, variable: Variable, places: Array, key: tuple[Any, ...]) -> Array:
        """The variable at the steps with these places, in rising order."""
        with self._opened.acquire_context() as opened:
            return read_window(self._checkpoints(opened.run, places), variable, key)

    def _checkpoints(self, run: Run, places: Array) -> list[StoredCheckpoint]:
        steps: list[int] = self.numbers[places].tolist()
        is_dense = steps and steps[-1] - steps[0] < 16 * len(steps)
        spans = [(steps[0], steps[-1])] if is_dense else zip(steps, steps, strict=True)
        by_id = {
            _short_id(each): each for first, last in spans for each in list_checkpoints(view_of(run), first, last + 1)
        }
        for step, wanted in zip(steps, self.ids[places].tolist(), strict=True):
            if wanted not in by_id:
                raise NotFoundError(
                    f"step {step} of run {run.name!r} was pruned or replaced since it was opened; open it again"
                )
        return [by_id[wanted] for wanted in self.ids[places].tolist()]


class _LazyArray(BackendArray):
    def __init__(self, steps: _Steps, variable: Variable) -> None:
        self._steps, self._variable = steps, variable
        self.shape, self.dtype = (len(steps.numbers), *variable.shape), variable.dtype

    def __getitem__(self, key: indexing.ExplicitIndexer) -> Any:
        return indexing.explicit_indexing_adapter(key, self.shape, indexing.IndexingSupport.OUTER, self._read)

    def _read(self, key: tuple[Any, ...]) -> Array:
        wanted = np.arange(self.shape[0])[key[0]]
        places, order = np.unique(wanted, return_inverse=True)
        block = self._steps.read(self._variable, places, key[1:])
        return block if np.array_equal(places, wanted) else np.asarray(block[order.reshape(wanted.shape)])


class _Variable(xarray.Variable):
    """A variable whose Dask tasks are named by its checkpoints too.

    xarray names tasks by the arguments of `open_dataset` alone. A run that was started again would then have the same
    tasks as before, and Dask would give their old results.
    """

    __slots__ = ()

    def chunk(self, *arguments: Any, **options: Any) -> Any:
        if (for_dask := options.get("from_array_kwargs")) and for_dask.get("name"):
            options["from_array_kwargs"] = for_dask | {"name": for_dask["name"] + self.encoding.get(_HISTORY, "")}
        chunked = super().chunk(*arguments, **options)
        return xarray.Variable(chunked.dims, chunked.data, chunked.attrs, chunked.encoding)


class _Dimensions:
    """Names the axes, so that arithmetic lines up the arrays that belong together."""

    def __init__(self, taken: set[str]) -> None:
        self.coordinates: dict[Any, Any] = {}
        self._taken = taken
        self._names: dict[Any, Any] = {}
        self._lengths: dict[Any, int] = {}  # of the axes that came with names

    def of(self, variable: Variable) -> Iterator[Any]:
        """An axis keeps a name of its own where it can. Others share one if they have the same keys, or length."""
        repeats: Counter[int] = Counter()
        for axis, (length, own) in enumerate(zip_longest(variable.shape, variable.dimensions)):
            if (
                own is not None
                and own not in self._taken
                and not str(own).startswith("dim_")
                and self._lengths.setdefault(own, length) == length
            ):
                yield own
            elif axis == 0 and variable.rows:
                name = self._names.setdefault(("keys", *variable.rows), f"key_{len(self.coordinates)}")
                is_plain = set(map(type, variable.rows)) in ({int}, {str})
                self.coordinates[name] = list(variable.rows if is_plain else map(show_key, variable.rows))
                yield name
            else:
                repeats[length] += 1
                number = len(self._names) - len(self.coordinates)
                yield self._names.setdefault((length, repeats[length]), f"dim_{number}")


def _dataset(
    opened: "CachingFileManager[_OpenRun]",
    paths: dict[str, Path] | None,
    start: int | None,
    stop: int | None,
    every: int | None,
) -> xarray.Dataset:
    run = opened.acquire().run
    checkpoints = thinned(list_checkpoints(view_of(run), start, stop), every)
    if not checkpoints:
        raise NotFoundError(f"run {run.name!r} has no checkpoint{' in that range' * ((start, stop) != (None, None))}")
    if paths is None:
        found = all_variables(checkpoints)
        variables = dict(zip(_names([variable.path for variable in found]), found, strict=True))
    else:
        variables = dict(zip(paths, named_variables(checkpoints, list(paths.values())), strict=True))
    steps = _Steps(opened, checkpoints)
    history = blake3(steps.ids.tobytes()).hexdigest(16)
    dimensions = _Dimensions({*variables, *_COORDINATES})
    data = {}
    for name, variable in variables.items():
        array = _LazyArray(steps, variable)
        is_large = np.prod(array.shape, dtype=float) * variable.dtype.itemsize > _MOST_BYTES_IN_ONE_CHUNK
        data[name] = _Variable(
            ("step", *dimensions.of(variable)),
            indexing.LazilyIndexedArray(array),
            {"padded": "where it is smaller, masked or absent"} if variable.is_padded else {},
            {_HISTORY: history} | ({"preferred_chunks": {"step": 1}} if is_large else {}),
        )
    times = np.array([checkpoint.time for checkpoint in checkpoints], float)
    coordinates = {"step": steps.numbers, "time": ("step", times)} | dimensions.coordinates
    return xarray.Dataset(data, coordinates, {"run": run.name})


def _named(paths: Any) -> dict[str, Path] | None:
    """The `paths=` argument as parsed paths, by the names of their variables."""
    if paths is None:
        return None
    if isinstance(paths, tuple) and not all(isinstance(path, str | tuple | list) for path in paths):
        raise UsageError(f"paths= takes a list of paths, such as [{paths!r}]")
    given = list(paths.values() if isinstance(paths, Mapping) else [paths] if isinstance(paths, str) else paths)
    parsed = [parse_path(path) if isinstance(path, str) else as_path(path) for path in given]
    if isinstance(paths, Mapping) and (taken := set(_COORDINATES) & set(paths)):
        raise UsageError(f"{taken.pop()!r} is the name of a coordinate; give that path another")
    return dict(zip(paths if isinstance(paths, Mapping) else _names(parsed), parsed, strict=True))


def _names(paths: list[Path]) -> list[str]:
    texts = [path_text(path) or "state" for path in paths]
    # A state's own step or time must not take a coordinate's name, or another variable's.
    others = {text: show_path([text]) if f"state.{text}" in texts else f"state.{text}" for text in _COORDINATES}
    return [others.get(text, text) for text in texts]


def _absolute(location: str) -> str:
    """The location in a form that holds for Dask's workers, which may have another working folder."""
    return location if "://" in location else os.path.abspath(os.path.expanduser(location))


def _only_run(store: Store) -> str:
    if len(names := store.runs()) != 1:
        raise UsageError(
            f"say which run to open, with run=; the store has {', '.join(map(repr, names[:10])) or 'none'}"
        )
    return names[0]


def _short_id(checkpoint: StoredCheckpoint) -> int:
    return int(checkpoint.entry.id.hex()[:16], 16)
