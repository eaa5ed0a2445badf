"""How the steps of a job with `apply` go, which shows when its newest event is not the end of a step.

Such a job is resumed after its newest event, as if that ended a step. Some loops do not fit: one that makes several
commits a step and was killed between them, one that draws or counts after a step's last commit, and one that counts
from zero, and so takes that step again. They are resumed from the checkpoint instead, and repeat the steps after it.
"""

from collections.abc import Iterable
from typing import Self

from msgspec.structs import replace

from pagestore.support.records import Record


class Rhythm(Record):
    step: int | None = None  # the newest that has records
    commits: int = 0  # of that step
    fewest: int | None = None  # of any earlier step, apart from step 0, which may only hold what `init` recorded
    most: int = 0
    # True once the job was seen to take its newest step again, and False once it failed to repeat its records.
    repeats: bool | None = None
    # The generators and class attributes that were seen to change after a step's last commit of records.
    moves_late: list[str] = []  # noqa: RUF012

    def noting_late(self, names: Iterable[str]) -> Self:
        return replace(self, moves_late=sorted({*self.moves_late, *names}))

    def after_a_commit(self, step: int) -> Self:
        if step == self.step:
            return replace(self, commits=self.commits + 1)
        if self.step is None:
            return replace(self, step=step, commits=1)
        fewest = min(self.commits, self.fewest or self.commits) if self.step else self.fewest
        return replace(self, step=step, commits=1, fewest=fewest, most=max(self.most, self.commits))

    def after_a_cut(self) -> Self:
        """A run is cut at the end of a step."""
        return replace(self, step=None, commits=0)

    @property
    def must_repeat(self) -> bool:
        """Whether the job must be resumed from its checkpoint."""
        is_cut_short = self.step is not None and self.commits < (self.fewest or 0)
        return is_cut_short if self.repeats is None else self.repeats

    def is_complete(self, step: int) -> bool:
        """Whether that step is the newest, and has as many commits as all the steps before it had."""
        return step == self.step and self.commits == self.most and self.fewest in (None, self.most)
