"""Small problems that keep one slot busy with one of daskblas's own kernels, or with its storage code.

A probe sets its problem up and gives an iterator. Each item is the amount of work that one more step did.
"""

from __future__ import annotations

import math
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np
from numpy.typing import NDArray

from daskblas.algorithms.tsqr.tasks import flops
from daskblas.algorithms.tsqr.tree import trees
from daskblas.core import grid as g
from daskblas.core.machine import MOST_LANES
from daskblas.kernels.buffers import padding
from daskblas.kernels.cpu.qr import factor_block, space_for
from daskblas.kernels.cpu.stencil import advance
from daskblas.kernels.gemm import GemmKernel
from daskblas.kernels.householder import QrNode, descend, fold
from daskblas.kernels.stencil import Rule, empty_window, updates
from daskblas.kernels.window import Domain
from daskblas.operands.expression import Apply, Operand, Scalar
from daskblas.operands.layouts import layout_of
from daskblas.operands.reading import read
from daskblas.operands.sources.blocks import Blocks
from daskblas.storage.folder import Folder
from daskblas.storage.output import Output, new_document
from daskblas.storage.reader import StoredArray

Steps = Iterator[float]

_DOUBLE, _SINGLE = np.dtype("f8"), np.dtype("f4")
_BUSY_SIDE = 640  # of a product that seldom asks for the GIL
_MOST_TILES = 4  # that a writer stores
_FILLER = 0.1  # all its bytes differ from 0, so no store takes it for a hole


def _work_for(steps: Steps, seconds: float) -> float:
    """The work of at least one step, and of as many more as begin within `seconds`."""
    start, done = time.perf_counter(), 0.0
    for amount in steps:
        done += amount
        if time.perf_counter() - start >= seconds:
            break
    return done


def seconds_each(steps: Steps, seconds: float) -> float:
    """The time of a unit of work."""
    start, done = time.perf_counter(), _work_for(steps, seconds)
    return (time.perf_counter() - start) / done


def cpu_seconds_each(steps: Steps, seconds: float) -> float:
    """The time that a unit of work in another thread keeps a product in this one off its core.

    Unlike the process's CPU time, this sees a server on the same cores, and sees that spare cores are free.
    """
    side = _BUSY_SIDE if seconds else 16
    kernel = gemm(_DOUBLE, side, side)
    with ThreadPoolExecutor(1) as pool:
        start, start_on_core = time.perf_counter(), time.thread_time()
        beside = pool.submit(_work_for, steps, seconds)
        while not beside.done():
            next(kernel)
        elapsed, on_core = time.perf_counter() - start, time.thread_time() - start_on_core
    return max(0.0, elapsed - on_core) / beside.result()


def _again(amount: float, step: Any, *args: Any) -> Steps:
    while True:
        step(*args)
        yield amount


def gemm(dtype: np.dtype[Any], side: int, depth: int) -> Steps:
    kernel, gap = GemmKernel(dtype), padding(side * dtype.itemsize) // dtype.itemsize
    tile = np.ones((1, side, side + gap), dtype)[..., :side]
    a, b = np.full((2, 1, side, depth), _FILLER, dtype)
    return _again(kernel.flops_per_term * side * side * depth, kernel.accumulate, tile, a, b)


def tsqr(side: int, columns: int, with_q: bool, fitted: bool = False) -> Steps:
    """A well-conditioned block of at most side² elements, and its join with the blocks before.

    If `fitted`, its last column is a right-hand side that the others nearly explain.
    """
    usual = next(trees((0, 1), columns)).block_rows * 3 // 4  # halving leaves from half the most to the most
    rows = max(2 * columns, min(usual, side * side // columns))
    a = np.random.default_rng(0).random((rows, columns)) - 0.5
    space, out = np.ones(space_for(rows, columns, _DOUBLE)), np.ones_like(a)
    identity = np.eye(columns, order="F")
    pieces = [a[:, :-1].copy(), a.sum(1, keepdims=True)] if fitted else [a]

    def step() -> None:
        block = factor_block(pieces, space)
        assert block is not None
        node = fold([(0, block), (1, QrNode(identity.copy("F")))], keep=with_q)
        if with_q:
            block.times(next(descend(node, identity.copy("F")))[1], out)

    return _again((1 + with_q) * flops(_DOUBLE, rows, columns, columns), step)


def stencil(side: int, steps: int) -> Steps:
    shape, offsets = (side, side), ((-1, 0), (1, 0), (0, -1), (0, 1))
    rule = Rule(Domain(shape, ("fixed", "fixed"), (1, 1)), _DOUBLE, offsets, (0.25,) * 4, is_mean=True)
    box, fields = g.whole(shape), empty_window(1, shape, _DOUBLE, _DOUBLE)
    fields[...] = _FILLER
    work = rule.flops_per_cell(False) * updates(rule.domain, box, box, steps)
    return _again(work, advance, rule, box, box, steps, fields)


def elementwise(side: int) -> Steps:
    """A cast, a product and a sum. The amount is the bytes that they make."""
    shape, number = (side, side), Scalar.of(np.float32(_FILLER))
    source = Operand.of(Blocks("x", ((0, side), (0, side)), np.dtype("i2"), lazy=False))
    product = Apply("multiply", (source.root, number), _SINGLE, np.multiply)
    operand = Operand(Apply("add", (product, number), _SINGLE, np.add), shape, _SINGLE)
    inputs, out = {("x", 0, 0): np.ones(shape, "i2")}, np.ones(shape, _SINGLE)
    made = layout_of(operand, "x").temporary_item_bytes * operand.size
    return _again(made, read, operand, g.whole(shape), out, inputs)


def fresh_memory(side: int) -> Steps:
    def step() -> None:
        np.empty(nbytes, np.uint8)[::4096] = 1

    nbytes = 2 * side * side * _DOUBLE.itemsize
    return _again(nbytes, step)


def _tile(shape: g.Shape) -> NDArray[Any]:
    return np.full(shape, _FILLER)


def _box(number: int, shape: g.Shape) -> g.Box:
    return range(number * shape[0], (number + 1) * shape[0]), range(shape[1])


def writing(folder: Folder, shape: g.Shape, chunks: g.Shape) -> Steps:
    """Tiles of `shape` into a new array. The amount is the objects."""
    output, tile = Output(folder, None), _tile(shape)
    output.prepare((_MOST_TILES * shape[0], shape[1]), _DOUBLE, chunks, {}, overwrite=False, resume=False)
    output.begin()

    def steps() -> Steps:
        for number in range(_MOST_TILES):
            output.writer.write(_box(number, shape), tile, MOST_LANES)
            yield math.prod(shape) / math.prod(chunks)

    return steps()


def reading(folder: Folder, shape: g.Shape, chunks: g.Shape) -> Steps:
    """The tiles that `writing` has stored, again and again. The amount is the objects."""
    document = new_document((_MOST_TILES * shape[0], shape[1]), _DOUBLE, chunks, {})
    array, out = StoredArray(folder, document, require_chunks=True), _tile(shape)
    objects = math.prod(shape) // math.prod(chunks)
    tiles = len(folder.listing()) // objects

    def steps() -> Steps:
        while True:
            for number in range(tiles):
                array.read(_box(number, shape), out, MOST_LANES)
                yield objects

    return steps()


def round_trips(folder: Folder, key: str) -> Steps:
    return _again(1, folder.get, key)
