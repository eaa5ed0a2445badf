"""The arguments and options that several verbs take, and the opening of the store that they name."""

from collections.abc import Callable
from typing import Any, TypeVar

import click

import pagestore
from pagestore import Store, UsageError
from pagestore.values.path_text import parse_path

Verb = TypeVar("Verb", bound=Callable[..., Any])
_SINGLE_HOST = "pagestore.single_host"
_SHARED = "pagestore.shared"
json_option = click.option("--json", "as_json", is_flag=True, help="Print JSON.")
yes_option = click.option("--yes", "-y", is_flag=True, help="Do not ask for confirmation.")
dry_run_option = click.option("--dry-run", "-n", is_flag=True, help="Say what would happen, and change nothing.")
single_host_option = click.option(
    "--single-host",
    is_flag=True,
    expose_value=False,
    callback=lambda context, _, value: context.meta.update({_SINGLE_HOST: value}),
    help="Allow a local store on a network filesystem; no other host may open it.",
)
shared_option = click.option(
    "--shared",
    is_flag=True,
    expose_value=False,
    callback=lambda context, _, value: context.meta.update({_SHARED: value or None}),
    help="Make a new store a shared folder, which many hosts can use at once.",
)
time_option = click.option("--time", type=float, help="The last checkpoint at or before this simulated time.")
path_option = click.option(
    "--path",
    metavar="PATH",
    callback=lambda _context, _option, text: parse_path(text),
    help="Only this part of the state: fields.u, agents.17, 'u[5, 10:20]' or \"['a.b'][0]\".",
)
overwrite_option = click.option("--overwrite", is_flag=True, help="Replace FILE if it exists.")
max_bytes_option = click.option(
    "--max-bytes", type=click.IntRange(0), metavar="N", help="The most that the file may decompress to."
)
_NEWEST = 20


def store_argument(verb: Verb) -> Verb:
    """STORE, passed as `location`, and --single-host, which `open_store` obeys."""
    return click.argument("location", metavar="STORE")(single_host_option(verb))


def store_words(location: str) -> list[str]:
    """The arguments that name this verb's store again, for a command that it suggests."""
    is_single_host = click.get_current_context().meta.get(_SINGLE_HOST)
    place = f"./{location}" if location.startswith("-") else location
    return [place, "--single-host"] if is_single_host else [place]


def open_store(location: str, *, write: bool = False, create: bool = False) -> Store:
    """Open a store, read-only unless told otherwise. It is closed when the verb ends."""
    context = click.get_current_context()
    single_host = context.meta.get(_SINGLE_HOST, False)
    store = pagestore.open(
        location,
        create=create,
        readonly=not (write or create),
        single_host=single_host,
        shared=context.meta.get(_SHARED) if create else None,
    )
    return context.with_resource(store)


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
    """From `range_options`: the first step, the step to stop before, and how many of the newest entries to list."""
    if everything and last:
        raise UsageError("give --all or --last, not both")
    if start is not None and through is not None and start > through:
        raise UsageError(f"--from {start} is after --to {through}")
    return (
        start,
        None if through is None else through + 1,
        last or (None if everything or start is not None else _NEWEST),
    )
