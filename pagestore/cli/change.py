"""The verbs that change history: `fork`, `rewind`, `tag`, `prune` and `delete`."""

import re
from dataclasses import asdict
from typing import Any

import click

from pagestore import Run, UsageError
from pagestore.cli.common import (
    confirmed,
    dry_run_option,
    emit_json,
    find_point,
    find_run,
    json_option,
    open_store,
    say,
    store_argument,
    yes_option,
)
from pagestore.history.pruning import PruneReport
from pagestore.history.view import TAG
from pagestore.inspection import Loss, loss
from pagestore.units import plural

_SECONDS = {"": 1, "s": 1, "m": 60, "h": 3600, "d": 86400, "w": 604800}
_BYTES = {"": 1, "b": 1} | {
    prefix + suffix: base**power
    for power, prefix in enumerate("kmgt", 1)
    for suffix, base in (("", 1024), ("ib", 1024), ("b", 1000))
}
_THEN_GC = "`pagestore gc` frees the space."


def _amount(units: dict[str, int], examples: str) -> Any:
    """An option's callback, which reads a number with one of these units."""

    def read(_context: click.Context, _option: click.Parameter, text: str | None) -> int | None:
        if text is None:
            return None
        match = re.fullmatch(r"([0-9]{1,18}(?:\.[0-9]+)?) ?([a-z]*)", text.lower())
        if not match or match[2] not in units:
            raise click.BadParameter(f"{text!r} is not an amount such as {examples}")
        return round(float(match[1]) * units[match[2]])

    return read


def _finish(facts: dict[str, Any], sentence: str, as_json: bool) -> None:
    if as_json:
        emit_json(facts)
    else:
        say(sentence)


def _listed(lost: Loss) -> str:
    return ", ".join(plural(count, name[:-1]) for name, count in asdict(lost).items() if count) or "nothing"


@click.command()
@store_argument
@click.argument("point")
@click.argument("name", metavar="NEW_RUN")
@click.option("--exist-ok", is_flag=True, help="Accept an earlier fork of that name from the same point.")
@json_option
def fork(location: str, point: str, name: str, exist_ok: bool, as_json: bool) -> None:
    """Start a new run from a point of another. No state is copied.

    \b
    Examples:
      pagestore fork runs.pages baseline@40 what-if
      pagestore fork runs.pages @published rerun
    """
    store = open_store(location, write=True)
    found = find_point(store, point)
    source = found.run or Run(store, found.checkpoint()._view, None)
    origin = source.fork(name, found.step, exist_ok=exist_ok).origin
    assert origin is not None
    _finish({"run": name, "origin": origin}, f"Forked {name!r} from {origin.run!r} at step {origin.step}.", as_json)


@click.command()
@store_argument
@click.argument("point", metavar="RUN@STEP")
@dry_run_option
@yes_option
@json_option
def rewind(location: str, point: str, dry_run: bool, yes: bool, as_json: bool) -> None:
    """Drop all that a run recorded after a step.

    \b
    Examples:
      pagestore rewind runs.pages baseline@40 --dry-run
      pagestore rewind runs.pages baseline@40 --yes
    """
    found = find_point(open_store(location, write=not dry_run), point)
    run, step = found.require_run(), found.step
    if step is None:
        raise UsageError(f"say which step to go back to, as in {run.name}@{run.step}")
    lost = loss(run, step)
    what = f"{_listed(lost)} of {run.name!r} after step {step}"
    if step != run.step and confirmed(f"this drops {what}", yes=yes, dry_run=dry_run):
        run.rewind(step)
    sentence = f"Would drop {what}." if dry_run else f"Dropped {what}."
    _finish({"run": run.name, "step": step, "dropped": lost, "dry_run": dry_run}, sentence, as_json)


@click.command()
@store_argument
@click.argument("point", metavar="RUN[@STEP]")
@click.argument("name", metavar="TAG")
@json_option
def tag(location: str, point: str, name: str, as_json: bool) -> None:
    """Pin a checkpoint under a name, against prune, rewind and delete.

    The checkpoint is @TAG from then on. `pagestore delete STORE --tag TAG` removes the tag.

    \b
    Example:
      pagestore tag runs.pages baseline@40 published
    """
    found = find_point(open_store(location, write=True), point)
    name = name.removeprefix("@")
    checkpoint = found.require_run().tag(name, found.step)
    facts = {"tag": name, "run": found.name, "step": checkpoint.step, "id": checkpoint.id}
    _finish(facts, f"Tagged step {checkpoint.step} of {found.name!r} as @{name}.", as_json)


