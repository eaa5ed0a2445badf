"""Makes a checkpoint from the newest one and some changes, reading only the pages that those touch."""

from collections.abc import Iterable, Mapping
from typing import Any

from pagestore.errors import NotFoundError, UsageError
from pagestore.history.journal import SAVE_THE_NEWEST_FIRST, require_no_events_after
from pagestore.history.manifest import Manifest
from pagestore.history.timeline import FORMAT_2, SURROUNDED, flags_of, state_of
from pagestore.history.view import View
from pagestore.history.writing.author import Author, Snapshot
from pagestore.pages.backend import Transaction
from pagestore.pages.page import PageId
from pagestore.pages.reader import PageReader
from pagestore.surroundings.attributes import ABSENT
from pagestore.surroundings.stored import STATE, Kept
from pagestore.trees.cache import Baseline, BaselineReader
from pagestore.values.edit import edited
from pagestore.values.paths import Path, as_path
from pagestore.values.read.root import StoredRoot
from pagestore.values.trust import Trust
from pagestore.values.write.capture import Capture


class Update:
    def __init__(
        self,
        view: View,
        author: Author,
        transaction: Transaction,
        changes: Mapping[Any, Any] | None,
        delete: Iterable[Any],
        allow_pickle: bool,
    ) -> None:
        if (newest := view.timeline.checkpoints.newest) is None:
            raise NotFoundError(f"run {view.name!r} has no checkpoint to update; save a whole state first")
        require_no_events_after(view, newest, cure=SAVE_THE_NEWEST_FIRST)
        if not isinstance(changes, Mapping | None) or isinstance(delete, str | bytes):
            raise UsageError("update takes a dict from path to value, and in delete= a list of paths")
        if isinstance(delete, tuple) and len(delete) > 1 and not any(isinstance(each, tuple | list) for each in delete):
            raise UsageError(
                f"delete={delete!r} could be one path or several keys; write [{delete!r}] or {list(delete)!r}"
            )
        self._view, self._author, self._transaction, self._newest = view, author, transaction, newest
        self._assignments = [(as_path(path), value) for path, value in (changes or {}).items()]
        self._deletions = [as_path(path) for path in delete]
        self._allow_pickle = allow_pickle

    def snapshot(self, baseline: Baseline, meta: Any, *, is_correction: bool) -> Snapshot:
        reader = BaselineReader(self._transaction.source, baseline)
        kept = self._surroundings(reader, is_correction)
        state = self._edited(reader, state_of(self._newest), self._assignments, self._deletions)
        return Snapshot(state, kept, self._author.capture_meta(meta))

    def _surroundings(self, reader: PageReader, is_correction: bool) -> Kept | None:
        """Those of the process if it is running the job, and otherwise those of the newest checkpoint."""
        keeper = self._author.keeper
        manifest = Manifest.read(reader, self._newest.id) if flags_of(self._newest) & SURROUNDED else None
        if keeper.is_following and not (is_correction or (manifest and manifest.is_joint)):
            return keeper.capture(ABSENT, Trust(self._author.store.trust), self._allow_pickle)
        if manifest is None:
            return None
        assignments: list[tuple[Path, Any]] = []
        deletions: list[Path] = []
        if self._view.timeline.is_inherited(self._newest):  # A fork must not make its parent's streams its own.
            assignments.append((("generators",), {}))
        if manifest.is_joint:  # They hold a copy of the state, which must change with it.
            assignments += [((STATE, *path), value) for path, value in self._assignments]
            deletions += [(STATE, *path) for path in self._deletions]
        if not (assignments or deletions):
            return Kept(manifest.surroundings, manifest.is_joint)
        return Kept(self._edited(reader, manifest.surroundings, assignments, deletions).draft, manifest.is_joint)

    def _edited(
        self, reader: PageReader, root: PageId, assignments: list[tuple[Path, Any]], deletions: list[Path]
    ) -> Capture:
        # Pages that are passed over unread could be among the damaged, or be cut as format 1 cut them.
        whole = bool(self._transaction.damaged) or not flags_of(self._newest) & FORMAT_2
        stored = StoredRoot(reader, root, Trust(self._author.store.trust, self._allow_pickle))
        return edited(stored, assignments, deletions, whole=whole, allow_pickle=self._allow_pickle)
