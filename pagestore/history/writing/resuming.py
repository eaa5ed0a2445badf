"""Loads a run's newest state, and sets the process as it was then."""

from collections.abc import Callable, Collection
from dataclasses import dataclass, replace
from typing import Any

from pagestore.errors import NotFoundError
from pagestore.history.journal import Reducer, events_done_by
from pagestore.history.log import Entry
from pagestore.history.manifest import Manifest
from pagestore.history.rebuilding import Rebuilding
from pagestore.history.redo import Redo
from pagestore.history.stored_checkpoint import StoredCheckpoint
from pagestore.history.timeline import DISCONTINUITY, flags_of
from pagestore.history.view import View
from pagestore.history.writing import succession
from pagestore.history.writing.applying import Applying, UnknownSurroundingsError
from pagestore.history.writing.author import Author
from pagestore.pages.page import PageId
from pagestore.surroundings import generators, sharing
from pagestore.surroundings.keeper import Keeper
from pagestore.surroundings.stored import Surroundings
from pagestore.surroundings.streams import Course, States
from pagestore.values.read.root import StoredRoot
from pagestore.values.trust import Trust


def resumed(
    known: View,
    author: Author,
    load: Callable[[StoredCheckpoint], tuple[Any, Surroundings]],
    apply: Reducer | None,
    *,
    may_go_back: bool = False,
) -> tuple[Any, int]:
    """The state and its step. `author` learns what the job will commit again.

    With `may_go_back`, the state may be an earlier one than the newest, if the job can only go on exactly from there.
    """
    timeline, keeper, own_streams, trails = known.timeline, author.keeper, generators.read_all(), succession.trails()
    if (newest := timeline.checkpoints.newest) is None:
        raise NotFoundError(f"run {known.name!r} has no checkpoint yet")
    base = known.read(lambda view: _base(view, newest)) if may_go_back and apply is None else newest
    resumption = _Resumption(known, author, load, base, own_streams, trails)
    author.applied_through = None
    if apply is None:
        state, step = resumption.from_the_checkpoint()
    else:
        state, step = resumption.with_apply(apply, may_go_back=may_go_back)
    author.retaking, author.has_apply = base != newest, apply is not None
    author.succession.resume(known, keeper.streams, keeper.kept_generators(), own_streams, trails)
    if timeline.parts_at != step:
        applied = step > base.step, resumption.has_replayed
        point = sharing.ResumePoint(known.name, timeline.uid, step, base.created, *applied, timeline.beside)
        sharing.note_resume(point, keeper, own_streams)
    sharing.note_keeper(timeline.uid, keeper)
    author.note_progress(known)
    return state, step


