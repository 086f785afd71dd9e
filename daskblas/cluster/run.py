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
from dask.highlevelgraph import HighLevelGraph
from dask.task_spec import Alias, Task
from tqdm import tqdm

from daskblas._compat.tasks import CONVERT_LEGACY_GRAPH, followed_by
from daskblas.cluster.calls import submitting
from daskblas.cluster.events import listening, planned_work, work_done
from daskblas.cluster.machine import active_client, configured_get
from daskblas.cluster.tags import Tag, TaggedTask
from daskblas.core.trace import Event
from daskblas.errors import UsageError

Watchers = Mapping[Any, Callable[[Any], Any]]
"""By key, a function through which that task's value passes before any other task gets it."""

_BAR = "{desc} {percentage:3.0f}%|{bar}| {elapsed}<{remaining}"


def tags_in(graph: Any) -> dict[Any, Tag]:
    """The tags of a graph's tasks, by key. Layers that make their tasks on demand have none."""
    layers = (layer for layer in graph.layers.values() if layer.is_materialized())
    return {k: task.tag for layer in layers for k, task in layer.items() if isinstance(task, TaggedTask)}


class Totals(Counter[str]):
    """The summed meters of a run, and the last event of each attempt at its tasks."""

    attempts: tuple[Event, ...] = ()


def _added_up(attempts: Sequence[Event]) -> Totals:
    totals = Totals()
    for event in attempts:
        totals.update(event["counts"])
    totals["peak_bytes"] = int(max((event["counts"].get("peak_bytes", 0) for event in attempts), default=0))
    totals["tasks"] = len({event["key"] for event in attempts})
    totals["retries"] += len(attempts) - totals["tasks"]
    totals.attempts = tuple(attempts)
    return totals


def run(
    graph: Any, keys: Sequence[Any], tags: Mapping[Any, Tag], watchers: Watchers | None = None
) -> tuple[list[Any], Totals]:
    """Compute `keys` on the active scheduler: their values, and the summed meters of the tasks in `tags`."""
    get, client = configured_get(), active_client()
    if get is None or get is dask.multiprocessing.get:  # meters cannot leave a process pool
        get = dask.threaded.get
    tasks, names = afresh(graph, keys, client, watchers)
    planned = {
        str(names.get(k, k)): planned_work(tag.cost) for k, tag in tags.items() if tag.cost is not None
    }
    done, lock = dict.fromkeys(planned, 0.0), threading.Lock()
    attempts: dict[str, Event] = {}
    bar = tqdm(
        total=sum(planned.values()), desc="daskblas", bar_format=_BAR, disable=None if planned else True
    )

    def record(event: Event) -> None:
        if (key := event["key"]) in planned:
            with lock:
                # With two clients of one cluster each event comes twice, and an early one may come last.
                if event["ended"] or not attempts.get(event["attempt"], event)["ended"]:
                    attempts[event["attempt"]] = event
                before, done[key] = done[key], max(done[key], work_done(event, planned[key]))
                bar.update(min(done[key] - before, bar.total - bar.n))

    with bar, listening(client, record), submitting(client):
        values = get(tasks, [names.get(key, key) for key in keys])
    with lock:
        return list(values), _added_up(list(attempts.values()))


def afresh(
    graph: Any, keys: Sequence[Any], client: Any, watchers: Watchers | None = None
) -> tuple[Mapping[Any, Any], dict[Any, Any]]:
    """The optimised tasks for `keys`, and the new names of those that were renamed."""
    tasks = da.optimize(graph, [*keys, *(watchers or ())])
    if isinstance(tasks, HighLevelGraph):  # fusion is turned off, and some tasks may still be tuples
        if (convert := CONVERT_LEGACY_GRAPH.value) is None:
            raise UsageError("with the installed Dask, daskblas needs optimization.fuse.active on")
        tasks = convert(dict(tasks))
    for key, watcher in (watchers or {}).items():
        task = tasks[key]
        # Fusing a chain leaves an alias under its last key.
        if isinstance(task, Alias) and isinstance(tasks.get(task.target), Task):
            key, task = task.target, tasks[task.target]
        tasks[key] = followed_by(key, task, watcher)
    if names := {} if client is None else _fresh_names(tasks):
        tasks = {names[key]: task.substitute(names, key=names[key]) for key, task in tasks.items()}
    return tasks, names


def _fresh_names(tasks: Mapping[Any, Any]) -> dict[Any, Any]:
    """A name outlives a change to the stored data, so a cluster must not answer from what it remembers.

    Futures keep their names, and so does a shuffle, which finds its tasks by them.
    """
    if any(kind.__module__.startswith("distributed.shuffle") for kind in set(map(type, tasks.values()))):
        return {}
    salt = uuid.uuid4().hex

    def fresh(key: Any) -> Any:
        return (f"{key[0]}-{salt}", *key[1:]) if isinstance(key, tuple) else f"{key}-{salt}"

    return {
        key: key if (isinstance(task, Alias) and task.target == key) else fresh(key)
        for key, task in tasks.items()
    }
