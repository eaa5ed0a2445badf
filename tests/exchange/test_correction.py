import numpy as np
import pytest

import pagestore
from pagestore import NotFoundError, UsageError, exchange, state_hash
from pagestore.run import view_of


def start():
    return {
        "params": {"dt": 0.1, "size": (2, 3), "debug": True},
        "agents": {17: {"x": 1}, 18: {"x": 2}},
        "queue": ["a", "b", "c", "d"],
        "grid": np.zeros((2, 3), np.int16),
    }


@pytest.fixture
def run():
    with pagestore.open("memory://") as store:
        run = store.run("a")
        run.save(start(), time=1.5, meta={"by": "engine"})
        yield run


@pytest.fixture
def patch(tmp_path):
    def write(text, name="fix.toml"):
        (tmp_path / name).write_text(text)
        return tmp_path / name

    return write


def test_a_patch_is_one_commit_that_says_what_it_changed(run, patch):
    first, revision = run.checkpoint(), view_of(run).head.revision
    text = """
        params = { dt = 1, size = [4, 5], debug."$delete" = true }
        agents.17.x = 5
        queue = { 0."$delete" = true, -2."$delete" = true, 1 = "B" }
        grid = { "1,2" = 7, 0 = [1, 2, 3] }
    """
    result = exchange.edit(run, patch(text), reason="typo")
    assert result.checkpoint.state_hash == state_hash(
        {
            "params": {"dt": 1.0, "size": (4, 5)},
            "agents": {17: {"x": 5}, 18: {"x": 2}},
            "queue": ["B", "d"],
            "grid": np.int16([[1, 2, 3], [0, 0, 7]]),
        }
    )
    assert (view_of(run).head.revision, run.step, run.checkpoint().meta) == (revision + 1, 0, {"by": "engine"})
    assert state_hash(result.checkpoint.corrected.load()) == state_hash(start())
    (entry,) = run.journal()
    assert (entry.step, entry.event["reason"], entry.event["corrects"]) == (0, "typo", first.id)
    assert entry.event["changes"][0] == {"path": "state['params']['dt']", "before": "0.1", "after": "1.0"}


def test_replay_has_the_correction_and_never_sees_its_event(store, patch):
    def add(state, event):
        return {"total": state["total"] + event}

    run = store.run("a")
    run.save({"total": 0})
    with run.commit() as commit:
        commit.append(1)
        commit.save({"total": 1})
    exchange.edit(run, patch("total = 100"))
    run.append(2)
    run.append(3)
    run.save({"total": 105})
    for _ in range(2):
        assert [run.load(step, apply=add)["total"] for step in range(5)] == [0, 100, 102, 105, 105]
        run.prune(keep_last=1)
        store.gc()
    assert [checkpoint.step for checkpoint in run.checkpoints()] == [0, 1, 4]
    assert run.checkpoint(1).corrected.load() == {"total": 1}


def test_events_that_the_newest_checkpoint_lacks_are_not_lost(run, patch):
    run.append("later")
    with pytest.raises(pagestore.ReplayError, match=r"has 1 events after .* as a checkpoint, or rewind"):
        exchange.edit(run, patch("params.dt = 0.2"))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("params.td = 1", r"no state\['params'\]\['td'\].*--add"),
        ('gone."$delete" = true', r"no state\['gone'\]"),
        ('params.dt = "0.25"', "is text"),
        ('grid."0,0" = 1.5', "not a value of int16"),
        ('grid."0,0" = 99999', "does not fit"),
        ('grid."5,0" = 1', "there is no"),
        ("grid.0 = [1, 2]", "shape"),
        ("grid = 1", "as many dimensions"),
        ('queue = { 3 = "x", -1 = "y" }', "twice"),
        ('"$delete" = true', "whole state"),
    ],
)
def test_a_mistake_commits_nothing(run, patch, text, message):
    with pytest.raises((NotFoundError, UsageError), match=message):
        exchange.edit(run, patch(text))
    assert run.store.run("a").step == 0


def test_keys_are_added_on_request_and_tables_replaced_with_value(run, patch):
    text = '{"agents": {"19": {"x": 3, "y": {"z": 4}}}, "params": {"$value": {"dt": 2}}, "note": null, "log": {}}'
    state = exchange.edit(run, patch(text, "fix.json"), add=True).checkpoint.load()
    assert (state["agents"][19], state["params"], state["note"]) == ({"x": 3, "y": {"z": 4}}, {"dt": 2}, None)
    assert state["log"] == {}


def test_an_edited_export_is_a_patch_of_only_what_was_edited(run, tmp_path):
    exchange.export(run.checkpoint(), tmp_path / "s.toml")
    assert exchange.edit(run, tmp_path / "s.toml") == exchange.Correction([], None)
    (tmp_path / "s.toml").write_text((tmp_path / "s.toml").read_text().replace("0.1", "0.2"))
    assert exchange.edit(run, tmp_path / "s.toml", dry_run=True).changes == [("state['params']['dt']", "0.1", "0.2")]
    assert run.step == 0


def test_value_changes_a_type(run, patch):
    state = exchange.edit(run, patch('params.dt."$value" = "auto"\ngrid."$value" = [1]')).checkpoint.load()
    assert (state["params"]["dt"], state["grid"]) == ("auto", [1])


def test_an_array_file_replaces_a_part(run, tmp_path):
    np.save(tmp_path / "grid.npy", np.ones(4))
    exchange.edit(run, tmp_path / "grid.npy", path="grid")
    assert run.load(path="grid").tolist() == [1, 1, 1, 1]
    with pytest.raises(UsageError, match="--path"):
        exchange.edit(run, tmp_path / "grid.npy")
