"""Gives a draft its ids and stores its new pages, walking the previous save's pages beside it to find their bases."""

from bisect import bisect_right
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from functools import partial
from itertools import accumulate
from typing import NamedTuple

from pagestore.errors import DamageError, FormatError
from pagestore.pages import chains
from pagestore.pages.backend import Transaction
from pagestore.pages.page import Buffer, Page, PageId, checked_id
from pagestore.pages.workers import parallel_map
from pagestore.trees.arrays import PAGE_BYTES, ArrayWriter, array_leaf, array_page, page_count
from pagestore.trees.blobs import cut_blob
from pagestore.trees.cache import Baseline
from pagestore.trees.dense import DensePage
from pagestore.trees.drafts import LABEL_BYTES, ArrayDraft, BlobDraft, ChunksDraft, Draft, PageDraft
from pagestore.trees.sink import PageSink
from pagestore.trees.tree import Leaf, build_tree, read_leaves

# Below this size a delta saves too little to pay for the second read.
_MIN_DELTA_BYTES = 512
_FAIR_SHARE = 8
_QUEUE_BYTES = 16 << 20
_WORTH_A_THREAD = 24 << 10  # for the average page; on smaller ones threads just take turns at the GIL


class _WaitingPage(NamedTuple):
    """A new page that waits to be encoded, together with others, on several threads."""

    id: PageId
    page: Page
    width: int
    previous: PageId | None
    position: int
    second_base: PageId | None


class DraftWriter:
    """Writes the drafts of one commit into its transaction. `baseline` has the previous save's page bodies."""

    def __init__(self, transaction: Transaction, baseline: Baseline | None = None) -> None:
        self.sink = PageSink(transaction, baseline or Baseline({}))
        self._queue: list[_WaitingPage] = []
        self._second_base: PageId | None = None  # for the leaf that is being written
        self._queue_bytes = 0

    def write(self, draft: Draft, previous: PageId | None = None) -> PageId:
        """Store the draft. `previous` is the root that it replaces, and the head must reach it."""
        with suppress(MemoryError):  # Outside the handler, the failed attempt's memory is free again.
            return self._write_all(draft, previous)
        self._queue, self._queue_bytes = [], 0
        self.sink.start_again_without_cache()
        return self._write_all(draft, previous)

    def write_page(self, page: Page) -> PageId:
        """Store one page that replaces nothing."""
        new_id = checked_id(page)
        if self.sink.needs(new_id):
            self.sink.put(new_id, page)
        return new_id

    def _write_all(self, draft: Draft, previous: PageId | None) -> PageId:
        root = self._write(draft, previous, 0)
        self._drain()
        return root

    def _write(self, draft: Draft, previous: PageId | None, position: int) -> PageId:
        if isinstance(draft, bytes):
            return draft
        if isinstance(draft, ArrayDraft | ChunksDraft):
            return self._tree(draft, previous)
        # An unchanged draft is in the head already, so it is not looked at, unless `verify` has found damage.
        if draft.lasting and previous and draft.id == previous and not self.sink.transaction.damaged:
            if isinstance(draft, PageDraft):
                self.sink.baseline.keep(previous, draft.body)
            return previous
        if isinstance(draft, PageDraft):
            draft.id = self._page(Page(draft.body, self._children(draft, previous)), 0, previous, position)
        else:
            draft.id = self._tree(draft, previous)
        return draft.id

    def _tree(self, draft: ArrayDraft | BlobDraft | ChunksDraft, previous: PageId | None) -> PageId:
        old = self._old_leaves(previous)
        carried = (
            {chunk.page for chunk in draft.chunks if isinstance(chunk.page, bytes)}
            if isinstance(draft, ChunksDraft)
            else ()
        )
        self.sink.trust(leaf.id for leaf in old if leaf.id not in carried)
        if isinstance(draft, ArrayDraft):
            leaves = ArrayWriter(self.sink, draft, old).write(parallel=draft.array.nbytes > PAGE_BYTES)
        else:
            matcher, leaves = _Matcher(old), []
            for index, (content, size, mark) in enumerate(_leaves_of(draft)):
                previous, self._second_base = matcher.match(mark, size)
                if isinstance(content, Page):
                    leaf_id = self._page(content, getattr(draft, "width", 0), previous, index)
                else:
                    leaf_id = self._write(content, previous, index)
                leaves.append(Leaf(leaf_id, size, mark))
            self._second_base = None
        return build_tree(leaves, lambda node: self._page(node, 0, None, 0))

    def _children(self, draft: PageDraft, previous: PageId | None) -> tuple[PageId, ...]:
        """Write the draft's children, each against the child of `previous` that has the same label."""
        if not draft.children:
            return ()
        old: dict[bytes, PageId] = {}
        if previous is not None:
            try:
                body, links, _ = self.sink.read_old([previous])[0]
                old = dict(zip(_labels(body, len(links)), links, strict=True))
            except DamageError:
                pass
        replaced = [old.get(label) for label in _labels(draft.body, len(draft.children))]
        self.sink.reader.source.prefetch([link for link in replaced if link and not self.sink.baseline.get(link)])
        return tuple(map(self._write, draft.children, replaced, range(len(replaced))))

    def _old_leaves(self, previous: PageId | None) -> list[Leaf]:
        if previous is None:
            return []
        try:
            return read_leaves(previous, self.sink.read_old)
        except (DamageError, FormatError):  # Two labels can collide, and then this may not be a tree at all.
            return []

    def _page(self, page: Page, width: int, previous: PageId | None, position: int) -> PageId:
        new_id = checked_id(page)
        large = len(page.body) >= _MIN_DELTA_BYTES
        if previous is not None and previous not in self.sink.old and (large or previous == new_id):
            self.sink.trust([previous])
        if not self.sink.needs(new_id):
            self.sink.baseline.keep(new_id, page.body)
        elif large:
            self._queue.append(
                _WaitingPage(new_id, page, width, previous, position, None if page.links else self._second_base)
            )
            self._queue_bytes += len(page.body)
            if self._queue_bytes > _QUEUE_BYTES:
                self._drain()
        else:
            self.sink.put(new_id, page, width)
            self._supersede(previous, new_id, page)
        return new_id

    def _drain(self) -> None:
        """Encode and store the pages that wait."""
        if not self._queue:
            return
        sink, queue = self.sink, self._queue
        sink.reader.source.prefetch(
            [old for job in queue for old in (job.previous, job.second_base) if old and not sink.baseline.get(old)]
        )
        if self._queue_bytes > _WORTH_A_THREAD * max(len(queue), 8):
            parallel_map(self._put, queue)
        else:
            for job in queue:
                self._put(job)
        for job in queue:
            self._supersede(job.previous, job.id, job.page)
        self._queue, self._queue_bytes = [], 0

    def _put(self, job: _WaitingPage) -> None:
        if job.width and self.sink.baseline.is_small:
            dense = DensePage(self.sink, job.previous)
            dense.put(job.id, job.page, job.width, (1, 0), self._delta(job))
            dense.keep(job.id, job.page.body)
        else:
            self.sink.put(job.id, job.page, job.width, self._delta(job))

    def _delta(self, job: _WaitingPage) -> bytes | None:
        """A page whose cuts have moved has parts of two old ones, and needs both as its bases."""
        sink = self.sink
        if job.second_base:
            bases = [base for base in map(sink.base, (job.previous, job.second_base)) if base]
            if len(bases) == 2 and (form := chains.dictionary_form(job.id, job.page, job.width, bases, 0)):
                return form
        return sink.delta_after(job.id, job.page, job.width, job.previous, job.position)

    def _supersede(self, previous: PageId | None, new_id: PageId, page: Page) -> None:
        """In the cache, let the new page take the place of the one that it replaces."""
        if previous is not None:
            self.sink.baseline.take(previous)
        self.sink.baseline.keep(new_id, page.body)


