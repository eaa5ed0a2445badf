"""Lets many threads use an LMDB environment, and one of them have it alone to close or replace it."""

import threading
import time
import weakref

_PAUSE = 0.001


class Gate:
    """A reader-writer lock. Each open table transaction is a *visitor*, and the thread that shuts it the *keeper*.

    Visitors take no lock, so a signal handler can enter wherever it has interrupted its thread. Ctrl-C can keep a
    visitor from leaving. Such a visitor counts only until Python frees it, and never holds up its own thread.
    """

    def __init__(self) -> None:
        self._inside: dict[weakref.ref[object], int] = {}  # with each visitor's thread
        self._keeper: dict[None, int] = {}  # the thread that has shut the gate; a dict, since `setdefault` is atomic

    def enter(self, visitor: object) -> None:
        thread, key = threading.get_ident(), weakref.ref(visitor)
        while True:
            # The visitor signs in before it looks, and the keeper shuts before it looks, so one of them sees the other.
            self._inside[key] = thread
            if not self._keeper or self._keeper.get(None, thread) == thread or self._threads().count(thread) > 1:
                return
            del self._inside[key]
            time.sleep(_PAUSE)

    def leave(self, visitor: object) -> None:
        self._inside.pop(weakref.ref(visitor), None)

    def holds_this_thread(self) -> bool:
        return threading.get_ident() in self._threads()

    def shut(self) -> None:
        """Keep newcomers out, and wait for other threads to leave."""
        thread = threading.get_ident()
        try:
            while self._keeper.setdefault(None, thread) != thread or set(self._threads()) - {thread}:
                time.sleep(_PAUSE)
        except BaseException:
            self.open()
            raise

    def open(self) -> None:
        if self._keeper.get(None) == threading.get_ident():
            self._keeper.clear()

    def _threads(self) -> list[int]:
        return [thread for visitor, thread in self._inside.copy().items() if visitor() is not None]
