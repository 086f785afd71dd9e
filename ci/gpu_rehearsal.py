"""`python -m`, with the stand-in for CuPy as the GPU of this process and of dask-cuda's one worker."""

import runpy
import sys
from functools import partial
from types import SimpleNamespace

from distributed import LocalCluster

from tests import standin

if __name__ == "__main__":
    standin.install()
    preload = "from tests import standin; standin.install()"
    cluster = partial(LocalCluster, n_workers=1, threads_per_worker=1, preload=[preload])
    sys.modules["dask_cuda"] = SimpleNamespace(LocalCUDACluster=cluster)  # the real one needs the driver
    del sys.argv[0]
    runpy.run_module(sys.argv[0], run_name="__main__", alter_sys=True)
