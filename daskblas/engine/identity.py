"""Knowing a run again: by its recipe and the stamps of its inputs where that is possible, else by content."""

from __future__ import annotations

import itertools
import math
import uuid
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np
import xxhash
from dask.base import tokenize
from dask.highlevelgraph import HighLevelGraph, MaterializedLayer
from dask.task_spec import Task, TaskRef

from daskblas.cluster.machine import scratch_root
from daskblas.cluster.run import run, tags_in
from daskblas.cluster.tags import EAGER, Tag
from daskblas.core import grid as g
from daskblas.core.machine import MOST_LANES, Machine
from daskblas.core.meter import current_meter
from daskblas.core.summary import Cost
from daskblas.engine.graph import Graph
from daskblas.errors import StoreError
from daskblas.kernels.cuda.backend import is_device_array, on_host
from daskblas.operands.expression import Operand
from daskblas.operands.fingerprint import (
    digest_of_values,
    fingerprint_of,
    inputs_of,
    literal_values,
    operands_under,
    recipe_behind,
)
from daskblas.operands.layouts import layout_of
from daskblas.operands.results import Described, layered
from daskblas.operands.source import Inputs, Source, digest
from daskblas.operands.sources.blocks import Blocks
from daskblas.operands.sources.file import File
from daskblas.operands.sources.stored import Stored
from daskblas.operands.upstream import Boxes, boxes_read, opened_layers
from daskblas.storage.lanes import for_each
from daskblas.storage.ledger import Block, Digests, Ledger
from daskblas.storage.scratch import Scratch, digest_of

_HASHED_IN_A_TASK = 2**24  # elements; part of the stored format


def watched_in(recipe: Described) -> list[Blocks]:
    """The inputs that Dask computes, with functions that may be impure. Their blocks go into a ledger."""
    return [x for x in inputs_of(recipe) if isinstance(x, Blocks) and x.lazy]


def unstamped_in(recipes: Sequence[Described]) -> list[Source]:
    """The other inputs that only their content tells apart. It is read before the run."""
    sources = dict.fromkeys(x for recipe in recipes for x in inputs_of(recipe))
    return [x for x in sources if not (x.has_stamp or _is_lazy(x) or literal_values(x) is not None)]


def stored_in(recipes: Sequence[Described]) -> list[Source]:
    """Every input that is not in Dask's hands, also behind the operations that are."""
    sources = [x for recipe in recipes for x in inputs_of(recipe)]
    watched = dict.fromkeys(x for recipe in recipes for x in watched_in(recipe))
    graphs = [x.graph.cull_layers([x.token]) for x in watched if x.token in x.graph.layers]
    sources += [s for graph in graphs for _, _, x in opened_layers(graph, files=True) for s in x.sources]
    return [x for x in dict.fromkeys(sources) if not isinstance(x, Blocks)]


def _is_lazy(source: Source) -> bool:
    return isinstance(source, Blocks) and source.lazy


