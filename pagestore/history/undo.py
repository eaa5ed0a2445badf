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
from pagestore.history.outbox import read_acknowledged
from pagestore.history.segments import Chain
from pagestore.history.timeline import Timeline
from pagestore.history.view import OUTBOX, RUN
from pagestore.names import MAX_NAME_BYTES
from pagestore.pages.backend import Backend, DamagedHeadError, Head, RetryError, conflict, retrying, swap
from pagestore.pages.page import PageId
from pagestore.records import Record, pack, unpack

UNDO = "undo/"


class Change(Record):
    action: str  # "prune", "rewind", "deletion" or "overwrite"
    revision: int  # of the run's head before the change
    before: bytes  # the run's timeline
    roots: tuple[PageId, ...]
    after: bytes  # the fingerprint of the timeline that the change left
    acknowledged: bytes | None  # for a run that is deleted, which of its effects were delivered


@contextmanager
def undoable(backend: Backend, run: Head, action: str, after: Timeline | None) -> Iterator[None]:
    """Around the commit that changes `run` into `after`, or deletes it."""
    assert run.value is not None
    name = run.name.removeprefix(RUN)
    delivered = None
    if after is None:
        with suppress(DamagedHeadError):
            delivered = backend.head(OUTBOX + name).value
    change = Change(action, run.revision, run.value, run.roots, _fingerprint(after), delivered)

    def add(known: list[Change]) -> list[Change]:
        if backend.head(run.name).revision != run.revision:
            raise conflict(run.name)
        return [*[earlier for earlier in known if earlier.revision < run.revision][-1:], change]

    _edit(backend, name, add, adopt=run)
    try:
        yield
    except (ConflictError, RetryError):
        _edit(backend, name, lambda known: [other for other in known if other != change])
        raise
    with suppress(BackendError):  # The change has landed. The one before it would only be kept for longer.
        _edit(backend, name, lambda known: known[known.index(change) :] if change in known else known)


def undo(backend: Backend, name: str) -> str:
    """Bring back what the run's last change took, and return the name that it then has."""

    def attempt() -> tuple[str, Change]:
        kept, run = backend.head(UNDO + name), backend.head(RUN + name)
        change = _last_landed(kept, run)
        if change is None:
            raise NotFoundError(
                f"run {name!r} has no prune, rewind, deletion or overwrite to undo. Only the last one can be undone, "
                "once, and only until someone runs gc"
            )
        if run.value == change.before:  # An undo got this far, and was then interrupted.
            return name, change
        old, now = Timeline.from_bytes(change.before), Timeline.from_bytes(run.value)
        if _fingerprint(None if run.value is None else now) == change.after:
            target, old = run, old if run.value is None else old.with_policy(now.retention)
        else:
            target, old = _free_name(backend, name, change.action), _beside(old, now)
        with closing(backend.begin(target)) as transaction:
            transaction.adopt(kept)
            try:
                transaction.commit(old.to_bytes(), old.roots())
            except ConflictError:
                raise RetryError(f"run {name!r} keeps changing; stop its writer and undo again") from None
        return target.name.removeprefix(RUN), change

    restored, change = retrying(attempt)
    if change.acknowledged is not None:
        head, done = read_acknowledged(backend, restored, Timeline.from_bytes(change.before))
        if not (done.below or done.others):
            swap(backend, head, change.acknowledged)
    _edit(backend, name, lambda known: [later for later in known if later.revision > change.revision])
    return restored


def last_change(backend: Backend, name: str) -> Change | None:
    """The change that `undo` would reverse."""
    return _last_landed(backend.head(UNDO + name), backend.head(RUN + name))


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


def _changes(kept: Head) -> list[Change]:
    return [] if kept.value is None else unpack(kept.value, list[Change])


def _last_landed(kept: Head, run: Head) -> Change | None:
    return next((change for change in reversed(_changes(kept)) if change.revision < run.revision), None)


def _edit(
    backend: Backend, name: str, edit: Callable[[list[Change]], Sequence[Change]], adopt: Head | None = None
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
    own.uid, own.effects, own.writers, own.rewinds = b"", Chain(), {}, []
    return own.next_version().with_policy(None)


def _free_name(backend: Backend, name: str, action: str) -> Head:
    suffixes = (f"-before-{action}" + f"-{number}" * (number > 1) for number in count(1))
    names = (name.encode()[: MAX_NAME_BYTES - len(suffix)].decode(errors="ignore") + suffix for suffix in suffixes)
    return next(head for other in names if (head := backend.head(RUN + other)).value is None)
