"""The compiled loops of a stencil. This module imports Numba; `cpu.stencil` prepares the tables.

Arrays are flat, and a grid always has three axes (z, y, x). A cell's value comes from the same operations in
the same order wherever it lies in a row, so no blocking changes a bit. Inner loops have unsigned indices:
the test for a negative one would keep them from being vectorised.
"""

from __future__ import annotations

from typing import Any

from numba import uint64

from daskblas.kernels.cpu.jit import compiled

_inlined = compiled(forceinline=True, no_cpython_wrapper=True, no_cfunc_wrapper=True)


@_inlined
def _copy(out: Any, o: Any, old: Any, c: Any, n: Any) -> None:
    for j in range(n):
        out[o + j] = old[c + j]


@_inlined
def _mean(out: Any, o: Any, old: Any, at: Any, weight: Any, n: Any) -> None:
    """Of 2, 4 or 6 taps."""
    p, q = at[0], at[1]
    if len(at) == 2:
        for j in range(n):
            out[o + j] = (old[p + j] + old[q + j]) * weight
        return
    r, s = at[2], at[3]
    if len(at) == 4:
        for j in range(n):
            out[o + j] = (old[p + j] + old[q + j] + old[r + j] + old[s + j]) * weight
        return
    t, u = at[4], at[5]
    for j in range(n):
        out[o + j] = (old[p + j] + old[q + j] + old[r + j] + old[s + j] + old[t + j] + old[u + j]) * weight


@_inlined
def _weighted(out: Any, o: Any, old: Any, at: Any, weights: Any, n: Any) -> None:
    """Of any number of taps, added from first to last, four to a loop."""
    p, a = at[0], weights[0]
    for j in range(n):
        out[o + j] = a * old[p + j]
    k = 1
    while k + 4 <= len(at):
        p, q, r, s = at[k], at[k + 1], at[k + 2], at[k + 3]
        a, b, c, d = weights[k], weights[k + 1], weights[k + 2], weights[k + 3]
        for j in range(n):
            out[o + j] = out[o + j] + a * old[p + j] + b * old[q + j] + c * old[r + j] + d * old[s + j]
        k += 4
    while k < len(at):
        p, a = at[k], weights[k]
        for j in range(n):
            out[o + j] += a * old[p + j]
        k += 1


@_inlined
def _add_source(out: Any, o: Any, source: Any, g: Any, factor: Any, n: Any) -> None:
    for j in range(n):
        out[o + j] += factor * source[g + j]


@_inlined
def _damp(new: Any, o: Any, old: Any, c: Any, omega: Any, n: Any) -> None:
    for j in range(n):
        new[o + j] = old[c + j] + omega * (new[o + j] - old[c + j])


@_inlined
def _extrapolate(new: Any, o: Any, old: Any, c: Any, row: Any, omega: Any, boost: Any, n: Any) -> None:
    """The three-term recurrence. `new` holds the step before `old`; `row` is left with the plain change."""
    for j in range(n):
        now, before = old[c + j], new[o + j]
        change = row[j] - now
        row[j] = change
        new[o + j] = before + boost * (now - before + omega * change)


@_inlined
def _keep_fixed(new: Any, o: Any, old: Any, c: Any, fixed: Any, g: Any, n: Any) -> None:
    for j in range(n):
        kept, moved = old[c + j], new[o + j]
        new[o + j] = kept if fixed[g + j] else moved


@_inlined
def _clear_fixed(row: Any, fixed: Any, g: Any, n: Any) -> None:
    for j in range(n):
        change = row[j]
        row[j] = 0 if fixed[g + j] else change


@compiled(fastmath={"reassoc"})  # only the residual is summed in any order, never a value of the grid
def _sum_of_squares(row: Any, start: Any, stop: Any, scale: float) -> float:
    total = 0.0
    for j in range(start, stop):
        term = scale * row[j]
        total += term * term
    return total


