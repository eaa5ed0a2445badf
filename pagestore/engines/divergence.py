"""Where two histories part: a replay from its recording, or one run from another."""

from collections import deque
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import zip_longest
from typing import Any, NamedTuple

from pagestore.checkpoint import Checkpoint, as_stored, compare
from pagestore.engines.notes import may_be_equal, notes_of
from pagestore.engines.recorded import Input, recorded_inputs
from pagestore.engines.sketch import covers_the_state, sketches_differ
from pagestore.errors import NotFoundError, ReplayError
from pagestore.format1.comparing import are_alike
from pagestore.history.journal import fingerprint_of, first_whole_step
from pagestore.history.segments import in_steps
from pagestore.history.timeline import Witness
from pagestore.inspect.difference import Difference
from pagestore.run import Run, view_of
from pagestore.values.fingerprints import Fingerprint

_INPUTS_SHOWN = 20


@dataclass(frozen=True)
class Divergence:
    """In each pair, and as `before` in each difference, the recording or the first run comes first."""

    step: int  # the first at which it can be seen
    reason: str
    agreed_at: int | None = None  # the last earlier step at which the states are known to be equal
    differences: Sequence[Difference] = ()
    differences_at: int | None = None  # the first step from `step` on at which both states are at hand
    inputs: Sequence[Input] = ()  # the last ones after `agreed_at`, up to and including `step`
    other_inputs: Sequence[Input] = ()  # those of the second run

    def __str__(self) -> str:
        agreed = "" if self.agreed_at is None else f" (the states were equal at step {self.agreed_at})"
        lines = [f"diverged at step {self.step}: {self.reason}{agreed}"]
        for title, items in [
            (f"differences at step {self.differences_at}", self.differences),
            ("inputs", self.inputs),
            ("inputs of the other run", self.other_inputs),
        ]:
            if items:
                lines += [f"{title}:", *(f"  {item}" for item in items)]
        return "\n".join(lines)


class DivergenceError(ReplayError):
    """A replay did not do what was recorded. `divergence` has the details."""

    def __init__(self, name: str, divergence: Divergence) -> None:
        super().__init__(name, divergence)
        self.name, self.divergence = name, divergence

    def __str__(self) -> str:
        return (
            f"the replay of run {self.name!r} {self.divergence}\n"
            "Use the code that recorded it, and read all that can vary through the context"
        )


class Mark(NamedTuple):
    """A step at which a state was saved, or at which the driver recorded something of it."""

    position: int  # how many events that state includes
    fingerprint: Fingerprint
    checkpoint: Checkpoint | None  # None if there was none, or it was pruned
    sketch: bytes = b""

    @classmethod
    def of(cls, checkpoint: Checkpoint, sketch: bytes = b"") -> "Mark":
        return cls(checkpoint.journal_position, as_stored(checkpoint).fingerprint, checkpoint, sketch)

    @property
    def is_conclusive(self) -> bool:
        """Whether it shows any difference in the state."""
        return self.checkpoint is not None or self.fingerprint.form != "neither" or covers_the_state(self.sketch)

    def equals(self, other: "Mark") -> bool | None:
        """None if what the two have cannot tell."""
        if self.fingerprint.hash and (same := self.fingerprint.equals(other.fingerprint)) is not None:
            return same
        if self.checkpoint and other.checkpoint:
            return not compare(self.checkpoint, other.checkpoint, limit=1)
        if sketches_differ(self.sketch, other.sketch):
            return False
        return (covers_the_state(self.sketch) and covers_the_state(other.sketch)) or None


def marks_from(run: Run, first: Checkpoint, last: int) -> dict[int, Mark]:
    """In the order of their steps."""
    entries = view_of(run).read(lambda view: list(in_steps(view.timeline.witnesses, view.reader, first.step, last + 1)))
    if (sequel := view_of(run).timeline.sequel) and sequel.witness.step <= last:
        entries.append(sequel.witness)
    marks = {
        entry.step: Mark(entry.start, fingerprint_of(witness), None, witness.sketch or b"")
        for entry in entries
        if (witness := Witness.of(entry)).state or witness.sketch
    }
    for kept in run.checkpoints(first.step, last + 1):
        marks[kept.step] = Mark.of(kept, marks[kept.step].sketch if kept.step in marks else b"")
    return dict(sorted(marks.items()))


