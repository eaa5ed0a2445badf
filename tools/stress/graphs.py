"""An object graph of ordinary classes, with cycles, shared objects and views. It knows nothing of pagestore."""

from typing import Any

import numpy as np

_FRIENDS = 9
_CITY_EVERY, _CITY_PEOPLE = 16, 560  # Over 512 instances of one class are stored in pages of their own.


class Person:
    def __init__(self, town: "Town", name: int) -> None:
        self.town, self.name, self.wealth = town, name, name / 7
        self.friends: list[Person] = []


class Town:
    """With 93 people it has under 1,024 references, and with 96 over that, which is stored in another way."""

    def __init__(self, size: int = 96, friends: int = _FRIENDS) -> None:
        self.people = [Person(self, name) for name in range(size)]
        for at, person in enumerate(self.people):
            person.friends += [self.people[(at * 7 + number**2 + 1) % size] for number in range(friends)]
        self.mayor = self.people[0]
        self.land = np.arange(64.0).reshape(8, 8).copy()
        self.survey()

    def survey(self) -> None:
        """Make the view of the land. Pickle turns it into a copy, so a town that was unpickled needs it again."""
        self.farms = self.land[1::2, 2:]

    def change(self, seed: int) -> None:
        """A death or a birth, a new mayor, and a write through the view."""
        people = self.people
        if seed % 3 == 0 and len(people) > 80:
            del people[seed % len(people)]  # Those who had this friend still do.
        else:
            people.append(Person(self, 1000 + seed))
            people[-1].friends += people[seed % 50 :][:_FRIENDS]
        self.mayor = people[seed * 5 % len(people)]
        self.mayor.wealth += 1
        self.farms[seed % 4] += 1


def town_at(tick: int) -> Town:
    """A town that follows from the tick alone."""
    town = Town(_CITY_PEOPLE, friends=1) if tick % _CITY_EVERY == _CITY_EVERY - 1 else Town(88 + tick % 24)
    town.change(tick % 48)
    return town


def describe(town: Town) -> list[Any]:
    """Plain data that tells every value, which objects are the same one, and where in the land the view lies."""
    everyone, numbers = [], {}

    def number(person: Person) -> int:
        if id(person) not in numbers:
            numbers[id(person)] = len(everyone)
            everyone.append(person)
        return numbers[id(person)]

    land, farms = town.land, town.farms
    facts = [type(town), [*map(number, town.people)], number(town.mayor), land.tobytes()]
    facts += [farms.ctypes.data - land.ctypes.data, farms.shape, farms.strides]
    # The list grows while it is read, by the dead whom the living remember.
    return facts + [(type(p), p.town is town, p.name, p.wealth, [*map(number, p.friends)]) for p in everyone]
