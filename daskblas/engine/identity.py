"""Knowing a run again: by its recipe and the stamps of its inputs where that is possible, else by content."""

from __future__ import annotations

import itertools
import math
import uuid
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np
import xxhash
from dask.highlevelgraph import HighLevelGraph
from dask.task_spec import Task, TaskRef
from dask.tokenize import tokenize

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
from daskblas.operands.sparse.blocks import SparseBlocks
from daskblas.operands.upstream import Boxes, boxes_read, opened_layers
from daskblas.storage.block_log import Block, BlockLog, Digests
from daskblas.storage.lanes import for_each
from daskblas.storage.scratch import Scratch, digest_of

_HASHED_IN_A_TASK = 2**24  # elements; part of the stored format

Part = tuple[Source, Boxes]
"""An input, and the boxes of it that a recipe reads."""


def watched_in(recipe: Described) -> list[Blocks]:
    """The inputs that Dask computes, with functions that may be impure. Their blocks go into a `BlockLog`."""
    return [x for x in inputs_of(recipe) if isinstance(x, Blocks) and x.lazy]


def unstamped_in(recipes: Sequence[Described]) -> list[Source]:
    """The other inputs that only their content tells apart. It is read before the run."""
    sources = dict.fromkeys(x for recipe in recipes for x in inputs_of(recipe))
    return [x for x in sources if not (x.has_stamp or _is_lazy(x) or literal_values(x) is not None)]


def stored_in(recipes: Sequence[Described]) -> list[Source]:
    """Every input that daskblas reads itself, and those that Dask reads for the lazy ones."""
    sources = [x for recipe in recipes for x in inputs_of(recipe)]
    watched = dict.fromkeys(x for recipe in recipes for x in watched_in(recipe))
    graphs = [x.graph.cull_layers([x.token]) for x in watched if x.token in x.graph.layers]
    sources += [s for graph in graphs for _, _, x in opened_layers(graph, files=True) for s in x.sources]
    return [x for x in dict.fromkeys(sources) if not isinstance(x, Blocks)]


def _is_lazy(source: Source) -> bool:
    return isinstance(source, Blocks) and source.lazy


class Identity:
    """A snapshot of the inputs of some recipes, which gives their fingerprints and notices a later change.

    An input is known by its stamp (sizes and ETags), or else, with `by_content`, by reading it now.
    """

    def __init__(self, recipes: Sequence[Described], machine: Machine, by_content: bool = True) -> None:
        self._machine, self._stored = machine, stored_in(recipes)
        self._reads = {id(recipe): boxes_read(recipe) for recipe in recipes}
        self._each(lambda source: source.check_unchanged())
        self._stamps = self._look()
        self._inputs = dict.fromkeys(x for recipe in recipes for x in inputs_of(recipe) if not _is_lazy(x))
        self._literals = {
            x: digest_of_values(x, blocks) for x in self._inputs if (blocks := literal_values(x)) is not None
        }
        unknown = [
            (x, self._reads[id(recipe)].get(x, ()))
            for recipe in (recipes if by_content else ())
            for x in inputs_of(recipe)
            if x in self._inputs and x not in self._literals
        ]
        self._contents = _contents([part for part in unknown if self._stamps.get(part) is None], machine)

    def _names(self, recipe: Described) -> dict[Source, str | None]:
        """What stands for each input in the recipe's fingerprint."""
        reads, known = self._reads[id(recipe)], self._stamps | self._contents
        return {x: known.get((x, reads.get(x, ()))) for x in self._inputs} | self._literals

    def of(
        self, recipe: Described, on_record: str | None = None, known: Mapping[Source, str] | None = None
    ) -> str | None:
        """Its fingerprint; or `on_record`, if that is the one which the first release gave it.

        Sources that are `known` go by those names.
        """
        watched: dict[Source, str] = {
            x: digest(["content", i, x.grid, x.dtype.str]) for i, x in enumerate(watched_in(recipe))
        }
        names = {**self._names(recipe), **watched, **(known or {})}
        if on_record in (None, fingerprint := fingerprint_of(recipe, names)):
            return fingerprint
        is_older = on_record == fingerprint_of(recipe, names, True) or on_record == self._in_first_form(
            recipe
        )
        return on_record if is_older else fingerprint

    def _in_first_form(self, recipe: Described) -> str | None:
        """The fingerprint of release 0.1.0.

        That knew a zarr array by all its objects, and files and small lazy arrays by their values.
        """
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
        names = self._names(recipe) | {x: x.stamp_of_all() for x in arrays}
        names |= {x: digest_of_values(x, blocks) for x in (*small, *files)}
        return fingerprint_of(recipe, names, formerly=True)

    def check_unchanged(self) -> None:
        """Raise if what is read of a stored input is no longer as it was."""
        changed = [part[0] for part, now in self._look().items() if now != self._stamps[part]]
        self._each(lambda x: changed.extend([x] * (isinstance(x, Stored) and not x.array.is_unchanged())))
        if changed:
            raise ChangedInputError(
                f"the input {changed[0].label} changed during the run: run again with overwrite=True"
            )

    def _look(self) -> dict[Part, str | None]:
        found = {}

        def look(source: Source) -> None:
            for boxes in {reads.get(source, ()) for reads in self._reads.values()}:
                found[source, boxes] = source.stamp(boxes)

        self._each(look)
        return found

    def _each(self, action: Callable[[Source], object]) -> None:
        for_each(action, self._stored, 1 if all(x.is_local for x in self._stored) else MOST_LANES)


