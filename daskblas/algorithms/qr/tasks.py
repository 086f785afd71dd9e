"""The steps of the tiled QR: folding a group of tiles into one, and applying the reflectors that did so."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from daskblas.core.meter import holding
from daskblas.engine.tiles.matrix import TileRef
from daskblas.engine.tiles.store import StepContext
from daskblas.kernels import reflectors
from daskblas.kernels.dispatch import current_backend
from daskblas.kernels.householder import phases


class ReflectorGroup(NamedTuple):
    """Rows of tiles, and their reflectors. A panel's last group has the signs of R's diagonal."""

    rows: list[int]
    packed: list[TileRef]
    signs: TileRef | None


def factor(ctx: StepContext, group: ReflectorGroup, old: list[tuple[TileRef, bool]], out: TileRef) -> None:
    """`old` has the tiles, each with whether this step is the last to read it."""
    _, packed, signs = group
    with holding(4 * old[0][0].size * ctx.dtype.itemsize):
        r, head = reflectors.factor_head(ctx.read(*old[0]))
        ctx.write(packed[0], head)
        del head
        for source, place in zip(old[1:], packed[1:], strict=True):
            ctx.write(place, reflectors.factor_below(r, ctx.read(*source)))
        if signs is not None:
            factors = phases(r.diagonal())[:, None]
            ctx.write(signs, factors)
            r = np.triu(r * factors.conj())
            np.fill_diagonal(r, np.abs(r.diagonal()))
        ctx.write(out, r)


def apply(
    ctx: StepContext,
    group: ReflectorGroup,
    old: list[tuple[TileRef, bool]],
    new: list[TileRef],
    adjoint: bool,
) -> None:
    backend, top = current_backend(), np.ascontiguousarray(ctx.read(*old[0]))
    signs = ctx.read(group.signs) if group.signs else np.ones((0, 1))
    if not adjoint:
        top[: len(signs)] *= signs
    nbytes = 2 * top.nbytes + group.packed[0].size * top.itemsize
    with holding(nbytes), backend.resident(top) as head:
        for i in range(len(old))[:: 1 if adjoint else -1]:
            if i == 0:
                reflectors.reflect(backend, ctx.read(group.packed[0]), head, None, adjoint)
                continue
            tile = np.ascontiguousarray(ctx.read(*old[i]))
            with backend.resident(tile) as below:
                reflectors.reflect(backend, ctx.read(group.packed[i]), head, below, adjoint)
            ctx.write(new[i], tile)
    if adjoint:
        top[: len(signs)] *= signs.conj()
    ctx.write(new[0], top)
