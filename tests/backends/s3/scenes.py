"""What hosts do under the scheduler, on any blob store."""

import pytest

from pagestore.errors import DamageError
from pagestore.pages.chains import Base, delta_form
from pagestore.pages.graph import Walk
from pagestore.pages.page import Page, page_id
from pagestore.pages.reader import PageReader
from tests.backends.s3.pages import changed, collect, commit, noise, restore, retain, whole
from tests.backends.s3.scheduler import Loss, Schedule

GARBAGE = whole(noise(-1, 5000))


def save(name, seeds=(1,)):
    """A commit of a page for each seed. Five or more make a large commit."""

    def script(host):
        head, forms = host.backend.head(name), dict(whole(noise(seed)) for seed in seeds)

        def fill(transaction):
            for form in forms.items():
                transaction.put(*form)
            return [*head.roots, *forms]

        host.commit(head, fill)

    return script


def save_delta(name):
    """Replace the head's roots with a new version of the last, so that its base is no longer content."""

    def script(host):
        head = host.backend.head(name)

        def fill(transaction):
            reader, old = PageReader(transaction.source), head.roots[-1]
            base = Base(old, reader.header(old), reader.read(old).body)
            page = Page(changed(bytes(base.body), host.random.randrange(3)))
            transaction.put(page_id(page.body), delta_form(page_id(page.body), page, 8, base, 1) or whole(page.body)[1])
            return [page_id(page.body)]

        if head.roots:
            try:
                host.commit(head, fill)
            except DamageError:  # Reads are not roots, so someone may have released the page.
                assert host.schedule.observer.head(name).revision != head.revision

    return script


def read(name):
    """A reader that finds damage would have `salvage` drop what is sound."""

    def script(host):
        head = host.backend.head(name)
        try:
            source = host.backend.fresh_sources()(head)
            Walk(source).add(head.roots)
            PageReader(source).read_many(head.roots)
        except DamageError as error:
            if host.backend.head(name).revision == head.revision:
                raise Loss(f"a sound head seems damaged: {error}") from None

    return script


def revive(name):
    def script(host):
        head = host.backend.head(name)
        host.commit(head, lambda transaction: [*head.roots, *transaction.reuse([GARBAGE[0]])])

    return script


def prune(name):
    def script(host):
        head = host.backend.head(name)
        host.commit(head, lambda transaction: head.roots[-1:])

    return script


def delete(name):
    return lambda host: host.commit(host.backend.head(name), lambda transaction: None)


def fork(source_name, name):
    def script(host):
        source = host.backend.head(source_name)

        def fill(transaction):
            transaction.adopt(source)
            transaction.put(*whole(noise(name, 64)))
            return [whole(noise(name, 64))[0], *source.roots]

        if source.value is not None:
            host.commit(host.backend.head(name), fill)

    return script


def gc(host):
    collect(host.backend)


def compact(host):
    collect(host.backend, compact=True)


def in_turn(*scripts):
    return lambda host: [script(host) for script in scripts]


def random_user(host):
    for _ in range(6):
        name, other = host.random.sample("abc", 2)
        seeds = host.random.sample(range(12), host.random.choice([1, 1, 2, 6]))
        scripts = [save(name, seeds), save_delta(name), revive(name), prune(name), delete(name), fork(other, name)]
        host.random.choices([*scripts, read(name)], [4, 3, 1, 2, 1, 3, 1])[0](host)


def play(seed, monkeypatch, scripts, garbage=False, small=False, kind=Schedule, **faults):
    """Run the scripts on a store whose run "a" has one page, alone in a pack that no compaction need touch."""
    schedule = kind(seed, monkeypatch, **faults)
    head = commit(schedule.observer, "a", whole(noise(0, 5000)))
    for number in (1, 2) if small else ():  # Packs that a collection merges.
        commit(schedule.observer, "a", whole(noise(number)))
    if garbage:
        commit(schedule.observer, "a", GARBAGE)
        retain(schedule.observer, "a", head.roots)
    schedule.run(*scripts)
    return schedule


def play_at_random(seed, monkeypatch, kind=Schedule, fault_rate=0.03):
    scripts = [random_user, random_user, random_user, in_turn(gc, compact, gc), in_turn(compact, gc)]
    return play(seed, monkeypatch, scripts, garbage=True, kind=kind, fault_rate=fault_rate * (seed % 3))


def require_nothing_left(schedule):
    backend = schedule.bucket.open()
    collect(backend, compact=True)
    for name in "abc":
        restore(backend, name)
        retain(backend, name, None)
    collect(backend)
    assert not schedule.bucket.packs(), f"seed {schedule.seed}"


def require_that_it_matters(break_rule, monkeypatch, scene, intact_seeds=40):
    """Some schedule of the scene loses a commit without the rule, and it and those after it lose none with it."""
    with monkeypatch.context() as broken:
        break_rule(broken.setattr)
        with pytest.raises(Loss):
            for seed in range(5000):
                play(seed, monkeypatch, **scene)
    for intact_seed in range(seed, seed + intact_seeds):
        play(intact_seed, monkeypatch, **scene)
