"""Notes in a commit's timeline what a job that is resumed after it will need, and no checkpoint holds."""

from collections.abc import Callable
from typing import NamedTuple

from pagestore.history.timeline import Timeline
from pagestore.history.writing.author import Author
from pagestore.pages.page import PageId
from pagestore.surroundings.stored import Kept, Surroundings
from pagestore.surroundings.streams import States


class ResumeNotes(NamedTuple):
    """`before` is the run's timeline, and `timeline` the commit's, which has its records but not its checkpoint."""

    before: Timeline
    timeline: Timeline
    author: Author
    step: int
    write: Callable[[Kept | None], PageId]

    def at_a_checkpoint(self, effects: int) -> None:
        """`effects` is how many its step has so far."""
        timeline, keeper, newest = self.timeline, self.author.keeper, self.timeline.checkpoints.newest
        timeline.tails = timeline.tails.after_a_checkpoint(newest.step if newest else None, effects)
        # A run that saves only now and then cannot be resumed between its turns.
        saves_each_step = newest is not None and self.step == newest.step + 1
        timeline.beside = {uid: in_turn and saves_each_step for uid, in_turn in keeper.beside.items()}
        if timeline.rhythm.step == self.step:
            timeline.rhythm = timeline.rhythm.noting_late(keeper.moved_after_records)
        if newest is None:
            timeline.set_up, timeline.borrowed = sorted(keeper.set_up.items()), dict(self.author.succession.borrowed)

    def between_checkpoints(self) -> dict[int, States]:
        """For a commit of records alone. Returns the random streams that it has recorded, by step."""
        before, timeline, keeper, newest = (
            self.before,
            self.timeline,
            self.author.keeper,
            self.timeline.checkpoints.newest,
        )
        if newest is None and not keeper.is_following:
            return {}
        has_events = timeline.journal.end != before.journal.end
        is_tail = self.step == (newest.step if newest else 0)
        added_to_tail = _records_in(timeline) - _records_in(before) if is_tail else 0
        is_applied = bool(self.author.has_apply) and _records_in(timeline) != _records_in(before)
        # `apply` resumes the job at the end of the newest event's step, so any record of that step counts.
        event = timeline.journal.log.newest
        ends_the_events = has_events or (is_applied and not is_tail and event is not None and event.step == self.step)
        if has_events:
            timeline.moved_since_checkpoint = []
        if has_events and is_tail:
            is_first = before.journal.end.size == (newest.start if newest else 0)
            timeline.events_only_log = self.author.has_apply is False and (is_first or timeline.events_only_log)
        changed_surroundings = b""
        if keeper.is_following and newest and (ends_the_events or added_to_tail):
            changed_surroundings = self._note_surroundings(ends_the_events)
        if is_applied:
            self._note_rhythm()
        if added_to_tail:
            if newest is None:
                timeline.tails = timeline.tails.after_a_checkpoint(None, 0)
            timeline.tails = timeline.tails.longer(self.step, added_to_tail, changed_surroundings)
        if not keeper.is_following or newest is None:
            return {}
        streams = keeper.streams.to_record(newest.step)
        for step, states in streams.items():
            timeline.streams = timeline.streams | {step: self.write(Surroundings(states).kept())}
        return streams

    def _note_rhythm(self) -> None:
        before, timeline = self.before, self.timeline
        timeline.rhythm = before.rhythm.after_a_commit(self.step)
        timeline.beside = timeline.beside | dict.fromkeys(self.author.succession.drew_between, False)
        is_second_step = timeline.rhythm.most and not before.rhythm.most
        if is_second_step and before.moved_since_checkpoint is not None:
            # Whatever a step changes only after its last commit shows first at the next step's.
            late = set(timeline.moved_since_checkpoint or ()) - set(before.moved_since_checkpoint)
            timeline.rhythm = timeline.rhythm.noting_late(late)

    def _note_surroundings(self, ends_the_events: bool) -> PageId:
        """Returns their page, if they have changed since the checkpoint."""
        timeline, keeper = self.timeline, self.author.keeper
        page, moved = self.write(keeper.capture_after_an_event()), keeper.names_of_what_moved()
        if ends_the_events:  # With `apply`, the job goes on from here, and must not draw again what it drew.
            timeline.surroundings, timeline.moved_since_checkpoint = page, sorted(moved)
            timeline.moved_with_events = sorted({*timeline.moved_with_events, *moved})
        return page if moved else b""


def _records_in(timeline: Timeline) -> int:
    return timeline.journal.end.size + timeline.decisions.end.size + timeline.effects.end.size
