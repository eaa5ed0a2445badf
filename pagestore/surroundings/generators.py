"""Reads, sets and seeds random generators: those of `random`, NumPy and PyTorch, process-wide or not."""

import ctypes
import importlib
import operator
import random
import struct
import sys
import zlib
from collections.abc import Mapping
from typing import Any, TypeAlias

import numpy as np
from blake3 import blake3

State: TypeAlias = tuple[Any, int, Any]
"""A generator's state as plain values: what changes seldom, its position in that, and any number it holds in store."""
Move: TypeAlias = tuple[int, Any, int, Any]
"""A checksum of the state before some draws, and the state after them, with None for a first part that is the same."""

_PYTHONS = vars(random)["_inst"]
_WORDS = 624  # of the Mersenne Twister, which `random` and `numpy.random` both are
_KEY = struct.Struct(f"<{_WORDS}I")
_SEEDED_FROM_A_LIST = 0x80000000  # the first word of its key then


def process_wide() -> dict[str, Any]:
    """By the name of its module. NumPy's and PyTorch's exist only once something has imported them."""
    found: dict[str, Any] = {"random": _PYTHONS}
    if numpys := getattr(sys.modules.get("numpy.random.mtrand"), "_rand", None):
        found["numpy.random"] = numpys
    if torchs := getattr(sys.modules.get("torch"), "default_generator", None):
        found["torch"] = torchs
    return found


class _Reading:
    """The states of the process-wide generators.

    Each takes 10 to 25 microseconds to give its state, so a later reading first compares the memory in which it lies.
    """

    def __init__(self) -> None:
        self._modules, self._found = len(sys.modules), process_wide()
        self._numpys, self._torchs = self._found.get("numpy.random"), self._found.get("torch")
        self._bits = self._numpys and self._numpys._bit_generator
        header = object.__basicsize__
        places = [(id(_PYTHONS) + header, random.Random.__mro__[1].__basicsize__ - header)]
        places += [(self._bits.ctypes.state_address, _KEY.size + 4)] if self._bits else []
        can_be_compared = sys.implementation.name == "cpython" and type(self._bits).__name__ in ("MT19937", "NoneType")
        self._memories = [(ctypes.c_char * size).from_address(start) for start, size in places if can_be_compared]
        self._bytes = list(map(_bytes_of, self._memories))
        self.states = {name: read(generator) for name, generator in self._found.items()}

    def still_holds(self) -> bool:
        """Drawing a spare normal number changes nothing in that memory, so those are looked at apart."""
        states = self.states
        return (
            bool(self._memories)
            and self._modules == len(sys.modules)
            and self._bytes == list(map(_bytes_of, self._memories))
            and _PYTHONS.gauss_next == states["random"][2]
            and (not self._numpys or (self._numpys._bit_generator is self._bits and not states["numpy.random"][2][0]))
            and (not self._torchs or read(self._torchs) == states["torch"])
        )


_bytes_of = operator.attrgetter("raw")
_last_reading: _Reading | None = None


def read_all() -> dict[str, State]:
    """The states of the process-wide generators. It is quick if they have not moved, since each commit asks often."""
    global _last_reading
    if _last_reading is None or not _last_reading.still_holds():
        _last_reading = _Reading()
    return _last_reading.states.copy()


def write_all(states: Mapping[str, State]) -> None:
    for name in {"numpy.random", "torch"} & states.keys():  # The run used it, so its program is about to import it.
        importlib.import_module(name)
    for name, generator in process_wide().items():
        if name in states:
            write(generator, states[name])


def is_generator(value: object) -> bool:
    if isinstance(value, random.Random):
        return not isinstance(value, random.SystemRandom)
    numpy_random, torch = sys.modules.get("numpy.random"), sys.modules.get("torch")
    kinds = [getattr(numpy_random, name, ()) for name in ("Generator", "RandomState", "BitGenerator")]
    return isinstance(value, (*kinds, getattr(torch, "Generator", ())))