class ChangedInputError(StoreError):
    """An input changed during a run, so what that run has stored must never be resumed."""


def _pieces(source: Source, boxes: Boxes) -> list[g.Box]:
    """`boxes` in pieces that one task hashes. Blocks are hashed one by one, where they lie."""
    most = _HASHED_IN_A_TASK // max(1, math.prod(g.largest(source.grid)))
    cuts = g.group(source.grid, 1 if isinstance(source, Blocks) else max(1, most)) if boxes else ()
    return list(dict.fromkeys(piece for box in boxes for piece, _ in g.pieces(cuts, box)))


def cost_of_contents(recipes: Sequence[Described]) -> Cost:
    """The cost of hashing the inputs that have no stamp. What several recipes read is hashed once."""
    sources = unstamped_in(recipes)
    parts = {(x, reads.get(x, ())) for reads in map(boxes_read, recipes if sources else ()) for x in sources}
    pieces = {(x, piece) for x, boxes in parts for piece in _pieces(x, boxes)}
    return sum(itertools.starmap(_cost, pieces), Cost())


def _cost(source: Source, box: g.Box) -> Cost:
    return layout_of(Operand.of(source), "").cost(tuple((span[0], span[-1] + 1) for span in box))


def _contents(parts: Sequence[Part], machine: Machine) -> dict[Part, str]:
    """A digest of the values of each part, computed by tasks."""
    if not (pieces := {part: _pieces(*part) for part in parts}):
        return {}
    graph, keys = Graph(machine, Scratch(scratch_root()), uuid.uuid4().hex), {}
    for source in {source for (source, _), own in pieces.items() if own}:
        graph.use(Operand.of(source))
    distinct = dict.fromkeys((x, box) for (x, _), own in pieces.items() for box in own)
    for number, (source, box) in enumerate(distinct):
        piece_bytes = math.prod(g.largest(source.grid)) * source.dtype.itemsize
        piece_bytes = source.block_bytes if isinstance(source, Blocks) else piece_bytes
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
        (x, boxes): digest([x.shape, x.dtype.str, [found[x, box] for box in own]])
        for (x, boxes), own in pieces.items()
    }


def _digest_of_box(source: Source, box: g.Box, inputs: Inputs) -> str:
    hasher = xxhash.xxh3_128(repr(box).encode())
    if isinstance(source, SparseBlocks):
        for index, _, _ in g.overlaps(source.grid, box):
            hasher.update(source.storable(index, inputs[source.token, *index]).data)
        return hasher.hexdigest()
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
    layer: Any = {
        (name, i): Task((name, i), _digest_of_block, TaskRef(_key_of(sources[source], number)))
        for i, (source, number) in enumerate(blocks)
    }
    graph = layered(name, layer, {x.token: x.graph for x in sources})
    return dict(zip(blocks, run(graph, list(layer), {})[0], strict=True))


def watchers(jobs: Sequence[tuple[Described, BlockLog]]) -> dict[Any, Callable[[Any], Any]]:
    """By Dask key, a function that adds the block's digest to every log that needs it, and hands it on."""
    places: dict[Any, list[tuple[BlockLog, Block]]] = defaultdict(list)
    for recipe, log in jobs:
        for i, source in enumerate(watched_in(recipe)):
            for number, index in enumerate(g.indices(source.grid)):
                places[source.token, *index].append((log, (i, number)))
    return {key: partial(_logged, own) for key, own in places.items()}


def _logged(places: Sequence[tuple[BlockLog, Block]], values: Any) -> Any:
    found = _digest_of_block(values)
    for log, block in places:
        log.add(block, found)
    return values
