"""The only way by which forms get into a local table, for commits and for compaction."""

from collections.abc import Collection, Mapping
from functools import cache, partial

from pagestore.backends.local.table import DAMAGE, PAGE, KeyValueTable
from pagestore.pages.backend import RetryError
from pagestore.pages.form import is_delta, parse_header, require_same_links
from pagestore.pages.overlay import Overlay
from pagestore.pages.page import PageId
from pagestore.pages.ranks import is_sound, refit


def add_forms(table: KeyValueTable, forms: Mapping[PageId, bytes], damaged: Collection[PageId], *, swept: bool) -> None:
    """Store the forms of the pages that the table lacks or has in a bad form.

    `swept` says that pages were deleted since the forms were encoded. Any part of a chain may then be gone.
    """
    new: dict[PageId, bytes] = {}
    ceilings: dict[PageId, int] = {}
    for page_id, form in forms.items():
        if page_id in damaged or table.has(PAGE + page_id):
            if is_sound(page_id, table.header, damaged):
                require_same_links(page_id, table.header(page_id), parse_header(page_id, form).links)
                continue
            ceilings[page_id] = 0  # Other deltas may stand on this page, and only a whole form ranks below them all.
        new[page_id] = form
    _store(table, new, ceilings)
    if swept and not all(map(partial(is_sound, header_of=cache(table.header)), new)):
        raise RetryError("a delta base was collected during this commit; commit again")
    for page_id in ceilings:
        table.delete(DAMAGE + page_id)


def replace_forms(table: KeyValueTable, forms: Mapping[PageId, bytes]) -> None:
    """Store the forms in place of those that their pages have."""
    _store(table, dict(forms), {page_id: old.rank if (old := table.header(page_id)) else 0 for page_id in forms})


def _store(table: KeyValueTable, forms: dict[PageId, bytes], ceilings: Mapping[PageId, int]) -> None:
    if deltas := {page_id: parse_header(page_id, form) for page_id, form in forms.items() if is_delta(form)}:
        forms |= dict(refit(deltas, Overlay(forms, table), ceilings))
    for page_id in ceilings:
        table.delete_form(page_id)
    if forms:
        table.put_forms(forms)
