"""What one save leaves for the next, so that it encodes only what changed.

It keeps alive only values that are immutable through and through. An unchanged address of one of those proves that the
value is unchanged, which equality would not: `1 == 1.0`. It keeps no instance, and nothing that could hold one.
"""

from dataclasses import dataclass
from typing import Any

import numpy as np

from pagestore.trees.drafts import Array, BlobDraft, PageDraft
from pagestore.values.addresses import addresses, same_objects

_BYTES_FOR_AN_ITEM = 16
_NOTHING = np.zeros(0, np.int64)


@dataclass(slots=True)
class Encoded:
    """One page of a long collection: its keys if it has any, and its items."""

    columns: list[list[Any]]
    drafts: list[PageDraft]
    mark: int  # 0 if the collection ended before a cut came
    nbytes: int


class Memo:
    """The encoded pages and text of one save, and its entries' labels. It looks things up in the memo `before` it."""

    def __init__(self, before: "Memo | None" = None) -> None:
        self._pages: dict[tuple[type, int], Encoded] = {}
        self._texts: dict[bytes, tuple[list[Any], BlobDraft]] = {}
        self._addresses = self._labels = _NOTHING
        self.before = before  # the last save's, until this one ends
        self.had_entries = False
        self.object_count = 0

    @property
    def nbytes(self) -> int:
        pages = sum(page.nbytes + _BYTES_FOR_AN_ITEM * sum(map(len, page.columns)) for page in self._pages.values())
        texts = sum(2 * len(key) + len(draft.parts[0]) for key, (_, draft) in self._texts.items())
        return pages + texts + self._addresses.nbytes + self._labels.nbytes

    def page(self, cls: type, columns: list[list[Any]], start: int) -> Encoded | None:
        """The page that the last save made of these very values, from `start` on."""
        known = self.before._pages.get((cls, id(columns[0][start]))) if self.before else None
        if known is None:
            return None
        stop = start + len(known.columns[0])
        if stop > len(columns[0]) or (stop < len(columns[0]) and not known.mark):
            return None
        pairs = zip(known.columns, columns, strict=True)
        return known if all(same_objects(old, new, start) for old, new in pairs) else None

    def known_items(self, items: list[Any]) -> int:
        """How many items at the start of a long list need no second look."""
        start = 0
        while start < len(items) and (known := self.page(list, [items], start)):
            start += len(known.columns[0])
        return start

    def keep_page(self, cls: type, page: Encoded) -> None:
        self._pages[cls, id(page.columns[0][0])] = page

    def text(self, values: list[Any]) -> BlobDraft | None:
        """The draft that the last save made of this very column of text."""
        key = addresses(values).tobytes()
        if self.before and (known := self.before._texts.get(key)):
            self._texts[key] = known
            return known[1]
        return None

    def keep_text(self, values: list[Any], draft: BlobDraft) -> None:
        self._texts[addresses(values).tobytes()] = values, draft

    def labels(self, entries: Array) -> Array:
        """A different small number for each entry, given their addresses: the one that it had last time, if any.

        Entries are not kept alive, so an address may now be another object's. That object just inherits the label.
        """
        order = np.argsort(entries)
        labels = np.full(len(entries), -1)
        self._addresses = entries[order]
        if self.before and len(known := self.before._addresses):
            places = np.minimum(known.searchsorted(self._addresses), len(known) - 1)
            labels[order] = np.where(known[places] == self._addresses, self.before._labels[places], -1)
        new = labels < 0
        free = np.ones(max(len(entries), labels.max() + 1), bool)
        free[labels[~new]] = False
        labels[new] = np.flatnonzero(free)[: np.count_nonzero(new)]
        self._labels = labels[order]
        return labels
