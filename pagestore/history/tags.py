"""Tells pruning which checkpoints are tagged, at a cost that does not grow with the tags that a store has had.

A standing policy asks at nearly every save. So each handle remembers the answer, and lists the tags again only when
a counter in the store says that they have changed.
"""

from collections.abc import Iterable
from contextlib import suppress
from typing import NamedTuple
from weakref import WeakKeyDictionary

from pagestore.errors import ConflictError
from pagestore.history.log import Entry
from pagestore.history.timeline import Timeline
from pagestore.history.view import TAG
from pagestore.pages.backend import Backend, DamagedHeadError, retrying, swap
from pagestore.pages.page import PageId

_COUNTER = "changes/tags"  # a head that never has a value: only its revision counts


class _Tags(NamedTuple):
    revision: int | None  # of the counter, before they were listed
    checkpoints: set[PageId]
    unreadable: list[bytes]  # what is left of damaged tags


_remembered: WeakKeyDictionary[Backend, _Tags] = WeakKeyDictionary()


def note_tags_changed(backend: Backend) -> None:
    """Call it after a tag has been made or deleted."""
    # After a conflict, someone else has raised the counter since the tag changed, which serves as well.
    with suppress(ConflictError, DamagedHeadError):
        retrying(lambda: swap(backend, backend.head(_COUNTER), None))


def tagged_steps(backend: Backend, checkpoints: Iterable[Entry]) -> set[int]:
    """The steps of those among the checkpoints that a tag names, or that a damaged tag may have named."""
    revision = None
    with suppress(DamagedHeadError):
        revision = backend.head(_COUNTER).revision
    tags = _remembered.get(backend)
    if tags is None or revision is None or tags.revision != revision:
        tags = _remembered[backend] = _list_tags(backend, revision)
    return {
        entry.step
        for entry in checkpoints
        if entry.id in tags.checkpoints or any(entry.id in remains for remains in tags.unreadable)
    }


def _list_tags(backend: Backend, revision: int | None) -> _Tags:
    unreadable: list[bytes] = []
    heads = backend.heads(TAG, lambda fault: unreadable.append(fault.remains))
    newest = (Timeline.from_bytes(head.value).checkpoints.newest for head in heads)
    return _Tags(revision, {entry.id for entry in newest if entry}, unreadable)
