"""The eigenpairs at one end of a sparse Hermitian matrix's spectrum. No dense tile of the matrix is made.

The iteration is that of `lanczos`. If the entries fit a task, all of it is one step. Products are then so
cheap that a Chebyshev polynomial of the matrix is applied to the residuals, which close eigenvalues need.
Otherwise each pass is a step for each part of the stored rows.
"""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any, ClassVar, NamedTuple

import numpy as np
import scipy.sparse
from numpy.typing import NDArray

from daskblas.algorithms.spectral import lanczos
from daskblas.algorithms.spectral.signs import add_signs
from daskblas.core import grid as g
from daskblas.core.layout import Target, bytes_once, cheapest
from daskblas.core.machine import Machine
from daskblas.core.meter import holding, phase
from daskblas.engine.graph import Graph, by_token, token_of
from daskblas.engine.tiers.choice import Reads
from daskblas.engine.tiles.dag import FinishedStage, TileDag
from daskblas.engine.tiles.inputs import InputMatrix
from daskblas.engine.tiles.matrix import RESULT, Access, TileRef
from daskblas.engine.tiles.results import SIGNS
from daskblas.engine.tiles.store import SCALE, StepContext, TileStore
from daskblas.errors import LinAlgError
from daskblas.kernels import rotations
from daskblas.kernels.cpu.sparse import aligned_zeros
from daskblas.kernels.dispatch import current_backend
from daskblas.kernels.triangles import flops, frobenius
from daskblas.operands.expression import Operand
from daskblas.operands.source import Namer
from daskblas.operands.sparse.csr import Csr, nbytes_of
from daskblas.operands.sparse.form import SparseForm, required_form
from daskblas.storage.journal import Journal
from daskblas.storage.scratch import digest_of

_BAND_BYTES = 2**25
_ENTRY_BYTES = 40  # while the triangle of a band is taken
_HELD_COPIES = 6  # of the stored entries, while a matrix is made whole from what may be just a triangle
_HIGHEST_DEGREE = 100
_APART = 1.05  # where the unwanted eigenvalues lie within ±1
_DISTINCT = 0.1  # of the residuals: closer Ritz values may belong to one eigenvalue
_EQUAL = 16  # times ε and the norm
_LEAST_GAP = 1e-3  # of the spectrum: the highest degree separates that much
_USUAL_PASSES = 50
_TILE_BYTES = 2**24  # of the result

Block = NDArray[Any]


@dataclass(frozen=True)
class _Plan:
    parts: g.Edges
    """The stored rows of each step."""
    bands: g.Edges
    is_held: bool
    side: int
    task_memory: int
    held_bytes: ClassVar[int] = 0

    def describe(self, routine: str) -> str:
        return f"{routine}: sparse block Lanczos, " + (
            "in one task" if self.is_held else "a pass for each step"
        )

    def edges(self, length: int) -> g.Edges:
        return g.regular_grid((length,), (self.side,))[0]


class _Rows(NamedTuple):
    """Stored rows of T and D, where the matrix is T + Tᴴ + D."""

    rows: slice
    strict: Csr
    diagonal: NDArray[Any]


@dataclass(frozen=True, repr=False)
class _Part:
    form: SparseForm
    bands: g.Edges
    lower: bool
    name: str

    @property
    def rows(self) -> range:
        return range(self.bands[0], self.bands[-1])

    @property
    def access(self) -> Access:
        return Access(
            (), self.form.cost(self.bands), [(self.form.operand, (self.rows, range(self.form.shape[1])))]
        )

    def read(self, ctx: StepContext) -> Iterator[_Rows]:
        """Only the triangle that counts."""
        for span, matrix, _, _ in self.form.bands(self.bands, ctx.inputs):
            i, j = np.repeat(np.arange(span.start, span.stop), np.diff(matrix.indptr)), matrix.indices
            inside, values = i > j if self.lower != self.form.transposed else i < j, matrix.data
            if (wrong := (inside | (i == j)) & ~np.isfinite(values)).any():
                row, column = (i[wrong][0], j[wrong][0])[:: -1 if self.form.transposed else 1]
                raise LinAlgError(f"{self.name} has NaN or infinity at row {row}, column {column}")
            values = values[inside].conj() if self.form.transposed else values[inside]
            indptr = np.append(0, np.cumsum(inside))[matrix.indptr].astype(j.dtype)
            strict = scipy.sparse.csr_array((values.astype(ctx.dtype), j[inside], indptr), matrix.shape)
            yield _Rows(
                slice(span.start, span.stop), strict, matrix.diagonal(span.start).real.astype(ctx.dtype)
            )


