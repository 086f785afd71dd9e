"""Ending a task whose result nobody wants any more, at its next read or write.

Dask cannot interrupt a thread. Without this, the tasks of an interrupted run, and the first attempt at an
overdue task, would go on for minutes: in the way of other tasks, and writing to places that are gone.
"""

from __future__ import annotations

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import Context, ContextVar, copy_context

Check = Callable[[], None]
"""Raises if the task is unwanted."""

finders: set[Callable[[], Check | None]] = set()
"""Each gives the check for the task that the calling thread runs, if it knows of one."""

_check: ContextVar[Check | None] = ContextVar("daskblas_check", default=None)


class HaltedError(Exception):
    """The run that this task belongs to has ended."""


def _current() -> Check | None:
    return next(filter(None, (find() for find in finders)), None) or _check.get()


def halt_if_unwanted() -> None:
    if (check := _current()) is not None:
        check()


def task_context() -> Context:
    """The context for a thread that works for the calling task."""
    context = copy_context()
    context.run(_check.set, _current())
    return context


@contextmanager
def halting_threads() -> Iterator[None]:
    """Tasks that Dask's thread pool starts within the block are unwanted after it."""
    ended = threading.Event()

    def check() -> None:
        if ended.is_set():
            raise HaltedError

    token = _check.set(check)
    try:
        yield
    finally:
        _check.reset(token)
        ended.set()
