"""A matrix that is planned once and then multiplied by many vectors, with one task for each tile."""

from __future__ import annotations

import itertools
import threading
import uuid
import weakref
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from dask.task_spec import Alias, Task
from numpy.typing import NDArray

from daskblas.algorithms.matvec.plan import MatvecPlan, plan_matvec
from daskblas.algorithms.matvec.products import diagonal_rows
from daskblas.algorithms.matvec.sparse import SparseTileJob, plan_sparse_matvec
from daskblas.algorithms.matvec.tasks import TileJob
from daskblas.cluster.machine import active_client, check_some_worker_fits, current_machine, scratch_root
from daskblas.cluster.session import Session
from daskblas.cluster.tags import EAGER, Tag, TaggedTask
from daskblas.core import grid as g
from daskblas.core.machine import Machine
from daskblas.core.summary import Cost
from daskblas.engine.graph import Graph, machine_for
from daskblas.engine.tiers.choice import Reads
from daskblas.engine.tiers.rewriting import is_sparse
from daskblas.errors import StoreError
from daskblas.kernels.cpu.blas import flops_per_term
from daskblas.operands.expression import Operand
from daskblas.operands.layouts import layout_of
from daskblas.operands.reading import read_whole
from daskblas.operands.sparse.form import required_form, sparse_form
from daskblas.storage.scratch import Scratch

_USUAL_PRODUCTS = 50


@dataclass
class _MatrixTile:
    job: TileJob | SparseTileJob
    entries: int
    source: Task | Alias
    """Gives a task the loaded tile, or the inputs with which to read it."""
    cost: Cost
    """Of getting at the tile, in each pass."""
    checksum: int | None = None


_Term = tuple[_MatrixTile, range, tuple[Any, ...]]
"""A tile, the rows of a sum to which it contributes, and the other arguments of its task."""


