"""A strict stand-in for the part of CuPy that daskblas uses, on NumPy.

It refuses host operands, counts transfers, has a memory cap, fills new memory with rubbish, checks the
order of work on different streams, and runs CUDA source as C++. `test_cupy_interface` holds its names and
arguments against the real package.
"""

import math
import sys
from contextlib import contextmanager
from importlib.machinery import ModuleSpec
from importlib.util import module_from_spec
from types import SimpleNamespace
from unittest import mock

import dask

from daskblas.core import cost
from daskblas.kernels import dispatch
from tests.standin import arrays, device, libraries, rawkernel

MODULES = {
    "cupy": {
        "ndarray": arrays.ndarray,
        "empty": arrays.empty,
        "zeros": arrays.zeros,
        "asarray": arrays.asarray,
        "RawKernel": rawkernel.RawKernel,
    },
    "cupy.cublas": {"gemm": libraries.gemm, "syrk": libraries.syrk},
    "cupy.linalg": {"qr": libraries.qr, "cholesky": libraries.cholesky},
    "cupy.cuda": {
        "Stream": device.Stream,
        "set_allocator": device.set_allocator,
        "get_current_stream": device.get_current_stream,
        "PinnedMemory": device.PinnedMemory,
        "PinnedMemoryPointer": device.PinnedMemoryPointer,
    },
    "cupy.cuda.runtime": {"memGetInfo": device.memGetInfo},
    "cupyx": {"errstate": libraries.errstate},
    "cupyx.scipy": {},
    "cupyx.scipy.sparse": {"csr_matrix": libraries.csr_matrix},
    "cupyx.scipy.linalg": {"solve_triangular": libraries.solve_triangular, "lu_factor": libraries.lu_factor},
}


def install(memory=2**30, always_gains=True):
    """Give this process a new GPU of `memory` bytes. If it `always_gains`, "auto" sends it any task."""
    if always_gains:
        cost.GPU_LATENCY_SECONDS = -math.inf
    device.gpu = device.Gpu(memory)
    for name, members in MODULES.items():
        module = sys.modules[name] = module_from_spec(ModuleSpec(name, None))
        vars(module).update(members)
        parent, _, last = name.rpartition(".")
        if parent:
            setattr(sys.modules[parent], last, module)
    dispatch._opened.cache_clear()


@contextmanager
def installed(memory=2**30, always_gains=True):
    """The GPU, opened and with its counts at zero."""
    before = {name: sys.modules.get(name) for name in MODULES}
    latency = cost.GPU_LATENCY_SECONDS
    install(memory, always_gains)
    try:
        dispatch.local_gpu()
        device.gpu.counts.clear()
        device.gpu.peak = 0
        with dask.config.set({"daskblas.device": "auto"}):
            yield device.gpu
        assert not device.gpu.faults
    finally:
        cost.GPU_LATENCY_SECONDS = latency
        for name, module in before.items():
            if module is None:
                del sys.modules[name]
            else:
                sys.modules[name] = module
        dispatch._opened.cache_clear()


def rmm(pool_bytes):
    """RMM as dask-cuda sets it up for `rmm_pool_size`, or as it is when only imported."""
    device.gpu.pool = pool_bytes
    plain = type("CudaMemoryResource", (), {})
    mr = SimpleNamespace(
        CudaMemoryResource=plain, get_current_device_resource=object if pool_bytes else plain
    )
    allocators = SimpleNamespace(rmm_cupy_allocator=device.RMM_ALLOCATOR)
    return mock.patch.dict(sys.modules, {"rmm": SimpleNamespace(mr=mr), "rmm.allocators.cupy": allocators})
