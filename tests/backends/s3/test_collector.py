"""What a collection frees, what it leaves alone, and what it reports."""

import threading

import pytest

from pagestore.backends.objects import layout
from tests.backends.s3.fake import FakeBucket
from tests.backends.s3.pages import changed, collect, commit, delta, fork, noise, restore, retain, whole


def history(backend, name, steps):
    """Each step changes one page of 200 KiB, and replaces another. Returns the bodies."""
    bodies = [noise(0, 200_000)]
    form = whole(bodies[0])
    head = commit(backend, name, form)
    for step in range(1, steps):
        base, base_form = bodies[-2 if step > 1 else -1], form[1]
        bodies += [changed(base, step), noise(step, 200_000)]
        form = delta(bodies[-2], base, base_form)
        head = commit(backend, head, form, whole(bodies[-1]))
    return bodies


def test_after_pruning_the_bucket_is_as_small_as_a_fresh_one(bucket):
    backend = bucket.open()
    bodies = history(backend, "run/a", 30)
    kept = retain(backend, "run/a", backend.head("run/a").roots[-2:])
    for number in range(3):
        fork(backend, kept, f"run/fork{number}")
    before = bucket.size()
    estimate = collect(backend, dry_run=True, compact=True)
    assert bucket.size() == before
    report = collect(backend, compact=True)
    assert (report.live_pages, report.deleted_pages, report.reencoded_pages) == (5, len(bodies) - 2, 1)
    assert report.returned_bytes == pytest.approx(before - bucket.size(), rel=0.001)
    assert estimate.returned_bytes == pytest.approx(report.returned_bytes, rel=0.01)
    fresh = FakeBucket()
    commit(fresh.open(), "run/a", *map(whole, bodies[-2:]))
    assert bucket.size() <= 1.02 * fresh.size()
    assert restore(backend, "run/fork2")[:2] == bodies[-2:]


@pytest.mark.parametrize("compact", [False, True])
def test_small_packs_are_merged_once(bucket, compact):
    backend = bucket.open()
    bodies = history(backend, "run/a", 20)
    fork(backend, backend.head("run/a"), "run/b")
    collect(backend, compact=compact)
    packs = bucket.packs()
    assert len(packs) == 2  # forms, and indexes
    assert collect(backend, compact=compact).returned_bytes == 0
    assert bucket.packs() == packs
    assert restore(backend, "run/a") == bodies


def test_compaction_shares_the_pages_of_unrelated_runs(bucket):
    backend = bucket.open()
    for name in "abc":
        commit(backend, f"run/{name}", whole(noise(0, 100_000)), whole(name.encode()))
    collect(backend, compact=True)
    assert bucket.size() < 105_000
    retain(backend, "run/a", None)
    collect(backend)
    assert restore(backend, "run/c") == [noise(0, 100_000), b"c"]


def test_a_deleted_run_is_freed_and_counted_and_strangers_are_left_alone(bucket):
    strangers = ["store/packs/notes.txt", "store/heads/x.head", "store/packs/inner/format", "store/readme", "other"]
    strangers += [f"{folder}/0000000000-0123456789abcdef-0.pack" for folder in ("store2/packs", "store/packs/packs")]
    bucket.objects = dict.fromkeys(strangers, b"theirs")
    backend = bucket.open()
    forms = [whole(noise(seed, 50_000)) for seed in range(3)]
    commit(backend, "run/a", *forms)
    retain(backend, "run/a", None)
    report = collect(backend)
    assert (report.deleted_pages, report.deleted_bytes) == (3, sum(len(form) for _, form in forms))
    assert set(bucket.objects) == {*strangers, "store/format", "store/epoch", f"store/{layout.head_key('run/a')}"}
    assert collect(backend).deleted_pages == 0


def test_more_packs_than_one_listing_or_one_delete_takes(bucket):
    backend = bucket.open()
    head = backend.head("run/a")
    for step in range(1100):
        head = commit(backend, head, whole(b"%d" % step), keep=False)
    assert collect(backend).deleted_pages == 1099
    assert len(bucket.packs()) == 1


@pytest.mark.parametrize(("code", "freed"), [("InternalError", 2), ("AccessDenied", 1)])
def test_errors_inside_a_batch_delete_are_retried_or_not_counted(bucket, caplog, code, freed):
    backend = bucket.open()
    for seed in range(2):
        commit(backend, f"run/{seed}", whole(noise(seed, 50_000)))
        retain(backend, f"run/{seed}", None)
    before = sum(map(len, bucket.packs().values()))

    def hook(request, send):
        if request.verb != "DELETE":
            return send()
        backend.client.hook = None
        spared = request.options["Delete"]["Objects"].pop()
        return send() | {"Errors": [spared | {"Code": code}]}

    backend.client.hook = hook
    report = collect(backend)
    assert report.deleted_pages == freed
    assert report.returned_bytes == before - sum(map(len, bucket.packs().values()))
    assert (code in caplog.text) == (freed == 1)


def test_an_unfinished_commit_is_reported_until_the_next_one(bucket, small_packs):
    backend = bucket.open()
    head = commit(backend, "run/a", whole(b"first"))
    transaction = backend.begin(head)
    for seed in range(8):
        transaction.put(*whole(noise(seed)))
    transaction._writer.finish()
    assert collect(bucket.open()).pending_bytes > 8 * 2048
    commit(bucket.open(), "run/a", whole(b"second"))
    assert collect(bucket.open()).pending_bytes == 0
    assert bucket.size() < 2048


def test_a_writer_that_beats_every_swap_does_not_starve_the_collector(bucket, monkeypatch):
    writer = bucket.open()
    commit(writer, "run/a", whole(noise(0, 100_000)))
    heads_written = [retain(writer, "run/a", [])]
    settled, resume = threading.Semaphore(0), threading.Event()
    threads = []

    def pause(seconds):
        settled.release()
        resume.wait(60)

    def write():
        heads_written.append(commit(writer, heads_written[-1], whole(b"%d" % len(heads_written))))
        settled.release()

    def hook(request, send):
        """One commit goes before each of the collector's swaps, unless the writer is pausing."""
        if request.is_("PUT", "heads/") and len(heads_written) > len(threads):
            threads.append(threading.Thread(target=write))
            threads[-1].start()
            settled.acquire()
        return send()

    monkeypatch.setattr("pagestore.support.backoff.sleep", pause)
    collect(bucket.open(hook))
    resume.set()
    for thread in threads:
        thread.join()
    assert bucket.size() < 10_000
    assert len(restore(writer, "run/a")) == len(threads) == 30
