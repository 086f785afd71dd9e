"""The cost model: how long work takes. The planners and `explain` both ask this module.

`seconds` is the price of an amount of work. A planner calls it on the totals of each candidate plan.
`task_seconds` calls it for each phase of one task, and lets the phases overlap as they do on a worker;
engine/forecast.py plays a whole graph through with those times. docs/scaling.md has the reasoning.
"""

from __future__ import annotations

import math
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from daskblas.core.machine import Machine
from daskblas.core.rates import Price
from daskblas.core.summary import Cost

GPU_FLOPS_PER_SECOND = 2e12
"""Between cards for games and for data centres, in double precision."""
BUS_BYTES_PER_SECOND = 10e9
GPU_LATENCY_SECONDS = 1e-3
"""What a task spends on buffers, launches and waiting for streams, whatever its size."""


def seconds(
    machine: Machine,
    *,
    flops: Any = 0,
    stored: Any = 0,
    sent: Any = 0,
    requests: Any = 0,
    steps: Any = 0,
    tasks: Any = 0,
) -> Any:
    """The time that one slot takes to do all of this, one thing after another.

    `stored` bytes go to or come from a store, and `sent` bytes pass between workers. `steps` are turns of a
    loop inside a task. Each amount is a number, or an array with one entry for each candidate plan.

    >>> seconds(Machine(memory=10**9, slots=2), flops=80e9, stored=100e6)
    2.5
    """
    return (
        flops / machine.flops_per_second
        + stored / machine.store_bytes_per_second
        + sent / machine.link_bytes_per_second
        + requests * machine.request_seconds
        + steps * machine.step_seconds
        + tasks * machine.task_seconds
    )


def gpu_gains(flops: float, nbytes: float, threads: int = 1) -> bool:
    """Whether a typical GPU does this work sooner than `threads` cores, if `nbytes` must cross the bus.

    >>> [gpu_gains(2 * n**3, 3 * 8 * n**2) for n in (100, 1000)]
    [False, True]
    """
    on_gpu = GPU_LATENCY_SECONDS + nbytes / BUS_BYTES_PER_SECOND + flops / GPU_FLOPS_PER_SECOND
    return on_gpu < flops / (threads * Machine.flops_per_second)


def task_gains_on_gpu(cost: Cost | None, memory: int, threads: int) -> bool:
    """If its flops are not known, a task counts as the product of float64 squares that fills its `memory`."""
    if cost is None or not cost.flops:
        return gpu_gains(2 * (memory / 24) ** 1.5, memory, threads)
    moved = cost.bytes_read + cost.bytes_received + cost.bytes_written + cost.bytes_evaluated
    # A cost lacks a result that stays in memory. A task that moves nothing has its matrix on the device.
    return gpu_gains(cost.flops, moved and max(moved, memory), threads)


def factoring_gains_on_gpu(shape: tuple[float, ...], item_bytes: int) -> bool:
    """For a matrix that goes there once, and a factor of its size that returns. Unknown sizes count as large.

    >>> [factoring_gains_on_gpu(shape, 8) for shape in [(200, 200), (10**8, 8), (10**5, 128)]]
    [False, False, True]
    """
    size = math.prod(shape)
    return math.isnan(size) or gpu_gains(2 * size * min(shape[-2:], default=1), 2 * size * item_bytes)


class KernelCall(NamedTuple):
    """Which kernel does the flops of a task's `Cost`, and how much of its traffic overlaps with them."""

    kernel: str
    """One of `rates.KERNELS`."""
    size: int
    """The size on which the kernel's rate depends, such as the depth of a product."""
    single: bool
    """Whether it computes in single precision."""
    reads: int = 1
    """The task reads in this many turns, one after the other."""
    read_ahead: float = 0.0
    """The share of its reading that goes on beside the kernel."""
    write_behind: float = 0.0
    """The share of the kernel's time in which its writing goes on."""
    caveat: str = ""
    """What the kernel's rate does not cover."""


def is_single(dtype: np.dtype[Any]) -> bool:
    return dtype.char in "efF"


def task_seconds(
    machine: Machine, cost: Cost, call: KernelCall | None, threads: int, fresh_bytes: int
) -> float:
    """The time of one task on a machine with measured rates. It is the first to touch `fresh_bytes`."""
    rates, call = machine.rates, call or KernelCall("gemm", 1, False)  # without a call it has no flops
    assert rates is not None
    speed = rates.flops_per_second(call.kernel, call.size, call.single) * min(threads, rates.blas_threads)
    kernel = seconds(replace(machine, flops_per_second=speed), flops=cost.flops)

    def moving(nbytes: int, byte: Price, requests: float, request: Price, turns: int) -> Price:
        store = replace(machine, store_bytes_per_second=1 / byte.seconds, request_seconds=request.seconds)
        # However few requests a turn has, it waits for one answer.
        waiting = max(seconds(store, requests=requests), min(turns, requests) * rates.latency_seconds)
        cpu_seconds = nbytes * byte.cpu_seconds + requests * request.cpu_seconds
        return Price(seconds(store, stored=nbytes) + waiting, cpu_seconds)

    # A cost does not tell the two kinds of request apart, so they are taken to go by the bytes.
    puts = cost.requests * cost.bytes_written / max(cost.bytes_read + cost.bytes_written, 1)
    fetching = moving(cost.bytes_read, rates.read_byte, cost.requests - puts, rates.read_request, call.reads)
    writing = moving(cost.bytes_written, rates.write_byte, puts, rates.write_request, 1)
    evaluated = cost.bytes_evaluated + cost.bytes_received  # what arrives is copied into place
    reading = Price(*(x + evaluated * y for x, y in zip(fetching, rates.elementwise_byte, strict=True)))

    # Dask brings all dependencies before the task starts.
    sent = cost.bytes_received * (1 - 1 / rates.slots) if rates.link_bytes_per_second else 0
    starting = seconds(machine, tasks=1, sent=sent) + fresh_bytes / rates.fresh_bytes_per_second
    before = (1 - call.read_ahead) * reading.seconds
    during = max(kernel + call.read_ahead * reading.cpu_seconds, call.read_ahead * reading.seconds)
    after = max(writing.seconds - call.write_behind * during, min(writing))
    return starting + before + during + after
