"""How the changes of one handle land: one at a time, again after maintenance, and with a known outcome."""

import threading
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager, nullcontext, suppress
from typing import Any, TypeAlias, TypeVar, cast

from pagestore.errors import (
    BackendError,
    ConflictError,
    LimitError,
    MissingPageError,
    NotFoundError,
    PagestoreError,
    ReplayError,
    UsageError,
)
from pagestore.history.environment import Environment
from pagestore.history.redo import Redo, UnexpectedJobError, end_of_step
from pagestore.history.stored_checkpoint import StoredCheckpoint
from pagestore.history.timeline import Timeline
from pagestore.history.undo import undoable
from pagestore.history.view import View
from pagestore.history.writing.author import Author, Snapshot
from pagestore.history.writing.background import QueuedSave, Saver
from pagestore.history.writing.open_commit import OpenCommit, next_step
from pagestore.history.writing.open_store import OpenStore
from pagestore.pages.backend import NoRoomError, RetryError, conflict, retrying
from pagestore.support.after_fork import now_and_after_fork
from pagestore.support.names import checked_time
from pagestore.trees.drafts import Draft
from pagestore.trees.writer import DraftWriter

Result = TypeVar("Result")

Build: TypeAlias = Callable[[OpenCommit], None]
"""Fills a commit. It is called again, on a new one, if maintenance gets in the way."""