def read(generator: Any) -> State:
    if isinstance(generator, random.Random):
        _, words, gauss = random.Random.getstate(generator)
        return _KEY.pack(*words[:_WORDS]), words[_WORDS], gauss
    if type(generator).__module__.startswith("torch"):
        return generator.get_state().numpy().tobytes(), 0, None
    if isinstance(generator, np.random.RandomState):
        state = generator.get_state(legacy=False)
        spare = state.pop("has_gauss"), state.pop("gauss")
    else:
        state, spare = getattr(generator, "bit_generator", generator).state, None
    if state["bit_generator"] == "MT19937":
        return state["state"]["key"].astype("<u4", copy=False).tobytes(), int(state["state"]["pos"]), spare
    return _without_arrays(state), 0, spare


def write(generator: Any, state: State) -> None:
    global _last_reading
    key, position, spare = state
    _last_reading = None
    if isinstance(generator, random.Random):
        random.Random.setstate(generator, (random.Random.VERSION, (*_KEY.unpack(key), position), spare))
    elif type(generator).__module__.startswith("torch"):
        generator.set_state(sys.modules["torch"].from_numpy(np.frombuffer(key, np.uint8).copy()))
    else:
        if isinstance(key, bytes):
            key = {"bit_generator": "MT19937", "state": {"key": np.frombuffer(key, "<u4"), "pos": position}}
        if isinstance(generator, np.random.RandomState):
            generator.set_state(key | {"has_gauss": spare[0], "gauss": spare[1]})
        else:
            getattr(generator, "bit_generator", generator).state = key


def checksum(state: State) -> int:
    key = state[0] if isinstance(state[0], bytes) else repr(state[0]).encode()
    return zlib.crc32(repr(state[1:]).encode(), zlib.crc32(key))


def move_between(before: State, after: State) -> Move:
    return checksum(before), None if after[0] == before[0] else after[0], *after[1:]


def repeat_move(generator: Any, move: Move, *, only_from_its_start: bool) -> None:
    now = read(generator)
    if not only_from_its_start or checksum(now) == move[0]:
        write(generator, (now[0] if move[1] is None else move[1], *move[2:]))


def derived_seed(*reasons: object) -> int:
    """A seed that depends on nothing but these plain values."""
    return int.from_bytes(blake3(repr(reasons).encode()).digest(16), "little")


def seed(generator: Any, number: int) -> None:
    """In place, so that all who share the generator follow."""
    if isinstance(generator, random.Random):
        random.Random.seed(generator, number)
    elif type(generator).__module__.startswith("torch"):
        generator.manual_seed(number % 2**63)
    else:
        bits = getattr(generator, "_bit_generator", generator)
        bits.__setstate__(type(bits)(number).__getstate__())  # With its seed sequence, from which it spawns others.
        if isinstance(generator, np.random.RandomState):
            write(generator, (*read(bits)[:2], (0, 0.0)))


def is_just_seeded(generator: Any) -> bool:
    """Whether nothing has been drawn from it since it was seeded."""
    state = read(generator)
    if type(generator).__module__.startswith("torch"):
        return state == read(type(generator)().manual_seed(generator.initial_seed()))
    return isinstance(state[0], bytes) and is_key_just_seeded(*state[:2])


def is_key_just_seeded(key: bytes, position: int) -> bool:
    if position < _WORDS - 1:
        return False
    first, second = _KEY.unpack(key)[:2]
    return bool(first == _SEEDED_FROM_A_LIST or second == (1812433253 * (first ^ first >> 30) + 1) % 2**32)


def is_as_imported(generator: Any) -> bool:
    """Whether it is known that nobody has seeded or used it. Seeding takes away the seed sequence of NumPy's."""
    bits = getattr(generator, "_bit_generator", None)
    return bits is not None and bits.seed_seq is not None and is_just_seeded(generator)


def _without_arrays(state: Any) -> Any:
    if isinstance(state, dict):
        return {name: _without_arrays(part) for name, part in state.items()}
    return state.tolist() if isinstance(state, np.ndarray) else state
