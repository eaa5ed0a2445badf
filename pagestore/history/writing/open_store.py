"""What all the runs of one store handle share: the backend, the caches and the settings."""

import os
from contextlib import closing

from pagestore.errors import UsageError
from pagestore.history.timeline import Signature
from pagestore.history.view import View
from pagestore.history.writing.background import settle_saves, wait_for_saves
from pagestore.history.writing.upkeep import Upkeep
from pagestore.pages.backend import Backend, Head
from pagestore.support.signals import refuse_inside_a_busy_handler
from pagestore.trees.cache import SaveCache


class OpenStore:
    """What stands behind a `Store`."""

    def __init__(
        self, backend: Backend, cache: SaveCache, *, readonly: bool, trust: tuple[str, ...], background_queue: int
    ) -> None:
        self.backend = backend
        self.cache = cache
        self.readonly = readonly
        self.trust = trust
        self.background_queue = background_queue
        self.upkeep = Upkeep()
        self.id = os.urandom(8)  # A forked child inherits it, and an unpickled store gets another.
        self.signatures: dict[str, Signature] = {}  # of its last commit to each run
        self._is_closed = False

    def view_at(self, head: Head) -> View:
        return View(self.backend, head, trust=self.trust, recent=self.cache.recent)

    def wait_for_saves(self, run: str | None = None) -> None:
        """Wait for the background saves of that run, or of all. A failure is left for its own handle to raise."""
        wait_for_saves(self.id, run)

    def require_writable(self) -> None:
        """Every change to the store begins here."""
        refuse_inside_a_busy_handler()
        if self._is_closed:
            raise UsageError(f"the store {self.backend.location!r} is closed; open it again")
        if self.readonly:
            raise UsageError(f"the store {self.backend.location!r} was opened with readonly=True")

    def close(self) -> None:
        refuse_inside_a_busy_handler()
        self._is_closed = True
        with closing(self.backend):
            try:
                settle_saves(self.id)
            finally:
                self.cache.clear()