@compiled()
def sweep(
    even: Any,
    odd: Any,
    source: Any,
    fixed: Any,
    places: Any,
    axes: Any,
    active: Any,
    rule: Any,
    boosts: Any,
    squares: Any,
    work: Any,
) -> None:
    """Take one step for each box of `active`, from `even` to `odd` and back, block by block.

    A block moves back by its skew with each step, so all that it needs is done, and nothing that a later
    block needs is overwritten. `source`, `fixed` and `boosts` are empty where there are none. With `boosts`,
    the squared changes of the tile's own cells are added to `squares`, by step.
    """
    planes, lines, columns = places
    (z_axis, y_axis, x_axis), (at, row) = axes, work
    taps, weights, is_mean, source_factor, omega, scale, steps = rule
    for z_block in range(0, z_axis.last, z_axis.block):
        for y_block in range(0, y_axis.last, y_axis.block):
            for x_block in range(0, x_axis.last, x_axis.block):
                for t in range(len(active)):
                    side = t & 1
                    old, new = (odd, even) if side else (even, odd)
                    z0, z1 = _clipped(z_axis, z_block, t, active[t, 0, 0], active[t, 0, 1])
                    y0, y1 = _clipped(y_axis, y_block, t, active[t, 1, 0], active[t, 1, 1])
                    x0, x1 = _clipped(x_axis, x_block, t, active[t, 2, 0], active[t, 2, 1])
                    for z in range(z0, z1 if x0 < x1 else z0):
                        for y in range(y0, y1):
                            still = t >= steps or _is_frozen(z_axis, z) or _is_frozen(y_axis, y)
                            line = lines[uint64(y + y_axis.radius)]
                            plane = uint64(z + z_axis.radius)
                            stop = x0
                            while stop < x1:
                                # Near an end of the row the taps may turn back, so cells go one by one.
                                x = stop
                                inner = x_axis.inner_start <= x < x_axis.inner_stop
                                stop = x1 if still else min(x1, x_axis.inner_stop) if inner else x + 1
                                n, here = uint64(stop - x), line + uint64(x)
                                c, o = planes[side, plane] + here, planes[1 - side, plane] + here
                                if still or (x_axis.frozen and not inner):
                                    _copy(new, o, old, c, n)
                                    continue
                                for k in range(len(at)):
                                    at[k] = (
                                        planes[side, uint64(z + taps[k, 0])]
                                        + lines[uint64(y + taps[k, 1])]
                                        + columns[uint64(x + taps[k, 2])]
                                    )
                                g = planes[0, plane] + here
                                out, start = (row, uint64(0)) if len(boosts) else (new, o)
                                if is_mean:
                                    _mean(out, start, old, at, weights[0], n)
                                else:
                                    _weighted(out, start, old, at, weights, n)
                                if len(source):
                                    _add_source(out, start, source, g, source_factor, n)
                                if len(boosts):
                                    _extrapolate(new, o, old, c, row, omega, boosts[t], n)
                                elif omega != 1:
                                    _damp(new, o, old, c, omega, n)
                                if len(fixed):
                                    _keep_fixed(new, o, old, c, fixed, g, n)
                                if len(boosts) and _is_own(z_axis, z) and _is_own(y_axis, y):
                                    if len(fixed):
                                        _clear_fixed(row, fixed, g, n)
                                    first = max(x, x_axis.own_start) - x
                                    last = max(first, min(stop, x_axis.own_stop) - x)
                                    squares[t] += _sum_of_squares(row, uint64(first), uint64(last), scale)


@_inlined
def _clipped(axis: Any, block: int, t: int, start: int, stop: int) -> tuple[int, int]:
    moved = block - t * axis.skew
    return max(moved, start), min(moved + axis.block, stop)


@_inlined
def _is_frozen(axis: Any, i: int) -> bool:
    return axis.frozen != 0 and not axis.inner_start <= i < axis.inner_stop


@_inlined
def _is_own(axis: Any, i: int) -> bool:
    return axis.own_start <= i < axis.own_stop
