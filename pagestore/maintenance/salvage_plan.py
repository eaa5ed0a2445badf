"""Works out what one damaged run or tag can keep, and commits that."""

from collections.abc import Iterable, Sequence
from contextlib import closing
from copy import copy
from dataclasses import dataclass
from itertools import pairwise, takewhile

from pagestore.history import decisions
from pagestore.history.key_index import KeyIndex, hash_keys
from pagestore.history.log import Entry, Log
from pagestore.history.manifest import Manifest
from pagestore.history.segments import Chain, Position, read_segments
from pagestore.history.tails import Tails
from pagestore.history.timeline import AMBIGUOUS, DISCONTINUITY, PICKLED, STEP_WENT_ON, Timeline, flags_of
from pagestore.history.view import OUTBOX, TAG
from pagestore.maintenance.survey import DamageSurvey, LogItem
from pagestore.pages.backend import Backend, Head, conflict, retrying, swap
from pagestore.pages.page import PageId
from pagestore.trees.writer import DraftWriter


@dataclass(frozen=True)
class SalvageLoss:
    """What one run or tag gives up in a salvage.

    Attributes:
        name: The run's or the tag's name.
        is_tag: Whether it is a tag.
        deleted: Whether nothing of it is left.
        damaged: The steps of the checkpoints that cannot be loaded.
        unlisted: How many checkpoints go because the page that lists them is bad.
        dependent: The steps of sound checkpoints that go because they include lost decisions.
        rewound_to: The step at which the run now ends, or None if it is not rewound.
        events: How many events go.
        decisions: How many decisions go.
        effects: How many effects go from the outbox.
        reasons: Why more goes than the damaged checkpoints, in words.
    """

    name: str
    is_tag: bool
    deleted: bool
    damaged: list[int]
    unlisted: int
    dependent: list[int]
    rewound_to: int | None
    events: int
    decisions: int
    effects: int
    reasons: list[str]


