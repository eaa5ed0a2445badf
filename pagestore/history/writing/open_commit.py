"""Stores the parts of one commit as they are given, and then lands them all with one swap of the run's head."""

from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager, nullcontext, suppress
from functools import cached_property
from itertools import takewhile
from typing import Any

from pagestore.errors import DamageError, NotFoundError, UsageError
from pagestore.history import decisions, journal, outbox
from pagestore.history.archives import EnginePages, PageRoot, keep_all_below
from pagestore.history.environment import require_environment
from pagestore.history.log import Entry
from pagestore.history.manifest import ArchiveRoot, CommitContext, Manifest
from pagestore.history.pruning import plan_prune, pruned
from pagestore.history.redo import Redo, Repetition, require_as_expected, require_not_applied_twice
from pagestore.history.stored_checkpoint import StoredCheckpoint
from pagestore.history.timeline import (
    AMBIGUOUS,
    DISCONTINUITY,
    FORMAT_2,
    LABELLED,
    PICKLED,
    SURROUNDED,
    Timeline,
    flags_of,
    state_hash_of,
    state_of,
)
from pagestore.history.undo import undoable
from pagestore.history.view import View
from pagestore.history.writing.author import Author, Snapshot
from pagestore.history.writing.placing import Evidence, Placement, Saved, with_changes
from pagestore.history.writing.resume_notes import ResumeNotes
from pagestore.pages.backend import Transaction
from pagestore.pages.page import PageId, parse_id
from pagestore.support.names import checked_name, checked_step, checked_time
from pagestore.surroundings.stored import Kept
from pagestore.surroundings.streams import States
from pagestore.trees.cache import Baseline
from pagestore.trees.drafts import PageDraft
from pagestore.trees.writer import DraftWriter
from pagestore.values.copies import private_copy
from pagestore.values.trust import Trust
from pagestore.values.write.capture import Capture, capture


def next_step(name: str, newest: int | None, step: int | None) -> int:
    if step is None:
        return 0 if newest is None else newest + 1
    step = checked_step(step)
    if newest is not None and step < newest:
        raise _step_taken(name, f"is already at step {newest}, past {step}")
    return step


