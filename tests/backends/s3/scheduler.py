"""Runs hosts against one bucket, one request at a time, in an order and with faults that a seed decides.

The hosts run the real backend. After each request that changes the bucket, an observer with no cache restores every
head that the change could have hurt.
"""

import random
import threading
from concurrent.futures import Future
from types import SimpleNamespace

from botocore.exceptions import ClientError, ReadTimeoutError

from pagestore.backends.objects import heads, layout, requests
from pagestore.errors import BackendError, CommitUnknownError, ConflictError, DamageError
from pagestore.pages.backend import RetryError
from pagestore.support import backoff
from tests.backends.s3.fake import FakeBucket, refusal
from tests.backends.s3.pages import restore

FAULTS = ("kill", "lost reply", "late arrival", "repeat", "outage")


class Loss(AssertionError):
    """A committed head does not restore."""


class Killed(BaseException):
    pass


class _Inline:
    """Stands in for the request pool, so that a host makes its requests in one order."""

    def submit(self, request):
        future = Future()
        try:
            future.set_result(request())
        except Exception as error:
            future.set_exception(error)
        return future


class Host:
    """One process. A script is a function of a host."""

    def __init__(self, schedule, number):
        self.schedule = schedule
        self.random = random.Random(f"{schedule.seed}/{number}")
        self.backend = schedule.connect(random.Random(f"{schedule.seed}/{number}/cache"))
        self.backend._heads.check_writable()
        self.turn = threading.Semaphore(0)
        self.killed = self.had_outage = False

    def commit(self, head, fill):
        """One attempt at a commit. `fill(transaction)` puts pages, and returns the roots or None for a delete."""
        value = self.random.randbytes(8)
        transaction = self.backend.begin(head)
        try:
            roots = fill(transaction)
            committed = transaction.commit(None if roots is None else value, roots or ())
            self.schedule.acknowledged.add((head.name, committed.revision, committed.value))
            return committed
        except (ConflictError, RetryError) as error:
            self.schedule.refused.add(value)
            if isinstance(error, ConflictError):
                assert self.schedule.observer.head(head.name).revision != head.revision, "maintenance made a conflict"
            return None
        finally:
            transaction.close()


class Schedule:
    """On S3. For another kind of blob store, override these two values, and how hosts connect, send and are watched."""

    pause_rates = (0.06, 0.4)  # after a read, and after any other request
    refusals = (ClientError,)

    def __init__(self, seed, monkeypatch, fault_rate=0.0, faults=FAULTS):
        self.seed = seed
        self.bucket = self.new_bucket()
        self.acknowledged, self.refused, self.applied = set(), set(), set()
        self.trace = []
        self._random = random.Random(seed)
        self._fault_rate, self._faults = fault_rate, faults
        self._running, self._late, self._errors = [], [], []
        self._hosts = 0
        self._after_write = False
        self._done = threading.Semaphore(0)
        names = random.Random(f"{seed}/names")
        monkeypatch.setattr(layout, "nonce", lambda: names.randbytes(8))
        monkeypatch.setattr(requests, "_pool", _Inline)
        monkeypatch.setattr(backoff, "time", SimpleNamespace(sleep=lambda seconds: None, monotonic=lambda: 0))
        monkeypatch.setattr(backoff, "_jitter", random.Random(seed))
        monkeypatch.setattr(heads, "time", SimpleNamespace(monotonic=lambda: 0))
        self.observer = self.bucket.open()

    def new_bucket(self):
        return FakeBucket(page_size=8)

    def connect(self, chance):
        return self.bucket.open()

    def host(self):
        self._hosts += 1
        return Host(self, self._hosts)

    def run(self, *scripts):
        threads = []
        for script in scripts:
            host = self.host()
            host.backend.client.hook = lambda request, send, host=host: self._request(host, request, send)
            self._running.append(host)
            threads.append(threading.Thread(target=self._live, args=(host, script), daemon=True))
            threads[-1].start()
        self._pass_turn()
        assert self._done.acquire(timeout=60), f"seed {self.seed} hangs"
        for thread in threads:
            thread.join()
        if self._errors:
            raise self._errors[0]
        while self._late:
            self._deliver_late()
        if not self.acknowledged <= self.applied:
            raise Loss(f"seed {self.seed}: an acknowledged commit was never applied")
        values = [value for _, _, value in self.applied if value]
        assert len(values) == len(set(values)), f"seed {self.seed}: a commit was applied twice"
        assert self.refused.isdisjoint(values), f"seed {self.seed}: a refused commit was applied"

    def _live(self, host, script):
        host.turn.acquire()
        try:
            script(host)
        except Killed:
            pass
        except BaseException as error:
            if not (host.had_outage and isinstance(error, BackendError | CommitUnknownError)):
                error.add_note(f"seed {self.seed}")
                self._errors.append(error)
        self._running.remove(host)
        self._pass_turn()

    def _pass_turn(self):
        (self._random.choice(self._running).turn if self._running else self._done).release()

    def _request(self, host, request, send):
        if host.killed or self._errors:
            raise Killed
        # Most pauses are long, and come where the bucket has just changed or was just listed.
        self._maybe_pause(host, self.pause_rates[self._after_write])
        if self._late and self._random.random() < 0.05:
            self._deliver_late()
        self._after_write = request.verb != "GET"
        fault = self._random.choice(self._faults) if self._random.random() < self._fault_rate else None
        self.trace.append((request.verb, request.key, fault))
        if fault == "kill":
            host.killed = True
            raise Killed
        return self._send(host, request, send, fault)

    def _maybe_pause(self, host, rate):
        if self._random.random() < rate:
            self._pass_turn()
            host.turn.acquire()

    def _send(self, host, request, send, fault):
        if fault == "outage":
            host.had_outage = True
            raise refusal(403, "AccessDenied")
        if fault in ("late arrival", "repeat") and request.verb in ("PUT", "DELETE"):
            self._late.append((request, send))
        if fault in ("late arrival", "lost reply"):
            if fault == "lost reply":
                self._apply(request, send)
            raise ReadTimeoutError(endpoint_url="fake")
        return self._apply(request, send)

    def _deliver_late(self):
        try:
            self._apply(*self._late.pop(self._random.randrange(len(self._late))))
        except self.refusals:
            return

    def _apply(self, request, send):
        reply = send()
        self._look_after(request)
        return reply

    def _look_after(self, request):
        if request.verb == "DELETE":
            self._check_all()
        elif request.is_("PUT", "heads/"):
            self._check_swap(request.key, request.options["Body"])

    def _check_all(self):
        self._check([head.name for head in self.observer.heads()])

    def _check_swap(self, key, body):
        record = layout.unseal("", key, body, layout.HeadRecord)
        self.applied.add((record.name, record.revision, record.value))
        self._check([record.name])

    def _check(self, names):
        for name in names:
            try:
                restore(self.observer, name)
            except DamageError as error:
                raise Loss(f"seed {self.seed}: {name} does not restore: {error}") from None
