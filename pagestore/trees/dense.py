"""Stores pages of numbers under `compression="small"`, and keeps in the cache the versions that predict the next."""

from pagestore.errors import DamageError
from pagestore.pages.chains import Base
from pagestore.pages.codecs import PREDICTED
from pagestore.pages.form import parse_header
from pagestore.pages.page import Buffer, Page, PageId
from pagestore.pages.reader import PageReader
from pagestore.pages.smallest import can_predict_from, smallest_form, versions
from pagestore.trees.sink import PageSink

_SMALL_ENOUGH = 32  # A delta of this share of its page is taken without trying to predict.
_MOST_RANK_WITHOUT_CACHE = 24  # Where each save has to read the chain back, it is kept short.


class DensePage:
    """The step from one version of a page to the next, for one thread."""

    def __init__(self, sink: PageSink, previous: PageId | None) -> None:
        self._sink = sink
        header = None if previous is None else sink.old.get(previous)
        self._ids = () if previous is None or header is None else versions(previous, header)
        self._bodies: dict[PageId, Buffer] = {
            key: body for key in self._ids if (body := sink.baseline.get(key)) is not None
        }

    def cached(self) -> Buffer | None:
        """The previous version's body, if the cache has it."""
        return self._bodies.get(self._ids[0]) if self._ids else None

    def previous(self) -> Base | None:
        """The previous version, which is read back unless that takes too long."""
        self._read_back()
        header = self._sink.old.get(self._ids[0]) if self._ids else None
        return Base(self._ids[0], header, body) if header and (body := self.cached()) else None

    def put(self, page_id: PageId, page: Page, width: int, strides: tuple[int, int], delta: bytes | None) -> None:
        """Store the smallest of the page's forms, among them any `delta` that the caller has made."""
        form = delta
        if form is None or len(form) * _SMALL_ENOUGH > len(page.body):
            earlier = [] if page_id in self._ids else self._earlier()  # No page may be its own base.
            form = smallest_form(page_id, page, width, strides, earlier)
            form = delta if delta and len(delta) <= len(form) else form
        self._sink.put(page_id, page, width, form)
        self._ids = versions(page_id, parse_header(page_id, form))

    def release(self) -> None:
        """Make room in the cache for the versions that `keep` will put there."""
        for key in self._bodies:
            self._sink.baseline.take(key)

    def keep(self, page_id: PageId, body: Buffer) -> None:
        """Cache the page, and as many of the versions before it as there is room for."""
        self._sink.baseline.keep(page_id, body)
        for key in self._ids:
            if key in self._bodies:
                self._sink.baseline.keep(key, self._bodies[key])

    def _read_back(self) -> None:
        """Read the versions that the cache lacks, if it can then keep them, or has none and they are quick to read."""
        sink = self._sink
        missing = len(self._ids) - len(self._bodies)
        if not missing or (newest := sink.old.get(self._ids[0])) is None:
            return
        is_quick = newest.codec != PREDICTED or newest.rank < _MOST_RANK_WITHOUT_CACHE
        if missing * newest.body_bytes < sink.baseline.room or (is_quick and not self._bodies):
            reader = PageReader(sink.reader.source)  # Reading the newest leaves the others in this reader.
            try:
                for key in self._ids if can_predict_from(newest) else self._ids[:1]:
                    self._bodies[key] = reader.read(key).body
            except DamageError:
                sink.old.pop(self._ids[0], None)
            self._ids = self._ids[: len(self._bodies)]

    def _earlier(self) -> list[Base]:
        """The versions that are at hand, newest first and with none left out."""
        sink = self._sink
        if self.previous() is None:
            return []
        sink.trust_as_bases(self._ids[1:])
        earlier = []
        for key in self._ids:
            if key not in self._bodies or (header := sink.old.get(key)) is None:
                break
            earlier.append(Base(key, header, self._bodies[key]))
        return earlier
