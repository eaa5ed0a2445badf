"""Remembers which other run went on from the position at which a run left a process-wide generator.

That has a head of its own, so that the other run's writer never conflicts with this one's.
"""

from collections.abc import Callable
from contextlib import suppress

from pagestore.errors import ConflictError
from pagestore.history.view import CLAIMS
from pagestore.pages.backend import Backend, DamagedHeadError, Head, RetryError, swap
from pagestore.support.records import Record, pack, unpack


class Claim(Record):
    uid: bytes  # of the run that left the generator
    positions: list[int]  # checksums of where it may stand when that run has been resumed
    heir: str  # the run that goes on from there
    heir_step: int | None  # None for one that starts there
    start: tuple[bytes, int, float | tuple[int, float] | None]  # the generator's state at that time
    has_drawn: bool  # Until then it only keeps other new runs away.


def read_claims(backend: Backend, name: str) -> dict[str, Claim]:
    """By the generator's name."""
    return _claims_in(backend.head(CLAIMS + name))


def stake(backend: Backend, name: str, generator: str, claim: Claim, may_replace: Callable[[Claim], bool]) -> Claim:
    """Returns the claim that then stands on that position, which may be an earlier one."""
    while True:
        with suppress(ConflictError, RetryError):
            try:
                head = backend.head(CLAIMS + name)
            except DamagedHeadError:
                return claim
            claims = _claims_in(head)
            old = claims.get(generator)
            if old and old.uid == claim.uid and set(old.positions) & set(claim.positions) and not may_replace(old):
                return old
            swap(backend, head, pack(claims | {generator: claim}))
            return claim


def _claims_in(head: Head) -> dict[str, Claim]:
    return {} if head.value is None else unpack(head.value, dict[str, Claim])
