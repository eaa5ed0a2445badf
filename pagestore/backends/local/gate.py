"""Lets many threads use an LMDB environment, and one of them have it alone to close or replace it."""

import threading


class Gate:
    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._changed = threading.Condition(self._lock)
        self._inside = 0
        self._shut = False

    def enter(self) -> None:
        with self._lock:
            while self._shut:
                self._changed.wait()
            self._inside += 1

    def leave(self) -> None:
        with self._lock:
            self._inside -= 1
            if self._shut:
                self._changed.notify_all()

    def shut(self) -> None:
        """Keep newcomers out, and wait for those inside to leave."""
        with self._lock:
            while self._shut:
                self._changed.wait()
            self._shut = True
            try:
                while self._inside:
                    self._changed.wait()
            except BaseException:
                self._shut = False
                self._changed.notify_all()
                raise

    def open(self) -> None:
        with self._lock:
            self._shut = False
            self._changed.notify_all()
