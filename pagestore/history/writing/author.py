"""What one handle brings to each of its commits, and how it captures a state for them."""

from contextlib import suppress
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

from pagestore.errors import DamageError, UnsupportedValueError
from pagestore.history.archives import ArchiveParticipant
from pagestore.history.environment import Environment
from pagestore.history.key_index import TierCache
from pagestore.history.redo import Redo
from pagestore.history.stored_checkpoint import StoredCheckpoint
from pagestore.history.timeline import Timeline
from pagestore.history.view import View
from pagestore.history.writing.open_store import OpenStore
from pagestore.history.writing.succession import Succession
from pagestore.pages.backend import Transaction
from pagestore.surroundings import sharing
from pagestore.surroundings.attributes import ABSENT
from pagestore.surroundings.keeper import Keeper
from pagestore.surroundings.stored import Kept, Surroundings
from pagestore.trees.drafts import Draft, PageDraft
from pagestore.values.trust import Trust
from pagestore.values.write.capture import Capture, capture
from pagestore.values.write.memo import Memo


class Snapshot(NamedTuple):
    """All that a checkpoint takes from the caller."""

    state: Capture
    surroundings: Kept | None
    meta: PageDraft | None

    def drafts(self) -> list[Draft]:
        parts = self.state.draft, self.surroundings and self.surroundings.draft, self.meta
        return [part for part in parts if part]


class _Job(NamedTuple):
    """The parts of an `Author` that belong to the job, as of one revision of its run."""

    revision: int
    succession: Succession
    redo: Redo | None
    retaking: bool
    has_apply: bool | None


_jobs: WeakKeyDictionary[Keeper, _Job] = WeakKeyDictionary()


class Author:
    """What a run's handle knows of the job that is using it, from one commit to the next."""

    def __init__(self, store: OpenStore, name: str, environment: Environment | None, *, is_new_run: bool) -> None:
        self.store = store
        self.name = name  # of the run
        self.environment = environment  # the one that the program declares
        self.keeper = Keeper(watching=not store.readonly, is_new_run=is_new_run, name=name)
        self.succession = Succession(name, is_on=not store.readonly)
        self.participants: dict[str, ArchiveParticipant] = {}
        self.tiers: TierCache = {}
        self.redo: Redo | None = None  # while the job is taking again steps that the run has records of
        self.retaking = False  # whether those include the step of the newest checkpoint, which it has yet to save
        self.has_apply: bool | None = None  # whether its job's `resume` was given one; None if there was no `resume`
        self.applied_through: int | None = None  # the step that `apply` resumed it at, until its next commit
        self.in_flight: Timeline | None = None  # what it is committing, to be recognised after an interrupt

    def start_a_new_run(self, view: View) -> None:
        self.keeper.start_a_new_run()
        self.succession.start(view, self.keeper.streams)

    def join_the_job(self, view: View) -> None:
        """A new handle on a run that this process is working on goes on where the last one left off."""
        if not self.keeper.is_following and (keeper := sharing.keeper_of(view.timeline.uid)):
            self.keeper = keeper
            if keeper.is_following and (job := _jobs.get(keeper)):
                self.succession = job.succession
                if job.revision == view.head.revision:
                    self.redo, self.retaking, self.has_apply = job.redo, job.retaking, job.has_apply

    def note_progress(self, view: View) -> None:
        if self.keeper.is_following:
            _jobs[self.keeper] = _Job(view.head.revision, self.succession, self.redo, self.retaking, self.has_apply)

    def snapshot(
        self, view: View, state: Any, meta: Any, allow_pickle: bool, surroundings: Surroundings | None = None
    ) -> Snapshot:
        """`surroundings` are those to keep in place of the process's."""
        trust = Trust(self.store.trust)

        def attempt() -> Snapshot:
            memo = Memo(self.store.cache.take((Memo, self.name)))
            captured = capture([state], trust=trust, allow_pickle=allow_pickle, memo=memo)
            self.store.cache.put((Memo, self.name), memo, memo.nbytes)
            if surroundings is not None:
                return Snapshot(captured, surroundings.kept(trust, allow_pickle), self.capture_meta(meta))
            if not self.keeper.is_following:
                self.keeper.carry(_to_carry(view))
            kept = self.keeper.capture(state, trust, allow_pickle)
            sharing.note_save(view.timeline.uid, self.keeper)
            return Snapshot(captured, kept, self.capture_meta(meta))

        return self.store.cache.yielding(attempt)

    def capture_meta(self, meta: Any) -> PageDraft | None:
        return None if meta is None else capture([meta], trust=Trust(self.store.trust), name="meta").draft

    def swap_head(self, view: View, transaction: Transaction, timeline: Timeline) -> View:
        self.in_flight = timeline
        sharing.note_uid(self.keeper, timeline.uid)
        if self.keeper.is_following:
            sharing.note_keeper(timeline.uid, self.keeper)
        return view.at(transaction.commit(timeline.to_bytes(), timeline.roots()), timeline)


def _to_carry(view: View) -> Surroundings:
    """What the newest checkpoint keeps, and the next should too unless it has changed in this process."""
    if newest := view.timeline.checkpoints.newest:
        with suppress(DamageError, UnsupportedValueError):  # A new state does not depend on an old one being readable.
            kept = StoredCheckpoint(view, newest).surroundings()
            streams = {} if view.timeline.is_inherited(newest) else kept.generators
            # Attributes that shared objects with the old state would not with the new.
            return Surroundings(
                streams, kept.attributes if kept.state is ABSENT else {}, kept.first_values, deleted=kept.deleted
            )
    return Surroundings()
