"""The demo's simulation: a wildfire on hilly ground. Only the cells at the fire's front change in a step."""

from typing import Any

import numpy as np

State = dict[str, Any]

_IGNITIONS = 12
_BURN_RATE, _SPENT = 0.45, 0.1
_NEIGHBOURS = [(-1, -1), (-1, 0), (-1, 1), (0, -1), (0, 1), (1, -1), (1, 0), (1, 1)]


def landscape(side: int, seed: int) -> State:
    rng = np.random.default_rng(seed)
    axis = np.linspace(0, 2 * np.pi, side)
    hills = sum(
        np.outer(np.sin(k * axis + rng.random() * 6), np.cos(k * axis + rng.random() * 6)) / k for k in (1, 3, 7)
    )
    fields = {
        "elevation": (100 * hills + rng.normal(0, 0.5, (side, side))).astype(np.float32),
        "fuel": rng.uniform(0.2, 1, (side, side)).astype(np.float32),
        "ignited_at": np.full((side, side), -1, np.int32),
    }
    burning = np.unique(rng.integers(0, side * side, _IGNITIONS))
    fields["ignited_at"].flat[burning] = 0
    return {"fields": fields, "burning": burning, "burnt_cells": 0, "wind": (0.0, 0.1), "rng": rng}


def advance(state: State, step: int) -> None:
    """Fire spreads to a neighbour more readily where there is fuel, uphill and downwind."""
    side = len(state["fields"]["fuel"])
    elevation, fuel, ignited_at = (state["fields"][name].reshape(-1) for name in ("elevation", "fuel", "ignited_at"))
    rng, burning = state["rng"], state["burning"]
    rows, columns = np.divmod(burning, side)
    caught = [rng.integers(0, side * side, 1)]  # lightning
    for down, right in _NEIGHBOURS:
        targets = np.clip(rows + down, 0, side - 1) * side + np.clip(columns + right, 0, side - 1)
        push = 0.2 * (elevation[targets] - elevation[burning]) + down * state["wind"][0] + right * state["wind"][1]
        caught.append(targets[rng.random(len(targets)) < 0.45 * fuel[targets] * np.exp(np.clip(push, -2, 2))])
    fresh = np.unique(np.concatenate(caught))
    fresh = fresh[ignited_at[fresh] < 0]
    ignited_at[fresh] = step
    fuel[burning] *= 1 - _BURN_RATE
    alight = fuel[burning] > _SPENT
    state["burnt_cells"] += int(np.count_nonzero(~alight))
    state["burning"] = np.union1d(burning[alight], fresh)
