"""The back-transformation: a task holds a block of vectors while the factors of their matrix stream past."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from daskblas.core import grid as g
from daskblas.core.meter import holding
from daskblas.engine.tiles.dag import Read, TileDag, Written
from daskblas.engine.tiles.matrix import TileGroup, TileMatrix
from daskblas.engine.tiles.store import StepContext
from daskblas.kernels.backend import HOST, Array
from daskblas.kernels.dispatch import current_backend
from daskblas.storage.journal import Name

Apply = Callable[[StepContext, Array, range], None]
"""apply(ctx, x, columns) multiplies in place the block x, which has these columns of the result."""


class Factor(NamedTuple):
    apply: Apply
    reads: TileGroup
    own: Sequence[Name]
    """The tiles that nothing else reads once these vectors are made."""
    terms: float
    """For each column."""
    on_host: bool = False
    """Whether it takes the block in the host's memory, rather than on the back end."""


def back_transformed(
    dag: TileDag, label: str, shape: g.Shape, factors: Sequence[Factor], after: Sequence[Read] = ()
) -> TileMatrix:
    """The matrix that the factors make, in turn, of zeros. The last step deletes them, and writes `label`.

    The tiles take the room of what the steps `after` have deleted, if there are any.
    """
    plan, slots = dag.plan, dag.graph.machine.slots
    out = TileMatrix(label, tuple(map(plan.edges, shape)))
    if dag.is_sketch:
        return out
    count = min(len(out.cols), g.ceil_div(len(out.cols), plan.width * slots) * slots)
    blocks = g.spans(tuple(len(out.cols) * i // count for i in range(count + 1)))
    links = _links(factors, plan.step_terms / min(shape[1], plan.side * max(map(len, blocks))))
    for link, part in enumerate(links):
        shared, terms = dag.access(*(x.reads for x in part), *after), sum(x.terms for x in part)
        calls, is_last = [(x.apply, x.on_host) for x in part], link + 1 == len(links)
        old, new = (f"{label} {link - 1}" if link else None), (label if is_last else f"{label} {link}")
        for number, block in enumerate(blocks):
            columns = out.grid[1][block.stop] - out.grid[1][block.start]
            so_far = TileGroup((old, number), shape[0] * columns, len(out.rows) * len(block))
            writes: list[Written] = [so_far._replace(name=(new, number))]
            dag.add(
                label,
                *(_transform, old, TileMatrix(new, out.grid), block, calls),
                reads=[shared, so_far] if link else [shared],
                writes=[x for j in block for x in out.column(j)] if is_last else writes,
                terms=terms * columns,
                index=(link, number),
                turn=link / len(links),
                reuses=link >= 2 - bool(after) or (bool(after) and len(links) == 1),
            )
    reads = [*(out.name(0, j) for j in out.cols), *(x.reads.name for x in factors)]
    dag.add(f"{label}-tidy", _discard, [name for x in factors for name in x.own], reads=reads, writes=[label])
    return out


def _links(factors: Sequence[Factor], most_terms: float) -> list[list[Factor]]:
    """Runs that make one step each: a kill loses only the unfinished ones."""
    links, terms = [list[Factor]()], 0.0
    for factor in factors:
        if links[-1] and terms + factor.terms > most_terms:
            links.append([])
            terms = 0
        links[-1].append(factor)
        terms += factor.terms
    return links


def _transform(
    ctx: StepContext, old: str | None, out: TileMatrix, block: range, calls: list[tuple[Apply, bool]]
) -> None:
    columns = range(out.grid[1][block.start], out.grid[1][block.stop])
    box = range(out.shape[0]), columns
    width = current_backend().row_length(len(columns), ctx.dtype)
    x = np.zeros((out.shape[0], width), ctx.dtype)[:, : len(columns)]
    places = {(i, j): g.within(out.box(i, j), box) for i in out.rows for j in block}
    with holding(x.nbytes):
        for index, place in places.items() if old else ():
            ctx.read_into((old, *index), x[place], last=True)
        for on_host, run in itertools.groupby(calls, lambda call: call[1]):
            with (HOST if on_host else current_backend()).resident(x) as there:
                for apply, _ in run:
                    apply(ctx, there, columns)
        for index, place in places.items():
            ctx.write(out.name(*index), x[place])


def _discard(ctx: StepContext, names: list[Name]) -> None:
    for name in names:
        ctx.discard(name)
