"""One round of an iteration: a graph of its own, from stored arrays to a stored state.

A round is no recipe, since its tasks give the residuals to the client as well as tiles to the store.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from daskblas.algorithms.stencil.graph import StencilGraph
from daskblas.algorithms.stencil.steps import StencilSteps
from daskblas.algorithms.stencil.tasks import Patch
from daskblas.cluster.machine import check_some_worker_fits, scratch_root
from daskblas.cluster.run import run
from daskblas.core import grid as g
from daskblas.core.layout import Target
from daskblas.core.machine import Machine
from daskblas.core.summary import Cost
from daskblas.engine.graph import Graph
from daskblas.engine.recipes import Copy
from daskblas.engine.writing import WriteGraph
from daskblas.operands.expression import Operand, Pick
from daskblas.operands.source import Source
from daskblas.operands.sources.blocks import Blocks
from daskblas.operands.sources.stored import Stored
from daskblas.storage.folder import Folder
from daskblas.storage.output import Output
from daskblas.storage.reader import StoredArray
from daskblas.storage.scratch import Scratch
from daskblas.storage.writer import Writer

_LARGEST_CHUNK = 2**21  # bytes; a halo fetches whole chunks
_SMALLEST_SHARED_CHUNK = 2**14  # elements; less is not worth another slot


def state_chunks(shape: g.Shape, item_bytes: int, machine: Machine) -> g.Shape:
    shared = max(math.prod(shape) // (4 * machine.slots), _SMALLEST_SHARED_CHUNK)
    return g.halve(shape, min(shared, min(_LARGEST_CHUNK, machine.memory // 32) // item_bytes))


def fields_of(state: StoredArray) -> tuple[Operand, ...]:
    """The newest iterate and the one before."""
    both, shape = Operand.of(Stored(state)), state.shape[1:]
    return tuple(both.view([Pick(None, i), *map(Pick, range(len(shape)))], shape) for i in range(2))


def _output(folder: Folder, shape: g.Shape, dtype: np.dtype[Any], chunks: g.Shape) -> Output:
    output = Output(folder, None)
    output.prepare(shape, dtype, chunks, {}, overwrite=True, resume=False)
    return output


@contextmanager
def _writing(outputs: Collection[Output], scratch: Scratch | None) -> Iterator[None]:
    with scratch or nullcontext():
        for output in outputs:
            output.begin()
        yield
    for output in outputs:
        output.finish()


def stored_copies(steps: StencilSteps, folder: Folder, machine: Machine) -> dict[Source, Source]:
    """Write below `folder`, in one run, whatever Dask would have to compute or send again for each round."""
    outputs: dict[Blocks, Output] = {}
    for source in dict.fromkeys(source for x in steps.operands for source in x.blocks):
        chunks = state_chunks(source.shape, source.dtype.itemsize, machine)
        outputs[source] = _output(folder.child(f"input-{len(outputs)}"), source.shape, source.dtype, chunks)
    if not outputs:
        return {}
    work = WriteGraph([(Copy(Operand.of(s)), o.writer, o.missing) for s, o in outputs.items()], machine)
    with _writing(outputs.values(), work.scratch):
        for upload in work.uploads:
            upload()
        run(work.graph, work.keys, {})
    return {source: Stored(StoredArray.open(output.folder)) for source, output in outputs.items()}


def run_round(
    steps: StencilSteps, machine: Machine, folder: Folder, when_planned: Callable[[], object]
) -> NDArray[np.float64]:
    """Write both fields after `steps` to a new zarr array. Returns each step's sum of squared changes.

    `when_planned` is called once the work is known to fit, and before anything is changed.
    """
    chunks = state_chunks(steps.shape, steps.dtype.itemsize, machine)
    output = _output(folder, (2, *steps.shape), steps.dtype, (1, *chunks))
    writer = output.writer
    graph = Graph(machine, Scratch(scratch_root()), salt=writer.run)
    passes = StencilGraph(steps, graph, Target(writer.grid[1:], buffer_bytes=writer.buffer_bytes), writer.run)
    check_some_worker_fits(passes.plan.task_memory)
    keys = []
    for key, box, tag, patch in passes.last_pass(lambda box: box):
        cost = writer.cost((range(2), *box)) + (tag.cost or Cost())
        keys.append(
            graph.add(key, replace(tag, cost=cost), _write, writer, passes.plan.write_lanes, patch).key
        )
    when_planned()
    with _writing([output], graph.scratch if graph.uses_scratch else None):
        squares, _ = run(graph.finished(f"round-{graph.salt}"), keys, {})
    with np.errstate(over="ignore"):
        return np.sum(squares, axis=0)


def _write(writer: Writer, lanes: int, patch: Patch) -> NDArray[np.float64]:
    writer.write((range(2), *patch.box), patch.values, lanes)
    return patch.squares
