"""`kill -9` of writers, copiers and collectors: no acknowledged commit is lost, and nothing stays locked."""

import itertools
import random
import time
from collections import Counter
from contextlib import suppress

from pagestore import NotFoundError
from tools.stress.children import Report, children
from tools.stress.guests import Guest, two_parties
from tools.stress.ranks import require_ranked
from tools.stress.sites import NewSite, Site, commits_in_one_batch, form_kinds, require_sound
from tools.stress.steps import Itinerary, check_steps, commit_step, itinerary, prune_somehow, undo_prune

_RUNS = {"a": 0.4, "b": 0.04, "c": 0.0}  # with the share of commits that a prune follows
_UNDER_A_POLICY = "c"
_ROUNDS_PER_VERIFY = 10
_ROUNDS_PER_WHOLE_COMPACTION = 8


def _write(report: Report, site: Site, name: str, seed: int, places: Itinerary) -> None:
    chance, store = random.Random(seed), site.open(compression=["small", "fast"][seed % 2])
    run = store.run(name)
    if name == _UNDER_A_POLICY:
        run.set_retention(keep_last=3, thin=1)
    report(run.step)
    while True:
        report(commit_step(run, places))
        if chance.random() < _RUNS[name] and (released := prune_somehow(run, chance)) and chance.random() < 0.3:
            undo_prune(run, released)
        if chance.random() < 0.3:
            run.outbox.deliver(lambda effect: None)
        if chance.random() < 0.2:
            with suppress(NotFoundError):
                store.delete_run(f"{name}-fork")
            run.fork(f"{name}-fork")


def _bring_in(report: Report, site: Site, seed: int, guests: list[Guest]) -> None:
    chance, store = random.Random(seed), site.open()
    report(None)
    while True:
        report(chance.choice(guests).bring_in(store, chance))


def _collect(report: Report, site: Site, compact: bool) -> None:
    store = site.open()
    for done in itertools.count():
        report(done)
        store.gc(compact=compact)


def run_kills(new_site: NewSite, seed: int, count: int) -> Counter[str]:
    chance = random.Random(seed)
    with two_parties(chance) as parties:
        return _kill(new_site(), chance, count, parties)


def _kill(site: Site, chance: random.Random, count: int, parties: list[list[Guest]]) -> Counter[str]:
    counts, places = Counter[str](), {name: itinerary(chance.random()) for name in _RUNS}
    window = 0.25 if site.is_s3 else 0.1 if site.shared else 0.03  # seconds: about two commits, or one collection
    site.open().close()
    steps: dict[str, int | None] = dict.fromkeys(_RUNS)
    while counts["kills"] < count:
        with children() as start, commits_in_one_batch(chance.random() < 0.6):
            writers = {name: start(_write, site, name, chance.getrandbits(32), places[name]) for name in _RUNS}
            copiers = [start(_bring_in, site, chance.getrandbits(32), guests) for guests in parties]
            living = [*writers.values(), *copiers, start(_collect, site, site.has_packs and chance.random() < 0.5)]
            for child in living:
                child.listen()
            chance.shuffle(living)
            while living:
                time.sleep(chance.uniform(0, window))
                living.pop().kill()
                counts["kills"] += 1
                if living:  # The victim may have held a lock.
                    living[-1].require_progress()
            # A local store is compacted only when no other process has it open.
            compactor = start(_collect, site, True)
            compactor.listen()
            if counts["rounds"] % _ROUNDS_PER_WHOLE_COMPACTION == 0:
                began = time.monotonic()
                compactor.listen()
                compaction_seconds = time.monotonic() - began
            time.sleep(chance.uniform(0, compaction_seconds))  # So the kills fall in every phase, the last ones too.
            compactor.kill()
            counts.update(kills=1, rounds=1, compactions_cut_short=len(compactor.heard) == 1)
        with site.open(create=False) as store:
            for name, writer in writers.items():
                assert writer.heard[0] == steps[name], f"{name} was at {steps[name]}, and resumed at {writer.heard[0]}"
                acknowledged, steps[name] = writer.heard[-1], store.run(name).step
                following = 0 if acknowledged is None else acknowledged + 1
                assert steps[name] in (acknowledged, following), f"{name} is at {steps[name]}, not {acknowledged}"
                counts.update(acknowledged=len(writer.heard) - 1, landed_unacknowledged=steps[name] == following)
            counts["copies in"] += sum(len(copier.heard) - 1 for copier in copiers)
            checked = None if site.has_packs else set[str]()
            for name in store.runs():
                require_ranked(store, f"run/{name}")
                check_steps(store.run(name), checked)
            if counts["rounds"] % _ROUNDS_PER_VERIFY == 0:
                require_sound(store)
    with site.open(create=False) as store:
        require_sound(store)
        counts += form_kinds(store)
        site.require_nothing_left(store)
    return counts
