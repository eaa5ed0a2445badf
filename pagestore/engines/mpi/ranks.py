"""How the ranks of a group work together: rank 0 leads, all answer its questions, and all end as it does."""

import pickle
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from typing import Any, NamedTuple, TypeAlias, TypeVar

from pagestore.errors import PagestoreError, UsageError

Result = TypeVar("Result")

Ask: TypeAlias = Callable[[str, Sequence[Any] | None], list[Any]]
"""Has each rank do the task of this name, with its own item of the arguments. Returns their results, or raises."""

_QUICK_POLLS = 200
_LONGEST_NAP_SECONDS = 0.001


class _Message(NamedTuple):
    task: str  # empty at the end, and in an answer
    content: Any = None
    error: bytes | None = None
    rank: int = 0  # the one that raised the error


def wait_for(request: Any, patience: float | None = None) -> bool:
    """Wait for an MPI request, and return False if `patience` seconds were not enough.

    It sleeps between polls. MPI's own waits spin, on cores that a rank which is still working may need.
    """
    began, polls = time.monotonic(), 0
    while not request.Test():
        waited, polls = time.monotonic() - began, polls + 1
        if patience is not None and waited > patience:
            return False
        if polls > _QUICK_POLLS:
            time.sleep(min(waited / 8, _LONGEST_NAP_SECONDS))
    return True


class Ranks:
    """One rank's end of a communicator, over which rank 0 has all ranks do tasks."""

    def __init__(self, comm: Any) -> None:
        self.comm = comm
        self.rank: int = comm.Get_rank()
        self.size: int = comm.Get_size()
        self._own_error: BaseException | None = None  # what a task last raised here
        self._relayed: tuple[BaseException, int] | None = None  # what `ask` last raised, and from which rank

    def together(self, lead: Callable[[Ask], Result], tasks: Mapping[str, Callable[[Any], Any]]) -> Result:
        """On every rank, return what `lead` returns on rank 0, or raise what it raises.

        Nothing that can fail happens outside `lead` and the tasks, so no rank ever leaves the others waiting.
        """
        try:
            last = self._lead(lead, tasks) if self.rank == 0 else self._follow(tasks)
            if last.error is not None:
                raise self._error_in(last)
            return last.content  # type: ignore[no-any-return]
        finally:
            self._own_error = self._relayed = None

    def _lead(self, lead: Callable[[Ask], Any], tasks: Mapping[str, Callable[[Any], Any]]) -> _Message:
        def ask(task: str, arguments: Sequence[Any] | None) -> list[Any]:
            orders = [pickle.dumps(_Message(task, argument)) for argument in arguments or [None] * self.size]
            answers: list[_Message] = list(map(pickle.loads, self._answer(self._scatter(orders), tasks)))
            for answer in answers:
                if answer.error is not None:
                    self._relayed = self._error_in(answer), answer.rank
                    raise self._relayed[0]
            return [answer.content for answer in answers]

        try:
            ending = pickle.dumps(_Message("", lead(ask)))
        except BaseException as error:
            rank = self._relayed[1] if self._relayed and self._relayed[0] is error else 0
            self._own_error = error
            ending = pickle.dumps(_Message("", None, _portable(error), rank))
        return self._scatter([ending] * self.size)._replace(rank=0)

    def _follow(self, tasks: Mapping[str, Callable[[Any], Any]]) -> _Message:
        while (order := self._scatter(None)).task:
            self._answer(order, tasks)
        return order

    def _scatter(self, orders: list[bytes] | None) -> _Message:
        wait_for(self.comm.Ibarrier())
        order: _Message = pickle.loads(self.comm.scatter(orders, root=0))
        return order

    def _answer(self, order: _Message, tasks: Mapping[str, Callable[[Any], Any]]) -> Any:
        try:
            if order.task not in tasks:
                raise UsageError("the ranks are in different calls; all must resume and save together")
            answer = pickle.dumps(_Message("", tasks[order.task](order.content)))
        except BaseException as error:
            self._own_error = error
            answer = pickle.dumps(_Message("", None, _portable(error), self.rank))
        wait_for(self.comm.Ibarrier())
        return self.comm.gather(answer, root=0)

    def _error_in(self, message: _Message) -> BaseException:
        if message.rank == self.rank and self._own_error is not None:
            return self._own_error
        error: BaseException = pickle.loads(message.error or b"")
        if not (notes := getattr(error, "__notes__", None)) or not notes[-1].startswith("It was raised on rank"):
            error.add_note(f"It was raised on rank {message.rank}.")
        return error


def _portable(error: BaseException) -> bytes:
    """The error for another rank to raise, or one that tells of it if it cannot be rebuilt there."""
    with suppress(Exception):
        pickled = pickle.dumps(error)
        if type(pickle.loads(pickled)) is type(error):
            return pickled
    own = next((cls for cls in type(error).__mro__ if cls.__module__ == "pagestore.errors"), None)
    with suppress(Exception):
        return pickle.dumps(own(str(error)) if own else PagestoreError(f"{type(error).__name__}: {error}"))
    return pickle.dumps(PagestoreError(type(error).__name__))
