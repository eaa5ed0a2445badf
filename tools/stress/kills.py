"""`kill -9` of writers and collectors at random moments: no acknowledged commit is lost, and nothing stays locked."""

import itertools
import random
import time
from collections import Counter
from contextlib import suppress

from pagestore import NotFoundError
from tools.stress.children import Report, children
from tools.stress.sites import NewSite, Site, require_sound
from tools.stress.steps import check_steps, commit_step

_RUNS = ("a", "b")
_ROUNDS_PER_VERIFY = 10


def _write(report: Report, site: Site, name: str, seed: int) -> None:
    chance, store = random.Random(seed), site.open()
    run = store.run(name)
    report(run.step)
    while True:
        report(commit_step(run))
        if chance.random() < 0.4:
            run.prune(keep_last=chance.randint(1, 3), drop_journal=chance.random() < 0.5)
        if chance.random() < 0.3:
            run.outbox.deliver(lambda effect: None)
        if chance.random() < 0.2:
            with suppress(NotFoundError):
                store.delete_run(f"{name}-fork")
            run.fork(f"{name}-fork")


def _collect(report: Report, site: Site, compact: bool) -> None:
    store = site.open()
    for done in itertools.count():
        report(done)
        store.gc(compact=compact)


def run_kills(new_site: NewSite, seed: int, count: int) -> Counter[str]:
    site, chance, counts = new_site(), random.Random(seed), Counter[str]()
    window = 0.25 if site.is_s3 else 0.03  # seconds: about two commits, or one collection
    site.open().close()
    steps: dict[str, int | None] = dict.fromkeys(_RUNS)
    while counts["kills"] < count:
        with children() as start:
            writers = {name: start(_write, site, name, chance.getrandbits(32)) for name in _RUNS}
            living = [*writers.values(), start(_collect, site, site.is_s3 and chance.random() < 0.5)]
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
            time.sleep(chance.uniform(0, window / 2))
            compactor.kill()
            counts.update(kills=1, rounds=1, compactions_cut_short=len(compactor.heard) == 1)
        with site.open(create=False) as store:
            for name, writer in writers.items():
                assert writer.heard[0] == steps[name], f"{name} was at {steps[name]}, and resumed at {writer.heard[0]}"
                acknowledged, steps[name] = writer.heard[-1], store.run(name).step
                following = 0 if acknowledged is None else acknowledged + 1
                assert steps[name] in (acknowledged, following), f"{name} is at {steps[name]}, not {acknowledged}"
                counts.update(acknowledged=len(writer.heard) - 1, landed_unacknowledged=steps[name] == following)
            for name in store.runs():
                check_steps(store.run(name))
            if counts["rounds"] % _ROUNDS_PER_VERIFY == 0:
                require_sound(store)
    with site.open(create=False) as store:
        require_sound(store)
        site.require_nothing_left(store)
    return counts
