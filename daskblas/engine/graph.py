"""`Graph`: the tasks of a computation while they are being added.

A recipe's `build` needs only three of its methods:

1. `planned` calls the planner, and decides whether tasks read each operand themselves, get it from Dask, or
   find it in scratch.
2. `inputs` gives the argument with which a task can read some boxes of those operands.
3. `add` adds a task. The one that finishes a tile of the result goes to the `Sink` instead.

A long computation may also pass partial results through `kept`, so that a killed run resumes from them.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from typing import Any, TypeVar

from dask.task_spec import DataNode, Task, TaskRef
from numpy.typing import NDArray

from daskblas.cluster.annotated import with_annotations
from daskblas.cluster.machine import active_client, current_machine
from daskblas.cluster.tags import EAGER, Tag, TaggedTask
from daskblas.core.cost import factoring_gains_on_gpu
from daskblas.core.grid import Box, Shape
from daskblas.core.limits import check_tasks
from daskblas.core.machine import Device, Machine
from daskblas.core.meter import holding, phase
from daskblas.core.summary import Cost, OperandPlan, work_of
from daskblas.engine.tiers.accounts import account_of, advice_on
from daskblas.engine.tiers.choice import Choice, Chooser, Reads
from daskblas.engine.tiers.reductions import add_passes
from daskblas.engine.tiers.rewriting import SHARE_OF_A_TASK
from daskblas.engine.tiers.uploads import Upload
from daskblas.errors import StoreError
from daskblas.operands.expression import Operand
from daskblas.operands.fingerprint import literal_values
from daskblas.operands.results import ResultLayer, any_on_device, layered, result_layers
from daskblas.operands.source import Inputs, Source, digest
from daskblas.operands.sources.blocks import Blocks
from daskblas.operands.sources.reduced import Reduced
from daskblas.storage.partials import NOTE_BYTES, discard_partials, load_partial, pieces_for, save_partial
from daskblas.storage.scratch import Saved, Scratch, digest_of

P = TypeVar("P")

_WORTH_KEEPING = 4  # how many times the work of storing a partial result it must have taken


def token_of(*description: Any) -> str:
    """A name for keys and files that is the same in every process. It takes what JSON can hold."""
    return digest(description)[:32]


def by_token(source: Source) -> Any:
    """For `describe`: names each input by its identity, which takes no request to a store."""
    return source.identity


def machine_for(operands: Collection[Any], machine: Machine) -> Machine:
    """CuPy blocks need a GPU, whatever `daskblas.device` is. Other operands must be worth one."""
    if machine.device != "gpu" and any_on_device(operands):
        return current_machine("gpu")
    if not machine.gpu_slots:
        return machine
    return machine.with_gpu_gain(any(factoring_gains_on_gpu(x.shape, x.dtype.itemsize) for x in operands))


class Graph:
    """Tasks for one Dask layer, with what `explain` says about them.

    Parameters
    ----------
    machine : what to plan for
    scratch : where tasks may leave arrays
    salt : sets this graph's keys apart from those of the same plan with another scratch or output
    partials : the names of the partial results that earlier attempts left in `scratch`; None if the run
        cannot resume
    replanned : given the name and the Dask graph of an array that this one depends on, the graph to use
    """

    def __init__(
        self,
        machine: Machine,
        scratch: Scratch,
        salt: str,
        partials: Collection[str] | None = None,
        replanned: Callable[[str, Any], Any] = lambda name, graph: graph,
    ) -> None:
        self.machine, self.scratch, self.salt = machine, scratch, salt
        self.tasks: dict[Any, Any] = {}
        self.algorithms: list[str] = []
        """Each builder adds a few words here, for `Plan.algorithm`."""
        self.lower_bounds: dict[Any, int] = {}
        """The least bytes that each piece of work must read. Results that share the work use one key."""
        self.witnesses: list[Any] = []
        """Keys of tasks that give a digest of a factorisation. A rerun that gets others must start again."""
        self.witnesses_below: list[Any] = []
        """Those of the arrays that it depends on."""
        self.uses_scratch = False
        self.may_sketch = self.is_sketch = False
        """Whether a builder may leave out the tasks of a large plan until they are needed, and has."""
        self.resumes = False
        """Whether its tasks leave anything in scratch from which a rerun goes on."""
        self.shapes = ""
        """For the tags: the operands that were planned last."""
        self._partials, self._replanned, self._device = partials, replanned, machine.device
        self._may_upload = partials is not None and machine.shares_scratch and active_client() is not None
        self._uploads: dict[Any, Upload] = {}
        self._below: dict[str, Any] = {}
        self._to_stage: dict[Any, tuple[Blocks, list[Shape]]] = {}
        self._attachments: dict[Any, Any] = {}
        self._streamed: set[str] = set()
        self._passes: dict[Blocks, Reduced] = {}
        self._accounts: dict[Any, OperandPlan] = {}
        self._advice: list[str] = []

    def add(self, key: Any, tag: Tag, function: Callable[..., Any], *args: Any) -> TaskRef:
        """Add the task function(*args). Another task takes its value by having the result as an argument."""
        check_tasks(len(self.tasks))
        if not (tag.device and tag.scratch == self.scratch.name):
            tag = replace(
                tag, device=tag.device or self._device, scratch=self.scratch.name, shapes=self.shapes
            )
        self.tasks[key] = task = TaggedTask(key, function, *args, tag=tag)
        if tag.priority < 0 and self._streamed and any(k[0] in self._streamed for k in task.dependencies):
            # Ahead of the tasks that make more blocks, which would otherwise all run first.
            task.tag = replace(task.tag, priority=tag.priority / 2 + EAGER)
        return TaskRef(key)

    def rename(self, old: Any, new: Any) -> None:
        """Give a task another key. Nothing may refer to it yet."""
        task = self.tasks.pop(old)
        assert isinstance(task, TaggedTask)
        self.add(new, task.tag, task.func, *task.args)

    def with_device(self, tag: Tag) -> Tag:
        """`tag` with the device that `add` would give it now."""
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
        """Let tasks refer to the blocks of the dask array with this name and graph."""
        self._below[name] = graph = self._replanned(name, graph)
        layers = result_layers([graph.cull_layers([name])] if name in graph.layers else [])
        self.witnesses_below += [key for layer in layers for key in layer.witnesses]

    def use(self, operand: Operand) -> None:
        """Let tasks read `operand` as it is. `planned` does this for the operands that it returns."""
        unread = _sliced_away(operand)
        for source in operand.sources:
            if source.attachment is not None:
                self._attachments[source.attachment_key] = source.attachment
        for source in operand.blocks:
            is_uploaded = source.staged_as and self._is_uploaded(source)
            if source.graph is not None and not (is_uploaded or source in unread):
                self.depend_on(source.token, source.graph)

    def planned(
        self,
        operands: Sequence[Operand],
        names: Sequence[str],
        plan: Callable[..., P],
        reads: Callable[[P], Sequence[Reads]],
        streams: bool = False,
        shapes: Sequence[Shape] = (),
    ) -> tuple[list[Operand], P]:
        """The operands in the form in which tasks get them, and `plan(*operands)` for that form.

        `plan` may be tried on several forms, and raises `BudgetError` for those that do not fit. `reads`
        says how a plan reads each operand, and `streams` that it uses blocks in the order in which they come.
        `shapes` are those by which the user knows the operands, if the routine has moved their axes.
        """
        named = zip(names, shapes or [x.shape for x in operands], operands, strict=False)
        self.shapes = ", ".join(dict.fromkeys(_described(name, shape, x) for name, shape, x in named))
        chooser = Chooser(self.machine, plan, reads, streams, self._staged, self._is_uploaded)
        choice: Choice[P] = chooser.choose(operands)
        self._streamed |= {source.token for source in choice.streamed}
        if streams:  # the blocks of a large NumPy array would otherwise all go to the workers at once
            self._streamed |= {x.token for x in choice.form.blocks if self._is_large_literal(x)}
        self._passes |= choice.form.passes
        for operand in [*choice.operands, *(source.operand for source in choice.form.passes.values())]:
            self.use(operand)
        self._accounts |= account_of(operands, names, choice)
        self._advice += advice_on(names, choice)
        return choice.operands, choice.plan

    def _is_large_literal(self, source: Source) -> bool:
        is_large = source.nbytes * SHARE_OF_A_TASK > self.machine.memory
        return is_large and literal_values(source) is not None

    def _is_uploaded(self, source: Source) -> bool:
        """Whether the client writes it to scratch: in a graph, it would fill the scheduler's memory."""
        return self._may_upload and self._is_large_literal(source)

    def _staged(self, source: Blocks, operands: Sequence[Operand]) -> Blocks:
        """`source` as tasks find it in scratch. Only the blocks that lie under `operands` go there."""
        indices = sorted({i for x in operands if source in x.sources for i in x.blocks_used[source.token]})
        key = f"staged-{token_of(source.token, indices, self.salt)}"
        self._to_stage[key] = source, indices
        return replace(source, staged_as=key)

    def inputs(self, reads: Iterable[tuple[Operand, Box]]) -> Task:
        """An argument that becomes the `Inputs` with which a task can read these boxes."""
        return self.by_keys(key for operand, box in reads if operand.has_keys for key in operand.keys(box))

    def by_keys(self, keys: Iterable[Any]) -> Task:
        """An argument that becomes a dict of the values of these keys."""
        keys = tuple(dict.fromkeys(keys))
        for key in keys:
            if key in self._to_stage and key not in self.tasks:
                self._stage(key, *self._to_stage[key])
            elif key in self._attachments:
                self.tasks[key] = DataNode(key, self._attachments[key])
        return Task(None, _by_key, keys, *map(TaskRef, keys))

    def _stage(self, key: str, source: Blocks, indices: Sequence[Shape]) -> None:
        """Add the tasks that write these blocks to scratch, and under `key` one that says where they are."""
        self.uses_scratch, saved = True, {}
        if self._is_uploaded(source):
            self._uploads[key] = upload = Upload(source, indices, self.scratch)
            self.add(key, Tag(EAGER, 0), dict, DataNode(None, upload.saved))
            return
        name = f"stage-{token_of(source.token, self.salt)}"
        for index in indices:
            block, nbytes = (source.token, *index), source.bytes_of(index)
            tag, values = Tag(EAGER, 2 * nbytes), Task(None, source.storable, index, TaskRef(block))
            if self._partials is None:
                tag = _costing(tag, Cost(bytes_written=nbytes, requests=2))
                task = Task(None, _save, self.scratch, values)
            else:
                tag, task = self._kept(
                    token_of("block", block), tag, nbytes, values, _save_block, _check_block
                )
            saved[index] = self.add((name, *index), tag, task.func, *task.args)
        self.add(key, Tag(EAGER, 0), _by_key, tuple(saved), *saved.values())

    def is_worth_keeping(self, cost: Cost, nbytes: int) -> bool:
        """Whether a partial result of this size should be kept for a rerun, if it took this much work."""
        work = work_of({"flops": cost.flops, "bytes_read": cost.bytes_read + cost.bytes_received})
        return self._partials is not None and work >= _WORTH_KEEPING * work_of({"bytes_written": nbytes})

    def kept(
        self, name: str, tag: Tag, nbytes: int, task: Task, replaces: Sequence[str] = ()
    ) -> tuple[Tag, Task]:
        """A tag and a task to use instead, which leave the array in scratch under `name`, or find it there.

        `name` must tell the array from any other of the run. Those that it `replaces` are then deleted.
        """
        if self._partials is None:
            return tag, task
        tag = _costing(tag, Cost(requests=pieces_for(nbytes) - 1))
        return self._kept(name, tag, nbytes, task, _keep, load_partial, replaces)

    def _kept(
        self, name: str, tag: Tag, nbytes: int, task: Task, save: Any, load: Any, *args: Any
    ) -> tuple[Tag, Task]:
        self.resumes = True
        rests_on = Task(None, digest_of_witnesses, *map(TaskRef, dict.fromkeys(self.witnesses_below)))
        if name in (self._partials or ()):
            cost = Cost(bytes_read=nbytes + NOTE_BYTES, requests=2)
            return replace(tag, cost=cost, work=None), Task(None, load, self.scratch, name, rests_on)
        cost = Cost(bytes_read=1, bytes_written=nbytes + NOTE_BYTES, requests=3 + any(args))
        return _costing(tag, cost), Task(None, save, self.scratch, name, rests_on, task, *args)

    def finished(self, name: str, recipe: Any = None) -> Any:
        """The Dask graph, with these tasks as its layer `name`."""
        passes, self._passes = self._passes, {}
        add_passes(self, passes)
        layer = ResultLayer(self.tasks)
        layer.recipe, layer.lower_bounds = recipe, self.lower_bounds
        layer.witnesses, layer.uses_scratch = tuple(self.witnesses), self.uses_scratch
        layer.scratch = self.scratch if self.uses_scratch or self.resumes else None
        layer.resumes = self.resumes
        layer.operands, layer.advice, layer.uploads = self._accounts, tuple(self._advice), self._uploads
        layer.algorithm = "; ".join(self.algorithms) + (" (through scratch)" if self.uses_scratch else "")
        return with_annotations(layered(name, layer, self._below), spare=ResultLayer)


