"""Finds what an argument names: a run, or a point, which is RUN, RUN@STEP or @TAG."""

import re
from typing import NamedTuple

from pagestore import Checkpoint, NotFoundError, Run, Store, UsageError
from pagestore.support.units import plural

_RUN_AND_STEP = re.compile(r"(?P<run>.+)@((?P<step>-?[0-9]{1,19})(?P<back>~*))?", re.DOTALL)


class Point(NamedTuple):
    """A run with or without a step, or a tag, in which case `run` is None."""

    name: str
    run: Run | None
    step: int | None
    tagged: Checkpoint | None = None
    corrections: int = 0  # how many to go back, within the step

    def checkpoint(self, time: float | None = None) -> Checkpoint:
        if self.run is None:
            if time is not None:
                raise UsageError("a tag names one checkpoint, so it takes no time")
            assert self.tagged is not None
            return self.tagged
        found = self.run.checkpoint(self.step, time=time)
        for done in range(self.corrections):
            if found.corrected is None:
                raise NotFoundError(f"step {found.step} of {self.name!r} has {plural(done, 'correction')}")
            found = found.corrected
        return found

    def require_run(self) -> Run:
        if self.run is None:
            raise UsageError(f"@{self.name} is a tag, and this needs a run")
        if self.corrections:
            raise UsageError("a state before a correction can only be read; export it, or undo the correction")
        return self.run


def find_point(store: Store, text: str) -> Point:
    """Reads RUN@STEP, @TAG or RUN, in that order, and takes the first that exists.

    So a run's name may hold "@" anywhere, and RUN@ always means that run with no step. Each "~" after a step
    goes back one correction.
    """
    misses = []
    if match := _RUN_AND_STEP.fullmatch(text):
        try:
            step = None if match["step"] is None else int(match["step"])
            return Point(
                match["run"], store.run(match["run"], create=False), step, corrections=len(match["back"] or "")
            )
        except NotFoundError as error:
            misses.append(error)
    if text.startswith("@") and len(text) > 1:
        try:
            checkpoint = store.tagged(text[1:])
            return Point(text[1:], None, checkpoint.step, checkpoint)
        except NotFoundError as error:
            misses.append(error)
    try:
        return Point(text, store.run(text, create=False), None)
    except NotFoundError as error:
        hint = "a point is RUN, RUN@STEP with a whole number, or @TAG, and " if "@" in text else ""
        raise NotFoundError(f"{[*misses, error][0]}; {hint}`pagestore ls` lists what it has") from None


def find_run(store: Store, name: str) -> Run:
    try:
        return store.run(name, create=False)
    except NotFoundError as error:
        hint = "a run's name goes here, with no step or tag, and " * ("@" in name)
        raise NotFoundError(f"{error}; {hint}`pagestore ls` lists what it has") from None
