"""A disk that fills up during a commit or a collection: a clear error, nothing lost, and work goes on afterwards."""

import errno
import os
import random
import resource
import subprocess
import tempfile
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from functools import partial
from pathlib import Path

from pagestore import BackendError
from tools.stress.children import Report, children
from tools.stress.model import require_equal
from tools.stress.sites import NewSite, Site, require_sound
from tools.stress.steps import check_steps, commit_step

_TMPFS_SIZE = "48m"
_MOST_COMMITS = 2000

Squeeze = Callable[[Site, int], AbstractContextManager[None]]


@contextmanager
def _file_size_limit(site: Site, room: int) -> Iterator[None]:
    """Python ignores SIGXFSZ, so a write past the limit fails as it does over a quota."""
    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    largest = max((path.stat().st_size for path in Path(site.location).glob("*")), default=0)
    resource.setrlimit(resource.RLIMIT_FSIZE, (largest + room, before[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)


@contextmanager
def _ballast(site: Site, room: int) -> Iterator[None]:
    """For a small filesystem of our own."""
    folder = Path(site.location).parent
    disk = os.statvfs(folder)
    with tempfile.TemporaryFile(dir=folder) as ballast:
        if (size := disk.f_bavail * disk.f_frsize - room) > 0:
            os.posix_fallocate(ballast.fileno(), 0, size)
        yield


def _require_full(error: BackendError) -> None:
    assert "disk is full" in str(error) or os.strerror(errno.ENOSPC) in str(error), f"the cause is not named: {error}"


def _fill(report: Report, site: Site, squeeze: Squeeze, seed: str) -> None:
    chance, counts = random.Random(seed), Counter[str]()
    try:
        with squeeze(site, chance.choice(range(0, 120_000, 4096))):
            site.open().close()
    except BackendError as error:
        _require_full(error)
        counts["refused creations"] += 1
    with site.open() as store:
        run = store.run("a")
        acknowledged = commit_step(run)
        with squeeze(site, chance.randrange(600_000)):
            try:
                for _ in range(_MOST_COMMITS):
                    acknowledged = commit_step(run)
                raise AssertionError("the disk never filled up")
            except BackendError as error:
                _require_full(error)
                counts["refused commits"] += 1
            require_equal("the step after a refused commit", (run.step, store.run("a").step), (acknowledged,) * 2)
            for name, tidy in {
                "prunes": partial(run.prune, keep_last=2),
                "collections": store.gc,
                "compactions": partial(store.gc, compact=True),
            }.items():
                try:
                    tidy()
                    counts[name] += 1
                except BackendError as error:
                    _require_full(error)
                    counts[f"refused {name}"] += 1
                check_steps(store.run("a"))
            require_sound(store)
        require_equal("the step once there is room", commit_step(run), acknowledged + 1)
    with site.open(create=False) as store:
        check_steps(store.run("a"))
        require_sound(store)
        site.require_nothing_left(store)
        store.gc(compact=True)
    report(counts)


@contextmanager
def _small_filesystem() -> Iterator[str]:
    with tempfile.TemporaryDirectory(prefix="pagestore-stress-") as folder:
        subprocess.run(["mount", "-t", "tmpfs", "-o", f"size={_TMPFS_SIZE}", "tmpfs", folder], check=True)
        try:
            yield folder
        finally:
            subprocess.run(["umount", folder], check=True)


def _fill_in_a_child(site: Site, squeeze: Squeeze, seed: str) -> Counter[str]:
    with children() as start:
        return start(_fill, site, squeeze, seed).finish()[0]


def run_disk(new_site: NewSite, seed: int, count: int) -> Counter[str]:
    return sum((_fill_in_a_child(new_site(), _file_size_limit, f"{seed}-{n}") for n in range(count)), Counter())


def run_tmpfs(new_site: NewSite, seed: int, count: int) -> Counter[str]:
    """It needs the right to mount."""
    counts: Counter[str] = Counter()
    for number in range(count):
        with _small_filesystem() as folder:
            counts += _fill_in_a_child(Site(f"{folder}/store"), _ballast, f"{seed}-{number}")
    return counts
