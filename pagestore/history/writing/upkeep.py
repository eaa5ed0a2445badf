"""Lets the commits of a run with a standing policy collect garbage by themselves."""

import logging
from contextlib import suppress

from pagestore.errors import PagestoreError
from pagestore.history.timeline import Timeline
from pagestore.history.view import View

# No collection is worth its fixed cost for less than this.
_LEAST_BYTES = 16 << 20
_FIRST_PAUSE_IN_COMMITS = 64

_log = logging.getLogger("pagestore")


class Upkeep:
    """One store handle's. Each backend knows what a collection costs there, and so when one is due."""

    def __init__(self) -> None:
        self._commits_to_skip = 0
        self._pause = _FIRST_PAUSE_IN_COMMITS

    def after_commit(self, before: Timeline, view: View) -> None:
        """The commit has landed, so a failure here is logged and never raised."""
        if view.timeline.retention is None:
            return
        if self._commits_to_skip > 0:
            self._commits_to_skip -= 1
            return
        released_most = before.checkpoints.size > 3 * view.timeline.checkpoints.size
        try:
            view.backend.collect_if_due(view.head, _LEAST_BYTES, urgent=released_most)
        except (PagestoreError, MemoryError) as error:
            self._commits_to_skip, self._pause = self._pause, 2 * self._pause
            _log.warning(
                "the save succeeded, but the space that the policy of %r released was not freed: %s. "
                "`pagestore gc` frees it, once that is put right",
                view.name,
                str(error) or "out of memory",
            )

    def make_room(self, view: View) -> None:
        """The disk is full, so collect whatever the policy has released, however little."""
        with suppress(PagestoreError):
            view.backend.collect_if_due(view.head, 0, urgent=True)
