"""Many runs from one warm-up: forks them, hands them to an executor, and reads them as one table."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from concurrent.futures import Executor, Future
from contextlib import suppress
from functools import partial
from signal import SIGTERM, raise_signal
from typing import Any

from pagestore.checkpoint import as_stored
from pagestore.engines.recorded import archived
from pagestore.errors import NotFoundError, PagestoreError, UsageError
from pagestore.history.params import read_params
from pagestore.run import Run, open_run_of, view_of
from pagestore.store import open_store_of
from pagestore.support.awaitables import not_awaitable
from pagestore.support.names import checked_name, checked_step
from pagestore.surroundings.generators import derived_seed
from pagestore.values.copies import private_copy, state_hash
from pagestore.values.nodes import SCALAR_TYPES
from pagestore.values.paths import as_path, no_such_path
from pagestore.values.read.root import StoredRoot

_UNREAD_ARCHIVE = "pagestore.unread"  # the id of a checkpoint that a member reached without reading its parameters

Work = Callable[[Run, int], object]
Columns = Mapping[str, Any] | Iterable[str]


class EnsembleError(PagestoreError):
    """Some members of an ensemble did not get to the end. All that they committed is kept.

    Attributes:
        failures: The exception of each such member, by its name.
    """

    def __init__(self, failures: dict[str, BaseException]) -> None:
        super().__init__(failures)
        self.failures = failures

    def __str__(self) -> str:
        shown = "; ".join(f"{name!r}: {error!r}" for name, error in list(self.failures.items())[:3])
        return (
            f"{len(self.failures)} of the ensemble's runs failed ({shown}). "
            "All that was committed is kept, so advance it again to go on"
        )


class Ensemble(Mapping[str, Run]):
    """Many forks of one run, each with its parameters. As a mapping, it gives an up-to-date `Run` for each name.

    Making one forks the members that do not exist yet, and keeps the others as they are. See docs/ensembles.md.

    Args:
        warm_up: The run to fork.
        members: The parameters of each member, by its name.
        step: Where to fork. By default it is where the existing members were forked, or else the newest step.
        reseed: Give every random generator in a member's state a stream that follows from the member's name and
            parameters. Without it, all members go on with the warm-up's streams.

    Raises:
        ConflictError: A member exists with other parameters, or was forked from a warm-up that has been replaced.
        NotFoundError: The warm-up has no such step.
    """

    def __init__(
        self, warm_up: Run, members: Mapping[str, Any], step: int | None = None, *, reseed: bool = False
    ) -> None:
        if not isinstance(reseed, bool):
            raise UsageError(
                "an ensemble's reseed= is True or False; to vary the streams, vary the members' parameters"
            )
        if not isinstance(members, Mapping) or not members:
            raise UsageError("an ensemble's members are a mapping of one or more run names to their parameters")
        for name, params in members.items():
            private_copy(params, name=f"params of {checked_name(name, 'a run')!r}")
        self._warm_up = warm_up
        self._names = dict.fromkeys(members)
        existing = {name: run for name in members if (run := self[name]).step is not None}
        if step is None:  # The warm-up may have gone on since the first launch.
            step = next((run.origin.step for run in existing.values() if run.origin), warm_up.step)
        # Those that exist come first, so that a clash is refused before any run is made.
        for name in sorted(members, key=lambda name: name not in existing):
            seed = derived_seed(name, _identity(members[name])) if reseed else None
            warm_up.fork(name, step, params=members[name], reseed=seed, exist_ok=True)

    def unfinished(self, until: int) -> list[str]:
        """The names of the members that have no checkpoint at or after step `until`."""
        return [name for name, run in self.items() if run.checkpoint().step < checked_step(until)]

    def advance(self, work: Work, until: int, executor: Executor | None = None) -> None:
        """Take each unfinished member to step `until`, and wait for them all. One that fails does not stop the others.

        Args:
            work: `work(run, until)` advances one member, as a driver's `record` does. Its result is ignored.
            executor: Where to call `work`, such as a process pool. Without one the members run here, one by one.

        Raises:
            EnsembleError: Some members failed. Calling this again goes on from their last commits.
            UsageError: Members with different parameters ended in the same state, and nothing read those parameters.
        """
        if not callable(work):
            raise UsageError("work is a function of a run and a step, such as driver.record")
        launcher_id = open_store_of(self._warm_up.store).id
        tasks = {name: partial(_advance, work, self[name], until, launcher_id) for name in self.unfinished(until)}
        futures: dict[str, Future[None]] = {}
        failures: dict[str, BaseException] = {}
        try:
            for name, task in tasks.items():
                try:
                    if executor is None:
                        task()
                    else:
                        futures[name] = executor.submit(task)
                except Exception as error:
                    failures[name] = error
            for name, future in futures.items():
                if failure := future.exception():
                    failures[name] = failure
        finally:
            for future in futures.values():
                future.cancel()
        if failures:
            raise EnsembleError(failures) from next(iter(failures.values()))
        _require_no_repeats(self.values())

    def table(
        self, columns: Columns, start: int | None = None, stop: int | None = None, *, allow_pickle: bool = False
    ) -> dict[str, list[Any]]:
        """The function `table` for the members. `start` is by default the step at which they were forked.

        Raises:
            UsageError: Members with different parameters ended in the same state, and nothing read those parameters.
        """
        runs = list(self.values())
        _require_no_repeats(runs)
        if start is None and (origin := runs[0].origin):
            start = origin.step
        return table(runs, columns, start, stop, allow_pickle=allow_pickle)

    def __getitem__(self, name: str) -> Run:
        if name not in self._names:
            raise KeyError(name)
        return self._warm_up.store.run(name, environment=self._warm_up.declared_environment)

    def __iter__(self) -> Iterator[str]:
        return iter(self._names)

    def __len__(self) -> int:
        return len(self._names)

    def __repr__(self) -> str:
        return f"<Ensemble of {len(self)} forks of {self._warm_up.name!r}>"


def table(
    runs: Iterable[Run],
    columns: Columns,
    start: int | None = None,
    stop: int | None = None,
    *,
    allow_pickle: bool = False,
) -> dict[str, list[Any]]:
    """Read chosen values from the checkpoints of several runs, as columns for `pandas.DataFrame`.

    Args:
        columns: Keys of the state, or a mapping of column titles to paths.
        start, stop: There is a row for each checkpoint with `start <= step < stop`. None means no bound.
        allow_pickle: Load pickled code among those values, and trust every package.

    Returns:
        A list for each title: "run", "step", the parameters, and `columns`. A value that a state lacks is None.

    Raises:
        NotFoundError: No checkpoint has one of the paths.
        UsageError: A column is titled "run" or "step".
    """
    names = [columns] if isinstance(columns, str) else columns
    paths = dict(names) if isinstance(names, Mapping) else {name: name for name in names}
    if clash := paths.keys() & {"run", "step"}:
        raise UsageError(f"the table has its own column {min(clash)!r}; give yours a title, as in {{'title': path}}")
    rows: list[tuple[dict[str, Any], dict[str, Any]]] = []
    found: set[str] = set()
    for run in runs:
        params = _params_columns(run.params, {"run", "step", *paths})
        for checkpoint in run.checkpoints(start, stop):
            values = as_stored(checkpoint).read_state(partial(_values, paths), allow_pickle)
            rows.append(({"run": run.name, "step": checkpoint.step, **params}, values))
            found |= values.keys()
    if rows and (absent := [title for title in paths if title not in found]):
        raise NotFoundError(f"{no_such_path(as_path(paths[absent[0]]))} in any checkpoint of these runs")
    titles = dict.fromkeys(["run", "step", *(title for about, _ in rows for title in about)])
    described = {title: [about.get(title) for about, _ in rows] for title in titles}
    return described | {title: [values.get(title) for _, values in rows] for title in paths}


def _values(paths: dict[str, Any], root: StoredRoot) -> dict[str, Any]:
    values = {}
    for title, path in paths.items():
        with suppress(NotFoundError):
            values[title] = root.load(as_path(path))
    return values


def _params_columns(params: Any, taken: set[str]) -> dict[str, Any]:
    named = params if isinstance(params, Mapping) else {} if params is None else {"params": params}
    return {f"params.{key}" if key in taken else key: value for key, value in named.items()}


def _advance(work: Work, run: Run, until: int, launcher_id: bytes) -> None:
    """One member's task, which may run in another process. It returns nothing, so that no state travels back."""
    if open_store_of(run.store).id == launcher_id:
        _work_on(work, run, until)
        return
    try:
        with run.store:  # Unpickling the run opened the store for this task alone.
            _work_on(work, run, until)
    except SystemExit as stop:
        if stop.code == 128 + SIGTERM:  # A pool would catch this and wait for ever for the worker that it told to end.
            raise_signal(SIGTERM)
        raise


