"""A checkpoint, the archives that it keeps, one that is still being saved, and how two of them differ."""

import datetime
from collections.abc import Mapping
from dataclasses import dataclass
from types import MappingProxyType
from typing import TYPE_CHECKING, Any, NoReturn

from pagestore.errors import UsageError
from pagestore.history.decisions import Decisions
from pagestore.history.environment import Environment
from pagestore.history.manifest import ArchiveRoot
from pagestore.history.stored_checkpoint import StoredCheckpoint
from pagestore.history.timeline import DISCONTINUITY, PICKLED
from pagestore.history.writing.background import QueuedSave
from pagestore.inspect.difference import Difference
from pagestore.values.paths import as_path
from pagestore.values.read.needs import Needs, needs_of

if TYPE_CHECKING:
    from pagestore.inspect.summary import Summary


class Checkpoint:
    """One saved state, with its place in the run's history. Equal checkpoints have equal ids.

    Get one from `run.save` or `run.checkpoint`. It does not keep its pages alive: once it has been pruned and
    collected, reading it is a `NotFoundError`. A page that is missing or corrupt otherwise is a `DamageError`.
    """

    def __init__(self, stored: StoredCheckpoint) -> None:
        self._stored = stored

    @property
    def id(self) -> str:
        """64 hex digits that cover the state, its lineage and its history, but not `created`."""
        return self._stored.entry.id.hex()

    @property
    def state_hash(self) -> str:
        """A hash that depends on the state alone, unless it is `pickled`. See `pagestore.state_hash`.

        For a state that a group of ranks saved, it is worked out by loading all of it.
        """
        return self._stored.state_hash

    @property
    def step(self) -> int:
        """The step that this is the state of."""
        return self._stored.entry.step

    @property
    def time(self) -> float | None:
        """The simulated time that it was saved with."""
        return self._stored.entry.time

    @property
    def created(self) -> datetime.datetime:
        """When it was committed, in UTC, by the writer's clock."""
        return datetime.datetime.fromtimestamp(self._stored.entry.created, datetime.UTC)

    @property
    def pickled(self) -> bool:
        """Whether the state holds code by value, so that loading all of it needs `allow_pickle=True`."""
        return self._stored.has_flag(PICKLED)

    @property
    def discontinuity(self) -> bool:
        """Whether its state does not follow from the events before it, as after a migration or a correction."""
        return self._stored.has_flag(DISCONTINUITY)

    @property
    def journal_position(self) -> int:
        """How many events its state includes."""
        return self._stored.entry.start

    @property
    def parent(self) -> str | None:
        """The id of the checkpoint before it, which may have been pruned."""
        return self._stored.manifest.parent.hex() or None

    @property
    def corrected(self) -> "Checkpoint | None":
        """The checkpoint of the same step that this one replaced, if it is a correction, migration or reseeding."""
        earlier = self._stored.corrected
        return Checkpoint(earlier) if earlier else None

    @property
    def meta(self) -> Any:
        """A new copy of what was saved as `meta=`, or an empty dict."""
        root = self._stored.manifest.meta
        return self._stored.load_value(root) if root else {}

    @property
    def environment(self) -> Environment | None:
        """What it was written under."""
        return self._stored.context.environment

    @property
    def migrated_from(self) -> Environment | None:
        """The environment before this checkpoint, if `run.migrate` wrote it."""
        return next(iter(self._stored.manifest.migrated_from), None)

    @property
    def decisions(self) -> Decisions:
        """A read-only mapping of exactly what had been decided by then."""
        return Decisions(self._stored.view, self._stored.manifest.decisions.size)

    @property
    def archives(self) -> Mapping[str, "Archive"]:
        """What `commit.retain` was keeping at the time, by name."""
        roots = self._stored.context.archives
        return MappingProxyType({name: Archive(name, self, root) for name, root in roots.items()})

    def load(self, path: Any = (), *, allow_pickle: bool = False) -> Any:
        """The state, or only the part of it at `path`, with all that the part refers to.

        Args:
            path: A tuple of keys, indexes, attribute names and slices, or one key.
            allow_pickle: Trust everything in the store, including code that was saved by value.

        Raises:
            NotFoundError: The state has nothing at `path`.
            UnsupportedValueError: A class is not imported or has changed, or a package is not in the store's `trust`.
        """
        return self._stored.load(path, allow_pickle=allow_pickle)

    def needs(self) -> Needs:
        """The `classes` that a load must find, and the `packages` that it must trust. It builds and runs nothing."""
        return self._stored.read_state(needs_of)

    def summary(self, path: Any = (), *, depth: int = 2, items: int = 20) -> "Summary":
        """The state, or its part at `path`, in brief: `depth` levels, with the first `items` parts at the top.

        It needs none of the engine's classes. Of a large array or collection it reads only the first page.

        Raises:
            NotFoundError: The state has nothing at `path`.
        """
        from pagestore.inspect.summary import summarise_state

        if depth < 0 or items < 1:
            raise UsageError("depth must be at least 0, and items at least 1")
        keys = as_path(path)
        return self._stored.read_state(lambda root: summarise_state(root, keys, depth, items))

    def check_environment(self, environment: Environment | None) -> None:
        """Raise `EnvironmentMismatchError` unless it was written under `environment`. No state is read."""
        self._stored.check_environment(environment)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Checkpoint) and other.id == self.id

    def __hash__(self) -> int:
        return hash(self._stored.entry.id)

    def __copy__(self) -> "Checkpoint":
        return self

    def __reduce__(self) -> NoReturn:
        raise UsageError("a Checkpoint cannot be sent to another process; send its step, and call run.checkpoint(step)")

    def __repr__(self) -> str:
        return f"<Checkpoint {self._stored.view.name!r} step {self.step} {self.id[:12]}>"

    def _repr_html_(self) -> str:
        from pagestore.browse.notebook import checkpoint_html

        return checkpoint_html(self._stored)


