"""The compiled loops over a CSR matrix. This module imports Numba; `cpu.sparse` prepares the arguments.

No loop checks an index. Indices are unsigned: the test for a negative one would take as long as the work.

A product with a block of vectors keeps one row of the block in vector registers. LLVM does not find that
form by itself, so `_load`, `_store` and `_add_multiple` spell it out. The length of the tuple `lines` is the
width of the block in cache lines: being part of a type, it is known to the compiler.
"""

from __future__ import annotations

from typing import Any

from llvmlite import ir
from numba import types, uint64
from numba.core import cgutils
from numba.extending import intrinsic, models, register_model

from daskblas.kernels.cpu.jit import compiled

_ONE = uint64(1)
_AHEAD = 3  # rows
_intrinsic: Any = intrinsic  # its annotations keep the first parameter, which callers do not pass


class _Vector(types.Type):
    def __init__(self, dtype: Any, lanes: int) -> None:
        self.dtype, self.lanes = dtype, lanes
        super().__init__(f"daskblas.Vector({dtype}, {lanes})")


@register_model(_Vector)
class _VectorModel(models.PrimitiveModel):
    def __init__(self, manager: Any, vector: _Vector) -> None:
        element = manager.lookup(vector.dtype).get_value_type()
        super().__init__(manager, vector, ir.VectorType(element, vector.lanes))


def _address(context: Any, builder: Any, array_type: Any, array: Any, row: Any, vector: Any) -> Any:
    data = context.make_array(array_type)(context, builder, array).data
    return builder.gep(builder.bitcast(data, vector.as_pointer()), [row])


