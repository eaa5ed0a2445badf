"""Forked workers, which start warm and report to their parent through a pipe."""

import multiprocessing
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from multiprocessing.connection import Connection
from typing import Any

PATIENCE_SECONDS = 120

Report = Callable[[Any], None]


class Child:
    """Runs `work(report, *arguments)`. Its failure is raised in the parent, when that next listens."""

    def __init__(self, work: Callable[..., None], *arguments: Any) -> None:
        context = multiprocessing.get_context("fork")
        self.name = f"{work.__name__}{arguments!r:.200}"
        self.heard: list[Any] = []
        self.pipe, sender = context.Pipe(duplex=False)
        self._process = context.Process(target=_main, args=(sender, work, arguments))
        self._process.start()
        sender.close()

    def listen(self, seconds: float = PATIENCE_SECONDS) -> bool:
        """Wait for one report. False if the child has ended."""
        assert self.pipe.poll(seconds), f"{self.name} has said nothing for {seconds} s, since {self.heard[-1:]}"
        try:
            failed, message = self.pipe.recv()
        except EOFError:
            return False
        assert not failed, f"{self.name} failed after {self.heard[-1:]}:\n{message}"
        self.heard.append(message)
        return True

    def require_progress(self) -> None:
        """Wait for a report that is made from now on."""
        while self.pipe.poll() and self.listen():
            pass
        assert self.listen(), f"{self.name} has ended"

    def kill(self) -> None:
        """`kill -9`, and then hear all that it had reported."""
        self._process.kill()
        self.finish(-9)

    def finish(self, status: int = 0, seconds: float = PATIENCE_SECONDS) -> list[Any]:
        while self.listen(seconds):
            pass
        self._process.join()
        assert self._process.exitcode == status, f"{self.name} ended with {self._process.exitcode} {self.heard[-1:]}"
        return self.heard

    def close(self) -> None:
        self._process.kill()
        self._process.join()
        self.pipe.close()


@contextmanager
def children() -> Iterator[Callable[..., Child]]:
    """Yield a way to start children, none of which outlives the block."""
    started: list[Child] = []

    def start(work: Callable[..., None], *arguments: Any) -> Child:
        started.append(Child(work, *arguments))
        return started[-1]

    try:
        yield start
    finally:
        for child in started:
            child.close()


def _main(sender: Connection, work: Callable[..., None], arguments: tuple[Any, ...]) -> None:
    try:
        work(lambda message: sender.send((False, message)), *arguments)
    except BaseException:
        sender.send((True, traceback.format_exc()))
