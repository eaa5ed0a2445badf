"""The `pagestore` command. A verb's module is imported only when the verb is used."""

import io
import sys
from importlib import import_module
from typing import Any

import click

from pagestore.cli.output import failures_reported

# Each section of the help, with its verbs as "module:attribute".
_SECTIONS = {
    "Try it": {"demo": "demo:demo"},
    "Look": {
        "ls": "listing:ls",
        "log": "listing:log",
        "show": "states:show",
        "diff": "states:diff",
        "series": "series:series",
        "journal": "records:journal",
        "decisions": "records:decisions",
        "outbox": "records:outbox",
        "du": "space:du",
        "report": "space:report",
    },
    "Change": {
        "fork": "change:fork",
        "rewind": "change:rewind",
        "tag": "change:tag",
        "prune": "retention:prune",
        "policy": "retention:policy",
        "delete": "change:delete",
        "undo": "change:undo",
        "gc": "space:gc",
    },
    "Edit": {"export": "edit:export", "import": "edit:import_", "edit": "edit:edit"},
    "Share": {"pack": "share:pack", "unpack": "share:unpack", "copy": "share:copy"},
    "Mend": {"verify": "repair:verify", "salvage": "repair:salvage"},
}
_VERBS = {verb: place for section in _SECTIONS.values() for verb, place in section.items()}


class _Verbs(click.Group):
    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(_VERBS)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        return _load(cmd_name) if cmd_name in _VERBS else None

    def format_commands(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        for title, verbs in _SECTIONS.items():
            with formatter.section(title):
                formatter.write_dl([(verb.ljust(9), _load(verb).get_short_help_str(66)) for verb in verbs])

    def invoke(self, ctx: click.Context) -> Any:
        if isinstance(sys.stdout, io.TextIOWrapper):  # A name need not fit the terminal's encoding.
            sys.stdout.reconfigure(errors="backslashreplace")
        with failures_reported():
            return super().invoke(ctx)


def _load(verb: str) -> click.Command:
    module, _, attribute = _VERBS[verb].partition(":")
    command: click.Command = getattr(import_module(f"pagestore.cli.{module}"), attribute)
    return command


@click.group("pagestore", cls=_Verbs, context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(package_name="pagestore")
def main() -> None:
    """Look into, change and look after a checkpoint store.

    STORE is a folder or s3://bucket/prefix. A POINT is RUN for its newest checkpoint, RUN@STEP, or @TAG.
    The exit status is 0 if all is well, 1 for damage or a failure, and 2 for wrong usage or a thing not found.

    \b
    Examples:
      pagestore demo runs.pages
      pagestore ls runs.pages
      pagestore show runs.pages baseline@40
      pagestore prune --help
    """
