"""A handle on a named timeline: the calls that change it. Its bases have those that read it, and how a change lands."""

import random
import time as clock
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import closing, contextmanager, nullcontext
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, Any, Literal, TypeVar, overload

from pagestore.after_fork import now_and_after_fork
from pagestore.author import Author
from pagestore.awaitables import not_awaitable
from pagestore.background import PendingSave, Saver
from pagestore.checkpoint import Checkpoint
from pagestore.commit import Commit, next_step
from pagestore.errors import (
    ConflictError,
    NotFoundError,
    UsageError,
)
from pagestore.forking import checked_seed, name_is_taken, new_fork, require_same_fork
from pagestore.history.archives import ArchiveParticipant
from pagestore.history.branching import create_branch
from pagestore.history.environment import Environment, require_environment
from pagestore.history.journal import Reducer, require_no_events_after
from pagestore.history.moments import require_no_unrecorded_steps
from pagestore.history.outbox import Outbox
from pagestore.history.params import capture_params, require_params
from pagestore.history.pruning import PruneReport, plan_prune, pruned, require_prunable
from pagestore.history.redo import Redo
from pagestore.history.retention import Retention
from pagestore.history.tags import note_tags_changed
from pagestore.history.timeline import Timeline
from pagestore.history.undo import undoable
from pagestore.history.view import RUN, TAG, View
from pagestore.names import checked_name, checked_step, checked_time
from pagestore.resuming import part_at_a_load, resumed
from pagestore.run_committer import RunCommitter
from pagestore.succession import Succession
from pagestore.surroundings.attributes import ABSENT
from pagestore.surroundings.keeper import Keeper, left_as_they_are
from pagestore.surroundings.stored import Surroundings
from pagestore.trees.drafts import PageDraft
from pagestore.trees.writer import DraftWriter

if TYPE_CHECKING:
    from pagestore.store import Store

Result = TypeVar("Result")

_jitter = random.SystemRandom()  # The simulation may depend on the shared generator's state.


