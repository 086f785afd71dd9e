"""What the scheduler's plugins do to its states of tasks and workers."""

from __future__ import annotations

import pickle
import time
from collections.abc import Iterable
from typing import Any

from daskblas.cluster.memory import RESOURCE

MARK = "daskblas"
"""The annotation of a task whose resources daskblas has set."""
UNFIT = "daskblas-unfit"
"""Under this name, a worker's description says what is wrong with its daskblas."""


def is_fit(worker: Any) -> bool:
    return UNFIT not in worker.extra


def ask_for(task: Any, nbytes: float | None, resource: str = RESOURCE) -> None:
    others = {name: amount for name, amount in (task.resource_restrictions or {}).items() if name != resource}
    task.resource_restrictions = (others if nbytes is None else others | {resource: nbytes}) or None
    task.annotations["resources"] = task.resource_restrictions or {}


def place_again(scheduler: Any, task: Any, worker: Any = None) -> None:
    """On `worker`, if one is given. An attempt that is running is cancelled."""
    before = task.worker_restrictions
    task.worker_restrictions = before if worker is None else {worker.address}
    try:
        scheduler.transitions({task.key: "released"}, f"daskblas-place-{time.time()}")
    finally:
        task.worker_restrictions = before


def fail(scheduler: Any, tasks: Iterable[Any], error: Exception) -> None:
    """Those of `tasks` that wait for a worker, and all that wait for them."""
    stimulus, exception = f"daskblas-fail-{time.time()}", pickle.dumps(error)
    for task in tasks:
        if task.state in ("no-worker", "queued"):
            after = scheduler.transition(
                task.key, "erred", exception=exception, cause=task.key, stimulus_id=stimulus
            )
            scheduler.transitions(after, stimulus)
