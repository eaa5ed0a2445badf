"""What one handle keeps of the process with each checkpoint, and puts back when its run is resumed."""

import itertools
import logging
import sys
from collections import Counter, OrderedDict, defaultdict
from collections.abc import Iterator, Mapping, Sized
from contextlib import contextmanager
from dataclasses import dataclass, field
from io import IOBase
from typing import Any, NamedTuple, Self

from pagestore.errors import FormatError, ReplayError, UnsupportedValueError
from pagestore.surroundings import generators
from pagestore.surroundings.classes import ABSENT, ClassWatch, Place, owner_named
from pagestore.surroundings.generators import State
from pagestore.trees.drafts import Draft
from pagestore.values.copies import private_copy
from pagestore.values.names import FULL_TRUST, Trust
from pagestore.values.nodes import SCALAR_TYPES
from pagestore.values.write.capture import capture

STATE = "state"  # the key of the state, in surroundings that share objects with it

_log = logging.getLogger("pagestore")
_restored: set[str] = set()  # the generators whose streams this process has taken from a checkpoint
# For each class attribute that some run has changed in this process: what it was before, and how that run left it.
_left_by_runs: dict[Place, tuple[Any, Any]] = {}


class Kept(NamedTuple):
    """Surroundings that are ready to be stored."""

    draft: Draft
    is_joint: bool = False


@dataclass(frozen=True)
class Surroundings:
    """As they are stored. If an attribute may share objects with the state, the two are stored as one value."""

    generators: dict[str, State] = field(default_factory=dict)
    attributes: dict[Place, Any] = field(default_factory=dict)
    first_values: dict[Place, Any] = field(default_factory=dict)  # of attributes, before the run changed them
    state: Any = ABSENT
    deleted: list[Place] = field(default_factory=list)  # attributes

    @classmethod
    def of(cls, stored: Any) -> Self:
        try:
            return cls(**stored)
        except TypeError:
            raise FormatError("a checkpoint's surroundings are not in a form that this release reads") from None

    def kept(self, trust: Trust = FULL_TRUST, allow_pickle: bool = False) -> Kept | None:
        """None if there is nothing to keep."""
        if not (self.generators or self.attributes or self.deleted):
            return None
        value = {name: part for name, part in vars(self).items() if part is not ABSENT}
        draft = capture([value], trust=trust, allow_pickle=allow_pickle, name="surroundings").draft
        return Kept(draft, self.state is not ABSENT)


