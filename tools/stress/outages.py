"""An S3 error at every request of a commit, a fork, a prune and a collection, on a bucket in memory."""

import itertools
import random
from collections import Counter
from collections.abc import Callable
from typing import Any, NamedTuple
from unittest import mock

from botocore.exceptions import ReadTimeoutError

from pagestore import BackendError, CommitUnknownError, Store
from tests.backends.s3.fake import FakeClient, Request, refusal
from tools.stress.sites import NewSite, Site, require_sound
from tools.stress.steps import check_steps, commit_step

Outcome = dict[str, list[int]]


class Fault(NamedTuple):
    error: Exception
    applied: bool  # whether the server carries out the first failing request all the same
    lasting: bool  # whether all later requests fail too
    passing: bool = False  # whether trying again is bound to get past it


_TIMEOUT = ReadTimeoutError(endpoint_url="fake")
_FAULTS = (
    Fault(refusal(503, "SlowDown"), applied=False, lasting=False, passing=True),
    Fault(_TIMEOUT, applied=True, lasting=False, passing=True),
    Fault(refusal(403, "AccessDenied"), applied=False, lasting=False),
    Fault(refusal(500, "InternalError"), applied=False, lasting=True),
    Fault(_TIMEOUT, applied=True, lasting=True),
)
_OPERATIONS: dict[str, Callable[[Store], object]] = {
    "commit": lambda store: commit_step(store.run("a")),
    "first commit": lambda store: commit_step(store.run("new")),
    "fork": lambda store: store.run("a").fork("fork"),
    "prune": lambda store: store.run("a").prune(keep_last=1, drop_journal=True),
    "gc": lambda store: store.gc(),
    "compact": lambda store: store.gc(compact=True),
}


def _outcome(store: Store) -> Outcome:
    return {name: [checkpoint.step for checkpoint in store.run(name).checkpoints()] for name in store.runs()}


def _prepared(site: Site) -> Site:
    with site.open() as store:
        run = store.run("a")
        for _ in range(7):
            commit_step(run)
        run.fork("gone", 2)
        run.prune(keep_last=2)
        run.fork("b")
        store.delete_run("gone")
    return site


def _breaking(at: int, fault: Fault) -> Callable[[Request, Any], Any]:
    numbers = itertools.count()

    def hook(request: Request, send: Any) -> Any:
        number = next(numbers)
        if number < at or (number > at and not fault.lasting):
            return send()
        if fault.applied and number == at and request.verb != "GET":
            send()
        raise fault.error

    return hook


def _attempt(site: Site, operation: Callable[[Store], object], at: int, fault: Fault, ends: list[Outcome]) -> str:
    client, (before, after) = FakeClient(site.bucket), ends
    with site.open(client=client) as store:
        client.hook = _breaking(at, fault)
        try:
            operation(store)
            told, possible = "done", [after]
        except CommitUnknownError:
            told, possible = "unknown", ends
        except BackendError:
            told, possible = "failed", [before]
        client.hook = None
        assert told == "done" or not fault.passing, f"one passing error made it end as {told!r}"
        with site.open() as other:
            found = _outcome(other)
            assert found in possible, f"the caller was told {told!r}, and the store has {found}"
            if found != after or before == after:
                operation(store)  # The handle that failed is still of use.
            other.gc()
            assert _outcome(other) == after
            for name in after:
                check_steps(other.run(name))
            require_sound(other)
            site.require_nothing_left(other)
    return told


def run_outages(new_site: NewSite, seed: int, count: int | None) -> Counter[str]:
    """`count` of the cases, chosen by the seed, or all of them."""
    prepared, cases, counts = _prepared(new_site()), [], Counter[str]()
    for name, operation in _OPERATIONS.items():
        site = prepared.copied()
        client = FakeClient(site.bucket)
        with site.open() as other, site.open(client=client) as store:
            before = _outcome(other)
            client.counts()
            operation(store)
            ends = [before, _outcome(other)]
            counts[f"requests of {name}"] = requests = client.counts().total()
        cases += [(name, at, fault, ends) for at in range(requests) for fault in _FAULTS]
    with (
        mock.patch("pagestore.support.backoff.sleep"),
    ):
        for name, at, fault, ends in random.Random(seed).sample(cases, min(count or len(cases), len(cases))):
            try:
                counts[_attempt(prepared.copied(), _OPERATIONS[name], at, fault, ends)] += 1
            except Exception as error:
                error.add_note(f"with {fault} at request {at} of {name}")
                raise
    return counts
