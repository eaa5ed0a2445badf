"""The verbs about space: `du`, `report` and `gc`."""

from dataclasses import asdict
from pathlib import Path
from typing import Any

import click

from pagestore import Store, UsageError
from pagestore.cli.options import dry_run_option, json_option, open_store, store_argument
from pagestore.cli.output import emit_json, progress_bars, say, table
from pagestore.maintenance.usage import glance
from pagestore.store import backend_of
from pagestore.support.units import plural, size


def footprint_facts(store: Store) -> dict[str, Any]:
    """The store's real size and, if that takes no time to count, its garbage."""
    return asdict(glance(backend_of(store)))


def footprint_line(store: Store) -> str:
    """The same as `footprint_facts`, as a sentence."""
    seen = glance(backend_of(store))
    parts = [f"{size(seen.reusable_bytes)} is free for new pages"] * bool(seen.reusable_bytes)
    if seen.garbage_bytes is not None:
        parts.insert(0, f"`pagestore gc` would free {size(seen.garbage_bytes)}")
    else:
        parts.append("`pagestore du` counts its garbage")
    return f"The store takes {'more than ' * (not seen.is_complete)}{size(seen.disk_bytes)}; {', and '.join(parts)}."


@click.command()
@store_argument
@json_option
def du(location: str, as_json: bool) -> None:
    """Show the real size, the garbage, and what each run takes.

    LOGICAL counts each state whole and uncompressed. STORED is all that a run keeps alive, and OWN is the part of that
    which no other run or tag keeps, and so what deleting it would free.

    \b
    Example:
      pagestore du runs.pages
    """
    with progress_bars() as progress:
        usage = open_store(location).usage(progress=progress)
    if as_json:
        emit_json(usage)
        return
    rows: list[list[object]] = [
        [
            "@" * run.is_tag + run.name,
            f"{run.checkpoints:,}",
            *map(size, (run.logical_bytes, run.stored_bytes, run.own_bytes)),
            run.retention,
        ]
        for run in usage.runs
    ]
    total = ["(whole store)", f"{usage.checkpoints:,}", size(usage.logical_bytes), size(usage.stored_bytes), "", ""]
    table(["NAME", ">CHECKPOINTS", ">LOGICAL", ">STORED", ">OWN", "POLICY"], [*rows, total])
    say("")
    table(
        ["STORE", ">SIZE", "FREED BY"],
        [
            ["real size", size(usage.disk_bytes), ""],
            ["garbage", size(usage.garbage_bytes), "gc, or the saves of a run with a policy"],
            *[["kept for undo", size(usage.undo_bytes), "gc"]] * bool(usage.undo_bytes),
            *[["free for new pages", size(usage.reusable_bytes), "gc --compact"]] * bool(usage.reusable_bytes),
        ],
    )


@click.command()
@store_argument
@click.argument("file", metavar="FILE.html", type=click.Path(dir_okay=False, path_type=Path))
@json_option
def report(location: str, file: Path, as_json: bool) -> None:
    """Write one HTML page about the runs, their growth and costs.

    \b
    Example:
      pagestore report runs.pages report.html
    """
    if file.suffix.lower() not in (".html", ".htm"):  # So that a slip cannot overwrite some other kind of file.
        raise UsageError(f"the report is a web page; give a name that ends in .html, not {str(file)!r}")
    with progress_bars() as progress:
        open_store(location).report(file, progress=progress)
    if as_json:
        emit_json({"file": file})
    else:
        say(f"Wrote {file}.")


@click.command()
@store_argument
@dry_run_option
@click.option("--compact", is_flag=True, help="Also give the space back. A local store must not be open elsewhere.")
@json_option
def gc(location: str, dry_run: bool, compact: bool, as_json: bool) -> None:
    """Delete the pages that no run or tag reaches.

    It is safe beside writers and readers. If a page that is reached is missing, it deletes nothing. After it, no
    earlier change can be undone.

    \b
    Examples:
      pagestore gc runs.pages --dry-run
      pagestore gc runs.pages --compact
    """
    with progress_bars() as progress:
        done = open_store(location, write=not dry_run).gc(dry_run=dry_run, compact=compact, progress=progress)
    if as_json:
        emit_json(done)
        return
    verb = "Would delete" if dry_run else "Deleted"
    say(
        f"{verb} {plural(done.deleted_pages, 'page')} ({size(done.deleted_bytes)}); "
        f"{plural(done.live_pages, 'page')} ({size(done.live_bytes)}) in use."
    )
    notes = [
        (done.reencoded_pages, f"Re-encoded {plural(done.reencoded_pages, 'page')} whose bases were pruned."),
        (done.returned_bytes, f"{'Would give' if dry_run else 'Gave'} back {size(done.returned_bytes)}."),
        (done.reusable_bytes and not compact, f"{size(done.reusable_bytes)} is reusable; --compact gives it back."),
        (done.pending_bytes, f"{size(done.pending_bytes)} is held for writes under way."),
        *((True, f"If the writer of {head} was killed, commit to it or delete it.") for head in done.pending_heads),
    ]
    say(*(note for applies, note in notes if applies))
