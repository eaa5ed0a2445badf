"""Enters a commit's checkpoint and context in a timeline: at its end or, for a resumed job, before its last records."""

import time as clock
from dataclasses import dataclass
from typing import NamedTuple

from msgspec.structs import replace

from pagestore.history.environment import Environment
from pagestore.history.log import Entry
from pagestore.history.manifest import CommitContext, Manifest
from pagestore.history.redo import Repetition, end_of_step, split_after
from pagestore.history.timeline import AMBIGUOUS, OBSERVED, UNCOMPARABLE, Timeline, Witness, flags_of
from pagestore.history.view import View
from pagestore.pages.page import PageId
from pagestore.support.records import pack
from pagestore.trees.writer import DraftWriter

# The oldest records of streams say where generators began, which a later fork or rewind between checkpoints needs.
_MOST_STREAMS = 8


class Saved(NamedTuple):
    """A state that has been stored, and what its checkpoint will say of it."""

    state: PageId
    hash: PageId
    meta: PageId
    flags: int
    surroundings: PageId
    is_joint: bool


class Evidence(NamedTuple):
    """What the driver records of a step's state, with or without saving it."""

    sketch: bytes
    hash: bytes = b""
    is_observed: bool = False


@dataclass(frozen=True)
class Placement:
    """Where a commit goes in the run that `view` shows."""

    view: View
    writer: DraftWriter
    step: int
    time: float | None
    repetition: Repetition | None

    @property
    def is_before_the_end(self) -> bool:
        return self.repetition is not None and (
            self.step != self.view.timeline.step or self.repetition.has_events_to_come
        )

    def contexts(
        self, found: CommitContext, left: CommitContext, *, has_checkpoint: bool
    ) -> tuple[CommitContext, CommitContext]:
        """The run's context after the commit, and the one at its step. The commit has changed `found` into `left`."""
        newest = self.view.context
        if self.repetition is None:
            return left, left
        if self.step == self.view.timeline.step:
            return (both := with_changes(newest, found, left)), both
        # Without a checkpoint it only repeats a change. With one, it must not undo a change of a later step.
        return with_changes(left, found, newest) if has_checkpoint else newest, left

    def enter(
        self,
        timeline: Timeline,
        run_context: CommitContext,
        context: CommitContext,
        saved: Saved | None,
        corrected: Entry | None,
        migrated_from: list[Environment | None],
        evidence: Evidence | None,
    ) -> None:
        """Change `timeline`, which has the commit's records already."""
        step, time, write, reader = self.step, self.time, self.writer.write_page, self.writer.sink.reader
        if saved or evidence or step != timeline.step:
            timeline.sequel = None
        timeline.step = step if timeline.step is None else max(timeline.step, step)
        timeline.time = max((each for each in (timeline.time, time) if each is not None), default=None)
        is_new_context = run_context != self.view.context
        if is_new_context:
            timeline.context = write(run_context.page())
        context_id = timeline.context if context == run_context else write(context.page())
        events, newest = timeline.journal.end, timeline.checkpoints.newest
        if self.repetition and self.repetition.has_events_to_come and saved:
            events = self.repetition.journal_position()
        parent, witnessed = newest.id if newest else b"", evidence.hash if evidence else b""
        if saved:
            decisions = end_of_step(timeline.decisions, reader, step) if self.repetition else timeline.decisions.end
            more = saved.surroundings, saved.is_joint, *((corrected.id, corrected.note) if corrected else (b"", b""))
            manifest = Manifest(
                saved.state, saved.meta, context_id, parent, step, time, events, decisions, migrated_from, *more
            )
            is_observed = evidence.is_observed if evidence else bool(corrected and flags_of(corrected) & OBSERVED)
            note = saved.state + bytes([saved.flags | OBSERVED * is_observed])
            self._add_checkpoint(
                timeline, Entry(write(manifest.page()), events.size, 1, step, time, clock.time(), note)
            )
            witnessed = UNCOMPARABLE if saved.flags & AMBIGUOUS else saved.hash
        elif is_new_context:
            change = Entry(timeline.context, events.size, 1, step, time, clock.time(), parent)
            timeline.contexts = timeline.contexts.appended(change, write)
        if (timeline.journal.end.size or timeline.witnesses.levels) if saved else is_new_context or evidence:
            witness = pack(Witness(witnessed, context_id, evidence.sketch if evidence else b""))
            timeline.witnesses, later = split_after(timeline.witnesses, reader, step)
            for entry in (Entry(b"", events.size, 1, step, time, clock.time(), witness), *later):
                timeline.witnesses = timeline.witnesses.appended(entry, write)

    def _add_checkpoint(self, timeline: Timeline, checkpoint: Entry) -> None:
        write, reader, log = self.writer.write_page, self.writer.sink.reader, timeline.checkpoints
        if log.newest and log.newest.step == self.step:
            log = log.through(reader, lambda entry: entry.step < self.step)
        timeline.checkpoints = log.appended(checkpoint, write)
        if checkpoint.start == timeline.journal.end.size:
            timeline.surroundings = b""
        if len(timeline.streams) > _MOST_STREAMS and not self.is_before_the_end:
            timeline.streams = dict(sorted(timeline.streams.items())[:_MOST_STREAMS])
        # A change of context is kept for as long as the checkpoint before it, which for the later ones is now this.
        timeline.contexts, later = split_after(timeline.contexts, reader, self.step)
        for change in later:
            timeline.contexts = timeline.contexts.appended(replace(change, note=checkpoint.id), write)


def with_changes(context: CommitContext, before: CommitContext, after: CommitContext) -> CommitContext:
    """The context, with whatever was changed between `before` and `after`."""
    kept = {
        name: root for name, root in context.archives.items() if name in after.archives or name not in before.archives
    }
    changed = {name: root for name, root in after.archives.items() if root != before.archives.get(name)}
    environment = context.environment if after.environment == before.environment else after.environment
    return CommitContext(environment, kept | changed)
