"""How stores, runs and checkpoints show in a notebook. Each reads little, and needs none of the state's classes."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from itertools import islice
from typing import TYPE_CHECKING
from xml.etree.ElementTree import Element, tostring

from pagestore.checkpoint import Checkpoint
from pagestore.errors import PagestoreError
from pagestore.inspect.summary import Summary
from pagestore.inspection import meta_of, params_of
from pagestore.maintenance.usage import Listing, listings
from pagestore.markup import tag
from pagestore.units import plural

if TYPE_CHECKING:
    from pagestore.run import Run
    from pagestore.store import Store

_MOST_RUNS, _NEWEST_CHECKPOINTS = 50, 5


def store_html(store: "Store") -> str:
    """A row for each run and tag."""

    def parts() -> Iterable[Element]:
        found = listings(store.backend)
        yield _table(
            ["Name", "Step", "Time", "Checkpoints", "Events", "From"], map(_listing, islice(found, _MOST_RUNS))
        )
        if len(found) > _MOST_RUNS:
            yield tag("p", f"and {len(found) - _MOST_RUNS:,} more")

    return _shown(f"Store {store.location}", parts)


def run_html(run: "Run") -> str:
    """Its facts, its newest checkpoints, and a summary of the newest state."""

    def parts() -> Iterable[Element]:
        listing, newest = Listing.of(run.view), run.checkpoints(last=_NEWEST_CHECKPOINTS)
        holds = f"{plural(listing.checkpoints, 'checkpoint')}, {plural(listing.events, 'event')}"
        facts = {"Holds": holds, "From": _origin(listing), "Params": params_of(run), "Policy": listing.retention}
        yield _facts(facts)
        if newest:
            rows = ([each.step, each.time, _saved(each), meta_of(each)] for each in newest)
            yield _table(["Step", "Time", "Saved", "Meta"], rows)
            yield _tree(newest[-1].summary(depth=3), is_open=True)

    return _shown(f"Run {run.name}", parts)


def checkpoint_html(checkpoint: Checkpoint, run_name: str) -> str:
    """Its facts, and a summary of its state whose parts open on a click."""

    def parts() -> Iterable[Element]:
        yield _facts({"Time": checkpoint.time, "Saved": _saved(checkpoint), "Meta": meta_of(checkpoint)})
        yield _tree(checkpoint.summary(depth=3), is_open=True)

    return _shown(f"Checkpoint at step {checkpoint.step} of {run_name}", parts)


def _shown(title: str, parts: Callable[[], Iterable[Element]]) -> str:
    """A handle that was closed, or whose checkpoint is gone, still shows what it is, and why it has no more to show."""
    page = tag("div", tag("p", tag("b", title)))
    try:
        page.extend(list(parts()))
    except PagestoreError as error:
        page.append(tag("p", str(error)))
    return str(tostring(page, "us-ascii", method="html"), "ascii")


def _listing(listing: Listing) -> list[object]:
    name = "@" * listing.is_tag + listing.name
    return [name, listing.step, listing.time, f"{listing.checkpoints:,}", f"{listing.events:,}", _origin(listing)]


def _origin(listing: Listing) -> str | None:
    return f"{listing.origin.run}@{listing.origin.step}" if listing.origin else None


def _saved(checkpoint: Checkpoint) -> str:
    return f"{checkpoint.created.astimezone():%Y-%m-%d %H:%M:%S}"


def _facts(facts: Mapping[str, object]) -> Element:
    rows = [tag("tr", tag("th", title), tag("td", str(value))) for title, value in facts.items() if value is not None]
    return tag("table", *rows)


def _table(titles: Sequence[str], rows: Iterable[Sequence[object]]) -> Element:
    body = (tag("tr", *(tag("td", "" if cell is None else str(cell)) for cell in row)) for row in rows)
    return tag("table", tag("thead", tag("tr", *(tag("th", title) for title in titles))), tag("tbody", *body))


def _tree(summary: Summary, *, is_open: bool = False) -> Element:
    line = tag("code", f"{summary.key}: {summary.text}")
    if not summary.parts:
        return tag("div", line)
    more = (summary.length or 0) - len(summary.parts)
    parts = [*map(_tree, summary.parts), *[tag("div", f"and {more:,} more")] * bool(more)]
    inside = tag("div", *parts, style="margin-left: 1.5em")
    return tag("details", tag("summary", line), inside, **({"open": "open"} if is_open else {}))
