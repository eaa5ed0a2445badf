"""Whether one position of a process-wide stream comes after another, and how to leave the stream for a new one."""

import sys
from typing import Any

import numpy as np

from pagestore.surroundings import generators
from pagestore.surroundings.generators import State

_WORDS = 624  # in the key of the Mersenne Twister, which all three generators are
_WORDS_A_SECOND = 5e8  # more than any of them gives
_FEWEST_KEYS, _MOST_KEYS, _KEYS_AT_ONCE = 64, 2**15, 64
_TORCH_LEFT, _TORCH_KEY = 8, 24  # offsets in PyTorch's state


def follows(name: str, earlier: State, later: State, cpu_seconds: float) -> bool:
    """Whether draws alone, in about that much time, have led from one to the other. If not, it has been seeded."""
    first, last = _twister(name, earlier), _twister(name, later)
    if first is None or last is None or generators.is_key_just_seeded(*last):
        return False
    if first[0] == last[0]:
        return first[1] <= last[1]
    # A key is recognised by the first words that it gives.
    wanted, stream = _bits(last[0], 0).random_raw(2), _bits(first[0], _WORDS)
    keys = min(_FEWEST_KEYS + int(cpu_seconds * _WORDS_A_SECOND / _WORDS), _MOST_KEYS)
    return any(
        (stream.random_raw((_KEYS_AT_ONCE, _WORDS))[:, :2] == wanted).all(axis=1).any()
        for _ in range(0, keys, _KEYS_AT_ONCE)
    )


def branch_off(name: str, *reasons: object) -> None:
    """Give the generator a stream that follows from `reasons` and its position."""
    generator = generators.process_wide()[name]
    generators.seed(generator, generators.derived_seed(*reasons, generators.checksum(generators.read(generator))))
    # One draw, or it would pass for a generator that the program has just seeded.
    sys.modules["torch"].rand(1, device="cpu") if name == "torch" else generator.random()


def _twister(name: str, state: State) -> tuple[bytes, int] | None:
    """Its key and its position in that. None if NumPy's has been replaced by another kind."""
    if name == "torch":
        left = int(np.frombuffer(state[0], np.int32, 1, _TORCH_LEFT)[0])
        return np.frombuffer(state[0], np.uint64, _WORDS, _TORCH_KEY).astype("<u4").tobytes(), _WORDS + 1 - left
    return state[:2] if isinstance(state[0], bytes) else None


def _bits(key: bytes, position: int) -> Any:
    bits = np.random.MT19937(0)
    generators.write(bits, (key, position, None))
    return bits
