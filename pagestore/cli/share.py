"""The verbs that move runs: pack, unpack and copy."""

import click

from pagestore.backends import refuse_remote_path
from pagestore.cli.options import (
    json_option,
    max_bytes_option,
    open_store,
    overwrite_option,
    shared_option,
    single_host_option,
    store_argument,
)
from pagestore.cli.output import emit_json, progress_bars, say
from pagestore.cli.points import find_point
from pagestore.exchange import PackedFile, PackReport
from pagestore.support.units import plural, size


@click.command()
@store_argument
@click.argument("point")
@click.argument("file")
@overwrite_option
@json_option
def pack(location: str, point: str, file: str, overwrite: bool, as_json: bool) -> None:
    """Write a run, or one checkpoint, as one portable file.

    RUN packs all that the run retains. RUN@STEP and @TAG pack that checkpoint alone.

    \b
    Examples:
      pagestore pack runs.pages baseline baseline.pack
      pagestore pack runs.pages baseline@40 step-40.pack
    """
    store = open_store(location)
    found = find_point(store, point)
    what = found.name if found.run is not None and found.step is None else found.checkpoint(None)
    with progress_bars() as progress:
        report = store.pack(what, file, overwrite=overwrite, progress=progress)
    _tell("Packed", report, as_json)


@click.command()
@store_argument
@click.argument("file")
@click.option("--as", "name", metavar="RUN", help="The run's name here, in place of the one in the file.")
@max_bytes_option
@shared_option
@json_option
def unpack(location: str, file: str, name: str | None, max_bytes: int | None, as_json: bool) -> None:
    """Add the run in a packed file to a store.

    The whole file is checked first, and no run is ever replaced. STORE is created if there is none.

    \b
    Examples:
      pagestore unpack runs.pages baseline.pack
      pagestore unpack s3://bucket/runs baseline.pack --as their-baseline
    """
    with progress_bars() as progress, PackedFile(file, max_bytes=max_bytes, progress=progress) as packed:
        report = open_store(location, write=True, create=True).unpack(packed, name, progress=progress)
    _tell("Unpacked", report, as_json)


@click.command()
@click.argument("source", metavar="SRC")
@click.argument("target", metavar="DST")
@click.option("--run", "runs", metavar="NAME", multiple=True, help="Only this run and its tags. May be repeated.")
@single_host_option
@shared_option
@json_option
def copy(source: str, target: str, runs: tuple[str, ...], as_json: bool) -> None:
    """Copy runs to another store, sending only what it lacks.

    It can be run again, after an interruption or to catch up. Checkpoints that DST has pruned come back, unless its run
    has a standing policy. A run that has diverged in DST stays as it is. DST is created if there is none.

    \b
    Examples:
      pagestore copy /scratch/runs.pages s3://bucket/runs
      pagestore copy s3://bucket/runs local.pages --run baseline
      pagestore copy local.pages /project/runs.pages --shared
    """
    refuse_remote_path(target, strictly=True)
    store = open_store(source)
    for name in runs:  # Before the target is created.
        store.run(name, create=False)
    with progress_bars() as progress:
        report = store.copy_to(open_store(target, write=True, create=True), runs or None, progress=progress)
    if as_json:
        emit_json(report)
    else:
        say(
            f"Copied {plural(len(report.runs), 'run')} and {plural(len(report.tags), 'tag')}; "
            f"{plural(len(report.up_to_date), 'run')} needed nothing. "
            f"Sent {plural(report.sent_pages, 'page')} ({size(report.sent_bytes)}) and reused {report.reused_pages:,}.",
            *(
                f"Run {name!r} has a standing policy there, so the checkpoints that it lacks were left out. "
                "To bring them back, clear it with `pagestore policy --clear` and copy again."
                for name in report.held_back
            ),
            *(
                f"The events of run {name!r} were left out, since they end before its journal there begins. "
                "Keep the source if you need them."
                for name in report.without_events
            ),
            *(f"The tag {name!r} is damaged, and was left out." for name in report.unreadable_tags),
        )


def _tell(verb: str, report: PackReport, as_json: bool) -> None:
    if as_json:
        emit_json(report)
    else:
        say(
            f"{verb} run {report.run!r} up to step {report.step}: {plural(report.checkpoints, 'checkpoint')}, "
            f"{plural(report.pages, 'page')}, {size(report.file_bytes)}."
        )
