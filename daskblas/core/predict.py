"""The time of a task, and of a graph of tasks, from measured rates. docs/scaling.md has the reasoning."""

from __future__ import annotations

import heapq
from collections import defaultdict
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from daskblas.core.rates import Price, Rates
from daskblas.core.summary import Cost


class KernelCall(NamedTuple):
    """How a task goes through the amounts of its `Cost`."""

    kernel: str
    """One of `rates.KERNELS`."""
    size: int
    """What the kernel's rate depends on."""
    single: bool
    """Whether it computes in single precision."""
    reads: int = 1
    """It reads in this many turns, one after the other."""
    read_ahead: float = 0.0
    """The share of its reading that goes on beside the kernel."""
    write_behind: float = 0.0
    """The share of the kernel's time in which its writing goes on."""
    caveat: str = ""
    """What the kernel's rate does not cover."""


def is_single(dtype: np.dtype[Any]) -> bool:
    return dtype.char in "efF"


def task_seconds(rates: Rates, cost: Cost, work: KernelCall | None, threads: int, fresh_bytes: int) -> float:
    """`fresh_bytes` is the memory that the task touches for the first time."""
    work = work or KernelCall("gemm", 1, False)  # it has no flops
    kernel = cost.flops / rates.flops_per_second(work.kernel, work.size, work.single)
    kernel /= min(threads, rates.blas_threads)

    # A cost does not tell the two kinds of request apart, so they are taken to go by the bytes.
    puts = cost.requests * cost.bytes_written / max(cost.bytes_read + cost.bytes_written, 1)
    gets = cost.requests - puts
    fetching = _moving(rates, cost.bytes_read, rates.read_byte, gets, rates.read_request, work.reads)
    writing = _moving(rates, cost.bytes_written, rates.write_byte, puts, rates.write_request, 1)
    evaluated = cost.bytes_evaluated + cost.bytes_received  # what arrives is copied into place
    reading = Price(*(x + evaluated * y for x, y in zip(fetching, rates.elementwise_byte, strict=True)))

    alone = rates.task_seconds + fresh_bytes / rates.fresh_bytes_per_second
    if rates.link_bytes_per_second is not None:  # Dask brings all dependencies before the task starts
        alone += cost.bytes_received * (1 - 1 / rates.slots) / rates.link_bytes_per_second
    before = (1 - work.read_ahead) * reading.seconds
    during = max(kernel + work.read_ahead * reading.cpu_seconds, work.read_ahead * reading.seconds)
    after = max(writing.seconds - work.write_behind * during, min(writing))
    return alone + before + during + after


def _moving(rates: Rates, nbytes: int, byte: Price, requests: float, request: Price, turns: int) -> Price:
    """However few requests a turn has, it waits for one answer."""
    waiting = max(requests * request.seconds, min(turns, requests) * rates.latency_seconds)
    return Price(nbytes * byte.seconds + waiting, nbytes * byte.cpu_seconds + requests * request.cpu_seconds)


class Step(NamedTuple):
    seconds: float
    priority: float
    after: Sequence[int]
    """The places, among all steps, of those that it needs."""
    slot: int | None = None
    """The only slot that may take it."""


def makespan(steps: Sequence[Step], slots: int) -> float:
    """The time until all are done, if a free slot always takes the most urgent step that is ready for it.

    >>> makespan([Step(1, 0, []), Step(2, 0, []), Step(4, 0, [0])], slots=2)
    5.0
    """
    followers: list[list[int]] = [[] for _ in steps]
    for i, step in enumerate(steps):
        for before in step.after:
            followers[before].append(i)
    needs = [len(step.after) for step in steps]
    ready: dict[int | None, list[tuple[float, int]]] = defaultdict(list)
    running: list[tuple[float, int, int]] = []
    idle, now = set(range(slots)), 0.0

    def start(slot: int) -> None:
        _, i = heapq.heappop(min(filter(None, (ready[slot], ready[None])), key=lambda queue: queue[0]))
        heapq.heappush(running, (now + steps[i].seconds, i, slot))

    def release(released: list[int], affinities: set[int | None]) -> None:
        for i in released:
            heapq.heappush(ready[steps[i].slot], (-steps[i].priority, i))
            affinities.add(steps[i].slot)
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
