"""Re-encodes deltas for compaction: those whose bases are no longer anyone's content, and those of too low a rank."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Set
from contextlib import suppress
from itertools import takewhile

from pagestore.errors import DamageError
from pagestore.pages.backend import FormSource
from pagestore.pages.bulk import BulkReader
from pagestore.pages.chains import Base, delta_form, whole_form
from pagestore.pages.codecs import PREDICTED
from pagestore.pages.form import Header, parse_header
from pagestore.pages.overlay import OverlaidSource
from pagestore.pages.page import PageId
from pagestore.pages.ranks import breaks_rule, refit
from pagestore.pages.reader import PageReader
from pagestore.pages.smallest import encode_again, versions

_CANDIDATE_BASES = 64
_MENDED_BYTES_PER_BATCH = 64 << 20

Replacements = dict[PageId, bytes]


def lighter_forms(source: FormSource, deltas: Mapping[PageId, Header], linked: Set[PageId]) -> Iterator[Replacements]:
    """Yield batches of replacement forms, each of which frees more than it adds once all of it is stored.

    `deltas` has the header of every kept delta, and `linked` the pages that are content. A replacement's base is
    content of a lower rank under the old forms too, so any mixture of old and new forms is free of cycles.
    """
    reader = BulkReader(source)
    for family in _families(deltas):
        headers = {page_id: deltas.get(page_id) or reader.header(page_id) for page_id in family}
        dead = {page_id for page_id in family if page_id not in linked}
        if not dead or misranked({page_id: headers[page_id] for page_id in family if page_id in deltas}):
            continue
        allowance = sum(headers[page_id].stored_bytes for page_id in dead)
        replacements: Replacements = {}
        done: list[tuple[PageId, Header]] = []
        for page_id in sorted(set(family) - dead, key=lambda page_id: (headers[page_id].age, headers[page_id].rank)):
            header = old = headers[page_id]
            if not dead.isdisjoint(old.bases):
                lower = [
                    (other, now._replace(rank=headers[other].rank))
                    for other, now in done[-_CANDIDATE_BASES:]
                    if headers[other].rank < old.rank
                ]
                if old.codec == PREDICTED:
                    form = _predict_again(reader, page_id, dict(lower))
                else:
                    form = _reencode(reader, page_id, old, lower[-1] if lower else None)
                replacements[page_id] = form
                header = parse_header(page_id, form)
                allowance += old.stored_bytes - len(form)
                if allowance <= 0:
                    break
            done.append((page_id, header))
        if allowance > 0:
            yield _proven(source, replacements, headers)


def misranked(deltas: Mapping[PageId, Header]) -> list[PageId]:
    """The deltas that break the rank rule. A base that is not among `deltas` is whole."""
    return [
        page_id
        for page_id, header in deltas.items()
        if breaks_rule(header, (deltas[base].rank if base in deltas else 0 for base in header.bases))
    ]


def mended_forms(source: FormSource, deltas: Mapping[PageId, Header]) -> Iterator[Replacements]:
    """Yield batches of replacements for the misranked deltas, apart from those whose bytes are lost.

    No rank may rise, so each moves down its chain to the first base that does rank below it.
    """
    reader = BulkReader(source)
    replacements: Replacements = {}
    size = 0
    for page_id in reversed(misranked(deltas)):  # A walk meets the newest first, and they read faster in order.
        with suppress(DamageError):
            reader.read(page_id)  # So the chain is known to end.
            old = deltas[page_id]
            base = old.bases[0]
            while base in deltas and deltas[base].rank >= old.rank:
                base = deltas[base].bases[0]
            replacements[page_id] = _reencode(reader, page_id, old, (base, deltas.get(base) or reader.header(base)))
            size += len(replacements[page_id])
        if size > _MENDED_BYTES_PER_BATCH:
            yield _proven(source, replacements, deltas)
            replacements, size = {}, 0
    if replacements:
        yield _proven(source, replacements, deltas)


def _reencode(reader: PageReader, page_id: PageId, old: Header, base: tuple[PageId, Header] | None) -> bytes:
    page = reader.read(page_id)
    delta = base and delta_form(page_id, page, old.width, Base(*base, reader.read(base[0]).body), old.age)
    return delta or whole_form(page_id, page, old.width)


def _predict_again(reader: BulkReader, page_id: PageId, lower: dict[PageId, Header]) -> bytes:
    """Predict the page from the last of `lower` and its versions, which may now be several steps apart."""
    newest = next(reversed(lower), None)
    ids = takewhile(lower.__contains__, () if newest is None else versions(newest, lower[newest]))
    earlier = [Base(key, lower[key], reader.read(key).body) for key in ids]
    form, page = reader.checked_form(page_id)
    return encode_again(page_id, page, form, earlier)


def _proven(source: FormSource, forms: Replacements, old: Mapping[PageId, Header]) -> Replacements:
    """The forms, once they obey the rank rule and have been read back. Raises if one does not give its page."""
    together = OverlaidSource(forms, source)
    deltas = {page_id: header for page_id in forms if (header := parse_header(page_id, forms[page_id])).bases}
    forms |= dict(refit(deltas, together, {page_id: old[page_id].rank for page_id in forms}))
    reader = BulkReader(together)  # A new one, which remembers nothing that it got from the old forms.
    for page_id in forms:
        reader.read(page_id)
    return forms


def _families(deltas: Mapping[PageId, Header]) -> Iterator[list[PageId]]:
    """The sets of pages that delta bases connect."""
    neighbours: dict[PageId, list[PageId]] = defaultdict(list)
    for page_id, header in deltas.items():
        for base in header.bases:
            neighbours[page_id].append(base)
            neighbours[base].append(page_id)
    seen: set[PageId] = set()
    for start in neighbours:
        if start not in seen:
            seen.add(start)
            family = [start]
            for member in family:
                fresh = set(neighbours[member]) - seen
                seen |= fresh
                family += sorted(fresh)
            yield family
