"""A group's save: each rank adds its own pages to one commit, which rank 0 begins and lands."""

from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple, cast

import msgspec

from pagestore.engines.mpi.blocks import BlockBounds, Route
from pagestore.engines.mpi.divisions import Division
from pagestore.engines.mpi.group_notes import NOTES, GroupNotes, read_notes
from pagestore.engines.mpi.merging import differing, gathered, merged, tiled
from pagestore.engines.mpi.outline import CLASSES, STREAMS, RankSummary, StateOutline
from pagestore.engines.mpi.ranks import Ask
from pagestore.engines.mpi.resizing import still_copied
from pagestore.errors import DamageError, UnsupportedValueError
from pagestore.history.writing.author import Snapshot
from pagestore.history.writing.open_commit import OpenCommit
from pagestore.history.writing.open_run import OpenRun
from pagestore.pages.backend import Contribution, Transaction
from pagestore.pages.page import PageId
from pagestore.surroundings import generators
from pagestore.surroundings.attributes import ABSENT
from pagestore.surroundings.generators import State
from pagestore.surroundings.stored import STATE, Kept
from pagestore.trees.drafts import ArrayDraft, Draft
from pagestore.trees.writer import DraftWriter
from pagestore.values import dtypes
from pagestore.values.nodes import ASSEMBLED
from pagestore.values.trust import Trust
from pagestore.values.write.capture import Capture, capture
from pagestore.values.write.memo import Memo


class RankPages(NamedTuple):
    """The pages that one rank has in a checkpoint. Its next pages are stored as deltas on these."""

    trees: dict[tuple[Route, BlockBounds], PageId]  # of its blocks
    own: PageId | None = None  # the root of its values that differ from other ranks'
    receipt: bytes | None = None  # of the contribution that stored them

    @property
    def roots(self) -> list[PageId]:
        return [*self.trees.values(), *filter(None, [self.own])]


@dataclass
class RankMemory:
    """What a rank keeps from one of a group's calls to the next."""

    streams_after_init: dict[str, State] = field(default_factory=dict)
    set_by_init: list[str] = field(default_factory=list)  # the generators that it seeded or drew from
    contribution: Contribution | None = None
    checkpoint: PageId | None = None  # This and the rest are rank 0's alone.
    notes: GroupNotes | None = None
    stored: list[RankPages] = field(default_factory=list)


class _Order(NamedTuple):
    """Rank 0's order to one rank, to write its pages into the commit."""

    invitation: bytes
    before: RankPages
    has_receipt: bool
    own: list[Route]


class _Written(NamedTuple):
    stored: RankPages
    is_pickled: bool


class RankSave:
    """One rank's side of one save."""

    def __init__(self, run: OpenRun, rank: int, memory: RankMemory, state: Any, allow_pickle: bool) -> None:
        run.store.require_writable()
        self.trust, self.allow_pickle = Trust(run.store.trust), allow_pickle
        run.author.keeper.watch.add_those_shared_with(state)
        kept = run.author.keeper.capture(ABSENT, self.trust, allow_pickle)
        classes = dict(kept.value) if kept else {}
        # The keeper takes a stream for unused if the run has brought it back to where it stood before `init`.
        now = generators.read_all()
        used = classes.pop("generators", {}) | {name: now[name] for name in memory.set_by_init}
        # A stream that only `init` has drawn from is not kept, since a resumed job calls `init` again.
        streams = {name: stream for name, stream in used.items() if stream != memory.streams_after_init.get(name)}
        classes = {name: part for name, part in classes.items() if part}
        self.outline = StateOutline(state, {STREAMS: streams, CLASSES: classes}, allow_pickle)
        self._run, self._memory, self._key = run, memory, f"{run.name}\0{rank}"

    def write(self, order: _Order) -> _Written:
        """Store this rank's blocks and own values. If maintenance gets in the commit's way, it is called again."""
        memory, cache = self._memory, self._run.store.cache
        self.close()
        earlier, memory.contribution = memory.contribution if order.has_receipt else None, None
        contribution = memory.contribution = self._run.store.backend.contribute(order.invitation, earlier)
        writer = DraftWriter(cast(Transaction, contribution), cache.check_out(self._key))
        trees = {}
        for route, block in self.outline.blocks.items():
            if (array := block.array).size:
                draft = ArrayDraft(array, dtypes.word_bytes(array.dtype), dtypes.significant_bytes(array.dtype))
                key = route, BlockBounds.of(block)
                trees[key] = writer.write(draft, order.before.trees.get(key))
        own = self._capture_own(order.own) if order.own else None
        root = writer.write(own.draft, order.before.own) if own else None
        receipt = contribution.hand_over()
        cache.check_in(self._key, writer.sink.baseline)
        return _Written(RankPages(trees, root, receipt), bool(own and own.pickled))

    def digests(self, routes: list[Route]) -> dict[Route, bytes]:
        return self.outline.digests(routes, self.trust)

    def capture(self, values: list[Any], key: str, about: object = None) -> Capture:
        cache = self._run.store.cache
        memo = Memo(cache.take((Memo, key)))
        captured = capture(values, trust=self.trust, allow_pickle=self.allow_pickle, memo=memo, about=about)
        cache.put((Memo, key), memo, memo.nbytes)
        return captured

    def close(self) -> None:
        if self._memory.contribution:
            self._memory.contribution.close()

    def _capture_own(self, routes: list[Route]) -> Capture:
        try:
            return self.capture([self.outline.parts[route].value for route in routes], self._key)
        except UnsupportedValueError:
            self.digests(routes)  # This raises with the path in the state.
            raise


