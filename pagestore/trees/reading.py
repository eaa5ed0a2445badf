"""Reads paged sequences back, in windows, so that a remote store is asked for much at once in bounded memory."""

from collections.abc import Iterator, Sequence

from pagestore.errors import FormatError, LimitError
from pagestore.pages.page import Octets, Page, PageId
from pagestore.pages.reader import PageReader
from pagestore.pages.workers import CORES, parallel_map
from pagestore.support.limits import memory_limit
from pagestore.trees.tree import read_leaves

WORTH_THREADS = 256 << 10
"""Fewer bytes than this are read sooner than another thread would wake up."""

_WINDOW_BYTES = 256 << 20
_WINDOW_PAGES = 512
_ALWAYS_FITS = 64 << 20


def require_room(size: int) -> None:
    """Many values can name the same pages, so a small store can describe more than any machine holds."""
    if size > _ALWAYS_FITS and size > memory_limit():
        raise LimitError(f"a stored value takes {size:,} bytes, more than this job's memory; load a part with path=")


def read_pages(reader: PageReader, page_ids: Sequence[PageId], *, large: bool = False) -> Iterator[Page]:
    for at in range(0, len(page_ids), _WINDOW_PAGES):
        yield from reader.read_many(page_ids[at : at + _WINDOW_PAGES], large=large)


def fill_arrays(reader: PageReader, arrays: Sequence[tuple[PageId, Octets]]) -> None:
    """Decode each root's pages straight into its array."""
    reader.source.prefetch([root for root, _ in arrays])
    windows: list[list[tuple[PageId, Octets]]] = [[]]
    window_bytes = 0
    for root, array in arrays:
        leaves = read_leaves(root, reader.read_many)
        if sum(leaf.size for leaf in leaves) != len(array):
            raise FormatError(f"the pages under {root.hex()} do not add up to their array")
        at = 0
        for leaf in leaves:
            if window_bytes >= _WINDOW_BYTES:
                windows.append([])
                window_bytes = 0
            windows[-1].append((leaf.id, array[at : at + leaf.size]))
            window_bytes += leaf.size
            at += leaf.size
    for window in windows:
        reader.source.prefetch([page_id for page_id, _ in window])
        threads = CORES if sum(len(part) for _, part in window) > WORTH_THREADS else 1
        parallel_map(lambda job: reader.read(*job), window, threads)
    reader.forget()  # A checkpoint's handle keeps its reader.
