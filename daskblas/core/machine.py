"""What the planners know of the workers."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Literal, TypeVar

from daskblas.core.rates import Rates
from daskblas.errors import BudgetError

T = TypeVar("T")
Device = Literal["auto", "cpu", "gpu"]

DEVICE_COPIES = 2
"""On a GPU a task takes at most this many times its planned memory: little there works in place."""
_TASKS_PER_MIXED_SLOT = 4
MOST_LANES = 16
"""A lane is one request to a store that is in flight."""
LONGEST_TASK_SECONDS = 240
"""Planners keep tasks shorter than this, at the machine's rates, since a kill loses the unfinished ones."""
ABOUT_AS_QUICK = 1.025
"""Times are not predicted better than this. A longer job must not take more memory for a smaller gain."""
_MOST_IN_FLIGHT = 2**29  # bytes; enough to fill any link, and the rest is better spent on the tile


@dataclass(frozen=True)
class Machine:
    """`slots` tasks run at once, each with `memory` bytes of arrays.

    A slot is one thread of one worker. The speeds are those of one slot, and `cost.seconds` prices work
    with them. They only rank plans against each other, so typical values serve if none were measured.
    """

    memory: int
    slots: int
    threads: int = 1
    """The cores that all tasks share."""
    flops_per_second: float = 40e9
    store_bytes_per_second: float = 200e6
    link_bytes_per_second: float = 400e6
    request_seconds: float = 1e-3
    step_seconds: float = 3e-4
    task_seconds: float = 5e-3
    device: Device = "cpu"
    gpu_slots: int = 0
    """How many of the slots have a GPU that tasks of this size fit."""
    larger: Machine | None = field(default=None, repr=False)
    """The slots that have more memory, for work that these are too small for."""
    rates: Rates | None = field(default=None, repr=False)
    shares_scratch: bool = field(default=True, repr=False)
    """False if some worker may not see the scratch, which is then used only where nothing else fits."""
    gpu_gains: bool = field(default=True, repr=False)
    """False for operands that are too small or too thin to be worth factoring on a GPU."""

    def with_rates(self, rates: Rates) -> Machine:
        return replace(
            self,
            rates=rates,
            flops_per_second=rates.flops_per_second("gemm"),
            store_bytes_per_second=1 / rates.read_byte.seconds,
            link_bytes_per_second=rates.link_bytes_per_second or self.link_bytes_per_second,
            request_seconds=rates.read_request.seconds,
            task_seconds=rates.task_seconds,
        )

    def for_stores(self, kinds: set[str]) -> Machine:
        """The machine for work on these kinds of store. Typical speeds replace those of another kind."""
        if self.rates is None or kinds <= {self.rates.store}:
            return self
        return replace(
            self,
            store_bytes_per_second=Machine.store_bytes_per_second,
            request_seconds=Machine.request_seconds,
        )

    @property
    def steady_device(self) -> Device:
        """One device for tasks that must all round alike, where "auto" would let each choose."""
        if self.device != "auto":
            return self.device
        return "gpu" if self.gpu_slots >= self.slots and self.gpu_gains else "cpu"

    def with_gpu_gain(self, gains: bool) -> Machine:
        return replace(self, gpu_gains=gains, larger=self.larger and self.larger.with_gpu_gain(gains))

    def balanced(self) -> Machine:
        """The machine to cut work for. If only some slots have GPUs, more tasks let those do more."""
        mixed = 0 < self.gpu_slots < self.slots
        return replace(self, slots=self.slots * _TASKS_PER_MIXED_SLOT, gpu_slots=0) if mixed else self

    def first_fit(self, plan: Callable[[Machine], T]) -> T:
        """`plan` for these slots or, if it refuses them, for the larger ones."""
        try:
            return plan(self)
        except BudgetError:
            if self.larger is None:
                raise
        return self.larger.first_fit(plan)

    def lanes(self, buffer_bytes: int) -> int:
        """How many requests of one reader or writer may be in flight, if each holds `buffer_bytes`."""
        return max(1, min(MOST_LANES, min(self.memory // 8, _MOST_IN_FLIGHT) // max(buffer_bytes, 1)))

    def blas_threads(self, tasks: int) -> int:
        """The threads for each of `tasks` tasks, so that together they use each core once."""
        return max(1, self.threads // max(1, min(tasks, self.slots)))

    @property
    def holdable_bytes(self) -> int:
        """How much of a lazy operand may wait in the workers' memory rather than in scratch."""
        return self.memory * self.slots // 4
