"""The time that a graph will take, and what that figure does not cover."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from dask.blockwise import Blockwise
from dask.core import istask
from dask.task_spec import DataNode, Task
from dask.utils import key_split

from daskblas.cluster.tags import Tag
from daskblas.core.machine import Machine
from daskblas.core.predict import Step, makespan, task_seconds
from daskblas.core.rates import Rates
from daskblas.storage.encoding import Encoding


def forecast(
    graph: Any, tags: Mapping[Any, Tag], machine: Machine, stores: set[str], encodings: Iterable[Encoding]
) -> tuple[float | None, list[str]]:
    """The seconds and their caveats, or None and why. `stores` are the kinds that the graph uses."""
    rates = machine.rates
    assert rates is not None
    if obstacles := _obstacles(tags, machine, rates, stores):
        return None, obstacles
    caveats = sorted({tag.work.caveat for tag in tags.values() if tag.work and tag.work.caveat})
    foreign, sent_bytes = _foreign(graph, tags)
    if foreign:
        caveats.append(f"the work in {foreign:,} of Dask's own tasks comes on top")
    if any(encoding.chunk.stages for encoding in encodings):
        caveats.append("compressed chunks are timed as if they were plain")
    if machine.slots > rates.slots:
        caveats.append(f"the rates of {rates.slots:,} slots are taken to hold for {machine.slots:,}")

    steps = _steps(graph.get_all_dependencies(), tags, rates, machine.slots)
    first_round = min(len(steps), machine.slots) * rates.scheduler_seconds
    seconds = max(first_round + makespan(steps, machine.slots), len(steps) * rates.scheduler_seconds)
    if rates.link_bytes_per_second is not None:  # to the scheduler, and on to a worker
        seconds += 2 * sent_bytes / rates.link_bytes_per_second
    return rates.call_seconds + seconds, caveats


def _obstacles(tags: Mapping[Any, Tag], machine: Machine, rates: Rates, stores: set[str]) -> list[str]:
    found = []
    if others := sorted(stores - {rates.store}):
        found.append(f"the rates are for {rates.store} storage, but the run uses {' and '.join(others)}")
    if machine.gpu_slots:
        found.append("the rates are not those of GPUs")
    if untimed := [key for key, tag in tags.items() if tag.cost and tag.cost.flops and tag.work is None]:
        routine = key_split(untimed[0]).split("-")[0]
        found.append(f"the time of {routine} cannot be told from the measured rates")
    return found


def _foreign(graph: Any, tags: Mapping[Any, Tag]) -> tuple[int, int]:
    """The number of Dask's own tasks, and the bytes of the arrays that lie in the graph itself."""
    tasks = nbytes = 0
    for layer in graph.layers.values():
        if isinstance(layer, Blockwise):
            tasks += len(layer)
            continue
        for node in (node for key, node in layer.items() if key not in tags):
            value = node.value if isinstance(node, DataNode) else node
            tasks += isinstance(value, Task) or (type(value) is tuple and istask(value))
            nbytes += getattr(value, "nbytes", 0)
    return tasks, nbytes


def _steps(needs: Mapping[Any, Any], tags: Mapping[Any, Tag], rates: Rates, slots: int) -> Sequence[Step]:
    places = {key: i for i, key in enumerate(dict.fromkeys([*tags, *needs]))}
    known: dict[Any, float] = {}
    steps = []
    for key in places:
        after = [places[x] for x in needs.get(key, ()) if x in places]
        if (tag := tags.get(key)) is None:
            steps.append(Step(rates.task_seconds, 0, after))
            continue
        seconds = rates.task_seconds
        if tag.cost is not None:
            kind = tag.cost, tag.work, tag.threads, 0 if tag.recycles or not tag.work else tag.memory
            seconds = known.get(kind) or known.setdefault(kind, task_seconds(rates, *kind))
        steps.append(
            Step(seconds, tag.priority, after, None if tag.affinity is None else int(tag.affinity * slots))
        )
    return steps
