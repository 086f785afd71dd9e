"""The choice of how operands reach the tasks of a plan.

1. A task reads or computes its own region of whatever is pure.
2. What is small, such as a mean, is computed once and given to the tasks that need it.
3. Dask computes the rest. If the plan reads it once it is streamed, and otherwise it goes through scratch.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Generic, NamedTuple, TypeVar

from daskblas.core import grid as g
from daskblas.core.layout import bytes_once
from daskblas.core.machine import Machine
from daskblas.engine.tiers.rewriting import Rewritten, expanded, with_passes
from daskblas.errors import BudgetError
from daskblas.operands.expression import Operand, substituted
from daskblas.operands.fingerprint import recipe_behind
from daskblas.operands.layouts import layout_of
from daskblas.operands.literals import without_repeats
from daskblas.operands.source import Source
from daskblas.operands.sources.blocks import Blocks
from daskblas.operands.sources.gathered import is_shuffled
from daskblas.operands.sources.reduced import Reduced, Spanned, with_spans
from daskblas.operands.sparse.source import has_sparse

P = TypeVar("P")

_STREAMED_COPIES = 4  # a task's own blocks, those of the next, what they are made of, and those in transit
_ABOUT_ONCE = 1.5
SHUFFLED = "its order would have tasks read its chunks too often"
_NO_ROOM = "a task has too little room to compute it"


class Reads(NamedTuple):
    """How a plan reads an operand: `times` over, by the boxes of `cuts`. A task takes a box of `tasks`."""

    cuts: g.Grid
    times: float = 1
    tasks: g.Grid | None = None
    is_sparse: bool = False
    """Whether it is read as sparse bands, rather than as dense boxes."""


@dataclass(frozen=True)
class Choice(Generic[P]):
    """One way to get the operands to the tasks, with the plan that goes with it."""

    form: Rewritten
    operands: list[Operand]
    """Those of `form`, with their blocks marked as streamed or as staged (written to scratch)."""
    plan: P
    reads: Sequence[Reads]
    streamed: Collection[Blocks] = ()

    @property
    def moved_bytes(self) -> float:
        pairs = zip(self.operands, self.reads, strict=True)
        reading = sum(layout_of(x, "").priced_bytes(reads.cuts) * reads.times for x, reads in pairs)
        passes = bytes_once(*(layout_of(x.operand, "") for x in self.form.passes.values()))
        staged = {source for x in self.operands for source in x.blocks if source.staged_as}
        return reading + passes + sum(source.nbytes for source in staged)


@dataclass
class Chooser(Generic[P]):
    """Plans for the ways in which the operands can reach the tasks, and takes the one that moves least."""

    machine: Machine
    plan: Callable[..., P]
    """Plans for some operands, or raises `BudgetError`."""
    reads: Callable[[P], Sequence[Reads]]
    """How a plan reads each of them."""
    streams: bool
    """Whether such a plan uses blocks in the order in which they come."""
    stage: Callable[[Blocks, Sequence[Operand]], Blocks]
    """Gives blocks their place in scratch."""
    is_uploaded: Callable[[Source], bool]
    """Whether the client would put these blocks there itself, rather than send them with the graph."""
    _refusals: list[BudgetError] = field(default_factory=list)

    def choose(self, operands: Sequence[Operand]) -> Choice[P]:
        deep = without_repeats(expanded(operands, self.machine))
        choices = list(filter(None, [self._spanned(deep), self._placed(deep)]))
        best = min(choices, key=lambda x: x.moved_bytes) if len(choices) > 1 else next(iter(choices), None)
        if deep != list(operands) and not has_sparse(*deep):  # Dask would make all of a sparse matrix dense
            refusal = SHUFFLED if best and any(map(is_shuffled, deep)) else _NO_ROOM
            once = sum(layout_of(x, "").priced_bytes(g.outline(g.whole(x.shape))) for x in set(deep))
            if best is None or best.moved_bytes > 2 * (once + _staged_traffic(operands, best.reads)):
                by_dask = self._placed(operands, refusal)
                if best is None or (by_dask and once + by_dask.moved_bytes < best.moved_bytes):
                    best = by_dask
        if best is None:
            raise min(self._refusals, key=lambda error: error.needed)
        return best

    def _spanned(self, operands: Sequence[Operand]) -> Choice[P] | None:
        """Let tasks compute reductions from what they read anyway, if it spans the reduced axes."""
        if not any(isinstance(source, Reduced) for x in operands for source in x.sources):
            return None
        if (spanned := with_spans(operands)) == list(operands) or (choice := self._placed(spanned)) is None:
            return None
        pairs = zip(spanned, choice.reads, strict=True)
        return choice if all(_cuts_no_span(operand, reads.cuts) for operand, reads in pairs) else None

    def _placed(self, operands: Sequence[Operand], refusal: str = "") -> Choice[P] | None:
        """The first way to hold, stream or stage the blocks for which there is a plan."""
        mains = {x.main.source for x in operands if x.main}
        beside = [s for x in operands for s in x.blocks if s not in mains and self.is_uploaded(s)]
        operands = self._marked(operands, [], beside, 1)
        try:
            form = Rewritten(operands, refusal=refusal) if refusal else with_passes(operands, self.machine)
        except BudgetError as error:
            self._refusals.append(error)
            return None
        blocks = sorted((x for x in form.blocks if not x.staged_as), key=lambda source: source.nbytes)
        coming = [x for x in blocks if x.lazy or self.is_uploaded(x)]
        held = itertools.accumulate(source.nbytes for source in coming)
        large = [x for x, total in zip(coming, held, strict=True) if total > self.machine.holdable_bytes]
        reduced = {source for x in form.passes.values() for source in x.operand.blocks}
        streamable = [
            x for x in large if self.streams and x not in reduced and not self._is_needed_first(x, blocks)
        ]
        for streamed, staged, copies in _placements(blocks, large, streamable):
            chosen = self._marked(form.operands, streamed, staged, copies)
            try:
                plan = self.plan(*chosen)
            except BudgetError as error:
                self._refusals.append(error)
                continue
            reads = self.reads(plan)
            marked = self._marked(form.operands, streamed, staged, _STREAMED_COPIES) if streamed else None
            if marked is None or _is_read_once(marked, reads):
                return Choice(form, chosen, plan, reads, streamed)
        return None

    def _marked(
        self, operands: Sequence[Operand], streamed: list[Blocks], staged: list[Blocks], copies: int
    ) -> list[Operand]:
        changes: dict[Source, Source] = {x: replace(x, copies=copies) for x in streamed}
        return substituted(operands, (changes | {x: self.stage(x, operands) for x in staged}).get)

    def _is_needed_first(self, source: Blocks, blocks: Sequence[Blocks]) -> bool:
        """Whether a block of another operand, such as a mean, waits for more of `source` than fits."""
        for other in (x for x in blocks if x != source and x.lazy and x.graph is not None):
            if source.token in other.graph.cull_layers([other.token]).layers:
                needed = other.graph.cull({(other.token, *[0] * len(other.grid))}).get_all_external_keys()
                count = sum(isinstance(key, tuple) and key[0] == source.token for key in needed)
                if count * source.block_bytes > max(self.machine.holdable_bytes, source.block_bytes) * 2:
                    return True
        return False


def _placements(
    blocks: list[Blocks], large: list[Blocks], streamable: list[Blocks]
) -> Iterator[tuple[list[Blocks], list[Blocks], int]]:
    """What to stream, what to stage, and for how many copies of the streamed blocks to leave room."""
    # The tasks of a daskblas result use a whole budget, so its waiting tiles must not take another.
    least = [1] * (not any(map(recipe_behind, streamable)))
    for copies in [_STREAMED_COPIES, *least] if streamable else ():
        yield streamable, [source for source in large if source not in streamable], copies
    yield [], large, 1
    if len(large) < len(blocks):
        yield [], blocks, 1


def _is_read_once(operands: Sequence[Operand], reads: Sequence[Reads]) -> bool:
    """Whether each streamed block goes to one task, or to neighbouring ones."""
    received, once = 0.0, dict[str, int]()
    for operand, (cuts, times, tasks, _) in zip(operands, reads, strict=True):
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
    """The bytes of writing the operands to scratch, and reading them as often as the plan does."""
    return sum(x.size * x.dtype.itemsize * (1 + r.times) for x, r in zip(operands, reads, strict=True))


def _cuts_no_span(operand: Operand, cuts: g.Grid) -> bool:
    """Whether the first and the last box of `cuts` take every `Spanned` source whole along its axes."""
    corners = (g.part(cuts, tuple(max(0, len(edges) - 2) * last for edges in cuts)) for last in (0, 1))
    return all(_spans(operand, box) for box in corners)


def _spans(operand: Operand, box: g.Box) -> bool:
    for leaf in operand.leaves:
        source, part = leaf.source, leaf.source_box(box)
        if isinstance(source, Spanned) and any(len(part[i]) != source.shape[i] for i in source.axes):
            return False
        has_spans = any(isinstance(x, Spanned) for inner in source.operands for x in inner.sources)
        if has_spans and not all(_spans(*pair) for pair in source.below(part)):
            return False
    return True
