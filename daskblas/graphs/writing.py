"""The graph that writes several recipes to their outputs, and what it will cost."""

from __future__ import annotations

import uuid
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
from dask.highlevelgraph import HighLevelGraph
from dask.task_spec import DataNode, TaskRef
from numpy.typing import NDArray

from daskblas.cluster.machine import scratch_root
from daskblas.cluster.run import tags_in
from daskblas.graphs.forecast import forecast
from daskblas.graphs.graph import Graph, machine_for, token_of
from daskblas.graphs.recipes import Recipe
from daskblas.graphs.sinks import StoreSink
from daskblas.operands.fingerprint import sources_of
from daskblas.operands.results import result_layers
from daskblas.operands.sources import Stored
from daskblas.operands.upstream import opened_arrays, reads_by_dask
from daskblas.plan.grid import count
from daskblas.plan.machine import Machine
from daskblas.plan.summary import METERED, Cost, Plan
from daskblas.storage.journal import Journal
from daskblas.storage.locate import locate
from daskblas.storage.record import metadata_bytes
from daskblas.storage.remote import KEYS_PER_PAGE
from daskblas.storage.scratch import Scratch
from daskblas.storage.writer import Writer


class WriteGraph:
    """Building it touches no store."""

    def __init__(self, jobs: Sequence[tuple[Recipe, Writer, NDArray[np.bool_]]], machine: Machine) -> None:
        operands = [x for recipe, _, _ in jobs for x in recipe.operands]
        stored = (s for recipe, _, _ in jobs for s, _ in sources_of(recipe) if isinstance(s, Stored))
        self._inputs = list({source.token: source.array for source in stored}.values())
        self._writers = [writer for _, writer, _ in jobs]
        machine_for(operands, machine).first_fit(partial(self._build, jobs))

    def _build(self, jobs: Sequence[tuple[Recipe, Writer, NDArray[np.bool_]]], machine: Machine) -> None:
        salt = uuid.uuid4().hex
        self.keeps_scratch = any(getattr(recipe, "resumes_from_scratch", False) for recipe, _, _ in jobs)
        runs = token_of(sorted(writer.run for _, writer, _ in jobs))
        scratch = Journal(scratch_root(), runs) if self.keeps_scratch else Scratch(scratch_root())
        self._machine = machine.for_stores({array.folder.kind for array in self._inputs})
        builder = Graph(self._machine, scratch, salt)
        sinks = [StoreSink(writer, missing) for _, writer, missing in jobs]
        witnesses: list[tuple[set[Any], list[TaskRef]]] = []
        for (recipe, _, _), sink in zip(jobs, sinks, strict=True):
            builder.witnesses = _witnesses_below(recipe)
            if 0 not in recipe.shape:
                recipe.build(builder, sink)
            inputs = {source.token for source, _ in sources_of(recipe)} if builder.witnesses else set()
            witnesses.append((inputs, sink.add_witness(builder, builder.witnesses)))
        # Factors of one input must fit each other, so each waits for all their witnesses, old ones too.
        self.keys: list[Any] = []
        for sink, (own, _) in zip(sinks, witnesses, strict=True):
            self.keys += sink.add_writes(
                builder, [x for inputs, refs in witnesses if inputs & own for x in refs]
            )
        self.scratch = builder.scratch if builder.uses_scratch else None
        self.tiles_skipped = sum(sink.skipped for sink in sinks)
        self.graph = builder.finished(f"to-zarr-{salt}")

        self._needed = needed = self.graph.cull(set(self.keys)) if self.keys else HighLevelGraph({}, {})
        self.tags = tags_in(needed)
        costs = [tag.cost for tag in self.tags.values() if tag.cost is not None]
        layers = result_layers([self.graph])
        total = sum(costs, reads_by_dask(self.graph, needed) + self._bookkeeping())
        self.plan = Plan(
            algorithm="; ".join(dict.fromkeys(layer.algorithm for layer in layers if layer.algorithm))
            or "nothing to compute",
            tasks=len(costs),
            lower_bound_bytes=sum(layer.lower_bound_bytes for layer in layers),
            task_memory_bytes=max((tag.memory for tag in self.tags.values()), default=0),
            **{name: getattr(total, name) for name in METERED},
        )

    def _bookkeeping(self) -> Cost:
        """The client's own requests: metadata and listings before the run and after it."""
        total = Cost()
        for array in self._inputs:
            total += Cost(
                bytes_read=metadata_bytes(array.structure),
                requests=3 + 2 * (count(array.grid) // KEYS_PER_PAGE),
            )
        for writer in self._writers:
            size = metadata_bytes(writer.structure)
            total += Cost(
                bytes_read=size, bytes_written=2 * size, requests=8 + count(writer.grid) // KEYS_PER_PAGE
            )
        return total

    def timed_plan(self) -> Plan:
        """`plan` with its predicted time, if there are rates. It holds for outputs on their kind of store."""
        if (rates := self._machine.rates) is None:
            return self.plan
        inputs = [*self._inputs, *opened_arrays([self.graph])]
        stores = {array.folder.kind for array in inputs}
        if any(layer.uses_scratch for layer in result_layers([self.graph])):
            stores.add(locate(scratch_root()).kind)
        encodings = [x.encoding for x in inputs] + [x.encoding for x in self._writers]
        seconds, caveats = forecast(self._needed, self.tags, self._machine, stores, encodings)
        return replace(self.plan, seconds=seconds, caveat="; ".join(caveats), _store=rates.store)

    def use(self, computed: Mapping[Any, Any]) -> None:
        """Take these blocks, which make up whole arrays, in place of the layers that compute them."""
        layers: dict[str, dict[Any, Any]] = {}
        for key, block in computed.items():
            layers.setdefault(key[0], {})[key] = DataNode(key, block)
        self.graph = HighLevelGraph.merge(
            self.graph, HighLevelGraph(layers, {name: set() for name in layers})
        )


def _witnesses_below(recipe: Recipe) -> list[Any]:
    sources = [source for x in recipe.operands for source in x.blocks if source.token in source.graph.layers]
    layers = result_layers(source.graph.cull_layers([source.token]) for source in sources)
    return [key for layer in layers for key in layer.witnesses]
