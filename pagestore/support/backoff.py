"""Waits between attempts, for longer each time."""

import random
import time

_jitter = random.SystemRandom()  # The simulation may depend on the shared generator's state.


class Backoff:
    """Pauses that double up to `longest_pause`, and the time that they have taken."""

    def __init__(self, first_pause: float = 0.05, longest_pause: float = 5) -> None:
        self.pauses = 0
        self._pause = first_pause
        self._longest_pause = longest_pause
        self._paused = 0.0
        self._began = time.monotonic()

    @property
    def seconds(self) -> float:
        """How long the attempts have gone on."""
        return max(self._paused, time.monotonic() - self._began)

    def pause(self) -> None:
        """Its length is partly random, so that rivals who failed together do not try again together."""
        seconds = self._pause * _jitter.uniform(0.5, 1)
        sleep(seconds)
        self.pauses += 1
        self._paused += seconds
        self._pause = min(2 * self._pause, self._longest_pause)


def sleep(seconds: float) -> None:
    """Every pause goes through here, so that a test's scheduler can take its place."""
    time.sleep(seconds)
