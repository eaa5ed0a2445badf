"""What is known of a run's tails: the events, decisions and effects that follow a checkpoint within its step.

A loop that counts from zero makes them as the work of the next state, and so makes them again when it is resumed. A
loop that saves and then logs does not. Either is allowed, but the process must be set differently for the two.
"""

from typing import Self

from msgspec.structs import replace

from pagestore.pages.page import PageId
from pagestore.support.records import Record


class Tails(Record):
    size: int | None = None  # of the newest checkpoint's; None if that is not known
    shortest: int | None = None  # of the earlier ones; 0 if step 0 has one, as in a loop that counts from zero
    effects_before: int = 0  # how many effects of the newest checkpoint's step are not in its tail
    are_repeated: bool | None = None  # what a resumed job was seen to do, if that was not what was expected
    # For the last two checkpoints by step, the surroundings after the tail, if it has changed them.
    surroundings: dict[int, PageId] = {}  # noqa: RUF012

    def after_a_checkpoint(self, previous_step: int | None, effects: int) -> Self:
        shortest = self.shortest
        if previous_step == 0:
            shortest = 0 if self.size else shortest
        elif previous_step is not None and self.size is not None:
            shortest = self.size if shortest is None else min(shortest, self.size)
        kept = {step: page for step, page in self.surroundings.items() if step == previous_step}
        return replace(self, size=0, shortest=shortest, effects_before=effects, surroundings=kept)

    def longer(self, step: int, records: int, surroundings: PageId) -> Self:
        pages = self.surroundings | {step: surroundings} if surroundings else self.surroundings
        return replace(self, size=None if self.size is None else self.size + records, surroundings=pages)

    def before(self, step: int) -> Self:
        """For a run that is cut, and keeps only the tails before this step."""
        kept = {at: page for at, page in self.surroundings.items() if at < step}
        return replace(self, size=None, effects_before=0, surroundings=kept)

    @property
    def is_newest_cut_short(self) -> bool:
        return self.size is not None and self.size < (self.shortest or 0)

    def is_expected_again(self, step: int) -> bool:
        """Whether a job that is resumed at this checkpoint will make its tail again."""
        return (step == 0 or self.shortest == 0) if self.are_repeated is None else self.are_repeated
