"""Stores one large array as pages of a fixed size, on all cores.

Each page is compared with the copy kept from the last save, which is faster than hashing it, and the copy is
then brought up to date. Ids and forms come from that copy, so a page is sound even if another thread is
writing to the array.
"""

from collections import Counter, defaultdict

import numpy as np

from pagestore.pages import chains
from pagestore.pages.chains import Base
from pagestore.pages.codecs.patch import changed_words, words
from pagestore.pages.page import Octets, Page, PageId, Positions, octets, page_id
from pagestore.pages.workers import CORES, parallel_map
from pagestore.trees.blobs import MIXER, sliding_words
from pagestore.trees.dense import DensePage
from pagestore.trees.drafts import Array, ArrayDraft
from pagestore.trees.sink import PageSink
from pagestore.trees.tree import Leaf

PAGE_BYTES = 1 << 20

_SAMPLE_BYTES = 4096
_SAMPLE_WORDS, _FEW_MARKS = 1 << 14, 32
_READS_BEFORE_GIVING_UP = 8
_NEGLIGIBLE_SHARE = 32
_SHARE_WORTH_PATCHING = 3  # Where more of the numbers change, a patch does not beat a prediction.
_MOST_PAGES_TO_MOVE = 128


def array_leaf(body: Octets, leaf_id: PageId) -> Leaf:
    return Leaf(leaf_id, len(body), int.from_bytes(body[:8].data, "little"))


