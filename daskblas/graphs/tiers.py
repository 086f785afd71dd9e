"""The forms in which operands can reach the tasks of a plan, and the choice among them.

1. A task reads or computes its own region of whatever is pure.
2. What is small, such as a mean, is computed once and given to the tasks that need it.
3. Dask computes the rest. If the plan reads it once it is streamed, and otherwise it goes through scratch.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import Any, Generic, NamedTuple, TypeVar

import numpy as np
from dask.highlevelgraph import HighLevelGraph

from daskblas.errors import BudgetError
from daskblas.operands.expression import Operand, substituted
from daskblas.operands.fingerprint import literal_values, recipe_behind
from daskblas.operands.layouts import layout_of
from daskblas.operands.source import Source
from daskblas.operands.sources.blocks import Blocks
from daskblas.operands.sources.gathered import Gathered
from daskblas.operands.sources.reduced import Reduced, Spanned, with_repeats_marked, with_spans, working_bytes
from daskblas.operands.tracing.deep import expansion_of
from daskblas.plan import grid as g
from daskblas.plan.layout import bytes_once
from daskblas.plan.machine import Machine

P = TypeVar("P")

_STREAMED_COPIES = 4  # a task's own blocks, those of the next, what they are made of, and those in transit
_ABOUT_ONCE = 1.5
SHUFFLED = "its order would have tasks read its chunks too often"
_FEW_BLOCKS = 16
_SHARE_OF_A_TASK = 8  # that an array may take if every task is to hold all of it
_WORTH_SLICING = 0.75  # of a result


class Reads(NamedTuple):
    """How a plan reads an operand: `times` over, by the boxes of `cuts`. A task takes a box of `tasks`."""

    cuts: g.Grid
    times: float = 1
    tasks: g.Grid | None = None


@dataclass(frozen=True)
class Form:
    """Some operands, with what has to be computed beforehand."""

    operands: list[Operand]
    passes: dict[Blocks, Reduced] = field(default_factory=dict)
    """Reductions that a pass of daskblas's own computes as these blocks."""
    refusal: str = ""
    """Why Dask computes what tasks could, if it does."""

    @property
    def blocks(self) -> list[Blocks]:
        return list(dict.fromkeys(source for x in self.operands for source in x.blocks))


@dataclass(frozen=True)
class Choice(Generic[P]):
    form: Form
    operands: list[Operand]
    """Those of the form, with their blocks staged or streamed."""
    plan: P
    reads: Sequence[Reads]
    streamed: Collection[Blocks] = ()

    @property
    def staged(self) -> list[Blocks]:
        return list(dict.fromkeys(b for x in self.operands for b in x.blocks if b.staged_as))

    @property
    def moved_bytes(self) -> float:
        pairs = zip(self.operands, self.reads, strict=True)
        reading = sum(layout_of(x, "").priced_bytes(reads.cuts) * reads.times for x, reads in pairs)
        passes = bytes_once(*(layout_of(x.operand, "") for x in self.form.passes.values()))
        return reading + passes + sum(source.nbytes for source in self.staged)


def expanded(operands: Sequence[Operand], machine: Machine | None = None) -> list[Operand]:
    """With what lies behind their blocks, unless Dask would then have to deliver more.

    With a `machine`, results are planned again for the part of them that is used.
    """

    def fully(source: Source) -> Operand | None:
        found = expansion_of(source) if isinstance(source, Blocks) else None
        return found and substituted([found], fully)[0]

    if not any(source.lazy for x in operands for source in x.blocks):
        return list(operands)
    sliced = _sliced_results(substituted(operands, fully), machine) if machine else {}

    def if_lighter(source: Source) -> Operand | None:
        if source in sliced or (found := fully(source)) is None:
            return sliced.get(source)
        is_sliced = not sliced.keys().isdisjoint(found.sources)
        [found] = substituted([found], lambda x: sliced.get(x) or _in_one_block(x, machine))
        return found if is_sliced or _delivered_bytes(found) <= 1.25 * source.nbytes else None

    return list(map(with_repeats_marked, substituted(operands, if_lighter)))


def _in_one_block(source: Source, machine: Machine | None) -> Source | None:
    """A small NumPy array that Dask has cut up, whole again: each block would cost the scheduler a task."""
    if machine is None or (blocks := literal_values(source)) is None or g.count(source.grid) <= _FEW_BLOCKS:
        return None
    if source.nbytes * _SHARE_OF_A_TASK > machine.memory:
        return None
    name, box, values = f"{source.token}-whole", g.whole(source.shape), np.empty(source.shape, source.dtype)
    source.read(box, values, blocks, 1)
    graph = HighLevelGraph({name: {(name, *[0] * values.ndim): values}}, {name: set()})
    return Blocks(name, g.outline(box), source.dtype, False, graph)


