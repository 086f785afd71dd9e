"""The plan of a two-stage reduction. It follows from sizes and typical speeds, so a rerun finds it again."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace
from typing import NamedTuple

from daskblas.core import grid as g
from daskblas.core.layout import Layout
from daskblas.core.limits import with_graph
from daskblas.core.machine import LONGEST_TASK_SECONDS, Machine
from daskblas.engine.tiles.blocked_plan import (
    LEAST_SIDE,
    BlockedPlan,
    check_qr_tasks,
    plan_blocked,
    too_large,
)
from daskblas.engine.tiles.plan import StepTimes

CHASE_SLOWNESS = 3.5
"""How many times as long a multiply-add takes in bulge chasing as in a product."""
_WIDEST_VECTORS = 2048  # wider blocks gain nothing
_NARROWEST_SHARED = 256
_FEWEST_TILES = 12  # along a side, for even shares; but a QR gains more from wide ones
_LARGEST_LEAF = 1024
_FEW_SWEEPS, _MOST_SWEEPS = 32, 128  # more make quicker products, but with more zeros in them
_BYTES_PER_ROW = 400  # of a merge's vectors and lists
_HOP_SECONDS = 0.02  # from the end of one step to the start of the next, on another worker
_THIN = 12  # a product with b columns takes the time of b + 12


@dataclass(frozen=True)
class TwoStagePlan(BlockedPlan):
    band: int
    """The width of a panel, and of the band. It divides `side`."""
    classes: int
    """Tile i is in class i mod `classes`. A task of stage one has the tiles that two classes share."""
    sweeps: int
    """So many sweeps of the chase are applied to vectors together."""
    lapack_size: int
    """Divide and conquer leaves a problem of this size to LAPACK."""
    height: int
    """The rows of a merge's formula that are made at once."""
    width: int
    """The most columns of tiles that one task back-transforms."""
    step_terms: int
    """The most multiply-adds in a step that could be cut shorter."""
    hermitian: bool
    passes: int = 0
    """Of block Lanczos, which is tried first."""

    @property
    def loads_upper(self) -> bool:
        return not self.hermitian or bool(self.passes)

    def describe(self, routine: str) -> str:
        return f"{super().describe(routine)}, {'Lanczos or ' * bool(self.passes)}by a band of {self.band}"


def starts_with_qr(m: int, n: int) -> bool:
    """Whether a tall matrix takes fewer flops if only its R is reduced."""
    return 3 * m > 5 * n


