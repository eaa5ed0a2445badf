"""What one handle keeps of the process with each checkpoint, and puts back when its run is resumed."""

import itertools
import logging
import sys
from collections import Counter, OrderedDict, defaultdict
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from typing import Any, NamedTuple

from pagestore.errors import ReplayError, UnsupportedValueError
from pagestore.surroundings import generators, lockstep
from pagestore.surroundings.attributes import ABSENT, Place, glance, holds_data, is_code, is_counter, is_plumbing
from pagestore.surroundings.classes import ClassWatch, Original, assign, awaited, owner_named, set_awaited
from pagestore.surroundings.stored import Kept, Surroundings, savable
from pagestore.surroundings.streams import KeptStreams, States, restored
from pagestore.values.nodes import SCALAR_TYPES
from pagestore.values.trust import Trust
from pagestore.values.write.capture import capture

_log = logging.getLogger("pagestore")


class _Left(NamedTuple):
    """A class attribute that some run has changed in this process."""

    original: Original | None  # None once a later run has begun with the change, which is then never taken back
    glance: Any  # at how it was left
    run: str


_left_by_runs: dict[Place, _Left] = {}


class Keeper:
    """Watches the process for one run. A generator or an attribute is kept from the time that it first changes."""

    def __init__(self, *, watching: bool, is_new_run: bool = False, name: str = "") -> None:
        self.name = name  # of the run
        self.set_up: dict[Place, str] = {}  # what earlier runs had changed when it began, and the name of each
        self.beside: dict[bytes, bool] = {}  # see `Timeline`
        self.is_following = False  # whether it knows what the run's newest checkpoint keeps
        self.fault: str | None = None  # why the process is no longer as this one's run was resumed
        self.streams = KeptStreams(watching=watching)
        self._carried = Surroundings()  # what an earlier checkpoint kept, until it changes here
        self._watch = ClassWatch() if watching and is_new_run else None  # Its first save may come with no `resume`.
        self._unsaved: set[Place] = set()
        self._checkpointed: States = {}
        self.checkpointed_values: dict[Place, Any] = {}  # a glance at each changed attribute, as of the checkpoint
        self.moved_after_records: set[str] = set()  # between the last commit of records and the last checkpoint
        self._at_records: dict[str, Any] | None = None  # marks of the process at that commit
        self._last: tuple[States, int, Kept | None] = {}, 0, None

    @property
    def watch(self) -> ClassWatch:
        self._watch = self._watch or ClassWatch()
        return self._watch

    def start_a_new_run(self) -> None:
        """What earlier runs have changed is this one's set-up."""
        self.set_up = {place: left.run for place, left in _left_by_runs.items()}
        _left_by_runs.update({place: left._replace(original=None) for place, left in _left_by_runs.items()})
        self._start()

    def carry(self, earlier: Surroundings) -> None:
        """For a handle that saves without having resumed: go on keeping what the run's last checkpoint kept."""
        self._carried, self.is_following = earlier, True

    def restore(self, kept: Surroundings, set_up: Iterable[tuple[Place, str]]) -> None:
        """Set the process as a checkpoint kept it. `set_up` is what the run's timeline has under that name."""
        lockstep.ranks_when_saved = kept.ranks
        values = dict.fromkeys(kept.deleted, ABSENT) | kept.attributes
        self.set_up = dict(set_up)
        # What other runs of this process have changed is taken back, unless this run began with that change or the
        # program has set the attribute since.
        for place, left in list(_left_by_runs.items()):
            if self.set_up.get(place) == left.run and place not in values:
                _left_by_runs[place] = left._replace(original=None)
            elif left.original:
                owner = owner_named(place[0])
                if owner is not None and (place in values or glance(vars(owner).get(place[1], ABSENT)) == left.glance):
                    assign(owner, place[1], left.original.value())
                del _left_by_runs[place]
        awaited.clear()
        self._start()
        self.watch.set(values)
        self._carried = Surroundings(
            attributes={place: value for place, value in awaited.items() if value is not ABSENT},
            first_values=dict(kept.first_values),
            deleted=[place for place in kept.deleted if place in awaited],
        )
        self.streams.set(kept.generators)
        self._checkpointed, self.checkpointed_values = kept.generators, self._glances_at_changes()
        self.note_how_it_leaves_classes()

    def require_no_fault(self) -> None:
        if self.fault:
            raise ReplayError(self.fault)

    def take_back_draws(self) -> None:
        """Call it before the run is resumed again in this process, perhaps at a step before it used a generator."""
        self.streams.take_back(self._checkpointed)

    def catch_up(self, later: Surroundings) -> None:
        """After `restore`: set the process as it stood at some later moment."""
        self.watch.set(later.attributes)
        self.streams.set(later.generators)
        self.note_how_it_leaves_classes()

    def kept_generators(self) -> States:
        """Those that a checkpoint would keep now."""
        return self._carried.generators | self.streams.used()

    def moved_since_the_checkpoint(self) -> States:
        return {name: state for name, state in self.streams.used().items() if state != self._checkpointed.get(name)}

    def names_of_what_moved(self) -> set[str]:
        """The generators and the class attributes that are no longer as at the last checkpoint."""
        changed = (
            place for place, now in self._glances_at_changes().items() if now != self.checkpointed_values.get(place)
        )
        return {*self.moved_since_the_checkpoint(), *map(".".join, changed)}

    def glances(self) -> dict[Place, Any]:
        """Cheap marks of the class attributes, to be compared before and after a call. See `attributes.glance`."""
        return self._watch.glances() if self._watch else {}

    def note_how_it_leaves_classes(self) -> None:
        """Record this run's changes, so that they can be taken back when the process resumes another run."""
        watch = self.watch
        watch.look()
        for place in watch.changed:
            if watch.originals[place].held.value is watch.value(place):
                watch.originals[place] = watch.originals[place].detached()
            original = _left_by_runs[place].original if place in _left_by_runs else None
            _left_by_runs[place] = _Left(original or watch.originals[place], glance(watch.value(place)), self.name)

    def capture(self, state: Any, trust: Trust, allow_pickle: bool) -> Kept | None:
        """For a checkpoint. None if nothing has changed. With `ABSENT` for the state, attributes are stored apart."""
        self._look(state)
        streams = self._checkpointed = self.kept_generators()
        self.checkpointed_values = self._glances_at_changes()
        earlier, self._at_records = self._at_records, None
        marks = {} if earlier is None else self._marks(streams)
        self.moved_after_records = {name for name, mark in marks.items() if mark != (earlier or {}).get(name)}
        self.streams.note_kept(streams)
        if not (self.watch.changed or self._carried.attributes or self._carried.deleted):
            return self._streams_alone(streams)
        try:
            return self._surroundings(streams, state).kept(trust, allow_pickle)
        except UnsupportedValueError:
            self._leave_out_unsavable(trust, allow_pickle)
        return self._surroundings(streams, state).kept(trust, allow_pickle)

    def capture_after_an_event(self) -> Kept | None:
        """For `catch_up`. An attribute that holds objects is left to `apply`, so that the state shares them."""
        self._look(ABSENT)
        values = {place: value for place, value in self.watch.values().items() if is_plain(value)}
        streams = self.kept_generators()
        self._at_records = self._marks(streams)
        return Surroundings(streams, values).kept() if values else self._streams_alone(streams)

    def _start(self) -> None:
        """What has changed in a class until now is the program's set-up, which it does again when it is run again."""
        self._watch, self._carried, self.is_following, self.fault = ClassWatch(), Surroundings(), True, None
        self.streams.start()

    def _look(self, state: Any) -> None:
        self.require_no_fault()
        if state is not ABSENT:
            self.watch.add_those_shared_with(state)
        self.note_how_it_leaves_classes()
        if late := [class_name for class_name, _ in awaited if owner_named(class_name) is not None]:
            raise ReplayError(
                f"the run had changed attributes of {late[0]}, which was not yet defined when the run was resumed, so "
                "they were not put back. Define the class before resuming"
            )

    def _glances_at_changes(self) -> dict[Place, Any]:
        return {place: glance(self.watch.value(place)) for place in self.watch.changed}

    def _marks(self, streams: States) -> dict[str, Any]:
        return streams | {".".join(place): mark for place, mark in self._glances_at_changes().items()}

    def _streams_alone(self, streams: States) -> Kept | None:
        if (streams, lockstep.ranks) != self._last[:2]:
            self._last = streams, lockstep.ranks, Surroundings(streams, ranks=lockstep.ranks).kept()
        return self._last[2]

    def _surroundings(self, streams: States, state: Any) -> Surroundings:
        watch, carried = self.watch, self._carried
        for place in watch.changed:
            carried.attributes.pop(place, None)
            if place not in carried.first_values:
                first = ABSENT
                with suppress(Exception):  # A library's object may pickle, and yet not unpickle.
                    first = watch.originals[place].value()
                carried.first_values[place] = first if is_plain(first) else ABSENT
        values = carried.attributes | {place: v for place, v in watch.values().items() if place not in self._unsaved}
        joined = ABSENT if all(_stands_alone(values, place) for place in values) else state
        firsts = {place: value for place, value in sorted(carried.first_values.items()) if value is not ABSENT}
        deleted = sorted({*carried.deleted, *watch.deleted()} - values.keys())
        return Surroundings(streams, values, firsts, joined, deleted, ranks=lockstep.ranks)

    def _leave_out_unsavable(self, trust: Trust, allow_pickle: bool) -> None:
        """Leave out connections and open files, which a relaunched program opens again. Anything else raises."""
        for place, value in self.watch.values().items():
            try:
                capture([savable(value)], trust=trust, allow_pickle=allow_pickle, name=".".join(place))
            except UnsupportedValueError as error:
                if not _is_opened_again(value):
                    raise UnsupportedValueError(
                        f"the run has changed a class attribute, so it is saved too, but {error}. If a resumed run "
                        f"does not need it, call pagestore.register(cls, omit=[{place[1]!r}]) first"
                    ) from None
                if place not in self._unsaved:
                    self._unsaved.add(place)
                    _log.warning("a class attribute has changed, and will not be restored on resuming: %s", error)


