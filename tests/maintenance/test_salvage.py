import os

import numpy as np
import pytest

import pagestore
from pagestore.run import view_of
from pagestore.store import backend_of
from tests.damage import corrupt_page, delete_page, reached_pages
from tests.maintenance.histories import Packs, add, everything, field, fields, largest_page


@pytest.fixture
def memory():
    with pagestore.open("memory://") as store:
        yield store


def steps(run):
    return [checkpoint.step for checkpoint in run.checkpoints()]


def segment(run, log, step):
    return next(
        entry.id for entry in view_of(run).timeline.logs()[log].entries(view_of(run).reader) if entry.step == step
    )


def salvaged(store, **options):
    report = store.salvage(**options)
    assert report.after.ok
    store.gc(compact=True)
    assert store.verify().ok
    return {loss.name: loss for loss in report.losses}


def test_exactly_the_affected_checkpoints_and_tags_go(local_store):
    run = everything(local_store)
    delete_page(local_store, run.checkpoint(6).state_hash)
    with pytest.raises(pagestore.MissingPageError):
        local_store.gc()
    heads = backend_of(local_store).heads()
    plan = local_store.salvage(dry_run=True)
    assert plan.dry_run and local_store.salvage(confirm=lambda plan: False) == plan
    assert backend_of(local_store).heads() == heads
    losses = salvaged(local_store)
    assert list(losses.values()) == plan.losses
    assert {name: (loss.damaged, loss.deleted) for name, loss in losses.items()} == {
        "a": ([6], False),
        "t": ([6], True),
    }
    run.refresh()
    assert steps(run) == [step for step in range(19) if step != 6]
    assert run.load(6, apply=add) == {"total": 21}
    assert (len(list(run.journal())), len(run.decisions), len(run.outbox.pending())) == (20, 60, 20)
    assert local_store.tags() == {}
    assert local_store.salvage().losses == []


@pytest.mark.parametrize("keep_events", [False, True])
def test_without_its_newest_checkpoint_a_run_is_rewound_or_replays(memory, keep_events):
    run = everything(memory)
    corrupt_page(memory, run.checkpoint(18).state_hash)
    loss = salvaged(memory, keep_events=keep_events)["a"]
    run.refresh()
    if keep_events:
        assert (loss.damaged, loss.rewound_to, loss.events) == ([18], None, 0)
        assert run.resume(dict, apply=add) == ({"total": 210}, 20)
    else:
        assert (loss.damaged, loss.rewound_to, loss.events, loss.decisions, loss.effects) == ([18], 17, 3, 9, 3)
        assert run.resume(dict) == ({"total": 153}, 17)
        assert run.time == 8.5
        assert run.save({}).archives["cold"].load() == [5]


def test_a_run_with_no_events_never_resumes_an_old_state_at_a_later_step(memory):
    run = fields(memory)
    delete_page(memory, run.checkpoint().id)
    salvaged(memory, keep_events=True)
    state, step = memory.run("a").resume(dict)
    assert state["step"] == step == 2


def test_a_gap_in_the_journal_takes_the_events_before_it_and_no_checkpoint(memory):
    run = everything(memory)
    delete_page(memory, segment(run, "journal", 9))
    losses = salvaged(memory)
    run.refresh()
    assert list(losses) == ["a"]
    assert (losses["a"].events, losses["a"].damaged, steps(run)) == (9, [], list(range(19)))
    assert [entry.event for entry in run.journal(10)] == list(range(10, 21))
    assert run.load(apply=add) == {"total": 210}


def test_a_gap_after_the_newest_checkpoint_takes_the_end(memory):
    run = everything(memory)
    delete_page(memory, segment(run, "journal", 20))
    loss = salvaged(memory)["a"]
    run.refresh()
    assert (loss.rewound_to, loss.events, loss.decisions) == (19, 1, 3)
    assert run.resume(dict, apply=add) == ({"total": 190}, 19)
    assert run.save({}).archives["cold"].load() == [19]


def test_lost_decisions_take_the_checkpoints_that_include_them(memory):
    run = everything(memory)
    delete_page(memory, segment(run, "decisions", 16))
    loss = salvaged(memory)["a"]
    assert (loss.damaged, loss.dependent, loss.rewound_to, loss.decisions) == ([], [16, 17, 18], 15, 15)
    assert "decisions of step 16" in loss.reasons[0]


def test_a_lost_index_of_decisions_is_built_again(memory):
    run = everything(memory)
    delete_page(memory, view_of(run).timeline.key_index.tiers[0].root)
    loss = salvaged(memory)["a"]
    assert (loss.decisions, loss.rewound_to) == (0, None)
    assert memory.run("a").decisions["2-1"] == {"at": 2}


def test_a_lost_list_takes_the_checkpoints_in_it(memory):
    run = everything(memory)
    corrupt_page(memory, view_of(run).timeline.checkpoints.levels[1][0].id)
    loss = salvaged(memory)["a"]
    assert (loss.unlisted, loss.events, steps(memory.run("a"))) == (16, 0, [16, 17, 18])


