"""A graph under construction, and how operands get to its tasks."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import Any, TypeVar

import numpy as np
from dask.task_spec import Task, TaskRef
from numpy.typing import NDArray

from daskblas.cluster.machine import current_machine
from daskblas.cluster.tags import EAGER, Tag, TaggedTask
from daskblas.errors import BudgetError
from daskblas.meter import holding
from daskblas.operands.expression import Operand
from daskblas.operands.fingerprint import digest
from daskblas.operands.results import ResultLayer, any_on_device, layered
from daskblas.operands.sources import Blocks, Inputs, Source, checked_block
from daskblas.plan.grid import Box, Shape
from daskblas.plan.machine import Device, Machine
from daskblas.plan.summary import Cost
from daskblas.storage.scratch import Scratch

P = TypeVar("P")


def token_of(*description: Any) -> str:
    return digest(description)[:32]


def by_token(source: Source) -> Any:
    return [source.token, getattr(source, "staged_as", None)]


def machine_for(operands: Iterable[Any], machine: Machine) -> Machine:
    """Only a worker with a GPU can take CuPy blocks, whatever `daskblas.device` is."""
    return current_machine("gpu") if machine.device != "gpu" and any_on_device(operands) else machine


class Graph:
    """`salt` sets this graph's keys apart from those of the same plan with another scratch or output."""

    def __init__(self, machine: Machine, scratch: Scratch, salt: str) -> None:
        self.machine, self.scratch, self.salt = machine, scratch, salt
        self.tasks: dict[Any, Task] = {}
        self.algorithms: list[str] = []
        self.lower_bound_bytes = 0
        self.witnesses: list[Any] = []
        """Keys of digests. Tiles of two runs fit together only if the runs agree on these."""
        self.uses_scratch = False
        self._device = machine.device
        self._below: dict[str, Any] = {}
        self._to_stage: dict[Any, Blocks] = {}

    def add(self, key: Any, tag: Tag, function: Callable[..., Any], *args: Any) -> TaskRef:
        self.tasks[key] = TaggedTask(key, function, *args, tag=self.with_device(tag))
        return TaskRef(key)

    def rename(self, old: Any, new: Any) -> None:
        """Nothing may refer to the task yet."""
        task = self.tasks.pop(old)
        assert isinstance(task, TaggedTask)
        self.add(new, task.tag, task.func, *task.args)

    def with_device(self, tag: Tag) -> Tag:
        return tag if tag.device else replace(tag, device=self._device)

    @contextmanager
    def on(self, device: Device) -> Iterator[None]:
        """Tasks that are added in the block use `device`, whatever the machine's is."""
        before, self._device = self._device, device
        try:
            yield
        finally:
            self._device = before

    def depend_on(self, name: str, graph: Any) -> None:
        self._below[name] = graph

    def planned(
        self, operands: Sequence[Operand], plan: Callable[..., P], streamed: bool = False
    ) -> tuple[list[Operand], P]:
        """Decide which computed arrays go through scratch, and call `plan` with the operands that result.

        They stay Dask dependencies if a task can hold its share, and if together they fit the workers' memory
        or are `streamed`: used by a few neighbouring tasks and then released.
        """
        blocks = sorted(dict.fromkeys(b for x in operands for b in x.blocks), key=lambda b: b.nbytes)
        held = np.cumsum([b.nbytes * b.lazy for b in blocks], dtype=float)
        room = math.inf if streamed else self.machine.holdable_bytes
        staged = [b for b, total in zip(blocks, held, strict=True) if b.lazy and total > room]
        for source in blocks:
            self.depend_on(source.token, source.graph)
        try:
            chosen = self._with_staged(operands, staged)
            return chosen, plan(*chosen)
        except BudgetError as refusal:
            if len(staged) == len(blocks):
                raise
            try:
                chosen = self._with_staged(operands, blocks)
                return chosen, plan(*chosen)
            except BudgetError as second:
                raise min(refusal, second, key=lambda error: error.needed) from None

    def _with_staged(self, operands: Sequence[Operand], staged: Sequence[Blocks]) -> list[Operand]:
        def change(source: Source) -> Source:
            if not isinstance(source, Blocks) or source not in staged:
                return source
            key = f"staged-{token_of(source.token, self.salt)}"
            self._to_stage[key] = source
            return source.staged(key)

        return [operand.with_sources(change) for operand in operands]

    def inputs(self, reads: Iterable[tuple[Operand, Box]]) -> Task:
        """An argument that becomes the `Inputs` with which a task can read these boxes."""
        keys = tuple(dict.fromkeys(key for operand, box in reads for key in operand.keys(box)))
        for key in keys:
            if key in self._to_stage and key not in self.tasks:
                self._stage(key, self._to_stage[key])
        return Task(None, _by_key, keys, *map(TaskRef, keys))

    def _stage(self, key: str, source: Blocks) -> None:
        self.uses_scratch = True
        saved = {}
        for index in np.ndindex(*(len(edges) - 1 for edges in source.grid)):
            shape, block = source.block_shape(index), (source.token, *index)
            if nbytes := math.prod(shape) * source.dtype.itemsize:
                tag = Tag(EAGER, 2 * nbytes, Cost(bytes_written=nbytes, requests=2))
                name = (key.replace("staged", "stage", 1), *index)
                saved[index] = self.add(
                    name, tag, _save, self.scratch, block, shape, source.dtype, TaskRef(block)
                )
        self.add(key, Tag(EAGER, 0), _manifest, self.scratch, tuple(saved), *saved.values())

    def finished(self, name: str, recipe: Any = None) -> Any:
        """The Dask graph, with these tasks as its layer `name`."""
        layer = ResultLayer(self.tasks)
        layer.recipe, layer.lower_bound_bytes = recipe, self.lower_bound_bytes
        layer.witnesses, layer.uses_scratch = tuple(self.witnesses), self.uses_scratch
        layer.algorithm = "; ".join(self.algorithms) + (" (through scratch)" if self.uses_scratch else "")
        return layered(name, layer, self._below)


def held_bytes(inputs: Inputs) -> int:
    return sum(getattr(value, "nbytes", 0) for value in inputs.values())


def _by_key(keys: tuple[Any, ...], *values: Any) -> Inputs:
    return dict(zip(keys, values, strict=True))


def _save(scratch: Scratch, key: Any, shape: Shape, dtype: np.dtype[Any], block: NDArray[Any]) -> str:
    block = checked_block(block, key, dtype, shape).astype(dtype, copy=False)
    with holding(block.nbytes):
        return scratch.save(block)


def _manifest(scratch: Scratch, indices: tuple[Shape, ...], *names: str) -> tuple[Scratch, Inputs]:
    return scratch, _by_key(indices, *names)
