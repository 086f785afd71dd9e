"""Telling the scheduler which graphs make up one call, how that goes, and how it ends.

The dashboard takes any other graph for a run of its own. Nothing here bears on the work, or can fail it.
"""

from __future__ import annotations

import time
import uuid
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import CancelledError
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any

import dask
from distributed import get_worker

from daskblas.cluster.causes import cause_of

TOPIC = "daskblas-calls"
ANNOTATION = "daskblas-call"
"""Its value is the id of the call, or of the series, that submitted the task."""
SERIES = "series-"
"""Begins the id of graphs that belong together but have no known end, such as an operator's products."""

_SECONDS_BETWEEN_UPDATES = 0.5
_SECONDS_TO_ANSWER = 5


@dataclass
class _Call:
    id: str = field(default_factory=lambda: uuid.uuid4().hex)
    client: Any = None
    """Set by its first graph. The scheduler never hears of a call that has none."""
    news: dict[str, Any] = field(default_factory=dict)
    steps: int = 0
    """How many residuals it has been given."""
    due: float = 0.0

    def send(self) -> None:
        if self.client is not None and self.client.status == "running" and self.news:
            message, self.news = {"call": self.id, "client": self.client.id, **self.news}, {}
            send = self.client.scheduler.log_event
            with suppress(Exception):  # if the scheduler is gone, the work itself will say so
                self.client.sync(send, topic=TOPIC, msg=message, callback_timeout=_SECONDS_TO_ANSWER)
            self.due = time.monotonic() + _SECONDS_BETWEEN_UPDATES


_current: ContextVar[_Call | None] = ContextVar("daskblas_call", default=None)


@contextmanager
def one_run(name: str, options: Mapping[str, Any] | None = None) -> Iterator[None]:
    """The graphs that `run` and `Session` submit in the block are one run. `options` may hold secrets."""
    call = _Call(news={"begin": name})
    token = _current.set(call)
    try:
        yield
        call.news["end"] = "finished"
    except BaseException as error:
        if isinstance(error, Exception) and not isinstance(error, CancelledError):
            call.news |= {"end": "failed", "error": cause_of(error, options)}
        raise
    finally:
        _current.reset(token)
        call.news.setdefault("end", "cancelled")
        call.send()


def new_series() -> str:
    return SERIES + uuid.uuid4().hex


def submitting(client: Any, series: str | None = None) -> AbstractContextManager[Any]:
    """The block gives `client` a graph of the present call or, if there is none, of `series`."""
    if client is None:
        return nullcontext()
    if (call := _current.get()) is not None and call.client in (None, client):
        call.client, series = client, call.id
        if call.news.keys() & {"begin", "algorithm"}:
            call.send()
    return dask.annotate(**{ANNOTATION: series}) if series else nullcontext()


def announce(algorithm: str) -> None:
    """The call's next graph is its main one, by which its progress is measured."""
    if (call := _current.get()) is not None:
        call.news["algorithm"] = algorithm


def report_residuals(residuals: Sequence[float], target: float) -> None:
    """All that the present call has had so far, one for each step. It ends at `target` or less."""
    if (call := _current.get()) is not None:
        call.news.setdefault("residuals", []).extend(map(float, residuals[call.steps :]))
        call.news["target"], call.steps = float(target), len(residuals)
        if time.monotonic() >= call.due:
            call.send()


def report_residual_of_task(residual: float, target: float) -> None:
    """For an iteration within one graph: the calling task has taken one more step."""
    with suppress(ValueError):  # there is no worker
        worker = get_worker()
        news = {"residuals": [float(residual)], "target": float(target)}
        worker.log_event(TOPIC, {"task": str(worker.get_current_task()), **news})
