"""Values that stay in memory between many small runs: on a cluster's workers, or in this process."""

from __future__ import annotations

import itertools
import uuid
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any

import dask
import dask.multiprocessing
import dask.threaded
from dask.base import get_scheduler
from dask.task_spec import DataNode, Task
from distributed import Client, wait

from daskblas.cluster.machine import active_client, fit_workers, refuse_asynchronous
from daskblas.cluster.run import afresh
from daskblas.errors import UsageError

# Vectors travel inside their tasks, so that the scheduler can repeat a task whose worker is lost.
_VECTORS_ARE_MEANT = {"distributed.admin.large-graph-warning-threshold": 2**62}
_SECONDS_BETWEEN_CHECKS = 1


class Session:
    """Runs on the scheduler that is active when it is made. Tasks refer to kept values by their keys."""

    def __init__(self) -> None:
        refuse_asynchronous("an operator or an iterative solver")
        self.client = active_client()
        get = get_scheduler()
        # A process pool would be sent everything that is kept, for every run.
        self._get = dask.threaded.get if get in (None, dask.multiprocessing.get) else get
        self._kept: dict[Any, Any] = {}

    def keep(self, graph: Any, keys: Sequence[Any]) -> dict[Any, Any]:
        """Compute `keys` of a Dask graph afresh. Returns, for each, the key under which it is kept."""
        if not keys:
            return {}
        tasks, names = afresh(graph, keys, self.client)
        kept = {key: names.get(key, key) for key in keys}
        wanted = list(kept.values())
        self._hold(wanted, self._run(tasks, wanted, **({} if self.client is None else {"sync": False})))
        return kept

    def spread(self, tasks: Sequence[Task]) -> list[Any]:
        """Compute `tasks` evenly over the workers' threads. Returns the keys under which they are kept."""
        named = _renamed(tasks)
        values: list[Any] | None
        if self.client is None:
            values = self.compute(list(named.values()))
        elif (values := self._placed(self.client, named)) is None:
            named = _renamed(tasks)
            values = self._run(named, list(named), sync=False)
        self._hold(list(named), values)
        return list(named)

    def _placed(self, client: Client, tasks: Mapping[Any, Task]) -> list[Any] | None:
        """The futures of `tasks`, finished on one thread after another; None if a worker leaves meanwhile.

        Dask never wakes a waiting task whose worker is gone, even if it allows other workers. So no task may
        keep its place: it would wait for ever when its result is lost.
        """
        threads = {worker["address"]: worker["nthreads"] for worker in fit_workers(client)}
        slots = sorted((i, worker) for worker, count in threads.items() for i in range(count))
        if not slots:
            return None
        futures = [
            self._run({key: task}, [key], sync=False, workers=[worker], allow_other_workers=True)[0]
            for (key, task), (_, worker) in zip(tasks.items(), itertools.cycle(slots))
        ]
        finished = False
        while not finished:
            with suppress(TimeoutError):
                wait(futures, timeout=_SECONDS_BETWEEN_CHECKS)
                client.sync(client.scheduler.set_restrictions, worker=dict.fromkeys(tasks))
                finished = True
            if not threads.keys() <= client.nthreads().keys():
                return None
        return futures

    def compute(self, tasks: Sequence[Task]) -> list[Any]:
        """The values of `tasks`, which depend on nothing but what is kept. Their keys must be new."""
        graph, keys = {task.key: task for task in tasks}, [task.key for task in tasks]
        if self.client is None:
            needed = {key for task in tasks for key in task.dependencies}
            return self._run(graph | {key: DataNode(key, self._kept[key]) for key in needed}, keys)
        with dask.config.set(_VECTORS_ARE_MEANT):
            futures = self._run(graph, keys, sync=False)
        return self.client.gather(futures)

    def take(self, key: Any) -> Any:
        """A kept value, which is then kept no longer."""
        value = self._kept.pop(key)
        return value if self.client is None else value.result()

    def release(self, but: Sequence[Any] = ()) -> None:
        self._kept = {key: self._kept[key] for key in but}

    def _run(self, graph: Mapping[Any, Any], keys: list[Any], **options: Any) -> list[Any]:
        if self.client is not None and self.client.status in ("closing", "closed"):
            raise UsageError("the client on which this operator ran is closed: call aslinearoperator again")
        return list(self._get(graph, keys, **options))

    def _hold(self, keys: Sequence[Any], values: Sequence[Any]) -> None:
        if self.client is not None:
            wait(values)
            for future in values:
                if future.status == "error":
                    future.result()
        self._kept.update(zip(keys, values, strict=True))


def _renamed(tasks: Sequence[Task]) -> dict[Any, Task]:
    """A cluster remembers the place and the failure of an earlier attempt at a key."""
    keys = [f"{task.key}-{uuid.uuid4().hex}" for task in tasks]
    return {key: task.substitute({}, key=key) for key, task in zip(keys, tasks, strict=True)}
