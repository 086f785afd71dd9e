"""How the meters of tasks reach the client: by the workers' event stream, or directly within a process."""

from __future__ import annotations

import time
import uuid
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, TypedDict
from weakref import WeakSet

from daskblas.meter import Meter, metering

TOPIC = "daskblas-meters"
_SECONDS_BETWEEN_UPDATES = 0.5


class Event(TypedDict):
    """The counts so far of one attempt at one task."""

    key: str
    attempt: str
    counts: dict[str, float]
    done: bool


_listeners: list[Callable[[Event], None]] = []
_subscribed: WeakSet[Any] = WeakSet()


def _deliver(event: Event) -> None:
    for listener in list(_listeners):
        listener(event)


@contextmanager
def reporting(key: Any, worker: Any) -> Iterator[None]:
    """Meter the block, and send its counts at the start, now and then, and at the end."""
    attempt, due = uuid.uuid4().hex, 0.0

    def send(meter: Meter, done: bool = False) -> None:
        nonlocal due
        if done or time.monotonic() >= due:
            due = time.monotonic() + _SECONDS_BETWEEN_UPDATES
            event = Event(key=str(key), attempt=attempt, counts=meter.snapshot(), done=done)
            if worker is None:
                _deliver(event)
            else:
                worker.log_event(TOPIC, event)

    with metering(Meter(send)) as meter:
        send(meter)
        yield
        send(meter, done=True)


@contextmanager
def listening(client: Any, listener: Callable[[Event], None]) -> Iterator[None]:
    """A task's last event travels ahead of the news that it has finished, so none is missed."""
    if client is not None and client not in _subscribed:
        client.subscribe_topic(TOPIC, lambda stamped: _deliver(stamped[1]))
        _subscribed.add(client)
    _listeners.append(listener)
    try:
        yield
    finally:
        _listeners.remove(listener)