def _described(name: str, shape: Shape, operand: Operand) -> str:
    return f"{name}: {' × '.join(map(str, shape)) or 'scalar'} {operand.dtype}"


def _sliced_away(operand: Operand) -> list[Blocks]:
    """Parts of a concatenation that it does not reach. Dask rejects a dependency that no task has."""
    if len(operand.blocks) < 2 or not operand.size:
        return []
    return [x for x in operand.blocks if not (x.staged_as or operand.blocks_used[x.token])]


def held_bytes(inputs: Inputs) -> int:
    """The memory of the blocks that Dask has brought to a task."""
    return sum(getattr(value, "nbytes", 0) for value in inputs.values())


def digest_of_witnesses(*digests: str) -> str:
    return token_of(sorted(set(digests)))


def _costing(tag: Tag, cost: Cost) -> Tag:
    return replace(tag, cost=(tag.cost or Cost()) + cost)


def _by_key(keys: tuple[Any, ...], *values: Any) -> Inputs:
    return dict(zip(keys, values, strict=True))


def _save(scratch: Scratch, block: NDArray[Any]) -> Saved:
    with holding(block.nbytes), phase("write"):
        scratch.check_visible()
        return scratch.put(block)


def _save_block(scratch: Scratch, name: str, rests_on: str, block: NDArray[Any]) -> Saved:
    return save_partial(scratch, name, block, rests_on)[0]


def _check_block(scratch: Scratch, name: str, rests_on: str) -> Saved:
    return Saved(scratch, name, digest_of(load_partial(scratch, name, rests_on)))


def _keep(
    scratch: Scratch, name: str, rests_on: str, values: NDArray[Any], replaces: Sequence[str]
) -> NDArray[Any]:
    with suppress(StoreError):  # only a rerun needs it, and this worker may not see the scratch
        save_partial(scratch, name, values, rests_on, pieces_for(values.nbytes))
        discard_partials(scratch, replaces)
    return values
