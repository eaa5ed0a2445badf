"""The value of a run's head: all that the run retains, as the right edges of its logs."""

import os
from copy import copy
from typing import NamedTuple, Self, TypeAlias

import msgspec

from pagestore.errors import NotFoundError
from pagestore.history.key_index import KeyIndex
from pagestore.history.log import Entry, Log
from pagestore.history.manifest import Manifest
from pagestore.history.retention import Retention
from pagestore.history.rhythm import Rhythm
from pagestore.history.segments import Chain, Position, in_steps
from pagestore.history.tails import Tails
from pagestore.pages.page import ID_BYTES, PageId
from pagestore.pages.reader import PageReader
from pagestore.support.records import Record, pack, unpack
from pagestore.values.read.root import hash_of

# The bits of a checkpoint's flags.
PICKLED, DISCONTINUITY = 1, 2
STEP_WENT_ON = 4  # Events followed the checkpoint within its step, and were dropped.
FORMAT_2 = 8
LABELLED = 16  # Its state's hash is not its top page's id, but that page's first link.
AMBIGUOUS = 32  # An equal state may have another hash.
SURROUNDED = 64  # It keeps generators or class attributes beside its state.
OBSERVED = 128  # It holds only what was observed of a state, which is rebuilt from the whole journal.
UNCOMPARABLE = b"?"
_REMEMBERED = 24


Signature: TypeAlias = tuple[bytes, int]
"""A writer's token, and the version that it wrote."""


class Origin(NamedTuple):
    """The run and the step that a fork or a tag was made from."""

    run: str
    step: int


def state_of(checkpoint: Entry) -> PageId:
    """A checkpoint's entry has the journal's size as its start, and its state's id and its flags as its note."""
    return checkpoint.note[:ID_BYTES]


def flags_of(checkpoint: Entry) -> int:
    return checkpoint.note[ID_BYTES]


def state_hash_of(reader: PageReader, checkpoint: Entry) -> PageId:
    return hash_of(reader, state_of(checkpoint)) if flags_of(checkpoint) & LABELLED else state_of(checkpoint)


class Witness(NamedTuple):
    """What is known of the state at one commit of a run that has events, for a replay to be checked against.

    It links to nothing, so it stays when the checkpoint of its step is pruned.
    """

    state: PageId  # its hash; empty if that was not taken; `UNCOMPARABLE` for one whose hash proves nothing
    context: PageId
    sketch: bytes | None = None  # a few bytes that depend on a sample of the state, or empty; None in format 1

    @classmethod
    def of(cls, entry: Entry) -> "Witness":
        witness: Witness = unpack(entry.note, cls)
        return witness


class Provenance(Record):
    """What a fork was made from, so that it is not taken for a fork of another run of the same name."""

    uid: bytes  # of the parent
    version: int
    state: bytes  # a digest of its state and parameters, if it had a checkpoint at that very step
    history: bytes  # a digest of its last checkpoint by then, and of the records after that
    last_inherited: tuple[int, PageId]  # the step and the id of the newest checkpoint that is the parent's
    reseed: str = ""  # in decimal


class Stand(Record):
    """Where a run has left a process-wide generator."""

    run: str
    uid: bytes
    positions: list[int]  # checksums of the generator's state; two if a resumed job may stand at either


class Sequel(Record):
    """For a run that was forked or rewound at a step that the driver never committed: the driver's next commit.

    Nothing else is recorded that the state of that step could be checked against.
    """

    witness: Entry
    event: Entry  # its segment of the journal


