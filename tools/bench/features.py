"""Each feature at a usual size and at ten times that, through Python and through the command.

Work that grows in proportion takes ten times as long at ten times the size, and work that is quadratic a hundred.
"""

import shlex
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator, Mapping
from contextlib import chdir
from functools import partial
from itertools import islice
from types import MappingProxyType
from typing import Any, NamedTuple

import numpy as np
import xarray

import pagestore
from pagestore import Store, exchange, inspection
from pagestore.engines import Choice, Context, Driver, Ensemble, find_divergence
from tools.bench.measure import ms, print_table, require, timed, times
from tools.bench.objects import OBJECTS, Town
from tools.bench.workloads import WORKLOADS


class Feature(NamedTuple):
    """A call and a command that do the same to the run "a". Each works on what the features before it have left."""

    name: str
    call: Callable[[Store], object]
    command: str = ""  # without the store, which comes after the verb


class Case(NamedTuple):
    """A kind of store, and the features that are timed on it."""

    unit: str
    usual: int  # how many of those
    fill: Callable[[Store, int], float]  # returns the seconds that its saves took
    features: list[Feature]
    options: Mapping[str, Any] = MappingProxyType({})  # of `pagestore.open`


def _into(location: str, action: Callable[[Store], object]) -> None:
    with pagestore.open(location) as other:
        action(other)


def _compare_ends(store: Store) -> object:
    return pagestore.compare(store.run("a").checkpoint(0), store.run("a").checkpoint())


def _open_in_xarray(store: Store, name: str) -> object:
    with xarray.open_dataset(store.location, engine="pagestore", run="a") as dataset:
        variable = dataset[name]
        return variable[(slice(None),) + (5,) * (variable.ndim - 1)].to_numpy()


_LOAD = Feature("load", lambda store: store.run("a").load())
_LOOK = [
    Feature("show", lambda store: store.run("a").checkpoint().summary(), "show a"),
    Feature("diff", _compare_ends, "diff a@0 a"),
]
_WHOLE_STORE = [
    Feature("du", Store.usage, "du"),
    Feature("verify", Store.verify, "verify"),
    Feature("copy", lambda store: _into("copy", store.copy_to), "copy copy"),
]
_PACK = [
    Feature("pack", lambda store: store.pack("a", "a.pack"), "pack a a.pack"),
    Feature("unpack", lambda store: store.unpack("a.pack", "again"), "unpack a.pack --as again"),
]
_REPORT = Feature("report", lambda store: store.report("report.html"), "report report.html")
_RESEED = Feature("fork with reseed", lambda store: store.run("a").fork("b", reseed=1), "fork a b --reseed 1")
_GC = Feature("gc", Store.gc, "gc")
_SHRINK = [
    Feature("rewind", lambda store: store.run("a").rewind(1), "rewind a@1 --yes"),
    Feature("undo", lambda store: store.undo("a"), "undo a"),
    Feature("prune", lambda store: store.run("a").prune(keep_last=1), "prune a --keep-last 1 --yes"),
    _GC,
]


def _series(path: Any, text: str) -> Feature:
    return Feature("series", lambda store: store.run("a").series(path), f"series a '{text}' --csv")


def _save_each(store: Store, states: Iterator[Any], count: int) -> float:
    run = store.run("a")
    return sum(timed(run.save, state)[0] for state in islice(states, count))


def _long_run(store: Store, count: int) -> float:
    run, rng = store.run("a"), np.random.default_rng(0)

    def commit_each() -> None:
        for step, state in zip(range(count), WORKLOADS["tiny"](), strict=False):
            with run.commit(step) as commit:
                commit.save(state | {"rng": rng, "wealth": float(step)})
                commit.append({"turn": step})
                commit.decide(step, "taken")
                commit.emit(step)

    return timed(commit_each)[0]


def _many_runs(store: Store, count: int) -> float:
    _WALK.record(store.run("a"), 2)
    members = {f"member {number}": {"number": number} for number in range(count)}
    return timed(lambda: Ensemble(store.run("a"), members, reseed=True).advance(_WALK.record, 4))[0]


def _field(name: str, store: Store, mebibytes: int) -> float:
    return _save_each(store, WORKLOADS[name](mebibytes / 128), 3)


def _walk(state: dict[str, Any], context: Context) -> dict[str, Any]:
    if context.step % 2 == 0:
        state["x"] += context.input("push", float, context.step % 5) + state["rng"].random()
    state["clock"] += 1
    return state


_WALK = Driver(lambda: {"x": 0.0, "clock": 0, "rng": np.random.default_rng(0)}, _walk, time=lambda now: now["clock"])


def _choose_many(store: Store) -> object:
    run = store.run("a")
    return _WALK.scenario(run, "b", [Choice("push", 0.5, step=step) for step in range(2, run.step + 1, 10)])


def _check_town(store: Store) -> None:
    people = len(store.run("a").load().people)
    require(pagestore.check(partial(Town, people, 0), Town.step, steps=2), "the town does not resume")


