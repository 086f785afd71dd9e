"""How the meters of tasks reach the client: by the workers' event stream, or directly within a process."""

from __future__ import annotations

import threading
import time
import uuid
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any
from weakref import WeakSet

from daskblas._compat.dask import short_name
from daskblas.core.meter import Meter, metering
from daskblas.core.summary import Cost, work_of
from daskblas.core.trace import Event, packed

TOPIC = "daskblas-meters"
_SECONDS_BETWEEN_UPDATES = 0.5

_listeners: list[Callable[[Event], None]] = []
_subscribed: WeakSet[Any] = WeakSet()


def planned_work(cost: Cost) -> int:
    """A task's weight in the progress of a run, which is never 0."""
    return 1 + int(work_of(cost._asdict()))


def work_done(event: Event, planned: float) -> float:
    """How much of its `planned` work an attempt has behind it."""
    return planned if event["done"] else min(planned, work_of(event["counts"]))


def _deliver(event: Event) -> None:
    for listener in list(_listeners):
        listener(event)


@contextmanager
def reporting(key: Any, worker: Any) -> Iterator[None]:
    """Meter the block, and send its counts at the start, now and then, and at the end."""
    lock, due, ended = threading.Lock(), 0.0, False
    first = Event(
        key=str(key),
        # Dask renames the tasks of an array that is passed to a delayed function.
        scheduled_as=str(key if worker is None else worker.active_threads.get(threading.get_ident(), key)),
        name=short_name(key),
        attempt=uuid.uuid4().hex,
        worker="this process" if worker is None else worker.address,
        thread=threading.get_ident(),
        start=time.time() + (0 if worker is None else worker.scheduler_delay),
        seconds=0.0,
        counts={},
        stretches=b"",
        ended=False,
        done=False,
    )

    def send(meter: Meter, last: bool = False, done: bool = False) -> None:
        nonlocal due, ended
        with lock:  # the task's readers send too, and events must keep their order
            if ended or not (last or time.monotonic() >= due):
                return
            due, ended = time.monotonic() + _SECONDS_BETWEEN_UPDATES, last
            event = first.copy()
            event.update({"counts": meter.snapshot(), "seconds": meter.seconds()})
            if last:
                event.update({"ended": True, "done": done, "stretches": packed(meter.stretches())})
            if worker is None:
                _deliver(event)
            else:
                worker.log_event(TOPIC, event)

    with metering(Meter(send)) as meter:
        send(meter)
        try:
            yield
            send(meter, last=True, done=True)
        finally:
            send(meter, last=True)


@contextmanager
def listening(client: Any, listener: Callable[[Event], None]) -> Iterator[None]:
    """Call `listener` with each event of this process, and of the cluster of `client` if that is not None.

    A task's last event travels ahead of the news that it has finished, so none is missed.
    """
    if client is not None and client not in _subscribed:
        client.subscribe_topic(TOPIC, lambda stamped: _deliver(stamped[1]))
        _subscribed.add(client)
    _listeners.append(listener)
    try:
        yield
    finally:
        _listeners.remove(listener)
