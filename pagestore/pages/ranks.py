"""The rank rule, which keeps delta chains short and free of cycles, and the one place that enforces it.

The rule has two parts. A delta ranks at least its codec's step above each of its bases, and at most `MAX_RANK`. A form
gives way only to one of no higher rank, so that the deltas on it still obey the first part.

Whoever encodes a delta can only guess its rank, because a page may be stored in another form than the one that the
encoder saw. So every backend passes each form through `refit` at the moment of storing it.
"""

from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from typing import TypeAlias

from pagestore.errors import CorruptPageError, DamageError
from pagestore.pages.backend import FormSource, RetryError
from pagestore.pages.chains import whole_form
from pagestore.pages.form import MAX_RANK, Header, least_rank, with_rank
from pagestore.pages.graph import bases_first
from pagestore.pages.page import PageId
from pagestore.pages.reader import PageReader

HeaderOf: TypeAlias = Callable[[PageId], Header | None]


def refit(
    deltas: Mapping[PageId, Header], source: FormSource, ceilings: Mapping[PageId, int] | None = None
) -> Iterator[tuple[PageId, bytes]]:
    """For each of these new deltas that would break the rule, the form to store instead.

    `source` shows the new forms in front of those that are stored now. `ceilings` has the rank that a form must not
    pass, if it replaces another. A delta gets a higher rank where it may, and is made whole otherwise. Raises
    `RetryError` if a base is not there.
    """
    ranks: dict[PageId, int] = {}
    reader = PageReader(source)
    try:
        with source.view() as view:
            for page_id in bases_first(deltas, lambda page_id: deltas[page_id].bases if page_id in deltas else ()):
                header = deltas.get(page_id) or reader.header_in(view, page_id)
                ranks[page_id] = header.rank
                if page_id not in deltas:
                    continue
                rank = max(header.rank, least_rank(header.codec, [ranks[base] for base in header.bases]))
                if rank > (ceilings or {}).get(page_id, MAX_RANK):
                    ranks[page_id] = 0
                    yield page_id, whole_form(page_id, reader.read_in(view, page_id), header.width)
                elif rank > header.rank:
                    ranks[page_id] = rank
                    yield page_id, with_rank(page_id, view.form(page_id) or b"", rank)
    except DamageError as error:
        raise RetryError(f"the delta base {error.page_id} was collected during this commit; commit again") from None


def breaks_rule(header: Header, base_ranks: Iterable[int]) -> bool:
    """Whether a stored delta ranks too low. Only format 1 stores have such forms."""
    return header.rank < least_rank(header.codec, list(base_ranks))


def is_sound(page_id: PageId, header_of: HeaderOf, damaged: Collection[PageId] = ()) -> bool:
    """Whether the page's form and all those under it are there, are undamaged and obey the rule."""
    ranks: dict[PageId, int] = {}
    waiting = [(page_id, MAX_RANK)]
    while waiting:
        current, ceiling = waiting.pop()
        if current not in ranks:
            try:
                header = None if current in damaged else header_of(current)
            except CorruptPageError:
                return False
            if header is None:
                return False
            ranks[current] = header.rank
            if bases := header.bases:
                below = header.rank - least_rank(header.codec, [0] * len(bases))
                waiting += [(base, below) for base in bases]
        if ranks[current] > ceiling:
            return False
    return True
