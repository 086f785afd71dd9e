"""The ledger as plain values: the JSON document, from which the page and the metrics are made too."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Mapping
from typing import Any

from daskblas.core.meter import PHASES
from daskblas.core.summary import METERED
from daskblas.dashboard.ledger import CHARTED, HISTORY_SECONDS, Account, Ledger, Run

VERSION = 1
_PLANNED = ("tasks", *METERED)
_COUNTED = (*_PLANNED, "gpu_flops", "retries")

Figures = dict[str, Any]


def document(ledger: Ledger, names: Mapping[str, str]) -> Figures:
    """`names` has the name of each present worker, by address."""
    runs = list(reversed(ledger.runs))
    return {
        "version": VERSION,
        "run": _summary(ledger, runs[0]) | _details(ledger, runs[0], names) if runs else None,
        "earlier_runs": [_summary(ledger, run) for run in runs[1:]],
        "totals": totals(ledger, names),
    }


def totals(ledger: Ledger, names: Mapping[str, str]) -> Figures:
    return {
        "routines": {name: _measured([account]) for name, account in ledger.routines.items()},
        "workers": {
            address: {"name": names.get(address), **_measured([account])}
            for address, account in ledger.workers.items()
        },
    }


def _measured(accounts: Iterable[Account]) -> Figures:
    counts: Counter[str] = Counter()
    for account in accounts:
        counts.update(account.counts)
    phases = {name: float(counts[f"seconds_{name}"]) for name in PHASES}
    phases["other"] = max(0.0, counts["seconds"] - sum(phases.values()))
    return {name: int(counts[name]) for name in _COUNTED} | {"seconds_by_phase": phases}


def _at_work(*accounts: Account) -> Figures:
    """The rate is over the time from the first start of a task to the last news of one."""
    figures = _measured(accounts)
    seconds = max(a.last for a in accounts) - min(a.first for a in accounts)
    return figures | {"flops_per_second": figures["flops"] / seconds if seconds > 0 else 0.0}


def _against_plan(*accounts: Account) -> Figures:
    planned = {name: int(sum(account.planned[name] for account in accounts)) for name in _PLANNED}
    return _at_work(*accounts) | {"planned": planned}


def _summary(ledger: Ledger, run: Run) -> Figures:
    now, accounts, done = ledger.clock(), run.routines.values(), ledger.work_done(run)
    left: float | None
    if not run.tasks["open"]:
        state, now, left = "stopped" if run.tasks["dropped"] else "finished", run.stop, 0.0
    else:
        busy = now - min(account.first for account in accounts)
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
        **_against_plan(*accounts),
        "routines": {name: _against_plan(account) for name, account in in_order},
    }


def _details(ledger: Ledger, run: Run, names: Mapping[str, str]) -> Figures:
    attempts = ledger.running(run)
    running = Counter(attempt.worker for attempt in attempts)
    # What a task has done since it was last heard is not known yet, and would look like a slump.
    known = min((a.heard for a in attempts), default=ledger.clock()) if run.tasks["open"] else run.stop
    seconds = range(max(0, int(known - run.start) - HISTORY_SECONDS), int(known - run.start))
    return {
        "workers": {
            address: {"name": names.get(address), "running": running[address], **_at_work(account)}
            for address, account in run.workers.items()
        },
        "per_second": {
            "from": seconds.start,
            **{
                name: [round(run.history[i][name]) if i in run.history else 0 for i in seconds]
                for name in CHARTED
            },
        },
    }