class Timeline(Record):
    """A run's head, decoded. Views share their timelines, so change only a copy, such as `next_version` gives.

    The order of the fields is part of the format.
    """

    uid: bytes = b""  # tells this run from its forks, and from an earlier run of the same name
    step: int | None = None  # the newest that any commit had
    time: float | None = None  # the latest that any commit gave
    checkpoints: Log = msgspec.field(default_factory=Log)
    journal: Chain = msgspec.field(default_factory=Chain)
    witnesses: Log = msgspec.field(default_factory=Log)
    decisions: Chain = msgspec.field(default_factory=Chain)
    key_index: KeyIndex = msgspec.field(default_factory=KeyIndex)  # of the decisions
    effects: Chain = msgspec.field(default_factory=Chain)
    context: PageId = b""  # the environment and the archives, as they are now
    # The contexts that were set between checkpoints. Each entry's note is the id of the checkpoint before it.
    contexts: Log = msgspec.field(default_factory=Log)
    params: PageId = b""
    origin: Origin | None = None
    retention: Retention | None = None
    prune_at: int = 0  # how many checkpoints make the standing policy run again
    version: int = 0  # counts commits and rewinds
    # The last version that each recent writer's token wrote, oldest first. See `next_version`.
    writers: dict[bytes, int] = {}  # noqa: RUF012
    rewinds: list[tuple[int, int]] = []  # noqa: RUF012  Version and step, with the steps rising.

    # Format 1 has none of the rest. It is what a job needs to be resumed or forked exactly.
    provenance: Provenance | None = None
    surroundings: PageId = b""  # as of the newest event, if that came after the newest checkpoint
    # By step, where generators stood at its end, if a job that is resumed must know it and no checkpoint says so.
    streams: dict[int, PageId] = {}  # noqa: RUF012
    # Whether the events in the newest checkpoint's tail came from a job with no `apply`, and so change no state.
    events_only_log: bool = False
    # The generators and class attributes that have ever changed between a checkpoint and a later event.
    moved_with_events: list[str] = []  # noqa: RUF012
    sequel: Sequel | None = None
    writer_steps: dict[bytes, int | None] = {}  # noqa: RUF012  The step of each earlier token's last version.
    tails: Tails = msgspec.field(default_factory=Tails)
    # Those that changed between the newest checkpoint and the newest event. None if the run was cut before that event.
    moved_since_checkpoint: list[str] | None = None
    # The class attributes that earlier runs of its process had changed when it began, with the name of each such run.
    set_up: list[tuple[tuple[str, str], str]] = []  # noqa: RUF012
    # By uid, the runs that its process saved between its own last two saves, and whether they all took turns.
    beside: dict[bytes, bool] = {}  # noqa: RUF012
    # The generators that it took over from another run and had not drawn from at step 0, by name.
    borrowed: dict[str, Stand] = {}  # noqa: RUF012
    rhythm: Rhythm = msgspec.field(default_factory=Rhythm)

    @classmethod
    def from_bytes(cls, value: bytes | None) -> "Timeline":
        return cls() if value is None else unpack(value, cls)

    def to_bytes(self) -> bytes:
        return pack(self)

    def roots(self) -> list[PageId]:
        """All the pages that the head keeps alive. The collector knows nothing else of a run."""
        roots = [root for root in (self.context, self.params) if root] + self.roots_for_resuming()
        roots += [tier.root for tier in self.key_index.tiers]
        for log in self.logs().values():
            if log.levels:
                roots += log.roots()
        return roots

    def roots_for_resuming(self) -> list[PageId]:
        """What only the steps after the newest checkpoint need."""
        pages = self.surroundings, *self.streams.values(), *self.tails.surroundings.values()
        return [root for root in (*pages, self.sequel and self.sequel.event.id) if root]

    def logs(self) -> dict[str, Log]:
        return {
            "checkpoints": self.checkpoints,
            "journal": self.journal.log,
            "witnesses": self.witnesses,
            "decisions": self.decisions.log,
            "effects": self.effects.log,
            "contexts": self.contexts,
        }

    def next_version(self, last_signed: Signature | None = None) -> Self:
        """A copy to change and commit, signed with a writer's token. `continues` tells ancestry from the tokens.

        A token is used again only on top of its own last version, so all of its versions lie on one line. That holds
        even when a run is replaced by an older copy of itself, which then goes on differently.
        """
        goes_on = last_signed is not None and self.writers.get(last_signed[0]) == last_signed[1]
        writer = last_signed[0] if last_signed and goes_on else os.urandom(8)
        changed = copy(self)
        changed.uid = self.uid or os.urandom(12)
        changed.version += 1
        if self.writers and writer != (last := self.signature[0]):
            changed.writer_steps = {token: self.writer_steps.get(token) for token in self.writers} | {last: self.step}
        others = [pair for pair in self.writers.items() if pair[0] != writer]
        changed.writers = dict([*others[-_REMEMBERED:], (writer, changed.version)])
        return changed

    @property
    def signature(self) -> Signature:
        return next(reversed(self.writers.items()), (b"", 0))

    def continues(self, reader: PageReader, older: "Timeline") -> bool:
        """Whether this is `older` after more commits or prunes, and no rewind into it. False if it cannot be told."""
        if older.step is None:
            return True
        if older.uid == self.uid and self.writers.get(older.signature[0], -1) >= older.version:
            return not any(version > older.version and step < older.step for version, step in self.rewinds)
        # A checkpoint's id covers all the history before it.
        newest = older.checkpoints.newest
        if newest is None or newest.step != older.step or not self.holds(reader, newest):
            return False
        manifest = Manifest.read(reader, newest.id)
        nothing_after = (manifest.journal, manifest.decisions) == (older.journal.end, older.decisions.end)
        same_effects = older.uid == self.uid or not older.effects.end.size
        return nothing_after and same_effects and (manifest.context, self.params) == (older.context, older.params)

    def step_of(self, writer: bytes) -> int | None:
        """The run's step at the last version that this token wrote, if that is known."""
        return self.step if writer == self.signature[0] else self.writer_steps.get(writer)

    def holds(self, reader: PageReader, checkpoint: Entry) -> bool:
        """Whether that very checkpoint is still among the run's."""
        found = self.checkpoint_before(reader, checkpoint.step)
        return found is not None and found.id == checkpoint.id

    def checkpoint_before(self, reader: PageReader, step: int) -> Entry | None:
        """The last one at or before `step`."""
        return self.checkpoints.last(reader, lambda entry: entry.step <= step)

    def journal_base(self, reader: PageReader) -> Entry | None:
        """The checkpoint that the kept journal starts from, or None if no journal is kept."""
        if self.journal.log.newest is None:
            return None
        start = self.journal.start
        base = self.checkpoints.last(reader, lambda entry: entry.start <= start)
        return base or next(self.checkpoints.entries(reader), None)

    def base_for(self, reader: PageReader, step: int) -> Entry:
        """The checkpoint from which the state at `step` follows, with the journal if it is not at that very step."""
        if self.step is None or step > self.step:
            raise NotFoundError(f"there is no step {step}; the newest is {self.step}")
        base = self.checkpoint_before(reader, step)
        if base is None:
            raise NotFoundError(f"there is no checkpoint at or before step {step}")
        if base.step != step and base != self.checkpoints.newest:
            # From the journal's base on, every checkpoint left a witness. Before it, one may be gone without a trace.
            first = self.journal_base(reader)
            if first is None or base.step < first.step or base.start < self.journal.start:
                raise NotFoundError(
                    f"step {step} has no checkpoint, and no kept journal leads to it; the one before is {base.step}"
                )
        return base

    def last_step_with_a_state(self, reader: PageReader, step: int) -> int | None:
        """The last step up to this one that has a checkpoint or an event."""
        entries = (log.last(reader, lambda entry: entry.step <= step) for log in (self.checkpoints, self.journal.log))
        return max((entry.step for entry in entries if entry), default=None)

    def next_step_with_a_state(self, reader: PageReader, step: int) -> int | None:
        """The first step after this one that has a checkpoint or an event."""
        entries = (next(in_steps(log, reader, step + 1, None), None) for log in (self.checkpoints, self.journal.log))
        return min((entry.step for entry in entries if entry), default=None)

    def is_inherited(self, checkpoint: Entry) -> bool:
        """Whether this is a fork, and the checkpoint the last that it has from its parent."""
        return self.provenance is not None and self.provenance.last_inherited[1] == checkpoint.id

    @property
    def parts_at(self) -> int | None:
        """For a fork, the step after which it takes its process's random streams, unless it was reseeded there."""
        if self.provenance is None or self.origin is None:
            return None
        step = min([self.origin.step, *(step for _, step in self.rewinds)])
        return None if self.provenance.reseed and step == self.origin.step else step

    def through_step(self, reader: PageReader, step: int) -> Self:
        """The run as it was at the end of `step`. It writes nothing."""
        base = self.base_for(reader, step)
        if step not in (base.step, self.step) and self.last_step_with_a_state(reader, step) == base.step:
            raise NotFoundError(
                f"step {step} has no checkpoint, and no event leads to it; the one before is {base.step}"
            )
        self._require_no_silent_change(reader, base, step)
        manifest = Manifest.read(reader, base.id)
        cut = copy(self)
        cut.step = step
        cut.checkpoints, cut.witnesses, cut.contexts = (
            log.through(reader, lambda entry: entry.step <= step)
            for log in (self.checkpoints, self.witnesses, self.contexts)
        )
        if base.start < self.journal.start:  # A tag kept this checkpoint when the journal around it was dropped.
            cut.journal = Chain(Log(), manifest.journal)
        else:
            cut.journal = self.journal.through_step(reader, step, manifest.journal)
        cut.decisions = self.decisions.through_step(reader, step, Position())
        cut.key_index = self.key_index.before(cut.decisions.end.size)
        # Effects keep their positions, so that an acknowledgement never comes to mean another one.
        cut.effects = Chain(self.effects.through_step(reader, step, Position()).log, self.effects.end)
        timed = [log.last(reader, lambda entry: entry.time is not None) for log in cut.logs().values() if log.levels]
        cut.time = max((entry.time for entry in timed if entry and entry.time is not None), default=None)
        cut.context = self._context_at(reader, cut, manifest)
        cut.prune_at = 0
        if step != self.step:
            cut.rhythm = self.rhythm.after_a_cut()
        if cut.journal.end != self.journal.end:
            cut.surroundings, cut.moved_since_checkpoint = b"", None
        if base != self.checkpoints.newest:
            cut.tails = self.tails.before(step + 1)
        cut.streams = {at: page for at, page in self.streams.items() if at <= step}
        cut.sequel = None if step == base.step else self._sequel_to(reader, step)
        if self.provenance and base.step < self.provenance.last_inherited[0]:
            cut.provenance = msgspec.structs.replace(self.provenance, last_inherited=(base.step, base.id))
        return cut

    def rewound(self, reader: PageReader, step: int) -> Self:
        """Like `through_step`, as a new version that remembers the rewind, so that readers can tell it from growth."""
        cut = self.next_version().through_step(reader, step)
        rewinds = [*(pair for pair in self.rewinds if pair[1] < step), (cut.version, step)]
        if len(rewinds) > _REMEMBERED:
            rewinds[:2] = [(rewinds[1][0], rewinds[0][1])]
        cut.rewinds = rewinds
        if cut.parts_at != self.parts_at:  # A fork has gone back into its parent's steps, and parts from it here.
            cut.streams.pop(step, None)
        return cut

    def branched(self, reader: PageReader, origin: Origin) -> Self:
        """A new run with this one's past. Its effects are left behind, or they would be sent again."""
        cut = self.through_step(reader, origin.step)
        cut.uid, cut.origin, cut.effects, cut.writers, cut.rewinds = b"", origin, Chain(), {}, []
        cut.provenance, cut.writer_steps, cut.beside, cut.tails = None, {}, {}, cut.tails.before(origin.step)
        cut.borrowed, cut.rhythm = {}, Rhythm()
        cut.streams = {at: page for at, page in cut.streams.items() if at < origin.step}
        return cut.next_version().with_policy(None)

    def with_policy(self, retention: Retention | None) -> Self:
        """A policy applies only where it was set, so whatever makes one run out of another passes through here."""
        changed = copy(self)
        changed.retention, changed.prune_at = retention, 0
        return changed

    def has_history_of(self, other: "Timeline") -> bool:
        """Whether both are of a run that exists, and differ at most in their policies."""
        return self.step is not None and self.with_policy(None) == other.with_policy(None)

    def _sequel_to(self, reader: PageReader, step: int) -> Sequel | None:
        """None if the step has a witness of its own, or the next commit is not the driver's."""
        witness = next(in_steps(self.witnesses, reader, step, None), None)
        if witness is None:
            return self.sequel
        event = next(in_steps(self.journal.log, reader, step, None), None)
        if witness.step > step and Witness.of(witness).sketch and event and event.step == witness.step:
            return Sequel(witness, event)
        return None

    def _require_no_silent_change(self, reader: PageReader, base: Entry, step: int) -> None:
        """With no event after it, `base` would pass for the state at `step`, and no replay would check that."""
        for entry in in_steps(self.witnesses, reader, base.step + 1, step + 1) if base.step < step else ():
            if entry.start > base.start:
                return
            if Witness.of(entry).state not in (b"", state_hash_of(reader, base)):
                raise NotFoundError(f"the state of step {entry.step} was pruned; the checkpoint before is {base.step}")

    def _context_at(self, reader: PageReader, cut: "Timeline", base: Manifest) -> PageId:
        witness = cut.witnesses.newest
        if witness is None or witness.step < base.step:
            return base.context
        wanted, change = Witness.of(witness).context, cut.contexts.newest
        if wanted in (base.context, self.context, change and change.id):
            return wanted
        later = (
            entry for entry in self.checkpoints.entries(reader, lambda e: e.step <= base.step) if entry.step > base.step
        )
        following = next(later, None)
        if following is None or Manifest.read(reader, following.id).context != wanted:
            raise NotFoundError(f"the archives of step {cut.step} were pruned; the checkpoint before is {base.step}")
        return wanted
