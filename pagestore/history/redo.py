"""Lets a resumed job take again the steps that it took after its last checkpoint.

The events, decisions, archives and effects of those steps are committed, and stay. The job commits them once more, and
each is recognised and left out, so none is lost or doubled. One that differs means that the job is not the same.
The tail of the checkpoint itself (see `tails`) is open: the job may commit any of it again, in order, or none.
"""

from dataclasses import dataclass, replace
from functools import cached_property
from itertools import islice
from typing import Any, Self

import msgspec

from pagestore.errors import ReplayError
from pagestore.history import journal, outbox
from pagestore.history.decisions import Decisions
from pagestore.history.log import Entry, Log
from pagestore.history.manifest import CommitContext, Manifest
from pagestore.history.segments import Chain, Position, Segment, in_steps
from pagestore.history.timeline import Timeline
from pagestore.history.view import View
from pagestore.pages.reader import PageReader
from pagestore.values.copies import fingerprint


@dataclass(frozen=True)
class Redo:
    """How far a resumed job has got in taking its steps again: the run as the job knew it at that point."""

    resumed_at: int
    step: int
    time: float | None
    events: int  # how many the job has behind it
    decisions: int  # likewise
    effects: int  # of this step
    context: CommitContext
    open_events: int  # The events from here up to `events` are in the tail, and the job may yet repeat them.
    open_effects: int  # likewise
    is_tail_expected: bool | None = None  # what was assumed of the job in setting the process, until its first commit
    is_despite_apply: bool = False  # The job has an `apply`, and only its `Rhythm` says that it will repeat steps.

    @classmethod
    def at_the_start(cls, view: View) -> Self:
        """For a run that has only what its `init` committed."""
        timeline = view.timeline
        events, decisions, effects = (
            each.end.size for each in (timeline.journal, timeline.decisions, timeline.effects)
        )
        return cls(0, 0, timeline.time, events, decisions, effects, view.context, 0, 0)

    @classmethod
    def after(cls, view: View, step: int, events: int, *, with_tail: bool = False) -> Self | None:
        """For a state at the end of `step` that includes so many events. None if there is nothing to repeat.

        `with_tail` is for the state of a checkpoint.
        """
        timeline, reader = view.timeline, view.reader
        newest = timeline.checkpoint_before(reader, step)
        if newest is None or (step == timeline.step and not (with_tail and timeline.tails.size != 0)):
            return None
        change = timeline.contexts.last(reader, lambda entry: entry.step <= step)
        context = change.id if change and change.note == newest.id else Manifest.read(reader, newest.id).context
        logs = (log.through(reader, lambda entry: entry.step <= step) for log in timeline.logs().values())
        timed = (log.last(reader, lambda entry: entry.time is not None) for log in logs)
        time = max((entry.time for entry in timed if entry and entry.time is not None), default=None)
        effects = sum(entry.size for entry in in_steps(timeline.effects.log, reader, step, step + 1))
        decisions = end_of_step(timeline.decisions, reader, step).size
        context = timeline.context if step == timeline.step else context
        redo = cls(step, step, time, events, decisions, effects, CommitContext.read(reader, context), events, effects)
        if not with_tail:
            return redo
        effects_before = timeline.tails.effects_before if newest == timeline.checkpoints.newest else 0
        return replace(redo, open_events=newest.start, open_effects=effects_before)


class UnexpectedJobError(ReplayError):
    """The job has shown that the process was set wrongly for it. `timeline` is the run with that remembered."""

    timeline: Timeline


