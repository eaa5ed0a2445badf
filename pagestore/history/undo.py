"""Keeps what a run was before its last prune, rewind, deletion or overwrite, and brings it back.

The old history lies under a head of its own, `undo/NAME`, which the collector respects like any other. It is written
before the run changes, so there is no moment at which the old pages are garbage. Until the change is known to have
landed, that head also keeps the change before it.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import closing, contextmanager, suppress
from copy import copy
from functools import partial
from itertools import count

from blake3 import blake3

from pagestore.errors import BackendError, ConflictError, NotFoundError
from pagestore.history.outbox import Acknowledged, read_acknowledged, shared_effects
from pagestore.history.segments import Chain
from pagestore.history.timeline import Timeline
from pagestore.history.view import OUTBOX, RUN, View
from pagestore.pages.backend import UNDO, Backend, DamagedHeadError, Head, RetryError, conflict, retrying, swap
from pagestore.pages.page import PageId
from pagestore.support.names import MAX_NAME_BYTES
from pagestore.support.records import Record, pack, unpack


class Undoable(Record):
    """One change to a run, with all that is needed to reverse it."""

    action: str  # "prune", "rewind", "correction", "deletion" or "overwrite"
    revision: int  # of the run's head before the change
    before: bytes  # the run's timeline
    roots: tuple[PageId, ...]
    after: bytes  # the fingerprint of the timeline that the change left
    acknowledged: bytes | None  # which of the run's effects had been delivered
    left_effects: int  # the change took the effects from this position on


@contextmanager
def undoable(backend: Backend, run: Head, action: str, after: Timeline | None) -> Iterator[None]:
    """Around the commit that changes `run` into `after`, or deletes it."""
    assert run.value is not None
    name = run.name.removeprefix(RUN)
    delivered = None
    with suppress(DamagedHeadError):
        delivered = backend.head(OUTBOX + name).value
    left_effects = 0 if after is None else after.effects.kept_end
    change = Undoable(action, run.revision, run.value, run.roots, _fingerprint(after), delivered, left_effects)

    def add(known: list[Undoable]) -> list[Undoable]:
        if backend.head(run.name).revision != run.revision:
            raise conflict(run.name)
        return [*[earlier for earlier in known if earlier.revision < run.revision][-1:], change]

    _edit(backend, name, add, adopt=run)
    try:
        yield
    except (ConflictError, RetryError):
        # If another process has made the same deletion, as the ranks of a job do, the record is that one's too.
        if after is not None or backend.head(run.name).value is not None:
            _edit(backend, name, lambda known: [other for other in known if other != change])
        raise
    with suppress(BackendError):  # The change has landed. The one before it would only be kept for longer.
        _edit(backend, name, lambda known: known[known.index(change) :] if change in known else known)


def undo(backend: Backend, name: str) -> str:
    """Bring back what the run's last change took, and return the name that it then has."""

    def attempt() -> tuple[View, Undoable, int]:
        """The run that came back, the change, and the position from which that run has to deliver effects."""
        kept, run = backend.head(UNDO + name), View(backend, backend.head(RUN + name))
        change = _last_landed(kept, run)
        if change is None:
            raise NotFoundError(
                f"run {name!r} has no prune, rewind, correction, deletion or overwrite to undo. Only the last one can "
                "be undone, once, and only until someone runs gc"
            )
        # An undo got this far and was then interrupted, or a copy from a backup has brought it all back.
        if run.timeline.has_history_of(Timeline.from_bytes(change.before)):
            return run, change, 0
        before, now, own_effects = _before(change, kept, backend), run.timeline, 0
        if _fingerprint(None if run.head.value is None else now) == change.after:
            target = run.head
            old = before.timeline if target.value is None else before.timeline.with_policy(now.retention)
        else:
            target, old = _free_name(backend, name, change.action), _beside(before.timeline, now)
            own_effects = max(change.left_effects, shared_effects(before, run))
        with closing(backend.begin(target)) as transaction:
            transaction.adopt(kept)
            try:
                return View(backend, transaction.commit(old.to_bytes(), old.roots()), old), change, own_effects
            except ConflictError:
                raise RetryError(f"run {name!r} keeps changing; stop its writer and undo again") from None

    restored, change, own_effects = retrying(attempt)
    retrying(lambda: _restore_acknowledgements(restored, change, own_effects))
    # An earlier change is still listed only if it is in doubt whether this one landed, so it stays.
    _edit(backend, name, lambda known: [other for other in known if other != change])
    return restored.name


