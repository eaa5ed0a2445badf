"""The one walk over links and delta bases, which serves gc, verify, copy and size reports. It reads headers only."""

from collections.abc import Callable, Collection, Iterable, Iterator

from pagestore.errors import CorruptPageError, DamageError, MissingPageError
from pagestore.pages.backend import FormSource, reraise
from pagestore.pages.form import MAX_RANK, Header
from pagestore.pages.page import PageId

_HEADERS_PER_VIEW = 2048


class Walk:
    """Finds what roots reach. Each page is visited once, however many times `visit` is called."""

    def __init__(self, source: FormSource, on_fault: Callable[[DamageError], None] = reraise) -> None:
        self.source = source
        self.linked: set[PageId] = set()  # reached through links alone: these are someone's content
        self.kept: set[PageId] = set()  # those, and the bases that they need
        self.kept_bytes = 0
        self._on_fault = on_fault

    def visit(self, roots: Iterable[PageId]) -> Iterator[tuple[PageId, Header]]:
        """Yield each page that the roots add to `kept`. A base's own links are not followed: only its body is used."""
        linked, kept = self.linked, self.kept
        to_follow = list(roots)
        to_keep: list[PageId] = []
        while to_follow or to_keep:
            found = []
            with self.source.view() as view:
                for _ in range(_HEADERS_PER_VIEW):
                    follow = bool(to_follow)
                    if not (follow or to_keep):
                        break
                    page_id = (to_follow or to_keep).pop()
                    if page_id in (linked if follow else kept):
                        continue
                    if follow:
                        linked.add(page_id)
                    is_new = page_id not in kept
                    kept.add(page_id)
                    try:
                        header = view.header(page_id)
                        if header is None:
                            raise MissingPageError(page_id)
                    except DamageError as error:
                        self._on_fault(error)
                        continue
                    if follow:
                        to_follow += header.links
                    if is_new:
                        to_keep += header.bases
                        self.kept_bytes += header.stored_bytes
                        found.append((page_id, header))
            yield from found

    def add(self, roots: Iterable[PageId]) -> int:
        """Visit the roots, and return the stored bytes that they added."""
        before = self.kept_bytes
        for _ in self.visit(roots):
            pass
        return self.kept_bytes - before


def sound_rank(
    page_id: PageId,
    header_of: Callable[[PageId], Header | None],
    damaged: Collection[PageId],
    below: int = MAX_RANK + 1,
) -> int | None:
    """The rank of the page's form, if that and all of its bases are there, undamaged and in rank order."""
    ranks: dict[PageId, int] = {}
    waiting = [(page_id, below)]
    while waiting:
        current, ceiling = waiting.pop()
        if current not in ranks:
            try:
                header = None if current in damaged else header_of(current)
            except CorruptPageError:
                return None
            if header is None:
                return None
            ranks[current] = header.rank
            waiting += [(base, header.rank) for base in header.bases]
        if ranks[current] >= ceiling:
            return None
    return ranks[page_id]
