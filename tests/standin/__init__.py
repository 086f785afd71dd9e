"""A strict stand-in for the part of CuPy that daskblas uses, on NumPy.

It refuses host operands, counts transfers, has a memory cap, fills new memory with rubbish, checks the
order of work on different streams, and runs CUDA source as C++. `test_cupy_interface` holds its names and
arguments against the real package.
"""

import sys
import types
from contextlib import contextmanager

import dask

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


def install(memory=2**30):
    """Give this process a new GPU of `memory` bytes."""
    device.gpu = device.Gpu(memory)
    for name, members in MODULES.items():
        module = sys.modules[name] = types.ModuleType(name)
        vars(module).update(members)
        parent, _, last = name.rpartition(".")
        if parent:
            setattr(sys.modules[parent], last, module)
    dispatch._opened.cache_clear()


@contextmanager
def installed(memory=2**30):
    """The GPU, opened and with its counts at zero."""
    before = {name: sys.modules.get(name) for name in MODULES}
    install(memory)
    try:
        dispatch.local_gpu()
        device.gpu.counts.clear()
        device.gpu.peak = 0
        with dask.config.set({"daskblas.device": "auto"}):
            yield device.gpu
        assert not device.gpu.faults
    finally:
        for name, module in before.items():
            if module is None:
                del sys.modules[name]
            else:
                sys.modules[name] = module
        dispatch._opened.cache_clear()
