"""Other shapes of state than the five workloads, beside pickle + zstd."""

import random
import tempfile
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from tools.bench.measure import print_table
from tools.bench.peers import Pagestore, PausedPickleZstd
from tools.bench.states import RATIOS, beside, race

_STEPS = 20


@dataclass
class Animal:
    id: int
    species: str
    x: float
    y: float
    energy: int


def grid(dtype: str, shape: tuple[int, ...], order: Any, scale: float) -> Iterator[Any]:
    """A random 1% of the cells change."""
    rng = np.random.default_rng(1)

    def values(count: int) -> np.ndarray:
        return rng.standard_normal(count) if dtype[0] == "f" else rng.integers(0, 2 if dtype == "?" else 200, count)

    shape = (max(int(shape[0] * scale), 2), *shape[1:])
    cells = values(int(np.prod(shape))).astype(dtype)
    while True:
        yield {"grid": cells.reshape(shape, order=order)}
        cells[rng.integers(len(cells), size=len(cells) // 100)] = values(len(cells) // 100)


def life(scale: float) -> Iterator[Any]:
    cells = np.random.default_rng(1).random((int(4000 * scale), 4000)) < 0.3
    while True:
        yield {"cells": cells}
        neighbours = sum(np.roll(cells, (a, b), (0, 1)).view(np.uint8) for a in (-1, 0, 1) for b in (-1, 0, 1))
        cells = (neighbours == 3) | (cells & (neighbours == 4))


def dying_particles(scale: float) -> Iterator[Any]:
    rng = np.random.default_rng(1)
    particles = rng.random((int(2e6 * scale), 3))
    while True:
        yield {"particles": particles}
        particles = np.concatenate([particles[rng.random(len(particles)) > 0.001], rng.random((1000, 3))])


def records(born: Callable[[random.Random, int], Any], keyed: bool, count: int, scale: float) -> Iterator[Any]:
    """1% of the records are replaced by others of the same id, and 0.1% die and are born."""
    rng, count = random.Random(1), int(count * scale)
    ids = list(range(count))
    table: Any = {f"{n * 2654435761 % 2**32:08x}": born(rng, n) for n in ids} if keyed else [born(rng, n) for n in ids]
    while True:
        yield {"records": table}
        keys = list(table) if keyed else range(len(table))
        for index in rng.sample(range(len(ids)), len(ids) // 100):
            table[keys[index]] = born(rng, ids[index])
        for index in sorted(rng.sample(range(len(ids)), len(ids) // 1000), reverse=True):
            del table[keys[index]], ids[index]
            ids.append(count := count + 1)
            if keyed:
                table[f"{count * 2654435761 % 2**32:08x}"] = born(rng, count)
            else:
                table.append(born(rng, count))


def animal(rng: random.Random, number: int) -> Animal:
    return Animal(number, rng.choice(["wolf", "sheep"]), rng.random(), rng.random(), rng.randrange(100))


def ragged(rng: random.Random, number: int) -> dict[str, Any]:
    record = {"id": number, "tags": [rng.choice("abcdef") * 3 for _ in range(rng.randrange(6))]}
    for name in ("debt", "home", "job"):
        if rng.random() < 0.5:
            record[name] = rng.choice([None, rng.random(), (rng.randrange(99), rng.randrange(99))])
    return record


def growing_log(scale: float) -> Iterator[Any]:
    rng, log = random.Random(1), []
    while True:
        for _ in range(int((2000 if log else 300_000) * scale)):
            log.append((len(log), rng.choice(["buy", "sell"]), rng.random()))
        yield {"log": log}


def edited_text(scale: float) -> Iterator[Any]:
    rng = random.Random(1)
    words = ["".join(rng.choices("etaoinshrdlu", k=rng.randrange(2, 9))) for _ in range(5000)]
    text = " ".join(rng.choices(words, k=int(5e6 * scale)))
    while True:
        yield {"text": text}
        at = rng.randrange(len(text))
        text = text[:at] + " ".join(rng.choices(words, k=50)) + text[at:]


SHAPES: dict[str, Callable[[float], Iterator[Any]]] = {
    "float32 grid": partial(grid, "f4", (4000, 4000), "C"),
    "integer grid": partial(grid, "i8", (2000, 4000), "C"),
    "boolean grid": partial(grid, "?", (8000, 4000), "C"),
    "3-D Fortran": partial(grid, "f8", (200, 200, 200), "F"),
    "game of life": life,
    "dying particles": dying_particles,
    "dataclasses": partial(records, animal, False, 200_000),
    "string keys": partial(records, lambda rng, _: rng.random(), True, 500_000),
    "ragged records": partial(records, ragged, False, 150_000),
    "small arrays": partial(records, lambda rng, n: np.array([n, *(rng.random() for _ in range(15))]), True, 50_000),
    "growing log": growing_log,
    "edited text": edited_text,
}


def run(scale: float, *only: str) -> None:
    def rows() -> Iterator[list[str]]:
        for name in only or SHAPES:
            with tempfile.TemporaryDirectory() as root:
                yield [name, *beside(*race(SHAPES[name](scale), _STEPS, [Pagestore, PausedPickleZstd], Path(root)))]

    print_table(["Shape", *RATIOS], rows())
