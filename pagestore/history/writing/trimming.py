"""The changes that take history out of a run: rewinding it, pruning it, and giving it a standing policy."""

from dataclasses import replace

from pagestore.history.pruning import PruneReport, plan_prune, pruned, require_prunable
from pagestore.history.retention import Retention
from pagestore.history.writing.open_run import OpenRun


def rewind(run: OpenRun, step: int) -> None:
    if step == run.view.timeline.step:
        run.rewrite(lambda timeline, writer: timeline)  # It drops nothing, but a stale handle must hear of it.
    else:
        run.rewrite(lambda timeline, writer: timeline.rewound(writer.sink.reader, step), "rewind")
        run.author.redo = None


def prune(run: OpenRun, policy: Retention, *, dry_run: bool) -> PruneReport:
    with run.lock:
        view = run.view
        plan = run.retrying(lambda: plan_prune(view, view.timeline, view.reader, policy))
        if not dry_run and view.head.value is not None:
            action = "prune" if plan.released or plan.dropped_events else None
            run.rewrite(lambda old, writer: pruned(view, old, writer, plan.released, plan.dropped_events), action)
    return replace(plan, dry_run=dry_run)


def set_policy(run: OpenRun, policy: Retention | None) -> None:
    with run.lock:
        with run.changing():
            view = run.landed
            if policy:
                require_prunable(run.name, view.timeline, policy)
            if view.head.value is None:  # It is stored with the run's first commit.
                run.landed = view.at(view.head, view.timeline.with_policy(policy))
                return
        run.rewrite(lambda timeline, writer: timeline.with_policy(policy))