class Keeper:
    """A generator or an attribute is kept from the time that it first changes."""

    def __init__(self, *, watching: bool, is_new_run: bool = False) -> None:
        self.is_following = False  # whether it knows what the run's newest checkpoint keeps
        self._untouched = generators.read_all() if watching else {}
        self._carried = Surroundings()  # what an earlier checkpoint kept, until it changes here
        self._watch = ClassWatch() if watching and is_new_run else None  # Its first save may come with no `resume`.
        self._unsaved: set[Place] = set()
        self.fault: str | None = None  # why the process no longer has the streams that this one's run was resumed with
        self._last: tuple[dict[str, State], Kept | None] = {}, None

    def start_watching(self) -> None:
        """What has changed in a class until now is the program's set-up, which it does again when it is run again."""
        self._watch, self._carried, self.is_following = ClassWatch(), Surroundings(), True

    def start_a_new_run(self) -> None:
        _left_by_runs.clear()  # They are this run's set-up.
        self.start_watching()

    def counters(self) -> dict[Place, Any]:
        return self._watch.counters() if self._watch else {}

    def set_counters(self, values: Mapping[Place, Any]) -> None:
        if self._watch:
            self._watch.set_counters(values)

    def carry(self, earlier: Surroundings) -> None:
        """For a handle that saves without having resumed."""
        self._carried, self.is_following = earlier, True

    def restore(self, kept: Surroundings) -> None:
        self.start_watching()
        assert self._watch is not None
        # What a sibling, or steps that were rewound, have changed since is taken back, unless the program has set it.
        for place, (first, left) in _left_by_runs.items():
            cls = owner_named(place[0])
            if place not in kept.attributes and cls is not None and _token(vars(cls).get(place[1], ABSENT)) == left:
                setattr(cls, place[1], private_copy(first))
                self._watch = ClassWatch()
        self._watch.set(dict.fromkeys(kept.deleted, ABSENT) | kept.attributes)
        self._carried = Surroundings(first_values=kept.first_values)
        self.set_generators(kept.generators)

    def catch_up(self, later: Surroundings) -> None:
        """After `restore`, and after events were applied to the state: as the last of them was appended."""
        assert self._watch is not None
        # One that holds objects would no longer share them with the state, and `apply` has brought it up to date.
        self._watch.set({place: value for place, value in later.attributes.items() if _is_plain(value)})
        self.set_generators(later.generators)

    def set_generators(self, states: Mapping[str, State]) -> None:
        generators.write_all(states)
        _restored.update(states)
        self._untouched.update(dict.fromkeys(states, (None, 0, None)))

    def part_from_parent(self, run_name: str, own: Mapping[str, State]) -> None:
        """Give a new fork the process's `own` streams, and not its parent's.

        A process that has resumed some run has that run's streams, as has every other that did so. Unless the program
        has just seeded it, such a stream is replaced by one that depends on the fork's name.
        """
        generators.write_all(own)
        for name, generator in generators.process_wide().items():
            if name in own:
                if name in _restored and not generators.is_just_seeded(generator):
                    generators.seed(generator, generators.derived_seed(run_name, generators.checksum(own[name])))
                self._untouched[name] = generators.read(generator)

    def kept_generators(self) -> dict[str, State]:
        """Those that a checkpoint would keep now."""
        return self._carried.generators | self._used_generators()

    def capture(self, state: Any, trust: Trust, allow_pickle: bool) -> Kept | None:
        """None if nothing has changed. With `ABSENT` for the state, attributes are stored on their own."""
        if self.fault:
            raise ReplayError(self.fault)
        self._watch = self._watch or ClassWatch()
        self._watch.look()
        if state is not ABSENT:
            self._watch.add_those_shared_with(state)
        streams, carried = self.kept_generators(), self._carried
        if not (self._watch.changed or carried.attributes or carried.deleted):
            if streams != self._last[0]:
                self._last = streams, Surroundings(streams).kept()
            return self._last[1]
        for place in self._watch.changed.keys() - carried.first_values.keys():
            self._watch.release(place)
            first = self._watch.first_value(place)
            carried.first_values[place] = first if _is_plain(first) else None

        def draft() -> Kept | None:
            assert self._watch is not None
            values = {place: value for place, value in self._watch.values().items() if place not in self._unsaved}
            joined = ABSENT if all(_stands_alone(values, place) for place in values) else state
            _left_by_runs.update(
                {
                    place: (first, _token(values[place]))
                    for place in values
                    if (first := carried.first_values[place]) is not None
                }
            )
            firsts = {place: value for place, value in carried.first_values.items() if value is not None}
            deleted = [place for place in {*carried.deleted, *self._watch.deleted()} if place not in values]
            attributes = {place: v for place, v in (carried.attributes | values).items() if place not in deleted}
            return Surroundings(streams, attributes, firsts, joined, sorted(deleted)).kept(trust, allow_pickle)

        try:
            return draft()
        except UnsupportedValueError:
            self._leave_out_unsavable(trust, allow_pickle)
        return draft()

    def _used_generators(self) -> dict[str, State]:
        used = {}
        for name, generator in generators.process_wide().items():
            state = generators.read(generator)
            if name not in self._untouched and generators.is_as_imported(generator):
                self._untouched[name] = state
            if state != self._untouched.get(name):
                used[name] = state
        return used

    def _leave_out_unsavable(self, trust: Trust, allow_pickle: bool) -> None:
        """Such as a connection or an open file, which a program that is run again opens again. Data raises."""
        assert self._watch is not None
        for place, value in self._watch.values().items():
            try:
                capture([value], trust=trust, allow_pickle=allow_pickle, name=".".join(place))
            except UnsupportedValueError as error:
                if isinstance(value, Sized | Iterator) and not isinstance(value, IOBase):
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
    streams, restored, watch = generators.read_all(), set(_restored), ClassWatch()
    try:
        yield
    finally:
        generators.write_all(streams)
        _restored.intersection_update(restored)
        watch.put_back()


def _token(value: Any) -> Any:
    """It stays equal for as long as nobody sets the attribute, or adds to it."""
    if type(value) in SCALAR_TYPES or type(value) is itertools.count:
        return repr(value)
    return id(value), len(value) if isinstance(value, Sized) else None


def _is_plain(value: Any) -> bool:
    """Whether it holds nothing that has an identity of its own."""
    if type(value) in (dict, Counter, OrderedDict) or (
        type(value) is defaultdict and value.default_factory in (int, float, list, set)
    ):
        return SCALAR_TYPES.issuperset(map(type, itertools.chain(value, value.values())))
    if type(value) in (list, tuple, set, frozenset):
        return SCALAR_TYPES.issuperset(map(type, value))
    return type(value) in SCALAR_TYPES or type(value) is itertools.count or generators.is_generator(value)


def _stands_alone(values: Mapping[Place, Any], place: Place) -> bool:
    """Whether the state cannot hold it or a part of it: only its class, `values` and this call refer to it."""
    if not _is_plain(values[place]):
        return False
    return type(values[place]) in (*SCALAR_TYPES, tuple, frozenset) or sys.getrefcount(values[place]) <= 3
