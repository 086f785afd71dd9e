"""A GPU's memory: the pool that it comes from, and the errors which say that it has run out."""

from __future__ import annotations

import importlib
import re
import sys

# With no room for a handle, cuBLAS and cuSPARSE say "not initialized", and cuSOLVER "internal error".
_NO_ROOM = re.compile(
    "cudaErrorMemoryAllocation|cudaErrorDevicesUnavailable|CUDA_ERROR_OUT_OF_MEMORY"
    "|CU(BLAS|SOLVER|SPARSE)_STATUS_(ALLOC_FAILED|NOT_INITIALIZED)|CUSOLVER_STATUS_INTERNAL_ERROR"
)


def is_out_of_memory(error: Exception) -> bool:
    """Only allocators raise `MemoryError`. Pinning, or making a context or a handle, raises a status."""
    return isinstance(error, MemoryError) or (
        isinstance(error, RuntimeError) and bool(_NO_ROOM.match(str(error)))
    )


def share_rmm_pool() -> None:
    """Let CuPy allocate from this process's RMM pool, which otherwise holds the memory that CuPy needs."""
    rmm = sys.modules.get("rmm")
    if rmm and not isinstance(rmm.mr.get_current_device_resource(), rmm.mr.CudaMemoryResource):
        cupy = importlib.import_module("cupy")
        cupy.cuda.set_allocator(importlib.import_module("rmm.allocators.cupy").rmm_cupy_allocator)
