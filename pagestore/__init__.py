"""pagestore: a content-addressed, paged checkpoint store for simulations."""

from typing import TYPE_CHECKING, Any

from pagestore.checkpoint import Archive, Checkpoint, PendingSave, compare
from pagestore.commit import Commit
from pagestore.errors import (
    BackendError,
    CommitUnknownError,
    ConflictError,
    CorruptPageError,
    DamageError,
    EnvironmentMismatchError,
    FormatError,
    LimitError,
    MissingPageError,
    NotFoundError,
    PagestoreError,
    ReplayError,
    UnsupportedValueError,
    UsageError,
)
from pagestore.format1 import columns as _format_1_columns  # noqa: F401  It teaches the reader the old nodes.
from pagestore.history.archives import ArchiveParticipant, EnginePages, PageRoot
from pagestore.history.environment import Environment, Plugin
from pagestore.history.retention import Retention
from pagestore.inspect.difference import Difference
from pagestore.pages.backend import StatePageProvider
from pagestore.run import Run
from pagestore.store import Store, open
from pagestore.values.copies import state_hash
from pagestore.values.handlers import register

if TYPE_CHECKING:
    from pagestore.checking import CheckReport, check

__all__ = [
    "Archive",
    "ArchiveParticipant",
    "BackendError",
    "CheckReport",
    "Checkpoint",
    "Commit",
    "CommitUnknownError",
    "ConflictError",
    "CorruptPageError",
    "DamageError",
    "Difference",
    "EnginePages",
    "Environment",
    "EnvironmentMismatchError",
    "FormatError",
    "LimitError",
    "MissingPageError",
    "NotFoundError",
    "PageRoot",
    "PagestoreError",
    "PendingSave",
    "Plugin",
    "ReplayError",
    "Retention",
    "Run",
    "StatePageProvider",
    "Store",
    "UnsupportedValueError",
    "UsageError",
    "check",
    "compare",
    "open",
    "register",
    "state_hash",
]


def __getattr__(name: str) -> Any:
    """`check` is imported when it is first used, since it would slow every program's start."""
    if name not in ("check", "CheckReport"):
        raise AttributeError(f"module 'pagestore' has no attribute {name!r}")
    from pagestore import checking

    return getattr(checking, name)