class OpenRun:
    """What stands behind a `Run`."""

    def __init__(self, store: OpenStore, view: View, environment: Environment | None) -> None:
        self.store = store
        self.name = view.name
        self.landed = view  # the run as of this handle's last commit or refresh, without the saves under way
        self.author = Author(store, view.name, environment, is_new_run=view.head.value is None)
        self.params_were_read = False  # by the program, which an ensemble wants to know
        self._saver: Saver | None = None
        self.lock: threading.RLock
        self._committing: bool
        now_and_after_fork(self, OpenRun._reset_lock)

    @property
    def view(self) -> View:
        """The run as this handle knows it, once its background saves have landed."""
        self.wait()
        return self.landed

    @property
    def redo(self) -> Redo | None:
        """While a resumed job takes its last steps again, it sees the run as it did the first time."""
        self.wait()
        return self.author.redo

    @property
    def step(self) -> int | None:
        """The newest step, counting background saves that are under way."""
        self.wait(self.store.background_queue)
        queued = self._saver.newest_step if self._saver else None
        return (self.author.redo or self.landed.timeline).step if queued is None else queued

    def wait(self, saves_under_way: int = 0) -> None:
        """Wait until at most so many background saves are left, and raise the error of one that failed."""
        if self._saver is not None:
            with self.lock:
                self._saver.settle(saves_under_way)

    def refresh(self) -> None:
        with self.lock:
            known = self.view
            newest = known.newest()
            policy = known.timeline.retention
            if policy and policy != Timeline.from_bytes(known.head.value).retention:
                newest.timeline = newest.timeline.with_policy(policy)  # It waits for this handle's first commit.
            if newest.head.revision != known.head.revision:
                self.author.redo = None
            self.landed = newest

    def save(self, state: Any, step: int | None, time: float | None, meta: Any, allow_pickle: bool) -> StoredCheckpoint:
        with self.changing():
            _, when, snapshot = self._capture(state, step, time, meta, allow_pickle)
            return self.checkpoint(step, when, lambda commit: commit.save_snapshot(snapshot))

    def save_in_background(
        self, state: Any, step: int | None, time: float | None, meta: Any, allow_pickle: bool
    ) -> QueuedSave:
        with self.changing(self.store.background_queue - 1):
            at, when, snapshot = self._capture(state, step, time, meta, allow_pickle)
            return self.in_background(at, when, snapshot.drafts(), lambda commit: commit.save_snapshot(snapshot))

    @contextmanager
    def changing(self, saves_under_way: int = 0) -> Iterator[None]:
        """Gives the run to one change at a time. `commit`, `checkpoint` and `in_background` are called inside it."""
        self.store.require_writable()
        with self.lock:
            if self._committing:
                raise UsageError(f"a commit on {self.name!r} is open; use that commit's own methods until it ends")
            self.wait(saves_under_way)
            self.author.join_the_job(self.landed)
            self._committing = True
            try:
                yield
            except UsageError:
                self._refuse_if_replaced()
                raise
            finally:
                self._committing = False
            self.author.note_progress(self.landed)
            if (turn := self.author.keeper.streams.next_turn) is not None:
                self._turn_streams_after(turn)

    def commit(self, step: int | None, time: float | None, build: Build, **kind: bool) -> OpenCommit:
        """Build a commit and land it. `kind` is as for `OpenCommit`."""
        self.author.succession.before_a_commit(self.landed)
        commit = self._land(step, time, build, **kind)
        self._note_commit(commit.step, is_saved=commit.checkpoint is not None)
        return commit

    def checkpoint(self, step: int | None, time: float | None, build: Build, **kind: bool) -> StoredCheckpoint:
        """Like `commit`, for one that saves a state."""
        checkpoint = self.commit(step, time, build, **kind).checkpoint
        assert checkpoint is not None
        return checkpoint

    def in_background(self, step: int, time: float | None, drafts: list[Draft], build: Build) -> QueuedSave:
        """Like `commit`, but it returns once `drafts` no longer point into the caller's state."""
        if drafts and self.author.participants:
            raise UsageError("archive participants must be asked in step with the state; save in the foreground")
        saver = self._saver = self._saver or Saver(self.store.id, self.name)
        self.author.succession.before_a_commit(self.landed)
        queued = self.store.cache.yielding(
            lambda: saver.submit(
                step, drafts, lambda: cast(StoredCheckpoint, self._land(step, time, build).checkpoint)
            ),
            "a background save needs a copy of the state's arrays, which one in the foreground does not",
        )
        self._note_commit(step, is_saved=bool(drafts))
        return queued

    @contextmanager
    def commit_block(self, step: int | None, time: float | None) -> Iterator[OpenCommit]:
        """A commit that the user's `with` block fills. That cannot be run again, so there is only one attempt."""
        with self.changing(), self._then_upkeep(), self._settling_outcome():
            with closing(OpenCommit(self.landed, self.author, step, time)) as commit:
                yield commit
                self.author.succession.before_a_commit(self.landed)
                self.landed = commit.land()
            self._note_commit(commit.step, is_saved=commit.checkpoint is not None)

    def rewrite(self, change: Callable[[Timeline, DraftWriter], Timeline], action: str | None = None) -> None:
        """Swap the head for a changed timeline. A change that names its `action` can be undone."""

        def attempt() -> None:
            view = self.landed
            with closing(view.backend.begin(view.head)) as transaction:
                timeline = change(view.timeline, DraftWriter(transaction))
                with undoable(view.backend, view.head, action, timeline) if action else nullcontext():
                    self.landed = self.author.swap_head(view, transaction, timeline)

        with self.changing():
            self.retrying(attempt)

    def retrying(self, attempt: Callable[[], Result]) -> Result:
        """Try again whenever only maintenance, and no other writer, has changed the run."""

        def despite_a_new_policy() -> Result:
            try:
                return attempt()
            except ConflictError:
                known = self.landed.head.revision
                self._catch_up_with_maintenance()
                if self.landed.head.revision == known:
                    raise
                raise RetryError(f"the policy of run {self.name!r} keeps changing; try again") from None
            except MemoryError:
                if self._catch_up_with_own_commit():
                    raise LimitError(
                        f"memory ran out just after step {self.landed.timeline.step} was committed"
                    ) from None
                raise

        with self._settling_outcome():
            return self.store.cache.yielding(lambda: retrying(despite_a_new_policy, self._catch_up_with_maintenance))

    def _reset_lock(self) -> None:
        self.lock = threading.RLock()
        self._committing = False

    def _capture(
        self, state: Any, step: int | None, time: float | None, meta: Any, allow_pickle: bool
    ) -> tuple[int, float | None, Snapshot]:
        """The step and the time are checked first, since looking at a large state takes long."""
        at, when = next_step(self.name, self.step, step), None if time is None else checked_time(time)
        return at, when, self.author.snapshot(self.landed, state, meta, allow_pickle)

    def _turn_streams_after(self, step: int) -> None:
        """A fork between two checkpoints takes its parent's last steps again, and only then draws its own numbers."""
        self.wait()
        view, redo = self.landed, self.author.redo
        if redo is None:
            self.author.keeper.streams.reach(view.timeline.step or 0)
        elif redo.step > step or (
            redo.step == step and redo.events >= end_of_step(view.timeline.journal, view.reader, step).size
        ):
            self.author.keeper.streams.reach(redo.step)

    def _refuse_if_replaced(self) -> None:
        """A step seems taken to a handle that still knows a run which has since been deleted."""
        with suppress(BackendError, UsageError):
            if self.landed.timeline.uid not in (b"", self.landed.newest().timeline.uid):
                raise ConflictError(
                    f"run {self.name!r} was deleted or overwritten since this handle read it; call refresh()"
                )

    def _note_commit(self, step: int, *, is_saved: bool) -> None:
        """On the job's own thread, where the generators still stand as the commit found them."""
        author = self.author
        author.succession.after_a_commit(self.landed, author.keeper.streams, step, is_saved=is_saved)

    def _land(self, step: int | None, time: float | None, build: Build, **kind: bool) -> OpenCommit:
        def attempt() -> OpenCommit:
            with closing(OpenCommit(self.landed, self.author, step, time, transaction=None, **kind)) as commit:
                build(commit)
                self.landed = commit.land()
            return commit

        with self._then_upkeep():
            try:
                return self.retrying(attempt)
            except NoRoomError:
                if self.landed.timeline.retention is None:
                    raise
            self.store.upkeep.make_room(self.landed)
            return self.retrying(attempt)

    @contextmanager
    def _then_upkeep(self) -> Iterator[None]:
        before = self.landed.timeline
        yield
        self.store.upkeep.after_commit(before, self.landed)

    @contextmanager
    def _settling_outcome(self) -> Iterator[None]:
        try:
            yield
        except (MissingPageError, NotFoundError):
            # What a stale writer misses may have been collected, and then the conflict is the real cause.
            self._catch_up_with_maintenance()
            raise
        except UnexpectedJobError as error:
            with closing(self.landed.backend.begin(self.landed.head)) as transaction:
                self.landed = self.author.swap_head(self.landed, transaction, error.timeline)
            self.author.keeper.fault = str(error)
            raise ReplayError(str(error)) from None
        except (KeyboardInterrupt, SystemExit):
            # A signal mostly comes during the wait for the disk, so the commit has landed. It must not conflict later.
            self._catch_up_with_own_commit()
            raise
        finally:
            self.author.in_flight = None

    def _catch_up_with_own_commit(self) -> bool:
        """Whether the commit that was cut off has landed."""
        if sent := self.author.in_flight:
            with suppress(PagestoreError):
                newest = self.landed.newest()
                if newest.head.value == sent.to_bytes():
                    self.landed = newest
                    return True
        return False

    def _catch_up_with_maintenance(self) -> None:
        """A new policy counts as maintenance, so that one can be given to a run that is under way."""
        known, newest = self.landed, self.landed.newest()
        if newest.head.revision == known.head.revision:
            self.landed = known.at(newest.head, known.timeline)
        elif newest.timeline.retention != known.timeline.retention and newest.timeline.has_history_of(known.timeline):
            self.landed = newest
        else:
            raise conflict(newest.head.name)