_LONG_RUN = [
    _LOAD,
    *_LOOK,
    Feature("log", lambda store: store.run("a").checkpoints(), "log a --all"),
    Feature("journal", lambda store: list(store.run("a").journal()), "journal a --all"),
    Feature("decisions", lambda store: inspection.decided(store.run("a")), "decisions a --all"),
    Feature("outbox", lambda store: store.run("a").outbox.pending(), "outbox a"),
    _series("wealth", "wealth"),
    Feature("xarray", partial(_open_in_xarray, name="wealth")),
    _RESEED,
    _REPORT,
    *_WHOLE_STORE,
    *_PACK,
    *_SHRINK,
]
_ARRAY = [
    _LOAD,
    *_LOOK,
    Feature(
        "slice", lambda store: store.run("a").load(path=("height", np.s_[5:9, :9])), "show a --path 'height[5:9, :9]'"
    ),
    _series(("height", 5, 5), "height[5, 5]"),
    Feature("xarray", partial(_open_in_xarray, name="height")),
    Feature(
        "export",
        lambda store: exchange.export(store.run("a").checkpoint(), "a.npy", path="height"),
        "export a a.npy --path height",
    ),
    Feature(
        "import", lambda store: exchange.import_run(store.run("c"), exchange.read_state("a.npy")), "import c a.npy"
    ),
    *_WHOLE_STORE,
    *_PACK,
    *_SHRINK,
]
_OBJECTS = [
    _LOAD,
    *_LOOK,
    Feature("path", lambda store: store.run("a").load(path=("people", 17, "x")), "show a --path people.17.x"),
    _series(("people", slice(None), "wealth"), "people[:].wealth"),
    _RESEED,
    *_PACK,
    Feature("update", lambda store: store.run("a").update({("people", 17, "x"): 0.5})),
]
_RECORDING = [
    Feature("replay", lambda store: _WALK.replay(store.run("a"))),
    Feature("load by time", lambda store: _WALK.load(store.run("a"), time=store.run("a").step - 0.5)),
    Feature("scenario, with a choice every 10 steps", _choose_many),
    Feature("find_divergence", lambda store: find_divergence(store.run("a"), store.run("b"))),
]

CASES = {
    "long_run": Case("checkpoints with events", 1000, _long_run, _LONG_RUN),
    "shared_folder": Case(
        "checkpoints with events, in a shared folder",
        200,
        _long_run,
        [_LOAD, _series("wealth", "wealth"), _RESEED, *_WHOLE_STORE, *_SHRINK],
        {"shared": True},
    ),
    "ensemble": Case(
        "members of an ensemble", 100, _many_runs, [Feature("ls", Store.runs, "ls"), _REPORT, *_WHOLE_STORE, _GC]
    ),
    "array": Case("MiB of `local`, saved 3 times", 32, partial(_field, "local"), _ARRAY),
    "small": Case(
        'MiB of `dense`, saved 3 times with `compression="small"`',
        4,
        partial(_field, "dense"),
        [_LOAD, *_WHOLE_STORE, *_SHRINK],
        {"compression": "small"},
    ),
    "objects": Case(
        "people of `town`, saved 3 times",
        20_000,
        lambda store, count: _save_each(store, OBJECTS["town"](count / 100_000), 3),
        _OBJECTS,
    ),
    "check": Case(
        "people of `town`",
        2000,
        lambda store, count: _save_each(store, OBJECTS["town"](count / 100_000), 1),
        [Feature("check", _check_town)],
    ),
    "driver": Case(
        "recorded steps", 2000, lambda store, count: timed(_WALK.record, store.run("a"), count)[0], _RECORDING
    ),
}


def _run_command(command: str) -> None:
    verb, *rest = shlex.split(command)
    subprocess.run([sys.executable, "-m", "pagestore", verb, "store", *rest], check=True, stdout=subprocess.DEVNULL)


def _measure(case: Case, count: int) -> list[tuple[float, float | None]]:
    """The seconds in Python and by the command: first for filling the store, and then for each feature."""
    with tempfile.TemporaryDirectory() as ours, tempfile.TemporaryDirectory() as theirs:
        with pagestore.open(f"{ours}/store", **case.options) as store:
            seconds: list[tuple[float, float | None]] = [(case.fill(store, count), None)]
        shutil.copytree(f"{ours}/store", f"{theirs}/store")
        for feature in case.features:
            # Each call gets a new handle, so that it finds no more in the caches than a command does.
            with chdir(ours), pagestore.open("store", **case.options) as store:
                in_python = timed(feature.call, store)[0]
            with chdir(theirs):
                seconds.append((in_python, timed(_run_command, feature.command)[0] if feature.command else None))
    return seconds


def _cells(usual: float | None, large: float | None) -> list[str]:
    return ["", "", ""] if usual is None or large is None else [ms(usual), ms(large), times(large / usual)]


def run(scale: float, *only: str) -> None:
    xarray.backends.list_engines()  # It imports every engine, which the first timed call would otherwise do.
    for name in only or CASES:
        case = CASES[name]
        count = max(round(case.usual * scale), 1)
        names = ["save", *(feature.name for feature in case.features)]
        rows = zip(names, _measure(case, count), _measure(case, 10 * count), strict=True)
        print_table(
            [f"{count:,} {case.unit}", "Python", "×10", "Growth", "Command", "×10", "Growth"],
            ([title, *_cells(usual[0], large[0]), *_cells(usual[1], large[1])] for title, usual, large in rows),
        )
