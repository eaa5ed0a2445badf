"""A handle on a named timeline: the calls that change it. `run_reader` has those that read it."""

import random
import threading
import time as clock
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import closing, contextmanager, nullcontext, suppress
from dataclasses import replace
from typing import TYPE_CHECKING, Any, Literal, TypeVar, overload

from pagestore.after_fork import now_and_after_fork
from pagestore.background import PendingSave, Saver
from pagestore.checkpoint import Checkpoint
from pagestore.commit import Author, Commit, next_step
from pagestore.errors import (
    BackendError,
    ConflictError,
    LimitError,
    MissingPageError,
    NotFoundError,
    PagestoreError,
    UsageError,
)
from pagestore.history.archives import ArchiveParticipant
from pagestore.history.branching import create_branch
from pagestore.history.environment import Environment, require_environment
from pagestore.history.journal import Reducer
from pagestore.history.outbox import Outbox
from pagestore.history.params import capture_params, require_params
from pagestore.history.pruning import PruneReport, plan_prune, pruned
from pagestore.history.retention import Retention
from pagestore.history.tags import note_tags_changed
from pagestore.history.timeline import Timeline
from pagestore.history.undo import undoable
from pagestore.history.view import RUN, TAG, View
from pagestore.names import checked_name, checked_step, checked_time
from pagestore.pages.backend import NoRoomError, RetryError, conflict, retrying
from pagestore.run_reader import RunReader
from pagestore.trees.writer import DraftWriter

if TYPE_CHECKING:
    from pagestore.store import Store

Result = TypeVar("Result")

_jitter = random.SystemRandom()  # The simulation may depend on the shared generator's state.


