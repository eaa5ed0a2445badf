"""The reader that is written from the format pages, with none of pagestore's code, reads the checked-in stores."""

import json
import random
import re
import struct
from pathlib import Path

import numpy as np
import pytest
from msgspec.msgpack import decode as unpack

from pagestore import state_hash
from tests.formats import format_2_history as history
from tests.formats.reader import layouts
from tests.formats.reader.pages import Pages
from tests.formats.reader.runs import Run, Timeline

HERE = Path(__file__).parent
DOCS = HERE.parents[1] / "docs"
HASHES = json.loads((history.FOLDER / "hashes.json").read_text())
STORES = {"local": layouts.local, "s3": layouts.bucket, "shared": layouts.shared}
LAYOUTS = STORES | {"main.pack": layouts.packed}


@pytest.fixture(scope="module", params=STORES)
def heads(request):
    return STORES[request.param](history.FOLDER / request.param)[1]


def runs_in(heads):
    return {name.removeprefix("run/"): Run(head) for name, head in heads.items() if name.startswith("run/")}


def test_the_reader_imports_nothing_of_pagestore():
    imports = re.findall(r"(?m)^\s*(?:from|import) (\S+)", "".join(map(Path.read_text, HERE.glob("reader/*.py"))))
    assert imports and not [name for name in imports if re.match(r"pagestore|tools|tests(?!\.formats\.reader)", name)]


@pytest.mark.parametrize("layout", ["local", "s3", "main.pack"])
def test_a_run_of_format_1(layout):
    version, heads = LAYOUTS[layout](HERE / "format_1" / layout)
    run = Run(heads["run/main"])
    assert (version, run.timeline.step, run.timeline.time) == (1, 19, 9.0)
    assert len(run.pages.read_all(run.roots())) > 200
    ids = {str(step): [each.id.hex(), each.state.hex()] for step, each in run.checkpoints().items()}
    assert ids == json.loads((HERE / "format_1/ids.json").read_text())
    assert [event for _, _, event in run.chain(run.timeline.journal)] == [{"event": step} for step in range(1, 20)]


@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_runs_history(layout):
    version, heads = LAYOUTS[layout](history.FOLDER / layout)
    run, steps = Run(heads["run/main"]), range(1, history.STEPS)
    timeline, newest = run.timeline, run.checkpoints()[steps[-1]]
    assert (version, run.value(timeline.params), run.value(newest.meta)) == (2, {"dt": 0.5}, {"step": newest.step})
    assert state_hash(run.value(newest.state)) == state_hash(history.state(newest.step))
    assert [event["event"] for _, _, event in run.chain(timeline.journal)] == [*steps, history.STEPS]
    decided = run.chain(timeline.decisions)
    assert [record[1:] for record in decided] == [pair for step in steps for pair in history.decisions(step).items()]
    assert all(position in run.positions_of(key) for position, key, _ in decided)
    uid, below, others = unpack(heads["outbox/main"].value)
    pending = [effect for at, _, effect in run.chain(timeline.effects) if at >= below and at not in others]
    assert (uid, pending) == (timeline.uid, ["pending"])
    environment, archives = run.context(timeline.context)
    assert (environment["engine"], archives["cold"]) == ("fixture", [1, 2, 3])
    assert [run.pages.read(leaf)[0] for leaf in run.pages.read(archives["pages"])[1]] == [b"leaf"]
    assert len(run.entries(timeline.witnesses)) >= len(steps)


def test_every_state_and_so_every_node_and_codec(heads):
    codecs, nodes = set(), set()
    for name, run in runs_in(heads).items():
        assert run.roots() == set(heads[f"run/{name}"].roots)
        run.pages.read_all(run.roots())
        for step, stored_hash in run.state_hashes().items():
            state = run.value(run.checkpoints()[step].state)
            if stored_hash is None:
                assert np.array_equal(state.pop("u"), history.GRID + step)
                assert state == {"step": step, "own": [[0, step], [1, step]]}
            else:
                assert state_hash(state) == stored_hash == HASHES[name][str(step)]
        codecs, nodes = codecs | run.pages.codecs_met, nodes | run.pages.nodes_met
    assert codecs >= {(0, 0), (1, 0), (2, 0), (3, 1), (4, 1), (4, 2), (5, 0), (5, 1), (6, 0)}
    assert max(bases for codec, bases in codecs if codec == 5) > 1
    assert nodes == {*range(10), *range(13, 24), 30}


def test_every_field_of_a_timeline_is_in_the_manual_and_in_use(heads):
    table = (DOCS / "format.md").read_text().partition("A **timeline**")[2].partition("###")[0]
    listed = [name for row in re.findall(r"(?m)^\| ([a-z].*?) \|", table) for name in row.replace(" ", "_").split(",_")]
    assert listed == list(Timeline._fields)

    def is_used(value):
        return any(map(is_used, value)) if isinstance(value, list) else bool(value)

    timelines = [run.timeline for run in runs_in(heads).values()]
    assert [field for field in listed if not any(is_used(getattr(each, field)) for each in timelines)] == []


def test_surroundings_and_claims(heads):
    first, second, group = (Run(heads[f"run/{name}"]) for name in ("first", "second", "group"))
    kept, stream = first.value(first.checkpoints()[2].surroundings), random.Random(1)
    stream.random(), stream.random()
    key, position, _ = kept["generators"]["random"]
    assert (*struct.unpack("<624I", key), position) == stream.getstate()[1]
    place = f"{history.__name__}:Settings", "launches"
    assert (kept["attributes"], second.value(second.timeline.surroundings)["attributes"]) == ({place: 2}, {place: 7})
    uid, _, heir, _, start, *_ = unpack(heads["claims/first"].value)["random"]
    assert (uid, heir, start[:2]) == (first.timeline.uid, "second", [key, position])
    assert group.value(group.checkpoints()[1].surroundings)["by_rank"]["notes"]["ranks"] == 2


def test_a_tag_a_correction_and_what_can_be_undone(heads):
    assert list(Run(heads["tag/early"]).checkpoints()) == [2]
    run = Run(heads["run/changed é"])
    assert run.value(run.checkpoint(run.checkpoints()[2].corrected).state) == {"step": 2}
    for name, action, newest in [("changed é", "rewind", {"step": 3}), ("deleted", "deletion", "gone")]:
        head = heads[f"undo/{name}"]
        stored_action, _, before, roots, *_ = unpack(head.value)[-1]
        old = Run(head, before)
        assert (stored_action, old.value(old.checkpoints()[old.timeline.step].state)) == (action, newest)
        assert Pages(head.form_of).read_all(head.roots) >= set(roots)
