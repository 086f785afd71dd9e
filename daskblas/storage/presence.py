"""Signs of life: how one run tells whether another, which left a note in a store, is still going."""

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
_living: set[str] = set()


class Sign(NamedTuple):
    name: str
    host: str
    machine: str
    """Equal for processes that see each other's ids."""
    pid: int
    started: float
    """Seconds from the machine's start to the process's, since ids are used again."""
    time: float

    @classmethod
    def parse(cls, fields: Any) -> Sign:
        """Raises KeyError, TypeError or ValueError for anything that is no sign."""
        kinds = str, str, str, int, float, float
        return cls(*(kind(fields[name]) for kind, name in zip(kinds, cls._fields, strict=True)))

    def __str__(self) -> str:
        return f"process {self.pid} on {self.host}"

    def is_alive(self, silence: float) -> bool | None:
        """None if that cannot be seen from here, and the sign is less than `silence` seconds old."""
        if self.machine == _machine():
            with suppress(psutil.Error):  # it may be hidden, or just ending
                if not psutil.pid_exists(self.pid):
                    return False
                if abs(_start_of(self.pid) - self.started) < _SECONDS_OF_JITTER:
                    if self.pid == os.getpid():
                        return self.name in _living
                    return psutil.Process(self.pid).status() != psutil.STATUS_ZOMBIE
        return None if time.time() - self.time < silence else False


class Presence:
    """Calls `renew` every so many seconds, from `start` to `stop`."""

    def __init__(self, renew: Callable[[], None], seconds: float) -> None:
        self.name = uuid.uuid4().hex
        self._renew, self._seconds = renew, seconds
        self._stopped, self._lock = threading.Event(), threading.RLock()

    def sign(self) -> Sign:
        pid = os.getpid()
        return Sign(self.name, socket.gethostname(), _machine(), pid, _start_of(pid), time.time())

    def start(self) -> None:
        """Renews once at once. If that fails, it has not started."""
        _living.add(self.name)
        try:
            self._renew()
        except BaseException:
            _living.discard(self.name)
            raise
        threading.Thread(target=self._repeat, name="daskblas-presence", daemon=True).start()

    def stop(self) -> None:
        """No renewal is under way when this returns."""
        _living.discard(self.name)
        self._stopped.set()
        with self._lock:
            pass

    def _repeat(self) -> None:
        while not self._stopped.wait(self._seconds):
            with self._lock, suppress(OSError):  # the run's own requests report a store that is down
                if not self._stopped.is_set():
                    self._renew()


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
