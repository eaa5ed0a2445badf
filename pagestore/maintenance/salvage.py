"""Drops from runs and tags what damage has taken, and what cannot stand without it, so that the rest is sound."""

from collections.abc import Callable
from dataclasses import dataclass, replace

from pagestore.errors import FormatError
from pagestore.history.tags import note_tags_changed
from pagestore.history.view import RUN, TAG
from pagestore.maintenance.repair import mend
from pagestore.maintenance.salvage_plan import SalvageLoss, SalvagePlan
from pagestore.maintenance.survey import Surveyor
from pagestore.maintenance.verify import VerifyReport, check
from pagestore.pages.backend import Backend, DamagedHeadError, Progress


@dataclass(frozen=True)
class SalvageReport:
    """What `Store.salvage` dropped, or would drop.

    Attributes:
        losses: One for each run or tag that is affected.
        bad_pages: How many pages are missing or corrupt.
        restored: Damaged heads that come back as they were, such as "run/NAME". An empty name stands for a local
            store's last commit, which damage had hidden.
        after: The report of the `verify` that ends a salvage, or None if nothing was changed.
    """

    losses: list[SalvageLoss]
    bad_pages: int
    restored: list[str]
    after: VerifyReport | None = None

    @property
    def dry_run(self) -> bool:
        """Whether this is only the plan: because of `dry_run=True`, or because `confirm` declined it."""
        return self.after is None


def salvage(
    backend: Backend,
    *,
    keep_events: bool,
    confirm: Callable[[SalvageReport], bool],
    progress: Progress,
) -> SalvageReport:
    for problem in backend.check_structure():
        raise FormatError(problem)
    surveyor = Surveyor(backend, progress)
    damaged = [survey for survey in map(surveyor.survey, surveyor.groups()) if survey.bad]
    plans = []
    for survey in damaged:
        lost = survey.affected_by(survey.causes)
        plans.append(
            [SalvagePlan(survey, head, lost, keep_events) for head in survey.heads if lost.intersection(head.roots)]
        )
    bad_pages = len({page_id for survey in damaged for page_id in survey.causes})
    restorable = [fault for fault in surveyor.damaged_heads if backend.can_restore(fault)]
    lost_heads = [fault for fault in surveyor.damaged_heads if fault not in restorable]
    losses = [*map(_head_loss, lost_heads), *(plan.loss() for group in plans for plan in group)]
    report = SalvageReport(losses, bad_pages, [fault.name for fault in restorable])
    if not confirm(report):
        return report
    for fault in restorable + lost_heads:
        backend.clear(fault)
    for survey, group in zip(damaged, plans, strict=True):
        # First, so that writing a page that was lost, as a log's node may be, replaces it.
        backend.record_damage(survey.heads[0], survey.causes)
        for plan in group:
            plan.carry_out(backend)
        # A delta that still reads right would keep its bad base reachable.
        mend(surveyor, surveyor.survey(surveyor.reread(survey.heads)), None, set())
    if any(loss.is_tag for loss in losses) or restorable:
        note_tags_changed(backend)
    return replace(report, after=check(surveyor, None, quick=False, record=True))


def _head_loss(fault: DamagedHeadError) -> SalvageLoss:
    kind, _, name = fault.name.partition("/")
    reason = f"its head {fault.flaw}" if fault.name else f"it {fault.flaw}, which goes"
    is_history = kind + "/" in (RUN, TAG)
    return SalvageLoss(
        name if is_history else fault.name, kind + "/" == TAG, is_history, [], 0, [], None, 0, 0, 0, [reason]
    )
