"""Products of arrays whose chunk sizes are unknown.

The planner needs sizes, so this second builder must stay: it gives each pair of Dask's blocks a task, which
checks shapes and memory as it runs.
"""

from __future__ import annotations

import itertools
import math
from typing import Any

import dask.array as da
import numpy as np
from dask.task_spec import Task, TaskRef
from numpy.typing import NDArray

from daskblas.algorithms.gemm.contraction import Contraction, Labels
from daskblas.algorithms.gemm.graph import sum_in_tree
from daskblas.cluster.machine import scratch_root
from daskblas.cluster.tags import EAGER, Tag, in_turn
from daskblas.core.machine import Machine
from daskblas.core.summary import Cost, format_bytes
from daskblas.engine.graph import Graph, machine_for, token_of
from daskblas.errors import BudgetError, ShapeError
from daskblas.kernels.gemm import GemmKernel
from daskblas.operands.expression import Scalar
from daskblas.operands.results import lazy_like
from daskblas.operands.sources.blocks import checked_block
from daskblas.storage.scratch import Scratch

_FAN_IN = 4


def unsized_product(
    label: str, a: da.Array, b: da.Array, labels: Contraction, kernel: GemmKernel, machine: Machine
) -> da.Array:
    chunks, machine = labels.chunks(a.chunks, b.chunks), machine_for([a, b], machine)
    a, b = _aligned(a, labels.a, chunks), _aligned(b, labels.b, chunks)
    described = a.name, b.name, repr(labels), kernel.dtype.str, Scalar.of(kernel.alpha).text, *kernel.variant
    token = token_of(*described, machine.memory, machine.device)
    name = f"{label}-{token}"
    graph = Graph(machine, Scratch(scratch_root()), salt="")
    graph.algorithms.append("block by block, sizes unknown and not counted")
    for x in (a, b):
        graph.depend_on(x.name, x.dask)
    adding = Tag(EAGER, machine.memory, Cost())
    indices = list(itertools.product(*(range(len(chunks[label])) for label in labels.out)))
    for number, index in enumerate(indices):
        tag = Tag(EAGER + in_turn(number, 2 * len(indices)), machine.memory, Cost())
        # C[i, j] = Σ A[i, k]·B[k, j]
        parts: list[TaskRef] = []
        for inner in itertools.product(*(range(len(chunks[label])) for label in labels.inner)):
            at = dict(zip([*labels.out, *labels.inner], index + inner, strict=True))
            blocks = _block(a, labels.a, at), _block(b, labels.b, at)
            key = (f"gemm-{token}", number, len(parts))
            parts.append(graph.add(key, tag, _multiply, labels, kernel, machine.memory, *blocks))
        _, total = sum_in_tree(graph, (f"gemm-sum-{token}", number), kernel, parts, _FAN_IN, lambda _: adding)
        graph.add((name, *index), adding, _finished, kernel, total)
    out = tuple(chunks[label] for label in labels.out)
    return lazy_like(graph.finished(name), name, out, kernel.dtype, [a, b])


def _finished(kernel: GemmKernel, total: NDArray[Any]) -> NDArray[Any]:
    return np.asarray(kernel.finished(np.asarray(total)), kernel.dtype)


def _block(x: da.Array, axes: Labels, at: dict[Any, int]) -> Task:
    key = (x.name, *(at.get(label, 0) for label in axes))
    return Task(None, checked_block, TaskRef(key), key, x.dtype)


def _aligned(x: da.Array, axes: Labels, chunks: dict[Any, tuple[Any, ...]]) -> da.Array:
    changes: dict[int, tuple[Any, ...]] = {}
    for axis, (label, sizes) in enumerate(zip(axes, x.chunks, strict=True)):
        wanted = chunks[label]
        if not math.isnan(sum(sizes) + sum(wanted)):
            changes |= {} if sizes == wanted else {axis: wanted}
        elif len(sizes) != len(wanted):
            raise ShapeError(
                f"a and b share an axis of unknown length in {len(sizes)} chunks and in "
                f"{len(wanted)}: call compute_chunk_sizes() on them first"
            )
    return x.rechunk(changes) if changes else x


def _multiply(
    labels: Contraction, kernel: GemmKernel, memory: int, a: NDArray[Any], b: NDArray[Any]
) -> NDArray[Any]:
    length = dict(zip(labels.a, a.shape, strict=True))
    for label, n in zip(labels.b, b.shape, strict=True):
        if length.setdefault(label, n) != n:
            raise ShapeError(
                f"blocks of a {a.shape} and of b {b.shape} do not fit: call compute_chunk_sizes() first"
            )
    groups = labels.batch, labels.rows, labels.cols, labels.inner
    batch, rows, cols, depth = (math.prod(length[label] for label in group) for group in groups)
    needed = a.nbytes + b.nbytes + batch * rows * cols * kernel.tile_dtype.itemsize
    if needed > memory:
        raise BudgetError(
            f"a pair of blocks and their product need {format_bytes(needed, up=True)}, but a task may use "
            f"{format_bytes(memory)}: raise daskblas.memory, or call compute_chunk_sizes() on the arrays",
            needed,
        )

    def stack(x: NDArray[Any], axes: list[int], outer: int) -> NDArray[Any]:
        transposed = x.transpose(axes + [axis for axis in range(x.ndim) if axis not in axes])
        return transposed.reshape(batch, outer, depth).astype(kernel.panel_dtype(x.dtype), copy=False)

    total = np.zeros((batch, rows, cols), kernel.tile_dtype)
    backend = kernel.backend()
    with backend.resident(total, is_zero=True) as sums:
        left, right = backend.put(stack(a, labels.a_axes, rows)), backend.put(stack(b, labels.b_axes, cols))
        kernel.accumulate(sums, left, right, backend)
    return total.reshape([length[labels.out[axis]] for axis in labels.c_axes]).transpose(labels.result_axes)
