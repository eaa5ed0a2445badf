"""Computes the state at a step: chooses the checkpoint to replay from, and how far to go to be sure of the result."""

from typing import Any

from pagestore.checkpoint import Checkpoint
from pagestore.engines.awaiting import Waiter
from pagestore.engines.marks import marks_from
from pagestore.engines.replay import Replay, as_declared
from pagestore.engines.simulation import Simulation
from pagestore.history.moments import is_by
from pagestore.history.segments import in_steps
from pagestore.run import Run, view_of
from pagestore.surroundings.generators import State
from pagestore.surroundings.keeper import Keeper, left_as_they_are


def nearest_checkpoint(run: Run, step: int) -> Checkpoint:
    """The last checkpoint at or before `step`. Raises `NotFoundError` unless the kept journal leads from it there."""
    return run.checkpoint(view_of(run).read(lambda view: view.timeline.base_for(view.reader, step)).step)


def earliest_checkpoint(run: Run, until: int) -> Checkpoint:
    """The first checkpoint from which a replay can reach `until`, given the kept journal and the run's environment."""
    base = view_of(run).read(lambda view: view.timeline.journal_base(view.reader))
    dropped = view_of(run).timeline.journal.start
    usable = [cp for cp in run.checkpoints(base.step if base else None, until + 1) if cp.journal_position >= dropped]
    usable = [as_declared(cp, run) if cp.step == until else cp for cp in usable]
    starts = usable[:1] + [cp for cp in usable[1:] if cp.discontinuity] or [nearest_checkpoint(run, until)]
    first = starts.pop()
    while starts and starts[-1].environment == first.environment:
        first = starts.pop()
    return first


async def checked_state(
    simulation: Simulation,
    run: Run,
    base: Checkpoint,
    step: int,
    waiter: Waiter,
    keeper: Keeper,
    *,
    beyond: bool = False,
    strict: bool = False,
) -> tuple[Any, dict[str, State]]:
    """The state at `step`, and where that leaves the generators that the run uses. `keeper` sets the process for it.

    If too little is recorded of that state to be sure of it, a first pass looks ahead to the next step of which enough
    is. With `beyond` it looks ahead in any case, to show that the code is still the recorded one before a scenario
    takes new steps. With `strict`, class attributes are checked too, where otherwise they are only set.
    """
    stopover = None
    if (further := _step_to_check(run, base, step + beyond)) > step:
        with left_as_they_are():
            stopover = await Replay(simulation, run, base, waiter, Keeper(watching=False)).look_ahead(
                further, wanted=step, stopover_step=step
            )
    replay = Replay(simulation, run, base, waiter, keeper, strict=strict)
    return await replay.state_at(step, None if strict else stopover), replay.streams()


async def checked_state_by_time(simulation: Simulation, run: Run, known: int, time: float, waiter: Waiter) -> Any:
    """The state of the last step by this simulated time. `known` is the last committed step by then.

    The steps after it that have no commit have no recorded time either. So a first pass takes them all to find the
    step, and a second one stops there.
    """
    base, step = nearest_checkpoint(run, known), known
    following = view_of(run).read(lambda view: view.timeline.next_step_with_a_state(view.reader, known))
    last = (run.step or 0) if following is None else following - 1

    def note_time(at: int, state: Any) -> None:
        nonlocal step
        if at <= last and (now := simulation.time_of(state)) is not None and is_by(now, time):
            step = max(step, at)

    with left_as_they_are():
        if last == known or simulation.time is None:
            return (await checked_state(simulation, run, base, known, waiter, Keeper(watching=False)))[0]
        with left_as_they_are():
            search = Replay(simulation, run, base, waiter, Keeper(watching=False), after_each_step=note_time)
            stopover = await search.look_ahead(_step_to_check(run, base, last), wanted=last, stopover_step=known)
        del search  # Its state may be large.
        return await Replay(simulation, run, base, waiter, Keeper(watching=False)).state_at(step, stopover)


def _step_to_check(run: Run, base: Checkpoint, step: int) -> int:
    """How far to replay to confirm the state at `step`: to the first conclusive mark, or else to the last mark."""
    following = view_of(run).read(lambda view: next(in_steps(view.timeline.checkpoints, view.reader, step, None), None))
    if following is None and (sequel := view_of(run).timeline.sequel):
        following = sequel.witness
    best = step
    for at, mark in marks_from(run, base, following.step if following else run.step or 0).items():
        if at >= step:
            if mark.checkpoint and mark.checkpoint.discontinuity and not mark.checkpoint.corrected:
                break
            best = at
            if mark.is_conclusive:
                break
    return best
