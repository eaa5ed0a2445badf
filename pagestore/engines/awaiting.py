"""Lets the driver's one loop, which is written with `await`, serve both ordinary and `async def` functions.

Outside an event loop the driver's coroutine never suspends: whatever has to be awaited runs to its end on a loop of
the driver's own. `asyncio` is imported only by a program that uses it.
"""

import inspect
import sys
from collections.abc import Awaitable, Callable, Coroutine
from contextlib import closing
from typing import TYPE_CHECKING, Any

from pagestore.support.awaitables import not_awaitable

if TYPE_CHECKING:
    import asyncio

# Enough rounds of the event loop for one result to reach whoever waits for it, through gather, wait_for and the like.
_ROUNDS_TO_SETTLE = 12


class Waiter:
    """Awaits what the user's functions return: in the caller's event loop if `may_suspend`, or else in its own."""

    def __init__(self, *, may_suspend: bool) -> None:
        self.may_suspend = may_suspend
        self._runner: asyncio.Runner | None = None

    async def result(self, value: Any, giver: str) -> Any:
        """What a user's function returned, awaited if it has to be."""
        return await value if self.may_suspend and inspect.isawaitable(value) else self.blocking(value, giver)

    def blocking(self, value: Any, giver: str) -> Any:
        """Like `result`, for a caller that cannot await."""
        if not inspect.isawaitable(value):
            return value
        import asyncio

        self.require_no_loop(value, giver)
        self._runner = self._runner or asyncio.Runner()
        return self._runner.run(_awaited(value))

    def require_no_loop(self, awaitable: Any, giver: str) -> None:
        if _is_loop_running():
            not_awaitable(awaitable, giver, "inside an event loop, make the step `async def` and await the driver")

    async def let_others_run(self) -> None:
        await sys.modules["asyncio"].sleep(0)

    def close(self) -> None:
        if self._runner:
            self._runner.close()


def driven(work: Callable[[Waiter], Coroutine[Any, Any, Any]], *functions: object) -> Any:
    """Run `work` to its end. But in a running event loop, if any of `functions` is async, return it to be awaited."""
    if _is_loop_running() and any(map(_is_async, functions)):
        return work(Waiter(may_suspend=True))
    with closing(Waiter(may_suspend=False)) as waiter:
        try:
            work(waiter).send(None)
        except StopIteration as end:
            return end.value
    raise AssertionError("only a waiter that may suspend does so")


class Turns:
    """Hands the answers of a step's awaited inputs to it one at a time, so that their order can be repeated."""

    def __init__(self) -> None:
        import asyncio

        self._taken = 0
        self._changed = asyncio.Condition()

    async def take(self, turn: int, patience: float) -> int:
        """Wait, for up to so many seconds, until `turn` answers have been given. Returns how many were."""
        import asyncio

        async with self._changed:
            try:
                async with asyncio.timeout(patience):
                    await self._changed.wait_for(lambda: self._taken >= turn)
            except TimeoutError:
                pass  # The caller sees it in the result.
            for _ in range(_ROUNDS_TO_SETTLE):
                await asyncio.sleep(0)
            self._taken += 1
            self._changed.notify_all()
            return self._taken - 1

    def pass_one(self) -> None:
        """Count the turn of an input that the step has stopped waiting for."""
        import asyncio

        async def tell() -> None:
            async with self._changed:
                self._changed.notify_all()

        self._taken += 1
        self._telling = asyncio.ensure_future(tell())  # The loop itself holds a task only weakly.


async def _awaited(value: Awaitable[Any]) -> Any:
    return await value


def _is_loop_running() -> bool:
    return "asyncio" in sys.modules and sys.modules["asyncio"]._get_running_loop() is not None


def _is_async(function: object) -> bool:
    return inspect.iscoroutinefunction(function) or inspect.iscoroutinefunction(type(function).__call__)
