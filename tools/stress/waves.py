"""A wave solver with three time levels, a best-so-far copy, a smooth swell and a small town. It knows no pagestore."""

from typing import Any

import numpy as np

from tools.stress.graphs import Town

_CELLS = 5120  # 40 KiB, so that each array has a page of its own
_WINDOW = 32
_CYCLE, _LOCAL_STEPS = 400, 300  # Enough patches in a row for the longest skip back, and then whole pages.
_SWELLING_STEPS = 40  # More than the longest chain of predicted forms.


def first_wave(seed: int) -> dict[str, Any]:
    field = np.random.default_rng(seed).random(_CELLS)
    levels = {name: field.copy() for name in ("best", "older", "old", "now")}
    return {"step": 0, "least": np.inf, "swell": _swell(0), "town": Town(4, friends=2)} | levels


def _swell(step: int) -> np.ndarray:
    """Smooth in time and in space, so that `compression="small"` predicts it."""
    return 1 / (2 + (np.arange(_CELLS) / _CELLS - step % 1000 / 1000) ** 2)


def advance(wave: dict[str, Any]) -> None:
    """One leapfrog step, of a moving window or of all cells. The levels swap their buffers, as in a real solver."""
    step = wave["step"] = wave["step"] + 1
    new, old, now = wave["older"], wave["old"], wave["now"]
    start = 1 + step * 37 % (_CELLS - _WINDOW - 1)
    start, stop = (start, start + _WINDOW) if step % _CYCLE < _LOCAL_STEPS else (1, _CELLS - 1)
    new[:] = now
    curvature = now[start - 1 : stop - 1] - 2 * now[start:stop] + now[start + 1 : stop + 1]
    # The wrap keeps the numbers in range and full of entropy, however long the run is.
    new[start:stop] = (2 * now[start:stop] - old[start:stop] + 0.3 * curvature + 0.001) % 1
    wave["older"], wave["old"], wave["now"] = old, now, new
    if step % _CYCLE >= _CYCLE - _SWELLING_STEPS:
        wave["swell"][:] = _swell(step)
    town = wave["town"]
    town.farms[step % 4] += 1
    town.mayor = town.mayor.friends[step % 2]
    wave["least"] += 0.02  # The bar drops, so that the best is replaced at uneven ages for ever.
    if (error := float(new[start])) < wave["least"]:
        wave["least"], wave["best"] = error, now.copy()
