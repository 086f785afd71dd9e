"""Private names of Dask that concern single tasks, and what runs them."""

from __future__ import annotations

import os
from collections.abc import Callable
from typing import Any

from dask.task_spec import Task

from daskblas._compat import Private

CONVERT_LEGACY_GRAPH = Private(
    "dask._task_spec:convert_legacy_graph", "tasks that are written as tuples are left to Dask as they are"
)
GET_SCHEDULER = Private("dask.base:get_scheduler", "work runs on the current Client, or else in threads")
CPU_COUNT = Private("dask.system:CPU_COUNT", "plans ignore a container's limit on cores")


def cpu_count() -> int:
    return CPU_COUNT.value or os.cpu_count() or 1


def followed_by(key: Any, task: Any, function: Callable[[Any], Any]) -> Task:
    """The task `function(task)`, which Dask still queues as one that loads data if `task` is one."""
    hint = {"_data_producer": True} if getattr(task, "data_producer", False) else {}
    return Task(key, function, task, **hint)


def is_blockwise_reshape(task: Any) -> bool:
    """Whether it is a task of `dask.array.reshape_blockwise`, which reshapes one block in C order."""
    function = getattr(task, "func", None)
    name = getattr(function, "__module__", None), getattr(function, "__name__", None)
    return name == ("dask.array.reshape", "_reshape_blockwise")
