"""Joining the products of one run that read the same large matrix, so that it is read once.

A·B₁ᵀ and A·B₂ᵀ are column ranges of A·[B₁; B₂]ᵀ. Each member becomes a copy of its range of that product.
And a product that is only wanted transposed is computed that way round, so that its tasks write it.
"""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from daskblas.algorithms.gemm.recipe import Product
from daskblas.core import grid as g
from daskblas.core.machine import Machine
from daskblas.engine.recipes import Copy, Recipe, lazy_result
from daskblas.engine.tiers.rewriting import is_sparse
from daskblas.errors import BudgetError
from daskblas.operands.expression import Operand, Pick, SourceView
from daskblas.operands.fingerprint import recipe_behind
from daskblas.operands.results import result_layers
from daskblas.operands.sources.joined import Joined
from daskblas.operands.tracing.functions import cast
from daskblas.operands.tracing.surface import trace

_SHARE_OF_A_TASK = 5  # a Gram matrix of more than this part of a budget takes several passes anyway


class _Member(NamedTuple):
    """product = large·otherᵀ, or if `transposed` the transpose of that. Both are matrices."""

    product: Product
    other: Operand
    transposed: bool


class _Joint(Product):
    """The joint product. Its members slice it, and no slice may be turned back into a product of its own."""

    sliced = as_operand = None  # type: ignore[assignment]


def shared(recipes: Iterable[Any], machine: Machine) -> dict[int, Recipe]:
    """Cheaper recipes for some of `recipes`, by their `id`. A recipe is listed once for each use of it."""
    recipes = list(recipes)
    found, uses = _joined(recipes, machine), Counter(map(id, recipes))
    for x in recipes:
        if isinstance(x, Copy) and isinstance(leaf := x.operand.root, SourceView):
            product = recipe_behind(leaf.source)
            is_alone = type(product) is Product and uses[id(product)] == 1 and id(product) not in found
            if is_alone and (axes := _permutation(leaf, x.shape)) is not None:
                assert isinstance(product, Product)
                found[id(x)] = replace(product, result_axes=tuple(product.result_axes[i] for i in axes))
    return found


def _permutation(leaf: SourceView, shape: g.Shape) -> list[int] | None:
    """The axes by which the source is transposed to give the view of `shape`, if that is all it does."""
    whole, own = Operand.of(leaf.source), leaf.source.shape
    if len(own) != len(shape):
        return None
    places = {pick.axis: i for i, pick in enumerate(leaf.picks)}
    single = (i for i, pick in enumerate(leaf.picks) if pick.axis is None)
    axes = [places[axis] if axis in places else next(single) for axis in range(len(shape))]
    return axes if whole.transpose(axes) == Operand(leaf, shape, leaf.dtype) else None


def _joined(recipes: Sequence[Any], machine: Machine) -> dict[int, Recipe]:
    groups: dict[Any, list[_Member]] = defaultdict(list)
    for x in {id(recipe): recipe for recipe in recipes}.values():
        if isinstance(x, Product) and _is_plain(x):
            transposed = x.b.size > x.a.size
            large, other = (x.b, x.a) if transposed else (x.a, x.b)
            # If `other` were itself a result, it could depend on a product of this group.
            if len(large.shape) == 2 and (other == large or not result_layers(b.graph for b in other.blocks)):
                other = other if len(other.shape) == 2 else other.view([Pick(1)], (1, *other.shape))
                groups[large, x.kernel].append(_Member(x, other, transposed))
    found: dict[int, Recipe] = {}
    for (large, _), members in groups.items():
        with suppress(BudgetError):
            found |= _joint(large, members, machine)
    return found


def _is_plain(x: Product) -> bool:
    is_matrix = x.inner_ndim == 1 and not x.batch_ndim and max(len(x.a.shape), len(x.b.shape)) == 2
    on_host = not any(source.on_device for operand in x.operands for source in operand.blocks)
    is_product = x.c is None and not x.kernel.variant
    return is_matrix and on_host and is_product and x.dtype.kind in "fc" and 0 not in x.shape


def _joint(large: Operand, members: Sequence[_Member], machine: Machine) -> dict[int, Recipe]:
    model, square = members[0].product, large.conjugate()
    if is_sparse(large):  # joined to thin matrices it would be dense, and its Gram matrix not symmetric
        members = [x for x in members if x.other != square and not is_sparse(x.other)]
        if not members:
            return {}
    others = list(dict.fromkeys(sorted((x.other for x in members), key=lambda other: other != square)))
    width, is_gram = sum(x.shape[0] for x in others), others[0] == square
    thin = width - is_gram * large.shape[0]
    fits = width**2 * model.dtype.itemsize * _SHARE_OF_A_TASK <= machine.memory
    if len(others) < 2 or 2 * thin > large.shape[0] or not fits:
        return {}
    parts = [cast(x, model.dtype) for x in others]
    if None in parts:
        return {}
    right = Operand.of(Joined(tuple(filter(None, parts)), 0))
    # With the matrix itself among the others, the Gram matrix of them all holds every product.
    joint = _Joint(right.conjugate() if is_gram else large, right, None, 0, 1, (0, 1), model.kernel, 1)
    rows = g.refine(joint.a.pieces[:1], max(1, machine.memory // 16 // width // model.dtype.itemsize))[0]
    chunks = ((width,) if is_gram else tuple(map(len, g.spans(rows))), (width,))
    whole, found = trace(lazy_result(joint, "products", chunks, machine)), {}
    for product, other, transposed in members:
        start = sum(x.shape[0] for x in others[: others.index(other)])
        picks = [Pick(int(transposed)), Pick(int(not transposed), start)]
        if len(product.shape) == 1:
            picks = [Pick(0), Pick(None, start)]
        shape = tuple(product.shape[axis] for axis in np.argsort(product.result_axes))
        found[id(product)] = Copy(whole.view(picks, shape).transpose(product.result_axes))
    return found  # type: ignore[return-value]
