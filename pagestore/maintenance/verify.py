"""Checks every page that the heads reach, and says what each bad one affects."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import NamedTuple

from pagestore.errors import BackendError, DamageError, FormatError, MissingPageError, ReplayError
from pagestore.history import decisions, journal
from pagestore.history.segments import Chain, Position, read_segments
from pagestore.history.timeline import Timeline
from pagestore.history.view import TAG
from pagestore.maintenance.repair import mend
from pagestore.maintenance.survey import DamageSurvey, LogItem, Surveyor
from pagestore.pages.backend import Backend, FormSource, Head, Progress
from pagestore.pages.page import PageId
from pagestore.pages.reader import PageReader


class Affected(NamedTuple):
    """A checkpoint that cannot be loaded whole.

    Attributes:
        run: The name of its run or its tag.
        step: Its step.
        id: Its id, in hex.
        is_tag: Whether `run` names a tag.
    """

    run: str
    step: int
    id: str
    is_tag: bool = False


@dataclass(frozen=True)
class Fault:
    """One bad page, and all that it affects.

    Attributes:
        page_id: The page's id, in hex.
        kind: "missing" or "corrupt".
        cause: What is wrong with it, in words.
        checkpoints: The checkpoints of all runs and tags that need it.
        parts: What else needs it, in words, such as a run's journal.
    """

    page_id: str
    kind: str
    cause: str
    checkpoints: list[Affected]
    parts: list[str]


@dataclass(frozen=True)
class VerifyReport:
    """What `Store.verify` found.

    Attributes:
        pages: How many pages were checked.
        stored_bytes: Their stored size.
        faults: The bad pages. After a repair, those that remain.
        problems: Faults that are in no one page, in words, such as an unreadable head or a broken chain of events.
        quick: Whether pages were only looked for, and not hashed.
        repaired: The ids, in hex, of the pages that were stored again from `repair_from`.
    """

    pages: int
    stored_bytes: int
    faults: list[Fault]
    problems: list[str]
    quick: bool = False
    repaired: list[str] = field(default_factory=list)

    @property
    def ok(self) -> bool:
        """Whether there are neither faults nor problems."""
        return not (self.faults or self.problems)


def verify(
    backend: Backend,
    *,
    only: str | None,
    quick: bool,
    record: bool,
    progress: Progress,
    repair_from: FormSource | None = None,
) -> VerifyReport:
    return check(Surveyor(backend, progress, quick=quick), only, quick=quick, record=record, repair_from=repair_from)


def check(
    surveyor: Surveyor, only: str | None, *, quick: bool, record: bool, repair_from: FormSource | None = None
) -> VerifyReport:
    """Verify every run and tag, or `only` one head. With `record`, note the bad pages in the store for its writers."""
    if broken := surveyor.backend.check_structure():
        return VerifyReport(0, 0, [], broken, quick)
    groups = surveyor.groups(only)
    faults: dict[str, Fault] = {}
    problems = list(map(str, surveyor.damaged_heads))
    repaired: set[PageId] = set()
    followed: set[tuple[PageId, Position | None]] = set()
    for group in groups:
        survey = surveyor.survey(group)
        if repair_from is not None:
            survey = mend(surveyor, survey, repair_from, repaired)
        # Garbage that has vanished harms no checkpoint, but a later save of the same content must not rely on it.
        if record and (unusable := {*survey.causes, *survey.source.vanished()}):
            with suppress(BackendError):  # Read-only credentials can still verify.
                surveyor.backend.record_damage(survey.heads[0], unusable)
        timelines = []
        for head in survey.heads:
            try:
                timeline = Timeline.from_bytes(head.value)
                timelines.append((head, timeline))
                for kind, chain in ((journal.KIND, timeline.journal), (decisions.KIND, timeline.decisions)):
                    check_chain(None if quick else survey.reader, kind, chain, followed)
            except (ReplayError, FormatError) as error:
                problems.append(f"{label(head)}: {error}")
        for fault in _faults(survey, timelines) if survey.bad else ():
            if (merged := faults.setdefault(fault.page_id, fault)) is not fault:
                merged.checkpoints.extend(fault.checkpoints)
                merged.parts.extend(fault.parts)
    sizes, mended = surveyor.sizes, sorted(page_id.hex() for page_id in repaired)
    return VerifyReport(len(sizes), sum(sizes.values()), list(faults.values()), problems, quick, mended)


def label(head: Head) -> str:
    kind, _, name = head.name.partition("/")
    return f"{kind} {name!r}"


def _faults(survey: DamageSurvey, timelines: Sequence[tuple[Head, Timeline]]) -> Iterator[Fault]:
    anyhow = survey.affected_by(survey.causes)
    hurt = [
        (head, timeline, [item for item in survey.items(timeline.checkpoints) if item.entry.id in anyhow])
        for head, timeline in timelines
        if not anyhow.isdisjoint(head.roots)
    ]
    for page_id in survey.causes:
        affected, checkpoints, parts = survey.affected_by([page_id]), [], []
        for head, timeline, items in hurt:
            name, is_tag = head.name.partition("/")[2], head.name.startswith(TAG)
            hit: list[LogItem] = [item for item in items if item.entry.id in affected]
            checkpoints += [Affected(name, e.step, e.id.hex(), is_tag) for e, listed in hit if listed]
            parts += [
                f"{entry.size} checkpoints of {label(head)} from step {entry.step} on, whose list cannot be read"
                for entry, listed in hit
                if not listed
            ]
            parts += [f"the {part} of {label(head)}" for part, roots in _parts(timeline) if affected & set(roots)]
        error = survey.bad[page_id]
        kind = "missing" if isinstance(error, MissingPageError) else "corrupt"
        yield Fault(page_id.hex(), kind, error.cause, checkpoints, parts)


def _parts(timeline: Timeline) -> list[tuple[str, list[PageId]]]:
    return [
        ("journal", timeline.journal.log.roots() + timeline.witnesses.roots() + timeline.roots_for_resuming()),
        ("decisions", timeline.decisions.log.roots() + [tier.root for tier in timeline.key_index.tiers]),
        ("outbox", timeline.effects.log.roots()),
        ("archives", [timeline.context, *timeline.contexts.roots()]),
        ("parameters", [timeline.params]),
    ]


def check_chain(
    reader: PageReader | None, kind: str, chain: Chain, followed: set[tuple[PageId, Position | None]]
) -> None:
    """Raise `ReplayError` unless each segment follows the one before. With no `reader`, check only the chain's end.

    `followed` collects the segments that have been checked, since forks share their first ones.
    """
    if (newest := chain.log.newest) and (newest.start + newest.size, newest.id) != chain.end:
        raise ReplayError(f"its {kind}s do not end where its head says")
    if reader is None:
        return
    with suppress(DamageError):  # Already reported as a fault, or released since.
        entries = list(chain.log.entries(reader))
        before = [None if chain.start else Position(), *(Position(e.start + e.size, e.id) for e in entries)]
        steps = list(zip([entry.id for entry in entries], before, strict=False))
        known = next((index for index, step in enumerate(steps) if step not in followed), len(steps))
        for _, step in zip(read_segments(reader, entries[known:], kind, before[known]), steps[known:], strict=True):
            followed.add(step)
