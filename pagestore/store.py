"""A store: its runs and tags, and the calls that look after it as a whole."""

import os
from collections.abc import Callable, Iterable
from contextlib import ExitStack, closing
from typing import TYPE_CHECKING, Any, Self, get_args

from pagestore.awaitables import not_awaitable
from pagestore.backends import MEMORY, open_backend
from pagestore.background import settle_saves, wait_for_saves
from pagestore.checkpoint import Checkpoint
from pagestore.errors import FormatError, NotFoundError, UsageError
from pagestore.history.deletion import delete_run, delete_tag
from pagestore.history.environment import Environment
from pagestore.history.timeline import Signature
from pagestore.history.undo import UNDO, forget_changes, undo
from pagestore.history.view import RUN, TAG, View
from pagestore.limits import naming_lack_of_memory
from pagestore.maintenance.upkeep import Upkeep
from pagestore.names import checked_name, checked_packages
from pagestore.pages.backend import Backend, FormSource, GcReport, Head, Progress, StatePageProvider, no_progress
from pagestore.run import Run
from pagestore.signals import refuse_inside_a_busy_handler
from pagestore.trees.cache import Compression, SaveCache

if TYPE_CHECKING:
    from pagestore.backends.objects.blobs import BlobStore
    from pagestore.exchange import PackedFile, PackReport
    from pagestore.maintenance.copy import CopyReport
    from pagestore.maintenance.salvage import SalvageReport
    from pagestore.maintenance.usage import Usage
    from pagestore.maintenance.verify import VerifyReport


def open(
    location: "str | os.PathLike[str] | BlobStore",
    *,
    create: bool = True,
    readonly: bool = False,
    shared: bool | None = None,
    trust: Iterable[str] = (),
    compression: Compression = "fast",
    cache_bytes: int | None = None,
    background_queue: int = 1,
    single_host: bool = False,
    client: Any = None,
) -> "Store":
    """Open a store in a folder, at "s3://bucket/prefix", at "memory://", or on a `pagestore.blobs.BlobStore`.

    `shared=True` makes a new store in a folder one that many hosts can use at once, which is the default only on a
    network filesystem. A store that exists is opened as what it is.
    `trust` names the packages whose code a load may call, such as `["starsim"]`.
    `compression="small"` spends time on the size of arrays in which most numbers change; any handle reads the result.
    `cache_bytes` bounds the copies of last-saved pages that make the next save fast; the default is an eighth of the
    job's memory, up to 2 GiB. `background_queue` is how many background saves of a run may be under way.
    `single_host` allows a local store on a network filesystem, on the caller's word that no other host opens it.
    `client` is a boto3 S3 client to use in place of the default one.
    """
    if background_queue < 1 or (cache_bytes is not None and cache_bytes < 0):
        raise UsageError("background_queue must be at least 1, and cache_bytes at least 0")
    if compression not in get_args(Compression):
        raise UsageError(f'compression is "fast" or "small", not {compression!r}')
    trusted = checked_packages(trust)
    where = os.path.expanduser(os.fsdecode(location)) if isinstance(location, str | os.PathLike) else location
    backend = open_backend(
        where, create=create and not readonly, readonly=readonly, shared=shared, single_host=single_host, client=client
    )
    return Store(
        backend,
        readonly=readonly,
        trust=trusted,
        compression=compression,
        cache_bytes=cache_bytes,
        background_queue=background_queue,
        single_host=single_host,
    )


