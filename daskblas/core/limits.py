"""How many chunks and tasks a call may have. Beyond that its graph would outgrow the client."""

from __future__ import annotations

from contextvars import ContextVar

from daskblas.errors import UsageError

MOST_CHUNKS = 5_000_000
most_tasks = ContextVar("daskblas_most_tasks", default=5_000_000)
_TASKS_WORTH_A_RUN = 50_000


def with_graph(seconds: float, tasks: float) -> float:
    """`seconds` with a penalty for a large graph, which a single process has to build and to schedule."""
    return seconds * (1 + tasks / _TASKS_WORTH_A_RUN)


class LimitError(UsageError):
    """There are too many chunks or tasks."""


def check_chunks(what: object, count: float, where: str = "") -> None:
    if count > MOST_CHUNKS:
        raise LimitError(
            f"{what} has {count:,.0f} chunks{where}, but the limit is {MOST_CHUNKS:,}: "
            "use larger chunks, or a part of the array"
        )


def check_tasks(count: float) -> None:
    if count > (limit := most_tasks.get()):
        raise LimitError(
            f"this takes at least {count:,.0f} tasks, but the limit is {limit:,}: "
            "raise daskblas.memory, or work on a part of the problem"
        )
