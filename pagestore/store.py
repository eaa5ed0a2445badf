"""A store: its runs and tags, and the calls that look after it as a whole."""

import os
from collections.abc import Callable, Iterable
from contextlib import ExitStack
from typing import TYPE_CHECKING, Any, Self, get_args

from pagestore.backends import MEMORY, open_backend
from pagestore.checkpoint import Checkpoint, as_stored
from pagestore.errors import FormatError, NotFoundError, UsageError
from pagestore.history.deletion import delete_run, delete_tag
from pagestore.history.environment import Environment
from pagestore.history.stored_checkpoint import StoredCheckpoint
from pagestore.history.undo import forget_changes, undo
from pagestore.history.view import RUN, TAG
from pagestore.history.writing.open_run import OpenRun
from pagestore.history.writing.open_store import OpenStore
from pagestore.pages.backend import UNDO, Backend, FormSource, GcReport, Head, Progress, StatePageProvider, no_progress
from pagestore.run import Run, view_of
from pagestore.support.awaitables import not_awaitable
from pagestore.support.limits import naming_lack_of_memory
from pagestore.support.names import checked_name, checked_packages
from pagestore.trees.cache import Compression, SaveCache

if TYPE_CHECKING:
    from pagestore.backends.objects.blobs import BlobStore
    from pagestore.maintenance.copy import CopyReport
    from pagestore.maintenance.packed_file import PackedFile
    from pagestore.maintenance.packing import PackReport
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
    """Open a store, and make it if it does not exist.

    Args:
        location: A folder, "s3://bucket/prefix", "memory://", or a `pagestore.blobs.BlobStore`.
        create: With False, a store that does not exist is an error.
        readonly: Refuse every change. Reading needs no write permission.
        shared: Whether a new store in a folder is one that many hosts can use at once. By default it is so on any
            filesystem that is not known to be local. A store that exists is opened as what it is.
        trust: The packages whose code a load may call, such as `["starsim"]`.
        compression: "small" spends time on the size of arrays in which most numbers change. Any handle reads both.
        cache_bytes: Bounds the copies of last-saved pages that make the next save fast. The default is an eighth of
            the job's memory, up to 2 GiB.
        background_queue: How many background saves of a run may be under way.
        single_host: Treat any filesystem as a local one, on the caller's word that no other host opens the store.
        client: A boto3 S3 client to use in place of the default one.

    Raises:
        NotFoundError: There is no store, and `create` is False or `readonly` is True.
        FormatError: The location holds something else, or a store of a later release.
        BackendError: The disk or the service failed or refused, or cannot keep a store safely.
        UsageError: An option is out of range, or the location is ambiguous, such as "laptop:/data".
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
    cache = SaveCache(cache_bytes, compression)
    opened = OpenStore(backend, cache, readonly=readonly, trust=trusted, background_queue=background_queue)
    return Store(opened, {"compression": compression, "cache_bytes": cache_bytes, "single_host": single_host})


class Store:
    """A handle on a store. Get one from `pagestore.open`. Threads may share it, and it pickles as its location.

    Long calls take `progress`, which they call with the phase, the amount done, and the total or None. A call that
    changes the store is a `UsageError` if it is closed or read-only.
    """

    def __init__(self, opened: OpenStore, options: dict[str, Any]) -> None:
        self._open = opened
        self._backend = opened.backend
        self._options = options  # for opening it again in another process

    @property
    def location(self) -> str:
        """Where it is, as an absolute path or a URL."""
        return self._backend.location

    @property
    def readonly(self) -> bool:
        """Whether it was opened with `readonly=True`."""
        return self._open.readonly

    @property
    def trust(self) -> tuple[str, ...]:
        """The packages whose code a load may call."""
        return self._open.trust

    @property
    def background_queue(self) -> int:
        """How many background saves of a run may be under way."""
        return self._open.background_queue

    @property
    def pages(self) -> StatePageProvider:
        """Reads any page by its id, for an engine that has stored pages of its own."""
        return self._backend

    def run(
        self, name: str, *, create: bool = True, overwrite: bool = False, environment: Environment | None = None
    ) -> Run:
        """A handle on a run, which exists from its first commit.

        Args:
            create: With False, a run that does not exist is an error.
            overwrite: Delete the run first if it exists, so that it starts again. `undo` brings it back.
            environment: What this program runs under. Loading, resuming and committing then require the same.

        Raises:
            NotFoundError: There is no such run, and `create` is False or the store is read-only.
            UsageError: The name is empty, too long, or has a character that names cannot have.
        """
        if environment is not None and not isinstance(environment, Environment):
            raise UsageError("environment= takes a pagestore.Environment")
        self._open.wait_for_saves(checked_name(name, "a run"))
        if overwrite:
            self._open.require_writable()
        create = (overwrite and delete_run(self._backend, name, "overwrite")) or create
        head = self._backend.head(RUN + name)
        if head.value is None and (self.readonly or not create):
            raise self._no_such("run", name)
        return Run(self, OpenRun(self._open, self._open.view_at(head), environment))

    def runs(self) -> list[str]:
        """The names of the runs that have a commit, sorted. A damaged head is a `FormatError`, and never left out."""
        self._open.wait_for_saves()
        return [head.name.removeprefix(RUN) for head in self._backend.heads(RUN)]

    def delete_run(self, name: str) -> None:
        """Release all that a run retains. Its forks and tags keep what they share with it.

        `undo` reverses it, until `gc` frees the space. Raises `NotFoundError` if there is no such run.
        """
        self._open.wait_for_saves(name)
        self._open.require_writable()
        if not delete_run(self._backend, checked_name(name, "a run")):
            raise self._no_such("run", name)

    def undo(self, name: str) -> Run:
        """Reverse the run's last prune, rewind, correction, migration, deletion or overwrite. Returns what came back.

        If the run has gone on since, it stays as it is, and the old history gets a name such as
        "baseline-before-prune", which is the handle's `name`. Raises `NotFoundError` if there is nothing to undo: it
        works once for each change, and only until someone calls `gc`. A standing policy's pruning cannot be undone.
        """
        self._open.wait_for_saves(name)
        self._open.require_writable()
        return self.run(undo(self._backend, checked_name(name, "a run")))

    def tags(self) -> dict[str, Checkpoint]:
        """The checkpoints that `run.tag` has pinned, by the tag's name."""
        return {head.name.removeprefix(TAG): self._tagged(head) for head in self._backend.heads(TAG)}

    def tagged(self, name: str) -> Checkpoint:
        """The checkpoint that this tag pins. Raises `NotFoundError` if there is no such tag."""
        head = self._backend.head(TAG + checked_name(name, "a tag"))
        if head.value is None:
            raise self._no_such("tag", name)
        return self._tagged(head)

    def delete_tag(self, name: str) -> None:
        """Stop pinning a checkpoint. Raises `NotFoundError` if there is no such tag."""
        self._open.require_writable()
        if not delete_tag(self._backend, checked_name(name, "a tag")):
            raise self._no_such("tag", name)

    @naming_lack_of_memory
    def gc(self, *, dry_run: bool = False, compact: bool = False, progress: Progress = no_progress) -> GcReport:
        """Delete the pages that no run, tag or open commit reaches, and report what that freed.

        It is safe beside writers. After it, no earlier change can be undone.

        Args:
            dry_run: Only count.
            compact: Also rewrite what is left to take less room. Only this shrinks a local store's file.

        Raises:
            DamageError: A page that is needed is missing, or its header is bad. No page was deleted.
            FormatError: A head or the data file is damaged. No page was deleted.
            BackendError: There is no room to work in, or `compact` needs a local store that another process has open.
        """
        if dry_run:
            return self._backend.collect(dry_run=True, compact=compact, progress=progress, ignoring=UNDO)
        self._open.require_writable()
        forget_changes(self._backend)
        return self._backend.collect(dry_run=False, compact=compact, progress=progress)

    @naming_lack_of_memory
    def verify(
        self,
        *,
        run: str | None = None,
        quick: bool = False,
        repair_from: "Store | PackedFile | str | os.PathLike[str] | None" = None,
        progress: Progress = no_progress,
    ) -> "VerifyReport":
        """Rehash every page that a run or a tag reaches, and return a report with `ok` and `faults`.

        Damage is not raised. In a writable store it is also noted, so that later saves store those pages anew.

        Args:
            run: Check only this run.
            quick: Only check that each page is there.
            repair_from: Another store, its location, or a packed file, from which bad pages are stored again.

        Raises:
            NotFoundError: There is no such `run`, or nothing at `repair_from`.
        """
        from pagestore.maintenance.verify import verify

        self._open.wait_for_saves()
        only = None if run is None else RUN + checked_name(run, "a run")
        with ExitStack() as stack:
            spare = None if repair_from is None else self._spare_pages(repair_from, stack)
            record = not self.readonly
            return verify(self._backend, only=only, quick=quick, record=record, progress=progress, repair_from=spare)

    @naming_lack_of_memory
    def salvage(
        self,
        *,
        dry_run: bool = False,
        keep_events: bool = False,
        confirm: "Callable[[SalvageReport], bool] | None" = None,
        progress: Progress = no_progress,
    ) -> "SalvageReport":
        """Drop the checkpoints and tags that damage affects, and whatever cannot stand without them, and report them.

        Args:
            dry_run: Only report.
            keep_events: Do not rewind a run that loses its newest checkpoint, if its journal leads further.
            confirm: Is shown the report first. Nothing changes unless it returns True.

        Raises:
            ConflictError: A run has changed since the report was made.
            FormatError: The data file itself is malformed.
        """
        from pagestore.maintenance.salvage import salvage

        def agreed(plan: "SalvageReport") -> bool:
            return not dry_run and (confirm is None or not_awaitable(confirm(plan), "confirm"))

        if not dry_run:
            self._open.require_writable()
        return salvage(self._backend, keep_events=keep_events, confirm=agreed, progress=progress)

    @naming_lack_of_memory
    def copy_to(
        self, target: "Store", runs: Iterable[str] | None = None, *, progress: Progress = no_progress
    ) -> "CopyReport":
        """Copy these runs, or all, with their tags, and report what was sent. Pages that `target` has are not.

        Copying again brings the copies up to date. No run of `target` is ever lost.

        Raises:
            NotFoundError: One of `runs` does not exist.
            ConflictError: A run or tag of that name in `target` has gone another way. The rest was copied.
            DamageError: A page cannot be read.
            FormatError: The head of a run is damaged. The rest was copied.
        """
        from pagestore.maintenance.copy import copy_runs

        if not isinstance(target, Store):
            raise UsageError(f"copy_to takes an open store, such as pagestore.open({target!r})")
        target._open.require_writable()
        self._open.wait_for_saves()
        return copy_runs(self._backend, target._backend, runs, progress)

    @naming_lack_of_memory
    def pack(
        self,
        what: str | Run | Checkpoint,
        file: str | os.PathLike[str],
        *,
        overwrite: bool = False,
        progress: Progress = no_progress,
    ) -> "PackReport":
        """Write a run, which may be given by name, or one checkpoint, as one checksummed file that `unpack` reads.

        The file appears whole or not at all. Returns a report of what it holds.

        Raises:
            NotFoundError: There is no such run, or no folder for the file.
            UsageError: The file exists and `overwrite` is False, or the checkpoint is one that a correction replaced.
            LimitError: The run has more pages than a packed file can hold.
        """
        from pagestore.maintenance.packing import pack

        if not isinstance(what, Checkpoint):
            run = what.store.run(what.name, create=False) if isinstance(what, Run) else self.run(what, create=False)
            return pack(view_of(run), file, None, overwrite=overwrite, progress=progress)
        stored = as_stored(what)
        if not stored.view.read(lambda view: view.timeline.holds(view.reader, stored.entry)):
            raise UsageError("a state before a correction can only be read; export it, or undo the correction")
        return pack(stored.view, file, stored.step, overwrite=overwrite, progress=progress)

    @naming_lack_of_memory
    def unpack(
        self,
        file: "PackedFile | str | os.PathLike[str]",
        name: str | None = None,
        *,
        max_bytes: int | None = None,
        progress: Progress = no_progress,
    ) -> "PackReport":
        """Check a packed file, add its run to the store, and return a report with the run's name.

        Args:
            name: The name to give the run, in place of its own.
            max_bytes: The most that its pages may hold together, once they are decompressed; by default 1 TiB. An open
                `PackedFile` has been held to its own limit.

        Raises:
            NotFoundError: There is no such file.
            FormatError: The file is not a packed file, or is damaged. Nothing was added.
            LimitError: It is too large.
            ConflictError: The name is taken. No run is ever replaced.
        """
        from pagestore.maintenance.packed_file import PackedFile
        from pagestore.maintenance.packing import unpack

        self._open.require_writable()
        if isinstance(file, PackedFile):
            return unpack(self._backend, file, name, progress)
        with PackedFile(file, max_bytes=max_bytes, progress=progress) as packed:
            return unpack(self._backend, packed, name, progress)

    @naming_lack_of_memory
    def usage(self, *, progress: Progress = no_progress) -> "Usage":
        """The store's real size and its garbage, and for each run and tag its size and what deleting it would free."""
        from pagestore.maintenance.usage import measure

        return measure(self._backend, progress)

    @naming_lack_of_memory
    def report(self, path: str | os.PathLike[str], *, progress: Progress = no_progress) -> None:
        """Write one self-contained HTML page about the runs, their growth and their costliest parts."""
        from pagestore.maintenance.report import write_report

        write_report(self._backend, path, progress)

    def close(self) -> None:
        """Wait for background saves, raise the error of any that failed, and let go of the store. `with` calls it."""
        self._open.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __reduce__(self) -> tuple[Any, ...]:
        if self.location == MEMORY:
            raise UsageError("a memory:// store lives in one process; use a folder or S3 to share it with workers")
        settings = {"readonly": self.readonly, "trust": self.trust, "background_queue": self.background_queue}
        return _reopen, (self._backend.address, self._options | settings)

    def __repr__(self) -> str:
        return f"<Store {self.location!r}>"

    def _repr_html_(self) -> str:
        from pagestore.browse.notebook import store_html

        return store_html(self._backend)

    def _spare_pages(self, other: "Store | PackedFile | str | os.PathLike[str]", stack: ExitStack) -> FormSource:
        from pagestore.maintenance.packed_file import PackedFile, contents_of

        self._open.require_writable()
        if isinstance(other, str | os.PathLike):
            where = os.path.expanduser(other)
            if os.path.isfile(where):
                return contents_of(stack.enter_context(PackedFile(where)))
            other = stack.enter_context(open(where, readonly=True, single_host=bool(self._options["single_host"])))
        return other._backend.source() if isinstance(other, Store) else contents_of(other)

    def _tagged(self, head: Head) -> Checkpoint:
        view = self._open.view_at(head)
        if view.timeline.checkpoints.newest is None:
            raise FormatError(f"the tag {view.name!r} names no checkpoint")
        return Checkpoint(StoredCheckpoint(view, view.timeline.checkpoints.newest))

    def _no_such(self, kind: str, name: str) -> NotFoundError:
        return NotFoundError(f"the store {self.location!r} has no {kind} {name!r}")


def open_store_of(store: Store) -> OpenStore:
    """The way behind the handle, for the layers of pagestore that stand above it."""
    return store._open


def backend_of(store: Store) -> Backend:
    return store._backend


def _reopen(location: "str | BlobStore", options: dict[str, Any]) -> Store:
    return open(location, create=False, **options)
