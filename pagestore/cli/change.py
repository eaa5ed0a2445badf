"""The verbs that change history: `fork`, `rewind`, `tag`, `delete` and `undo`."""

from dataclasses import asdict
from typing import Any

import click

from pagestore import Run, UsageError
from pagestore.checkpoint import as_stored
from pagestore.cli.options import dry_run_option, json_option, open_store, store_argument, yes_option
from pagestore.cli.output import confirmed, finish
from pagestore.cli.points import find_point, find_run
from pagestore.history.undo import last_change
from pagestore.history.view import TAG
from pagestore.history.writing.open_run import OpenRun
from pagestore.inspection import Loss, loss
from pagestore.pages.backend import DamagedHeadError
from pagestore.run import view_of
from pagestore.store import backend_of, open_store_of
from pagestore.support.units import plural

UNTIL_GC = "`pagestore undo` reverses this, until `pagestore gc` frees the space."


def _listed(lost: Loss) -> str:
    return ", ".join(plural(count, name[:-1]) for name, count in asdict(lost).items() if count) or "nothing"


@click.command()
@store_argument
@click.argument("point")
@click.argument("name", metavar="NEW_RUN")
@click.option("--time", type=float, metavar="T", help="Fork at the last step by this simulated time.")
@click.option("--reseed", type=int, metavar="N", help="Give every random generator in the state a new stream.")
@click.option("--exist-ok", is_flag=True, help="Accept an earlier fork of that name from the same point.")
@json_option
def fork(
    location: str, point: str, name: str, time: float | None, reseed: int | None, exist_ok: bool, as_json: bool
) -> None:
    """Start a new run from a point of another. No state is copied.

    \b
    Examples:
      pagestore fork runs.pages baseline@40 what-if
      pagestore fork runs.pages baseline at-noon --time 12
      pagestore fork runs.pages @published rerun
    """
    store = open_store(location, write=True)
    found = find_point(store, point)
    if found.run:
        source = found.require_run()
    else:  # A tag's head holds a history as a run's does, so a handle on it can be forked.
        source = Run(store, OpenRun(open_store_of(store), as_stored(found.checkpoint(time)).view, None))
    origin = source.fork(name, found.step, time=time, reseed=reseed, exist_ok=exist_ok).origin
    assert origin is not None
    finish({"run": name, "origin": origin}, f"Forked {name!r} from {origin.run!r} at step {origin.step}.", as_json)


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
    sentence = f"Would drop {what}." if dry_run else f"Dropped {what}." + f" {UNTIL_GC}" * any(asdict(lost).values())
    finish({"run": run.name, "step": step, "dropped": lost, "dry_run": dry_run}, sentence, as_json)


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
    finish(facts, f"Tagged step {checkpoint.step} of {found.name!r} as @{name}.", as_json)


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
    try:
        if is_tag:
            name = name if backend_of(store).head(TAG + name).value else name.removeprefix("@")
            step = store.tagged(name).step
            facts, what = {"tag": name, "step": step}, f"the tag {name!r} of step {step}"
        else:
            lost = loss(find_run(store, name))
            facts, what = {"run": name, "dropped": lost}, f"the run {name!r}, with {_listed(lost)}"
        then = "`pagestore gc` frees the space." if is_tag else UNTIL_GC
    except DamagedHeadError as fault:
        kind, _, name = fault.name.partition("/")
        if not name:
            raise
        facts, what, then = {kind: name}, f"the {kind} {name!r}, whose head {fault.flaw}", ""
    if confirmed(f"this deletes {what}", yes=yes, dry_run=dry_run):
        (store.delete_tag if is_tag else store.delete_run)(name)
    sentence = f"Would delete {what}." if dry_run else f"Deleted {what}. {then}"
    finish(facts | {"dry_run": dry_run}, sentence.rstrip(), as_json)


@click.command()
@store_argument
@click.argument("name", metavar="RUN")
@json_option
def undo(location: str, name: str, as_json: bool) -> None:
    """Reverse a run's last prune, rewind, deletion or overwrite.

    It works until someone runs `pagestore gc`. If the run has gone on since, it stays as it is, and the old history
    comes back under another name.

    \b
    Example:
      pagestore undo runs.pages baseline
    """
    store = open_store(location, write=True)
    change = last_change(backend_of(store), name)
    run = store.undo(name)
    action, count = change.action if change else "change", view_of(run).timeline.checkpoints.size
    if run.name == name:
        sentence = f"Undid the {action} of {name!r}, which has"
    else:
        sentence = f"Run {name!r} has gone on, so its history from before the {action} is now {run.name!r}, with"
    facts = {"run": run.name, "undone": action, "step": run.step, "checkpoints": count}
    finish(facts, f"{sentence} {plural(count, 'checkpoint')} up to step {run.step}.", as_json)
