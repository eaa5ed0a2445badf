"""Loads a run's newest state, and sets the process as it was then."""

from collections.abc import Callable
from functools import partial
from typing import Any

from pagestore.checkpoint import Checkpoint
from pagestore.errors import NotFoundError
from pagestore.history.environment import Environment
from pagestore.history.journal import Reducer, events_done_by
from pagestore.history.redo import Redo
from pagestore.history.view import View
from pagestore.pages.page import PageId
from pagestore.rebuilding import Rebuilding
from pagestore.surroundings import generators, sharing
from pagestore.surroundings.keeper import Keeper
from pagestore.surroundings.stored import Surroundings
from pagestore.surroundings.streams import Course
from pagestore.values.names import Trust
from pagestore.values.read.root import StoredRoot


def resumed(
    known: View,
    keeper: Keeper,
    load: Callable[[Checkpoint], tuple[Any, Surroundings]],
    apply: Reducer | None,
    environment: Environment | None,
) -> tuple[Any, int, Redo | None]:
    """The state, its step, and what the job will commit again if the run has records of later steps."""
    timeline, own_streams = known.timeline, generators.read_all()
    if (base := timeline.checkpoints.newest) is None:
        raise NotFoundError(f"run {known.name!r} has no checkpoint yet")

    def load_and_restore(checkpoint: Checkpoint) -> Any:
        state, kept = load(checkpoint)
        if earlier := sharing.keeper_of(timeline.uid):
            earlier.take_back_draws()
        keeper.restore(kept)
        return state

    if apply is None or base.start == timeline.journal.end.size:
        step, events = base.step, known.read(lambda view: events_done_by(view, base))
        recorded = {at: _surroundings(known, page).generators for at, page in timeline.streams.items()}
        state, course = load_and_restore(Checkpoint(known, base)), Course(known.name, timeline.parts_at, recorded)
    else:
        step, events = (timeline.journal.log.newest or base).step, timeline.journal.end.size
        rebuild = partial(Rebuilding, known, apply=apply, environment=environment, load=load_and_restore)
        state = known.read(lambda view: rebuild(view).state_at(step, None))
        if timeline.surroundings:
            keeper.catch_up(_surroundings(known, timeline.surroundings))
        else:
            needs_streams = timeline.parts_at != step
            keeper.require_no_unknown_moves(known.name, timeline.moved_with_events, needs_streams=needs_streams)
        course = Course(known.name, timeline.parts_at, {})
    keeper.streams.set_out(course, step, own_streams)
    if course.parts_at != step:
        sharing.note_resume(known.name, keeper, base.created, own_streams)
    sharing.note_keeper(timeline.uid, keeper)
    return state, step, known.read(lambda view: Redo.after(view, step, events))


def part_at_a_load(view: View, keeper: Keeper) -> None:
    """For a new fork that is loaded, and not resumed, right after its parent was resumed."""
    origin = view.timeline.origin
    if origin and origin.step == view.timeline.step and (own := sharing.take_streams_from(origin.run, view.name)):
        keeper.streams.set_out(Course(view.name, origin.step, {}), origin.step, own)


def _surroundings(known: View, root: PageId) -> Surroundings:
    return Surroundings.of(known.read(lambda view: StoredRoot(view.reader, root, Trust(view.trust)).load()))
