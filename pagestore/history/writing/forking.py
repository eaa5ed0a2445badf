"""Makes a fork or a tag, or recognises one that an earlier launch made from the very same point."""

from contextlib import closing
from dataclasses import replace
from functools import partial
from numbers import Integral
from typing import Any

from pagestore.errors import ConflictError, NotFoundError, UsageError
from pagestore.history.branching import create_branch, provenance_of
from pagestore.history.lookup import checked_point, find_checkpoint, last_step_by
from pagestore.history.moments import require_no_unrecorded_steps
from pagestore.history.params import require_params
from pagestore.history.stored_checkpoint import StoredCheckpoint
from pagestore.history.tags import note_tags_changed
from pagestore.history.timeline import OBSERVED, PICKLED, flags_of
from pagestore.history.view import RUN, TAG, View
from pagestore.history.writing.author import Author
from pagestore.history.writing.open_commit import OpenCommit
from pagestore.history.writing.open_run import OpenRun
from pagestore.pages.backend import Transaction
from pagestore.support.names import checked_name, checked_step
from pagestore.surroundings.reseeding import reseed_within, reseeded_streams
from pagestore.values.stand_ins import stand_ins


def fork_run(
    parent: OpenRun, name: str, step: int | None, time: float | None, params: Any, reseed: Any, *, exist_ok: bool
) -> View:
    """See `Run.fork`."""
    parent.store.require_writable()
    author, seed = Author(parent.store, checked_name(name, "a run"), None, is_new_run=False), _checked_seed(reseed)
    view = parent.view
    if time is not None:
        step = last_step_by(view, step, time)
        view.read(partial(require_no_unrecorded_steps, step=step, time=time))
    if (newest := (parent.redo or view.timeline).step) is None:
        raise NotFoundError(f"run {parent.name!r} has no commit yet")
    try:
        return _new_fork(view, author, newest if step is None else checked_step(step), params, seed)
    except ConflictError:
        existing = view.at(view.backend.head(RUN + name))
        if not exist_ok:
            raise _name_is_taken(existing) from None
    _require_same_fork(existing, view, step, params, seed)
    return existing


def tag_checkpoint(run: OpenRun, name: str, step: int | None) -> StoredCheckpoint:
    """A tag is a fork that has one checkpoint and never goes on."""
    run.store.require_writable()
    view, head_name = run.view, TAG + checked_name(name, "a tag")
    checkpoint = find_checkpoint(view, *checked_point(view, step, None))
    try:
        create_branch(view, head_name, checkpoint.step, alone=True)
    except ConflictError:
        tagged = view.at(view.backend.head(head_name)).timeline.checkpoints.newest
        if tagged is None or tagged.id != checkpoint.entry.id:
            raise ConflictError(f"the tag {name!r} already names another checkpoint; delete it first") from None
    note_tags_changed(view.backend)
    return checkpoint


def _new_fork(parent: View, author: Author, step: int, params: Any, reseed: int | None) -> View:
    """`author` is the fork's. Raises `ConflictError` if its name is taken."""
    if reseed is None:
        return create_branch(parent, RUN + author.name, step, params=params)

    def with_new_streams(unborn: View, transaction: Transaction) -> View:
        newest = unborn.timeline.checkpoints.newest
        if newest is None or (newest.step, newest.start) != (step, unborn.timeline.journal.end.size):
            raise NotFoundError(f"reseed= needs a checkpoint, and run {parent.name!r} has none at step {step}")
        if flags_of(newest) & OBSERVED:
            raise UsageError(f"run {parent.name!r} keeps only what was observed of its state; reseed it in its step")
        checkpoint = StoredCheckpoint(unborn, newest)
        # With stand-ins it needs none of the classes, and runs none of their code.
        with (
            stand_ins(),
            closing(OpenCommit(unborn, author, None, None, correcting=True, transaction=transaction)) as commit,
        ):
            state, kept = checkpoint.load_with_surroundings(False)
            reseed_within((state, kept.attributes, kept.by_rank), reseed)
            kept = replace(kept, generators=reseeded_streams(kept.generators, reseed))
            commit.save_snapshot(author.snapshot(unborn, state, None, checkpoint.has_flag(PICKLED), kept))
            return commit.land()

    return create_branch(parent, RUN + author.name, step, params=params, reseed=reseed, finish=with_new_streams)


def _require_same_fork(fork: View, parent: View, step: int | None, params: Any, reseed: int | None) -> None:
    """Raise unless making the fork now would have given what it began as."""
    origin, made = fork.timeline.origin, fork.timeline.provenance
    if origin is None or origin.run != parent.name or step not in (None, origin.step):
        raise _name_is_taken(fork)
    if not parent.read(lambda view: _has_same_origin(fork, view, origin.step)):
        raise ConflictError(
            f"run {fork.name!r} is a fork of step {origin.step} of an earlier {parent.name!r}, which has since been "
            "replaced, rewound or corrected; delete the fork, or choose another name"
        )
    if (made.reseed if made else "") != ("" if reseed is None else str(reseed)):
        raise ConflictError(
            f"run {fork.name!r} already exists, with another reseed=; delete it, or choose another name"
        )
    if params is not None:
        require_params(fork, params)


def _name_is_taken(fork: View) -> ConflictError:
    origin = fork.timeline.origin
    why = f"as a fork of {origin.run!r} at step {origin.step}" if origin else "and is not a fork"
    return ConflictError(f"run {fork.name!r} already exists, {why}; choose another name, or delete it")


def _checked_seed(seed: Any) -> int | None:
    if seed is not None and (isinstance(seed, bool) or not isinstance(seed, Integral)):
        raise UsageError(f"reseed= takes an integer, not {seed!r}")
    return None if seed is None else int(seed)


def _has_same_origin(fork: View, parent: View, step: int) -> bool:
    try:
        made = fork.timeline.provenance
        if made is None:  # A fork of format 1 has no record of its origin, but may still have the history.
            inherited = fork.timeline.through_step(fork.reader, step)
            inherited.params = parent.timeline.params  # Its own have taken their place.
            made = provenance_of(fork, inherited)
    except NotFoundError:
        return True  # Such a fork has pruned all that could tell, and its origin's name and step are right.
    try:
        now = provenance_of(parent, parent.timeline.through_step(parent.reader, step))
    except NotFoundError:
        now = None
    if now and (now.state and made.state):
        return now.state == made.state
    if now and now.history == made.history:
        return True
    if now is None and fork.timeline.provenance is None:
        return (parent.timeline.step or 0) > step  # Likewise, if the parent has pruned it.
    # The parent has pruned what would show it, but is the same run, and has not gone back before that step.
    rewound = any(version > made.version and to < step for version, to in parent.timeline.rewinds)
    return parent.timeline.uid == made.uid and parent.timeline.version >= made.version and not rewound
