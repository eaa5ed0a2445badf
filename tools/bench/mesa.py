"""Mesa's example models, saved at every step, beside cloudpickle + zstd with one fsynced file a checkpoint."""

import io
import os
import random
import sys
import tempfile
import threading
import time
import weakref
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from importlib import import_module
from pathlib import Path
from statistics import fmean, median
from typing import Any

import cloudpickle
import mesa
import zstandard

import pagestore
from pagestore.engines.mesa import load, save

MODELS = {
    "Schelling": "basic.schelling",
    "BoltzmannWealth": "basic.boltzmann_wealth_model",
    "WolfSheep": "advanced.wolf_sheep",
    "VirusOnNetwork": "basic.virus_on_network",
}
_PEER_EVERY = 5  # The peer's checkpoints are independent, so every fifth gives its mean.


def build(name: str, side: int = 50) -> Any:
    """An example model on a grid of `side` by `side`, or with as many agents as would fill four fifths of one."""
    module = import_module(f"mesa.examples.{MODELS[name]}.model")
    cells, grid = side * side, {"width": side, "height": side}
    options: dict[str, Any] = {
        "Schelling": grid,
        "BoltzmannWealth": grid | {"n": cells * 4 // 5},
        "WolfSheep": grid | {"initial_sheep": cells // 4, "initial_wolves": cells // 25},
        "VirusOnNetwork": {"num_nodes": cells * 4 // 5, "avg_node_degree": 6, "initial_outbreak_size": side},
    }[name]
    random.seed(1)  # The network is drawn from the global generator.
    cls = getattr(module, name)
    if scenarios := [value for key, value in vars(module).items() if key.endswith("Scenario") and key != "Scenario"]:
        return cls(scenarios[0](rng=1, **options))
    if name == "WolfSheep":
        options["simulator"] = module.ABMSimulator()
    return cls(**options, **{"rng" if hasattr(mesa.Model, "run_for") else "seed": 1})


def advance(model: Any) -> None:
    if hasattr(model, "simulator"):
        model.simulator.run_for(1)
    else:
        model.step()


def outcome(model: Any) -> Any:
    """What a resumed model must share with one that never stopped."""
    collector, grid = model.datacollector, model.grid
    events = model.simulator.event_list if hasattr(model, "simulator") else getattr(model, "_event_list", None)
    pending = sorted(events._events) if events else []
    return {
        "steps": model.steps,
        "collected": (collector.model_vars, collector._agent_records),
        "agents": [
            (type(agent).__name__, agent.cell.coordinate, sorted(_scalars(vars(agent)))) for agent in model.agents
        ],
        "cells": [
            ([agent.unique_id for agent in cell.agents], bool(getattr(cell, "empty", True)), list(cell.connections))
            for cell in grid
        ],
        "layers": {name: layer.data.tolist() for name, layer in vars(grid).get("_mesa_property_layers", {}).items()},
        "events": [(event.time, event.priority, event.fn().__name__, _subjects(event)) for event in pending],
        "recorded": {
            name: list(storage.blocks)
            for name, storage in (model.recorder.storage if hasattr(model, "recorder") else {}).items()
        },
        "generators": (model.random.getstate(), model.rng.bit_generator.state),
    }


def _scalars(attributes: dict[str, Any]) -> list[tuple[str, str]]:
    return [(name, repr(value)) for name, value in attributes.items() if name not in ("model", "_mesa_cell")]


def _subjects(event: Any) -> list[Any]:
    subjects = [getattr(event.fn(), "__self__", None), *event.function_args]
    return [subject.unique_id for subject in subjects if isinstance(subject, mesa.Agent)]


class _PeerPickler(cloudpickle.Pickler):
    """cloudpickle, which needs this much help with the weak references of Mesa 3.3's events."""

    dispatch_table = cloudpickle.Pickler.dispatch_table.new_child(
        dict.fromkeys([weakref.ref, weakref.WeakMethod], lambda reference: (type(reference), (reference(),)))
    )


def peer_save(model: Any, path: Path) -> None:
    stream = io.BytesIO()
    _PeerPickler(stream, 5).dump(model)
    with path.open("wb") as file:
        file.write(zstandard.ZstdCompressor(level=3, threads=2).compress(stream.getbuffer()))
        file.flush()
        os.fsync(file.fileno())


def _seconds(action: Callable[..., object], *args: Any) -> float:
    start = time.perf_counter()
    action(*args)
    return time.perf_counter() - start


def measure(name: str, side: int, steps: int, folder: Path) -> tuple[float, ...]:
    """The mean seconds of a save by pagestore and by the peer, the bytes of each one's history, and our slowing."""
    model, ours, theirs, sizes = build(name, side), [], [], []
    with pagestore.open(folder / "store") as store:
        history = store.run(name)
        for step in range(steps):
            advance(model)
            ours.append(_seconds(save, history, model))
            if step % _PEER_EVERY == _PEER_EVERY // 2:
                theirs.append(_seconds(peer_save, model, folder / f"{step}.zst"))
                sizes.append((folder / f"{step}.zst").stat().st_size)
    disk = sum(path.stat().st_blocks * 512 for path in (folder / "store").rglob("*") if path.is_file())
    with pagestore.open(folder / "store") as store:
        restored = load(store.run(name), allow_pickle=True)
    for each in (model, restored) * 3:
        advance(each)
    if outcome(restored) != outcome(model):
        raise AssertionError(f"the restored {name} differs from the one that was saved")
    return (
        fmean(ours),
        fmean(theirs),
        disk,
        fmean(sizes) * steps,
        median(ours[-steps // 5 :]) / median(ours[: steps // 5 + 1]),
    )


def run(scale: float) -> None:
    side, steps = max(round(50 * min(scale, 1) ** 0.5), 10), max(round(200 * scale), _PEER_EVERY)
    print(f"Mesa {mesa.__version__}, {side} by {side}, {steps} steps. The peer is sampled every {_PEER_EVERY} steps.\n")
    print("| Model | Save ms | Peer ms | Time, of the peer's | Disk MB | Peer MB | Times smaller | Late / early |")
    print("|---" * 8 + "|")
    # The peer recurses from cell to cell, so it needs a deep stack.
    limit, stack = sys.getrecursionlimit(), threading.stack_size(512 << 20)
    sys.setrecursionlimit(1_000_000)
    try:
        for name in MODELS:
            with tempfile.TemporaryDirectory() as folder, ThreadPoolExecutor(1) as thread:
                ours, theirs, disk, peer_disk, slowing = thread.submit(
                    measure, name, side, steps, Path(folder)
                ).result()
            print(
                f"| {name} | {ours * 1e3:.1f} | {theirs * 1e3:.1f} | {ours / theirs:.2f} "
                f"| {disk / 1e6:.2f} | {peer_disk / 1e6:.2f} | {peer_disk / disk:.1f} | {slowing:.2f} |"
            )
    finally:
        sys.setrecursionlimit(limit)
        threading.stack_size(stack)