class Identity:
    """The state of the inputs of some recipes, taken now. Without `by_content`, nothing is read for it."""

    def __init__(self, recipes: Sequence[Described], machine: Machine, by_content: bool = True) -> None:
        self._machine, self._stored = machine, stored_in(recipes)
        self._reads = {id(recipe): boxes_read(recipe) for recipe in recipes}
        self._each(lambda source: source.check_unchanged())
        self._stamps = self._look()
        inputs = dict.fromkeys(x for recipe in recipes for x in inputs_of(recipe) if not _is_lazy(x))
        self._literals = {
            x: digest_of_values(x, blocks) for x in inputs if (blocks := literal_values(x)) is not None
        }
        self._names = {
            recipe: {x: self._stamps.get((x, reads.get(x, ()))) for x in inputs} | self._literals
            for recipe, reads in self._reads.items()
        }
        unknown = {
            id(recipe): [x for x in inputs_of(recipe) if x in inputs and self._names[id(recipe)][x] is None]
            for recipe in recipes
        }
        if by_content and any(unknown.values()):
            parts = {key: _to_hash(self._reads[key], sources) for key, sources in unknown.items()}
            for key, contents in _contents(parts, machine).items():
                self._names[key] |= contents

    def of(
        self, recipe: Described, on_record: str | None = None, known: Mapping[Source, str] | None = None
    ) -> str | None:
        """Its fingerprint; or `on_record`, if that is the one which the first release gave it.

        Sources that are `known` go by those names.
        """
        watched: dict[Source, str] = {
            x: digest(["content", i, x.grid, x.dtype.str]) for i, x in enumerate(watched_in(recipe))
        }
        fingerprint = fingerprint_of(recipe, {**self._names[id(recipe)], **watched, **(known or {})})
        is_first_form = on_record not in (None, fingerprint) and on_record == self._in_first_form(recipe)
        return on_record if is_first_form else fingerprint

    def _in_first_form(self, recipe: Described) -> str | None:
        """That knew a zarr array by all its objects, and files and small lazy arrays by their values."""
        small: dict[Blocks, bool] = {}
        files, arrays = set(), set()
        for operand in operands_under(recipe, deep=False):
            for leaf in operand.leaves:
                if isinstance(x := leaf.source, File):
                    files.add(x)
                elif isinstance(x, Stored):
                    arrays.add(x)
                elif isinstance(x, Blocks) and x not in self._literals and recipe_behind(x) is None:
                    fits = operand.is_broadcast(leaf) and x.nbytes <= self._machine.memory // 4
                    small[x] = small.get(x, False) or fits
        if not all(small.values()):
            return None
        keys = [(x.token, *index) for x in small for index in g.indices(x.grid)]
        values = run(HighLevelGraph.merge(*(x.graph for x in small)), keys, {})[0] if keys else []
        blocks = dict(zip(keys, values, strict=True))
        names = self._names[id(recipe)] | {x: x.stamp_of_all() for x in arrays}
        return fingerprint_of(recipe, names | {x: digest_of_values(x, blocks) for x in (*small, *files)})

    def check_unchanged(self) -> None:
        """Raise if what is read of a stored input is no longer as it was."""
        changed = [
            source for (source, boxes), now in self._look().items() if now != self._stamps[source, boxes]
        ]
        self._each(lambda x: changed.extend([x] * (isinstance(x, Stored) and not x.array.is_unchanged())))
        for source in changed:
            raise ChangedInputError(
                f"the input {source.label} changed during the run: run again with overwrite=True"
            )

    def _look(self) -> dict[tuple[Source, Boxes], str | None]:
        found = {}

        def look(source: Source) -> None:
            for boxes in {reads.get(source, ()) for reads in self._reads.values()}:
                found[source, boxes] = source.stamp(boxes)

        self._each(look)
        return found

    def _each(self, action: Callable[[Source], object]) -> None:
        for_each(action, self._stored, 1 if all(x.is_local for x in self._stored) else MOST_LANES)


class ChangedInputError(StoreError):
    """What has been computed from it must never be resumed."""


def _to_hash(reads: Mapping[Source, Boxes], sources: Sequence[Source]) -> dict[Source, list[g.Box]]:
    """What is read of `sources`, in boxes that suit a task. Blocks are hashed where they lie."""
    found = {}
    for source in sources:
        most = (
            1
            if isinstance(source, Blocks)
            else _HASHED_IN_A_TASK // max(1, math.prod(g.largest(source.grid)))
        )
        boxes = reads.get(source, ())
        cuts = g.group(source.grid, max(1, most)) if boxes else ()
        found[source] = list(dict.fromkeys(piece for box in boxes for piece, _ in g.pieces(cuts, box)))
    return found


def _distinct(parts: Iterable[Mapping[Source, list[g.Box]]]) -> list[tuple[Source, g.Box]]:
    """Results of one factorisation read the same boxes."""
    return list(dict.fromkeys((x, box) for own in parts for x, boxes in own.items() for box in boxes))


def cost_of_contents(recipes: Sequence[Described]) -> Cost:
    """Of reading the inputs that have no stamp, to know them."""
    sources = unstamped_in(recipes)
    parts = _distinct(_to_hash(boxes_read(recipe), sources) for recipe in recipes if sources)
    return sum(itertools.starmap(_cost, parts), Cost())