class SalvagePlan:
    """The entries of each of a head's logs that can stay. Making it writes nothing."""

    def __init__(self, survey: DamageSurvey, head: Head, lost: set[PageId], keep_events: bool) -> None:
        self._survey, self._head, self._lost = survey, head, lost
        self._old = old = Timeline.from_bytes(head.value)
        self._items = {name: survey.items(log) for name, log in old.logs().items()}
        self._kept = {name: [i.entry for i in items if self._sound(i)] for name, items in self._items.items()}
        self._reasons: list[str] = []
        self._dependent: list[int] = []
        self._first_gone: list[int] = []  # steps from which nothing but the newest kept checkpoint can stay
        self._cut_decisions()
        self._base = self._kept["checkpoints"][-1] if self._kept["checkpoints"] else None
        self._cut_journal()
        self._cut_after_base(keep_events)
        self._step = self._last_step()
        if self._first_gone:
            for name, entries in self._kept.items():
                self._kept[name] = [entry for entry in entries if self._step is not None and entry.step <= self._step]
        for name, what in (("effects", "effects in its outbox"), ("contexts", "archives set between checkpoints")):
            if not all(map(self._sound, self._items[name])):
                self._reasons.append(f"some {what} are damaged, and go")
        if old.params in lost:
            self._reasons.append("its parameters are damaged, and go")
        self._reindex = any(tier.root in lost for tier in old.key_index.tiers)
        if self._reindex:
            self._reasons.append("the index of its decisions is damaged, and is built again")

    def loss(self) -> SalvageLoss:
        def gone(name: str) -> int:
            return self._old.logs()[name].size - sum(entry.size for entry in self._kept[name])

        checkpoints = self._items["checkpoints"]
        unlisted = [
            f"the list of {entry.size} checkpoints from step {entry.step} on is damaged, so they go"
            for entry, listed in checkpoints
            if not listed
        ]
        return SalvageLoss(
            name=self._head.name.partition("/")[2],
            is_tag=self._head.name.startswith(TAG),
            deleted=self._step is None,
            damaged=[entry.step for entry, listed in checkpoints if listed and entry.id in self._lost],
            unlisted=sum(entry.size for entry, listed in checkpoints if not listed),
            dependent=self._dependent,
            rewound_to=self._step if self._first_gone else None,
            events=gone("journal"),
            decisions=gone("decisions"),
            effects=gone("effects"),
            reasons=unlisted + self._reasons,
        )

    def carry_out(self, backend: Backend) -> None:
        def attempt() -> None:
            head = backend.head(self._head.name)
            if head.revision != self._head.revision:  # The plan, which the user agreed to, is of that version.
                raise conflict(head.name)
            with closing(backend.begin(head)) as transaction:
                if self._step is None:
                    transaction.commit(None, ())
                else:
                    timeline = self._timeline(DraftWriter(transaction), self._step)
                    transaction.commit(timeline.to_bytes(), timeline.roots())

        retrying(attempt)
        if self._step is None and not self._head.name.startswith(TAG):
            acknowledged = backend.head(OUTBOX + self._head.name.partition("/")[2])
            if acknowledged.value is not None:
                swap(backend, acknowledged, None)

    def _sound(self, item: LogItem) -> bool:
        return item.listed and item.entry.id not in self._lost

    def _manifest(self, checkpoint: Entry) -> Manifest:
        return Manifest.read(self._survey.reader, checkpoint.id)

    def _cut_decisions(self) -> None:
        """A checkpoint includes every decision before it, so they can have no gap."""
        first = next((item.entry for item in self._items["decisions"] if not self._sound(item)), None)
        if first is None:
            return
        self._kept["decisions"] = [entry for entry in self._kept["decisions"] if entry.start < first.start]
        checkpoints = self._kept["checkpoints"]
        while checkpoints and self._manifest(checkpoints[-1]).decisions.size > first.start:
            self._dependent.insert(0, checkpoints.pop().step)
        self._first_gone.append(first.step)
        self._reasons.append(f"its decisions of step {first.step} are damaged, and all that came later includes them")

    def _cut_journal(self) -> None:
        """A journal has no gap either, and starts at a checkpoint. Damage takes its front or, if it must, its end."""
        gaps = [(i.entry, i.entry.start + i.entry.size) for i in self._items["journal"] if not self._sound(i)]
        gaps += [(i.entry, after.entry.start) for i, after in pairwise(self._items["witnesses"]) if not i.listed]
        covered = self._base.start if self._base else -1
        if front := [(end, entry.step) for entry, end in gaps if end <= covered]:
            end, step = max(front)
            first = next(entry for entry in self._kept["checkpoints"] if entry.start >= end)
            for name in ("journal", "witnesses"):
                self._kept[name] = [entry for entry in self._kept[name] if entry.start >= first.start]
            self._reasons.append(
                f"its journal is damaged at step {step}, so the events up to its checkpoint at step {first.step} go"
            )
        if tail := [(max(entry.start, covered), entry.step) for entry, end in gaps if end > covered]:
            start, step = min(tail)
            events = [entry for entry in self._kept["journal"] if entry.start < start]
            # A gap that began before the newest checkpoint leaves nothing that joins up with it.
            self._kept["journal"] = events if events and events[-1].start + events[-1].size == start else []
            self._kept["witnesses"] = [entry for entry in self._kept["witnesses"] if entry.start <= start]
            self._first_gone.append(step)
            self._reasons.append(f"its journal is damaged at step {step}, with no sound checkpoint after that")

    def _cut_after_base(self, keep_events: bool) -> None:
        """A run must not claim to be at a step whose state it cannot give."""
        base, newest = self._base, self._old.checkpoints.newest
        if newest and newest != base:
            later = list(takewhile(lambda item: item.entry != base, reversed(self._items["checkpoints"])))
            events = self._kept["journal"]
            # Replay checks itself against the hashes of lost checkpoints, unless they are pickled or not its work.
            replayable = base is None or (
                all(
                    listed and not flags_of(entry) & (PICKLED | AMBIGUOUS | DISCONTINUITY | STEP_WENT_ON)
                    for entry, listed in later
                )
                and any(entry.start == base.start for entry in events)
            )
            replayable = replayable and bool(events) and self._old.context not in self._lost
            replayable = replayable and not self._head.name.startswith(TAG)
            if keep_events and replayable:
                self._reasons.append("its newest checkpoint goes; load(apply=...) replays the events that are kept")
                return
            self._first_gone.append(base.step if base else -(2**63))
            if base or replayable:
                hint = "; --keep-events keeps the later events, for replay" if replayable else ""
                self._reasons.append(f"its newest checkpoint goes, and with it all after the last sound one{hint}")
        elif self._old.context in self._lost:
            self._first_gone.append(base.step if base else -(2**63))
            self._reasons.append("its newest archives are damaged, so all after its newest checkpoint goes")

    def _last_step(self) -> int | None:
        if not self._first_gone:
            return self._old.step
        limit = min(self._first_gone)
        steps = [entry.step for entries in self._kept.values() for entry in entries if entry.step < limit]
        return max(steps + ([self._base.step] if self._base else []), default=None)

    def _timeline(self, writer: DraftWriter, step: int) -> Timeline:
        old, kept, reader = self._old, self._kept, writer.sink.reader
        manifest = self._manifest(self._base) if self._base else None

        def log(entries: Iterable[Entry]) -> Log:
            return Log.of(entries, writer.write_page)

        def chain(entries: Sequence[Entry], otherwise: Position) -> Chain:
            end = Position(entries[-1].start + entries[-1].size, entries[-1].id) if entries else otherwise
            return Chain(log(entries), end)

        new = copy(old)
        parents = {entry.id for entry in kept["checkpoints"]} | {b""}
        new.checkpoints, new.witnesses = log(kept["checkpoints"]), log(kept["witnesses"])
        new.contexts = log(entry for entry in kept["contexts"] if entry.note in parents)
        new.journal = chain(kept["journal"], manifest.journal if manifest else Position())
        new.decisions = chain(kept["decisions"], Position())
        new.effects = Chain(log(kept["effects"]), old.effects.end)
        new.key_index = old.key_index.before(new.decisions.end.size)
        if self._reindex:
            keys = [key for part in read_segments(reader, kept["decisions"], decisions.KIND) for key in part.about.keys]
            new.key_index = KeyIndex().extended(reader, writer, hash_keys(keys), 0, {})
        new.params = b"" if old.params in self._lost else old.params
        if self._first_gone or any(root in self._lost for root in old.roots_for_resuming()):
            new.surroundings, new.streams, new.sequel = b"", {}, None
            new.tails, new.moved_since_checkpoint = Tails(), None
        new.prune_at = 0
        if not self._first_gone:
            return new
        change = new.contexts.newest
        if change and (self._base is None or change.note == self._base.id):
            new.context = change.id
        else:
            new.context = manifest.context if manifest else b""
        if manifest:
            # Without the witnesses, since the newest may name archives that are lost.
            witnesses, context, new.witnesses = new.witnesses, new.context, Log()
            new.step = step
            new = new.rewound(reader, step)
            new.witnesses, new.context = witnesses, context
        else:
            new.step = step
            new.time = max((e.time for entries in kept.values() for e in entries if e.time is not None), default=None)
            new = new.next_version()
            new.rewinds = [*(pair for pair in old.rewinds if pair[1] < step), (new.version, step)]
        return new
