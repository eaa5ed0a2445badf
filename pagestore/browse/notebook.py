"""How stores, runs and checkpoints show in a notebook. Each reads little, and needs none of the state's classes."""

import datetime
from collections.abc import Callable, Iterable, Mapping, Sequence
from itertools import islice
from xml.etree.ElementTree import Element, tostring

from pagestore.browse.records import meta_of, params_in
from pagestore.errors import PagestoreError
from pagestore.history.lookup import list_checkpoints
from pagestore.history.stored_checkpoint import StoredCheckpoint
from pagestore.history.writing.open_run import OpenRun
from pagestore.inspect.summary import Summary, summarise_state
from pagestore.maintenance.usage import HeadOverview, listings
from pagestore.pages.backend import Backend
from pagestore.support.markup import tag
from pagestore.support.units import plural

_MOST_RUNS, _NEWEST_CHECKPOINTS = 50, 5


def store_html(backend: Backend) -> str:
    """A row for each run and tag."""

    def parts() -> Iterable[Element]:
        found = listings(backend)
        yield _table(
            ["Name", "Step", "Time", "Checkpoints", "Events", "From"], map(_listing, islice(found, _MOST_RUNS))
        )
        if len(found) > _MOST_RUNS:
            yield tag("p", f"and {len(found) - _MOST_RUNS:,} more")

    return _shown(f"Store {backend.location}", parts)


def run_html(run: OpenRun) -> str:
    """Its facts, its newest checkpoints, and a summary of the newest state."""

    def parts() -> Iterable[Element]:
        listing, newest = HeadOverview.of(run.view), list_checkpoints(run.view, last=_NEWEST_CHECKPOINTS)
        holds = f"{plural(listing.checkpoints, 'checkpoint')}, {plural(listing.events, 'event')}"
        facts = {
            "Holds": holds,
            "From": _origin(listing),
            "Params": run.view.read(params_in),
            "Policy": listing.retention,
        }
        yield _facts(facts)
        if newest:
            rows = ([each.step, each.time, _saved(each), meta_of(each)] for each in newest)
            yield _table(["Step", "Time", "Saved", "Meta"], rows)
            yield _state(newest[-1])

    return _shown(f"Run {run.name}", parts)


def checkpoint_html(checkpoint: StoredCheckpoint) -> str:
    """Its facts, and a summary of its state whose parts open on a click."""

    def parts() -> Iterable[Element]:
        yield _facts({"Time": checkpoint.time, "Saved": _saved(checkpoint), "Meta": meta_of(checkpoint)})
        yield _state(checkpoint)

    return _shown(f"Checkpoint at step {checkpoint.step} of {checkpoint.view.name}", parts)


def _shown(title: str, parts: Callable[[], Iterable[Element]]) -> str:
    """A handle that was closed, or whose checkpoint is gone, still shows what it is, and why it has no more to show."""
    page = tag("div", tag("p", tag("b", title)))
    try:
        page.extend(list(parts()))
    except PagestoreError as error:
        page.append(tag("p", str(error)))
    return str(tostring(page, "us-ascii", method="html"), "ascii")


def _listing(listing: HeadOverview) -> list[object]:
    name = "@" * listing.is_tag + listing.name
    return [name, listing.step, listing.time, f"{listing.checkpoints:,}", f"{listing.events:,}", _origin(listing)]


def _origin(listing: HeadOverview) -> str | None:
    return f"{listing.origin.run}@{listing.origin.step}" if listing.origin else None


def _saved(checkpoint: StoredCheckpoint) -> str:
    return f"{datetime.datetime.fromtimestamp(checkpoint.entry.created):%Y-%m-%d %H:%M:%S}"


def _facts(facts: Mapping[str, object]) -> Element:
    rows = [tag("tr", tag("th", title), tag("td", str(value))) for title, value in facts.items() if value is not None]
    return tag("table", *rows)


def _table(titles: Sequence[str], rows: Iterable[Sequence[object]]) -> Element:
    body = (tag("tr", *(tag("td", "" if cell is None else str(cell)) for cell in row)) for row in rows)
    return tag("table", tag("thead", tag("tr", *(tag("th", title) for title in titles))), tag("tbody", *body))


def _state(checkpoint: StoredCheckpoint) -> Element:
    return _tree(checkpoint.read_state(lambda root: summarise_state(root, (), depth=3, items=20)), is_open=True)


def _tree(summary: Summary, *, is_open: bool = False) -> Element:
    line = tag("code", f"{summary.key}: {summary.text}")
    if not summary.parts:
        return tag("div", line)
    more = (summary.length or 0) - len(summary.parts)
    parts = [*map(_tree, summary.parts), *[tag("div", f"and {more:,} more")] * bool(more)]
    inside = tag("div", *parts, style="margin-left: 1.5em")
    return tag("details", tag("summary", line), inside, **({"open": "open"} if is_open else {}))
