"""Heartbeats: how one run tells whether another, which has left its mark in a store, is still going.

Both the claim on an output and the marker of a scratch folder hold them. docs/formats.md has their fields.
"""

from __future__ import annotations

import hashlib
import os
import socket
import threading
import time
import uuid
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

import psutil

_SECONDS_OF_JITTER = 2
_beating: set[str] = set()
"""The names of this process's heartbeats that have not been stopped."""


class Heartbeat(NamedTuple):
    """One heartbeat: which process was at work, and when."""

    name: str
    host: str
    machine: str
    """Equal for processes that see each other's ids."""
    pid: int
    started: float
    """Seconds from the machine's start to the process's, since ids are used again."""
    time: float

    @classmethod
    def parse(cls, fields: Any) -> Heartbeat:
        """Raises KeyError, TypeError or ValueError for anything that is no heartbeat."""
        kinds = str, str, str, int, float, float
        return cls(*(kind(fields[name]) for kind, name in zip(kinds, cls._fields, strict=True)))

    def __str__(self) -> str:
        return f"process {self.pid} on {self.host}"

    def is_alive(self, silence: float) -> bool | None:
        """None if that cannot be seen from here, and the heartbeat is less than `silence` seconds old."""
        if self.machine == _machine():
            with suppress(psutil.Error):  # it may be hidden, or just ending
                if not psutil.pid_exists(self.pid):
                    return False
                if abs(_start_of(self.pid) - self.started) < _SECONDS_OF_JITTER:
                    if self.pid == os.getpid():
                        return self.name in _beating
                    return psutil.Process(self.pid).status() != psutil.STATUS_ZOMBIE
        return None if time.time() - self.time < silence else False


class HeartbeatThread:
    """Hands `store` a heartbeat every so many `seconds`, from `start` to `stop`."""

    def __init__(self, store: Callable[[Heartbeat], None], seconds: float) -> None:
        self.name, self._store, self._seconds = uuid.uuid4().hex, store, seconds
        self._stopped, self._lock = threading.Event(), threading.RLock()

    def start(self) -> HeartbeatThread:
        """Store the first heartbeat now, and leave the others to a thread."""
        _beating.add(self.name)
        try:
            self._store(self.beat())
        except BaseException:
            self.stop()
            raise
        threading.Thread(target=self._repeat, name="daskblas-heartbeat", daemon=True).start()
        return self

    def beat(self) -> Heartbeat:
        pid = os.getpid()
        return Heartbeat(self.name, socket.gethostname(), _machine(), pid, _start_of(pid), time.time())

    def stop(self) -> None:
        """No heartbeat is being stored when this returns."""
        _beating.discard(self.name)
        with self._lock:
            self._stopped.set()

    def _repeat(self) -> None:
        while not self._stopped.wait(self._seconds):
            with self._lock, suppress(OSError):  # the run's own requests report a store that is down
                if not self._stopped.is_set():
                    self._store(self.beat())


def _start_of(pid: int) -> float:
    booted = psutil.boot_time()
    return round(psutil.Process(pid).create_time() - booted, 2)


@cache
def _machine() -> str:
    try:
        boot = Path("/proc/sys/kernel/random/boot_id").read_text() + os.readlink("/proc/self/ns/pid")
    except OSError:
        boot = str(round(psutil.boot_time()))
    return hashlib.sha256(f"{socket.gethostname()} {boot}".encode()).hexdigest()[:16]
