"""Puts pages into a transaction, each in the best form that the previous save's pages allow."""

from collections.abc import Iterable, Sequence
from contextlib import suppress

from pagestore.errors import DamageError
from pagestore.pages import chains
from pagestore.pages.backend import Transaction
from pagestore.pages.chains import Base
from pagestore.pages.form import Header
from pagestore.pages.page import Page, PageId
from pagestore.pages.ranks import is_sound
from pagestore.pages.reader import PageReader
from pagestore.pages.recent import NOTHING_KEPT
from pagestore.trees.cache import Baseline


class PageSink:
    """Takes the pages of one commit, and knows which old pages can serve as duplicates or as delta bases.

    Damage to an old page never fails a save: that page is just not used.
    """

    def __init__(self, transaction: Transaction, baseline: Baseline) -> None:
        self.transaction = transaction
        self.baseline = baseline
        self.reader = PageReader(transaction.source, NOTHING_KEPT)
        self.old: dict[PageId, Header] = {}  # sound pages that the head reaches
        self.only_bases: set[PageId] = set()  # those of them that compaction may free, as no link reaches them
        self.has_one_attempt = False  # whether the commit cannot be built again, should such a base be gone
        self._put: set[PageId] = set()

    def trust(self, page_ids: Iterable[PageId], *, linked: bool = True) -> None:
        """Note pages that the head reaches, if they are really there."""
        damaged = self.transaction.damaged
        with self.reader.source.view() as view:
            for page_id in page_ids:
                if linked:
                    self.only_bases.discard(page_id)
                if page_id in self.old:
                    continue
                try:
                    header = view.header(page_id)
                except DamageError:
                    continue
                # The chain of a page in the baseline was checked or written by an earlier save.
                unchecked = damaged or (header and header.bases and self.baseline.get(page_id) is None)
                if header is not None and (not unchecked or is_sound(page_id, view.header, damaged)):
                    self.old[page_id] = header

    def trust_as_bases(self, page_ids: Iterable[PageId]) -> None:
        """Note pages that the head keeps because others are deltas on them."""
        if unknown := [page_id for page_id in page_ids if page_id not in self.old]:
            if self.has_one_attempt:
                self.transaction.catch_up()
            self.only_bases.update(unknown)
            self.trust(unknown, linked=False)

    def needs(self, page_id: PageId) -> bool:
        """Whether the caller must `put` this page. Of two threads that ask, both may be told so, which is harmless."""
        if (page_id in self.old and page_id not in self.only_bases) or page_id in self._put:
            return False
        self._put.add(page_id)
        return True

    def start_again_without_cache(self) -> None:
        """After running out of memory. A page that `needs` has asked for may not have been put."""
        self.baseline.give_way()
        self.reader.forget()
        self._put.clear()

    def read_old(self, page_ids: Sequence[PageId]) -> list[Page]:
        """Pages that the head reaches, from the baseline where it has them."""
        self.trust(page_ids)
        bodies = {page_id: self.baseline.get(page_id) if page_id in self.old else None for page_id in page_ids}
        missing = [page_id for page_id, body in bodies.items() if body is None]
        pages = {page_id: Page(body, self.old[page_id].links) for page_id, body in bodies.items() if body is not None}
        if missing:
            pages.update(zip(missing, self.reader.read_many(missing), strict=True))
        return [pages[page_id] for page_id in page_ids]

    def base(self, page_id: PageId | None, *, cached: bool = True) -> Base | None:
        """An old page with its body, or None if it is not trusted or cannot be read."""
        if page_id is None or page_id not in self.old:
            return None
        body = self.baseline.get(page_id) if cached else None
        try:
            return Base(page_id, self.old[page_id], self.reader.read_many([page_id])[0].body if body is None else body)
        except DamageError:
            del self.old[page_id]
            return None

    def base_after(self, previous: PageId | None, position: int) -> tuple[PageId | None, int]:
        """The base and the age for the version that follows `previous`."""
        header = None if previous is None else self.old.get(previous)
        age = None if header is None else chains.next_age(header, position)
        if previous is None or age is None:
            return None, 0
        with suppress(DamageError):
            base = chains.base_for_age(age, previous, lambda at: self.old.get(at) or self.reader.header(at))
            self.trust_as_bases([base])
            return base, age
        return None, 0

    def put(self, page_id: PageId, page: Page, width: int = 0, delta: bytes | None = None) -> None:
        self.transaction.put(page_id, delta or chains.whole_form(page_id, page, width))

    def delta_after(
        self, page_id: PageId, page: Page, width: int, previous: PageId | None, position: int
    ) -> bytes | None:
        """A delta for a page that replaces `previous`, or None if none pays. Its content may have moved within it."""
        base_id, age = self.base_after(previous, position)
        base = self.base(base_id)
        return base and chains.delta_form(page_id, page, width, base, age)
