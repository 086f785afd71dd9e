"""Fingerprints: whether a result in a store came from this recipe and these inputs."""

from __future__ import annotations

import hashlib
import json
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
from dask.highlevelgraph import HighLevelGraph

from daskblas.errors import AccessError
from daskblas.operands.results import Described, recipe_in
from daskblas.operands.sources import Blocks, Inputs, Source, Stored
from daskblas.operands.tracing import literal_blocks
from daskblas.plan.grid import boxes, halve, regular_grid, shape_of
from daskblas.plan.machine import MOST_LANES
from daskblas.storage.lanes import for_each
from daskblas.storage.reader import StoredArray

_HASHED_AT_ONCE = 2**20  # elements; part of the stored format

Compute = Callable[[Any, list[Any]], list[Any]]
"""The values of some keys of a graph."""


def digest(description: Any) -> str:
    return hashlib.sha256(json.dumps(description).encode()).hexdigest()


def sources_of(recipe: Described) -> Iterator[tuple[Source, bool]]:
    """Every source under a recipe, through the results among them, and whether it is broadcast."""
    seen: set[Any] = set()
    recipes = [recipe]
    for current in recipes:
        for operand in current.operands:
            for leaf in operand.leaves:
                source = leaf.source
                below = recipe_in(source.graph, source.token) if isinstance(source, Blocks) else None
                if below is None:
                    yield source, operand.is_broadcast(leaf)
                elif source.token not in seen:
                    seen.add(source.token)
                    recipes.append(below)


class Fingerprints:
    """The state of the inputs of some recipes, taken now.

    Stored arrays count by their objects' stamps and NumPy arrays by value. So do small lazy arrays that
    are broadcast, such as column means: they are computed here, and the run must use `computed`.
    """

    def __init__(self, recipes: Sequence[Described], small_bytes: int, compute: Compute) -> None:
        found = [pair for recipe in recipes for pair in sources_of(recipe)]
        self._stored = {source.token: source.array for source, _ in found if isinstance(source, Stored)}
        self._stamps = self._look(_stamp)
        self._names: dict[str, str | None] = dict(self._stamps)
        self.computed: dict[Any, Any] = {}

        unknown: dict[Blocks, bool] = {}
        for source, broadcast in found:
            if not isinstance(source, Blocks) or source.token in self._names:
                continue
            layer = source.graph.layers.get(source.token)
            if layer is not None and literal_blocks(layer):
                self._names[source.token] = _digest_of_values(source, layer)
            else:
                unknown[source] = unknown.get(source, False) or (broadcast and source.nbytes <= small_bytes)
        # If any other array stays lazy, it may share an impure step with the small ones: all must wait.
        if unknown and all(unknown.values()):
            self._compute(list(unknown), compute)

    def _compute(self, sources: list[Blocks], compute: Compute) -> None:
        keys = [(s.token, *index) for s in sources for index in np.ndindex(*(len(e) - 1 for e in s.grid))]
        values = compute(HighLevelGraph.merge(*(source.graph for source in sources)), keys)
        self.computed = dict(zip(keys, values, strict=True))
        for source in sources:
            self._names[source.token] = _digest_of_values(source, self.computed)

    def of(self, recipe: Described) -> str | None:
        """None if some input has no fingerprint."""
        if any(self._names.get(source.token) is None for source, _ in sources_of(recipe)):
            return None
        return digest(recipe.describe(self._name_of))

    def _name_of(self, source: Source) -> str | None:
        if source.token not in self._names and isinstance(source, Blocks):
            self._names[source.token] = self.of(recipe_in(source.graph, source.token))
        return self._names[source.token]

    def changed_input(self) -> StoredArray | None:
        """A stored input that is no longer as it was."""
        now = self._look(_listed)
        return next(
            (array for token, array in self._stored.items() if now[token] != self._stamps[token]), None
        )

    def _look(self, stamp: Callable[[StoredArray], str | None]) -> dict[str, str | None]:
        found: dict[str, str | None] = {}
        lanes = 1 if all(array.folder.is_local for array in self._stored.values()) else MOST_LANES
        for_each(lambda token: found.update({token: stamp(self._stored[token])}), self._stored, lanes)
        return found


def _stamp(array: StoredArray) -> str | None:
    array.check_unchanged()
    return _listed(array)


def _listed(array: StoredArray) -> str | None:
    if array.folder.identity is None:
        return None
    try:
        listing = array.folder.listing()
    except AccessError:  # readable, but not listable
        return None
    if not listing or any(stamp.version is None for stamp in listing.values()):
        return None
    return digest([array.folder.identity, array.require_chunks, sorted(listing.items())])


def _digest_of_values(source: Blocks, blocks: Inputs) -> str:
    """The same for any chunking."""
    hasher = hashlib.sha256(json.dumps([source.shape, source.dtype.str]).encode())
    for box in boxes(regular_grid(source.shape, halve(source.shape, _HASHED_AT_ONCE))):
        piece = np.empty(shape_of(box), source.dtype)
        source.read(box, piece, blocks, 1)
        hasher.update(piece.tobytes())
    return hasher.hexdigest()