@dataclass(frozen=True, repr=False)
class Archive:
    """A root that a checkpoint keeps alive under a `name`. See `Commit.retain`."""

    name: str
    _checkpoint: Checkpoint
    _root: ArchiveRoot

    @property
    def id(self) -> str:
        """The id of its root page."""
        return self._root.page.hex()

    @property
    def is_value(self) -> bool:
        """False for pages that an engine wrote, which `store.pages.get` reads."""
        return self._root.is_value

    def load(self, path: Any = ()) -> Any:
        """The value, or its part at `path`, as for `Checkpoint.load`. It is a `UsageError` unless `is_value`."""
        if not self.is_value:
            raise UsageError(f"the archive {self.name!r} holds an engine's pages; read them with store.pages.get(id)")
        return as_stored(self._checkpoint).load_value(self._root.page, path)

    def __repr__(self) -> str:
        return f"<Archive {self.name!r} {self.id[:12]}>"


class PendingSave:
    """A save that `run.save(background=True)` has begun. It is durable only once `wait` has returned."""

    def __init__(self, queued: QueuedSave) -> None:
        self._queued = queued

    @property
    def step(self) -> int:
        """The step that it saves."""
        return self._queued.step

    def done(self) -> bool:
        """Whether it has landed or failed, so that `wait` returns at once."""
        return self._queued.future.done()

    def wait(self, timeout: float | None = None) -> Checkpoint:
        """The checkpoint, or the save's error. Raises `TimeoutError` if it still runs after `timeout` seconds."""
        return Checkpoint(self._queued.wait(timeout))

    result = wait  # as on a `concurrent.futures.Future`


def compare(a: Checkpoint, b: Checkpoint, *, path: Any = (), limit: int | None = 100) -> list[Difference]:
    """The first `limit` places where the state of `b` differs from that of `a`, at or under `path`.

    The two may be of any runs and stores. Pages that they have in common are not read, and no hook is run. The path of
    each difference can be given to `load`, `series`, `summary` and `update`.

    Raises:
        NotFoundError: Neither state has anything at `path`.
    """
    from pagestore.browse.compare import compare_states

    if not (isinstance(a, Checkpoint) and isinstance(b, Checkpoint)):
        raise UsageError("compare takes two checkpoints, such as run.checkpoint(step=40)")
    if limit is not None and limit < 1:
        raise UsageError("limit must be at least 1, or None for every difference")
    return compare_states(as_stored(a), as_stored(b), as_path(path), limit)


def as_stored(checkpoint: Checkpoint) -> StoredCheckpoint:
    """The way behind the handle, for the layers of pagestore that stand above it."""
    return checkpoint._stored