class Run(RunReader):
    """Its view of the run moves only with its own commits and `refresh`. Get one from `store.run(name)`."""

    def __init__(self, store: "Store", view: View, environment: Environment | None) -> None:
        self.store = store
        self.name = view.name
        self.declared_environment = environment
        self._view = view
        self._author = Author(store._signatures, store.cache, environment, view.trust, view.name)
        self._saver: Saver | None = None
        now_and_after_fork(self, Run._reset_lock)

    @property
    def view(self) -> View:
        """Internal: the run as this handle knows it, once its background saves have landed."""
        self.wait()
        return self._view

    @property
    def step(self) -> int | None:
        """The newest step, counting background saves that are under way; None in a new run."""
        self._settle(self.store.background_queue)
        queued = self._saver.newest_step if self._saver else None
        return self._view.timeline.step if queued is None else queued

    @property
    def outbox(self) -> Outbox:
        return Outbox(lambda: self.view.newest(), self.store.require_writable)

    def refresh(self) -> None:
        """Catch up with what others have committed."""
        with self._lock:
            known = self.view
            newest = known.newest()
            if known.head.value is None and newest.head.value is None:
                newest.timeline.retention = known.timeline.retention  # It waits for the first commit.
            self._view = newest

    def wait(self) -> None:
        """Wait for this handle's background saves, and raise the error of one that failed."""
        self._settle(0)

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
        """Commit a checkpoint, durably. With `background`, return as soon as the state is copied."""
        with self._changing(self.store.background_queue - 1 if background else 0):
            if background and self._author.participants:
                raise UsageError("archive participants must be asked in step with the state; save in the foreground")
            at = next_step(self.name, self.step, step)
            when = None if time is None else checked_time(time)
            captured, meta_draft = self._author.capture(state, allow_pickle), self._author.capture_meta(meta)

            def store() -> Checkpoint:
                return self._checkpoint(at, when, lambda commit: commit._save_captured(captured, meta_draft))

            if not background:
                return store()
            saver = self._saver = self._saver or Saver(self.store.writer_id, self.name)
            return self.store.cache.yielding(
                lambda: saver.submit(at, filter(None, (captured.draft, meta_draft)), store),
                "a background save needs a copy of the state's arrays, which one in the foreground does not",
            )

    @contextmanager
    def commit(self, step: int | None = None, *, time: float | None = None) -> Iterator[Commit]:
        """All that the `with` block does lands together when it ends, or none of it does."""
        with self._changing(), self._then_upkeep(), self._settling_outcome():
            commit = Commit(self._view, self._author, step, time)
            try:
                yield commit
                self._view = commit._land()
            finally:
                commit._close()

    def append(self, event: Any, step: int | None = None, *, time: float | None = None) -> None:
        """Commit one event."""
        self._commit_by(lambda commit: commit.append(event), step, time)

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
        """Save the newest state with these paths set and then those deleted, reading only the pages that they touch."""
        deletions = list(delete) if isinstance(delete, Iterator) else delete  # An attempt may be repeated.
        with self._changing():
            return self._checkpoint(
                step, time, lambda commit: commit.update(changes, deletions, meta=meta, allow_pickle=allow_pickle)
            )

    def resume(
        self, init: Callable[[], Any], params: Any = None, *, apply: Reducer | None = None, allow_pickle: bool = False
    ) -> tuple[Any, int]:
        """The newest state and its step. A new run gets `init()`, saved as step 0 along with `params`."""
        if not callable(init):
            raise UsageError("resume takes a function that builds the first state, such as lambda: state")
        view = self.view
        if view.timeline.step is not None:
            require_environment(self.environment, self.declared_environment, f"run {self.name!r}")
            if params is not None:
                require_params(view, params)
            return self.load(apply=apply, allow_pickle=allow_pickle), view.timeline.step
        self.store.require_writable()
        params_draft = capture_params(view, params)
        state = init()

        def build(commit: Commit) -> None:
            commit.save(state, allow_pickle=allow_pickle)
            if params_draft:
                commit._set_params(params_draft)

        with self._changing():
            return state, self._checkpoint(0, None, build).step

    def migrate(
        self, function: Callable[[Any], Any], *, apply: Reducer | None = None, allow_pickle: bool = False
    ) -> Checkpoint:
        """Move on to this handle's declared environment, by saving `function(newest state)` as the next step."""
        if self.declared_environment is None:
            raise UsageError("declare the environment to move on to, with store.run(name, environment=...)")
        old = Run(self.store, self.view, self.environment)
        state = function(old.load(apply=apply, allow_pickle=allow_pickle))
        if state is None:
            raise UsageError("the migration returned None; it must return the new state")
        with self._changing():
            return self._checkpoint(None, None, lambda c: c.save(state, allow_pickle=allow_pickle), migrating=True)

    def retry(self, change: Callable[["Run"], Result], *, attempts: int = 100) -> Result:
        """Call `change(run)`, which reads and commits, again on a refreshed view after each `ConflictError`."""
        for attempt in range(attempts - 1):
            self.refresh()
            try:
                return change(self)
            except ConflictError:
                clock.sleep(_jitter.uniform(0, 0.001 * 2 ** min(attempt, 8)))
        self.refresh()
        return change(self)

    def add_participant(self, name: str, participant: ArchiveParticipant) -> None:
        """Ask `participant` for its roots at each checkpoint of this handle, and keep them as `name/root`."""
        if not hasattr(participant, "archive_roots"):
            raise UsageError(
                f"a participant needs a method archive_roots(pages); a {type(participant).__name__} has none"
            )
        self.wait()
        self._author.participants[checked_name(name, "a participant")] = participant

    def fork(self, name: str, step: int | None = None, *, params: Any = None, exist_ok: bool = False) -> "Run":
        """A new run with this one's history up to `step`. It copies no state.

        With `exist_ok`, an earlier fork of this run at that step, with the same `params`, is returned as it is now.
        """
        self.store.require_writable()
        head = RUN + checked_name(name, "a run")
        try:
            view = create_branch(self.view, head, self._step_or_newest(step), params=params)
        except ConflictError:
            view = self._view.at(self.store.backend.head(head))
            origin = view.timeline.origin
            if not exist_ok or origin is None or origin.run != self.name or step not in (None, origin.step):
                why = f"as a fork of {origin.run!r} at step {origin.step}" if origin else "and is not a fork"
                raise ConflictError(f"run {name!r} already exists, {why}; choose another name, or delete it") from None
            if params is not None:
                require_params(view, params)
        return Run(self.store, view, self.declared_environment)

    def tag(self, name: str, step: int | None = None) -> Checkpoint:
        """Pin a checkpoint under a name, against `prune`, `rewind` and `delete_run`. See `store.tags()`."""
        self.store.require_writable()
        checkpoint = self.checkpoint(step)
        try:
            create_branch(self.view, TAG + checked_name(name, "a tag"), checkpoint.step, alone=True)
        except ConflictError:
            if self.store.tagged(name) != checkpoint:
                raise ConflictError(f"the tag {name!r} already names another checkpoint; delete it first") from None
        note_tags_changed(self.store.backend)
        return checkpoint

    def rewind(self, step: int) -> None:
        """Drop the checkpoints, events, decisions and effects that came after `step`. `store.undo` reverses it.

        Raises `NotFoundError` if the run's state at `step` is not kept, and `ConflictError` if this handle is behind.
        """
        at = checked_step(step)
        if at == self.step:
            self.rewrite(lambda timeline, writer: timeline)  # It drops nothing, but a stale handle must hear of it.
        else:
            self.rewrite(lambda timeline, writer: timeline.rewound(writer.forms.reader, at), "rewind")

    def prune(self, *, dry_run: bool = False, **rules: Any) -> PruneReport:
        """Release the checkpoints that the rules of `Retention`, or with none the standing policy, do not keep.

        The newest and the tagged ones always stay. `store.undo` reverses it, until `store.gc` frees their pages.
        Returns the steps that went and stayed; with `dry_run`, nothing changes.
        """
        policy = self.retention if not rules and self.retention else Retention.of(rules)
        with self._lock:
            view = self.view
            plan = self._retrying(lambda: plan_prune(view, view.timeline, view.reader, policy))
            if not dry_run and view.head.value is not None:
                action = "prune" if plan.released or plan.dropped_events else None
                self.rewrite(lambda old, writer: pruned(view, old, writer, plan.released, plan.dropped_events), action)
        return replace(plan, dry_run=dry_run)

    def set_retention(self, **rules: Any) -> None:
        """Set this run's standing policy, with the rules of `Retention`. With no rules, keep everything again.

        Later saves prune by it, and now and then free the space. What it releases cannot be undone. It applies to this
        run in this store alone, and not to its forks or copies.
        """
        policy = Retention.of(rules) if rules else None
        with self._lock:
            with self._changing():
                view = self._view
                if view.head.value is None:  # It is stored with the run's first commit.
                    self._view = view.at(view.head, view.timeline.with_policy(policy))
                    return
            self.rewrite(lambda timeline, writer: timeline.with_policy(policy))

    def rewrite(self, change: Callable[[Timeline, DraftWriter], Timeline], action: str | None = None) -> None:
        """Internal: swap the head for a changed timeline. A change that names its `action` can be undone."""

        def attempt() -> None:
            view = self._view
            with closing(view.backend.begin(view.head)) as transaction:
                timeline = change(view.timeline, DraftWriter(transaction))
                with undoable(view.backend, view.head, action, timeline) if action else nullcontext():
                    self._view = self._author.swap_head(view, transaction, timeline)

        with self._changing():
            self._retrying(attempt)

    def __reduce__(self) -> tuple[Any, ...]:
        self.wait()
        return _reopen, (self.store, self.name, self.declared_environment)

    def __repr__(self) -> str:
        return f"<Run {self.name!r} at step {self._view.timeline.step}>"

    def _reset_lock(self) -> None:
        self._lock = threading.RLock()
        self._committing = False

    def _settle(self, at_most: int) -> None:
        if self._saver is not None:
            with self._lock:
                self._saver.settle(at_most)

    @contextmanager
    def _changing(self, saves_under_way: int = 0) -> Iterator[None]:
        self.store.require_writable()
        with self._lock:
            if self._committing:
                raise UsageError(f"a commit on {self.name!r} is open; use that commit's own methods until it ends")
            self._settle(saves_under_way)
            self._committing = True
            try:
                yield
            except UsageError:
                self._refuse_if_replaced()
                raise
            finally:
                self._committing = False

    def _refuse_if_replaced(self) -> None:
        """A step seems taken to a handle that still knows a run which has since been deleted."""
        with suppress(BackendError, UsageError):
            if self._view.timeline.uid not in (b"", self._view.newest().timeline.uid):
                raise ConflictError(
                    f"run {self.name!r} was deleted or overwritten since this handle read it; call refresh()"
                )

    def _commit_by(self, build: Callable[[Commit], None], step: int | None, time: float | None) -> None:
        """Unlike a `with` block, `build` can be called again, as it is after a change of policy."""
        with self._changing():
            self._commit(step, time, build)

    def _commit(
        self, step: int | None, time: float | None, build: Callable[[Commit], None], *, migrating: bool = False
    ) -> Commit:
        def attempt() -> Commit:
            commit = Commit(self._view, self._author, step, time, migrating)
            try:
                build(commit)
                self._view = commit._land()
            finally:
                commit._close()
            return commit

        with self._then_upkeep():
            try:
                return self._retrying(attempt)
            except NoRoomError:
                if self._view.timeline.retention is None:
                    raise
            self.store.upkeep.make_room(self._view)
            return self._retrying(attempt)

    @contextmanager
    def _then_upkeep(self) -> Iterator[None]:
        before = self._view.timeline
        yield
        self.store.upkeep.after_commit(before, self._view)

    def _checkpoint(
        self, step: int | None, time: float | None, build: Callable[[Commit], None], *, migrating: bool = False
    ) -> Checkpoint:
        checkpoint = self._commit(step, time, build, migrating=migrating).checkpoint
        assert checkpoint is not None
        return checkpoint

    def _retrying(self, attempt: Callable[[], Result]) -> Result:
        def despite_a_new_policy() -> Result:
            try:
                return attempt()
            except ConflictError:
                known = self._view.head.revision
                self._catch_up_with_maintenance()
                if self._view.head.revision == known:
                    raise
                raise RetryError(f"the policy of run {self.name!r} keeps changing; try again") from None
            except MemoryError:
                if self._catch_up_with_own_commit():
                    raise LimitError(
                        f"memory ran out just after step {self._view.timeline.step} was committed"
                    ) from None
                raise

        with self._settling_outcome():
            return self.store.cache.yielding(lambda: retrying(despite_a_new_policy, self._catch_up_with_maintenance))

    @contextmanager
    def _settling_outcome(self) -> Iterator[None]:
        try:
            yield
        except (MissingPageError, NotFoundError):
            # What a stale writer misses may have been collected, and then the conflict is the real cause.
            self._catch_up_with_maintenance()
            raise
        except (KeyboardInterrupt, SystemExit):
            # A signal mostly comes during the wait for the disk, so the commit has landed. It must not conflict later.
            self._catch_up_with_own_commit()
            raise
        finally:
            self._author.in_flight = None

    def _catch_up_with_own_commit(self) -> bool:
        """Whether the commit that was cut off has landed."""
        if sent := self._author.in_flight:
            with suppress(PagestoreError):
                newest = self._view.newest()
                if newest.head.value == sent.to_bytes():
                    self._view = newest
                    return True
        return False

    def _catch_up_with_maintenance(self) -> None:
        """A new policy counts as maintenance, so that one can be given to a run that is under way."""
        known, newest = self._view, self._view.newest()
        if newest.head.revision == known.head.revision:
            self._view = known.at(newest.head, known.timeline)
        elif newest.timeline.retention != known.timeline.retention and newest.timeline.has_history_of(known.timeline):
            self._view = newest
        else:
            raise conflict(newest.head.name)

    def _step_or_newest(self, step: int | None) -> int:
        newest = self.view.timeline.step
        if newest is None:
            raise NotFoundError(f"run {self.name!r} has no commit yet")
        return newest if step is None else checked_step(step)


def _reopen(store: "Store", name: str, environment: Environment | None) -> Run:
    return store.run(name, environment=environment)
