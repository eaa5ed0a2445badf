"""The user's functions, as the driver calls them."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from pagestore.engines.awaiting import Waiter
from pagestore.engines.context import Context
from pagestore.engines.step import Step, require_state
from pagestore.history.journal import Reducer
from pagestore.support.awaitables import not_awaitable


@dataclass(frozen=True)
class Simulation:
    """The functions and options that describe a simulation. `Driver` says what each is."""

    init: Callable[[], Any]
    step: Callable[[Any, Context], Any]
    time: Callable[[Any], float] | None
    observe: Callable[[Any], Any] | None
    apply: Reducer | None
    allow_pickle: bool

    async def new_state(self, waiter: Waiter) -> Any:
        return require_state(await waiter.result(self.init(), "init"), "init")

    def next_state(self, state: Any, step: Step) -> Any:
        """A coroutine that takes the step, and gives the state after it."""
        return step.take(self.step, state, Context(step))

    def saved_form(self, state: Any) -> Any:
        """What a checkpoint holds of this state."""
        return not_awaitable(self.observe(state), "observe") if self.observe else state

    def time_of(self, state: Any) -> float | None:
        return not_awaitable(self.time(state), "time") if self.time else None
