"""One HTML page about a store. It has no script and loads nothing, and is built as a tree, so names stay text."""

import math
import os
from pathlib import Path
from xml.etree.ElementTree import Element, tostring

from pagestore.maintenance.report_costs import Branch, Costs, measure_costs
from pagestore.maintenance.usage import Usage, measure
from pagestore.pages.backend import Backend, Progress, no_progress
from pagestore.support.markup import tag
from pagestore.support.units import plural, size
from pagestore.support.user_files import new_file

_COLOURS = ["#2a78d6", "#e0661b", "#1b9e77", "#b84fc2", "#c99a06", "#d6405c", "#1aa3b8", "#7d8590"]
_MOST_PARTS, _MOST_POINTS = 25, 400
_WIDTH, _HEIGHT, _LEFT, _RIGHT, _TOP, _BOTTOM = 960, 320, 76, 24, 12, 44
_STYLE = """
:root { color-scheme: light dark; --faint: #8883; --dim: #79808a; }
body { font: 15px/1.5 system-ui, sans-serif; max-width: 1040px; margin: 2rem auto; padding: 0 1rem; }
h1 { font-size: 1.4rem; overflow-wrap: anywhere; }
h2 { font-size: 1.1rem; margin: 2.2rem 0 0; }
p, small, th { color: var(--dim); font-weight: normal; }
p { margin: .2rem 0 .8rem; }
.totals { display: flex; flex-wrap: wrap; gap: .5rem 3rem; }
.totals b { display: block; font-size: 1.5rem; }
table { width: 100%; border-collapse: collapse; font-variant-numeric: tabular-nums; }
th, td { padding: .3rem .6rem; border-bottom: 1px solid var(--faint); text-align: right; white-space: nowrap; }
th:first-child, td:first-child { text-align: left; white-space: normal; overflow-wrap: anywhere; }
td small { display: block; }
.track { width: 24%; }
.track div { height: .6rem; min-width: .3rem; border-radius: .2rem; }
svg { width: 100%; font-size: 12px; }
svg text { fill: var(--dim); }
svg line { stroke: var(--faint); }
svg polyline { fill: none; stroke-width: 2; stroke-linejoin: round; }
.legend span { margin-right: 1.2rem; overflow-wrap: anywhere; }
"""


def write_report(backend: Backend, path: str | os.PathLike[str], progress: Progress = no_progress) -> None:
    usage, costs = measure(backend, progress), measure_costs(backend, progress)
    runs = [branch for branch in costs.branches if not branch.listing.is_tag]
    charted = sorted(runs, key=lambda run: -run.growth[-1][1] if run.growth else 0)[: len(_COLOURS)]
    charted = [run for run in runs if run.growth and any(run is other for other in charted)]
    colours = {run.listing.name: colour for run, colour in zip(charted, _COLOURS, strict=False)}
    policy = {"http-equiv": "Content-Security-Policy", "content": "default-src 'none'; style-src 'unsafe-inline'"}
    head = tag(
        "head",
        tag("meta", charset="utf-8"),
        Element("meta", policy),
        tag("meta", name="viewport", content="width=device-width, initial-scale=1"),
        tag("title", f"pagestore: {backend.location}"),
        tag("style", _STYLE),
    )
    body = tag(
        "body",
        tag("h1", backend.location),
        _totals(usage, len(runs)),
        tag("h2", "Runs and forks"),
        tag("p", "Logical bytes count each state whole and uncompressed. Own bytes are what deleting would free."),
        _runs(costs.branches, usage, colours),
        tag("h2", "Growth"),
        tag("p", "Stored bytes of each run's checkpoints up to a step, with what a fork shares with its origin."),
        *_growth(charted, colours, len(runs)),
        tag("h2", "What costs the most"),
        tag("p", "Stored bytes over all runs and steps. A page counts for the part that first used it."),
        _parts(costs),
    )
    page = "<!doctype html>\n" + tostring(tag("html", head, body, lang="en"), "unicode", method="html")
    with new_file(Path(path), overwrite=True) as stream:
        stream.write(page.encode("utf-8", "backslashreplace"))


def _totals(usage: Usage, runs: int) -> Element:
    figures = {
        "runs": f"{runs:,}",
        "checkpoints": f"{usage.checkpoints:,}",
        "logical": size(usage.logical_bytes),
        "stored": size(usage.stored_bytes),
        "logical to stored": f"{usage.logical_bytes / (usage.stored_bytes or 1):,.1f} : 1",
    }
    return tag("div", *(tag("div", tag("b", v), tag("small", k)) for k, v in figures.items()), class_="totals")


def _table(header: list[str], rows: list[list[Element | str]]) -> Element:
    body = [tag("tr", *(tag("td", cell) if isinstance(cell, str) else cell for cell in row)) for row in rows]
    return tag("table", tag("tr", *(tag("th", title) for title in header)), *body)


def _bar(start: float, stop: float, colour: str) -> Element:
    style = f"margin-left: {start:.1%}; width: {stop - start:.1%}; background: {colour}"
    return tag("td", tag("div", style=style), class_="track")


