"""Sends what some roots reach from any source of forms into a transaction."""

from collections.abc import Iterable, Iterator, Mapping
from typing import NamedTuple

from pagestore.pages.backend import FormSource, Progress, Transaction, no_progress
from pagestore.pages.bulk import BulkReader, batches, map_pages
from pagestore.pages.chains import whole_form
from pagestore.pages.form import MAX_RANK, RANK_STEP, Header, Recipe, pack_form, parse_header
from pagestore.pages.graph import Walk
from pagestore.pages.page import PageId
from pagestore.pages.reader import PageReader


class Transferred(NamedTuple):
    sent_pages: int
    sent_bytes: int
    reused_pages: int


def transfer(
    source: FormSource, transaction: Transaction, roots: Iterable[PageId], progress: Progress = no_progress
) -> Transferred:
    """Let the transaction name the roots. It gets only the pages that it lacks, each checked against its id."""
    walk = Walk(source)
    headers = dict(walk.visit(roots))
    # The walk meets the newest pages first. The other way round, they come much as they were written.
    wanted = [page_id for page_id in reversed(headers) if page_id in walk.linked]
    reused = transaction.reuse(wanted)
    lacking = _with_lacking_bases(
        transaction, headers, [page_id for page_id in wanted if page_id not in reused], reused
    )
    ranks = _Ranks(transaction, reused)
    sent_pages = sent_bytes = 0
    reader = BulkReader(source)
    for batch in batches(_bases_first(lacking, headers), headers):
        source.prefetch(batch)
        forms = map_pages(lambda page_id: reader.checked_form(page_id)[0], batch, headers)
        for page_id, form in zip(batch, forms, strict=True):
            form = ranks.fit(source, page_id, form)
            transaction.put(page_id, form)
            sent_bytes += len(form)
        sent_pages += len(batch)
        progress("copying", sent_pages, len(lacking))
    return Transferred(sent_pages, sent_bytes, len(reused))


class _Ranks:
    """The ranks that pages have in the target, where a base may be stored in another form than in the source."""

    def __init__(self, transaction: Transaction, reused: set[PageId]) -> None:
        self._target = PageReader(transaction.source)
        self._reused = reused
        self._ranks: dict[PageId, int] = {}

    def fit(self, source: FormSource, page_id: PageId, form: bytes) -> bytes:
        """The form, changed if it must be to rank above its bases."""
        header = parse_header(page_id, form)
        rank = max(map(self._rank, header.bases)) + RANK_STEP[len(header.bases)] if header.bases else 0
        if rank > header.rank:
            page = PageReader(source).read(page_id)
            if rank > MAX_RANK:
                rank, form = 0, whole_form(page_id, page, header.width)
            else:
                recipe = Recipe(header.codec, header.width, header.bases, rank, header.age, header.budget)
                form = pack_form(page_id, page, recipe, [form[header.header_bytes :]])
        else:
            rank = header.rank
        self._ranks[page_id] = rank
        return form

    def _rank(self, base: PageId) -> int:
        if base not in self._ranks and base in self._reused:
            self._ranks[base] = self._target.header(base).rank
        # A base that is not known here is one that the source's collector chose after the walk.
        return self._ranks.get(base, MAX_RANK)


def _with_lacking_bases(
    transaction: Transaction, headers: Mapping[PageId, Header], level: list[PageId], reused: set[PageId]
) -> dict[PageId, None]:
    """These pages, and the bases that they need and the target lacks. Those that it has are added to `reused`."""
    lacking = dict.fromkeys(level)
    while level:
        bases = {base for page_id in level for base in headers[page_id].bases if base not in lacking} - reused
        reused |= transaction.reuse(bases)
        level = sorted(bases - reused)
        lacking |= dict.fromkeys(level)
    return lacking


def _bases_first(page_ids: Iterable[PageId], headers: Mapping[PageId, Header]) -> Iterator[PageId]:
    waiting = list(page_ids)[::-1]
    unseen, unsent = set(waiting), set(waiting)
    while waiting:
        page_id = waiting[-1]
        if page_id in unseen:
            unseen.remove(page_id)
            waiting += [base for base in headers[page_id].bases if base in unseen]
        elif waiting.pop() in unsent:
            unsent.remove(page_id)
            yield page_id
