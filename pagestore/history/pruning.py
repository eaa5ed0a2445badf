"""Releases checkpoints from a timeline, and with them whatever only they needed."""

import time
from collections.abc import Collection
from copy import copy
from dataclasses import dataclass

from msgspec.structs import replace

from pagestore.errors import UsageError
from pagestore.history.log import Entry, Log
from pagestore.history.outbox import read_acknowledged
from pagestore.history.retention import Retention, steps_to_keep
from pagestore.history.tags import tagged_steps
from pagestore.history.timeline import DISCONTINUITY, OBSERVED, STEP_WENT_ON, Timeline, flags_of, state_of
from pagestore.history.view import View
from pagestore.pages.graph import Walk
from pagestore.pages.reader import PageReader
from pagestore.trees.writer import DraftWriter

# A standing policy runs again when a run has grown by this share, so that its cost per commit stays constant.
_SLACK = 32


@dataclass(frozen=True)
class PruneReport:
    """What a prune did or, with `dry_run`, would do. The next `gc` frees the pages.

    Attributes:
        released: The steps of the checkpoints that went, in order.
        kept: The steps of those that stayed.
        dropped_events: How many events `drop_journal` dropped.
    """

    released: list[int]
    kept: list[int]
    dropped_events: int = 0
    dry_run: bool = False


def require_prunable(name: str, timeline: Timeline, policy: Retention) -> None:
    if policy.drop_journal and (newest := timeline.checkpoints.newest) and flags_of(newest) & OBSERVED:
        raise UsageError(
            f"run {name!r} saves only what it observes, and is rebuilt from its whole journal, so it could never go on "
            "after drop_journal; prune without that"
        )


def plan_prune(view: View, timeline: Timeline, reader: PageReader, policy: Retention) -> PruneReport:
    """What the policy releases, apart from the checkpoints that a tag or a replay of the journal needs."""
    require_prunable(view.name, timeline, policy)
    entries = list(timeline.checkpoints.entries(reader))
    walk = Walk(reader.source)
    kept = steps_to_keep(policy, entries, timeline.journal.end.size, time.time(), lambda entry: walk.add([entry.id]))
    start = timeline.journal.start
    if policy.drop_journal:
        start = max(start, min((entry.start for entry in entries if entry.step in kept), default=0))
    if entries and start < timeline.journal.end.size:
        base = next((entry for entry in reversed(entries) if entry.start <= start), entries[0])
        # Replay cannot pass a migration or a correction, so it has to start again from each.
        kept.update(e.step for e in entries if e is base or (e.step > base.step and flags_of(e) & DISCONTINUITY))
    if len(kept) < len(entries):
        kept |= tagged_steps(view.backend, entries)
    released = [entry.step for entry in entries if entry.step not in kept]
    return PruneReport(released, sorted(kept), start - timeline.journal.start)


def pruned(view: View, timeline: Timeline, writer: DraftWriter, released: Collection[int], events: int = 0) -> Timeline:
    """The timeline without the checkpoints at these steps, its oldest `events`, and its acknowledged effects."""
    reader, write = writer.sink.reader, writer.write_page
    result = copy(timeline)
    if released or events:
        gone = set(released)
        entries = [entry for entry in timeline.checkpoints.entries(reader) if entry.step not in gone]
        kept = {entry.id for entry in entries}
        new_start = timeline.journal.start + events
        noted = (noting_later_events(timeline, reader, e) if e.start < new_start else e for e in entries)
        result.checkpoints = Log.of(noted, write)
        result.contexts = Log.of((entry for entry in timeline.contexts.entries(reader) if entry.note in kept), write)
    if events:
        result.journal = timeline.journal.since(reader, writer, timeline.journal.start + events)
        start = result.journal.start
        result.witnesses = Log.of(
            (entry for entry in timeline.witnesses.entries(reader) if entry.start >= start), write
        )
    if newest := timeline.effects.log.newest:
        # The newest step's effects stay, since the ids of that step's next effects count them. So do those after the
        # newest checkpoint, which a resumed job emits again.
        saved = timeline.checkpoints.newest or newest
        recent = timeline.effects.log.last(reader, lambda entry: entry.step < min(newest.step, saved.step + 1))
        done = min(
            read_acknowledged(view.backend, view.name, timeline)[1].below, recent.start + recent.size if recent else 0
        )
        result.effects = timeline.effects.since(reader, writer, done)
    size = result.checkpoints.size
    result.prune_at = size + 1 + size // _SLACK
    return result


def noting_later_events(timeline: Timeline, reader: PageReader, checkpoint: Entry) -> Entry:
    """A tag can keep a checkpoint whose journal goes. Replay must then know whether that was all of its step."""
    last = timeline.journal.log.last(reader, lambda entry: entry.step <= checkpoint.step)
    if last is None or last.start < checkpoint.start:
        return checkpoint
    return step_went_on(checkpoint)


def step_went_on(checkpoint: Entry) -> Entry:
    return replace(checkpoint, note=state_of(checkpoint) + bytes([flags_of(checkpoint) | STEP_WENT_ON]))
