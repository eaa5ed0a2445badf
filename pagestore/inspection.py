"""Reads a run's events, decisions, effects and settings for people, whether or not their classes can be imported."""

from dataclasses import dataclass

from pagestore.browse import records
from pagestore.browse.records import Item, Shown
from pagestore.checkpoint import Checkpoint, as_stored
from pagestore.history import decisions, journal
from pagestore.history.timeline import Timeline
from pagestore.history.view import View
from pagestore.run import Run, view_of

__all__ = ["Item", "Loss", "Shown", "decided", "decision", "events", "loss", "meta_of", "params_of", "pending_effects"]


def meta_of(checkpoint: Checkpoint) -> Shown | None:
    """What the checkpoint was given as `meta=`, or None if it was given nothing."""
    return records.meta_of(as_stored(checkpoint))


def params_of(run: Run) -> Shown | None:
    """The parameters that the run was started or forked with, or None if it has none."""
    return view_of(run).read(records.params_in)


def events(run: Run, start: int | None = None, stop: int | None = None, *, last: int | None = None) -> list[Item]:
    """The events that the run still keeps, oldest first.

    Args:
        run: The run.
        start: The first step to take. By default, the first that there is.
        stop: The step to end before. By default, there is no end.
        last: Take only this many of the newest in that range.
    """
    return view_of(run).read(lambda at: records.items_between(at, at.timeline.journal, journal.KIND, start, stop, last))


def decided(run: Run, start: int | None = None, stop: int | None = None, *, last: int | None = None) -> list[Item]:
    """The run's decisions, oldest first, each with its key. The arguments are those of `events`."""
    return view_of(run).read(
        lambda at: records.items_between(at, at.timeline.decisions, decisions.KIND, start, stop, last)
    )


def decision(run: Run, *keys: str | int) -> Item:
    """The decision under the first of these keys that has one.

    Raises:
        NotFoundError: The run has a decision under none of them.
    """
    return view_of(run).read(lambda view: records.find_decision(view, keys))


def pending_effects(run: Run) -> list[Item]:
    """The effects that are not acknowledged, oldest first, each with its delivery id as its key."""
    return view_of(run).read(records.unacknowledged_effects)


@dataclass(frozen=True)
class Loss:
    """How many checkpoints, events, decisions and effects a change to a run would drop."""

    checkpoints: int
    events: int
    decisions: int
    effects: int


def loss(run: Run, step: int | None = None) -> Loss:
    """What rewinding the run to `step` would drop or, with no step, what deleting it would. It changes nothing."""

    def count(view: View) -> Loss:
        kept = Timeline() if step is None else view.timeline.through_step(view.reader, step)
        was, now = view.timeline.logs(), kept.logs()
        return Loss(*(was[name].size - now[name].size for name in ("checkpoints", "journal", "decisions", "effects")))

    return view_of(run).read(count)
