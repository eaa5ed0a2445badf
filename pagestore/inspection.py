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
    """What was saved as `meta=`, if anything was."""
    return records.meta_of(as_stored(checkpoint))


def params_of(run: Run) -> Shown | None:
    """The parameters that the run was started or forked with, if it has any."""
    return view_of(run).read(records.params_in)


def events(run: Run, start: int | None = None, stop: int | None = None, *, last: int | None = None) -> list[Item]:
    """The kept events with `start <= step < stop`, oldest first; with `last`, only so many of the newest."""
    return view_of(run).read(lambda at: records.items_between(at, at.timeline.journal, journal.KIND, start, stop, last))


def decided(run: Run, start: int | None = None, stop: int | None = None, *, last: int | None = None) -> list[Item]:
    """Like `events`, for decisions."""
    return view_of(run).read(
        lambda at: records.items_between(at, at.timeline.decisions, decisions.KIND, start, stop, last)
    )


def decision(run: Run, *keys: str | int) -> Item:
    """The decision under the first of these keys that has one. Raises `NotFoundError` if none has."""
    return view_of(run).read(lambda view: records.find_decision(view, keys))


def pending_effects(run: Run) -> list[Item]:
    """The effects that are not acknowledged, oldest first."""
    return view_of(run).read(records.unacknowledged_effects)


@dataclass(frozen=True)
class Loss:
    """How much history a change drops."""

    checkpoints: int
    events: int
    decisions: int
    effects: int


def loss(run: Run, step: int | None = None) -> Loss:
    """What rewinding the run to `step` would drop or, with no step, deleting it."""

    def count(view: View) -> Loss:
        kept = Timeline() if step is None else view.timeline.through_step(view.reader, step)
        was, now = view.timeline.logs(), kept.logs()
        return Loss(*(was[name].size - now[name].size for name in ("checkpoints", "journal", "decisions", "effects")))

    return view_of(run).read(count)