def _work_on(work: Work, run: Run, until: int) -> None:
    not_awaitable(work(run, until), "an ensemble's work", "advance the ensemble outside the event loop")
    run.refresh()
    if not open_run_of(run).params_were_read and view_of(run).timeline.params:
        # That nothing read the parameters is stored, so that a later launch, or a table, knows it too.
        with run.commit(run.step) as commit:
            commit.retain(_UNREAD_ARCHIVE, run.checkpoint().id)


def _require_no_repeats(runs: Iterable[Run]) -> None:
    """Raise if two members are the same simulation by mistake: their parameters differ, but had no effect."""
    by_state: dict[tuple[int, str], Run] = {}
    for run in runs:
        last = run.checkpoint()
        if run.origin and last.step > run.origin.step and archived(run, _UNREAD_ARCHIVE) == last.id:
            twin = by_state.setdefault((last.step, last.state_hash), run)
            if _identity(read_params(view_of(twin))) != _identity(read_params(view_of(run))):
                raise UsageError(
                    f"members {twin.name!r} and {run.name!r} have different parameters, which nothing read, and the "
                    f"very same state at step {last.step}. Delete the members, and then use Ensemble(..., reseed=True) "
                    "for a stream each, or read run.params or context.params in the model"
                )


def _identity(params: Any) -> Any:
    """The same for parameters that differ only in the order of their keys."""
    if type(params) is dict:
        return sorted((repr(key), _identity(value)) for key, value in params.items())
    return repr(params) if type(params) in SCALAR_TYPES else state_hash(params)
