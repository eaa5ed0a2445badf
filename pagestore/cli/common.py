"""What all verbs share: opening a store, naming a point, output, progress, confirmation and failure.

A verb prints with `say`, `table` and `emit_json`, and fails by raising a `PagestoreError`.
"""

import dataclasses
import datetime
import json
import math
import os
import re
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from typing import Any, NamedTuple, NoReturn, TypeVar

import click
import msgspec

import pagestore
from pagestore import Checkpoint, NotFoundError, PagestoreError, Run, Store, UsageError
from pagestore.pages.backend import Progress, no_progress
from pagestore.support.units import plural
from pagestore.values.path_text import parse_path

FAILED, MISUSED, INTERRUPTED, PIPE_CLOSED = 1, 2, 130, 141

Verb = TypeVar("Verb", bound=Callable[..., Any])

_SINGLE_HOST = "pagestore.single_host"
_SHARED = "pagestore.shared"
_RUN_AND_STEP = re.compile(r"(?P<run>.+)@((?P<step>-?[0-9]{1,19})(?P<back>~*))?", re.DOTALL)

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


def store_argument(verb: Verb) -> Verb:
    """STORE, passed as `location`, and --single-host, which `open_store` obeys."""
    return click.argument("location", metavar="STORE")(single_host_option(verb))


def open_store(location: str, *, write: bool = False, create: bool = False) -> Store:
    """Read-only unless told otherwise. It is closed when the verb ends."""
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


class Point(NamedTuple):
    """A run with or without a step, or a tag, in which case `run` is None."""

    name: str
    run: Run | None
    step: int | None
    tagged: Checkpoint | None = None
    corrections: int = 0  # how many to go back, within the step

    def checkpoint(self, time: float | None = None) -> Checkpoint:
        if self.run is None:
            if time is not None:
                raise UsageError("a tag names one checkpoint, so it takes no time")
            assert self.tagged is not None
            return self.tagged
        found = self.run.checkpoint(self.step, time=time)
        for done in range(self.corrections):
            if found.corrected is None:
                raise NotFoundError(f"step {found.step} of {self.name!r} has {plural(done, 'correction')}")
            found = found.corrected
        return found

    def require_run(self) -> Run:
        if self.run is None:
            raise UsageError(f"@{self.name} is a tag, and this needs a run")
        if self.corrections:
            raise UsageError("a state before a correction can only be read; export it, or undo the correction")
        return self.run


def find_point(store: Store, text: str) -> Point:
    """Reads RUN@STEP, @TAG or RUN, in that order, and takes the first that exists.

    So a run's name may hold "@" anywhere, and RUN@ always means that run with no step. Each "~" after a step
    goes back one correction.
    """
    misses = []
    if match := _RUN_AND_STEP.fullmatch(text):
        try:
            step = None if match["step"] is None else int(match["step"])
            return Point(
                match["run"], store.run(match["run"], create=False), step, corrections=len(match["back"] or "")
            )
        except NotFoundError as error:
            misses.append(error)
    if text.startswith("@") and len(text) > 1:
        try:
            checkpoint = store.tagged(text[1:])
            return Point(text[1:], None, checkpoint.step, checkpoint)
        except NotFoundError as error:
            misses.append(error)
    try:
        return Point(text, store.run(text, create=False), None)
    except NotFoundError as error:
        hint = "a point is RUN, RUN@STEP with a whole number, or @TAG, and " if "@" in text else ""
        raise NotFoundError(f"{[*misses, error][0]}; {hint}`pagestore ls` lists what it has") from None


def find_run(store: Store, name: str) -> Run:
    try:
        return store.run(name, create=False)
    except NotFoundError as error:
        hint = "a run's name goes here, with no step or tag, and " * ("@" in name)
        raise NotFoundError(f"{error}; {hint}`pagestore ls` lists what it has") from None


path_option = click.option(
    "--path",
    metavar="PATH",
    callback=lambda _context, _option, text: parse_path(text),
    help="Only this part of the state: fields.u, agents.17, 'u[5, 10:20]' or \"['a.b'][0]\".",
)


