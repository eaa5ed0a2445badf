"""A checkpoint, and the archives that it keeps."""

import datetime
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from types import MappingProxyType
from typing import TYPE_CHECKING, Any, TypeVar

from pagestore.errors import EnvironmentMismatchError, NotFoundError, UsageError
from pagestore.history.decisions import Decisions
from pagestore.history.environment import Environment, require_environment
from pagestore.history.log import Entry
from pagestore.history.manifest import ArchiveRoot, Context, Manifest
from pagestore.history.timeline import (
    AMBIGUOUS,
    DISCONTINUITY,
    FORMAT_2,
    PICKLED,
    SURROUNDED,
    flags_of,
    state_hash_of,
    state_of,
)
from pagestore.history.view import View
from pagestore.pages.page import PageId
from pagestore.pages.reader import PageReader
from pagestore.surroundings.attributes import ABSENT, Place
from pagestore.surroundings.stored import Surroundings
from pagestore.values.copies import state_hash
from pagestore.values.fingerprints import Fingerprint
from pagestore.values.names import Trust
from pagestore.values.nodes import ASSEMBLED
from pagestore.values.paths import as_path, show_path
from pagestore.values.read.needs import Needs, needs_of
from pagestore.values.read.root import StoredRoot
from pagestore.values.read.source import decoding
from pagestore.values.stand_ins import stand_ins

if TYPE_CHECKING:
    from pagestore.inspect.summary import Summary

Result = TypeVar("Result")


