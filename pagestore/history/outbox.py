"""Effects that commit with their step, and are delivered at least once afterwards.

Acknowledgements have a head of their own, so that a dispatcher and the simulation never conflict.
"""

from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from functools import partial
from itertools import takewhile
from typing import Any, NamedTuple

from blake3 import blake3

from pagestore.errors import ConflictError, UsageError
from pagestore.history.log import Entry
from pagestore.history.segments import Segment
from pagestore.history.timeline import Timeline
from pagestore.history.view import OUTBOX, View
from pagestore.pages.backend import Backend, Head, RetryError, swap
from pagestore.support.awaitables import not_awaitable
from pagestore.support.records import Record, pack, unpack
from pagestore.values.copies import state_hash

KIND = "effect"


class Effect(NamedTuple):
    """An effect that is waiting to be delivered.

    Attributes:
        delivery_id: The same each time that it is sent, so that the receiver can drop repeats.
        step: The step that emitted it.
        effect: The value that was emitted.
        position: How many effects the run emitted before it.
    """

    delivery_id: str
    step: int
    effect: Any
    position: int


class Acknowledged(Record):
    """The positions of the effects that have been delivered."""

    uid: bytes  # of the run
    below: int = 0  # every effect before this position
    others: list[int] = []  # noqa: RUF012

    def before(self, position: int) -> "Acknowledged":
        return Acknowledged(self.uid, min(self.below, position), [at for at in self.others if at < position])

    def joined(self, other: "Acknowledged") -> "Acknowledged":
        below = max(self.below, other.below)
        return Acknowledged(self.uid, below, sorted(at for at in {*self.others, *other.others} if at >= below))


def delivery_id(uid: bytes, step: int, index: int, effect: Any) -> str:
    """The id of a run's `index`-th effect of a step. It covers the effect, so another one after a rewind differs."""
    return blake3(pack((uid, step, index, state_hash(effect)))).hexdigest(16)


def read_acknowledged(backend: Backend, name: str, timeline: Timeline) -> tuple[Head, Acknowledged]:
    head = backend.head(OUTBOX + name)
    stored = None if head.value is None else unpack(head.value, Acknowledged)
    return head, stored if stored and stored.uid == timeline.uid else Acknowledged(timeline.uid)


def shared_effects(one: View, other: View) -> int:
    """The position up to which two copies of a run have the same effects.

    After it they may have gone different ways, and an acknowledgement in one says nothing of the other.
    """
    ours, theirs = one.timeline.effects, other.timeline.effects
    for entry in takewhile(lambda entry: entry.start >= theirs.start, ours.log.backwards(one.reader)):
        # A segment's id covers all that came before it.
        found = theirs.log.last(other.reader, partial(_starts_by, entry.start))
        if found and found.id == entry.id:
            return entry.start + entry.size
    return 0


def _starts_by(position: int, entry: Entry) -> bool:
    return entry.start <= position


class Outbox:
    """A run's undelivered effects. It always reads the run's newest head, so a dispatcher needs no `refresh`."""

    def __init__(self, newest: Callable[[], View], require_writable: Callable[[], None]) -> None:
        self._newest = newest
        self._require_writable = require_writable

    def pending(self, limit: int | None = None) -> list[Effect]:
        """The effects that are not acknowledged, oldest first, and at most `limit` of them."""

        def read(view: View) -> list[Effect]:
            effects: list[Effect] = []
            for segment, indexes in _unacknowledged(view, read_acknowledged(view.backend, view.name, view.timeline)[1]):
                keys, entry, values = segment.about.keys, segment.entry, segment.values()
                effects += [Effect(str(keys[at]), entry.step, values[at], entry.start + at) for at in indexes]
                if limit is not None and len(effects) >= limit:
                    break
            return effects[:limit]

        return self._newest().read(read)

    def acknowledge(self, *delivery_ids: str) -> None:
        """Durably mark effects as delivered. An id that is not pending is ignored, so this can be repeated."""
        self._require_writable()
        if not all(isinstance(given, str) for given in delivery_ids):
            raise UsageError("acknowledge takes delivery ids, such as effect.delivery_id")
        while True:
            with suppress(ConflictError, RetryError):
                return self._newest().read(lambda view: _acknowledge(view, delivery_ids))

    def deliver(self, send: Callable[[Effect], object]) -> int:
        """Call `send` on each pending effect in order, acknowledge each after it returns, and count them."""
        self._require_writable()
        count = 0
        for effect in deliveries(self):
            not_awaitable(send(effect), "send", "await it for each of pending(), and then acknowledge that one")
            count += 1
        return count


def deliveries(outbox: Outbox) -> Iterator[Effect]:
    """The pending effects. Each is acknowledged when the next is asked for."""
    while effects := outbox.pending(256):
        for effect in effects:
            yield effect
            outbox.acknowledge(effect.delivery_id)


def _unacknowledged(view: View, done: Acknowledged) -> Iterator[tuple[Segment, list[int]]]:
    others = set(done.others)
    for entry in view.timeline.effects.log.entries(view.reader, lambda entry: entry.start <= done.below):
        positions = range(max(done.below, entry.start), entry.start + entry.size)
        if not all(map(others.__contains__, positions)):
            segment = Segment.read(view.reader, entry, KIND, view.trust)
            yield segment, [position - entry.start for position in positions if position not in others]


def _acknowledge(view: View, delivery_ids: Iterable[str]) -> None:
    head, done = read_acknowledged(view.backend, view.name, view.timeline)
    wanted, others = set(delivery_ids), set(done.others)
    below = None
    for segment, indexes in _unacknowledged(view, done):
        for index in indexes:
            if (key := segment.about.keys[index]) in wanted:
                wanted.remove(str(key))
                others.add(segment.entry.start + index)
            elif below is None:
                below = segment.entry.start + index
        if below is not None and not wanted:
            break
    if len(others) > len(done.others):
        if below is None:  # No further than the run's last effect, since an undo may bring back those after it.
            below = view.timeline.effects.kept_end
        swap(view.backend, head, pack(Acknowledged(done.uid, below, sorted(at for at in others if at >= below))))
