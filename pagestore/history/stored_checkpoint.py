"""Reads one checkpoint of a run: its manifest, its state, and what it keeps of the process."""

from collections.abc import Callable
from contextlib import suppress
from functools import cached_property
from typing import Any, TypeVar

from pagestore.errors import EnvironmentMismatchError, NotFoundError
from pagestore.history.environment import Environment, require_environment
from pagestore.history.log import Entry
from pagestore.history.manifest import CommitContext, Manifest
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
from pagestore.values.nodes import ASSEMBLED
from pagestore.values.paths import as_path
from pagestore.values.read.root import StoredRoot
from pagestore.values.stand_ins import stand_ins
from pagestore.values.trust import Trust

Result = TypeVar("Result")


class StoredCheckpoint:
    """What stands behind a `Checkpoint`: an entry of a run's log of checkpoints, and a view to read it through."""

    def __init__(self, view: View, entry: Entry, known_hash: PageId | None = None) -> None:
        self.view = view
        self.entry = entry
        self._known_hash = known_hash  # The commit that saved it knows this without a read.

    @property
    def step(self) -> int:
        return self.entry.step

    @property
    def time(self) -> float | None:
        return self.entry.time

    def has_flag(self, flags: int) -> bool:
        """Whether it has any of these flags, which `timeline` defines."""
        return bool(flags_of(self.entry) & flags)

    @cached_property
    def manifest(self) -> Manifest:
        return self.read(lambda reader: Manifest.read(reader, self.entry.id))

    @cached_property
    def context(self) -> CommitContext:
        return self.read(lambda reader: CommitContext.read(reader, self.manifest.context))

    @cached_property
    def state_hash(self) -> str:
        if self.fingerprint.hash:
            return self.fingerprint.hash
        with stand_ins():
            return state_hash(self.load())

    @cached_property
    def fingerprint(self) -> Fingerprint:
        """The state's hash, and what that can be compared with.

        The hash is empty if the pages depend on how a group of ranks divided the state, since only a load can tell it.
        """
        if self.has_flag(AMBIGUOUS) and self.read_state(lambda root: root.record.about) == ASSEMBLED:
            return Fingerprint("", "neither")
        digest = (self._known_hash or self.read(lambda reader: state_hash_of(reader, self.entry))).hex()
        if self.has_flag(PICKLED | AMBIGUOUS):
            return Fingerprint(digest, "neither")
        return Fingerprint(digest, "format 2" if self.has_flag(FORMAT_2) else "format 1")

    @property
    def corrected(self) -> "StoredCheckpoint | None":
        """The checkpoint of the same step that this one replaced."""
        if not (self.has_flag(DISCONTINUITY) and self.manifest.corrected):
            return None
        earlier = self.read(lambda reader: Manifest.read(reader, self.manifest.corrected))
        place = earlier.journal.size, 1, self.step, earlier.time, self.entry.created
        return StoredCheckpoint(self.view, Entry(self.manifest.corrected, *place, self.manifest.corrected_note))

    def read(self, action: Callable[[PageReader], Result]) -> Result:
        """Run `action` on its pages. If they were pruned and collected meanwhile, that is a `NotFoundError`."""

        def attempt(view: View) -> Result:
            if view is not self.view and not view.timeline.holds(view.reader, self.entry):
                raise NotFoundError(f"the checkpoint at step {self.step} of {view.name!r} was pruned and collected")
            return action(view.reader)

        return self.view.read(attempt)

    def read_state(self, action: Callable[[StoredRoot], Result], allow_pickle: bool = False) -> Result:
        """Like `read`, on the open root of its state."""
        trust = Trust(self.view.trust, allow_pickle)
        return self.read(lambda reader: action(StoredRoot(reader, state_of(self.entry), trust)))

    def load(self, path: Any = (), *, allow_pickle: bool = False) -> Any:
        return self.load_value(state_of(self.entry), path, allow_pickle=allow_pickle)

    def load_value(self, root: PageId, path: Any = (), *, allow_pickle: bool = False) -> Any:
        """Any value that it keeps alive, such as its meta or an archive."""
        trust = Trust(self.view.trust, allow_pickle)
        return self.read(lambda reader: StoredRoot(reader, root, trust).load(as_path(path)))

    def check_environment(self, environment: Environment | None) -> None:
        require_environment(self.context.environment, environment, f"step {self.step} of {self.view.name!r}")

    def as_under(self, environment: Environment | None) -> "StoredCheckpoint":
        """The one that a migration replaced, for a program that still declares the old environment. Else itself."""
        found: StoredCheckpoint | None = self
        while environment is not None and found is not None:
            with suppress(EnvironmentMismatchError):
                found.check_environment(environment)
                return found
            found = found.corrected
        return self

    def surroundings(self, allow_pickle: bool = False) -> Surroundings:
        """What it keeps of the process. That includes a copy of its state if the two share objects."""
        if not self.has_flag(SURROUNDED):
            return Surroundings()
        return Surroundings.of(self.load_value(self.manifest.surroundings, allow_pickle=allow_pickle))

    def first_class_values(self) -> dict[Place, Any]:
        """What the class attributes that it keeps were before the run changed them."""
        return dict(self.load_value(self.manifest.surroundings, "first_values")) if self.has_flag(SURROUNDED) else {}

    def load_with_surroundings(self, allow_pickle: bool) -> tuple[Any, Surroundings]:
        """Its state and its surroundings, sharing whatever they shared. It changes nothing in the process."""
        kept = self.surroundings(allow_pickle)
        return self.load(allow_pickle=allow_pickle) if kept.state is ABSENT else kept.state, kept
