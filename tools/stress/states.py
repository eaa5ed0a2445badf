"""States whose changes call for every kind of delta, and a fingerprint that owes nothing to pagestore."""

import hashlib
import pickle
from typing import Any

import numpy as np

from pagestore.trees import arrays
from tools.stress.courses import Course, noise, tide
from tools.stress.graphs import Town, describe, town_at

State = dict[str, Any]
Event = tuple[str, Any]

CHANGES = ("count", "poke", "grow", "shift", "cut", "flip", "hire", "fire", "pay", "write", "scramble")


def first_state() -> State:
    return _without_a_town() | {"town": Town()}


def _without_a_town() -> State:
    page = arrays.PAGE_BYTES // 8
    return {
        "count": 0,
        "field": noise(1, max(page * 5 // 4, 4200)).copy(),
        "rows": noise(2, page * 7 // 2).copy(),
        "swing": noise(3, 4200).copy(),
        "tide": tide(0),
        "agents": {number: number * 7919 % 1009 / 7 for number in range(700)},
        "text": noise(4, 2200).tobytes().hex(),
    }


def unpickled(pickled: bytes) -> State:
    """A pickled state, with the views that pickle has turned into copies."""
    state = pickle.loads(pickled)
    for part in (state, state.get("repeats", {})):
        for value in part.values():
            for item in value if isinstance(value, list) else [value]:
                if isinstance(item, Town):
                    item.survey()
    return state


def following(course: Course, step: int) -> Event:
    return "follow", (*course, step)


def apply(state: State, event: Event) -> State:
    """The reducer. It changes the state in place, as simulations do."""
    change, seed = event
    if change == "follow":
        *course, step = seed
        state["repeats"] = Course(*course).parts(step)
        return state
    generator, rows, agents = np.random.default_rng(seed), state["rows"], state["agents"]
    page = arrays.PAGE_BYTES // 8
    if change != "count":
        state["tide"][:] = tide(int(state["tide"][0, 0]) + 1)
    match change:
        case "count":
            state["count"] += 1
        case "poke":
            state["field"][generator.integers(len(state["field"]), size=5)] += 1
        case "scramble":
            state["field"][:] = generator.random(len(state["field"]))
        case "grow":
            state["rows"] = np.append(rows, generator.random(page // 10))
        case "shift":
            state["rows"] = np.roll(rows, int(generator.integers(page // 8, page // 2)))
        case "cut":
            state["rows"] = rows[page // 10 :].copy() if len(rows) > 3 * page else rows
        case "flip":
            state["swing"][::50] *= -1
        case "hire":
            agents[1000 + seed] = seed / 3
            state["town"].change(3 * seed + 1)
        case "fire":
            agents.pop(seed * 13 % 700, None)
            state["town"].change(3 * seed)
        case "pay":
            agents[seed * 13 % 700] = state["count"] + 0.5
            state["town"].change(seed)
        case "write":
            state["text"] = state["text"][: seed * 100] + f"<{seed}>" + state["text"][seed * 100 :]
    return state


def state_at(step: int) -> State:
    """A state that follows from its step alone and is near the one before. Runs share its pages, and repeat them."""
    state, page = _without_a_town(), arrays.PAGE_BYTES // 8
    state["count"], state["tide"], state["town"] = step, tide(step % 50), town_at(step)
    state["field"][step % 40 * 97 :: 1001] = step
    state["rows"] = np.roll(state["rows"], step % 12 * (page // 5))
    state["swing"][::50] *= (-1) ** step
    state["agents"][step % 700] = -1.0
    return state


def fingerprint(state: State) -> str:
    hasher = hashlib.sha256()
    for name, value in state.items():
        if name == "repeats":
            value = fingerprint(value)
        for item in value if isinstance(value, list) else [value]:
            item = describe(item) if isinstance(item, Town) else item
            is_array = isinstance(item, np.ndarray)
            hasher.update(repr((name, item.dtype.str, item.shape) if is_array else (name, item)).encode())
            hasher.update(item.tobytes() if is_array else b"")
    return hasher.hexdigest()
