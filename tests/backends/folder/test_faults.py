"""What a file server can do to a shared folder: lose power, fill up, and answer a call's second copy."""

import errno
import random
from itertools import pairwise

import pytest

from pagestore.errors import BackendError, CommitUnknownError, PagestoreError
from pagestore.pages.backend import NoRoomError
from tests.backends.folder.fake import FakeFiles, FakeFolder, failure
from tests.backends.s3.pages import collect, commit, fork, noise, restore, retain, whole

pytestmark = pytest.mark.usefixtures("small_packs")


def cut_the_power_at_every_step(is_synced=lambda folder, before: True):
    """After each cut, a head must be as it was last acknowledged, or as it was about to be."""
    folder = FakeFolder()
    backend, stages = folder.open(), []
    for change in (
        lambda: None,
        lambda: commit(backend, "a", whole(noise(0))),
        lambda: commit(backend, "a", *(whole(noise(seed)) for seed in range(1, 7))),
        lambda: fork(backend, backend.head("a"), "b"),
        lambda: retain(backend, "a", None),
        lambda: retain(backend, "b", backend.head("b").roots[:2]),
        lambda: collect(backend),
    ):
        change()
        stages.append((len(folder.journal), {name: restore(backend, name) for name in "ab"}))
    folder.journal = [
        step if step[0] != "sync" or is_synced(step[1], before[0]) else ("sync", None)
        for before, step in zip([("",), *folder.journal], folder.journal, strict=False)
    ]
    chance = random.Random(0)
    for (start, old), (end, new) in pairwise(stages):
        for steps in [*range(start, end), *[end] * 8]:
            survivor = folder.after_power_cut(steps, chance).open()
            for name in "ab":
                assert restore(survivor, name) in ([new[name]] if steps == end else [old[name], new[name]])
            collect(survivor)


def test_a_power_cut_loses_no_acknowledged_commit():
    cut_the_power_at_every_step()


@pytest.mark.parametrize(
    ("ending", "after"),
    [("packs", "rename"), ("heads", "rename"), (".head", "write"), (".head", "rename"), (".draft", "write")],
)
def test_each_sync_is_needed(ending, after):
    with pytest.raises((AssertionError, PagestoreError)):
        cut_the_power_at_every_step(lambda folder, before: not (folder.endswith(ending) and before == after))


def test_a_change_that_fails_because_it_was_sent_twice_is_known_to_have_succeeded():
    folder = FakeFolder()
    blobs = folder.blobs(files := FakeFiles(folder))
    files.hook = lambda request, send: [send(), send()][1]
    first = blobs.put_if("heads/a", b"1", None)
    second = blobs.put_if("heads/a", b"2", first.etag)
    assert blobs.get("heads/a") == (b"2", second.etag)
    assert blobs.put_if("heads/a", b"3", first.etag) == (None, False)


@pytest.mark.parametrize("applied", [False, True])
def test_a_commit_whose_rename_is_never_answered_is_unknown(applied):
    backend, is_down = FakeFolder().open(), False
    head = commit(backend, "a", whole(b"first"))

    def hook(request, send):
        nonlocal is_down
        if request.is_("rename", "heads/") and not is_down:
            is_down = True
            if applied:
                send()
        if is_down:
            raise failure(errno.EIO)
        return send()

    backend.client.hook = hook
    with pytest.raises(CommitUnknownError):
        commit(backend, head, whole(b"second"))


def test_a_cache_that_never_catches_up_is_an_error_and_not_a_loss():
    folder = FakeFolder()
    head = commit(folder.open(), "a", whole(noise(0)))

    def hook(request, send):
        if request.is_("GET", "packs/"):
            raise failure(errno.ENOENT)
        return send()

    backend = folder.open()
    backend.client.hook = hook
    with pytest.raises(BackendError, match="cache times"):
        restore(backend, head.name)


def test_gc_makes_room_on_a_disk_too_full_for_a_compaction():
    folder = FakeFolder()
    backend = folder.open()
    roots = commit(backend, "a", *(whole(noise(seed)) for seed in range(40))).roots
    retain(backend, "a", roots[:20:2])

    def used():
        return sum(len(body or b"") for body in folder.history[-1].values())

    def hook(request, send):
        reply = send()
        if request.verb == "write" and used() > limit:
            folder.apply("unlink", folder.journal[-1][1])
            raise failure(errno.ENOSPC)
        return reply

    limit, backend.client.hook = used() + 4000, hook
    with pytest.raises(NoRoomError):
        commit(backend, "b", whole(noise(-1, 6000)))
    collect(backend)
    assert used() < 0.6 * limit
    assert restore(backend, "a") == [noise(seed) for seed in range(0, 20, 2)]
