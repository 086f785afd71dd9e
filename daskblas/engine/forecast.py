"""The time that a graph will take: its tasks, as the cost model prices them, played through on the slots."""

from __future__ import annotations

import functools
import heapq
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from dask.task_spec import DataNode, Task

from daskblas.cluster.tags import Tag
from daskblas.core.cost import seconds, task_seconds
from daskblas.core.machine import Machine
from daskblas.storage.encoding import Encoding


class TimedTask(NamedTuple):
    seconds: float
    priority: float
    after: Sequence[int]
    """The positions, among all tasks, of those that it needs."""
    slot: int | None = None
    """The only slot that may take it."""


def forecast(
    graph: Any, tags: Mapping[Any, Tag], machine: Machine, stores: set[str], encodings: Iterable[Encoding]
) -> tuple[float | None, list[str]]:
    """The seconds and what they leave out, or None and why. `stores` are the kinds that the graph uses."""
    rates, obstacles = machine.rates, []
    assert rates is not None
    if others := sorted(stores - {rates.store}):
        obstacles.append(f"the rates are for {rates.store} storage, but the run uses {' and '.join(others)}")
    if machine.gpu_slots:
        obstacles.append("the rates are not those of GPUs")
    if untimed := [key for key, tag in tags.items() if tag.cost and tag.cost.flops and tag.work is None]:
        name = untimed[0] if isinstance(untimed[0], str) else untimed[0][0]
        obstacles.append(f"the time of {name.split('-')[0]} cannot be told from the measured rates")
    if obstacles:
        return None, obstacles

    caveats = sorted({tag.work.caveat for tag in tags.values() if tag.work and tag.work.caveat})
    nodes = (node for layer in graph.layers.values() for key, node in layer.items() if key not in tags)
    untagged = [node.value if isinstance(node, DataNode) else node for node in nodes]
    in_tuples = sum(type(x) is tuple and any(map(callable, x[:1])) for x in untagged)  # Dask's older form
    if count := in_tuples + sum(isinstance(x, Task) for x in untagged):
        caveats.append(f"the work in {count:,} of Dask's own tasks comes on top")
    if any(encoding.chunk.stages for encoding in encodings):
        caveats.append("compressed chunks are timed as if they were plain")
    if machine.slots > rates.slots:
        caveats.append(f"the rates of {rates.slots:,} slots are taken to hold for {machine.slots:,}")

    tasks = _timed(graph.get_all_dependencies(), tags, machine)
    first_round = min(len(tasks), machine.slots) * rates.scheduler_seconds
    total = max(first_round + makespan(tasks, machine.slots), len(tasks) * rates.scheduler_seconds)
    if rates.link_bytes_per_second:  # arrays in the graph itself go to the scheduler, and on to a worker
        total += seconds(machine, sent=2 * sum(getattr(x, "nbytes", 0) for x in untagged))
    return rates.call_seconds + total, caveats


def _timed(needs: Mapping[Any, Any], tags: Mapping[Any, Tag], machine: Machine) -> list[TimedTask]:
    positions = {key: i for i, key in enumerate(dict.fromkeys([*tags, *needs]))}
    price, untagged, tasks = functools.cache(functools.partial(task_seconds, machine)), Tag(0, 0), []
    for key in positions:
        tag, after = tags.get(key, untagged), [positions[x] for x in needs.get(key, ()) if x in positions]
        fresh_bytes = tag.memory if tag.work and not tag.recycles else 0
        time = price(tag.cost, tag.work, tag.threads, fresh_bytes) if tag.cost else machine.task_seconds
        slot = None if tag.affinity is None else int(tag.affinity * machine.slots)
        tasks.append(TimedTask(time, tag.priority, after, slot))
    return tasks


def makespan(tasks: Sequence[TimedTask], slots: int) -> float:
    """The time until all are done, if a free slot always takes the most urgent task that is ready for it.

    >>> makespan([TimedTask(1, 0, []), TimedTask(2, 0, []), TimedTask(4, 0, [0])], slots=2)
    5.0
    """
    followers: list[list[int]] = [[] for _ in tasks]
    for i, task in enumerate(tasks):
        for before in task.after:
            followers[before].append(i)
    needs = [len(task.after) for task in tasks]
    ready: dict[int | None, list[tuple[float, int]]] = defaultdict(list)  # under None, those for any slot
    running: list[tuple[float, int, int]] = []
    idle, now = set(range(slots)), 0.0

    def start(slot: int) -> None:
        _, i = heapq.heappop(min(filter(None, (ready[slot], ready[None])), key=lambda queue: queue[0]))
        heapq.heappush(running, (now + tasks[i].seconds, i, slot))

    def release(released: list[int], affinities: set[int | None]) -> None:
        for i in released:
            heapq.heappush(ready[tasks[i].slot], (-tasks[i].priority, i))
            affinities.add(tasks[i].slot)
        for slot in [slot for slot in affinities if slot in idle and ready[slot]]:
            idle.remove(slot)
            start(slot)
        while idle and ready[None]:
            start(idle.pop())

    release([i for i, count in enumerate(needs) if not count], set())
    while running:
        now, done, slot = heapq.heappop(running)
        idle.add(slot)
        for i in followers[done]:
            needs[i] -= 1
        release([i for i in followers[done] if not needs[i]], {slot})
    return now
