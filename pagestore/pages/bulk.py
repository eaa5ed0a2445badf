"""Reads very many pages in about the order that they were written, as verify, copy and packed files do."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import TypeVar

from pagestore.errors import MissingPageError
from pagestore.pages.form import Header
from pagestore.pages.page import Page, PageId
from pagestore.pages.reader import PageReader
from pagestore.pages.workers import parallel_map

Result = TypeVar("Result")

_BATCH_BYTES = 32 << 20
_WORTH_A_THREAD = 32 << 10


class BulkReader(PageReader):
    """Remembers the small pages that it has checked, so that the delta on one costs one step and not a whole chain."""

    remembered_page_bytes = 128 << 10

    def checked_form(self, wanted: PageId) -> tuple[bytes, Page]:
        """One view serves both reads, so that the form is the one that was checked."""
        with self.source.view() as view:
            form = view.form(wanted)
            if form is None:
                raise MissingPageError(wanted)
            self.recent.drop([wanted])
            return bytes(form), self.read_in(view, wanted)


def batches(page_ids: Iterable[PageId], headers: Mapping[PageId, Header]) -> Iterator[list[PageId]]:
    batch: list[PageId] = []
    size = 0
    for page_id in page_ids:
        batch.append(page_id)
        size += headers[page_id].body_bytes + headers[page_id].header_bytes
        if size >= _BATCH_BYTES:
            yield batch
            batch, size = [], 0
    if batch:
        yield batch


def map_pages(
    work: Callable[[PageId], Result], page_ids: Sequence[PageId], headers: Mapping[PageId, Header]
) -> list[Result]:
    """Only large pages go to threads. On small ones, threads just take turns at the GIL."""
    large = [page_id for page_id in page_ids if headers[page_id].body_bytes >= _WORTH_A_THREAD]
    done = dict(zip(large, parallel_map(work, large), strict=True))
    return [done[page_id] if page_id in done else work(page_id) for page_id in page_ids]