@click.command()
@store_argument
@click.argument("name", metavar="RUN")
@click.option("--keep-last", type=click.IntRange(1), metavar="N", help="Keep the newest N checkpoints.")
@click.option("--keep-every", type=click.IntRange(1), metavar="N", help="Keep steps that are multiples of N.")
@click.option(
    "--keep-within",
    metavar="AGE",
    callback=_amount(_SECONDS, "90s, 30m, 12h, 7d or 2w"),
    help="Keep those saved within 30m, 12h, 7d...",
)
@click.option("--thin", type=click.IntRange(1), metavar="N", help="Keep about N for each doubling of age in steps.")
@click.option(
    "--max-bytes",
    metavar="SIZE",
    callback=_amount(_BYTES, "4096, 500MB or 2GiB"),
    help="Keep no more than fits in 500MB, 2GiB...",
)
@click.option("--max-events", type=click.IntRange(0), metavar="N", help="Keep none more than N events old.")
@click.option("--drop-journal", is_flag=True, help="Also drop the events before the oldest checkpoint kept.")
@dry_run_option
@yes_option
@json_option
def prune(location: str, name: str, dry_run: bool, yes: bool, as_json: bool, **options: Any) -> None:
    """Release the checkpoints that the given rules do not keep.

    A checkpoint stays if any --keep rule or --thin wants it and every --max limit allows it. The newest and the tagged
    always stay. With no rule, the run's standing policy applies.

    \b
    Examples:
      pagestore prune runs.pages baseline --keep-last 10 --keep-every 100
      pagestore prune runs.pages baseline --thin 4 --max-bytes 2GiB --dry-run
    """
    run = find_run(open_store(location, write=not dry_run), name)
    rules = {rule: value for rule, value in options.items() if value is not None and value is not False}
    if not rules.keys() - {"drop_journal"} and (rules or run.retention is None):
        raise UsageError("say what to keep, such as --keep-last 10; `pagestore prune --help` lists the rules")
    done = run.prune(dry_run=True, **rules)
    drops = bool(done.released or done.dropped_events)
    if confirmed(f"this releases {_released(done, name)}", yes=yes or not drops, dry_run=dry_run):
        done = run.prune(**rules)
    if dry_run:
        sentence = f"Would release {_released(done, name)}."
    else:
        sentence = f"Released {_released(done, name)}." + f" {_THEN_GC}" * drops
    _finish({"run": name} | asdict(done), sentence, as_json)


def _released(plan: PruneReport, name: str) -> str:
    steps = plan.released if len(plan.released) <= 8 else [*plan.released[:4], "...", *plan.released[-3:]]
    which = f" (step{'s' * (len(steps) > 1)} {', '.join(map(str, steps))})" if steps else ""
    events = f" and {plural(plan.dropped_events, 'event')}" if plan.dropped_events else ""
    return f"{plural(len(plan.released), 'checkpoint')}{which}{events} of {name!r}, keeping {len(plan.kept):,}"


@click.command()
@store_argument
@click.argument("name")
@click.option("--tag", "is_tag", is_flag=True, help="NAME is a tag, not a run.")
@dry_run_option
@yes_option
@json_option
def delete(location: str, name: str, is_tag: bool, dry_run: bool, yes: bool, as_json: bool) -> None:
    """Delete a run or a tag. Forks keep what they share with it.

    \b
    Examples:
      pagestore delete runs.pages what-if --dry-run
      pagestore delete runs.pages --tag published --yes
    """
    store = open_store(location, write=not dry_run)
    facts: dict[str, Any]
    if is_tag:
        name = name if store.backend.head(TAG + name).value else name.removeprefix("@")
        step = store.tagged(name).step
        facts, what = {"tag": name, "step": step}, f"the tag {name!r} of step {step}"
    else:
        lost = loss(find_run(store, name))
        facts, what = {"run": name, "dropped": lost}, f"the run {name!r}, with {_listed(lost)}"
    if confirmed(f"this deletes {what}", yes=yes, dry_run=dry_run):
        (store.delete_tag if is_tag else store.delete_run)(name)
    _finish(
        facts | {"dry_run": dry_run}, f"Would delete {what}." if dry_run else f"Deleted {what}. {_THEN_GC}", as_json
    )