class _Problem(NamedTuple):
    """The matrix that is reduced, which is not wide."""

    m: int
    n: int
    hermitian: bool
    times: StepTimes

    @property
    def double_bytes(self) -> int:
        return 8 if self.times.flops_per_term == 2 else 16

    def reduction_bytes(self, side: int, b: int) -> int:
        """The most that a panel, a pass or the chase holds."""
        tiles = 4 * side**2 * self.times.item_bytes
        return (7 * self.m + 6 * b) * b * self.double_bytes + tiles + _BYTES_PER_ROW * self.n

    def vectors_bytes(self, columns: int, b: int, height: int, half: int) -> int:
        """The block, beside a copy of half of it and rows of a formula, or beside a panel."""
        item, n = self.times.item_bytes, self.n
        merging = (n // 2 + 2 * max(height, half)) * columns * item + 24 * height * n + 8 * half**2
        reflecting = (3 * self.m + 2 * columns + 8 * b) * b * item
        return self.m * columns * item + max(merging, reflecting) + _BYTES_PER_ROW * n

    def seconds(self, side: int, b: int, classes: int) -> float:
        """Of the parts that depend on the band, with a penalty for a large graph."""
        (m, n, hermitian, times), machine = self, self.times.machine
        per_term, sides = times.flops_per_term / machine.flops_per_second, 2 - hermitian
        panels, shares, rows = sides * n / b, max(1, classes**2 // 2), m - n / 2
        entries = n * n / 6 if hermitian else n * (m / 2 - n / 6)
        tile = 4 * times.moving(side**2) + side**2 * 4 / sides * (b + _THIN) * per_term
        share = (
            entries / side**2 * tile / shares + 8 * times.moving(rows * b / classes) + machine.task_seconds
        )
        serial = (
            10 * rows * b * b * per_term + 8 * times.moving(rows * b) + (2 + (classes > 2)) * _HOP_SECONDS
        )
        # The first passes take three times the average.
        waves = g.ceil_div(shares, machine.slots) * max(1, 3 * share / LONGEST_TASK_SECONDS)
        chase = (3 if hermitian else 4) * n * n * b * CHASE_SLOWNESS * per_term
        vectors = sides * n**3 * _THIN / b * per_term / machine.slots
        return with_graph(
            panels * (waves * share + serial) + chase + vectors, 2 * panels * (shares + classes)
        )


def plan_two_stage(
    inputs: list[Layout], times: StepTimes, hermitian: bool, always_qr: bool = False
) -> TwoStagePlan:
    """With `always_qr`, what is reduced is the R of the first input, whatever its shape."""
    (n, m), memory, slots = sorted(inputs[0].shape), times.machine.memory, times.machine.slots
    has_qr = always_qr or starts_with_qr(m, n)
    problem = _Problem(n if has_qr else m, n, hermitian, replace(times, machine=Machine(memory, slots)))

    def bands(side: int) -> list[int]:
        """Those that fit, with one column of tiles in a block of vectors."""
        divisors = (b for b in range(1, side + 1) if not side % b and (b < n or b == 1))
        return [b for b in divisors if needed(side, b) <= memory]

    def needed(side: int, b: int) -> int:
        return max(problem.reduction_bytes(side, b), problem.vectors_bytes(min(side, n), b, b, half(side)))

    def half(side: int) -> int:
        return max(2, min(side, _LARGEST_LEAF, n))

    def narrowed(side: int) -> int:
        """A round side, with which each worker gets vectors, and which leaves room for a fair band."""
        side = _round(
            min(
                side,
                n,
                _WIDEST_VECTORS,
                max(_NARROWEST_SHARED, n // max(slots, 1 if has_qr else _FEWEST_TILES)),
            )
        )
        while side > LEAST_SIDE and needed(side, max(1, side // 8)) > memory:
            side = _round(side - 1)
        if not bands(side):
            raise too_large(inputs[0].shape, needed(side, 1), times.machine)
        return side

    tiles = plan_blocked(inputs, times.item_bytes, times.machine, hermitian, narrowed=narrowed)
    if has_qr:
        check_qr_tasks(tiles, inputs[0].shape)
    side, count = tiles.side, g.ceil_div(n, tiles.side)
    classes = [1, *range(2, min(count, 4 * math.isqrt(slots) + 12) + 1, 2)]
    _, b, q = min((problem.seconds(side, b, q), b, q) for b in bands(side) for q in classes)
    height = max(
        x for x in (b, 2 * b, 4 * b) if problem.vectors_bytes(side, b, x, half(side)) <= memory or x == b
    )
    fitting = (
        k
        for k in range(1, max(1, min(_WIDEST_VECTORS // side, g.ceil_div(count, slots))) + 1)
        if problem.vectors_bytes(min(k * side, n), b, height, half(side)) <= memory
    )
    width = max(fitting, default=1)
    most = max(needed(side, b), problem.vectors_bytes(min(width * side, n), b, height, half(side)))
    return TwoStagePlan(
        **vars(replace(tiles, task_memory=max(most, tiles.task_memory))),
        band=b,
        classes=q,
        sweeps=min(_MOST_SWEEPS, max(1, b // 4, min(b // 2, _FEW_SWEEPS))),
        lapack_size=half(side),
        height=height,
        width=width,
        step_terms=int(LONGEST_TASK_SECONDS / 2 * Machine.flops_per_second / times.flops_per_term),
        hermitian=hermitian,
    )


def _round(side: int) -> int:
    """Down to three binary digits, so that it has many divisors.

    >>> [_round(x) for x in (7, 27, 768, 2000)]
    [7, 24, 768, 1792]
    """
    return side >> (shift := max(0, side.bit_length() - 3)) << shift
