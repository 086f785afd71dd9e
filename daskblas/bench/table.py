"""The results as text."""

from __future__ import annotations

import re
from collections.abc import Iterator
from statistics import median

from daskblas.bench.samples import Ratio, Results, Sample
from daskblas.core.summary import format_bytes, with_prefix

_RATES = {
    "gemm_depth": "product",
    "read_bandwidth": "read",
    "write_bandwidth": "write",
    "latency_time": "latency",
    "link_bandwidth": "between workers",
}
_HEAD = ("", "runs", "seconds", "least-most", "against daskblas", "peak memory", "read", "requests", "tasks")


def comparison(contender: str, seconds: dict[str, list[float]]) -> str:
    """In words that leave no doubt which of the two is faster."""
    if contender == "daskblas" or "daskblas" not in seconds:
        return ""
    ours, theirs = seconds["daskblas"], seconds[contender]
    if median(theirs) >= median(ours):
        return f"{Ratio.of(theirs, ours)} slower"
    return f"{Ratio.of(ours, theirs)} faster"


def _rows(results: Results, case: str) -> Iterator[tuple[str, ...]]:
    def first(contender: str, *metrics: str) -> float | None:
        found = (results.values(case, metric).get(contender) for metric in metrics)
        return next((median(values) for values in found if values), None)

    for name, seconds in (times := results.values(case)).items():
        peak = first(name, "peak_bytes")
        read = first(name, "store_bytes_read", "bytes_read", "file_bytes_read")
        counts = first(name, "store_requests", "requests"), first(name, "tasks")
        yield (
            f"  {name}",
            str(len(seconds)),
            f"{median(seconds):.3f}",
            f"{min(seconds):.3f}-{max(seconds):.3f}",
            comparison(name, times),
            *("" if x is None else format_bytes(x) for x in (peak, read)),
            *("" if x is None else f"{x:,.0f}" for x in counts),
        )


def _remarks(results: Results, case: str) -> Iterator[str]:
    def ours(metric: str) -> float:
        return median(results.values(case, metric).get("daskblas", [0]))

    if {"daskblas", "plain"} <= (times := results.values(case)).keys():
        yield f"daskblas / plain: {Ratio.of(times['daskblas'], times['plain'])}"
    if phases := [f"{x} {s:.2f}" for x in ("read", "kernel", "write") if (s := ours(f"{x}_seconds"))]:
        yield f"daskblas's seconds in tasks: {', '.join(phases)}"
    if predicted := ours("predicted_seconds"):
        yield f"predicted {predicted:.2f} s: {predicted / ours('seconds'):.2f}x the measured time"
    if transfer := ours("transfer_seconds"):
        down, up = ours("download_seconds"), ours("upload_seconds")
        text = f"transfer {transfer:.2f} s (down {down:.2f}, up {up:.2f})"
        if in_ram := times.get("ram"):
            share = ours("seconds") / max(transfer, median(in_ram))
            text += f", compute {median(in_ram):.2f} s: daskblas takes {share:.2f}x the larger"
        yield text
    restarts = results.values(case, "restarts")
    for name, spilled in results.values(case, "spilled_bytes").items():
        if max(spilled) or max(restarts[name]):
            yield f"{name} spilled {format_bytes(max(spilled))}; restarts of workers: {sum(restarts[name])}"


def _rates(results: Results) -> Iterator[str]:
    """The few that say most. Each is of one thread, while all do the same."""
    measured: dict[str, dict[str, Sample]] = {}
    for sample in results.samples:
        if sample.contender == "machine":
            measured.setdefault(sample.case, {})[re.sub(r"_\d+$", "", sample.metric)] = sample  # the largest
    for name, samples in measured.items():
        found = [(label, samples[metric]) for metric, label in _RATES.items() if metric in samples]
        amounts = [
            f"{label} {f'{1000 * x.value:.2f} ms' if x.unit == 's' else with_prefix(x.value, x.unit)}"
            for label, x in found
        ]
        yield f"{name}, for each thread: {', '.join(amounts)}"


def table(results: Results) -> str:
    rows = {case: list(_rows(results, case)) for case in results.titles()}
    widths = [max(map(len, column)) for column in zip(_HEAD, *sum(rows.values(), []), strict=True)]  # noqa: RUF017

    def line(row: tuple[str, ...]) -> str:
        cells = [cell.rjust(width) for cell, width in zip(row, widths, strict=True)]
        return "  ".join([row[0].ljust(widths[0]), *cells[1:]]).rstrip()

    lines = [*_rates(results), *([line(_HEAD)] if rows else [])]
    for case, title in results.titles().items():
        lines += [f"{case}: {title}", *map(line, rows[case]), *(f"    {x}" for x in _remarks(results, case))]
    cases: dict[tuple[str, ...], list[str]] = {}
    for note in results.notes:
        cases.setdefault(note[1:], []).append(note.case)
    for (contender, outcome, reason), names in cases.items():
        who = "" if contender == "all" else f"{contender} in "
        lines.append(f"{outcome}: {who}{', '.join(names)}: {reason}")
    return "\n".join(lines)
