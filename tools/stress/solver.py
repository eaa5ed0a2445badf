"""A solver saves every step under a standing policy, is killed and resumed, and never calls `gc`.

No acknowledged step is lost, every kept step is right, and memory and disk stay flat.
"""

import os
import time
from collections import Counter
from functools import partial
from itertools import accumulate
from random import Random
from statistics import median

import psutil

from tools.stress.children import PATIENCE_SECONDS, Child, Report, children
from tools.stress.model import require_equal
from tools.stress.sites import NewSite, Site, form_kinds, require_sound
from tools.stress.states import fingerprint
from tools.stress.waves import advance, first_wave

_KEEP_LAST, _THIN = 50, 4
_SAVES_PER_MEMORY_SAMPLE = 50
_DISK_SAMPLES = 300
_DISK_SLACK = 64 << 20
_LONG_LIFE = 2000  # saves; in a shorter life the caches are still filling
_MEMORY_SLACK = 4 << 20
_S3_CACHE_MIB = 64  # the least that is allowed


def _solve(report: Report, site: Site, seed: int, last_step: int, compression: str) -> None:
    os.environ["PAGESTORE_S3_CACHE_MIB"] = str(_S3_CACHE_MIB)
    process = psutil.Process()
    with site.open(compression=compression) as store:
        run = store.run("solver")
        if run.step is None:
            run.set_retention(keep_last=_KEEP_LAST, thin=_THIN)
        wave, step = run.resume(partial(first_wave, seed))
        report((step, None))
        while step < last_step:
            advance(wave)
            step = run.save(wave).step
            report((step, _private_bytes(process) if step % _SAVES_PER_MEMORY_SAMPLE == 0 else None))
        time.sleep(PATIENCE_SECONDS)  # Every life ends with a kill.


def _private_bytes(process: psutil.Process) -> int:
    """Without the store's mapped file, which is the kernel's to drop."""
    memory = process.memory_info()
    return memory.rss - getattr(memory, "shared", 0)


class _Reference:
    """The same solver, which is never saved, killed or loaded."""

    def __init__(self, seed: int) -> None:
        self._wave = first_wave(seed)
        self._fingerprints: dict[int, str] = {}

    def fingerprints(self, steps: list[int]) -> dict[int, str]:
        """Of rising steps. One that lies behind the solver must have been asked for last time."""
        for step in steps:
            if step not in self._fingerprints:
                assert step >= self._wave["step"], f"step {step} was pruned, and is back"
                while self._wave["step"] < step:
                    advance(self._wave)
                self._fingerprints[step] = fingerprint(self._wave)
        self._fingerprints = {step: self._fingerprints[step] for step in steps}
        return self._fingerprints


class _Disk:
    """The store's real size, sampled while the solver runs."""

    def __init__(self, site: Site) -> None:
        self.sizes: dict[int, int] = {}  # by step
        self.most_live = 0
        self._site = site

    def sample(self, step: int) -> None:
        real = self.sizes[step] = self._site.real_bytes()
        with self._site.open(readonly=True) as store:
            live = store.usage().stored_bytes
        self.most_live = max(self.most_live, live)
        bounded = self._site.has_packs or real <= 3 * live + _DISK_SLACK
        assert bounded, f"at step {step} the folder takes {real:,} bytes, for {live:,} that are live"

    def peaks(self, count: int) -> tuple[int, int]:
        """Of the first half of the run and of the second. Steady growth would make the second twice the first."""
        early, late = (
            max(size for step, size in self.sizes.items() if (step > count // 2) == is_late)
            for is_late in (False, True)
        )
        level = not self._site.has_packs or late <= early * 1.25 + _DISK_SLACK // 4
        assert level, f"the bucket does not level off: it peaked at {early:,} bytes, and then at {late:,}"
        return early, late


def _lives(chance: Random, count: int) -> list[int]:
    """The steps at which to kill. Two lives are long enough to show a leak, and the others are short."""
    lives = [count // 2, count // 5]
    while sum(lives) < count:
        lives.append(min(chance.randint(1, chance.choice([20, max(count // 100, 100)])), count - sum(lives)))
    chance.shuffle(lives)
    return list(accumulate(lives))


def _memory_growth(site: Site, child: Child) -> int:
    """From the second quarter of a life to its last. Medians leave out the peaks of collections."""
    samples = [size for _, size in child.heard if size is not None]
    quarter = len(samples) // 4
    early, late = int(median(samples[quarter : 2 * quarter])), int(median(samples[-quarter:]))
    allowed = _MEMORY_SLACK + site.has_packs * (_S3_CACHE_MIB << 20)
    assert late - early <= allowed, (
        f"memory grew from {early:,} to {late:,} bytes in a life of {len(child.heard):,} saves"
    )
    return late - early


def _check_kept(site: Site, reference: _Reference, acknowledged: int) -> list[int]:
    with site.open(readonly=True) as store:
        found = {kept.step: fingerprint(kept.load()) for kept in store.run("solver").checkpoints()}
        require_sound(store)
    steps = list(found)
    newest = steps[-1]
    assert newest in (acknowledged, acknowledged + 1), f"the run is at step {newest}, not {acknowledged}"
    require_equal("the last steps", steps[-_KEEP_LAST:], list(range(newest + 1))[-_KEEP_LAST:])
    require_equal("the oldest step, which thinning keeps", steps[0], 0)
    assert len(steps) <= _KEEP_LAST + 2 * _THIN * newest.bit_length(), f"the policy has left {len(steps)} checkpoints"
    expected = reference.fingerprints(steps)
    require_equal("the kept steps that are wrong", [step for step in steps if found[step] != expected[step]], [])
    return steps


def run_solver(new_site: NewSite, seed: int, count: int) -> Counter[str]:
    site, chance, counts = new_site(), Random(seed), Counter[str]()
    reference, disk = _Reference(seed), _Disk(site)
    between_samples = min(max(count // _DISK_SAMPLES, 100), max(count // 4, 1))
    step, growths, most_memory = 0, [], 0
    for end in _lives(chance, count):
        with children() as start:
            child = start(_solve, site, seed, count, ["small", "fast"][(seed + counts["kills"]) % 2])
            child.listen()
            require_equal("the step that the solver resumed at", child.heard[0][0], step)
            while (step := child.heard[-1][0]) < end:
                if step >= max(disk.sizes, default=-between_samples) + between_samples:
                    disk.sample(step)
                assert child.listen(), f"the solver ended at step {step}"
            time.sleep(chance.uniform(0, 0.05 if site.has_packs else 0.003))
            child.kill()
        kept = _check_kept(site, reference, child.heard[-1][0])
        disk.sample(step := kept[-1])
        with site.open(readonly=True) as store:
            counts["predicted forms"] += form_kinds(store)["predicted forms"]
        counts.update(kills=1, kept_steps_checked=len(kept), landed_unacknowledged=step - child.heard[-1][0])
        most_memory = max(most_memory, *(size or 0 for _, size in child.heard))
        if len(child.heard) >= _LONG_LIFE:
            growths.append(_memory_growth(site, child))
    early, late = disk.peaks(count)
    counts.update({"saves": step, "checkpoints at the end": len(kept), "disk samples": len(disk.sizes)})
    counts.update({"KiB on disk at most, first half": early >> 10, "KiB on disk at most, second half": late >> 10})
    counts.update({"KiB live at most": disk.most_live >> 10, "KiB of private memory at most": most_memory >> 10})
    counts["lives long enough to show a leak"] = len(growths)
    if growths:
        counts["KiB of memory growth in one, at most"] = max(growths) >> 10
    return counts
