"""The verbs that only read, none of which has the class of the stored values."""

import numpy as np
import pytest

import pagestore
from pagestore.pages.reader import PageReader


def test_every_verb_reads_every_backend(anywhere, tmp_path):
    assert [(run["name"], run["step"], run["checkpoints"]) for run in anywhere.json("ls")["runs"]] == [("base", 5, 6)]
    assert [row["step"] for row in anywhere.json("log", "base")] == list(range(6))
    assert "3: Order(id=3, price=1.5)" in anywhere("show", "base@3").stdout
    assert anywhere("diff", "base@1", "base@2").stdout.splitlines() == [
        "state['u']: 100 of 10,000 cells changed, by up to 2; first at [2, 0]: 0.0 -> 2.0",
        "state['orders'][2]: added Order(id=2, price=1.5)",
    ]
    event = {"$type": "shop:Order", "id": 5, "price": 2.5}
    assert anywhere.json("journal", "base")[-1] == {"position": 4, "step": 5, "time": 2.5, "event": event}
    assert "Order(id=2, price=3.5)" in anywhere("decisions", "base", "ticket-2").stdout
    assert [row["effect"]["id"] for row in anywhere.json("outbox", "base")] == [1, 2, 3, 4, 5]
    usage = anywhere.json("du")
    assert usage["runs"][0]["own_bytes"] == usage["stored_bytes"] < usage["logical_bytes"]
    anywhere("report", str(tmp_path / "page.html"))
    assert "state['u']" in (tmp_path / "page.html").read_text()


def test_show_gives_the_facts_of_a_checkpoint(local):
    text = local("show", "base", "--time", "1.2").stdout
    for fact in ("step          2", "shop 1.2, with tax 3", "{'rate': 0.5}", "includes 2 events; 3 later", "books"):
        assert fact in text
    facts = local.json("show", "base@2", "--path", "u")
    assert (facts["state"]["shape"], facts["state"]["dtype"], facts["decisions"]) == ([100, 100], "float64", 4)
    assert facts["meta"]["last"]["price"] == "inf"


@pytest.mark.parametrize("path", ["orders.2.price", "['orders'][2]['price']", 'state["orders"][2]["price"]'])
def test_paths_are_dotted_or_subscripts(local, path):
    assert local("show", "base", "--path", path).stdout.endswith("state['orders'][2]['price']: 1.5\n")


@pytest.mark.parametrize(
    ("options", "steps"),
    [
        (["--last", "2"], [4, 5]),
        (["--from", "2", "--to", "3"], [2, 3]),
        (["--to", "3", "--last", "1"], [3]),
        (["--from", "5", "--last", "3"], [5]),
        (["--from", "9"], []),
    ],
)
def test_ranges_of_steps(local, options, steps):
    for verb in ("log", "journal"):
        assert [row["step"] for row in local.json(verb, "base", *options)] == steps


def test_long_lists_show_their_newest_and_say_so(local):
    with pagestore.open(local.location) as store:
        run = store.run("long")
        for step in range(30):
            with run.commit(step) as commit:
                commit.save(step)
                for index in range(3):
                    commit.append((step, index))
    result = local("log", "long")
    assert len(result.stdout.splitlines()) == 21
    assert "the run has 30" in result.stderr
    assert len(local.json("log", "long", "--all")) == 30
    assert [row["position"] for row in local.json("journal", "long")] == list(range(70, 90))


def test_decisions_by_key(local):
    assert local.json("decisions", "base", "3") == [{"key": 3, "step": 3, "time": 1.5, "record": "by number"}]
    assert len(local.json("decisions", "base")) == 10
    local("rewind", "base@2", "--yes")
    assert "no decision 'ticket-3'" in local("decisions", "base", "ticket-3", status=2).stderr


def test_acknowledged_effects_leave_the_outbox(local):
    ids = [row["delivery_id"] for row in local.json("outbox", "base")]
    with pagestore.open(local.location) as store:
        store.run("base").outbox.acknowledge(ids[0], ids[3])
    assert [row["delivery_id"] for row in local.json("outbox", "base")] == [ids[1], ids[2], ids[4]]