@_intrinsic
def _load(typing: Any, block: Any, row: Any, lines: Any) -> Any:
    vector = _Vector(block.dtype, len(lines) * 512 // block.dtype.bitwidth)

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        address = _address(context, builder, block, args[0], args[1], context.get_value_type(vector))
        return builder.load(address, align=1)

    return vector(block, types.uint64, lines), generate


@_intrinsic
def _store(typing: Any, block: Any, row: Any, vector: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, args: Any) -> None:
        builder.store(args[2], _address(context, builder, block, args[0], args[1], args[2].type), align=1)

    return types.void(block, types.uint64, vector), generate


@_intrinsic
def _add_multiple(typing: Any, total: Any, factor: Any, vector: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        y, alpha, x = args
        first = builder.insert_element(ir.Constant(x.type, ir.Undefined), alpha, ir.IntType(32)(0))
        everywhere = ir.Constant(ir.VectorType(ir.IntType(32), vector.lanes), None)
        product = builder.fmul(builder.shuffle_vector(first, first, everywhere), x, flags=["contract"])
        return builder.fadd(y, product, flags=["contract"])

    return vector(total, vector.dtype, vector), generate


@_intrinsic
def _prefetch(typing: Any, array: Any, place: Any) -> Any:
    """Ask for the four cache lines from array[place] on. An address beyond the array does no harm."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> None:
        data, word = context.make_array(array)(context, builder, args[0]).data, ir.IntType(32)
        start = builder.bitcast(builder.gep(data, [args[1]]), cgutils.voidptr_t)
        kind = ir.FunctionType(ir.VoidType(), [cgutils.voidptr_t, word, word, word])
        prefetch = cgutils.get_or_insert_function(builder.module, kind, "llvm.prefetch.p0")
        for offset in range(0, 256, 64):
            builder.call(prefetch, [builder.gep(start, [word(offset)]), word(0), word(2), word(1)])

    return types.void(array, types.uint64), generate


@compiled(forceinline=True)
def _look_ahead(i: Any, starts: Any, indices: Any, data: Any, block: Any) -> None:
    """The runs of a row are too short for the processor to foresee them."""
    later = min(i + _AHEAD, len(starts) - 1)
    _prefetch(indices, starts[later])
    _prefetch(data, starts[later])
    _prefetch(block, uint64(later * block.shape[1]))


# The next two take each row from `starts` up to its first index of `limit` or more, and leave that place in
# `starts`. So successive calls each use a part of the block that fits the cache, if the indices are sorted.


@compiled()
def gather(
    out: Any, starts: Any, stops: Any, indices: Any, data: Any, x: Any, limit: Any, lines: Any
) -> None:
    """out += A·x."""
    for i in range(len(starts)):
        _look_ahead(i, starts, indices, data, out)
        p, stop, total = starts[i], stops[i], _load(out, i, lines)
        while p < stop and indices[p] < limit:
            total = _add_multiple(total, data[p], _load(x, indices[p], lines))
            p += _ONE
        starts[i] = p
        _store(out, i, total)


@compiled()
def scatter(
    out: Any, starts: Any, stops: Any, indices: Any, data: Any, x: Any, limit: Any, lines: Any
) -> None:
    """out += Aᵀ·x."""
    for i in range(len(starts)):
        _look_ahead(i, starts, indices, data, x)
        p, stop, row = starts[i], stops[i], _load(x, i, lines)
        while p < stop and indices[p] < limit:
            j = indices[p]
            _store(out, j, _add_multiple(_load(out, j, lines), data[p], row))
            p += _ONE
        starts[i] = p


@compiled()
def gather_one(out: Any, indptr: Any, indices: Any, data: Any, x: Any) -> None:
    """out += A·x for one vector."""
    for i in range(len(out)):
        total = out[i]
        for p in range(indptr[i], indptr[i + 1]):
            total += data[p] * x[indices[p]]
        out[i] = total


@compiled()
def scatter_one(out: Any, indptr: Any, indices: Any, data: Any, x: Any) -> None:
    """out += Aᵀ·x for one vector."""
    for i in range(len(x)):
        factor = x[i]
        for p in range(indptr[i], indptr[i + 1]):
            out[indices[p]] += data[p] * factor


@compiled()
def multiply(out: Any, indptr: Any, indices: Any, data: Any, x: Any, transpose: Any) -> None:
    """out += A·x or Aᵀ·x, in any dtype and at any width."""
    for i in range(len(indptr) - 1):
        for p in range(indptr[i], indptr[i + 1]):
            target, source = (out[indices[p]], x[i]) if transpose else (out[i], x[indices[p]])
            for c in range(len(source)):
                target[c] += data[p] * source[c]


@compiled()
def gram(out: Any, a: Any, b: Any, lower: Any, cursors: Any, work: Any) -> None:
    """out += Aᵀ·B. Each is (indptr, indices, data). With `lower`, both have the same sorted indices.

    The entries of A are visited by columns, so that one row of `out` at a time is in the cache. `cursors`
    has a zero for each column and one more, and `work` a row of three for each entry of A.
    """
    (a_indptr, a_indices, a_data), (b_indptr, b_indices, b_data) = a, b
    for p in range(a_indptr[0], a_indptr[-1]):
        cursors[a_indices[p] + _ONE] += _ONE
    for j in range(1, len(cursors)):
        cursors[j] += cursors[j - 1]
    for i in range(len(a_indptr) - 1):
        for p in range(a_indptr[i], a_indptr[i + 1]):
            place = cursors[a_indices[p]]
            cursors[a_indices[p]] = place + _ONE
            work[place, 0] = p - a_indptr[0]
            work[place, 1] = b_indptr[i] - b_indptr[0]
            work[place, 2] = (p + _ONE if lower else b_indptr[i + 1]) - b_indptr[0]
    factors, columns, values = a_data[a_indptr[0] :], b_indices[b_indptr[0] :], b_data[b_indptr[0] :]
    first = uint64(0)
    for j in range(len(out)):
        row = out[j]
        for place in range(first, cursors[j]):
            factor = factors[work[place, 0]]
            for q in range(uint64(work[place, 1]), uint64(work[place, 2])):
                row[columns[q]] += factor * values[q]
        first = cursors[j]


@compiled()
def moments(indices: Any, data: Any, sums: Any) -> None:
    """For each column: its first entry, the count of entries, and the sums of their offsets from the first
    and of the squares of those."""
    for p in range(len(data)):
        j = indices[p]
        if sums[j, 1] == 0:
            sums[j, 0] = data[p]
        offset = data[p] - sums[j, 0]
        sums[j, 1] += 1
        sums[j, 2] += offset
        sums[j, 3] += offset * offset