def _cost(source: Source, box: g.Box) -> Cost:
    return layout_of(Operand.of(source), "").cost(tuple((span[0], span[-1] + 1) for span in box))


def _contents(
    parts: Mapping[int, Mapping[Source, list[g.Box]]], machine: Machine
) -> dict[int, dict[Source, str]]:
    """For each recipe, a digest of what it reads of each source."""
    graph, keys = Graph(machine, Scratch(scratch_root()), uuid.uuid4().hex), {}
    for source in {source for own in parts.values() for source in own if own[source]}:
        graph.use(Operand.of(source))
    for number, (source, box) in enumerate(_distinct(parts.values())):
        piece_bytes = math.prod(g.largest(source.grid)) * source.dtype.itemsize
        memory = layout_of(Operand.of(source), "").buffer_bytes + piece_bytes
        keys[source, box] = key = f"digest-{graph.salt}", number
        tag = Tag(EAGER, memory, _cost(source, box), device="cpu")
        graph.add(key, tag, _digest_of_box, source, box, graph.by_keys(source.keys(box)))
    found: dict[Any, str] = {}
    if keys:
        tasks = graph.finished(f"digests-{graph.salt}")
        values, counts = run(tasks, list(keys.values()), tags_in(tasks))
        current_meter().add(**{name: counts[name] for name in ("bytes_read", "requests")})
        found = dict(zip(keys, values, strict=True))
    return {
        recipe: {x: digest([x.shape, x.dtype.str, [found[x, box] for box in own[x]]]) for x in own}
        for recipe, own in parts.items()
    }


def _digest_of_box(source: Source, box: g.Box, inputs: Inputs) -> str:
    hasher = xxhash.xxh3_128(repr(box).encode())
    for piece, _ in g.pieces(source.grid, box):
        source.read(piece, values := np.empty(g.shape_of(piece), source.dtype), inputs, 1)
        hasher.update(values.reshape(-1).view(np.uint8).data)
    return hasher.hexdigest()


def _digest_of_block(block: Any) -> str:
    values = on_host(block) if is_device_array(block) else block
    if type(values) is not np.ndarray and not isinstance(values, np.generic | np.memmap):
        return tokenize(values)
    described = (
        values.shape,
        values.dtype.str,
        tokenize(values) if values.dtype.hasobject else digest_of(np.asarray(values)),
    )
    return digest(described)[:32]


def _key_of(source: Blocks, number: int) -> Any:
    return source.token, *map(int, np.unravel_index(number, [len(edges) - 1 for edges in source.grid]))


def digests_now(recipe: Described, blocks: Sequence[Block]) -> Digests:
    """Compute these blocks of the watched inputs, and keep nothing of them but their digests."""
    sources, name = watched_in(recipe), f"digest-{uuid.uuid4().hex}"
    layer = {
        (name, i): Task((name, i), _digest_of_block, TaskRef(_key_of(sources[source], number)))
        for i, (source, number) in enumerate(blocks)
    }
    graph = layered(name, MaterializedLayer(layer), {x.token: x.graph for x in sources})
    return dict(zip(blocks, run(graph, list(layer), {})[0], strict=True))


def watchers(jobs: Sequence[tuple[Described, Ledger]]) -> dict[Any, Callable[[Any], Any]]:
    """By Dask key, a function that notes the block in every ledger that needs it, and hands it on."""
    places: dict[Any, list[tuple[Ledger, Block]]] = defaultdict(list)
    for recipe, ledger in jobs:
        for i, source in enumerate(watched_in(recipe)):
            for number, index in enumerate(g.indices(source.grid)):
                places[source.token, *index].append((ledger, (i, number)))
    return {key: partial(_noted, own) for key, own in places.items()}


def _noted(places: Sequence[tuple[Ledger, Block]], values: Any) -> Any:
    found = _digest_of_block(values)
    for ledger, block in places:
        ledger.note(block, found)
    return values
