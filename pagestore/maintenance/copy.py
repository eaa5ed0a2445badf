"""Copies runs, with their tags and outboxes, between any two stores. Each head goes over in one commit."""

from collections.abc import Iterable, Sequence
from contextlib import closing
from dataclasses import dataclass, field
from functools import partial

from msgspec.structs import replace

from pagestore.errors import ConflictError, FormatError, NotFoundError, UsageError
from pagestore.history.log import Log
from pagestore.history.merging import goes_on_from, joins_up, merged
from pagestore.history.outbox import Acknowledged, read_acknowledged, shared_effects
from pagestore.history.pruning import plan_prune, pruned
from pagestore.history.tags import note_tags_changed
from pagestore.history.view import RUN, TAG, View
from pagestore.history.writing.upkeep import Upkeep
from pagestore.maintenance.transfer import transfer
from pagestore.pages.backend import Backend, DamagedHeadError, Head, Progress, no_progress, retrying, swap
from pagestore.pages.page import PageId, checked_id
from pagestore.support.names import checked_name
from pagestore.support.records import pack
from pagestore.trees.writer import DraftWriter


@dataclass
class CopyReport:
    """What `Store.copy_to` did.

    Attributes:
        runs: The runs that were created in the target, brought up to date, or given back pruned checkpoints.
        tags: The tags that were created there.
        up_to_date: The runs that were left alone, since the target has them at the same point or a later one.
        held_back: Those of `up_to_date` that lack checkpoints or events of the source, and have a standing policy in
            the target, so that nothing was given back.
        without_events: The runs whose old events were not given back, since they would leave a gap in the journal.
        unreadable_tags: Damaged tags of the source, of which it is not known whether they belong to the copied runs.
        sent_pages: How many pages were sent.
        sent_bytes: Their stored size.
        reused_pages: How many pages the target had already.
    """

    runs: list[str] = field(default_factory=list)
    tags: list[str] = field(default_factory=list)
    up_to_date: list[str] = field(default_factory=list)
    held_back: list[str] = field(default_factory=list)
    without_events: list[str] = field(default_factory=list)
    unreadable_tags: list[str] = field(default_factory=list)
    sent_pages: int = 0
    sent_bytes: int = 0
    reused_pages: int = 0


def copy_runs(
    source: Backend, target: Backend, names: Iterable[str] | None = None, progress: Progress = no_progress
) -> CopyReport:
    """Copy the named runs, or all runs and tags. What cannot be copied raises only after the rest is done."""
    faults: list[DamagedHeadError] = []
    tags = [View(source, head) for head in source.heads(TAG, faults.append)]
    if names is None:
        runs = [View(source, head) for head in source.heads(RUN, faults.append)]
    else:
        runs = [_named(source, name) for name in _checked(names)]
        chosen = {run.name for run in runs}
        tags = [tag for tag in tags if _parent(tag) in chosen]
    copier = _Copier(target, progress)
    for run in _parents_first(runs):
        copier.copy_run(run)
    for tag in tags:
        copier.copy_tag(tag)
    if copier.report.tags:
        note_tags_changed(target)
    if faults and names is None:
        raise FormatError(f"all that is sound in {source.location!r} was copied, but {faults[0]}")
    copier.report.unreadable_tags = [fault.name.removeprefix(TAG) for fault in faults]
    if copier.diverged:
        raise ConflictError(
            f"{', '.join(copier.diverged)} in {target.location!r} diverged from {source.location!r} and stayed as it "
            "was; all else was copied. A gap between their journals counts too. "
            "To replace it, delete it there, after a fork if its history is to be kept"
        )
    return copier.report


