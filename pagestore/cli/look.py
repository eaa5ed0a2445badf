"""The verbs that list: `ls` and `log`."""

import datetime
from collections.abc import Callable
from typing import Any

import click

from pagestore import Checkpoint, UsageError
from pagestore.checkpoint import as_stored
from pagestore.cli.common import Verb, emit_json, find_run, json_option, open_store, say, store_argument, table
from pagestore.cli.space import footprint_facts, footprint_line
from pagestore.inspection import meta_of
from pagestore.maintenance.usage import listings
from pagestore.pages.backend import DamagedHeadError
from pagestore.run import view_of
from pagestore.store import backend_of

_NEWEST = 20
_ID_DIGITS = 12


def range_options(verb: Verb) -> Verb:
    """--from, --to, --last and --all, which `step_range` reads."""
    options: list[Callable[[Verb], Verb]] = [
        click.option("--all", "everything", is_flag=True, help="Not only the newest."),
        click.option("--last", type=click.IntRange(1, 2**62), metavar="N", help=f"The newest N.  [default: {_NEWEST}]"),
        click.option("--to", "through", type=int, metavar="STEP", help="Up to and including this step."),
        click.option("--from", "start", type=int, metavar="STEP", help="All from this step on."),
    ]
    for option in options:
        verb = option(verb)
    return verb


def step_range(
    start: int | None, through: int | None, last: int | None, everything: bool
) -> tuple[int | None, int | None, int | None]:
    """The start, the stop, and how many of the newest."""
    if everything and last:
        raise UsageError("give --all or --last, not both")
    if start is not None and through is not None and start > through:
        raise UsageError(f"--from {start} is after --to {through}")
    return (
        start,
        None if through is None else through + 1,
        last or (None if everything or start is not None else _NEWEST),
    )


def say_if_cut(shown: int, last: int | None, total: int) -> None:
    if shown == last and total > shown:
        say(f"(the newest {shown:,}; the run has {total:,}, and --all lists them)", err=True)


def local_time(moment: datetime.datetime | None) -> str | None:
    return f"{moment.astimezone():%Y-%m-%d %H:%M:%S}" if moment else None


def sim_time(time: float | None) -> str | None:
    return None if time is None else f"{time:.12g}"


def facts_of(checkpoint: Checkpoint) -> dict[str, Any]:
    names = "step", "time", "created", "id", "journal_position", "pickled", "discontinuity"
    meta = meta_of(checkpoint)
    facts = {name: getattr(checkpoint, name) for name in names}
    return facts | {"state_hash": as_stored(checkpoint).fingerprint.hash or None, "meta": meta.plain() if meta else {}}


@click.command()
@store_argument
@json_option
def ls(location: str, as_json: bool) -> None:
    """List the runs and tags, their policies, and the store's size.

    \b
    Examples:
      pagestore ls runs.pages
      pagestore ls s3://bucket/runs --json
    """
    store, faults = open_store(location), list[DamagedHeadError]()
    found = listings(backend_of(store), faults.append)
    if as_json:
        runs, tags = [run for run in found if not run.is_tag], [tag for tag in found if tag.is_tag]
        emit_json({"runs": runs, "tags": tags, "store": footprint_facts(store)})
    elif not found:
        say("The store has no runs.")
    else:
        table(
            ["NAME", ">STEP", ">TIME", ">CHECKPOINTS", ">EVENTS", "SAVED", "FROM", "POLICY"],
            (
                [
                    "@" * run.is_tag + run.name,
                    run.step,
                    sim_time(run.time),
                    f"{run.checkpoints:,}",
                    f"{run.events:,}",
                    local_time(run.saved),
                    run.origin and f"{run.origin.run}@{run.origin.step}",
                    run.retention,
                ]
                for run in found
            ),
        )
    if not as_json:
        say(footprint_line(store))
    for fault in faults:
        raise fault


@click.command()
@store_argument
@click.argument("name", metavar="RUN")
@range_options
@json_option
def log(location: str, name: str, as_json: bool, **steps: Any) -> None:
    """List a run's checkpoints, oldest first.

    \b
    Examples:
      pagestore log runs.pages baseline
      pagestore log runs.pages baseline --from 100 --to 200 --json
    """
    start, stop, last = step_range(**steps)
    run = find_run(open_store(location), name)
    checkpoints = run.checkpoints(start, stop, last=last)
    if as_json:
        emit_json(list(map(facts_of, checkpoints)))
    else:
        table(
            [">STEP", ">TIME", "SAVED", "ID", "STATE", ">EVENTS", "META"],
            (
                [
                    checkpoint.step,
                    sim_time(checkpoint.time),
                    local_time(checkpoint.created),
                    checkpoint.id[:_ID_DIGITS],
                    as_stored(checkpoint).fingerprint.hash[:_ID_DIGITS] or None,
                    f"{checkpoint.journal_position:,}",
                    meta_of(checkpoint),
                ]
                for checkpoint in checkpoints
            ),
        )
    say_if_cut(len(checkpoints), last, view_of(run).timeline.checkpoints.size)
