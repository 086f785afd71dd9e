"""A cluster's activity as plain values: the JSON document, which also feeds the page and the metrics."""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping
from typing import Any

from daskblas.core.meter import PHASES
from daskblas.core.summary import METERED
from daskblas.dashboard.activity import Activity
from daskblas.dashboard.runs import CHARTED, HISTORY_SECONDS, Run, Sums

VERSION = 1
RECENT_SECONDS = 5
_MOST_LISTED = 100
_PLANNED = ("tasks", *METERED)
_COUNTED = (*_PLANNED, "gpu_flops", "retries")

Figures = dict[str, Any]


def document(activity: Activity, names: Mapping[str, str], chosen: Run | None = None) -> Figures:
    """In full for the run `chosen`, or else the latest. `names` has each present worker's, by address."""
    runs = activity.runs[::-1]
    run = chosen or next(iter(runs), None)
    return {
        "version": VERSION,
        "workers_present": len(names),
        "run": run and _summary(activity, run, names) | _details(activity, run, names),
        "earlier_runs": [_summary(activity, x, names) for x in runs[:_MOST_LISTED] if x is not run],
        "totals": totals(activity, names),
    }


def totals(activity: Activity, names: Mapping[str, str]) -> Figures:
    return {
        "routines": {name: _measured(sums) for name, sums in activity.routines.items()},
        "workers": {x: {"name": names.get(x), **_measured(sums)} for x, sums in activity.workers.items()},
    }


def _measured(*parts: Sums) -> Figures:
    counts = parts[0].counts if len(parts) == 1 else sum((part.counts for part in parts), Counter[str]())
    phases = {name: float(counts[f"seconds_{name}"]) for name in PHASES}
    phases["other"] = max(0.0, counts["seconds"] - sum(phases.values()))
    return {name: int(counts[name]) for name in _COUNTED} | {"seconds_by_phase": phases}


def _with_rate(*parts: Sums, until: float | None = None) -> Figures:
    """The rate is over the time from the first start of a task to `until`, or the last news of one."""
    figures = _measured(*parts)
    seconds = (until or max(part.last for part in parts)) - min(part.first for part in parts)
    return figures | {"flops_per_second": figures["flops"] / seconds if seconds > 0 else 0.0}


def _with_plan(*parts: Sums, until: float | None = None) -> Figures:
    planned = {name: int(sum(part.planned[name] for part in parts)) for name in _PLANNED}
    return _with_rate(*parts, until=until) | {"planned": planned}


def _summary(activity: Activity, run: Run, names: Mapping[str, str]) -> Figures:
    now = activity.clock()
    status, is_stalled = run.status(now), bool(run.open) and not names
    progress = 1.0 if status == "finished" else run.progress()
    left: float | None = 0.0
    if status == "running":
        busy = now - (run.work.start if run.work else run.start)
        left = busy * (1 - progress) / progress if progress and busy > 0 and not is_stalled else None
    is_waiting = run.kind == "series" and not run.open  # for a graph that may never come
    in_order = sorted(run.routines.items(), key=lambda item: item[1].first)
    figures = {
        "number": run.number,
        "state": "stopped" if status in ("failed", "cancelled") else status,
        "status": status,
        "error": run.error,
        "call": run.name,
        "client": run.client,
        "algorithm": run.algorithm,
        "shapes": [
            {"routine": name, "operands": text} for name, _ in in_order for x, text in run.shapes if x == name
        ],
        "start": run.start,
        "seconds": max(0.0, (now if status == "running" and not is_waiting else run.stop) - run.start),
        "seconds_left": left,
        "progress": progress,
        "open_ended": run.work is None,
        **_with_plan(*run.routines.values(), until=now if run.open else None),
        "routines": {name: _with_plan(sums) for name, sums in in_order},
    }
    figures["retries"] += run.restarts
    return figures


def _details(activity: Activity, run: Run, names: Mapping[str, str]) -> Figures:
    attempts, now = activity.running(run), activity.clock()
    running, is_live = Counter(attempt.event["worker"] for attempt in attempts), run.status(now) == "running"
    # What a task has done since it was last heard is not known yet, and would look like a slump.
    is_busy = run.open or (is_live and run.kind == "call")
    known = min((attempt.heard for attempt in attempts), default=now) if is_busy else run.stop
    seconds = range(max(0, int(known - run.start) - HISTORY_SECONDS), int(known - run.start))
    charts = {x: [round(run.history.get(second, {}).get(x, 0)) for second in seconds] for x in CHARTED}
    workers = {
        address: {"name": names.get(address), "running": running[address], **_with_rate(sums)}
        for address, sums in run.workers.items()
    }
    recent, points = charts["flops"][-RECENT_SECONDS:], run.residuals.points
    residuals = {"steps": [x for x, _ in points], "values": [x for _, x in points]}
    return {
        "workers": workers,
        "per_second": {"from": seconds.start, **charts},
        "recent_flops_per_second": (sum(recent) / len(recent) if recent else None)
        if is_live and names
        else 0,
        "residuals": residuals | {"target": run.residuals.target} if points else None,
    }
