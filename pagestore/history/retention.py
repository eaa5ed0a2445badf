"""Which checkpoints a retention policy keeps."""

from collections.abc import Callable, Iterator, Sequence
from datetime import timedelta
from itertools import accumulate, takewhile
from typing import Any, Self

import msgspec
import numpy as np

from pagestore.errors import UsageError
from pagestore.history.log import Entry

_LEAST = {"keep_last": 1, "keep_every": 1, "keep_within": 0, "thin": 1, "max_bytes": 0, "max_events": 0}


class Retention(msgspec.Struct, frozen=True, kw_only=True, forbid_unknown_fields=True, omit_defaults=True):
    """A checkpoint stays if any `keep` rule or `thin` wants it, and every `max` limit allows it."""

    keep_last: int | None = None
    keep_every: int | None = None  # steps that are multiples of this
    keep_within: float | None = None  # seconds of wall-clock time
    thin: int | None = None  # about this many for each doubling of the distance from the newest step
    max_bytes: int | None = None  # stored bytes of the newest checkpoints together
    max_events: int | None = None  # journal events since a checkpoint
    drop_journal: bool = False  # also drop the events before the oldest checkpoint that these rules keep

    @classmethod
    def of(cls, rules: dict[str, Any]) -> Self:
        if unknown := rules.keys() - set(cls.__struct_fields__):
            raise UsageError(f"{min(unknown)} is not a retention rule; use {', '.join(cls.__struct_fields__)}")
        plain = {name: _plain(value) for name, value in rules.items()}
        if isinstance(age := rules.get("keep_within"), timedelta | np.timedelta64):
            plain["keep_within"] = float(np.timedelta64(age) / np.timedelta64(1, "s"))
        return cls(**plain)

    def __post_init__(self) -> None:
        if type(self.drop_journal) is not bool:
            raise UsageError(f"drop_journal must be True or False, not {self.drop_journal!r}")
        given = {name: value for name in _LEAST if (value := getattr(self, name)) is not None}
        if not given:
            raise UsageError(f"say what to keep, with at least one of {', '.join(_LEAST)}")
        for name, value in given.items():
            kinds = (int, float) if name == "keep_within" else (int,)
            if type(value) not in kinds or not _LEAST[name] <= value < 2**63:
                kind = "a number" if float in kinds else "a whole number"
                raise UsageError(f"{name} must be {kind} of at least {_LEAST[name]}, not {value!r}")

    def __str__(self) -> str:
        return ", ".join(f"{rule}={value}" for rule, value in msgspec.to_builtins(self).items())

    def steps_to_keep(
        self, checkpoints: Sequence[Entry], events: int, now: float, added_bytes: Callable[[Entry], int]
    ) -> set[int]:
        """`added_bytes` is asked about checkpoints newest first, and tells what each adds to those before."""
        wanted = self._wanted(checkpoints, now)
        kept = [entry for entry in reversed(checkpoints) if entry.step in wanted]
        if self.max_events is not None:
            oldest_start = events - self.max_events
            kept = [entry for entry in kept if entry.start >= oldest_start]
        if self.max_bytes is not None:
            limit = self.max_bytes
            kept = kept[: len(list(takewhile(lambda total: total <= limit, accumulate(map(added_bytes, kept)))))]
        return {entry.step for entry in (*kept, *checkpoints[-1:])}

    def _wanted(self, checkpoints: Sequence[Entry], now: float) -> set[int]:
        steps = [entry.step for entry in checkpoints]
        if (self.keep_last, self.keep_every, self.keep_within, self.thin) == (None,) * 4:
            return set(steps)
        wanted = set(steps[-(self.keep_last or 1) :])
        if self.keep_every:
            wanted.update(step for step in steps if step % self.keep_every == 0)
        if self.keep_within is not None:
            wanted.update(entry.step for entry in checkpoints if now - entry.created <= self.keep_within)
        if self.thin:
            wanted.update(_thinned(steps, self.thin))
        return wanted


def _plain(value: Any) -> Any:
    return value.item() if isinstance(value, np.generic) and value.dtype.kind in "biuf" else value


def _thinned(steps: Sequence[int], density: int) -> Iterator[int]:
    """The oldest step in each bucket. Buckets double with age and nest, so thinning again keeps what this would."""
    for previous, step in zip([None, *steps], steps, strict=False):
        bits = max(((steps[-1] - step) // density).bit_length() - 1, 0)
        if previous is None or previous >> bits != step >> bits:
            yield step
