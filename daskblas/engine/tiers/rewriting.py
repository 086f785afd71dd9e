"""Rewriting operands before they are planned for.

`expanded` replaces Dask's blocks by expressions that tasks evaluate themselves (tier 1). `with_passes` takes
small reductions out of those, to be computed once beforehand (tier 2).
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import Any

from dask.highlevelgraph import HighLevelGraph

from daskblas.core import grid as g
from daskblas.core.machine import Machine
from daskblas.errors import BudgetError
from daskblas.operands.expression import Operand, substituted
from daskblas.operands.fingerprint import literal_values, recipe_behind
from daskblas.operands.layouts import layout_of
from daskblas.operands.reading import read_whole
from daskblas.operands.source import Source
from daskblas.operands.sources.blocks import Blocks
from daskblas.operands.sources.joined import without_unused_parts
from daskblas.operands.sources.reduced import Reduced, with_repeats_marked, working_bytes
from daskblas.operands.sparse.form import sparse_form
from daskblas.operands.sparse.reductions import bands_to_reduce, form_to_reduce
from daskblas.operands.sparse.rewriting import kept_sparse
from daskblas.operands.sparse.source import has_sparse
from daskblas.operands.tracing.deep import expansion_of
from daskblas.operands.tracing.pure import may_misreport

_FEW_BLOCKS = 16
SHARE_OF_A_TASK = 8  # that an array may take if every task is to hold all of it
_WORTH_SLICING = 0.75  # of a result


@dataclass(frozen=True)
class Rewritten:
    """The operands of a plan after rewriting, with what has to be computed before it runs."""

    operands: list[Operand]
    passes: dict[Blocks, Reduced] = field(default_factory=dict)
    """Blocks that the operands read, each with the reduction that a pass computes to give them."""
    refusal: str = ""
    """Why Dask computes what tasks could, if it does."""

    @property
    def blocks(self) -> list[Blocks]:
        return list(dict.fromkeys(source for x in self.operands for source in x.blocks))


def expanded(operands: Sequence[Operand], machine: Machine | None = None) -> list[Operand]:
    """Replace blocks by the expressions behind them, unless Dask would then have to deliver more bytes.

    With a `machine`, results are planned again for the part of them that is used.
    """

    def fully(source: Source) -> Operand | None:
        found = expansion_of(source) if isinstance(source, Blocks) else None
        found = found and substituted([found], fully)[0]
        return without_unused_parts(found) if found and machine else found

    if not any(source.lazy for x in operands for source in x.blocks):
        return list(operands)
    sliced = _sliced_results(substituted(operands, fully), machine) if machine else {}

    def if_lighter(source: Source) -> Operand | None:
        if source in sliced or (found := fully(source)) is None:
            return sliced.get(source)
        # Dask would deliver a sparse matrix dense, if its own operations work on that at all.
        is_better = has_sparse(found) or not sliced.keys().isdisjoint(found.sources)
        [found] = substituted([found], lambda x: sliced.get(x) or _in_one_block(x, machine))
        return found if is_better or _delivered_bytes(found) <= 1.25 * source.nbytes else None

    return list(map(with_repeats_marked, kept_sparse(substituted(operands, if_lighter))))


def is_sparse(operand: Operand, with_terms: bool = True) -> bool:
    """Whether tasks can read it as a sparse matrix plus rank-one terms, once it is expanded."""

    def may_be(x: Operand) -> bool:
        return has_sparse(x) or any(map(may_be, filter(None, map(expansion_of, x.blocks))))

    form = sparse_form(*expanded([operand])) if len(operand.shape) == 2 and may_be(operand) else None
    return form is not None and (with_terms or not form.rank)


def _in_one_block(source: Source, machine: Machine | None) -> Source | None:
    """A small NumPy array that Dask has cut up, whole again: each block would cost the scheduler a task."""
    if machine is None or (blocks := literal_values(source)) is None or g.count(source.grid) <= _FEW_BLOCKS:
        return None
    if source.nbytes * SHARE_OF_A_TASK > machine.memory:
        return None
    name, values = f"{source.token}-whole", read_whole(Operand.of(source), blocks)
    graph = HighLevelGraph({name: {(name, *[0] * values.ndim): values}}, {name: set()})
    return Blocks(name, g.outline(g.whole(source.shape)), source.dtype, False, graph)


def _delivered_bytes(operand: Operand) -> int:
    """Of the blocks that Dask computes for it."""
    [operand] = substituted([operand], _left_to_dask)
    used = ((x, index) for x in operand.blocks if x.lazy for index in operand.blocks_used[x.token])
    return sum(math.prod(x.block_shape(index)) * x.dtype.itemsize for x, index in used)


def _left_to_dask(source: Source) -> Operand | None:
    """Dask's blocks of a reduction, if Dask holds its input anyway, or if that may misreport its shape."""
    if not isinstance(source, Reduced) or has_sparse(source.operand):
        return None
    operand, main = source.operand, source.operand.main
    is_held = main is not None and isinstance(main.source, Blocks) and not main.source.staged_as
    is_dasks = source.is_small and (is_held or any(x.lazy for x in operand.blocks))
    return source.by_dask if is_dasks or may_misreport(operand) else None


