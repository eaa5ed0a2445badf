"""The verbs that choose which checkpoints stay: `prune` and `policy`."""

import re
from collections.abc import Callable
from dataclasses import asdict
from typing import Any

import click

from pagestore import UsageError
from pagestore.cli.change import UNTIL_GC
from pagestore.cli.options import Verb, dry_run_option, json_option, open_store, store_argument, yes_option
from pagestore.cli.output import confirmed, finish
from pagestore.cli.points import find_run
from pagestore.history.pruning import PruneReport
from pagestore.history.retention import retention_of
from pagestore.support.units import plural

_SECONDS = {"s": 1, "m": 60, "h": 3600, "d": 86400, "w": 604800}
_BYTES = {"": 1, "b": 1} | {
    prefix + suffix: base**power
    for power, prefix in enumerate("kmgt", 1)
    for suffix, base in (("", 1024), ("ib", 1024), ("b", 1000))
}
_AMOUNT = re.compile(r"([0-9]{1,18}(?:\.[0-9]+)?) ?([A-Za-z]*)")


def _amount(text: str, units: dict[str, int], examples: str) -> int:
    match = _AMOUNT.fullmatch(text)
    if not match or match[2].lower() not in units:
        raise click.BadParameter(f"{text!r} is not an amount such as {examples}")
    return round(float(match[1]) * units[match[2].lower()])


def _read_size(_context: click.Context, _option: click.Parameter, text: str | None) -> int | None:
    return None if text is None else _amount(text, _BYTES, "4096, 500MB or 2GiB")


def _read_age(_context: click.Context, _option: click.Parameter, text: str | None) -> int | None:
    """An age in seconds. One with no clear unit is refused, since a wrong guess would release nearly everything."""
    if text is None or text == "0":
        return None if text is None else 0
    if (match := _AMOUNT.fullmatch(text)) and match[2] == "M":
        raise click.BadParameter(
            f"{text!r} is ambiguous; write {match[1]}m for minutes, or give months in days, as 30d"
        )
    if match and not match[2]:
        raise click.BadParameter(f"{text!r} is ambiguous; add a unit, as in {text}s, {text}m, {text}h or {text}d")
    return _amount(text, _SECONDS, "90s, 30m, 12h, 7d or 2w")


def _rule_options(verb: Verb) -> Verb:
    count = click.IntRange(1)
    options: list[Callable[[Verb], Verb]] = [
        click.option("--keep-last", type=count, metavar="N", help="Keep the newest N checkpoints."),
        click.option("--keep-every", type=count, metavar="N", help="Keep steps that are multiples of N."),
        click.option(
            "--keep-within", metavar="AGE", callback=_read_age, help="Keep those saved within 30m, 12h, 7d..."
        ),
        click.option("--thin", type=count, metavar="N", help="Keep about N for each doubling of age in steps."),
        click.option(
            "--max-bytes", metavar="SIZE", callback=_read_size, help="Keep no more than fits in 500MB, 2GiB..."
        ),
        click.option("--max-events", type=click.IntRange(0), metavar="N", help="Keep none more than N events old."),
        click.option("--drop-journal", is_flag=True, help="Also drop the events before the oldest checkpoint kept."),
    ]
    for option in reversed(options):
        verb = option(verb)
    return verb


def _given(options: dict[str, Any]) -> dict[str, Any]:
    """The rules among the options that the user has set."""
    rules = {rule: value for rule, value in options.items() if value is not None and value is not False}
    if rules.keys() == {"drop_journal"}:
        raise _say_what_to_keep()
    return rules


def _say_what_to_keep() -> UsageError:
    return UsageError("say what to keep, such as --keep-last 10; `pagestore prune --help` lists the rules")


@click.command()
@store_argument
@click.argument("name", metavar="RUN")
@_rule_options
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
    run, rules = find_run(open_store(location, write=not dry_run), name), _given(options)
    if not rules and run.retention is None:
        raise _say_what_to_keep()
    done = run.prune(dry_run=True, **rules)
    drops = bool(done.released or done.dropped_events)
    if confirmed(f"this releases {_released(done, name)}", yes=yes or not drops, dry_run=dry_run):
        done = run.prune(**rules)
    if dry_run:
        sentence = f"Would release {_released(done, name)}."
    else:
        sentence = f"Released {_released(done, name)}." + f" {UNTIL_GC}" * drops
    finish({"run": name} | asdict(done), sentence, as_json)


@click.command()
@store_argument
@click.argument("name", metavar="RUN")
@_rule_options
@click.option("--clear", is_flag=True, help="Remove the policy, and keep everything from now on.")
@dry_run_option
@yes_option
@json_option
def policy(location: str, name: str, clear: bool, dry_run: bool, yes: bool, as_json: bool, **options: Any) -> None:
    """Show, set or clear a run's standing retention policy.

    The rules are those of `prune`. The run's later saves apply them and free the space by themselves, so what a policy
    releases cannot be undone.

    \b
    Examples:
      pagestore policy runs.pages baseline
      pagestore policy runs.pages baseline --keep-last 100 --thin 4
      pagestore policy runs.pages baseline --clear
    """
    rules = _given(options)
    if rules and clear:
        raise UsageError("give rules or --clear, not both")
    run = find_run(open_store(location, write=bool(rules or clear) and not dry_run), name)
    plan = run.prune(dry_run=True, **rules) if rules else None
    drops = plan is not None and bool(plan.released or plan.dropped_events)
    effect = f"the next save releases {_released(plan, name)}, for good" if plan and drops else ""
    wanted = retention_of(rules) if rules else None if clear else run.retention
    if (rules or clear) and confirmed(f"under this policy {effect}", yes=yes or not drops, dry_run=dry_run):
        run.retry(lambda newest: newest.set_retention(**rules))
    verb = "would have" if dry_run else "has"
    sentence = f"Run {name!r} {verb} " + (f"the policy {wanted}" if wanted else "no policy, and keeps everything")
    finish({"run": name, "retention": wanted, "dry_run": dry_run}, sentence + f"; {effect}" * drops + ".", as_json)


def _released(plan: PruneReport, name: str) -> str:
    steps = plan.released if len(plan.released) <= 8 else [*plan.released[:4], "...", *plan.released[-3:]]
    which = f" (step{'s' * (len(steps) > 1)} {', '.join(map(str, steps))})" if steps else ""
    events = f" and {plural(plan.dropped_events, 'event')}" if plan.dropped_events else ""
    return f"{plural(len(plan.released), 'checkpoint')}{which}{events} of {name!r}, keeping {len(plan.kept):,}"
