"""The pass that computes small reductions, such as means. All those of one stored array share it."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import reduce
from typing import TYPE_CHECKING, Any, NamedTuple

from numpy.typing import NDArray

from daskblas.cluster.tags import EAGER, Tag, in_turn
from daskblas.core import grid as g
from daskblas.core.layout import Layout
from daskblas.core.meter import holding, phase
from daskblas.core.summary import Cost
from daskblas.engine.tiers.forms import in_pieces, pieces_for
from daskblas.kernels.reductions import Reduction, State
from daskblas.operands.expression import Operand
from daskblas.operands.layouts import layout_of
from daskblas.operands.reading import CHUNKS, is_kept, read_whole, values_of
from daskblas.operands.source import Inputs, Source, digest
from daskblas.operands.sources.blocks import Blocks
from daskblas.operands.sources.reduced import Reduced, working_bytes

if TYPE_CHECKING:
    from daskblas.engine.graph import Graph

_TASK_BYTES = 2**26
_MOST_TASKS = 512  # beyond this, tasks read more instead
_FAN_IN = 16

Chunk = tuple[Source, g.Shape]
States = dict[Any, State]
"""By the key of the block that they go into."""


class _Share(NamedTuple):
    """The reductions of one operand that is cut in one way, with the names of their results."""

    operand: Operand
    pieces: g.Grid
    reductions: tuple[tuple[str, Reduction], ...]
    layout: Layout


class _Piece(NamedTuple):
    share: int
    place: g.Shape
    chunks: frozenset[Chunk] = frozenset()


def levels(passes: Mapping[Blocks, Reduced]) -> dict[Blocks, int]:
    """For each, the number of passes that lead up to it. A reduction comes after those that it uses."""
    found: dict[Blocks, int] = {}
    for blocks, source in passes.items():
        found[blocks] = 1 + max((found.get(x, 0) for x in source.operand.blocks), default=0)
    return found


def add_passes(graph: Graph, passes: Mapping[Blocks, Reduced]) -> None:
    """Add the tasks that give these blocks."""
    groups: dict[Any, dict[Any, dict[str, Reduction]]] = defaultdict(lambda: defaultdict(dict))
    for blocks, level in levels(passes).items():
        source = passes[blocks]
        stored = max(filter(is_kept, source.operand.sources), key=lambda x: x.weight, default=None)
        pieces = in_pieces(source, cuts := pieces_for(source, graph.machine))
        groups[level, stored][source.operand, cuts][pieces.token] = source.reduction
        if pieces != blocks:
            key, tag = (blocks.token, *[0] * len(source.shape)), Tag(EAGER, 2 * source.nbytes, device="cpu")
            inputs = graph.by_keys(pieces.keys(g.whole(source.shape)))
            graph.add(key, tag, read_whole, Operand.of(pieces), inputs)
    for group in groups.values():
        shares = [
            _Share(x, pieces, tuple(own.items()), layout_of(x, "", x.dtype))
            for (x, pieces), own in group.items()
        ]
        if not _add_pass(graph, shares):
            for share in shares:
                for one in share.reductions:
                    _add_pass(graph, [share._replace(reductions=(one,))])


def _add_pass(graph: Graph, shares: list[_Share]) -> bool:
    """False if several reductions do not fit a task together."""
    reductions = dict(pair for share in shares for pair in share.reductions)
    working = max(working_bytes(x.operand, [r for _, r in x.reductions], x.pieces) for x in shares)
    room = graph.machine.memory - working
    batches = list(_batches(shares, _runs(shares, room // 2), room // 4))
    if len(reductions) > 1 and max(batch.nbytes for batch in batches) > room:
        return False
    name = digest([list(reductions), len(batches)])[:32]
    jobs, parts = [share[:3] for share in shares], defaultdict(list)
    for number, batch in enumerate(batches):
        pieces = [piece for run in batch.runs for piece in run if shares[piece.share].operand.has_keys]
        inputs = graph.inputs(
            (shares[x.share].operand, g.part(shares[x.share].pieces, x.place)) for x in pieces
        )
        memory = min(graph.machine.memory, working + batch.nbytes)
        tag = Tag(in_turn(number, len(batches)), memory, batch.cost, device="cpu", recycles=True)
        runs = [[piece[:2] for piece in run] for run in batch.runs]
        ref = graph.add((f"reduce-{name}", number), tag, _reduce, jobs, runs, inputs)
        for key in batch.states:
            parts[key].append(ref)
    largest = max(sum(batch.states.values()) for batch in batches)
    fan_in = max(2, min(_FAN_IN, graph.machine.memory // largest - 3))
    for key, refs in parts.items():
        tag = Tag(EAGER, min(graph.machine.memory, (min(len(refs), fan_in) + 3) * largest), device="cpu")
        while len(refs) > fan_in:
            label = (f"reduce-{key[0]}-{name}", *key[1:], len(refs))
            groups = [refs[i : i + fan_in] for i in range(0, len(refs), fan_in)]
            refs = [
                graph.add((*label, i), tag, _merged, reductions[key[0]], key, *x)
                for i, x in enumerate(groups)
            ]
        graph.add(key, tag, _finished, reductions[key[0]], key, *refs)
    return True


def _block_of(name: str, reduction: Reduction, index: g.Shape) -> tuple[Any, ...]:
    """The key of the block that a piece goes into."""
    return name, *(0 if axis in reduction.axes else i for axis, i in enumerate(index))


def _first_block(shares: list[_Share], run: list[_Piece]) -> tuple[Any, ...]:
    name, reduction = shares[run[0].share].reductions[0]
    return _block_of(name, reduction, run[0].place)


def _runs(shares: list[_Share], room: int) -> list[list[_Piece]]:
    """The pieces, in runs that share stored chunks. Runs for the same blocks follow each other."""
    indices = [(i, index) for i, x in enumerate(shares) for index in g.indices(x.pieces)]
    runs: list[list[_Piece]] = []
    if len(shares) == 1:
        runs = [[_Piece(*pair)] for pair in indices]
    else:
        pieces = [_Piece(i, index, frozenset(_chunks(shares[i], index))) for i, index in indices]
        kept: frozenset[Chunk] = frozenset()
        for piece in sorted(pieces, key=lambda x: min(((s.token, i) for s, i in x.chunks), default=())):
            if kept.isdisjoint(piece.chunks) or _bytes_of(kept | piece.chunks) > room:
                runs.append([])
                kept = frozenset()
            runs[-1].append(piece)
            kept |= piece.chunks
    return sorted(runs, key=lambda run: _first_block(shares, run))


def _chunks(share: _Share, index: g.Shape) -> Iterator[Chunk]:
    for source, box in share.operand.under(g.part(share.pieces, index)):
        if is_kept(source):
            yield from ((source, chunk) for chunk, _, _ in g.overlaps(source.grid, box))


def _bytes_of(chunks: Iterable[Chunk]) -> int:
    return sum((x.fetched_size or g.size_of(g.part(x.grid, index))) * x.dtype.itemsize for x, index in chunks)


@dataclass
class _Batch:
    """The work of one task."""

    runs: list[list[_Piece]] = field(default_factory=list)
    states: dict[Any, int] = field(default_factory=dict)
    """The bytes of each, by its block."""
    cost: Cost = field(default_factory=Cost)
    nbytes: int = 0
    """Its memory, beside that for the piece in hand."""


def _batches(shares: list[_Share], runs: list[list[_Piece]], room: int) -> Iterator[_Batch]:
    """A batch ends where a block does, if it can. Their size decides the rounding, so no budget has a say."""
    costs = [share.layout.cost(share.pieces) for share in shares]
    held = [share.layout.held_bytes(share.pieces) for share in shares]
    most_held = sum(x.layout.held_bytes(g.outline(g.whole(x.operand.shape))) for x in shares)
    least = max(_TASK_BYTES, max(x.operand.size * x.operand.dtype.itemsize for x in shares) // _MOST_TASKS)
    batch, done, parts = _Batch(), 0, [0.0] * len(shares)
    states = blocks = 0.0
    chunks: list[set[Chunk]] = []

    def finished() -> _Batch:
        batch.cost = Cost(
            *(
                round(sum(x * part for x, part in zip(column, parts, strict=True)))
                for column in zip(*costs, strict=True)
            )
        )
        if len(shares) > 1:
            batch.cost = batch.cost._replace(
                bytes_read=sum(map(_bytes_of, chunks)), requests=sum(map(len, chunks))
            )
        batch.nbytes = round(states + min(blocks, most_held) + max(map(_bytes_of, chunks)))
        return batch

    for run in runs:
        is_new = _first_block(shares, run) not in batch.states
        if batch.runs and (done >= least * (1 if is_new else 4) or states + min(blocks, most_held) > room):
            yield finished()
            batch, done, parts, states, blocks, chunks = _Batch(), 0, [0.0] * len(shares), 0.0, 0.0, []
        batch.runs.append(run)
        chunks.append({chunk for piece in run for chunk in piece.chunks})
        for number, index, _ in run:
            share = shares[number]
            shape = g.shape_of(g.part(share.pieces, index))
            done += math.prod(shape) * share.operand.dtype.itemsize
            parts[number] += math.prod(shape) / share.operand.size
            blocks += held[number]
            for name, reduction in share.reductions:
                if (key := _block_of(name, reduction, index)) not in batch.states:
                    batch.states[key] = math.prod(g.reduced(shape, reduction.axes)) * reduction.state_bytes
                    states += batch.states[key]
    yield finished()


def _reduce(jobs: Sequence[Any], runs: Sequence[Sequence[tuple[int, g.Shape]]], inputs: Inputs) -> States:
    states: States = {}
    for run in runs:
        given = {**inputs, CHUNKS: {}} if len(jobs) > 1 else inputs
        for number, index in run:
            operand, cuts, reductions = jobs[number]
            with phase("read"):
                values = values_of(operand, g.part(cuts, index), given)
            with holding(values.nbytes), phase("kernel"):
                for name, reduction in reductions:
                    key, state = _block_of(name, reduction, index), reduction.partial(values)
                    states[key] = reduction.merged(states[key], state) if key in states else state
            del values
    return states


def _merged(reduction: Reduction, key: Any, *parts: States) -> States:
    return {key: reduce(reduction.merged, (part[key] for part in parts))}


def _finished(reduction: Reduction, key: Any, *parts: States) -> NDArray[Any]:
    return reduction.finished(_merged(reduction, key, *parts)[key])
