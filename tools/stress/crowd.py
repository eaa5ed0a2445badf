"""Eight writers, and two each of readers, copiers and collectors, on one store at once."""

import random
import time
from collections import Counter
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from pagestore import ConflictError, NotFoundError, Store
from tools.stress.children import PATIENCE_SECONDS, Report, children
from tools.stress.guests import Guest, two_parties
from tools.stress.model import require_equal
from tools.stress.ranks import require_ranked
from tools.stress.sites import NewSite, Site, commits_in_one_batch, form_kinds, require_sound
from tools.stress.steps import check_step, check_steps, commit_step, crossings, itinerary, prune_somehow, undo_prune

Job = tuple[Any, ...]  # a function and its arguments
Result = tuple[Counter[str], list[int]]  # what it counted, and the steps that it was told are committed

_RUNS = (*"abcdef", "shared", "shared")
_UNDER_A_POLICY = ("e", "f")
_WITH_LONG_HISTORIES = ("a", "b", "c", "d")
_CROSSING = ("c", "d", "f")


def _turns(until: float) -> Iterator[None]:
    yield
    while time.monotonic() < until:
        yield


def _write(report: Report, site: Site, seed: int, until: float, name: str) -> None:
    chance, counts, acknowledged = random.Random(seed), Counter[str](), []
    with site.open(compression=["small", "fast"][seed % 2]) as store:
        run, places = store.run(name), (crossings if name in _CROSSING else itinerary)(seed)
        tidiness = 0.1 if name in _WITH_LONG_HISTORIES else 1
        if name in _UNDER_A_POLICY:
            run.set_retention(keep_last=2, drop_journal=True)
        for _ in _turns(until):
            try:
                acknowledged.append(commit_step(run, places))
                counts["commits"] += 1
                if name != "shared" and chance.random() < 0.2:  # Soon, as a prune would take the evidence away.
                    require_ranked(store, f"run/{name}")
                if chance.random() < 0.3 * tidiness:
                    released = prune_somehow(run, chance)
                    if released and name != "shared" and chance.random() < 0.3:
                        counts["undos" if undo_prune(run, released) else "undos that gc forestalled"] += 1
                if name != "shared" and chance.random() < 0.1:
                    counts["deliveries"] += run.outbox.deliver(lambda effect: None)
                if name != "shared" and chance.random() < 0.1 * tidiness:  # The next steps reuse garbage.
                    run.rewind(step := chance.choice(run.checkpoints()).step)
                    del acknowledged[step:]  # It starts at step 1.
                    counts["rewinds"] += 1
            except ConflictError:
                assert name == "shared", f"the only writer of {name!r} was told of a conflict"
                counts["conflicts"] += 1
                run.refresh()
    report((counts, acknowledged))


def _read(report: Report, site: Site, seed: int, until: float) -> None:
    chance, counts = random.Random(seed), Counter[str]()
    with site.open() as store:
        for _ in _turns(until):
            try:
                run = store.run(chance.choice(_RUNS), create=False)
                checkpoint = chance.choice(run.checkpoints())
                time.sleep(chance.choice([0, 0, 0.2]))  # long enough for it to be pruned and collected
                check_step(checkpoint)
                fork = run.fork(f"fork-{seed}", checkpoint.step) if chance.random() < 0.3 else None
            except NotFoundError:
                counts["released under a reader"] += 1
                continue
            counts["reads"] += 1
            if fork:
                for kept in fork.checkpoints():  # If its step was pruned meanwhile, the journal leads to it.
                    check_step(kept)
                store.delete_run(fork.name)
                counts["forks"] += 1
            if chance.random() < 0.1:
                counts["copies out"] += _copy_out(store, run.name)
            if chance.random() < 0.05:
                require_sound(store)
                counts["verifications"] += 1
    report((counts, []))


def _copy_out(store: Store, name: str) -> bool:
    with Site("memory://").open() as target:
        try:
            store.copy_to(target, [name])
        except NotFoundError:  # It was rewound, and collected, meanwhile.
            return False
        check_steps(target.run(name))
        require_sound(target)
    return True


def _bring_in(report: Report, site: Site, seed: int, until: float, guests: list[Guest]) -> None:
    chance, counts = random.Random(seed), Counter[str]()
    with site.open() as store:
        for _ in _turns(until):
            name = chance.choice(guests).bring_in(store, chance)
            check_steps(store.run(name, create=False))
            counts["copies in"] += 1
    report((counts, []))


def _collect(report: Report, site: Site, seed: int, until: float, compact: bool, rests: bool) -> None:
    """On S3 two that never rest overtake each other, and then few compactions get to swap their index in."""
    chance, counts = random.Random(seed), Counter[str]()
    with site.open() as store:
        for _ in _turns(until):
            done = store.gc(compact=compact and chance.random() < 0.6)
            counts.update(collections=1, deleted_pages=done.deleted_pages, reencoded_pages=done.reencoded_pages)
            if rests:
                time.sleep(max(min(chance.choice([0, 8]), until - time.monotonic()), 0))
    report((counts, []))


def _as_threads(jobs: list[Job], chance: random.Random) -> list[Result]:
    def run(work: Any, *arguments: Any) -> Result:
        heard: list[Result] = []
        work(heard.append, *arguments)
        return heard[0]

    with commits_in_one_batch(chance.random() < 0.6), ThreadPoolExecutor(len(jobs)) as pool:
        return [result.result() for result in [pool.submit(run, *job) for job in jobs]]


def _as_processes(jobs: list[Job], chance: random.Random, patience: float) -> list[Result]:
    with children() as start:
        workers = []
        for job in jobs:
            with commits_in_one_batch(chance.random() < 0.6):
                workers.append(start(*job))
        return [worker.finish(seconds=patience)[0] for worker in workers]


def run_crowd(new_site: NewSite, seed: int, seconds: float) -> Counter[str]:
    return _crowd(new_site(), seed, seconds, threads=False)


def run_threads(new_site: NewSite, seed: int, seconds: float) -> Counter[str]:
    """Only in one process does a local compaction meet a writer. It is a child, so that a deadlock ends the run."""

    def crowd(report: Report) -> None:
        report(_crowd(new_site(), seed, seconds, threads=True))

    with children() as start:
        return start(crowd).finish(seconds=seconds + PATIENCE_SECONDS)[0]


def _crowd(site: Site, seed: int, seconds: float, *, threads: bool) -> Counter[str]:
    chance = random.Random(seed)
    with site.open() as store:
        acknowledged = {name: [commit_step(store.run(name))] for name in dict.fromkeys(_RUNS)}
    with two_parties(chance) as parties:
        until = time.monotonic() + seconds
        roles = [*((_write, name) for name in _RUNS), (_read,), (_read,)]
        roles += [(_collect, threads or site.has_packs, rests) for rests in (False, site.has_packs)]
        roles += [(_bring_in, guests) for guests in parties]
        jobs = [(work, site, chance.getrandbits(32), until, *rest) for work, *rest in roles]
        results = _as_threads(jobs, chance) if threads else _as_processes(jobs, chance, seconds + PATIENCE_SECONDS)
    for name, (_, steps) in zip(_RUNS, results, strict=False):
        acknowledged[name] += steps
    with site.open(create=False) as store:
        for name, steps in acknowledged.items():
            run = store.run(name, create=False)
            require_equal(f"the acknowledged steps of {name!r}", sorted(steps), list(range(run.step + 1)))
            check_steps(run)
        require_sound(store)
        forms = form_kinds(store)
        site.require_nothing_left(store)
    return sum((counts for counts, _ in results), forms)
