"""The verbs that list: `ls` and `log`."""

from typing import Any

import click

from pagestore import Checkpoint
from pagestore.checkpoint import as_stored
from pagestore.cli.options import json_option, open_store, range_options, step_range, store_argument
from pagestore.cli.output import emit_json, local_time, say, say_if_cut, sim_time, table
from pagestore.cli.points import find_run
from pagestore.cli.space import footprint_facts, footprint_line
from pagestore.inspection import meta_of
from pagestore.maintenance.usage import listings
from pagestore.pages.backend import DamagedHeadError
from pagestore.run import view_of
from pagestore.store import backend_of

_ID_DIGITS = 12


def facts_of(checkpoint: Checkpoint) -> dict[str, Any]:
    """What `--json` prints of a checkpoint."""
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
    if faults:  # A damaged head fails the verb, but only after all the sound ones have been listed.
        raise faults[0]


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