def _runs(branches: list[Branch], usage: Usage, colours: dict[str, str]) -> Element:
    used = {(row.name, row.is_tag): row for row in usage.runs}
    spans = []
    for branch in branches:
        origin, last = branch.listing.origin, branch.listing.step or 0
        spans.append((min(origin.step if origin else branch.growth[0][0] if branch.growth else last, last), last))
    low, high = min((first for first, _ in spans), default=0), max((last for _, last in spans), default=0)
    rows: list[list[Element | str]] = []
    for branch, (first, last) in zip(branches, spans, strict=True):
        run = branch.listing
        if (row := used.get((run.name, run.is_tag))) is None:  # It was made while the store was being measured.
            continue
        name = tag("td", tag("b", tag("bdi", run.name)), style=f"padding-left: {0.6 + min(branch.depth, 12) * 1.3}rem")
        if run.origin:
            name.append(tag("small", f"└ {'tag' if run.is_tag else 'fork'} of {run.origin.run} at {run.origin.step}"))
        colour = "var(--dim)" if run.is_tag else colours.get(run.name, "var(--dim)")
        bar = _bar((first - low) / (high - low or 1), (last - low) / (high - low or 1), colour)
        steps = f"{first} to {last}" if first != last else str(last)
        sizes = map(size, (row.logical_bytes, row.stored_bytes, row.own_bytes))
        rows.append([name, bar, steps, f"{run.checkpoints:,}", f"{run.events:,}", *sizes])
    return _table(["Run", "", "Steps", "Checkpoints", "Events", "Logical", "Stored", "Own"], rows)


def _growth(runs: list[Branch], colours: dict[str, str], total: int) -> list[Element]:
    if not runs:
        return [tag("p", "There is no checkpoint yet.")]
    low, high = min(run.growth[0][0] for run in runs), max(run.growth[-1][0] for run in runs)
    most = max(run.growth[-1][1] for run in runs)
    unit = 1024 ** int(math.log(most, 1024))
    byte_tick, step_tick = _tick(most / unit / 5) * unit, max(int(_tick((high - low or 1) / 8)), 1)
    byte_ticks = math.ceil(most / byte_tick)
    top: float = byte_tick * byte_ticks

    def x(step: int) -> float:
        return round(_LEFT + (step - low) / (high - low or 1) * (_WIDTH - _LEFT - _RIGHT), 1)

    def y(count: float) -> float:
        return round(_HEIGHT - _BOTTOM - count / top * (_HEIGHT - _TOP - _BOTTOM), 1)

    chart = tag("svg", viewBox=f"0 0 {_WIDTH} {_HEIGHT}", role="img", aria_label="Stored bytes by step")
    for count in (number * byte_tick for number in range(byte_ticks + 1)):
        chart.append(tag("line", x1=_LEFT, x2=_WIDTH - _RIGHT, y1=y(count), y2=y(count)))
        chart.append(tag("text", size(count), x=_LEFT - 8, y=y(count) + 4, text_anchor="end"))
    for step in range(low + -low % step_tick, high + 1, step_tick):
        chart.append(tag("text", f"{step:,}", x=x(step), y=y(0) + 18, text_anchor="middle"))
    chart.append(tag("text", "step", x=(_LEFT + _WIDTH - _RIGHT) / 2, y=_HEIGHT - 4, text_anchor="middle"))
    for run in reversed(runs):  # An origin is drawn over the forks that share its past.
        name, (last_step, last_count) = run.listing.name, run.growth[-1]
        points = [*run.growth[:: math.ceil(len(run.growth) / _MOST_POINTS)], run.growth[-1]]
        line = " ".join(f"{x(step)},{y(count)}" for step, count in points)
        chart.append(tag("polyline", tag("title", name), points=line, stroke=colours[name]))
        chart.append(tag("circle", cx=x(last_step), cy=y(last_count), r=3.5, fill=colours[name]))
    legend = [tag("span", f"● {name}", style=f"color: {colour}") for name, colour in colours.items()]
    if total > len(runs):
        legend.append(tag("span", f"and {plural(total - len(runs), 'smaller run')} not drawn"))
    return [chart, tag("p", *legend, class_="legend")]


def _tick(least: float) -> float:
    """The first of 1, 2, 5, 10, 20 and so on, at any scale, that is at least this."""
    power = 10.0 ** math.floor(math.log10(least))
    return next(factor * power for factor in (1, 2, 5, 10) if factor * power >= least)


def _parts(costs: Costs) -> Element:
    parts, total = costs.stored.most_common(_MOST_PARTS), costs.stored.total()
    if others := len(costs.stored) - len(parts):
        parts.append((plural(others, "other part"), total - sum(count for _, count in parts)))
    rows: list[list[Element | str]] = [
        [
            part,
            _bar(0, count / total, _COLOURS[0]),
            f"{count / total:.1%}",
            size(count),
            size(costs.largest[part]) if part in costs.largest else "",
        ]
        for part, count in parts
    ]
    return _table(["Part", "", "Share", "Stored", "In one state, at most"], rows)
