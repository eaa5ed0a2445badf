"""Lost and corrupt packs: how they are reported, and how writers and the collector treat them."""

import pytest

from pagestore.errors import CorruptPageError, DamageError, MissingPageError
from pagestore.pages.backend import RetryError
from pagestore.pages.reader import PageReader
from tests.backends.s3.pages import changed, collect, commit, delta, fork, noise, restore, retain, whole

pytestmark = pytest.mark.usefixtures("small_packs")

HARMS = {
    "lost": (lambda body: None, MissingPageError),
    "cut": (lambda body: body[:10], CorruptPageError),
    "zeroed": (lambda body: bytes(len(body)), CorruptPageError),
}


def flip(bucket, body):
    """Corrupt every stored copy of a page of noise."""
    for key, pack in bucket.packs().items():
        bucket.objects[key] = pack.replace(body[500:600], bytes(100))


def unreadable(backend, head):
    reader, found = PageReader(backend.source(head, cached=False)), {}
    reader.source.prefetch(head.roots)
    for root in head.roots:
        try:
            reader.read(root)
        except DamageError as error:
            found[root] = error
    return found


@pytest.mark.parametrize("harm", HARMS)
def test_harm_to_any_pack_shows_as_damaged_pages_and_can_be_repaired(bucket, harm):
    spoil, kind = HARMS[harm]
    forms = dict(whole(noise(seed)) for seed in range(14))
    writer = bucket.open()
    commit(writer, "run/a", *list(forms.items())[:12])
    head = commit(writer, "run/a", *list(forms.items())[12:])
    healthy = dict(bucket.objects)
    for key, body in bucket.packs().items():
        bucket.objects = {name: stored for name, stored in (healthy | {key: spoil(body)}).items() if stored}
        backend = bucket.open()
        found = unreadable(backend, head)
        assert found
        assert all(isinstance(error, kind) for error in found.values())
        if harm != "zeroed":
            before = bucket.packs()
            with pytest.raises(DamageError):
                collect(backend)
            assert bucket.packs() == before
        backend.record_damage(head, found)
        transaction = backend.begin(head)
        for root in found:
            transaction.put(root, forms[root])
        assert not backend.damaged(transaction.commit(head.value, head.roots))
        collect(backend, compact=True)
        assert restore(backend, "run/a") == [noise(seed) for seed in range(14)]


def test_a_warm_cache_hides_nothing_from_an_uncached_source(bucket):
    backend = bucket.open()
    head = commit(backend, "run/a", whole(noise(0)))
    flip(bucket, noise(0))
    assert PageReader(backend.source(head)).read(head.roots[0]).body == noise(0)
    assert list(unreadable(backend, head)) == [head.roots[0]]


def test_a_writer_elsewhere_hears_of_damage_and_its_new_form_wins_for_good(bucket):
    writer, checker = bucket.open(), bucket.open()
    bad, on_bad = noise(0), changed(noise(0), 1)
    head = commit(writer, "run/a", whole(bad), delta(on_bad, bad), whole(changed(bad, 2)))
    for key, pack in bucket.packs().items():
        bucket.objects[key] = pack.replace(bad[500:600], bytes(100), 1)
    checker.record_damage(head, head.roots[:1])
    with pytest.raises(RetryError):
        commit(writer, head, whole(bad))
    head = writer.head("run/a")
    assert set(writer.begin(head).damaged) == {head.roots[0]}
    assert writer.begin(head).reuse(head.roots) == {head.roots[2]}
    commit(writer, head, delta(bad, changed(bad, 2)))
    for step in range(12):  # Tiers merge in every order.
        assert restore(checker, "run/a")[:2] == [bad, on_bad]
        commit(writer, "run/a", whole(noise(step + 1, 100)))
    collect(checker, compact=True)
    assert restore(checker, "run/a")[:2] == [bad, on_bad]


def test_a_fork_inherits_what_is_known_to_be_damaged(bucket):
    backend = bucket.open()
    head = commit(backend, "run/a", whole(noise(0)))
    flip(bucket, noise(0))
    backend.record_damage(head, head.roots)
    assert set(backend.damaged(fork(backend, head, "run/b"))) == set(head.roots)
    commit(backend, "run/b", whole(noise(0)))
    collect(backend, compact=True)
    assert restore(backend, "run/b")[0] == noise(0)
    assert set(backend.damaged(backend.head("run/a"))) == set(head.roots)


def test_compaction_never_trades_a_sound_copy_for_a_corrupt_one(bucket):
    backend = bucket.open()
    body = changed(noise(0), 1)
    commit(backend, "run/bad", whole(body))
    flip(bucket, body)
    commit(backend, "run/good", whole(noise(0)), delta(body, noise(0)))
    with pytest.raises(CorruptPageError):
        collect(backend, compact=True)
    assert restore(backend, "run/good") == [noise(0), body]


def test_a_lost_pack_is_reported_though_the_head_never_stands_still(bucket):
    writer = bucket.open()
    head = commit(writer, "run/a", *(whole(noise(seed)) for seed in range(6)))
    del bucket.objects[min(bucket.packs())]

    def hook(request, send):
        if request.is_("GET", "heads/"):
            assert commit(writer, "run/a", whole(b"%d" % len(bucket.objects))).revision < 50
        return send()

    with pytest.raises(MissingPageError):
        PageReader(bucket.open(hook).source(head)).read(head.roots[0])


def test_fresh_sources_read_what_forks_share_once_and_tell_copies_apart(bucket):
    backend = bucket.open()
    parent = commit(backend, "run/a", whole(noise(0)))
    heads = [parent, fork(backend, parent, "run/b"), commit(backend, "run/c", whole(noise(0)))]
    sources = list(map(backend.fresh_sources(), heads))
    places = [source.place(parent.roots[0]) for source in sources]
    assert places[0] == places[1] != places[2]
    for source, requests in zip(sources, (1, 0, 1), strict=True):
        backend.client.counts()
        PageReader(source).read(parent.roots[0])
        assert backend.client.counts().total() == requests


@pytest.mark.parametrize("compact", [False, True])
@pytest.mark.parametrize("harm", HARMS)
def test_gc_works_again_once_nothing_reaches_the_damage(bucket, harm, compact):
    backend = bucket.open()
    commit(backend, "run/a", *(whole(noise(seed)) for seed in range(14)))
    spoiled = {key: HARMS[harm][0](body) for key, body in bucket.packs().items()}
    bucket.objects = {key: body for key, body in (bucket.objects | spoiled).items() if body}
    backend = bucket.open()
    commit(backend, "run/a", whole(noise(20)), keep=False)
    assert collect(backend, dry_run=True, compact=compact).live_pages == 1
    collect(backend, compact=compact)
    assert spoiled.keys().isdisjoint(bucket.packs())
    assert restore(backend, "run/a") == [noise(20)]


def test_no_head_relies_on_a_page_of_a_lost_pack_that_it_does_not_reach(bucket):
    backend, kept, dropped = bucket.open(), whole(noise(0)), whole(noise(1))
    commit(backend, "run/a", kept, dropped)
    commit(backend, "run/a", *(whole(noise(seed)) for seed in range(2, 5)))
    fork(backend, backend.head("run/a"), "run/b")
    for name, roots in (("run/a", [kept[0]]), ("run/b", [])):
        retain(backend, name, roots)
    for key, body in bucket.packs().items():
        if noise(1) in body:
            bucket.objects[key] = bytes(10)
    bucket.open().record_damage(backend.head("run/a"), [kept[0]])
    for name in ("run/a", "run/b"):
        commit(bucket.open(), name, dropped, keep=False)
        assert restore(backend, name) == [noise(1)]