def last_change(backend: Backend, name: str) -> Undoable | None:
    """The change that `undo` would reverse."""
    return _last_landed(backend.head(UNDO + name), View(backend, backend.head(RUN + name)))


def forget_change(backend: Backend, name: str) -> None:
    """Let go of what could be undone in one run."""
    _edit(backend, name, lambda known: [])


def forget_changes(backend: Backend) -> None:
    """Let go of all that could be undone."""
    faults: list[DamagedHeadError] = []
    if not backend.heads(UNDO, faults.append) and not faults:
        return
    faults.clear()
    backend.heads("", faults.append)  # A damaged run stops the collection, and its past may be all that is left of it.
    for fault in faults:
        if not fault.name.startswith(UNDO):
            raise fault
        backend.clear(fault)
    for head in backend.heads(UNDO):
        with suppress(ConflictError):  # It is of a change that came after this call began.
            retrying(partial(swap, backend, head, None))


def _changes(kept: Head) -> list[Undoable]:
    return [] if kept.value is None else unpack(kept.value, list[Undoable])


def _before(change: Undoable, kept: Head, backend: Backend) -> View:
    return View(backend, kept, Timeline.from_bytes(change.before))


def _last_landed(kept: Head, run: View) -> Undoable | None:
    """A change that has another before it was never confirmed, so its process may have been killed too early."""
    changes = [change for change in _changes(kept) if change.revision < run.head.revision]
    is_in_doubt = len(changes) > 1 and run.head.value != changes[-1].before
    if is_in_doubt and _keeps_all_of(run, _before(changes[-1], kept, run.backend)):
        changes.pop()
    return changes[-1] if changes else None


def _keeps_all_of(run: View, before: View) -> bool:
    now, old = run.timeline, before.timeline
    if now.uid != old.uid or now.journal.start > old.journal.start or not now.continues(run.reader, old):
        return False
    return all(now.holds(run.reader, entry) for entry in old.checkpoints.entries(before.reader))


def _restore_acknowledgements(run: View, change: Undoable, own_effects: int) -> None:
    """The effects before `own_effects` are for the run that went on to deliver."""
    head, done = read_acknowledged(run.backend, run.name, run.timeline)
    wanted = done.joined(Acknowledged(done.uid, own_effects))
    if change.acknowledged is not None:
        earlier = unpack(change.acknowledged, Acknowledged)
        if earlier.uid == Timeline.from_bytes(change.before).uid:
            wanted = wanted.joined(earlier)
    if wanted != done:
        swap(run.backend, head, pack(wanted))


def _edit(
    backend: Backend, name: str, edit: Callable[[list[Undoable]], Sequence[Undoable]], adopt: Head | None = None
) -> None:
    def attempt() -> None:
        try:
            kept = backend.head(UNDO + name)
        except DamagedHeadError as fault:
            backend.clear(fault)
            raise RetryError(str(fault)) from None
        known = _changes(kept)
        if (changes := edit(known)) == known:
            return
        with closing(backend.begin(kept)) as transaction:
            if adopt:
                transaction.adopt(adopt)
            try:
                transaction.commit(pack(changes) if changes else None, [root for c in changes for root in c.roots])
            except ConflictError:
                raise RetryError(f"run {name!r} keeps being changed by others; try again") from None

    retrying(attempt)


def _fingerprint(timeline: Timeline | None) -> bytes:
    """It leaves out what can change without the run having gone on: its policy, and its delivered effects."""
    if timeline is None:
        return b""
    history = timeline.with_policy(None)
    history.effects = Chain(end=timeline.effects.end)
    return blake3(history.to_bytes()).digest(16)


def _beside(old: Timeline, now: Timeline) -> Timeline:
    """The old history as a run of its own. If it is of the same run as `now`, it parts from that as a fork does."""
    if old.uid != now.uid:
        return old.with_policy(None)
    own = copy(old)
    own.uid, own.writers, own.rewinds = b"", {}, []
    return own.next_version().with_policy(None)


def _free_name(backend: Backend, name: str, action: str) -> Head:
    suffixes = (f"-before-{action}" + f"-{number}" * (number > 1) for number in count(1))
    names = (name.encode()[: MAX_NAME_BYTES - len(suffix)].decode(errors="ignore") + suffix for suffix in suffixes)
    return next(head for other in names if (head := backend.head(RUN + other)).value is None)
