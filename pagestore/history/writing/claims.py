"""Remembers who went on from the position at which a run left a process-wide generator.

A run's claims have a head of their own, so that the runs which stake them never conflict with its writer.
"""

from collections.abc import Callable
from contextlib import suppress

from msgspec.structs import replace

from pagestore.errors import ConflictError
from pagestore.history.timeline import Stand
from pagestore.history.view import CLAIMS
from pagestore.pages.backend import Backend, DamagedHeadError, RetryError, swap
from pagestore.support.records import Record, pack, unpack


class Claim(Record):
    """That the run `heir` goes on from where another run, or it itself, left one generator."""

    uid: bytes  # of the run that left the generator
    positions: list[int]  # checksums of where the generator may stand when that run has been resumed
    heir: str
    heir_step: int  # the step that the heir was at
    start: tuple[bytes, int, float | tuple[int, float] | None]  # the generator's state when the heir took over
    has_drawn: bool  # Until then the claim only keeps other new runs away.
    has_set_up: bool = False  # whether the program drew numbers between the two runs, before it started the heir

    def is_on(self, stand: Stand) -> bool:
        return self.uid == stand.uid and not set(self.positions).isdisjoint(stand.positions)


def read_claims(backend: Backend, run: str) -> dict[str, Claim]:
    """By the generator's name. A damaged head has none, since it must not stop the run."""
    with suppress(DamagedHeadError):
        return _claims_in(backend.head(CLAIMS + run).value)
    return {}


def stake(backend: Backend, stand: Stand, generator: str, claim: Claim, may_replace: Callable[[Claim], bool]) -> Claim:
    """Returns the claim that then stands on that position, which may be an earlier one."""

    def with_claim(claims: dict[str, Claim]) -> dict[str, Claim]:
        old = claims.get(generator)
        return claims if old and old.is_on(stand) and not may_replace(old) else claims | {generator: claim}

    return _edit(backend, CLAIMS + stand.run, with_claim).get(generator, claim)


def forget_set_ups(backend: Backend) -> None:
    """From now on, no relaunch draws again what was drawn between the runs that the store has."""
    for head in backend.heads(CLAIMS, on_fault=lambda _: None):
        _edit(backend, head.name, lambda claims: {name: replace(c, has_set_up=False) for name, c in claims.items()})


def _edit(backend: Backend, head_name: str, edit: Callable[[dict[str, Claim]], dict[str, Claim]]) -> dict[str, Claim]:
    while True:
        try:
            head = backend.head(head_name)
        except DamagedHeadError:
            return {}
        claims = edit(known := _claims_in(head.value))
        with suppress(ConflictError, RetryError):
            if claims != known:
                swap(backend, head, pack(claims))
            return claims


def _claims_in(value: bytes | None) -> dict[str, Claim]:
    return {} if value is None else unpack(value, dict[str, Claim])
