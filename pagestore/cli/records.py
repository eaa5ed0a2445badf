"""The verbs that list what a run recorded beside its states: `journal`, `decisions` and `outbox`."""

from typing import Any

import click

from pagestore import inspection
from pagestore.cli.options import json_option, open_store, range_options, step_range, store_argument
from pagestore.cli.output import emit_json, say, say_if_cut, sim_time, table
from pagestore.cli.points import find_run
from pagestore.run import view_of
from pagestore.values.path_text import parse_key


def _print(items: list[inspection.Item], key: str, value: str, as_json: bool) -> None:
    """Print items under the titles `key` and `value`. An event has no key, so its position stands there."""
    keys = [item.position if item.key is None else item.key for item in items]
    pairs = zip(keys, items, strict=True)
    if as_json:
        emit_json(
            [{key: name, "step": item.step, "time": item.time, value: item.value.plain()} for name, item in pairs]
        )
    else:
        header = [key.upper(), ">STEP", ">TIME", value.upper()]
        table(header, ([name, item.step, sim_time(item.time), item.value] for name, item in pairs))


@click.command()
@store_argument
@click.argument("name", metavar="RUN")
@range_options
@json_option
def journal(location: str, name: str, as_json: bool, **steps: Any) -> None:
    """List a run's events, oldest first.

    \b
    Examples:
      pagestore journal runs.pages baseline
      pagestore journal runs.pages baseline --from 40 --to 41 --json
    """
    start, stop, last = step_range(**steps)
    run = find_run(open_store(location), name)
    events, chain = inspection.events(run, start, stop, last=last), view_of(run).timeline.journal
    _print(events, "position", "event", as_json)
    say_if_cut(len(events), last, chain.log.size)
    if chain.start and (not events or events[0].position == chain.start):
        say(f"(events before position {chain.start:,} were pruned)", err=True)


@click.command()
@store_argument
@click.argument("name", metavar="RUN")
@click.argument("key", required=False)
@range_options
@json_option
def decisions(location: str, name: str, key: str | None, as_json: bool, **steps: Any) -> None:
    """List a run's decisions, or look one up by its key.

    \b
    Examples:
      pagestore decisions runs.pages baseline --from 40
      pagestore decisions runs.pages baseline ticket-9 --json
    """
    start, stop, last = step_range(**steps)
    run = find_run(open_store(location), name)
    if key is not None:
        _print([inspection.decision(run, key, parse_key(key))], "key", "record", as_json)
        return
    found = inspection.decided(run, start, stop, last=last)
    _print(found, "key", "record", as_json)
    say_if_cut(len(found), last, len(run.decisions))


@click.command()
@store_argument
@click.argument("name", metavar="RUN")
@json_option
def outbox(location: str, name: str, as_json: bool) -> None:
    """List a run's effects that are not yet acknowledged.

    \b
    Example:
      pagestore outbox runs.pages baseline
    """
    _print(inspection.pending_effects(find_run(open_store(location), name)), "delivery_id", "effect", as_json)
