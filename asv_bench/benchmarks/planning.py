"""Building graphs and plans, for arrays of which only the metadata exists."""

from __future__ import annotations

import time
from contextlib import ExitStack
from dataclasses import replace

import dask
import dask.array as da
import numpy as np
import zarr

import daskblas
from daskblas.bench.trial import Trial

from ._harness import CASES, SHRINK, Sample, Testbed, Workload


class Building:
    """With no client, for two workers with 600 MB a task. `time_plan` builds the graph of `to_zarr` too."""

    param_names = ("case",)
    params = (["W1", "W3", "W4", "W5", "W6", "W7", "W8"],)

    def setup(self, name: str) -> None:
        case = replace(CASES["noclient-matmul"], name=name, problem=CASES[name].problem)
        with ExitStack() as stack:
            self.trial = stack.enter_context(Trial(case, stack.enter_context(Testbed()), empty=True))
            stack.enter_context(dask.config.set({"daskblas.memory": "600MB", "daskblas.workers": 2}))
            self.stack = stack.pop_all()

    def teardown(self, name: str) -> None:
        self.stack.close()

    def time_build(self, name: str) -> None:
        self.trial.build()

    def time_plan(self, name: str) -> None:
        self.trial.plan()


class Planning(Workload):
    """A 1,048,576³ product, of which only the metadata exists, for 1000 workers with 16 GB a task."""

    params = (["build.seconds", "bytes: plan / bound", "plan.tasks", "plan.task_memory_bytes"],)

    def setup_cache(self) -> dict[str, Sample]:
        for path in (paths := ("huge-a.zarr", "huge-b.zarr")):
            zarr.create_array(
                path, shape=(2**20 // SHRINK,) * 2, chunks=(4096,) * 2, dtype="f8", compressors=None
            )
        with dask.config.set({"daskblas.memory": "16GB", "daskblas.workers": 1000}):
            start = time.perf_counter()
            plan = daskblas.explain(daskblas.matmul(*map(daskblas.from_zarr, paths)))
            seconds = time.perf_counter() - start
        return {
            "build": {"seconds": seconds},
            "plan": {
                "bytes": plan.bytes_read,
                "tasks": plan.tasks,
                "task_memory_bytes": plan.task_memory_bytes,
            },
            "bound": {"bytes": plan.lower_bound_bytes},
        }


class PlanningEigh(Workload):
    """The call and `explain` of `eigh` at 200,000², for 100 workers of 16 GB. The target is 10 s."""

    params = (["build.seconds", "plan.tasks", "plan.scratch_bytes"],)

    def setup_cache(self) -> dict[str, Sample]:
        zarr.create_array(
            "k.zarr", shape=(200_000 // SHRINK,) * 2, chunks=(2000,) * 2, dtype="f8", compressors=None
        )
        with dask.config.set({"daskblas.memory": "9.6GB", "daskblas.workers": 100}):
            start = time.perf_counter()
            results = daskblas.linalg.eigh(daskblas.from_zarr("k.zarr"))
            plan, seconds = daskblas.explain(*results), time.perf_counter() - start
        return {
            "build": {"seconds": seconds},
            "plan": {"tasks": plan.tasks, "scratch_bytes": plan.scratch_bytes},
        }


class Biobank(Workload):
    """P1's expression, call and `explain` for 1,000,000 variants by 100,000 samples. The target is 5 s."""

    params = (["build.seconds", "plan.tasks"],)

    def setup_cache(self) -> dict[str, Sample]:
        if "P1" not in CASES:  # an older commit
            return {}
        shape = (1_000_000 // SHRINK, 100_000 // SHRINK, 2)
        zarr.create_array("calls.zarr", shape=shape, chunks=(4096, 1024, 2), dtype="i1", compressors=None)
        g, mask = da.from_zarr("calls.zarr"), np.random.default_rng(0).random(shape[0]) < 0.9
        with dask.config.set({"daskblas.memory": "600MB", "daskblas.workers": 2}):
            start = time.perf_counter()
            plan = daskblas.explain(CASES["P1"].problem.ways["daskblas"](g, mask))
            seconds = time.perf_counter() - start
        return {"build": {"seconds": seconds}, "plan": {"tasks": plan.tasks}}