class OpenCommit:
    """What stands behind a `Commit`, which documents the calls that the two have in common."""

    def __init__(
        self,
        view: View,
        author: Author,
        step: int | None,
        time: float | None,
        *,
        correcting: bool = False,
        migrating: bool = False,
        transaction: Transaction | None = None,
    ) -> None:
        """With `correcting`, its checkpoint takes the place of the newest one, and it takes that one's step."""
        before, redo = view.timeline, author.redo
        self._corrected = before.checkpoints.newest if correcting else None
        if self._corrected:
            step, time = self._corrected.step, self._corrected.time
            redo = Redo.after(view, step, before.journal.end.size)
        reached = redo or before
        self.step = next_step(view.name, reached.step, step)
        self.time = None if time is None else checked_time(time)
        self.checkpoint: StoredCheckpoint | None = None  # set once the commit has landed, if it saved a state
        if self.time is not None and reached.time is not None and self.time < reached.time and not correcting:
            raise UsageError(
                f"run {view.name!r} is already at time {reached.time}, past {self.time}; rewind or fork it"
            )
        if redo:
            author.keeper.require_no_fault()  # That would be the cause of any record that differs.
            require_as_expected(view, redo, self.step)
        self._repetition = Repetition(view, redo, self.step) if redo else None
        if self.step > (before.step or 0):
            self._repetition = None
        self._chose_its_step = step is None
        self._context = self._first_context = self._repetition.redo.context if self._repetition else view.context
        self._migrated_from = [self._context.environment] if migrating else []
        if migrating or before.step is None:
            self._context = CommitContext(author.environment, self._context.archives)
        elif author.environment is not None:
            require_environment(self._context.environment, author.environment, f"run {view.name!r}")
        self._view = view
        self._author = author
        self._trust = Trust(author.store.trust)
        self._timeline = before.next_version(author.store.signatures.get(view.name))
        self._events: list[Any] = []
        self._decided: dict[decisions.Key, Any] = {}
        self._effects: dict[str, Any] = {}
        self._saved: Saved | None = None
        self._repeated: Entry | None = None  # the checkpoint that the run has already of the state that it saves
        self._evidence: Evidence | None = None
        self._partial = False
        self._discontinuity = correcting
        self._unusable: str | None = None
        self.transaction = transaction or view.backend.begin(view.head)
        self._writer = DraftWriter(self.transaction)

    def save(self, state: Any, *, meta: Any = None, allow_pickle: bool = False) -> None:
        self.require_free_step()
        with self._securing():
            self.save_snapshot(self._author.snapshot(self._view, state, meta, allow_pickle))

    def update(
        self,
        changes: Mapping[Any, Any] | None,
        delete: Iterable[Any],
        *,
        meta: Any = None,
        allow_pickle: bool = False,
    ) -> None:
        from pagestore.history.writing.updating import Update  # Most programs never need it, and start faster so.

        self.require_free_step()
        update = Update(self._view, self._author, self.transaction, changes, delete, allow_pickle)
        with self._securing():
            self.save_snapshot(update.snapshot(self._baseline, meta, is_correction=bool(self._corrected)), partial=True)

    def mark_discontinuity(self) -> None:
        self._discontinuity = True

    def append(self, event: Any) -> None:
        if self._unusable:
            raise UsageError(self._unusable)
        self._events.append(private_copy(event, trust=self._trust, name=journal.KIND))

    def extend(self, events: Iterable[Any]) -> None:
        if isinstance(events, Mapping | str | bytes):
            raise UsageError(f"extend takes many events; use append for a {type(events).__name__} that is one event")
        # A generator may give one object again and again, changed each time.
        batch = (
            events
            if isinstance(events, list)
            else [private_copy(event, trust=self._trust, name=journal.KIND) for event in events]
        )
        with self._writing():
            self._write_events(self._events + batch if self._events else batch)

    def decide(self, key: decisions.Key, record: Any) -> None:
        if self._unusable:
            raise UsageError(self._unusable)
        key = decisions.check_key(key)
        if key in self._decided:
            decisions.require_same_record(key, self._decided[key], record)
        else:
            self._decided[key] = private_copy(record, trust=self._trust, name=decisions.KIND)

    def retain(self, name: str, value: Any) -> None:
        name = checked_name(name, "an archive")
        draft = None if isinstance(value, PageRoot) else capture([value], trust=self._trust, name="archive").draft
        old = self._context.archives.get(name)
        with self._writing():
            if draft is None:
                root = ArchiveRoot(parse_id(value.id), is_value=False)
                if root != old or self.transaction.damaged:
                    keep_all_below(self.pages, root.page)
            else:
                replaces = old.page if old and old.is_value and old == self._view.context.archives.get(name) else None
                with self._securing():
                    root = ArchiveRoot(self._writer.write(draft, replaces), is_value=True)
        self._context = CommitContext(self._context.environment, self._context.archives | {name: root})

    def release(self, name: str) -> None:
        with self._writing():
            archives = dict(self._context.archives)
        if archives.pop(name, None) is None and not self._repetition:
            raise NotFoundError(f"run {self._view.name!r} has no archive {name!r}")
        self._context = CommitContext(self._context.environment, archives)

    def emit(self, effect: Any) -> str:
        copy = private_copy(effect, trust=self._trust, name=outbox.KIND)
        with self._writing():
            if self._repetition:
                if repeated := self._repetition.id_in_the_tail(copy):
                    return repeated
                new_id = outbox.delivery_id(self._timeline.uid, self.step, self._repetition.effects, copy)
                self._part_ways_at(self._repetition.effect_fault(new_id))
            if self._repetition is None:
                index = self._earlier_effects + len(self._effects)
                new_id = outbox.delivery_id(self._timeline.uid, self.step, index, copy)
            elif self._repetition.is_repeated_effect():
                return new_id
        self._effects[new_id] = copy
        return new_id

    @cached_property
    def pages(self) -> EnginePages:
        with self._writing():
            return EnginePages(self._writer.sink)

    def save_snapshot(self, snapshot: Snapshot, *, partial: bool = False) -> None:
        """Store a state that has been captured, and make this commit its checkpoint.

        `partial` is for an update, whose draft names the unchanged pages by id alone, so the cache does not get them.
        """
        self.require_free_step()
        newest, (captured, kept, meta) = self._view.timeline.checkpoints.newest, snapshot
        if newest and self._is_taken_again:
            self._repeat_checkpoint(newest, captured)
            return
        with self._writing():
            self._partial = partial
            self._writer.sink.baseline = self._baseline
            state = self._writer.write(captured.draft, state_of(newest) if newest else None)
            flags = FORMAT_2 | PICKLED * captured.pickled | AMBIGUOUS * (not captured.comparable)
            flags |= LABELLED * (captured.root is not captured.draft) | SURROUNDED * (kept is not None)
            meta_root = self._writer.write(meta) if meta else b""
            if self._corrected and not meta:
                meta_root = Manifest.read(self._writer.sink.reader, self._corrected.id).meta
            surroundings = self._write_surroundings(kept), bool(kept and kept.is_joint)
            self._saved = Saved(state, captured.root.id or state, meta_root, flags, *surroundings)

    @property
    def _is_taken_again(self) -> bool:
        """Whether the job was resumed from the checkpoint before the newest, and has not yet saved that again."""
        return self._author.retaking and self._repetition is not None and not self._corrected

    def _repeat_checkpoint(self, newest: Entry, captured: Capture) -> None:
        """The job saves a step that has a checkpoint already. That stays, provided that the state is the same."""
        assert self._repetition is not None
        if self.step != newest.step:
            raise self._repetition.refusal(f"it has a new checkpoint at step {self.step}")
        with self._writing():
            state = self._writer.write(captured.draft, state_of(newest))
        if captured.comparable and (captured.root.id or state) != state_hash_of(self._view.reader, newest):
            raise self._repetition.refusal(f"its state at step {self.step} differs")
        self._repeated = newest

    def _write_surroundings(self, kept: Kept | None) -> PageId:
        if kept is None:
            return b""
        newest, previous = self._view.timeline.checkpoints.newest, self._view.timeline.surroundings
        if not previous and newest and flags_of(newest) & SURROUNDED:
            with suppress(DamageError):
                previous = Manifest.read(self._writer.sink.reader, newest.id).surroundings
        return self._writer.write(kept.draft, previous or None)

    def attest(self, evidence: Evidence) -> None:
        """For the driver, which checks against it whenever it computes this step's state again."""
        self._evidence = evidence

    def set_params(self, params: PageDraft) -> None:
        self._timeline.params = self._writer.write(params)

    def land(self) -> View:
        """Commit, and return the run's new view."""
        with self._writing():
            self._write_records()
        if self._saved or self._repeated:
            self._ask_participants()
        view, timeline, repetition = self._view, self._timeline, self._repetition
        place = Placement(view, self._writer, self.step, self.time, repetition)
        head_context, context = place.contexts(self._first_context, self._context, has_checkpoint=bool(self._saved))
        before = view.timeline
        has_records = (timeline.journal, timeline.decisions, timeline.effects) != (
            before.journal,
            before.decisions,
            before.effects,
        )
        if has_records or self._saved or head_context != view.context or (self._decided and not repetition):
            saved = self._saved and self._saved._replace(flags=self._saved.flags | self._discontinuity * DISCONTINUITY)
            streams = self._note_for_resuming()
            place.enter(timeline, head_context, context, saved, self._corrected, self._migrated_from, self._evidence)
            view = self._swap(self._with_policy_applied(timeline) if not place.is_before_the_end else timeline)
            view.context = head_context
            self._author.keeper.streams.note_recorded(streams)
        if timeline.journal != before.journal:
            self._author.applied_through = None
        if self._corrected is None:
            self._author.redo = repetition.reached(view, self.time, context) if repetition else None
        if self._repeated:
            self.checkpoint, self._author.retaking = StoredCheckpoint(view, self._repeated), False
        if self._saved and view.timeline.checkpoints.newest:
            self.checkpoint = StoredCheckpoint(view, view.timeline.checkpoints.newest, self._saved.hash)
            self._author.store.cache.check_in(view.name, self._writer.sink.baseline, partial=self._partial)
        return view

    def _swap(self, timeline: Timeline) -> View:
        view = self._view
        can_undo = self._corrected is not None and view.head.value is not None
        with undoable(view.backend, view.head, "correction", timeline) if can_undo else nullcontext():
            view = self._author.swap_head(view, self.transaction, timeline)
        self._author.store.signatures[view.name] = timeline.signature
        return view

    def close(self) -> None:
        """Let go of whatever was not committed."""
        self._unusable = "this commit has ended; start another with run.commit()"
        self.transaction.close()
        for name in ("_writer", "_baseline", "pages"):  # The caller may keep this commit, but not a cache with it.
            vars(self).pop(name, None)

    @contextmanager
    def _writing(self) -> Iterator[None]:
        """A call that fails while it stores pages may have stored only some, so the commit cannot go on."""
        if self._unusable:
            raise UsageError(self._unusable)
        try:
            yield
        except BaseException as error:
            self._unusable = f"this commit cannot go on, because an earlier call in it failed: {error}"
            raise

    @contextmanager
    def _securing(self) -> Iterator[None]:
        """The caller may change its values after this call, so the commit must never have to be redone."""
        with self._writing():
            self._writer.sink.has_one_attempt = True
        yield
        if self._writer.sink.only_bases:
            with self._writing():
                self.transaction.secure()

    def require_free_step(self) -> None:
        newest = self._view.timeline.checkpoints.newest
        is_taken = newest and newest.step == self.step and not (self._corrected or self._is_taken_again)
        if self._saved or self._repeated or is_taken:
            raise _step_taken(self._view.name, f"already has a checkpoint at step {self.step}")

    @cached_property
    def _baseline(self) -> Baseline:
        return self._author.store.cache.check_out(self._view.name)

    @cached_property
    def _earlier_effects(self) -> int:
        entries = self._timeline.effects.log.backwards(self._writer.sink.reader)
        return sum(entry.size for entry in takewhile(lambda entry: entry.step == self.step, entries))

    def _write_events(self, events: list[Any]) -> None:
        timeline, self._events = self._timeline, []
        if events and self._author.applied_through == self.step and not self._corrected:
            require_not_applied_twice(self._view, self.step, events[0])
        if self._repetition:
            events = self._repetition.new_events(events)
        timeline.journal = timeline.journal.extended(
            self._writer, journal.KIND, events, [], self.step, self.time, self._trust
        )

    def _ask_participants(self) -> None:
        for owner, participant in self._author.participants.items():
            roots: Mapping[str, Any] = participant.archive_roots(self.pages)
            wanted = {f"{owner}/{name}": value for name, value in roots.items()}
            for name in self._context.archives.keys() - wanted.keys():
                if name.startswith(owner + "/"):
                    self.release(name)
            for name, value in wanted.items():
                self.retain(name, value)

    def _part_ways_at(self, fault: str | None) -> None:
        """This commit neither repeats the run's records of its step, nor can it be added to them."""
        repetition = self._repetition
        if fault is None or repetition is None:
            return
        if not self._chose_its_step or repetition.has_repeated or repetition.has_events_to_come or self._has_new_events:
            raise repetition.refusal(fault)
        # A program that leaves its steps to be counted has nothing to repeat, and goes on after those records.
        self.step, self._repetition = (self._view.timeline.step or 0) + 1, None
        self._context = with_changes(self._view.context, self._first_context, self._context)
        self._first_context = self._view.context

    @property
    def _has_new_events(self) -> bool:
        return self._timeline.journal.end != self._view.timeline.journal.end

    def _write_records(self) -> None:
        timeline, writer, repetition = self._timeline, self._writer, self._repetition
        if repetition and not self._saved:
            self._part_ways_at(repetition.archive_fault(self._context))
        if repetition and self._repetition and not all(map(repetition.decisions.__contains__, self._decided)):
            self._part_ways_at(repetition.addition_fault(timeline.decisions, "decision"))
        if self._events:
            self._write_events(self._events)
        if self._repetition and self._saved and self._chose_its_step:
            self._repetition.require_no_event_left_in_its_step()
        if self._decided:
            author = self._author
            decisions.with_decisions(
                timeline, writer, self._decided, self.step, self.time, author.tiers, author.store.trust
            )
        if self._effects:
            effects, ids = list(self._effects.values()), list(self._effects)
            timeline.effects = timeline.effects.extended(writer, outbox.KIND, effects, ids, self.step, self.time)

    def _note_for_resuming(self) -> dict[int, States]:
        """Returns the random streams that it has recorded."""
        notes = ResumeNotes(self._view.timeline, self._timeline, self._author, self.step, self._write_surroundings)
        if self._saved and not self._corrected:
            repetition = self._repetition
            notes.at_a_checkpoint(repetition.effects if repetition else self._earlier_effects + len(self._effects))
        # The driver takes its steps again by replay, and checks them against its own evidence.
        return {} if self._saved or self._evidence else notes.between_checkpoints()

    def _with_policy_applied(self, timeline: Timeline) -> Timeline:
        if self._saved and timeline.retention and timeline.checkpoints.size >= timeline.prune_at:
            plan = plan_prune(self._view, timeline, self._writer.sink.reader, timeline.retention)
            return pruned(self._view, timeline, self._writer, plan.released, plan.dropped_events)
        return timeline


def _step_taken(name: str, problem: str) -> UsageError:
    return UsageError(
        f"run {name!r} {problem}; go on from its newest step with resume(), drop later steps with rewind(), "
        "branch with fork(), or start again with store.run(name, overwrite=True)"
    )
