"""Runs that were made in stores of their own, and are copied or unpacked into a busy one again and again."""

import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, field
from random import Random

from pagestore import NotFoundError, Store
from tools.stress.courses import Course
from tools.stress.ranks import require_ranked
from tools.stress.sites import Site
from tools.stress.steps import commit_step

_GUESTS = 4
_STEPS = 8


@dataclass(frozen=True)
class Guest:
    name: str
    home: Store = field(repr=False)
    packed: str = field(repr=False)

    def bring_in(self, store: Store, chance: Random) -> str:
        """Replace the guest that has this one's name, whose pages are then garbage that the next copy may meet."""
        with suppress(NotFoundError):
            store.delete_run(self.name)
        if chance.random() < 0.5:
            self.home.copy_to(store)
        else:
            store.unpack(self.packed)
        require_ranked(store, f"run/{self.name}")
        return self.name


@contextmanager
def two_parties(chance: Random) -> Iterator[list[list[Guest]]]:
    """The guests of two copiers. Each starts, with whole pages, where one of the other's ends with deep chains."""
    with ExitStack() as stack:
        folder, tick, guests = stack.enter_context(tempfile.TemporaryDirectory()), 0, []
        for number in range(_GUESTS):
            course = Course("alone", "queue", start=tick, stride=chance.randint(1, 3))
            guest = Guest(f"guest-{number % 2}", stack.enter_context(Site("memory://").open()), f"{folder}/{number}")
            run = guest.home.run(guest.name)
            for _ in range(_STEPS):
                tick = course.tick(commit_step(run, lambda step, course=course: (course, step)))
            guest.home.pack(guest.name, guest.packed)
            guests.append(guest)
        yield [guests[0::2], guests[1::2]]
