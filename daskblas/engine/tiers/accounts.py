"""What `explain` says of operands: the tier of each and why, and what would save a pass."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from typing import Any

from daskblas.core import grid as g
from daskblas.core.layout import bytes_once
from daskblas.core.summary import OperandPlan
from daskblas.engine.tiers.choice import SHUFFLED, Choice, Reads
from daskblas.engine.tiers.reductions import levels
from daskblas.operands.expression import Operand
from daskblas.operands.fingerprint import recipe_behind
from daskblas.operands.layouts import layout_of
from daskblas.operands.source import Source
from daskblas.operands.sources.blocks import Blocks
from daskblas.operands.sources.gathered import is_shuffled
from daskblas.operands.sparse.blocks import SparseBlocks
from daskblas.operands.sparse.compressed import Compressed
from daskblas.operands.sparse.form import sparse_form
from daskblas.operands.sparse.source import Sparse, has_shuffled_rows, has_sparse

_MOST_NAMED = 4
_WASTEFUL = 1.5  # times over that chunks are read in one pass


def account_of(given: Sequence[Operand], names: Sequence[str], choice: Choice[Any]) -> dict[Any, OperandPlan]:
    """What `explain` says of each operand, by (all operands of the plan, this one).

    An operand goes by the tokens of its sources, so that x and x.T share one entry.
    """
    tokens = [tuple(sorted(leaf.source.token for leaf in x.leaves)) for x in given]
    found: dict[Any, OperandPlan] = {}
    for token, name, operand, reads in zip(tokens, names, choice.operands, choice.reads, strict=True):
        key = tuple(tokens), token
        if key in found:
            found[key] = replace(found[key], passes=found[key].passes + _passes(operand, reads))
        elif operand.leaves:
            found[key] = _account(name, operand, reads, choice)
    return found


def summed(accounts: Iterable[tuple[Any, OperandPlan]]) -> tuple[OperandPlan, ...]:
    """One for each operand. Results of one factorisation share their passes, and all others add up."""
    by_plan: dict[Any, OperandPlan] = {}
    for key, account in accounts:
        by_plan[key] = max(by_plan.get(key, account), account, key=lambda x: x.passes)
    found: dict[Any, OperandPlan] = {}
    for (_, token), account in by_plan.items():
        before = found.get(token, replace(account, passes=0))
        highest = max(before, account, key=lambda x: x.tier)
        found[token] = replace(highest, passes=before.passes + account.passes)
    return tuple(replace(account, passes=round(account.passes, 2)) for account in found.values())


def _passes(operand: Operand, reads: Reads) -> float:
    layout = layout_of(operand, "")
    if not (once := bytes_once(layout)):
        return reads.times
    return reads.times * layout.cost(reads.cuts).bytes_read / once


def _account(name: str, operand: Operand, reads: Reads, choice: Choice[Any]) -> OperandPlan:
    depths = {x.token: depth for x, depth in levels(choice.form.passes).items()}
    extra = max((depths.get(x.token, 0) for x in operand.blocks), default=0)
    streamed, ways = {x.token for x in choice.streamed}, dict[tuple[int, str], list[Source]]()
    arrays = {x for source in operand.sources if isinstance(source, Compressed) for x in source.arrays}
    for source in operand.sources:
        if source in arrays and not isinstance(source, Blocks):
            continue
        if isinstance(source, Sparse):
            way = 1, _sparse_way(operand, reads)
        elif not isinstance(source, Blocks):
            way = 1, f"{'computed' if source.is_derived or not source.footprints else 'read'} in the task"
        elif source.staged_as:
            way = 3, f"written to scratch, being too large {'to hold' if source.lazy else 'to send to tasks'}"
        elif source.token in streamed:
            way = 3, "streamed, as it is read once"
        elif source.token in depths:
            way = 2, "computed once in a pass of its own"
        else:
            way = 2, "computed once and held" if source.lazy else "held, as it is in memory"
        ways.setdefault(way, []).append(source)
    parts = [f"{how}: {_listed(ways[tier, how])}" for tier, how in sorted(ways, key=lambda way: -way[0])]
    if choice.form.refusal and any(x.lazy for x in operand.blocks):
        parts.append(f"Dask computes it, since {choice.form.refusal}")
    scratch = sum(x.nbytes for x in operand.blocks if x.staged_as)
    tier = max((tier for tier, _ in ways), default=1)
    return OperandPlan(name, tier, "; ".join(parts) or "a constant", _passes(operand, reads) + extra, scratch)


def _sparse_way(operand: Operand, reads: Reads) -> str:
    if not reads.is_sparse or (form := sparse_form(operand)) is None:
        return "sparse, but made dense tile by tile in the task"
    terms = f", with {form.rank} rank-one term{'s' * (form.rank > 1)} beside it" * bool(form.rank)
    return f"kept sparse in the task{terms}"


def _listed(sources: Sequence[Source]) -> str:
    labels = list(dict.fromkeys(source.label for source in sources))
    more = f" and {len(labels) - _MOST_NAMED:,} more" * (len(labels) > _MOST_NAMED)
    return ", ".join(labels[:_MOST_NAMED]) + more


def advice_on(names: Sequence[str], choice: Choice[Any]) -> Iterator[str]:
    """What the user could change to save a pass."""
    depths = levels(choice.form.passes)
    for name, operand, reads in zip(names, choice.operands, choice.reads, strict=True):
        depth = max((n for x, n in depths.items() if x in operand.blocks), default=0)
        # Sums of rows and then means of columns, as for counts, cannot share a pass.
        if depth > 1 and not (has_sparse(operand) and len({x.axes for x in choice.form.passes.values()}) > 1):
            yield (
                f"{name} takes {depth} passes for reductions that wait for each other: take them from the "
                "same array, such as x.std(0) for (x - x.mean(0)).std(0), and they share one"
            )
        for source in (x for x in operand.blocks if x.staged_as and x.lazy and x.graph is not None):
            if isinstance(source, SparseBlocks):
                yield (
                    f"{name} goes through scratch because Dask computes {source.label}: if that reads a "
                    "stored matrix, open_matrix would save the pass that stores it again"
                )
            elif not (choice.form.refusal or recipe_behind(source)):
                yield (
                    f"{name} goes through scratch because {source.label} is not known to be pure: "
                    "dask.array's own operations or from_function would save the pass that stores it"
                )
        layout, whole = layout_of(operand, name), g.outline(g.whole(operand.shape))
        is_wasteful = layout.cost(reads.cuts).bytes_read > _WASTEFUL * layout.cost(whole).bytes_read
        if is_wasteful and (is_shuffled(operand) or has_shuffled_rows(operand)):
            yield f"{name} is taken by a list out of order, so its chunks are read often: sort the list"
    if choice.form.refusal == SHUFFLED:
        yield "an operand is shuffled so that Dask has to compute it: sort its lists of indices, or store it"
