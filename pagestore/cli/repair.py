"""The verbs that find damage and deal with it: verify and salvage."""

from collections.abc import Sequence
from contextlib import ExitStack
from itertools import groupby

import click

from pagestore import BackendError
from pagestore.cli.options import dry_run_option, json_option, open_store, store_argument, yes_option
from pagestore.cli.output import FAILED, confirmed, emit_json, progress_bars, say
from pagestore.maintenance.salvage import SalvageReport
from pagestore.maintenance.salvage_plan import SalvageLoss
from pagestore.maintenance.verify import VerifyReport
from pagestore.support.units import plural, size


@click.command()
@store_argument
@click.option("--run", metavar="NAME", help="Only what this run reaches.")
@click.option("--quick", is_flag=True, help="Check presence and links only, and read no content.")
@click.option("--repair-from", metavar="OTHER", help="Store bad pages again from this store or packed file.")
@json_option
def verify(location: str, run: str | None, quick: bool, repair_from: str | None, as_json: bool) -> None:
    """Check every page, and name what each bad one affects.

    Bad pages are noted in the store, if it can be written, so that no later save relies on them.
    The exit status is 1 if any damage remains.

    \b
    Examples:
      pagestore verify runs.pages
      pagestore verify runs.pages --quick --run baseline
      pagestore verify runs.pages --repair-from s3://bucket/backup
    """
    try:
        store = open_store(location, write=True)
    except BackendError:
        if repair_from is not None:
            raise
        store = open_store(location)
    with progress_bars() as progress:
        report = store.verify(run=run, quick=quick, repair_from=repair_from, progress=progress)
    if as_json:
        emit_json({"ok": report.ok, **vars(report)})
    else:
        _tell_faults(report)
        if report.faults:
            say("Mend it with `pagestore verify --repair-from OTHER`, or drop what is lost with `pagestore salvage`.")
    if not report.ok:
        raise click.exceptions.Exit(FAILED)


@click.command()
@store_argument
@click.option("--keep-events", is_flag=True, help="Where the newest checkpoint is lost, keep the journal for replay.")
@dry_run_option
@yes_option
@json_option
def salvage(location: str, keep_events: bool, dry_run: bool, yes: bool, as_json: bool) -> None:
    """Drop what damage has taken, so that the rest works.

    It drops the checkpoints and tags that cannot be loaded, and says what else must go with them.
    Try `pagestore verify --repair-from` first, if there is another copy.

    \b
    Examples:
      pagestore salvage runs.pages --dry-run
      pagestore salvage runs.pages --yes && pagestore gc runs.pages
    """

    def confirm(plan: SalvageReport) -> bool:
        bars.close()
        if not as_json:
            _tell_losses(plan)
        what = f"salvage drops history for good, from {len(plan.losses):,} of the store's runs and tags"
        return not plan.losses or confirmed(what, yes=yes, dry_run=False)

    store = open_store(location, write=not dry_run)
    with ExitStack() as bars:
        progress = bars.enter_context(progress_bars())
        report = store.salvage(dry_run=dry_run, keep_events=keep_events, confirm=confirm, progress=progress)
    if as_json:
        after = report.after and {"ok": report.after.ok, **vars(report.after)}
        emit_json({"dry_run": dry_run, **vars(report), "after": after})
    elif report.after is None:
        _tell_losses(report)
        say("Dry run: nothing was changed.")
    else:
        _tell_faults(report.after)
    if report.after and not report.after.ok:
        raise click.exceptions.Exit(FAILED)


def _tell_faults(report: VerifyReport) -> None:
    for fault in report.faults:
        say(f"Page {fault.page_id} is {fault.kind}{f' ({fault.cause})' if fault.cause else ''}.")
        for (name, is_tag), lost in groupby(fault.checkpoints, lambda affected: (affected.run, affected.is_tag)):
            say(f"  It affects {'tag' if is_tag else 'run'} {name!r} at {_steps([point.step for point in lost])}.")
        say(*(f"  It affects {part}." for part in fault.parts))
        if not (fault.checkpoints or fault.parts):
            say("  It is only a delta base, and all that stands on it still reads.")
    say(*report.problems)
    if report.repaired:
        say(f"Repaired {plural(len(report.repaired), 'page')}.")
    checked = f"{plural(report.pages, 'page')} ({size(report.stored_bytes)})"
    found = "no damage" if report.ok else plural(len(report.faults) + len(report.problems), "fault")
    say(f"Checked {'the presence and links of ' if report.quick else ''}{checked}: {found}.")


def _tell_losses(report: SalvageReport) -> None:
    for name in report.restored:
        say(f"The damaged head {name!r} comes back as it was." if name else "The hidden last commit comes back.")
    if not report.losses:
        say("No run or tag needs to lose anything.")
    for loss in report.losses:
        title = f"{'Tag' if loss.is_tag else 'Run'} {loss.name!r}:" if loss.name else "The store:"
        say(title, *(f"  {line}" for line in _loss_lines(loss)))


def _loss_lines(loss: SalvageLoss) -> list[str]:
    lines = [f"loses the damaged checkpoints at {_steps(loss.damaged)}"] if loss.damaged else []
    lines += loss.reasons
    if loss.dependent:
        lines.append(f"loses the sound checkpoints at {_steps(loss.dependent)}")
    counts = (loss.events, "event"), (loss.decisions, "decision"), (loss.effects, "effect")
    others = [plural(count, noun) for count, noun in counts if count]
    if others and not (loss.is_tag and loss.deleted):
        lines.append(f"loses {', '.join(others)}")
    if loss.deleted:
        lines.append("is deleted, since it has no state left")
    elif loss.rewound_to is not None:
        lines.append(f"ends at step {loss.rewound_to}")
    return lines


def _steps(steps: Sequence[int]) -> str:
    """All of them, with more than three in a row as a range."""
    parts: list[str] = []
    for _, pairs in groupby(enumerate(steps), lambda pair: pair[1] - pair[0]):
        row = [step for _, step in pairs]
        parts += [f"{row[0]} to {row[-1]}"] if len(row) > 3 else map(str, row)
    return f"step{'s' * (len(steps) > 1)} {', '.join(parts)}"
