"""The walks over links and delta bases, which serve gc, verify, copy and size reports. They read headers only."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence

from pagestore.errors import CorruptPageError, DamageError, MissingPageError
from pagestore.pages.backend import FormSource, reraise
from pagestore.pages.form import Header
from pagestore.pages.page import PageId

ON_A_CYCLE = "its delta bases lead back to it, so its bytes are lost"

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


def bases_first(page_ids: Iterable[PageId], bases_of: Callable[[PageId], Sequence[PageId]]) -> Iterator[PageId]:
    """These pages and all their bases, once each, and each after its bases. Raises `CorruptPageError` at a cycle."""
    finished: dict[PageId, bool] = {}
    for start in page_ids:
        waiting = [(start, False)]
        while waiting:
            page_id, after_its_bases = waiting.pop()
            if after_its_bases:
                finished[page_id] = True
                yield page_id
            elif page_id not in finished:
                finished[page_id] = False
                waiting.append((page_id, True))
                waiting += [(base, False) for base in bases_of(page_id)]
            elif not finished[page_id]:
                raise CorruptPageError(page_id, ON_A_CYCLE)


def on_cycles(bases: Mapping[PageId, Sequence[PageId]]) -> set[PageId]:
    """The pages among these whose bases lead back to them, and any that lie between two such cycles."""
    deltas = inverted(bases.items())
    return _without_ends(_without_ends(set(bases), bases, deltas), deltas, bases)


def inverted(edges: Iterable[tuple[PageId, Sequence[PageId]]]) -> dict[PageId, list[PageId]]:
    inverse = defaultdict(list)
    for start, ends in edges:
        for end in ends:
            inverse[end].append(start)
    return dict(inverse)


def _without_ends(
    pages: set[PageId], edges: Mapping[PageId, Sequence[PageId]], inverse: Mapping[PageId, Sequence[PageId]]
) -> set[PageId]:
    """Take away each page that has no edge to one that is left, until there is none."""
    waiting = list(pages)
    while waiting:
        if (page_id := waiting.pop()) in pages and pages.isdisjoint(edges.get(page_id, ())):
            pages.remove(page_id)
            waiting += inverse.get(page_id, ())
    return pages