class LeaderSave:
    """Rank 0's side of one save. It sees where the ranks' values are stored, and never the values."""

    def __init__(
        self, run: OpenRun, memory: RankMemory, share: RankSave, summaries: list[RankSummary], meta: Any
    ) -> None:
        self._run, self._memory, self._share = run, memory, share
        self._ranks, self._ties = len(summaries), summaries[0].ties
        self._is_joint = any((CLASSES,) in tie[:2] for summary in summaries for tie in summary.ties)
        division, notes = Division.of([summary.layout for summary in summaries]), self._earlier_notes()
        self._arrays = division.arrays
        self._own = differing(share.outline, summaries, self._arrays, notes.own)
        own = [repr(route) for route in self._own if route != (STREAMS,)]
        copied = still_copied(notes, summaries[0], self._own)
        aliases = sorted((tie[:2] for tie in self._ties if tie.is_alias and tie.other in self._arrays), key=repr)
        self._notes = division.noted_in(msgspec.structs.replace(notes, own=own, copied=copied, aliases=aliases))
        self._meta = run.author.capture_meta(meta)
        self._stored: list[RankPages] = []

    def build(self, commit: OpenCommit, ask: Ask) -> None:
        """Invite every rank to write its pages, and save the one state that links to them all."""
        memory, transaction, newest = self._memory, commit.transaction, self._run.view.timeline.checkpoints.newest
        is_known = newest is not None and newest.id == memory.checkpoint
        before = memory.stored if is_known else [RankPages({})] * self._ranks
        # A receipt is good only if its commit lands, so none is remembered until `landed`.
        memory.stored = [stored._replace(receipt=None) for stored in memory.stored]
        orders = [
            _Order(
                transaction.invite(each.roots, each.receipt), each._replace(receipt=None), bool(each.receipt), self._own
            )
            for each in before
        ]
        written: list[_Written] = ask("write", orders)
        self._stored = [each.stored for each in written]
        for stored in self._stored:
            transaction.include(stored.receipt or b"")
        commit.save_snapshot(self._snapshot(any(each.is_pickled for each in written)))

    def landed(self, checkpoint: PageId) -> None:
        """Remember the new checkpoint, for the next save to build on."""
        self._memory.checkpoint, self._memory.stored = checkpoint, self._stored
        self._memory.notes = self._notes

    def _earlier_notes(self) -> GroupNotes:
        """The notes of this group's last call. Before that, the newest checkpoint's, if as many ranks saved it."""
        notes, view = self._memory.notes, self._run.view
        if notes is None and (newest := view.timeline.checkpoints.newest):
            with suppress(DamageError, UnsupportedValueError):  # A new state does not depend on an old one.
                notes = view.read(lambda at: read_notes(at, newest.id))
        return notes if notes and notes.ranks == self._ranks else GroupNotes(self._ranks)

    def _snapshot(self, is_pickled: bool) -> Snapshot:
        share, trees = self._share, [{route: tree for (route, _), tree in each.trees.items()} for each in self._stored]
        replaced: dict[Route, Any] = {route: tiled(members, trees) for route, members in self._arrays.items()}
        replaced |= zip(self._own, gathered([each.own or b"" for each in self._stored], len(self._own)), strict=True)
        is_assembled = any(route[0] == "state" for route in replaced)
        state = merged(share.outline, self._ties, replaced, ("state",))
        captured = share.capture([state], self._run.name, ASSEMBLED if is_assembled else None)
        captured = replace(
            captured, pickled=captured.pickled or is_pickled, comparable=captured.comparable and not is_assembled
        )
        return Snapshot(captured, self._surroundings(replaced, state), self._meta)

    def _surroundings(self, replaced: dict[Route, Any], state: Any) -> Kept:
        """The generators and class attributes of all ranks, and the notes, in the form that `Surroundings.of` reads."""
        share = self._share
        streams, classes = (share.outline.parts[name,].value for name in (STREAMS, CLASSES))
        names = {"generators": (STREAMS,), "classes": (CLASSES,)}
        by_rank = {name: replaced[route] for name, route in names.items() if route in replaced}
        value = {"generators": {} if "generators" in by_rank else streams} | ({} if "classes" in by_rank else classes)
        value["by_rank"] = by_rank | {NOTES: msgspec.structs.asdict(self._notes)}
        if self._is_joint:
            value[STATE] = state
        draft: Draft = capture([value], trust=share.trust, allow_pickle=share.allow_pickle, name="surroundings").draft
        return Kept(draft, self._is_joint)
