"""`WriteGraph`: the graph that writes recipes to their outputs, and the `Plan` of what it will cost."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from graphlib import TopologicalSorter
from typing import Any

import numpy as np
from dask.highlevelgraph import HighLevelGraph
from dask.task_spec import TaskRef
from numpy.typing import NDArray

from daskblas.cluster.frames import without_collecting
from daskblas.cluster.machine import scratch_root
from daskblas.cluster.run import tags_in
from daskblas.core import grid as g
from daskblas.core.machine import Machine
from daskblas.core.summary import METERED, Cost, Plan
from daskblas.engine.forecast import forecast
from daskblas.engine.graph import Graph, machine_for, token_of
from daskblas.engine.identity import cost_of_contents, stored_in, unstamped_in, watched_in
from daskblas.engine.recipes import Recipe, in_chunks
from daskblas.engine.sinks import StoreSink
from daskblas.engine.tiers.accounts import summed
from daskblas.errors import BudgetError
from daskblas.operands.fingerprint import inputs_of, operands_under, recipe_behind
from daskblas.operands.results import result_layers
from daskblas.operands.sources.formula import Formula
from daskblas.operands.sources.stored import Stored
from daskblas.operands.upstream import opened_arrays, reads_by_dask
from daskblas.storage.bucket import requests_for_stamps
from daskblas.storage.folder import Folder
from daskblas.storage.journal import Journal
from daskblas.storage.record import metadata_bytes
from daskblas.storage.remote import KEYS_PER_PAGE
from daskblas.storage.scratch import Scratch
from daskblas.storage.writer import Writer

_SCRATCH_REQUESTS = 5  # to mark a folder, and to remove it
WriteJob = tuple[Recipe, Writer, NDArray[np.bool_]]
"""What to compute, where it goes, and which objects of that output are still missing."""


def journal_of(runs: Iterable[str], root: Folder | None = None) -> Journal:
    """The scratch for outputs with these `run`s in their records, under a name that a rerun finds again."""
    return Journal(root or scratch_root(), token_of(sorted(runs)))


def _sharing_scratch(machine: Machine) -> Machine:
    return replace(machine, shares_scratch=True, larger=machine.larger and _sharing_scratch(machine.larger))


class WriteGraph:
    """What `to_zarr` runs and `explain` describes. Building it touches no store.

    `partials` names the partial results that earlier attempts at the run have left. `share` may give other
    recipes, which read an operand once, by the `id` of those that would each read it. `beside` is a place for
    the scratch that all workers see, where the usual one may not be.

    Attributes
    ----------
    graph, keys : the Dask graph, and the tasks to compute
    needed, tags : the part of the graph that those keys need, and the tags of its tasks
    plan : what that will cost
    uploads : what the client must write to scratch before the run
    scratch : the run's scratch, if any task uses it
    needs_scratch : whether the run fails without it
    keeps_scratch : whether it should stay after a failure, for a rerun
    tiles_skipped : the tiles that were stored already
    """

    def __init__(
        self,
        jobs: Sequence[WriteJob],
        machine: Machine,
        partials: Collection[str] = (),
        share: Callable[[Iterable[Any], Machine], dict[int, Recipe]] = lambda *_: {},
        began_in_format_1: bool = False,
        beside: Folder | None = None,
    ) -> None:
        self._share = share
        self._recipes, self._partials = [recipe for recipe, _, _ in jobs], partials
        self._writers = [writer for _, writer, _ in jobs]
        self._stored = stored_in(self._recipes)
        self._inputs = [source.array for source in self._stored if isinstance(source, Stored)]
        self._journal = journal_of((writer.run for writer in self._writers), beside)
        self._journal.began_in_format_1 = began_in_format_1
        operands = [x for recipe in self._recipes for x in recipe.operands]
        with without_collecting():
            machine = machine_for(operands, machine)
            (_sharing_scratch(machine) if beside else machine).first_fit(partial(self._build, jobs))

    def _new_graph(self, machine: Machine) -> Graph:
        salt = token_of(str(self._journal.folder))
        return Graph(machine, self._journal, salt, self._partials, self._replanned)

    def _replanned(self, name: str, graph: Any) -> Any:
        """The results under an array are planned again as part of this run, so that they resume with it."""
        if name not in graph.layers:
            return graph
        graph = graph.cull_layers([name])
        for below in TopologicalSorter(graph.dependencies).static_order() if result_layers([graph]) else ():
            layer = graph.layers[below]
            if below not in self._results and getattr(layer, "recipe", None) is not None:
                self._results[below], machine = None, machine_for(layer.recipe.operands, self._machine)
                with suppress(BudgetError):  # the plan that it has may still fit some worker
                    self._results[below] = machine.first_fit(partial(self._result, below, layer))
        layers, dependencies = dict(graph.layers), dict(graph.dependencies)
        for found in filter(None, map(self._results.get, graph.layers)):
            layers |= found.layers
            dependencies |= found.dependencies
        return HighLevelGraph(layers, dependencies).cull_layers([name])

    def _result(self, name: str, old: Any, machine: Machine) -> Any:
        """A new graph for the array `name`, whose layer is `old`, with the same keys."""
        recipe, chunks = self._shared.get(id(old.recipe), old.recipe), old.collection_annotations["chunks"]
        _, graph = in_chunks(recipe, chunks, self._new_graph(machine), lambda _: name)
        graph.layers[name].collection_annotations = old.collection_annotations
        return graph

    def _build(self, jobs: Sequence[WriteJob], machine: Machine) -> None:
        self._machine = machine.for_stores({array.folder.kind for array in self._inputs})
        self._results: dict[str, Any] = {}
        blocks = (source for recipe in self._recipes for x in operands_under(recipe) for source in x.blocks)
        self._shared = self._share([*self._recipes, *map(recipe_behind, blocks)], self._machine)
        builder = self._new_graph(self._machine)
        sinks = [StoreSink(writer, missing) for _, writer, missing in jobs]
        witnesses: list[tuple[set[Any], list[TaskRef]]] = []
        for recipe, sink in zip(self._recipes, sinks, strict=True):
            builder.witnesses, builder.witnesses_below = [], []
            if 0 not in recipe.shape:
                self._shared.get(id(recipe), recipe).build(builder, sink)
            digests = [*builder.witnesses_below, *builder.witnesses]
            witnesses.append((set(inputs_of(recipe) if digests else ()), sink.add_witness(builder, digests)))
        # Factors of one input must fit each other, so each waits for all their witnesses, old ones too.
        self.keys: list[Any] = []
        for sink, (own, mine) in zip(sinks, witnesses, strict=True):
            others = [x for inputs, refs in witnesses if inputs & own and refs is not mine for x in refs]
            self.keys += sink.add_writes(builder, mine + others)
        self.tiles_skipped = sum(sink.skipped for sink in sinks)
        self.graph = builder.finished(f"to-zarr-{builder.salt}")
        self._layers = layers = result_layers([self.graph])
        ours = [layer for layer in layers if layer.scratch is self._journal]
        self.scratch: Scratch | None = self._journal if ours else None
        self.needs_scratch = any(layer.uses_scratch for layer in ours)
        self.keeps_scratch = any(layer.resumes for layer in ours)
        self.needed = self.graph.cull(set(self.keys)) if self.keys else HighLevelGraph({}, {})
        self.tags = tags_in(self.needed)
        uploads = {key: x for layer in layers for key, x in layer.uploads.items()}
        self.uploads = [upload for key, upload in uploads.items() if key in self.tags]
        self.plan = self._plan(output_bytes=sum(sink.bytes_written for sink in sinks))

    def _plan(self, output_bytes: int) -> Plan:
        layers, costs = self._layers, [tag.cost for tag in self.tags.values() if tag.cost is not None]
        by_dask = reads_by_dask(self.graph, self.needed)
        tasks = sum([*costs, *(upload.cost for upload in self.uploads)], by_dask)
        total = tasks + self._bookkeeping(tasks.requests)
        by_content = unstamped_in(self._recipes) or any(map(watched_in, self._recipes))
        advice = [*(text for layer in layers for text in layer.advice), *self._advice_on_resuming()]
        bounds = {key: nbytes for layer in layers for key, nbytes in layer.lower_bounds.items()}
        algorithms = (part for layer in layers if layer.algorithm for part in layer.algorithm.split("; "))
        return Plan(
            algorithm="; ".join(dict.fromkeys(algorithms)) or "nothing to compute",
            tasks=len(costs),
            lower_bound_bytes=max(sum(bounds.values()), by_dask.bytes_read),
            task_memory_bytes=max((tag.memory for tag in self.tags.values()), default=0),
            scratch_bytes=max(0, tasks.bytes_written - tasks.bytes_reused - output_bytes),
            operands=summed(pair for layer in layers for pair in layer.operands.items()),
            resumes="by content" if by_content else "by recipe",
            advice=tuple(dict.fromkeys(advice)),
            **{name: getattr(total, name) for name in METERED},
        )

    def _bookkeeping(self, most_read: int) -> Cost:
        """The client's own requests: metadata and listings before the run and after it."""
        total = cost_of_contents(self._recipes)
        for array in self._inputs:
            looks = 1 if array.folder.is_local else requests_for_stamps(most_read, array.object_count)
            total += Cost(bytes_read=2 * metadata_bytes(array.structure), requests=2 + 2 * looks)
        for recipe, writer in zip(self._recipes, self._writers, strict=True):
            size, noted = metadata_bytes(writer.structure), sum(g.count(x.grid) for x in watched_in(recipe))
            requests = 8 + noted + bool(noted) + (g.count(writer.grid) + noted) // KEYS_PER_PAGE
            total += Cost(bytes_read=size, bytes_written=2 * size, requests=requests)
        return total + Cost(requests=_SCRATCH_REQUESTS * (self.scratch is not None))

    def _advice_on_resuming(self) -> Iterator[str]:
        for source in unstamped_in(self._recipes):
            if isinstance(source, Formula):
                yield "a formula is evaluated once more, for a rerun to know it: give from_function a token"
            elif isinstance(source, Stored):
                yield (
                    f"{source.label} cannot tell when it changes, so it is read once more for a rerun to "
                    "know it: open it by its path or URL, or pass resume=False"
                )

    def timed_plan(self) -> Plan:
        """`plan` with its predicted time, if there are rates. It holds for outputs on their kind of store."""
        if (rates := self._machine.rates) is None:
            return self.plan
        inputs = [*self._inputs, *opened_arrays([self.graph])]
        stores = {array.folder.kind for array in inputs}
        if any(layer.uses_scratch for layer in self._layers):
            stores.add(self._journal.folder.kind)
        encodings = [x.encoding for x in inputs] + [x.encoding for x in self._writers]
        seconds, caveats = forecast(self.needed, self.tags, self._machine, stores, encodings)
        return replace(self.plan, seconds=seconds, caveat="; ".join(caveats), _store=rates.store)
