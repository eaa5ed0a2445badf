"""Lets many threads use an LMDB environment, and one of them have it alone to close or replace it."""

import threading
import weakref


class Gate:
    """Ctrl-C can come between any two calls, so a visitor may never leave.

    It then counts only until it is dropped, and never against its own thread.
    """

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._changed = threading.Condition(self._lock)
        self._inside: dict[weakref.ref[object], int] = {}  # with each visitor's thread
        self._shut = False

    def enter(self, visitor: object) -> None:
        thread = threading.get_ident()
        with self._lock:
            while self._shut and thread not in self._threads():
                self._changed.wait()
            self._inside[weakref.ref(visitor)] = thread

    def leave(self, visitor: object) -> None:
        with self._lock:
            self._inside.pop(weakref.ref(visitor), None)
            if self._shut:
                self._changed.notify_all()

    def shut(self) -> None:
        """Keep newcomers out, and wait for other threads to leave."""
        with self._lock:
            while self._shut:
                self._changed.wait()
            self._shut = True
            try:
                while self._threads() - {threading.get_ident()}:
                    self._changed.wait(0.1)  # A visitor that is dropped tells nobody.
            except BaseException:
                self._shut = False
                self._changed.notify_all()
                raise

    def open(self) -> None:
        with self._lock:
            self._shut = False
            self._changed.notify_all()

    def _threads(self) -> set[int]:
        return {thread for visitor, thread in self._inside.items() if visitor() is not None}