class Repetition:
    """One commit of such a job, at a step that the run has reached before."""

    def __init__(self, view: View, redo: Redo, step: int) -> None:
        self.redo = redo
        self.events = redo.events
        self.effects = redo.effects if step == redo.step else 0
        self._open_events = redo.open_events if step == redo.step else redo.events
        self._open_effects = redo.open_effects if step == redo.step else 0
        self.has_repeated = False
        self.decisions = Decisions(view, view.timeline.decisions.end.size)  # all that the run has
        self._view, self._step = view, step
        missed = view.timeline.journal.log.last(view.reader, lambda entry: entry.step < step)
        if missed and missed.start + missed.size > redo.events:
            raise self.refusal(f"it has left out an event of step {missed.step}")

    @property
    def has_events_to_come(self) -> bool:
        return self.events < self._view.timeline.journal.end.size

    def new_events(self, events: list[Any]) -> list[Any]:
        """Those after the ones that the journal has already."""
        if events and self._open_events < self.events:
            events = self._after_the_tail(events)
        if not self.has_events_to_come:
            return events
        recorded = (entry for entry in journal.read_journal(self._view, self._step) if entry.position >= self.events)
        pairs = list(zip(events, islice(recorded, len(events)), strict=False))
        for event, entry in pairs:
            if entry.step != self._step:
                raise self.refusal(f"it has a new event at step {self._step}")
            if fingerprint(event).equals(fingerprint(entry.event)) is False:
                raise self.refusal(f"its event {event!r:.80} at step {self._step} was {entry.event!r:.80}")
        if pairs:
            self.events = self._open_events = self.events + len(pairs)
        self.has_repeated |= bool(pairs)
        return events[len(pairs) :]

    def _after_the_tail(self, events: list[Any]) -> list[Any]:
        entries = journal.read_journal(self._view, self._step, self._step + 1)
        tail = (entry for entry in entries if self._open_events <= entry.position < self.events)
        for index, event in enumerate(events):
            mark = fingerprint(event)
            if (same := next((e for e in tail if mark.equals(fingerprint(e.event)) is not False), None)) is None:
                return events[index:]
            self._open_events, self.has_repeated = same.position + 1, True
        return []

    def require_no_event_left_in_its_step(self) -> None:
        """For a save that leaves its step to be counted. The next commit then has the next step, and cannot add it."""
        last = self._view.timeline.journal.log.last(self._view.reader, lambda entry: entry.step <= self._step)
        if last and last.start + last.size > self.events:
            raise self.refusal(f"it saves at step {self._step}, where it had an event; give both calls their step=")

    def id_in_the_tail(self, effect: Any) -> str | None:
        """If the effect repeats one of the tail."""
        for index in range(self._open_effects, min(self.effects, len(self._delivery_ids))):
            found = outbox.delivery_id(self._view.timeline.uid, self._step, index, effect)
            if found == self._delivery_ids[index]:
                self._open_effects, self.has_repeated = index + 1, True
                return found
        return None

    def effect_fault(self, delivery_id: str) -> str | None:
        """Why the next effect cannot be taken for a repeated or a new one."""
        if self.effects < len(self._delivery_ids):
            return (
                None if delivery_id == self._delivery_ids[self.effects] else f"an effect of step {self._step} differs"
            )
        return self.addition_fault(self._view.timeline.effects, "effect")

    def is_repeated_effect(self) -> bool:
        """Counts the next effect."""
        self.effects = self._open_effects = self.effects + 1
        self.has_repeated |= self.effects <= len(self._delivery_ids)
        return self.effects <= len(self._delivery_ids)

    def addition_fault(self, chain: Chain, kind: str) -> str | None:
        newest = chain.log.newest
        return f"it has a new {kind} at step {self._step}" if newest and newest.step > self._step else None

    def archive_fault(self, context: CommitContext) -> str | None:
        """Why the archives that this commit has changed cannot be taken for those that the step changed before."""
        view, before = self._view, self.redo.context.archives
        if self._step == view.timeline.step or context.archives == before:
            return None
        entries = in_steps(view.timeline.contexts, view.reader, self._step, self._step + 1)
        recorded = [CommitContext.read(view.reader, entry.id).archives for entry in entries]
        for name in before.keys() | context.archives.keys():
            root = context.archives.get(name)
            if root != before.get(name) and not any(root == archives.get(name) for archives in recorded):
                return f"its archive {name!r} at step {self._step} differs"
        return None

    def reached(self, view: View, time: float | None, context: CommitContext) -> Redo:
        """How far the job has got once this commit has landed, and given `view`."""
        decisions = end_of_step(view.timeline.decisions, view.reader, self._step).size
        events = self.events if self.has_events_to_come else view.timeline.journal.end.size
        time = self.redo.time if time is None else time
        still_open = self._open_events if self._open_events < self.events == events else events, self._open_effects
        reached = Redo(self.redo.resumed_at, self._step, time, events, decisions, self.effects, context, *still_open)
        return replace(reached, is_despite_apply=self.redo.is_despite_apply)

    def journal_position(self) -> Position:
        """After the events that have been repeated."""
        view = self._view
        last = view.timeline.journal.log.last(view.reader, lambda entry: entry.start <= self.events)
        if last is None or last.start != self.events:
            raise self.refusal(f"it saves in the middle of the events of step {self._step}")
        return Segment.read(view.reader, last, journal.KIND).about.after

    def refusal(self, fault: str) -> ReplayError:
        view, resumed_at = self._view, self.redo.resumed_at
        if self.redo.is_despite_apply:
            return _unexpected(
                view,
                f"run {view.name!r} seemed to have stopped in the middle of a step, so it was resumed at its "
                f"checkpoint at step {resumed_at}, but this job does not repeat the records after that: {fault}",
                rhythm=msgspec.structs.replace(view.timeline.rhythm, repeats=False),
            )
        return ReplayError(
            f"run {view.name!r} was resumed at step {resumed_at} and has records up to step {view.timeline.step}, but "
            f"this job does not repeat them: {fault}. If events change the state, pass apply= to resume. To drop those "
            f"records, call rewind({resumed_at}); to record what comes from outside, use the driver"
        )

    @cached_property
    def _delivery_ids(self) -> list[Any]:
        view = self._view
        entries = in_steps(view.timeline.effects.log, view.reader, self._step, self._step + 1)
        return [key for entry in entries for key in Segment.read(view.reader, entry, outbox.KIND).about.keys]


