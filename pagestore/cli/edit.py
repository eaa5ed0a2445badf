"""The verbs that turn states into files and back: export, import and edit."""

import importlib
import os
import sys

import click

from pagestore import UsageError, exchange
from pagestore.cli.options import (
    dry_run_option,
    json_option,
    max_bytes_option,
    open_store,
    overwrite_option,
    path_option,
    shared_option,
    store_argument,
    time_option,
)
from pagestore.cli.output import emit_json, say
from pagestore.cli.points import find_point, find_run
from pagestore.support.names import checked_name, checked_step, checked_time
from pagestore.support.units import plural
from pagestore.values.paths import Path, show_path
from pagestore.values.stand_ins import stand_ins


def _import_modules(context: click.Context, _option: click.Parameter, names: tuple[str, ...]) -> None:
    """Import the modules that --module names. Any type that they do not define gets a stand-in until the verb ends."""
    context.find_root().with_resource(stand_ins())
    if names:
        sys.path.append(os.getcwd())
    for name in names:
        try:
            importlib.import_module(name)
        except (ImportError, ValueError, TypeError) as error:
            raise UsageError(f"cannot import {name!r} ({error}); name a module as `import` would") from None


module_option = click.option(
    "--module",
    metavar="NAME",
    multiple=True,
    expose_value=False,
    callback=_import_modules,
    help="Import this module of yours first, so that values are checked against its classes.",
)


@click.command()
@store_argument
@click.argument("point")
@click.argument("file")
@path_option
@time_option
@overwrite_option
@module_option
@json_option
def export(
    location: str, point: str, file: str, path: Path, time: float | None, overwrite: bool, as_json: bool
) -> None:
    """Write a state as TOML, JSON, .npy or .npz.

    FILE's extension chooses the format. The file appears only if importing it gives exactly the same state.

    \b
    Examples:
      pagestore export runs.pages baseline@40 state.toml
      pagestore export runs.pages baseline u.npy --path fields.u
    """
    checkpoint = find_point(open_store(location), point).checkpoint(time)
    state_hash = exchange.export(checkpoint, file, path=path, overwrite=overwrite)
    if as_json:
        emit_json({"file": file, "step": checkpoint.step, "path": show_path(path), "state_hash": state_hash})
    else:
        say(f"Wrote {show_path(path)} of step {checkpoint.step} to {file} (state hash {state_hash[:12]}).")


@click.command("import")
@store_argument
@click.argument("run")
@click.argument("file")
@click.option("--step", type=int, default=0, show_default=True, help="The step of the new run's checkpoint.")
@click.option("--time", type=float, help="Its simulated time.")
@max_bytes_option
@module_option
@shared_option
@json_option
def import_(
    location: str, run: str, file: str, step: int, time: float | None, max_bytes: int | None, as_json: bool
) -> None:
    """Start a new run from a TOML, JSON, .npy or .npz file.

    STORE is created if there is none. A run that exists is never changed.

    \b
    Examples:
      pagestore import runs.pages by-hand start.toml
      pagestore import runs.pages tweaked state.json --step 40
    """
    # All of this comes first, so that a mistake leaves no empty store behind.
    checked_name(run, "a run")
    checked_step(step)
    checked_time(time or 0)
    state = exchange.read_state(file, max_bytes=max_bytes)
    checkpoint = exchange.import_run(
        open_store(location, write=True, create=True).run(run), state, step=step, time=time
    )
    if as_json:
        emit_json({"run": run, "step": step, "id": checkpoint.id, "state_hash": checkpoint.state_hash})
    else:
        say(f"Started run {run!r} at step {step} (state hash {checkpoint.state_hash[:12]}).")


@click.command()
@store_argument
@click.argument("run")
@click.argument("patch")
@path_option
@click.option("--reason", "-m", default="", help="Why, for the journal.")
@click.option("--add", is_flag=True, help="Allow keys that the state does not have.")
@dry_run_option
@max_bytes_option
@module_option
@json_option
def edit(
    location: str,
    run: str,
    patch: str,
    path: Path,
    reason: str,
    add: bool,
    dry_run: bool,
    max_bytes: int | None,
    as_json: bool,
) -> None:
    """Correct a run's newest state, as a new commit.

    PATCH is a TOML, JSON, .npy or .npz file with the shape of the state and only the values to change.
    {"$delete" = true} removes a key. The result takes no step, and has a journal event that says what changed.
    Earlier steps stay as they are; to correct one of those, fork there first.

    \b
    Examples:
      echo 'params.dt = 0.05' > fix.toml
      pagestore edit runs.pages baseline fix.toml -m "dt was too coarse"
      pagestore edit runs.pages baseline u.npy --path fields.u
    """
    handle = find_run(open_store(location, write=not dry_run), run)
    result = exchange.edit(handle, patch, path=path, reason=reason, add=add, dry_run=dry_run, max_bytes=max_bytes)
    made = result.checkpoint
    if as_json:
        commit = made and {"step": made.step, "id": made.id, "state_hash": made.state_hash}
        emit_json({"run": run, "changes": result.changes, "checkpoint": commit, "dry_run": dry_run})
        return
    for change in result.changes:
        say(f"{change.path}: {change.before or '(absent)'} -> {change.after or '(deleted)'}")
    if made:
        count = plural(len(result.changes), "change")
        say(f"Committed {count} as step {made.step} (state hash {made.state_hash[:12]}).")
    else:
        say("Dry run: nothing was committed." if result.changes else "The state already is as the patch says.")
