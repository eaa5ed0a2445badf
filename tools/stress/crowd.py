"""Eight writers, two readers and two collectors on one store at once."""

import random
import time
from collections import Counter
from collections.abc import Iterator

from pagestore import ConflictError, NotFoundError
from tools.stress.children import PATIENCE_SECONDS, Report, children
from tools.stress.model import require_equal
from tools.stress.sites import NewSite, Site, require_sound
from tools.stress.steps import check_step, check_steps, commit_step

_RUNS = (*"abcdef", "shared", "shared")


def _turns(until: float) -> Iterator[None]:
    yield
    while time.monotonic() < until:
        yield


def _write(report: Report, site: Site, seed: int, until: float, name: str) -> None:
    chance, counts, acknowledged = random.Random(seed), Counter[str](), []
    with site.open() as store:
        run = store.run(name)
        for _ in _turns(until):
            try:
                acknowledged.append(commit_step(run))
                counts["commits"] += 1
                if chance.random() < 0.3:
                    run.prune(keep_last=chance.randint(1, 4), drop_journal=chance.random() < 0.5)
                if name != "shared" and chance.random() < 0.1:  # The steps that follow reuse pages that are garbage.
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
            if chance.random() < 0.05:
                require_sound(store)
                counts["verifications"] += 1
    report((counts, []))


def _collect(report: Report, site: Site, seed: int, until: float) -> None:
    chance, counts = random.Random(seed), Counter[str]()
    with site.open() as store:
        for _ in _turns(until):
            done = store.gc(compact=site.is_s3 and chance.random() < 0.3)
            counts.update(collections=1, deleted_pages=done.deleted_pages)
    report((counts, []))


def run_crowd(new_site: NewSite, seed: int, seconds: float) -> Counter[str]:
    site, chance, counts = new_site(), random.Random(seed), Counter[str]()
    with site.open() as store:
        acknowledged = {name: [commit_step(store.run(name))] for name in dict.fromkeys(_RUNS)}
    until = time.monotonic() + seconds
    with children() as start:
        writers = [start(_write, site, chance.getrandbits(32), until, name) for name in _RUNS]
        others = [start(work, site, chance.getrandbits(32), until) for work in (_read, _collect) * 2]
        for child, name in zip(writers + others, [*_RUNS, *[None] * len(others)], strict=True):
            ((its_counts, steps),) = child.finish(seconds=seconds + PATIENCE_SECONDS)
            counts += its_counts
            if name:
                acknowledged[name] += steps
    with site.open(create=False) as store:
        for name, steps in acknowledged.items():
            run = store.run(name, create=False)
            require_equal(f"the acknowledged steps of {name!r}", sorted(steps), list(range(run.step + 1)))
            check_steps(run)
        require_sound(store)
        site.require_nothing_left(store)
    return counts
