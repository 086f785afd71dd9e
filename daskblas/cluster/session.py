"""Values that stay in memory between many small runs: on a cluster's workers, or in this process.

`run.run` cannot serve an iteration: it keeps nothing, and optimises a whole graph for every call.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import dask
import dask.multiprocessing
import dask.threaded
from dask.task_spec import DataNode, Task
from distributed import wait

from daskblas.cluster.calls import new_series, submitting
from daskblas.cluster.machine import active_client, configured_get, refuse_asynchronous
from daskblas.cluster.run import afresh
from daskblas.errors import UsageError

# Vectors travel inside their tasks, so that the scheduler can repeat a task whose worker is lost.
_VECTORS_ARE_MEANT = {"distributed.admin.large-graph-warning-threshold": 2**62}


class Session:
    """Runs on the scheduler that is active when it is made. Tasks refer to kept values by their keys."""

    def __init__(self) -> None:
        refuse_asynchronous("an operator or an iterative solver")
        self.client, get = active_client(), configured_get()
        # A process pool would be sent everything that is kept, for every run.
        self._get = dask.threaded.get if get in (None, dask.multiprocessing.get) else get
        self._kept: dict[Any, Any] = {}
        self._series = new_series()

    def keep(self, graph: Any, keys: Sequence[Any]) -> dict[Any, Any]:
        """Compute `keys` of a Dask graph afresh. Returns, for each, the key under which it is kept."""
        if not keys:
            return {}
        tasks, names = afresh(graph, keys, self.client)
        kept = {key: names.get(key, key) for key in keys}
        values = self._run(tasks, list(kept.values()))
        if self.client is not None:
            wait(values)
            for future in values:
                if future.status == "error":
                    future.result()
        self._kept.update(zip(kept.values(), values, strict=True))
        return kept

    def compute(self, tasks: Sequence[Task]) -> list[Any]:
        """The values of `tasks`, which depend on nothing but what is kept. Their keys must be new."""
        graph, keys = {task.key: task for task in tasks}, [task.key for task in tasks]
        if self.client is None:
            needed = {key for task in tasks for key in task.dependencies}
            return self._run(graph | {key: DataNode(key, self._kept[key]) for key in needed}, keys)
        with dask.config.set(_VECTORS_ARE_MEANT):
            futures = self._run(graph, keys)
        return self.client.gather(futures)

    def take(self, key: Any) -> Any:
        """A kept value, which is then kept no longer."""
        value = self._kept.pop(key)
        return value if self.client is None else value.result()

    def release(self) -> None:
        self._kept = {}

    def _run(self, graph: Mapping[Any, Any], keys: list[Any]) -> list[Any]:
        """The values of `keys` or, on a cluster, their futures."""
        if self.client is None:
            return list(self._get(graph, keys))
        if self.client.status in ("closing", "closed"):
            raise UsageError("the client on which this operator ran is closed: call aslinearoperator again")
        with submitting(self.client, self._series):
            return list(self._get(graph, keys, sync=False))
