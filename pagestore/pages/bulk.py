"""Reads very many pages in about the order that they were written, as verify, copy and packed files do."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from itertools import chain
from typing import TypeVar

from pagestore.errors import MissingPageError
from pagestore.pages.codecs import PREDICTED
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
    """The pages in their order, except that the versions in a predicted chain come together."""
    batch: list[PageId] = []
    size = 0
    for page_id in chain.from_iterable(_predicted_chains(page_ids, headers)):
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
    chains = _predicted_chains(page_ids, headers)
    large = [ids for ids in chains if headers[ids[0]].body_bytes >= _WORTH_A_THREAD]
    results = parallel_map(lambda ids: list(map(work, ids)), large)
    done = dict(zip(chain.from_iterable(large), chain.from_iterable(results), strict=True))
    done |= {key: work(key) for ids in chains for key in ids if key not in done}
    return [done[page_id] for page_id in page_ids]


def _predicted_chains(page_ids: Iterable[PageId], headers: Mapping[PageId, Header]) -> list[list[PageId]]:
    """Each page by itself, or with the later versions that are predicted from it. Bases that came first still do.

    Read so, a version is decoded once, from the few before it. Step by step, those of all pages would have to be kept.
    """
    chains: list[list[PageId]] = []
    places: dict[PageId, int] = {}
    for key in page_ids:
        bases = headers[key].bases if headers[key].codec == PREDICTED else ()
        places[key] = max([places[base] for base in bases if base in places], default=len(chains))
        if places[key] == len(chains):
            chains.append([])
        chains[places[key]].append(key)
    return chains