@dataclass
class _Resumption:
    """Each way of resuming sets the process and the author's `redo`, and returns the state and its step."""

    known: View
    author: Author
    load: Callable[[StoredCheckpoint], tuple[Any, Surroundings]]
    base: Entry  # the checkpoint to begin at
    own_streams: States  # of the process, before it was set for this run
    trails: Collection[str]
    has_replayed: bool = False  # whether `apply` has changed generators or class attributes

    def __post_init__(self) -> None:
        pages = self.known.timeline.streams
        self._recorded = {at: _surroundings(self.known, page).generators for at, page in pages.items()}

    def from_the_checkpoint(self) -> tuple[Any, int]:
        """The job takes the later steps again, and may or may not repeat the checkpoint's tail."""
        tails, step = self.known.timeline.tails, self.base.step
        state, redo = self._at_the_base(self.known.read(lambda view: events_done_by(view, self.base)))
        if redo and (after_the_tail := tails.surroundings.get(step)):
            redo = replace(redo, is_tail_expected=tails.is_expected_again(step))
            if not redo.is_tail_expected:
                self.author.keeper.catch_up(_surroundings(self.known, after_the_tail))
        self.author.redo = redo
        return state, step

    def with_apply(self, apply: Reducer, *, may_go_back: bool) -> tuple[Any, int]:
        """After the newest event or, if the job could not go on from there exactly, from the checkpoint."""
        timeline = self.known.timeline
        rhythm = timeline.rhythm
        # Only events that such a job appended itself can be expected of it again.
        may_go_back &= rhythm.step is not None and rhythm.repeats is not False
        if not (may_go_back and rhythm.must_repeat):
            if self.base.start == timeline.journal.end.size:
                return self.from_the_checkpoint()
            try:
                return self._after_the_events(apply, rhythm.moves_late if may_go_back else [])
            except UnknownSurroundingsError:
                if not may_go_back:
                    raise
            self.author.keeper.note_how_it_leaves_classes()  # so that what `apply` did is taken back
            generators.write_all(self.own_streams)
        state, redo = self._at_the_base(self.base.start)
        self.author.redo = redo and replace(redo, is_despite_apply=True)
        return state, self.base.step

    def _at_the_base(self, events_done: int) -> tuple[Any, Redo | None]:
        state = self._load_and_restore(StoredCheckpoint(self.known, self.base))
        self._set_out(self.base.step, self._recorded)
        return state, self.known.read(lambda view: Redo.after(view, self.base.step, events_done, with_tail=True))

    def _after_the_events(self, apply: Reducer, moves_late: list[str]) -> tuple[Any, int]:
        known, author, timeline = self.known, self.author, self.known.timeline
        step = (timeline.journal.log.newest or self.base).step
        applying = Applying(known, author.keeper, apply, step)

        def begin(checkpoint: StoredCheckpoint) -> Any:
            state = self._load_and_restore(checkpoint)
            author.keeper.streams.set(self._recorded.get(checkpoint.step, {}))
            applying.begin(checkpoint.entry.start)
            return state

        state = known.read(lambda at: Rebuilding(known, at, applying, author.environment, begin).state_at(step, None))
        recorded = _surroundings(known, timeline.surroundings) if timeline.surroundings else Surroundings()
        self.has_replayed = applying.finish(recorded, moves_late)
        self._set_out(step, {})
        author.redo = known.read(lambda view: Redo.after(view, step, timeline.journal.end.size))
        author.applied_through = step
        return state, step

    def _load_and_restore(self, checkpoint: StoredCheckpoint) -> Any:
        state, kept = self.load(checkpoint)
        if earlier := sharing.keeper_of(self.known.timeline.uid):
            earlier.take_back_draws()
        self.author.keeper.restore(kept, self.known.timeline.set_up)
        return state

    def _set_out(self, step: int, recorded: dict[int, States]) -> None:
        course = Course(self.known.name, self.known.timeline.parts_at, recorded)
        self.author.keeper.streams.set_out(course, step, self.own_streams, self.trails)


def _base(view: View, newest: Entry) -> Entry:
    """A job that has logged after each of its saves may have been killed before it could do so after the last."""
    timeline = view.timeline
    if timeline.tails.is_newest_cut_short and timeline.step == newest.step and not flags_of(newest) & DISCONTINUITY:
        before = timeline.checkpoint_before(view.reader, newest.step - 1)
        is_parent = before is not None and before.id == Manifest.read(view.reader, newest.id).parent
        if before and is_parent and not timeline.is_inherited(before) and before.start >= timeline.journal.start:
            return before if timeline.events_only_log or before.start == timeline.journal.end.size else newest
    return newest


def part_at_a_load(view: View, keeper: Keeper) -> None:
    """For a new fork that is loaded, and not resumed, right after its parent was resumed."""
    origin = view.timeline.origin
    if origin and origin.step == view.timeline.step and (own := sharing.take_streams_from(origin.run, view.name)):
        keeper.streams.set_out(Course(view.name, origin.step, {}), origin.step, own, ())


def _surroundings(known: View, root: PageId) -> Surroundings:
    return Surroundings.of(known.read(lambda view: StoredRoot(view.reader, root, Trust(view.trust)).load()))
