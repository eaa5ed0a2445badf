"""What the driver records of each committed step's state, so that a replay can check the state that it computes."""

import time
from typing import Any

from pagestore.engines.sketch import Sketcher, covers_the_state
from pagestore.errors import UnsupportedValueError
from pagestore.history.writing.placing import Evidence
from pagestore.values.copies import fingerprint

_SHARE_FOR_HASHES = 0.03
_SECONDS_IN_ADVANCE = 0.02  # so that a short run has a hash at every step


class EvidenceTaker:
    """Takes a sketch of the state at every commit, and its full hash as often as a small share of the time allows.

    No hash is taken where it would add nothing: at a checkpoint, or when the sketch covers the whole state.
    """

    def __init__(self, *, is_observed: bool) -> None:
        self._is_observed = is_observed
        self._sketcher = Sketcher()
        self._began = time.perf_counter()
        self._spent = self._last_cost = 0.0

    def evidence(self, saved_form: Any, step: int, *, is_saved: bool) -> Evidence:
        """What to store of `saved_form`, the state as a checkpoint would hold it. `is_saved` says whether one will."""
        sketch, state_hash, now = self._sketcher.sketch(saved_form, step), b"", time.perf_counter()
        allowed = _SECONDS_IN_ADVANCE + (now - self._began) * _SHARE_FOR_HASHES
        if not (is_saved or covers_the_state(sketch)) and self._spent + self._last_cost <= allowed:
            state_hash = _hash_of(saved_form)
            self._last_cost = time.perf_counter() - now
            self._spent += self._last_cost
        return Evidence(sketch, state_hash, self._is_observed)


def _hash_of(state: Any) -> bytes:
    """The state's hash, or no bytes if equal states could hash differently, as when the state holds a lambda."""
    try:
        found = fingerprint(state)
    except UnsupportedValueError:
        return b""
    return b"" if found.form == "neither" else bytes.fromhex(found.hash)
