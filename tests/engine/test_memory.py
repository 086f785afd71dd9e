"""A plan's memory against the real peak of a process that runs one task at a time.

The kernel counts the pages, so this also sees what tasks do not declare, and what LAPACK allocates.
"""

import gc
import json
import os
import re
import subprocess
import sys
from pathlib import Path

import dask
import numpy as np
import pytest

import daskblas
from daskblas import linalg
from daskblas.kernels.buffers import drop_spare_buffers
from tests.helpers import budget, store, values

BUDGET = 40_000_000

# By name: the words by which a plan shows that it is of this kind, its input, and the call.
ROUTINES = {
    "product": ("gemm", "square", lambda a: daskblas.matmul(a[:, :1024], a[:1024])),
    "symmetric product": ("syrk", "square", lambda a: daskblas.gram(a[:1024])),
    "tsqr": ("tsqr", "tall", lambda a: linalg.qr(a)[0]),
    "cholesky": ("cholesky", "square", linalg.cholesky),
    "lu": ("lu", "square", lambda a: linalg.lu(a)[2]),
    "tiled qr": ("qr: tiles", "square", lambda a: linalg.qr(a[:1792, :1792], mode="r")),
    "stencil": ("stencil", "square", lambda a: daskblas.jacobi(a, 8)),
    "copy": ("copy", "square", lambda a: a.T + 1),
}


def status_bytes(field):
    return 1024 * int(re.search(rf"{field}:\s*(\d+) kB", Path("/proc/self/status").read_text())[1])


def peak_of(result, path):
    """How far the resident memory rises while `result` is written."""
    drop_spare_buffers()
    gc.collect()
    Path("/proc/self/clear_refs").write_text("5")  # resets VmHWM
    before = status_bytes("VmRSS")
    daskblas.to_zarr(result, path)
    return status_bytes("VmHWM") - before


def measure(folder):
    """In the child process."""
    found = {}
    with budget(BUDGET, workers=1), dask.config.set({"scheduler": "sync", "daskblas.scratch": str(folder)}):
        for name, (_, operand, routine) in ROUTINES.items():
            result = routine(daskblas.from_zarr(folder / operand))
            plan = daskblas.explain(result)
            # The first run also loads code, and touches the buffers that BLAS keeps.
            _, peak = (peak_of(result, folder / f"{name} {run}") for run in range(2))
            found[name] = plan.algorithm, plan.task_memory_bytes, peak
    print(json.dumps(found))


@pytest.fixture(scope="module")
def measured(tmp_path_factory):
    if not os.access("/proc/self/clear_refs", os.W_OK):
        pytest.skip("this system cannot reset a process's peak memory")
    folder, square = tmp_path_factory.mktemp("memory"), values((2560, 2560))
    store(folder / "square", square + square.T + 300 * np.eye(2560), (256, 256))
    store(folder / "tall", values((131_072, 64)), (8192, 64))
    # As on Dask's workers, the allocator hands back what is freed, so no run can reuse an earlier one's.
    env = os.environ | {"MALLOC_TRIM_THRESHOLD_": "65536", "OPENBLAS_NUM_THREADS": "1"}
    command, root = [sys.executable, "-m", __name__, str(folder)], Path(__file__).parents[2]
    return json.loads(subprocess.check_output(command, cwd=root, env=env | {"DASK_DASKBLAS__DEVICE": "cpu"}))


@pytest.mark.parametrize("name", ROUTINES)
def test_the_real_peak_is_within_the_plan(measured, name):
    algorithm, planned, peak = measured[name]
    assert ROUTINES[name][0] in algorithm
    assert 0.3 * planned < peak <= planned <= BUDGET


if __name__ == "__main__":
    measure(Path(sys.argv[1]))
