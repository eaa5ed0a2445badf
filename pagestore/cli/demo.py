"""The `demo` verb: checkpoints a simulation at every step beside pickle, then forks, prunes, collects and verifies."""

import os
import pickle
import shlex
import shutil
import sys
import tempfile
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from itertools import chain, count
from pathlib import Path
from time import perf_counter

import click
import zstandard

from pagestore import Run, state_hash
from pagestore.cli import wildfire
from pagestore.cli.options import json_option, open_store, shared_option, store_argument, store_words
from pagestore.cli.output import FAILED, emit_json, fail, progress_bars, say, table
from pagestore.history.undo import forget_change
from pagestore.pages.backend import Progress
from pagestore.store import backend_of
from pagestore.support.units import plural, size

_RUN = "demo"
_SEED = 7
_MINUTES_PER_STEP = 5.0
_RETENTION = {"keep_last": 10, "keep_every": 10}


@dataclass
class Cost:
    """The time and the space that one way of saving took, for all the steps of this call."""

    seconds: float = 0.0
    stored_bytes: int = 0


@click.command()
@store_argument
@click.option("--steps", type=click.IntRange(2, 100_000), default=50, show_default=True, help="Steps to simulate.")
@click.option("--size", "side", type=click.IntRange(16, 8192), help="Cells along the map's side.  [default: 1024]")
@shared_option
@json_option
def demo(location: str, steps: int, side: int | None, as_json: bool) -> None:
    """Checkpoint a small simulation, and compare with pickle.

    It simulates a wildfire as the run "demo", saves every step, forks, prunes its own runs, collects and verifies.
    Run it again and it resumes. STORE is created if it is not there.

    \b
    Examples:
      pagestore demo runs.pages
      pagestore demo big.pages --size 4096 --steps 20
    """
    tell = (lambda *_: None) if as_json else say
    store = open_store(location, create=True)
    run = store.run(_RUN)
    resumed = run.step is not None
    earlier = run.params if resumed else None
    side = side or (earlier.get("size") if isinstance(earlier, dict) else None) or 1024
    before = store.usage().stored_bytes
    params = {"model": "wildfire", "size": side, "seed": _SEED}
    state, first = run.resume(partial(wildfire.landscape, side, _SEED), params)
    state_bytes = sum(field.nbytes for field in state["fields"].values())
    tell(
        f"{'Resumed' if resumed else 'Started'} a wildfire at step {first}: {side} x {side} cells, {size(state_bytes)}."
    )

    with progress_bars() as progress:
        costs = _race(run, state, first, steps, not resumed, progress)
    costs["pagestore"].stored_bytes = store.usage().stored_bytes - before
    last = first + steps
    tell(f"Saved every step up to {last}, by when {plural(state['burnt_cells'], 'cell')} had burnt out.", "")
    if not as_json:
        _print_costs(costs, steps)

    middle = first + steps // 2
    replayed = run.load(step=middle)
    for step in range(middle + 1, last + 1):
        wildfire.advance(replayed, step)
    if state_hash(replayed) != state_hash(state):
        fail(f"running on from the restored step {middle} did not give step {last} again")
    tell("", f"Restored step {middle} and ran on from it: step {last} came out the same, bit for bit.")

    taken, wanted = set(store.runs()), f"{_RUN}-gale-{middle}"
    names = chain([wanted], (f"{wanted}-{number}" for number in count(2)))
    gale = run.fork(next(name for name in names if name not in taken), middle)
    other = gale.load() | {"wind": (0.0, 1.5)}
    for step in range(middle + 1, last + 1):
        wildfire.advance(other, step)
        gale.save(other, step, time=step * _MINUTES_PER_STEP)
    tell(f"Forked {gale.name!r} at step {middle}: in a gale, {plural(other['burnt_cells'], 'cell')} burn out.")

    released = sum(len(branch.prune(dry_run=False, **_RETENTION).released) for branch in (run, gale))
    for branch in (run, gale):  # `store.gc` would give up the undo of every run, the user's own too.
        forget_change(backend_of(store), branch.name)
    with progress_bars() as progress:
        collected = backend_of(store).collect(dry_run=False, compact=False, progress=progress)
        checked = store.verify(progress=progress)
    tell(f"Pruned {plural(released, 'checkpoint')}, and gc freed {size(collected.deleted_bytes)}.")
    if as_json:
        facts = {"run": _RUN, "resumed": resumed, "first_step": first, "last_step": last, "fork": gale.name}
        emit_json(facts | {"costs": costs, "released": released, "gc": collected, "verified": checked.ok})
    if not checked.ok:
        fail("the store is damaged; run `pagestore verify` to see how", FAILED)
    tell(f"Verified {plural(checked.pages, 'page')}.", "", "Next, run the demo again to resume it, or try:")
    for verb, *arguments in ("show", _RUN), ("diff", _RUN, gale.name), ("report", "report.html"):
        tell("  " + shlex.join([*_own_command(), verb, *store_words(location), *arguments]))


def _own_command() -> list[str]:
    """How the user's shell can start this program. In a virtual environment that is not active, `pagestore` fails."""
    script, on_the_path = Path(sys.argv[0]), shutil.which("pagestore")
    if script.name != "pagestore":
        return [sys.executable, "-m", "pagestore"]
    return ["pagestore" if on_the_path and script.samefile(on_the_path) else sys.argv[0]]


def _race(run: Run, state: wildfire.State, first: int, steps: int, new: bool, progress: Progress) -> dict[str, Cost]:
    """Save each step in three ways, all durable. A new run's first state counts in space, but not in time."""
    costs = {"pagestore": Cost(), "pickle": Cost(), "pickle + zstd": Cost()}
    compressor = zstandard.ZstdCompressor(level=3, threads=2)
    encoders: dict[str, Callable[[], bytes]] = {
        "pickle": lambda: pickle.dumps(state, 5),
        "pickle + zstd": lambda: compressor.compress(pickle.dumps(state, 5)),
    }
    for name, encode in encoders.items() if new else ():
        costs[name].stored_bytes += len(encode())
    with tempfile.TemporaryDirectory(prefix="pagestore-demo-") as folder:
        for step in range(first + 1, first + steps + 1):
            wildfire.advance(state, step)
            began = perf_counter()
            run.save(state, step, time=step * _MINUTES_PER_STEP)
            costs["pagestore"].seconds += perf_counter() - began
            for name, encode in encoders.items():
                path = Path(folder, "state")
                began = perf_counter()
                with path.open("wb") as file:
                    costs[name].stored_bytes += file.write(encode())
                    file.flush()
                    os.fsync(file.fileno())
                costs[name].seconds += perf_counter() - began
                path.unlink()
            progress("simulating", step - first, steps)
    return costs


def _print_costs(costs: dict[str, Cost], steps: int) -> None:
    ours = costs["pagestore"]
    rows = [
        [
            name,
            f"{cost.seconds / steps * 1000:.1f} ms",
            f"{cost.seconds / ours.seconds:.1f}x",
            size(cost.stored_bytes),
            f"{cost.stored_bytes / max(ours.stored_bytes, 1):,.1f}x",
        ]
        for name, cost in costs.items()
    ]
    table(["", ">PER SAVE", ">", ">ALL STEPS", ">"], rows)
    say("(measured just now; each pickle was written and synced to the temporary folder)")
