"""Letting a task see that its worker has cancelled it."""

from __future__ import annotations

from distributed import Reschedule
from distributed.utils import thread_state

from daskblas.storage import halting


def check_of_this_thread() -> halting.Check | None:
    worker = getattr(thread_state, "execution_state", {}).get("worker")
    if worker is None or (task := worker.state.tasks.get(getattr(thread_state, "key", None))) is None:
        return None

    def check() -> None:
        # "resumed" is a cancelled task whose result the worker now wants from elsewhere.
        if task.state in ("cancelled", "resumed"):
            raise Reschedule  # no failure, should the task be wanted again before this arrives

    return check
