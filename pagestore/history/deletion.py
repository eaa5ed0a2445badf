"""Deletes a run or a tag, also one whose head is damaged."""

from contextlib import nullcontext

from pagestore.errors import ConflictError
from pagestore.history.tags import note_tags_changed
from pagestore.history.undo import undoable
from pagestore.history.view import CLAIMS, OUTBOX, RUN, TAG
from pagestore.pages.backend import Backend, DamagedHeadError, retrying, swap


def delete_run(backend: Backend, name: str, action: str = "deletion") -> bool:
    """False if there is no such run. `action` is what `undo` will call it."""
    existed = _delete(backend, RUN + name, action)
    if existed:
        _delete(backend, OUTBOX + name)
        _delete(backend, CLAIMS + name)
    return existed


def delete_tag(backend: Backend, name: str) -> bool:
    """False if there is no such tag."""
    existed = _delete(backend, TAG + name)
    if existed:
        note_tags_changed(backend)
    return existed


def _delete(backend: Backend, name: str, action: str | None = None) -> bool:
    def attempt() -> bool:
        head = backend.head(name)
        if head.value is None and not head.pending:
            return False
        with undoable(backend, head, action, None) if action and head.value is not None else nullcontext():
            swap(backend, head, None)
        return True

    try:
        return retrying(attempt)
    except ConflictError:
        if backend.head(name).value is not None:
            raise
        return True  # Another process was quicker, as one is when all the ranks of a job overwrite a run.
    except DamagedHeadError as fault:
        if fault.name != name:
            raise
        backend.clear(fault)
    retrying(attempt)  # It may have been restored.
    return True
