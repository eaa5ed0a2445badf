"""Where two histories part: a replay from its recording, or one run from another."""

from collections import deque
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import zip_longest
from typing import Any, NamedTuple

from pagestore.checkpoint import Checkpoint, compare
from pagestore.engines.marks import marks_from
from pagestore.engines.notes import may_be_equal, notes_of
from pagestore.engines.recorded import Input, recorded_inputs
from pagestore.errors import NotFoundError, ReplayError
from pagestore.format1.comparing import are_alike
from pagestore.history.journal import first_whole_step
from pagestore.inspect.difference import Difference
from pagestore.run import Run, view_of

_INPUTS_SHOWN = 20


@dataclass(frozen=True)
class Divergence:
    """The first difference between a recording and its replay, or between two runs. It prints as a report.

    Attributes:
        step: The first step at which a difference can be seen.
        reason: What differs there.
        agreed_at: The last earlier step at which the states are known to be equal, if there is one.
        differences: Where the states differ. In each, `before` is the value in the recording, or in the first run.
        differences_at: The step of those differences: the first from `step` on at which both whole states are at hand.
        inputs: The last 20 inputs of the recording, or of the first run, after `agreed_at` and up to `step`.
        other_inputs: The same for the second run.
    """

    step: int
    reason: str
    agreed_at: int | None = None
    differences: Sequence[Difference] = ()
    differences_at: int | None = None
    inputs: Sequence[Input] = ()
    other_inputs: Sequence[Input] = ()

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
    """A replay did not do what was recorded.

    Attributes:
        name: The run's name.
        divergence: The step, the cause and the paths that differ, as a `Divergence`.
    """

    def __init__(self, name: str, divergence: Divergence) -> None:
        super().__init__(name, divergence)
        self.name, self.divergence = name, divergence

    def __str__(self) -> str:
        return (
            f"the replay of run {self.name!r} {self.divergence}\n"
            "Use the code that recorded it, and read all that can vary through the context"
        )


def inputs_before(run: Run, agreed_at: int | None, step: int) -> list[Input]:
    """The inputs that a report shows: the last few after the step `agreed_at`, up to and including `step`."""
    return list(deque(recorded_inputs(run, None if agreed_at is None else agreed_at + 1, step + 1), _INPUTS_SHOWN))


def find_divergence(run: Run, other: Run) -> Divergence | None:
    """Find the first difference between two runs in their states, inputs, decisions or effects.

    The runs may be in different stores, and need not come from a driver. Only steps that both still keep are compared,
    and no step is taken.

    Returns:
        The difference, or None if there is none up to the last checkpoint of the shorter run.

    Raises:
        NotFoundError: No difference shows, but the other run has nothing to compare that last checkpoint with.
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
        if same:
            agreed_steps.append(step)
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
    """The step and a description of the first call or event in which the two journals differ."""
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
    """One call on a step's context, or one event that no driver wrote, in a form that two runs can be compared by."""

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
