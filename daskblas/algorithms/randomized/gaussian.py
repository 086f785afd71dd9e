"""A random matrix that follows from its seed alone, so that it has a fingerprint and any tiling."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from daskblas.cluster.tags import Tag, in_turn
from daskblas.core import grid as g
from daskblas.core.summary import Cost
from daskblas.engine.graph import Graph, token_of
from daskblas.engine.sinks import Sink, Tile
from daskblas.operands.source import Namer

_ROWS_PER_STREAM = 256  # part of the stored format


@dataclass(frozen=True)
class Gaussian:
    seed: int
    shape: g.Shape
    dtype: np.dtype[Any]
    operands = ()

    def describe(self, name_of: Namer) -> list[Any]:
        return ["gaussian", self.seed, self.shape, self.dtype.str]

    def build(self, graph: Graph, sink: Sink) -> None:
        name = f"gaussian-{token_of(self.describe(str), sink.target.grid)}"
        boxes = list(g.boxes(sink.target.grid))
        for number, box in enumerate(boxes):
            memory = (g.size_of(box) + _ROWS_PER_STREAM * self.shape[1]) * self.dtype.itemsize
            tag = Tag(in_turn(number, len(boxes)), memory, Cost())
            sink.add(graph, Tile((name, number), box), tag, _draw, self, box)


def _draw(matrix: Gaussian, box: g.Box) -> NDArray[Any]:
    (rows, columns), tile = box, np.empty(g.shape_of(box), matrix.dtype)
    for stream in range(rows.start // _ROWS_PER_STREAM, g.ceil_div(rows.stop, _ROWS_PER_STREAM)):
        drawn = range(stream * _ROWS_PER_STREAM, (stream + 1) * _ROWS_PER_STREAM)
        wanted = range(max(rows.start, drawn.start), min(rows.stop, drawn.stop))
        generator = np.random.default_rng([stream, matrix.seed])
        values = generator.standard_normal((len(drawn), matrix.shape[1]), matrix.dtype)
        tile[g.within((wanted,), (rows,))] = values[
            *g.within((wanted,), (drawn,)), columns.start : columns.stop
        ]
    return tile
