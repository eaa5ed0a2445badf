"""Gives a draft its ids and stores its new pages, walking the previous save's pages beside it to find their bases."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from functools import partial

from pagestore.errors import DamageError, FormatError
from pagestore.pages.backend import Transaction
from pagestore.pages.page import Buffer, Page, PageId, checked_id
from pagestore.pages.workers import parallel_map
from pagestore.trees.arrays import PAGE_BYTES, ArrayWriter, array_leaf, array_page, page_count
from pagestore.trees.blobs import cut_blob
from pagestore.trees.cache import Baseline
from pagestore.trees.drafts import LABEL_BYTES, ArrayDraft, BlobDraft, ChunksDraft, Draft, PageDraft
from pagestore.trees.forms import FormWriter
from pagestore.trees.tree import Leaf, build_tree, read_leaves

# Below this size a delta saves too little to pay for the second read.
_MIN_DELTA_BYTES = 512
_QUEUE_BYTES = 16 << 20
_WORTH_A_THREAD = 24 << 10  # for the average page; on smaller ones threads just take turns at the GIL


class DraftWriter:
    def __init__(self, transaction: Transaction, baseline: Baseline | None = None) -> None:
        self.forms = FormWriter(transaction, baseline or Baseline({}, 0))
        self._queue: list[tuple[PageId, Page, int, PageId | None, int]] = []
        self._queue_bytes = 0

    def write(self, draft: Draft, previous: PageId | None = None) -> PageId:
        """Store the draft. `previous` is the root that it replaces, and the head must reach it."""
        with suppress(MemoryError):  # Outside the handler, the failed attempt's memory is free again.
            return self._write_all(draft, previous)
        self._queue, self._queue_bytes = [], 0
        self.forms.start_again_without_cache()
        return self._write_all(draft, previous)

    def write_page(self, page: Page) -> PageId:
        """Store one page that replaces nothing."""
        new_id = checked_id(page)
        if self.forms.needs(new_id):
            self.forms.put(new_id, page)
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
        # The head reaches it, so it is linked to again without a look, unless `verify` has found damage.
        if draft.lasting and previous and draft.id == previous and not self.forms.transaction.damaged:
            if isinstance(draft, PageDraft):
                self.forms.baseline.keep(previous, draft.body)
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
        self.forms.trust(leaf.id for leaf in old if leaf.id not in carried)
        if isinstance(draft, ArrayDraft):
            leaves = ArrayWriter(self.forms, draft, old).write(parallel=draft.array.nbytes > PAGE_BYTES)
        elif isinstance(draft, BlobDraft):
            matcher = _Matcher(old)
            leaves = [
                Leaf(self._page(Page(body), draft.width, matcher.match(mark), index), len(body), mark)
                for index, (body, mark) in enumerate(cut_blob(draft.pieces(), draft.width))
            ]
        else:
            matcher = _Matcher(old)
            leaves = [
                Leaf(self._write(page, matcher.match(mark), index), size, mark)
                for index, (page, size, mark) in enumerate(draft.chunks)
            ]
        return build_tree(leaves, lambda node: self._page(node, 0, None, 0))

    def _children(self, draft: PageDraft, previous: PageId | None) -> tuple[PageId, ...]:
        if not draft.children:
            return ()
        old: dict[bytes, PageId] = {}
        if previous is not None:
            try:
                body, links, _ = self.forms.read_old([previous])[0]
                old = dict(zip(_labels(body, len(links)), links, strict=True))
            except DamageError:
                pass
        replaced = [old.get(label) for label in _labels(draft.body, len(draft.children))]
        self.forms.reader.source.prefetch([link for link in replaced if link and not self.forms.baseline.get(link)])
        return tuple(map(self._write, draft.children, replaced, range(len(replaced))))

    def _old_leaves(self, previous: PageId | None) -> list[Leaf]:
        if previous is None:
            return []
        try:
            return read_leaves(previous, self.forms.read_old)
        except (DamageError, FormatError):  # Two labels can collide, and then this may not be a tree at all.
            return []

    def _page(self, page: Page, width: int, previous: PageId | None, position: int) -> PageId:
        new_id = checked_id(page)
        large = len(page.body) >= _MIN_DELTA_BYTES
        if previous is not None and previous not in self.forms.old and (large or previous == new_id):
            self.forms.trust([previous])
        if not self.forms.needs(new_id):
            self.forms.baseline.keep(new_id, page.body)
        elif large:
            self._queue.append((new_id, page, width, previous, position))
            self._queue_bytes += len(page.body)
            if self._queue_bytes > _QUEUE_BYTES:
                self._drain()
        else:
            self.forms.put(new_id, page, width)
            self._supersede(previous, new_id, page)
        return new_id

    def _drain(self) -> None:
        if not self._queue:
            return
        forms, queue = self.forms, self._queue
        forms.reader.source.prefetch([old for *_, old, _ in queue if old and not forms.baseline.get(old)])
        if self._queue_bytes > _WORTH_A_THREAD * max(len(queue), 8):
            parallel_map(lambda job: forms.put_after(*job), queue)
        else:
            for job in queue:
                forms.put_after(*job)
        for new_id, page, _, previous, _ in queue:
            self._supersede(previous, new_id, page)
        self._queue, self._queue_bytes = [], 0

    def _supersede(self, previous: PageId | None, new_id: PageId, page: Page) -> None:
        if previous is not None:
            self.forms.baseline.take(previous)
        self.forms.baseline.keep(new_id, page.body)


class _Matcher:
    """Pairs new leaves with old ones: by mark, or else the one after the last pair."""

    def __init__(self, old: Sequence[Leaf]) -> None:
        self._old = old
        self._by_mark = {leaf.mark: index for index, leaf in reversed(list(enumerate(old)))}
        self._next = 0

    def match(self, mark: int) -> PageId | None:
        if not self._old:
            return None
        index = min(self._next, len(self._old) - 1)
        if self._old[index].mark != mark:
            index = self._by_mark.get(mark, index)
        self._next = index + 1
        return self._old[index].id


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
