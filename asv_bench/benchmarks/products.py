"""Products of random shapes, chunks, dtypes and budgets, beside NumPy in RAM."""

from __future__ import annotations

from dataclasses import dataclass, replace
from functools import partial

import dask
import dask.array as da
import numpy as np

from daskblas.bench import problems
from daskblas.bench.cases import DISK, Case
from daskblas.bench.inputs import Input, gaussian
from daskblas.bench.trial import Trial

from ._harness import SHRINK, Sample, Workload, interleaved, testbed

KINDS = ("odd", "crossed", "deep", "thin")
TERMS = {"f8": 2e11, "f4": 4e11, "c16": 5e10, "c8": 1e11}
"""Multiply-adds that take about four seconds on two cores."""


@dataclass(frozen=True)
class Drawn:
    sizes: tuple[int, ...]
    """m, k and n."""
    a_chunks: tuple[int, ...]
    b_chunks: tuple[int, ...]
    dtype: str
    budget: int

    def case(self, name: str) -> Case:
        m, k, n = self.sizes
        inputs = [self._input((m, k), self.a_chunks, 0), self._input((k, n), self.b_chunks, 1)]
        problem = replace(problems.matmul((m, m), (k, k), (n, n)), title=repr(self), inputs=inputs)
        return Case(name, problem, DISK, ("daskblas", "ram"))

    def _input(self, shape: tuple[int, ...], chunks: tuple[int, ...], seed: int) -> Input:
        shape, chunks = (tuple(max(8, n // SHRINK) for n in lengths) for lengths in (shape, chunks))

        def values() -> da.Array:
            real, imaginary = (gaussian(shape, chunks, seed + 2 * i).values() for i in (0, 1))
            return (real + 1j * imaginary if self.dtype[0] == "c" else real).astype(self.dtype)

        return Input(f"gaussian{seed}-{self.dtype}", values)


def draw(kind: str, seed: int) -> Drawn:
    """A "crossed" product has whole rows of a in its chunks, and whole columns of b."""
    rng = np.random.default_rng([17, seed])

    def between(low: float, high: float) -> float:
        return float(low * (high / low) ** rng.random())

    dtype = str(rng.choice(list(TERMS), p=[0.5, 0.25, 0.125, 0.125]))
    proportions = np.array([between(1, 2) for _ in "mkn"])
    if kind == "deep":
        proportions[1] = between(20, 60)
    elif kind == "thin":
        proportions[rng.choice([0, 1, 2])] = 1 / between(4, 8)
    m, k, n = (int(x) for x in proportions * (TERMS[dtype] / proportions.prod()) ** (1 / 3))
    sides = [min(length, int(between(400, 1600))) for length in (m, k, k, n)]
    if kind == "crossed":
        sides = [int(between(100, 400)), k, k, int(between(100, 400))]
    return Drawn((m, k, n), tuple(sides[:2]), tuple(sides[2:]), dtype, int(between(150e6, 500e6)))


PRODUCTS = {f"{kind}-{seed}": draw(kind, seed) for seed, kind in enumerate(2 * KINDS)}


def _measured(name: str) -> Sample:
    drawn = PRODUCTS[name]
    with (
        testbed() as here,
        dask.config.set({"daskblas.memory": drawn.budget}),
        Trial(drawn.case(name), here) as trial,
    ):
        ram, ours = interleaved({x: partial(trial.run, x) for x in ("ram", "daskblas")}).values()
    return ours | {"ratio": ours["seconds"] / ram["seconds"]}


class Products(Workload):
    """Zarr to zarr on two 1 GB workers. A ratio is to the time of NumPy in RAM on both cores."""

    params = (["worst.ratio", *(f"{name}.{x}" for name in PRODUCTS for x in ("ratio", "peak_bytes"))],)

    def setup_cache(self) -> dict[str, Sample]:
        with testbed():
            found = {name: _measured(name) for name in PRODUCTS}
        return found | {"worst": {"ratio": max(x["ratio"] for x in found.values())}}
