"""Joins two copies of one run, so that the result has whatever either of them still keeps."""

from collections.abc import Callable, Collection, Hashable, Iterable
from copy import copy
from operator import attrgetter

from pagestore.history.log import Entry, Log, WritePage
from pagestore.history.pruning import noting_later_events, step_went_on
from pagestore.history.segments import Chain, Position
from pagestore.history.timeline import DISCONTINUITY, Timeline, flags_of
from pagestore.history.view import View


def goes_on_from(newer: View, older: Timeline) -> bool:
    """Whether `newer` has all of the history of `older`, kept or pruned, and perhaps more."""
    return newer.timeline.continues(newer.reader, older) or _was_rewound_into(older, newer)


def _was_rewound_into(older: Timeline, newer: View) -> bool:
    """Whether `older` is just a rewind to a step that both copies had passed before they parted."""
    ours, reader = newer.timeline, newer.reader
    if older.uid != ours.uid or older.rewinds[-1:] != [(older.version, older.step)]:
        return False
    step, shared = older.rewinds[-1][1], older.writers.keys() & ours.writers.keys()
    if not shared:
        return False
    token = max(shared, key=lambda token: min(older.writers[token], ours.writers[token]))
    stopped_first = min(older, ours, key=lambda timeline: timeline.writers[token])
    version, reached = stopped_first.writers[token], stopped_first.step_of(token)
    if reached is None or reached < step or any(at > version and to < step for at, to in older.rewinds + ours.rewinds):
        return False
    # `older` may have added to that very step since they parted.
    events = ours.journal.through_step(reader, step, Position(ours.journal.start)).end
    has_events = events == older.journal.end or older.journal.end.size <= ours.journal.start
    own, there = older.checkpoints.newest, ours.checkpoint_before(reader, step)
    has_checkpoint = own is None or ours.holds(reader, own) or own.step < step
    if own and not has_checkpoint:  # Then it must have been pruned, and not be one that only `older` ever had.
        has_checkpoint = reached > step and not flags_of(own) & DISCONTINUITY and (there is None or there.step < step)
    has_effects = (
        older.effects.kept_end <= ours.effects.through_step(reader, step, Position()).kept_end or reached > step
    )
    has_decisions = older.decisions.end == ours.decisions.through_step(reader, step, Position()).end
    return (
        has_events
        and has_checkpoint
        and has_decisions
        and has_effects
        and (reached > step or older.context == ours.context)
    )


def joins_up(older: Timeline, newer: Timeline) -> bool:
    """Whether the two journals make one without a gap."""
    return older.journal.log.newest is None or older.journal.end.size >= newer.journal.start


def merged(older: View, newer: View, write: WritePage, without: Collection[int] = ()) -> Timeline:
    """`newer`, which continues `older`, with the history that only `older` still keeps.

    Where their journals do not join up, that is its checkpoints and not its events. `without` has the steps of
    checkpoints to leave out.
    """

    def union(old: Iterable[Entry], new: Log, key: Callable[[Entry], Hashable]) -> Log:
        entries = list(new.entries(newer.reader))
        known = set(map(key, entries))
        only_old = [entry for entry in old if key(entry) not in known]
        return Log.of(sorted(only_old + entries, key=attrgetter("step", "start")), write) if only_old else new

    was, result, reader = older.timeline, copy(newer.timeline), older.reader
    checkpoints = was.checkpoints.entries(reader)
    if not joins_up(was, result):
        # More may have happened in its last step than it knows.
        checkpoints = (
            step_went_on(e) if e.step == was.step else noting_later_events(was, reader, e) for e in checkpoints
        )
    elif was.journal.log.newest and was.journal.start < result.journal.start:
        events = union(was.journal.log.entries(reader), result.journal.log, attrgetter("start"))
        result.journal = Chain(events, result.journal.end)
        result.witnesses = union(was.witnesses.entries(reader), result.witnesses, attrgetter("step", "start", "note"))
    if without:
        by_step = {entry.step: entry for entry in (*checkpoints, *result.checkpoints.entries(newer.reader))}
        result.checkpoints = Log.of((by_step[step] for step in sorted(by_step) if step not in without), write)
    elif was.step is not None:
        result.checkpoints = union(checkpoints, result.checkpoints, attrgetter("step"))
    if was.step is not None:
        result.contexts = union(was.contexts.entries(reader), result.contexts, attrgetter("step", "id", "note"))
    return result
