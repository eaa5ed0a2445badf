"""When a loop should save, and when it should stop: by steps, by seconds and by signals."""

import os
import sys
import threading
from collections.abc import Iterable
from numbers import Integral, Real
from signal import SIG_IGN, SIGINT, SIGKILL, SIGSTOP, SIGTERM, SIGUSR1, Signals, getsignal, raise_signal, signal
from time import monotonic
from typing import TYPE_CHECKING, Any, Self

from pagestore.errors import UsageError

if TYPE_CHECKING:
    from pagestore.engines.mpi.agreement import Agreement

SAVE_ON, STOP_ON = (SIGUSR1,), (SIGTERM, SIGINT)

# Loops that share an event loop begin and end in any order, so one handler serves them all.
_listening: list["CheckpointPolicy"] = []
_previous_handlers: dict[Signals, Any] = {}


class CheckpointPolicy:
    """Tells a loop when to save and when to stop. Signals are caught only inside its `with` block.

        with CheckpointPolicy(every_seconds=600) as policy:
            while step < last and not policy.stopping:
                state, step = advance(state), step + 1
                if policy.due(step) or step == last:
                    run.save(state, step)
                    policy.saved(step)

    A second Ctrl-C interrupts at once. Only the main thread can catch signals; in another, steps and seconds count. In
    an mpi4py job `due` and `raise_if_stopped` are collective, so all ranks save and stop at the same steps, whichever
    of them got the signal.

    Args:
        every_steps: Save at the multiples of this step.
        every_seconds: Save when this long has passed since the last save. With neither, only signals ask for one.
        save_on: The signals that ask for a checkpoint.
        stop_on: The signals that ask for a checkpoint and a stop.
        comm: The communicator whose ranks agree, or False for this process alone. By default they are the ranks of this
            process's widest `Group`, or else all ranks.

    Attributes:
        stop_signal: The signal that asked for a stop, or None.

    Raises:
        UsageError: An interval is not positive, a signal cannot be caught, or `comm` is no communicator.
    """

    def __init__(
        self,
        every_steps: int | None = None,
        every_seconds: float | None = None,
        *,
        save_on: Iterable[int] = SAVE_ON,
        stop_on: Iterable[int] = STOP_ON,
        comm: Any = None,
    ) -> None:
        if not (comm is None or comm is False or hasattr(comm, "Iallreduce")):
            raise UsageError(f"comm is an mpi4py communicator, or False for this process alone, not {comm!r}")
        for name, value, kind in ("every_steps", every_steps, Integral), ("every_seconds", every_seconds, Real):
            if value is not None and (isinstance(value, bool) or not isinstance(value, kind) or not value > 0):
                number = "integer" if kind is Integral else "number"
                raise UsageError(f"{name} is a positive {number} or None, not {value!r}")
        self.every_steps = every_steps
        self.every_seconds = every_seconds
        self.save_on, self.stop_on = _checked_signals(save_on, "save_on"), _checked_signals(stop_on, "stop_on")
        self._comm = comm
        self._is_in_use = False
        self._start()

    def _start(self) -> None:
        self.stop_signal: Signals | None = None
        self._has_heard_a_stop = False  # whether the signal came to this process, and not only to another rank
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
        """Whether to save now that `step` is complete. Ask after every step, and call `saved` after the save.

        Raises:
            UsageError: Under MPI, the ranks are at different steps, or some of them do not ask.
        """
        if self._counted_from is None:
            self._counted_from = step - 1
        stop_signal: int = self.stop_signal or 0
        is_wanted = (
            self._asked
            or (self.every_steps is not None and step // self.every_steps > self._counted_from // self.every_steps)
            or (self.every_seconds is not None and monotonic() - self._saved_at >= self.every_seconds)
        )
        if (agreement := self._agreement()) and (agreed := agreement.vote(step, is_wanted, stop_signal)):
            is_wanted, stop_signal = bool(agreed.save), agreed.stop_signal
        if stop_signal:
            self.stop_signal, self._stopping = Signals(stop_signal), True
        return step != self._saved_step and (is_wanted or self._stopping)

    def saved(self, step: int) -> None:
        """Note that `step` has a checkpoint. That starts the intervals again, and answers every signal so far."""
        self._saved_step = self._counted_from = step
        self._saved_at = monotonic()
        self._asked = False
        if self.stop_signal is not None and not self._agreement():  # Other ranks hear of it at the next step.
            self._stopping = True

    def raise_if_stopped(self) -> None:
        """Call this after the loop, so that the code below it runs only if no signal asked for a stop.

        Raises:
            KeyboardInterrupt: The signal was Ctrl-C.
            SystemExit: It was another. The status is 128 plus the signal's number.
        """
        number: int = self.stop_signal or 0
        if not self._stopping and (agreement := self._agreement()):  # One rank may have had it since the last step.
            number = agreement.last_signal(number)
        if number:
            self.stop_signal = Signals(number)
            raise KeyboardInterrupt if number == SIGINT else SystemExit(128 + number)

    def __enter__(self) -> Self:
        if self._is_in_use:
            raise UsageError("this CheckpointPolicy is already in use; give each loop its own")
        self._start()
        self._is_in_use = True
        if threading.current_thread() is threading.main_thread():
            _listening.append(self)
            _set_handlers()
        return self

    def __exit__(self, kind: object, *exception: object) -> None:
        self._is_in_use = False
        if self in _listening:
            _listening.remove(self)
            _set_handlers()
        # After an error the other ranks may be waiting for this one elsewhere, so it must not wait for them.
        if kind is None and not self._stopping and (agreement := self._agreement()):
            agreement.leave()

    def _agreement(self) -> "Agreement | None":
        if self._comm is False or "mpi4py.MPI" not in sys.modules:
            return None
        from pagestore.engines.mpi.agreement import Agreement

        return Agreement.over(self._comm)

    def _hear(self, number: Signals) -> None:
        if number not in self.stop_on:
            self._asked |= number in self.save_on
        elif number == SIGINT and self._has_heard_a_stop:
            raise KeyboardInterrupt
        else:
            self.stop_signal, self._has_heard_a_stop = number, True


def _checked_signals(numbers: Iterable[int], name: str) -> frozenset[Signals]:
    try:
        signals = frozenset(map(Signals, numbers))
    except (TypeError, ValueError):
        raise UsageError(f"{name} is a list of signals, such as [signal.SIGUSR2], not {numbers!r}") from None
    if signals & {SIGKILL, SIGSTOP}:
        raise UsageError(f"no program can catch SIGKILL or SIGSTOP; leave them out of {name}")
    return signals


def _set_handlers() -> None:
    """Catch exactly the signals that the listening policies want, and give the others back to their old handlers."""
    wanted = {number for policy in _listening for number in policy.save_on | policy.stop_on}
    for number in _previous_handlers.keys() - wanted:
        signal(number, _previous_handlers.pop(number))
    for number in wanted - _previous_handlers.keys():
        # A shell shields its background jobs from Ctrl-C, and a handler set from C could not be put back.
        if (handler := getsignal(number)) is not None and (number, handler) != (SIGINT, SIG_IGN):
            _previous_handlers[number] = signal(number, _on_signal)


def _on_signal(number: int, frame: object) -> None:
    # A forked worker inherits the handler, and none of the loops that would heed it.
    _listening[:] = [policy for policy in _listening if policy._process == os.getpid()]
    _set_handlers()
    if number not in _previous_handlers:
        raise_signal(number)
    for policy in _listening:
        policy._hear(Signals(number))