def _delivered_bytes(operand: Operand) -> int:
    """Of the blocks that Dask computes for it."""
    [operand] = substituted(
        [operand], lambda x: x.by_dask if isinstance(x, Reduced) and _is_dasks(x) else None
    )
    if not (lazy := {x.token: x for x in operand.blocks if x.lazy}):
        return 0
    keys = {key for key in operand.keys(g.whole(operand.shape)) if key[0] in lazy}
    return sum(g.size_of(g.part(lazy[name].grid, index)) * lazy[name].dtype.itemsize for name, *index in keys)


def _is_dasks(source: Reduced) -> bool:
    """A small reduction of blocks is best left to Dask, which reduces each where it is."""
    operand = source.operand
    is_held = operand.main is not None and isinstance(operand.main.source, Blocks)
    return source.is_small and (is_held or any(x.lazy for x in operand.blocks))


def _sliced_results(operands: Sequence[Operand], machine: Machine) -> dict[Source, Operand]:
    """For results of which only a box is used: an operand that computes, and is valid in, just that box."""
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


def _with_passes(operands: Sequence[Operand], machine: Machine) -> Form:
    """With the small reductions as blocks."""
    passes: dict[Blocks, Reduced] = {}
    small = {s for x in operands for s in x.sources if isinstance(s, Reduced) and s.is_small}
    fit_whole = sum(source.nbytes for source in small) * _SHARE_OF_A_TASK <= machine.memory

    def change(source: Source) -> Source | Operand | None:
        if not isinstance(source, Reduced) or not source.is_small:
            return None
        if _is_dasks(source):
            return source.by_dask
        reduced = source.with_operands(substituted(source.operands, change))
        blocks = in_pieces(reduced, machine)
        if fit_whole and g.count(blocks.grid) > 1:  # a task then waits for one block, not for hundreds
            blocks = replace(blocks, token=f"{blocks.token}-whole", grid=g.outline(g.whole(source.shape)))
        passes[blocks] = reduced
        return blocks

    return Form(substituted(operands, change), passes)


def in_pieces(source: Reduced, machine: Machine) -> Blocks:
    """The blocks in which a pass gives a reduction."""
    grid = tuple((0, 1) if i in source.axes else x for i, x in enumerate(pieces_for(source, machine)))
    return Blocks(f"{source.reduction.kind}-{source.token}-{g.count(grid):x}", grid, source.dtype, lazy=True)


