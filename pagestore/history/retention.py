"""Which checkpoints a retention policy keeps."""

from collections.abc import Callable, Iterator, Sequence
from datetime import timedelta
from itertools import accumulate, takewhile
from typing import Any

import msgspec
import numpy as np

from pagestore.errors import UsageError
from pagestore.history.log import Entry

_LEAST = {"keep_last": 1, "keep_every": 1, "keep_within": 0, "thin": 1, "max_bytes": 0, "max_events": 0}


class Retention(msgspec.Struct, frozen=True, kw_only=True, forbid_unknown_fields=True, omit_defaults=True):
    """Which checkpoints a run keeps. `run.prune` and `run.set_retention` take these fields as keywords.

    A checkpoint stays if any `keep` rule or `thin` wants it, and every `max` limit allows it. The newest always stays.
    It is a `UsageError` to give no rule, or one that is out of range.

    Attributes:
        keep_last: So many of the newest.
        keep_every: The steps that are multiples of this.
        keep_within: Those saved within so many seconds, by the wall clock. The keyword also takes a `timedelta`.
        thin: About this many for each doubling of the distance from the newest step.
        max_bytes: The most stored bytes that the kept checkpoints may take together, counted from the newest.
        max_events: The most journal events that may have come since a checkpoint.
        drop_journal: Also drop the events before the oldest checkpoint that these rules keep.
    """

    keep_last: int | None = None
    keep_every: int | None = None
    keep_within: float | None = None
    thin: int | None = None
    max_bytes: int | None = None
    max_events: int | None = None
    drop_journal: bool = False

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


def retention_of(rules: dict[str, Any]) -> Retention:
    """From the keywords that a user gave."""
    if unknown := rules.keys() - set(Retention.__struct_fields__):
        raise UsageError(f"{min(unknown)} is not a retention rule; use {', '.join(Retention.__struct_fields__)}")
    plain = {name: _plain(value) for name, value in rules.items()}
    if isinstance(age := rules.get("keep_within"), timedelta | np.timedelta64):
        plain["keep_within"] = float(np.timedelta64(age) / np.timedelta64(1, "s"))
    return Retention(**plain)


def steps_to_keep(
    policy: Retention, checkpoints: Sequence[Entry], events: int, now: float, added_bytes: Callable[[Entry], int]
) -> set[int]:
    """`added_bytes` is asked about checkpoints newest first, and tells what each adds to those asked about before."""
    wanted = _wanted(policy, checkpoints, now)
    kept = [entry for entry in reversed(checkpoints) if entry.step in wanted]
    if policy.max_events is not None:
        kept = [entry for entry in kept if entry.start >= events - policy.max_events]
    if (limit := policy.max_bytes) is not None:
        kept = kept[: len(list(takewhile(lambda total: total <= limit, accumulate(map(added_bytes, kept)))))]
    return {entry.step for entry in (*kept, *checkpoints[-1:])}


def _wanted(policy: Retention, checkpoints: Sequence[Entry], now: float) -> set[int]:
    steps = [entry.step for entry in checkpoints]
    if (policy.keep_last, policy.keep_every, policy.keep_within, policy.thin) == (None,) * 4:
        return set(steps)
    wanted = set(steps[-(policy.keep_last or 1) :])
    if policy.keep_every:
        wanted.update(step for step in steps if step % policy.keep_every == 0)
    if policy.keep_within is not None:
        wanted.update(entry.step for entry in checkpoints if now - entry.created <= policy.keep_within)
    if policy.thin:
        wanted.update(_thinned(steps, policy.thin))
    return wanted


def _plain(value: Any) -> Any:
    return value.item() if isinstance(value, np.generic) and value.dtype.kind in "biuf" else value


def _thinned(steps: Sequence[int], density: int) -> Iterator[int]:
    """The oldest step in each bucket. Buckets double with age and nest, so thinning again keeps what this would."""
    for previous, step in zip([None, *steps], steps, strict=False):
        bits = max(((steps[-1] - step) // density).bit_length() - 1, 0)
        if previous is None or previous >> bits != step >> bits:
            yield step
