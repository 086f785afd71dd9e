"""Tasks that carry their priority, memory and planned cost with them.

Layer annotations are lost when Dask optimises an array's graph. A field of the task itself survives every
route to the scheduler, where a plugin applies it; without the plugin it is ignored, so nothing can hang.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

from dask.task_spec import Task
from distributed import get_worker

from daskblas.cluster.events import reporting
from daskblas.cluster.frames import guard_profiler
from daskblas.cluster.memory import GPU_RESOURCE, check_fits
from daskblas.core.cost import KernelCall, task_gains_on_gpu
from daskblas.core.machine import Device
from daskblas.core.summary import Cost
from daskblas.kernels.buffers import drop_spare_buffers
from daskblas.kernels.cpu.threads import blas_threads_at_most
from daskblas.kernels.dispatch import run_on

EAGER = 0.5
"""The priority of tasks that free memory. All lie within ±0.5, so that a user's own outrank them."""


def in_turn(position: int, count: int) -> float:
    """The priority of tasks that fill memory: in order, and after whatever can use their results."""
    return -0.5 * (position + 1) / count


@dataclass(frozen=True)
class Tag:
    priority: float
    memory: int
    cost: Cost | None = None
    """None for a task that only hands data on, and is not metered."""
    threads: int = 1
    recycles: bool = False
    """Whether it takes its large buffers from `kernels.buffers`, and so leaves room for the spare ones."""
    affinity: float | None = None
    """A place from 0 to 1 along the threads of all workers. Tasks with the same run on one worker."""
    device: Device | None = None
    """Where its kernels run. A `Graph` fills in its own; otherwise None means the host.

    With "auto", they run on the worker's GPU if it has one and the cost model says that this gains.
    """
    work: KernelCall | None = None
    """Without it, the time of a task that has flops cannot be predicted."""
    alone: bool = False
    """No other task may lower its `threads`, which would change its rounding or halve its speed."""
    scratch: str | None = None
    """The name of its graph's scratch folder, which must stay while a scheduler knows the task."""
    shapes: str = ""
    """The names, shapes and dtypes of its routine's operands, for the dashboard."""


class TaggedTask(Task):
    tag: Tag
    __slots__ = ("tag",)

    def __init__(self, key: Any, func: Callable[..., Any], /, *args: Any, tag: Tag, **kwargs: Any) -> None:
        super().__init__(key, func, *args, **kwargs)
        self.tag = tag

    @property
    def block_fusion(self) -> bool:
        return True

    def copy(self) -> TaggedTask:
        return TaggedTask(self.key, self.func, *self.args, tag=self.tag, **self.kwargs)

    def __dask_tokenize__(self) -> Any:
        """The key hashes the recipe and the plan, which is all that decides the task's value."""
        return "TaggedTask", self.key, sorted(map(str, self.dependencies))

    def __call__(self, values: Any = ()) -> Any:
        device, threads = self.tag.device or "cpu", self.tag.threads
        try:
            worker = get_worker()
        except ValueError:
            worker = None
        else:
            guard_profiler()
            check_fits(self.tag.memory, worker.memory_manager.memory_limit, f"worker {worker.name}")
            if device == "auto" and worker.state.total_resources.get(GPU_RESOURCE) == 0:
                device = "cpu"
            threads = min(threads, worker.state.nthreads)
        if device == "auto" and not task_gains_on_gpu(self.tag.cost, self.tag.memory, threads):
            device = "cpu"
        if not self.tag.recycles:
            drop_spare_buffers()
        task = partial(run_on, device, self.tag.memory, partial(super().__call__, values))
        if self.tag.cost is None:
            return task()
        with reporting(self.key, worker), blas_threads_at_most(threads, self.tag.alone):
            return task()


def tag_of(task: Any) -> Tag | None:
    """An array that is passed to a delayed function has each of its tasks wrapped in another."""
    if type(task) is Task and len(task.args) == 1:
        task = task.args[0]
    return task.tag if isinstance(task, TaggedTask) else None
