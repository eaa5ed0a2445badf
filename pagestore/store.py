"""A store: its runs and tags, and the calls that look after it as a whole."""

import os
from contextlib import ExitStack, closing, suppress
from typing import TYPE_CHECKING, Any, Self

from pagestore.backends import MEMORY, open_backend
from pagestore.background import Saver
from pagestore.checkpoint import Checkpoint
from pagestore.errors import FormatError, NotFoundError, UsageError
from pagestore.history.environment import Environment
from pagestore.history.view import OUTBOX, RUN, TAG, View
from pagestore.names import checked_name
from pagestore.pages.backend import Backend, GcReport, Head, Progress, no_progress, retrying
from pagestore.pages.page import StatePageProvider
from pagestore.pages.reader import PageReader
from pagestore.paging.cache import SaveCache
from pagestore.run import Run

if TYPE_CHECKING:
    from pagestore.maintenance.verify import VerifyReport


def open(
    location: str | os.PathLike[str],
    *,
    create: bool = True,
    readonly: bool = False,
    cache_bytes: int | None = None,
    background_queue: int = 1,
    single_host: bool = False,
    client: Any = None,
) -> "Store":
    """Open a store in a folder, at "s3://bucket/prefix", or at "memory://".

    `cache_bytes` bounds the copies of last-saved pages that make the next save fast; the default is an eighth of the
    machine's memory, up to 2 GiB. `background_queue` is how many background saves of a run may be under way.
    `single_host` allows a network filesystem, on the caller's word that no other host opens the store. `client` is a
    boto3 S3 client to use in place of the default one.
    """
    if not isinstance(location, str | os.PathLike):
        raise UsageError(f"a store's location is text or a path, not {location!r}")
    if background_queue < 1 or (cache_bytes is not None and cache_bytes < 0):
        raise UsageError("background_queue must be at least 1, and cache_bytes at least 0")
    where = os.path.expanduser(os.fsdecode(location))
    backend = open_backend(
        where, create=create and not readonly, readonly=readonly, single_host=single_host, client=client
    )
    return Store(
        backend, readonly=readonly, cache_bytes=cache_bytes, background_queue=background_queue, single_host=single_host
    )


class Store:
    """Get one from `pagestore.open`. It may be shared by threads, and pickled for other processes."""

    def __init__(
        self,
        backend: Backend,
        *,
        readonly: bool = False,
        cache_bytes: int | None = None,
        background_queue: int = 1,
        single_host: bool = False,
    ) -> None:
        self.backend = backend
        self.readonly = readonly
        self.background_queue = background_queue
        self.cache = SaveCache(cache_bytes)
        self.writer_id = os.urandom(8)
        self._options = {"cache_bytes": cache_bytes, "background_queue": background_queue, "single_host": single_host}
        self._savers: set[Saver] = set()

    @property
    def location(self) -> str:
        return self.backend.location

    @property
    def pages(self) -> StatePageProvider:
        return PageReader(self.backend.source())

    def run(self, name: str, *, create: bool = True, environment: Environment | None = None) -> Run:
        """A handle on a run, which exists from its first commit. `environment` is what this program runs under."""
        if environment is not None and not isinstance(environment, Environment):
            raise UsageError("environment= takes a pagestore.Environment")
        head = self.backend.head(RUN + checked_name(name, "a run"))
        if head.value is None and (self.readonly or not create):
            raise self._no_such("run", name)
        return Run(self, View(self.backend, head), environment)

    def runs(self) -> list[str]:
        return [head.name.removeprefix(RUN) for head in self.backend.heads(RUN)]

    def delete_run(self, name: str) -> None:
        """Release all that a run retains. Its forks and tags keep what they share with it."""
        self._delete(RUN, "run", name)
        with suppress(NotFoundError):
            self._delete(OUTBOX, "run", name)

    def tags(self) -> dict[str, Checkpoint]:
        return {head.name.removeprefix(TAG): self._tagged(head) for head in self.backend.heads(TAG)}

    def tagged(self, name: str) -> Checkpoint:
        head = self.backend.head(TAG + checked_name(name, "a tag"))
        if head.value is None:
            raise self._no_such("tag", name)
        return self._tagged(head)

    def delete_tag(self, name: str) -> None:
        self._delete(TAG, "tag", name)

    def gc(self, *, dry_run: bool = False, compact: bool = False, progress: Progress = no_progress) -> GcReport:
        """Delete the pages that no run, tag or open commit reaches. `compact` also gives their space back."""
        if not dry_run:
            self.require_writable()
        return self.backend.collect(dry_run=dry_run, compact=compact, progress=progress)

    def verify(
        self, *, run: str | None = None, quick: bool = False, progress: Progress = no_progress
    ) -> "VerifyReport":
        """Rehash every page that is reached, or with `quick` only check that it is there. Damage is reported."""
        from pagestore.maintenance.verify import verify

        only = None if run is None else self.run(run, create=False).view.head.name
        return verify(self.backend, only=only, quick=quick, record=not self.readonly, progress=progress)

    def close(self) -> None:
        """Wait for background saves, and raise the error of any that failed."""
        with ExitStack() as stack:
            stack.callback(self.backend.close)
            stack.callback(self.cache.clear)
            while self._savers:
                stack.callback(self._savers.pop().settle)

    def require_writable(self) -> None:
        if self.readonly:
            raise UsageError(f"the store {self.location!r} was opened with readonly=True")

    def watch(self, saver: Saver) -> None:
        """For `Run`: have `close` wait for this queue."""
        self._savers = {other for other in self._savers if other.newest_step is not None} | {saver}

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __reduce__(self) -> tuple[Any, ...]:
        if self.location == MEMORY:
            raise UsageError("a memory:// store lives in one process; use a folder or S3 to share it with workers")
        return _reopen, (self.location, self._options | {"readonly": self.readonly})

    def __repr__(self) -> str:
        return f"<Store {self.location!r}>"

    def _tagged(self, head: Head) -> Checkpoint:
        view = View(self.backend, head)
        if view.timeline.checkpoints.newest is None:
            raise FormatError(f"the tag {view.name!r} names no checkpoint")
        return Checkpoint(view, view.timeline.checkpoints.newest)

    def _delete(self, prefix: str, kind: str, name: str) -> None:
        def attempt() -> None:
            head = self.backend.head(prefix + checked_name(name, f"a {kind}"))
            if head.value is None:
                raise self._no_such(kind, name)
            with closing(self.backend.begin(head)) as transaction:
                transaction.commit(None, ())

        self.require_writable()
        retrying(attempt)

    def _no_such(self, kind: str, name: str) -> NotFoundError:
        return NotFoundError(f"the store {self.location!r} has no {kind} {name!r}")


def _reopen(location: str, options: dict[str, Any]) -> Store:
    return open(location, create=False, **options)