def require_as_expected(view: View, redo: Redo, step: int) -> None:
    """`step` is that of the job's first commit."""
    tails, is_repeated = view.timeline.tails, step == redo.step
    if redo.is_tail_expected in (None, is_repeated) or tails.are_repeated is False:
        return
    raise _unexpected(
        view,
        f"run {view.name!r} drew random numbers or changed class attributes for records that follow its checkpoint at "
        f"step {redo.step}, and it was not known that this job {'makes' if is_repeated else 'does not make'} those "
        "again",
        tails=msgspec.structs.replace(tails, are_repeated=is_repeated),
    )


def require_not_applied_twice(view: View, step: int, event: Any) -> None:
    """For the first event of a job that `apply` has resumed at the end of `step`, if it is for that step again."""
    rhythm = view.timeline.rhythm
    if rhythm.repeats is not None or rhythm.step != step:
        return
    first = next(journal.read_journal(view, step), None)
    if rhythm.is_complete(step) or (first and fingerprint(event).equals(fingerprint(first.event))):
        raise _unexpected(
            view,
            f"run {view.name!r} was resumed after the events of step {step}, but this job takes that step again, as a "
            "loop that counts from zero does",
            rhythm=msgspec.structs.replace(rhythm, repeats=True),
        )


def _unexpected(view: View, fault: str, **lesson: Any) -> UnexpectedJobError:
    error = UnexpectedJobError(f"{fault}. Nothing was committed, and it is known now: launch the job again")
    error.timeline = msgspec.structs.replace(view.timeline.next_version(), **lesson)
    return error


def end_of_step(chain: Chain, reader: PageReader, step: int) -> Position:
    return chain.through_step(reader, step, Position()).end


def split_after(log: Log, reader: PageReader, step: int) -> tuple[Log, list[Entry]]:
    """The log through `step`, and its later entries, so that one can be put between them."""
    if log.newest is None or log.newest.step <= step:
        return log, []
    return log.through(reader, lambda entry: entry.step <= step), list(in_steps(log, reader, step + 1, None))
