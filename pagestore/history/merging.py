"""Brings a copy of a run up to date without losing what the original has pruned since."""

from collections.abc import Callable, Hashable
from copy import copy
from operator import attrgetter

from pagestore.history.log import Entry, Log, WritePage
from pagestore.history.segments import Chain
from pagestore.history.timeline import Timeline
from pagestore.history.view import View


def joins_up(older: Timeline, newer: Timeline) -> bool:
    """Whether the two journals make one without a gap."""
    return older.journal.log.newest is None or older.journal.end.size >= newer.journal.start


def merged(older: View, newer: View, write: WritePage) -> Timeline:
    """`newer`, which continues `older` and joins up with it, with all the history that only `older` still keeps."""

    def union(old: Log, new: Log, key: Callable[[Entry], Hashable]) -> Log:
        entries = list(new.entries(newer.reader))
        known = set(map(key, entries))
        only_old = [entry for entry in old.entries(older.reader) if key(entry) not in known]
        return Log.of(sorted(only_old + entries, key=attrgetter("step", "start")), write) if only_old else new

    was, result = older.timeline, copy(newer.timeline)
    if was.step is not None:
        result.checkpoints = union(was.checkpoints, result.checkpoints, attrgetter("step"))
        result.contexts = union(was.contexts, result.contexts, attrgetter("step", "id", "note"))
    if was.journal.log.newest and was.journal.start < result.journal.start:
        result.journal = Chain(union(was.journal.log, result.journal.log, attrgetter("start")), result.journal.end)
        result.witnesses = union(was.witnesses, result.witnesses, attrgetter("step", "start", "note"))
    return result
