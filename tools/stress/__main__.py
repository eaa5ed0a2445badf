"""Runs one scenario, or all of them, and prints what it counted. A fault ends it with a traceback and a status of 1."""

from collections import Counter
from collections.abc import Callable
from contextlib import nullcontext
from typing import NamedTuple

import click

from tools.stress.crowd import run_crowd, run_threads
from tools.stress.disk import run_disk, run_tmpfs
from tools.stress.fuzz import run_fuzz
from tools.stress.groups import run_groups
from tools.stress.kills import run_kills
from tools.stress.machine import run_machine
from tools.stress.outages import run_outages
from tools.stress.overlaps import run_overlaps
from tools.stress.pages import run_pages
from tools.stress.programme import FULL, run_programme
from tools.stress.repeats import run_repeats
from tools.stress.sites import BACKENDS, NewSite, low_limits, sites
from tools.stress.solver import run_solver


class Scenario(NamedTuple):
    run: Callable[[NewSite, int, int], Counter[str]]
    backends: tuple[str, ...]  # The first is the default.
    count: int | None  # None for every case
    about: str
    real_limits: bool = False


SCENARIOS = {
    "model": Scenario(run_machine, ("lmdb", *BACKENDS), 100, "sequences of calls, against a plain model"),
    "repeats": Scenario(run_repeats, ("lmdb", *BACKENDS), 64, "runs whose parts repeat each other"),
    "overlaps": Scenario(run_overlaps, ("lmdb", *BACKENDS), 112, "saves, copies and collections inside each other"),
    "solver": Scenario(
        run_solver, ("lmdb", "folder", "minio"), 20_000, "saves under a standing policy, with kills", True
    ),
    "kills": Scenario(
        run_kills, ("lmdb", "folder", "mounts", "minio"), 200, "kill -9s of writers, copiers and collectors"
    ),
    "groups": Scenario(run_groups, ("lmdb", "folder", "minio"), 40, "kill -9s of one rank of an MPI job", True),
    "crowd": Scenario(
        run_crowd, ("lmdb", "folder", "mounts", "minio"), 30, "seconds of writers, readers, copiers and collectors"
    ),
    "threads": Scenario(run_threads, ("lmdb", "folder", "fake-s3", "minio"), 30, "seconds of the same, as threads"),
    "pages": Scenario(
        run_pages, ("lmdb", "memory", "folder", "fake-s3", "minio"), None, "pages or packs, deleted and corrupted"
    ),
    "disk": Scenario(run_disk, ("lmdb",), 50, "stores that reach a limit on file size"),
    "tmpfs": Scenario(run_tmpfs, ("lmdb",), 50, "stores that fill a small filesystem, which it mounts"),
    "outages": Scenario(run_outages, ("fake-s3",), None, "S3 errors, one at each request"),
    "fuzz": Scenario(run_fuzz, ("memory",), 500, "altered inputs for each decoder"),
}
_LISTING = "\n".join(f"{name:8} {it.count or 'all'} {it.about}" for name, it in SCENARIOS.items())


@click.command(epilog=f"\b\nThe scenarios, each with its default count:\n{_LISTING}")
@click.argument("name", metavar="SCENARIO", type=click.Choice([*SCENARIOS, "all"]))
@click.option(
    "--backend",
    type=click.Choice(BACKENDS),
    help="fake-s3 is a bucket in memory; mounts, two caching views of a folder.",
)
@click.option("--seed", default=0, show_default=True)
@click.option("--count", "--seconds", "count", type=click.IntRange(1), help="How much of the scenario to run.")
@click.option("--real-limits", is_flag=True, help="Keep the real sizes of pages, nodes and packs, with larger states.")
@click.option("--scale", default=1.0, help="With `all`: multiply every count by this.")
@click.option("--jobs", default=2, show_default=True, help="With `all`: how many runs at a time.")
def main(
    name: str, backend: str | None, seed: int, count: int | None, real_limits: bool, scale: float, jobs: int
) -> None:
    """Put a throwaway store under faults. `all` is the full programme, on every backend or on the one given."""
    if name == "all":
        failures, items = 0, [item for item in FULL if backend in (None, item.backend)]
        for outcome in run_programme(items, seed, scale, jobs):
            click.echo(outcome.text)
            failures += not outcome.passed
        click.echo(f"{len(items) - failures} of {len(items)} runs passed")
        raise SystemExit(bool(failures))
    scenario = SCENARIOS[name]
    if backend not in (None, *scenario.backends):
        raise click.UsageError(f"{name} runs on {', '.join(sorted(set(scenario.backends)))}")
    real_limits = real_limits or scenario.real_limits
    with sites(backend or scenario.backends[0]) as new_site, nullcontext() if real_limits else low_limits():
        counts = scenario.run(new_site, seed, count or scenario.count)
    for what, number in sorted(counts.items()):
        click.echo(f"{number:>10,} {what.replace('_', ' ')}")


if __name__ == "__main__":
    main()