def printable(text: object) -> str:
    """Text from a store or a user, with whatever could steer a terminal written as an escape."""
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in str(text))


def say(*lines: object, err: bool = False) -> None:
    """Print each argument as one line."""
    for line in lines:
        click.echo(printable(line), err=err)


def table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    """Aligned columns, to the right for a title that starts with ">". None shows as a dash."""
    cells = [[title.removeprefix(">") for title in header]]
    cells += [["-" if cell is None else printable(cell) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    pads = [str.rjust if title.startswith(">") else str.ljust for title in header]
    for row in cells:
        click.echo("  ".join(pad(cell, width) for pad, cell, width in zip(pads, row, widths, strict=True)).rstrip())


def emit_json(value: object) -> None:
    """Print a report as one JSON document. Dataclasses, structs and named tuples become objects."""
    click.echo(json.dumps(_plain(value), indent=2, allow_nan=False))


def _plain(value: Any) -> Any:
    if dataclasses.is_dataclass(value):
        value = {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    elif isinstance(value, msgspec.Struct):
        value = msgspec.structs.asdict(value)
    elif isinstance(value, tuple) and hasattr(value, "_asdict"):
        value = value._asdict()
    if isinstance(value, Mapping):
        return {str(key): _plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return list(map(_plain, value))
    if isinstance(value, datetime.datetime):
        return value.isoformat()
    if isinstance(value, bytes):
        return value.hex()
    if value is None or isinstance(value, str | int) or (isinstance(value, float) and math.isfinite(value)):
        return value
    return str(value)


@contextmanager
def progress_bars() -> Iterator[Progress]:
    """A `Progress` that draws a bar for each phase on a terminal, and does nothing elsewhere."""
    if not sys.stderr.isatty():
        yield no_progress
        return
    from rich import progress as bars
    from rich.console import Console

    columns = bars.TextColumn("{task.description}", markup=False), bars.BarColumn(), bars.MofNCompleteColumn()
    display = bars.Progress(
        *columns, bars.TimeElapsedColumn(), console=Console(stderr=True), transient=True, redirect_stdout=False
    )
    tasks: dict[str, bars.TaskID] = {}

    def advance(phase: str, done: int, total: int | None) -> None:
        if phase not in tasks:
            tasks[phase] = display.add_task(printable(phase), total=total)
        display.update(tasks[phase], completed=done, total=total)

    with display:
        yield advance


def confirmed(what_goes: str, *, yes: bool, dry_run: bool) -> bool:
    """Whether to go ahead: False in a dry run, and an error unless the user agrees or gave --yes."""
    if dry_run or yes:
        return not dry_run
    if not sys.stdin.isatty():
        raise UsageError(f"{what_goes}. Pass --yes to go ahead, or --dry-run to look first")
    if not click.confirm(f"{printable(what_goes[:1].upper() + what_goes[1:])}. Go ahead?", err=True):
        fail("nothing was changed", FAILED)
    return True


def fail(message: object, status: int = FAILED) -> NoReturn:
    say(f"pagestore: {message}", err=True)
    raise click.exceptions.Exit(status)


@contextmanager
def failures_reported() -> Iterator[None]:
    """The one place where a failure becomes a line of text and an exit status."""
    try:
        yield
    except BrokenPipeError:
        with suppress(OSError):  # Or Python would complain when it flushes the closed pipe at exit.
            os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        raise click.exceptions.Exit(PIPE_CLOSED) from None
    except (KeyboardInterrupt, click.Abort):
        fail("interrupted; the store is as its last commit left it", INTERRUPTED)
    except (NotFoundError, UsageError) as error:
        fail(error, MISUSED)
    except PagestoreError as error:
        fail(error)
    except MemoryError:
        fail("out of memory; try a smaller part, with --path or a range of steps")
    except OSError as error:
        cause = f"{error.filename}: {error.strerror}" if error.filename else error
        fail(
            cause, MISUSED if isinstance(error, FileNotFoundError | IsADirectoryError | NotADirectoryError) else FAILED
        )
