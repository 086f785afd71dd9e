"""TSQR of arrays whose chunk sizes are unknown: a leaf is a row of blocks, and checks itself as it runs.

It shares `graph` and `tasks` with `sized`, but no plan and no sink: both of those need the number of rows.
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from contextvars import ContextVar
from dataclasses import astuple, dataclass, replace
from functools import partial
from typing import Any

import dask.array as da
import numpy as np
from dask.task_spec import List, Task, TaskRef

from daskblas.algorithms.tsqr import tasks
from daskblas.algorithms.tsqr.from_r import FromR, QrFromR
from daskblas.algorithms.tsqr.graph import LeafTask, TsqrGraph, WantedOutput
from daskblas.algorithms.tsqr.tasks import NamedOperand, TsqrLeaf
from daskblas.algorithms.tsqr.tree import trees
from daskblas.cluster.machine import scratch_root
from daskblas.cluster.tags import EAGER, Tag, in_turn
from daskblas.core.grid import grid_of
from daskblas.core.machine import Machine
from daskblas.core.summary import Cost, format_bytes
from daskblas.engine.graph import Graph, machine_for, token_of
from daskblas.errors import BudgetError, ShapeError
from daskblas.kernels.householder import Matrix
from daskblas.operands.expression import Operand
from daskblas.operands.results import lazy_like
from daskblas.operands.sources.blocks import Blocks, checked_block
from daskblas.storage.scratch import Scratch

_ADVICE = "call compute_chunk_sizes() first"
checks_shapes: ContextVar[bool] = ContextVar("daskblas_checks_shapes", default=True)
"""If not, and the unknown axis turns out to be the shorter one, blocks are smaller than declared."""


@dataclass(frozen=True)
class UnsizedQr:
    """As `TallQr`, for the arrays with these `names`. If `transposed`, the caller knows their transposes."""

    names: tuple[str, ...]
    transposed: bool
    small: tuple[NamedOperand, ...]
    dtype: np.dtype[Any]
    from_r: FromR
    has_q: bool
    passing_nan: str | None = None
    """The name of the array that `passes_nan`."""

    def result(
        self, arrays: list[da.Array], machine: Machine, label: str, wanted: WantedOutput, chunks: Any
    ) -> da.Array:
        """The lazy array of one output."""
        (index, dtype, long, transposed), others = wanted, [x.operand for x in self.small]
        if len({x.numblocks[0] for x in arrays}) > 1:
            names = " and ".join(self.names)
            raise ShapeError(f"{names} have rows of unknown number in different chunks: {_ADVICE}")
        machine = machine_for([*arrays, *others], machine)
        if self.has_q or isinstance(self.from_r, QrFromR):
            machine = replace(machine, device=machine.steady_device)
        inputs = [x.name for x in arrays], [x.describe(lambda source: source.token) for x in others]
        described = *inputs, self.from_r.label, astuple(self.from_r)
        token = token_of(
            described, self.transposed, self.dtype.str, self.has_q, machine.memory, machine.device
        )
        checked, mark = (_checked, ()) if checks_shapes.get() else (_unchecked, ("unchecked",))
        name = f"{label}-{token_of(token, index, transposed, dtype.str, *mark)}"

        graph, tag = Graph(machine, Scratch(scratch_root()), salt=""), Tag(EAGER, machine.memory, Cost())
        graph.algorithms.append("tsqr: block by block, sizes unknown and not counted")
        for x in arrays:
            graph.depend_on(x.name, x.dask)
        for operand in others:
            graph.use(operand)
        leaves = list(self._leaves(arrays, token, machine.memory))
        tsqr = TsqrGraph(graph, token, leaves, 2, machine.memory)
        outputs = tsqr.outputs(self.from_r, tag, self.small)
        if long or len(chunks) == 2:
            outputs = tsqr.signed(self.from_r, outputs, self.dtype, machine.memory)
        shape, order = tuple(map(sum, chunks)), -1 if transposed else 1
        if not long:
            values = Task(None, tasks.pick, outputs, index, shape, dtype)
            graph.add((name, *[0] * len(shape)), tag, checked, shape, values)
        for i, c in enumerate(tsqr.coefficients(outputs) if long else ()):
            # (Q·C)ᵢ = Qᵢ·Cᵢ
            tile = Task(None, tasks.long_tile, None, transposed, len(shape), List(leaves[i].leaf, c))
            key, promised = (name, *(i, 0)[: len(shape)][::order]), (math.nan, *shape[::order][1:])[::order]
            tag = replace(tag, priority=leaves[i].tag.priority)
            graph.add(key, tag, checked, promised, Task(None, np.asarray, tile, dtype))
        return lazy_like(graph.finished(name), name, chunks, dtype, arrays)

    def _leaves(self, arrays: list[da.Array], token: str, memory: int) -> Iterator[LeafTask]:
        count, make = arrays[0].numblocks[0], partial(_leaf_of, replace(self, small=()), memory)
        for i in range(count):
            rows = []
            for x in arrays:
                keys = [(x.name, i, j) for j in range(x.numblocks[1])]
                rows.append(List(*(Task(None, checked_block, TaskRef(key), key, x.dtype) for key in keys)))
            tag = Tag(in_turn(i, count), memory, Cost(), recycles=True)
            yield LeafTask((f"tsqr-leaf-{token}", i), i, Task(None, make, i, *rows), tag, tasks.factor_leaf)


def _leaf_of(qr: UnsizedQr, memory: int, number: int, *arrays: list[Matrix]) -> TsqrLeaf:
    """Row `number` of the blocks of each array, now that its size is known."""
    heights = {len(block) for blocks in arrays for block in blocks}
    if len(heights) > 1:
        raise ShapeError(f"blocks {number} of {' and '.join(qr.names)} differ in their rows: {_ADVICE}")
    [m], parts = heights, []
    inputs: dict[Any, Matrix] = {}
    for name, blocks in zip(qr.names, arrays, strict=True):
        grid = grid_of([[m], [block.shape[1] for block in blocks]])
        source = Blocks(name, grid, np.result_type(*blocks), lazy=False)
        label = f"block {number} of {name}"
        parts.append(NamedOperand(Operand.of(source), label, qr.transposed, name == qr.passing_nan))
        inputs |= {(name, 0, j): block for j, block in enumerate(blocks)}
    if qr.from_r.has_ones:
        parts.append(NamedOperand(Operand.full((m, 1), 1, qr.dtype), "ones"))
    n = sum(part.operand.shape[1] for part in parts)
    tree = next(trees((0, m), n, may_be_tall=False))
    rows = 2 * min(m, tree.block_rows) + 2 * m * qr.has_q
    needed = sum(block.nbytes for block in inputs.values()) + rows * n * qr.dtype.itemsize
    needed = max(needed, qr.from_r.factors * min(n, m * 8) * n * 8)
    if needed > memory:
        raise BudgetError(
            f"block {number} of {qr.names[0]} has {m} rows of {n}, and factoring it needs "
            f"{format_bytes(needed, up=True)}, but a task may use {format_bytes(memory)}: "
            f"raise daskblas.memory, or {_ADVICE}",
            needed,
        )
    edges = tuple(tree.edges.tolist())
    return TsqrLeaf(tuple(parts), qr.dtype, edges, tuple(tree.addresses.tolist()), edges, inputs=inputs)


def _checked(promised: tuple[Any, ...], values: Matrix) -> Matrix:
    if any(n != wanted and not math.isnan(wanted) for n, wanted in zip(values.shape, promised, strict=True)):
        raise ShapeError(f"the axis of unknown length turned out to be the shorter one: {_ADVICE}")
    return values


def _unchecked(promised: tuple[Any, ...], values: Matrix) -> Matrix:
    return values