@contextmanager
def left_as_they_are() -> Iterator[None]:
    """Whatever the block does to the generators and to class attributes is undone when it ends."""
    streams, watch = generators.read_all(), ClassWatch()
    records: list[tuple[Any, Any]] = [(each, each.copy()) for each in (restored, _left_by_runs, awaited)]
    try:
        yield
    finally:
        generators.write_all(streams)
        watch.put_back()
        for record, as_it_was in records:
            record.clear()
            record.update(as_it_was)
        set_awaited()


def is_plain(value: Any) -> bool:
    """Whether it holds nothing that has an identity of its own."""
    if type(value) in (dict, Counter, OrderedDict) or (
        type(value) is defaultdict and value.default_factory in (int, float, list, set)
    ):
        return SCALAR_TYPES.issuperset(map(type, itertools.chain(value, value.values())))
    if type(value) in (list, tuple, set, frozenset):
        return SCALAR_TYPES.issuperset(map(type, value))
    return is_counter(value) or generators.is_generator(value)


def _is_opened_again(value: Any) -> bool:
    """Whether it is a library's handle on something outside, which no option could save."""
    if is_plumbing(value):
        return True
    if holds_data(value) or is_code(value):
        return False
    try:
        capture([value], allow_pickle=True)
    except UnsupportedValueError:
        return True
    return False


def _stands_alone(values: Mapping[Place, Any], place: Place) -> bool:
    """Whether the state cannot hold it or a part of it: only its class, `values` and this call refer to it."""
    if is_code(values[place]) and not getattr(savable(values[place]), "__closure__", None):
        return True
    if not is_plain(values[place]):
        return False
    return type(values[place]) in (*SCALAR_TYPES, tuple, frozenset) or sys.getrefcount(values[place]) <= 3
