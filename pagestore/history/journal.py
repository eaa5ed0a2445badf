"""Reads a run's events, and replays them onto a checkpoint."""

from collections.abc import Callable, Iterator
from itertools import takewhile
from typing import Any, NamedTuple

from pagestore.errors import NotFoundError, ReplayError
from pagestore.history.log import Entry
from pagestore.history.manifest import Manifest
from pagestore.history.segments import Position, Segment, in_steps, read_segments
from pagestore.history.timeline import STEP_WENT_ON, UNCOMPARABLE, Witness, flags_of
from pagestore.history.view import View
from pagestore.support.awaitables import not_awaitable
from pagestore.values.copies import fingerprint
from pagestore.values.fingerprints import Fingerprint

KIND = "event"
DRIVER_EVENT = "pagestore.step"  # the only key of an event that the driver wrote
SAVE_THE_NEWEST_FIRST = "a change would leave them out, so first save run.load(apply=...) as a checkpoint, or rewind"

Reducer = Callable[[Any, Any], Any]


class JournalEntry(NamedTuple):
    """An event, with the step and the simulated time of its commit."""

    position: int  # how many events came before it
    step: int
    time: float | None
    event: Any


def read_journal(view: View, start: int | None = None, stop: int | None = None) -> Iterator[JournalEntry]:
    """The events that `view` knows with `start <= step < stop`. With no `start`, from the oldest that it keeps."""
    journal = view.timeline.journal

    def entries(at: View) -> Iterator[JournalEntry]:
        if at.timeline.journal.start > journal.start or (start is not None and start < first_whole_step(at)):
            raise NotFoundError(f"the journal of {view.name!r} before step {first_whole_step(at)} was dropped")
        known = takewhile(
            lambda e: e.start < journal.end.size, in_steps(at.timeline.journal.log, at.reader, start, stop)
        )
        for segment in read_segments(
            at.reader, known, KIND, Position() if start is None and not journal.start else None, at.trust
        ):
            entry = segment.entry
            for position, event in enumerate(segment.values(), entry.start):
                yield JournalEntry(position, entry.step, entry.time, event)

    return view.stream(entries)


def first_whole_step(view: View) -> int | float:
    """No event was dropped from this step on."""
    timeline = view.timeline
    if not timeline.journal.start:
        return float("-inf")
    start = timeline.journal.start
    # The journal is cut at a checkpoint, whose own commit's events go with what is before it.
    later = timeline.checkpoints.entries(view.reader, lambda entry: entry.start < start)
    base = next((entry for entry in later if entry.start >= start), None)
    cuts = [next(timeline.witnesses.entries(view.reader), None), base]
    return min((cut.step for cut in cuts if cut and cut.start == start), default=timeline.step or 0) + 1


def require_no_events_after(view: View, checkpoint: Entry, time: float | None = None, cure: str = "") -> None:
    """Committed work is never dropped silently."""
    end = view.timeline.journal.end.size
    if time is not None and end > checkpoint.start:
        last = view.read(lambda at: at.timeline.journal.log.last(at.reader, lambda entry: entry.is_by(time)))
        end = min(end, last.start + last.size) if last else 0
    if end > checkpoint.start:
        raise ReplayError(
            f"run {view.name!r} has {end - checkpoint.start} events after its checkpoint at step {checkpoint.step}; "
            + (cure or f"pass apply= to replay them, or load(step={checkpoint.step}) to leave them out")
        )


def events_done_by(view: View, checkpoint: Entry) -> int:
    """How many events a job has behind it when it is resumed from the checkpoint with no `apply`.

    It takes the later steps again, and appends their events again. Raises if there are others that its state may lack.
    """
    journal, done = view.timeline.journal, checkpoint.start
    if journal.end.size == done:
        return done
    last = journal.log.last(view.reader, lambda entry: entry.step <= checkpoint.step)
    if journal.start > done or (last and last.start >= done):
        if last is None or not view.timeline.events_only_log:
            require_no_events_after(view, checkpoint)
        done = last.start + last.size if last else done
    first = next(in_steps(journal.log, view.reader, checkpoint.step + 1, None), None)
    if first and is_drivers(Segment.read(view.reader, first, KIND, view.trust).value(0)):
        raise ReplayError(f"run {view.name!r} has the driver's steps after its checkpoint; go on with Driver.record")
    return done


def is_drivers(event: Any) -> bool:
    return type(event) is dict and event.keys() == {DRIVER_EVENT}


def witnesses_after(view: View, base: Entry) -> Iterator[tuple[Entry, Fingerprint]]:
    """Each later place at which a state's hash was taken, as at every checkpoint, pruned or not."""
    for entry in in_steps(view.timeline.witnesses, view.reader, base.step + 1, None):
        if (found := fingerprint_of(Witness.of(entry))).form != "neither":
            yield entry, found


def fingerprint_of(witness: Witness) -> Fingerprint:
    if witness.state in (b"", UNCOMPARABLE):
        return Fingerprint("", "neither")
    return Fingerprint(witness.state.hex(), "format 1" if witness.sketch is None else "format 2")


def replay(view: View, base: Entry, state: Any, apply: Reducer, step: int, time: float | None, limit: int) -> Any:
    """Apply the events after the checkpoint `base`, up to `step` and `time`, among the journal's first `limit`."""

    def within(entry: Entry) -> bool:
        return entry.step <= step and (time is None or entry.time is None or entry.time <= time)

    journal, after = view.timeline.journal, Manifest.read(view.reader, base.id).journal
    if after.size < journal.start:
        if base.step == step and not flags_of(base) & STEP_WENT_ON:
            return state
        raise NotFoundError(f"the journal of {view.name!r} after the checkpoint at step {base.step} was dropped")
    later = (e for e in journal.log.entries(view.reader, lambda e: e.start <= after.size) if e.start >= after.size)
    checks = takewhile(lambda pair: within(pair[0]), witnesses_after(view, base))
    check = next(checks, None)
    position = after.size
    for segment in read_segments(
        view.reader, takewhile(lambda e: e.start < limit and within(e), later), KIND, after, view.trust
    ):
        while check and check[0].start <= position:
            _require_hash(view, state, *check)
            check = next(checks, None)
        for event in segment.values():
            state = not_awaitable(apply(state, event), "apply")
            if state is None:
                raise ReplayError("apply returned None; it must return the state, even one that it changed in place")
        position += segment.entry.size
    while check and check[0].start <= position:
        _require_hash(view, state, *check)
        check = next(checks, None)
    if position < limit and step == view.timeline.step and time is None:
        raise ReplayError(f"the journal of {view.name!r} ends at event {position}, and its head records {limit}")
    return state


def _require_hash(view: View, state: Any, witness: Entry, expected: Fingerprint) -> None:
    if fingerprint(state).equals(expected) is False:
        raise ReplayError(
            f"replaying {view.name!r} to step {witness.step} gives another state than the one saved there and since "
            "pruned: the state was changed outside events, or `apply` is not the function that the run used"
        )