class Run(RunCommitter):
    """Its view of the run moves only with its own commits and `refresh`. Get one from `store.run(name)`."""

    def __init__(self, store: "Store", view: View, environment: Environment | None) -> None:
        self.store = store
        self.name = view.name
        self.declared_environment = environment
        self._view = view
        self._author = _author(store, view.name, environment, is_new_run=view.head.value is None)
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
        return (self._author.redo or self._view.timeline).step if queued is None else queued

    @property
    def _redo(self) -> Redo | None:
        self.wait()
        return self._author.redo

    @property
    def outbox(self) -> Outbox:
        return Outbox(lambda: self.view.newest(), self.store.require_writable)

    def refresh(self) -> None:
        """Catch up with what others have committed."""
        with self._lock:
            known = self.view
            newest = known.newest()
            policy = known.timeline.retention
            if policy and policy != Timeline.from_bytes(known.head.value).retention:
                newest.timeline = newest.timeline.with_policy(policy)  # It waits for this handle's first commit.
            if newest.head.revision != known.head.revision:
                self._author.redo = None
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
            ConflictError: Someone else has changed the run since this handle read it.
        """
        with self._changing(self.store.background_queue - 1 if background else 0):
            at = next_step(self.name, self.step, step)
            when = None if time is None else checked_time(time)
            snapshot = self._author.snapshot(self._view, state, meta, allow_pickle)
            if background:
                return self._in_background(at, when, snapshot.drafts(), lambda commit: commit._save_snapshot(snapshot))
            return self._checkpoint(at, when, lambda commit: commit._save_snapshot(snapshot))

    @contextmanager
    def commit(self, step: int | None = None, *, time: float | None = None) -> Iterator[Commit]:
        """All that the `with` block does lands together when it ends, or none of it does."""
        with self._changing(), self._then_upkeep(), self._settling_outcome():
            with closing(Commit(self._view, self._author, step, time)) as commit:
                yield commit
                self._author.succession.before_a_commit(self._view)
                self._view = commit._land()
            self._note_commit(commit.step, is_saved=commit.checkpoint is not None)

    def append(self, event: Any, step: int | None = None, *, time: float | None = None) -> None:
        """Commit one event."""
        with self._changing():
            self._commit(step, time, lambda commit: commit.append(event))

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
        """The newest state, and the step that it is the state of. A new run gets `init()`, saved as step 0.

        It also puts back the process-wide random generators and the class attributes that the run had changed. If the
        run has records of later steps, take those steps again: what they commit again is recognised, and left out.

        Args:
            params: Stored with a new run, and compared with those of one that exists.
            apply: `apply(state, event)` returns the next state. With it, the state is that of the newest event.

        Raises:
            EnvironmentMismatchError: The run has other parameters, or another environment than this handle declares.
            ReplayError: Only `apply`, or the driver, can lead to the newest state.
        """
        if not callable(init):
            raise UsageError("resume takes a function that builds the first state, such as lambda: state")
        timeline = self.view.timeline
        is_cut_off_in_init = timeline.checkpoints.newest is None and timeline.tails.size is not None
        if timeline.step is None or (is_cut_off_in_init and timeline.step == 0):
            self.store.require_writable()
            params_draft = capture_params(self.view, params)
            self._author.redo = None if timeline.step is None else Redo.at_the_start(self.view)
            state = self._first_state(init, apply)
            return state, self._start(params_draft, lambda commit: commit.save(state, allow_pickle=allow_pickle))
        self._require_same_setting(params)
        return self._resumed(lambda saved: saved.load_with_surroundings(allow_pickle), apply, may_go_back=True)

    def migrate(
        self, function: Callable[[Any], Any], *, apply: Reducer | None = None, allow_pickle: bool = False
    ) -> Checkpoint:
        """Move on to this handle's declared environment, by saving `function(newest state)` in that state's place.

        It takes no step. The result's `corrected` is the checkpoint of the state before.
        """
        if self.declared_environment is None:
            raise UsageError("declare the environment to move on to, with store.run(name, environment=...)")
        old = Run(self.store, self.view, self.environment)
        if apply is not None and old.checkpoint().journal_position < old.view.timeline.journal.end.size:
            with left_as_they_are():  # So that there is a checkpoint of the state before.
                state, step = old._resumed(lambda checkpoint: checkpoint.load_with_surroundings(allow_pickle), apply)
                with old._changing():
                    is_taken = old.checkpoint().step == step
                    old._checkpoint(step, None, lambda c: c.save(state, allow_pickle=allow_pickle), correcting=is_taken)
            self._view = old.view
        require_no_events_after(self.view, self.checkpoint()._entry)
        state, kept = self.checkpoint().load_with_surroundings(allow_pickle)
        state = not_awaitable(function(state), "the migration")
        if state is None:
            raise UsageError("the migration returned None; it must return the new state")
        streams = {} if self.view.timeline.is_inherited(self.checkpoint()._entry) else kept.generators
        kept = replace(kept, generators=streams, state=ABSENT if kept.state is ABSENT else state)
        with self._changing():
            snapshot = self._author.snapshot(self._view, state, None, allow_pickle, kept)
            return self._checkpoint(None, None, lambda c: c._save_snapshot(snapshot), correcting=True, migrating=True)

    def retry(self, change: Callable[["Run"], Result], *, attempts: int = 100) -> Result:
        """Call `change(run)`, which reads and commits, again on a refreshed view after each `ConflictError`."""
        for attempt in range(attempts - 1):
            self.refresh()
            try:
                return not_awaitable(change(self), "the change")
            except ConflictError:
                clock.sleep(_jitter.uniform(0, 0.001 * 2 ** min(attempt, 8)))
        self.refresh()
        return not_awaitable(change(self), "the change")

    def add_participant(self, name: str, participant: ArchiveParticipant) -> None:
        """Ask `participant` for its roots at each checkpoint of this handle, and keep them as `name/root`."""
        if not hasattr(participant, "archive_roots"):
            raise UsageError(
                f"a participant needs a method archive_roots(pages); a {type(participant).__name__} has none"
            )
        self.wait()
        self._author.participants[checked_name(name, "a participant")] = participant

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
        self.store.require_writable()
        author, seed = _author(self.store, checked_name(name, "a run"), None), checked_seed(reseed)
        if time is not None:
            step = self._step_at(step, time)
            self.view.read(partial(require_no_unrecorded_steps, step=step, time=time))
        try:
            view = new_fork(self.view, author, self._step_or_newest(step), params, seed)
        except ConflictError:
            view = self._view.at(self.store.backend.head(RUN + name))
            if not exist_ok:
                raise name_is_taken(view) from None
            require_same_fork(view, self.view, step, params, seed)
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
        if at == self.view.timeline.step:
            self.rewrite(lambda timeline, writer: timeline)  # It drops nothing, but a stale handle must hear of it.
        else:
            self.rewrite(lambda timeline, writer: timeline.rewound(writer.forms.reader, at), "rewind")
            self._author.redo = None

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
                if policy:
                    require_prunable(self.name, view.timeline, policy)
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

    def _first_state(self, init: Callable[[], Any], apply: Reducer | None = None) -> Any:
        self._author.has_no_apply = apply is None
        self._author.start_a_new_run(self.view)
        return not_awaitable(init(), "init")

    def _start(self, params: PageDraft | None, save: Callable[[Commit], None], time: float | None = None) -> int:
        def build(commit: Commit) -> None:
            save(commit)
            if params:
                commit._set_params(params)

        with self._changing():
            return self._checkpoint(0, time, build).step

    def _require_same_setting(self, params: Any) -> None:
        view = self.view
        require_environment(self.environment, self.declared_environment, f"run {self.name!r}")
        if params is None:
            return
        if view.timeline.params or not self._is_just_imported():
            require_params(view, params)
        elif not self.store.readonly and (draft := capture_params(view, params)):

            def with_params(timeline: Timeline, writer: DraftWriter) -> Timeline:
                changed = timeline.next_version()
                changed.params = writer.write(draft)
                return changed

            self.rewrite(with_params)

    def _is_just_imported(self) -> bool:
        """Its one state came from a file, and has no parameters that others could differ from."""
        checkpoint: Checkpoint | None = self.checkpoint()
        while checkpoint and checkpoint.discontinuity and checkpoint.step == self.step:
            if checkpoint.parent is None:
                return True
            checkpoint = checkpoint.corrected
        return False

    def _resumed(
        self, load: Callable[[Checkpoint], tuple[Any, Surroundings]], apply: Reducer | None, may_go_back: bool = False
    ) -> tuple[Any, int]:
        """The newest state and its step, with the process set as it was then."""
        return resumed(self.view, self._author, load, apply, may_go_back=may_go_back)

    def _about_to_load(self) -> None:
        part_at_a_load(self.view, self._author.keeper)

    def _step_or_newest(self, step: int | None) -> int:
        newest = (self._redo or self.view.timeline).step
        if newest is None:
            raise NotFoundError(f"run {self.name!r} has no commit yet")
        return newest if step is None else checked_step(step)


def _author(store: "Store", name: str, environment: Environment | None, *, is_new_run: bool = False) -> Author:
    keeper = Keeper(watching=not store.readonly, is_new_run=is_new_run, name=name)
    return Author(
        store._signatures,
        store.cache,
        environment,
        store.trust,
        name,
        keeper,
        Succession(name, is_on=not store.readonly),
    )


def _reopen(store: "Store", name: str, environment: Environment | None) -> Run:
    return store.run(name, environment=environment)
