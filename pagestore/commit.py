"""One atomic change to a run: a checkpoint, events, decisions, archive roots and effects, in any mix."""

from collections.abc import Iterable, Mapping
from typing import Any

from pagestore.checkpoint import Checkpoint
from pagestore.history.archives import EnginePages
from pagestore.history.writing.open_commit import OpenCommit


class Commit:
    """The change that a `with run.commit() as commit:` block is making.

    Each call captures its values at once, so they may be changed afterwards. All of it lands when the block ends, or
    none of it does. After that, or after a call has failed while it was storing pages, every call is a `UsageError`.
    """

    def __init__(self, opened: OpenCommit) -> None:
        self._open = opened

    @property
    def step(self) -> int:
        """The step that it is committed at."""
        return self._open.step

    @property
    def time(self) -> float | None:
        """The simulated time that it was given."""
        return self._open.time

    @property
    def checkpoint(self) -> Checkpoint | None:
        """Its checkpoint, once the block has ended. None before that, or if it saved no state."""
        return Checkpoint(self._open.checkpoint) if self._open.checkpoint else None

    @property
    def pages(self) -> EnginePages:
        """Where an engine stores pages of its own format. They stay only if `retain` is given their `PageRoot`."""
        return self._open.pages

    def save(self, state: Any, *, meta: Any = None, allow_pickle: bool = False) -> None:
        """Make this commit a checkpoint. Its state counts as including all of this commit's events.

        Args:
            meta: Any value to keep beside the state.
            allow_pickle: Store lambdas, closures and local classes by value.

        Raises:
            UnsupportedValueError: A part of the state cannot be saved. The message has its path.
            UsageError: The step has a checkpoint already.
        """
        self._open.save(state, meta=meta, allow_pickle=allow_pickle)

    def update(
        self,
        changes: Mapping[Any, Any] | None = None,
        delete: Iterable[Any] = (),
        *,
        meta: Any = None,
        allow_pickle: bool = False,
    ) -> None:
        """Like `save`, of the newest state with changes. `Run.update` describes the arguments and the errors."""
        self._open.update(changes, delete, meta=meta, allow_pickle=allow_pickle)

    def mark_discontinuity(self) -> None:
        """Say that this commit's state does not follow from its events. Replay then always starts again from it."""
        self._open.mark_discontinuity()

    def append(self, event: Any) -> None:
        """Add an event to the journal. Raises `UnsupportedValueError` if it cannot be saved without pickling."""
        self._open.append(event)

    def extend(self, events: Iterable[Any]) -> None:
        """Add many events, faster than `append` does. A dict or a string is one event, and so a `UsageError` here."""
        self._open.extend(events)

    def decide(self, key: str | int, record: Any) -> None:
        """Add an immutable record to `run.decisions`. The same record under the same key again is harmless.

        Raises:
            UsageError: The key is of another type, or has another record. If that is from an earlier commit, the error
                comes when the block ends.
        """
        self._open.decide(key, record)

    def retain(self, name: str, value: Any) -> None:
        """Keep an archive, which later checkpoints inherit until the name is retained again or released.

        Args:
            value: Anything that can be saved, or the `PageRoot` of an engine's own pages.

        Raises:
            MissingPageError: A page that the `PageRoot` reaches is not in the store.
        """
        self._open.retain(name, value)

    def release(self, name: str) -> None:
        """Stop keeping an archive. Earlier checkpoints still have it. Raises `NotFoundError` if there is none."""
        self._open.release(name)

    def emit(self, effect: Any) -> str:
        """Put an effect in `run.outbox`, and return its delivery id, which is the same if the step is taken again."""
        return self._open.emit(effect)
