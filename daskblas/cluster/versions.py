"""Making sure that the scheduler and every worker have the client's daskblas."""

from __future__ import annotations

import pickle
import time
from collections.abc import Callable
from importlib import import_module
from typing import Any

from distributed import SchedulerPlugin, WorkerPlugin

from daskblas.errors import UsageError

_TOPIC = "daskblas-unfit-worker"
_MOST_NAMED = 3


def check_versions(client: Any) -> None:
    """Raise for the processes that are there. A worker that comes later and is unfit does not start."""
    wanted = import_module("daskblas").__version__
    complaint = _complaint_maker(wanted)
    found = {"the scheduler": client.run_on_scheduler(complaint)}
    answers = client.run(complaint, on_error="ignore")  # a worker may leave meanwhile
    found |= {f"worker {address}": answer for address, answer in sorted(answers.items())}
    advice = (
        f"install daskblas {wanted}, as the client has, on the scheduler and all workers, and restart them"
    )
    if unfit := [f"{who} {answer}" for who, answer in found.items() if answer]:
        more = f"; and {len(unfit) - _MOST_NAMED} more" if len(unfit) > _MOST_NAMED else ""
        raise UsageError(f"{'; '.join(unfit[:_MOST_NAMED])}{more}: {advice}")
    client.register_plugin(ReportUnfitWorkers())
    client.register_plugin(_gate(complaint, advice))


def _complaint_maker(wanted: str) -> Callable[[], str | None]:
    """What is defined inside a function travels as code, and so runs where daskblas is missing."""

    def complaint() -> str | None:
        try:
            version = getattr(import_module("daskblas"), "__version__", None)
        except Exception as error:
            absent = isinstance(error, ModuleNotFoundError) and error.name == "daskblas"
            return "lacks daskblas" if absent else f"cannot import daskblas ({error})"
        if version is None:  # some folder of that name
            return "lacks daskblas"
        return None if version == wanted else f"has daskblas {version}"

    return complaint


def _gate(complaint: Callable[[], str | None], advice: str) -> Any:
    class Gate(WorkerPlugin):
        name = "daskblas-version"
        idempotent = True

        async def setup(self, worker: Any) -> None:
            if answer := complaint():
                message = f"worker {worker.address} {answer}: {advice}"
                await worker.scheduler.log_event(topic=_TOPIC, msg=message)
                raise RuntimeError(message)

    return Gate()


class ReportUnfitWorkers(SchedulerPlugin):
    """Warns the clients. If no other worker is there, what waits for one fails instead of hanging."""

    name = "daskblas-unfit-workers"
    idempotent = True

    async def start(self, scheduler: Any) -> None:
        self._scheduler = scheduler

    def log_event(self, topic: str, msg: Any) -> None:
        if topic != _TOPIC:
            return
        scheduler, stimulus = self._scheduler, f"{_TOPIC}-{time.time()}"
        scheduler.log_event("warn", msg)
        error = pickle.dumps(UsageError(msg))
        for task in [] if scheduler.running else [*scheduler.unrunnable, *scheduler.queued]:
            if task.state in ("no-worker", "queued"):
                after = scheduler.transition(
                    task.key, "erred", exception=error, cause=task.key, stimulus_id=stimulus
                )
                scheduler.transitions(after, stimulus)
