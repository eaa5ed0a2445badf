"""The verb `series`: parts of a state over a run, as a table, CSV or JSON."""

import csv
import sys
from collections.abc import Sequence
from itertools import islice
from typing import Any, NamedTuple

import click

from pagestore import NotFoundError, UsageError
from pagestore.analysis.tables import cells_of, plain_series
from pagestore.cli.options import json_option, open_store, step_range, store_argument
from pagestore.cli.output import emit_json, printable, sim_time, table
from pagestore.cli.points import find_run
from pagestore.history.lookup import list_checkpoints
from pagestore.history.series import MISSING, thinned
from pagestore.history.stored_checkpoint import StoredCheckpoint
from pagestore.run import view_of
from pagestore.values.path_text import parse_path
from pagestore.values.paths import no_such_path

_MOST_COLUMNS_FOR_A_PATH = 8  # in a table. A value with more is shown by its first few.
_MOST_CHARACTERS = 60
_FORMULA_STARTS = "=", "+", "-", "@", "\t", "\r", "\n"


class _Row(NamedTuple):
    checkpoint: StoredCheckpoint
    values: dict[str, Any]  # by the text of their paths, without those that the state does not have


@click.command()
@store_argument
@click.argument("name", metavar="RUN")
@click.argument("texts", metavar="PATH...", nargs=-1, required=True)
@click.option("--from", "start", type=int, metavar="STEP", help="From this step on.")
@click.option("--to", "through", type=int, metavar="STEP", help="Up to and including this step.")
@click.option("--every", type=click.IntRange(1, 2**62), metavar="N", help="Only the steps that are multiples of N.")
@click.option("--csv", "as_csv", is_flag=True, help="Print CSV, with a column for each number.")
@json_option
def series(
    location: str,
    name: str,
    texts: tuple[str, ...],
    start: int | None,
    through: int | None,
    every: int | None,
    as_csv: bool,
    as_json: bool,
) -> None:
    """Print parts of the state at each checkpoint of a run.

    A PATH is written as energy, agents.17.x, 'fields.u[5, 10:20]' or 'people[:].wealth'. Only the pages that hold those
    parts are read, and the engine's code is not needed.

    \b
    Examples:
      pagestore series runs.pages baseline energy 'fields.u[64, 64]'
      pagestore series runs.pages baseline 'people[:].wealth' --every 10 --csv > wealth.csv
    """
    if as_csv and as_json:
        raise UsageError("give --csv or --json, not both")
    paths = {text: parse_path(text) for text in texts}
    start, stop, _ = step_range(start, through, None, everything=True)
    checkpoints = thinned(list_checkpoints(view_of(find_run(open_store(location), name)), start, stop), every)
    rows = [
        _Row(checkpoint, {text: value for text, value in zip(paths, values, strict=True) if value is not MISSING})
        for checkpoint, values in plain_series(checkpoints, list(paths.values()))
    ]
    for text, path in paths.items():
        if rows and not any(text in row.values for row in rows):
            raise NotFoundError(f"{no_such_path(path)} in any of those checkpoints of run {name!r}")
    rows = [row for row in rows if row.values]
    if as_json:
        emit_json([{"step": at.step, "time": at.time, "values": values} for at, values in rows])
    elif as_csv:
        _print_csv(rows, list(paths))
    else:
        _print_table(rows, list(paths))


def _columns(rows: list[_Row], text: str) -> dict[str, dict[int, Any]]:
    """The columns that the values at one path spread over, each with its cells by their row."""
    columns: dict[str, dict[int, Any]] = {}
    for number, row in enumerate(rows):
        for title, cell in cells_of(text, row.values[text]) if text in row.values else ():
            columns.setdefault(title, {})[number] = cell
    return columns or {text: {}}


def _print_csv(rows: list[_Row], texts: Sequence[str]) -> None:
    columns = [column for text in texts for column in _columns(rows, text).items()]
    shown = printable if sys.stdout.isatty() else str

    def field(cell: Any) -> Any:
        if type(cell) is not str:
            return cell
        # Spreadsheets would run it as a formula. They take a leading apostrophe to mean text.
        is_formula = cell.startswith(_FORMULA_STARTS) or cell.lstrip().startswith(_FORMULA_STARTS)
        return shown("'" * is_formula + cell)

    writer = csv.writer(sys.stdout, quoting=csv.QUOTE_NONNUMERIC, lineterminator="\n")
    # A state often has a step or a time of its own.
    writer.writerow(["step", "time", *(field("state." * (title in ("step", "time")) + title) for title, _ in columns)])
    for number, (at, _) in enumerate(rows):
        writer.writerow([at.step, at.time, *(field(cells.get(number)) for _, cells in columns)])


def _print_table(rows: list[_Row], texts: Sequence[str]) -> None:
    columns: list[tuple[str, dict[int, Any]]] = []
    for text in texts:
        firsts = [list(islice(cells_of(text, row.values.get(text)), _MOST_COLUMNS_FOR_A_PATH + 1)) for row in rows]
        if len({title for cells in firsts for title, _ in cells}) <= _MOST_COLUMNS_FOR_A_PATH:
            columns += _columns(rows, text).items()
        else:
            columns.append(
                (text, {at: _first_few(cells) for at, cells in enumerate(firsts) if text in rows[at].values})
            )
    table(
        [">STEP", ">TIME", *(">" + printable(title) for title, _ in columns)],
        (
            [at.step, sim_time(at.time), *(_brief(cells.get(number)) for _, cells in columns)]
            for number, (at, _) in enumerate(rows)
        ),
    )


def _first_few(cells: list[tuple[str, Any]]) -> str:
    return ", ".join(str(_brief(cell)) for _, cell in cells[:4]) + ", ..." * (len(cells) > 4)


def _brief(cell: Any) -> str | None:
    text = None if cell is None else f"{cell:.8g}" if type(cell) is float else str(cell)
    return text if text is None or len(text) <= _MOST_CHARACTERS else text[: _MOST_CHARACTERS - 3] + "..."
