"""Running a graph to its end, with a progress bar, and adding up what its tasks measured."""

from __future__ import annotations

import threading
import uuid
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import dask.array as da
import dask.multiprocessing
import dask.threaded
from dask._task_spec import convert_legacy_graph
from dask.base import get_scheduler
from dask.blockwise import Blockwise
from dask.highlevelgraph import HighLevelGraph
from dask.task_spec import Alias, Task
from distributed.shuffle._core import P2PBarrierTask
from tqdm import tqdm

from daskblas.cluster.events import listening
from daskblas.cluster.machine import active_client
from daskblas.cluster.tags import Tag, TaggedTask
from daskblas.core.summary import Cost, work_of
from daskblas.core.trace import Event

Watchers = Mapping[Any, Callable[[Any], Any]]
"""By key, a function through which that task's value passes before any other task gets it."""

_BAR = "{desc} {percentage:3.0f}%|{bar}| {elapsed}<{remaining}"


def tags_in(graph: Any) -> dict[Any, Tag]:
    """The tags of a graph's tasks, by key."""
    layers = (layer for layer in graph.layers.values() if not isinstance(layer, Blockwise))
    return {k: task.tag for layer in layers for k, task in layer.items() if isinstance(task, TaggedTask)}


class Totals(Counter[str]):
    """The summed meters of a run, and the last event of each attempt at its tasks."""

    attempts: tuple[Event, ...] = ()


class _Tally:
    """The latest counts of every attempt at the tasks of one run."""

    def __init__(self, costs: Mapping[str, Cost]) -> None:
        self._planned = {key: work_of(cost._asdict()) + 1 for key, cost in costs.items()}
        self._progress: dict[str, float] = {}
        self._attempts: dict[str, Event] = {}
        self._lock = threading.Lock()
        self.bar = tqdm(
            total=sum(self._planned.values()),
            desc="daskblas",
            bar_format=_BAR,
            disable=None if costs else True,
        )

    def __call__(self, event: Event) -> None:
        key = event["key"]
        if (planned := self._planned.get(key)) is None:
            return
        with self._lock:
            if not self._attempts.get(event["attempt"], event)["ended"] or event["ended"]:
                self._attempts[event["attempt"]] = event
            before = self._progress.get(key, 0)
            self._progress[key] = max(
                before, planned if event["done"] else min(planned, work_of(event["counts"]))
            )
            self.bar.update(min(self._progress[key] - before, self.bar.total - self.bar.n))

    def totals(self) -> Totals:
        totals = Totals()
        with self._lock:
            events = list(self._attempts.values())
        for event in events:
            totals.update(event["counts"])
        totals["peak_bytes"] = int(max((event["counts"].get("peak_bytes", 0) for event in events), default=0))
        totals["tasks"] = len({event["key"] for event in events})
        totals["retries"] += len(events) - totals["tasks"]
        totals.attempts = tuple(events)
        return totals


def run(
    graph: Any, keys: Sequence[Any], tags: Mapping[Any, Tag], watchers: Watchers | None = None
) -> tuple[list[Any], Totals]:
    """Compute `keys` on the active scheduler: their values, and the summed meters of the tasks in `tags`."""
    get, client = get_scheduler(), active_client()
    if get is None or get is dask.multiprocessing.get:  # meters cannot leave a process pool
        get = dask.threaded.get
    tasks, names = afresh(graph, keys, client, watchers)
    tally = _Tally({str(names.get(key, key)): tag.cost for key, tag in tags.items() if tag.cost is not None})
    with tally.bar, listening(client, tally):
        values = get(tasks, [names.get(key, key) for key in keys])
    return list(values), tally.totals()


def afresh(
    graph: Any, keys: Sequence[Any], client: Any, watchers: Watchers | None = None
) -> tuple[Mapping[Any, Any], dict[Any, Any]]:
    """The optimised tasks for `keys`, and the new names of those that were renamed."""
    tasks = da.optimize(graph, [*keys, *(watchers or ())])
    if watchers or isinstance(tasks, HighLevelGraph):  # as it is if fusion is turned off
        tasks = convert_legacy_graph(dict(tasks))
        for key, watcher in (watchers or {}).items():
            task = tasks[key]
            # Fusing a chain leaves an alias under its last key.
            if isinstance(task, Alias) and isinstance(tasks.get(task.target), Task):
                key, task = task.target, tasks[task.target]
            tasks[key] = Task(key, watcher, task, _data_producer=task.data_producer)
    if names := {} if client is None else _fresh_names(tasks):
        tasks = {names[key]: task.substitute(names, key=names[key]) for key, task in tasks.items()}
    return tasks, names


def _fresh_names(tasks: Mapping[Any, Any]) -> dict[Any, Any]:
    """A name outlives a change to the stored data, so a cluster must not answer from what it remembers.

    Futures keep their names, and so does a shuffle, which finds its tasks by them.
    """
    if any(isinstance(task, P2PBarrierTask) for task in tasks.values()):
        return {}
    salt = uuid.uuid4().hex

    def fresh(key: Any) -> Any:
        return (f"{key[0]}-{salt}", *key[1:]) if isinstance(key, tuple) else f"{key}-{salt}"

    return {
        key: key if (isinstance(task, Alias) and task.target == key) else fresh(key)
        for key, task in tasks.items()
    }
