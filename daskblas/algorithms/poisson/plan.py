"""The plan of a Poisson solve: Chebyshev's recurrence for the grid's eigenvalues, and when to stop."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass

from daskblas.kernels.stencil import Rule
from daskblas.kernels.window import Domain

NARROWING = 4
"""A gap that proves too wide is divided by this."""
_MOST_NARROWINGS = 12
_FEWEST_IN_A_ROUND, _MOST_IN_A_ROUND = 32, 500
_LOWEST = -1.02
"""No eigenvalue lies below −1. Rounding errors grow most at the interval's ends, so it begins lower."""


@dataclass(frozen=True)
class Chebyshev:
    """The recurrence for a symmetric Jacobi step whose eigenvalues are at most 1 − `gap`.

    x' = before + boost · (x + omega · (Jacobi(x) − x) − before)
    """

    gap: float

    @property
    def omega(self) -> float:
        """The damping that centres the eigenvalues on 0."""
        return 2 / (1 + self.gap - _LOWEST)

    @property
    def rate(self) -> float:
        """After k steps the residual has fallen by cosh(k · rate) at least."""
        return 2 * math.atanh(math.sqrt(self.gap / (1 - _LOWEST)))

    def boost(self, k: int) -> float:
        """For step k, counted from 0: 2s T_k(s) / T_(k+1)(s) at s = cosh(rate), without overflow."""
        q = math.exp(-2 * self.rate)
        return 1.0 if k == 0 else (1 + q) * (1 + q**k) / (1 + q ** (k + 1))

    def steps_for(self, reduction: float) -> int:
        """How many steps make the residual `reduction` times what it was."""
        return max(1, math.ceil((math.log(2) - math.log(reduction)) / self.rate))

    def is_too_wide(self, steps: int, reduction: float) -> bool:
        """Whether so slow a fall shows an eigenvalue above 1 − `gap`: under half of the promised digits."""
        promised = steps * self.rate - math.log(2)
        return promised > 3 and reduction > math.exp(-promised / 2)


def gap_of(domain: Domain, shares: Sequence[float], pinned: bool) -> tuple[float, bool]:
    """How far below 1 the slowest mode lies, and whether that is certain. `shares` are the axes' weights.

    Cells that are `pinned` only widen the gap of a grid with a fixed boundary. Without one they decide it.

    >>> round(gap_of(Domain((5, 5), ("fixed", "fixed"), (1, 1)), (0.5, 0.5), False)[0], 6)  # 1 − cos(π/4)
    0.292893
    """

    def drop(share: float, angle: float) -> float:
        return 2 * share * math.sin(angle / 2) ** 2

    axes = list(zip(domain.shape, domain.boundary, shares, strict=True))
    if "fixed" in domain.boundary:
        return sum(drop(share, math.pi / max(n - 1, 2)) for n, kind, share in axes if kind == "fixed"), True
    # A constant never changes and leaves no residual, so the next mode counts.
    drops = [drop(share, (1 + (kind == "periodic")) * math.pi / n) for n, kind, share in axes if n > 1]
    gap = min([1.0, *drops])
    return (gap / 4, False) if pinned else (gap, True)


@dataclass(frozen=True)
class PoissonPlan:
    rtol: float
    maxiter: int
    round_steps: int
    """The steps between two tests of convergence."""
    expected_steps: int
    gap: float
    narrowest_gap: float
    """The least that `gap` may be corrected to."""

    def is_met(self, residuals: Sequence[float]) -> bool:
        return bool(residuals) and residuals[-1] <= self.rtol * residuals[0]

    def next_steps(self, residuals: Sequence[float]) -> int:
        """The sweeps of the next round, or 0 to stop. The first sweep finds the residual of the guess."""
        left = max(0, self.maxiter + 1 - len(residuals))
        return 0 if self.is_met(residuals) else min(self.round_steps + (not residuals), left)


def plan_poisson(
    rule: Rule, pinned: bool, rtol: float, maxiter: int | None, every: int | None
) -> PoissonPlan:
    """`rule` is a plain Jacobi step. `maxiter` and the steps of a round, `every`, may be left to the plan."""
    gap, is_certain = gap_of(rule.domain, [2 * weight for weight in rule.weights[::2]], pinned)
    expected = Chebyshev(gap).steps_for(min(rtol, 1))
    maxiter = (2 if is_certain else 50) * expected + 100 if maxiter is None else maxiter
    every = every or min(max(expected // 8, _FEWEST_IN_A_ROUND), _MOST_IN_A_ROUND)
    return PoissonPlan(
        rtol, maxiter, every, expected, gap, gap if is_certain else gap / NARROWING**_MOST_NARROWINGS
    )