def test_diff_limits_and_other_stores(local, tmp_path):
    cut = local.json("diff", "base@0", "base", "--limit", "2")
    assert ([row["where"] for row in cut["differences"]], cut["more"]) == (["state['u']", "state['orders'][1]"], True)
    assert local("diff", "base", "base@5").stdout == "No differences.\n"
    with pagestore.open(tmp_path / "other") as other:
        other.run("r").save({"u": 1})
    found = local.json("diff", "base", "r", "--other-store", str(tmp_path / "other"))["differences"]
    assert [row["kind"] for row in found] == ["type", "removed"]


def test_names_may_hold_at_signs(local):
    with pagestore.open(local.location) as store:
        for name in ("me@home", "base@2", "solo@7", "@start"):
            store.run(name).save(name, 9)
        store.run("base").tag("v@1", 1)
    points = {
        "me@home": ("me@home", 9),
        "me@home@9": ("me@home", 9),
        "base@2": ("base", 2),
        "base@2@": ("base@2", 9),
        "solo@7": ("solo@7", 9),
        "@start": ("@start", 9),
        "@v@1": ("v@1", 1),
    }
    for point, expected in points.items():
        facts = local.json("show", point)
        assert (facts.get("run") or facts["tag"], facts["step"]) == expected


def test_stored_text_cannot_steer_a_terminal(local):
    hostile = "\x1b]0;title\x07\r\n\u202e\ud800"

    class Shifty:
        pass

    pagestore.register(Shifty, lambda _: 0, lambda _: Shifty(), name="\x1b[2J")
    with pagestore.open(local.location) as store:
        store.run("[red]x").save({})
        with store.run("[red]x").commit() as commit:
            commit.save({hostile: hostile, "object": Shifty()}, meta={hostile: 1})
            commit.append(hostile)
            commit.decide(hostile[:-1], hostile)
    for verb, *more in (["show"], ["log"], ["journal"], ["decisions"], ["diff", "[red]x@0"]):
        text = local(verb, "[red]x", *more).stdout
        assert "\\x1b" in text
        assert text.replace("\n", "").isprintable()
    assert local.json("journal", "[red]x")[0]["event"] == hostile
    assert "[red]x" in local("ls").stdout


def test_looking_reads_little_of_a_long_run(local, monkeypatch):
    with pagestore.open(local.location) as store:
        run = store.run("long")
        for step in range(600):
            run.save({"step": step})
    reads, read = [], PageReader.read
    monkeypatch.setattr(PageReader, "read", lambda *arguments: reads.append(1) or read(*arguments))
    for arguments, most in ((["ls"], 0), (["log", "long"], 23), (["show", "long@77"], 4)):
        reads.clear()
        local(*arguments)
        assert len(reads) <= most


def test_json_holds_awkward_values(local):
    loop = [2**70, {1: None}, np.float32(0.5), np.eye(2), {"b", "a"}, float("nan")]
    loop.append(loop)
    with pagestore.open(local.location) as store:
        run = store.run("odd")
        for step in range(2):
            run.save({10**5000: step})
        run.append(loop)
    event = local.json("journal", "odd")[0]["event"]
    assert event == [2**70, {"$items": [[1, None]]}, 0.5, [[1, 0], [0, 1]], ["a", "b"], "nan", "..."]
    assert [row["after"] for row in local.json("diff", "odd@0", "odd@1")["differences"]] == ["1"]


def test_show_gives_the_policy_the_stores_size_and_what_a_load_needs(local):
    with pagestore.open(local.location) as store:
        store.run("base").set_retention(keep_last=3)
        policy = str(store.run("base").retention)
    text, facts = local("show", "base", "--needs").stdout, local.json("show", "base", "--needs")
    assert f"retention     {policy}" in text
    assert "needs         shop:Order" in text
    assert "\nstore   " in text
    assert (facts["retention"], facts["needs"]) == (policy, {"classes": ["shop:Order"], "packages": []})
    assert facts["store"]
