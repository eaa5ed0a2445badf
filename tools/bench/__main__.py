"""The benchmarks' command line."""

import importlib

import click

from tools.bench.measure import machine

SUITES = [
    "states",
    "objects",
    "engines",
    "shapes",
    "fields",
    "history",
    "calls",
    "driver",
    "scale",
    "features",
    "commands",
    "s3",
    "folder",
    "mesa",
    "reading",
    "mpi",
]


@click.command()
@click.argument("suite", type=click.Choice(SUITES), default="states")
@click.argument("only", nargs=-1)
@click.option("--scale", default=1.0, help="Multiplies the size of the inputs.")
def main(suite: str, only: tuple[str, ...], scale: float) -> None:
    """Run a SUITE, or ONLY some of its rows, and print Markdown tables. Files go under $TMPDIR."""
    print(machine(), end="\n\n", flush=True)
    importlib.import_module(f"tools.bench.{suite}").run(scale, *only)


if __name__ == "__main__":
    main()
