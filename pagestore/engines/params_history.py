"""The parameters that each step of a recorded run had."""

from dataclasses import dataclass
from typing import Any, Self

from pagestore.engines.notes import digest
from pagestore.engines.recorded import archived
from pagestore.history.writing.open_commit import OpenCommit
from pagestore.run import Run

_PARAMS_ARCHIVE = "pagestore.params"


@dataclass(frozen=True)
class ParamsHistory:
    """Parameters by the first step that had them. A fork replays the steps that it inherits with its parent's."""

    changes: dict[int, Any]

    @classmethod
    def of(cls, run: Run) -> Self:
        return cls(archived(run, _PARAMS_ARCHIVE) or {})

    def at(self, step: int) -> Any:
        return next((params for first, params in reversed(self.changes.items()) if first <= step), None)

    def continued(self, step: int, params: Any) -> Self:
        """This history, with `params` in force from `step` on."""
        return self if digest(self.at(step)) == digest(params) else type(self)(self.changes | {step: params})

    def keep(self, commit: OpenCommit) -> None:
        """Store the changes up to the commit's step in the run's archive."""
        commit.retain(_PARAMS_ARCHIVE, {first: value for first, value in self.changes.items() if first <= commit.step})
