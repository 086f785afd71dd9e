"""Rules for the layers that lead from sparse matrices to dask arrays."""

from __future__ import annotations

from daskblas.core.grid import ceil_div, count
from daskblas.operands.expression import Operand
from daskblas.operands.sparse.compressed import in_memory
from daskblas.operands.sparse.csr import densified, is_sparse
from daskblas.operands.tracing.blockwise import from_array_target
from daskblas.operands.tracing.tracer import GraphArray

_MOST_HELD = 2**22  # entries in one block


def made_dense(x: GraphArray) -> Operand | None:
    """The layer of `with_dense_blocks`."""
    return below.operand if x.layer.task.func is densified and (below := x.only_input()) else None


def sparse_in_memory(x: GraphArray) -> Operand | None:
    """A sparse matrix that was given to `dask.array.from_array`."""
    value = from_array_target(x.graph, x.name)
    if not is_sparse(value) or value.ndim != 2 or getattr(value, "fill_value", 0) != 0:
        return None
    length = max(1, min(ceil_div(value.nnz, count(x.grid)), _MOST_HELD))
    source, transposed = in_memory(value, x.as_dense_blocks().label, length, x.name)
    return Operand.of(source).transpose((1, 0) if transposed else (0, 1))
