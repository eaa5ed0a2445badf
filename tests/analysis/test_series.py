"""`series` in Python and as a verb."""

import csv
import io
import json
import tracemalloc
from dataclasses import dataclass
from datetime import date

import numpy as np
import pandas as pd
import polars as pl
import pytest
from click.testing import CliRunner

from pagestore import NotFoundError, UsageError
from pagestore.checkpoint import as_stored
from pagestore.cli import main
from pagestore.history.series import values_at
from pagestore.pages.reader import PageReader
from pagestore.values.path_text import parse_path, path_text
from pagestore.values.paths import show_path


@dataclass
class Person:
    name: str
    wealth: float


def test_a_series_of_slices_on_every_backend(store):
    run, u, expected = store.run("r"), np.random.default_rng(0).random((300, 500)), {}
    for step in range(0, 18, 3):
        u[260:, step] += 1
        expected[step] = u[255:270, ::7].copy()
        run.save({"u": u}, step)
    found = run.series(("u", np.s_[255:270, ::7]), 1, every=2)
    assert list(found) == [6, 12]
    assert all(np.array_equal(value, expected[step]) and value.base is None for step, value in found.items())
    assert run.series(("u", (269, 0))) == {step: value[-1, 0] for step, value in expected.items()}


def test_every_must_pick_something(local_store):
    run = local_store.run("r")
    for step in 1, 2, 3:
        run.save({"x": step}, step)
    with pytest.raises(NotFoundError, match="from step 1 to 3 is at a multiple of 5"):
        run.series("x", every=5)
    for every in 0, 1.5, True:
        with pytest.raises(UsageError, match="every"):
            run.series("x", every=every)


def test_time_and_memory_follow_the_result(local_store, monkeypatch):
    run, u = local_store.run("r"), np.random.default_rng(0).random((2000, 1000))
    for step in range(12):
        u[:, step] += 1
        run.save({"u": u}, step)
    decoded, read = [], PageReader.read
    monkeypatch.setattr(PageReader, "read", lambda *given: decoded.append(len((page := read(*given)).body)) or page)
    tracemalloc.start()
    rows = run.series(("u", 5))
    held = tracemalloc.get_traced_memory()[0]
    tracemalloc.stop()
    assert rows[11].tolist() == u[5].tolist()
    assert sum(decoded) < 12.1 * 2**20
    assert held < 2**20


def test_steps_that_are_pruned_during_a_series_are_left_out(local_store):
    run = local_store.run("r")
    for step in range(6):
        run.save({"u": np.random.default_rng(step).random(9000)}, step)
    listed = list(map(as_stored, local_store.run("r").checkpoints()))
    run.prune(keep_every=2)
    local_store.gc(compact=True)
    found = values_at(listed, ("u", 0), allow_pickle=False)
    assert found == {step: np.random.default_rng(step).random() for step in (0, 2, 4, 5)}


@pytest.fixture
def series(local_store):
    run = local_store.run("r")
    for step, note in enumerate(["=1+1", ' \t@x,"y"\n', "-3", "\x1b[31mred"]):
        state = {
            "note": note,
            "time": -step / 4,
            "u": np.arange(2400.0).reshape(2, 1200) + step,
            "people": [Person(f"+{n}", n * step) for n in range(step + 1)],
            "frame": pd.DataFrame({"x": [step, 1.5]}),
            "=key": np.float32("nan"),
        }
        run.save(state | ({"late": [step]} if step > 1 else {}), step, time=step / 2)

    def invoke(*arguments, status=0):
        result = CliRunner().invoke(main, ["series", local_store.location, "r", *arguments])
        assert result.exit_code == status, result.output
        return result.output

    return invoke


def test_the_verb_prints_a_table(series):
    assert [
        line.split() for line in series("u[1, :2]", "late", "u.0", "note", "--from", "1", "--every", "3").splitlines()
    ] == [
        ["STEP", "TIME", "u[1,", ":2][0]", "u[1,", ":2][1]", "late[0]", "u.0", "note"],
        ["3", "1.5", "1203", "1204", "3", "3,", "4,", "5,", "6,", "...", r"\x1b[31mred"],
    ]


def test_the_verb_prints_json(series):
    assert json.loads(series("u.0", "people[:].wealth", "people.0", "late", "frame.x", "--to", "2", "--json"))[1] == {
        "step": 1,
        "time": 0.5,
        "values": {
            "u.0": list(range(1, 1201)),
            "people[:].wealth": [0, 1],
            "people.0": {"$type": f"{__name__}:Person", "name": "+0", "wealth": 0},
            "frame.x": [1, 1.5],
        },
    }


def test_stored_text_stays_text_in_csv(series):
    text = series("note", "time", "people[-2:].name", "=key", "late.0", "--csv")
    header, *rows = csv.reader(io.StringIO(text), quoting=csv.QUOTE_NONNUMERIC)
    assert header == [
        "step",
        "time",
        "note",
        "state.time",
        "people[-2:].name[0]",
        "people[-2:].name[1]",
        "'=key",
        "late.0",
    ]
    assert [row[2] for row in rows] == ["'=1+1", '\' \t@x,"y"\n', "'-3", "\x1b[31mred"]
    assert [row[3] for row in rows] == [0, -0.25, -0.5, -0.75]
    assert [row[5] for row in rows] == ["", "'+1", "'+2", "'+3"]
    assert [row[7] for row in rows] == ["", "", 2, 3]


def test_a_column_keeps_its_place_in_csv_when_it_gains_a_null(local_store):
    for last in 2.5, None:
        columns = {"a": [1.5, last]}
        state = {"pl": pl.DataFrame(columns), "pd": pd.DataFrame(columns, dtype="Float64"), "day": date(2020, 1, 2)}
        local_store.run("r").save(state | {"m": np.ma.masked_equal([1.5, last or -999], -999)})
    printed = CliRunner().invoke(main, ["series", local_store.location, "r", "pl.a", "pd", "m", "day", "--csv"]).output
    assert list(csv.reader(io.StringIO(printed))) == [
        ["step", "time", "pl.a[0]", "pl.a[1]", "pd.a[0]", "pd.a[1]", "m[0]", "m[1]", "day"],
        ["0", "", *["1.5", "2.5"] * 3, "2020-01-02"],
        ["1", "", *["1.5", ""] * 3, "2020-01-02"],
    ]


def test_the_verb_names_what_is_wrong(series):
    assert "there is no state['u'][2] in any" in series("note", "u[2]", status=2)
    assert "is not a path" in series("u[", status=2)
    assert "not both" in series("u", "--csv", "--json", status=2)


@pytest.mark.parametrize(
    "path",
    [
        ("fields", "u", np.s_[5, 10:20]),
        ("people", np.s_[:], "wealth", 0),
        ("agents", 17, "x"),
        ("u", np.s_[..., None, ::-1]),
        ("u", (3, 4)),
        ("a.b", "17", "class", "ﬁ"),
        ("state", np.s_[1:]),
    ],
)
def test_a_path_that_is_printed_can_be_typed(path):
    assert parse_path(path_text(path)) == parse_path(show_path(path)) == path
