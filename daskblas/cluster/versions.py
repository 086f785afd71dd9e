"""Making sure that the scheduler and every worker have the client's daskblas."""

from __future__ import annotations

import pickle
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
    for plugin in _gate(complaint, advice):
        client.register_plugin(plugin)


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


def _gate(complaint: Callable[[], str | None], advice: str) -> list[Any]:
    """Two plugins: a worker starts although a `setup` fails, but not if it cannot load a plugin."""

    class Report(WorkerPlugin):
        name = "daskblas-version-report"
        idempotent = True

        def setup(self, worker: Any) -> None:
            if answer := complaint():
                worker.log_event(_TOPIC, {"message": f"worker {worker.address} {answer}: {advice}"})

    class Refuse(WorkerPlugin):
        name = "daskblas-version"
        idempotent = True

        def __getstate__(self) -> bool:
            return True

        def __setstate__(self, _: bool) -> None:
            if answer := complaint():
                raise RuntimeError(f"this worker {answer}: {advice}")

    return [Report(), Refuse()]


class ReportUnfitWorkers(SchedulerPlugin):
    """Warns the clients. If no other worker is there, what waits for one fails instead of hanging."""

    name = "daskblas-unfit-workers"
    idempotent = True

    async def start(self, scheduler: Any) -> None:
        self._scheduler = scheduler
        self._unfit: dict[str, str] = {}

    def log_event(self, topic: str, msg: Any) -> None:
        if topic == _TOPIC:
            self._unfit[msg["worker"]] = msg["message"]
            self._scheduler.log_event("warn", msg["message"])

    def remove_worker(self, scheduler: Any, worker: str, *, stimulus_id: str, **_: Any) -> None:
        if (message := self._unfit.pop(worker, None)) is None or scheduler.workers:
            return
        error = pickle.dumps(UsageError(message))
        for task in [*scheduler.unrunnable, *scheduler.queued]:
            if task.state in ("no-worker", "queued"):
                after = scheduler.transition(
                    task.key, "erred", exception=error, cause=task.key, stimulus_id=stimulus_id
                )
                scheduler.transitions(after, stimulus_id)