def test_a_run_of_events_alone_keeps_those_before_the_gap(memory):
    run = memory.run("a")
    for event in range(5):
        run.append(event)
    delete_page(memory, segment(run, "journal", 3))
    assert salvaged(memory)["a"].rewound_to == 2
    run.refresh()
    run.append("next")
    assert [(entry.step, entry.event) for entry in run.journal()] == [(0, 0), (1, 1), (2, 2), (3, "next")]


def test_a_delta_that_still_reads_is_kept_and_lets_go_of_its_bad_base(memory):
    run = memory.run("a")
    first = run.save(field(0))
    headers = reached_pages(memory)
    base = largest_page(memory, first)
    mark = np.frombuffer(memory.pages.get(base)[-8:]).item()
    changed = np.where(field(0) == mark, 0.5, field(0))
    run.save(changed)
    assert any(bytes.fromhex(base) in header.bases for header in reached_pages(memory).values())
    with backend_of(memory)._database.write() as table:  # Only the cell that the delta overwrites goes wrong.
        page = pagestore.pages.reader.PageReader(backend_of(memory).source()).read(bytes.fromhex(base))
        wrong = page._replace(body=bytes(page.body[:-8]) + bytes(8))
        form = pagestore.pages.chains.whole_form(bytes.fromhex(base), wrong, headers[base].width)
        table.put_forms({bytes.fromhex(base): form})
    assert salvaged(memory)["a"].damaged == [0]
    assert np.array_equal(run.load(1), changed)


@pytest.mark.parametrize("harm", [delete_page, corrupt_page])
def test_the_writer_can_save_the_lost_state_again(local_store, harm):
    run, lost = fields(local_store), np.random.default_rng(9).random(50_000)
    harm(local_store, largest_page(local_store, run.save(lost)))
    local_store.salvage()
    run.refresh()
    assert np.array_equal(run.save(lost).load(), lost)
    assert local_store.verify().ok


def test_a_run_that_moves_after_the_plan_is_left_alone(memory):
    run = fields(memory)
    delete_page(memory, run.checkpoint().id)
    with pytest.raises(pagestore.ConflictError):
        memory.salvage(confirm=lambda plan: bool(run.save("new")))
    assert memory.run("a").load() == "new"


def test_whichever_pages_are_lost_what_is_left_is_right_and_is_what_was_said(memory):
    everything(memory)
    pages = sorted(reached_pages(memory))
    rng = np.random.default_rng(0)
    for lost in [[page] for page in pages] + [rng.choice(pages, 4, replace=False).tolist() for _ in range(40)]:
        with pagestore.open("memory://") as store:
            memory.copy_to(store)
            for page_id in lost:
                delete_page(store, page_id)
            loss = salvaged(store, keep_events=bool(rng.integers(2))).get("a")
            if loss is None or loss.deleted:
                assert ("a" in store.runs()) == (loss is None)
                continue
            run = store.run("a")
            assert len(steps(run)) == 19 - len(loss.damaged) - len(loss.dependent) - loss.unlisted
            assert len(list(run.journal())) == 20 - loss.events
            assert len(dict(run.decisions)) == 60 - loss.decisions
            assert len(run.outbox.pending()) == 20 - loss.effects
            assert run.step == (20 if loss.rewound_to is None else loss.rewound_to)
            for checkpoint in run.checkpoints():
                assert checkpoint.load() == {"total": sum(range(checkpoint.step + 1))}
                assert len(checkpoint.decisions) == 3 * checkpoint.step
            if steps(run):
                assert run.load(apply=add) == {"total": sum(range(run.step + 1))}
            with run.commit() as commit:
                commit.append(1)
                commit.decide("new", 1)
                commit.save({"total": 0})
            assert store.verify().ok


@pytest.mark.parametrize("backend", ["moto", "minio"])
@pytest.mark.parametrize("how", ["lost", "flipped"])
def test_a_bad_pack_on_s3_is_salvaged(new_location, backend, how):
    location = new_location(backend)
    packs = Packs(location, os.environ["AWS_ENDPOINT_URL"])
    with pagestore.open(location) as store:
        run = fields(store, steps=2)
        before = packs.sizes()
        run.save(np.random.default_rng(9).random(50_000))
        run.fork("b")
        run.tag("t")
        packs.harm(max(packs.sizes().keys() - before.keys(), key=packs.sizes().get), how)
    with pagestore.open(location) as store:
        losses = salvaged(store)
        assert losses["t"].deleted and 2 in losses["a"].damaged and 2 in losses["b"].damaged
        for name in store.runs():
            assert steps(store.run(name)) == [step for step in range(3) if step not in losses[name].damaged]
            assert np.array_equal(store.run(name).load(0)["u"], field(0))
        assert how == "lost" or losses["a"].damaged == [2]
        store.run("a").save(np.random.default_rng(9).random(50_000))
        assert store.verify().ok
