"""Sends what some roots reach from any source of forms into a transaction."""

from collections.abc import Iterable, Mapping
from typing import NamedTuple

from pagestore.pages.backend import FormSource, Progress, Transaction, no_progress
from pagestore.pages.bulk import BulkReader, batches, map_pages
from pagestore.pages.form import Header
from pagestore.pages.graph import Walk, bases_first
from pagestore.pages.page import PageId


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
    ordered = bases_first(lacking, lambda page_id: [base for base in headers[page_id].bases if base in lacking])
    sent_pages = sent_bytes = 0
    reader = BulkReader(source)
    for batch in batches(ordered, headers):
        source.prefetch(batch)
        forms = map_pages(lambda page_id: reader.checked_form(page_id)[0], batch, headers)
        for page_id, form in zip(batch, forms, strict=True):
            transaction.put(page_id, form)
            sent_bytes += len(form)
        sent_pages += len(batch)
        progress("copying", sent_pages, len(lacking))
    return Transferred(sent_pages, sent_bytes, len(reused))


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
