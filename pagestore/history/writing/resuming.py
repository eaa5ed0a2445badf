"""Loads a run's newest state, and sets the process as it was then."""

from collections.abc import Callable
from dataclasses import replace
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
from pagestore.history.writing.applying import Applying
from pagestore.history.writing.author import Author
from pagestore.pages.page import PageId
from pagestore.surroundings import generators, sharing
from pagestore.surroundings.keeper import Keeper
from pagestore.surroundings.stored import Surroundings
from pagestore.surroundings.streams import Course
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

    With `may_go_back`, a step whose tail was cut short is taken again, from the checkpoint before.
    """
    timeline, keeper, own_streams, trails = known.timeline, author.keeper, generators.read_all(), succession.trails()
    if (newest := timeline.checkpoints.newest) is None:
        raise NotFoundError(f"run {known.name!r} has no checkpoint yet")

    def load_and_restore(checkpoint: StoredCheckpoint) -> Any:
        state, kept = load(checkpoint)
        if earlier := sharing.keeper_of(timeline.uid):
            earlier.take_back_draws()
        keeper.restore(kept, timeline.set_up)
        return state

    recorded = {at: _surroundings(known, page).generators for at, page in timeline.streams.items()}
    base = known.read(lambda view: _base(view, newest)) if may_go_back and apply is None else newest
    author.applied_through = None
    if apply is not None and may_go_back and timeline.rhythm.must_repeat and base.start >= timeline.journal.start:
        step, state = base.step, load_and_restore(StoredCheckpoint(known, base))
        keeper.streams.set_out(Course(known.name, timeline.parts_at, recorded), step, own_streams, trails)
        redo = known.read(lambda view: Redo.after(view, step, base.start, with_tail=True))
        redo = redo and replace(redo, is_despite_apply=True)
    elif apply is None or base.start == timeline.journal.end.size:
        step, events = base.step, known.read(lambda view: events_done_by(view, base))
        state = load_and_restore(StoredCheckpoint(known, base))
        keeper.streams.set_out(Course(known.name, timeline.parts_at, recorded), step, own_streams, trails)
        redo = known.read(lambda view: Redo.after(view, step, events, with_tail=True))
        if redo and (after_the_tail := timeline.tails.surroundings.get(step)):
            redo = replace(redo, is_tail_expected=timeline.tails.is_expected_again(step))
            if not redo.is_tail_expected:
                keeper.catch_up(_surroundings(known, after_the_tail))
    else:
        step = (timeline.journal.log.newest or base).step
        applying = Applying(known, keeper, apply, step)

        def begin(checkpoint: StoredCheckpoint) -> Any:
            state = load_and_restore(checkpoint)
            keeper.streams.set(recorded.get(checkpoint.step, {}))
            applying.begin(checkpoint.entry.start)
            return state

        state = known.read(lambda at: Rebuilding(known, at, applying, author.environment, begin).state_at(step, None))
        applying.finish(_surroundings(known, timeline.surroundings) if timeline.surroundings else Surroundings())
        keeper.streams.set_out(Course(known.name, timeline.parts_at, {}), step, own_streams, trails)
        redo = known.read(lambda view: Redo.after(view, step, timeline.journal.end.size))
        author.applied_through = step
    author.redo, author.retaking, author.has_apply = redo, base != newest, apply is not None
    author.succession.resume(known, keeper.streams, keeper.kept_generators(), own_streams, trails)
    if timeline.parts_at != step:
        sharing.note_resume(known.name, timeline.uid, timeline.beside, keeper, base.created, own_streams)
    sharing.note_keeper(timeline.uid, keeper)
    author.note_progress(known)
    return state, step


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