def pieces_for(source: Reduced, machine: Machine) -> g.Grid:
    """How a pass cuts the operand of a reduction: as it is best read, or smaller if a task needs that."""
    operand = source.operand
    pieces = operand.pieces
    for _ in range(8):
        needed = working_bytes(operand, [source.reduction], pieces) + layout_of(operand, "").held_bytes(
            pieces
        )
        if needed <= machine.memory:
            return pieces
        pieces = g.refine(pieces, math.prod(g.largest(pieces)) // 2)
    raise BudgetError(f"{source.label} does not fit a task: raise daskblas.memory", int(needed))


class Chooser(Generic[P]):
    """`plan` plans for some operands, and `reads` says how that plan reads each of them.

    A plan that `streams` uses blocks in the order in which they come. `stage` gives blocks their place in scratch.
    """

    def __init__(
        self,
        machine: Machine,
        plan: Callable[..., P],
        reads: Callable[[P], Sequence[Reads]],
        streams: bool,
        stage: Callable[[Blocks, Sequence[Operand]], Blocks],
    ) -> None:
        self._machine, self._plan, self._reads, self._streams, self._stage = (
            machine,
            plan,
            reads,
            streams,
            stage,
        )
        self._refusals: list[BudgetError] = []

    def choose(self, operands: Sequence[Operand]) -> Choice[P]:
        deep = expanded(operands, self._machine)
        choices = list(filter(None, [self._spanned(deep), self._placed(deep)]))
        best = min(choices, key=lambda x: x.moved_bytes) if len(choices) > 1 else next(iter(choices), None)
        if deep != list(operands):
            is_shuffled = any(isinstance(s, Gathered) and s.is_shuffled for x in deep for s in x.sources)
            refusal = SHUFFLED if best and is_shuffled else "a task has too little room to compute it"
            once = sum(layout_of(x, "").priced_bytes(g.outline(g.whole(x.shape))) for x in set(deep))
            if best is None or best.moved_bytes > 2 * (once + _staged_traffic(operands, best.reads)):
                by_dask = self._placed(operands, refusal)
                if best is None or (by_dask and once + by_dask.moved_bytes < best.moved_bytes):
                    best = by_dask
        if best is None:
            raise min(self._refusals, key=lambda error: error.needed)
        return best

    def _spanned(self, operands: Sequence[Operand]) -> Choice[P] | None:
        """With reductions taken from the regions that tasks read anyway, if those span their axes."""
        if not any(isinstance(source, Reduced) for x in operands for source in x.sources):
            return None
        if (spanned := with_spans(operands)) == list(operands) or (choice := self._placed(spanned)) is None:
            return None
        pairs = zip(spanned, choice.reads, strict=True)
        return choice if all(_cuts_no_span(operand, reads.cuts) for operand, reads in pairs) else None

    def _placed(self, operands: Sequence[Operand], refusal: str = "") -> Choice[P] | None:
        """The first way to hold, stream or stage the blocks for which there is a plan."""
        try:
            form = Form(list(operands), refusal=refusal) if refusal else _with_passes(operands, self._machine)
        except BudgetError as error:
            self._refusals.append(error)
            return None
        blocks = sorted(form.blocks, key=lambda source: source.nbytes)
        held = np.cumsum([source.nbytes * source.lazy for source in blocks], dtype=float)
        large = [
            x
            for x, total in zip(blocks, held, strict=True)
            if x.lazy and total > self._machine.holdable_bytes
        ]
        flowing = [x for x in large if self._streams and not self._is_needed_first(x, blocks)]
        for streamed, staged, copies in _placements(blocks, large, flowing):
            chosen = self._changed(form, streamed, staged, copies)
            try:
                plan = self._plan(*chosen)
            except BudgetError as error:
                self._refusals.append(error)
                continue
            if not streamed or _is_read_once(
                self._changed(form, streamed, staged, _STREAMED_COPIES), self._reads(plan)
            ):
                return Choice(form, chosen, plan, self._reads(plan), streamed)
        return None

    def _changed(
        self, form: Form, streamed: list[Blocks], staged: list[Blocks], copies: int
    ) -> list[Operand]:
        changes: dict[Source, Source] = {x: replace(x, copies=copies) for x in streamed}
        return substituted(form.operands, (changes | {x: self._stage(x, form.operands) for x in staged}).get)

    def _is_needed_first(self, source: Blocks, blocks: Sequence[Blocks]) -> bool:
        """Whether one block of another operand, such as a mean, waits for more of `source` than workers hold."""
        for other in blocks:
            if (
                other != source
                and other.lazy
                and other.graph
                and source.token in other.graph.cull_layers([other.token]).layers
            ):
                needed = other.graph.cull({(other.token, *[0] * len(other.grid))}).get_all_external_keys()
                count = sum(isinstance(key, tuple) and key[0] == source.token for key in needed)
                if count * source.block_bytes > max(self._machine.holdable_bytes, source.block_bytes) * 2:
                    return True
        return False


def _placements(
    blocks: list[Blocks], large: list[Blocks], flowing: list[Blocks]
) -> Iterator[tuple[list[Blocks], list[Blocks], int]]:
    """What to stream, what to stage, and for how many copies of the streamed blocks to leave room."""
    for copies in (_STREAMED_COPIES, 1) if flowing else ():
        yield flowing, [source for source in large if source not in flowing], copies
    yield [], large, 1
    if len(large) < len(blocks):
        yield [], blocks, 1


def _is_read_once(operands: Sequence[Operand], reads: Sequence[Reads]) -> bool:
    """Whether each streamed block goes to one task, or to neighbouring ones."""
    received, once = 0.0, dict[str, int]()
    for operand, (cuts, times, tasks) in zip(operands, reads, strict=True):
        for f in (f for f in operand.footprints if f.held > 1):
            whole = f.cost(g.outline(g.whole(operand.shape))).bytes_received
            once[f.source] = max(once.get(f.source, 0), whole)
            # Tasks that follow each other along one axis share a block only briefly.
            is_line = sum(len(edges) > 2 for edges in tasks or cuts) <= 1 and _follows(f.grid, tasks or cuts)
            received += times * (whole if is_line else f.cost(tasks or cuts).bytes_received)
    return received <= _ABOUT_ONCE * sum(once.values())


def _follows(blocks: g.Grid, cuts: g.Grid) -> bool:
    """Whether the axis that `cuts` cuts is one along which the blocks follow each other."""
    return all(len(own) > 2 or len(edges) <= 2 for own, edges in zip(blocks, cuts, strict=True))


def _staged_traffic(operands: Sequence[Operand], reads: Sequence[Reads]) -> float:
    return sum(x.size * x.dtype.itemsize * (1 + r.times) for x, r in zip(operands, reads, strict=True))


def _cuts_no_span(operand: Operand, cuts: g.Grid) -> bool:
    """Whether reading the first and the last box of `cuts` reads only whole spans."""
    corners = (g.part(cuts, tuple(max(0, len(edges) - 2) * last for edges in cuts)) for last in (0, 1))
    return all(_spans(operand, box) for box in corners)


def _spans(operand: Operand, box: g.Box) -> bool:
    for leaf in operand.leaves:
        source, part = leaf.source, leaf.source_box(box)
        if isinstance(source, Spanned):
            if any(len(part[axis]) != source.shape[axis] for axis in source.axes):
                return False
        elif any(isinstance(x, Spanned) for inner in source.operands for x in inner.sources):
            if not all(_spans(*pair) for pair in source.below(part)):
                return False
    return True
