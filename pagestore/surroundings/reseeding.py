"""Gives every random generator in a value a stream of its own."""

import importlib
from collections import Counter
from typing import Any

import numpy as np

from pagestore.surroundings import generators
from pagestore.surroundings.generators import State
from pagestore.surroundings.reaching import reachable


def reseed_within(value: Any, seed: int) -> None:
    """Each new stream follows from `seed` and from the old one, so the order in which they are found hardly matters."""
    seen: Counter[int] = Counter()
    found = [
        each for each in reachable(value) if generators.is_generator(each) or isinstance(each, np.random.SeedSequence)
    ]
    # One that wraps another is seeded through it, and only has a spare number to forget.
    wrapped = {id(getattr(each, "_bit_generator", None)) for each in found}
    wrapped |= {id(getattr(each, "seed_seq", None)) for each in found}
    done: set[int] = set()
    for generator in found:
        inner = getattr(generator, "_bit_generator", generator)
        if id(generator) in wrapped or id(inner) in done:
            continue
        done.add(id(inner))
        is_sequence = isinstance(generator, np.random.SeedSequence)
        old = generators.derived_seed(generator.state) if is_sequence else generators.checksum(generators.read(inner))
        seen[old] += 1
        number = generators.derived_seed(seed, old, seen[old])
        if is_sequence:
            generator.__init__(number)
        else:
            generators.seed(generator, number)


def reseeded_streams(states: dict[str, State], seed: int) -> dict[str, State]:
    """New states for the process-wide generators, which are themselves left as they are."""
    importlib.import_module("numpy.random")
    own = generators.read_all()
    try:
        generators.write_all(states)
        for name, generator in generators.process_wide().items():
            old = generators.checksum(states[name]) if name in states else None
            generators.seed(generator, generators.derived_seed(seed, name, old))
        return generators.read_all()
    finally:
        generators.write_all(own)
