"""How the changes of one handle land: one at a time, again after maintenance, and with a known outcome."""

import threading
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager, suppress
from typing import TYPE_CHECKING, TypeVar, cast

from pagestore.author import Author
from pagestore.background import PendingSave, Saver
from pagestore.checkpoint import Checkpoint
from pagestore.commit import Commit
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
from pagestore.history.redo import UnexpectedJobError, end_of_step
from pagestore.history.view import View
from pagestore.pages.backend import NoRoomError, RetryError, conflict, retrying
from pagestore.run_reader import RunReader
from pagestore.trees.drafts import Draft

if TYPE_CHECKING:
    from pagestore.store import Store

Result = TypeVar("Result")


class RunCommitter(RunReader):
    store: "Store"
    _view: View
    _author: Author
    _saver: Saver | None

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
            self._author.join_the_job(self._view)
            self._committing = True
            try:
                yield
            except UsageError:
                self._refuse_if_replaced()
                raise
            finally:
                self._committing = False
            self._author.note_progress(self._view)
            if (turn := self._author.keeper.streams.next_turn) is not None:
                self._turn_streams_after(turn)

    def _turn_streams_after(self, step: int) -> None:
        """A fork between two checkpoints takes its parent's last steps again, and only then draws its own numbers."""
        self._settle(0)
        view, redo = self._view, self._author.redo
        if redo is None:
            self._author.keeper.streams.reach(view.timeline.step or 0)
        elif redo.step > step or (
            redo.step == step and redo.events >= end_of_step(view.timeline.journal, view.reader, step).size
        ):
            self._author.keeper.streams.reach(redo.step)

    def _refuse_if_replaced(self) -> None:
        """A step seems taken to a handle that still knows a run which has since been deleted."""
        with suppress(BackendError, UsageError):
            if self._view.timeline.uid not in (b"", self._view.newest().timeline.uid):
                raise ConflictError(
                    f"run {self.name!r} was deleted or overwritten since this handle read it; call refresh()"
                )

    def _in_background(
        self, step: int, time: float | None, drafts: list[Draft], build: Callable[[Commit], None]
    ) -> PendingSave:
        if drafts and self._author.participants:
            raise UsageError("archive participants must be asked in step with the state; save in the foreground")
        saver = self._saver = self._saver or Saver(self.store.writer_id, self.name)
        self._author.succession.before_a_commit(self._view)
        pending = self.store.cache.yielding(
            lambda: saver.submit(step, drafts, lambda: cast(Checkpoint, self._landed(step, time, build).checkpoint)),
            "a background save needs a copy of the state's arrays, which one in the foreground does not",
        )
        self._note_commit(step, is_saved=bool(drafts))
        return pending

    def _commit(self, step: int | None, time: float | None, build: Callable[[Commit], None], **kind: bool) -> Commit:
        self._author.succession.before_a_commit(self._view)
        commit = self._landed(step, time, build, **kind)
        self._note_commit(commit.step, is_saved=commit.checkpoint is not None)
        return commit

    def _note_commit(self, step: int, *, is_saved: bool) -> None:
        """On the job's own thread, where the generators still stand as the commit found them."""
        author = self._author
        author.succession.after_a_commit(self._view.timeline, author.keeper.streams, step, is_saved=is_saved)

    def _landed(self, step: int | None, time: float | None, build: Callable[[Commit], None], **kind: bool) -> Commit:
        def attempt() -> Commit:
            with closing(Commit(self._view, self._author, step, time, transaction=None, **kind)) as commit:
                build(commit)
                self._view = commit._land()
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
        self, step: int | None, time: float | None, build: Callable[[Commit], None], **kind: bool
    ) -> Checkpoint:
        checkpoint = self._commit(step, time, build, **kind).checkpoint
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
        except UnexpectedJobError as error:
            with closing(self._view.backend.begin(self._view.head)) as transaction:
                self._view = self._author.swap_head(self._view, transaction, error.timeline)
            self._author.keeper.fault = str(error)
            raise ReplayError(str(error)) from None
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