class _Copier:
    def __init__(self, target: Backend, progress: Progress) -> None:
        self.report = CopyReport()
        self.diverged: list[str] = []
        self._target = target
        self._progress = progress
        self._upkeep = Upkeep()
        self._branches: dict[str | None, str] | None = None  # by a run's name, a head of the target made from it

    def copy_run(self, run: View) -> None:
        # Before the head, so that no acknowledgement is for an effect that the copy lacks.
        done = read_acknowledged(run.backend, run.name, run.timeline)[1]
        run = run.newest()
        if run.head.value is None:
            return  # It was deleted while other runs were copied.
        there = retrying(lambda: run.read(self._bring_up_to_date))
        if there is None:
            self.diverged.append(f"run {run.name!r}")
        elif there.timeline.uid == done.uid:
            retrying(lambda: self._acknowledge(there, run, done))

    def copy_tag(self, tag: View) -> None:
        def attempt() -> None:
            there = View(self._target, self._target.head(tag.head.name))
            if there.head.value is None:
                self._send(tag, there, older=there, newer=tag)
                self.report.tags.append(tag.name)
            elif there.timeline.checkpoints.newest != tag.timeline.checkpoints.newest:
                self.diverged.append(f"tag {tag.name!r}")

        retrying(lambda: tag.read(lambda _: attempt()))

    def _bring_up_to_date(self, run: View) -> View | None:
        """The target's run afterwards, or None if it has diverged."""
        there = View(self._target, self._target.head(run.head.name))
        if there.timeline.has_history_of(run.timeline):
            self.report.up_to_date.append(run.name)
            return there
        ahead = there.head.value is not None and there.read(lambda at: goes_on_from(at, run.timeline))
        behind = goes_on_from(run, there.timeline)
        # Two that continue each other are at one point, and differ only in what they still retain.
        if behind and not (ahead and there.timeline.version >= run.timeline.version):
            if not joins_up(there.timeline, run.timeline):
                return None
            there = self._send(run, there, older=there, newer=run)
        elif not ahead:
            return None
        else:
            return self._give_back(run, there)
        self.report.runs.append(run.name)
        return there

    def _give_back(self, run: View, there: View) -> View:
        """The target's run has gone at least as far, but may have pruned what the source still has."""
        if (complete := there.read(lambda at: merged(run, at, checked_id) == at.timeline)) or there.timeline.retention:
            # A policy would release again what came back, and may be there because the disk is too small for it.
            self.report.up_to_date.append(run.name)
            self.report.held_back += [] if complete else [run.name]
        else:
            there = self._send(run, there, older=run, newer=there)
            self.report.runs.append(run.name)
        if not joins_up(run.timeline, there.timeline):
            self.report.without_events.append(run.name)
        return there

    def _send(self, view: View, replaced: View, *, older: View, newer: View) -> View:
        """Commit the merge of the source's `view` and the target's `replaced`, and return the target's new view.

        `older` and `newer` are those same two views, in the order of how far they have gone.
        """
        with closing(self._target.begin(replaced.head)) as transaction:
            if replaced.head.value is None and (relative := self._relative(view)):
                transaction.adopt(relative)
            policy, writer = replaced.timeline.retention, DraftWriter(transaction)
            # What the target's policy would release at once is not worth sending.
            unwanted = set(plan_prune(replaced, view.timeline, view.reader, policy).released if policy else ())
            sent = transfer(view.reader.source, transaction, _roots_without(view, unwanted), self._progress)
            timeline = merged(older, newer, writer.write_page, unwanted).with_policy(policy)
            if newer is view and view.head.name.startswith(RUN):
                self._withdraw_acknowledgements(replaced, view)
            if policy:
                plan = plan_prune(replaced, timeline, writer.sink.reader, policy)
                timeline = pruned(replaced, timeline, writer, plan.released, plan.dropped_events)
            head = transaction.commit(timeline.to_bytes(), timeline.roots())
        if self._branches is not None:
            self._branches[_parent(view)] = head.name
        self.report.sent_pages += sent.sent_pages
        self.report.sent_bytes += sent.sent_bytes
        self.report.reused_pages += sent.reused_pages
        there = View(self._target, head, timeline)
        self._upkeep.after_commit(replaced.timeline, there)
        return there

    def _relative(self, view: View) -> Head | None:
        """A head of the target that is likely to have many of these pages: a parent, a sibling or a child.

        It is needed only where each head has its own index of pages.
        """
        if self._target.shares_pages():
            return None
        if self._branches is None:
            heads = [head for kind in (TAG, RUN) for head in self._target.heads(kind, on_fault=lambda _: None)]
            self._branches = {_parent(View(self._target, head)): head.name for head in heads}
        parent = _parent(view)
        names = [RUN + parent, self._branches.get(parent)] if parent else []
        if view.head.name.startswith(RUN):
            names.append(self._branches.get(view.name))
        return next((head for head in map(self._target.head, filter(None, names)) if head.value is not None), None)

    def _withdraw_acknowledgements(self, there: View, run: View) -> None:
        """Before `run` replaces `there`, forget the deliveries of any effects that the two do not share.

        The same positions in the outbox may be those of other effects in `run`.
        """

        def attempt() -> None:
            head, done = read_acknowledged(self._target, there.name, run.timeline)
            if (valid := done.before(shared_effects(there, run) if done.below or done.others else 0)) != done:
                swap(self._target, head, pack(valid))

        retrying(attempt)

    def _acknowledge(self, there: View, run: View, done: Acknowledged) -> None:
        """An effect that was delivered from either store is not delivered again."""
        if done.below or done.others:
            head, theirs = read_acknowledged(self._target, there.name, there.timeline)
            shared = run.read(lambda ours: there.read(partial(shared_effects, ours)))
            if (both := theirs.joined(done.before(shared))) != theirs:
                swap(self._target, head, pack(both))


def _roots_without(view: View, steps: set[int]) -> Sequence[PageId]:
    """The roots of all that a head keeps but the checkpoints at these steps."""
    if not steps:
        return view.head.roots
    rest = replace(view.timeline, checkpoints=Log())
    return rest.roots() + [e.id for e in view.timeline.checkpoints.entries(view.reader) if e.step not in steps]


def _checked(names: Iterable[str]) -> list[str]:
    if isinstance(names, str):
        raise UsageError(f"give the runs to copy as a list, such as [{names!r}]")
    return list(dict.fromkeys(checked_name(name, "a run") for name in names))


def _named(source: Backend, name: str) -> View:
    head = source.head(RUN + name)
    if head.value is None:
        raise NotFoundError(f"the store {source.location!r} has no run {name!r}")
    return View(source, head)


def _parent(view: View) -> str | None:
    return view.timeline.origin.run if view.timeline.origin else None


def _parents_first(runs: list[View]) -> list[View]:
    waiting = {run.name: run for run in runs}
    ordered: list[View] = []
    for run in runs:
        line = []
        name: str | None = run.name
        while name in waiting:
            line.append(waiting.pop(name))
            name = _parent(line[-1])
        ordered += reversed(line)
    return ordered
