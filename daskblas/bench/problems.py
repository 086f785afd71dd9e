"""The routines that are measured: the inputs of each, every contender's way to do it, and its check."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import dask.array as da
import numpy as np
import scipy.linalg

import daskblas
from daskblas.bench import checks, inputs, loops
from daskblas.bench.inputs import Input, gaussian

Axis = tuple[int, int]
"""A length, and that of its chunks."""


@dataclass(frozen=True)
class Job:
    """What a whole job has beyond a routine. Its inputs are opened without daskblas, before the clock."""

    plain_inputs: Sequence[Input]
    """Those of the contender "plain". They are stored only if it runs."""
    prepare: Callable[..., Sequence[Any]] = lambda *opened: opened
    """From the opened inputs to the arguments of the other contenders. It is not timed."""
    plain_first: Callable[..., Any] | None = None
    """A first step of "plain", whose result is stored and becomes its last argument."""
    needs: tuple[str, ...] = ()
    """Optional packages."""
    is_local: bool = False
    """Its inputs cannot be opened at a URL."""


@dataclass(frozen=True)
class Problem:
    title: str
    inputs: Sequence[Input]
    ways: Mapping[str, Callable[..., Any]]
    """By contender, from the inputs to a result or a tuple of them."""
    checker: Callable[..., checks.Check]
    is_stored: bool = True
    """Or the results are small, and come to the client."""
    in_ram: Callable[..., Sequence[Any]] = lambda *arrays: arrays
    """From the loaded inputs to the arguments of "ram". It is not timed."""
    compiles: bool = False
    checker_of: Mapping[str, Callable[..., checks.Check]] = field(default_factory=dict)
    """For a peer that is known to be less accurate."""
    dask_chunks: int | None = None
    """The chunks in which dask.array reads the inputs, if others suit it better than the stored ones."""
    job: Job | None = None


def _matrix(rows: Axis, columns: Axis, seed: int = 0) -> Input:
    return gaussian((rows[0], columns[0]), (rows[1], columns[1]), seed)


def matmul(m: Axis, k: Axis, n: Axis) -> Problem:
    return Problem(
        f"product of {m[0]} x {k[0]} and {k[0]} x {n[0]}, chunks {m[1]} x {k[1]} and {k[1]} x {n[1]}",
        [_matrix(m, k), _matrix(k, n, seed=1)],
        {"daskblas": daskblas.matmul, "dask": da.matmul, "ram": np.matmul, "cubed": lambda a, b: a @ b},
        checks.product,
    )


def kinship(rows: Axis, columns: Axis, lazy_means: bool = False) -> Problem:
    """x·xᵀ for x = (int8 genotypes − column means) / scale, in single precision. In RAM, x is ready."""

    def factors(g: Any, moments: Any, lazy: bool = lazy_means) -> tuple[Any, Any]:
        x = (g - (g.mean(0, dtype="f4") if lazy else moments[0])) / moments[1]
        return x, x.T

    return Problem(
        f"x x^T for x = (int8 {rows[0]} x {columns[0]} - {'lazy ' * lazy_means}means) / scale, in float32",
        inputs.genotypes((rows[0], columns[0]), (rows[1], columns[1])),
        {
            "daskblas": lambda *arrays: daskblas.matmul(*factors(*arrays)),
            "dask": lambda *arrays: da.matmul(*factors(*arrays)),
            "ram": np.matmul,
        },
        lambda g, moments: checks.product(*factors(g, moments, lazy=False)),
        in_ram=factors,
    )


def _cubed_qr(a: Any) -> Any:
    from cubed.array_api.linalg import qr

    return qr(a)


def qr(rows: Axis, columns: int, hard: bool = False) -> Problem:
    return Problem(
        f"QR of {rows[0]} x {columns}, chunks of {rows[1]} rows{', condition number 1e12' * hard}",
        inputs.regression(rows[0], columns, rows[1], hard)[:1],
        {
            "daskblas": daskblas.linalg.qr,
            "dask": da.linalg.qr,
            "ram": partial(scipy.linalg.qr, mode="economic", check_finite=False),
            "cubed": _cubed_qr,
        },
        checks.qr,
    )


def lstsq(rows: Axis, columns: int) -> Problem:
    return Problem(
        f"lstsq on {rows[0]} x {columns}, chunks of {rows[1]} rows",
        inputs.regression(rows[0], columns, rows[1]),
        {
            "daskblas": daskblas.linalg.lstsq,
            "dask": da.linalg.lstsq,
            "ram": partial(scipy.linalg.lstsq, check_finite=False),
        },
        checks.lstsq,
        is_stored=False,
    )


def cholesky(n: Axis) -> Problem:
    return Problem(
        f"Cholesky of {n[0]} x {n[0]}, chunks {n[1]} x {n[1]}",
        [inputs.definite(*n)],
        {
            "daskblas": daskblas.linalg.cholesky,
            "dask": da.linalg.cholesky,
            "ram": partial(scipy.linalg.cholesky, check_finite=False),
        },
        checks.cholesky,
    )


def solve(n: Axis) -> Problem:
    return Problem(
        f"solve with a general {n[0]} x {n[0]}, chunks {n[1]} x {n[1]}, one right-hand side",
        [_matrix(n, n), gaussian(n[:1], n[1:], seed=1)],
        {"daskblas": daskblas.linalg.solve, "dask": da.linalg.solve, "ram": np.linalg.solve},
        checks.solve,
        is_stored=False,
        checker_of={"dask": partial(checks.solve, most=1e-6)},  # it pivots only inside blocks
    )


def mixed_solve(n: Axis, definite: bool) -> Problem:
    kind, plain = "pos" if definite else "gen", solve(n)
    by_cholesky = partial(scipy.linalg.cho_factor, check_finite=False)
    return Problem(
        f"solve in mixed precision with a {'positive definite' if definite else 'general'} {n[0]} x {n[0]}",
        [inputs.definite(*n), plain.inputs[1]] if definite else plain.inputs,
        {
            "daskblas": partial(daskblas.linalg.solve, assume_a=kind, precision="mixed"),
            "ram": (lambda a, b: scipy.linalg.cho_solve(by_cholesky(a), b, check_finite=False))
            if definite
            else np.linalg.solve,
        },
        checks.solve,
        is_stored=False,
    )


def jacobi(
    rows: Axis, columns: Axis, steps: int, stepwise: bool = False, dask_chunks: int | None = None
) -> Problem:
    """dask.array takes deep halos and a compiled loop, or if `stepwise` a `map_overlap` for each step."""
    return Problem(
        f"{steps} Jacobi steps on {rows[0]} x {columns[0]}, chunks {rows[1]} x {columns[1]}"
        + ", with a map_overlap for each" * stepwise,
        [_matrix(rows, columns)],
        {
            "daskblas": partial(daskblas.jacobi, steps=steps),
            "dask": partial(loops.stepwise if stepwise else loops.deep_halo, steps=steps),
            "ram": partial(loops.parallel_steps, steps=steps),
        },
        partial(checks.jacobi, steps=steps),
        in_ram=lambda u: (u.copy(), u.copy()),
        compiles=True,
        dask_chunks=dask_chunks,
    )
