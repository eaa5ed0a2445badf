"""A run as of one version of its head, and how reads on it outlive a collection."""

from collections.abc import Callable, Iterator
from functools import cached_property
from itertools import islice
from typing import TypeVar

from pagestore.errors import MissingPageError, NotFoundError
from pagestore.history.manifest import CommitContext
from pagestore.history.timeline import Timeline
from pagestore.pages.backend import Backend, Head
from pagestore.pages.reader import PageReader
from pagestore.pages.recent import RecentPages

RUN, TAG, OUTBOX, CLAIMS = "run/", "tag/", "outbox/", "claims/"

Result = TypeVar("Result")


class View:
    """A run, or a tag, as of one version of its head. It never changes, and keeps no page alive."""

    def __init__(
        self,
        backend: Backend,
        head: Head,
        timeline: Timeline | None = None,
        *,
        trust: tuple[str, ...] = (),
        recent: RecentPages | None = None,
    ) -> None:
        self.trust = trust  # the packages whose code a load may call
        self._recent = recent  # decoded pages, which all views of one store handle share
        self.backend = backend
        self.head = head
        self.name = head.name.partition("/")[2]
        self.timeline = timeline or Timeline.from_bytes(head.value)

    @cached_property
    def reader(self) -> PageReader:
        return PageReader(self.backend.source(self.head), self._recent)

    @cached_property
    def context(self) -> CommitContext:
        return CommitContext.read(self.reader, self.timeline.context) if self.timeline.context else CommitContext()

    def read(self, action: Callable[["View"], Result]) -> Result:
        """Run `action` on this view or, if a page is gone, on a later view of the same history.

        A reader does not hold the collector back. So a missing page is damage only if the head has not changed since.
        """
        view = self
        while True:
            try:
                return action(view)
            except MissingPageError as error:
                view = self._after(view, error)

    def stream(self, items: Callable[["View"], Iterator[Result]]) -> Iterator[Result]:
        """Like `read`, for a lazy sequence that every later view of the same history gives alike, or refuses."""
        view, done = self, 0
        while True:
            try:
                for item in islice(items(view), done, None):
                    done += 1
                    yield item
                return
            except MissingPageError as error:
                view = self._after(view, error)

    def newest(self) -> "View":
        return self.at(self.backend.head(self.head.name))

    def at(self, head: Head, timeline: Timeline | None = None) -> "View":
        """A view of another head of this store, or of another version of this one."""
        return View(self.backend, head, timeline, trust=self.trust, recent=self._recent)

    def _after(self, tried: "View", error: MissingPageError) -> "View":
        newest = self.newest()
        if newest.head.revision == tried.head.revision:
            if newest.head.token == tried.head.token:
                raise error
            if newest.head.revision == self.head.revision:
                return newest  # A compaction may have moved a delta off its base, and deleted that.
        # `continues` may read the very pages that are gone, so only the newest view's reader is used.
        if not newest.read(lambda at: at.timeline.continues(at.reader, self.timeline)):
            raise NotFoundError(
                f"{self.name!r} was rewound or deleted, and what was being read has been collected; call refresh()"
            ) from None
        return newest
