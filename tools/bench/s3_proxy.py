"""A relay on loopback that counts HTTP requests and delays each, for any client in any language."""

import multiprocessing
import socket
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from multiprocessing.sharedctypes import Synchronized
from multiprocessing.synchronize import Event
from typing import NamedTuple

_REQUEST_STARTS = (b"GET /", b"PUT /", b"POST /", b"HEAD /", b"DELETE /")


class Relay(NamedTuple):
    endpoint: str
    counter: "Synchronized[int]"

    def requests(self) -> int:
        """How many requests there were since the last call."""
        with self.counter.get_lock():
            count, self.counter.value = self.counter.value, 0
        return count


@contextmanager
def relay(endpoint: str, delay: float) -> Iterator[Relay]:
    """It runs in a process of its own, so that it does not share the GIL with what is measured."""
    context = multiprocessing.get_context("spawn")
    counter = context.Value("q", 0)
    with socket.create_server(("127.0.0.1", 0), backlog=256) as listener:
        port = int(endpoint.rpartition(":")[2])
        ready = context.Event()
        process = context.Process(target=_serve, args=(listener, port, delay, counter, ready), daemon=True)
        process.start()
        try:
            ready.wait(60)
            yield Relay(f"http://127.0.0.1:{listener.getsockname()[1]}", counter)
        finally:
            process.kill()
            process.join()


def _serve(listener: socket.socket, port: int, delay: float, counter: "Synchronized[int]", ready: Event) -> None:
    ready.set()
    while True:
        connection = _Connection(listener.accept()[0], socket.create_connection(("127.0.0.1", port)), delay, counter)
        for forward in (connection.forward_requests, connection.forward_replies):
            threading.Thread(target=forward, daemon=True).start()


class _Connection:
    def __init__(
        self, client: socket.socket, server: socket.socket, delay: float, counter: "Synchronized[int]"
    ) -> None:
        self._client, self._server, self._delay, self._counter = client, server, delay, counter
        self._answered = True
        for end in (client, server):
            end.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)

    def forward_requests(self) -> None:
        with suppress(OSError):
            for data in _received(self._client):
                # What follows a "100 Continue" is the same request, and is not delayed again.
                if self._answered and bytes(data[:8]).startswith(_REQUEST_STARTS):
                    with self._counter.get_lock():
                        self._counter.value += 1
                    time.sleep(self._delay)
                self._answered = False
                self._server.sendall(data)
            self._server.shutdown(socket.SHUT_RDWR)

    def forward_replies(self) -> None:
        with suppress(OSError), self._client, self._server:
            for data in _received(self._server):
                self._answered = True
                self._client.sendall(data)
            self._client.shutdown(socket.SHUT_RDWR)


def _received(end: socket.socket) -> Iterator[memoryview]:
    buffer = memoryview(bytearray(1 << 20))
    while size := end.recv_into(buffer):
        yield buffer[:size]
