"""The dtypes of ml_dtypes, and NumPy's and pandas' own wrappers of arrays, are stored and sliced like plain arrays."""

import sys

import ml_dtypes
import numpy as np
import pandas as pd
import pytest

import pagestore
from pagestore import UnsupportedValueError, state_hash
from pagestore.exchange import files
from tests.values.exact import check_exact

ML_TYPES = [cls for cls in vars(ml_dtypes).values() if isinstance(cls, type) and issubclass(cls, np.generic)]


def test_every_bit_of_the_ml_dtypes(run, tmp_path):
    noise = np.random.default_rng(0).integers(256, size=40_000, dtype=np.uint8)
    check_exact([noise.copy().view(cls) for cls in ML_TYPES])
    small = [[array := noise[:64].copy().view(cls), array[3], np.zeros(2, [("x", cls)])] for cls in ML_TYPES]
    check_exact(small)
    kinds = [*ML_TYPES, *map(np.dtype, ML_TYPES)]
    assert run.save(kinds).load() == kinds
    files.export(run.save(small), tmp_path / "all.json")
    assert state_hash(files.read_state(tmp_path / "all.json")) == state_hash(small)


def test_bfloat16_is_sliced_compared_and_shown_as_numbers(run, monkeypatch):
    array = np.arange(20).astype(ml_dtypes.bfloat16)
    first, second = run.save({"a": array, "b": 1}), run.update({("a", 3): 0.5})
    assert repr(second.load(("a", 3))) == repr(ml_dtypes.bfloat16(0.5))
    assert [each.max_change for each in pagestore.compare(first, second)] == [2.5]
    assert "array bfloat16 (20,), 40 B, min 0, max 19" in str(first.summary())
    monkeypatch.setitem(sys.modules, "ml_dtypes", None)
    with pytest.raises(UnsupportedValueError, match="install or upgrade ml_dtypes"):
        first.load()


def test_memmaps_and_recarrays(run, reads, tmp_path):
    mapped = np.memmap(tmp_path / "cells", float, "w+", shape=(500, 1000))
    mapped[:] = np.arange(500)[:, None]
    records = np.rec.fromarrays([np.arange(200_000), np.arange(200_000) / 2], names="id,x")
    run.save({"mapped": mapped, "row": mapped[3], "records": records, "x": records.x})
    loaded = run.load()
    loaded["row"][0], loaded["x"][1] = -1, -2
    assert (loaded["mapped"][3, 0], mapped[3, 0], loaded["records"][1].x) == (-1, 3, -2)
    reads.clear()
    assert run.load(path=("mapped", np.s_[7, :2])).tolist() == [7, 7] and run.load(path=("records", 5, "x")) == 2.5
    assert sum(reads.values()) < 2.1 * 2**20


def test_paths_into_frames_and_masked_arrays_give_what_indexing_gives(run):
    frame = pd.DataFrame({"a": [1, 2, 3], 0: [0.5, 1.5, 2.5], "when": pd.date_range("2020", periods=3)})
    state = {
        "frame": frame,
        "labelled": frame.set_axis([2, 0, 0]),
        "dated": frame.set_index("when").asfreq("D"),
        "mixed": frame.assign(text=["x", "y", None]).set_axis(["p", "q", "r"]),
    }
    run.save(state | {"masked": (masked := np.ma.masked_less(np.arange(6).reshape(2, 3), 2))})
    for name, value in state.items():
        paths = [["a"], [0], [slice(1, 3)], ["a", slice(None, None, 2)], [0, value.index[1]], [0, value.index[0]]]
        for steps in paths:
            expected = value[steps[0]][steps[1]] if steps[1:] else value[steps[0]]
            assert state_hash(run.load(path=(name, *steps))) == state_hash(expected)
    for key in np.s_[1], np.s_[0, 1], np.s_[1, 1], np.s_[:, 1:]:
        assert repr(run.load(path=("masked", key))) == repr(masked[key])