class Multiplier:
    """Multiplies a matrix, which has at least one entry, in `dtype`. Nothing is read before its first use.

    A lost worker's part is computed again, so every task also returns a checksum of what it worked on.
    """

    def __init__(self, operand: Operand, dtype: np.dtype[Any], machine: Machine) -> None:
        self.shape, self.dtype, self._original = operand.shape, dtype, operand
        self._name, self._passes = uuid.uuid4().hex, itertools.count()
        self._tiles: list[_MatrixTile] = []
        self._lock, self._is_sparse = threading.Lock(), is_sparse(operand)
        self._plan_for(machine)

    def _plan_for(self, machine: Machine) -> None:
        machine = machine_for([self._original], machine)

        def reads(plan: MatvecPlan) -> list[Reads]:
            cuts = plan.tiles if self._is_sparse else plan.chunks  # a task keeps its place between bands
            return [Reads(cuts, 1 if plan.kept_item_bytes else _USUAL_PRODUCTS, None, self._is_sparse)]

        def plan_for(a: Operand) -> MatvecPlan:
            if self._is_sparse:
                return plan_sparse_matvec(required_form(a), self.dtype.itemsize, machine)
            in_remote_scratch = not scratch.folder.is_local and any(source.staged_as for source in a.blocks)
            local = all(source.is_local for source in a.sources) and not in_remote_scratch
            return plan_matvec(layout_of(a, "a"), a.dtype.itemsize, self.dtype.itemsize, local, machine)

        self.machine, self._session, scratch = machine, Session(), Scratch(scratch_root())
        self._graph = Graph(machine, scratch, self._name)
        [self._operand], self.plan = self._graph.planned([self._original], "a", plan_for, reads)
        self._layout = layout_of(self._operand, "a")
        check_some_worker_fits(max(self.plan.load_memory, self.plan.product_memory))
        self._remove_scratch = weakref.finalize(self, scratch.remove)

    def close(self) -> None:
        """Free the workers' memory and the scratch now, rather than when this is collected."""
        self._session.release()
        self._remove_scratch()

    def start(self, vectors: Sequence[Operand] = ()) -> list[NDArray[Any]]:
        """Compute what is lazy in the matrix, unless that is done, and return the values of `vectors`.

        They are computed in one run with it, because they may share an impure or a costly step.
        """
        with self._lock:
            first = not self._tiles
            if first and active_client() is not self._session.client:
                self._plan_for(current_machine())
            graph = self._graph if first else Graph(self.machine, self._graph.scratch, self._name)
            tiles = [self._add_tile(i, box) for i, box in enumerate(g.boxes(self.plan.tiles)) if first]
            wanted = [self._add_vector(graph, x) for x in vectors]
            if graph.uses_scratch:
                graph.scratch.create()
            held = dict.fromkeys(key for tile in tiles for key in tile.source.dependencies)
            names = self._session.keep(graph.finished(f"operator-{self._name}"), [*held, *wanted])
            values = [self._session.take(names[key]) for key in wanted]
            self._tiles += [replace(tile, source=tile.source.substitute(names)) for tile in tiles]
            return values

    def times(self, x: NDArray[Any], transposed: bool = False) -> NDArray[Any]:
        """A·x, or Aᵀ·x if `transposed`, for a C-ordered matrix `x` in whose dtype it is summed."""
        if x.dtype.kind == "c" and self.dtype.kind != "c":
            return self.times(x.view(x.real.dtype), transposed).view(x.dtype)
        if not self._tiles:
            self.start()
        y = np.zeros((self.shape[transposed], x.shape[1]), x.dtype)
        most, out, inner = self.plan.columns(x.itemsize), int(transposed), int(not transposed)
        for first in range(0, x.shape[1], most):
            # y[i] = Σ A[i, j]·x[j], for as many columns as fit. Tiles with the same j share one copy of x[j].
            block, sums = x[:, first : first + most], y[:, first : first + most]
            parts = {
                j: np.ascontiguousarray(block[j.start : j.stop]) for j in g.spans(self.plan.tiles[inner])
            }
            terms = [(a, a.job.box[out], (parts[a.job.box[inner]], transposed)) for a in self._tiles]
            nbytes, flops = self.plan.vector_bytes(x.itemsize), flops_per_term(x.dtype)
            self._add_up(sums, "multiply", terms, nbytes * block.shape[1], flops * block.shape[1])
        return y

    def diagonal_blocks(self, size: int) -> NDArray[Any]:
        """An (n, size) array: the blocks on the diagonal of a square matrix, one above the other."""
        if not self._tiles:
            self.start()
        terms = [(a, rows, (size,)) for a in self._tiles if (rows := diagonal_rows(a.job.box, size))]
        band = np.zeros((self.shape[0], size), self.dtype)
        self._add_up(band, "diagonal", terms, max(len(rows) for _, rows, _ in terms) * size * band.itemsize)
        return band

    def _add_tile(self, number: int, box: g.Box) -> _MatrixTile:
        """If the plan keeps the tiles, this adds the task that loads one."""
        a, plan = self._operand, self.plan
        lazy = {source.staged_as or source.token for source in a.blocks if source.lazy}
        computed = tuple(key for key in a.keys(box) if (key if isinstance(key, str) else key[0]) in lazy)
        chunks, inputs = g.clip(plan.chunks, box), self._graph.inputs([(a, box)])
        job: TileJob | SparseTileJob
        if self._is_sparse and (form := sparse_form(a)) is not None:
            job = SparseTileJob(form, chunks[form.transposed], plan.reading.lanes, bool(computed))
            cost, entries = form.cost(job.edges), form.nnz(job.rows)
        else:
            job = TileJob(a, chunks, plan.reading, computed)
            cost, entries = self._layout.cost(job.panels), g.size_of(box)
        if not plan.kept_item_bytes:
            return _MatrixTile(job, entries, inputs, cost)
        dtype = self.dtype if plan.kept_item_bytes == self.dtype.itemsize else a.dtype
        # The affinity spreads the tiles evenly over the workers, and the products then go where they are.
        tag = Tag(EAGER, plan.load_memory, cost, affinity=(number + 0.5) / g.count(plan.tiles), device="cpu")
        loaded = self._graph.add(
            (f"matvec-load-{self._name}", number), tag, type(job).load, job, dtype, inputs
        )
        return _MatrixTile(job, entries, Alias(loaded.key), Cost())

    def _add_vector(self, graph: Graph, x: Operand) -> str:
        graph.use(x)
        key, tag = f"matvec-vector-{uuid.uuid4().hex}", Tag(EAGER, 2 * x.size * x.dtype.itemsize)
        graph.add(key, tag, read_whole, x, graph.inputs([(x, g.whole(x.shape))]))
        return key

    def _add_up(
        self, total: NDArray[Any], method: str, terms: Sequence[_Term], extra_bytes: int, entry_flops: int = 0
    ) -> None:
        """total[rows] += job.method(source, *args), with a task for each term, summed on the client."""
        name, number = f"matvec-{method}-{self._name}", next(self._passes)
        function = getattr(type(terms[0][0].job), method)
        threads = self.machine.blas_threads(len(terms))
        tag = Tag(
            EAGER,
            self.plan.product_memory + extra_bytes,
            threads=threads,
            device="cpu",
            shapes=self._graph.shapes,
        )
        # Sending a tile to a GPU is as much traffic as one product, so "auto" sends only kept tiles.
        if self.machine.device != "auto" or self.plan.kept_item_bytes:
            tag = replace(tag, device=self.machine.device)
        tasks = [
            TaggedTask(
                (name, number, i),
                function,
                a.job,
                a.source,
                *args,
                tag=replace(tag, cost=a.cost + Cost(entry_flops * a.entries)),
            )
            for i, (a, _, args) in enumerate(terms)
        ]
        for (tile, rows, _), (values, checksum) in zip(terms, self._session.compute(tasks), strict=True):
            if tile.checksum not in (None, checksum):
                raise StoreError(
                    "part of a was lost with a worker, and has other values now that it is computed again: "
                    "write a with to_zarr, and leave it unchanged while it is in use"
                )
            tile.checksum = checksum
            with np.errstate(all="ignore"):
                total[rows.start : rows.stop] += values
