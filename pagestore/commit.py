"""One atomic change to a run: a checkpoint, events, decisions, archive roots and effects, in any mix."""

import time as clock
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import cached_property
from itertools import takewhile
from typing import Any, NamedTuple

from pagestore.checkpoint import Checkpoint
from pagestore.errors import NotFoundError, UsageError
from pagestore.history import decisions, journal, outbox
from pagestore.history.archives import ArchiveParticipant, EnginePages, PageRoot
from pagestore.history.environment import Environment, require_environment
from pagestore.history.key_index import TierCache
from pagestore.history.log import Entry
from pagestore.history.manifest import ArchiveRoot, Context, Manifest
from pagestore.history.pruning import plan_prune, pruned
from pagestore.history.timeline import (
    AMBIGUOUS,
    DISCONTINUITY,
    FORMAT_2,
    LABELLED,
    PICKLED,
    UNCOMPARABLE,
    Signature,
    Timeline,
    Witness,
    flags_of,
    state_of,
)
from pagestore.history.view import View
from pagestore.names import checked_name, checked_step, checked_time
from pagestore.pages.backend import Transaction
from pagestore.pages.page import PageId, parse_id
from pagestore.records import pack
from pagestore.trees.cache import Baseline, BaselineReader, SaveCache
from pagestore.trees.drafts import PageDraft
from pagestore.trees.writer import DraftWriter
from pagestore.values.copies import private_copy
from pagestore.values.names import Trust
from pagestore.values.paths import as_path
from pagestore.values.read.root import StoredRoot
from pagestore.values.write.capture import Capture, capture
from pagestore.values.write.memo import Memo


@dataclass
class Author:
    """What one handle brings to each of its commits."""

    signatures: dict[str, Signature]
    cache: SaveCache
    environment: Environment | None
    trust: tuple[str, ...]
    name: str = ""  # of the run
    participants: dict[str, ArchiveParticipant] = field(default_factory=dict)
    tiers: TierCache = field(default_factory=dict)
    in_flight: Timeline | None = None  # what it is committing, for `Run` to recognise after an interrupt

    def capture(self, state: Any, allow_pickle: bool) -> Capture:
        def attempt() -> Capture:
            memo = Memo(self.cache.take((Memo, self.name)))
            captured = capture([state], trust=Trust(self.trust), allow_pickle=allow_pickle, memo=memo)
            self.cache.put((Memo, self.name), memo, memo.nbytes)
            return captured

        return self.cache.yielding(attempt)

    def capture_meta(self, meta: Any) -> PageDraft | None:
        return None if meta is None else capture([meta], trust=Trust(self.trust), name="meta").draft

    def swap_head(self, view: View, transaction: Transaction, timeline: Timeline) -> View:
        self.in_flight = timeline
        return view.at(transaction.commit(timeline.to_bytes(), timeline.roots()), timeline)


class _Saved(NamedTuple):
    state: PageId
    hash: PageId
    meta: PageId
    flags: int


def next_step(name: str, newest: int | None, step: int | None) -> int:
    if step is None:
        return 0 if newest is None else newest + 1
    step = checked_step(step)
    if newest is not None and step < newest:
        raise _step_taken(name, f"is already at step {newest}, past {step}")
    return step


