"""The `totals` of the JSON document in Prometheus's text format."""

from __future__ import annotations

from collections.abc import Iterator
from types import SimpleNamespace
from typing import Any

from daskblas.core.meter import PHASES
from daskblas.dashboard.figures import Figures

_HELP = {
    "flops": "Floating-point operations",
    "seconds": "Time in the phases of tasks",
    "tasks": "Tasks that finished",
    "bytes_read": "Bytes read from stores",
    "bytes_written": "Bytes written to stores",
    "requests": "Requests to stores, or files opened",
    "retries": "Requests that were repeated, and tasks that were started again",
}


def exposition(totals: Figures) -> bytes:
    from prometheus_client import Metric, generate_latest  # optional

    def collect() -> Iterator[Any]:
        for stem, label in (("daskblas", "routine"), ("daskblas_worker", "worker")):
            for name, text in _HELP.items():
                metric = Metric(f"{stem}_{name}", text, "counter")
                for row, figures in totals[f"{label}s"].items():
                    for labels, value in _samples(name, figures):
                        metric.add_sample(f"{metric.name}_total", {label: row} | labels, value)
                yield metric

    return generate_latest(SimpleNamespace(collect=collect))


def _samples(name: str, figures: Figures) -> list[tuple[dict[str, str], float]]:
    if name == "flops":
        on_gpu = figures["gpu_flops"]
        return [({"device": "cpu"}, max(0, figures["flops"] - on_gpu)), ({"device": "gpu"}, on_gpu)]
    if name == "seconds":  # not the phase "other", which can shrink: Prometheus would take that for a reset
        return [({"phase": phase}, figures["seconds_by_phase"][phase]) for phase in PHASES]
    return [({}, figures[name])]
