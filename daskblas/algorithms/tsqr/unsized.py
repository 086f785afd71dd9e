"""TSQR of arrays whose chunk sizes are unknown: a leaf is a row of blocks, and checks itself as it runs."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import astuple, dataclass, replace
from typing import Any

import dask.array as da
import numpy as np
from dask.task_spec import List, Task, TaskRef

from daskblas.algorithms.tsqr import tasks
from daskblas.algorithms.tsqr.joins import LeafSpec, TreeTasks
from daskblas.algorithms.tsqr.tasks import Leaf, Part
from daskblas.algorithms.tsqr.tree import trees
from daskblas.cluster.machine import scratch_root
from daskblas.cluster.tags import EAGER, Tag, in_turn
from daskblas.core.grid import grid_of
from daskblas.core.machine import Machine
from daskblas.core.summary import Cost, format_bytes
from daskblas.engine.graph import Graph, machine_for, token_of
from daskblas.errors import BudgetError, ShapeError
from daskblas.kernels.finishes import Finish, Qr, Svd
from daskblas.kernels.householder import Matrix
from daskblas.operands.expression import Operand
from daskblas.operands.results import lazy_like
from daskblas.operands.sources.blocks import Blocks, checked_block
from daskblas.storage.scratch import Scratch

_ADVICE = "call compute_chunk_sizes() first"


@dataclass(frozen=True)
class _Job:
    names: tuple[str, ...]
    transposed: bool
    dtype: np.dtype[Any]
    finish: Finish
    has_second_pass: bool
    memory: int


class UnsizedFactorisation:
    """As `Factorisation`, for matrices that are given as dask arrays by name."""

    def __init__(
        self,
        arrays: dict[str, da.Array],
        transposed: bool,
        small: Sequence[Part],
        dtype: np.dtype[Any],
        finish: Finish,
        has_second_pass: bool,
        machine: Machine,
    ) -> None:
        if len({x.numblocks[0] for x in arrays.values()}) > 1:
            raise ShapeError(
                f"{' and '.join(arrays)} have rows of unknown number in different chunks: {_ADVICE}"
            )
        machine = machine_for([*arrays.values(), *(x.operand for x in small)], machine)
        if has_second_pass or isinstance(finish, Qr):
            machine = replace(machine, device=machine.steady_device)
        self._arrays, self._small, self._machine = list(arrays.values()), small, machine
        self._job = _Job(tuple(arrays), transposed, dtype, finish, has_second_pass, machine.memory)
        others = [part.operand.describe(lambda source: source.token) for part in small]
        described = [x.name for x in self._arrays], others, finish.label, astuple(finish)
        self._token = token_of(
            described, transposed, dtype.str, has_second_pass, machine.memory, machine.device
        )

    def result(
        self, label: str, index: int, chunks: Any, dtype: np.dtype[Any], long: bool, transposed: bool
    ) -> da.Array:
        graph = Graph(self._machine, Scratch(scratch_root()), salt="")
        graph.algorithms.append("tsqr: block by block, sizes unknown and not counted")
        job, name = self._job, f"{label}-{token_of(self._token, index, transposed, dtype.str)}"
        for x in self._arrays:
            graph.depend_on(x.name, x.dask)
        leaves = [self._leaf(i) for i in range(self._arrays[0].numblocks[0])]
        tree = TreeTasks(graph, self._token, leaves, 2, job.memory, job.memory)
        for part in self._small:
            graph.use(part.operand)
        small = [
            Task(None, tasks.read_small, x, graph.inputs([(x.operand, tuple(map(range, x.operand.shape)))]))
            for x in self._small
        ]
        parts = tree.finish(job.finish, Tag(EAGER, job.memory, Cost()), *small)
        parts = tree.signed(job.finish, parts, job.dtype, job.memory) if long or len(chunks) == 2 else parts
        shape, order = tuple(map(sum, chunks)), -1 if transposed else 1
        if not long:
            key, tag = (name, *[0] * len(shape)), Tag(EAGER, job.memory, Cost())
            graph.add(key, tag, _checked, shape, Task(None, tasks.pick, parts, index, shape, dtype))
        for i, share in enumerate(tree.shares(parts) if long else ()):
            key = (name, *(i, 0)[: len(shape)][::order])
            tile = Task(None, tasks.long_tile, None, transposed, len(shape), List(leaves[i].leaf, share))
            tile = Task(None, np.asarray, tile, dtype)
            promised = (math.nan, *shape[::order][1:])[::order]
            graph.add(key, Tag(in_turn(i, len(leaves)), job.memory, Cost()), _checked, promised, tile)
        return lazy_like(graph.finished(name), name, chunks, dtype, self._arrays)

    def _leaf(self, i: int) -> LeafSpec:
        rows = []
        for x in self._arrays:
            keys = [(x.name, i, j) for j in range(x.numblocks[1])]
            rows.append(List(*(Task(None, checked_block, TaskRef(key), key, x.dtype) for key in keys)))
        return LeafSpec((f"tsqr-leaf-{self._token}", i), i, Task(None, _leaf_of, self._job, i, *rows), Cost())


def _leaf_of(job: _Job, number: int, *arrays: list[Matrix]) -> Leaf:
    heights = {len(block) for blocks in arrays for block in blocks}
    if len(heights) > 1:
        raise ShapeError(f"blocks {number} of {' and '.join(job.names)} differ in their rows: {_ADVICE}")
    [m], parts = heights, []
    inputs: dict[Any, Matrix] = {}
    for name, blocks in zip(job.names, arrays, strict=True):
        grid = grid_of([[m], [block.shape[1] for block in blocks]])
        source = Blocks(name, grid, np.result_type(*blocks), lazy=False)
        parts.append(Part(Operand.of(source), f"block {number} of {name}", job.transposed))
        inputs |= {(name, 0, j): block for j, block in enumerate(blocks)}
    if isinstance(job.finish, Svd) and job.finish.has_ones:
        parts.append(Part(Operand.full((m, 1), 1, job.dtype), "ones"))
    n = sum(part.operand.shape[1] for part in parts)
    tree = next(trees((0, m), n))
    rows = 2 * min(m, tree.block_rows) + 2 * m * job.has_second_pass
    needed = sum(block.nbytes for block in inputs.values()) + rows * n * job.dtype.itemsize
    needed = max(needed, job.finish.factors * min(n, m * 8) * n * 8)
    if needed > job.memory:
        raise BudgetError(
            f"block {number} of {job.names[0]} has {m} rows of {n}, and factoring it needs "
            f"{format_bytes(needed, up=True)}, but a task may use {format_bytes(job.memory)}: "
            f"raise daskblas.memory, or {_ADVICE}",
            needed,
        )
    edges = tuple(tree.edges.tolist())
    return Leaf(tuple(parts), job.dtype, edges, tuple(tree.addresses.tolist()), edges, inputs=inputs)


def _checked(promised: tuple[Any, ...], values: Matrix) -> Matrix:
    if any(n != wanted and not math.isnan(wanted) for n, wanted in zip(values.shape, promised, strict=True)):
        raise ShapeError(f"the axis of unknown length turned out to be the shorter one: {_ADVICE}")
    return values