def page_count(draft: ArrayDraft) -> int:
    return -(-draft.array.nbytes // PAGE_BYTES)


def array_page(draft: ArrayDraft, index: int) -> Octets:
    return draft.read(index * PAGE_BYTES, (index + 1) * PAGE_BYTES)


class ArrayWriter:
    """Writes one array's pages against `old`, the leaves of the array that it replaces."""

    def __init__(self, sink: PageSink, draft: ArrayDraft, old: list[Leaf]) -> None:
        self._sink = sink
        self._draft = draft
        self._old = old
        self._width = draft.width
        self._count = page_count(draft)
        self._useless_reads = 0
        repeats = Counter(leaf.mark for leaf in old)
        self._old_starts = {leaf.mark: index for index, leaf in enumerate(old) if repeats[leaf.mark] == 1}
        self._moved = bool(old) and self._has_moved()
        # One allocation gets huge pages from the kernel, which makes filling it several times faster.
        cold = not (self._moved or sink.baseline.is_small) and not any(leaf.id in sink.baseline.before for leaf in old)
        room = max(sink.baseline.room, 0) // PAGE_BYTES * PAGE_BYTES
        fresh = np.empty(min(draft.array.nbytes, room) if cold else 0, np.uint8)
        self._slots: dict[int, list[Octets]] = defaultdict(list)  # by size
        for at in reversed(range(0, len(fresh), PAGE_BYTES)):
            slot = fresh[at : at + PAGE_BYTES]
            self._slots[len(slot)].append(slot)

    def write(self, *, parallel: bool) -> list[Leaf]:
        # One thread more than cores, because one is usually waiting for the disk.
        write = self._write_small_page if self._sink.baseline.is_small else self._write_page
        leaves = parallel_map(write, range(self._count), CORES + 1 if parallel else 1)
        for leaf in self._old:
            self._sink.baseline.take(leaf.id)
        self._free_sparse_blocks(leaves)
        return leaves

    def _free_sparse_blocks(self, leaves: list[Leaf]) -> None:
        """Copy cached pages out of allocations that are largely unused, so that those can be freed.

        A cached page keeps alive the whole allocation that it is a slice of, and of equal pages only one is cached.
        """
        kept = self._sink.baseline.after
        blocks: dict[tuple[int, int], set[PageId]] = defaultdict(set)
        for leaf in leaves:
            body = kept.get(leaf.id)
            if isinstance(body, memoryview) and (block := getattr(body.obj, "base", None)) is not None:
                blocks[id(block), len(block)].add(leaf.id)
        for (_, size), page_ids in blocks.items():
            unused = size - len(page_ids) * PAGE_BYTES
            if unused * _NEGLIGIBLE_SHARE > size and len(page_ids) <= _MOST_PAGES_TO_MOVE:
                kept.update((key, octets(kept[key]).copy().data) for key in page_ids)

    def _write_page(self, index: int) -> Leaf:
        sink = self._sink
        live = array_page(self._draft, index)
        previous = self._old[index].id if index < len(self._old) else None
        kept, limit = None, 0
        if previous is not None and (header := sink.old.get(previous)):
            limit = chains.most_changes(header)
            # Pages that have moved are still needed as their neighbours' bases.
            kept = sink.baseline.before.get(previous) if self._moved else sink.baseline.take(previous)
        copy = None if kept is None or len(kept) != len(live) else octets(kept)
        positions = None if copy is None else changed_words(copy, live, self._width, limit)
        if previous and kept and copy is not None and positions is not None and not len(positions):
            sink.baseline.keep(previous, kept)
            return array_leaf(copy, previous)
        compared = copy is not None
        if copy is None or self._moved or not copy.flags.writeable:
            copy, positions = self._private_copy(live), None
            compared = False
        elif positions is None:
            copy[:] = live
        else:
            words(copy, self._width)[positions] = words(live, self._width)[positions]
        new_id = page_id(copy.data)
        if sink.needs(new_id):
            page = Page(copy.data)
            hopeless = compared and positions is None
            delta = None if hopeless else self._delta(new_id, page, index, previous, positions)
            sink.put(new_id, page, self._width, delta)
        leaf = array_leaf(copy, new_id)
        if not sink.baseline.keep(new_id, copy.data) and not compared:
            self._slots[len(copy)].append(copy)  # The rest of the allocation then stays untouched, and costs nothing.
        return leaf

    def _write_small_page(self, index: int) -> Leaf:
        """Write a page under `compression="small"`.

        Earlier versions predict the next, so each version has its own copy, which is never overwritten.
        """
        sink, width = self._sink, self._width
        previous = self._old[index].id if index < len(self._old) else None
        dense = DensePage(sink, previous)
        live, kept = array_page(self._draft, index), dense.cached()
        if previous and kept and len(kept) == len(live) and changed_words(octets(kept), live, width, 0) is not None:
            new_id, copy = previous, octets(kept)
        else:
            copy = live.copy()
            new_id = page_id(copy.data)
        if sink.needs(new_id):
            page, positions = Page(copy.data), None
            if not self._moved and (base := dense.previous()):
                most = min(chains.most_changes(base.header), len(copy) // width // _SHARE_WORTH_PATCHING)
                positions = changed_words(octets(base.body), copy, width, most)
            worth_a_delta = self._moved or positions is not None
            delta = self._delta(new_id, page, index, previous, positions) if worth_a_delta else None
            dense.put(new_id, page, width, self._draft.strides, delta)
        if not self._moved:  # Pages that have moved are still needed as their neighbours' bases.
            dense.release()
        dense.keep(new_id, copy.data)
        return array_leaf(copy, new_id)

    def _private_copy(self, live: Octets) -> Octets:
        try:
            copy = self._slots[len(live)].pop()
        except IndexError:
            return live.copy()
        copy[:] = live
        return copy

    def _delta(
        self, new_id: PageId, page: Page, index: int, previous: PageId | None, positions: Positions | None
    ) -> bytes | None:
        """A delta for the page, or None if none pays. `positions` are its changed words, if they are known."""
        sink = self._sink
        base_id, age = sink.base_after(previous, index)
        if base_id is not None and base_id == previous and positions is not None:
            return chains.patch_form(new_id, page, self._width, Base(base_id, sink.old[base_id], b""), age, positions)
        if self._moved and (sources := self._sources(octets(page.body), index)) not in ([], [index]):
            return self._moved_delta(new_id, page, sources)
        # Where everything changes, reading bases back is wasted; a few are still tried in case that ends.
        if self._useless_reads >= _READS_BEFORE_GIVING_UP and index % _READS_BEFORE_GIVING_UP and positions is None:
            return None
        base = sink.base(base_id, cached=self._moved)
        if base is None:
            return None
        delta = chains.patch_form(new_id, page, self._width, base, age)
        if (
            delta is None
            and self._moved
            and (chains.may_have_moved(page, self._width, base) if self._count == 1 else sources)
        ):
            delta = chains.dictionary_form(new_id, page, self._width, [base], age)
        self._useless_reads = 0 if delta else self._useless_reads + 1
        return delta

    def _moved_delta(self, new_id: PageId, page: Page, sources: list[int]) -> bytes | None:
        sink = self._sink
        wanted: list[PageId | None] = [self._old[source].id for source in sources]
        age = 0
        if len(wanted) == 1:
            wanted[0], age = sink.base_after(wanted[0], sources[0])
        bases = [base for base in map(sink.base, wanted) if base]
        return chains.dictionary_form(new_id, page, self._width, bases, age) if bases else None

    def _has_moved(self) -> bool:
        """Whether rows may have been inserted, deleted or rolled since the last save."""
        if len(self._old) != self._count or sum(leaf.size for leaf in self._old) != self._draft.array.nbytes:
            return True
        for index in {self._count // 2, max(self._count - 2, 0)}:
            live = array_page(self._draft, index)
            kept = self._sink.baseline.get(self._old[index].id)
            if array_leaf(live, b"").mark == self._old[index].mark or (kept is not None and _alike(live, octets(kept))):
                continue
            starts = self._old_starts
            if self._count == 1 and (base := self._sink.base(self._old[0].id)):
                starts = {array_leaf(octets(base.body)[len(base.body) // 16 * 8 :], b"").mark: 0}
            found = self._find(live, starts)
            if found and (self._count > 1 or found[1] != len(live) // 16 * 8):
                return True
        return False

    def _sources(self, body: Octets, index: int) -> list[int]:
        """The old pages that this one's content came from."""
        if index < len(self._old) and array_leaf(body, b"").mark == self._old[index].mark:
            return [index]
        found = self._find(body, self._old_starts)
        if found is None:  # A short last page can lie wholly inside the old one.
            return [len(self._old) - 1] if index == self._count - 1 else []
        source, offset = found
        if source == 0 or offset * _NEGLIGIBLE_SHARE < len(body):
            return [source]
        return [source - 1] if (len(body) - offset) * _NEGLIGIBLE_SHARE < len(body) else [source - 1, source]

    def _find(self, body: Octets, starts: dict[int, int]) -> tuple[int, int] | None:
        """An old page whose first bytes appear just once in `body`, and where."""
        candidates = sliding_words(body, self._width)
        marks = np.fromiter(starts, np.uint64)
        if len(marks) == 1:
            places = (candidates == marks[0]).nonzero()[0]
        else:
            table = np.zeros(1 << 16, bool)
            table[_bucket(marks)] = True
            # Among cells of few distinct values most marks recur, which a sample shows before all are looked up.
            sample = candidates[:_SAMPLE_WORDS]
            recurring = (
                [mark for mark in marks if np.count_nonzero(sample == mark) > 1] if len(marks) <= _FEW_MARKS else []
            )
            if len(recurring) == len(marks):
                return None
            table[_bucket(np.array(recurring, np.uint64))] = False
            places = table[_bucket(candidates)].nonzero()[0]
        seen, firsts, counts = np.unique(candidates[places], return_index=True, return_counts=True)
        for mark, first in zip(seen[counts == 1].tolist(), firsts[counts == 1].tolist(), strict=True):
            if mark in starts:
                return starts[mark], int(places[first]) * self._width
        return None


def _bucket(words: Array) -> Array:
    buckets: Array = (words * MIXER >> np.uint64(48)).view(np.intp)
    return buckets


def _alike(live: Octets, kept: Octets) -> bool:
    return changed_words(kept[:_SAMPLE_BYTES], live[:_SAMPLE_BYTES], 8, _SAMPLE_BYTES) is not None