@dataclass(frozen=True)
class SparseEigh:
    """The stage for an operand that has a sparse form with no terms."""

    a: InputMatrix
    dtype: np.dtype[Any]
    subset: range

    @property
    def operands(self) -> tuple[Operand, ...]:
        return (self.a.operand,)

    def describe(self, name_of: Namer) -> list[Any]:
        return ["sparse eigh", self.a.describe(name_of), self.dtype.str, self.subset.start, self.subset.stop]

    def _plan(self, operand: Operand, machine: Machine) -> _Plan:
        a, item = required_form(operand), self.dtype.itemsize
        rows = range(n := a.shape[0])
        vectors = lanczos.lanczos_bytes(n, lanczos.width_for(self.subset, n), item)
        side = max(len(self.subset), min(_TILE_BYTES, machine.memory // 16) // item // len(self.subset))

        def plan(count: int, share: int) -> _Plan:
            parts, nbytes = a.split(rows, count or 1), min(_BAND_BYTES, machine.memory // share)
            bands = tuple(sorted({edge for span in g.spans(parts) for edge in a.cut(span, nbytes)}))
            reading = a.band_bytes(bands) + _ENTRY_BYTES * int(np.diff(a.offsets[list(bands)]).max())
            held = 0 if count else _HELD_COPIES * (a.nnz(rows) + n) * (item + 4)
            return _Plan(parts, bands, not count, side, vectors + reading + held + a.held_bytes(parts))

        groups = (
            [plan(count, share)] for count in (0, machine.slots, 8 * machine.slots) for share in (32, 256)
        )
        return cheapest(groups, lambda _: 0, machine, Target(()), a.layout)

    def add_to(self, graph: Graph) -> FinishedStage:
        def reads(plan: _Plan) -> list[Reads]:
            whole = g.outline(g.whole(self.a.operand.shape))
            return [Reads(whole, 2 if plan.is_held else _USUAL_PASSES, is_sparse=True)]

        plan_for = partial(self._plan, machine=graph.machine)
        [operand], plan = graph.planned(self.operands, [self.a.name], plan_for, reads)
        form, lower = required_form(operand), bool(self.a.triangle.lower)
        identity = token_of(self.describe(lambda source: source.token), repr(plan))
        token = token_of(self.describe(by_token), operand.describe(by_token), identity, graph.salt)
        store = TileStore(self.dtype, graph.scratch, isinstance(graph.scratch, Journal), 1, rewrites=True)
        with graph.on(graph.machine.steady_device):
            dag = TileDag(graph, "eigh", plan, store, identity, token, bytes_once(form.layout))
            parts = [
                _Part(form, g.clip((plan.bands,), (x,))[0], lower, self.a.name) for x in g.spans(plan.parts)
            ]
            for part in parts:
                dag.add("norm", _measure, part, reads=[part.access], writes=["norms"])
            dag.add("scale", _find_scale, reads=["norms"], writes=[SCALE])
            dag.always_read(SCALE)
            job = lanczos.job_for(dag, form.shape[0], self.subset, len(parts), adds_parts=True)
            if plan.is_held:
                [part], terms = (
                    parts,
                    _USUAL_PASSES * (job.terms + 20 * form.nnz(parts[0].rows) * job.shape[1]),
                )
                dag.add("lanczos", _iterate, job, part, reads=[part.access], writes=job.results, terms=terms)
            else:
                lanczos.add_passes(dag, job, partial(_add_products, dag, job, parts))
            add_signs(dag, job.vectors, None)
            return dag.finish(job.vectors, _name_results)


def _add_products(dag: TileDag, job: lanczos.LanczosJob, parts: list[_Part], block: TileRef) -> list[TileRef]:
    outs = [TileRef(lanczos.part_name(i), job.shape) for i in range(len(parts))]
    for i, (part, out) in enumerate(zip(parts, outs, strict=True)):
        options = dict[str, Any](
            terms=part.form.nnz(part.rows) * job.shape[1], affinity=(i + 0.5) / len(parts)
        )
        dag.add(
            "lanczos-product",
            _multiply,
            job,
            part,
            block,
            out,
            reads=[block, part.access],
            writes=[out],
            **options,
        )
    return outs


def _measure(ctx: StepContext, part: _Part) -> None:
    """The digest ties the notes of all later steps to these very entries."""
    norms, digests = list[float](), list[str]()
    for _, strict, diagonal in part.read(ctx):
        norms += [frobenius(x[None]) for x in (strict.data, diagonal) if x.size]
        digests += map(digest_of, (strict.data, strict.indices, strict.indptr, diagonal))
    ctx.record_part(("norms", part.rows.start), math.hypot(*norms))
    ctx.record_part(("entries", part.rows.start), list(bytes.fromhex(token_of(digests))))


def _find_scale(ctx: StepContext) -> None:
    limit = np.finfo(ctx.dtype).maxexp - 2
    exponent = math.frexp(min(math.hypot(*ctx.vector("norms")), 2.0**limit))[1]
    ctx.record(**{SCALE: 2.0 ** -min(max(exponent, -limit), limit), "entries": ctx.vector("entries")})


def _times(bands: Iterable[_Rows], factor: float, x: Block) -> Block:
    """What these rows add to factor·A·x. Scaling x first keeps the sums in range."""
    x, y, backend = x * x.real.dtype.type(factor), np.zeros_like(x), current_backend()
    mirrored = np.zeros_like(x) if x.dtype.kind == "c" else y
    for rows, strict, diagonal in bands:
        with backend.working(flops(x.dtype, 2 * strict.nnz * x.shape[1])):
            y[rows] += diagonal[:, None] * x[rows]
            backend.csrmm(y[rows], strict, x)
            backend.csrmm(mirrored, strict, x[rows].conj(), True)
    return y if mirrored is y else y + mirrored.conj()


def _multiply(ctx: StepContext, job: lanczos.LanczosJob, part: _Part, block: TileRef, out: TileRef) -> None:
    with holding(4 * block.size * ctx.dtype.itemsize):
        ctx.write(out, _times(part.read(ctx), job.sign * ctx.number(SCALE), ctx.read(block)))


def _whole(bands: list[_Rows], factor: float) -> Csr:
    """factor·A, with both triangles."""
    strict = scipy.sparse.vstack([x.strict for x in bands], format="csr")
    whole = strict + strict.conj().T + scipy.sparse.diags_array(np.concatenate([x.diagonal for x in bands]))
    whole.data *= factor
    return whole


def _iterate(ctx: StepContext, job: lanczos.LanczosJob, part: _Part) -> None:
    a = _whole(list(part.read(ctx)), job.sign * ctx.number(SCALE))
    diagonal = a.diagonal().real
    lowest = float((diagonal + np.abs(diagonal) - abs(a).sum(1)).min())  # Gershgorin's bound
    block, limits = lanczos.first_block(job, ctx.dtype), (0.0, math.inf)
    basis = image = block[:, :0]
    width = block.shape[1]
    with holding(2 * nbytes_of(a) + 12 * block.nbytes):
        for _ in range(lanczos.MOST_PASSES):
            _add_product(product := np.zeros(block.shape, block.dtype), a, block)
            ritz = lanczos.ritz_step(job, np.hstack([basis, block]), np.hstack([image, product]), limits)
            if ritz.is_found:
                return lanczos.write_results(ctx, job, ritz)
            basis, image, limits = ritz.basis, ritz.image, ritz.limits
            if np.ptp(ritz.values[job.count - 1 : width]) <= _EQUAL * np.finfo(ctx.dtype).eps * limits[0]:
                # The last change would drift into the same eigenspace, and mix its residuals into the pairs.
                basis, image = basis[:, :width], image[:, :width]
            directions = _filtered(a, ritz, job.count, lowest)
            with phase("kernel"):
                block = rotations.extension(basis, directions)
    raise lanczos.not_converged(job)


def _add_product(total: Block, a: Csr, x: Block) -> None:
    backend = current_backend()
    with backend.working(flops(x.dtype, a.nnz * x.shape[1])):
        backend.csrmm(total, a, x)


def _filtered(a: Csr, ritz: lanczos.Ritz, wanted: int, lowest: float) -> Block:
    """Wₖ = Tₖ(Â)·X − X·Tₖ(Θ̂), where Â has the unwanted eigenvalues within ±1.

    It is found from the residuals R, so that it does not cancel. The degree k rises until the directions have
    grown so much that the weaker ones would drown. Pairs that have converged are projected out.
    """
    residuals, dtype, (n, width) = ritz.residuals, ritz.residuals.dtype, ritz.residuals.shape
    values, eps = ritz.values[:width], float(np.finfo(dtype).eps)
    lengths, last, unwanted = np.linalg.norm(residuals, axis=0), values[wanted - 1], ritz.values[width - 1 :]
    is_lower = unwanted < last - _DISTINCT * lengths.max() - _EQUAL * eps * ritz.limits[0]
    highest = float(unwanted[is_lower.argmax()])
    if not is_lower[0]:  # a multiple eigenvalue fills the block, and would not grow if it counted as unwanted
        highest = min(highest, float(last - _LEAST_GAP * (last - lowest)))
    centre, radius = (highest + lowest) / 2, (highest - lowest) / 2
    # A pair that stands well apart would hold the degree down, and needs no filter for its last digits.
    is_apart = values - centre > _APART * radius
    is_open = lengths > np.where(is_apart, eps**0.75, 4 * eps) * ritz.limits[0]
    if radius <= eps * ritz.limits[0] or not is_open.any():
        return residuals
    done = int(is_open.argmax())
    found, count = np.ascontiguousarray(ritz.basis[:, :done]), width - done
    # Blocks as wide as the kernel wants them, which it would otherwise copy in every step.
    row = count * dtype.itemsize
    padded = (g.ceil_div(row, 256) * 256 if row > 128 else 128 if row > 64 else 64) // dtype.itemsize
    r, before, now, spare = (aligned_zeros(n, padded, dtype) for _ in range(4))
    r[:, :count] = now[:, :count] = residuals[:, done:] / np.where(lengths[done:] > 0, lengths[done:], 1)
    theta = np.zeros(r.shape[1], lengths.dtype)
    theta[:count] = (values[done:] - centre) / radius
    doubled, t_before, t_now = a - centre * scipy.sparse.eye_array(n, dtype=dtype), np.ones_like(theta), theta
    doubled.data *= 2 / radius
    for degree in range(1, _HIGHEST_DEGREE):
        # Wₖ₊₁ = 2·Â·Wₖ + 2·R·Tₖ(Θ̂) − Wₖ₋₁
        np.subtract(np.multiply(r, 2 * t_now, out=spare), before, out=before)
        _add_product(before, doubled, now)
        if done:
            before -= np.matmul(found, found.conj().T @ before, out=spare)
        if not np.linalg.norm(before) <= degree**2 * eps**-0.4:
            break
        before, now, t_before, t_now = now, before, t_now, 2 * theta * t_now - t_before
    return np.hstack([residuals[:, :done], now[:, :count]])


def _name_results(ctx: StepContext) -> None:
    ctx.vectors = {(RESULT, 0): ctx.vector(lanczos.VALUES), (SIGNS, 0): ctx.vector(SIGNS)}
