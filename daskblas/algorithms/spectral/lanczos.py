"""The eigenpairs at one end of a Hermitian matrix's spectrum, by restarted block Lanczos.

Each pass multiplies the matrix by a narrow block. One task then keeps the best vectors and their last change,
as LOBPCG does, and tests their residuals. The passes after convergence do nothing.
"""

from __future__ import annotations

import math
from contextlib import nullcontext
from dataclasses import dataclass

import numpy as np

from daskblas.core import grid as g
from daskblas.core.meter import current_meter, holding, phase
from daskblas.engine.tiles.blocked import lanczos_bytes
from daskblas.engine.tiles.tiled import SCALE, Bench, Place, Tiled
from daskblas.engine.tiles.tiled_work import Work
from daskblas.errors import LinAlgError
from daskblas.kernels import rotations
from daskblas.kernels.reflectors import add_product
from daskblas.kernels.triangles import flops

MOST_PASSES = 300
FOUND, VALUES = "lanczos found", "lanczos values"
_TOLERANCE, _LOOSEST = 16, 48  # times ε and the norm


def block_width(count: int) -> int:
    return count + max(16, count // 2)


@dataclass(frozen=True, repr=False)
class _Job:
    """`wanted` counts from the largest eigenvalue of `sign` times the matrix, in the order of the result."""

    vectors: Tiled
    wanted: range
    sign: int
    bands: int

    @property
    def count(self) -> int:
        return max(self.wanted) + 1

    @property
    def shape(self) -> tuple[int, int]:
        return self.vectors.grid[0][-1], block_width(self.count)

    def place(self, word: str, blocks: int = 1) -> Place:
        return Place(("lanczos", word), (self.shape[0], blocks * self.shape[1]))


def extreme_eigenvectors(work: Work, a: Tiled, subset: range, tasks: int, must_converge: bool) -> Tiled:
    """They exist, and so does the fact `VALUES`, only if the fact `FOUND` is true."""
    n = a.grid[0][-1]
    bands = g.spans(g.coarsen(tuple(range(len(a.rows) + 1)), g.ceil_div(len(a.rows), tasks)))
    out = Tiled.named("lanczos vectors", (a.grid[0], work.plan.edges(len(subset))))
    if subset.stop < n - subset.start:
        job = _Job(out, subset, -1, len(bands))
    else:
        job = _Job(out, range(n - 1 - subset.start, n - 1 - subset.stop, -1), 1, len(bands))
    block, width = job.place("block"), job.shape[1]
    memory = lanczos_bytes(n, width, work.dtype.itemsize)
    ref = work.add("lanczos-start", _start, job, writes=[block], memory=memory)
    rows = [[a.row(i) for i in band] for band in bands]
    makers = [work.makers(x for row in band for x in row) for band in rows]
    makers = [list({ref.key: ref for ref in refs}.values()) for refs in makers]
    heights = [a.grid[0][band.stop] - a.grid[0][band.start] for band in bands]
    costs = [
        work.moved([block.size, *(x.size for row in band for x in row)]) + work.moved([m * width], True)
        for band, m in zip(rows, heights, strict=True)
    ]
    state = work.moved([block.size] * 6) + work.moved([block.size] * 5, written=True)
    for number in range(MOST_PASSES):
        with work.unless(FOUND) if number else nullcontext():
            steps = [ref]
            for i, band in enumerate(rows):
                after, terms = [ref, *makers[i]], heights[i] * block.size
                steps.append(
                    work.add(
                        "lanczos-product",
                        _multiply,
                        job,
                        i,
                        band,
                        after=after,
                        terms=terms,
                        cost=costs[i],
                        memory=memory,
                        affinity=(i + 0.5) / len(rows),
                    )
                )
            args = job, must_converge and number + 1 == MOST_PASSES
            ref = work.add(
                "lanczos-ritz",
                _improve,
                *args,
                after=steps,
                renotes=[FOUND, VALUES],
                terms=_terms(job),
                cost=state,
                memory=memory,
            )
    work.made(out.names.values(), ref)
    return out


def _terms(job: _Job) -> int:
    return 40 * job.shape[0] * job.shape[1] ** 2


def _start(bench: Bench, job: _Job) -> None:
    random = np.random.default_rng(0).standard_normal(job.shape)
    bench.put(job.place("block").name, np.linalg.qr(random)[0].astype(bench.dtype))


def _multiply(bench: Bench, job: _Job, number: int, rows: list[list[Place]]) -> None:
    block, parts = bench.read(job.place("block")), []
    with holding(3 * block.nbytes + rows[0][0].size * block.itemsize):
        for row in rows:
            parts.append(np.zeros((row[0].shape[0], job.shape[1]), bench.dtype))
            for place, span in zip(row, g.spans(job.vectors.grid[0]), strict=True):
                add_product(parts[-1], bench.read(place), block[span.start : span.stop])
        bench.put(("lanczos", "part", number), np.vstack(parts) * (job.sign * bench.number(SCALE)))


def _improve(bench: Bench, job: _Job, must_converge: bool) -> None:
    def taken(*name: object) -> np.ndarray:
        return bench.read(Place(("lanczos", *name), bench.tiles["lanczos", *name].shape), last=True)

    count, width = job.count, job.shape[1]
    basis, image = taken("block"), np.vstack([taken("part", i) for i in range(job.bands)])
    if ("lanczos", "basis") in bench.tiles:
        basis, image = np.hstack([taken("basis"), basis]), np.hstack([taken("image"), image])
    norm, before = bench.facts.get(("lanczos limits", 0), (0.0, math.inf))
    with holding(4 * basis.nbytes), phase("kernel"):
        values, coefficients = rotations.ritz_restart(basis, image, width)
        basis, image = basis @ coefficients, image @ coefficients
        # What rounding leaves of the residuals inside the basis, no further pass can remove.
        residuals = image[:, :width] - basis @ (basis.conj().T @ image[:, :width])
        norm = max(norm, float(np.abs(values).max()))
        error = float(np.linalg.norm(rotations.double(residuals[:, :count]), 2))
        error /= float(np.finfo(bench.dtype).eps) * norm or 1
    current_meter().add(flops=flops(bench.dtype, _terms(job)))
    found = error <= _TOLERANCE or before <= error <= _LOOSEST
    bench.note((FOUND, 0), found)
    bench.note(("lanczos limits", 0), [norm, error])
    if found:
        bench.note((VALUES, 0), bench.unscaled(job.sign * values[job.wanted]))
        vectors = basis[:, job.wanted]
        for name, box in zip(job.vectors.names.values(), g.boxes(job.vectors.grid), strict=True):
            bench.put(name, vectors[g.within(box, g.whole(vectors.shape))])
    elif must_converge:
        raise LinAlgError(
            f"the {count} eigenpairs did not converge in {MOST_PASSES} passes: their neighbours lie too "
            "close, so ask for more of them, or for all"
        )
    else:
        bench.put(("lanczos", "basis"), basis)
        bench.put(("lanczos", "image"), image)
        with phase("kernel"):
            block = rotations.extension(basis, residuals)
        bench.put(("lanczos", "block"), block)
