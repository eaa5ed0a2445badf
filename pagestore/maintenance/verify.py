"""Checks every page that the heads reach, and says what each bad one affects."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import islice
from typing import NamedTuple

from pagestore.errors import BackendError, DamageError, FormatError, MissingPageError, ReplayError
from pagestore.history import decisions, journal
from pagestore.history.segments import read_segments
from pagestore.history.timeline import Timeline
from pagestore.history.view import OUTBOX, RUN
from pagestore.pages.backend import Backend, FormSource, Head, Progress
from pagestore.pages.form import Header
from pagestore.pages.graph import Walk
from pagestore.pages.page import PageId
from pagestore.pages.reader import PageReader
from pagestore.pages.workers import parallel_map

_BATCH_PAGES = 128
_WORTH_A_THREAD = 16 << 10


class Affected(NamedTuple):
    """A checkpoint that cannot be loaded whole."""

    run: str  # or a tag's name
    step: int
    id: str
    is_tag: bool = False


@dataclass(frozen=True)
class Fault:
    page_id: str
    kind: str  # "missing" or "corrupt"
    cause: str
    checkpoints: list[Affected]
    parts: list[str]  # what else it affects, such as a run's journal


@dataclass(frozen=True)
class VerifyReport:
    pages: int
    stored_bytes: int
    faults: list[Fault]
    problems: list[str]  # faults that are not in one page: a broken chain, an unreadable head
    quick: bool = False

    @property
    def ok(self) -> bool:
        return not (self.faults or self.problems)


def verify(backend: Backend, *, only: str | None, quick: bool, record: bool, progress: Progress) -> VerifyReport:
    try:
        heads = [backend.head(only)] if only else [h for h in backend.heads() if not h.name.startswith(OUTBOX)]
    except FormatError as error:
        return VerifyReport(0, 0, [], [str(error)], quick)
    checker = _Checker(quick, progress)
    faults: dict[str, Fault] = {}
    problems: list[str] = []
    for group in [heads] if backend.shares_pages() else [[head] for head in heads]:
        source = backend.source(group[0] if len(group) == 1 else None, cached=False)
        bad = checker.bad_pages(source, group)
        # A page may have been released and collected during the check. Only one that is reached afterwards is a fault.
        confirmed: set[PageId] = set()
        while bad.keys() - confirmed:
            confirmed |= bad.keys()
            before, group = group, [backend.head(head.name) for head in group]
            if [head.revision for head in group] == [head.revision for head in before]:
                break
            source = backend.source(group[0] if len(group) == 1 else None, cached=False)
            bad = checker.bad_pages(source, group)
        found = list(_faults(source, group, bad)) if bad else []
        if record and found:
            with suppress(BackendError):  # Read-only credentials can still verify.
                backend.record_damage(group[0], [bytes.fromhex(fault.page_id) for fault in found])
        for fault in found:
            if (merged := faults.setdefault(fault.page_id, fault)) is not fault:
                merged.checkpoints.extend(fault.checkpoints)
                merged.parts.extend(fault.parts)
        problems += _broken_chains(source, group, quick)
    return VerifyReport(len(checker.seen), checker.stored_bytes, list(faults.values()), problems, quick)


class _Checker:
    def __init__(self, quick: bool, progress: Progress) -> None:
        self.seen: set[PageId] = set()
        self.stored_bytes = 0
        self._quick = quick
        self._progress = progress

    def bad_pages(self, source: FormSource, heads: Sequence[Head]) -> dict[PageId, DamageError]:
        bad: dict[PageId, DamageError] = {}
        reader = PageReader(source)

        def check(page_id: PageId) -> None:
            try:
                reader.read(page_id)
            except DamageError as error:
                bad[page_id] = error

        walk = Walk(source, lambda error: bad.__setitem__(bytes.fromhex(error.page_id), error))
        pages = walk.visit(root for head in heads for root in head.roots)
        while batch := list(islice(pages, _BATCH_PAGES)):
            self.stored_bytes += sum(header.stored_bytes for page_id, header in batch if page_id not in self.seen)
            self.seen.update(page_id for page_id, _ in batch)
            if not self._quick:
                source.prefetch([page_id for page_id, _ in batch])
                parallel_map(check, [page_id for page_id, header in batch if header.body_bytes >= _WORTH_A_THREAD])
                parallel_map(check, [page_id for page_id, header in batch if header.body_bytes < _WORTH_A_THREAD], 1)
            self._progress("verifying", len(self.seen), None)
        return bad


def _faults(source: FormSource, heads: Sequence[Head], bad: dict[PageId, DamageError]) -> Iterator[Fault]:
    """One fault for each bad page whose bases are sound. A bad delta on a bad base counts as that base's."""
    walk = Walk(source, lambda error: None)
    headers: dict[PageId, Header] = dict(walk.visit(root for head in heads for root in head.roots))
    parents, deltas = defaultdict(list), defaultdict(list)
    for page_id, header in headers.items():
        for link in header.links if page_id in walk.linked else ():
            parents[link].append(page_id)
        for base in header.bases:
            deltas[base].append(page_id)
    reader = PageReader(source)
    timelines = [(head.name, Timeline.from_bytes(head.value)) for head in heads]
    entries = {name: list(timeline.checkpoints.entries(reader, skip_damaged=True)) for name, timeline in timelines}
    for page_id, error in bad.items():
        if page_id in headers and not bad.keys().isdisjoint(headers[page_id].bases):
            continue
        # With its header intact, a base may be wrong only in bytes that a delta overwrites.
        lost = {found for found in _closure([page_id], deltas) if found in bad or page_id not in headers}
        affected = _closure(lost, parents)
        checkpoints, parts = [], []
        for name, timeline in timelines:
            kind, _, short = name.partition("/")
            hit = [entry for entry in entries[name] if entry.id in affected]
            checkpoints += [Affected(short, entry.step, entry.id.hex(), not name.startswith(RUN)) for entry in hit]
            parts += [f"the {part} of {kind} {short!r}" for part, roots in _parts(timeline) if affected & set(roots)]
            if not hit and affected & set(timeline.checkpoints.roots()):
                parts.append(f"the list of checkpoints of {kind} {short!r}")
        missing = isinstance(error, MissingPageError)
        yield Fault(page_id.hex(), "missing" if missing else "corrupt", error.cause, checkpoints, parts)


