"""A user's function may be `async def`. Where its result would not be awaited, it must not pass for a result."""

from collections.abc import Awaitable, Coroutine
from typing import TypeVar

from pagestore.errors import UsageError

Result = TypeVar("Result")


def not_awaitable(result: Result, giver: str, instead: str = "give it an ordinary function") -> Result:
    if isinstance(result, Awaitable):
        if isinstance(result, Coroutine):
            result.close()
        raise UsageError(
            f"{giver} returned something to await, which is not awaited here, so nothing was done; {instead}"
        )
    return result
