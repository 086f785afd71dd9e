"""How much of a worker's memory its tasks may use."""

from __future__ import annotations

from typing import Any

from daskblas._compat.distributed import system_memory
from daskblas.core.summary import format_bytes
from daskblas.errors import BudgetError

# Under names of their own, so that no resource of a user's changes its meaning.
RESOURCE, GPU_RESOURCE = "DASKBLAS_MEMORY", "DASKBLAS_GPU_MEMORY"
OWNERS_GPU_RESOURCE = "GPU_MEMORY"

_SPILL_FRACTION = 0.7  # Dask's defaults: above this share of its limit a worker spills,
PAUSE_FRACTION = 0.8  # and above this one it starts no task
_PROCESS_BYTES = 200_000_000  # the interpreter, the libraries and BLAS's own buffers
_DEVICE_FRACTION = 0.8  # above this share of a GPU's memory, dask-cuda spills
_CONTEXT_BYTES = 500_000_000  # CUDA's context, and the workspaces of its libraries


def limit_of(reported: int | None, neighbours: int = 1) -> int:
    """A worker without a limit shares its machine with its `neighbours`."""
    return reported or system_memory() // max(neighbours, 1)


def usable_bytes(limit: int) -> int:
    """What the tasks of a worker may hold together without making it spill."""
    return int(max(_SPILL_FRACTION * limit - _PROCESS_BYTES, limit / 8))


def usable_device_bytes(total: int) -> int:
    """What the tasks of a worker may hold together on its GPU."""
    return int(max(_DEVICE_FRACTION * total - _CONTEXT_BYTES, total / 2))


def check_fits(needed: int, limit: int | None, worker: Any) -> None:
    if limit and needed > PAUSE_FRACTION * limit:
        raise BudgetError(
            f"a task needs {format_bytes(needed)}, but {worker} has a memory limit of {format_bytes(limit)}: "
            "lower daskblas.memory, use smaller chunks, or create the client before the result",
            needed,
        )
