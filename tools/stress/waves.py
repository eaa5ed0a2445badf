"""A wave solver with three time levels and a best-so-far copy. It knows nothing of pagestore."""

from typing import Any

import numpy as np

_CELLS = 5120  # 40 KiB, so that each array has a page of its own
_WINDOW = 32
_CYCLE, _LOCAL_STEPS = 400, 300  # Enough patches in a row for the longest skip back, and then whole pages.


def first_wave(seed: int) -> dict[str, Any]:
    field = np.random.default_rng(seed).random(_CELLS)
    return {"step": 0, "least": np.inf} | {name: field.copy() for name in ("best", "older", "old", "now")}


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
    wave["least"] += 0.02  # The bar drops, so that the best is replaced at uneven ages for ever.
    if (error := float(new[start])) < wave["least"]:
        wave["least"], wave["best"] = error, now.copy()
