"""Re-encodes deltas so that bases which are no longer anyone's content can be collected."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Set

from pagestore.pages.chains import Base, delta_form, whole_form
from pagestore.pages.form import Header, parse_header
from pagestore.pages.page import PageId
from pagestore.pages.reader import PageReader

_CANDIDATE_BASES = 64


def lighter_forms(
    reader: PageReader, deltas: Mapping[PageId, Header], linked: Set[PageId]
) -> Iterator[dict[PageId, bytes]]:
    """Yield batches of replacement forms, each of which frees more than it adds once all of it is stored.

    `deltas` has the header of every kept delta, and `linked` the pages that are content. A replacement never has
    a higher rank than the form it replaces, and its base is content of a lower rank under the old forms too. So
    any mixture of old and new forms is free of cycles.
    """
    for family in _families(deltas):
        headers = {page_id: deltas.get(page_id) or reader.header(page_id) for page_id in family}
        dead = {page_id for page_id in family if page_id not in linked}
        if not dead:
            continue
        allowance = sum(headers[page_id].stored_bytes for page_id in dead)
        replacements: dict[PageId, bytes] = {}
        done: list[tuple[PageId, Header]] = []
        for page_id in sorted(set(family) - dead, key=lambda page_id: (headers[page_id].age, headers[page_id].rank)):
            header = old = headers[page_id]
            if not dead.isdisjoint(old.bases):
                lower = [entry for entry in done[-_CANDIDATE_BASES:] if headers[entry[0]].rank < old.rank]
                form = replacements[page_id] = _reencode(reader, page_id, old, lower, headers)
                header = parse_header(page_id, form)
                allowance += old.stored_bytes - len(form)
                if allowance <= 0:
                    break
            done.append((page_id, header))
        if allowance > 0:
            yield replacements


def _reencode(
    reader: PageReader,
    page_id: PageId,
    old: Header,
    lower: list[tuple[PageId, Header]],
    old_headers: Mapping[PageId, Header],
) -> bytes:
    page = reader.read(page_id)
    if lower:
        base_id, base_header = lower[-1]
        base = Base(base_id, base_header._replace(rank=old_headers[base_id].rank), reader.read(base_id).body)
        if form := delta_form(page_id, page, old.width, base, old.age):
            return form
    return whole_form(page_id, page, old.width)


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