def _sliced_results(operands: Sequence[Operand], machine: Machine) -> dict[Source, Operand]:
    """For each daskblas result of which only a box is used, an operand that is computed only in that box."""
    used: dict[Source, g.Box] = {}
    for operand in [*operands, *(x for top in operands for source in top.sources for x in source.operands)]:
        for leaf in operand.leaves if operand.size else ():
            if getattr(recipe_behind(leaf.source), "sliced", None):
                box = leaf.source_box(g.whole(operand.shape))
                pairs = zip(box, used.get(leaf.source, box), strict=True)
                used[leaf.source] = tuple(range(min(a[0], b[0]), max(a[-1], b[-1]) + 1) for a, b in pairs)
    found = {}
    for source, box in used.items():
        recipe: Any = recipe_behind(source)
        with suppress(BudgetError):
            if g.size_of(box) <= _WORTH_SLICING * math.prod(source.shape):
                found[source] = recipe.sliced(box, source.grid, machine)
    return {source: part for source, part in found.items() if part is not None}


def with_passes(operands: Sequence[Operand], machine: Machine) -> Rewritten:
    """Replace small reductions by blocks, which Dask or a pass of daskblas computes once."""
    passes: dict[Blocks, Reduced] = {}
    small = {s for x in operands for s in x.sources if isinstance(s, Reduced) and s.is_small}
    fit_whole = sum(source.nbytes for source in small) * SHARE_OF_A_TASK <= machine.memory

    def change(source: Source) -> Source | Operand | None:
        if (by_dask := _left_to_dask(source)) or not (isinstance(source, Reduced) and source.is_small):
            return by_dask
        reduced = source.with_operands(substituted(source.operands, change))
        blocks = in_pieces(reduced, pieces_for(reduced, machine))
        if fit_whole and g.count(blocks.grid) > 1:  # a task then waits for one block, not for hundreds
            blocks = replace(blocks, token=f"{blocks.token}-whole", grid=g.outline(g.whole(source.shape)))
        passes[blocks] = reduced
        return blocks

    return Rewritten(substituted(operands, change), passes)


def in_pieces(source: Reduced, pieces: g.Grid) -> Blocks:
    """The blocks in which a pass over these `pieces` gives a reduction."""
    grid = tuple((0, 1) if i in source.axes else x for i, x in enumerate(pieces))
    return Blocks(f"{source.reduction.kind}-{source.token}-{g.count(grid):x}", grid, source.dtype, lazy=True)


def pieces_for(source: Reduced, machine: Machine) -> g.Grid:
    """How a pass cuts the operand of a reduction: as it is best read, or smaller if a task needs that."""
    operand = source.operand
    if (form := form_to_reduce(operand, [source.reduction])) is not None:
        return bands_to_reduce(form, machine.memory)
    pieces = operand.pieces
    for _ in range(8):
        held = layout_of(operand, "").held_bytes(pieces)
        if (needed := working_bytes(operand, [source.reduction], pieces) + held) <= machine.memory:
            return pieces
        pieces = g.refine(pieces, math.prod(g.largest(pieces)) // 2)
    raise BudgetError(f"{source.label} does not fit a task: raise daskblas.memory", int(needed))
