import random
from pathlib import Path

import pytest

import pagestore


def test_history_is_changed_on_every_backend(anywhere):
    anywhere("fork", "base@2", "other")
    anywhere("tag", "base@1", "first")
    assert anywhere.json("rewind", "base@4", "--yes")["dropped"] == {
        "checkpoints": 1,
        "events": 1,
        "decisions": 2,
        "effects": 1,
    }
    assert anywhere.json("prune", "base", "--keep-last", "1", "--yes")["released"] == [2, 3]
    assert (anywhere.steps(), anywhere.steps("other")) == ([0, 1, 4], [0, 1, 2])
    anywhere("delete", "base", "--yes")
    planned = anywhere.json("gc", "--dry-run")
    assert planned["live_pages"] == anywhere.json("gc", "--compact")["live_pages"]
    anywhere("fork", "@first", "again")
    anywhere("delete", "--tag", "first", "-y")
    listed = anywhere.json("ls")
    assert ([run["name"] for run in listed["runs"]], listed["tags"]) == (["again", "other"], [])
    assert anywhere.json("show", "again")["step"] == 1
    anywhere("verify")


@pytest.mark.parametrize(
    ("arguments", "told"),
    [
        (["rewind", "base@3"], "2 checkpoints, 2 events, 4 decisions, 2 effects of 'base' after step 3"),
        (["prune", "base", "--keep-last", "2"], "3 checkpoints (steps 1, 2, 3) of 'base', keeping 3"),
        (["delete", "base"], "the run 'base', with 6 checkpoints, 5 events"),
    ],
)
def test_nothing_is_dropped_without_consent(local, arguments, told):
    before = local.json("ls")
    assert told in local(*arguments, "--dry-run").stdout
    assert told in local(*arguments, "--dry-run", "--yes").stdout
    refusal = local(*arguments, status=2).stderr
    assert told in refusal
    assert "--yes" in refusal
    assert local.json("ls") == before
    assert told in local(*arguments, "--yes").stdout
    assert local.json("ls") != before


@pytest.mark.parametrize(
    ("rules", "kept"),
    [
        (["--keep-every", "2"], [0, 2, 4, 5]),
        (["--keep-within", "1.5h"], [0, 1, 2, 3, 4, 5]),
        (["--keep-within", "0"], [0, 5]),
        (["--thin", "1"], [0, 2, 4, 5]),
        (["--max-bytes", "1GiB"], [0, 1, 2, 3, 4, 5]),
        (["--max-bytes", "1"], [0, 5]),
        (["--max-events", "1"], [0, 4, 5]),
        (["--keep-last", "2", "--drop-journal"], [4, 5]),
    ],
)
def test_each_rule_of_prune(local, rules, kept):
    local("prune", "base", *rules, "--yes")
    assert local.steps() == kept


def test_prune_falls_back_on_the_standing_policy(local):
    with pagestore.open(local.location) as store:
        store.run("base").set_retention(keep_last=2, drop_journal=True)
    local("prune", "base", "--yes")
    assert local.steps() == [4, 5]
    assert "were pruned" in local("journal", "base").stderr


def test_gc_frees_what_du_said_that_deleting_would(local):
    local("fork", "base@2", "other")
    local("gc")
    own = local.json("du")["runs"][0]["own_bytes"]
    local("delete", "base", "--yes")
    assert "Would delete" in local("gc", "--dry-run").stdout
    assert local.json("gc")["deleted_bytes"] == own > 0


def test_a_name_that_is_taken_is_refused(local):
    local("fork", "base@2", "other")
    assert "already exists" in local("fork", "base@2", "other", status=1).stderr
    local("fork", "base@2", "other", "--exist-ok")
    local("tag", "base@2", "v")
    assert "already names" in local("tag", "base@3", "v", status=1).stderr


def test_a_tag_may_be_named_as_it_is_listed(local):
    local("tag", "base@2", "@kept")
    assert [tag["name"] for tag in local.json("ls")["tags"]] == ["kept"]
    local("delete", "--tag", "@kept", "--yes")
    assert local.json("ls")["tags"] == []


def test_a_fork_or_tag_takes_a_deleted_name_and_never_a_used_one(anywhere):
    for verb, deletion in (("fork", ["again"]), ("tag", ["--tag", "again"])):
        anywhere(verb, "base@1", "again")
        anywhere(verb, "base@2", "again", status=1)
        anywhere("delete", *deletion, "--yes")
        anywhere(verb, "base@3", "again")
    assert "already exists" in anywhere("fork", "base@4", "again", status=1).stderr
    assert anywhere.steps("again") == [0, 1, 2, 3]
    anywhere("verify")


def test_a_point_in_place_of_a_run_is_explained(local):
    assert "no step or tag" in local("delete", "base@2", "--yes", status=2).stderr
    assert len(local.steps()) == 6


@pytest.mark.parametrize("age", ["1M", "30"])
def test_an_age_that_could_mean_two_things_is_refused(local, age):
    assert "ambiguous" in local("prune", "base", "--keep-within", age, "--yes", status=2).stderr
    assert local.steps() == [*range(6)]


def test_undo(anywhere):
    assert "no prune" in anywhere("undo", "base", status=2).stderr
    assert "pagestore undo" in anywhere("delete", "base", "--yes").stdout
    assert "kept for undo" in anywhere("du").stdout
    assert anywhere("undo", "base").stdout == "Undid the deletion of 'base', which has 6 checkpoints up to step 5.\n"
    anywhere("rewind", "base@2", "--yes")
    with pagestore.open(anywhere.location) as store:
        store.run("base").save("gone on")
    assert anywhere.json("undo", "base") == {
        "run": "base-before-rewind",
        "undone": "rewind",
        "step": 5,
        "checkpoints": 6,
    }


def test_a_policy_is_set_shown_and_cleared(anywhere):
    assert "no policy" in anywhere("policy", "base").stdout
    assert "for good" in anywhere("policy", "base", "--keep-last", "2", status=2).stderr
    anywhere("policy", "base", "--keep-last", "2", "--dry-run")
    assert anywhere.json("policy", "base")["retention"] is None
    anywhere("policy", "base", "--keep-last", "2", "--keep-within", "2h", "--yes")
    for verb, *arguments in (["policy", "base"], ["ls"], ["du"]):
        assert "keep_last=2, keep_within=7200" in anywhere(verb, *arguments).stdout
    anywhere("policy", "base", "--clear")
    assert anywhere.json("ls")["runs"][0]["retention"] is None


def test_ls_and_du_give_the_real_size_and_the_garbage(local):
    with pagestore.open(local.location) as store:
        store.run("large").save(random.Random(0).randbytes(3_000_000))
        store.run("large").tag("t")
        store.delete_run("large")
        store.gc()
        store.delete_tag("t")
    real = sum(path.stat().st_size for path in Path(local.location).iterdir())
    for facts in (local.json("ls")["store"], local.json("du")):
        assert facts["disk_bytes"] == real
        assert 3_000_000 < facts["garbage_bytes"] < real
    assert "would free 2.9 MiB" in local("ls").stdout


@pytest.mark.parametrize("target", ["laptop:/data/x", "laptop:x.pages"])
def test_copy_refuses_a_path_on_another_machine(local, tmp_path, monkeypatch, target):
    monkeypatch.chdir(tmp_path)
    assert "rsync" in local("copy", target, status=2).stderr
    assert not list(tmp_path.glob("laptop*"))
