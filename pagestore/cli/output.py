"""How verbs speak: lines, tables, JSON, progress bars, confirmation and failure.

A verb prints with `say`, `table` and `emit_json`, and fails by raising a `PagestoreError`.
"""

import dataclasses
import datetime
import json
import math
import os
import sys
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from typing import Any, NoReturn

import click
import msgspec

from pagestore import NotFoundError, PagestoreError, UsageError
from pagestore.pages.backend import Progress, no_progress

FAILED, MISUSED, INTERRUPTED, PIPE_CLOSED = 1, 2, 130, 141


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
    """End the verb with this message on standard error, and this exit status."""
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


def finish(facts: dict[str, Any], sentence: str, as_json: bool) -> None:
    """End a verb with its facts as JSON, or else with one sentence."""
    if as_json:
        emit_json(facts)
    else:
        say(sentence)


def say_if_cut(shown: int, last: int | None, total: int) -> None:
    """Say so if a listing has stopped at its `last` entries, out of the run's `total`."""
    if shown == last and total > shown:
        say(f"(the newest {shown:,}; the run has {total:,}, and --all lists them)", err=True)


def local_time(moment: datetime.datetime | None) -> str | None:
    return f"{moment.astimezone():%Y-%m-%d %H:%M:%S}" if moment else None


def sim_time(time: float | None) -> str | None:
    return None if time is None else f"{time:.12g}"
