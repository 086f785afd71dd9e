"""Fingerprints: whether a result in a store came from this recipe and these inputs. See docs/formats.md."""

from __future__ import annotations

import hashlib
import json
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from daskblas.core.grid import boxes, halve, regular_grid, shape_of
from daskblas.operands.expression import Operand
from daskblas.operands.results import Described, recipe_in
from daskblas.operands.source import Inputs, Source, digest
from daskblas.operands.sources.blocks import Blocks
from daskblas.operands.sources.derived import Derived
from daskblas.operands.tracing.deep import expansion_of
from daskblas.operands.tracing.surface import literal_blocks, original

_HASHED_AT_ONCE = 2**20  # elements; part of the stored format


def _graph_of(source: Source) -> Any:
    return source.graph if isinstance(source, Blocks) else None


def recipe_behind(source: Source) -> Described | None:
    """That of a daskblas result."""
    return recipe_in(graph, source.token) if (graph := _graph_of(source)) is not None else None


def literal_values(source: Source) -> Inputs | None:
    """The blocks of an array that lies in its own graph."""
    layer = original(graph.layers.get(source.token)) if (graph := _graph_of(source)) is not None else None
    return layer if layer is not None and literal_blocks(layer) else None


def behind(source: Source) -> Described | Operand | None:
    """What a fingerprint describes in the place of `source`, if that is not an input itself."""
    return recipe_behind(source) or (expansion_of(source) if isinstance(source, Blocks) else None)


def operands_under(recipe: Described, deep: bool = True) -> Iterator[Operand]:
    """Its operands and those of the results among them; if `deep`, also all that those are computed from."""
    seen: set[Source] = set()
    operands = list(recipe.operands)
    for operand in operands:
        yield operand
        for source in (leaf.source for leaf in operand.leaves if leaf.source not in seen):
            seen.add(source)
            found = behind(source) if deep else recipe_behind(source)
            operands += [found] if isinstance(found, Operand) else (found or source).operands


def inputs_of(recipe: Described) -> list[Source]:
    """The sources at the bottom of a recipe, in an order that follows from the recipe alone."""
    sources = dict.fromkeys(leaf.source for x in operands_under(recipe) for leaf in x.leaves)
    return [source for source in sources if not source.is_derived and behind(source) is None]


def fingerprint_of(recipe: Described, names: Mapping[Source, str | None]) -> str | None:
    """With these names for the sources that they hold, and for all others what lies behind them.

    None if a name is.
    """
    found: dict[Source, str | None] = {}

    def name_of(source: Source) -> str | None:
        if source not in found:
            if source in names:
                found[source] = names[source]
            else:
                described = source if isinstance(source, Derived) else behind(source)
                assert described is not None
                found[source] = digest(described.describe(name_of))
        return found[source]

    fingerprint = digest(recipe.describe(name_of))
    return None if None in found.values() else fingerprint


def digest_of_values(source: Source, inputs: Inputs) -> str:
    """The same for any chunking."""
    hasher = hashlib.sha256(json.dumps([source.shape, source.dtype.str]).encode())
    for box in boxes(regular_grid(source.shape, halve(source.shape, _HASHED_AT_ONCE))):
        piece = np.empty(shape_of(box), source.dtype)
        source.read(box, piece, inputs, 1)
        hasher.update(piece.tobytes())
    return hasher.hexdigest()
