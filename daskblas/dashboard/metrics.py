"""The ledger's totals in Prometheus's text format."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from daskblas.dashboard.figures import Figures

_HELP = {
    "tasks": "Tasks that finished",
    "bytes_read": "Bytes read from stores",
    "bytes_written": "Bytes written to stores",
    "requests": "Requests to stores, or files opened",
    "retries": "Requests that were repeated, and tasks that were started again",
}


def exposition(totals: Figures) -> bytes:
    from prometheus_client import generate_latest  # optional

    return generate_latest(_Collector(totals))


class _Collector:
    def __init__(self, totals: Figures) -> None:
        self._totals = totals

    def collect(self) -> Iterator[Any]:
        yield from _families("daskblas", "routine", self._totals["routines"])
        yield from _families("daskblas_worker", "worker", self._totals["workers"])


def _families(stem: str, label: str, rows: Figures) -> Iterator[Any]:
    from prometheus_client.core import CounterMetricFamily

    flops = CounterMetricFamily(f"{stem}_flops", "Floating-point operations", labels=[label, "device"])
    seconds = CounterMetricFamily(f"{stem}_seconds", "Time in the phases of tasks", labels=[label, "phase"])
    plain = {
        name: CounterMetricFamily(f"{stem}_{name}", text, labels=[label]) for name, text in _HELP.items()
    }
    for row, figures in rows.items():
        flops.add_metric([row, "cpu"], max(0, figures["flops"] - figures["gpu_flops"]))
        flops.add_metric([row, "gpu"], figures["gpu_flops"])
        for phase, spent in figures["seconds_by_phase"].items():
            # What is left over can shrink, which Prometheus would take for a reset.
            if phase != "other":
                seconds.add_metric([row, phase], spent)
        for name, family in plain.items():
            family.add_metric([row], figures[name])
    yield from (flops, seconds, *plain.values())