class Checkpoint:
    """One saved state, with its place in the run's history. Equal checkpoints have equal ids."""

    def __init__(self, view: View, entry: Entry, state_hash: PageId | None = None) -> None:
        self._view = view
        self._entry = entry
        self._state_hash = state_hash

    @property
    def id(self) -> str:
        return self._entry.id.hex()

    @property
    def state_hash(self) -> str:
        """A hash that depends on the state alone, unless it is `pickled`. See `pagestore.state_hash`.

        For a state that a group of ranks saved, it is worked out by loading all of it.
        """
        return self._quick_hash or self._hash_of_whole

    @cached_property
    def _quick_hash(self) -> str:
        """Empty if the pages depend on how a group of ranks divided the state."""
        if flags_of(self._entry) & AMBIGUOUS and self.read_state(lambda root: root.record.about) == ASSEMBLED:
            return ""
        return (self._state_hash or self.read(lambda reader: state_hash_of(reader, self._entry))).hex()

    @cached_property
    def _hash_of_whole(self) -> str:
        with stand_ins():
            return state_hash(self.load())

    @property
    def fingerprint(self) -> Fingerprint:
        """Internal: the hash, unless that takes a load, and what it can be compared with."""
        flags = flags_of(self._entry)
        form: Any = "neither" if flags & (PICKLED | AMBIGUOUS) else "format 2" if flags & FORMAT_2 else "format 1"
        return Fingerprint(self._quick_hash, form)

    @property
    def step(self) -> int:
        return self._entry.step

    @property
    def time(self) -> float | None:
        return self._entry.time

    @property
    def created(self) -> datetime.datetime:
        return datetime.datetime.fromtimestamp(self._entry.created, datetime.UTC)

    @property
    def pickled(self) -> bool:
        """Whether the state holds code by value, so that loading all of it needs `allow_pickle=True`."""
        return bool(flags_of(self._entry) & PICKLED)

    @property
    def discontinuity(self) -> bool:
        """Whether its state does not follow from the events before it, as after a migration or a correction."""
        return bool(flags_of(self._entry) & DISCONTINUITY)

    @property
    def journal_position(self) -> int:
        """How many events its state includes."""
        return self._entry.start

    @property
    def parent(self) -> str | None:
        """The id of the checkpoint before it, which may have been pruned."""
        return self._manifest.parent.hex() or None

    @property
    def corrected(self) -> "Checkpoint | None":
        """The checkpoint of the same step that this one replaced, if it is a correction, migration or reseeding."""
        if not (self.discontinuity and self._manifest.corrected):
            return None
        earlier = self.read(lambda reader: Manifest.read(reader, self._manifest.corrected))
        place = earlier.journal.size, 1, self.step, earlier.time, self._entry.created
        return Checkpoint(self._view, Entry(self._manifest.corrected, *place, self._manifest.corrected_note))

    @property
    def meta(self) -> Any:
        return self._load(self._manifest.meta) if self._manifest.meta else {}

    @property
    def environment(self) -> Environment | None:
        return self._context.environment

    @property
    def migrated_from(self) -> Environment | None:
        """The environment before this checkpoint, if `run.migrate` wrote it."""
        return next(iter(self._manifest.migrated_from), None)

    @property
    def decisions(self) -> Decisions:
        return Decisions(self._view, self._manifest.decisions.size)

    @property
    def archives(self) -> Mapping[str, "Archive"]:
        return MappingProxyType({name: Archive(name, self, root) for name, root in self._context.archives.items()})

    def load(self, path: Any = (), *, allow_pickle: bool = False) -> Any:
        """The state, or only the part of it at `path`, with all that the part refers to.

        Args:
            path: A tuple of keys, indexes and attribute names, or one key.
            allow_pickle: Trust everything in the store, including code that was saved by value.

        Raises:
            NotFoundError: The state has nothing at `path`.
            UnsupportedValueError: A class is not imported or has changed, or a package is not in the store's `trust`.
        """
        return self.read_state(lambda root: root.load(as_path(path)), allow_pickle)

    def needs(self) -> Needs:
        """The `classes` that a load must find, and the `packages` that it must trust. It builds and runs nothing."""
        return self.read_state(needs_of)

    def summary(self, path: Any = (), *, depth: int = 2, items: int = 20) -> "Summary":
        """The state, or its part at `path`, in brief: `depth` levels, with the first `items` parts at the top.

        It needs none of the engine's classes. Of a large array or collection it reads only the first page.
        """
        from pagestore.inspect.summary import part_at, summarise

        if depth < 0 or items < 1:
            raise UsageError("depth must be at least 0, and items at least 1")
        keys = as_path(path)

        def read(root: StoredRoot) -> "Summary":
            with decoding():
                return summarise(part_at(root.peek(), keys), show_path(keys), depth, items)

        return self.read_state(read)

    def check_environment(self, environment: Environment | None) -> None:
        """Raise `EnvironmentMismatchError` unless it was written under `environment`. No state is read."""
        require_environment(self.environment, environment, f"step {self.step} of {self._view.name!r}")

    def read(self, action: Callable[[PageReader], Result]) -> Result:
        """Internal: run `action` on its pages. If they were pruned and collected meanwhile, it is `NotFoundError`."""

        def attempt(view: View) -> Result:
            if view is not self._view and not view.timeline.holds(view.reader, self._entry):
                raise NotFoundError(f"the checkpoint at step {self.step} of {view.name!r} was pruned and collected")
            return action(view.reader)

        return self._view.read(attempt)

    def read_state(self, action: Callable[[StoredRoot], Result], allow_pickle: bool = False) -> Result:
        """Internal: like `read`, on the open root of its state."""
        trust = Trust(self._view.trust, allow_pickle)
        return self.read(lambda reader: action(StoredRoot(reader, state_of(self._entry), trust)))

    def _under(self, environment: Environment | None) -> "Checkpoint":
        """The one that a migration replaced, for a program that declares the environment of before. Else itself."""
        found: Checkpoint | None = self
        while environment is not None and found is not None:
            with suppress(EnvironmentMismatchError):
                found.check_environment(environment)
                return found
            found = found.corrected
        return self

    def surroundings(self, allow_pickle: bool = False) -> Surroundings:
        """Internal: what it keeps of the process. That may include a copy of its state, if the two share objects."""
        if not flags_of(self._entry) & SURROUNDED:
            return Surroundings()
        root, trust = self._manifest.surroundings, Trust(self._view.trust, allow_pickle)
        return Surroundings.of(self.read(lambda reader: StoredRoot(reader, root, trust).load()))

    def first_class_values(self) -> dict[Place, Any]:
        """Internal: what the class attributes that it keeps were before the run changed them."""
        if not flags_of(self._entry) & SURROUNDED:
            return {}
        root, trust = self._manifest.surroundings, Trust(self._view.trust)
        return dict(self.read(lambda reader: StoredRoot(reader, root, trust).load(("first_values",))))

    def load_with_surroundings(self, allow_pickle: bool) -> tuple[Any, Surroundings]:
        """Internal: its state and its surroundings, sharing whatever they shared. It changes nothing in the process."""
        kept = self.surroundings(allow_pickle)
        return self.load(allow_pickle=allow_pickle) if kept.state is ABSENT else kept.state, kept

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Checkpoint) and other.id == self.id

    def __hash__(self) -> int:
        return hash(self._entry.id)

    def __repr__(self) -> str:
        return f"<Checkpoint {self._view.name!r} step {self.step} {self.id[:12]}>"

    def _repr_html_(self) -> str:
        from pagestore.analysis.notebook import checkpoint_html

        return checkpoint_html(self, self._view.name)

    @cached_property
    def _manifest(self) -> Manifest:
        return self.read(lambda reader: Manifest.read(reader, self._entry.id))

    @cached_property
    def _context(self) -> Context:
        return self.read(lambda reader: Context.read(reader, self._manifest.context))

    def _load(self, root: PageId, path: Any = ()) -> Any:
        return self.read(lambda reader: StoredRoot(reader, root, Trust(self._view.trust)).load(as_path(path)))


@dataclass(frozen=True, repr=False)
class Archive:
    """A named root that a checkpoint keeps alive."""

    name: str
    _checkpoint: Checkpoint
    _root: ArchiveRoot

    @property
    def id(self) -> str:
        return self._root.page.hex()

    @property
    def is_value(self) -> bool:
        """False for pages that an engine wrote, which `store.pages.get` reads."""
        return self._root.is_value

    def load(self, path: Any = ()) -> Any:
        if not self.is_value:
            raise UsageError(f"the archive {self.name!r} holds an engine's pages; read them with store.pages.get(id)")
        return self._checkpoint._load(self._root.page, path)

    def __repr__(self) -> str:
        return f"<Archive {self.name!r} {self.id[:12]}>"
