"""The pass that computes small reductions, such as means. All those of one stored array share it.

A *scan* is one operand, cut into pieces, with its reductions. A *run* is some pieces that read the same
stored chunks. A *batch* of runs is one task, which gives partial results; a tree of tasks merges those.
"""

from __future__ import annotations

import math
from collections import defaultdict, deque
from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import reduce
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from daskblas.cluster.tags import EAGER, Tag, in_turn
from daskblas.core import grid as g
from daskblas.core.layout import Layout
from daskblas.core.meter import holding, phase
from daskblas.core.summary import Cost
from daskblas.engine.tiers.rewriting import in_pieces, pieces_for
from daskblas.kernels.reductions import Reduction, State
from daskblas.operands.expression import Operand
from daskblas.operands.layouts import layout_of
from daskblas.operands.reading import CHUNK_CACHE, is_cached, read_whole, values_of
from daskblas.operands.source import Inputs, Source, digest
from daskblas.operands.sources.blocks import Blocks
from daskblas.operands.sources.reduced import Reduced, working_bytes
from daskblas.operands.sparse.reductions import form_to_reduce, reducing_bytes, state_of

if TYPE_CHECKING:
    from daskblas.engine.graph import Graph

_TASK_BYTES = 2**26
_MOST_TASKS = 512  # beyond this, tasks read more instead
_FAN_IN = 16

Chunk = tuple[Source, g.Shape]
States = dict[Any, State]
"""By the key of the block that they go into."""


class _Scan(NamedTuple):
    """The reductions of one operand that is cut in one way, with the names of their results."""

    operand: Operand
    pieces: g.Grid
    reductions: tuple[tuple[str, Reduction], ...]
    layout: Layout


class _ScanPiece(NamedTuple):
    """The piece with index `place` of the scan with this number, and the stored chunks that it reads."""

    scan: int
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
        stored: Any = max(filter(is_cached, source.operand.sources), key=lambda x: x.weight, default=None)
        pieces = in_pieces(source, cuts := pieces_for(source, graph.machine))
        if form_to_reduce(source.operand, [source.reduction]) is not None:
            stored = source.operand  # its bands are not cached, so it shares its pass with no other
        groups[level, stored][source.operand, cuts][pieces.token] = source.reduction
        if pieces != blocks:
            key, tag = (blocks.token, *[0] * len(source.shape)), Tag(EAGER, 2 * source.nbytes, device="cpu")
            inputs = graph.by_keys(pieces.keys(g.whole(source.shape)))
            graph.add(key, tag, read_whole, Operand.of(pieces), inputs)
    for group in groups.values():
        scans = [
            _Scan(x, cuts, tuple(own.items()), layout_of(x, "", x.dtype)) for (x, cuts), own in group.items()
        ]
        if not _add_pass(graph, scans):
            for scan in scans:
                for one in scan.reductions:
                    _add_pass(graph, [scan._replace(reductions=(one,))])


