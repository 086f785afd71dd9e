"""Poisson's equation with a known solution."""

from __future__ import annotations

import numpy as np

import daskblas
from daskblas.bench.loops import load_kernels

from ._harness import SHRINK, Sample, Workload, on_cluster, testbed


class Poisson(Workload):
    """−∇²x = f on the unit square to rtol 1e-8, for x = exp(s + t) · sin(πs) · sin(2πt), on three grids."""

    params = (["fine.steps", "fine.seconds", "fine.error", "error: middle / fine", "error: coarse / middle"],)

    def setup_cache(self) -> dict[str, Sample]:
        cells = max(4, 256 // SHRINK)
        with testbed():
            return {
                name: self._solve((cells << i) + 1) for i, name in enumerate(("coarse", "middle", "fine"))
            }

    @staticmethod
    def _solve(n: int) -> Sample:
        # exp(s) · sin(k·s) is the imaginary part of exp(z·s) for z = 1 + k·i.
        rates, s = 1 + 1j * np.pi * np.array([[1], [2]]), np.linspace(0, 1, n)
        (a, b), (a2, b2) = np.exp(rates * s).imag, (rates**2 * np.exp(rates * s)).imag
        exact, f, results = np.outer(a, b), -np.outer(a2, b) - np.outer(a, b2), []

        def solve() -> None:
            results.append(daskblas.solve_poisson(np.zeros((n, n)), f, spacing=s[1], rtol=1e-8))

        sample = on_cluster(solve, prepare=load_kernels)
        [result] = results
        if not result.converged:
            raise AssertionError(repr(result))
        return sample | {"steps": result.steps, "error": float(np.abs(result.x.compute() - exact).max())}
