"""A cluster's activity as plain values: the JSON document, which also feeds the page and the metrics."""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping
from typing import Any

from daskblas.core.meter import PHASES
from daskblas.core.summary import METERED
from daskblas.dashboard.activity import CHARTED, HISTORY_SECONDS, Activity, Run, Sums

VERSION = 1
_PLANNED = ("tasks", *METERED)
_COUNTED = (*_PLANNED, "gpu_flops", "retries")

Figures = dict[str, Any]


def document(activity: Activity, names: Mapping[str, str]) -> Figures:
    """`names` has the name of each present worker, by address."""
    runs = list(reversed(activity.runs))
    return {
        "version": VERSION,
        "run": _summary(activity, runs[0]) | _details(activity, runs[0], names) if runs else None,
        "earlier_runs": [_summary(activity, run) for run in runs[1:]],
        "totals": totals(activity, names),
    }


def totals(activity: Activity, names: Mapping[str, str]) -> Figures:
    return {
        "routines": {name: _measured(sums) for name, sums in activity.routines.items()},
        "workers": {x: {"name": names.get(x), **_measured(sums)} for x, sums in activity.workers.items()},
    }


def _measured(*parts: Sums) -> Figures:
    counts = sum((part.counts for part in parts), Counter[str]())
    phases = {name: float(counts[f"seconds_{name}"]) for name in PHASES}
    phases["other"] = max(0.0, counts["seconds"] - sum(phases.values()))
    return {name: int(counts[name]) for name in _COUNTED} | {"seconds_by_phase": phases}


def _with_rate(*parts: Sums) -> Figures:
    """The rate is over the time from the first start of a task to the last news of one."""
    figures = _measured(*parts)
    seconds = max(part.last for part in parts) - min(part.first for part in parts)
    return figures | {"flops_per_second": figures["flops"] / seconds if seconds > 0 else 0.0}


def _with_plan(*parts: Sums) -> Figures:
    planned = {name: int(sum(part.planned[name] for part in parts)) for name in _PLANNED}
    return _with_rate(*parts) | {"planned": planned}


def _summary(activity: Activity, run: Run) -> Figures:
    now, parts, done = activity.clock(), run.routines.values(), activity.work_done(run)
    left: float | None
    if not run.work["open"]:
        state, now, left = "stopped" if run.work["dropped"] else "finished", run.stop, 0.0
    else:
        busy = now - min(sums.first for sums in parts)
        to_do = run.work["open"] + run.work["finished"] - done
        state, left = "running", busy * to_do / done if done and busy > 0 else None
    in_order = sorted(run.routines.items(), key=lambda item: item[1].first)
    return {
        "number": run.number,
        "state": state,
        "start": run.start,
        "seconds": max(0.0, now - run.start),
        "seconds_left": left,
        "progress": done / run.work.total(),
        **_with_plan(*parts),
        "routines": {name: _with_plan(sums) for name, sums in in_order},
    }


def _details(activity: Activity, run: Run, names: Mapping[str, str]) -> Figures:
    attempts = activity.running(run)
    running = Counter(attempt.event["worker"] for attempt in attempts)
    # What a task has done since it was last heard is not known yet, and would look like a slump.
    known = min((a.heard for a in attempts), default=activity.clock()) if run.work["open"] else run.stop
    seconds = range(max(0, int(known - run.start) - HISTORY_SECONDS), int(known - run.start))
    charts = {x: [round(run.history.get(second, {}).get(x, 0)) for second in seconds] for x in CHARTED}
    workers = {
        address: {"name": names.get(address), "running": running[address], **_with_rate(sums)}
        for address, sums in run.workers.items()
    }
    return {"workers": workers, "per_second": {"from": seconds.start, **charts}}
