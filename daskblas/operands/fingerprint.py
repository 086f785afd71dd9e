"""Fingerprints: whether a result in a store came from this recipe and these inputs. See docs/formats.md."""

from __future__ import annotations

import hashlib
import json
from collections.abc import Iterator, Mapping
from contextlib import suppress
from typing import Any

import numpy as np

from daskblas.core.grid import boxes, halve, regular_grid, shape_of
from daskblas.errors import BudgetError, UsageError
from daskblas.operands.expression import Operand
from daskblas.operands.results import Described
from daskblas.operands.source import Inputs, Source, digest
from daskblas.operands.sources.blocks import Blocks
from daskblas.operands.tracing.deep import expansion_of
from daskblas.operands.tracing.tracer import is_literal

_HASHED_AT_ONCE = 2**20  # elements; part of the stored format


def recipe_behind(source: Source) -> Described | None:
    """Its recipe, if it is the blocks of a daskblas result."""
    return getattr(source.layer, "recipe", None) if isinstance(source, Blocks) else None


def literal_values(source: Source) -> Inputs | None:
    """Its blocks by key, if they are NumPy arrays that its graph holds."""
    return source.layer if isinstance(source, Blocks) and is_literal(source.layer) else None


def behind(source: Source) -> Described | Operand | None:
    """The recipe or expression that gives the blocks of `source`, if one is known."""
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


def fingerprint_of(
    recipe: Described, names: Mapping[Source, str | None], formerly: bool = False
) -> str | None:
    """The digest of its description, in which sources go by `names`, or else by their own description.

    None if a name that it needs is None. With `formerly`, a recipe that has replaced one of release 0.1.0 is
    described as that one was.
    """
    found: dict[Source, str | None] = {}

    def digest_of(described: Any) -> str:
        with suppress(BudgetError, UsageError):
            while formerly and hasattr(described, "formerly") and (older := described.formerly()):
                described = older
        return digest(described.describe(name_of))

    def name_of(source: Source) -> str | None:
        if source in names:
            found[source] = names[source]
        elif source not in found:
            found[source] = digest_of(source if source.is_derived else behind(source))
        return found[source]

    fingerprint = digest_of(recipe)
    return None if None in found.values() else fingerprint


def digest_of_values(source: Source, inputs: Inputs) -> str:
    """A digest of all its values that is the same for any chunking."""
    hasher = hashlib.sha256(json.dumps([source.shape, source.dtype.str]).encode())
    for box in boxes(regular_grid(source.shape, halve(source.shape, _HASHED_AT_ONCE))):
        piece = np.empty(shape_of(box), source.dtype)
        source.read(box, piece, inputs, 1)
        hasher.update(piece.tobytes())
    return hasher.hexdigest()
