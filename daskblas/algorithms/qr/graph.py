"""Right-looking QR on tiles. Each panel is a TSQR: a task folds a group of tiles into the first of them."""

from __future__ import annotations

import itertools
from dataclasses import dataclass
from typing import ClassVar

from daskblas.algorithms.qr import tasks
from daskblas.algorithms.qr.tasks import ReflectorGroup
from daskblas.engine.tiles.dag import TileDag
from daskblas.engine.tiles.decomposition import Method
from daskblas.engine.tiles.matrix import ZERO, TileMatrix, TileRef
from daskblas.kernels import reflectors


@dataclass(frozen=True)
class TiledQr(Method):
    """Its results are "q" and "r"."""

    label: ClassVar[str] = "Qr"

    def build(self, dag: TileDag, wanted: str, *inputs: TileMatrix) -> TileMatrix:
        qr = QrFactors(dag, "qr", *inputs)
        return qr.r if wanted == "r" else qr.q("q")


class _Columns:
    """A matrix whose tiles steps rewrite. Each new version of a tile gets a new name."""

    def __init__(self, label: str, a: TileMatrix) -> None:
        self.label, self.grid, self.tiles = label, a.grid, [a.column(j) for j in a.cols]
        self._versions = [0] * len(a.cols)

    def rewrite(self, rows: list[int], j: int) -> tuple[list[tuple[TileRef, bool]], list[TileRef]]:
        """The tiles as they are, each with whether it may be deleted once read; and as they will be."""
        column, label = self.tiles[j], f"{self.label} {j}"
        old = [(column[i], column[i].name[0] == label) for i in rows]
        self._versions[j] += 1
        for i in rows:
            column[i] = TileRef((label, self._versions[j], i), column[i].shape)
        return old, [column[i] for i in rows]

    def matrix(self, upper: bool = False) -> TileMatrix:
        tiles = {(i, j): x for j, column in enumerate(self.tiles) for i, x in enumerate(column)}
        names = {(i, j): x.name for (i, j), x in tiles.items() if i <= j or not upper}
        return TileMatrix(self.label, self.grid, names, upper=upper)


class QrFactors:
    """Adds the steps for a = Q·`r`, with a diagonal that is not negative. Q is kept as reflectors."""

    def __init__(self, dag: TileDag, label: str, a: TileMatrix) -> None:
        self._dag, self._edges, self._groups = dag, a.grid[0], list[ReflectorGroup]()
        columns = _Columns(label, a)
        for k in range(min(len(a.rows), len(a.cols))):
            heads = list(a.rows[k:])
            while heads:  # one level of the tree
                parts = dag.plan.groups(len(heads))
                for part in parts:
                    # A[rows, k] = H·[R; 0]
                    group = self._factor(columns, heads[part.start : part.stop], k, len(parts) == 1)
                    for j in a.cols[k + 1 :]:
                        # A[rows, j] ← Hᴴ·A[rows, j]. The next panel's updates go before the rest.
                        self._apply(f"{label}-update", group, columns, j, True, j / len(a.cols))
                heads = [heads[part.start] for part in parts] if len(parts) > 1 else []
        self.r = columns.matrix(upper=True).with_rows(min(a.grid, key=lambda edges: edges[-1]))

    def _factor(self, columns: _Columns, rows: list[int], k: int, last: bool) -> ReflectorGroup:
        (old, new), label, number = columns.rewrite(rows, k), columns.label, len(self._groups)
        count, width, heights = min(new[0].shape), new[0].shape[1], [x.shape[0] for x in new]
        r = columns.tiles[k][rows[0]] = new[0]._replace(shape=(count, width))
        shapes = [reflectors.packed_shape(height, count) for height in heights]
        packed = [TileRef((f"{label} reflectors", number, i), shape) for i, shape in enumerate(shapes)]
        signs = TileRef((f"{label} signs", k), (count, 1)) if last else None
        self._groups.append(group := ReflectorGroup(rows, packed, signs))
        terms = sum(reflectors.terms(height, count, width, i == 0) for i, height in enumerate(heights)) / 2
        reads, writes = [x for x, _ in old], [r, *packed, *([signs] if signs else [])]
        self._dag.add(f"{label}-panel", tasks.factor, group, old, r, reads=reads, writes=writes, terms=terms)
        return group

    def _apply(
        self, label: str, group: ReflectorGroup, c: _Columns, j: int, adjoint: bool, turn: float
    ) -> None:
        old, new = c.rewrite(group.rows, j)
        count, width = group.packed[0].shape[0], new[0].shape[1]
        heights = [x.shape[1] - reflectors.block_width(count) for x in group.packed]
        terms = sum(reflectors.terms(height, count, width, i == 0) for i, height in enumerate(heights))
        reads = [*group.packed, *(x for x, _ in old), *([group.signs] if group.signs else [])]
        step = label, tasks.apply, group, old, new, adjoint
        self._dag.add(*step, reads=reads, writes=new, terms=terms, turn=turn)

    def adjoint_times(self, label: str, b: TileMatrix) -> TileMatrix:
        """Qᴴ·b, for the square Q."""
        columns = _Columns(label, b)
        for group, j in itertools.product(self._groups, b.cols):
            self._apply(label, group, columns, j, True, 1)
        return columns.matrix()

    def times(self, label: str, c: TileMatrix) -> TileMatrix:
        """Q·c, for the thin Q."""
        columns = _Columns(label, c.with_rows(self._edges))
        for j, group in itertools.product(c.cols, reversed(self._groups)):
            if any(columns.tiles[j][i].name != ZERO for i in group.rows):
                self._apply(label, group, columns, j, False, 1 - j / len(c.cols))
        return columns.matrix()

    def q(self, label: str) -> TileMatrix:
        return self.times(label, TileMatrix.identity(self.r.grid[0]))