def _leaves_of(draft: BlobDraft | ChunksDraft) -> Iterator[tuple[Page | PageDraft | PageId, int, int]]:
    if isinstance(draft, ChunksDraft):
        return iter(draft.chunks)
    return ((Page(body), len(body), mark) for body, mark in cut_blob(draft.pieces(), draft.width))


class _Matcher:
    """Finds the old leaves that each new one overlaps: by its mark, or else by how far it is from the last match."""

    def __init__(self, old: Sequence[Leaf]) -> None:
        self._old = old
        self._by_mark = {leaf.mark: index for index, leaf in reversed(list(enumerate(old)))}
        self._ends = list(accumulate(leaf.size for leaf in old))
        self._at = 0  # where in the old sequence the next leaf starts

    def match(self, mark: int, size: int) -> tuple[PageId | None, PageId | None]:
        """For the next new leaf: the old leaf that it overlaps most, and a second one if that has a fair share too."""
        if not self._old:
            return None, None
        following = min(bisect_right(self._ends, self._at), len(self._old) - 1)
        index = following if self._old[following].mark == mark else self._by_mark.get(mark)
        start = self._at if index is None or not mark else self._ends[index] - size
        self._at = start + size
        shares: list[tuple[int, PageId]] = []
        for number in range(min(bisect_right(self._ends, start), len(self._old) - 1), len(self._old)):
            leaf_start = self._ends[number] - self._old[number].size
            if shares and leaf_start >= self._at:
                break
            shares.append((min(self._ends[number], self._at) - max(leaf_start, start), self._old[number].id))
        if index is not None and mark:
            self._at = self._ends[index]
        (_, first), *others = sorted(shares, reverse=True)
        return first, others[0][1] if others and others[0][0] * _FAIR_SHARE > size else None


def draft_id(draft: Draft, store: Callable[[Page], PageId] = checked_id) -> PageId:
    """The id that the draft would get. `store` is given each page, from any thread, and by default only hashes it."""
    if isinstance(draft, bytes):
        return draft
    if isinstance(draft, PageDraft):
        return store(Page(draft.body, tuple(draft_id(child, store) for child in draft.children)))
    if isinstance(draft, ChunksDraft):
        leaves = [Leaf(draft_id(page, store), size, mark) for page, size, mark in draft.chunks]
    elif isinstance(draft, BlobDraft):
        leaves = [Leaf(store(Page(body)), len(body), mark) for body, mark in cut_blob(draft.pieces(), draft.width)]
    else:
        leaves = parallel_map(partial(_array_leaf, draft, store), range(page_count(draft)))
    return build_tree(leaves, store)


def _array_leaf(draft: ArrayDraft, store: Callable[[Page], PageId], index: int) -> Leaf:
    body = array_page(draft, index)
    return array_leaf(body, store(Page(body.data)))


def _labels(body: Buffer, count: int) -> Iterator[bytes]:
    return (bytes(body[at : at + LABEL_BYTES]) for at in range(0, count * LABEL_BYTES, LABEL_BYTES))