class Commit:
    """Use it through `with run.commit() as commit:`. Each call captures its values at once."""

    def __init__(
        self, view: View, author: Author, step: int | None, time: float | None, migrating: bool = False
    ) -> None:
        before = view.timeline
        self.step = next_step(view.name, before.step, step)
        self.time = None if time is None else checked_time(time)
        self.checkpoint: Checkpoint | None = None  # set once the commit has landed, if it saved a state
        if self.time is not None and before.time is not None and self.time < before.time:
            raise UsageError(f"run {view.name!r} is already at time {before.time}, past {self.time}; rewind or fork it")
        self._context = view.context
        self._migrated_from = [self._context.environment] if migrating else []
        if migrating or before.step is None:
            self._context = Context(author.environment, self._context.archives)
        elif author.environment is not None:
            require_environment(self._context.environment, author.environment, f"run {view.name!r}")
        self._view = view
        self._author = author
        self._trust = Trust(author.trust)
        self._timeline = before.next_version(author.signatures.get(view.name))
        self._events: list[Any] = []
        self._decided: dict[decisions.Key, Any] = {}
        self._effects: dict[str, Any] = {}
        self._saved: _Saved | None = None
        self._partial = False
        self._discontinuity = migrating
        self._unusable: str | None = None
        self._transaction = view.backend.begin(view.head)
        self._writer = DraftWriter(self._transaction)

    def save(self, state: Any, *, meta: Any = None, allow_pickle: bool = False) -> None:
        """Make this commit a checkpoint. Its state counts as including all of this commit's events."""
        self._require_free_step()
        self._save_captured(self._author.capture(state, allow_pickle), self._author.capture_meta(meta))
        self._secure()

    def update(
        self,
        changes: Mapping[Any, Any] | None = None,
        delete: Iterable[Any] = (),
        *,
        meta: Any = None,
        allow_pickle: bool = False,
    ) -> None:
        """Like `save` of the newest state with these paths set, in order, and then those deleted."""
        from pagestore.values.edit import edited

        self._require_free_step()
        newest = self._view.timeline.checkpoints.newest
        if newest is None:
            raise NotFoundError(f"run {self._view.name!r} has no checkpoint to update; save a whole state first")
        journal.require_no_events_after(self._view, newest)
        if not isinstance(changes, Mapping | None) or isinstance(delete, str | bytes):
            raise UsageError("update takes a dict from path to value, and in delete= a list of paths")
        assignments = [(as_path(path), value) for path, value in (changes or {}).items()]
        deletions = [as_path(path) for path in delete]
        # Pages that are passed over unread could be among the damaged, or be cut as format 1 cut them.
        whole = bool(self._transaction.damaged) or not flags_of(newest) & FORMAT_2
        reader = BaselineReader(self._transaction.source, self._baseline)
        root = StoredRoot(reader, state_of(newest), Trust(self._author.trust, allow_pickle))
        captured = edited(root, assignments, deletions, whole=whole, allow_pickle=allow_pickle)
        self._save_captured(captured, self._author.capture_meta(meta), partial=True)
        self._secure()

    def mark_discontinuity(self) -> None:
        """Say that this commit's state does not follow from its events. Replay then always starts again from it."""
        self._discontinuity = True

    def append(self, event: Any) -> None:
        """Add an event to the journal."""
        if self._unusable:
            raise UsageError(self._unusable)
        self._events.append(private_copy(event, trust=self._trust, name=journal.KIND))

    def extend(self, events: Iterable[Any]) -> None:
        """Add many events, faster than one by one."""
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
        """Add an immutable record. If the run has another record under `key`, the commit fails when it ends."""
        if self._unusable:
            raise UsageError(self._unusable)
        key = decisions.check_key(key)
        if key in self._decided:
            decisions.require_same_record(key, self._decided[key], record)
        else:
            self._decided[key] = private_copy(record, trust=self._trust, name=decisions.KIND)

    def retain(self, name: str, value: Any) -> None:
        """Keep a value, or the engine's pages under a `PageRoot`, until the name is retained again or released."""
        name = checked_name(name, "an archive")
        draft = None if isinstance(value, PageRoot) else capture([value], trust=self._trust, name="archive").draft
        old = self._context.archives.get(name)
        with self._writing():
            if draft is None:
                root = ArchiveRoot(parse_id(value.id), is_value=False)
                if root != old or self._transaction.damaged:
                    self.pages.secure(root.page)
            else:
                replaces = old.page if old and old.is_value and old == self._view.context.archives.get(name) else None
                root = ArchiveRoot(self._writer.write(draft, replaces), is_value=True)
                self._secure()
        self._context = Context(self._context.environment, self._context.archives | {name: root})

    def release(self, name: str) -> None:
        """Stop keeping an archive. Earlier checkpoints still have it."""
        with self._writing():
            archives = dict(self._context.archives)
        if archives.pop(name, None) is None:
            raise NotFoundError(f"run {self._view.name!r} has no archive {name!r}")
        self._context = Context(self._context.environment, archives)

    def emit(self, effect: Any) -> str:
        """Put an effect in the outbox, and return its delivery id."""
        copy = private_copy(effect, trust=self._trust, name=outbox.KIND)
        with self._writing():
            new_id = outbox.delivery_id(self._timeline.uid, self.step, self._earlier_effects + len(self._effects), copy)
        self._effects[new_id] = copy
        return new_id

    @cached_property
    def pages(self) -> EnginePages:
        """Where an engine stores pages of its own format."""
        with self._writing():
            return EnginePages(self._writer.forms)

    def _save_captured(self, captured: Capture, meta: PageDraft | None, *, partial: bool = False) -> None:
        """The second half of `save`. `partial` says that the draft reuses stored parts unread."""
        self._require_free_step()
        newest = self._view.timeline.checkpoints.newest
        with self._writing():
            self._partial = partial
            self._writer.forms.baseline = self._baseline
            state = self._writer.write(captured.draft, state_of(newest) if newest else None)
            flags = FORMAT_2 | PICKLED * captured.pickled | AMBIGUOUS * (not captured.comparable)
            flags |= LABELLED * (captured.root is not captured.draft)
            self._saved = _Saved(state, captured.root.id or state, self._writer.write(meta) if meta else b"", flags)

    def _set_params(self, params: PageDraft) -> None:
        self._timeline.params = self._writer.write(params)

    def _land(self) -> View:
        """Commit, and return the run's new view."""
        with self._writing():
            changed = self._events or self._decided or self._effects or self._saved
            if not (
                changed or self._timeline.journal != self._view.timeline.journal or self._context != self._view.context
            ):
                return self._view
        if self._saved:
            self._ask_participants()
        timeline = self._final_timeline()
        view = self._author.swap_head(self._view, self._transaction, timeline)
        self._author.signatures[view.name] = timeline.signature
        view.context = self._context
        if self._saved and timeline.checkpoints.newest:
            self.checkpoint = Checkpoint(view, timeline.checkpoints.newest, self._saved.hash)
            self._author.cache.check_in(view.name, self._writer.forms.baseline, partial=self._partial)
        return view

    def _close(self) -> None:
        self._unusable = "this commit has ended; start another with run.commit()"
        self._transaction.close()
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

    def _secure(self) -> None:
        """The caller may change its values after this call, so the commit must never have to be redone."""
        if self._writer.forms.only_bases:
            with self._writing():
                self._transaction.secure()

    def _require_free_step(self) -> None:
        newest = self._view.timeline.checkpoints.newest
        if self._saved or (newest and newest.step == self.step):
            raise _step_taken(self._view.name, f"already has a checkpoint at step {self.step}")

    @cached_property
    def _baseline(self) -> Baseline:
        return self._author.cache.check_out(self._view.name)

    @cached_property
    def _earlier_effects(self) -> int:
        entries = self._timeline.effects.log.backwards(self._writer.forms.reader)
        return sum(entry.size for entry in takewhile(lambda entry: entry.step == self.step, entries))

    def _write_events(self, events: list[Any]) -> None:
        timeline, self._events = self._timeline, []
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

    def _final_timeline(self) -> Timeline:
        timeline, writer, step, time = self._timeline, self._writer, self.step, self.time
        timeline.step, timeline.time = step, timeline.time if time is None else time
        if self._events:
            self._write_events(self._events)
        if self._decided:
            decisions.with_decisions(
                timeline, writer, self._decided, step, time, self._author.tiers, self._author.trust
            )
        if self._effects:
            effects, ids = list(self._effects.values()), list(self._effects)
            timeline.effects = timeline.effects.extended(writer, outbox.KIND, effects, ids, step, time)
        new_context = self._context != self._view.context
        if new_context:
            timeline.context = writer.write_page(self._context.page())
        events, newest = timeline.journal.end.size, timeline.checkpoints.newest
        parent, witnessed = newest.id if newest else b"", b""
        if self._saved:
            state, state_hash, meta, flags = self._saved
            positions = timeline.journal.end, timeline.decisions.end
            manifest = Manifest(state, meta, timeline.context, parent, step, time, *positions, self._migrated_from)
            note = state + bytes([flags | self._discontinuity * DISCONTINUITY])
            entry = Entry(writer.write_page(manifest.page()), events, 1, step, time, clock.time(), note)
            timeline.checkpoints = timeline.checkpoints.appended(entry, writer.write_page)
            witnessed = UNCOMPARABLE if flags & AMBIGUOUS else state_hash
        elif new_context:
            change = Entry(timeline.context, events, 1, step, time, clock.time(), parent)
            timeline.contexts = timeline.contexts.appended(change, writer.write_page)
        if (events or timeline.witnesses.levels) if self._saved else new_context:
            witness = Entry(b"", events, 1, step, time, clock.time(), pack(Witness(witnessed, timeline.context)))
            timeline.witnesses = timeline.witnesses.appended(witness, writer.write_page)
        if self._saved and timeline.retention and timeline.checkpoints.size >= timeline.prune_at:
            plan = plan_prune(self._view, timeline, writer.forms.reader, timeline.retention)
            return pruned(self._view, timeline, writer, plan.released, plan.dropped_events)
        return timeline


def _step_taken(name: str, problem: str) -> UsageError:
    return UsageError(
        f"run {name!r} {problem}; go on from its newest step with resume(), drop later steps with rewind(), "
        "branch with fork(), or start again with store.run(name, overwrite=True)"
    )
