"""The verbs that look inside states: `show` and `diff`."""

from dataclasses import fields

import click

from pagestore import Difference, Environment, compare
from pagestore.checkpoint import as_stored
from pagestore.cli.listing import facts_of
from pagestore.cli.options import json_option, open_store, path_option, store_argument, time_option
from pagestore.cli.output import emit_json, local_time, say, sim_time
from pagestore.cli.points import find_point
from pagestore.cli.space import footprint_facts, footprint_line
from pagestore.inspection import meta_of, params_of
from pagestore.run import view_of
from pagestore.support.units import plural
from pagestore.values.paths import Path, show_path
from pagestore.values.read.needs import Needs


@click.command()
@store_argument
@click.argument("point")
@time_option
@path_option
@click.option("--depth", type=click.IntRange(0, 64), default=2, show_default=True, help="Levels to open.")
@click.option("--items", type=click.IntRange(1, 2**62), default=20, show_default=True, help="Parts to list at the top.")
@click.option("--needs", "list_needs", is_flag=True, help="List the classes and packages that a load needs.")
@json_option
def show(
    location: str, point: str, time: float | None, path: Path, depth: int, items: int, list_needs: bool, as_json: bool
) -> None:
    """Describe a checkpoint and summarise its state.

    POINT is RUN, RUN@STEP or @TAG. The engine's code is not needed, and large values are not read whole.

    \b
    Examples:
      pagestore show runs.pages baseline
      pagestore show runs.pages baseline@40 --path agents.17
      pagestore show runs.pages baseline --time 2.5 --depth 3
    """
    store = open_store(location)
    found = find_point(store, point)
    checkpoint = found.checkpoint(time)
    state = checkpoint.summary(path, depth=depth, items=items)
    params = found.run and params_of(found.run)
    retention = found.run and found.run.retention and str(found.run.retention)
    needs = checkpoint.needs() if list_needs else Needs([], [])
    archives = {name: archive.id for name, archive in checkpoint.archives.items()}
    if as_json:
        more = {
            "parent": checkpoint.parent,
            "params": params and params.plain(),
            "environment": checkpoint.environment,
            "migrated_from": checkpoint.migrated_from,
            "decisions": len(checkpoint.decisions),
            "archives": archives,
            "retention": retention or None,
            "state": state,
            "store": footprint_facts(store),
        } | ({"needs": needs._asdict()} if list_needs else {})
        emit_json({"run" if found.run else "tag": found.name} | facts_of(checkpoint) | more)
        return
    later = view_of(found.run).timeline.journal.end.size - checkpoint.journal_position if found.run else 0
    lines = [
        ("run" if found.run else "tag", found.name),
        ("step", checkpoint.step),
        ("time", sim_time(checkpoint.time)),
        ("saved", local_time(checkpoint.created)),
        ("id", checkpoint.id),
        ("state hash", as_stored(checkpoint).fingerprint.hash + " (has pickled parts)" * checkpoint.pickled or None),
        ("needs", ", ".join(needs.classes) or None),
        ("needs trust", ", ".join(needs.packages) or None),
        ("retention", retention),
        ("params", params),
        ("meta", meta_of(checkpoint)),
        ("environment", _environment(checkpoint.environment)),
        ("migrated from", _environment(checkpoint.migrated_from)),
        ("journal", f"includes {plural(checkpoint.journal_position, 'event')}" + f"; {later:,} later" * bool(later)),
        ("decisions", len(checkpoint.decisions) or None),
        ("store", footprint_line(store)),
        *(("root", f"{name} {page}") for name, page in archives.items()),
    ]
    say(*(f"{title:<14}{value}" for title, value in lines if value is not None), "", *state.lines())


def _environment(environment: Environment | None) -> str | None:
    if environment is None:
        return None
    plugins = ", ".join(f"{plugin.name} {plugin.version}" for plugin in environment.plugins)
    return f"{environment.engine} {environment.version}" + f", with {plugins}" * bool(plugins)


@click.command()
@store_argument
@click.argument("a")
@click.argument("b")
@path_option
@click.option("--limit", type=click.IntRange(1, 2**62), default=100, show_default=True, help="Stop after so many.")
@click.option("--other-store", metavar="STORE", help="Look for B in this store.")
@json_option
def diff(location: str, a: str, b: str, path: Path, limit: int, other_store: str | None, as_json: bool) -> None:
    """List where the states of two checkpoints differ.

    A and B are RUN, RUN@STEP or @TAG. Only the pages that differ are read. The exit status is 0 whether or not the
    states differ.

    \b
    Examples:
      pagestore diff runs.pages baseline@40 baseline@41
      pagestore diff runs.pages baseline what-if --path fields
      pagestore diff runs.pages baseline baseline --other-store s3://bucket/runs
    """
    store = open_store(location)
    old = find_point(store, a).checkpoint()
    new = find_point(store if other_store is None else open_store(other_store), b).checkpoint()
    found = compare(old, new, path=path, limit=limit + 1)
    more, pickled = (
        len(found) > limit,
        (old.pickled or new.pickled) and not as_stored(old).fingerprint.equals(as_stored(new).fingerprint),
    )
    if as_json:
        emit_json({"differences": list(map(_as_json, found[:limit])), "more": more, "pickled_parts_skipped": pickled})
        return
    say(*map(str, found[:limit]) if found else ["No differences."])
    if more:
        say(f"(the first {limit:,}; raise --limit or narrow --path for the rest)", err=True)
    if pickled:
        say("(pickled code was not compared)", err=True)


def _as_json(difference: Difference) -> dict[str, object]:
    values = {field.name: getattr(difference, field.name) for field in fields(difference)}
    return {"where": show_path(difference.path)} | values
