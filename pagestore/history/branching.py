"""Creates a fork or a tag: a new head that starts as a prefix of a run."""

from collections.abc import Callable
from contextlib import closing
from copy import copy
from typing import Any

from blake3 import blake3

from pagestore.errors import ConflictError, DamageError, MissingPageError, NotFoundError
from pagestore.history.log import Log
from pagestore.history.params import capture_params
from pagestore.history.timeline import Origin, Provenance, Timeline, state_hash_of
from pagestore.history.view import RUN, View
from pagestore.pages.backend import Head, RetryError, Transaction, conflict, retrying
from pagestore.pages.graph import Walk
from pagestore.support.records import pack
from pagestore.trees.writer import DraftWriter


def create_branch(
    known: View,
    name: str,
    step: int,
    *,
    params: Any = None,
    alone: bool = False,
    reseed: int | None = None,
    finish: Callable[[View, Transaction], View] | None = None,
) -> View:
    """Raises `ConflictError` if the head exists. With `alone`, it keeps no checkpoint but the one at `step`.

    `finish` is given the branch before it is stored, to change it and commit it.
    """
    backend = known.backend
    params_draft = capture_params(known, params)

    # Most names are new, and the swap refuses one that is not, so the head is read only after a failure.
    head = Head(name)

    def attempt() -> View:
        nonlocal head
        try:
            return branch()
        except (ConflictError, NotFoundError, DamageError):
            presumed, head = head, backend.head(name)
            if head.value is not None:
                raise conflict(name) from None
            if head.revision != presumed.revision:
                raise RetryError(f"{name!r} keeps being created and deleted; try again") from None
            raise

    def branch() -> View:
        # Only the newest version's pages are sure to be there, and only it lists what verify found damaged.
        source = known.newest()
        with closing(backend.begin(head)) as transaction:
            transaction.adopt(source.head)
            try:
                timeline = _prefix(known, source, step).branched(source.reader, Origin(known.name, step))
                if not alone:
                    timeline.provenance = provenance_of(source, timeline, "" if reseed is None else str(reseed))
                if transaction.damaged and (newest := timeline.checkpoints.newest):
                    for page_id, _ in Walk(source.reader.source).visit([newest.id]):
                        if page_id in transaction.damaged:
                            raise MissingPageError(page_id, "verify found it damaged")
            except MissingPageError:
                if source.newest().head.revision != source.head.revision:
                    raise RetryError(f"{known.name!r} keeps changing and being collected; try again") from None
                raise
            if params_draft:
                timeline.params = DraftWriter(transaction).write(params_draft)
            if alone:
                if timeline.checkpoints.levels[0][-1].step != step:
                    raise NotFoundError(f"the checkpoint at step {step} of {known.name!r} was pruned; call refresh()")
                timeline.checkpoints = Log([timeline.checkpoints.levels[0][-1:]])
            if finish:
                unborn = known.at(head, timeline)
                unborn.reader = source.reader
                return finish(unborn, transaction)
            return known.at(transaction.commit(timeline.to_bytes(), timeline.roots()), timeline)

    return retrying(attempt)


def part_if_unpacked_again(run: View, packed_name: str) -> None:
    """A packed checkpoint goes on as its run would have. Beside that run, or a second time, it is one more fork.

    Call it once the run is stored, so that of two that are unpacked at once at least one sees the other.
    """
    timeline, checkpoint = run.timeline, run.timeline.checkpoints.newest
    if checkpoint is None or timeline.provenance or timeline.origin != Origin(packed_name, checkpoint.step):
        return

    def has_it_too(other: View) -> bool:
        is_source = other.name == packed_name and other.timeline.holds(other.reader, checkpoint)
        return other.name != run.name and (is_source or other.timeline.uid == timeline.uid)

    if any(run.at(head).read(has_it_too) for head in run.backend.heads(RUN, on_fault=lambda _: None)):
        fork = copy(timeline)
        fork.uid, fork.provenance = b"", provenance_of(run, timeline)
        fork = fork.next_version()
        with closing(run.backend.begin(run.head)) as transaction:
            transaction.commit(fork.to_bytes(), fork.roots())


def provenance_of(parent: View, cut: Timeline, reseed: str = "") -> Provenance:
    """`cut` is the parent as it was at the step of the fork."""
    base, state = cut.checkpoints.newest, b""
    assert base is not None
    if (base.step, base.start) == (cut.step, cut.journal.end.size):
        # Equal states have equal hashes, also where the runs saved at other steps, and so have other ids.
        state = _digest(state_hash_of(parent.reader, base), cut.params)
    history = _digest(base.id, cut.journal.end, cut.decisions.end, cut.context, cut.params)
    return Provenance(parent.timeline.uid, parent.timeline.version, state, history, (base.step, base.id), reseed)


def _digest(*parts: object) -> bytes:
    return blake3(pack(parts)).digest(16)


def _prefix(known: View, source: View, step: int) -> Timeline:
    """The newest timeline, provided that up to `step` it is still the one that the caller knows."""
    if source.head.revision != known.head.revision:
        as_known = copy(known.timeline)
        as_known.step = min(step, known.timeline.step or 0)
        if source.timeline.uid != as_known.uid or not source.timeline.continues(source.reader, as_known):
            raise NotFoundError(f"{known.name!r} was rewound or deleted since this handle read it; call refresh()")
        seen = known.timeline.checkpoints.newest
        now = source.timeline.checkpoint_before(source.reader, step)
        if seen and now and seen.step == now.step and seen.id != now.id:
            raise NotFoundError(f"{known.name!r} was corrected since this handle read it; call refresh()")
    if step > (known.timeline.step or 0):
        raise NotFoundError(f"run {known.name!r} has no step {step}; its newest is {known.timeline.step}")
    return source.timeline
