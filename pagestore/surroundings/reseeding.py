"""Gives every random generator in a value a stream of its own."""

import importlib
import operator
import random
from collections import Counter
from collections.abc import Callable
from typing import Any

import numpy as np

from pagestore.errors import UsageError
from pagestore.surroundings import generators
from pagestore.surroundings.generators import State
from pagestore.surroundings.reaching import reachable
from pagestore.values.stand_ins import StandIn

_PYTHONS_WORDS = 625


def reseed_within(value: Any, seed: int) -> None:
    """Each new stream follows from `seed` and from the old one, so the order in which they are found hardly matters."""
    seen: Counter[int] = Counter()
    found: list[Any] = []
    copies = []
    for each in list(reachable(value)):
        name = each.handler.name if isinstance(each, StandIn) else type(each).__name__
        if name in ("PRNGKeyArray", "jax.Key", "torch.Generator"):
            raise UsageError(
                "the state has a JAX key, or a generator of a library that is not installed, which reseed= cannot "
                "change. Fork without it, and give the fork its own, as with jax.random.fold_in"
            )
        if isinstance(each, StandIn):
            copies.append((each, _with_generators(each.state, found)))
        elif generators.is_generator(each) or isinstance(each, np.random.SeedSequence):
            found.append(each)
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
    for stand_in, rebuilt in copies:
        stand_in.state = rebuilt()


def _with_generators(state: Any, found: list[Any]) -> Callable[[], Any]:
    """A generator of the program's own subclass is not built, and only its state is here.

    For each such state, a generator that has it is added to `found`. The result gives `state` as those then stand.
    """
    if type(state) is dict and "bit_generator" in state and "state" in state:
        kind = getattr(np.random, str(state["bit_generator"]), None)
        if kind is None:
            raise UsageError(f"reseed= does not know the bit generator {state['bit_generator']}; seed it in the fork")
        found.append(bits := kind(0))
        bits.state = state
        return lambda: state.update(bits.state, **{"has_gauss": 0} if "has_gauss" in state else {}) or state
    if type(state) is not tuple:
        return lambda: state
    if len(state) == 3 and type(state[1]) is tuple and len(state[1]) == _PYTHONS_WORDS and type(state[0]) is int:
        found.append(generator := random.Random())
        generator.setstate(state)
        return generator.getstate
    parts = [_with_generators(part, found) for part in state]
    return lambda: state if all(map(operator.is_, new := tuple(part() for part in parts), state)) else new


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
