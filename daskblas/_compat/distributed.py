"""Private names of distributed, and what daskblas does with a scheduler's underscore attributes."""

from __future__ import annotations

import inspect
import logging
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from typing import Any

import psutil
from distributed import Client

from daskblas._compat import Private

MEMORY_LIMIT = Private("distributed.system:MEMORY_LIMIT", "plans ignore a container's limit on memory")
APPLY_ANNOTATIONS = Private("distributed:Scheduler._apply_annotations", "operands lose their annotations")


def system_memory() -> int:
    return MEMORY_LIMIT.value or psutil.virtual_memory().total


def annotate(scheduler: Any, task: Any, annotations: Mapping[str, Any]) -> None:
    """Apply `annotations` to the scheduler's state of a task, as if they had come with its layer."""
    if (apply := APPLY_ANNOTATIONS.value) is not None:
        every = {**(task.annotations or {}), **annotations}
        apply(scheduler, [task], {name: {task.key: value} for name, value in every.items()})
        if "priority" in annotations:
            task.priority = (-annotations["priority"], *task.priority[1:])


def add_to_menu(application: Any, page: str) -> None:
    """Dask offers no way to, but all its Bokeh pages are given one list of the menu's entries."""
    for inner in application.applications:
        with suppress(AttributeError, LookupError):
            inner.applications["/status"].application.handlers[0]._func.args[1]["pages"].append(page)


def all_clients() -> list[Any]:
    """Those of this process, also the closed ones and those that are not the default."""
    return list(getattr(Client, "_instances", ()))


def after_each_connection(name: str, callback: Callable[[Any], None]) -> None:
    """Call callback(client) whenever a new `Client` of this process has started.

    The setting `distributed.client.preload` would do it too, but workers inherit that and may lack daskblas.
    """

    def extension(client: Any) -> None:
        def start(**options: Any) -> None:
            del client.start
            client.start(**options)
            callback(client)

        client.start = start

    with suppress(LookupError, TypeError):  # all clients share the default value of this argument
        inspect.signature(Client).parameters["extensions"].default[name] = extension


@contextmanager
def harmless(purpose: str) -> Iterator[None]:
    """For a block that relies on how the scheduler is built. A failure is logged, and stops no work."""
    try:
        yield
    except Exception:
        logging.getLogger("distributed.scheduler").exception("daskblas cannot %s on this scheduler", purpose)
