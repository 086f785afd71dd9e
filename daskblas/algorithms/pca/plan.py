"""Which passes a PCA makes, and in which tasks."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from daskblas.algorithms.pca.bands import Bands
from daskblas.algorithms.pca.problem import DIRECT, Problem
from daskblas.core import grid as g
from daskblas.core.cost import seconds
from daskblas.core.layout import Target, cheapest
from daskblas.core.machine import LONGEST_TASK_SECONDS, Machine
from daskblas.core.summary import Cost
from daskblas.kernels.cpu import blas, sparse
from daskblas.operands.layouts import layout_of

USUAL_ITERATIONS = 8
_PATIENCE = 2  # block Krylov gives way to a direct method once it has taken this many times as long
_FOR_STABILITY = 1.25  # TSQR never needs a second attempt, which is worth this much of the time
_TERMS_PER_ELEMENT = 40  # for taking moments and centring
_VECTORS = 12  # with one number for each column of M, in a task
_MOST_JOINED = 8
_COPIES = {"moments": (0, 0), "covariance": (1, 1), "tsqr": (3, 10), "krylov": (7, 19)}
"""Of the matrix that a pass sums: in each of its tasks, and in the last one beside those that it joins."""
_CUBES = {"covariance": 3, "tsqr": 20}


class Pass(NamedTuple):
    method: str
    is_expected: bool
    """The others are made only if the tolerance is not met yet, and the plan does not count them."""


def terms(problem: Problem, bands: Bands, rows: range, method: str) -> int:
    """The time of a pass over `rows`, in multiply-adds of BLAS in double precision."""
    entries, shape = bands.entries(rows), (len(rows), problem.side)
    width = {"moments": 0, "product": problem.k, "krylov": problem.width}.get(method, 0)
    times = (1 + (method == "krylov")) * problem.dtype.itemsize / problem.double.itemsize
    if method == "tsqr":
        return math.prod(shape) * (_TERMS_PER_ELEMENT + 2 * problem.side)
    if not bands.is_sparse:
        return round(
            entries * (_TERMS_PER_ELEMENT + (times * width or (method in DIRECT) * problem.side / 2))
        )
    if method == "covariance":
        return 2 * sparse.csrgram_terms(entries, shape) // 3
    return round(times * sparse.csrmm_terms(entries, shape, width))


def cost_of(problem: Problem, bands: Bands, rows: range, method: str) -> Cost:
    """With the flops that the task meters."""
    entries, side = bands.entries(rows), problem.side
    widths = {"krylov": 2 * problem.width, "product": problem.k, "covariance": entries / len(rows) / 2}
    count = len(rows) * side * side if method == "tsqr" else entries * widths.get(method, 0)
    return bands.cost(rows) + Cost(flops=round(count * blas.flops_per_term(problem.dtype)))


def seconds_of(problem: Problem, bands: Bands, rows: range, method: str, machine: Machine) -> float:
    """Reading goes on beside the arithmetic."""
    cost, flops = bands.cost(rows), terms(problem, bands, rows, method) * blas.flops_per_term(problem.dtype)
    reading = seconds(machine, stored=cost.bytes_read, sent=cost.bytes_received, requests=cost.requests)
    return max(reading, seconds(machine, flops=flops)) + seconds(machine, tasks=1)


@dataclass(frozen=True)
class PcaPlan:
    problem: Problem
    bands: Bands
    tasks: g.Edges
    reading_bytes: int
    passes: tuple[Pass, ...] = ()
    joined: int = 2
    """How many sums one task joins."""
    may_double: bool = False

    def sum_bytes(self, method: str) -> int:
        side, dtype = self.problem.side, self.problem.double
        if method == "krylov":
            return side * self.problem.width * (dtype if self.may_double else self.problem.dtype).itemsize
        return side * (side if method in DIRECT else 3) * dtype.itemsize

    @property
    def _beside(self) -> int:
        """Moments, weights and the vectors of the pass before."""
        problem = self.problem
        return (problem.side * (_VECTORS + problem.k) + problem.features) * problem.double.itemsize

    def sweep_memory(self, method: str) -> int:
        own = self.reading_bytes + self.bands.slab_bytes(method) + self._beside
        if method == "product":
            return own + self.problem.side * self.problem.k * self.problem.double.itemsize
        [tallest] = g.largest((self.bands.cuts(range(*self.tasks[:2])),)) if self.bands.is_sparse else [0]
        rows = max(tallest, self.bands.slab_rows(method)) * (method == "krylov")
        return (
            own
            + self.sum_bytes(method) * (_COPIES[method][0] * self.problem.side + rows) // self.problem.side
        )

    def step_memory(self, method: str) -> int:
        own = (min(self.joined, len(self.tasks) - 1) + _COPIES[method][1]) * self.sum_bytes(method)
        return own + self._beside + 6 * self.sum_bytes("krylov") * (method == "moments")

    @property
    def task_memory(self) -> int:
        methods = {x.method for x in self.passes}
        sweeps = map(self.sweep_memory, [*methods, "product"])
        return max(*sweeps, *map(self.step_memory, methods))

    def pass_seconds(self, method: str, machine: Machine) -> float:
        problem, count = self.problem, len(self.tasks) - 1
        sweep = seconds_of(problem, self.bands, max(g.spans(self.tasks), key=len), method, machine)
        small = 20 * problem.width**2 if method == "krylov" else _CUBES.get(method, 0) * problem.side**2
        step = seconds(machine, flops=small * problem.side * blas.flops_per_term(problem.dtype), tasks=2)
        return g.ceil_div(count, machine.slots) * sweep + step + seconds(machine, sent=self.sum_bytes(method))

    def seconds(self, machine: Machine) -> float:
        methods = [x.method for x in self.passes if x.is_expected]
        total = sum(methods.count(x) * self.pass_seconds(x, machine) for x in sorted(set(methods)))
        return total / (_FOR_STABILITY if methods == ["tsqr"] else 1)

    def describe(self) -> str:
        methods, names = [x.method for x in self.passes], {"covariance": "a covariance pass", "tsqr": "TSQR"}
        expected, count = sum(x.is_expected for x in self.passes), methods.count("krylov")
        names["krylov"] = f"block Krylov of width {self.problem.width}, about {expected} passes"
        names["krylov"] += f" and at most {count + 1}"
        chain = ", then if need be ".join(names[x] for x in dict.fromkeys(methods) if x in names)
        kind = "sparse" if self.bands.is_sparse else "dense"
        return f"pca: {chain}, on {kind} bands of {'columns' if self.problem.transposed else 'rows'}"


def plan_pca(problem: Problem, choices: Sequence[Bands], machine: Machine) -> PcaPlan:
    """The quickest method that fits, followed by the more accurate ones that do."""
    plans = [plan for bands in choices for plan in _plans(problem, bands, machine)]
    layout = layout_of(choices[0].operand, "a")
    plan = cheapest([plans], lambda x: x.seconds(machine), machine, Target(layout.grids[0]), layout)
    first = plan.passes[-1].method

    def if_it_fits(**changes: object) -> PcaPlan:
        new = replace(plan, **changes)  # type: ignore[arg-type]
        return new if new.task_memory <= machine.memory else plan

    if first == "krylov":
        plan = if_it_fits(may_double=True)
    for method in {"krylov": DIRECT, "covariance": DIRECT[1:]}.get(first, ()) * (problem.method == "auto"):
        plan = if_it_fits(passes=(*plan.passes, Pass(method, False)))
    if first == "krylov" and (last := plan.passes[problem.most_iterations + 1 :]):
        worth = _PATIENCE * plan.pass_seconds(last[0].method, machine) / plan.pass_seconds(first, machine)
        count = min(problem.most_iterations, max(USUAL_ITERATIONS, round(worth)))
        plan = replace(plan, passes=plan.passes[: count + 1] + last)
    return if_it_fits(joined=_MOST_JOINED)


def _plans(problem: Problem, bands: Bands, machine: Machine) -> Iterator[PcaPlan]:
    krylov = ["krylov"] * (problem.side >= 4 * problem.width)
    methods = {"auto": [*DIRECT, *krylov], "krylov": krylov or DIRECT}.get(problem.method, [problem.method])
    for method in methods:
        passes = [Pass("moments" if method == "krylov" else method, True)]
        passes += [
            Pass(method, i < USUAL_ITERATIONS) for i in range(problem.most_iterations * (method in krylov))
        ]
        yield _in_tasks(PcaPlan(problem, bands, bands.split(machine.slots), 0, tuple(passes)), machine)


def _in_tasks(plan: PcaPlan, machine: Machine) -> PcaPlan:
    """With a task for each slot, or more if those would take too long or hold too many of Dask's blocks."""
    if plan.task_memory > machine.memory:
        return plan
    bands = plan.bands
    whole = seconds_of(plan.problem, bands, range(bands.shape[0]), plan.passes[-1].method, machine)
    count = machine.slots * math.ceil(whole / machine.slots / LONGEST_TASK_SECONDS)
    while True:
        tasks, before = bands.split(count), plan.reading_bytes or math.inf
        plan = replace(plan, tasks=tasks, reading_bytes=max(map(bands.memory, g.spans(tasks))))
        if plan.task_memory <= machine.memory or not bands.is_held or plan.reading_bytes > 0.9 * before:
            return plan
        count *= 2
