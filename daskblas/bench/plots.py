"""Box plots of the times, a panel for each case. Only this module needs matplotlib."""

from __future__ import annotations

import textwrap
from pathlib import Path
from statistics import median
from typing import Any

from matplotlib.figure import Figure

from daskblas.bench.samples import Results
from daskblas.bench.table import comparison

_PANELS_PER_PAGE = 12
_OURS, _THEIRS = "#0072b2", "#777777"


def draw(results: Results, folder: Path) -> None:
    """As times.png, and if there are many cases times-2.png and so on."""
    cases = list(results.titles())
    for page, start in enumerate(range(0, len(cases), _PANELS_PER_PAGE), 1):
        name = "times.png" if page == 1 else f"times-{page}.png"
        figure(results, cases[start : start + _PANELS_PER_PAGE]).savefig(folder / name, dpi=110)


def figure(results: Results, cases: list[str]) -> Figure:
    columns = 1 if len(cases) < 5 else 2
    rows, most = -(-len(cases) // columns), max(len(results.values(case)) for case in cases)
    page = Figure(figsize=(7.5 * columns, 0.7 + rows * (0.85 + 0.27 * most)), layout="constrained")
    for number, case in enumerate(cases, 1):
        _panel(page.add_subplot(rows, columns, number), results, case)
    about = results.metadata
    page.suptitle(
        f"daskblas {about.get('daskblas', '')}, dask {about['dask']}; {about['cpu']}\n"
        "Ratios are of medians, against daskblas, with the range over all pairs of runs",
        fontsize=9,
    )
    page.supxlabel("seconds (a dot is a run)", fontsize=9)
    return page


def _panel(axes: Any, results: Results, case: str) -> None:
    seconds = results.values(case)
    for row, (name, values) in enumerate(seconds.items()):
        colour = _OURS if name == "daskblas" else _THEIRS
        line = {"color": colour}
        styles = {f"{part}props": line for part in ("box", "whisker", "cap", "median")}
        axes.boxplot(values, positions=[row], widths=0.6, whis=(0, 100), orientation="horizontal", **styles)
        axes.plot(values, [row] * len(values), ".", color=colour, markersize=5)
        label = f"{median(values):#.3g} s  {comparison(name, seconds)}"
        where = axes.get_yaxis_transform()
        axes.text(
            1.02, row, label, transform=where, va="center", fontsize=9, color=colour if not row else "k"
        )
    axes.set_yticks(range(len(seconds)), list(seconds))
    axes.set(xlim=(0, 1.05 * max(map(max, seconds.values()))), ylim=(len(seconds) - 0.5, -0.5))
    title = textwrap.fill(f"{case}: {results.titles()[case]}", 72)
    axes.set_title(title, loc="left", fontsize=9)
    axes.tick_params(labelsize=9)
    axes.spines[["top", "right"]].set_visible(False)