class Store:
    """Get one from `pagestore.open`. It may be shared by threads, and pickled for other processes.

    `backend`, `cache`, `upkeep`, `writer_id` and `require_writable` are internal: they serve pagestore's own layers.
    """

    def __init__(
        self,
        backend: Backend,
        *,
        readonly: bool = False,
        trust: tuple[str, ...] = (),
        compression: Compression = "fast",
        cache_bytes: int | None = None,
        background_queue: int = 1,
        single_host: bool = False,
    ) -> None:
        self.backend = backend
        self.readonly = readonly
        self.trust = trust
        self.background_queue = background_queue
        self.cache = SaveCache(cache_bytes, compression)
        self.upkeep = Upkeep()
        self.writer_id = os.urandom(8)
        self._signatures: dict[str, Signature] = {}  # of the last commit to each run
        self._options = {
            "compression": compression,
            "cache_bytes": cache_bytes,
            "background_queue": background_queue,
            "single_host": single_host,
        }
        self._closed = False

    @property
    def location(self) -> str:
        return self.backend.location

    @property
    def pages(self) -> StatePageProvider:
        return self.backend

    def run(
        self, name: str, *, create: bool = True, overwrite: bool = False, environment: Environment | None = None
    ) -> Run:
        """A handle on a run, which exists from its first commit.

        With `create=False`, a run that does not exist is `NotFoundError`. With `overwrite`, one that does is deleted
        first, so that it starts again; `undo` brings it back. `environment` is what this program runs under.
        """
        if environment is not None and not isinstance(environment, Environment):
            raise UsageError("environment= takes a pagestore.Environment")
        wait_for_saves(self.writer_id, checked_name(name, "a run"))
        if overwrite:
            self.require_writable()
        create = (overwrite and delete_run(self.backend, name, "overwrite")) or create
        head = self.backend.head(RUN + name)
        if head.value is None and (self.readonly or not create):
            raise self._no_such("run", name)
        return Run(self, View(self.backend, head, trust=self.trust, recent=self.cache.recent), environment)

    def runs(self) -> list[str]:
        wait_for_saves(self.writer_id)
        return [head.name.removeprefix(RUN) for head in self.backend.heads(RUN)]

    def delete_run(self, name: str) -> None:
        """Release all that a run retains. Its forks and tags keep what they share with it. See also `undo`."""
        wait_for_saves(self.writer_id, name)
        self.require_writable()
        if not delete_run(self.backend, checked_name(name, "a run")):
            raise self._no_such("run", name)

    def undo(self, name: str) -> Run:
        """Reverse the run's last prune, rewind, deletion or overwrite, and return a handle on what came back.

        If the run has gone on since, it stays as it is, and the old history gets a name such as
        "baseline-before-prune", which is the handle's `name`. Raises `NotFoundError` if there is nothing to undo: it
        works once for each change, and only until someone calls `gc`. A standing policy's pruning cannot be undone.
        """
        wait_for_saves(self.writer_id, name)
        self.require_writable()
        return self.run(undo(self.backend, checked_name(name, "a run")))

    def tags(self) -> dict[str, Checkpoint]:
        return {head.name.removeprefix(TAG): self._tagged(head) for head in self.backend.heads(TAG)}

    def tagged(self, name: str) -> Checkpoint:
        head = self.backend.head(TAG + checked_name(name, "a tag"))
        if head.value is None:
            raise self._no_such("tag", name)
        return self._tagged(head)

    def delete_tag(self, name: str) -> None:
        """Stop pinning a checkpoint. Raises `NotFoundError` if there is no such tag."""
        self.require_writable()
        if not delete_tag(self.backend, checked_name(name, "a tag")):
            raise self._no_such("tag", name)

    @naming_lack_of_memory
    def gc(self, *, dry_run: bool = False, compact: bool = False, progress: Progress = no_progress) -> GcReport:
        """Delete the pages that no run, tag or open commit reaches, and report what that freed.

        After it, no earlier change can be undone. `compact` also gives the space back to the filesystem. If a page or
        a head that is needed is missing, it raises and deletes no page. With `dry_run` it only counts.
        """
        if dry_run:
            return self.backend.collect(dry_run=True, compact=compact, progress=progress, ignoring=UNDO)
        self.require_writable()
        forget_changes(self.backend)
        return self.backend.collect(dry_run=False, compact=compact, progress=progress)

    @naming_lack_of_memory
    def verify(
        self,
        *,
        run: str | None = None,
        quick: bool = False,
        repair_from: "Store | PackedFile | str | os.PathLike[str] | None" = None,
        progress: Progress = no_progress,
    ) -> "VerifyReport":
        """Rehash every page that is reached, or with `quick` only check that it is there. Damage is reported.

        Bad pages are stored again from `repair_from`: another store, its location, or a packed file.
        """
        from pagestore.maintenance.verify import verify

        wait_for_saves(self.writer_id)
        only = None if run is None else RUN + checked_name(run, "a run")
        with ExitStack() as stack:
            spare = None if repair_from is None else self._spare_pages(repair_from, stack)
            record = not self.readonly
            return verify(self.backend, only=only, quick=quick, record=record, progress=progress, repair_from=spare)

    @naming_lack_of_memory
    def salvage(
        self,
        *,
        dry_run: bool = False,
        keep_events: bool = False,
        confirm: "Callable[[SalvageReport], bool] | None" = None,
        progress: Progress = no_progress,
    ) -> "SalvageReport":
        """Drop the checkpoints and tags that damage affects, and whatever cannot stand without them.

        A run that loses its newest checkpoint is rewound, unless `keep_events` and its journal leads further.
        `confirm` is shown the plan, and nothing changes unless it returns True.
        """
        from pagestore.maintenance.salvage import salvage

        def agreed(plan: "SalvageReport") -> bool:
            return not dry_run and (confirm is None or not_awaitable(confirm(plan), "confirm"))

        if not dry_run:
            self.require_writable()
        return salvage(self.backend, keep_events=keep_events, confirm=agreed, progress=progress)

    @naming_lack_of_memory
    def copy_to(
        self, target: "Store", runs: Iterable[str] | None = None, *, progress: Progress = no_progress
    ) -> "CopyReport":
        """Copy these runs, or all, with their tags. Only pages that `target` lacks are sent, and no run is lost."""
        from pagestore.maintenance.copy import copy_runs

        if not isinstance(target, Store):
            raise UsageError(f"copy_to takes an open store, such as pagestore.open({target!r})")
        target.require_writable()
        wait_for_saves(self.writer_id)
        return copy_runs(self.backend, target.backend, runs, progress)

    @naming_lack_of_memory
    def pack(
        self,
        what: str | Checkpoint,
        file: str | os.PathLike[str],
        *,
        overwrite: bool = False,
        progress: Progress = no_progress,
    ) -> "PackReport":
        """Write the run of this name, or one checkpoint, as one checksummed file that `unpack` reads."""
        from pagestore.exchange.share import pack

        if isinstance(what, Checkpoint):
            if not what._view.read(lambda view: view.timeline.holds(view.reader, what._entry)):
                raise UsageError("a state before a correction can only be read; export it, or undo the correction")
            return pack(what._view, file, what.step, overwrite=overwrite, progress=progress)
        return pack(self.run(what, create=False).view, file, None, overwrite=overwrite, progress=progress)

    @naming_lack_of_memory
    def unpack(
        self,
        file: "PackedFile | str | os.PathLike[str]",
        name: str | None = None,
        *,
        max_bytes: int | None = None,
        progress: Progress = no_progress,
    ) -> "PackReport":
        """Check a packed file, and add its run under its own name or `name`. No run is ever replaced."""
        from pagestore.exchange.packed import PackedFile
        from pagestore.exchange.share import unpack

        self.require_writable()
        if isinstance(file, PackedFile):
            return unpack(self.backend, file, name, progress)
        with PackedFile(file, max_bytes=max_bytes, progress=progress) as packed:
            return unpack(self.backend, packed, name, progress)

    @naming_lack_of_memory
    def usage(self, *, progress: Progress = no_progress) -> "Usage":
        """The store's real size and its garbage, and for each run and tag its size and what deleting it would free."""
        from pagestore.maintenance.usage import measure

        return measure(self.backend, progress)

    @naming_lack_of_memory
    def report(self, path: str | os.PathLike[str], *, progress: Progress = no_progress) -> None:
        """Write one self-contained HTML page about the runs, their growth and their costliest parts."""
        from pagestore.maintenance.report import write_report

        write_report(self.backend, path, progress)

    def close(self) -> None:
        """Wait for background saves, and raise the error of any that failed."""
        refuse_inside_a_busy_handler()
        self._closed = True
        with closing(self.backend):
            try:
                settle_saves(self.writer_id)
            finally:
                self.cache.clear()

    def require_writable(self) -> None:
        """Internal."""
        refuse_inside_a_busy_handler()
        if self._closed:
            raise UsageError(f"the store {self.location!r} is closed; open it again")
        if self.readonly:
            raise UsageError(f"the store {self.location!r} was opened with readonly=True")

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __reduce__(self) -> tuple[Any, ...]:
        if self.location == MEMORY:
            raise UsageError("a memory:// store lives in one process; use a folder or S3 to share it with workers")
        return _reopen, (self.backend.address, self._options | {"readonly": self.readonly, "trust": self.trust})

    def __repr__(self) -> str:
        return f"<Store {self.location!r}>"

    def _repr_html_(self) -> str:
        from pagestore.analysis.notebook import store_html

        return store_html(self)

    def _spare_pages(self, other: "Store | PackedFile | str | os.PathLike[str]", stack: ExitStack) -> FormSource:
        from pagestore.exchange.packed import PackedFile

        self.require_writable()
        if isinstance(other, str | os.PathLike):
            where = os.path.expanduser(other)
            if os.path.isfile(where):
                return stack.enter_context(PackedFile(where))
            other = stack.enter_context(open(where, readonly=True, single_host=bool(self._options["single_host"])))
        return other.backend.source() if isinstance(other, Store) else other

    def _tagged(self, head: Head) -> Checkpoint:
        view = View(self.backend, head, trust=self.trust, recent=self.cache.recent)
        if view.timeline.checkpoints.newest is None:
            raise FormatError(f"the tag {view.name!r} names no checkpoint")
        return Checkpoint(view, view.timeline.checkpoints.newest)

    def _no_such(self, kind: str, name: str) -> NotFoundError:
        return NotFoundError(f"the store {self.location!r} has no {kind} {name!r}")


def _reopen(location: "str | BlobStore", options: dict[str, Any]) -> Store:
    return open(location, create=False, **options)