def inputs_before(run: Run, agreed_at: int | None, step: int) -> list[Input]:
    return list(deque(recorded_inputs(run, None if agreed_at is None else agreed_at + 1, step + 1), _INPUTS_SHOWN))


def find_divergence(run: Run, other: Run) -> Divergence | None:
    """The first difference in states, inputs, decisions or effects, over the steps that both runs have and keep.

    Returns:
        None if there is none, up to the last state that the shorter run has recorded.

    Raises:
        NotFoundError: No difference shows, but the other run has nothing to compare that last state with.
    """
    last = min(run.step or 0, other.step or 0)
    ours, theirs = (marks_from(each, _oldest_checkpoint(each), each.step or 0) for each in (run, other))
    pairs = {step: (ours[step], theirs[step]) for step in sorted(ours.keys() & theirs.keys())}
    kept = {step: (a.checkpoint, b.checkpoint) for step, (a, b) in pairs.items() if a.checkpoint and b.checkpoint}
    agreed_steps, unequal = [], None
    for step, (a, b) in pairs.items():
        if (same := a.equals(b)) is False:
            unequal = step
            break
        agreed_steps += [step] * bool(same)
    # A checkpoint's id covers all the history before it, so the journal that a fork shares is not read.
    shared = max((step for step, (a, b) in kept.items() if a == b), default=None)
    found = _journal_difference(run, other, shared, last if unequal is None else unequal)
    if found is None and unequal is None:
        end = min(max(step for step, mark in marks.items() if mark.checkpoint) for marks in (ours, theirs))
        if not agreed_steps or agreed_steps[-1] < end:
            so_far = f"are equal at step {agreed_steps[-1]}, but " if agreed_steps else ""
            raise NotFoundError(
                f"runs {run.name!r} and {other.name!r} {so_far}cannot be compared at step {end}: only one of them "
                "has kept that state or its hash. Save both at the same steps"
            )
        return None
    step, reason = found or (unequal or 0, "the states differ")
    agreed_at = max((at for at in agreed_steps if at < step), default=None)
    shown_at = next((at for at in kept if at >= step), None)
    return Divergence(
        step,
        reason,
        agreed_at,
        () if shown_at is None else compare(*kept[shown_at]),
        shown_at,
        inputs_before(run, agreed_at, step),
        inputs_before(other, agreed_at, step),
    )


def _oldest_checkpoint(run: Run) -> Checkpoint:
    oldest = view_of(run).timeline.checkpoints.oldest
    return run.checkpoint(oldest.step if oldest else None)


def _both_journal(run: Run, other: Run) -> bool:
    return all(view_of(each).timeline.journal.log.newest for each in (run, other))


def _journal_difference(run: Run, other: Run, start: int | None, last: int) -> tuple[int, str] | None:
    if not _both_journal(run, other):
        return None
    whole = max(view_of(each).read(first_whole_step) for each in (run, other))
    if whole > (float("-inf") if start is None else start):
        start = int(whole)
    for pair in zip_longest(_happenings(run, start, last), _happenings(other, start, last)):
        if None in pair or not pair[0].matches(pair[1]):
            step = min(each.step for each in pair if each)
            ours, theirs = (each.description if each and each.step == step else "nothing more" for each in pair)
            if ours == theirs:
                return step, f"the runs differ in {ours}"
            return step, f"{run.name!r} has {ours} where {other.name!r} has {theirs}"
    return None


class _Happening(NamedTuple):
    step: int
    call: Any  # what kind of note it is, and of which call; None for an event that no driver wrote
    value: Any
    description: str
    digest: str

    def matches(self, other: "_Happening") -> bool:
        is_same_call = (self.step, self.call) == (other.step, other.call)
        return is_same_call and may_be_equal(self.digest, other.digest) and are_alike(self.value, other.value)


def _happenings(run: Run, start: int | None, last: int) -> Iterator[_Happening]:
    """Delivery ids are left out, since every run has its own."""
    for entry in run.journal(start, last + 1):
        notes = notes_of(entry.event)
        if notes is None:
            yield _Happening(entry.step, None, entry.event, "an event", "")
        for note in notes or ():
            if note.is_call:
                yield _Happening(entry.step, (note.kind, note.call), note.value, str(note), note.digest)