def _add_pass(graph: Graph, scans: list[_Scan]) -> bool:
    """False if several reductions do not fit a task together."""
    reductions = dict(pair for scan in scans for pair in scan.reductions)
    working = max(map(_working_bytes, scans))
    room = graph.machine.memory - working
    batches = list(_batches(scans, _runs(scans, room // 2), room // 4))
    if len(reductions) > 1 and max(batch.nbytes for batch in batches) > room:
        return False
    name = digest([list(reductions), len(batches)])[:32]
    jobs, parts = [scan[:3] for scan in scans], defaultdict(list)
    for number, batch in enumerate(batches):
        pieces = [(scans[i], place) for run in batch.runs for i, place, _ in run if scans[i].operand.has_keys]
        inputs = graph.inputs((x.operand, g.part(x.pieces, place)) for x, place in pieces)
        memory = min(graph.machine.memory, working + batch.nbytes)
        tag = Tag(in_turn(number, len(batches)), memory, batch.cost, device="cpu", recycles=True)
        runs = [[piece[:2] for piece in run] for run in batch.runs]
        ref = graph.add((f"reduce-{name}", number), tag, _reduce, jobs, runs, inputs)
        for key in batch.states:
            parts[key].append(ref)
    largest = max(sum(batch.states.values()) for batch in batches)
    fan_in = max(2, min(_FAN_IN, graph.machine.memory // largest - 3))
    for key, refs in parts.items():
        reduction = reductions[key[0]]
        tag = Tag(EAGER, min(graph.machine.memory, (min(len(refs), fan_in) + 3) * largest), device="cpu")
        while len(refs) > fan_in:
            label = (f"reduce-{key[0]}-{name}", *key[1:], len(refs))
            groups = [refs[i : i + fan_in] for i in range(0, len(refs), fan_in)]
            refs = [graph.add((*label, i), tag, _merged, reduction, key, *x) for i, x in enumerate(groups)]
        graph.add(key, tag, _finished, reduction, key, *refs)
    return True


def _working_bytes(scan: _Scan) -> int:
    reductions = [reduction for _, reduction in scan.reductions]
    if (form := form_to_reduce(scan.operand, reductions)) is not None:
        return reducing_bytes(form, scan.pieces)
    return working_bytes(scan.operand, reductions, scan.pieces)


def _cost_of(scan: _Scan) -> Cost:
    if (form := form_to_reduce(scan.operand, [reduction for _, reduction in scan.reductions])) is not None:
        return form.cost(scan.pieces[form.transposed])
    return scan.layout.cost(scan.pieces)


def _block_of(name: str, reduction: Reduction, index: g.Shape) -> tuple[Any, ...]:
    """The key of the block that a piece goes into."""
    return name, *(0 if axis in reduction.axes else i for axis, i in enumerate(index))


def _first_block(scans: list[_Scan], run: list[_ScanPiece]) -> tuple[Any, ...]:
    name, reduction = scans[run[0].scan].reductions[0]
    return _block_of(name, reduction, run[0].place)


def _runs(scans: list[_Scan], room: int) -> list[list[_ScanPiece]]:
    """The pieces, in runs that share stored chunks. Runs for the same blocks follow each other."""
    pieces = [_ScanPiece(i, index) for i, x in enumerate(scans) for index in g.indices(x.pieces)]
    if len(scans) > 1:  # only then is a chunk read twice, and worth caching
        pieces = [x._replace(chunks=frozenset(_chunks(scans[x.scan], x.place))) for x in pieces]
        pieces.sort(key=lambda x: min(((source.token, i) for source, i in x.chunks), default=()))
    runs: list[list[_ScanPiece]] = []
    cached: frozenset[Chunk] = frozenset()
    for piece in pieces:
        if cached.isdisjoint(piece.chunks) or _bytes_of(cached | piece.chunks) > room:
            runs.append([])
            cached = frozenset()
        runs[-1].append(piece)
        cached |= piece.chunks
    return sorted(runs, key=lambda run: _first_block(scans, run))


def _chunks(scan: _Scan, index: g.Shape) -> Iterator[Chunk]:
    for source, box in scan.operand.under(g.part(scan.pieces, index)):
        if is_cached(source):
            yield from ((source, chunk) for chunk, _, _ in g.overlaps(source.grid, box))


def _bytes_of(chunks: Iterable[Chunk]) -> int:
    return sum((x.fetched_size or g.size_of(g.part(x.grid, index))) * x.dtype.itemsize for x, index in chunks)


class _Batch(NamedTuple):
    """The work of one task."""

    runs: list[list[_ScanPiece]]
    states: dict[Any, int]
    """The bytes of each partial result, by its block."""
    cost: Cost
    nbytes: int
    """Its memory, beside that for the piece in hand."""


def _batches(scans: list[_Scan], runs: list[list[_ScanPiece]], room: int) -> Iterator[_Batch]:
    """A batch ends where a block of the result does, if it can.

    The batches decide how sums are rounded, so their size depends on the budget only where it has to.
    """
    costs = np.array(list(map(_cost_of, scans)), float)
    held = [x.layout.held_bytes(x.pieces) for x in scans]
    most_held = sum(x.layout.held_bytes(g.outline(g.whole(x.operand.shape))) for x in scans)
    least = max(_TASK_BYTES, max(x.operand.size * x.operand.dtype.itemsize for x in scans) // _MOST_TASKS)
    waiting = deque(runs)
    while waiting:
        taken, states, fractions = list[list[_ScanPiece]](), dict[Any, int](), [0.0] * len(scans)
        done = state_bytes = block_bytes = 0.0
        while waiting:
            enough = least * (4 if _first_block(scans, waiting[0]) in states else 1)
            if taken and (done >= enough or state_bytes + min(block_bytes, most_held) > room):
                break
            taken.append(waiting.popleft())
            for number, index, _ in taken[-1]:
                operand, pieces, reductions, _ = scans[number]
                shape = g.shape_of(g.part(pieces, index))
                done += math.prod(shape) * operand.dtype.itemsize
                fractions[number] += math.prod(shape) / operand.size
                block_bytes += held[number]
                for name, reduction in reductions:
                    if (key := _block_of(name, reduction, index)) not in states:
                        states[key] = math.prod(g.reduced(shape, reduction.axes)) * reduction.state_bytes
                        state_bytes += states[key]
        chunks = [{chunk for piece in run for chunk in piece.chunks} for run in taken]
        cost, cached = Cost(*map(round, (fractions @ costs).tolist())), list(map(_bytes_of, chunks))
        if len(scans) > 1:
            cost = cost._replace(bytes_read=sum(cached), requests=sum(map(len, chunks)))
        yield _Batch(taken, states, cost, round(state_bytes + min(block_bytes, most_held) + max(cached)))


def _reduce(jobs: Sequence[Any], runs: Sequence[Sequence[tuple[int, g.Shape]]], inputs: Inputs) -> States:
    states: States = {}
    readers: dict[int, Any] = {}
    for run in runs:
        given = {**inputs, CHUNK_CACHE: {}} if len(jobs) > 1 else inputs
        for number, index in run:
            operand, cuts, reductions = jobs[number]
            form, box = form_to_reduce(operand, [x for _, x in reductions]), g.part(cuts, index)
            with phase("read"):
                if form is not None and number not in readers:
                    readers[number] = form.reader(inputs)
                values: Any = (
                    readers[number](box[form.transposed]) if form else values_of(operand, box, given)
                )
            with holding(values.nbytes), phase("kernel"):
                for name, reduction in reductions:
                    key = _block_of(name, reduction, index)
                    state = (
                        state_of(reduction, values, form.transposed) if form else reduction.partial(values)
                    )
                    states[key] = reduction.merged(states[key], state) if key in states else state
            del values
    return states


def _merged(reduction: Reduction, key: Any, *parts: States) -> States:
    return {key: reduce(reduction.merged, (part[key] for part in parts))}


def _finished(reduction: Reduction, key: Any, *parts: States) -> NDArray[Any]:
    return reduction.finished(_merged(reduction, key, *parts)[key])
