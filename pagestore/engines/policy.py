"""When a loop should save, and when it should stop: by steps, by seconds and by signals."""

import os
import threading
from numbers import Integral, Real
from signal import SIG_IGN, SIGINT, SIGTERM, SIGUSR1, Signals, getsignal, raise_signal, signal
from time import monotonic
from typing import Any, Self

from pagestore.errors import UsageError


class CheckpointPolicy:
    """Inside `with`, SIGUSR1 asks for a checkpoint, and SIGTERM or Ctrl-C for a checkpoint and a stop.

        with CheckpointPolicy(every_seconds=600) as policy:
            while step < last and not policy.stopping:
                state, step = advance(state), step + 1
                if policy.due(step) or step == last:
                    run.save(state, step)
                    policy.saved(step)

    A second Ctrl-C interrupts at once. Only the main thread can catch signals; in another, steps and seconds count.
    """

    def __init__(self, every_steps: int | None = None, every_seconds: float | None = None) -> None:
        for name, value, kind in ("every_steps", every_steps, Integral), ("every_seconds", every_seconds, Real):
            if value is not None and (isinstance(value, bool) or not isinstance(value, kind) or not value > 0):
                number = "integer" if kind is Integral else "number"
                raise UsageError(f"{name} is a positive {number} or None, not {value!r}")
        self.every_steps = every_steps
        self.every_seconds = every_seconds
        self._previous_handlers: dict[Signals, Any] | None = None
        self._start()

    def _start(self) -> None:
        self.stop_signal: Signals | None = None
        self._stopping = False
        self._asked = False
        self._saved_step: int | None = None
        self._counted_from: int | None = None
        self._saved_at = monotonic()
        self._process = os.getpid()

    @property
    def stopping(self) -> bool:
        """Whether to leave the loop. Only `due` and `saved` turn it on, so a late signal cannot skip the last save."""
        return self._stopping

    def due(self, step: int) -> bool:
        """Whether to save now that `step` is complete. `every_steps` falls on its multiples."""
        self._stopping = self.stop_signal is not None
        if step == self._saved_step:
            return False
        if self._counted_from is None:
            self._counted_from = step - 1
        return (
            self._stopping
            or self._asked
            or (self.every_steps is not None and step // self.every_steps > self._counted_from // self.every_steps)
            or (self.every_seconds is not None and monotonic() - self._saved_at >= self.every_seconds)
        )

    def saved(self, step: int) -> None:
        """Note that `step` has a checkpoint, which answers every signal so far."""
        self._saved_step = self._counted_from = step
        self._saved_at = monotonic()
        self._asked = False
        self._stopping = self.stop_signal is not None

    def raise_if_stopped(self) -> None:
        """Raise `KeyboardInterrupt` after Ctrl-C and `SystemExit(143)` after SIGTERM, to skip the code that follows."""
        if self.stop_signal is not None:
            raise KeyboardInterrupt if self.stop_signal == SIGINT else SystemExit(128 + self.stop_signal)

    def __enter__(self) -> Self:
        if self._previous_handlers is not None:
            raise UsageError("this CheckpointPolicy is already in use; give each loop its own")
        self._start()
        self._previous_handlers = {}
        if threading.current_thread() is threading.main_thread():
            for number in SIGTERM, SIGUSR1, SIGINT:
                # A shell shields its background jobs from Ctrl-C, and a handler set from C could not be put back.
                if (handler := getsignal(number)) is not None and (number, handler) != (SIGINT, SIG_IGN):
                    self._previous_handlers[number] = signal(number, self._on_signal)
        return self

    def __exit__(self, *exception: object) -> None:
        for number, handler in (self._previous_handlers or {}).items():
            signal(number, handler)
        self._previous_handlers = None

    def _on_signal(self, number: int, frame: object) -> None:
        if os.getpid() != self._process:  # A forked worker inherits the handler, and has no loop that would heed it.
            self.__exit__()
            raise_signal(number)
        elif number == SIGUSR1:
            self._asked = True
        elif number == SIGINT and self.stop_signal is not None:
            raise KeyboardInterrupt
        else:
            self.stop_signal = Signals(number)