def _parts(timeline: Timeline) -> list[tuple[str, list[PageId]]]:
    return [
        ("journal", timeline.journal.log.roots() + timeline.witnesses.roots()),
        ("decisions", timeline.decisions.log.roots() + [tier.root for tier in timeline.key_index.tiers]),
        ("outbox", timeline.effects.log.roots()),
        ("archives", [timeline.context, *timeline.contexts.roots()]),
        ("parameters", [timeline.params]),
    ]


def _closure(start: Iterable[PageId], edges: dict[PageId, list[PageId]]) -> set[PageId]:
    found = set(start)
    waiting = list(found)
    while waiting:
        fresh = set(edges.get(waiting.pop(), ())) - found
        found |= fresh
        waiting += fresh
    return found


def _broken_chains(source: FormSource, heads: Sequence[Head], quick: bool) -> Iterator[str]:
    reader = PageReader(source)
    checked = set()
    for head in heads:
        try:
            timeline = Timeline.from_bytes(head.value)
            for kind, chain in ((journal.KIND, timeline.journal), (decisions.KIND, timeline.decisions)):
                roots = tuple(chain.log.roots())
                if (newest := chain.log.newest) and (newest.start + newest.size, newest.id) != chain.end:
                    raise ReplayError(f"its {kind}s do not end where its head says")
                if not quick and roots not in checked:
                    checked.add(roots)
                    with suppress(DamageError):  # Already reported as a fault.
                        for _ in read_segments(reader, chain.log.entries(reader), kind):
                            pass
        except (ReplayError, FormatError) as error:
            yield f"{head.name.replace('/', ' ', 1)}: {error}"
