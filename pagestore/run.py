"""A handle on a run, which is a named timeline of checkpoints and records."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from itertools import takewhile
from typing import TYPE_CHECKING, Any, Literal, TypeVar, overload

from pagestore.checkpoint import Checkpoint, PendingSave
from pagestore.commit import Commit
from pagestore.errors import ConflictError, NotFoundError, UsageError
from pagestore.history import lookup, series
from pagestore.history.archives import ArchiveParticipant
from pagestore.history.decisions import Decisions
from pagestore.history.environment import Environment
from pagestore.history.journal import JournalEntry, Reducer, read_journal
from pagestore.history.outbox import Outbox
from pagestore.history.params import read_params
from pagestore.history.pruning import PruneReport
from pagestore.history.retention import Retention, retention_of
from pagestore.history.timeline import Origin
from pagestore.history.view import View
from pagestore.history.writing import forking, launching, migrating, trimming
from pagestore.history.writing.open_run import OpenRun
from pagestore.history.writing.resuming import part_at_a_load
from pagestore.support.awaitables import not_awaitable
from pagestore.support.backoff import Backoff
from pagestore.support.names import checked_name, checked_step
from pagestore.values.paths import as_path

if TYPE_CHECKING:
    from pagestore.store import Store

Result = TypeVar("Result")


class Run:
    """A handle on a run. Get one from `store.run(name)`. It can be pickled for other processes.

    Its view of the run moves only with its own commits and `refresh`. Any call that changes the run is durable when it
    returns, and may raise these:

        ConflictError: Someone else has changed the run since this handle read it. Nothing was applied.
        CommitUnknownError: The connection was lost at the last moment. Call `refresh` and look.
        BackendError: The disk or the service failed or refused. Nothing was applied.

    Attributes:
        name: The run's name.
        store: The store that it is in.
        declared_environment: What `store.run` was given as `environment=`.
    """

    def __init__(self, store: "Store", opened: OpenRun) -> None:
        self.store = store
        self.name = opened.name
        self.declared_environment = opened.author.environment
        self._open = opened

    @property
    def step(self) -> int | None:
        """The newest step, counting background saves that are under way; None in a new run."""
        return self._open.step

    @property
    def time(self) -> float | None:
        """The latest simulated time that a commit gave."""
        return (self._open.redo or self._open.view.timeline).time

    @property
    def origin(self) -> Origin | None:
        """The `run` and the `step` that this one was forked from."""
        return self._open.view.timeline.origin

    @property
    def params(self) -> Any:
        """The parameters that it was started or forked with, or None."""
        self._open.params_were_read = True
        return read_params(self._open.view)

    @property
    def environment(self) -> Environment | None:
        """The environment of the newest commit."""
        return self._open.view.read(lambda view: view.context.environment)

    @property
    def retention(self) -> Retention | None:
        """The standing policy that `set_retention` gave it."""
        return self._open.view.timeline.retention

    @property
    def decisions(self) -> Decisions:
        """A read-only mapping of the records that `commit.decide` has added."""
        view, redo = self._open.view, self._open.redo
        return Decisions(view, redo.decisions if redo else view.timeline.decisions.end.size)

    @property
    def outbox(self) -> Outbox:
        """The effects that `commit.emit` has added, and which of them have been delivered."""
        return Outbox(lambda: self._open.view.newest(), self._open.store.require_writable)

    # Saving

    @overload
    def save(
        self,
        state: Any,
        step: int | None = None,
        *,
        time: float | None = None,
        meta: Any = None,
        allow_pickle: bool = False,
        background: Literal[False] = False,
    ) -> Checkpoint: ...

    @overload
    def save(
        self,
        state: Any,
        step: int | None = None,
        *,
        time: float | None = None,
        meta: Any = None,
        allow_pickle: bool = False,
        background: Literal[True],
    ) -> PendingSave: ...

    def save(
        self,
        state: Any,
        step: int | None = None,
        *,
        time: float | None = None,
        meta: Any = None,
        allow_pickle: bool = False,
        background: bool = False,
    ) -> Checkpoint | PendingSave:
        """Commit a checkpoint of `state`, durably, and return it.

        The process-wide random generators and the class attributes that the run has changed are kept with it.

        Args:
            step: By default the newest step plus one. A step holds at most one checkpoint.
            time: The simulated time, which never decreases.
            meta: Any value to keep beside the state.
            allow_pickle: Store lambdas, closures and local classes by value.
            background: Return a `PendingSave` as soon as the state is copied.

        Raises:
            UnsupportedValueError: A part of the state cannot be saved. The message has its path.
            UsageError: The step or the time goes back, or the step has a checkpoint already.
        """
        if background:
            return PendingSave(self._open.save_in_background(state, step, time, meta, allow_pickle))
        return Checkpoint(self._open.save(state, step, time, meta, allow_pickle))

    def update(
        self,
        changes: Mapping[Any, Any] | None = None,
        delete: Iterable[Any] = (),
        *,
        step: int | None = None,
        time: float | None = None,
        meta: Any = None,
        allow_pickle: bool = False,
    ) -> Checkpoint:
        """Like `save`, of the newest state with changes. Only the pages that those touch are read and written.

        Args:
            changes: A dict from path to value. They are set in order.
            delete: A list of paths that are then deleted, in order.

        Raises:
            NotFoundError: The run has no checkpoint, or a path leads nowhere.
            ReplayError: The run has events after its newest checkpoint.
        """
        deletions = list(delete) if isinstance(delete, Iterator) else delete  # An attempt may be repeated.
        with self._open.changing():
            stored = self._open.checkpoint(
                step, time, lambda commit: commit.update(changes, deletions, meta=meta, allow_pickle=allow_pickle)
            )
        return Checkpoint(stored)

    @contextmanager
    def commit(self, step: int | None = None, *, time: float | None = None) -> Iterator[Commit]:
        """A `Commit` for a `with` block. All that the block does lands when it ends, or none of it if it raises.

        `step` and `time` are as for `save`, except that a step may have any number of commits with no checkpoint.
        """
        with self._open.commit_block(step, time) as opened:
            yield Commit(opened)

    def append(self, event: Any, step: int | None = None, *, time: float | None = None) -> None:
        """Commit one event to the journal. `step` and `time` are as for `commit`."""
        with self._open.changing():
            self._open.commit(step, time, lambda commit: commit.append(event))

    def add_participant(self, name: str, participant: ArchiveParticipant) -> None:
        """Ask `participant` for its roots at each checkpoint of this handle, and keep them as archives `name/root`."""
        if not hasattr(participant, "archive_roots"):
            kind = type(participant).__name__
            raise UsageError(f"a participant needs a method archive_roots(pages); a {kind} has none")
        self.wait()
        self._open.author.participants[checked_name(name, "a participant")] = participant

    def wait(self) -> None:
        """Wait for this handle's background saves, and raise the error of one that failed."""
        self._open.wait()

    # Reading

    def resume(
        self, init: Callable[[], Any], params: Any = None, *, apply: Reducer | None = None, allow_pickle: bool = False
    ) -> tuple[Any, int]:
        """The newest state, and the step that it is the state of. A new run gets `init()`, saved as step 0.

        It also puts back the process-wide random generators and the class attributes that the run had changed. If the
        run has records of later steps, take those steps again: what they commit again is recognised, and left out.

        Args:
            params: Stored with a new run, and compared with those of one that exists.
            apply: `apply(state, event)` returns the next state. With it, the state is that of the newest event.
            allow_pickle: Store and load lambdas, closures and local classes by value.

        Raises:
            EnvironmentMismatchError: The run has other parameters, or another environment than this handle declares.
            ReplayError: Only `apply`, or the driver, can lead to the newest state.
        """
        return launching.start_or_resume(self._open, init, params, apply, allow_pickle)

    def load(
        self,
        step: int | None = None,
        *,
        time: float | None = None,
        path: Any = (),
        apply: Reducer | None = None,
        allow_pickle: bool = False,
    ) -> Any:
        """The newest state, or the one at `step` or `time`, or only the part of it at `path`.

        Nothing in the process changes; `resume` is what also restores random generators and class attributes.

        Args:
            path: A tuple of keys, indexes, attribute names and slices, or one key.
            apply: Load the nearest checkpoint, and run `state = apply(state, event)` on the events after it.
            allow_pickle: Trust everything in the store, including code that was saved by value.

        Raises:
            NotFoundError: That step has no state, the one at that time was pruned, or it has nothing at `path`.
            ReplayError: The state needs events, and there is no `apply`.
            UnsupportedValueError: A class is not imported or has changed, or a package is not in the store's `trust`.
            EnvironmentMismatchError: This handle declares another environment than the state was saved under.
        """
        view, keys, environment = self._open.view, as_path(path), self.declared_environment
        step, time = lookup.checked_point(view, step, time)
        if not keys:
            part_at_a_load(view, self._open.author.keeper)
        return lookup.load_state(
            view, step, time, keys, apply=apply, environment=environment, allow_pickle=allow_pickle
        )

    def series(
        self,
        path: Any,
        start: int | None = None,
        stop: int | None = None,
        *,
        every: int | None = None,
        allow_pickle: bool = False,
    ) -> dict[int, Any]:
        """The value at `path` by step, ready for `pandas.Series`. Only the pages that hold those values are read.

        Steps whose state has no such path are left out, and so are those that a writer prunes meanwhile.

        Args:
            path: As for `load`, such as `("u", np.s_[5, :])` or `("people", np.s_[:], "wealth")`.
            start: The first step to take.
            stop: The step to end before.
            every: Take only the steps that are multiples of this.
            allow_pickle: Trust everything in the store, including code that was saved by value.

        Raises:
            NotFoundError: The run has no commit, or the range has checkpoints and none of them has the path.
        """
        view = self._open.view
        if view.timeline.step is None:
            raise NotFoundError(f"there is no run {self.name!r}, or it has no commit yet")
        checkpoints = series.thinned(lookup.list_checkpoints(view, start, stop), every)
        return series.values_at(checkpoints, as_path(path), allow_pickle=allow_pickle)

    def checkpoint(self, step: int | None = None, *, time: float | None = None) -> Checkpoint:
        """The checkpoint at exactly `step`, or the last at or before `time`, or the newest. Else `NotFoundError`."""
        view = self._open.view
        return Checkpoint(lookup.find_checkpoint(view, *lookup.checked_point(view, step, time)))

    def checkpoints(
        self, start: int | None = None, stop: int | None = None, *, last: int | None = None
    ) -> list[Checkpoint]:
        """The checkpoints with `start <= step < stop`, oldest first; with `last`, only so many of the newest."""
        return list(map(Checkpoint, lookup.list_checkpoints(self._open.view, start, stop, last)))

    def journal(self, start: int | None = None, stop: int | None = None) -> Iterator[JournalEntry]:
        """The kept events with `start <= step < stop`, oldest first, read as they are needed.

        Each entry has `position`, `step`, `time` and `event`.

        Raises:
            NotFoundError: A prune has dropped the events at `start`.
            ReplayError: The journal has a gap, or a segment that does not belong.
        """
        steps = (None if step is None else checked_step(step) for step in (start, stop))
        entries = read_journal(self._open.view, *steps)
        if (redo := self._open.redo) is None:
            return entries
        return takewhile(lambda entry: entry.position < redo.events, entries)

    # Branching and trimming

    def fork(
        self,
        name: str,
        step: int | None = None,
        *,
        time: float | None = None,
        params: Any = None,
        reseed: int | None = None,
        exist_ok: bool = False,
    ) -> "Run":
        """A new run with this one's history up to `step` or `time`, by default all of it. It copies no state.

        Args:
            params: The fork's parameters, in place of this run's.
            reseed: Give every random generator in the state a new stream, which follows from this number.
            exist_ok: Return an earlier fork of this very point, with the same `params` and `reseed`, as it is now.

        Raises:
            NotFoundError: That step has no checkpoint, and no events lead to it.
            ConflictError: The name is taken by any other run.
        """
        view = forking.fork_run(self._open, name, step, time, params, reseed, exist_ok=exist_ok)
        return Run(self.store, OpenRun(self._open.store, view, self.declared_environment))

    def tag(self, name: str, step: int | None = None) -> Checkpoint:
        """Pin the checkpoint at `step`, or the newest, against `prune`, `rewind` and `delete_run`, and return it.

        The name belongs to the store: see `store.tags`.

        Raises:
            NotFoundError: That step has no checkpoint.
            ConflictError: The tag names another checkpoint already.
        """
        return Checkpoint(forking.tag_checkpoint(self._open, name, step))

    def rewind(self, step: int) -> None:
        """Drop the checkpoints, events, decisions and effects that came after `step`. `store.undo` reverses it.

        Raises:
            NotFoundError: The run's state at `step` is not kept.
        """
        trimming.rewind(self._open, checked_step(step))

    def prune(self, *, dry_run: bool = False, **rules: Any) -> PruneReport:
        """Release the checkpoints that the rules do not keep, and return the steps that went and that stayed.

        The newest and the tagged ones always stay. `store.undo` reverses it, until `store.gc` frees their pages.

        Args:
            dry_run: Only report.
            rules: The fields of `Retention`, such as `keep_last=10`. With none, the standing policy applies.

        Raises:
            UsageError: A rule is unknown or out of range, or there is neither a rule nor a standing policy.
        """
        policy = self.retention if not rules and self.retention else retention_of(rules)
        return trimming.prune(self._open, policy, dry_run=dry_run)

    def set_retention(self, **rules: Any) -> None:
        """Set this run's standing policy, with rules as for `prune`. With no rules, keep everything again.

        Later saves prune by it, and now and then free the space. What it releases cannot be undone. It applies to this
        run in this store alone, and not to its forks or copies.
        """
        trimming.set_policy(self._open, retention_of(rules) if rules else None)

    def migrate(
        self, function: Callable[[Any], Any], *, apply: Reducer | None = None, allow_pickle: bool = False
    ) -> Checkpoint:
        """Move on to this handle's declared environment, by saving `function(newest state)` in that state's place.

        It takes no step. The result's `corrected` is the checkpoint of the state before. `apply` and `allow_pickle`
        are as for `resume`.

        Raises:
            UsageError: The handle declares no environment, or `function` returns None.
            ReplayError: The run has events after its newest checkpoint, and there is no `apply`.
        """
        return Checkpoint(migrating.migrate(self._open, function, apply, allow_pickle))

    # Sharing a run with other writers

    def refresh(self) -> None:
        """Catch up with what others have committed."""
        self._open.refresh()

    def retry(self, change: Callable[["Run"], Result], *, attempts: int = 100) -> Result:
        """Refresh, and return `change(run)`, which reads and commits. After a `ConflictError`, do both again.

        Raises:
            ConflictError: It lost all of its `attempts`.
        """
        backoff = Backoff(0.0005, 0.2)
        while True:
            self.refresh()
            try:
                return not_awaitable(change(self), "the change")
            except ConflictError:
                if backoff.pauses + 1 >= attempts:
                    raise
            backoff.pause()

    def __reduce__(self) -> tuple[Any, ...]:
        self.wait()
        return _reopen, (self.store, self.name, self.declared_environment)

    def __repr__(self) -> str:
        return f"<Run {self.name!r} at step {self._open.landed.timeline.step}>"

    def _repr_html_(self) -> str:
        from pagestore.browse.notebook import run_html

        return run_html(self._open)


def open_run_of(run: Run) -> OpenRun:
    """The way behind the handle, for the layers of pagestore that stand above it."""
    return run._open


def view_of(run: Run) -> View:
    """The run as the handle knows it, once its background saves have landed."""
    return run._open.view


def _reopen(store: "Store", name: str, environment: Environment | None) -> Run:
    return store.run(name, environment=environment)
