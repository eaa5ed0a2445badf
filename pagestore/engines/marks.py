"""What a run has recorded of its state at each step, in one form that replays and other runs are compared with."""

from typing import NamedTuple

from pagestore.checkpoint import Checkpoint, as_stored, compare
from pagestore.engines.sketch import covers_the_state, sketches_differ
from pagestore.history.journal import fingerprint_of
from pagestore.history.segments import in_steps
from pagestore.history.timeline import Witness
from pagestore.run import Run, view_of
from pagestore.values.fingerprints import Fingerprint


class Mark(NamedTuple):
    """All that is known of the state at one step: its checkpoint, its hash or its sketch, or several of those."""

    position: int  # how many events that state includes
    fingerprint: Fingerprint
    checkpoint: Checkpoint | None  # None if there was none, or it was pruned
    sketch: bytes = b""

    @classmethod
    def of(cls, checkpoint: Checkpoint, sketch: bytes = b"") -> "Mark":
        return cls(checkpoint.journal_position, as_stored(checkpoint).fingerprint, checkpoint, sketch)

    @property
    def is_conclusive(self) -> bool:
        """Whether any wrong state would fail the comparison with this mark. A sketch of a sample may let one pass."""
        return self.checkpoint is not None or self.fingerprint.form != "neither" or covers_the_state(self.sketch)

    def equals(self, other: "Mark") -> bool | None:
        """Whether the two states are equal, or None if the marks have too little in common to tell."""
        if self.fingerprint.hash and (same := self.fingerprint.equals(other.fingerprint)) is not None:
            return same
        if self.checkpoint and other.checkpoint:
            return not compare(self.checkpoint, other.checkpoint, limit=1)
        if sketches_differ(self.sketch, other.sketch):
            return False
        return (covers_the_state(self.sketch) and covers_the_state(other.sketch)) or None


def marks_from(run: Run, first: Checkpoint, last: int) -> dict[int, Mark]:
    """The marks from the checkpoint `first` up to and including the step `last`, by step and in order."""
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
