"""A TCP proxy on loopback that makes a local HTTP server as slow as a distant one.

Every request waits for the latency. Every client process has its own bandwidth in each direction, however
many connections it opens. The proxy shares its cores with what is measured, so it parses nothing, and on
Linux the data never leaves the kernel. It runs as a script, and so imports nothing of daskblas.
"""

from __future__ import annotations

import json
import os
import socket
import subprocess
import sys
import threading
import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass

import psutil

_PIECE = 2**19
_BURST_SECONDS = 0.004  # makes up for a sleep that ends late
_GO_ON = b"HTTP/1.1 100 Continue\r\n\r\n"  # it is no answer yet
_Watcher = Callable[[bytes, int], None]


@dataclass(frozen=True)
class SlowProxy:
    port: int
    process: subprocess.Popen[str]

    def counters(self) -> dict[str, int]:
        """The requests so far, and the bytes that went `down` to the clients and `up` from them."""
        assert self.process.stdin and self.process.stdout
        print(file=self.process.stdin, flush=True)
        return json.loads(self.process.stdout.readline())


@contextmanager
def slow_proxy(target_port: int, latency_seconds: float, bytes_per_second: float) -> Iterator[SlowProxy]:
    """For this process and its descendants. It ends when this process does."""
    settings = map(str, (os.getpid(), target_port, latency_seconds, bytes_per_second))
    command, pipe = [sys.executable, "-P", __file__, *settings], subprocess.PIPE
    with subprocess.Popen(command, stdin=pipe, stdout=pipe, text=True, start_new_session=True) as process:
        try:
            if not (process.stdout and (port := process.stdout.readline())):
                raise RuntimeError("the slow proxy did not start")
            yield SlowProxy(int(port), process)
        finally:
            process.kill()


class _Link:
    """One direction of one process: a token bucket, kept as the time until which the link is busy."""

    def __init__(self, bytes_per_second: float) -> None:
        self._rate, self._busy_until, self._lock = bytes_per_second, 0.0, threading.Lock()
        self.carried = 0

    def carry(self, nbytes: int) -> None:
        with self._lock:
            now = time.monotonic()
            self._busy_until = done = max(self._busy_until, now - _BURST_SECONDS) + nbytes / self._rate
            self.carried += nbytes
        if done > now:
            time.sleep(done - now)


class _Owners:
    """Which process a connection comes from."""

    def __init__(self, parent: int, port: int) -> None:
        self._parent, self._port, self._lock = psutil.Process(parent), port, threading.Lock()
        self._known: list[psutil.Process] = []
        self._by_port: dict[int, int] = {}

    def of(self, port: int) -> int:
        """One look finds a whole burst of connections. Strangers count as one process."""
        with self._lock:
            if port not in self._by_port and not self._look(self._known, port):
                self._look([self._parent, *self._parent.children(recursive=True)], port)
            return self._by_port.pop(port, 0)

    def _look(self, processes: list[psutil.Process], port: int) -> bool:
        for process in processes:
            with suppress(psutil.Error):
                found = getattr(process, "net_connections", None) or process.connections
                ours = [x for x in found("tcp4") if x.raddr and x.raddr.port == self._port]
                self._by_port = {x.laddr.port: process.pid for x in ours}
                if port in self._by_port:
                    self._known = [process, *(x for x in self._known if x != process)]
                    return True
        return False


def _splice(source: socket.socket, sink: socket.socket, link: _Link, before: _Watcher) -> None:
    import fcntl  # where there is splice

    out, into = os.pipe()
    try:
        with suppress(OSError):
            fcntl.fcntl(into, fcntl.F_SETPIPE_SZ, _PIECE)
        while head := source.recv(len(_GO_ON), socket.MSG_PEEK):
            before(head, left := os.splice(source.fileno(), into, _PIECE))
            link.carry(left)
            while left:
                left -= os.splice(out, sink.fileno(), left)
    finally:
        os.close(out)
        os.close(into)


def _copy(source: socket.socket, sink: socket.socket, link: _Link, before: _Watcher) -> None:
    piece = memoryview(bytearray(_PIECE))
    while size := source.recv_into(piece):
        before(bytes(piece[: len(_GO_ON)]), size)
        link.carry(size)
        sink.sendall(piece[:size])


def _pump(source: socket.socket, sink: socket.socket, link: _Link, before: _Watcher) -> None:
    """Calls `before` with the first bytes and the size of each piece that it is about to pass on."""
    with suppress(OSError):
        (_splice if hasattr(os, "splice") else _copy)(source, sink, link, before)
    for end in (sink, source):
        with suppress(OSError):
            end.shutdown(socket.SHUT_RDWR)


class _Server:
    def __init__(self, parent: int, target_port: int, latency: float, bytes_per_second: float) -> None:
        self._listener = socket.create_server(("127.0.0.1", 0), backlog=1024)
        self.port = self._listener.getsockname()[1]
        self._target, self._latency = ("127.0.0.1", target_port), latency
        self._owners, self._lock, self._requests = _Owners(parent, self.port), threading.Lock(), 0
        self._links: dict[tuple[int, str], _Link] = defaultdict(lambda: _Link(bytes_per_second))

    def counters(self) -> dict[str, int]:
        with self._lock:
            totals = {"requests": self._requests, "down": 0, "up": 0}
            for (_, direction), link in self._links.items():
                totals[direction] += link.carried
        return totals

    def accept(self) -> None:
        while True:
            threading.Thread(target=self._serve, args=self._listener.accept(), daemon=True).start()

    def _serve(self, client: socket.socket, address: tuple[str, int]) -> None:
        start = time.monotonic()
        owner = self._owners.of(address[1])
        waited, answered = time.monotonic() - start, True
        with self._lock:
            up, down = self._links[owner, "up"], self._links[owner, "down"]

        def asking(head: bytes, size: int) -> None:
            """What a client sends first, or after an answer, is a new request."""
            nonlocal waited, answered
            if answered:
                with self._lock:
                    self._requests += 1
                time.sleep(max(0, self._latency - waited))
                waited, answered = 0, False

        def answering(head: bytes, size: int) -> None:
            nonlocal answered
            if (head, size) != (_GO_ON, len(_GO_ON)):
                answered = True

        with client, suppress(ConnectionError), socket.create_connection(self._target) as server:
            for end in (client, server):
                end.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            answers = threading.Thread(target=_pump, args=(server, client, down, answering), daemon=True)
            answers.start()
            _pump(client, server, up, asking)
            answers.join()


def _main(parent: str, target_port: str, latency: str, bytes_per_second: str) -> None:
    server = _Server(int(parent), int(target_port), float(latency), float(bytes_per_second))
    threading.Thread(target=server.accept, daemon=True).start()
    print(server.port, flush=True)
    for _ in sys.stdin:
        print(json.dumps(server.counters()), flush=True)


if __name__ == "__main__":
    _main(*sys.argv[1:])
