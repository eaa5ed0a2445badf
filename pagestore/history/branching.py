"""Creates a fork or a tag: a new head that starts as a prefix of a run."""

from contextlib import closing
from copy import copy
from typing import Any

from pagestore.errors import ConflictError, DamageError, MissingPageError, NotFoundError
from pagestore.history.log import Log
from pagestore.history.params import capture_params
from pagestore.history.timeline import Origin, Timeline
from pagestore.history.view import View
from pagestore.pages.backend import Head, RetryError, conflict, retrying
from pagestore.pages.graph import Walk
from pagestore.trees.writer import DraftWriter


def create_branch(known: View, name: str, step: int, *, params: Any = None, alone: bool = False) -> View:
    """Raises `ConflictError` if the head exists. With `alone`, it keeps no checkpoint but the one at `step`."""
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
            return known.at(transaction.commit(timeline.to_bytes(), timeline.roots()), timeline)

    return retrying(attempt)


def _prefix(known: View, source: View, step: int) -> Timeline:
    """The newest timeline, provided that up to `step` it is still the one that the caller knows."""
    if source.head.revision != known.head.revision:
        as_known = copy(known.timeline)
        as_known.step = min(step, known.timeline.step or 0)
        if source.timeline.uid != as_known.uid or not source.timeline.continues(source.reader, as_known):
            raise NotFoundError(f"{known.name!r} was rewound or deleted since this handle read it; call refresh()")
    if step > (known.timeline.step or 0):
        raise NotFoundError(f"run {known.name!r} has no step {step}; its newest is {known.timeline.step}")
    return source.timeline
