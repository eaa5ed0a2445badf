"""A checkpoint, and the archives that it keeps."""

import datetime
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cached_property
from types import MappingProxyType
from typing import TYPE_CHECKING, Any, TypeVar

from pagestore.errors import NotFoundError, UsageError
from pagestore.history.decisions import Decisions
from pagestore.history.environment import Environment, require_environment
from pagestore.history.log import Entry
from pagestore.history.manifest import ArchiveRoot, Context, Manifest
from pagestore.history.timeline import DISCONTINUITY, PICKLED, flags_of, state_of
from pagestore.history.view import View
from pagestore.pages.page import PageId
from pagestore.pages.reader import PageReader
from pagestore.values.cursor import Cursor
from pagestore.values.paths import as_path

if TYPE_CHECKING:
    from pagestore.values.summary import Summary

Result = TypeVar("Result")


class Checkpoint:
    """One saved state, with its place in the run's history. Equal checkpoints have equal ids."""

    def __init__(self, view: View, entry: Entry) -> None:
        self._view = view
        self._entry = entry

    @property
    def id(self) -> str:
        return self._entry.id.hex()

    @property
    def state_hash(self) -> str:
        """The id of the state's root page, which depends on the state alone, unless it is `pickled`."""
        return state_of(self._entry).hex()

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
        """The state, or only the part of it at `path`."""
        return self._load(state_of(self._entry), path, allow_pickle)

    def summary(self, path: Any = (), *, depth: int = 2, items: int = 20) -> "Summary":
        """The state, or its part at `path`, in brief. It needs none of the engine's classes and reads little."""
        from pagestore.compare import summary

        return summary(self, path, depth=depth, items=items)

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

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Checkpoint) and other.id == self.id

    def __hash__(self) -> int:
        return hash(self._entry.id)

    def __repr__(self) -> str:
        return f"<Checkpoint {self._view.name!r} step {self.step} {self.id[:12]}>"

    @cached_property
    def _manifest(self) -> Manifest:
        return self.read(lambda reader: Manifest.read(reader, self._entry.id))

    @cached_property
    def _context(self) -> Context:
        return self.read(lambda reader: Context.read(reader, self._manifest.context))

    def _load(self, root: PageId, path: Any = (), allow_pickle: bool = False) -> Any:
        return self.read(lambda reader: Cursor.at_root(reader, root, allow_pickle=allow_pickle).load(as_path(path)))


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
